//! What this node has to tell, and when it next talks to the store. One exchange is under way at a
//! time, and whatever happens meanwhile goes with the next.

use std::{collections::BTreeMap, mem::take, sync::Arc};

use super::{Bulletin, Cursor, Departure, Event, Line, Progress};
use crate::{CallId, Digest, Time};

const HEARTBEAT: f64 = 1.0;
/// The least time between exchanges that only read.
const POLL_GAP: f64 = 0.01;
const RECONNECT: f64 = 0.5;

/// A flight's number, and the call that it would be.
pub(crate) type Claim = (u64, CallId);

#[derive(Debug)]
struct Exchange {
    began: Time,
    appends: bool,
    claims: Vec<Claim>,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    pub cursor: Cursor,
    /// Seconds, smoothed.
    pub round_trip: f64,
    /// A call waits for something that only another node's entry can bring.
    pub awaits_news: bool,
    /// When the store last answered.
    pub answered: Time,
    events: Vec<(Time, Event)>,
    claims: Vec<Claim>,
    lines: BTreeMap<(Digest, Arc<str>), Vec<Line>>,
    publish_at: Time,
    poll_at: Option<Time>,
    under_way: Option<Exchange>,
    /// A time on the store's clock, in milliseconds, and on ours.
    clock: (u64, Time),
    generation: u32,
    flights_numbered: u64,
}

impl Outbox {
    pub fn new(now: Time) -> Self {
        Self { publish_at: now, clock: (0, now), ..Self::default() }
    }

    pub fn store_time(&self, now: Time) -> u64 {
        self.clock.0 + (1e3 * now.since(self.clock.1)) as u64
    }

    pub fn number_flight(&mut self) -> u64 {
        self.flights_numbered += 1;
        self.flights_numbered
    }

    pub fn post(&mut self, at: Time, event: Event) {
        // Usage follows a head at once, and a stream's progress can wait for the next heartbeat.
        if !matches!(event, Event::Flight(_, Progress::Head { .. } | Progress::Output(_))) {
            self.publish_by(at);
        }
        self.events.push((at, event));
    }

    pub fn claim(&mut self, now: Time, id: CallId, departure: Departure) -> u64 {
        let flight = self.number_flight();
        self.claims.push((flight, id));
        self.post(now, Event::Flight(flight, Progress::Claimed(Box::new(departure))));
        flight
    }

    pub fn set_lines(&mut self, now: Time, pool: (Digest, Arc<str>), lines: Vec<Line>) {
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
        let time = time.max(self.answered.after(POLL_GAP));
        self.poll_at = Some(self.poll_at.map_or(time, |at| at.min(time)));
    }

    pub fn next_exchange(&self) -> Option<Time> {
        self.under_way.is_none().then(|| self.poll_at.map_or(self.publish_at, |at| at.min(self.publish_at)))
    }

    /// Starts an exchange, and gives the entry if it has one.
    pub fn begin(&mut self, now: Time, node: u64, name: &Arc<str>, waiting: usize) -> Option<Bulletin> {
        let appends = self.publish_at <= now;
        self.under_way = Some(Exchange { began: now, appends, claims: take(&mut self.claims) });
        if !appends {
            return None;
        }
        self.publish_at = now.after(HEARTBEAT);
        // A claim counts from its place in the log, however long it waited to get there.
        let aged = |(at, mut event)| {
            let age = now.since(at) as f32;
            let Event::Flight(_, Progress::Claimed(departure)) = &mut event else { return (age, event) };
            departure.delay = (departure.delay - age - self.round_trip as f32).max(0.0);
            (0.0, event)
        };
        Some(Bulletin {
            node,
            generation: self.generation,
            name: name.clone(),
            waiting,
            is_last: false,
            events: self.events.drain(..).map(aged).collect(),
            lines: self.lines.values().flatten().cloned().collect(),
        })
    }

    /// Ends the exchange, and gives the claims that it carried.
    pub fn on_answer(&mut self, now: Time, cursor: Cursor, has_more: bool) -> Vec<Claim> {
        let Some(Exchange { began, appends, claims }) = self.under_way.take() else { return Vec::new() };
        self.round_trip += 0.1 * (now.since(began) - self.round_trip);
        if appends && !has_more {
            self.clock = (cursor.ms, now);
        }
        (self.cursor, self.answered, self.awaits_news) = (cursor, now, false);
        self.poll_at = has_more.then_some(now);
        claims
    }

    /// Drops all that was to be told, and gives the claims that will now have no answer.
    pub fn on_loss(&mut self, now: Time) -> Vec<Claim> {
        let mut claims = self.under_way.take().map_or(Vec::new(), |exchange| exchange.claims);
        claims.append(&mut self.claims);
        *self = Self {
            publish_at: now.after(RECONNECT),
            generation: self.generation + 1,
            clock: self.clock,
            flights_numbered: self.flights_numbered,
            ..Self::default()
        };
        claims
    }
}
