//! What a pool may spend: the budgets that the API states, the throttles that its refusals have set, and the
//! operator's ceilings. It knows no queue, so every node of a fleet that applies the same events has the same.

mod bucket;
mod budget;
mod ceiling;
mod demand;
mod doubts;
mod history;
mod limits;
mod outage;
mod outside;
mod own_limits;
mod pool_turns;
mod portion;
mod probation;
mod slot_lag;
mod slots;
mod spending;
mod tenants;
mod throttle;
mod token_limits;
mod waves;
mod window;

use std::{collections::BTreeMap, time::Duration};

use budget::{Budget, Sample};
pub(crate) use demand::{Demand, PendingOutput, Sender, Wait};
pub(crate) use doubts::{Deposit, Doubts, Lesson};
use history::History;
use limits::Limits;
use outage::Outage;
use own_limits::OwnLimits;
pub(crate) use pool_turns::Contender;
pub(crate) use portion::Portion;
pub(crate) use slots::{Slot, Slots, rounds_before};
pub use spending::{Day, Spent};
pub(crate) use tenants::Tenants;
use throttle::{Signal, Throttle};
use token_limits::{TokenLimits, stated_as};
use waves::Waves;

use crate::{
    BudgetStatus, CallId, Cause, Ceilings, Digest, Dimension, Head, HeaderPrecision, Notice, Reading,
    Refusal, Time,
    amounts::{Amounts, Rate},
};

/// How long the limit that one workspace was told is compared with another's.
const COMPARED_FOR: Duration = Duration::from_secs(120);
/// By how much a header may be older than the moment that it describes.
const HEADER_LAG: Duration = Duration::from_millis(3_200);
/// The least silence before a call goes as a probe.
const PROBE_AFTER: Duration = Duration::from_secs(5);
/// The longest that a limit of a few seconds' worth asks for.
const SHORT_WAIT: Duration = Duration::from_secs(5);
/// More than rounding explains.
const CLEAR_RISE: f64 = 1.05;
/// Callers can make up keys without end.
const MOST_SCOPES: usize = 1_000;
/// A smaller share of a budget may be our own error, and is not worth a line in the log.
const NOTABLE_OUTSIDE_SHARE: f64 = 0.15;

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
    Refused { head: &'a Head, refusal: &'a Refusal, cost: Amounts, lesson: Lesson },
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
    precision: HeaderPrecision,
    whole: Limits,
    /// By workspace or by key, for those of which the API has said something of their own.
    scopes: BTreeMap<Digest, Limits>,
    own: OwnLimits,
    outage: Outage,
    token_limits: TokenLimits,
    history: History,
    stamps: u64,
    /// For the pool to pass on.
    pub notices: Vec<Notice>,
}

impl Quota {
    pub fn new(now: Time, ceilings: Ceilings, precision: HeaderPrecision) -> Self {
        let mut whole = Limits::new(now, precision);
        whole.waves = Some(Waves::new(now));
        Self {
            precision,
            whole,
            scopes: BTreeMap::new(),
            own: OwnLimits::new(now, ceilings),
            outage: Outage::default(),
            token_limits: TokenLimits::new(),
            history: History::default(),
            stamps: 0,
            notices: Vec::new(),
        }
    }

