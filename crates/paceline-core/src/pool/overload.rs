//! Who may join the line. A call that cannot start in time is turned away at once, with a time to
//! come back and a ticket that keeps its place.

use std::time::Duration;

use super::{Call, Context, Pool, State, fingerprint, flights::Load};
use crate::{
    CallId, Cause, Fate, Notice, Shed, Time, Verdict,
    ledger::{Demand, Wait},
    pricing::Quote,
    queue::Ahead,
    tickets::Ticket,
};

/// A call goes first when its cache entry or thread has this long to live.
const LAPSE_WARNING: f64 = 30.0;
/// A call has few attempts, so the time it is given must be good. One that could not be given such a
/// time yet stays in line while like calls finish, for up to this part of its deadline.
const PRICE_GRACE: f64 = 0.5;
/// A shorter deadline is no time to learn in.
const SHORTEST_GRACE: f64 = 10.0;
/// The part of its next deadline by which a call is asked back early. Late returns idle the quota.
const LEAD: f64 = 1.0 / 3.0;
/// The Python SDK fails a call that has waited 600 s for one of its connections.
const CROWDED_FOR: f64 = 300.0;
/// What the SDKs allow by default.
const SDK_RETRIES: u32 = 2;
const TICKET_GRACE: f64 = 600.0;
const LONGEST_RETRY_AFTER: f64 = 86_400.0;

impl Pool {
    pub fn submit(&mut self, cx: &mut Context, mut call: Call) {
        let id = call.place.call;
        call.holdups_then = self.holdups.totals(cx.now);
        // Another tenant's calls are not like calls, whatever they look like.
        call.request.kind.0 ^= call.flow.account.0 ^ call.flow.tenant.map_or(0, |tenant| tenant.0);
        while let Some(ticket) = self.tickets.pop_expired(cx.now) {
            self.queue.withdraw_promise(ticket.flow, ticket.cost);
        }
        if let Some(ticket) = self.tickets.redeem(cx.now, fingerprint(&call), call.caller.retry_count) {
            self.queue.withdraw_promise(ticket.flow, ticket.cost);
            (call.place.arrival, call.due) = (ticket.arrival, ticket.due);
        }
        let shared = &cx.shared;
        let is_full = shared.waiting_calls >= shared.policy.max_queued_calls
            || shared.waiting_bytes + call.bytes > shared.policy.max_queued_bytes;
        // A pool with no line of its own is not made to pay for another's.
        let is_full =
            (is_full && !self.queue.is_empty() && !call.passes_through) || self.is_crowded(cx.now, &call);
        self.calls.insert(id, call);
        if is_full { self.shed(cx, id, Shed::QueueFull) } else { self.enqueue(cx, id) }
    }

    /// Whether calls are likely to be timing out inside the caller, behind those that wait here.
    /// Turning new ones away brings them all out, and gives each its time.
    fn is_crowded(&mut self, now: Time, call: &Call) -> bool {
        let Some(connections) = call.caller.connection_pool else { return false };
        // Connections that are busy with replies are no reason: turning calls away would not free them.
        let calls = self.calls.len() - self.peers_flights;
        let share = if calls > 2 * self.own_flights() { calls as f64 / f64::from(connections) } else { 0.0 };
        self.crowded_since = if share < 0.8 { None } else { self.crowded_since.or(Some(now)) };
        let is_first_visit = call.place.arrival == call.place.call && call.caller.retry_count < SDK_RETRIES;
        share >= 0.9
            && is_first_visit
            && self.crowded_since.is_some_and(|since| now.since(since) > CROWDED_FOR)
    }

    /// Puts a call in line, or back in its place there, if it can still start in time.
    pub(super) fn enqueue(&mut self, cx: &mut Context, id: CallId) {
        let now = cx.now;
        if cx.shared.is_draining {
            return self.shed(cx, id, Shed::ShuttingDown);
        }
        let quote = self.price(cx, id);
        let call = &self.calls[&id];
        if call.passes_through {
            return self.send(cx, id, quote);
        }
        let (window, age) = (call.latest_start.since(now), now.since(call.arrived));
        let keeps_place = call.place.arrival != id || call.attempts > 0;
        let wait =
            self.expected_wait(cx, id, &quote, if keeps_place { Ahead::Returned } else { Ahead::Queued });
        // In a line of any length, those who come back with tickets will get ahead of a newcomer.
        let is_overtaken = !keeps_place
            && wait.seconds > LEAD / 2.0 * window
            && self.queue.has_tickets_before(self.calls[&id].flow, id);
        let turn =
            if is_overtaken { self.expected_wait(cx, id, &quote, Ahead::QueuedAndPromised) } else { wait };
        // A forecast may be wrong, and the fewer attempts a call has left, the more that would cost it.
        let is_last_try = self.calls[&id].caller.retry_count >= SDK_RETRIES;
        let is_late = turn.seconds
            > window * (1.0 + 0.5 * f64::from(keeps_place) + 1.5 * f64::from(keeps_place && is_last_try));
        let call = &self.calls[&id];
        let error = match wait.cause {
            None | Some(Cause::Requests) => 0.0,
            _ if self.flights.inflating > 0 => 1.0,
            Some(cause) => self.pricing.shared_error(&call.request, cause != Cause::InputTokens),
        };
        // Those ahead are kept too: their prices are part of its time.
        self.doubt.1 = self.doubt.1.max(2.5 * error * turn.seconds);
        let is_guess = self.doubt.0.max(self.doubt.1) > LEAD * window && self.flights.len() > 0;
        let grace = PRICE_GRACE * (age + window);
        // Times are given out in the order of the line, so a newcomer waits for a review that is due.
        let is_review_due = is_late && (Self::awaits_peers_backlog(cx, age) || self.review_at.is_some());
        if (is_guess || is_review_due) && grace >= SHORTEST_GRACE && age < grace {
            self.schedule_review(now);
        } else if is_late {
            return self.shed(cx, id, Shed::Deadline);
        }
        let call = &self.calls[&id];
        self.pricing.claim(now, &call.request, call.flow.workspace, None);
        self.join_line(cx, id, quote.lapses);
    }

