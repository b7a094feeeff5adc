//! Input estimates can be far too high, as when an earlier run has cached the prompts, and a reply that is not streamed
//! may take minutes to correct them. So while they alone hold the line, a few calls go anyway.

use std::time::Duration;

use super::demand::{Demand, IDLE_CLASS, Room};
use crate::Time;

/// The share of the budget that must have gone on such estimates, and how long ago the first did.
const LEAST_SHARE: f64 = 0.5;
const LEAST_AGE: Duration = Duration::from_secs(3);
/// Time for a large call's refusal to come back.
const GAP: Duration = Duration::from_millis(500);
/// A refusal shows the true level and ends the check, so that costs one refusal in this long.
const TRUSTED_FOR: Duration = Duration::from_secs(300);

/// The debits that no header includes yet.
pub(super) struct Unseen {
    pub amount: f64,
    pub first: Time,
    pub last: Time,
}

#[derive(Debug, Default)]
pub(super) struct EstimateCheck {
    trusted_until: Time,
}

impl EstimateCheck {
    pub fn on_refusal(&mut self, now: Time) {
        self.trusted_until = now + TRUSTED_FOR;
    }

    /// Until a call goes although the estimates leave no room for it.
    pub fn wait(&self, now: Time, demand: &Demand, room: Room, unseen: Unseen) -> Option<Duration> {
        let estimated = unseen.amount.min(demand.estimated_input);
        let is_in_doubt = estimated >= LEAST_SHARE * room.capacity && now >= self.trusted_until;
        // If it is taken, it may use what was kept for a higher class.
        let is_harmless = demand.can_bear_refusal && demand.higher_use.requests < IDLE_CLASS;
        let due = (unseen.first + LEAST_AGE).max(unseen.last + GAP);
        (is_in_doubt && is_harmless).then(|| due.since(now))
    }
}
