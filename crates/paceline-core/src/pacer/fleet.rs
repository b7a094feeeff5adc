//! The state machine's face towards the store. The driver makes each exchange that it is asked for, and
//! reports the page or the failure.

use std::{sync::Arc, time::Duration};

use super::{Home, Pacer};
use crate::{
    Action, Bulletin, CallId, Cursor, Ending, FleetStatus, NodeStatus, Page, PoolUse, Time,
    fleet::{Event, Fleet, Link, Progress},
    pool::{Context, Pool},
};

impl Pacer {
    /// From now on calls wait for the store, until it fails. `node` must differ from every other
    /// process's. The clock must have run for longer than the log keeps its entries.
    pub fn join(&mut self, now: Time, node: u64, name: Arc<str>) {
        self.shared.fleet = Some(Fleet::new(now, node, name));
    }

    /// `None` while an exchange is under way, or with no fleet.
    pub fn next_exchange(&self) -> Option<Time> {
        self.shared.fleet.as_ref()?.outbox.next_exchange()
    }

    /// To be called at [`Pacer::next_exchange`], or later. With no entry, the exchange only reads.
    pub fn begin_exchange(&mut self, now: Time) -> (Cursor, Option<Bulletin>) {
        let waiting = self.shared.waiting_calls;
        let Fleet { outbox, node, name, .. } = self.fleet();
        (outbox.cursor, outbox.begin(now, *node, name, waiting))
    }

    /// The exchange with which a node that stops says so.
    pub fn last_exchange(&mut self, now: Time) -> (Cursor, Option<Bulletin>) {
        self.fleet().outbox.publish_by(now);
        let (cursor, entry) = self.begin_exchange(now);
        (cursor, entry.map(|entry| Bulletin { is_last: true, ..entry }))
    }

    /// If set, [`Pacer::on_news`] is wanted as soon as the log has an entry after this.
    pub fn awaited_news(&self) -> Option<Cursor> {
        let outbox = &self.shared.fleet.as_ref()?.outbox;
        outbox.awaits_news.then_some(outbox.cursor)
    }

    pub fn on_news(&mut self, now: Time) {
        let outbox = &mut self.fleet().outbox;
        outbox.awaits_news = false;
        outbox.poll_by(now);
    }

    pub fn on_page(&mut self, now: Time, page: Page<Arc<Bulletin>>) {
        self.shared.is_replaying = true;
        if page.has_gap {
            self.lose(now);
            self.begin_exchange(now);
        }
        let claims = self.fleet().outbox.on_answer(now, page.cursor, page.has_more);
        let mut buried = Time::default();
        for (age, bulletin) in &page.entries {
            let at = Time::from(Duration::from(now).saturating_sub(*age));
            // In a long history, a dead node's calls must end when it did.
            if self.fleet().link == Link::Joining && at.since(buried) > 1.0 {
                buried = at;
                self.bury(at);
            }
            self.replay(at, bulletin);
        }
        if !page.has_more {
            for node in std::mem::take(&mut self.shared.nodes_when_lost) {
                self.fleet().peers.expect_back(now, node);
            }
            self.bury(now);
            if std::mem::replace(&mut self.fleet().link, Link::Joined) == Link::Lost {
                self.rejoin(now);
            }
        }
        self.answer_claims(now, claims, !page.has_more);
    }

    pub fn on_store_failure(&mut self, now: Time) {
        self.shared.is_replaying = true;
        self.lose(now);
        self.answer_claims(now, Vec::new(), false);
    }

    /// Whether the fleet's history has been read, or the store has failed.
    pub fn has_joined(&self) -> bool {
        self.shared.fleet.as_ref().is_some_and(|fleet| fleet.link != Link::Joining)
    }

    pub fn is_degraded(&self) -> bool {
        self.shared.fleet.as_ref().is_some_and(|fleet| fleet.link == Link::Lost)
    }