    fn join_line(&mut self, cx: &mut Context, id: CallId, lapses: Option<Time>) {
        let call = self.call(id);
        // A call that has come back on its SDK's last attempt is lost if it is turned away again.
        let is_last_try = call.place.arrival != id && call.caller.retry_count >= SDK_RETRIES;
        let lapses = lapses.into_iter().chain(is_last_try.then_some(call.latest_start)).min();
        let warning = lapses.map(|lapses| lapses.since(cx.now) - LAPSE_WARNING);
        call.place.can_wait &= warning.is_none_or(|seconds| seconds > 0.0);
        // Just after the latest start, so that a call with no time at all can still leave at once.
        let expiry = call.latest_start.max(cx.now).after(1e-9);
        let timer = warning
            .filter(|_| call.place.can_wait)
            .map_or(expiry, |seconds| cx.now.after(seconds).min(expiry));
        self.set_state(cx, id, State::Queued, Some(timer));
    }

    /// Takes a call out of line, and sets its cost and latest start by what is known now.
    fn price(&mut self, cx: &mut Context, id: CallId) -> Quote {
        self.set_state(cx, id, State::Out, None);
        let call = &self.calls[&id];
        let quote = self.pricing.quote(cx.now, &call.request, call.flow.workspace, true);
        let deadline =
            call.caller.deadline.unwrap_or(cx.shared.policy.effort[call.flow.priority as usize].deadline);
        // A caller that times out sends the call again, and pays twice.
        let bearable = call.caller.patience.map_or(f64::MAX, |patience| {
            let (patience, pace) = (patience.as_secs_f64(), &self.pricing.pace);
            let silent_output = if call.request.streamed {
                0.0
            } else {
                quote.output.tokens + 2.0 * quote.output.variance.sqrt()
            };
            let silence =
                pace.duration(silent_output).min(if pace.is_learned() { f64::MAX } else { patience / 2.0 });
            let margin = (0.1 * patience).min(10.0);
            (patience - margin - silence).max(margin.min(1.0))
        });
        let cost = self.cost(&quote);
        let call = self.call(id);
        (call.cost, call.latest_start) = (cost, call.arrived.after(deadline.as_secs_f64().min(bearable)));
        quote
    }

    fn expected_wait(&mut self, cx: &Context, id: CallId, quote: &Quote, counted: Ahead) -> Wait {
        let Call { flow, weight, cost, .. } = self.calls[&id];
        let (in_pool, in_workspace) = self.queue.ahead(flow, weight, cost, counted);
        let in_pool = in_pool + self.peers_work_during(cx, flow.priority, in_pool);
        let load = Load::of(&Quote { output_unseen: 0.0, ..*quote }, &self.pricing.pace);
        let demand = |in_flight: Load, ahead| Demand {
            ahead,
            is_forecast: true,
            ..in_flight.demand(quote.input.tokens, &load, 0.0)
        };
        let for_workspace = demand(self.flights.load_in(flow.workspace), in_workspace);
        let rounds = (in_pool.requests / f64::from(cx.concurrency.cap())).floor();
        (self.limits.wait(cx.now, &demand(self.flights.load, in_pool)))
            .at_least(self.limits.workspace_wait(cx.now, flow.workspace, &for_workspace), Cause::Workspace)
            .at_least(rounds * self.pricing.pace.mean_duration(), Cause::Concurrency)
    }

    /// A review passes over the whole line, so a longer line gets fewer.
    pub(super) fn schedule_review(&mut self, now: Time) {
        self.review_at.get_or_insert(now.after(0.5 + self.calls.len() as f64 * 1e-4));
    }

