//! The reaction that fits each cause: who waits, what is learned, and whether the call is retried.

use super::{Context, Pool, State, flights::Flight, limits::Refused};
use crate::{
    CallId, Cause, Dimension, Fate, Notice, Reading, Refusal, Shed, Time, Verdict, amounts::Amounts,
    fleet::Occasion,
};

/// A longer `retry-after` than the deepest debt could explain says nothing about the pool.
const ABSURD_WAIT: f64 = 900.0;
/// One refusal holds a pool for no longer than this. Its ledger holds it on if the debt is ours.
const LONGEST_HOLD: f64 = 120.0;
/// How long a call waits for the retry budget before it gives up.
const RETRY_BUDGET_WAIT: f64 = 30.0;

impl Pool {
    /// `luck`, from 0 to 1, sets the jitter.
    pub fn on_refusal(
        &mut self,
        cx: &mut Context,
        id: CallId,
        mut readings: [Reading; 4],
        refusal: &Refusal,
        luck: f64,
    ) {
        self.accrue(cx);
        let spent = (refusal.cause != Cause::Interrupted).then(Amounts::default);
        let Some(mut flight) = self.land(cx, id, spent) else { return };
        let budget = Dimension::ALL[..3].iter().copied().find(|&dimension| refusal.cause == dimension.into());
        if let Some(dimension) = budget {
            let reading = &mut readings[dimension as usize];
            reading.limit = reading.limit.or(refusal.limit.filter(|&limit| limit > 0));
        }
        self.observe(cx, flight.sent, flight.workspace, readings);
        let cause =
            if self.is_oversize(&flight, refusal, readings) { Cause::Oversize } else { refusal.cause };
        let is_ours = self.calls[&id].peer.is_none();
        if is_ours {
            self.say(cx, Notice::Refused { cause, retry_after: refusal.retry_after });
        }
        flight.readings = readings;
        self.record(cx, id, Ok(&flight), Fate::Failed(cause), Some(refusal));
        let (holdups, call) = (self.holdups.totals(cx.now), self.call(id));
        (call.waiting_since, call.holdups_then) = (cx.now, holdups);

        let refused = Refused { sent: flight.sent, cost: self.cost(&flight.quote) };
        match (cause, budget) {
            (Cause::Oversize, _) => {}
            (Cause::SpendCap | Cause::Subscription, _) => self.stopped_by = Some((cause, flight.sent.at)),
            (_, Some(dimension)) => self.limits.on_budget_refusal(
                cx.now,
                dimension,
                readings[dimension as usize],
                refusal,
                refused,
            ),
            (Cause::Ramp, _) => self.limits.on_ramp_refusal(cx.now, refusal, refused),
            // The node that was refused works the cap out, once it has heard what else was running.
            (Cause::Concurrency, _) if is_ours => {
                self.refused_slots.push((flight.sent.at, flight.slot));
                if cx.shared.linked_fleet().is_none() {
                    self.learn_concurrency(cx);
                }
            }
            _ => {}
        }

        if is_ours && (budget.is_some() || cause == Cause::Ramp) {
            self.teach(cx, Occasion::Refusal(cause));
        }

        let asked = refusal.retry_after.map(|wait| wait.as_secs_f64());
        let window = cx.shared.policy.backoff_window(self.calls[&id].attempts);
        let jitter = window * luck;
        let holds_line = match cause {
            Cause::Requests | Cause::InputTokens | Cause::OutputTokens | Cause::Workspace | Cause::Ramp => {
                true
            }
            Cause::Unknown => asked.is_some() && self.limits.on_unnamed_refusal(),
            _ => false,
        };
        let backoff = if holds_line {
            // The line is paced when it resumes, so a little jitter is enough to set it apart from others'.
            let believed = asked.filter(|&asked| asked < ABSURD_WAIT).unwrap_or(window / 2.0);
            let hold = believed.min(LONGEST_HOLD) + jitter / 4.0;
            self.limits.hold(cx.now.after(hold), flight.workspace, cause);
            if cause != Cause::Workspace {
                self.stagger_after(cx.now.after(hold));
            }
            self.schedule_review(cx.now);
            asked.filter(|&asked| asked > hold).map(|asked| asked + jitter)
        } else {
            Some(asked.unwrap_or(0.0) + jitter)
        };
        if is_ours {
            self.retry_or_relay(cx, id, cause, refusal.is_final, backoff);
        } else {
            self.forget(cx, id);
        }
    }

