//! What a pool may spend: the budgets that the API states, the throttles that its refusals have set, and the
//! operator's ceilings. It knows no queue, so every node of a fleet that applies the same events has the same.

mod bucket;
mod budget;
mod ceiling;
mod demand;
mod doubts;
mod estimate_check;
mod history;
mod limits;
mod outage;
mod outside;
mod own_limits;
mod pool_turns;
mod portion;
mod probation;
mod scopes;
mod slot_lag;
mod slots;
mod spending;
mod tenants;
mod throttle;
mod token_limits;
mod waves;
mod window;

use std::time::Duration;

use budget::Sample;
pub(crate) use demand::{Demand, Outlook, PendingOutput, RESERVE, Sender, Wait};
pub(crate) use doubts::{Doubts, Lesson, OwnPart};
use limits::Limits;
use outage::Outage;
use own_limits::OwnLimits;
pub(crate) use pool_turns::Contender;
pub(crate) use portion::Portion;
use scopes::Scopes;
pub(crate) use slots::{Slot, Slots, rounds_before};
pub use spending::{Day, Spent};
pub(crate) use tenants::Tenants;
use throttle::Throttle;
use token_limits::TokenLimits;
use waves::Waves;

use crate::{
    BudgetStatus, CallId, Cause, Ceilings, Digest, Dimension, Head, HeaderPrecision, Notice, Reading,
    Refusal, Time,
    amounts::{Amounts, Rate},
};

/// By how much a header may be older than the moment that it describes.
const HEADER_LAG: Duration = Duration::from_millis(3_200);
/// The least silence before a call goes as a probe.
const PROBE_AFTER: Duration = Duration::from_secs(5);
/// The longest that a limit of a few seconds' worth asks for.
const SHORT_WAIT: Duration = Duration::from_secs(5);
/// Long enough to even out single calls, and short enough to show a burst.
const LATELY: Duration = Duration::from_secs(10);
/// Callers can make up keys without end.
const MOST_SCOPES: usize = 1_000;

/// A place in the sequence of a pool's debits. Several can share one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    pub order: u64,
    pub at: Time,
}

/// What identifies one attempt's debit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reservation {
    pub call: CallId,
    pub sender: Sender,
    pub stamp: Stamp,
    pub cost: Amounts,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Refused<'a> {
    pub head: &'a Head,
    pub refusal: &'a Refusal,
    pub cost: Amounts,
    pub lesson: Lesson,
}

/// What has become of a reservation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event<'a> {
    /// A reply's headers, whatever its status.
    Headers { head: &'a Head, is_refusal: bool },
    /// The API charged it more than it cost, and has now given that back.
    OverchargeEnded,
    /// The API has taken the call.
    Accepted,
    /// Its caller left before the API had answered.
    Abandoned,
    /// The true cost, less what has been charged.
    Corrected(Amounts),
    /// It has been refunded, and its headers applied.
    Refused(Refused<'a>),
    /// It has been refunded, and was never sent.
    Withdrawn,
}

/// What is known of one dimension, for a node or a run that did not see it learned.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Known {
    /// Per minute.
    pub limit: Option<f64>,
    pub level: Option<f64>,
    /// The seconds of the limit that may go at once.
    pub burst_seconds: Option<f64>,
    pub ramp_allowance: Option<f64>,
}

#[derive(Debug)]
pub(crate) struct Quota {
    scopes: Scopes,
    own: OwnLimits,
    outage: Outage,
    token_limits: TokenLimits,
    stamps: u64,
    /// For the pool to pass on.
    pub notices: Vec<Notice>,
}

impl Quota {
    pub fn new(now: Time, ceilings: Ceilings, precision: HeaderPrecision) -> Self {
        Self {
            scopes: Scopes::new(now, precision),
            own: OwnLimits::new(now, ceilings),
            outage: Outage::default(),
            token_limits: TokenLimits::new(),
            stamps: 0,
            notices: Vec::new(),
        }
    }

