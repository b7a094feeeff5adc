//! While a large prompt waits for the input budget, far smaller ones behind it may go first. Together they take only a
//! part of what it needs, so it cannot starve.

use super::{Blocked, Call};
use crate::{Cause, Time, time::SECOND};

/// The calls behind it that are looked at.
pub(super) const LOOKED_AT: usize = 16;
/// Of its input: the most for one of them, and for all of them.
const EACH: f64 = 0.1;
const TOGETHER: f64 = 0.25;

/// The most input that a call may have to go before the `head`.
pub(super) fn room_before(now: Time, head: &Call, blocked: &Blocked) -> Option<f64> {
    let wait = blocked.wait;
    let is_long = wait.cause == Some(Cause::InputTokens) && wait.duration > SECOND;
    // After a refusal, its wait is only as good as the line's silence.
    let can_yield = head.attempts == 0 && head.can_wait() && now + 2 * wait.duration < head.latest_start;
    let input = blocked.estimate.input.tokens;
    (is_long && can_yield).then(|| (EACH * input).min(TOGETHER * input - head.overtaken_by))
}
