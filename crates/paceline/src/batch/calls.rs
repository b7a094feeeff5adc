//! The requests that are with the gateway: those that wait in its line, and those that are at the API.

use std::{collections::HashMap, time::Instant};

use super::{
    backlog::{Request, Span},
    lane::Load,
};
use crate::proxy::SendFailure;

pub struct Call {
    pub request: Request,
    pub lane: usize,
    pub is_in_flight: bool,
    pub last_sent: Instant,
    /// Of its last attempt, which the gateway will make again.
    failure: Option<SendFailure>,
}

#[derive(Clone, Default)]
struct Counts {
    waiting: Load,
    in_flight: usize,
}

impl Counts {
    fn add(&mut self, call: &Call) {
        if call.is_in_flight { self.in_flight += 1 } else { self.waiting.add(call.request.body.bytes.len()) }
    }

    fn remove(&mut self, call: &Call) {
        if call.is_in_flight {
            self.in_flight -= 1
        } else {
            self.waiting.remove(call.request.body.bytes.len())
        }
    }
}

pub struct Calls {
    by_id: HashMap<u64, Call>,
    by_lane: Vec<Counts>,
    made: u64,
}

impl Calls {
    pub fn new(lanes: usize) -> Self {
        Self { by_id: HashMap::new(), by_lane: vec![Counts::default(); lanes], made: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn in_flight(&self) -> usize {
        self.by_lane.iter().map(|counts| counts.in_flight).sum()
    }

    pub fn waiting_in(&self, lane: usize) -> Load {
        self.by_lane[lane].waiting
    }

    pub fn has_none_in(&self, lane: usize) -> bool {
        self.by_lane[lane].waiting.calls + self.by_lane[lane].in_flight == 0
    }

    pub fn ids(&self, is_wanted: impl Fn(&Call) -> bool) -> Vec<u64> {
        self.by_id.iter().filter(|(_, call)| is_wanted(call)).map(|(&id, _)| id).collect()
    }

    /// One that the gateway is waiting out.
    pub fn failure(&self) -> Option<SendFailure> {
        self.by_id.values().find_map(|call| call.failure.clone())
    }

    /// Whether a call is in flight that has not failed before.
    pub fn may_succeed(&self) -> bool {
        self.by_id.values().any(|call| call.is_in_flight && call.failure.is_none())
    }

    /// Gives its id.
    pub fn add(&mut self, lane: usize, request: Request) -> u64 {
        self.made += 1;
        self.insert(
            self.made,
            Call { request, lane, is_in_flight: false, last_sent: Instant::now(), failure: None },
        );
        self.made
    }

    /// An event may come after its call has ended.
    pub fn on_sent(&mut self, id: u64) {
        if let Some(call) = self.remove(id) {
            self.insert(id, Call { is_in_flight: true, last_sent: Instant::now(), ..call });
        }
    }

    pub fn on_not_run(&mut self, id: u64, failure: Option<SendFailure>) {
        let Some(mut call) = self.remove(id) else { return };
        let span = failure.as_ref().map(|_| Span { sent: call.last_sent, ended: Instant::now() });
        call.request.first_failure = call.request.first_failure.or(span);
        self.insert(id, Call { is_in_flight: false, failure, ..call });
    }

    pub fn remove(&mut self, id: u64) -> Option<Call> {
        self.by_id.remove(&id).inspect(|call| self.by_lane[call.lane].remove(call))
    }

    fn insert(&mut self, id: u64, call: Call) {
        self.by_lane[call.lane].add(&call);
        self.by_id.insert(id, call);
    }
}
