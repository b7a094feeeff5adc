//! One organization's calls to one group of models. It passes each event to the traffic and then to the
//! schedule, and reports what comes of it.

use std::{sync::Arc, time::Duration};

use crate::{
    Action, Attempt, CallId, Cause, Digest, Dimension, Ending, Fate, Head, HeaderPrecision, Notice, Policy,
    PoolStatus, Reason, Refusal, Time, Verdict,
    amounts::Amounts,
    context::Context,
    estimate::Estimate,
    notice::NoticeFilter,
    quota::Slots,
    schedule::{Call, Concluded, Schedule, Standing},
    traffic::{Flight, Traffic},
};

/// A shorter wait is ordinary spacing, and not worth a line in the log.
const NOTABLE_WAIT: Duration = Duration::from_millis(110);
const NOTABLE_LINE: usize = 10;

/// A call on its way from one pool to another. Another node's has only a flight.
pub(crate) struct MovedCall {
    call: Option<Call>,
    flight: Option<Box<Flight>>,
}

#[derive(Debug)]
pub(crate) struct Pool {
    name: Arc<str>,
    pub traffic: Traffic,
    pub schedule: Schedule,
    /// A refusal that no wait cures, and when; until a later call is accepted.
    stopped_by: Option<(Cause, Time)>,
    has_served: bool,
    filter: NoticeFilter,
}

