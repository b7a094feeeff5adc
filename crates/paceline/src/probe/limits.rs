//! The limits that a probe's calls show: those that replies state, and those that only a refusal gives away.

use paceline_core::{Cause, Dimension, Refusal};
use paceline_journal::evidence::{self, Level, shallow_depth};
use serde::Serialize;

use super::call::Call;

/// Each takes a pass over the calls.
const MOST_LEVELS: usize = 1_000;
/// A bucket of fewer seconds is nearly empty after any call, so its level says nothing.
const LEAST_TELLING_DEPTH: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// A `-limit` header.
    Header,
    /// The most that a `-remaining` header showed.
    Remaining,
    /// A refusal's words.
    Message,
    /// What the probe was using when it was stopped.
    Measured,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limit {
    pub name: Cause,
    /// What `value` counts in a minute. `None` for calls in flight.
    pub counts: Option<Dimension>,
    pub value: f64,
    pub source: Source,
    /// The part of `value` that other traffic took, where it could be measured.
    pub taken_by_others: Option<f64>,
    /// The seconds of quota that may go at once, if that was seen to be under a minute.
    pub burst_seconds: Option<f64>,
    /// The same, if `remaining` is the level of that shallow bucket.
    #[serde(skip)]
    shown_seconds: Option<f64>,
    /// What a ramp adds each minute.
    pub ramp_step: Option<u64>,
}

impl Limit {
    pub fn new(name: Cause, counts: Option<Dimension>, value: f64, source: Source) -> Self {
        Self {
            name,
            counts,
            value: value.round(),
            source,
            taken_by_others: Default::default(),
            burst_seconds: Default::default(),
            shown_seconds: Default::default(),
            ramp_step: Default::default(),
        }
    }

    /// What `remaining` shows when the budget is full.
    pub fn capacity(&self) -> f64 {
        self.shown_seconds.map_or(self.value, |seconds| self.value * seconds / 60.0)
    }

    pub fn available(&self) -> f64 {
        self.value - self.taken_by_others.unwrap_or(0.0)
    }

    /// The share of this budget that the call's reply shows to be left.
    pub fn headroom(&self, call: &Call) -> Option<f64> {
        let dimension = self.counts.filter(|&dimension| self.name == dimension.into())?;
        let left = call.readings[dimension as usize].remaining? as f64 / self.capacity();
        self.shown_seconds.is_none_or(|seconds| seconds >= LEAST_TELLING_DEPTH).then_some(left.min(1.0))
    }
}

pub fn find(calls: &[Call]) -> Vec<Limit> {
    let mut limits: Vec<Limit> = Dimension::ALL.into_iter().filter_map(|it| in_headers(calls, it)).collect();
    let mut seen = Vec::new();
    for (call, refusal) in calls.iter().filter_map(|call| Some((call, call.refusal()?))) {
        // The first of a kind counts: the probe's own traffic raises a ramp.
        if seen.contains(&(refusal.cause, refusal.dimension)) {
            continue;
        }
        seen.push((refusal.cause, refusal.dimension));
        let Some(found) = in_refusal(calls, call, refusal) else { continue };
        match limits.iter_mut().find(|it| (it.name, it.counts) == (found.name, found.counts)) {
            Some(known) if known.source == Source::Header && known.value <= found.value => {}
            Some(known) => *known = found,
            None => limits.push(found),
        }
    }
    for limit in &mut limits {
        limit.taken_by_others = taken_by_others(calls, limit);
        // A shallow bucket refills as the minute's does, so it was empty when that had lost its depth.
        let refused = calls.iter().find(|call| call.refusal().is_some_and(|it| it.cause == limit.name));
        let left =
            refused.filter(|call| call.retry_after() < Some(30.0)).and_then(|call| limit.headroom(call));
        let hidden = left.filter(|&left| left > 0.4).map(|left| 60.0 * (1.0 - left));
        limit.burst_seconds = limit.shown_seconds.or(hidden).map(|seconds| seconds.round().max(1.0));
    }
    limits
}

