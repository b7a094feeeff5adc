//! The targets, and how each is worked out from a draw's runs.

use std::fmt;

use paceline_core::Priority;
use serde::Serialize;

use super::{DEADLINE, Draw, Family, Runs, is_judged};
use crate::{
    Lane, Report,
    report::{Fate, RefusedAttempt, percentile},
};

/// The first seconds, whose refusals are counted apart.
pub(crate) const COLD_START: f64 = 3.0;
/// So few are allowed whatever the baseline draws.
pub(crate) const REFUSALS_A_MINUTE: f64 = 8.0;
/// Seconds from an outage's first failure in which a pacer may still take it for bad luck.
const NOTICING: f64 = 3.0;
/// Probes are counted over the busiest span of this many seconds.
const PROBE_SPAN: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Lost,
    Time,
    WorstTime,
    Refusals,
    ColdRefusals,
    UnlimitedTime,
    TrickleWait,
    InteractiveWait,
    OutputDebt,
    EarlyFailures,
    Probes,
    Recovery,
    Answers,
    PaidInVain,
    SecondBills,
    BackgroundLost,
    BackgroundTime,
    OracleTime,
}

pub(super) enum Bound {
    AtMost(f64),
    AtLeast(f64),
    /// The figure is only reported.
    None,
}

pub(super) struct Rule {
    pub name: &'static str,
    pub meaning: &'static str,
    pub bound: Bound,
    /// Of the draws that must keep to the bound.
    pub share: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figure {
    pub target: Target,
    pub value: f64,
}

impl Target {
    pub(super) fn rule(self) -> Rule {
        use Bound::{AtLeast, AtMost};
        let (name, meaning, bound) = match self {
            Self::Lost => ("lost", "calls lost that the baseline finishes in time", AtMost(0.0)),
            Self::Time => ("time", "time / the baseline's", AtMost(1.10)),
            Self::WorstTime => ("worst-time", "time / the baseline's", AtMost(1.25)),
            Self::Refusals => ("refusals", "refusals / max(direct's / 10, 8 a minute)", AtMost(1.0)),
            Self::ColdRefusals => ("cold", "refusals in the first 3 s, per caller", AtMost(1.0)),
            Self::UnlimitedTime => ("time", "time / (1.1 x direct + 1 s)", AtMost(1.0)),
            // A fleet's round trip to its store is not a wait.
            Self::TrickleWait => ("trickle", "a trickle's longest wait, s", AtMost(0.01)),
            Self::InteractiveWait => ("wait", "p95 of interactive waits, s", AtMost(1.0)),
            Self::OutputDebt => ("debt", "deepest output debt / the limit", AtMost(0.1)),
            Self::EarlyFailures => ("failed", "calls that fail inside their deadline", AtMost(0.0)),
            Self::Probes => ("probes", "probes a second, in the busiest 10 s", AtMost(1.0)),
            Self::Recovery => ("recovery", "s behind full speed after the outage", AtMost(10.0)),
            Self::Answers => ("answers", "answers / the direct client's", AtLeast(0.8)),
            Self::PaidInVain => ("vain", "share of calls paid in vain", AtMost(0.15)),
            Self::SecondBills => ("twice", "calls paid in vain, beyond the direct client's", AtMost(0.0)),
            Self::BackgroundLost => ("lost", "calls lost that the baseline finishes in time", Bound::None),
            Self::BackgroundTime => ("time", "time / the baseline's", Bound::None),
            Self::OracleTime => ("oracle", "the oracle's time, where ours is missed", Bound::None),
        };
        let share = if matches!(self, Self::Time | Self::Refusals) { 0.99 } else { 1.0 };
        Rule { name, meaning, bound, share }
    }
}

impl Figure {
    pub fn is_met(&self) -> bool {
        match self.target.rule().bound {
            Bound::AtMost(most) => self.value <= most,
            Bound::AtLeast(least) => self.value >= least,
            Bound::None => true,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.target.rule().name, (self.value * 1_000.0).round() / 1_000.0)
    }
}

impl Runs {
    pub fn figures(&self, draw: &Draw) -> Vec<Figure> {
        let tried = &self.tried;
        let figures = match draw.family {
            Family::Limited | Family::Company => vec![
                (Target::Lost, Some(self.lost(draw))),
                (Target::Time, self.time_ratio(draw, tried)),
                (Target::WorstTime, self.time_ratio(draw, tried)),
                (Target::OracleTime, self.oracle.as_ref().and_then(|oracle| self.time_ratio(draw, oracle))),
                (Target::Refusals, Some(self.refusal_ratio())),
                (Target::ColdRefusals, Some(cold_refusals_per_caller(draw, tried))),
            ],
            Family::Timeouts => vec![
                (Target::Lost, Some(self.lost(draw))),
                (Target::Time, self.time_ratio(draw, tried)),
                (Target::WorstTime, self.time_ratio(draw, tried)),
                (Target::Refusals, Some(self.refusal_ratio())),
                (Target::SecondBills, Some(tried.paid_in_vain as f64 - self.direct.paid_in_vain as f64)),
            ],
            Family::Unlimited => vec![
                (Target::Lost, Some(self.lost(draw))),
                (Target::UnlimitedTime, Some(tried.seconds / (1.1 * self.direct.seconds + 1.0))),
                (Target::TrickleWait, trickle_wait(draw, tried)),
            ],
            Family::Interactive => vec![
                (Target::InteractiveWait, interactive_wait(draw, tried)),
                (Target::OutputDebt, Some(tried.api.deepest_output_debt as f64 / draw.setup.api.otpm as f64)),
                (Target::BackgroundLost, Some(self.lost(draw))),
                (Target::BackgroundTime, self.time_ratio(draw, tried)),
            ],
            Family::Outage => vec![
                (Target::EarlyFailures, Some(early_failures(draw, tried))),
                (Target::Probes, probes_per_second(draw, tried)),
                (Target::Recovery, recovery(draw, tried)),
            ],
            Family::HangUp => vec![
                (Target::Answers, Some(tried.finished as f64 / self.direct.finished as f64)),
                (Target::PaidInVain, Some(tried.paid_in_vain as f64 / tried.admissions.len().max(1) as f64)),
            ],
        };
        figures.into_iter().filter_map(|(target, value)| Some(Figure { target, value: value? })).collect()
    }

