//! What the API has said, by headers and by refusals, about one scope: a whole pool, a workspace or a key.

use super::{
    Stamp,
    budget::{Budget, Sample},
    demand::{Demand, Wait},
    history::History,
    throttle::{Signal, Throttle},
    token_limits::stated_as,
    waves::Waves,
};
use crate::{
    BudgetStatus, Cause, Digest, Dimension, HeaderPrecision, Notice, Priority, Time,
    amounts::{Amounts, Rate},
    time::MINUTE,
};

#[derive(Debug)]
pub(super) struct Limits {
    budgets: [Budget; 4],
    pub throttles: Vec<Throttle>,
    /// A whole pool's always, and a narrower scope's from its first refusal.
    pub waves: Option<Waves>,
    pub history: History,
    pub last_used: Time,
}

impl Limits {
    pub fn new(now: Time, precision: HeaderPrecision, history: History) -> Self {
        let budgets = Dimension::ALL.map(|dimension| Budget::new(dimension, precision));
        Self { budgets, throttles: Vec::new(), waves: None, history, last_used: now }
    }

    pub fn budget(&self, dimension: Dimension) -> &Budget {
        &self.budgets[dimension as usize]
    }

    pub fn budget_mut(&mut self, dimension: Dimension) -> &mut Budget {
        &mut self.budgets[dimension as usize]
    }

    /// What was learned of a limit on tokens under another reading of it is dropped. The headers may also have turned
    /// to another `limit`, and the first one's throttle then still holds.
    pub fn count_tokens_as(&mut self, counted: Dimension, limit: Option<u64>, precision: HeaderPrecision) {
        let budget = self.budget_mut(Dimension::Tokens);
        if budget.dimension == counted {
            return;
        }
        let before = std::mem::replace(budget, Budget::new(counted, precision));
        if before.stated_limit() == limit.map(|limit| limit as f64) {
            let outdated = (Cause::Workspace, before.dimension);
            self.throttles.retain(|throttle| (throttle.cause, throttle.dimension) != outdated);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.throttles.is_empty() && self.budgets.iter().all(|budget| budget.limit().is_none())
    }

    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        let budgets = self.budgets.iter().map(|budget| budget.check(now, demand, &self.history));
        let throttles = self.throttles.iter().map(|throttle| throttle.check(now, demand));
        let waves = self.waves.iter().map(|waves| waves.check(now, demand.calls_first));
        budgets.chain(throttles).chain(waves).fold(Wait::default(), Wait::longer)
    }

    /// Until `work` can have been spent. A ramp's rate says nothing of the minutes to come.
    pub fn forecast(
        &self,
        now: Time,
        priority: Priority,
        work: Amounts,
        counts_throttles: bool,
        higher: Amounts,
    ) -> Wait {
        let mut wait = Wait::default();
        for budget in &self.budgets {
            // The highest `remaining` may be a second's worth, so nobody is turned away on that.
            let stated = budget.stated_limit().and(budget.room(now));
            wait = stated
                .map_or(wait, |room| wait.longer(room.wait_to_spend_beside(budget.dimension, work, higher)));
        }
        for throttle in &self.throttles {
            wait = wait.longer(throttle.pause(now, priority));
            if counts_throttles && throttle.cause != Cause::Ramp {
                wait = wait.longer(throttle.room(now).wait_to_spend_beside(throttle.dimension, work, higher));
            }
        }
        wait
    }

    pub fn advance(&mut self, now: Time, notices: &mut Vec<Notice>) {
        self.budgets.iter_mut().for_each(|budget| budget.advance(now));
        for throttle in &mut self.throttles {
            if throttle.advance(now, &self.history) {
                let Throttle { cause, dimension, .. } = *throttle;
                let room = throttle.room(now);
                let per_minute = room.rate.over(MINUTE) as u64;
                notices.push(Notice::Throttle {
                    cause,
                    dimension,
                    per_minute,
                    at_once: room.capacity as u64,
                });
            }
        }
        self.throttles.retain(|throttle| !throttle.has_expired(now));
    }

    pub fn observe(&mut self, now: Time, stated: Dimension, sample: Sample) {
        self.budgets[stated as usize].observe(now, sample, &self.history);
    }

    pub fn on_header(&mut self, now: Time, dimension: Dimension, (sampled, level): (Time, f64)) {
        let throttles = self.throttles.iter_mut().filter(|it| stated_as(it.cause, it.dimension) == dimension);
        throttles.for_each(|throttle| throttle.on_header(now, sampled, level));
    }

