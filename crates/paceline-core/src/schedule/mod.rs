//! This node's calls in one pool: their order, their deadlines, their retries, and who is turned away. It reads
//! the quota and never writes to it.

mod backlog;
mod blocked;
mod call;
mod costs;
mod forecast;
mod hang_ups;
mod next_move;
mod overtaking;
mod queue;
mod retry;
mod tickets;
mod wait_causes;
mod waiting;

use std::time::Duration;

use backlog::Backlog;
use blocked::BlockedHeads;
pub(crate) use blocked::{Blocked, Scope};
use call::State;
pub(crate) use call::{Call, Standing};
use forecast::{Crowding, Forecast};
use hang_ups::{HangUp, HangUps};
use next_move::{Look, Move};
pub(crate) use queue::FlowKey;
use retry::Next;
use tickets::Tickets;
pub(crate) use wait_causes::Binding;
use wait_causes::WaitCauses;
use waiting::Calls;

use crate::{
    CallId, Cause, Dimension, Ending, Priority, Reason, Refusal, Shed, Time, Verdict, WaitStatus,
    amounts::Amounts,
    context::Context,
    estimate::Estimate,
    quota::Lesson,
    time::SECOND,
    traffic::{Candidate, Check, Flight, Precedence, Traffic},
};

/// A wait is worked out afresh this often, since what it rests on changes with time.
const RECHECK: Duration = Duration::from_millis(250);
/// A call that keeps failing may itself be why, so a call that comes soon after it is a better probe.
const NEWCOMERS_FIRST: u64 = 32;
/// So that a call with no time at all can still leave at once.
const INSTANT: Duration = Duration::from_nanos(1);

/// A call that is over without a reply, for the pool to record and answer.
#[derive(Debug)]
pub(crate) struct Concluded {
    pub call: Call,
    pub verdict: Verdict,
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    calls: Calls,
    tickets: Tickets,
    hang_ups: HangUps,
    crowding: Crowding,
    causes: WaitCauses,
    /// The cost of about the last 200 calls.
    served_lately: Amounts,
    passing_through: Vec<CallId>,
    /// As of the last look at the line.
    pub blocked: Vec<Blocked>,
    pub concluded: Vec<Concluded>,
    /// Work that waits on other nodes, and will take turns with ours.
    pub elsewhere: Vec<(Priority, Amounts)>,
}

impl Schedule {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn waiting(&self) -> usize {
        self.calls.waiting()
    }

    pub fn call(&self, id: CallId) -> Option<&Call> {
        self.calls.get(id)
    }

    pub fn has_class(&self, priority: Priority) -> bool {
        self.calls.queue.has_class(priority)
    }

    pub fn awaits_cache(&self) -> bool {
        self.calls.first_awaiting_cache().is_some()
    }

    pub fn last_binding(&self) -> Option<Binding> {
        self.causes.shared.last
    }

    /// All that a flow has waiting, or expects back.
    pub fn backlog(&self, flow: FlowKey) -> Amounts {
        let queue = &self.calls.queue;
        queue.typical_cost(flow).scaled(queue.calls_before(flow, u64::MAX) as f64 + 1.0)
    }

    pub fn wait_status(&self, now: Time) -> Option<WaitStatus> {
        let Some(Blocked { flow, wait, since, .. }) = self.blocked.last() else {
            let for_cache = self.calls.first_awaiting_cache().map(|call| (call, Reason::Cache));
            let (call, reason) =
                for_cache.or_else(|| Some((self.calls.next_passed_over()?, Reason::HangUp)))?;
            let seconds = call.timer.map(|until| until.since(now).as_secs_f64());
            return Some(WaitStatus { priority: call.priority(), reason, cause: None, seconds });
        };
        let is_timed = !wait.is_for_slot() && wait.reason != Reason::TenantBudget;
        let seconds = is_timed.then(|| (*since + wait.duration).since(now).as_secs_f64());
        Some(WaitStatus { priority: flow.sender.priority, reason: wait.reason, cause: wait.cause, seconds })
    }

