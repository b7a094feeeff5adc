//! What a journal shows of the API: its limits, stated or not, and the pace of its replies.

use paceline_core::{Attempt, Cause, Dimension, Fate, RampFigures, Reading, Record};
use paceline_journal::evidence::{
    LEAST_OUTSIDE_SHARE, Level, deepest_draw, is_burst_refusal, median, shallow_depth, taken_by_others,
};

use crate::what_if::{Call, Hidden, Limits, Pace, Traffic};

/// A budget with less than this share left is nearly empty.
const LOW: f64 = 0.1;
/// A `reset` this many seconds away is as good as now.
const FULL_WITHIN: f64 = 2.0;

/// An attempt that finished.
struct Served {
    sent: f64,
    seconds: f64,
    cost: [f64; 3],
    in_flight: u32,
    outside: [f64; 3],
    readings: [Reading; 4],
}

#[derive(Default)]
pub(super) struct Evidence {
    served: Vec<Served>,
    /// The latest, and the end of the attempt that stated it.
    limits: [(u64, Option<u64>); 3],
    max_tokens: Option<u64>,
    /// The fewest calls in flight with which one was refused for their number.
    refused_at_concurrency: Option<u32>,
    /// Requests, and tokens, were refused while most of their budget was left.
    has_bursts: [bool; 2],
    ramps: [Option<RampFigures>; 2],
    has_unstated_ramp: bool,
    has_workspace_limit: bool,
}

