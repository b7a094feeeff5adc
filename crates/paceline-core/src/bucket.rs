//! A token bucket that refills continuously and may go into debt.

use crate::Time;

/// Shortfalls below this are floating-point dust.
const DUST: f64 = 1e-6;

#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    pub capacity: f64,
    /// Per second.
    pub rate: f64,
    level: f64,
    at: Time,
}

impl Bucket {
    pub fn full(now: Time, capacity: f64, rate: f64) -> Self {
        Self { capacity, rate, level: capacity, at: now }
    }

    pub fn per_minute(now: Time, limit: f64) -> Self {
        Self::full(now, limit, limit / 60.0)
    }

    pub fn level(&self, now: Time) -> f64 {
        (self.level + self.rate * now.since(self.at)).min(self.capacity)
    }

    pub fn set_level(&mut self, now: Time, level: f64) {
        self.level = level.min(self.capacity);
        self.at = self.at.max(now);
    }

    /// A negative amount is a refund.
    pub fn take(&mut self, now: Time, amount: f64) {
        self.set_level(now, self.level(now) - amount);
    }

    /// Takes now what will be spent `delay` seconds later, with the refill that runs over meanwhile.
    pub fn book(&mut self, now: Time, delay: f64, amount: f64) {
        let spilled = (self.level(now) + self.rate * delay - self.capacity).max(0.0);
        self.take(now, amount + spilled);
    }

    /// Refills at the old rate up to `now`. What is missing from a grown bucket stays the same.
    pub fn reshape(&mut self, now: Time, capacity: f64, rate: f64) {
        // Left alone, it can still take another node's debit at the time when that was made.
        if (capacity, rate) == (self.capacity, self.rate) {
            return;
        }
        let level = self.level(now) + (capacity - self.capacity).max(0.0);
        (self.capacity, self.rate) = (capacity, rate);
        self.set_level(now, level);
    }

    /// Seconds until the refill brings the level to `wanted`, were there no cap.
    pub fn wait(&self, now: Time, wanted: f64) -> f64 {
        refill_time(wanted - self.level(now), self.rate)
    }
}

pub(crate) fn refill_time(shortfall: f64, rate: f64) -> f64 {
    if shortfall > DUST { shortfall / rate } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_promised_wait_is_exact(limit in 1.0..1e7f64, spent in 0.5..5.0f64, wanted in 0.6..1.0f64) {
            let start = Time::default();
            let mut bucket = Bucket::per_minute(start, limit);
            bucket.take(start, spent * limit);
            let wait = bucket.wait(start, wanted * limit);
            prop_assert!(bucket.wait(start.after(wait - 0.001), wanted * limit) > 0.0);
            prop_assert_eq!(bucket.wait(start.after(wait), wanted * limit), 0.0);
        }

        #[test]
        fn it_never_gives_more_than_its_depth_and_refill(
            steps in prop::collection::vec((0.0..5.0f64, 1.0..600.0f64), 1..200),
        ) {
            let (mut now, mut given) = (Time::default(), 0.0);
            let mut bucket = Bucket::per_minute(now, 600.0);
            for (pause, amount) in steps {
                now = now.after(pause);
                now = now.after(bucket.wait(now, amount));
                bucket.take(now, amount);
                given += amount;
                prop_assert!(given <= 600.001 + 10.0 * now.since(Time::default()));
            }
        }
    }

    #[test]
    fn time_running_backwards_refills_nothing() {
        let later = Time::default().after(30.0);
        let mut bucket = Bucket::per_minute(later, 60.0);
        bucket.take(later, 60.0);
        bucket.take(Time::default(), 1.0);
        assert_eq!(bucket.level(later), -1.0);
    }
}