    /// The wait that holds up everyone behind this call too.
    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        self.whole.check(now, demand, &self.history).longer(self.own.check(now, demand, &self.history))
    }

    /// The wait that is only its key's or its workspace's.
    pub fn check_sender(&self, now: Time, demand: &Demand) -> Wait {
        let Sender { key, workspace, .. } = demand.sender;
        let mut wait = Wait::default();
        if let Some(limits) = self.scopes.get(&workspace).filter(|_| workspace != key) {
            wait = limits.check(now, demand, &self.history);
            wait.cause = wait.cause.and(Some(Cause::Workspace));
        }
        if let Some(limits) = self.scopes.get(&key) {
            wait = wait.longer(limits.check(now, demand, &self.history));
        }
        wait.longer(self.outage.check(now, demand))
    }

    /// Until `in_pool` can have been spent, of which `in_workspace` is the sender's workspace's.
    pub fn forecast(
        &self,
        now: Time,
        sender: Sender,
        work: (Amounts, Amounts),
        counts_throttles: bool,
    ) -> Wait {
        let (in_pool, in_workspace) = work;
        let narrower = scopes_of(sender).filter_map(|scope| self.scopes.get(&scope));
        let narrower =
            narrower.map(|limits| limits.forecast(now, sender.priority, in_workspace, counts_throttles));
        let whole = self.whole.forecast(now, sender.priority, in_pool, counts_throttles);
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

    pub fn spent_last_minute(&self) -> Amounts {
        self.history.last_minute
    }

    pub fn outage_age(&self, now: Time, key: Digest) -> Option<Duration> {
        self.outage.age(now, key)
    }

    /// Per minute, as the API's headers state it or, if they state only what remains, suggest it.
    pub fn stated(&self, dimension: Dimension) -> Option<f64> {
        self.whole.budget(dimension).limit()
    }

    /// Per minute: the ceiling where the API states none.
    pub fn limit(&self, dimension: Dimension) -> Option<f64> {
        self.stated(dimension).or(self.own.limit(dimension))
    }

    pub fn outside_share(&self, now: Time, dimension: Dimension) -> f64 {
        self.whole.budget(dimension).outside_share(now)
    }

    pub fn status(&self, now: Time) -> Vec<BudgetStatus> {
        let of_pool = Dimension::ALL
            .map(|dimension| self.own.add_to_status(now, dimension, self.whole.status(now, dimension, None)));
        let narrower = self.scopes.iter().flat_map(|(&scope, limits)| {
            Dimension::ALL.map(|dimension| limits.status(now, dimension, Some(scope)))
        });
        of_pool.into_iter().chain(narrower).flatten().collect()
    }

    pub fn known(&self, now: Time, dimension: Dimension) -> Known {
        let status = self.whole.status(now, dimension, None);
        Known {
            limit: self.stated(dimension),
            level: self.whole.budget(dimension).room(now).map(|room| room.level),
            burst_seconds: status.as_ref().and_then(|status| status.burst_seconds),
            ramp_allowance: status.and_then(|status| status.ramp_allowance),
        }
    }

    /// Takes over what is not known here, as a first guess.
    pub fn assume(&mut self, now: Time, dimension: Dimension, known: Known) {
        let budget = self.whole.budget_mut(dimension);
        if let Some(limit) = known.limit.filter(|&limit| limit >= 1.0 && !budget.is_sampled()) {
            budget.assume(now, limit, known.level.unwrap_or(limit));
            self.on_limits(now);
        }
        let burst = known.burst_seconds.zip(self.stated(dimension));
        let burst = burst.map(|(seconds, limit)| (dimension.into(), limit, limit * seconds / 60.0));
        let ramp = known.ramp_allowance.map(|allowance| (Cause::Ramp, allowance, allowance));
        for (cause, per_minute, depth) in burst.into_iter().chain(ramp) {
            let throttles = &mut self.whole.throttles;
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
        self.own.set(ceilings, &self.whole);
        self.on_limits(now);
    }

    /// From now on this node spends only `part` of each limit or, with `None`, shares the whole again.
    pub fn set_share(&mut self, now: Time, part: Option<f64>) {
        self.own.set_share(now, part, &mut self.whole);
    }

    /// Must come before a check, and before the events of a new moment.
    pub fn advance(&mut self, now: Time) {
        self.whole.advance(now, &self.history, &mut self.notices);
        self.scopes.retain(|_, limits| {
            limits.advance(now, &self.history, &mut self.notices);
            !limits.is_empty()
        });
        self.own.advance(now, &self.history);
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
        self.for_limits_of(sender, |limits| limits.on_sent(at));
        self.outage.on_sent(reservation, is_probe);
        reservation
    }

    /// Charges what was spent at `at`.
    pub fn charge(&mut self, at: Time, sender: Sender, amounts: Amounts) -> Stamp {
        let stamp = self.stamp(at);
        let weight = self.own.weight();
        self.for_limits_of(sender, |limits| limits.debit(stamp, amounts, weight));
        self.own.debit(at, amounts);
        self.history.add(at, amounts.scaled(weight));
        stamp
    }

    /// Charges what a call to another pool, which left at `start`, turns out to have used of this one.
    pub fn charge_unseen(&mut self, start: Time, now: Time, sender: Sender, amounts: Amounts) {
        let end = self.stamp(now);
        self.for_limits_of(sender, |limits| limits.charge_unseen(start, end, amounts));
        self.own.debit(now, amounts);
        self.history.add(now, amounts.scaled(self.own.weight()));
    }

    pub fn apply(&mut self, now: Time, reservation: &Reservation, event: Event) {
        match event {
            Event::Headers { head, is_refusal } => self.on_headers(now, reservation, head, is_refusal),
            Event::OverchargeEnded => self.for_limits_of(reservation.sender, |limits| {
                limits.budget_mut(Dimension::InputTokens).forget_header_since(reservation.stamp);
                limits.budget_mut(Dimension::Tokens).forget_header_since(reservation.stamp);
            }),
            Event::Accepted => self.change_outage(now, |outage| outage.on_accepted(reservation)),
            Event::Abandoned => self.outage.forget(reservation),
            Event::Corrected(error) => self.correct(now, reservation, error),
            Event::Refused { refusal, .. } if refusal.cause.is_failure() => {
                self.change_outage(now, |outage| {
                    outage.on_failure(now, reservation, refusal.cause, refusal.retry_after);
                })
            }
            Event::Refused { head, refusal, cost, lesson } => {
                self.outage.forget(reservation);
                self.token_limits.on_refusal(now, reservation.sender.workspace, head, refusal);
                self.throttle(now, reservation, head, refusal, cost, lesson);
            }
            Event::Withdrawn => {
                self.outage.on_withdrawn(reservation);
                let give_back =
                    |limits: &mut Limits| limits.waves.iter_mut().for_each(|waves| waves.on_withdrawn(now));
                self.for_limits_of(reservation.sender, give_back);
            }
        }
    }

    /// A finished call that found a budget nearly full took nothing from other nodes' shares.
    pub fn refund_share_if_unused(&mut self, now: Time, readings: &[Reading; 4], spent: Amounts) {
        let unused = self.own.refund_if_unused(now, readings, spent);
        // Throttles were charged for what the others would have spent beside it. But a minute's budget looks
        // nearly full however hard a limit of a second or two is pressed.
        let refund = unused.scaled(1.0 - self.own.weight());
        let deep = self.whole.throttles.iter_mut().filter(|throttle| !throttle.is_shallow(0.0));
        deep.for_each(|throttle| throttle.debit(now, refund));
    }

    /// The one that a workspace's replies state.
    fn budget_of(&self, workspace: Digest, dimension: Dimension) -> &Budget {
        let own = self.scopes.get(&workspace).map(|limits| limits.budget(dimension));
        own.filter(|budget| budget.is_sampled()).unwrap_or(self.whole.budget(dimension))
    }

    fn stamp(&mut self, at: Time) -> Stamp {
        self.stamps += 1;
        Stamp { order: self.stamps, at }
    }

    fn for_limits_of(&mut self, sender: Sender, change: impl Fn(&mut Limits)) {
        change(&mut self.whole);
        for scope in scopes_of(sender) {
            if let Some(limits) = self.scopes.get_mut(&scope) {
                change(limits);
            }
        }
    }

    fn change_outage(&mut self, now: Time, change: impl FnOnce(&mut Outage)) {
        let before = self.outage.cause();
        change(&mut self.outage);
        match (before, self.outage.cause()) {
            (None, Some(cause)) => self.notices.push(Notice::OutageBegan(cause)),
            (Some(_), None) => {
                self.notices.push(Notice::OutageEnded);
                self.whole.waves = Some(Waves::new(now));
            }
            _ => {}
        }
    }

    fn correct(&mut self, now: Time, reservation: &Reservation, error: Amounts) {
        let end = self.stamp(now);
        let weight = self.own.weight();
        self.for_limits_of(reservation.sender, |limits| {
            limits.correct(reservation.stamp, end, error, weight)
        });
        self.own.debit(now, error);
        self.history.add(reservation.stamp.at, error.without_output().scaled(weight));
        self.history.add(now, Amounts::output(error.output * weight));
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
            let precision = self.precision;
            self.scope_mut(now, workspace).count_tokens_as(counted, tokens.limit, precision);
        }
        for (stated, reading) in Dimension::ALL.into_iter().zip(head.readings) {
            let dimension = if stated == Dimension::Tokens { counted } else { stated };
            let dates_from_reply = self.precision.dates_from_reply[dimension as usize];
            let taken = if dates_from_reply { self.stamp(now) } else { reservation.stamp };
            let last_minute = self.history.last_minute.of(dimension);
            let just_before = self.history.total(taken.at - HEADER_LAG, taken.at, dimension);
            let sample = Sample {
                reading,
                taken,
                workspace,
                is_refusal,
                is_partial_view,
                last_minute,
                just_before,
                cost: reservation.cost.of(dimension),
            };
            self.observe(now, stated, sample);
            if let Some(shown) = self.budget_of(workspace, stated).shown(now) {
                self.for_limits_of(reservation.sender, |limits| limits.on_header(now, stated, shown));
            }
        }
        if !is_refusal {
            self.own.on_reply();
        }
        self.on_limits(now);
    }

    fn observe(&mut self, now: Time, dimension: Dimension, sample: Sample) {
        let Sample { reading, workspace, .. } = sample;
        let is_stated = reading.limit.or(reading.remaining).is_some();
        // The vendor does not say whether a workspace's limits replace the organization's in the headers. If
        // they do, another workspace has just been told a higher one.
        let whole = self.whole.budget(dimension);
        let (stated_at, stated_to) = whole.stated;
        let is_lower = reading.limit.is_some_and(|limit| Some(limit as f64) < whole.limit());
        let is_compared = whole.is_sampled() && stated_to != workspace && now.since(stated_at) < COMPARED_FOR;
        let of_workspace = is_stated && (dimension == Dimension::Tokens || (is_lower && is_compared));

        if let Some(limits) = self.scopes.get_mut(&workspace).filter(|_| !of_workspace) {
            let budget = limits.budget_mut(dimension);
            // One that shows only while it binds has shown little, so a limit that was guessed from that is far too low.
            let is_guess = budget.limit() != budget.stated_limit();
            match is_stated || is_guess {
                true => *budget = Budget::new(dimension, self.precision),
                false => budget.observe(now, sample),
            }
        }
        let limits = if of_workspace { self.scope_mut(now, workspace) } else { &mut self.whole };
        let budget = limits.budget_mut(dimension);
        let before = budget.limit();
        budget.observe(now, sample);
        let share = budget.outside_share(now);
        if let Some(limit) = budget.limit().filter(|&limit| Some(limit) != before) {
            // Where headers state only what remains, a rise shows as more remaining than the old limit.
            let is_outdated = |throttle: &Throttle| {
                let has_risen = |figure| {
                    reading.limit.is_none() && throttle.cause != Cause::Ramp && limit > CLEAR_RISE * figure
                };
                stated_as(throttle.cause, throttle.dimension) == dimension
                    && throttle.figure().is_some_and(|figure| Some(figure) == before || has_risen(figure))
            };
            self.whole.throttles.retain(|throttle| !is_outdated(throttle));
            self.scopes
                .values_mut()
                .for_each(|limits| limits.throttles.retain(|throttle| !is_outdated(throttle)));
            self.notices.push(Notice::Limit { dimension, per_minute: limit as u64, of_workspace });
        }
        if share > NOTABLE_OUTSIDE_SHARE {
            self.notices.push(Notice::Outside { dimension, share });
        }
    }

    fn on_limits(&mut self, now: Time) {
        self.own.follow(now, &self.whole, &self.history);
        if let Some((limit, waves)) = self.stated(Dimension::Requests).zip(self.whole.waves.as_mut()) {
            waves.on_requests_limit(now, Rate::per_minute(limit));
        }
    }

    fn throttle(
        &mut self,
        now: Time,
        reservation: &Reservation,
        head: &Head,
        refusal: &Refusal,
        cost: Amounts,
        lesson: Lesson,
    ) {
        let Some(dimension) = throttled_dimension(refusal) else { return };
        let retry_after = match lesson {
            Lesson::Limit => refusal.retry_after,
            Lesson::ShorterWait(wait) => Some(wait),
            Lesson::Chance => {
                return self.for_limits_of(reservation.sender, |limits| limits.set_aside(refusal.cause));
            }
        };
        let Sender { priority, key, workspace } = reservation.sender;
        let budget = self.budget_of(workspace, stated_as(refusal.cause, dimension));
        let is_narrower =
            refusal.limit.zip(budget.stated_limit()).is_some_and(|(named, stated)| (named as f64) < stated);
        let scope = match refusal.cause {
            Cause::Workspace => Some(workspace),
            // The limit that it names is not the one that the headers state for everyone.
            _ if is_narrower => Some(if head.organization.is_some() { workspace } else { key }),
            // The keys share the budgets that it states, and a short wait does little harm to any.
            _ if head.readings.iter().any(|it| it.remaining.is_some())
                && refusal.retry_after.is_none_or(|wait| wait <= SHORT_WAIT) =>
            {
                None
            }
            // It may be a company gateway's limit on this one key.
            cause if cause == Cause::Unknown || head.organization.is_none() => Some(key),
            _ => None,
        };
        let is_about_budget = !matches!(refusal.cause, Cause::Ramp | Cause::Unknown);
        let is_shown = budget.is_sampled() && budget.dimension == dimension && !is_narrower;
        let room = budget.room(now).filter(|_| is_about_budget && is_shown);
        let figure = match is_about_budget {
            true => refusal.limit.map(|limit| limit as f64).or(budget.stated_limit()),
            false => refusal.ramp.allowance.map(|allowance| allowance as f64),
        };
        let signal = Signal {
            sent: reservation.stamp.at,
            priority,
            cost: cost.without_output().of(dimension) * self.own.weight(),
            retry_after,
            figure: figure.filter(|&figure| figure >= 1.0),
            step: refusal.ramp.step.unwrap_or(0) as f64,
            budget: room,
            is_window: budget.is_window(),
            is_limit_stated: budget.stated_limit().is_some(),
        };
        if let Some(scope) = scope {
            self.scope_mut(now, scope);
        }
        let limits = scope.and_then(|scope| self.scopes.get_mut(&scope)).unwrap_or(&mut self.whole);
        limits.on_refusal(now, refusal.cause, dimension, signal, &self.history);
    }

    fn scope_mut(&mut self, now: Time, scope: Digest) -> &mut Limits {
        if self.scopes.len() >= MOST_SCOPES && !self.scopes.contains_key(&scope) {
            let least_used = self.scopes.iter().min_by_key(|(_, limits)| limits.last_used);
            least_used.map(|(&scope, _)| scope).and_then(|scope| self.scopes.remove(&scope));
        }
        self.scopes.entry(scope).or_insert_with(|| Limits::new(now, self.precision))
    }
}

/// Where replies name no workspace, the key stands for it.
fn scopes_of(sender: Sender) -> impl Iterator<Item = Digest> {
    [Some(sender.key), Some(sender.workspace).filter(|&workspace| workspace != sender.key)]
        .into_iter()
        .flatten()
}

fn throttled_dimension(refusal: &Refusal) -> Option<Dimension> {
    match refusal.cause {
        _ if refusal.is_final => None,
        // Every limit is met less often by sending fewer calls.
        Cause::Requests | Cause::Unknown => Some(Dimension::Requests),
        Cause::InputTokens => Some(Dimension::InputTokens),
        Cause::OutputTokens => Some(Dimension::OutputTokens),
        Cause::Workspace => refusal.dimension.or(Some(Dimension::InputTokens)),
        Cause::Ramp if refusal.dimension == Some(Dimension::OutputTokens) => refusal.dimension,
        Cause::Ramp => Some(Dimension::InputTokens),
        _ => None,
    }
}
