//! One pool's line. Classes go in order of priority. Within a class, accounts share by cost and
//! weight (self-clocked fair queueing) and tenants divide their account's share. Within a flow the
//! oldest call goes first, and the line waits for it however large it is.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use ordered_float::OrderedFloat;

use crate::{CallId, Digest, Priority, Time, amounts::Amounts};

/// The share of each budget that a class leaves alone while a higher one is active.
const SPARE: f64 = 0.15;
const ACTIVE_FOR: f64 = 60.0;
/// A class that has gone unserved for this long leaves nothing spare, and goes first.
pub(crate) const STARVED_AFTER: f64 = 15.0;
/// A flow earns no credit while idle, but one whose workers are all briefly in flight is not idle.
const BUSY_FOR: f64 = 10.0;
/// In minutes of quota: enough to make up for the time that a large call held the line.
const MOST_CREDIT: f64 = 0.25;
/// Flows looked at to predict a wait. Leaving out the rest errs early, which is the safe side.
const FLOWS_COUNTED: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FlowKey {
    pub priority: Priority,
    /// A configured tenant, or else a key.
    pub account: Digest,
    pub tenant: Option<Digest>,
    pub workspace: Digest,
}

/// Sorts in the order of leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// False once its cache entry or thread is about to lapse.
    pub can_wait: bool,
    /// The id that it had when it first came.
    pub arrival: CallId,
    pub call: CallId,
}

impl Place {
    fn has_returned(&self) -> bool {
        self.arrival != self.call
    }
}

#[derive(Debug, Default)]
struct Flow {
    calls: BTreeMap<Place, Amounts>,
    weight: f64,
    /// The service it has had, on its class's clock.
    served: f64,
    backlog: Amounts,
    /// The part of the backlog that came back with a ticket.
    returned: Amounts,
    /// Turned away and expected back.
    promised: Amounts,
    tickets: usize,
    /// The earliest place among them.
    first_ticket: Option<CallId>,
    emptied: Option<Time>,
}

type Turn = (bool, OrderedFloat<f64>, Place, FlowKey);

impl Flow {
    fn turn(&self, key: FlowKey) -> Option<Turn> {
        self.calls
            .first_key_value()
            .map(|(&first, _)| (first.can_wait, OrderedFloat(self.served), first, key))
    }
}

#[derive(Debug, Default)]
struct Class {
    turns: BTreeSet<Turn>,
    clock: f64,
    flows_of_account: HashMap<Digest, u32>,
    unserved_since: Time,
    /// When a call last left. One that is put straight back has not been served.
    emptied: Time,
    last_active: Option<Time>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    classes: [Class; 3],
    flows: HashMap<FlowKey, Flow>,
    /// The number of flows at which idle ones are next dropped.
    sweep_at: usize,
}

/// Which calls count as ahead of one that joins a flow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ahead {
    /// For a call with a ticket: only those that came back before it.
    Returned,
    Queued,
    QueuedAndPromised,
}

impl Queue {
    /// Changes a flow, and keeps its class's order and counts true.
    fn change<T>(&mut self, key: FlowKey, change: impl FnOnce(&mut Flow) -> T) -> T {
        if self.flows.len() > self.sweep_at {
            self.flows.retain(|_, flow| !flow.calls.is_empty() || flow.tickets > 0);
            self.sweep_at = 2 * self.flows.len() + 1024;
        }
        let (class, flow) = (&mut self.classes[key.priority as usize], self.flows.entry(key).or_default());
        let before = flow.turn(key);
        if before.is_none() {
            let was_busy =
                flow.emptied.zip(class.last_active).is_some_and(|(then, now)| now.since(then) < BUSY_FOR);
            flow.served = flow.served.max(class.clock - if was_busy { MOST_CREDIT } else { 0.0 });
            (flow.backlog, flow.returned) = Default::default();
        }
        let result = change(flow);
        let after = flow.turn(key);
        if let Some(turn) = before {
            class.turns.remove(&turn);
        }
        class.turns.extend(after);
        if before.is_some() != after.is_some() {
            let flows = class.flows_of_account.entry(key.account).or_default();
            *flows = if after.is_some() { *flows + 1 } else { *flows - 1 };
            if *flows == 0 {
                class.flows_of_account.remove(&key.account);
            }
        }
        result
    }

    pub fn push(&mut self, now: Time, key: FlowKey, weight: f64, place: Place, cost: Amounts) {
        let class = &mut self.classes[key.priority as usize];
        class.last_active = Some(now);
        if class.turns.is_empty() && class.emptied < now {
            class.unserved_since = now;
        }
        self.change(key, |flow| {
            flow.weight = weight;
            flow.backlog += cost;
            if place.has_returned() {
                flow.returned += cost;
            }
            flow.calls.insert(place, cost);
        });
    }

