//! The other nodes, as their entries show them.

use std::{collections::BTreeMap, sync::Arc};

use super::{Bulletin, Departure, Line};
use crate::{CallId, Digest, Time};

/// Seconds of silence after which nobody waits behind a node's lines.
const STALLED_AFTER: f64 = 2.5;
/// Seconds of silence after which a node is taken to be dead, and its calls to have ended.
const DEAD_AFTER: f64 = 10.0;

#[derive(Debug)]
pub(crate) struct Peer {
    pub said: Arc<Bulletin>,
    pub heard: Time,
    /// Its flights, and the calls that stand for them here.
    pub flights: BTreeMap<u64, CallId>,
    /// While we catch up after a loss: its flights that have not ended, and when each left.
    pub unended: BTreeMap<u64, (Time, Box<Departure>)>,
}

#[derive(Debug, Default)]
pub(crate) struct Peers(pub BTreeMap<u64, Peer>);

impl Peers {
    /// Notes a bulletin, and gives the calls that it shows to be over. `None` if it is out of date.
    pub fn hear(&mut self, at: Time, said: &Arc<Bulletin>) -> Option<Vec<CallId>> {
        let new =
            || Peer { said: said.clone(), heard: at, flights: BTreeMap::new(), unended: BTreeMap::new() };
        let peer = self.0.entry(said.node).or_insert_with(new);
        if said.generation < peer.said.generation {
            return None;
        }
        if said.generation > peer.said.generation {
            return Some(std::mem::replace(peer, new()).flights.into_values().collect());
        }
        (peer.said, peer.heard) = (said.clone(), at);
        Some(Vec::new())
    }

    /// Forgets the nodes that had stopped or died by `at`, and gives their calls.
    pub fn bury(&mut self, at: Time) -> Vec<CallId> {
        let gone = self.0.extract_if(.., |_, peer| peer.said.is_last || at.since(peer.heard) > DEAD_AFTER);
        gone.flat_map(|(_, peer)| peer.flights.into_values()).collect()
    }

    /// A node that lost the store when we did has a while to come back. Were we to lose the store again
    /// meanwhile, it would still need its share.
    pub fn expect_back(&mut self, now: Time, node: u64) {
        if let Some(peer) = self.0.get_mut(&node) {
            peer.heard = peer.heard.max(now.before(2.0 * STALLED_AFTER));
        }
    }

    /// Forgets all their calls, since we will not hear of their ends, and gives them.
    pub fn lose(&mut self) -> Vec<CallId> {
        let forget = |peer: &mut Peer| {
            peer.unended.clear();
            std::mem::take(&mut peer.flights).into_values()
        };
        self.0.values_mut().flat_map(forget).collect()
    }

    /// Their lines for one pool as of `at`, each with its node.
    pub fn lines<'a>(
        &'a self,
        at: Time,
        organization: Digest,
        pool: &'a str,
    ) -> impl Iterator<Item = (u64, &'a Line)> {
        let live = self.0.iter().filter(move |(_, peer)| at.since(peer.heard) < STALLED_AFTER);
        live.flat_map(|(&node, peer)| peer.said.lines.iter().map(move |line| (node, line)))
            .filter(move |(_, line)| line.organization == organization && *line.pool == *pool)
    }
}
