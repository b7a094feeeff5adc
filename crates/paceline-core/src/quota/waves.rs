//! Lets a burst leave in waves that grow about as fast as refusals come back, so that a hidden limit costs a
//! few refusals and no limit costs under a second.

use std::time::Duration;

use super::{bucket::Bucket, demand::Wait};
use crate::{Reason, Time, amounts::Rate, time::SECOND};

/// About the time that a refusal takes to come back.
const ROUND_TRIP: Duration = Duration::from_millis(100);
/// After a refusal, a limit is known to be near, so waves take this many round trips to double.
const CAREFUL_DOUBLING: u32 = 4;
/// What passed in one burst says little about the next, so the rate fades in this time.
const MEMORY: Duration = Duration::from_secs(3);
/// The calls that leave together, as time at the present rate.
const WAVE: Duration = Duration::from_millis(25);
/// Calls that may always leave together, where a stated limit allows as many in a second.
const USUAL_BURST: f64 = 10.0;

#[derive(Debug)]
pub(super) struct Waves {
    bucket: Bucket,
    /// What each call that empties the bucket adds to its rate.
    growth: Rate,
    least_burst: f64,
    last_sent: Time,
    /// How long the next call goes alone, to see whether it is refused.
    alone_for: Option<Duration>,
    has_restarted: bool,
}

impl Waves {
    pub fn new(now: Time) -> Self {
        let bucket = Bucket::full(now, 1.0, Rate::of(1.0, ROUND_TRIP));
        Self {
            bucket,
            growth: doubling_in(ROUND_TRIP),
            least_burst: 1.0,
            last_sent: now,
            alone_for: None,
            has_restarted: false,
        }
    }

    pub fn check(&self, now: Time, calls_ahead: f64) -> Wait {
        Wait { duration: self.bucket.wait(now, 1.0 + calls_ahead), cause: None, reason: Reason::Waves }
    }

    pub fn on_sent(&mut self, now: Time) {
        self.bucket.take(now, 1.0);
        if let Some(round_trip) = self.alone_for.take() {
            self.bucket.set_level(now, 1.0 - self.bucket.rate.over(round_trip));
            self.last_sent = now + round_trip;
            return;
        }
        let idle = now.since(self.last_sent).saturating_sub(self.bucket.rate.time_for(2.0));
        let kept = (-idle.div_duration_f64(MEMORY)).exp();
        // A fleet's call is counted a round trip after its turn came, when part of a wave has refilled.
        let is_binding = self.bucket.level(now) < self.bucket.rate.over(WAVE / 2).max(1.0);
        let grown = if is_binding { self.growth } else { Rate::default() };
        self.set_rate(now, (self.bucket.rate * kept + grown).max(Rate::of(1.0, ROUND_TRIP)));
        self.last_sent = self.last_sent.max(now);
    }

    pub fn on_withdrawn(&mut self, now: Time) {
        self.bucket.take(now, -1.0);
        self.set_rate(now, (self.bucket.rate - self.growth).max(Rate::of(1.0, ROUND_TRIP)));
    }

    pub fn on_requests_limit(&mut self, now: Time, limit: Rate) {
        let burst = limit.over(SECOND).min(USUAL_BURST);
        if !self.has_restarted && burst > self.least_burst {
            self.least_burst = burst;
            self.set_rate(now, self.bucket.rate);
            self.bucket.take(now, -burst);
        }
    }

    /// Starts again from one call, and goes on at `rate` if that is not refused within `round_trip`.
    pub fn restart(&mut self, now: Time, rate: Rate, round_trip: Duration) {
        let round_trip = round_trip.clamp(ROUND_TRIP / 10, SECOND);
        self.bucket = Bucket::full(now, 1.0, rate.max(Rate::of(1.0, ROUND_TRIP)));
        self.alone_for = Some(round_trip.mul_f64(1.5));
        self.growth = doubling_in(CAREFUL_DOUBLING * round_trip.max(ROUND_TRIP));
        self.least_burst = 1.0;
        self.has_restarted = true;
    }

    fn set_rate(&mut self, now: Time, rate: Rate) {
        self.bucket.reshape(now, self.least_burst.max(1.0 + rate.over(WAVE)), rate);
    }
}

fn doubling_in(time: Duration) -> Rate {
    Rate::of(std::f64::consts::LN_2, time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_hundred_calls_leave_within_a_second_and_the_first_one_by_one() {
        let mut now = Time::default();
        let mut waves = Waves::new(now);
        let mut left = Vec::new();
        for _ in 0..500 {
            now = now + waves.check(now, 0.0).duration;
            waves.on_sent(now);
            left.push(Duration::from(now).as_millis());
        }
        assert!(left[1] > 50 && left[499] < 900, "{} {}", left[1], left[499]);
    }
}
