//! A token bucket that refills continuously and may go into debt.

use std::time::Duration;

use crate::{Time, amounts::Rate};

/// In limits. Recordings show debts of up to eight.
const DEEPEST_DEBT: f64 = 15.0;

#[derive(Clone, Debug)]
pub(super) struct Bucket {
    pub capacity: f64,
    pub rate: Rate,
    level: f64,
    /// Moved only by a real change, so that another node's debit can be taken at the time when it was made.
    at: Time,
}

impl Bucket {
    pub fn full(now: Time, capacity: f64, rate: Rate) -> Self {
        Self { capacity, rate, level: capacity, at: now }
    }

    pub fn per_minute(now: Time, limit: f64) -> Self {
        Self::full(now, limit, Rate::per_minute(limit))
    }

    pub fn level(&self, now: Time) -> f64 {
        (self.level + self.rate.over(now.since(self.at))).min(self.capacity)
    }

    pub fn set_level(&mut self, now: Time, level: f64) {
        let deepest = DEEPEST_DEBT * self.capacity.max(self.rate.over(crate::time::MINUTE));
        self.level = level.clamp(-deepest, self.capacity);
        self.at = self.at.max(now);
    }

    /// A negative amount is a refund.
    pub fn take(&mut self, now: Time, amount: f64) {
        if amount != 0.0 {
            self.set_level(now, self.level(now) - amount);
        }
    }

    /// Refills at the old rate up to `now`.
    pub fn reshape(&mut self, now: Time, capacity: f64, rate: Rate) {
        if (capacity, rate) == (self.capacity, self.rate) {
            return;
        }
        let level = self.level(now);
        self.capacity = capacity;
        self.rate = rate;
        self.set_level(now, level);
    }

    /// Until the refill brings the level to `wanted`, were there no cap.
    pub fn wait(&self, now: Time, wanted: f64) -> Duration {
        self.rate.time_for(wanted - self.level(now))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::time::seconds;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_promised_wait_is_exact(limit in 1.0..1e7f64, spent in 0.5..5.0f64, wanted in 0.6..1.0f64) {
            let start = Time::default();
            let mut bucket = Bucket::per_minute(start, limit);
            bucket.take(start, spent * limit);
            let end = start + bucket.wait(start, wanted * limit);
            prop_assert!(!bucket.wait(end - seconds(0.001), wanted * limit).is_zero());
            prop_assert!(bucket.wait(end, wanted * limit).is_zero());
        }

        #[test]
        fn it_never_gives_more_than_its_depth_and_refill(
            steps in prop::collection::vec((0.0..5.0f64, 1.0..600.0f64), 1..200),
        ) {
            let (mut now, mut given) = (Time::default(), 0.0);
            let mut bucket = Bucket::per_minute(now, 600.0);
            for (pause, amount) in steps {
                now = now + seconds(pause);
                now = now + bucket.wait(now, amount);
                bucket.take(now, amount);
                given += amount;
                prop_assert!(given <= 600.001 + 10.0 * Duration::from(now).as_secs_f64());
            }
        }
    }

    #[test]
    fn time_running_backwards_refills_nothing() {
        let later = Time::from(seconds(30.0));
        let mut bucket = Bucket::per_minute(later, 60.0);
        bucket.take(later, 60.0);
        bucket.take(Time::default(), 1.0);
        assert_eq!(bucket.level(later), -1.0);
    }
}