    /// The wait that holds up everyone behind this call too.
    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        self.scopes.whole.check(now, demand).longer(self.own.check(now, demand, &self.scopes.whole.history))
    }

    /// The wait that is only its key's or its workspace's.
    pub fn check_sender(&self, now: Time, demand: &Demand) -> Wait {
        self.scopes.check_sender(now, demand).longer(self.outage.check(now, demand))
    }

    /// Until the work can have been spent.
    pub fn forecast(&self, outlook: Outlook) -> Wait {
        let Outlook { now, sender, in_pool, in_workspace, higher_use, counts_learned } = outlook;
        let wait = |limits: &Limits, work, higher| {
            limits.forecast(now, sender.priority, work, counts_learned, higher)
        };
        let narrower =
            self.scopes.narrower_of(sender).map(|limits| wait(limits, in_workspace, Amounts::default()));
        let whole = wait(&self.scopes.whole, in_pool, higher_use);
        narrower.fold(whole.longer(self.own.forecast(now, in_pool)), Wait::longer)
    }

    /// For a call's record, where a limit on tokens means input and output.
    pub fn readings(&self, workspace: Digest, head: &Head) -> [Reading; 4] {
        let [requests, input, _, tokens] = head.readings;
        match self.token_limits.counted(workspace, head) {
            Dimension::OutputTokens => [requests, input, tokens, Reading::default()],
            _ => head.readings,
        }
    }

    pub fn passing_overcharge(&self, now: Time) -> f64 {
        self.scopes.whole.history.passing_overcharge(now, Dimension::InputTokens)
    }

    /// Of the limit that the refusal names.
    pub fn share_in_use(&self, now: Time, refusal: &Refusal) -> Option<f64> {
        let dimension = refusal.dimension?;
        let limit = refusal.limit.map(|limit| limit as f64).or(self.stated(dimension))?;
        Some(
            self.scopes.whole.history.total(now - LATELY, now, dimension)
                / Rate::per_minute(limit).over(LATELY),
        )
    }

    pub fn spent_last_minute(&self) -> Amounts {
        self.scopes.whole.history.last_minute
    }

    pub fn outage_age(&self, now: Time, key: Digest) -> Option<Duration> {
        self.outage.age(now, key)
    }

    /// Per minute, as the API's headers state it or, if they state only what remains, suggest it.
    pub fn stated(&self, dimension: Dimension) -> Option<f64> {
        self.scopes.whole.budget(dimension).limit()
    }

    /// Per minute: the ceiling where the API states none.
    pub fn limit(&self, dimension: Dimension) -> Option<f64> {
        self.stated(dimension).or(self.own.limit(dimension))
    }

    pub fn outside_share(&self, now: Time, dimension: Dimension) -> f64 {
        self.scopes.whole.budget(dimension).outside_share(now)
    }

    pub fn status(&self, now: Time) -> Vec<BudgetStatus> {
        let of_pool = Dimension::ALL.map(|dimension| {
            self.own.add_to_status(now, dimension, self.scopes.whole.status(now, dimension, None))
        });
        let narrower = self.scopes.narrower().flat_map(|(scope, limits)| {
            Dimension::ALL.map(|dimension| limits.status(now, dimension, Some(scope)))
        });
        of_pool.into_iter().chain(narrower).flatten().collect()
    }

    pub fn known(&self, now: Time, dimension: Dimension) -> Known {
        let status = self.scopes.whole.status(now, dimension, None);
        Known {
            limit: self.stated(dimension),
            level: self.scopes.whole.budget(dimension).room(now).map(|room| room.level),
            burst_seconds: status.as_ref().and_then(|status| status.burst_seconds),
            ramp_allowance: status.and_then(|status| status.ramp_allowance),
        }
    }

    /// Takes over what is not known here, as a first guess.
    pub fn assume(&mut self, now: Time, dimension: Dimension, known: Known) {
        let budget = self.scopes.whole.budget_mut(dimension);
        if let Some(limit) = known.limit.filter(|&limit| limit >= 1.0 && !budget.is_sampled()) {
            budget.assume(now, limit, known.level.unwrap_or(limit));
            self.on_limits(now);
        }
        let burst = known.burst_seconds.zip(self.stated(dimension));
        let burst = burst.map(|(seconds, limit)| (dimension.into(), limit, limit * seconds / 60.0));
        let ramp = known.ramp_allowance.map(|allowance| (Cause::Ramp, allowance, allowance));
        for (cause, per_minute, depth) in burst.into_iter().chain(ramp) {
            let throttles = &mut self.scopes.whole.throttles;
            let is_known = throttles.iter().any(|known| (known.cause, known.dimension) == (cause, dimension));
            if !is_known && per_minute >= 1.0 {
                throttles.push(Throttle::new(
                    now,
                    cause,
                    dimension,
                    Rate::per_minute(per_minute),
                    depth.max(1.0),
                ));
            }
        }
    }

    pub fn set_ceilings(&mut self, now: Time, ceilings: Ceilings) {
        self.own.set(ceilings, &self.scopes.whole);
        self.on_limits(now);
    }

    /// From now on this node spends only `part` of each limit or, with `None`, shares the whole again.
    pub fn set_share(&mut self, now: Time, part: Option<f64>) {
        self.own.set_share(now, part, &mut self.scopes.whole);
    }

    /// Must come before a check, and before the events of a new moment.
    pub fn advance(&mut self, now: Time) {
        self.scopes.advance(now, &mut self.notices);
        self.own.advance(now, &self.scopes.whole.history);
        self.change_outage(now, |outage| outage.advance(now));
    }

    /// Charges an attempt that leaves at `at`. It `is_probe` if an outage would have held it.
    pub fn reserve(
        &mut self,
        at: Time,
        call: CallId,
        sender: Sender,
        cost: Amounts,
        is_probe: bool,
    ) -> Reservation {
        let reservation = Reservation { call, sender, stamp: self.charge(at, sender, cost), cost };
        self.scopes.for_limits_of(sender, |limits| limits.on_sent(at));
        self.outage.on_sent(reservation, is_probe);
        reservation
    }

    /// Charges what was spent at `at`.
    pub fn charge(&mut self, at: Time, sender: Sender, amounts: Amounts) -> Stamp {
        let stamp = self.stamp(at);
        let weight = self.own.weight();
        self.scopes.for_limits_of(sender, |limits| limits.debit(stamp, amounts, weight));
        self.own.debit(at, amounts);
        stamp
    }

    /// Charges what a call to another pool, which left at `start`, turns out to have used of this one.
    pub fn charge_unseen(&mut self, start: Time, now: Time, sender: Sender, amounts: Amounts) {
        let end = self.stamp(now);
        let weight = self.own.weight();
        self.scopes.for_limits_of(sender, |limits| limits.charge_unseen(start, end, amounts, weight));
        self.own.debit(now, amounts);
    }

    pub fn apply(&mut self, now: Time, reservation: &Reservation, event: Event) {
        match event {
            Event::Headers { head, is_refusal } => self.on_headers(now, reservation, head, is_refusal),
            Event::OverchargeEnded => self.scopes.for_limits_of(reservation.sender, |limits| {
                limits.budget_mut(Dimension::InputTokens).forget_header_since(reservation.stamp);
                limits.budget_mut(Dimension::Tokens).forget_header_since(reservation.stamp);
            }),
            Event::Accepted => self.change_outage(now, |outage| outage.on_accepted(reservation)),
            Event::Abandoned => self.outage.forget(reservation),
            Event::Corrected(error) => self.correct(now, reservation, error),
            Event::Refused(Refused { refusal, .. }) if refusal.cause.is_failure() => {
                self.change_outage(now, |outage| {
                    outage.on_failure(now, reservation, refusal.cause, refusal.retry_after);
                })
            }
            Event::Refused(refused @ Refused { head, refusal, .. }) => {
                self.outage.forget(reservation);
                self.token_limits.on_refusal(now, reservation.sender.workspace, head, refusal);
                let cost = refused.cost.scaled(self.own.weight());
                self.scopes.on_refusal(now, reservation, Refused { cost, ..refused });
            }
            Event::Withdrawn => {
                self.outage.on_withdrawn(reservation);
                let give_back =
                    |limits: &mut Limits| limits.waves.iter_mut().for_each(|waves| waves.on_withdrawn(now));
                self.scopes.for_limits_of(reservation.sender, give_back);
            }
        }
    }

    /// A finished call that found a budget nearly full took nothing from other nodes' shares.
    pub fn refund_share_if_unused(&mut self, now: Time, readings: &[Reading; 4], spent: Amounts) {
        let unused = self.own.refund_if_unused(now, readings, spent);
        // Throttles were charged for what the others would have spent beside it. But a minute's budget looks
        // nearly full however hard a limit of a second or two is pressed.
        let refund = unused.scaled(1.0 - self.own.weight());
        let deep = self.scopes.whole.throttles.iter_mut().filter(|throttle| !throttle.is_shallow(0.0));
        deep.for_each(|throttle| throttle.debit(now, refund));
    }

    fn stamp(&mut self, at: Time) -> Stamp {
        self.stamps += 1;
        Stamp { order: self.stamps, at }
    }

    fn change_outage(&mut self, now: Time, change: impl FnOnce(&mut Outage)) {
        let before = self.outage.cause();
        change(&mut self.outage);
        match (before, self.outage.cause()) {
            (None, Some(cause)) => self.notices.push(Notice::OutageBegan(cause)),
            (Some(_), None) => {
                self.notices.push(Notice::OutageEnded);
                self.scopes.whole.waves = Some(Waves::new(now));
            }
            _ => {}
        }
    }

    fn correct(&mut self, now: Time, reservation: &Reservation, error: Amounts) {
        let end = self.stamp(now);
        let weight = self.own.weight();
        self.scopes.for_limits_of(reservation.sender, |limits| {
            limits.correct(reservation.stamp, end, error, weight)
        });
        self.own.debit(now, error);
    }

    fn on_headers(&mut self, now: Time, reservation: &Reservation, head: &Head, is_refusal: bool) {
        let workspace = reservation.sender.workspace;
        let is_partial_view = self.own.is_partial_view(now);
        if !is_refusal {
            self.token_limits.on_accepted(reservation, head);
        }
        let counted = self.token_limits.counted(workspace, head);
        let tokens = head.readings[Dimension::Tokens as usize];
        if tokens != Reading::default() {
            self.scopes.count_tokens_as(now, workspace, counted, tokens.limit);
        }
        for (stated, reading) in Dimension::ALL.into_iter().zip(head.readings) {
            let dimension = if stated == Dimension::Tokens { counted } else { stated };
            let dates_from_reply = self.scopes.precision.dates_from_reply[dimension as usize];
            let taken = if dates_from_reply { self.stamp(now) } else { reservation.stamp };
            let sample = Sample {
                reading,
                taken,
                workspace,
                is_refusal,
                is_partial_view,
                cost: reservation.cost.of(dimension),
            };
            self.scopes.observe(now, stated, sample, &mut self.notices);
            if let Some(shown) = self.scopes.budget_of(workspace, stated).shown(now) {
                self.scopes.for_limits_of(reservation.sender, |limits| limits.on_header(now, stated, shown));
            }
        }
        if !is_refusal {
            self.own.on_reply();
        }
        self.on_limits(now);
    }

    fn on_limits(&mut self, now: Time) {
        self.own.follow(now, &self.scopes.whole);
        if let Some((limit, waves)) = self.stated(Dimension::Requests).zip(self.scopes.whole.waves.as_mut()) {
            waves.on_requests_limit(now, Rate::per_minute(limit));
        }
    }
}
