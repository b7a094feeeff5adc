//! Every pool, which of them each call is in, and which is due to look at its line.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;

use crate::{
    CallId, Caller, Digest, Ending, Head, HeaderPrecision, Policy, PoolStatus, Refusal, Time,
    amounts::Amounts,
    context::{Context, Shared},
    keys::{Identity, Keys, credential},
    pool::Pool,
    quota::{Portion, Slots, Tenants},
    schedule::Standing,
};

/// When there are many pools, one that has been idle for this long is dropped.
const IDLE_POOL_LIFE: Duration = Duration::from_secs(600);
/// And so are all but this many, least recently used first.
const IDLE_POOLS_KEPT: usize = 1_000;

/// An organization and a pool's name.
pub(crate) type PoolKey = (Digest, Arc<str>);

#[derive(Debug)]
struct Entry {
    pool: Pool,
    wake: Option<Time>,
    last_used: Time,
}

#[derive(Debug)]
struct Organization {
    slots: Slots,
    pools: BTreeMap<Arc<str>, Entry>,
    /// The pools that wait for a call to end, longest first.
    wanting_slots: VecDeque<Arc<str>>,
}

#[derive(Debug)]
pub(crate) struct Pools {
    pub shared: Shared,
    pub keys: Keys,
    /// What a new pool may use, while this node cannot hear the others.
    pub share_of_new: Option<Portion>,
    precision: HeaderPrecision,
    organizations: BTreeMap<Digest, Organization>,
    calls: HashMap<CallId, (PoolKey, Caller)>,
    wakes: BTreeSet<(Time, PoolKey)>,
    /// Those that have had an event since they last looked at their lines.
    changed: VecDeque<PoolKey>,
    /// New pools until idle ones are next dropped.
    pools_until_sweep: usize,
}

impl Pools {
    pub fn new(policy: Policy, precision: HeaderPrecision, seed: u64) -> Self {
        let mut tenants = Tenants::default();
        tenants.spending.run = seed;
        tenants.configure(Time::default(), &policy);
        let shared = Shared {
            policy,
            tenants,
            random: fastrand::Rng::with_seed(seed),
            actions: VecDeque::new(),
            calls_seen: 0,
            waiting_calls: 0,
            waiting_bytes: 0,
            is_draining: false,
        };
        Self {
            shared,
            keys: Keys::default(),
            share_of_new: None,
            precision,
            organizations: BTreeMap::new(),
            calls: HashMap::default(),
            wakes: BTreeSet::new(),
            changed: VecDeque::new(),
            pools_until_sweep: IDLE_POOLS_KEPT,
        }
    }

    /// Calls that are here already keep their class and their weight.
    pub fn set_policy(&mut self, now: Time, policy: Policy) {
        self.shared.tenants.configure(now, &policy);
        self.shared.policy = policy;
        self.change_all(now, |(_, name), pool, cx| {
            cx.slots.configure(cx.shared.policy.max_in_flight);
            pool.traffic.quota.set_ceilings(now, cx.shared.policy.ceilings_of(name));
        });
    }

    pub fn get(&self, (id, name): &PoolKey) -> Option<&Pool> {
        Some(&self.organizations.get(id)?.pools.get(name)?.pool)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PoolKey, &Pool)> {
        self.organizations.iter().flat_map(|(&id, organization)| {
            organization.pools.iter().map(move |(name, entry)| ((id, name.clone()), &entry.pool))
        })
    }

    pub fn status(&self, now: Time) -> Vec<PoolStatus> {
        let all = self.organizations.iter().flat_map(|(&id, organization)| {
            organization
                .pools
                .values()
                .filter_map(move |entry| entry.pool.status(now, id, &organization.slots))
        });
        all.collect()
    }

    pub fn pool_of(&self, id: CallId) -> Option<PoolKey> {
        self.calls.get(&id).map(|(pool, _)| pool.clone())
    }

    /// Numbers a new call, and notes the pool that it belongs in.
    pub fn register(&mut self, caller: Caller, pool: Arc<str>) -> (CallId, PoolKey, Standing) {
        self.shared.calls_seen += 1;
        let id = CallId(self.shared.calls_seen);
        let key = (self.keys.organization(&caller), pool);
        self.calls.insert(id, (key.clone(), caller));
        (id, key, self.keys.standing(&caller, &self.shared.policy))
    }

