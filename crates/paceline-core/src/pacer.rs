//! The state machine's face: events go in, actions come out. It finds each call's pool, and moves a
//! key's calls once a reply has named its organization.

mod fleet;
mod replay;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Action, CallId, Caller, Digest, Ending, Head, Policy, PoolStatus, Refusal, Request, Time, Tokens,
    Verdict,
    fleet::Progress,
    hidden::Concurrency,
    pool::{Call, Context, Pool, Shared},
    queue::FlowKey,
    recent::Recent,
};

const KEYS_KEPT: usize = 100_000;
const KEYS_REMEMBERED: usize = 1_000;
/// When there are many pools, one that has been idle for this long is dropped.
const IDLE_POOL_LIFE: f64 = 600.0;
/// And so are all but this many, least recently used first.
const IDLE_POOLS_KEPT: usize = 1_000;

/// Whose budgets a key spends. Until a reply says, it stands for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Identity {
    organization: Digest,
    workspace: Digest,
    subscription: bool,
}

/// What is worth keeping from one run to the next, as a first guess.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    keys: Vec<(Digest, Identity)>,
    /// Organization, pool name, and requests, input and output per minute.
    pools: Vec<(Digest, Arc<str>, [Option<u64>; 3])>,
}

/// An organization and a pool's name.
type Home = (Digest, Arc<str>);

#[derive(Debug)]
struct Resident {
    pool: Pool,
    wake: Option<Time>,
    last_used: Time,
}

#[derive(Debug)]
struct Organization {
    concurrency: Concurrency,
    pools: BTreeMap<Arc<str>, Resident>,
    /// The pools that wait for a call to end, longest first.
    wanting_slots: VecDeque<Arc<str>>,
}

/// Each submitted call gets a [`Verdict`], and another after each refusal. A call that was told to
/// go must be reported as refused or ended; one that is still waiting may be ended at any time.
#[derive(Debug)]
pub struct Pacer {
    shared: Shared,
    organizations: BTreeMap<Digest, Organization>,
    identities: Recent<Identity>,
    homes: HashMap<CallId, Home>,
    wakes: BTreeSet<(Time, Home)>,
    calls_seen: u64,
    /// New pools until idle ones are next dropped.
    pools_until_sweep: usize,
}

/// A key that names different workspaces is a different credential in each.
fn credential(caller: &Caller) -> Digest {
    Digest(caller.key.0 ^ caller.workspace.map_or(0, |workspace| workspace.0.rotate_left(32)))
}

impl Pacer {
    pub fn new(policy: Policy, seed: u64) -> Self {
        let (random, actions) = (fastrand::Rng::with_seed(seed), VecDeque::new());
        Self {
            shared: Shared {
                policy,
                random,
                actions,
                stamps: 0,
                waiting_calls: 0,
                waiting_bytes: 0,
                is_draining: false,
                fleet: None,
                is_replaying: false,
                nodes_when_lost: Vec::new(),
            },
            organizations: BTreeMap::new(),
            identities: Recent::new(KEYS_KEPT),
            homes: HashMap::default(),
            wakes: BTreeSet::new(),
            calls_seen: 0,
            pools_until_sweep: 1_000,
        }
    }

    /// `bytes` is the size of the body that is held while the call waits.
    pub fn submit(&mut self, now: Time, caller: Caller, request: Request, bytes: u64) -> CallId {
        self.calls_seen += 1;
        let id = CallId(self.calls_seen);
        let mut call = Call::new(now, id, caller, request, bytes);
        let home = self.place(id, &mut call);
        self.act(now, &home, |pool, cx| pool.submit(cx, call));
        id
    }

    /// The headers of a reply that is not a refusal.
    pub fn on_head(&mut self, now: Time, id: CallId, head: &Head, is_success: bool) {
        self.tell(now, id, || Progress::Head { head: Box::new(head.clone()), is_success });
        self.identify(now, id, head);
        self.act_on(now, id, |pool, cx| pool.on_head(cx, id, head.readings, is_success));
    }

