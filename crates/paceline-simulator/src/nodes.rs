//! The gateways, and the store between them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use paceline_claude::HEADER_PRECISION;
use paceline_core::{Action, Bounds, Cursor, Log, LogEntry, Pacer, Page, Time};

use crate::{Fleet, Setup};

const STORE_TIMEOUT: Duration = Duration::from_secs(1);

enum Message {
    Exchange(Cursor, Option<Arc<LogEntry>>),
    Page(Page<Arc<LogEntry>>),
    Failure,
    News,
}

struct Node {
    pacer: Pacer,
    /// No two clocks agree.
    clock_offset: Duration,
    wake: Option<Duration>,
}

pub(crate) struct Nodes<'a> {
    fleet: &'a Fleet,
    start: Duration,
    nodes: Vec<Node>,
    wakes: BTreeSet<(Duration, usize)>,
    log: Log<Arc<LogEntry>>,
    has_restarted: bool,
    messages: BTreeMap<(Duration, u64), (usize, Message)>,
    posted: u64,
    /// Those that wait for the log to grow.
    listeners: BTreeSet<usize>,
    pub actions: VecDeque<(usize, Action)>,
    pub round_trips: usize,
}

impl<'a> Nodes<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        let fleet = &setup.fleet;
        let node = |index: u64| Node {
            pacer: Pacer::new(setup.policy.clone(), HEADER_PRECISION, setup.api.seed + (index << 32)),
            clock_offset: fleet
                .round_trip
                .map_or(Duration::ZERO, |_| Duration::from_secs(1_000 + 37 * index)),
            wake: None,
        };
        let mut nodes = Self {
            fleet,
            start: setup.start,
            nodes: (0..fleet.loads.len() as u64).map(node).collect(),
            wakes: BTreeSet::new(),
            log: Log::new(1, Bounds::default()),
            has_restarted: false,
            messages: BTreeMap::new(),
            posted: 0,
            listeners: BTreeSet::new(),
            actions: VecDeque::new(),
            round_trips: 0,
        };
        for index in (0..nodes.nodes.len()).filter(|_| fleet.round_trip.is_some()) {
            nodes.act(setup.start, index, |pacer, now| {
                pacer.join(now, index as u64, format!("node-{index}").into())
            });
        }
        nodes
    }

    pub fn is_dead(&self, now: Duration, index: usize) -> bool {
        self.fleet.death.is_some_and(|(node, at)| node == index && (now - self.start).as_secs_f64() >= at)
    }

    /// A dead node does nothing.
    pub fn act<T>(
        &mut self,
        now: Duration,
        index: usize,
        event: impl FnOnce(&mut Pacer, Time) -> T,
    ) -> Option<T> {
        self.wakes.remove(&(self.nodes[index].wake.take().unwrap_or_default(), index));
        if self.is_dead(now, index) {
            return None;
        }
        let Node { pacer, clock_offset, wake } = &mut self.nodes[index];
        let result = event(pacer, (now + *clock_offset).into());
        self.actions.extend(std::iter::from_fn(|| pacer.poll_action()).map(|action| (index, action)));
        let next = pacer.next_wake().into_iter().chain(pacer.next_exchange()).min();
        *wake = next.map(|time| Duration::from(time).saturating_sub(*clock_offset).max(now));
        self.wakes.extend(wake.map(|at| (at, index)));
        match pacer.awaited_news() {
            Some(cursor) if self.listeners.insert(index) && self.log.has_news(cursor) => {
                self.tell_listeners(now)
            }
            Some(_) => {}
            None => _ = self.listeners.remove(&index),
        }
        Some(result)
    }

    pub fn next_wake(&self) -> Option<Duration> {
        let message = self.messages.first_key_value().map(|(key, _)| key.0);
        self.wakes.first().map(|wake| wake.0).into_iter().chain(message).min()
    }

    /// Does the next thing that is due.
    pub fn on_time(&mut self, now: Duration) {
        if let Some(entry) = self.messages.first_entry().filter(|entry| entry.key().0 <= now) {
            let (index, message) = entry.remove();
            return self.deliver(now, index, message);
        }
        let Some(&(_, index)) = self.wakes.first() else { return };
        let exchange = self.act(now, index, |pacer, now| {
            pacer.on_time(now);
            pacer.next_exchange().filter(|&due| due <= now).map(|_| pacer.begin_exchange(now))
        });
        if let Some((cursor, entry)) = exchange.flatten() {
            self.round_trips += 1;
            self.post(now, index, Message::Exchange(cursor, entry.map(Arc::new)));
        }
    }

    fn post(&mut self, now: Duration, index: usize, message: Message) {
        self.posted += 1;
        // The way there and the way back each vary by a fifth.
        let spread = 0.9 + 0.2 * fastrand::Rng::with_seed(self.posted).f64();
        let delay = Duration::from_secs_f64(spread * self.fleet.round_trip.unwrap_or(0.0) / 2.0);
        self.messages.insert((now + delay, self.posted), (index, message));
    }

    fn tell_listeners(&mut self, now: Duration) {
        for index in std::mem::take(&mut self.listeners) {
            self.post(now, index, Message::News);
        }
    }

    fn deliver(&mut self, now: Duration, index: usize, message: Message) {
        let outage = self
            .fleet
            .outage
            .as_ref()
            .filter(|outage| outage.seconds.contains(&(now - self.start).as_secs_f64()));
        match (message, outage) {
            (Message::Exchange(..), Some(outage)) => {
                if outage.is_crash && !std::mem::replace(&mut self.has_restarted, true) {
                    self.log = Log::new(2, Bounds::default());
                }
                self.post(if outage.is_crash { now } else { now + STORE_TIMEOUT }, index, Message::Failure);
            }
            (Message::Exchange(cursor, entry), None) => {
                let appends = entry.is_some();
                let page = self.log.exchange(now, cursor, entry);
                self.post(now, index, Message::Page(page));
                if appends {
                    self.tell_listeners(now);
                }
            }
            (Message::Page(page), _) => _ = self.act(now, index, |pacer, now| pacer.on_page(now, page)),
            (Message::Failure, _) => _ = self.act(now, index, Pacer::on_store_failure),
            (Message::News, _) => _ = self.act(now, index, Pacer::on_news),
        }
    }
}
