//! How a restraint that we have only inferred loosens. It holds for a while, and then gives way ever faster for
//! as long as it binds and draws no refusal.

use std::time::Duration;

use crate::Time;

/// The first hold. A lone stray refusal is then forgotten in a few seconds.
pub(super) const SHORTEST_HOLD: Duration = Duration::from_secs(1);
/// What each refusal that confirms a restraint multiplies its hold by.
const CONFIRMATION: u32 = 5;
/// After the hold, a restraint doubles in half as long, within these bounds.
const DOUBLING: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// A restraint that has not bound for this long is dropped.
const UNUSED_FOR: Duration = Duration::from_secs(300);
/// So is one that has loosened this many times over.
const LOOSEST: f64 = 1_000.0;

#[derive(Debug)]
pub(super) struct Probation {
    pub hold: Duration,
    /// The time for which it has bound since the last refusal.
    bound: Duration,
    pub advanced: Time,
    last_binding: Time,
}

impl Probation {
    pub fn new(now: Time, hold: Duration) -> Self {
        Self { hold, bound: Duration::ZERO, advanced: now, last_binding: now }
    }

    /// What the restraint is multiplied by.
    pub fn factor(&self) -> f64 {
        let doubling = (self.hold / 2).clamp(DOUBLING[0], DOUBLING[1]);
        1.0 + self.bound.saturating_sub(self.hold).div_duration_f64(doubling).powi(3)
    }

    /// A refusal now would be of our own making, and say nothing against the restraint as it was.
    pub fn is_loosening(&self) -> bool {
        self.bound > self.hold
    }

    /// It has bound for `binding` of the time since the last call.
    pub fn advance(&mut self, now: Time, binding: Duration) {
        if !binding.is_zero() {
            self.bound += binding.min(now.since(self.advanced));
            self.last_binding = now;
        }
        self.advanced = self.advanced.max(now);
    }

    /// The hold that follows a refusal.
    pub fn next_hold(&self, has_risen: bool, longest: Duration) -> Duration {
        let hold = if has_risen { self.hold / CONFIRMATION } else { self.hold * CONFIRMATION };
        hold.clamp(SHORTEST_HOLD, longest)
    }

    pub fn has_expired(&self, now: Time) -> bool {
        now.since(self.last_binding) > UNUSED_FOR || self.factor() > LOOSEST
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{MINUTE, SECOND};

    #[test]
    fn only_time_in_which_it_binds_loosens_it() {
        let mut probation = Probation::new(Time::default(), 15 * SECOND);
        let rested = Time::default() + MINUTE;
        probation.advance(rested, Duration::ZERO);
        probation.advance(rested + 15 * SECOND, Duration::MAX);
        assert_eq!(probation.factor(), 1.0);
        probation.advance(rested + 19 * SECOND, Duration::MAX);
        assert_eq!(probation.factor(), 2.0);
    }
}