    /// The usage that opens a stream.
    pub fn on_prompt_usage(&mut self, now: Time, id: CallId, tokens: &Tokens) {
        self.tell(now, id, || Progress::PromptUsage(*tokens));
        self.act_on(now, id, |pool, cx| pool.on_prompt_usage(cx, id, tokens));
    }

    /// How much output a stream has shown so far.
    pub fn on_output(&mut self, now: Time, id: CallId, tokens: u64) {
        self.tell(now, id, || Progress::Output(tokens));
        self.act_on(now, id, |pool, cx| pool.on_output(cx, id, tokens));
    }

    pub fn on_refusal(&mut self, now: Time, id: CallId, head: &Head, refusal: &Refusal) {
        let luck = self.shared.random.f64();
        self.tell(now, id, || Progress::Refused {
            head: Box::new(head.clone()),
            refusal: refusal.clone(),
            luck,
        });
        self.react(now, id, head, refusal, luck);
    }

    fn react(&mut self, now: Time, id: CallId, head: &Head, refusal: &Refusal, luck: f64) {
        self.identify(now, id, head);
        self.act_on(now, id, |pool, cx| pool.on_refusal(cx, id, head.readings, refusal, luck));
    }

    pub fn on_end(&mut self, now: Time, id: CallId, ending: Ending) {
        self.tell(now, id, || Progress::Ended(ending.clone()));
        let Some(home) = self.homes.remove(&id) else { return };
        let (caller, elsewhere) =
            self.act(now, &home, |pool, cx| (pool.caller(id), pool.on_end(cx, id, ending)));
        for (name, tokens) in elsewhere {
            let workspace = caller.map(|caller| self.identity(&caller).workspace).unwrap_or_default();
            self.act(now, &(home.0, name), |pool, cx| pool.charge(cx, workspace, &tokens));
        }
    }

    /// To be called at [`Pacer::next_wake`], or later.
    pub fn on_time(&mut self, now: Time) {
        self.release_booked(now);
        while let Some((_, home)) = self.wakes.first().filter(|wake| wake.0 <= now).cloned() {
            self.act(now, &home, |_, _| {});
        }
    }

