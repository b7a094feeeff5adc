//! A limit counted as a bucket of a minute, and a shallower one. Headers show one of the two.
//!
//! Between events a level moves in a straight line, at the refill rate less the speed of all the replies
//! being generated. Live charging is therefore exact, and costs the same however many calls are in flight.

use std::{collections::VecDeque, time::Duration};

use crate::budget::{Budget, Reading, Shape, TOLERANCE};

#[derive(Debug)]
pub(crate) struct Buckets {
    limit: u64,
    burst_seconds: f64,
    minute: Bucket,
    burst: Bucket,
    shows_burst: bool,
    header_lag: Duration,
    /// The bucket that is shown, after each change, back to the last one that is at least `header_lag` old.
    history: VecDeque<Bucket>,
    deepest_debt: f64,
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    at: Duration,
    level: f64,
    capacity: f64,
    refill_per_second: f64,
    drain_per_second: f64,
}

impl Buckets {
    pub fn full(now: Duration, shape: Shape, shows_burst: bool, header_lag: Duration) -> Self {
        let Shape { limit, burst_seconds, .. } = shape;
        let bottomless =
            Bucket { at: now, level: f64::MAX, capacity: 0.0, refill_per_second: 0.0, drain_per_second: 0.0 };
        let mut budget = Self {
            limit,
            burst_seconds,
            minute: bottomless,
            burst: bottomless,
            shows_burst,
            header_lag,
            history: VecDeque::new(),
            deepest_debt: 0.0,
        };
        budget.set_limit(limit);
        budget
    }

    fn change(&mut self, change: impl Fn(&mut Bucket)) {
        for bucket in [&mut self.minute, &mut self.burst] {
            change(bucket);
            bucket.level = bucket.level.min(bucket.capacity);
        }
        self.history.push_back(if self.shows_burst { self.burst } else { self.minute });
        self.advance(self.minute.at);
    }
}

impl Budget for Buckets {
    fn limit(&self) -> u64 {
        self.limit
    }

    fn deepest_debt(&self) -> f64 {
        self.deepest_debt
    }

    fn available(&self) -> f64 {
        self.minute.level.min(self.burst.level).max(0.0)
    }

    fn wait_for(&self, need: f64) -> Option<f64> {
        let shortfall = self.minute.shortfall(need).max(self.burst.shortfall(need));
        (shortfall > TOLERANCE).then(|| (shortfall - TOLERANCE / 2.0) / self.minute.refill_per_second)
    }

    fn reading(&self) -> Reading {
        let shown = self.history[0].advanced(self.minute.at.saturating_sub(self.header_lag));
        Reading {
            limit: (60.0 * shown.refill_per_second).round() as u64,
            level: shown.level,
            full_at_seconds: shown.at.as_secs_f64()
                + (shown.capacity - shown.level) / shown.refill_per_second,
        }
    }

    fn advance(&mut self, now: Duration) {
        self.minute = self.minute.advanced(now);
        self.burst = self.burst.advanced(now);
        self.deepest_debt = self.deepest_debt.max(-self.minute.level);
        while self.history.get(1).is_some_and(|next| next.at + self.header_lag <= now) {
            self.history.pop_front();
        }
    }

    fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
        self.minute.capacity = limit as f64 * (self.burst_seconds / 60.0).max(1.0);
        self.burst.capacity = (limit as f64 * self.burst_seconds / 60.0).max(1.0);
        self.change(|bucket| bucket.refill_per_second = limit as f64 / 60.0);
    }

    fn charge(&mut self, amount: f64) {
        self.change(|bucket| bucket.level -= amount);
    }

    fn correct(&mut self, _charged_at: Duration, amount: f64) {
        self.charge(amount);
    }

    fn add_drain(&mut self, per_second: f64) {
        self.change(|bucket| bucket.drain_per_second += per_second);
    }
}

impl Bucket {
    fn advanced(self, now: Duration) -> Self {
        if now <= self.at {
            return self;
        }
        let gain = (self.refill_per_second - self.drain_per_second) * (now - self.at).as_secs_f64();
        Self { at: now, level: (self.level + gain).min(self.capacity), ..self }
    }

    fn shortfall(&self, need: f64) -> f64 {
        need.min(self.capacity) - self.level
    }
}
