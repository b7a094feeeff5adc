//! Keeps an outage from multiplying traffic: successes pay for retries, and without any only a
//! trickle is left to find out that the outage is over.

use crate::{Time, bucket::Bucket};

const RESERVE: f64 = 20.0;
/// Retries per second while nothing succeeds.
const TRICKLE: f64 = 0.5;

#[derive(Debug)]
pub(crate) struct RetryBudget {
    trickle: Bucket,
    earned: f64,
}

impl RetryBudget {
    pub fn new(now: Time) -> Self {
        Self { trickle: Bucket::full(now, RESERVE, TRICKLE), earned: 0.0 }
    }

    /// Two, so that traffic doubles with each round after an outage.
    pub fn deposit(&mut self) {
        self.earned = (self.earned + 2.0).min(5.0 * RESERVE);
    }

    pub fn withdraw(&mut self, now: Time) -> bool {
        if self.earned >= 1.0 {
            self.earned -= 1.0;
        } else if self.trickle.level(now) >= 1.0 {
            self.trickle.take(now, 1.0);
        } else {
            return false;
        }
        true
    }
}