    pub fn next_wake(&self) -> Option<Time> {
        let rechecks = self.blocked.iter().map(|blocked| blocked.since + blocked.wait.duration.min(RECHECK));
        rechecks.chain(self.calls.next_timer().map(|(at, _)| at)).min()
    }

    pub fn is_cautious(&self, now: Time, priority: Priority) -> bool {
        priority == Priority::Background || self.calls.queue.has_active_class_above(now, priority)
    }

    pub fn candidate(&self, now: Time, id: CallId) -> Candidate {
        let call = &self.calls[id];
        Candidate {
            sender: call.standing.flow.sender,
            request: call.request.clone(),
            is_local: true,
            is_retry: call.attempts > 0,
            is_cautious: self.is_cautious(now, call.priority()),
            waits_out_outages: call.waits_out_outages(),
            can_bear_refusal: call.can_bear_refusal(now),
        }
    }

    pub fn submit(&mut self, cx: &mut Context, traffic: &Traffic, mut call: Call) {
        let id = call.id();
        let flow = call.standing.flow;
        call.causes_then = self.causes.of(flow.account).totals(cx.now);
        if let Some(ticket) = self.tickets.redeem(cx.now, call.fingerprint, call.caller.retry_count) {
            call.place.arrival = ticket.arrival;
            call.position = ticket.position;
            call.has_returned = true;
            call.was_given_up = ticket.was_given_up;
            self.calls
                .queue
                .change_backlog(cx.now, flow, |backlog| backlog.on_return(ticket.position, ticket.due));
        }
        self.calls.queue.arrive(cx.now, flow, call.position);
        let policy = &cx.shared.policy;
        call.has_retries = !call.caller.recovers_itself && call.effort(policy).attempts != Some(1);
        let is_over_cap = cx.shared.waiting_calls >= policy.max_queued_calls
            || cx.shared.waiting_bytes.saturating_add(call.bytes) > policy.max_queued_bytes;
        // A pool or a configured tenant with no line of its own is not made to pay for another's.
        let has_line = match policy.tenants.contains_key(&flow.account) {
            true => self.calls.queue.has_account(flow.account),
            false => !self.calls.queue.is_empty(),
        };
        let is_full = (is_over_cap && has_line)
            || self.crowding.should_turn_away(
                cx,
                &call,
                self.calls.queue.len_of(flow),
                traffic.local_in_flight(),
            );
        let is_paced = !call.standing.passes_through;
        let can_come_back = !call.has_returned && !call.caller.is_last_try;
        // The calls ahead of it may be about to cache most of its prompt.
        let may_be_cached = call.request.prompt.prefixes.iter().any(|prefix| prefix.breakpoint.is_some());
        self.calls.insert(call);
        let estimate = self.set_latest_start(cx, traffic, id);
        let expected_input = if may_be_cached { 0.0 } else { traffic.cost(&estimate).input };
        self.calls.get_mut(id).expected_input = expected_input;
        let expected_output = estimate.output.is_measured.then_some(estimate.output.likely.tokens);
        self.calls.queue.expect_cost(flow, expected_input, expected_output);
        if cx.shared.is_draining {
            self.give_up(cx, traffic, id, Shed::ShuttingDown);
        } else if let Some(budget) = cx.shared.tenants.spent_budget(flow.account).filter(|_| is_paced) {
            self.turn_away_for_budget(cx, id, budget);
        } else if is_paced && is_full {
            self.give_up(cx, traffic, id, Shed::QueueFull);
        } else if is_paced && can_come_back && self.forecast(traffic, id, &estimate).is_hopeless(cx) {
            self.give_up(cx, traffic, id, Shed::Deadline);
        } else {
            self.enqueue(cx, id, &estimate);
        }
    }

