//! Several nodes acting as one. They share nothing but an ordered log. Each tells it of its own calls and applies
//! everyone else's to its pools, so each holds the whole fleet's budgets, throttles and warm prefixes.
//!
//! To admit a call, a node appends a claim and checks it again after all earlier entries. Two nodes cannot both
//! take the last of a budget, since the later one sees the earlier and withdraws.

mod entry;
mod log;
mod outbox;
mod peers;
mod snapshot;
mod status;
mod turns;
mod uses;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use entry::LogEntry;
pub(crate) use entry::Progress;
use entry::{CallStarted, Event};
use foldhash::HashMap;
pub use log::{Bounds, Cursor, Log, Page};
use outbox::{Claim, Outbox};
use peers::Peers;
use snapshot::{Snapshot, SnapshotReason};
pub use status::{FleetStatus, NodeStatus, PoolUse};
use turns::{PeerLines, Turns};

use crate::{
    CallId, Time,
    amounts::Amounts,
    context::Context,
    estimate::Estimate,
    pool::Pool,
    pools::{PoolKey, Pools},
    time::{MINUTE, SECOND},
    traffic::Ahead,
};

/// The time between snapshots, so that the log always begins with one.
const SNAPSHOT_EVERY: Duration = Duration::from_secs(30);
/// Of the nodes that wait for a slot, this many follow the log entry by entry. The rest look in now and then.
const NEAR_THE_FRONT: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    /// Reading what the fleet did before this node started.
    Joining,
    Joined,
    /// The store does not answer, or this node has yet to catch up with it again.
    Lost,
}

/// One of our calls that waits for the log to confirm it.
#[derive(Debug)]
struct Claimed {
    pool: PoolKey,
    ahead: Ahead,
    /// When the turn that it used had begun.
    turn: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Fleet {
    pub outbox: Outbox,
    link: Link,
    peers: Peers,
    /// The numbers by which the others know our calls in flight.
    flights: HashMap<CallId, u64>,
    claimed: HashMap<CallId, Claimed>,
    turns: BTreeMap<PoolKey, Turns>,
    /// The other nodes, while the store is away.
    nodes_when_lost: Vec<u64>,
}

impl Fleet {
    pub fn new(now: Time, node: u64, name: Arc<str>) -> Self {
        Self {
            outbox: Outbox::new(now, node, name),
            link: Link::Joining,
            peers: Peers::default(),
            flights: HashMap::default(),
            claimed: HashMap::default(),
            turns: BTreeMap::new(),
            nodes_when_lost: Vec::new(),
        }
    }

    pub fn has_joined(&self) -> bool {
        self.link != Link::Joining
    }

    pub fn is_degraded(&self) -> bool {
        self.link == Link::Lost
    }

    pub fn status(&self, now: Time, pools: &Pools) -> FleetStatus {
        let mut nodes = vec![NodeStatus {
            name: self.outbox.name.clone(),
            waiting: pools.shared.waiting_calls,
            in_flight: pools.iter().map(|(_, pool)| pool.traffic.local_in_flight()).sum(),
            silent_seconds: 0.0,
            uses: self.peers.uses.of_node(now, self.outbox.node),
        }];
        nodes.extend(self.peers.status(now));
        FleetStatus { is_degraded: self.is_degraded(), nodes }
    }

    /// Tells of one of our calls, if the others know it.
    pub fn tell(&mut self, now: Time, id: CallId, progress: impl FnOnce() -> Progress) {
        let Some(&flight) = self.flights.get(&id) else { return };
        let progress = progress();
        if progress.is_last() {
            self.flights.remove(&id);
        }
        self.outbox.post(now, Event::Flight(flight, progress));
    }

    pub fn count_use(&mut self, now: Time, pool: PoolKey, spent: Amounts) {
        self.peers.uses.add(now, self.outbox.node, pool, spent);
    }

