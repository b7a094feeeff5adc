//! One pool's calls in flight, whichever node sent them. Each reserves its estimate when it leaves and settles the
//! truth exactly once, and what its reply says goes to the quota and the estimator.

mod deposits;
mod flight;
mod flights;

use std::time::Duration;

use deposits::Deposits;
pub(crate) use flight::{Candidate, Flight, Load};
use flights::Flights;

use crate::{
    CallId, Cause, Ceilings, Dimension, Ending, Head, HeaderPrecision, Notice, Priority, Reason, Refusal,
    Time, Tokens,
    amounts::{Amounts, Rate},
    estimate::{Estimate, Estimator, counted},
    quota::{
        Demand, Doubts, Event, Lesson, Outlook, OwnPart, Portion, Quota, Refused, Sender, Slots, Wait,
        rounds_before,
    },
    time::SECOND,
};

/// A header at this share of its limit shows a bucket that is as full as it gets.
const FULL: f64 = 0.98;
/// Many times any model's speed.
const FASTEST_OUTPUT: Rate = Rate::per_second(5_000.0);
/// An estimate this many times the limit is too large, whatever its error.
const CERTAINLY_LARGER: f64 = 1.3;

/// Calls that have not left yet, but will before the one in question.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ahead {
    pub cost: Amounts,
    pub load: Load,
    /// The slots that must be left for them.
    pub slots: f64,
}

impl Ahead {
    pub fn add(&mut self, other: &Ahead) {
        self.cost += other.cost;
        self.load.add(&other.load, 1.0);
        self.slots += other.slots;
    }

    pub fn remove(&mut self, other: &Ahead) {
        self.cost -= other.cost;
        self.load.add(&other.load, -1.0);
        self.slots -= other.slots;
        // Starting afresh keeps rounding errors from adding up.
        if self.slots < 1.0 {
            *self = Self::default();
        }
    }
}

/// What a call must leave to others.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Precedence {
    pub in_pool: Ahead,
    pub in_workspace: Ahead,
    /// The most of each budget that is kept for higher classes.
    pub reserve: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Check {
    Go,
    /// Only its key or its workspace must wait.
    SenderWaits(Wait),
    PoolWaits(Wait),
}

#[derive(Debug)]
pub(crate) struct Traffic {
    pub quota: Quota,
    pub estimator: Estimator,
    flights: Flights,
    doubts: Doubts,
    deposits: Deposits,
    /// Calls whose prefixes are now readable, or will never be, for the pool to pass on.
    pub finished_writing: Vec<CallId>,
}

