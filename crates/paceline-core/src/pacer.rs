//! The state machine's face: events go in, actions come out.

use std::sync::Arc;

use crate::{
    Action, CallId, Caller, Cursor, Day, Digest, Dimension, Ending, FleetStatus, Head, HeaderPrecision,
    LogEntry, Memory, Page, Policy, PoolStatus, Refusal, Request, Spent, TenantStatus, Time, Tokens, Verdict,
    estimate::Likeness,
    fleet::{Fleet, Progress},
    keys::REMEMBERED,
    pools::Pools,
    quota::Known,
    schedule::Call,
};

/// Each submitted call gets a [`Verdict`], and another after each refusal. A call that was told to
/// go must be reported as refused or ended; one that is still waiting may be ended at any time.
#[derive(Debug)]
pub struct Pacer {
    pools: Pools,
    fleet: Option<Fleet>,
    likeness: Likeness,
}

impl Pacer {
    pub fn new(policy: Policy, precision: HeaderPrecision, seed: u64) -> Self {
        Self { pools: Pools::new(policy, precision, seed), fleet: None, likeness: Likeness::new() }
    }

    /// No call is dropped, and nothing that has been learned or spent is forgotten.
    pub fn set_policy(&mut self, now: Time, policy: Policy) {
        self.pools.set_policy(now, policy);
        self.on_time(now);
    }

    /// Whether a call is given cache breakpoints. What it has `asked` for comes before the policy.
    pub fn adds_breakpoints(&self, caller: &Caller, asked: Option<bool>) -> bool {
        let keys = &self.pools.keys;
        let policy = &self.pools.shared.policy;
        let wanted = asked.or_else(|| keys.tenant(caller, policy)?.1.auto_cache).unwrap_or(policy.auto_cache);
        wanted && !caller.recovers_itself && !keys.standing(caller, policy).passes_through
    }

    /// `bytes` is the size of the body that is held while the call waits.
    pub fn submit(&mut self, now: Time, caller: Caller, request: Request, bytes: u64) -> CallId {
        let (id, key, standing) = self.pools.register(caller, request.model.pool.clone());
        let call = Call::new(now, id, caller, request, bytes, standing, &mut self.likeness);
        self.pools.change(now, &key, |pool, cx| pool.schedule.submit(cx, &pool.traffic, call));
        self.on_time(now);
        id
    }

    /// The headers of a reply that is not a refusal.
    pub fn on_head(&mut self, now: Time, id: CallId, head: &Head, is_success: bool) {
        self.tell(now, id, || Progress::Head { head: Box::new(head.clone()), is_success });
        self.pools.on_head(now, id, head, is_success);
        self.on_time(now);
    }

    /// The usage that opens a stream.
    pub fn on_prompt_usage(&mut self, now: Time, id: CallId, tokens: &Tokens) {
        self.tell(now, id, || Progress::PromptUsage(*tokens));
        self.pools.change_pool_of(now, id, |pool, _| pool.traffic.on_prompt_usage(now, id, tokens));
        self.on_time(now);
    }

    /// How much output a stream has shown so far.
    pub fn on_output(&mut self, now: Time, id: CallId, tokens: u64) {
        self.tell(now, id, || Progress::Output(tokens));
        self.pools.change_pool_of(now, id, |pool, _| pool.traffic.on_output(now, id, tokens));
        self.on_time(now);
    }

    pub fn on_refusal(&mut self, now: Time, id: CallId, head: &Head, refusal: &Refusal) {
        self.tell(now, id, || Progress::Refused {
            head: Box::new(head.clone()),
            refusal: refusal.clone(),
            jitter: 0.0,
        });
        self.pools.on_refusal(now, id, head, refusal);
        self.on_time(now);
    }

    /// What a call has cost by its reply's own figures. It comes just before the call's end.
    pub fn on_bill(&mut self, id: CallId, usd: f64) {
        self.pools.shared.tenants.on_bill(id, usd);
    }

    pub fn on_end(&mut self, now: Time, id: CallId, ending: Ending) {
        self.tell(now, id, || Progress::Ended(ending.clone()));
        let spent = self.pools.on_end(now, id, &ending);
        if let Some((fleet, (pool, spent))) = self.fleet.as_mut().zip(spent) {
            fleet.count_use(now, pool, spent);
        }
        self.on_time(now);
    }

    /// To be called at [`Pacer::next_wake`], or later.
    pub fn on_time(&mut self, now: Time) {
        match self.fleet.as_mut().filter(|fleet| !fleet.is_degraded()) {
            Some(fleet) => self.pools.run(now, |key, pool, cx| fleet.dispatch(key, pool, cx)),
            None => self.pools.run(now, |_, pool, cx| pool.dispatch(cx)),
        }
    }

    /// Turns away the calls that wait, and all that come from now on.
    pub fn drain(&mut self, now: Time) {
        self.pools.shared.is_draining = true;
        self.pools.change_all(now, |_, pool, cx| pool.schedule.drain(cx, &pool.traffic));
        self.on_time(now);
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.pools.next_wake()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        let action = self.pools.shared.actions.pop_front()?;
        if let Action::Decide(id, Verdict::Relay { .. } | Verdict::TurnAway { .. }) = action {
            self.pools.forget(id);
        }
        Some(action)
    }

    /// Calls that are queued or waiting to be retried.
    pub fn waiting_calls(&self) -> usize {
        self.pools.shared.waiting_calls
    }