    pub(super) fn learn_concurrency(&mut self, cx: &mut Context) {
        for (sent, slot) in std::mem::take(&mut self.refused_slots) {
            if let Some(cap) = cx.concurrency.on_refusal(cx.now, sent, slot) {
                self.limits.notices.push(Notice::Concurrency(cap));
            }
            self.teach(cx, Occasion::Refusal(Cause::Concurrency));
        }
    }

    /// Refused with the whole budget free: no wait can help.
    fn is_oversize(&self, flight: &Flight, refusal: &Refusal, readings: [Reading; 4]) -> bool {
        let Some(limit) = self.limits.stated(Dimension::InputTokens) else { return false };
        let remaining = readings[Dimension::InputTokens as usize].remaining;
        let was_full =
            remaining.map_or(flight.left_a_full_bucket, |remaining| remaining as f64 >= 0.98 * limit);
        refusal.cause == Cause::InputTokens && flight.quote.input.tokens > limit && was_full
    }

    /// With no `backoff`, the call goes straight back to its place and waits with the line.
    fn retry_or_relay(
        &mut self,
        cx: &mut Context,
        id: CallId,
        cause: Cause,
        is_final: bool,
        backoff: Option<f64>,
    ) {
        let call = self.call(id);
        call.last_refusal = Some(cause);
        let is_hopeless = is_final
            || matches!(cause, Cause::SpendCap | Cause::Oversize | Cause::NotEntitled | Cause::Subscription);
        let is_callers =
            cx.shared.policy.observe || call.caller.recovers_itself || cause == Cause::Interrupted;
        if is_callers || is_hopeless || call.passes_through {
            return self.conclude(
                cx,
                id,
                Verdict::Relay { cause, is_final: is_hopeless && !is_callers, is_exhausted: false },
            );
        }
        if call.attempts >= cx.shared.policy.effort[call.flow.priority as usize].attempts {
            return self.shed(cx, id, Shed::Deadline);
        }
        match backoff {
            Some(seconds) => self.back_off(cx, id, cx.now.after(seconds), cx.now.after(seconds)),
            None if cx.now > call.latest_start => self.shed(cx, id, Shed::Deadline),
            None => self.enqueue(cx, id),
        }
    }

    fn back_off(&mut self, cx: &mut Context, id: CallId, since: Time, until: Time) {
        if cx.shared.is_draining {
            self.shed(cx, id, Shed::ShuttingDown);
        } else if until > self.call(id).latest_start {
            self.shed(cx, id, Shed::Deadline);
        } else {
            self.set_state(cx, id, State::BackingOff { since }, Some(until));
        }
    }

    pub(super) fn end_backoff(&mut self, cx: &mut Context, id: CallId, since: Time) {
        let Some(cause) = self.call(id).last_refusal else { return self.enqueue(cx, id) };
        let is_outage =
            matches!(cause, Cause::Overloaded | Cause::ServerError | Cause::Unreachable | Cause::Unknown);
        if !is_outage || self.retry_budget.withdraw(cx.now) {
            return self.enqueue(cx, id);
        }
        let until = cx.now.after(0.5 + 2.0 * cx.shared.random.f64());
        if until.since(since) > RETRY_BUDGET_WAIT || until > self.call(id).latest_start {
            self.say(cx, Notice::RetriesSpent);
            self.conclude(cx, id, Verdict::Relay { cause, is_final: true, is_exhausted: true });
        } else {
            self.back_off(cx, id, since, until);
        }
    }
}
