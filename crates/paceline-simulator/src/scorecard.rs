//! Measures runs against targets, and keeps the worst of many seeds.

use std::fmt;

use paceline_emulator::RefusalKind;
use rayon::prelude::*;
use serde::Serialize;

use crate::{
    Report, Sender, Setup, ideal,
    judge::{COLD_START, REFUSALS_A_MINUTE, rate_refusals},
    report::{RefusedAttempt, percentile},
    simulate,
};

/// The first seconds, in which nothing is known yet, do not count towards interactive waits.
const WARM_UP: f64 = 30.0;

/// A measure, with its bound or a measured value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// To the last admission, ÷ ideal.
    Time(f64),
    CacheWrites(f64),
    /// Of the binding budget, until the first program is done. The one measure where more is better.
    Used(f64),
    /// ÷ (1.15 × that of a queue that knows every cost + 1 s).
    MeanWait(f64),
    /// The first program's p99, in seconds.
    InteractiveWait(f64),
    /// The furthest that a program's share of the tokens is from an equal one, until the first is done.
    ShareError(f64),
}

impl Target {
    fn badness(self) -> f64 {
        match self {
            Self::Used(share) => -share,
            Self::Time(value) | Self::CacheWrites(value) | Self::MeanWait(value) => value,
            Self::InteractiveWait(value) | Self::ShareError(value) => value,
        }
    }

    fn measure(self, setup: &Setup, report: &Report) -> Self {
        let of_lane = |lane| report.admissions.iter().filter(move |admission| admission.lane == lane);
        let lanes = 0..setup.lanes.len();
        let first_done = || {
            lanes
                .clone()
                .filter_map(|lane| of_lane(lane).next_back())
                .map(|last| last.at)
                .fold(f64::MAX, f64::min)
        };
        match self {
            Self::Time(_) => Self::Time(
                report.admissions.last().map_or(0.0, |last| last.at) / ideal::time(setup, report).max(1.0),
            ),
            Self::CacheWrites(_) => Self::CacheWrites(report.api.cache_writing_calls as f64),
            Self::Used(_) => Self::Used(ideal::share_used(setup, report, first_done())),
            Self::MeanWait(_) => {
                let mean = of_lane(0).map(|admission| admission.waited).sum::<f64>()
                    / report.admissions.len() as f64;
                Self::MeanWait(mean / (1.15 * ideal::mean_wait(setup) + 1.0))
            }
            Self::InteractiveWait(_) => {
                let warm = of_lane(0).filter(|admission| admission.at - admission.waited > WARM_UP);
                let mut waits: Vec<_> = warm.map(|admission| admission.waited).collect();
                waits.sort_by(f64::total_cmp);
                Self::InteractiveWait(percentile(&waits, 99).unwrap_or(f64::INFINITY))
            }
            Self::ShareError(_) => {
                let until = first_done();
                let tokens = |lane| {
                    of_lane(lane)
                        .filter(|admission| admission.at <= until)
                        .map(|admission| admission.cost[1])
                        .sum()
                };
                let shares: Vec<f64> = lanes.clone().map(tokens).collect();
                let equal = shares.iter().sum::<f64>() / shares.len() as f64;
                Self::ShareError(shares.iter().map(|share| (share / equal - 1.0).abs()).fold(0.0, f64::max))
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Time(ratio) => write!(f, "time {ratio:.3}"),
            Self::CacheWrites(writes) => write!(f, "writes {writes}"),
            Self::Used(share) => write!(f, "used {:.1}%", 100.0 * share),
            Self::MeanWait(ratio) => write!(f, "wait {ratio:.2}"),
            Self::InteractiveWait(seconds) => write!(f, "p99 {:.0} ms", 1000.0 * seconds),
            Self::ShareError(error) => write!(f, "shares ±{:.1}%", 100.0 * error),
        }
    }
}

pub struct Row {
    pub name: String,
    /// The most 429s per 100 calls.
    pub refusals: f64,
    pub targets: Vec<Target>,
    /// From a seed and the run's minutes.
    pub setup: Box<dyn Fn(u64, f64) -> Setup + Sync>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Score {
    pub finished_percent: f64,
    /// Per 100 calls: all of them, and less those of a cold start and one for each hidden limit that refused.
    pub refusals: f64,
    pub refusals_beyond_learning: f64,
    pub measures: Vec<Target>,
    /// The seeds that missed a target.
    pub missed_seeds: Vec<u64>,
}

impl Score {
    fn worse(mut self, other: Self) -> Self {
        self.finished_percent = self.finished_percent.min(other.finished_percent);
        self.refusals = self.refusals.max(other.refusals);
        self.refusals_beyond_learning = self.refusals_beyond_learning.max(other.refusals_beyond_learning);
        for (ours, theirs) in self.measures.iter_mut().zip(other.measures) {
            *ours = if theirs.badness() > ours.badness() { theirs } else { *ours };
        }
        self.missed_seeds.extend(other.missed_seeds);
        self.missed_seeds.sort_unstable();
        self
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Rounded down, so that only a run that lost nothing shows 100.
        write!(f, "{}%, {:.2}", (10.0 * self.finished_percent).floor() / 10.0, self.refusals)?;
        if self.refusals_beyond_learning < self.refusals {
            write!(f, " ({:.2})", self.refusals_beyond_learning)?;
        }
        self.measures.iter().try_for_each(|measure| write!(f, ", {measure}"))
    }
}

impl Row {
    /// The same traffic and targets, with a change to each run.
    pub fn varied(self, change: impl Fn(&mut Setup) + Sync + 'static) -> Self {
        let plain = self.setup;
        let setup = Box::new(move |seed, minutes| {
            let mut setup = plain(seed, minutes);
            change(&mut setup);
            setup
        });
        Self { setup, ..self }
    }

