//! While a large prompt waits for the input budget, far smaller ones behind it may go first, as they would with no
//! gateway. Together they take only a part of what it needs, so it cannot starve.

use super::{Blocked, Call};
use crate::{Cause, Digest, Time, time::SECOND};

/// The calls behind it that are looked at. The newest are among them, or an agent would queue behind a whole batch on
/// every turn.
pub(super) const LOOKED_AT: usize = 16;
/// Of its input: the most for all of them, and for one call of its own kind, so that a batch keeps its order.
const YIELDED: f64 = 0.25;
const TO_LIKE_CALL: f64 = 0.1;

/// The most input that a call may have to go before a head.
pub(super) struct Room {
    kind: Digest,
    for_like: f64,
    for_others: f64,
}

impl Room {
    pub fn for_call(&self, call: &Call) -> f64 {
        if call.request.kind == self.kind { self.for_like } else { self.for_others }
    }
}

pub(super) fn room_before(now: Time, head: &Call, blocked: &Blocked) -> Option<Room> {
    let whole_wait = now.since(head.arrived) + blocked.wait.duration;
    let is_long = blocked.wait.cause == Some(Cause::InputTokens) && whole_wait > SECOND;
    // The calls behind it wait longer too, and may be nearer to their deadlines by their turn.
    let has_time = head.can_wait() && head.arrived + 2 * whole_wait < head.latest_start;
    // After a refusal, its wait is only as good as the line's silence.
    let can_yield = is_long && has_time && head.attempts == 0;
    let input = blocked.estimate.input.tokens;
    let left = YIELDED * input - head.overtaken_by;
    can_yield.then_some(Room {
        kind: head.request.kind,
        for_like: left.min(TO_LIKE_CALL * input),
        for_others: left,
    })
}
