//! The configured tenants' ceilings and budgets, which hold across all pools.

use std::{collections::BTreeMap, num::NonZeroU64, time::Duration};

use foldhash::HashMap;

use super::{
    bucket::Bucket,
    demand::Wait,
    pool_turns::{Contender, PoolTurns},
    slots::rounds_before,
    spending::Spending,
};
use crate::{
    CallId, Cause, Digest, Dimension, Policy, Price, Reason, Shed, Tenant, TenantLimits, TenantStatus, Time,
    amounts::{Amounts, Rate},
    time::SECOND,
};

#[derive(Debug, Default)]
struct Account {
    limits: TenantLimits,
    /// For requests, input and output.
    ceilings: [Option<Bucket>; 3],
    /// On any node.
    in_flight: u32,
    /// The estimate of this node's.
    in_flight_usd: f64,
    turns: PoolTurns,
}

impl Account {
    fn debit(&mut self, now: Time, amounts: Amounts) {
        for (ceiling, dimension) in self.ceilings.iter_mut().zip(Dimension::OF_POOL) {
            if let Some(bucket) = ceiling {
                bucket.take(now, amounts.of(dimension));
            }
        }
    }
}

/// What a call in flight has been charged.
#[derive(Debug)]
struct Charge {
    tenant: Digest,
    estimate: Amounts,
    /// `None` for another node's call, whose money that node counts.
    price: Option<Price>,
    /// By its reply's own figures.
    billed_usd: Option<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Tenants {
    accounts: BTreeMap<Digest, Account>,
    charges: HashMap<CallId, Charge>,
    pub spending: Spending,
    /// Some pool that waits for a tenant's limits may now go on.
    pub has_turn_passed: bool,
}

impl Tenants {
    /// What has been used stays used. A tenant that is gone keeps its account, for its calls that are still here.
    pub fn configure(&mut self, now: Time, policy: &Policy) {
        for (&id, Tenant { limits, .. }) in &policy.tenants {
            let account = self.accounts.entry(id).or_default();
            account.limits = *limits;
            for (ceiling, limit) in account.ceilings.iter_mut().zip(limits.per_minute) {
                *ceiling = limit.map(NonZeroU64::get).map(|limit| {
                    let mut bucket = ceiling.take().unwrap_or(Bucket::per_minute(now, limit as f64));
                    bucket.reshape(now, limit as f64, Rate::per_minute(limit as f64));
                    bucket
                });
            }
        }
    }

    /// The budget that it has spent, if any. The month's comes first, since it ends later.
    pub fn spent_budget(&self, tenant: Digest) -> Option<Shed> {
        let limits = self.accounts.get(&tenant)?.limits;
        let total = self.spending.total(tenant);
        let is_spent = |budget: Option<f64>, usd: f64| budget.is_some_and(|budget| usd >= budget);
        let monthly = is_spent(limits.monthly_budget_usd, total.month_usd).then_some(Shed::MonthlyBudget);
        monthly.or(is_spent(limits.daily_budget_usd, total.day_usd).then_some(Shed::DailyBudget))
    }

    /// A wait for a call to end gives the time after which to look again.
    pub fn check(&self, now: Time, tenant: Digest, cost: Amounts) -> Wait {
        let Some(Account { limits, ceilings, in_flight, .. }) = self.accounts.get(&tenant) else {
            return Wait::default();
        };
        let mut wait = Wait::default();
        for (ceiling, dimension) in ceilings.iter().zip(Dimension::OF_POOL) {
            let Some(bucket) = ceiling else { continue };
            let refill = bucket.wait(now, cost.of(dimension).min(bucket.capacity));
            wait = wait.longer(Wait::new(refill, dimension.into(), Reason::TenantCeiling));
        }
        if limits.max_in_flight.is_some_and(|most| *in_flight >= most.get()) {
            wait = wait.longer(Wait::new(SECOND, Cause::Concurrency, Reason::TenantCeiling));
        }
        // An estimate may be too high, so it holds a call until the truth is known, and refuses none.
        let total = self.spending.total(tenant);
        let may_be_spent =
            |budget: Option<f64>, usd: f64| budget.is_some_and(|budget| usd + total.in_flight_usd >= budget);
        if may_be_spent(limits.daily_budget_usd, total.day_usd)
            || may_be_spent(limits.monthly_budget_usd, total.month_usd)
        {
            wait = wait.longer(Wait { duration: SECOND, cause: None, reason: Reason::TenantBudget });
        }
        wait
    }

