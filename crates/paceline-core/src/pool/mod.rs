//! One organization's calls to one pool of models, from arrival to outcome.

mod admission;
mod claims;
mod flights;
mod holdups;
mod limits;
mod outage;
mod overload;
mod records;
mod refusals;
mod replies;
mod turns;

use std::{
    collections::{BTreeSet, VecDeque},
    mem::{Discriminant, discriminant},
    sync::Arc,
};

use admission::Ahead;
use flights::{Flight, Flights, Load};
use foldhash::HashMap;
use holdups::{Holdups, Totals};
use limits::Limits;
use outage::Uses;
use turns::Turns;

use crate::{
    Action, CallId, Caller, Cause, Digest, Dimension, Notice, Policy, Priority, Request, Time, Verdict,
    amounts::Amounts,
    fleet::{Fleet, Link},
    hidden::{Concurrency, Slot},
    ledger::Stamp,
    pricing::Pricing,
    queue::{FlowKey, Place, Queue},
    retry_budget::RetryBudget,
    tickets::Tickets,
};

/// What all pools share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub policy: Policy,
    pub random: fastrand::Rng,
    pub actions: VecDeque<Action>,
    pub stamps: u64,
    pub waiting_calls: usize,
    pub waiting_bytes: u64,
    pub is_draining: bool,
    pub fleet: Option<Fleet>,
    /// The fleet's log is being read, so nothing is decided yet.
    pub is_replaying: bool,
    /// The other nodes, while the store is away.
    pub nodes_when_lost: Vec<u64>,
}

impl Shared {
    fn linked_fleet(&mut self) -> Option<&mut Fleet> {
        self.fleet.as_mut().filter(|fleet| fleet.link != Link::Lost)
    }
}

pub(crate) struct Context<'a> {
    pub now: Time,
    pub shared: &'a mut Shared,
    pub organization: Digest,
    /// Of the pool's organization.
    pub concurrency: &'a mut Concurrency,
}

impl Context<'_> {
    fn stamp(&mut self, at: Time) -> Stamp {
        self.shared.stamps += 1;
        Stamp { order: self.shared.stamps, at }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    /// In flight, or between two states.
    #[default]
    Out,
    Queued,
    /// Waiting until another call has written a prefix that it shares.
    Parked {
        writer: CallId,
    },
    /// Waiting for the fleet's log to confirm it. `since` is the turn that it used.
    Claiming {
        flight: u64,
        since: Option<u64>,
    },
    /// Waiting to be retried. `since` is when its first backoff for this attempt ended.
    BackingOff {
        since: Time,
    },
}

#[derive(Debug)]
pub(crate) struct Call {
    pub caller: Caller,
    pub flow: FlowKey,
    pub weight: f64,
    /// It goes at once, and its errors are the caller's to handle.
    pub passes_through: bool,
    /// Set if it is this other node's. It is then here only while in flight.
    pub peer: Option<u64>,
    pub attempts: u32,
    request: Request,
    bytes: u64,
    arrived: Time,
    /// Its arrival, or its last refusal.
    waiting_since: Time,
    holdups_then: Totals,
    place: Place,
    /// When its turn was expected, if it came back with a ticket.
    due: Time,
    latest_start: Time,
    /// As the queue counts it.
    cost: Amounts,
    claimed_load: Load,
    /// When its first attempt left.
    first_sent: Option<Time>,
    last_refusal: Option<Cause>,
    state: State,
    timer: Option<Time>,
}

impl Call {
    pub fn new(now: Time, id: CallId, caller: Caller, request: Request, bytes: u64) -> Self {
        Self {
            caller,
            flow: FlowKey::default(),
            weight: 1.0,
            passes_through: false,
            request,
            bytes,
            arrived: now,
            waiting_since: now,
            holdups_then: Totals::default(),
            place: Place { can_wait: true, arrival: id, call: id },
            due: now,
            latest_start: now,
            cost: Amounts::default(),
            attempts: 0,
            peer: None,
            claimed_load: Load::default(),
            first_sent: None,
            last_refusal: None,
            state: State::Out,
            timer: None,
        }
    }

    pub fn id(&self) -> CallId {
        self.place.call
    }

    pub fn request(&self) -> &Request {
        &self.request
    }
}

/// A call on its way from one pool to another.
pub(crate) struct Migrant {
    pub call: Call,
    flight: Option<Flight>,
    backoff: Option<(State, Time)>,
}

#[derive(Debug)]
pub(crate) struct Pool {
    name: Arc<str>,
    limits: Limits,
    pricing: Pricing,