    /// Takes over a call from the pool that it was in before a reply named its organization.
    pub fn adopt(&mut self, cx: &mut Context, traffic: &Traffic, mut call: Call, is_in_flight: bool) {
        let id = call.id();
        call.causes_then = self.causes.of(call.standing.flow.account).totals(cx.now);
        self.calls.queue.adopt(cx.now, &call, is_in_flight);
        let until = call.backs_off_until;
        self.calls.insert(call);
        match is_in_flight {
            true => {}
            false if until > cx.now => self.calls.set_state(cx, id, State::BackingOff, Some(until)),
            false => self.rejoin(cx, traffic, id),
        }
    }

    pub fn remove(&mut self, cx: &mut Context, id: CallId) -> Option<Call> {
        self.blocked.retain(|blocked| blocked.id != id);
        cx.shared.tenants.refund(cx.now, id);
        let call = self.calls.remove(cx, id)?;
        self.calls.queue.change_backlog(cx.now, call.standing.flow, |backlog| backlog.remove(call.position));
        Some(call)
    }

    pub fn on_end(
        &mut self,
        cx: &mut Context,
        id: CallId,
        ending: &Ending,
        flight: Option<&Flight>,
    ) -> Option<Call> {
        let call = self.remove(cx, id)?;
        let flow = call.standing.flow;
        let age = cx.now.since(call.arrived);
        match (ending, flight) {
            // Its SDK will send it again, and it would only time out again if it had to wait first.
            (Ending::Abandoned, Some(_)) if call.has_timed_out(cx.now) => {
                self.tickets.keep_place(cx.now, &call)
            }
            (Ending::Abandoned, _) => {
                let was_reading = flight.is_some_and(|flight| flight.began.is_some());
                self.hang_ups.on_hang_up(cx.now, flow.callers(), HangUp { age, was_reading });
                // When the last in line hangs up, its program has probably ended.
                if flight.is_none() && self.calls.queue.len_of(flow) == 0 {
                    self.calls.queue.change_backlog(cx.now, flow, Backlog::forget_all_away);
                }
            }
            (Ending::Complete(_), Some(flight)) => {
                self.hang_ups.on_still_there(flow.callers(), age);
                self.calls.queue.learn_cost(&call, flight.charged);
            }
            _ => {}
        }
        Some(call)
    }

    pub fn on_refusal(
        &mut self,
        cx: &mut Context,
        traffic: &Traffic,
        id: CallId,
        refusal: &Refusal,
        lesson: Lesson,
    ) {
        let Call { standing, position, .. } = self.calls[id];
        self.calls.queue.change_backlog(cx.now, standing.flow, |backlog| backlog.add(position));
        let call = self.calls.get_mut(id);
        call.waiting_since = cx.now;
        call.causes_then = self.causes.of(call.standing.flow.account).totals(cx.now);
        let outage_age = traffic.quota.outage_age(cx.now, call.standing.flow.sender.key);
        match retry::after_refusal(cx, call, refusal, lesson, outage_age) {
            Next::Relay(verdict) => {
                if matches!(verdict, Verdict::Relay { is_final: true, is_exhausted: true, .. }) {
                    self.tickets.issue(cx.now, call, verdict);
                }
                self.conclude(cx, id, verdict);
            }
            _ if cx.shared.is_draining => self.give_up(cx, traffic, id, Shed::ShuttingDown),
            Next::GiveUp => self.give_up(cx, traffic, id, Shed::Deadline),
            Next::BackOff { until } => {
                call.backs_off_until = until;
                self.calls.set_state(cx, id, State::BackingOff, Some(until));
            }
            Next::Rejoin => {
                call.backs_off_until = cx.now + refusal.retry_after.unwrap_or_default();
                // Other flows would take the room that has been saved up for a large call, time after time.
                if call.setbacks.is_some_and(|setbacks| !setbacks.cause.is_failure() && !setbacks.is_stuck) {
                    self.refund_turn(cx.now, traffic, id);
                }
                self.rejoin_after_refusal(cx, traffic, id);
            }
        }
    }