    pub fn score(&self, setup: &Setup, report: &Report) -> Score {
        let api = &setup.api;
        let is_hidden = |kind: &&RefusalKind| match kind {
            RefusalKind::Requests => api.request_burst_seconds < 60.0,
            RefusalKind::InputTokens | RefusalKind::OutputTokens => api.token_burst_seconds < 60.0,
            kind => {
                matches!(kind, RefusalKind::InputRamp | RefusalKind::OutputRamp | RefusalKind::Concurrency)
            }
        };
        let per_100 = |count: usize| 100.0 * count as f64 / report.calls as f64;
        let refusals = report.api.rate_limited() as usize;
        let (cold, warm): (Vec<&RefusedAttempt>, Vec<_>) =
            rate_refusals(report).partition(|refused| refused.sent_at < COLD_START);
        let refusals_beyond_learning =
            per_100(warm.len().saturating_sub(report.api.refusals.keys().filter(is_hidden).count()));
        let callers: usize = setup.lanes.iter().map(|lane| lane.workers.min(lane.jobs.len())).sum();
        let measures: Vec<_> = self.targets.iter().map(|target| target.measure(setup, report)).collect();
        // Against a hidden limit or a neighbour time wins, and a throttle must go on trying whether the limit is still there.
        let has_hidden_limit =
            api.outside_share > 0.0 || report.api.refusals.keys().any(|kind| is_hidden(&kind));
        let is_probing = has_hidden_limit && warm.len() as f64 <= REFUSALS_A_MINUTE * report.seconds / 60.0;
        let is_met = report.finished == report.calls
            && cold.len() <= callers
            && (refusals_beyond_learning <= self.refusals || is_probing)
            && measures
                .iter()
                .zip(&self.targets)
                .all(|(measured, target)| measured.badness() <= target.badness());
        let missed_seeds = if is_met { Vec::new() } else { vec![api.seed] };
        Score {
            finished_percent: per_100(report.finished),
            refusals: per_100(refusals),
            refusals_beyond_learning,
            measures,
            missed_seeds,
        }
    }

    /// Each figure's worst over the seeds, which are shared out among the machine's cores.
    pub fn worst(&self, sender: Sender, seeds: std::ops::Range<u64>, minutes: f64) -> Option<Score> {
        let score = |seed| {
            let setup = (self.setup)(seed, minutes);
            self.score(&setup, &simulate(&setup, sender))
        };
        seeds.into_par_iter().map(score).reduce_with(Score::worse)
    }
}
