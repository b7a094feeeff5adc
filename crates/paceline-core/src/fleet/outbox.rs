//! What this node has to tell, and when it next talks to the store. One exchange is under way at a
//! time, and whatever happens meanwhile goes with the next.

use std::{collections::BTreeMap, mem::take, sync::Arc, time::Duration};

use super::entry::{CallStarted, Event, Line, LogEntry, Progress};
use crate::{CallId, Cursor, Spent, Time, pools::PoolKey};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The least time between exchanges that only read.
const POLL_GAP: Duration = Duration::from_millis(10);
const RECONNECT: Duration = Duration::from_millis(500);

/// A flight's number, and the call that it would be.
pub(super) type Claim = (u64, CallId);

#[derive(Debug)]
struct Exchange {
    appends: bool,
    claims: Vec<Claim>,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    pub node: u64,
    pub name: Arc<str>,
    cursor: Cursor,
    /// A call waits for something that only another node's entry can bring.
    pub awaits_news: bool,
    /// When the store last answered.
    pub answered: Time,
    events: Vec<(Time, Event)>,
    claims: Vec<Claim>,
    lines: BTreeMap<PoolKey, Vec<Line>>,
    publish_at: Time,
    poll_at: Option<Time>,
    under_way: Option<Exchange>,
    /// A time on the store's clock, in milliseconds, and on ours.
    clock: (u64, Time),
    generation: u32,
    flights_numbered: u64,
}

impl Outbox {
    pub fn new(now: Time, node: u64, name: Arc<str>) -> Self {
        Self { node, name, publish_at: now, clock: (0, now), ..Self::default() }
    }

    pub fn store_time(&self, now: Time) -> u64 {
        self.clock.0 + now.since(self.clock.1).as_millis() as u64
    }

    /// Tells of a call that has left without a claim, and gives its number.
    pub fn announce(&mut self, sent: Time, progress: Progress) -> u64 {
        let flight = self.number_flight();
        self.post(sent, Event::Flight(flight, progress));
        flight
    }

    fn number_flight(&mut self) -> u64 {
        self.flights_numbered += 1;
        self.flights_numbered
    }

    pub(super) fn post(&mut self, at: Time, event: Event) {
        // Usage follows a head at once, and a stream's progress can wait for the next heartbeat.
        if !matches!(event, Event::Flight(_, Progress::Head { .. } | Progress::Output(_))) {
            self.publish_by(at);
        }
        self.events.push((at, event));
    }

    pub(super) fn claim(&mut self, now: Time, id: CallId, started: CallStarted) {
        let flight = self.number_flight();
        self.claims.push((flight, id));
        self.post(now, Event::Flight(flight, Progress::Claimed(Box::new(started))));
    }

    pub(super) fn set_lines(&mut self, now: Time, pool: PoolKey, lines: Vec<Line>) {
        let order = |line: &Line| (line.held_by, line.priority, line.since);
        if !self.lines.get(&pool).into_iter().flatten().map(order).eq(lines.iter().map(order)) {
            self.publish_by(now);
        }
        if lines.is_empty() {
            self.lines.remove(&pool)
        } else {
            self.lines.insert(pool, lines)
        };
    }

    pub fn publish_by(&mut self, time: Time) {
        self.publish_at = self.publish_at.min(time);
    }

    pub fn poll_by(&mut self, time: Time) {
        let time = time.max(self.answered + POLL_GAP);
        self.poll_at = Some(self.poll_at.map_or(time, |at| at.min(time)));
    }

    pub fn next_exchange(&self) -> Option<Time> {
        self.under_way.is_none().then(|| self.poll_at.map_or(self.publish_at, |at| at.min(self.publish_at)))
    }

    pub fn awaited_news(&self) -> Option<Cursor> {
        self.awaits_news.then_some(self.cursor)
    }

    pub fn on_news(&mut self, now: Time) {
        self.awaits_news = false;
        self.poll_by(now);
    }

    /// Starts an exchange, and gives the entry if it has one.
    pub fn begin(
        &mut self,
        now: Time,
        waiting: usize,
        spent: impl FnOnce() -> Vec<Spent>,
    ) -> (Cursor, Option<LogEntry>) {
        let appends = self.publish_at <= now;
        self.under_way = Some(Exchange { appends, claims: take(&mut self.claims) });
        if !appends {
            return (self.cursor, None);
        }
        self.publish_at = now + HEARTBEAT;
        let aged = |(at, event)| match event {
            // A claim counts from its place in the log, however long it waited to get there.
            Event::Flight(_, Progress::Claimed(_)) => (0.0, event),
            _ => (now.since(at).as_secs_f32(), event),
        };
        let entry = LogEntry {
            node: self.node,
            generation: self.generation,
            name: self.name.clone(),
            waiting,
            is_last: false,
            events: self.events.drain(..).map(aged).collect(),
            lines: self.lines.values().flatten().cloned().collect(),
            spent: spent(),
        };
        (self.cursor, Some(entry))
    }

    /// Ends the exchange, and gives the claims that it carried.
    pub(super) fn on_answer(&mut self, now: Time, cursor: Cursor, has_more: bool) -> Vec<Claim> {
        let exchange = self.under_way.take();
        if exchange.as_ref().is_some_and(|exchange| exchange.appends) && !has_more {
            self.clock = (cursor.ms, now);
        }
        self.cursor = cursor;
        self.answered = now;
        self.awaits_news = false;
        self.poll_at = has_more.then_some(now);
        exchange.map(|exchange| exchange.claims).unwrap_or_default()
    }

    /// Drops all that was to be told, and gives the claims that will now have no answer.
    pub(super) fn on_loss(&mut self, now: Time) -> Vec<Claim> {
        let mut claims = self.under_way.take().map(|exchange| exchange.claims).unwrap_or_default();
        claims.append(&mut self.claims);
        *self = Self {
            generation: self.generation + 1,
            clock: self.clock,
            flights_numbered: self.flights_numbered,
            ..Self::new(now + RECONNECT, self.node, self.name.clone())
        };
        claims
    }
}