    pub fn remove(&mut self, now: Time, key: FlowKey, place: Place) {
        self.classes[key.priority as usize].emptied = now;
        self.change(key, |flow| {
            let cost = flow.calls.remove(&place).unwrap_or_default();
            flow.emptied = Some(now);
            flow.backlog -= cost;
            if place.has_returned() {
                flow.returned -= cost;
            }
        });
    }

    /// Charges a flow for a call that is about to leave it, here or on another node. Less than nothing is a refund.
    pub fn serve(&mut self, now: Time, key: FlowKey, weight: f64, service: f64) {
        let (siblings, clock) = (f64::from(self.siblings(key)), self.classes[key.priority as usize].clock);
        // A flow that is served on any node is busy, and keeps its credit.
        self.flows.entry(key).or_insert_with(|| Flow { served: clock, ..Flow::default() }).emptied =
            Some(now);
        let served = self.change(key, |flow| {
            flow.served += service * siblings / weight;
            flow.served
        });
        let class = &mut self.classes[key.priority as usize];
        class.clock = served;
        (class.unserved_since, class.last_active) =
            (class.unserved_since.max(now), class.last_active.max(Some(now)));
    }

    pub fn has_class(&self, priority: Priority) -> bool {
        !self.classes[priority as usize].turns.is_empty()
    }

    fn siblings(&self, key: FlowKey) -> u32 {
        self.classes[key.priority as usize].flows_of_account.get(&key.account).copied().unwrap_or(1)
    }

    pub fn promise(&mut self, key: FlowKey, arrival: CallId, cost: Amounts) {
        self.change(key, |flow| {
            flow.first_ticket =
                flow.first_ticket.filter(|&first| flow.tickets > 0 && first < arrival).or(Some(arrival));
            (flow.promised, flow.tickets) = (flow.promised + cost, flow.tickets + 1);
        });
    }

    pub fn withdraw_promise(&mut self, key: FlowKey, cost: Amounts) {
        self.change(key, |flow| (flow.promised, flow.tickets) = (flow.promised - cost, flow.tickets - 1));
    }

    /// Whether calls that were turned away will come back to places ahead of this one.
    pub fn has_tickets_before(&self, key: FlowKey, arrival: CallId) -> bool {
        self.flows.get(&key).is_some_and(|flow| flow.tickets > 0 && flow.first_ticket < Some(arrival))
    }

    pub fn is_empty(&self) -> bool {
        self.classes.iter().all(|class| class.turns.is_empty())
    }

    /// The first call of each flow, in the order in which they should leave.
    pub fn heads(&self, now: Time) -> impl Iterator<Item = (FlowKey, CallId)> {
        let mut order = Priority::ALL;
        order.sort_by_key(|&priority| {
            let since = self.classes[priority as usize].unserved_since;
            if now.since(since) >= STARVED_AFTER { (false, since) } else { (true, Time::default()) }
        });
        let turns = order.into_iter().flat_map(|priority| &self.classes[priority as usize].turns);
        turns.map(|&(_, _, place, key)| (key, place.call))
    }

    /// The share of each budget that a call of this class leaves for higher ones.
    pub fn spare(&self, now: Time, priority: Priority) -> f64 {
        let is_active = |class: &Class| class.last_active.is_some_and(|at| now.since(at) < ACTIVE_FOR);
        if !self.classes[..priority as usize].iter().any(is_active) {
            return 0.0;
        }
        let waited = now.since(self.classes[priority as usize].unserved_since) / STARVED_AFTER;
        SPARE * (1.0 - waited * waited).max(0.0)
    }

    /// The work that will leave before a call that joins the end of a flow, in all and in its workspace.
    pub fn ahead(&self, key: FlowKey, weight: f64, cost: Amounts, counted: Ahead) -> (Amounts, Amounts) {
        let load = |flow: &Flow| match counted {
            Ahead::Returned => flow.returned,
            Ahead::Queued => flow.backlog,
            Ahead::QueuedAndPromised => flow.backlog + flow.promised,
        };
        let own = self.flows.get(&key).map(load).unwrap_or_default();
        let own_share = weight / f64::from(self.siblings(key));
        let (mut in_pool, mut in_workspace) = (own, own);
        let turns = self.classes[..=key.priority as usize].iter().flat_map(|class| &class.turns);
        for other in turns.map(|turn| turn.3).filter(|&other| other != key).take(FLOWS_COUNTED) {
            let flow = &self.flows[&other];
            let ratio = flow.weight / f64::from(self.siblings(other)) / own_share;
            let is_higher = other.priority < key.priority;
            let first = load(flow)
                .zip(own + cost, |theirs, ours| if is_higher { theirs } else { theirs.min(ours * ratio) });
            in_pool += first;
            if other.workspace == key.workspace {
                in_workspace += first;
            }
        }
        (in_pool, in_workspace)
    }
}