    pub fn on_sent(&mut self, now: Time) {
        self.last_used = now;
        self.throttles.iter_mut().for_each(|throttle| throttle.on_sent(now));
        if let Some(waves) = &mut self.waves {
            waves.on_sent(now);
        }
    }

    /// Each of our debits counts `weight` times against a throttle, which no header corrects.
    pub fn debit(&mut self, stamp: Stamp, amounts: Amounts, weight: f64) {
        for budget in &mut self.budgets {
            budget.debit(stamp, amounts.of(budget.dimension));
        }
        self.throttles.iter_mut().for_each(|throttle| throttle.debit(stamp.at, amounts.scaled(weight)));
        self.history.add(stamp.at, amounts.scaled(weight));
    }

    pub fn charge_unseen(&mut self, start: Time, end: Stamp, amounts: Amounts, weight: f64) {
        for budget in &mut self.budgets {
            budget.charge_unseen(start, end, amounts.of(budget.dimension));
        }
        self.throttles.iter_mut().for_each(|throttle| throttle.debit(end.at, amounts.scaled(weight)));
        self.history.add(end.at, amounts.scaled(weight));
    }

    /// `error` is the truth less what was charged for a call that ran from `start` to `end`.
    pub fn correct(&mut self, start: Stamp, end: Stamp, error: Amounts, weight: f64) {
        let on_admission = error.without_output();
        let since = Amounts::output(error.output);
        for budget in &mut self.budgets {
            budget.correct(end.at, start, on_admission.of(budget.dimension));
            budget.correct_spread(start, end, since.of(budget.dimension));
        }
        for throttle in &mut self.throttles {
            throttle.correct(end.at, start, on_admission.scaled(weight));
            throttle.correct(end.at, end, since.scaled(weight));
        }
        self.history.add(start.at, on_admission.scaled(weight));
        self.history.add(end.at, since.scaled(weight));
    }

    pub fn on_refusal(&mut self, now: Time, cause: Cause, dimension: Dimension, signal: Signal) {
        let history = &self.history;
        let is_refused =
            |throttle: &&mut Throttle| (throttle.cause, throttle.dimension) == (cause, dimension);
        let calls = Rate::of(history.total(now - MINUTE, now, Dimension::Requests), MINUTE);
        match self.throttles.iter_mut().find(is_refused) {
            Some(throttle) => {
                if !throttle.on_refusal(now, signal, history) {
                    return;
                }
            }
            None => self.throttles.push(Throttle::after_refusal(now, cause, dimension, signal, history)),
        }
        let round_trip = now.since(signal.sent);
        self.waves.get_or_insert_with(|| Waves::new(now)).restart(now, calls, round_trip);
    }

    pub fn set_aside(&mut self, cause: Cause) {
        self.throttles.iter_mut().filter(|throttle| throttle.cause == cause).for_each(Throttle::set_aside);
    }

    pub fn status(&self, now: Time, dimension: Dimension, workspace: Option<Digest>) -> Option<BudgetStatus> {
        let budget = self.budget(dimension);
        let of_dimension = || self.throttles.iter().filter(|throttle| throttle.dimension == dimension);
        let ramp = of_dimension().find(|throttle| throttle.cause == Cause::Ramp);
        let throttle = of_dimension().find(|throttle| throttle.cause != Cause::Ramp);
        let room = budget.room(now).or(throttle.or(ramp).map(|throttle| throttle.room(now)))?;
        let stated = budget.limit().or(throttle.and_then(Throttle::figure));
        let limit = stated.unwrap_or(room.rate.over(MINUTE).round().max(1.0));
        let per_minute = |throttle: &Throttle| throttle.room(now).rate.over(MINUTE).round();
        let depth = throttle.map_or(room.capacity, |throttle| throttle.room(now).capacity.min(room.capacity));
        Some(BudgetStatus {
            dimension,
            limit,
            headroom: (room.level / room.capacity).clamp(0.0, 1.0),
            debt: room.debt().floor(),
            outside_share: budget.outside_share(now),
            ramp_allowance: ramp
                .map(per_minute)
                .filter(|&allowance| stated.is_none_or(|limit| allowance < limit)),
            // One that has loosened past the limit holds nothing back.
            throttle: throttle.map(per_minute).filter(|&rate| rate <= limit),
            burst_seconds: Some(60.0 * depth / limit).filter(|&seconds| seconds < 45.0),
            workspace,
        })
    }
}
