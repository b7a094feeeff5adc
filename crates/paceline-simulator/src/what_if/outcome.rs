//! What came of some traffic, in a simulation or in fact.

use std::collections::BTreeMap;

use paceline_core::Cause;
use paceline_emulator::RefusalKind;
use serde::Serialize;

use crate::{Report, Sender, report::percentile};

/// Shorter waits are the spacing of calls that came together, and show no limit.
const LEAST_MEAN_HOLD: f64 = 0.01;

/// In seconds, from a call's making until it left for the API for the last time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Waits {
    pub p50: f64,
    pub p95: f64,
    pub longest: f64,
}

impl Waits {
    pub fn of(waits: impl Iterator<Item = f64>) -> Option<Self> {
        let mut waits: Vec<_> = waits.collect();
        waits.sort_by(f64::total_cmp);
        let at = |percent| percentile(&waits, percent);
        Some(Self { p50: at(50)?, p95: at(95)?, longest: at(100)? })
    }
}

/// A call that the API took.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: f64,
    pub waited: f64,
    /// Requests, input and output, as charged.
    pub cost: [f64; 3],
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub calls: usize,
    pub finished: usize,
    /// The API's 429s.
    pub refusals: u64,
    /// Attempts that Paceline answered unsent, with a time to come back.
    pub turned_away: usize,
    /// From the first call until the last had finished or was given up.
    pub seconds: f64,
    /// Of the calls that finished.
    pub wait_seconds: Option<Waits>,
    /// What held calls longest or, where nothing holds them, refused most.
    pub binding: Option<Cause>,
    #[serde(skip)]
    pub sent: Vec<Sent>,
}

impl Outcome {
    pub(super) fn is_within(&self, p95_wait: f64) -> bool {
        self.finished == self.calls && self.wait_seconds.is_some_and(|waits| waits.p95 <= p95_wait)
    }

    pub(super) fn of(report: Report, sender: Sender) -> Self {
        let mut refused = BTreeMap::new();
        for (&kind, &count) in &report.api.refusals {
            *refused.entry(cause_of(kind)).or_default() += count as f64;
        }
        let held = if sender == Sender::Paceline { report.held } else { BTreeMap::new() };
        let sent =
            report.admissions.iter().map(|call| Sent { at: call.at, waited: call.waited, cost: call.cost });
        Self {
            calls: report.calls,
            finished: report.finished,
            refusals: report.api.rate_limited(),
            turned_away: report.turned_away,
            seconds: report.seconds,
            wait_seconds: Waits::of(report.admissions.iter().map(|call| call.waited)),
            binding: binding(held, refused, report.calls),
            sent: sent.collect(),
        }
    }
}

/// From the seconds that each limit held calls, and the number that it refused.
pub(super) fn binding(
    mut held: BTreeMap<Cause, f64>,
    refused: BTreeMap<Cause, f64>,
    calls: usize,
) -> Option<Cause> {
    held.retain(|_, seconds| *seconds > LEAST_MEAN_HOLD * calls as f64);
    let most = |amounts: BTreeMap<Cause, f64>| amounts.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    most(held).or(most(refused)).map(|(cause, _)| cause)
}

fn cause_of(kind: RefusalKind) -> Cause {
    match kind {
        RefusalKind::Requests => Cause::Requests,
        RefusalKind::InputTokens => Cause::InputTokens,
        RefusalKind::OutputTokens => Cause::OutputTokens,
        RefusalKind::Workspace => Cause::Workspace,
        RefusalKind::InputRamp | RefusalKind::OutputRamp => Cause::Ramp,
        RefusalKind::Concurrency => Cause::Concurrency,
        RefusalKind::SpendCap => Cause::SpendCap,
        RefusalKind::Oversize => Cause::Oversize,
        RefusalKind::Overloaded | RefusalKind::StreamError => Cause::Overloaded,
        RefusalKind::ServerError => Cause::ServerError,
        RefusalKind::Key => Cause::Unknown,
        RefusalKind::Unreachable => Cause::Unreachable,
    }
}