impl Pool {
    pub fn new(now: Time, name: Arc<str>, policy: &Policy, precision: HeaderPrecision) -> Self {
        Self {
            traffic: Traffic::new(now, policy.ceilings_of(&name), precision),
            name,
            schedule: Schedule::default(),
            stopped_by: None,
            has_served: false,
            filter: NoticeFilter::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.schedule.is_empty() && self.traffic.in_flight() == 0
    }

    pub fn wants_slot(&self) -> bool {
        self.schedule.blocked.iter().any(|blocked| blocked.wait.is_for_slot())
    }

    /// Requests, input and output per minute, as far as the API has stated them.
    pub fn stated_limits(&self) -> [Option<u64>; 3] {
        Dimension::OF_POOL.map(|dimension| self.traffic.quota.stated(dimension).map(|limit| limit as u64))
    }

    /// Sends every call that may leave, with no other node to ask.
    pub fn dispatch(&mut self, cx: &mut Context) {
        while let Some((id, estimate)) = self.schedule.next(cx, &self.traffic, |_, own| own) {
            self.send(cx, id, estimate);
        }
    }

    pub fn send(&mut self, cx: &mut Context, id: CallId, estimate: Estimate) {
        if let Some(call) = self.schedule.call(id) {
            let cost = self.traffic.cost(&estimate);
            cx.shared.tenants.charge(cx.now, id, call.standing.flow.account, cost, call.caller.price);
        }
        self.traffic.start(cx.now, cx.slots, id, self.schedule.candidate(cx.now, id), estimate, false);
        let verdict = self.schedule.on_sent(cx, id);
        cx.shared.actions.push_back(Action::Decide(id, verdict));
    }

    pub fn on_head(&mut self, cx: &Context, id: CallId, head: &Head, is_success: bool) {
        if let Some(flight) = self.traffic.flight(id).filter(|_| is_success) {
            self.stopped_by.take_if(|(_, since)| *since < flight.sent());
            self.has_served = true;
        }
        self.traffic.on_head(cx.now, id, head);
    }

    pub fn on_refusal(&mut self, cx: &mut Context, id: CallId, head: &Head, refusal: &Refusal) {
        let Some((flight, cause, lesson)) = self.traffic.on_refusal(cx.now, cx.slots, id, head, refusal)
        else {
            return;
        };
        cx.shared.tenants.settle(cx.now, id, flight.charged, false);
        if matches!(cause, Cause::SpendCap | Cause::Subscription) {
            self.stopped_by = Some((cause, flight.sent()));
        }
        let Some(call) = self.schedule.call(id) else { return };
        let attempt = Attempt {
            retry_after: refusal.retry_after,
            refused_on: refusal.dimension,
            ramp: refusal.ramp,
            ..self.attempt(cx, call, Some(&flight), Fate::Failed(cause))
        };
        cx.shared.actions.push_back(Action::Record(id, Box::new(attempt)));
        self.say(cx, Notice::Refused { cause, retry_after: refusal.retry_after });
        self.schedule.on_refusal(cx, &self.traffic, id, &Refusal { cause, ..refusal.clone() }, lesson);
    }

    /// Ends a call in any state. Gives when it left and what it spent, if it was in flight.
    pub fn on_end(&mut self, cx: &mut Context, id: CallId, ending: &Ending) -> Option<(Time, Amounts)> {
        let flight = self.traffic.on_end(cx.now, cx.slots, id, ending);
        let spent = flight.as_ref().map(|flight| flight.charged);
        cx.shared.tenants.settle(
            cx.now,
            id,
            spent.unwrap_or_default(),
            matches!(ending, Ending::Complete(_)),
        );
        if let Some(mut call) = self.schedule.on_end(cx, id, ending, flight.as_deref()) {
            let fate = match *ending {
                Ending::Complete(_) | Ending::Unmeasured => Fate::Finished,
                Ending::Failed(cause) => Fate::Failed(cause),
                Ending::Abandoned => Fate::Abandoned,
                Ending::Rejected => Fate::Rejected,
            };
            if flight.is_none() {
                call.waited_for = self.schedule.last_binding();
            }
            let attempt = self.attempt(cx, &call, flight.as_deref(), fate);
            cx.shared.actions.push_back(Action::Record(id, Box::new(attempt)));
        }
        flight.map(|flight| (flight.sent(), flight.charged))
    }

    pub fn take_call(&mut self, cx: &mut Context, id: CallId) -> MovedCall {
        MovedCall { call: self.schedule.remove(cx, id), flight: self.traffic.withdraw(cx.now, cx.slots, id) }
    }

    pub fn adopt(&mut self, cx: &mut Context, moved: MovedCall, standing: Standing) {
        let is_in_flight = moved.flight.is_some();
        if let Some(flight) = moved.flight {
            let cost = self.traffic.cost(&flight.estimate);
            let price = moved.call.as_ref().and_then(|call| call.caller.price);
            cx.shared.tenants.charge(cx.now, flight.reservation.call, standing.flow.account, cost, price);
            self.traffic.adopt(cx.slots, flight, standing.flow.sender);
        }
        if let Some(mut call) = moved.call {
            call.standing = standing;
            self.schedule.adopt(cx, &self.traffic, call, is_in_flight);
        }
    }

    /// Passes on what the last event has left to be told.
    pub fn report(&mut self, cx: &mut Context) {
        while let Some(writer) = self.traffic.finished_writing.pop() {
            self.schedule.on_prefix_written(cx, &self.traffic, writer);
        }
        for Concluded { call, verdict } in std::mem::take(&mut self.schedule.concluded) {
            if let Verdict::TurnAway { reason, .. } = verdict {
                let attempt = self.attempt(cx, &call, None, Fate::TurnedAway(reason));
                cx.shared.actions.push_back(Action::Record(call.id(), Box::new(attempt)));
                if !cx.shared.is_draining {
                    let notice = match cx.shared.policy.tenants.get(&call.standing.flow.account) {
                        Some(tenant) if reason.is_budget() => {
                            Notice::BudgetSpent { tenant: tenant.name.to_string(), budget: reason }
                        }
                        _ => Notice::TurningAway(reason),
                    };
                    self.say(cx, notice);
                }
            }
            cx.shared.actions.push_back(Action::Decide(call.id(), verdict));
        }
        for notice in std::mem::take(&mut self.traffic.quota.notices) {
            self.say(cx, notice);
        }
    }

    /// Says why the line waits, once that has been worked out afresh.
    pub fn report_wait(&mut self, cx: &mut Context) {
        let Some(wait) = self.schedule.wait_status(cx.now).filter(|wait| wait.reason != Reason::Waves) else {
            return;
        };
        let is_long = wait.seconds.is_none_or(|seconds| seconds > NOTABLE_WAIT.as_secs_f64());
        if is_long || self.schedule.waiting() > NOTABLE_LINE {
            self.say(cx, Notice::Holding(wait));
        }
    }

    /// `None` if there is nothing to show.
    pub fn status(&self, now: Time, organization: Digest, slots: &Slots) -> Option<PoolStatus> {
        let wait = self.schedule.wait_status(now);
        let held_by = self.schedule.last_binding().filter(|_| !self.schedule.blocked.is_empty());
        let status = PoolStatus {
            organization,
            pool: self.name.clone(),
            budgets: self.traffic.quota.status(now),
            waiting: self.schedule.waiting(),
            in_flight: self.traffic.local_in_flight(),
            binding: self.stopped_by.map(|(cause, _)| cause).or(held_by.map(|binding| binding.cause)),
            wait,
            most_in_flight: slots.cap(),
        };
        // Calls pass through the pool of unknown keys, whose ceilings alone are no news.
        let knows_limits =
            !status.budgets.is_empty() && (self.has_served || self.stated_limits() != [None; 3]);
        (knows_limits || status.binding.is_some() || status.waiting + status.in_flight > 0).then_some(status)
    }

    fn say(&mut self, cx: &mut Context, notice: Notice) {
        if self.filter.allows(cx.now, &notice) {
            cx.shared.actions.push_back(Action::Notify(self.name.clone(), notice));
        }
    }

    /// With no flight, the call ended while it waited.
    fn attempt(&self, cx: &Context, call: &Call, flight: Option<&Flight>, fate: Fate) -> Attempt {
        let flow = call.standing.flow;
        let sent = flight.map_or(cx.now, Flight::sent);
        let unsent = || self.traffic.estimator.estimate(cx.now, &call.request, flow.sender.workspace, false);
        let estimate = flight.map_or_else(unsent, |flight| flight.estimate);
        let tokens = flight.and_then(|flight| flight.tokens);
        let repeat = flight.map(|flight| flight.repeat).unwrap_or_default();
        Attempt {
            pool: self.name.clone(),
            organization: cx.organization,
            workspace: flow.sender.workspace,
            key: call.caller.key,
            account: flow.account,
            priority: flow.sender.priority,
            fingerprint: call.fingerprint,
            number: flight.map_or(0, |_| call.attempts),
            sdk_retries: call.caller.retry_count,
            streamed: call.request.streamed,
            max_tokens: call.request.max_tokens,
            queued: sent.since(call.waiting_since),
            waited_for: call.waited_for.map(|binding| binding.cause),
            held_by_setting: call.waited_for.is_some_and(|binding| {
                // Where the API states no limit, the operator's figure stands for the API's.
                let is_unstated = |&dimension: &Dimension| {
                    binding.cause == dimension.into() && self.traffic.quota.stated(dimension).is_none()
                };
                binding.is_setting
                    && binding.cause != Cause::Ramp
                    && !Dimension::OF_POOL.iter().any(is_unstated)
            }),
            duration: cx.now.since(sent),
            first_token: flight
                .and_then(|flight| flight.began)
                .filter(|_| call.request.streamed)
                .map(|began| began.since(sent)),
            in_flight: flight.map_or(cx.slots.in_flight(), |flight| flight.slot.in_flight),
            estimated_input: estimate.input.tokens as u64,
            estimated_output: estimate.output.likely.tokens as u64,
            tokens,
            cache_reads_count: call.request.model.cache_reads_count,
            repeated_tokens: tokens.map_or(0, |tokens| repeat.unread(tokens)),
            cache_miss: repeat.suspect.filter(|_| tokens.is_some_and(|tokens| tokens.cache_read == 0)),
            readings: flight.map(|flight| flight.readings).unwrap_or_default(),
            outside: Dimension::OF_POOL.map(|dimension| self.traffic.quota.outside_share(cx.now, dimension)),
            fate,
            retry_after: None,
            refused_on: None,
            ramp: Default::default(),
        }
    }
}
