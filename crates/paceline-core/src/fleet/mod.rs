//! Several nodes acting as one. They share nothing but an ordered log. Each tells it of its own calls
//! and replays everyone else's through the same code, so each holds the whole fleet's budgets, learned
//! limits and warm prefixes.
//!
//! To admit a call, a node appends a claim and judges it after all earlier entries. Two nodes cannot
//! both take the last of a budget, since the later one sees the earlier and withdraws.

mod bulletin;
mod log;
mod outbox;
mod peers;
mod portion;
mod status;

use std::{collections::BTreeMap, sync::Arc};

pub use bulletin::Bulletin;
pub(crate) use bulletin::{Departure, Event, Lesson, LimitsLesson, Line, Occasion, Progress};
use foldhash::HashMap;
pub use log::{Bounds, Cursor, Log, Page};
pub(crate) use outbox::Outbox;
pub(crate) use peers::Peers;
pub(crate) use portion::{Portion, STRAGGLING};
pub use status::{FleetStatus, NodeStatus, PoolUse};

use crate::{CallId, Time, Verdict};

/// A call is claimed this many seconds, and two round trips, before it may leave, so that the store's
/// answer is there in time.
const LEAD: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    /// Reading what the fleet did before this node started.
    Joining,
    Joined,
    /// The store does not answer, or this node has yet to catch up with it again.
    Lost,
}

#[derive(Debug)]
pub(crate) struct Fleet {
    pub node: u64,
    pub name: Arc<str>,
    pub link: Link,
    pub outbox: Outbox,
    pub peers: Peers,
    /// The numbers by which the others know our calls in flight.
    pub flights: HashMap<CallId, u64>,
    /// Calls whose claims held, and the moment at which each may leave.
    pub booked: BTreeMap<(Time, CallId), Verdict>,
}

impl Fleet {
    pub fn new(now: Time, node: u64, name: Arc<str>) -> Self {
        Self {
            node,
            name,
            link: Link::Joining,
            outbox: Outbox::new(now),
            peers: Peers::default(),
            flights: HashMap::default(),
            booked: BTreeMap::new(),
        }
    }

    pub fn lead(&self) -> f64 {
        LEAD + 2.0 * self.outbox.round_trip
    }

    /// Tells of one of our calls, if the others know it.
    pub fn tell(&mut self, now: Time, id: CallId, progress: impl FnOnce() -> Progress) {
        let Some(&flight) = self.flights.get(&id) else { return };
        let progress = progress();
        if matches!(progress, Progress::Refused { .. } | Progress::Ended(_)) {
            self.flights.remove(&id);
        }
        self.outbox.post(now, Event::Flight(flight, progress));
    }

    /// Tells of a call that has left without a claim.
    pub fn announce(&mut self, sent: Time, id: CallId, progress: Progress) {
        let flight = self.outbox.number_flight();
        self.flights.insert(id, flight);
        self.outbox.post(sent, Event::Flight(flight, progress));
    }
}