    calls: HashMap<CallId, Call>,
    queue: Queue,
    /// Writer, then the call that waits for it.
    parked: BTreeSet<(CallId, CallId)>,
    flights: Flights,
    tickets: Tickets,
    retry_budget: RetryBudget,
    timers: BTreeSet<(Time, CallId)>,
    /// When to look at the head of the line again.
    line_wake: Option<Time>,
    /// When to price the whole line afresh.
    review_at: Option<Time>,
    /// Seconds by which the end of the line's wait may be wrong, as of the last review and since.
    doubt: (f64, f64),
    /// Since when a caller's connections may all have been waiting here.
    crowded_since: Option<Time>,
    holdups: Holdups,
    /// A refusal that no wait cures, and when; until a later call is accepted.
    stopped_by: Option<(Cause, Time)>,
    smooth_until: Time,
    /// Until when the next call of this class or a lower one keeps its distance from the last.
    gap: (Time, Priority),
    /// The cost of about the last 200 calls.
    served_lately: Amounts,
    pub wants_slot: bool,
    /// The calls whose claims are on their way.
    claimed: Ahead,
    turns: Turns,
    peers_flights: usize,
    /// When calls that were refused a slot had left, until the log has shown what else was running.
    refused_slots: Vec<(Time, Slot)>,
    uses: Uses,
    next_lesson: Time,
    quiet_until: HashMap<(Discriminant<Notice>, Option<Cause>), Time>,
}

impl Pool {
    pub fn new(now: Time, name: Arc<str>, policy: &Policy) -> Self {
        Self {
            limits: Limits::new(now, policy.ceilings_of(&name)),
            name,
            pricing: Pricing::default(),

            calls: HashMap::default(),
            queue: Queue::default(),
            parked: BTreeSet::new(),
            flights: Flights::default(),
            tickets: Tickets::default(),
            retry_budget: RetryBudget::new(now),
            timers: BTreeSet::new(),
            line_wake: None,
            review_at: None,
            doubt: (0.0, 0.0),
            crowded_since: None,
            holdups: Holdups::default(),
            stopped_by: None,

            smooth_until: now,
            gap: Default::default(),
            served_lately: Amounts::default(),
            wants_slot: false,
            claimed: Ahead::default(),
            turns: Turns::default(),
            peers_flights: 0,
            refused_slots: Vec::new(),
            uses: Uses::default(),
            next_lesson: now,
            quiet_until: HashMap::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn own_flights(&self) -> usize {
        self.flights.len() - self.peers_flights
    }

    pub fn caller(&self, id: CallId) -> Option<Caller> {
        self.calls.get(&id).map(|call| call.caller)
    }

    /// Requests, input and output per minute, as far as the API has stated them.
    pub fn stated_limits(&self) -> [Option<u64>; 3] {
        std::array::from_fn(|index| self.limits.stated(Dimension::ALL[index]).map(|limit| limit as u64))
    }

    pub fn recall(&mut self, now: Time, limits: [Option<u64>; 3]) {
        self.limits.recall(now, limits);
    }

    /// Does all that is due, and says when to come back.
    pub fn run(&mut self, cx: &mut Context) -> Option<Time> {
        self.accrue(cx);
        self.review(cx);
        while let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= cx.now) {
            self.on_timer(cx, id);
        }
        self.dispatch(cx);
        self.show_lines(cx);
        for notice in std::mem::take(&mut self.limits.notices) {
            self.say(cx, notice);
        }
        let for_news = self.refused_slots.first().map(|_| cx.now.after(1.0));
        [self.timers.first().map(|timer| timer.0), self.line_wake, self.review_at, for_news]
            .into_iter()
            .flatten()
            .min()
    }

    fn call(&mut self, id: CallId) -> &mut Call {
        self.calls.get_mut(&id).expect("the queue, the timers and the flights name only live calls")
    }

    /// The one way in and out of the queue, the parked calls and the timers.
    fn set_state(&mut self, cx: &mut Context, id: CallId, state: State, timer: Option<Time>) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        match call.state {
            State::Queued => self.queue.remove(cx.now, call.flow, call.place),
            State::Parked { writer } => _ = self.parked.remove(&(writer, id)),
            State::Claiming { .. } => self.claimed.add(call.cost, &call.claimed_load, -1.0),
            State::Out | State::BackingOff { .. } => {}
        }
        match state {
            State::Queued => self.queue.push(cx.now, call.flow, call.weight, call.place, call.cost),
            State::Parked { writer } => _ = self.parked.insert((writer, id)),
            State::Claiming { .. } => self.claimed.add(call.cost, &call.claimed_load, 1.0),
            State::Out | State::BackingOff { .. } => {}
        }
        let shared = &mut *cx.shared;
        if call.state != State::Out {
            (shared.waiting_calls, shared.waiting_bytes) =
                (shared.waiting_calls - 1, shared.waiting_bytes - call.bytes);
        }
        if state != State::Out {
            (shared.waiting_calls, shared.waiting_bytes) =
                (shared.waiting_calls + 1, shared.waiting_bytes + call.bytes);
        }
        if let Some(old) = std::mem::replace(&mut call.timer, timer) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(timer.map(|at| (at, id)));
        call.state = state;
    }