    fn rejoin_after_refusal(&mut self, cx: &mut Context, traffic: &Traffic, id: CallId) {
        let call = self.calls.get_mut(id);
        let is_outage = traffic.quota.outage_age(cx.now, call.standing.flow.sender.key).is_some();
        if retry::lets_others_try(call, is_outage) {
            call.place.arrival = CallId(cx.shared.calls_seen + NEWCOMERS_FIRST);
            cx.shared.calls_seen += 1;
        }
        self.rejoin(cx, traffic, id);
    }

    pub fn on_prefix_written(&mut self, cx: &mut Context, traffic: &Traffic, writer: CallId) {
        while let Some(waiter) = self.calls.next_awaiting(writer) {
            self.rejoin(cx, traffic, waiter);
        }
    }

    pub fn on_time(&mut self, cx: &mut Context, traffic: &Traffic) {
        while let Some((_, id)) = self.calls.next_timer().filter(|&(at, _)| at <= cx.now) {
            let call = &self.calls[id];
            if call.state == State::BackingOff {
                self.rejoin_after_refusal(cx, traffic, id);
                continue;
            }
            if call.state == State::PassedOver {
                self.hang_ups.on_still_there(call.standing.flow.callers(), cx.now.since(call.arrived));
            }
            // Replies may have shown meanwhile that it needs less time.
            let estimate = self.set_latest_start(cx, traffic, id);
            match cx.now > self.calls[id].latest_start {
                true => self.give_up(cx, traffic, id, Shed::Deadline),
                false => self.enqueue(cx, id, &estimate),
            }
        }
    }

    pub fn drain(&mut self, cx: &mut Context, traffic: &Traffic) {
        for id in self.calls.all_waiting() {
            self.give_up(cx, traffic, id, Shed::ShuttingDown);
        }
    }

    /// Offers the next call that may leave now. `precedence` says what a call must leave to other nodes.
    pub fn next(
        &mut self,
        cx: &mut Context,
        traffic: &Traffic,
        mut precedence: impl FnMut(&Call, Precedence) -> Precedence,
    ) -> Option<(CallId, Estimate)> {
        while let Some(id) = self.passing_through.pop() {
            if self.calls.get(id).is_some() {
                return Some((id, traffic.estimate(cx.now, &self.candidate(cx.now, id))));
            }
        }
        self.blocked.clear();
        let mut blocked = BlockedHeads::default();
        let offered = loop {
            let mut look = Look { schedule: self, traffic, precedence: &mut precedence };
            let Some((id, next)) = look.first_move(cx, &mut blocked) else {
                break None;
            };
            match next {
                Move::Leave(estimate) => break Some((id, estimate)),
                Move::Overtake(estimate, head) => {
                    self.calls.get_mut(head).overtaken_by += estimate.input.tokens;
                    break Some((id, estimate));
                }
                Move::StepAside(state, until) => self.calls.set_state(cx, id, state, Some(until)),
                Move::TurnAwayForBudget(budget) => self.turn_away_for_budget(cx, id, budget),
                Move::OutOfTime => {
                    self.set_latest_start(cx, traffic, id);
                    self.give_up(cx, traffic, id, Shed::Deadline);
                }
                Move::LoseUrgency(estimate) => self.enqueue(cx, id, &estimate),
            }
        };
        self.blocked = blocked.in_order;
        match &offered {
            Some((id, estimate)) => self.offer(cx, traffic, *id, estimate),
            None => {
                self.causes.update(cx.now, &self.blocked, |account| self.calls.queue.has_account(account))
            }
        }
        offered
    }

    /// Checks whether an offered call may still leave.
    pub fn confirm(&self, cx: &mut Context, traffic: &Traffic, id: CallId) -> Option<Estimate> {
        let candidate = self.candidate(cx.now, id);
        let estimate = traffic.estimate(cx.now, &candidate);
        // The reserve was there when it was offered, and a higher class on another node is welcome to it.
        let check = traffic.check(cx.now, cx.slots, &candidate, &estimate, &Precedence::default());
        cx.shared.tenants.refund(cx.now, id);
        let account = self.calls[id].standing.flow.account;
        let can_leave = matches!(check, Check::Go)
            && cx.shared.tenants.check(cx.now, account, traffic.cost(&estimate)).is_over()
            && self.reason_to_step_aside(cx.now, traffic, id, &estimate).is_none();
        can_leave.then_some(estimate)
    }

