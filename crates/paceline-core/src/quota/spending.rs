//! What each tenant has spent today and this month, in US dollars.
//!
//! Each run of each gateway counts only its own calls, and a total is the sum over runs. So counts from a file or
//! from other nodes can be merged in any order and any number of times.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{Digest, Time};

/// Well within the time for which a fleet's log is kept, so that a new node always finds every count in it.
const PUBLISH_ALL_EVERY: Duration = Duration::from_secs(60);

/// A day in UTC, written as one number: 20270131.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Day(pub u32);

impl Day {
    fn month(self) -> u32 {
        self.0 / 100
    }
}

/// What one run has spent for one tenant. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    tenant: Digest,
    run: u64,
    /// Rises with each change.
    version: u64,
    day: Day,
    day_usd: f64,
    month_usd: f64,
    in_flight_usd: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Total {
    pub day_usd: f64,
    pub month_usd: f64,
    pub in_flight_usd: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Spending {
    pub run: u64,
    /// The other runs that will still report how their calls in flight have ended.
    pub live_runs: Vec<u64>,
    /// Since it was last saved.
    pub has_changed: bool,
    pub publish_all_at: Time,
    today: Day,
    counts: BTreeMap<(Digest, u64), Spent>,
    unpublished: BTreeSet<Digest>,
}

impl Spending {
    pub fn set_day(&mut self, today: Day) {
        if std::mem::replace(&mut self.today, today) != today {
            self.counts.retain(|_, spent| spent.day.month() >= today.month() || spent.run == self.run);
        }
    }

    /// Adds to this run's count, and replaces its estimate of the calls in flight.
    pub fn add(&mut self, tenant: Digest, usd: f64, in_flight_usd: f64) {
        let new = Spent { tenant, run: self.run, ..Spent::default() };
        let own = self.counts.entry((tenant, self.run)).or_insert(new);
        if own.day.month() < self.today.month() {
            own.month_usd = 0.0;
        }
        if own.day < self.today {
            own.day = self.today;
            own.day_usd = 0.0;
        }
        own.day_usd += usd;
        own.month_usd += usd;
        own.in_flight_usd = in_flight_usd;
        own.version += 1;
        self.has_changed = true;
        self.unpublished.insert(tenant);
    }

    pub fn total(&self, tenant: Digest) -> Total {
        let mut total = Total::default();
        for spent in self.counts.range((tenant, 0)..=(tenant, u64::MAX)).map(|(_, spent)| spent) {
            // The calls of a run that has died were paid for, and nobody will say how much.
            let is_live = spent.run == self.run || self.live_runs.contains(&spent.run);
            let lost_usd = if is_live { 0.0 } else { spent.in_flight_usd };
            total.in_flight_usd += spent.in_flight_usd - lost_usd;
            if spent.day >= self.today {
                total.day_usd += spent.day_usd + lost_usd;
            }
            if spent.day.month() >= self.today.month() {
                total.month_usd += spent.month_usd + lost_usd;
            }
        }
        total
    }

    pub fn merge(&mut self, others: &[Spent]) {
        for &other in others.iter().filter(|other| other.day.month() >= self.today.month()) {
            let key = (other.tenant, other.run);
            if self.counts.get(&key).is_none_or(|known| known.version < other.version) {
                self.counts.insert(key, other);
                self.has_changed = true;
            }
        }
    }

    pub fn all(&self) -> Vec<Spent> {
        self.counts.values().copied().collect()
    }

    /// What the other nodes have yet to hear.
    pub fn publish(&mut self, now: Time) -> Vec<Spent> {
        let changed = std::mem::take(&mut self.unpublished);
        if now < self.publish_all_at {
            return changed.into_iter().map(|tenant| self.counts[&(tenant, self.run)]).collect();
        }
        self.publish_all_at = now + PUBLISH_ALL_EVERY;
        self.all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEAM: Digest = Digest(1);

    fn run(run: u64, day: u32) -> Spending {
        Spending { run, today: Day(day), ..Spending::default() }
    }

    fn sums(spending: &Spending) -> [f64; 3] {
        let total = spending.total(TEAM);
        [total.day_usd, total.month_usd, total.in_flight_usd]
    }

    #[test]
    fn a_new_day_and_a_new_month_start_from_nothing() {
        let mut spending = run(1, 20270130);
        spending.add(TEAM, 2.0, 0.0);
        spending.set_day(Day(20270131));
        assert_eq!(sums(&spending), [0.0, 2.0, 0.0]);
        spending.add(TEAM, 1.0, 0.0);
        assert_eq!(sums(&spending), [1.0, 3.0, 0.0]);
        spending.set_day(Day(20270201));
        spending.add(TEAM, 0.5, 0.0);
        assert_eq!(sums(&spending), [0.5, 0.5, 0.0]);
    }

    #[test]
    fn counts_merge_in_any_order_and_a_dead_runs_calls_in_flight_are_spent() {
        let (mut other, mut own) = (run(1, 20270130), run(2, 20270130));
        other.add(TEAM, 1.0, 4.0);
        let older = other.all();
        other.add(TEAM, 1.0, 0.5);
        own.add(TEAM, 8.0, 0.0);
        for counts in [&older, &other.all(), &older, &other.all()] {
            own.merge(counts);
        }
        assert_eq!(sums(&own), [10.5, 10.5, 0.0]);
        own.live_runs.push(1);
        assert_eq!(sums(&own), [10.0, 10.0, 0.5]);
    }
}