    pub fn forget(&mut self, id: CallId) {
        self.calls.remove(&id);
    }

    pub fn on_head(&mut self, now: Time, id: CallId, head: &Head, is_success: bool) {
        self.identify(now, id, head);
        self.change_pool_of(now, id, |pool, cx| pool.on_head(cx, id, head, is_success));
    }

    pub fn on_refusal(&mut self, now: Time, id: CallId, head: &Head, refusal: &Refusal) {
        self.identify(now, id, head);
        self.change_pool_of(now, id, |pool, cx| pool.on_refusal(cx, id, head, refusal));
    }

    /// Gives what the call spent and where, if it was in flight.
    pub fn on_end(&mut self, now: Time, id: CallId, ending: &Ending) -> Option<(PoolKey, Amounts)> {
        let (key, caller) = self.calls.remove(&id)?;
        let (sent, spent) = self.change(now, &key, |pool, cx| pool.on_end(cx, id, ending))?;
        if let Ending::Complete(usage) = ending {
            for (name, tokens) in &usage.elsewhere {
                let sender = self.keys.standing(&caller, &self.shared.policy).flow.sender;
                self.change(now, &(key.0, name.clone()), |pool, _| {
                    pool.traffic.charge(sent, now, sender, tokens)
                });
            }
        }
        Some((key, spent))
    }

    fn identify(&mut self, now: Time, id: CallId, head: &Head) {
        if let Some(&(_, caller)) = self.calls.get(&id) {
            self.set_identity(now, &caller, self.keys.as_named_by(&caller, head));
        }
    }

    /// Moves the key's calls to where they now belong.
    pub fn set_identity(&mut self, now: Time, caller: &Caller, identity: Identity) {
        let is_news = identity != self.keys.identity(caller);
        if is_news || caller.has_renewed_token {
            self.keys.learn(caller, identity);
        }
        if !is_news {
            return self.keys.mark_used(caller);
        }
        let of_key = self.calls.iter().filter(|(_, (_, other))| credential(other) == credential(caller));
        let mut of_key: Vec<_> = of_key.map(|(&id, (pool, caller))| (id, pool.clone(), *caller)).collect();
        of_key.sort_unstable_by_key(|&(id, ..)| id);
        for (id, from, caller) in of_key {
            let to = (self.keys.organization(&caller), from.1.clone());
            let standing = self.keys.standing(&caller, &self.shared.policy);
            let moved = self.change(now, &from, |pool, cx| pool.take_call(cx, id));
            self.change(now, &to, |pool, cx| pool.adopt(cx, moved, standing));
            self.calls.insert(id, (to, caller));
        }
    }

    pub fn change_pool_of<T>(
        &mut self,
        now: Time,
        id: CallId,
        event: impl FnOnce(&mut Pool, &mut Context) -> T,
    ) -> Option<T> {
        let key = self.pool_of(id)?;
        Some(self.change(now, &key, event))
    }

