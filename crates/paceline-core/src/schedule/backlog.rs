//! The calls of one flow that have yet to leave, those that were told to come back included. It says how many are ahead
//! of a call, and holds nobody up.

use std::{collections::BTreeSet, time::Duration};

use roaring::RoaringTreemap;

use crate::Time;

/// A caller that is this late is no longer counted.
const OVERDUE: Duration = Duration::from_secs(10);
/// If so many in a row do not come back, their program has ended or never retries.
const MOST_MISSED: u32 = 16;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    positions: RoaringTreemap,
    /// When each of those that are away is due.
    away: BTreeSet<(Time, u64)>,
    missed: u32,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    pub fn calls_before(&self, position: u64) -> u64 {
        self.positions.rank(position) - u64::from(self.positions.contains(position))
    }

    pub fn add(&mut self, position: u64) {
        self.positions.insert(position);
    }

    pub fn remove(&mut self, position: u64) {
        self.positions.remove(position);
    }

    pub fn expect_back(&mut self, position: u64, due: Time) {
        self.add(position);
        self.away.insert((due, position));
    }

    pub fn on_return(&mut self, position: u64, due: Time) {
        self.away.remove(&(due, position));
        self.missed = 0;
    }

    pub fn forget_overdue(&mut self, now: Time) {
        while let Some(&(due, position)) = self.away.first()
            && now.since(due) > OVERDUE
        {
            self.away.pop_first();
            self.positions.remove(position);
            self.missed += 1;
        }
        if self.missed >= MOST_MISSED {
            self.forget_all_away();
        }
    }

    pub fn forget_all_away(&mut self) {
        for (_, position) in std::mem::take(&mut self.away) {
            self.positions.remove(position);
        }
        self.missed = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::SECOND;

    #[test]
    fn calls_that_are_away_count_until_many_have_failed_to_come_back() {
        let start = Time::default();
        let mut backlog = Backlog::default();
        (0..100).for_each(|number| backlog.expect_back(number.into(), start + number * SECOND));
        backlog.forget_overdue(start + 20 * SECOND);
        assert_eq!(backlog.calls_before(100), 90);
        backlog.forget_overdue(start + 30 * SECOND);
        assert!(backlog.is_empty());
    }
}
