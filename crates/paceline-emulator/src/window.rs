//! A limit counted over a window of a minute, and over a shorter one. Headers show one of the two.
//!
//! A window is a list of charges, each with the time at which it stops counting: the window's end if it
//! is fixed, and one length after the charge if it slides.

use std::{collections::VecDeque, time::Duration};

use crate::{
    budget::{Budget, Reading, Shape, TOLERANCE},
    settings::Counting,
};

const MINUTE: Duration = Duration::from_mins(1);
const SHORTEST: Duration = Duration::from_millis(100);
/// Output is recorded in slices of this length, which bounds the list however often time advances.
const DRAIN_SLICE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Windows {
    minute: Window,
    burst: Window,
    /// Runs `header_lag` behind, and gets each change when it reaches that change's time.
    shown: Window,
    unshown: VecDeque<(Duration, Change)>,
    header_lag: Duration,
    deepest_debt: f64,
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Limit(u64),
    Charge(f64),
    Refund { charged_at: Duration, amount: f64 },
    Drain(f64),
}

#[derive(Clone, Debug)]
struct Window {
    slides: bool,
    length: Duration,
    limit: u64,
    at: Duration,
    /// When each amount stops counting, soonest first.
    charges: VecDeque<(Duration, f64)>,
    used: f64,
    drain_per_second: f64,
}

impl Windows {
    pub fn unused(now: Duration, shape: Shape, shows_burst: bool, header_lag: Duration) -> Self {
        let burst = Window {
            slides: shape.counting == Counting::Sliding,
            length: Duration::from_secs_f64(shape.burst_seconds).max(SHORTEST),
            limit: shape.limit,
            at: now,
            charges: VecDeque::new(),
            used: 0.0,
            drain_per_second: 0.0,
        };
        let minute = Window { length: burst.length.max(MINUTE), ..burst.clone() };
        let shown = if shows_burst { burst.clone() } else { minute.clone() };
        Self { minute, burst, shown, unshown: VecDeque::new(), header_lag, deepest_debt: 0.0 }
    }

    fn change(&mut self, change: Change) {
        self.minute.apply(change);
        self.burst.apply(change);
        self.unshown.push_back((self.minute.at, change));
        self.advance(self.minute.at);
    }
}

impl Budget for Windows {
    fn advance(&mut self, now: Duration) {
        let lowest_level = self.minute.advance(now);
        self.deepest_debt = self.deepest_debt.max(-lowest_level);
        self.burst.advance(now);
        while let Some((at, change)) = self.unshown.pop_front_if(|(at, _)| *at + self.header_lag <= now) {
            self.shown.advance(at);
            self.shown.apply(change);
        }
        self.shown.advance(now.saturating_sub(self.header_lag));
    }

    fn limit(&self) -> u64 {
        self.minute.limit
    }

    fn set_limit(&mut self, limit: u64) {
        self.change(Change::Limit(limit));
    }

    fn charge(&mut self, amount: f64) {
        self.change(Change::Charge(amount));
    }

    fn correct(&mut self, charged_at: Duration, amount: f64) {
        if amount < 0.0 {
            self.change(Change::Refund { charged_at, amount: -amount });
        } else {
            self.charge(amount);
        }
    }

    fn add_drain(&mut self, per_second: f64) {
        self.change(Change::Drain(per_second));
    }

    fn available(&self) -> f64 {
        self.minute.level().min(self.burst.level()).max(0.0)
    }

    fn wait_for(&self, need: f64) -> Option<f64> {
        self.minute.wait_for(need).max(self.burst.wait_for(need)).map(|wait| wait.as_secs_f64())
    }

    fn reading(&self) -> Reading {
        let full_at = self.shown.charges.back().map_or(self.shown.at, |&(expiry, _)| expiry);
        Reading { limit: self.shown.limit, level: self.shown.level(), full_at_seconds: full_at.as_secs_f64() }
    }

    fn deepest_debt(&self) -> f64 {
        self.deepest_debt
    }
}

impl Window {
    fn capacity(&self) -> f64 {
        (self.limit as f64 * self.length.as_secs_f64() / 60.0).ceil()
    }

    fn level(&self) -> f64 {
        self.capacity() - self.used
    }

    fn expiry(&self, charged_at: Duration) -> Duration {
        if self.slides { charged_at + self.length } else { next_multiple(charged_at, self.length) }
    }

    fn wait_for(&self, need: f64) -> Option<Duration> {
        let mut shortfall = need.min(self.capacity()) - self.level();
        if shortfall <= TOLERANCE {
            return None;
        }
        let ends_shortfall = |(_, amount): &&(Duration, f64)| {
            shortfall -= amount;
            shortfall <= TOLERANCE
        };
        let (expiry, _) = self.charges.iter().find(ends_shortfall).or(self.charges.back())?;
        Some(*expiry - self.at)
    }

    /// Returns the lowest level on the way.
    fn advance(&mut self, now: Duration) -> f64 {
        let mut lowest = self.level();
        while self.drain_per_second > 0.0 && self.at < now {
            let slice_end = next_multiple(self.at, DRAIN_SLICE);
            let until = slice_end.min(now);
            let expiry = if self.slides { self.expiry(slice_end) } else { self.expiry(self.at) };
            self.record(expiry, self.drain_per_second * (until - self.at).as_secs_f64());
            lowest = lowest.min(self.level());
            self.expire(until);
        }
        self.expire(now);
        lowest
    }

    fn expire(&mut self, now: Duration) {
        self.at = self.at.max(now);
        while let Some((_, amount)) = self.charges.pop_front_if(|(expiry, _)| *expiry <= now) {
            self.used -= amount;
        }
        if self.charges.is_empty() {
            self.used = 0.0;
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Limit(limit) => self.limit = limit,
            Change::Charge(amount) => self.record(self.expiry(self.at), amount),
            Change::Refund { charged_at, amount } => self.refund(self.expiry(charged_at), amount),
            Change::Drain(per_second) => self.drain_per_second += per_second,
        }
    }

    fn record(&mut self, expiry: Duration, amount: f64) {
        if amount <= 0.0 {
            return;
        }
        self.used += amount;
        match self.charges.back_mut() {
            Some((last_expiry, total)) if *last_expiry >= expiry => *total += amount,
            _ => self.charges.push_back((expiry, amount)),
        }
    }

    /// A charge that has stopped counting leaves nothing to take back.
    fn refund(&mut self, expiry: Duration, amount: f64) {
        let index = self.charges.partition_point(|&(other, _)| other < expiry);
        if let Some((_, total)) = self.charges.get_mut(index).filter(|_| expiry > self.at) {
            let refund = amount.min(*total);
            *total -= refund;
            self.used -= refund;
        }
    }
}

/// The first multiple of `step` that is later than `time`.
fn next_multiple(time: Duration, step: Duration) -> Duration {
    time + step - Duration::from_nanos((time.as_nanos() % step.as_nanos()) as u64)
}