    /// Returns an offered call to its place, with its turn.
    pub fn take_back(&mut self, cx: &mut Context, traffic: &Traffic, id: CallId) {
        cx.shared.tenants.refund(cx.now, id);
        self.refund_turn(cx.now, traffic, id);
        self.rejoin(cx, traffic, id);
    }

    fn refund_turn(&mut self, now: Time, traffic: &Traffic, id: CallId) {
        let cost = traffic.cost(&traffic.estimate(now, &self.candidate(now, id)));
        self.charge_turn(now, traffic, self.calls[id].standing, cost.scaled(-1.0));
    }

    pub fn on_sent(&mut self, cx: &mut Context, id: CallId) -> Verdict {
        self.calls.set_state(cx, id, State::Out, None);
        let Call { standing, position, .. } = self.calls[id];
        self.calls.queue.change_backlog(cx.now, standing.flow, |backlog| backlog.remove(position));
        let call = self.calls.get_mut(id);
        let holds = self.causes.of(call.standing.flow.account);
        let longest = holds.longest(cx.now, &call.causes_then, cx.now.since(call.waiting_since) / 3);
        let backed_off = call.setbacks.map(|setbacks| Binding { cause: setbacks.cause, is_setting: false });
        call.attempts += 1;
        call.waited_for = longest.or(backed_off);
        Verdict::Send { waited_for: call.waited_for.map(|binding| binding.cause) }
    }

    /// Flows take turns by their share of the budget that is most used, on whichever node they are served.
    pub fn charge_turn(&mut self, now: Time, traffic: &Traffic, standing: Standing, cost: Amounts) {
        self.served_lately = self.served_lately.scaled(0.995) + cost;
        self.calls.queue.serve(now, standing.flow, standing.weight, self.service(traffic, cost));
    }

    /// In minutes of the budget that is most used.
    pub fn service(&self, traffic: &Traffic, cost: Amounts) -> f64 {
        let shares = Dimension::OF_POOL.into_iter().filter_map(|dimension| {
            let limit = traffic.quota.limit(dimension)?;
            Some((self.served_lately.of(dimension) / limit, cost.of(dimension) / limit))
        });
        // With no known limit, a call counts as one of a thousand a minute.
        shares.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(cost.requests / 1_000.0, |(_, share)| share)
    }

    fn offer(&mut self, cx: &mut Context, traffic: &Traffic, id: CallId, estimate: &Estimate) {
        let call = &self.calls[id];
        cx.shared.tenants.charge(
            cx.now,
            id,
            call.standing.flow.account,
            traffic.cost(estimate),
            call.caller.price,
        );
        let standing = call.standing;
        self.calls.queue.pass_held_flows(cx.now, standing.flow);
        self.charge_turn(cx.now, traffic, standing, traffic.cost(estimate));
        self.calls.set_state(cx, id, State::Offered, None);
    }

    fn reason_to_step_aside(
        &self,
        now: Time,
        traffic: &Traffic,
        id: CallId,
        estimate: &Estimate,
    ) -> Option<(State, Time)> {
        let call = &self.calls[id];
        if let Some(patience) = self.hang_ups.patience(call.standing.flow.callers()) {
            let age = now.since(call.arrived);
            // A call that has hardly waited has as good a chance as it would have with no gateway.
            let useful_until =
                patience.least.saturating_sub(traffic.reply_time(estimate, 2.0)).max(patience.least / 10);
            if age > useful_until && age < patience.most && now < call.latest_start {
                // The belief may end sooner.
                let until = (call.arrived + patience.most).min(now + SECOND);
                return Some((State::PassedOver, until.min(call.latest_start)));
            }
        }
        let writer = estimate.writer.filter(|writer| writer.readable_by < call.latest_start)?;
        (call.priority() != Priority::Interactive)
            .then_some((State::AwaitingCache { writer: writer.call }, writer.readable_by))
    }

