//! While a large prompt waits for the input budget, far smaller ones behind it may go first, as they would with no
//! gateway. Together they take only a part of what it needs, so it cannot starve.

use super::{Blocked, Call};
use crate::{Cause, Time, time::SECOND};

/// The calls behind it that are looked at. The newest are among them, or an agent would queue behind a whole batch on
/// every turn.
pub(super) const LOOKED_AT: usize = 16;
/// Of its input.
const YIELDED: f64 = 0.25;

/// The most input that a call may have to go before the `head`.
pub(super) fn room_before(now: Time, head: &Call, blocked: &Blocked) -> Option<f64> {
    let whole_wait = now.since(head.arrived) + blocked.wait.duration;
    let is_long = blocked.wait.cause == Some(Cause::InputTokens) && whole_wait > SECOND;
    // The calls behind it wait longer too, and may be nearer to their deadlines by their turn.
    let has_time = head.can_wait() && head.arrived + 2 * whole_wait < head.latest_start;
    // After a refusal, its wait is only as good as the line's silence.
    let can_yield = is_long && has_time && head.attempts == 0;
    can_yield.then_some(YIELDED * blocked.estimate.input.tokens - head.overtaken_by)
}
