//! What a pool, a workspace or a key has spent in the last two minutes.

use std::{collections::VecDeque, time::Duration};

use super::HEADER_LAG;
use crate::{
    Dimension, Time,
    amounts::{Amounts, Rate},
    time::{MINUTE, SECOND},
};

/// A minute, and the time by which the API's count of it may lag ours.
pub(super) const WINDOW: Duration = Duration::from_millis(60_300);
/// A ramp compares one minute with the one before.
const KEPT: Duration = Duration::from_secs(125);
/// By how much a header's minute may begin before ours.
const STALENESS: Duration = Duration::from_secs(5);
/// By how much a limiter's estimate of a call's input, which it corrects at the first token, may be too high.
const OVERCHARGE: f64 = 0.4;
/// Debits this close together share an entry, which bounds the length.
const GRAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    entries: VecDeque<(Time, Amounts)>,
    /// It may include a few seconds more.
    pub last_minute: Amounts,
    summed: Time,
}

impl History {
    /// Adds to what was spent at `at`, which may be past.
    pub fn add(&mut self, at: Time, amounts: Amounts) {
        let next = self.entries.partition_point(|&(began, _)| began <= at);
        match next.checked_sub(1).map(|index| &mut self.entries[index]) {
            Some((began, sum)) if at.since(*began) < GRAIN => *sum += amounts,
            _ => self.entries.insert(next, (at, amounts)),
        }
        self.last_minute += amounts;
        if at.since(self.summed) >= SECOND {
            self.summed = at;
            let recent =
                self.entries.iter().rev().take_while(|(began, _)| at.since(*began) < MINUTE + STALENESS);
            self.last_minute = recent.fold(Amounts::default(), |sum, &(_, amounts)| sum + amounts);
        }
        while self.entries.pop_front_if(|(began, _)| at.since(*began) > KEPT).is_some() {}
    }

    /// Oldest first.
    pub fn between(
        &self,
        start: Time,
        end: Time,
        dimension: Dimension,
    ) -> impl DoubleEndedIterator<Item = (Time, f64)> {
        let first = self.entries.partition_point(|&(at, _)| at < start);
        let last = self.entries.partition_point(|&(at, _)| at <= end).max(first);
        self.entries.range(first..last).map(move |&(at, amounts)| (at, amounts.of(dimension)))
    }

    pub fn total(&self, start: Time, end: Time, dimension: Dimension) -> f64 {
        self.between(start, end, dimension).map(|(_, amount)| amount).sum::<f64>().max(0.0)
    }

    /// Whether no call has left for this long.
    pub fn is_silent(&self, now: Time, span: Duration) -> bool {
        self.total(now - span, now, Dimension::Requests) < 0.5
    }

    /// What a window may hold against us for a moment, beyond what we spent. A refusal for that would ask us to
    /// wait until the window ends, and its rest would be lost.
    pub fn passing_overcharge(&self, now: Time, dimension: Dimension) -> f64 {
        match dimension {
            Dimension::InputTokens => OVERCHARGE * self.total(now - HEADER_LAG, now, dimension),
            _ => 0.0,
        }
    }

    /// How far a bucket that refills at `rate` had been drawn down at `end`.
    pub fn drawn(&self, end: Time, dimension: Dimension, rate: Rate) -> f64 {
        let mut spent = 0.0;
        let mut deepest = 0.0;
        for (at, amount) in self.between(Time::default(), end, dimension).rev() {
            spent += amount;
            deepest = f64::max(deepest, spent - rate.over(end.since(at)));
        }
        deepest
    }
}