    /// Turns away the calls that wait, and all that come from now on.
    pub fn drain(&mut self, now: Time) {
        self.shared.is_draining = true;
        for home in self.pools().map(|(home, _)| home).collect::<Vec<_>>() {
            self.act(now, &home, |pool, cx| pool.drain(cx));
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        let booked = self.shared.fleet.as_ref().and_then(|fleet| Some(fleet.booked.first_key_value()?.0.0));
        self.wakes.first().map(|wake| wake.0).into_iter().chain(booked).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        let action = self.shared.actions.pop_front()?;
        if let Action::Decide(id, Verdict::Relay { .. } | Verdict::TurnAway { .. }) = &action {
            self.homes.remove(id);
        }
        Some(action)
    }

    /// Calls that are queued or waiting to be retried.
    pub fn waiting_calls(&self) -> usize {
        self.shared.waiting_calls
    }

    /// The pools that know a limit or have calls.
    pub fn status(&self, now: Time) -> Vec<PoolStatus> {
        let all = self.organizations.iter().flat_map(|(&id, organization)| {
            organization
                .pools
                .values()
                .map(move |resident| resident.pool.status(now, id, &organization.concurrency))
        });
        all.filter(|pool| {
            !pool.budgets.is_empty() || pool.binding.is_some() || pool.waiting + pool.in_flight > 0
        })
        .collect()
    }

    pub fn memory(&self) -> Memory {
        let pools = self.pools().map(|(home, pool)| (home.0, home.1, pool.stated_limits()));
        let mut keys: Vec<_> =
            self.identities.iter().take(KEYS_REMEMBERED).map(|(&key, &identity)| (key, identity)).collect();
        keys.sort_by_key(|key| key.0);
        Memory { keys, pools: pools.filter(|pool| pool.2 != [None; 3]).take(KEYS_REMEMBERED).collect() }
    }

    pub fn recall(&mut self, now: Time, memory: Memory) {
        for (key, identity) in memory.keys {
            *self.identities.entry(key) = identity;
        }
        for (organization, name, limits) in memory.pools {
            self.act(now, &(organization, name), |pool, _| pool.recall(now, limits));
        }
    }

    fn pools(&self) -> impl Iterator<Item = (Home, &Pool)> {
        self.organizations.iter().flat_map(|(&id, organization)| {
            organization.pools.iter().map(move |(name, resident)| ((id, name.clone()), &resident.pool))
        })
    }

    fn identity(&self, caller: &Caller) -> Identity {
        let key = credential(caller);
        let unknown = Identity {
            organization: key,
            workspace: caller.workspace.unwrap_or(key),
            subscription: caller.subscription,
        };
        self.identities.get(key).copied().unwrap_or(unknown)
    }

    /// Sets the call's flow by what is known of its key, and records its home.
    fn place(&mut self, id: CallId, call: &mut Call) -> Home {
        let (caller, model) = (call.caller, call.request().model.clone());
        let Identity { organization, workspace, subscription } = self.identity(&caller);
        let tenants = &self.shared.policy.tenants;
        let tenant = tenants.get(&caller.key).or(tenants.get(&workspace));
        let priority = tenant.map_or(caller.priority, |tenant| tenant.highest_priority.max(caller.priority));
        let account = tenant.map_or(caller.key, |tenant| tenant.id);
        call.flow = FlowKey { priority, account, tenant: caller.tenant, workspace };
        call.weight = tenant.map_or(1.0, |tenant| tenant.weight);
        // Claude Code drops to standard speed when fast mode is refused, which beats waiting.
        call.passes_through =
            self.shared.policy.observe || subscription || (caller.recovers_itself && model.fast);
        self.homes.insert(id, (organization, model.pool.clone()));
        (organization, model.pool)
    }

    fn identify(&mut self, now: Time, id: CallId, head: &Head) {
        let pool = |home: &Home| self.organizations.get(&home.0)?.pools.get(&home.1);
        let Some(caller) = self.homes.get(&id).and_then(pool).and_then(|resident| resident.pool.caller(id))
        else {
            return;
        };
        let old = self.identity(&caller);
        let states_budgets = head.readings.iter().any(|reading| reading.remaining.is_some());
        let new = Identity {
            organization: head.organization.unwrap_or(old.organization),
            workspace: head.workspace.unwrap_or(old.workspace),
            subscription: !states_budgets && (old.subscription || head.subscription),
        };
        self.set_identity(now, &caller, new);
    }

    fn set_identity(&mut self, now: Time, caller: &Caller, new: Identity) {
        let (key, old) = (credential(caller), self.identity(caller));
        if new == old {
            // Marks it as recently used.
            self.identities.get_mut(key);
            return;
        }
        *self.identities.entry(key) = new;
        let names: Vec<_> = self
            .organizations
            .get(&old.organization)
            .into_iter()
            .flat_map(|o| o.pools.keys().cloned())
            .collect();
        for name in names {
            let from = (old.organization, name);
            for mut migrant in
                self.enter(now, &from, |pool, cx| pool.emigrate(cx, |caller| credential(caller) == key))
            {
                let to = self.place(migrant.call.id(), &mut migrant.call);
                self.enter(now, &to, |pool, cx| pool.immigrate(cx, migrant));
                // Not at once: the reply that named the organization has yet to state its limits.
                self.set_wake(&to, Some(now.after(1e-3)));
            }
            self.set_wake(&from, Some(now.after(1e-3)));
        }
    }

    fn act_on(&mut self, now: Time, id: CallId, event: impl FnOnce(&mut Pool, &mut Context)) {
        if let Some(home) = self.homes.get(&id).cloned() {
            self.act(now, &home, event);
        }
    }

    /// Gives a pool an event, then lets it, and any pool that waited for a slot, do what is due.
    fn act<T>(&mut self, now: Time, home: &Home, event: impl FnOnce(&mut Pool, &mut Context) -> T) -> T {
        if self.shared.is_replaying {
            let (result, needs_run) = self.enter(now, home, |pool, cx| (event(pool, cx), pool.needs_run()));
            if needs_run {
                self.set_wake(home, Some(now));
            }
            return result;
        }
        let result = self.enter(now, home, event);
        while let Some(organization) =
            self.organizations.get_mut(&home.0).filter(|o| !o.concurrency.is_full())
        {
            let Some(name) = organization.wanting_slots.pop_front() else { break };
            self.run(now, &(home.0, name));
        }
        self.run(now, home);
        result
    }

    fn run(&mut self, now: Time, home: &Home) {
        let (wake, wants_slot) = self.enter(now, home, |pool, cx| (pool.run(cx), pool.wants_slot));
        self.set_wake(home, wake);
        let line = self.organizations.get_mut(&home.0).map(|organization| &mut organization.wanting_slots);
        if let Some(line) = line.filter(|line| wants_slot && !line.contains(&home.1)) {
            line.push_back(home.1.clone());
        }
    }

    fn set_wake(&mut self, home: &Home, wake: Option<Time>) {
        let resident =
            self.organizations.get_mut(&home.0).and_then(|organization| organization.pools.get_mut(&home.1));
        let Some(resident) = resident.filter(|resident| resident.wake != wake) else { return };
        if let Some(old) = std::mem::replace(&mut resident.wake, wake) {
            self.wakes.remove(&(old, home.clone()));
        }
        self.wakes.extend(wake.map(|at| (at, home.clone())));
    }

    fn enter<T>(&mut self, now: Time, home: &Home, event: impl FnOnce(&mut Pool, &mut Context) -> T) -> T {
        if self.pools_until_sweep == 0 {
            self.sweep(now);
        }
        let policy = &self.shared.policy;
        let organization = self.organizations.entry(home.0).or_insert_with(|| Organization {
            concurrency: Concurrency::new(policy.max_in_flight),
            pools: BTreeMap::new(),
            wanting_slots: VecDeque::new(),
        });
        let mut is_new = false;
        let resident = organization.pools.entry(home.1.clone()).or_insert_with(|| {
            (self.pools_until_sweep, is_new) = (self.pools_until_sweep - 1, true);
            Resident { pool: Pool::new(now, home.1.clone(), policy), wake: None, last_used: now }
        });
        resident.last_used = now;
        organization.concurrency.advance(now);
        let (shared, concurrency) = (&mut self.shared, &mut organization.concurrency);
        let cx = &mut Context { now, shared, organization: home.0, concurrency };
        if is_new {
            resident.pool.keep_to_share(cx);
        }
        event(&mut resident.pool, cx)
    }

    /// Drops idle pools that know nothing, such as those of bad keys and mistyped models, and the oldest others.
    fn sweep(&mut self, now: Time) {
        let is_busy = |resident: &Resident| resident.wake.is_some() || !resident.pool.is_idle();
        let is_useful = |resident: &Resident| {
            resident.pool.stated_limits() != [None; 3] && now.since(resident.last_used) < IDLE_POOL_LIFE
        };
        let residents = self.organizations.values().flat_map(|organization| organization.pools.values());
        let idle = residents.filter(|resident| !is_busy(resident) && is_useful(resident));
        let mut uses: Vec<_> = idle.map(|resident| resident.last_used).collect();
        uses.sort_unstable();
        let too_old = uses.iter().nth_back(IDLE_POOLS_KEPT).copied();
        self.organizations.retain(|_, organization| {
            organization.pools.retain(|_, resident| {
                is_busy(resident) || is_useful(resident) && Some(resident.last_used) > too_old
            });
            !organization.pools.is_empty()
        });
        self.pools_until_sweep = self.pools().count().saturating_sub(IDLE_POOLS_KEPT).max(1_000);
    }
}