    /// Claims each call whose turn has come, and shows the others the ones that must wait.
    pub fn dispatch(&mut self, key: &PoolKey, pool: &mut Pool, cx: &mut Context) {
        let now = cx.now;
        let outbox = &mut self.outbox;
        let lines = self.peers.lines(outbox.answered, key).collect();
        let others = PeerLines { node: outbox.node, store_time: outbox.store_time(now), lines };
        let turns = self.turns.entry(key.clone()).or_default();
        let shared = others.lines.iter().filter(|(_, line)| line.held_by.is_none());
        pool.schedule.elsewhere = shared.map(|(_, line)| (line.priority, line.backlog)).collect();
        let mut calls_ahead = 0.0;
        // The first claims of calls that have since moved to another pool or workspace.
        let mut replaced = Vec::new();
        while let Some((id, estimate)) = pool.schedule.next(cx, &pool.traffic, |call, own| {
            let first = turns.precedence(call, own, &others, &pool.traffic.estimator.pace);
            calls_ahead = first.in_pool.cost.requests.max(first.in_workspace.cost.requests);
            first
        }) {
            let Some((call, started)) = pool.schedule.call(id).zip(call_started(key, pool, id, &estimate))
            else {
                continue;
            };
            if call.standing.passes_through {
                self.flights.insert(id, outbox.announce(now, Progress::Claimed(Box::new(started))));
                pool.send(cx, id, estimate);
                continue;
            }
            outbox.claim(now, id, started);
            // Its next turn begins when each other waiting node could have had as much, so nodes share by cost.
            let service = pool.schedule.service(&pool.traffic, pool.traffic.cost(&estimate));
            let next_turn =
                outbox.store_time(now + MINUTE.mul_f64(service.max(0.0) * others.lines.len() as f64)) + 1;
            let turn = turns.since[call.priority() as usize].replace(next_turn);
            let ahead = pool.traffic.as_ahead(&estimate);
            turns.claimed.add(&ahead);
            replaced.extend(self.claimed.insert(id, Claimed { pool: key.clone(), ahead, turn }));
        }
        if let Some(blocked) = pool.schedule.blocked.last() {
            if blocked.wait.is_for_slot() && calls_ahead < NEAR_THE_FRONT {
                outbox.awaits_news = true;
            } else if calls_ahead > 0.0 {
                // By then they will have gone, which only the log can tell us.
                outbox.poll_by(now + blocked.wait.duration);
            }
        }
        // The call that writes their prefix may be another node's.
        outbox.awaits_news |= pool.schedule.awaits_cache();
        outbox.set_lines(now, key.clone(), turns.lines(key, pool));
        if turns.next_snapshot <= now && pool.traffic.local_in_flight() > 0 {
            turns.next_snapshot = now + SNAPSHOT_EVERY;
            post_snapshot(outbox, key, pool, cx, SnapshotReason::Routine);
        }
        for claimed in replaced {
            self.turns.entry(claimed.pool).or_default().claimed.remove(&claimed.ahead);
        }
    }

    pub fn on_page(&mut self, now: Time, pools: &mut Pools, page: &Page<Arc<LogEntry>>) {
        if page.has_gap {
            self.on_loss(now, pools);
        }
        let claims = self.outbox.on_answer(now, page.cursor, page.has_more);
        let mut expired = Time::default();
        for (age, entry) in page.entries.iter().filter(|(_, entry)| entry.node != self.outbox.node) {
            let at = now - *age;
            // In a long history, a dead node's calls must end when it did.
            if self.link == Link::Joining && at.since(expired) > SECOND {
                expired = at;
                self.peers.expire(at, pools);
            }
            self.peers.replay(at, pools, entry, self.link);
        }
        if !page.has_more {
            for node in std::mem::take(&mut self.nodes_when_lost) {
                self.peers.expect_back(now, node);
            }
            self.peers.expire(now, pools);
            pools.shared.tenants.spending.live_runs = self.peers.nodes();
            if std::mem::replace(&mut self.link, Link::Joined) == Link::Lost {
                self.rejoin(now, pools);
            }
        }
        for (flight, id) in claims {
            if !self.answer_claim(now, pools, (flight, id), !page.has_more) {
                self.outbox.post(now, Event::Flight(flight, Progress::Withdrawn));
            }
        }
        self.turns.retain(|key, turns| {
            let has_claims = turns.claimed.slots > 0.0;
            turns.next_snapshot > now || has_claims || pools.get(key).is_some_and(|pool| !pool.is_idle())
        });
        pools.wake_all();
    }