    /// Each judged call's fate in `report` and in the baseline.
    fn pairs<'a>(&'a self, draw: &'a Draw, report: &'a Report) -> impl Iterator<Item = (&'a Fate, &'a Fate)> {
        fates(draw, report, is_judged).zip(fates(draw, self.baseline(), is_judged))
    }

    fn lost(&self, draw: &Draw) -> f64 {
        let is_required = |fate: &Fate| fate.is_finished && lifetime(fate) <= DEADLINE;
        self.pairs(draw, &self.tried)
            .filter(|(tried, baseline)| is_required(baseline) && !tried.is_finished)
            .count() as f64
    }

    /// Over the calls that both runs finished: from the first one's start to the last one's admission, plus
    /// a mean reply. The last reply's own length would reward the luck of which call came last.
    fn time_ratio(&self, draw: &Draw, report: &Report) -> Option<f64> {
        let both =
            self.pairs(draw, report).filter(|(tried, baseline)| tried.is_finished && baseline.is_finished);
        let both: Vec<_> =
            both.filter_map(|(tried, baseline)| tried.admission.zip(baseline.admission)).collect();
        let start = fates(draw, self.baseline(), is_judged).filter_map(|fate| fate.began).reduce(f64::min)?;
        let mean_reply = both.iter().map(|(tried, _)| tried.duration).sum::<f64>() / both.len() as f64;
        let tried = both.iter().map(|(tried, _)| tried.at).reduce(f64::max)?;
        let baseline = both.iter().map(|(_, baseline)| baseline.at).reduce(f64::max)?;
        Some((tried - start + mean_reply) / (baseline - start + mean_reply))
    }

    fn refusal_ratio(&self) -> f64 {
        let warm = |report: &Report| report.warm_refusals() as f64;
        warm(&self.tried) / (warm(&self.direct) / 10.0).max(REFUSALS_A_MINUTE * self.tried.seconds / 60.0)
    }
}

/// The refusals that pacing could have avoided.
pub(crate) fn rate_refusals(report: &Report) -> impl Iterator<Item = &RefusedAttempt> {
    report.refused.iter().filter(|refused| !refused.is_fault)
}

fn fates<'a>(
    draw: &'a Draw,
    report: &'a Report,
    counts: fn(&Lane) -> bool,
) -> impl Iterator<Item = &'a Fate> {
    draw.setup
        .lanes
        .iter()
        .zip(&report.fates)
        .filter(move |(lane, _)| counts(lane))
        .flat_map(|(_, fates)| fates)
}

fn is_interactive(lane: &Lane) -> bool {
    lane.priority == Priority::Interactive
}