fn in_headers(calls: &[Call], dimension: Dimension) -> Option<Limit> {
    let served = || calls.iter().filter(|call| call.is_served());
    let readings = || served().map(|call| call.readings[dimension as usize]);
    let limit = |value, source| Limit::new(dimension.into(), Some(dimension), value, source);
    if let Some(stated) = readings().filter_map(|reading| reading.limit).next_back() {
        let shown_seconds = shallow_depth(readings().zip(served().map(|call| call.ended - call.sent)));
        return Some(Limit { shown_seconds, ..limit(stated as f64, Source::Header) });
    }
    let first = served().next()?;
    let before_first =
        first.readings[dimension as usize].remaining? as f64 + first.used_by(first.sent, dimension);
    let fullest = readings().filter_map(|reading| reading.remaining).max()? as f64;
    Some(limit(fullest.max(before_first).max(1.0), Source::Remaining))
}

fn in_refusal(calls: &[Call], call: &Call, refusal: &Refusal) -> Option<Limit> {
    let limit = match refusal.cause {
        Cause::Concurrency => {
            // A call's reply is still on its way to us when its place is free again.
            let in_flight = peak_in_flight(calls.iter(), call.ended - call.sent);
            Limit::new(Cause::Concurrency, None, in_flight as f64, Source::Measured)
        }
        Cause::Ramp => {
            let dimension = refusal.dimension.unwrap_or(Dimension::InputTokens);
            // Whether it slides or follows the clock, the window began a minute before it has room again.
            let since = call.ended + call.retry_after().unwrap_or(0.0).min(60.0) - 61.0;
            let measured = used_by(calls, call.sent, dimension) - used_by(calls, since, dimension);
            let stated = refusal.ramp.allowance.map(|allowance| (allowance as f64, Source::Message));
            let (value, source) = stated.unwrap_or((measured, Source::Measured));
            Limit { ramp_step: refusal.ramp.step, ..Limit::new(Cause::Ramp, Some(dimension), value, source) }
        }
        Cause::Requests | Cause::InputTokens | Cause::OutputTokens | Cause::Workspace | Cause::Oversize => {
            let name = if refusal.cause == Cause::Oversize { Cause::InputTokens } else { refusal.cause };
            Limit::new(name, Some(refusal.dimension?), refusal.limit? as f64, Source::Message)
        }
        _ => return None,
    };
    (limit.value > 0.0).then_some(limit)
}

pub fn used_by(calls: &[Call], time: f64, dimension: Dimension) -> f64 {
    calls.iter().map(|call| call.used_by(time, dimension)).sum()
}

/// The most served calls that ran together, taking each to end `early` seconds before we saw it end.
pub fn peak_in_flight<'a>(calls: impl Iterator<Item = &'a Call>, early: f64) -> usize {
    let served = calls.filter(|call| call.is_served());
    let mut changes: Vec<(f64, isize)> =
        served.flat_map(|call| [(call.sent, 1), ((call.ended - early).max(call.sent + 1e-6), -1)]).collect();
    changes.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    let levels = changes.iter().scan(0, |level, (_, change)| {
        *level += change;
        Some(*level)
    });
    levels.max().unwrap_or(0) as usize
}

fn taken_by_others(calls: &[Call], limit: &Limit) -> Option<f64> {
    let dimension = limit.counts?;
    let is_from_start = matches!(dimension, Dimension::Requests | Dimension::InputTokens);
    let level = |call: &Call| {
        let at = if is_from_start { call.sent } else { call.ended };
        // An empty bucket may hide a debt.
        let headroom = limit.headroom(call).filter(|&headroom| headroom > 0.0)?;
        Some(Level { at, remaining: headroom * limit.capacity(), spent: used_by(calls, at, dimension) })
    };
    let served = calls.iter().filter(|call| call.is_served());
    let mut levels: Vec<_> =
        served.step_by(calls.len().div_ceil(MOST_LEVELS).max(1)).filter_map(level).collect();
    levels.sort_by(|a, b| a.at.total_cmp(&b.at));
    evidence::taken_by_others(&levels, dimension, limit.value, limit.capacity()).filter(|&taken| taken > 0.0)
}