    fn forget(&mut self, cx: &mut Context, id: CallId) -> Option<Call> {
        self.set_state(cx, id, State::Out, None);
        self.calls.remove(&id)
    }

    fn conclude(&mut self, cx: &mut Context, id: CallId, verdict: Verdict) {
        self.forget(cx, id);
        cx.shared.actions.push_back(Action::Decide(id, verdict));
    }

    /// In order of arrival.
    fn call_ids(&self, matches: impl Fn(&Call) -> bool) -> Vec<CallId> {
        let mut places: Vec<_> =
            self.calls.values().filter(|call| matches(call)).map(|call| call.place).collect();
        places.sort_unstable();
        places.into_iter().map(|place| place.call).collect()
    }

    /// Gives up the matching calls, once a reply has shown that they belong elsewhere.
    pub fn emigrate(&mut self, cx: &mut Context, matches: impl Fn(&Caller) -> bool) -> Vec<Migrant> {
        let mut migrants = Vec::new();
        // Those in flight go last, since their landing would wake the calls parked behind them.
        let mut ids = self.call_ids(|call| matches(&call.caller));
        ids.sort_by_key(|id| self.calls[id].state == State::Out);
        for id in ids {
            let Call { state, timer, .. } = *self.call(id);
            let backoff =
                timer.filter(|_| matches!(state, State::BackingOff { .. })).map(|until| (state, until));
            let flight = self.land(cx, id, Some(Amounts::default()));
            migrants.extend(self.forget(cx, id).map(|call| Migrant { call, flight, backoff }));
        }
        migrants.sort_by_key(|migrant| migrant.flight.is_none());
        migrants
    }

    pub fn immigrate(&mut self, cx: &mut Context, Migrant { mut call, flight, backoff }: Migrant) {
        call.holdups_then = self.holdups.totals(cx.now);
        let (id, workspace) = (call.place.call, call.flow.workspace);
        self.calls.insert(id, call);
        match (flight, backoff) {
            (Some(flight), _) => self.take_off(cx, id, Flight { workspace, ..flight }, false),
            (None, Some((state, until))) => self.set_state(cx, id, state, Some(until)),
            (None, None) => self.enqueue(cx, id),
        }
    }

    /// A replay may have left calls in line, or something to say.
    pub fn needs_run(&self) -> bool {
        self.calls.len() > self.flights.len() || self.turns.has_shown_lines || !self.limits.notices.is_empty()
    }

    /// Passes a notice on, unless its like was said a moment ago.
    fn say(&mut self, cx: &mut Context, notice: Notice) {
        let (subject, quiet_for) = match notice {
            Notice::Limit { .. } | Notice::Bursts { .. } | Notice::Concurrency(_) => (None, 0.0),
            Notice::Refused { cause, .. } => (Some(cause), 1.0),
            Notice::Holding(cause) => (Some(cause), 60.0),
            Notice::Outside { dimension, .. } => (Some(dimension.into()), 300.0),
            Notice::TurningAway(_) | Notice::AwaitingCache | Notice::RetriesSpent | Notice::Ramp { .. } => {
                (None, 60.0)
            }
        };
        let quiet_until = self.quiet_until.entry((discriminant(&notice), subject)).or_default();
        if *quiet_until <= cx.now {
            *quiet_until = cx.now.after(quiet_for);
            cx.shared.actions.push_back(Action::Notify(self.name.clone(), notice));
        }
    }
}

/// Tells identical calls from one key from all others.
fn fingerprint(call: &Call) -> Digest {
    let prompt = call.request.prompt.prefixes.last().map_or(0, |whole| whole.digest.0);
    Digest(prompt ^ call.request.kind.0.rotate_left(21) ^ call.caller.key.0.rotate_left(42) ^ call.bytes)
}
