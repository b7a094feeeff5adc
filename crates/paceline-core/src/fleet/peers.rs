//! The other nodes, as their entries show them. Their calls are put through the same steps as our own, at the
//! times when they happened.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Link, NodeStatus,
    entry::{CallStarted, Event, Line, LogEntry, Progress},
    snapshot::SnapshotReason,
    uses::Uses,
};
use crate::{
    CallId, Caller, Ending, Time,
    keys::Identity,
    pools::{PoolKey, Pools},
    schedule::Standing,
    traffic::Candidate,
};

/// The silence after which nobody waits behind a node's lines: two missed heartbeats.
const STALLED_AFTER: Duration = Duration::from_millis(2_500);
/// The silence after which a node is taken to be dead, and its calls to have ended.
const DEAD_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Peer {
    said: Arc<LogEntry>,
    heard: Time,
    /// Its flights, and the calls that stand for them here.
    flights: BTreeMap<u64, (CallId, Standing)>,
    /// While we catch up after a loss: its flights that have not ended, and when each left.
    unended: BTreeMap<u64, (Time, Box<CallStarted>)>,
}

impl Peer {
    fn abandon_calls(&mut self, at: Time, pools: &mut Pools) {
        self.unended.clear();
        for (id, _) in std::mem::take(&mut self.flights).into_values() {
            pools.on_end(at, id, &Ending::Abandoned);
        }
    }

    /// Our headers have shown what was spent while we were away, so only what is still running matters.
    fn note_unended(&mut self, at: Time, flight: u64, progress: &Progress) {
        match progress {
            Progress::Claimed(started) | Progress::Resumed(started) => {
                _ = self.unended.insert(flight, (at, started.clone()))
            }
            Progress::Withdrawn | Progress::Refused { .. } | Progress::Ended(_) => {
                _ = self.unended.remove(&flight)
            }
            Progress::Head { .. } | Progress::PromptUsage(_) | Progress::Output(_) => {}
        }
    }

    fn follow(&mut self, at: Time, pools: &mut Pools, uses: &mut Uses, flight: u64, progress: &Progress) {
        let Some(&(id, standing)) = self.flights.get(&flight) else {
            // Any other call left before the log begins.
            if let Progress::Claimed(started) | Progress::Resumed(started) = progress {
                self.start(at, pools, flight, started, matches!(progress, Progress::Resumed(_)));
            }
            return;
        };
        match progress {
            Progress::Claimed(_) | Progress::Resumed(_) => {}
            Progress::Head { head, is_success } => pools.on_head(at, id, head, *is_success),
            Progress::PromptUsage(tokens) => {
                _ = pools.change_pool_of(at, id, |pool, _| pool.traffic.on_prompt_usage(at, id, tokens))
            }
            Progress::Output(tokens) => {
                _ = pools.change_pool_of(at, id, |pool, _| pool.traffic.on_output(at, id, *tokens))
            }
            Progress::Refused { head, refusal, .. } => pools.on_refusal(at, id, head, refusal),
            Progress::Ended(ending) => {
                if let Some((pool, spent)) = pools.on_end(at, id, ending) {
                    uses.add(at, self.said.node, pool, spent);
                }
            }
            Progress::Withdrawn => {
                pools.change_pool_of(at, id, |pool, cx| {
                    cx.shared.tenants.refund(at, id);
                    let Some(flight) = pool.traffic.withdraw(at, cx.slots, id) else { return };
                    let refund = pool.traffic.cost(&flight.estimate).scaled(-1.0);
                    pool.schedule.charge_turn(at, &pool.traffic, standing, refund);
                });
            }
        }
        if progress.is_last() {
            self.flights.remove(&flight);
            pools.forget(id);
        }
    }

    fn start(&mut self, at: Time, pools: &mut Pools, flight: u64, started: &CallStarted, is_paid: bool) {
        let &CallStarted {
            key,
            named_workspace,
            account,
            tenant,
            subscription,
            organization,
            workspace,
            priority,
            ..
        } = started;
        let caller =
            Caller { key, workspace: named_workspace, account, tenant, priority, ..Caller::default() };
        if !pools.keys.is_known(&caller) {
            pools.set_identity(at, &caller, Identity { organization, workspace, subscription });
        }
        let (id, key, standing) = pools.register(caller, started.request.model.pool.clone());
        pools.change(at, &key, |pool, cx| {
            let sender = standing.flow.sender;
            let candidate = Candidate {
                sender,
                request: Arc::new(started.request.clone()),
                is_local: false,
                is_retry: started.earlier_attempts > 0,
                is_cautious: pool.schedule.is_cautious(at, sender.priority),
                waits_out_outages: false,
                can_bear_refusal: false,
            };
            let estimate = pool.traffic.estimate(at, &candidate);
            let cost = pool.traffic.cost(&estimate);
            pool.schedule.charge_turn(at, &pool.traffic, standing, cost);
            cx.shared.tenants.charge(at, id, standing.flow.account, cost, None);
            pool.traffic.start(at, cx.slots, id, candidate, estimate, is_paid);
        });
        self.flights.insert(flight, (id, standing));
    }
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    nodes: BTreeMap<u64, Peer>,
    pub uses: Uses,
}