    pub fn change_all(&mut self, now: Time, mut event: impl FnMut(&PoolKey, &mut Pool, &mut Context)) {
        for key in self.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.change(now, &key, |pool, cx| event(&key, pool, cx));
        }
    }

    /// Gives a pool an event. It looks at its line in the next [`Pools::run`].
    pub fn change<T>(
        &mut self,
        now: Time,
        key: &PoolKey,
        event: impl FnOnce(&mut Pool, &mut Context) -> T,
    ) -> T {
        if !self.changed.contains(key) {
            self.changed.push_back(key.clone());
        }
        self.enter(now, key, event)
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.wakes.first().map(|&(at, _)| at)
    }

    /// Has every pool with waiting calls look at its line in the next run.
    pub fn wake_all(&mut self) {
        let sleeping = self.wakes.iter().map(|(_, key)| key).filter(|key| !self.changed.contains(key));
        let sleeping: Vec<_> = sleeping.cloned().collect();
        self.changed.extend(sleeping);
    }

    /// Lets each pool that has changed or is due `dispatch` its calls.
    pub fn run(&mut self, now: Time, mut dispatch: impl FnMut(&PoolKey, &mut Pool, &mut Context)) {
        while let Some(key) = self.next_to_run(now) {
            let (wake, wants_slot) = self.enter(now, &key, |pool, cx| {
                pool.schedule.on_time(cx, &pool.traffic);
                dispatch(&key, pool, cx);
                pool.report_wait(cx);
                (pool.schedule.next_wake(), pool.wants_slot() && cx.slots.is_full())
            });
            let Some(organization) = self.organizations.get_mut(&key.0) else { continue };
            if wants_slot && !organization.wanting_slots.contains(&key.1) {
                organization.wanting_slots.push_back(key.1.clone());
            }
            if let Some(entry) = organization.pools.get_mut(&key.1).filter(|entry| entry.wake != wake) {
                if let Some(old) = std::mem::replace(&mut entry.wake, wake) {
                    self.wakes.remove(&(old, key.clone()));
                }
                self.wakes.extend(wake.map(|at| (at, key)));
            }
        }
    }

    /// A slot that has come free goes to the pool that has wanted one for longest.
    fn next_to_run(&mut self, now: Time) -> Option<PoolKey> {
        if std::mem::take(&mut self.shared.tenants.has_turn_passed) {
            self.wake_all();
        }
        if self.changed.is_empty() {
            self.changed.push_back(self.wakes.first().filter(|&&(at, _)| at <= now)?.1.clone());
        }
        let id = self.changed.front()?.0;
        let wanting = self.organizations.get_mut(&id).and_then(|organization| {
            organization.slots.advance(now);
            organization.wanting_slots.pop_front_if(|_| !organization.slots.is_full())
        });
        match wanting {
            Some(name) => Some((id, name)),
            None => self.changed.pop_front(),
        }
    }

    fn enter<T>(&mut self, now: Time, key: &PoolKey, event: impl FnOnce(&mut Pool, &mut Context) -> T) -> T {
        if self.pools_until_sweep == 0 {
            self.sweep(now);
        }
        let policy = &self.shared.policy;
        let organization = self.organizations.entry(key.0).or_insert_with(|| Organization {
            slots: Slots::new(policy.max_in_flight),
            pools: BTreeMap::new(),
            wanting_slots: VecDeque::new(),
        });
        let entry = organization.pools.entry(key.1.clone()).or_insert_with(|| {
            self.pools_until_sweep -= 1;
            let mut pool = Pool::new(now, key.1.clone(), policy, self.precision);
            if let Some(portion) = self.share_of_new {
                pool.traffic.keep_to_share(now, &mut organization.slots, portion);
            }
            Entry { pool, wake: None, last_used: now }
        });
        entry.last_used = now;
        organization.slots.advance(now);
        entry.pool.traffic.advance(now);
        let cx = &mut Context {
            now,
            shared: &mut self.shared,
            organization: key.0,
            slots: &mut organization.slots,
        };
        let result = event(&mut entry.pool, cx);
        entry.pool.report(cx);
        result
    }

    /// Drops idle pools that know nothing, such as those of mistyped models, and the oldest others.
    fn sweep(&mut self, now: Time) {
        let is_busy = |entry: &Entry| entry.wake.is_some() || !entry.pool.is_idle();
        let is_useful = |entry: &Entry| {
            entry.pool.stated_limits() != [None; 3] && now.since(entry.last_used) < IDLE_POOL_LIFE
        };
        let entries = self.organizations.values().flat_map(|organization| organization.pools.values());
        let idle = entries.filter(|entry| !is_busy(entry) && is_useful(entry));
        let mut uses: Vec<_> = idle.map(|entry| entry.last_used).collect();
        uses.sort_unstable();
        let too_old = uses.iter().nth_back(IDLE_POOLS_KEPT).copied();
        self.organizations.retain(|_, organization| {
            organization
                .pools
                .retain(|_, entry| is_busy(entry) || is_useful(entry) && Some(entry.last_used) > too_old);
            !organization.pools.is_empty()
        });
        self.pools_until_sweep = self.iter().count().saturating_sub(IDLE_POOLS_KEPT).max(IDLE_POOLS_KEPT);
    }
}