    /// The pools that know a limit or have calls.
    pub fn status(&self, now: Time) -> Vec<PoolStatus> {
        self.pools.status(now)
    }

    /// In order of name.
    pub fn tenants(&self) -> Vec<TenantStatus> {
        let shared = &self.pools.shared;
        let configured = shared.policy.tenants.iter();
        let mut tenants: Vec<_> = configured.map(|(&id, tenant)| shared.tenants.status(id, tenant)).collect();
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        tenants
    }

    /// That of the tenant which an attempt's record names as its `account`.
    pub fn tenant(&self, account: Digest) -> Option<TenantStatus> {
        let shared = &self.pools.shared;
        Some(shared.tenants.status(account, shared.policy.tenants.get(&account)?))
    }

    /// Budgets count by this day, until another is set.
    pub fn set_day(&mut self, today: Day) {
        self.pools.shared.tenants.spending.set_day(today);
    }

    /// Whether [`Pacer::take_spending`] would give anything new.
    pub fn has_new_spending(&self) -> bool {
        self.pools.shared.tenants.spending.has_changed
    }

    /// What the tenants have spent, for [`Pacer::recall_spending`] in a later run.
    pub fn take_spending(&mut self) -> Vec<Spent> {
        let spending = &mut self.pools.shared.tenants.spending;
        spending.has_changed = false;
        spending.all()
    }

    pub fn recall_spending(&mut self, spent: &[Spent]) {
        self.pools.shared.tenants.spending.merge(spent);
    }

    pub fn memory(&self) -> Memory {
        let pools =
            self.pools.iter().map(|((organization, name), pool)| (organization, name, pool.stated_limits()));
        let pools = pools.filter(|(.., limits)| *limits != [None; 3]).take(REMEMBERED);
        Memory { keys: self.pools.keys.most_recent(), pools: pools.collect() }
    }

    pub fn recall(&mut self, now: Time, memory: Memory) {
        for (key, identity) in memory.keys {
            self.pools.keys.set(key, identity);
        }
        for (organization, name, limits) in memory.pools {
            self.pools.change(now, &(organization, name), |pool, _| {
                for (dimension, limit) in Dimension::OF_POOL.into_iter().zip(limits) {
                    let known = Known { limit: limit.map(|limit| limit as f64), ..Known::default() };
                    pool.traffic.quota.assume(now, dimension, known);
                }
            });
        }
        self.on_time(now);
    }

    /// From now on calls wait for the store, until it fails. `node` must differ from every other
    /// process's. The clock must have run for longer than the log keeps its entries.
    ///
    /// The driver makes each exchange that it is asked for, and reports the page or the failure.
    pub fn join(&mut self, now: Time, node: u64, name: Arc<str>) {
        self.pools.shared.tenants.spending.run = node;
        self.fleet = Some(Fleet::new(now, node, name));
    }

    /// `None` while an exchange is under way, or with no fleet.
    pub fn next_exchange(&self) -> Option<Time> {
        self.fleet.as_ref()?.outbox.next_exchange()
    }

    /// To be called at [`Pacer::next_exchange`], or later. With no entry, the exchange only reads.
    pub fn begin_exchange(&mut self, now: Time) -> (Cursor, Option<LogEntry>) {
        let waiting = self.waiting_calls();
        let spending = &mut self.pools.shared.tenants.spending;
        self.fleet
            .as_mut()
            .map(|fleet| fleet.outbox.begin(now, waiting, || spending.publish(now)))
            .unwrap_or_default()
    }

    /// The exchange with which a node that stops says so.
    pub fn last_exchange(&mut self, now: Time) -> (Cursor, Option<LogEntry>) {
        if let Some(fleet) = &mut self.fleet {
            fleet.outbox.publish_by(now);
        }
        let (cursor, entry) = self.begin_exchange(now);
        (cursor, entry.map(|entry| LogEntry { is_last: true, ..entry }))
    }

    /// If set, [`Pacer::on_news`] is wanted as soon as the log has an entry after this.
    pub fn awaited_news(&self) -> Option<Cursor> {
        self.fleet.as_ref()?.outbox.awaited_news()
    }

    pub fn on_news(&mut self, now: Time) {
        if let Some(fleet) = &mut self.fleet {
            fleet.outbox.on_news(now);
        }
    }

    pub fn on_page(&mut self, now: Time, page: Page<Arc<LogEntry>>) {
        if let Some(fleet) = &mut self.fleet {
            fleet.on_page(now, &mut self.pools, &page);
        }
        self.on_time(now);
    }

    pub fn on_store_failure(&mut self, now: Time) {
        if let Some(fleet) = &mut self.fleet {
            fleet.on_loss(now, &mut self.pools);
        }
        self.on_time(now);
    }

    /// Whether the fleet's history has been read, or the store has failed.
    pub fn has_joined(&self) -> bool {
        self.fleet.as_ref().is_some_and(Fleet::has_joined)
    }

    pub fn is_degraded(&self) -> bool {
        self.fleet.as_ref().is_some_and(Fleet::is_degraded)
    }

    pub fn fleet_status(&self, now: Time) -> Option<FleetStatus> {
        Some(self.fleet.as_ref()?.status(now, &self.pools))
    }

    fn tell(&mut self, now: Time, id: CallId, progress: impl FnOnce() -> Progress) {
        if let Some(fleet) = &mut self.fleet {
            fleet.tell(now, id, progress);
        }
    }
}
