//! A pool's minutes: the busy spells among them, and a plot that no spell can vanish from.

use std::collections::BTreeMap;

use paceline_core::Cause;

use super::{Step, Timeline, tally::LOW};
use crate::{
    Period,
    sums::{Minute, Sum},
};

const MINUTE_MS: u64 = Minute::STEP_MS;
/// A minute is busy if this share of its calls were troubled.
const TROUBLED_SHARE: f64 = 0.1;
/// Some requests are always malformed, so errors that have nothing to do with limits must be commoner.
const REJECTED_SHARE: f64 = 0.5;
/// Fewer troubled calls are no spell.
const LEAST_TROUBLED: u64 = 3;
/// A longer quiet ends a spell.
const LONGEST_GAP_MS: u64 = 2 * MINUTE_MS;
const MOST_STEPS: u64 = 360;

/// By their starts.
#[derive(Default)]
pub(super) struct Minutes(pub BTreeMap<u64, Minute>);

pub(super) struct BusySpell {
    pub period: Period,
    pub sum: Minute,
}

impl BusySpell {
    /// In seconds of waiting, with one for each troubled call, since not every trouble has a cause.
    pub fn harm(&self) -> f64 {
        self.sum.harm.values().sum::<f64>() + (self.sum.troubled + self.sum.rejected) as f64
    }

    pub fn likely_cause(&self) -> Option<Cause> {
        self.sum.harm.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(&cause, _)| cause)
    }
}

impl Minutes {
    /// The worst first.
    pub fn spells(&self) -> Vec<BusySpell> {
        let mut spells: Vec<BusySpell> = Vec::new();
        for (&start_ms, minute) in
            self.0.iter().filter(|(_, minute)| is_troubled(minute) || is_at_limit(minute))
        {
            let whole = Period { since_ms: start_ms, until_ms: start_ms + MINUTE_MS };
            let period = minute.trouble.filter(|_| is_troubled(minute)).unwrap_or(whole);
            match spells.last_mut().filter(|last| period.since_ms <= last.period.until_ms + LONGEST_GAP_MS) {
                Some(last) => {
                    last.period.since_ms = last.period.since_ms.min(period.since_ms);
                    last.period.until_ms = period.until_ms;
                    last.sum.merge(minute);
                }
                None => spells.push(BusySpell { period, sum: minute.clone() }),
            }
        }
        spells.retain(|spell| {
            spell.sum.troubled + spell.sum.rejected >= LEAST_TROUBLED || is_at_limit(&spell.sum)
        });
        spells.sort_by(|a, b| b.harm().total_cmp(&a.harm()).then(b.period.since_ms.cmp(&a.period.since_ms)));
        spells
    }

    /// The start of the period, up to the minute in which it has had that many records.
    pub fn first_part(&self, period: Period, most_records: u64) -> Period {
        let mut records = 0;
        let mut minutes = self.0.range(period.rounded_to(MINUTE_MS).since_ms..);
        let last = minutes.find(|(_, minute)| {
            records += minute.records;
            records >= most_records
        });
        last.map_or(period, |(start_ms, _)| {
            period.within(Period { since_ms: 0, until_ms: start_ms + MINUTE_MS })
        })
    }

    /// Each step shows its worst minute, and the sum of its failures.
    pub fn timeline(&self, period: Period) -> Timeline {
        let step_ms = period.until_ms.saturating_sub(period.since_ms).div_ceil(MOST_STEPS * MINUTE_MS).max(1)
            * MINUTE_MS;
        let Period { since_ms, until_ms } = period.rounded_to(step_ms);
        let mut limits = [None; 3];
        let step = |start_ms: u64| {
            let mut step = Step::default();
            for minute in self.0.range(start_ms..start_ms + step_ms).map(|(_, minute)| minute) {
                step.attempts += minute.attempts;
                step.refusals += minute.failed;
                step.mean_wait_seconds =
                    step.mean_wait_seconds.max(minute.waited_seconds / minute.records as f64);
                for (index, limit) in limits.iter_mut().enumerate() {
                    *limit = minute.limit[index].or(*limit);
                    let used = limit.map(|limit| minute.used[index] as f64 / limit as f64);
                    step.used[index] = used.into_iter().chain(step.used[index]).reduce(f64::max);
                    let headroom = minute.headroom[index].map(f64::from);
                    step.headroom[index] = headroom.into_iter().chain(step.headroom[index]).reduce(f64::min);
                }
            }
            step.used = std::array::from_fn(|index| step.used[index].or(limits[index].and(Some(0.0))));
            step
        };
        Timeline {
            start_ms: since_ms,
            step_ms,
            steps: (since_ms..until_ms).step_by(step_ms as usize).map(step).collect(),
        }
    }
}

fn is_troubled(minute: &Minute) -> bool {
    let records = minute.records as f64;
    minute.troubled as f64 >= TROUBLED_SHARE * records || minute.rejected as f64 >= REJECTED_SHARE * records
}

/// A bucket that holds only seconds of quota always shows little headroom, so the use must be high too.
fn is_at_limit(minute: &Minute) -> bool {
    (0..3).any(|index| {
        let is_low = minute.headroom[index].is_some_and(|headroom| f64::from(headroom) < LOW);
        is_low && minute.limit[index].is_some_and(|limit| minute.used[index] >= limit / 2)
    })
}