fn lifetime(fate: &Fate) -> f64 {
    fate.ended.zip(fate.began).map_or(f64::INFINITY, |(ended, began)| ended - began)
}

/// A call that never finishes waits for ever.
fn wait(fate: &Fate) -> f64 {
    fate.admission.filter(|_| fate.is_finished).map_or(f64::INFINITY, |admission| admission.waited)
}

/// A caller is a worker that has made a call by then.
fn cold_refusals_per_caller(draw: &Draw, report: &Report) -> f64 {
    let callers = |(lane, fates): (&Lane, &Vec<Fate>)| {
        fates
            .iter()
            .filter(|fate| fate.began.is_some_and(|began| began < COLD_START))
            .count()
            .min(lane.workers)
    };
    let callers: usize = draw.setup.lanes.iter().zip(&report.fates).map(callers).sum();
    rate_refusals(report).filter(|it| it.sent_at < COLD_START).count() as f64 / callers.max(1) as f64
}

fn trickle_wait(draw: &Draw, report: &Report) -> Option<f64> {
    let is_trickle = draw.features.iter().any(|feature| feature == "trickle");
    fates(draw, report, is_judged).map(wait).reduce(f64::max).filter(|_| is_trickle)
}

fn interactive_wait(draw: &Draw, report: &Report) -> Option<f64> {
    let mut waits: Vec<_> = fates(draw, report, is_interactive).map(wait).collect();
    waits.sort_by(f64::total_cmp);
    percentile(&waits, 95)
}

/// A call that is left hanging when the run ends counts too.
fn early_failures(draw: &Draw, report: &Report) -> f64 {
    // A pacer may give up a moment early, so that its answer still reaches the caller.
    let is_early = |fate: &Fate| fate.ended.is_none() || lifetime(fate) < 0.95 * DEADLINE;
    let patient = fates(draw, report, |lane| !is_interactive(lane));
    patient.filter(|fate| !fate.is_finished && is_early(fate)).count() as f64
}

/// Interactive calls are not held through an outage, so their attempts are not probes.
fn probes_per_second(draw: &Draw, report: &Report) -> Option<f64> {
    draw.setup.api.outage_seconds?;
    let failures = || report.refused.iter().filter(|refused| refused.is_fault);
    let noticed = failures().next()?.sent_at + NOTICING;
    let probes = failures().filter(|it| it.sent_at >= noticed && !is_interactive(&draw.setup.lanes[it.lane]));
    let mut times: Vec<_> = probes.map(|probe| probe.sent_at).collect();
    times.sort_by(f64::total_cmp);
    // Less a microsecond, so that rounding does not count an eleventh probe at exactly 10 s.
    let in_span = |first: usize| times[first..].partition_point(|&at| at < times[first] + PROBE_SPAN - 1e-6);
    Some((0..times.len()).map(in_span).max().unwrap_or(0) as f64 / PROBE_SPAN)
}

/// How far admissions fall behind a sender that starts at the outage's end and goes at the limits' refill
/// rate, for as many calls as were waiting or a minute of quota, whichever is less.
fn recovery(draw: &Draw, report: &Report) -> Option<f64> {
    let api = &draw.setup.api;
    let first_call = report.api.first_arrival_seconds? - draw.setup.start.as_secs_f64();
    let end = first_call + api.outage_after_seconds + api.outage_seconds?;
    let is_waiting = |fate: &&Fate| {
        fate.began.is_some_and(|began| began < end)
            && fate.ended.is_none_or(|ended| ended > end)
            && fate.admission.is_none_or(|admission| admission.at >= end)
    };
    let waiting = fates(draw, report, |lane| !is_interactive(lane)).filter(is_waiting).count();
    let limits = [api.rpm, api.itpm, api.otpm];
    let mut admissions = report.admissions.iter().filter(|admission| admission.at >= end).peekable();
    if waiting > 0 && admissions.peek().is_none() {
        return Some(f64::INFINITY);
    }
    let mut refill_seconds = [0.0; 3];
    let mut lag: f64 = 0.0;
    for admission in admissions.take(waiting) {
        for (index, seconds) in refill_seconds.iter_mut().enumerate() {
            *seconds += 60.0 * admission.cost[index] / limits[index] as f64;
        }
        let due = refill_seconds.into_iter().fold(0.0, f64::max);
        lag = lag.max(admission.at - end - due);
        if due > 60.0 {
            break;
        }
    }
    (waiting > 0).then_some(lag)
}
