//! What follows a refusal or a failure, for the call that met it. The quota sees to everyone else.

use std::time::Duration;

use super::call::{Call, Setbacks};
use crate::{Cause, Priority, Refusal, Time, Verdict, context::Context, quota::Lesson, time::SECOND};

/// No window is this long, so a call that is still refused may itself be why, and must let others try.
const REFUSED_TOO_LONG: Duration = Duration::from_secs(75);
/// The longest `retry-after` that the whole line waits out. The call that got a longer one waits by itself.
const HELD_IN_LINE: Duration = Duration::from_secs(61);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    /// Back in line, where the quota holds it for as long as need be.
    Rejoin,
    BackOff {
        until: Time,
    },
    /// Its attempts or its time have run out.
    GiveUp,
    Relay(Verdict),
}

pub(super) fn after_refusal(
    cx: &mut Context,
    call: &mut Call,
    refusal: &Refusal,
    lesson: Lesson,
    outage_age: Option<Duration>,
) -> Next {
    let Refusal { cause, retry_after, .. } = *refusal;
    let now = cx.now;
    let policy = &cx.shared.policy;
    let is_held = outage_age.is_some() && call.waits_out_outages();
    let earlier = call.setbacks.filter(|earlier| earlier.cause.is_failure() == cause.is_failure());
    let is_unexplained = if cause.is_failure() { !is_held } else { lesson == Lesson::Chance };
    let failures = earlier.map_or(0, |earlier| earlier.failures) + u32::from(is_unexplained);
    let first = earlier.map_or(now, |earlier| earlier.first);
    // A wait that is always the same may end at the same point of each window.
    let is_same_wait = earlier.is_some_and(|earlier| earlier.retry_after == retry_after);
    let in_place_since = earlier.filter(|earlier| !earlier.is_stuck).map_or(now, |it| it.in_place_since);
    // One that was refused as it passed a large call has then waited for its own turn.
    let is_stuck = !cause.is_failure()
        && call.attempts > 2
        && now.since(in_place_since) > REFUSED_TOO_LONG
        && (lesson == Lesson::Limit || is_same_wait);
    call.setbacks =
        Some(Setbacks { cause, first, last: now, in_place_since, retry_after, failures, is_stuck });

    let is_hopeless = refusal.is_final || cause.is_lasting();
    let is_callers = policy.observe || call.caller.recovers_itself || cause == Cause::Interrupted;
    if is_callers || is_hopeless || call.standing.passes_through {
        return Next::Relay(Verdict::Relay {
            cause,
            is_final: is_hopeless && !is_callers,
            is_exhausted: false,
        });
    }
    let effort = call.effort(policy);
    let asked = now + retry_after.unwrap_or_default();
    if effort.attempts.is_some_and(|most| call.attempts >= most) || asked > call.latest_start {
        return Next::GiveUp;
    }
    let jitter = policy.backoff_window(failures).mul_f64(cx.shared.random.f64());
    if !cause.is_failure() {
        return match asked.since(now) {
            wait if wait > HELD_IN_LINE || (cause == Cause::Concurrency && !wait.is_zero()) => {
                Next::BackOff { until: asked }
            }
            _ if lesson != Lesson::Limit => {
                Next::BackOff { until: asked.max(now + jitter).min(call.latest_start) }
            }
            _ => Next::Rejoin,
        };
    }
    let is_interactive = call.priority() == Priority::Interactive;
    let until = asked + if is_interactive { jitter / 4 } else { jitter };
    match call.failure_patience(policy, cause) {
        Some(_) if is_interactive && outage_age.is_some() => {
            Next::Relay(Verdict::Relay { cause, is_final: false, is_exhausted: true })
        }
        Some(patience)
            if until.since(first) > patience
                || (call.caller.failure_patience.is_some() && outage_age > Some(patience)) =>
        {
            Next::Relay(Verdict::Relay { cause, is_final: !is_interactive, is_exhausted: true })
        }
        _ if is_held => Next::Rejoin,
        _ if until > call.latest_start => Next::GiveUp,
        _ => Next::BackOff { until },
    }
}

/// Whether a call goes behind those that have not been tried, and the next few to come, instead of back to its place.
pub(super) fn lets_others_try(call: &Call, is_outage: bool) -> bool {
    let is_held = is_outage && call.waits_out_outages();
    call.setbacks.is_some_and(|setbacks| setbacks.is_stuck || (is_held && setbacks.cause.is_failure()))
}

/// What a call whose time or attempts have run out is told. `None` if it has mostly been waiting in line, and
/// had better come back to its place.
pub(super) fn final_relay(cx: &Context, call: &Call) -> Option<Verdict> {
    let Setbacks { cause, first, last, retry_after, .. } = call.setbacks?;
    let is_spent = call.effort(&cx.shared.policy).attempts.is_some_and(|most| call.attempts >= most);
    let is_stale =
        cx.now.since(last) > last.since(call.arrived).max(retry_after.unwrap_or_default() + SECOND);
    // If we never retried it, or the line left us no time to, the caller can be the layer that does.
    let had_time = first.since(call.arrived) < call.latest_start.since(first);
    // Nor is its time spent if it is only the next wait that would be too long.
    let used_time = cx.now.since(first) >= call.latest_start.since(cx.now);
    // A short timeout may run out while a limit is only refilling.
    let has_deadline = call.effort(&cx.shared.policy).deadline.is_some();
    let is_futile = cause.is_failure() || has_deadline || cx.now.since(first) > HELD_IN_LINE;
    let is_final =
        call.attempts > 1 && ((had_time && used_time && is_futile) || is_spent) && !cx.shared.is_draining;
    (cause.is_failure() || !is_stale).then_some(Verdict::Relay { cause, is_final, is_exhausted: true })
}
