//! One per-minute limit: a bucket of a minute, and a shallower one. Headers show one of the two.
//!
//! Between events a level moves in a straight line, at the refill rate less the speed of all the replies
//! being generated. Live charging is therefore exact, and costs the same however many calls are in flight.

use std::{collections::VecDeque, time::Duration};

/// The need of a call that only asks for a level above zero.
pub(crate) const ABOVE_ZERO: f64 = 1e-3;
/// Forgives floating-point error, so that a caller who paces exactly is never refused.
const TOLERANCE: f64 = 1e-6;

#[derive(Debug)]
pub(crate) struct Budget {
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

/// A budget as a header would state it, before rounding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub limit: u64,
    pub level: f64,
    pub full_at_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    at: Duration,
    level: f64,
    capacity: f64,
    refill_per_second: f64,
    drain_per_second: f64,
}

impl Budget {
    pub fn full(
        now: Duration,
        limit: u64,
        burst_seconds: f64,
        shows_burst: bool,
        header_lag: Duration,
    ) -> Self {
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

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn deepest_debt(&self) -> f64 {
        self.deepest_debt
    }

    pub fn available(&self) -> f64 {
        self.minute.level.min(self.burst.level).max(0.0)
    }

    /// Seconds of refill until `need` is there, if it is not there now. A need deeper than a bucket is met
    /// by a full one.
    pub fn wait_for(&self, need: f64) -> Option<f64> {
        let shortfall = self.minute.shortfall(need).max(self.burst.shortfall(need));
        (shortfall > TOLERANCE).then(|| (shortfall - TOLERANCE / 2.0) / self.minute.refill_per_second)
    }

    pub fn reading(&self) -> Reading {
        let shown = self.history[0].advanced(self.minute.at.saturating_sub(self.header_lag));
        Reading {
            limit: (60.0 * shown.refill_per_second).round() as u64,
            level: shown.level,
            full_at_seconds: shown.at.as_secs_f64()
                + (shown.capacity - shown.level) / shown.refill_per_second,
        }
    }

    /// Every other method acts at the time last given here.
    pub fn advance(&mut self, now: Duration) {
        self.minute = self.minute.advanced(now);
        self.burst = self.burst.advanced(now);
        self.deepest_debt = self.deepest_debt.max(-self.minute.level);
        while self.history.get(1).is_some_and(|next| next.at + self.header_lag <= now) {
            self.history.pop_front();
        }
    }

    pub fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
        self.minute.capacity = limit as f64;
        self.burst.capacity = (limit as f64 * self.burst_seconds / 60.0).max(1.0);
        self.change(|bucket| bucket.refill_per_second = limit as f64 / 60.0);
    }

    /// A negative amount is a refund.
    pub fn charge(&mut self, amount: f64) {
        self.change(|bucket| bucket.level -= amount);
    }

    pub fn add_drain(&mut self, per_second: f64) {
        self.change(|bucket| bucket.drain_per_second += per_second);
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