    pub fn on_loss(&mut self, now: Time, pools: &mut Pools) {
        if std::mem::replace(&mut self.link, Link::Lost) != Link::Lost {
            self.nodes_when_lost = self.peers.nodes();
            self.keep_to_share(now, pools);
        }
        let spending = &mut pools.shared.tenants.spending;
        spending.live_runs.clear();
        spending.publish_all_at = now;
        self.flights.clear();
        self.peers.abandon_calls(now, pools);
        for claim in self.outbox.on_loss(now) {
            self.answer_claim(now, pools, claim, false);
        }
        self.turns.clear();
        pools.wake_all();
    }

    /// Called when all entries before the claim have been replayed, or never will be. Returns whether it held.
    fn answer_claim(
        &mut self,
        now: Time,
        pools: &mut Pools,
        (flight, id): Claim,
        is_caught_up: bool,
    ) -> bool {
        let Some(claimed) = self.claimed.remove(&id) else { return false };
        let turns = self.turns.entry(claimed.pool).or_default();
        turns.claimed.remove(&claimed.ahead);
        let has_left = pools.change_pool_of(now, id, |pool, cx| {
            let priority = pool.schedule.call(id).filter(|call| call.is_offered())?.priority();
            let confirmed = is_caught_up.then(|| pool.schedule.confirm(cx, &pool.traffic, id)).flatten();
            match confirmed {
                Some(estimate) => pool.send(cx, id, estimate),
                None => {
                    pool.schedule.take_back(cx, &pool.traffic, id);
                    turns.since[priority as usize] = claimed.turn;
                }
            }
            confirmed
        });
        has_left.flatten().inspect(|_| _ = self.flights.insert(id, flight)).is_some()
    }

    fn keep_to_share(&mut self, now: Time, pools: &mut Pools) {
        if self.nodes_when_lost.is_empty() {
            return;
        }
        pools.share_of_new =
            Some(self.peers.uses.portion(now, self.outbox.node, &self.nodes_when_lost, None));
        pools.change_all(now, |key, pool, cx| {
            let portion = self.peers.uses.portion(
                now,
                self.outbox.node,
                &self.nodes_when_lost,
                Some((key, &pool.traffic.quota)),
            );
            pool.traffic.keep_to_share(now, cx.slots, portion);
        });
    }

    fn rejoin(&mut self, now: Time, pools: &mut Pools) {
        pools.share_of_new = None;
        pools.change_all(now, |key, pool, cx| {
            pool.traffic.quota.set_share(now, None);
            cx.slots.end_share(now);
            post_snapshot(&mut self.outbox, key, pool, cx, SnapshotReason::Return);
            for flight in pool.traffic.flights() {
                let id = flight.reservation.call;
                if let Some(started) = call_started(key, pool, id, &flight.estimate) {
                    self.flights.insert(
                        id,
                        self.outbox.announce(flight.sent(), Progress::Resumed(Box::new(started))),
                    );
                }
            }
        });
        self.peers.resume_unended(pools);
    }
}

fn post_snapshot(outbox: &mut Outbox, key: &PoolKey, pool: &Pool, cx: &Context, reason: SnapshotReason) {
    if let Some(snapshot) = Snapshot::of(key, pool, cx, reason) {
        outbox.post(cx.now, Event::Snapshot(Box::new(snapshot)));
    }
}

/// `None` for another node's call.
fn call_started(key: &PoolKey, pool: &Pool, id: CallId, estimate: &Estimate) -> Option<CallStarted> {
    let call = pool.schedule.call(id)?;
    // Only the prefixes that bear on the estimate or on the cache are worth sending.
    let mut request = crate::Request::clone(&call.request);
    let whole = request.prompt.prefixes.len().checked_sub(1);
    let needed = [estimate.read.map(|(index, _)| index), estimate.anchor.map(|(index, _)| index), whole];
    let mut indices = 0..;
    request.prompt.prefixes.retain(|prefix| needed.contains(&indices.next()) || prefix.breakpoint.is_some());
    Some(CallStarted {
        key: call.caller.key,
        named_workspace: call.caller.workspace,
        account: call.caller.account,
        tenant: call.caller.tenant,
        subscription: call.standing.is_subscription,
        organization: key.0,
        workspace: call.standing.flow.sender.workspace,
        priority: call.priority(),
        earlier_attempts: call.attempts,
        delay: 0.0,
        request,
    })
}