    /// Returns a call to its place, with no new judgement of its chances.
    fn rejoin(&mut self, cx: &mut Context, traffic: &Traffic, id: CallId) {
        let estimate = self.set_latest_start(cx, traffic, id);
        self.enqueue(cx, id, &estimate);
    }

    fn set_latest_start(&mut self, cx: &Context, traffic: &Traffic, id: CallId) -> Estimate {
        let estimate = traffic.estimate(cx.now, &self.candidate(cx.now, id));
        let call = self.calls.get_mut(id);
        call.latest_start = call.start_by(&cx.shared.policy, traffic, &estimate);
        estimate
    }

    fn enqueue(&mut self, cx: &mut Context, id: CallId, estimate: &Estimate) {
        self.calls.set_state(cx, id, State::Out, None);
        let call = self.calls.get_mut(id);
        if call.standing.passes_through {
            self.passing_through.push(id);
            return self.calls.set_state(cx, id, State::Offered, None);
        }
        let urgent_at = call.urgent_at(cx.now, estimate);
        call.place.can_wait = urgent_at.is_none_or(|at| at > cx.now);
        let expiry = call.latest_start.max(cx.now) + INSTANT;
        let timer = urgent_at.filter(|_| call.place.can_wait).map_or(expiry, |at| at.min(expiry));
        self.calls.set_state(cx, id, State::Queued, Some(timer));
    }

    fn forecast<'a>(&'a self, traffic: &'a Traffic, id: CallId, estimate: &Estimate) -> Forecast<'a> {
        let cost = traffic.cost(estimate);
        Forecast {
            queue: &self.calls.queue,
            traffic,
            blocked: &self.blocked,
            elsewhere: &self.elsewhere,
            call: &self.calls[id],
            cost,
        }
    }

    fn give_up(&mut self, cx: &mut Context, traffic: &Traffic, id: CallId, reason: Shed) {
        let verdict = match retry::final_relay(cx, &self.calls[id]) {
            Some(verdict) => verdict,
            // Spread out, so that they do not all come back to the next gateway at once.
            None if reason == Shed::ShuttingDown => {
                // One that is here again has no other gateway, and must not spend its last try before a restart.
                let unit = if self.calls[id].caller.retry_count == 0 { SECOND } else { 8 * SECOND };
                let retry_after = unit.mul_f64(1.0 + 3.0 * cx.shared.random.f64());
                Verdict::TurnAway { reason, waited_for: None, retry_after }
            }
            None => {
                let estimate = traffic.estimate(cx.now, &self.candidate(cx.now, id));
                let (retry_after, wait) = self.forecast(traffic, id, &estimate).retry_after(cx);
                let binding = Binding::of(wait).or(self.causes.of(self.calls[id].standing.flow.account).last);
                self.calls.get_mut(id).waited_for = binding;
                Verdict::TurnAway { reason, waited_for: binding.map(|binding| binding.cause), retry_after }
            }
        };
        let Call { standing, position, .. } = self.calls[id];
        let due = self.tickets.issue(cx.now, &self.calls[id], verdict);
        self.conclude(cx, id, verdict);
        if let Some(due) = due {
            self.calls
                .queue
                .change_backlog(cx.now, standing.flow, |backlog| backlog.expect_back(position, due));
        }
    }

    fn turn_away_for_budget(&mut self, cx: &mut Context, id: CallId, budget: Shed) {
        let waited_for = Some(Cause::SpendCap);
        self.conclude(cx, id, Verdict::TurnAway { reason: budget, waited_for, retry_after: Duration::ZERO });
    }

    fn conclude(&mut self, cx: &mut Context, id: CallId, verdict: Verdict) {
        let call = self.remove(cx, id);
        self.concluded.extend(call.map(|call| Concluded { call, verdict }));
    }
}