impl Traffic {
    pub fn new(now: Time, ceilings: Ceilings, precision: HeaderPrecision) -> Self {
        Self {
            quota: Quota::new(now, ceilings, precision),
            estimator: Estimator::default(),
            flights: Flights::default(),
            doubts: Doubts::new(),
            deposits: Deposits::new(precision.token_rounding),
            finished_writing: Vec::new(),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    pub fn local_in_flight(&self) -> usize {
        self.flights.local()
    }

    pub fn flight(&self, id: CallId) -> Option<&Flight> {
        self.flights.get(id)
    }

    pub fn flights(&self) -> impl Iterator<Item = &Flight> {
        self.flights.iter()
    }

    pub fn estimate(&self, now: Time, candidate: &Candidate) -> Estimate {
        self.estimator.estimate(now, &candidate.request, candidate.sender.workspace, candidate.is_cautious)
    }

    /// A call larger than the budget counts as one bucket: it may well be refused, and spend nothing.
    pub fn cost(&self, estimate: &Estimate) -> Amounts {
        let input = estimate.input.tokens.min(self.quota.limit(Dimension::InputTokens).unwrap_or(f64::MAX));
        Amounts { requests: 1.0, input, output: estimate.output.likely.tokens }
    }

    /// What a call that goes first takes from those behind it.
    pub fn as_ahead(&self, estimate: &Estimate) -> Ahead {
        Ahead {
            cost: self.cost(estimate).without_output(),
            load: Load::of(estimate, &self.estimator.pace),
            slots: 1.0,
        }
    }

    pub fn check(
        &self,
        now: Time,
        slots: &Slots,
        candidate: &Candidate,
        estimate: &Estimate,
        first: &Precedence,
    ) -> Check {
        let Candidate { sender, is_cautious, waits_out_outages, can_bear_refusal, .. } = *candidate;
        let deposit = self.deposit(now, candidate);
        let own = Load::of(estimate, &self.estimator.pace).less(deposit);
        let demand = |mut in_flight: Load, ahead: &Ahead| {
            let estimated_input = in_flight.estimated_input;
            in_flight.add(&ahead.load, 1.0);
            Demand {
                cost: Amounts { requests: 1.0, input: estimate.input.tokens, output: deposit.unwrap_or(0.0) },
                ahead: ahead.cost,
                calls_first: ahead.slots,
                variance: in_flight.variance + own.variance,
                estimated_input,
                own_output: own.pending_output(),
                other_output: in_flight.pending_output(),
                reserve: first.reserve,
                higher_use: self.flights.use_above(now, sender.priority),
                sender,
                is_cautious,
                waits_out_outages,
                can_bear_refusal,
            }
        };
        let wait = self
            .quota
            .check_sender(now, &demand(self.flights.load_in_workspace(sender), &first.in_workspace));
        if !wait.is_over() {
            return Check::SenderWaits(wait);
        }
        let wait = self.quota.check(now, &demand(self.flights.load_in_pool(sender), &first.in_pool));
        let wait = wait.longer(slots.check(now, first.in_pool.slots));
        if wait.is_over() { Check::Go } else { Check::PoolWaits(wait) }
    }

    fn deposit(&self, now: Time, candidate: &Candidate) -> Option<f64> {
        self.deposits.of(now, &candidate.request, self.quota.stated(Dimension::OutputTokens))
    }

    /// What the classes above have lately used in a minute.
    pub fn use_above(&self, now: Time, priority: Priority) -> Amounts {
        self.flights.use_above(now, priority)
    }

    /// The room that is kept for replies in flight. It counts as one bucket at most, since a cautious guess is high.
    pub fn output_to_come(&self, sender: Sender) -> f64 {
        let limit = self.quota.limit(Dimension::OutputTokens).unwrap_or(0.0);
        self.flights.load_in_pool(sender).output_to_come.min(limit)
    }

    /// Until the work can have left. It errs early.
    pub fn forecast(&self, slots: &Slots, outlook: Outlook) -> Wait {
        let cap = if outlook.counts_learned { slots.cap() } else { slots.configured_cap() };
        let reason = if cap == slots.configured_cap() { Reason::Ceiling } else { Reason::Throttle };
        let duration = self.estimator.pace.mean_duration();
        let for_slots = cap.map_or(Wait::default(), |cap| {
            let in_higher_use = Rate::per_minute(outlook.higher_use.requests).over(duration);
            Wait::new(duration.mul_f64(rounds_before(outlook.in_pool, cap)), Cause::Concurrency, reason)
                .leaving(in_higher_use / f64::from(cap))
        });
        self.quota.forecast(outlook).longer(for_slots)
    }

    /// Charges the output that has been produced since the last time. Must come before all else at a new moment.
    pub fn advance(&mut self, now: Time) {
        if let Some((since, produced)) = self.flights.accrue(now, &mut self.estimator) {
            for (sender, output) in produced {
                // Charged at the start of the interval, so that the refill during it counts.
                self.quota.charge(since, sender, Amounts::output(output));
            }
        }
        self.quota.advance(now);
    }

    /// If it `is_paid`, it left long ago and the headers show what it cost then.
    pub fn start(
        &mut self,
        at: Time,
        slots: &mut Slots,
        id: CallId,
        candidate: Candidate,
        estimate: Estimate,
        is_paid: bool,
    ) {
        let charged = self.cost(&estimate).without_output();
        let deposit = self.deposit(at, &candidate).filter(|_| !is_paid);
        let debit =
            if is_paid { Amounts::default() } else { charged + Amounts::output(deposit.unwrap_or(0.0)) };
        let flight = Flight {
            reservation: self.quota.reserve(at, id, candidate.sender, debit, candidate.is_probe()),
            slot: slots.enter(candidate.is_local),
            load: Load::of(&estimate, &self.estimator.pace).less(deposit),
            deposit,
            candidate,
            estimate,
            charged,
            began: None,
            streamed: None,
            readings: Default::default(),
            tokens: None,
            repeat: Default::default(),
        };
        self.doubts.on_sent(&flight.reservation);
        self.track(Box::new(flight));
    }

    /// Takes over a call from the pool that it was in before a reply named its organization.
    pub fn adopt(&mut self, slots: &mut Slots, mut flight: Box<Flight>, sender: Sender) {
        flight.candidate.sender = sender;
        let is_probe = flight.candidate.is_probe();
        flight.reservation =
            self.quota.reserve(flight.sent(), flight.reservation.call, sender, flight.charged, is_probe);
        flight.slot = slots.enter(flight.candidate.is_local);
        self.track(flight);
    }

    fn track(&mut self, flight: Box<Flight>) {
        let Candidate { request, sender, .. } = &flight.candidate;
        if flight.began.is_none() {
            self.estimator.begin_writing(flight.sent(), request, sender.workspace, flight.reservation.call);
        }
        self.estimator.count_unfinished(request.kind, 1.0, flight.charged.output);
        self.flights.insert(flight);
    }

    pub fn on_head(&mut self, now: Time, id: CallId, head: &Head) {
        let Some(flight) = self.flights.get_mut(id) else { return };
        // Such a reply's headers come at its end.
        if !flight.candidate.request.streamed {
            flight.return_deposit(now, &mut self.quota);
        }
        self.quota.apply(now, &flight.reservation, Event::Headers { head, is_refusal: false });
        flight.readings = self.quota.readings(flight.reservation.sender.workspace, head);
        self.deposits.on_accepted(flight);
    }

    /// The reply has begun: the prompt's length is known, and what it wrote to the cache is readable.
    pub fn on_prompt_usage(&mut self, now: Time, id: CallId, tokens: &Tokens) {
        if self.flights.get(id).is_none_or(|flight| flight.began.is_some()) {
            return;
        }
        let Some(mut flight) = self.flights.remove(id) else { return };
        let Candidate { request, sender, .. } = &flight.candidate;
        flight.repeat =
            self.estimator.learn_prompt(flight.sent(), request, sender.workspace, &flight.estimate, tokens);
        let mut input = counted(request.model.cache_reads_count, tokens).input;
        if request.has_hidden_input() {
            // Server tools go on adding input while they run.
            input = input.max(flight.charged.input);
        } else {
            flight.load.variance.input = 0.0;
            flight.load.estimated_input = 0.0;
        }
        let error = Amounts { input: input - flight.charged.input, ..Amounts::default() };
        self.quota.apply(now, &flight.reservation, Event::Accepted);
        self.quota.apply(now, &flight.reservation, Event::Corrected(error));
        self.end_writing(&flight);
        self.flights.count_accepted(now, flight.candidate.sender.priority, input);
        flight.charged.input = input;
        flight.tokens = Some(*tokens);
        flight.began = Some(now);
        self.flights.insert(flight);
    }

    pub fn on_output(&mut self, now: Time, id: CallId, tokens: u64) {
        if let Some(flight) = self.flights.get_mut(id) {
            flight.streamed = Some((tokens as f64, now));
        }
    }

    /// Gives the attempt, why it failed, and what that means for other calls.
    pub fn on_refusal(
        &mut self,
        now: Time,
        slots: &mut Slots,
        id: CallId,
        head: &Head,
        refusal: &Refusal,
    ) -> Option<(Box<Flight>, Cause, Lesson)> {
        // An interrupted call may have run.
        let spent = (refusal.cause != Cause::Interrupted).then(Amounts::default);
        let mut flight = self.settle(now, slots, id, spent)?;
        self.quota.apply(now, &flight.reservation, Event::Headers { head, is_refusal: true });
        flight.readings = self.quota.readings(flight.reservation.sender.workspace, head);
        let spent = self.quota.spent_last_minute();
        let cause = cause_of(&flight, refusal, spent.input);
        let refusal = Refusal { cause, ..refusal.clone() };
        let ours = OwnPart {
            share_of_limit: self.quota.share_in_use(now, &refusal).unwrap_or(0.0),
            // A call that is refused again may have missed the cache, and then needs the line to wait for it.
            cache_read: flight
                .estimate
                .read
                .filter(|_| !flight.candidate.is_retry)
                .map_or(0.0, |(_, tokens)| tokens),
            overcharge: self.quota.passing_overcharge(now),
        };
        let lesson = match self.deposits.on_refusal(now, &flight, &refusal, &self.flights, spent.output) {
            true => {
                self.take_deposits(now);
                Lesson::Chance
            }
            false => self.doubts.on_refusal(now, &flight.reservation, head, &refusal, ours, slots),
        };
        let is_cap = cause == Cause::Concurrency
            || (cause == Cause::Unknown
                && refusal.retry_after.is_none()
                && lesson != Lesson::Chance
                && slots.could_explain(now, flight.sent(), flight.slot));
        let refusal = &Refusal { cause: if is_cap { Cause::Concurrency } else { cause }, ..refusal };
        let cost = self.cost(&flight.estimate);
        self.quota.apply(now, &flight.reservation, Event::Refused(Refused { head, refusal, cost, lesson }));
        if is_cap {
            let before = slots.learned_cap();
            slots.on_refusal(now, flight.sent(), flight.slot);
            self.quota
                .notices
                .extend(slots.learned_cap().filter(|&cap| Some(cap) != before).map(Notice::Concurrency));
        }
        Some((flight, cause, lesson))
    }

    /// Of calls that left before deposits were believed in. The newest header shows them already.
    fn take_deposits(&mut self, now: Time) {
        let limit = self.quota.stated(Dimension::OutputTokens);
        for flight in self.flights.iter_mut().filter(|flight| flight.deposit.is_none()) {
            flight.deposit = self.deposits.of(now, &flight.candidate.request, limit);
            let error = flight.deposit.map_or(0.0, |deposit| deposit - flight.charged.output);
            self.quota.apply(now, &flight.reservation, Event::Corrected(Amounts::output(error)));
        }
    }

    /// Gives the attempt, whose `charged` is now what it spent.
    pub fn on_end(
        &mut self,
        now: Time,
        slots: &mut Slots,
        id: CallId,
        ending: &Ending,
    ) -> Option<Box<Flight>> {
        let Ending::Complete(usage) = ending else {
            // Headers show whether the API counted an invalid call, and a bad key must spend nobody's budget.
            let spent = (*ending == Ending::Rejected).then(Amounts::default);
            let mut flight = self.settle(now, slots, id, spent)?;
            if matches!(ending, Ending::Rejected | Ending::Unmeasured) {
                self.quota.apply(now, &flight.reservation, Event::Accepted);
            }
            match ending {
                _ if flight.began.is_some() => {}
                Ending::Abandoned => self.quota.apply(now, &flight.reservation, Event::Abandoned),
                Ending::Unmeasured => {
                    let Candidate { request, sender, .. } = &flight.candidate;
                    self.estimator.expect_no_cache(flight.sent(), request, sender.workspace);
                }
                _ => {}
            }
            if let Some((tokens, (shown, _))) = flight.tokens.as_mut().zip(flight.streamed) {
                tokens.output = shown as u64;
            }
            return Some(flight);
        };
        self.on_prompt_usage(now, id, &usage.tokens);
        let flight = self.flights.get(id)?;
        let mut spent = counted(flight.candidate.request.model.cache_reads_count, &usage.tokens);
        // No header follows a stream's usage to contradict an absurd one.
        spent.output = spent
            .output
            .min(flight.estimate.output.most)
            .min(FASTEST_OUTPUT.over(now.since(flight.sent()) + SECOND));
        let mut flight = self.settle(now, slots, id, Some(spent))?;
        if let Some((suggested, _)) = flight.by_stream(now) {
            self.estimator.pace.learn_stream(spent.output, suggested);
        }
        self.estimator.learn_reply(flight.sent(), now, &flight.candidate.request, &flight.estimate, usage);
        if flight.candidate.request.prompt.overcharged {
            self.quota.apply(now, &flight.reservation, Event::OverchargeEnded);
        }
        self.quota.refund_share_if_unused(now, &flight.readings, spent);
        flight.tokens = Some(usage.tokens);
        Some(flight)
    }

    /// Takes back a call that was never sent, or that belongs to another pool. It keeps what it had been charged.
    pub fn withdraw(&mut self, now: Time, slots: &mut Slots, id: CallId) -> Option<Box<Flight>> {
        let charged = self.flights.get(id)?.charged;
        let mut flight = self.settle(now, slots, id, Some(Amounts::default()))?;
        self.quota.apply(now, &flight.reservation, Event::Withdrawn);
        flight.charged = charged;
        Some(flight)
    }

    /// For as long as this node cannot hear the others.
    pub fn keep_to_share(&mut self, now: Time, slots: &mut Slots, portion: Portion) {
        self.quota.set_share(now, Some(portion.part()));
        slots.keep_to_share(portion, now + 2 * self.estimator.pace.mean_duration());
    }

    /// Charges what a call to another pool has used of this one since it was `sent`.
    pub fn charge(&mut self, sent: Time, now: Time, sender: Sender, tokens: &Tokens) {
        self.quota.charge_unseen(sent, now, sender, Amounts { requests: 0.0, ..counted(false, tokens) });
    }

    /// The one way in which a reservation ends. Where `spent` is unknown, the estimate stands.
    fn settle(
        &mut self,
        now: Time,
        slots: &mut Slots,
        id: CallId,
        spent: Option<Amounts>,
    ) -> Option<Box<Flight>> {
        let mut flight = self.flights.remove(id)?;
        flight.return_deposit(now, &mut self.quota);
        let shown = flight.streamed.map_or(0.0, |(tokens, _)| tokens);
        let spent = spent.unwrap_or(Amounts { output: flight.charged.output.max(shown), ..flight.charged });
        self.quota.apply(now, &flight.reservation, Event::Corrected(spent - flight.charged));
        self.estimator.count_unfinished(flight.candidate.request.kind, -1.0, -flight.charged.output);
        let has_passed = spent.requests > 0.0;
        slots.leave(flight.slot, has_passed);
        if !has_passed {
            self.doubts.on_not_passed(&flight.reservation);
        }
        if flight.began.is_none() {
            self.end_writing(&flight);
        }
        flight.charged = spent;
        Some(flight)
    }

    fn end_writing(&mut self, flight: &Flight) {
        let Candidate { request, sender, .. } = &flight.candidate;
        self.estimator.end_writing(request, sender.workspace, flight.reservation.call);
        self.finished_writing.push(flight.reservation.call);
    }

    /// How long a reply like this takes, if it is on the long side.
    pub fn reply_time(&self, estimate: &Estimate, deviations: f64) -> Duration {
        let likely = estimate.output.likely;
        self.estimator.pace.duration(likely.tokens + deviations * likely.variance.sqrt())
    }
}

/// A call is oversize if it was refused with the whole budget free, so that no wait can help.
fn cause_of(flight: &Flight, refusal: &Refusal, spent_last_minute: f64) -> Cause {
    let reading = flight.readings[Dimension::InputTokens as usize];
    let Some(limit) = reading.limit.or(refusal.limit).map(|limit| limit as f64) else { return refusal.cause };
    let size = flight.estimate.input.tokens;
    let could_never_fit = match reading.remaining {
        Some(remaining) => size > limit && remaining as f64 >= FULL * limit,
        // Its retry waited until the bucket should have been full.
        None => size > CERTAINLY_LARGER * limit && flight.candidate.is_retry,
    };
    // A stale header shows a full budget too, just after a burst.
    let is_small = 2.0 * size < limit && !flight.candidate.request.has_hidden_input() && !refusal.is_final;
    match refusal.cause {
        Cause::InputTokens if could_never_fit => Cause::Oversize,
        Cause::Oversize if is_small && 4.0 * spent_last_minute > limit => Cause::InputTokens,
        cause => cause,
    }
}