    /// For a call that nothing else holds. `wait` is from [`Tenants::check`], and another pool may come first.
    pub fn ask_turn(&mut self, now: Time, tenant: Digest, contender: &Contender, wait: Wait) -> Wait {
        self.accounts.get_mut(&tenant).map_or(wait, |account| account.turns.ask(now, contender, wait))
    }

    /// For a call that leaves, or that waits for something else.
    pub fn end_turn(&mut self, tenant: Digest, contender: &Contender) {
        self.has_turn_passed |=
            self.accounts.get_mut(&tenant).is_some_and(|account| account.turns.leave(contender));
    }

    /// Until `work` can have left, if each call takes `duration`.
    pub fn forecast(&self, now: Time, tenant: Digest, work: Amounts, duration: Duration) -> Wait {
        let Some(Account { limits, ceilings, .. }) = self.accounts.get(&tenant) else {
            return Wait::default();
        };
        let rounds = limits.max_in_flight.map_or(0.0, |most| rounds_before(work, most.get()));
        let for_slots = Wait::new(duration.mul_f64(rounds), Cause::Concurrency, Reason::TenantCeiling);
        let refills = ceilings.iter().zip(Dimension::OF_POOL).filter_map(|(ceiling, dimension)| {
            let bucket = ceiling.as_ref()?;
            let refill = bucket.rate.time_for(work.of(dimension) - bucket.level(now));
            Some(Wait::new(refill, dimension.into(), Reason::TenantCeiling))
        });
        refills.fold(for_slots, Wait::longer)
    }

    /// Does nothing for a call that is charged already, or that belongs to no tenant.
    pub fn charge(&mut self, now: Time, id: CallId, tenant: Digest, estimate: Amounts, price: Option<Price>) {
        let Some(account) = self.accounts.get_mut(&tenant).filter(|_| !self.charges.contains_key(&id)) else {
            return;
        };
        account.debit(now, estimate);
        account.in_flight += 1;
        if let Some(price) = &price {
            account.in_flight_usd += usd(price, estimate);
            self.spending.add(tenant, 0.0, account.in_flight_usd);
        }
        self.charges.insert(id, Charge { tenant, estimate, price, billed_usd: None });
    }

    pub fn on_bill(&mut self, id: CallId, usd: f64) {
        if let Some(charge) = self.charges.get_mut(&id) {
            charge.billed_usd = Some(usd);
        }
    }

    /// For a call that did not run.
    pub fn refund(&mut self, now: Time, id: CallId) {
        self.settle(now, id, Amounts::default(), false);
    }

    /// The bill of a reply that is not whole leaves out most of its output.
    pub fn settle(&mut self, now: Time, id: CallId, spent: Amounts, is_whole: bool) {
        let Some(Charge { tenant, estimate, price, billed_usd }) = self.charges.remove(&id) else { return };
        let Some(account) = self.accounts.get_mut(&tenant) else { return };
        account.debit(now, spent - estimate);
        account.in_flight -= 1;
        self.has_turn_passed |= !account.turns.is_empty();
        let Some(price) = &price else { return };
        // Starting afresh keeps rounding errors from adding up.
        let rest_usd = (account.in_flight_usd - usd(price, estimate)).max(0.0);
        account.in_flight_usd = if account.in_flight == 0 { 0.0 } else { rest_usd };
        let cost = match billed_usd {
            Some(billed) if is_whole => billed,
            _ => usd(price, spent).max(billed_usd.unwrap_or_default()),
        };
        self.spending.add(tenant, cost, account.in_flight_usd);
    }

    pub fn status(&self, id: Digest, tenant: &Tenant) -> TenantStatus {
        let total = self.spending.total(id);
        TenantStatus {
            name: tenant.name.clone(),
            in_flight: self.accounts.get(&id).map_or(0, |account| account.in_flight),
            spent_today_usd: total.day_usd,
            spent_this_month_usd: total.month_usd,
            daily_budget_usd: tenant.limits.daily_budget_usd,
            monthly_budget_usd: tenant.limits.monthly_budget_usd,
        }
    }
}

fn usd(price: &Price, amounts: Amounts) -> f64 {
    price.input * amounts.input + price.output * amounts.output
}