    pub fn fleet_status(&self, now: Time) -> Option<FleetStatus> {
        let fleet = self.shared.fleet.as_ref()?;
        let uses = |node: Option<u64>| {
            let used = |((organization, pool), of): (Home, &Pool)| {
                let spent = of.use_by(now, node).filter(|spent| spent.requests > 0.01)?;
                Some(PoolUse { organization, pool, per_minute: [spent.requests, spent.input, spent.output] })
            };
            self.pools().filter_map(used).collect()
        };
        let this = NodeStatus {
            name: fleet.name.clone(),
            waiting: self.shared.waiting_calls,
            in_flight: self.pools().map(|(_, pool)| pool.own_flights()).sum(),
            silent_seconds: 0.0,
            uses: uses(None),
        };
        let mut nodes = vec![this];
        nodes.extend(fleet.peers.0.iter().map(|(&node, peer)| NodeStatus {
            name: peer.said.name.clone(),
            waiting: peer.said.waiting,
            in_flight: peer.flights.len(),
            silent_seconds: now.since(peer.heard),
            uses: uses(Some(node)),
        }));
        nodes[1..].sort_by(|a, b| a.name.cmp(&b.name));
        Some(FleetStatus { is_degraded: fleet.link == Link::Lost, nodes })
    }

    pub(super) fn fleet(&mut self) -> &mut Fleet {
        self.shared.fleet.as_mut().expect("only a node that has joined talks to a store")
    }

    pub(super) fn tell(&mut self, now: Time, id: CallId, progress: impl FnOnce() -> Progress) {
        if let Some(fleet) = &mut self.shared.fleet {
            fleet.tell(now, id, progress);
        }
    }

    pub(super) fn release_booked(&mut self, now: Time) {
        let Some(fleet) = &mut self.shared.fleet else { return };
        while let Some(entry) = fleet.booked.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((_, id), verdict) = entry.remove_entry();
            self.shared.actions.extend(self.homes.contains_key(&id).then_some(Action::Decide(id, verdict)));
        }
    }

    /// Judges each claim in the log's order, then lets every pool with waiting calls act on what is new.
    fn answer_claims(&mut self, now: Time, claims: Vec<(u64, CallId)>, is_caught_up: bool) {
        for (flight, id) in claims {
            let home = self.homes.get(&id).cloned();
            let judge = |pool: &mut Pool, cx: &mut Context| pool.answer_claim(cx, id, flight, is_caught_up);
            if !home.is_some_and(|home| self.act(now, &home, judge)) && !self.is_degraded() {
                self.fleet().outbox.post(now, Event::Flight(flight, Progress::Withdrawn));
            }
        }
        self.shared.is_replaying = false;
        for (_, home) in self.wakes.clone() {
            self.act(now, &home, |pool, cx| pool.on_peers_news(cx));
        }
        self.release_booked(now);
    }

    fn bury(&mut self, at: Time) {
        let calls = self.fleet().peers.bury(at);
        self.abandon(at, calls);
    }

    pub(super) fn abandon(&mut self, at: Time, calls: Vec<CallId>) {
        calls.into_iter().for_each(|id| self.on_end(at, id, Ending::Abandoned));
    }

    fn lose(&mut self, now: Time) {
        let fleet = self.fleet();
        let was_linked = std::mem::replace(&mut fleet.link, Link::Lost) != Link::Lost;
        fleet.flights.clear();
        let (claims, calls) = (fleet.outbox.on_loss(now), fleet.peers.lose());
        if was_linked {
            self.shared.nodes_when_lost = self.fleet().peers.0.keys().copied().collect();
            self.for_each_pool(now, Pool::keep_to_share);
        }
        self.abandon(now, calls);
        for (flight, id) in claims {
            self.act_on(now, id, |pool, cx| _ = pool.answer_claim(cx, id, flight, false));
        }
    }

    fn rejoin(&mut self, now: Time) {
        self.for_each_pool(now, Pool::rejoin_fleet);
        let peers = self.fleet().peers.0.iter_mut();
        let unended: Vec<_> = peers.map(|(&node, peer)| (node, std::mem::take(&mut peer.unended))).collect();
        for (node, flights) in unended {
            for (flight, (sent, departure)) in flights {
                self.admit_peers_call(sent, node, flight, &departure, true);
            }
        }
    }

    fn for_each_pool(&mut self, now: Time, event: fn(&mut Pool, &mut Context)) {
        for home in self.pools().map(|(home, _)| home).collect::<Vec<_>>() {
            self.act(now, &home, event);
        }
    }
}