impl Evidence {
    pub fn add(&mut self, Record { attempt, ended_ms, .. }: &Record, sent: f64, call: Call) {
        let &Attempt { in_flight, outside, readings, .. } = attempt;
        self.max_tokens = self.max_tokens.max(attempt.max_tokens);
        self.has_workspace_limit |= readings[Dimension::Tokens as usize].limit.is_some();
        for (latest, reading) in
            self.limits.iter_mut().zip(readings).filter(|(_, reading)| reading.limit.is_some())
        {
            *latest = (*ended_ms, reading.limit);
        }
        match attempt.fate {
            Fate::Finished if attempt.tokens.is_some() => {
                let cost = [1, call.input, call.output].map(|amount| amount as f64);
                self.served.push(Served {
                    sent,
                    seconds: attempt.duration.as_secs_f64(),
                    cost,
                    in_flight,
                    outside,
                    readings,
                });
            }
            Fate::Failed(Cause::Concurrency) => {
                self.refused_at_concurrency =
                    Some(self.refused_at_concurrency.map_or(in_flight, |least| least.min(in_flight)));
            }
            Fate::Failed(Cause::Ramp)
                if attempt.ramp.allowance.and(attempt.ramp.step).is_some_and(|step| step > 0) =>
            {
                let on_output = attempt.refused_on == Some(Dimension::OutputTokens);
                self.ramps[usize::from(on_output)].get_or_insert(attempt.ramp);
            }
            Fate::Failed(Cause::Ramp) => self.has_unstated_ramp = true,
            Fate::Failed(Cause::Requests) => {
                self.has_bursts[0] |= is_burst_refusal(attempt, Dimension::Requests)
            }
            Fate::Failed(Cause::InputTokens) => {
                self.has_bursts[1] |= is_burst_refusal(attempt, Dimension::InputTokens)
            }
            Fate::Failed(Cause::OutputTokens) => {
                self.has_bursts[1] |= is_burst_refusal(attempt, Dimension::OutputTokens)
            }
            _ => {}
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.served.extend(other.served);
        self.limits = [0, 1, 2].map(|index| self.limits[index].max(other.limits[index]));
        self.max_tokens = self.max_tokens.max(other.max_tokens);
        self.refused_at_concurrency =
            self.refused_at_concurrency.into_iter().chain(other.refused_at_concurrency).min();
        self.has_bursts = [0, 1].map(|index| self.has_bursts[index] || other.has_bursts[index]);
        self.ramps = [0, 1].map(|index| self.ramps[index].or(other.ramps[index]));
        self.has_unstated_ramp |= other.has_unstated_ramp;
        self.has_workspace_limit |= other.has_workspace_limit;
    }

    /// With no calls yet.
    pub fn into_traffic(mut self) -> Traffic {
        self.served.sort_by(|a, b| a.sent.total_cmp(&b.sent));
        let limits = self.limits.map(|(_, limit)| limit);
        let served = || self.served.iter();
        let draws = |index: usize| served().map(move |call| (call.sent, call.cost[index]));
        let deepest = |index: usize| limits[index].map(|limit| deepest_draw(draws(index), limit as f64));
        let shallow =
            [0, 1, 2].map(|index| shallow_depth(served().map(|call| (call.readings[index], call.seconds))));
        let on_tokens =
            deepest(1).into_iter().chain(deepest(2)).reduce(f64::max).filter(|_| self.has_bursts[1]);
        let hidden = Hidden {
            concurrency: self.refused_at_concurrency.map(|refused| self.concurrency(refused)),
            burst_seconds: [
                shallow[0].or(deepest(0).filter(|_| self.has_bursts[0])),
                shallow[1].or(shallow[2]).or(on_tokens),
            ],
            ramps: self.ramps,
            outside: self.outside(limits, shallow),
            ..Hidden::default()
        };
        let left_out = [
            (self.has_unstated_ramp && self.ramps == [None; 2], "a ramp whose size the API did not state"),
            (self.has_workspace_limit, "a workspace's own limit"),
        ];
        let notes = left_out.into_iter().filter(|(is_seen, _)| *is_seen);
        let notes =
            notes.map(|(_, what)| format!("The journal shows {what}, which is not simulated.")).collect();
        Traffic {
            pace: self.pace().unwrap_or_default(),
            limits,
            hidden,
            max_tokens: self.max_tokens,
            notes,
            ..Traffic::default()
        }
    }

    /// A call may leave just before the end of another is seen, so the highest count that was served can be
    /// too high. The cap is the highest that was served often.
    fn concurrency(&self, refused: u32) -> u64 {
        let mut counts: Vec<_> = self.served.iter().map(|call| call.in_flight).collect();
        counts.sort_unstable();
        let often = counts.get(counts.len() * 9 / 10).copied().unwrap_or(0);
        often.max(refused.saturating_sub(1)).max(1).into()
    }

    /// The median of the later half, since the gateway's estimate takes a while to form.
    fn outside(&self, limits: Limits, shallow: [Option<f64>; 3]) -> [f64; 3] {
        let later = || self.served[self.served.len() / 2..].iter();
        std::array::from_fn(|index| {
            // What a shallow bucket cannot hold was taken by nobody.
            let full_in = median(later().filter_map(|call| call.readings[index].full_in));
            let is_spilling = shallow[index].and(full_in).is_some_and(|seconds| seconds <= FULL_WITHIN);
            let share = median(later().map(|call| call.outside[index]));
            let is_plain = shallow[index].is_none() && index != Dimension::OutputTokens as usize;
            let share = limits[index]
                .filter(|_| is_plain)
                .and_then(|limit| self.share_of_others(index, limit as f64))
                .or(share);
            let share = share.filter(|&share| share >= LEAST_OUTSIDE_SHARE && !is_spilling);
            share.zip(limits[index]).map_or(0.0, |(share, limit)| share * limit as f64)
        })
    }

    /// While the budget stays nearly empty, since a window that is not would seem to lose all its refill. The
    /// gateway's own estimate is slow to show others after a burst.
    fn share_of_others(&self, index: usize, limit: f64) -> Option<f64> {
        let mut spent = 0.0;
        let low_level = |call: &Served| {
            spent += call.cost[index];
            let remaining = call.readings[index].remaining? as f64;
            (remaining < LOW * limit).then_some(Level { at: call.sent, remaining, spent })
        };
        let levels: Vec<_> = self.served.iter().filter_map(low_level).collect();
        Some(taken_by_others(&levels, Dimension::ALL[index], limit, 2.0 * LOW * limit)? / limit)
    }

    /// The straight line through durations and reply lengths. It keeps the mean duration in any case.
    fn pace(&self) -> Option<Pace> {
        let count = Some(self.served.len() as f64).filter(|&count| count > 0.0)?;
        let mean = |value: &dyn Fn(&Served) -> f64| self.served.iter().map(value).sum::<f64>() / count;
        let output = mean(&|call| call.cost[2]);
        let seconds = mean(&|call| call.seconds);
        let variance = mean(&|call| (call.cost[2] - output).powi(2));
        let slope = match variance > 0.0 {
            true => mean(&|call| (call.cost[2] - output) * (call.seconds - seconds)) / variance,
            false => 1.0 / Pace::default().tokens_per_second,
        };
        let per_token = slope.min(seconds / output.max(1.0)).max(1e-6);
        Some(Pace {
            first_token_seconds: (seconds - per_token * output).max(0.0),
            tokens_per_second: 1.0 / per_token,
        })
    }
}