    /// Lines the queued calls up again, so that each is judged by today's prices and limits.
    pub(super) fn review(&mut self, cx: &mut Context) {
        if self.review_at.take_if(|at| *at <= cx.now).is_some() {
            let ids = self.call_ids(|call| call.state == State::Queued);
            ids.iter().for_each(|&id| self.set_state(cx, id, State::Out, None));
            self.doubt = (self.doubt.1, 0.0);
            ids.iter().for_each(|&id| self.enqueue(cx, id));
        }
    }

    pub(super) fn on_timer(&mut self, cx: &mut Context, id: CallId) {
        let call = &self.calls[&id];
        match call.state {
            State::BackingOff { since } => self.end_backoff(cx, id, since),
            _ if cx.now > call.latest_start => self.shed(cx, id, Shed::Deadline),
            _ => self.rejoin(cx, id),
        }
    }

    /// Returns a call to its place, with no new judgement of its chances.
    pub(super) fn rejoin(&mut self, cx: &mut Context, id: CallId) {
        let quote = self.price(cx, id);
        self.join_line(cx, id, quote.lapses);
    }

    pub fn drain(&mut self, cx: &mut Context) {
        for id in self.call_ids(|call| call.state != State::Out) {
            self.shed(cx, id, Shed::ShuttingDown);
        }
    }

    pub(super) fn shed(&mut self, cx: &mut Context, id: CallId, reason: Shed) {
        let call = &self.calls[&id];
        if let Some(cause) = call.last_refusal {
            // If we never retried it, or the line left us no time to, the caller can be the layer that does.
            let had_time =
                call.first_sent.is_some_and(|sent| sent.since(call.arrived) < call.latest_start.since(sent));
            let is_spent = call.attempts >= cx.shared.policy.effort[call.flow.priority as usize].attempts;
            let is_final = call.attempts > 1 && (had_time || is_spent) && reason != Shed::ShuttingDown;
            if !is_final {
                self.keep_place(cx.now, id, cx.now, 0.0);
            }
            return self.conclude(cx, id, Verdict::Relay { cause, is_final, is_exhausted: true });
        }
        if reason == Shed::ShuttingDown {
            self.record(cx, id, Err(None), Fate::TurnedAway(reason), None);
            let retry_after = Duration::from_secs_f64(1.0 + 3.0 * cx.shared.random.f64());
            return self.conclude(cx, id, Verdict::TurnAway { reason, waited_for: None, retry_after });
        }
        let (has_ticket, has_waited) = (call.place.arrival != id, call.state != State::Out);
        let counted = match self.queue.has_tickets_before(call.flow, id) {
            _ if has_ticket || has_waited => Ahead::Returned,
            true => Ahead::QueuedAndPromised,
            _ => Ahead::Queued,
        };
        let quote = self.price(cx, id);
        let queued = self.expected_wait(cx, id, &quote, Ahead::Queued);
        let turn = self.expected_wait(cx, id, &quote, counted);
        let call = &self.calls[&id];
        let due = call.due.max(cx.now.after(turn.seconds.min(LONGEST_RETRY_AFTER)));
        // A short line of long replies is the hardest to foresee.
        let spread =
            quote.output.variance.sqrt() / quote.output.tokens.max(1.0) / (self.calls.len() as f64).sqrt();
        let unsure = if turn.cause == Some(Cause::OutputTokens) { spread * turn.seconds } else { 0.0 };
        let lead = LEAD * call.latest_start.since(call.arrived);
        let lead = (lead + unsure.min(lead)).min(turn.seconds / 2.0);
        let longest = call.caller.longest_retry_after.map_or(f64::MAX, |longest| longest.as_secs_f64());
        let seconds = (due.since(cx.now) - lead).min(longest).max(1.0);
        self.keep_place(cx.now, id, due, seconds);
        self.say(cx, Notice::TurningAway(reason));
        let binding = queued.cause.map(|cause| (cause, queued.is_setting)).or(self.holdups.last);
        self.record(cx, id, Err(binding), Fate::TurnedAway(reason), None);
        let (waited_for, retry_after) = (binding.map(|binding| binding.0), Duration::from_secs_f64(seconds));
        self.conclude(cx, id, Verdict::TurnAway { reason, waited_for, retry_after });
    }

    /// Gives a ticket to a call that is asked back in `seconds`.
    fn keep_place(&mut self, now: Time, id: CallId, due: Time, seconds: f64) {
        let call = &self.calls[&id];
        let (arrival, flow, cost, retry_count) =
            (call.place.arrival, call.flow, call.cost, call.caller.retry_count);
        // The header has whole seconds, and the caller's timer may run a little fast.
        let (opens, expires) = (now.after(0.95 * seconds.floor()), now.after(seconds + TICKET_GRACE));
        self.queue.promise(flow, arrival, cost);
        self.tickets
            .issue(fingerprint(call), Ticket { arrival, flow, cost, retry_count, opens, due, expires });
    }
}
