//! A budget that is counted by the minute, and does not refill as a bucket does. A fixed window gives everything back
//! when it ends. One that slides gives back each debit a minute after it was made.

use std::time::Duration;

use super::{
    HEADER_LAG, PROBE_AFTER,
    demand::{Demand, PendingOutput, Room, Wait},
    history::{History, WINDOW},
};
use crate::{Dimension, Time, time::MINUTE};

/// A window that slides is always about a minute from being full.
const SLIDING_RESET: Duration = Duration::from_secs(50);
/// The part of what will slide out that is counted on. With more, chat waits in the judge's draws.
const SLIDING_CREDIT: f64 = 0.5;
/// Calls a minute. One call of a higher class has faded to this after five minutes.
const UNUSED_RESERVE: f64 = 1e-4;
/// What headers have not shown again for this long is no longer believed.
const BELIEVED_FOR: Duration = Duration::from_secs(600);

/// What the newest header says of a window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shown {
    /// Less our debits since.
    pub level: f64,
    pub sampled: Time,
    pub full_at: Option<Time>,
    /// By how much it may overstate the level, and the part of that which is only rounding.
    pub error: f64,
    pub rounding: f64,
}

#[derive(Debug)]
pub(super) struct Window {
    dimension: Dimension,
    seen: Time,
    /// Until a header shows it to end sooner than one that slides would.
    pub slides: bool,
}

impl Window {
    pub fn new(now: Time, dimension: Dimension) -> Self {
        Self { dimension, seen: now, slides: true }
    }

    pub fn confirm(&mut self, now: Time) {
        self.seen = now;
    }

    /// Just after a debit of ours, a header showed it this long from being full.
    pub fn on_reset(&mut self, full_in: Duration) {
        self.slides &= full_in >= SLIDING_RESET;
    }

    pub fn has_lapsed(&self, now: Time) -> bool {
        now.since(self.seen) > BELIEVED_FOR
    }

    /// Corrects the room that a bucket would have. Too much costs only a refusal, so the level is never lowered.
    pub fn adjust(&self, now: Time, mut room: Room, shown: Option<Shown>, history: &History) -> Room {
        room.margin += history.passing_overcharge(now, self.dimension);
        if let Some(shown) = shown.filter(|_| self.slides) {
            let given_back = history.total(shown.sampled - WINDOW, now - WINDOW, self.dimension);
            // An empty header may hide a debt, and the history may include other workspaces' calls.
            let by_history = room.capacity - history.total(now - WINDOW, now, self.dimension);
            room.level = room.level.max(by_history.min(shown.level + given_back));
        }
        room
    }

    /// A call that counted on a refill would only be refused, but it would first spend what is kept for a higher class.
    pub fn wait_for_reserve(
        &self,
        now: Time,
        demand: &Demand,
        room: Room,
        shown: Shown,
        history: &History,
    ) -> Wait {
        let is_unused = demand.higher_use.requests < UNUSED_RESERVE;
        // Only a new call brings a new header, so doubts about this one let a call go now and then.
        if demand.reserve == 0.0 || (is_unused && history.is_silent(now, PROBE_AFTER)) {
            return Wait::default();
        }
        let error = if history.is_silent(now, HEADER_LAG) { shown.rounding } else { shown.error };
        let start = now - WINDOW;
        let by_history = room.capacity - history.total(start, now, self.dimension);
        let mut level = by_history.max(shown.level - error);
        if self.slides && self.dimension.counts_output() {
            // While the replies in flight are produced, older output slides out of the window.
            let PendingOutput { tokens, speed } = demand.other_output;
            let leaving = history.total(start, start + speed.time_for(tokens).min(MINUTE), self.dimension);
            level += SLIDING_CREDIT * leaving.min(room.capacity - level);
        }
        let lasts = shown.full_at.map_or(MINUTE, |full_at| full_at.since(now)).min(MINUTE);
        demand.wait_in_window(self.dimension, Room { level, ..room }, lasts)
    }
}