impl Peers {
    pub fn nodes(&self) -> Vec<u64> {
        self.nodes.keys().copied().collect()
    }

    pub fn replay(&mut self, at: Time, pools: &mut Pools, entry: &Arc<LogEntry>, link: Link) {
        pools.shared.tenants.spending.merge(&entry.spent);
        let new =
            || Peer { said: entry.clone(), heard: at, flights: BTreeMap::new(), unended: BTreeMap::new() };
        let peer = self.nodes.entry(entry.node).or_insert_with(new);
        if entry.generation < peer.said.generation {
            return;
        }
        if entry.generation > peer.said.generation {
            peer.abandon_calls(at, pools);
        }
        peer.said = entry.clone();
        peer.heard = at;
        for (age, event) in &entry.events {
            let at = at - Duration::try_from_secs_f32(*age).unwrap_or_default();
            match event {
                Event::Flight(flight, progress) if link == Link::Lost => {
                    peer.note_unended(at, *flight, progress)
                }
                Event::Flight(flight, progress) => peer.follow(at, pools, &mut self.uses, *flight, progress),
                // A node that has followed the log already knows the rest.
                Event::Snapshot(snapshot)
                    if link == Link::Joining || snapshot.reason == SnapshotReason::Return =>
                {
                    pools.change(at, &snapshot.pool_key(), |pool, cx| snapshot.apply(pool, cx));
                }
                Event::Snapshot(_) => {}
            }
        }
    }

    /// Takes up the calls that were still running when we had caught up again.
    pub fn resume_unended(&mut self, pools: &mut Pools) {
        for peer in self.nodes.values_mut() {
            for (flight, (sent, started)) in std::mem::take(&mut peer.unended) {
                peer.start(sent, pools, flight, &started, true);
            }
        }
    }

    /// Forgets the nodes that had stopped or died by `at`.
    pub fn expire(&mut self, at: Time, pools: &mut Pools) {
        let gone =
            self.nodes.extract_if(.., |_, peer| peer.said.is_last || at.since(peer.heard) > DEAD_AFTER);
        gone.for_each(|(_, mut peer)| peer.abandon_calls(at, pools));
    }

    /// A node that lost the store when we did has a while to come back. Were we to lose the store again
    /// meanwhile, it would still need its share.
    pub fn expect_back(&mut self, now: Time, node: u64) {
        if let Some(peer) = self.nodes.get_mut(&node) {
            peer.heard = peer.heard.max(now - 2 * STALLED_AFTER);
        }
    }

    /// We will not hear of their ends.
    pub fn abandon_calls(&mut self, now: Time, pools: &mut Pools) {
        self.nodes.values_mut().for_each(|peer| peer.abandon_calls(now, pools));
    }

    /// Their lines for one pool as of `at`, each with its node.
    pub fn lines<'a>(&'a self, at: Time, pool: &'a PoolKey) -> impl Iterator<Item = (u64, &'a Line)> {
        let live = self.nodes.iter().filter(move |(_, peer)| at.since(peer.heard) < STALLED_AFTER);
        live.flat_map(|(&node, peer)| peer.said.lines.iter().map(move |line| (node, line)))
            .filter(move |(_, line)| line.organization == pool.0 && line.pool == pool.1)
    }

    /// In order of name.
    pub fn status(&self, now: Time) -> Vec<NodeStatus> {
        let status = |(&node, peer): (&u64, &Peer)| NodeStatus {
            name: peer.said.name.clone(),
            waiting: peer.said.waiting,
            in_flight: peer.flights.len(),
            silent_seconds: now.since(peer.heard).as_secs_f64(),
            uses: self.uses.of_node(now, node),
        };
        let mut nodes: Vec<_> = self.nodes.iter().map(status).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes
    }
}
