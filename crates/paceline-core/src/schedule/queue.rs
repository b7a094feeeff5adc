//! One pool's line. Classes go in order of priority. Within a class, accounts share by cost and weight
//! (start-time fair queueing) and their flows divide that share. Within a flow the oldest call goes first.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use ordered_float::OrderedFloat;

use super::{backlog::Backlog, call::Call, costs::Costs};
use crate::{
    CallId, Digest, Priority, Time, amounts::Amounts, policy::STARVED_AFTER, quota::Sender, time::MINUTE,
};

/// A flow earns no credit while idle, but one whose workers are all briefly in flight is not idle.
const BUSY_FOR: Duration = Duration::from_secs(10);
/// In minutes of quota: enough to make up for the time that a large call held the line.
const MOST_CREDIT: f64 = 0.25;
/// In minutes of quota: one call at the largest tier.
const LEAST_SERVICE: f64 = 1e-4;
/// So many may wait for a moment in a class that gets all that it wants.
const FEW_CALLS: u64 = 4;
/// Flows looked at to predict a wait. Leaving out the rest errs early, which is the safe side.
const FLOWS_COUNTED: usize = 64;
/// Idle flows are dropped once there are this many more than at the last time.
const IDLE_FLOWS_KEPT: usize = 1_024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FlowKey {
    pub sender: Sender,
    /// A configured tenant, or else a key.
    pub account: Digest,
    pub tenant: Option<Digest>,
}

impl FlowKey {
    /// Equal for callers whose calls and habits predict each other's.
    pub fn callers(&self) -> Digest {
        self.account.with(self.tenant.unwrap_or_default().0).with(self.sender.priority as u64)
    }
}

/// Sorts in the order of leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// False once its cache entry, its thread or its last try is about to lapse.
    pub can_wait: bool,
    /// The id that it had when it first came.
    pub arrival: CallId,
    pub call: CallId,
}

#[derive(Debug, Default)]
struct Flow {
    calls: BTreeSet<Place>,
    weight: f64,
    /// The service that it has had, on its class's clock.
    served: f64,
    last_active: Option<Time>,
    backlog: Backlog,
    costs: Costs,
}

type Turn = (bool, OrderedFloat<f64>, Place, FlowKey);

impl Flow {
    fn was_busy(&self, now: Time) -> bool {
        self.last_active.is_some_and(|then| now.since(then) < BUSY_FOR)
    }

    fn turn(&self, key: FlowKey) -> Option<Turn> {
        self.calls.first().map(|&first| (first.can_wait, OrderedFloat(self.served), first, key))
    }
}

#[derive(Debug, Default)]
struct Class {
    turns: BTreeSet<Turn>,
    clock: f64,
    last_service: f64,
    flows_of_account: BTreeMap<Digest, u32>,
    /// Both matter only while it has calls waiting.
    waiting_since: Time,
    unserved_since: Time,
    last_active: Option<Time>,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    classes: [Class; 3],
    flows: HashMap<FlowKey, Flow>,
    /// The number of flows at which idle ones are next dropped.
    sweep_at: usize,
}

impl Queue {
    /// Changes a flow, and keeps its class's order and counts true.
    fn change<T>(&mut self, now: Time, key: FlowKey, change: impl FnOnce(&mut Flow) -> T) -> T {
        if self.flows.len() > self.sweep_at {
            self.flows.retain(|_, flow| !flow.calls.is_empty());
            self.sweep_at = 2 * self.flows.len() + IDLE_FLOWS_KEPT;
        }
        let class = &mut self.classes[key.sender.priority as usize];
        let flow = self.flows.entry(key).or_default();
        let before = flow.turn(key);
        if before.is_none() {
            // An account's flows start one turn apart, or all of them would come before any other account's second.
            let siblings = class.flows_of_account.get(&key.account).copied().unwrap_or(0);
            let start = class.clock + f64::from(siblings) * class.last_service.max(LEAST_SERVICE);
            flow.served = flow.served.max(if flow.was_busy(now) { class.clock - MOST_CREDIT } else { start });
        }
        if class.turns.is_empty() {
            class.waiting_since = now;
            class.unserved_since = now;
        }
        let result = change(flow);
        let after = flow.turn(key);
        flow.last_active = Some(now);
        class.last_active = class.last_active.max(Some(now));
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

    pub fn arrive(&mut self, now: Time, key: FlowKey, position: u64) {
        self.change(now, key, |flow| {
            flow.backlog.forget_overdue(now);
            // After a pause, this may be another job, whose calls are nothing like the last one's.
            if flow.backlog.is_empty() && !flow.was_busy(now) {
                flow.costs = Costs::starting_at(position);
            }
            flow.backlog.add(position);
        });
    }

    pub fn adopt(&mut self, now: Time, call: &Call, is_in_flight: bool) {
        self.change(now, call.standing.flow, |flow| {
            flow.costs.expect(call.expected_input, None);
            if !is_in_flight {
                flow.backlog.add(call.position);
            }
        });
    }

    pub fn change_backlog(&mut self, now: Time, key: FlowKey, change: impl FnOnce(&mut Backlog)) {
        if let Some(flow) = self.flows.get_mut(&key) {
            change(&mut flow.backlog);
            flow.backlog.forget_overdue(now);
        }
    }

    pub fn push(&mut self, now: Time, key: FlowKey, weight: f64, place: Place) {
        self.change(now, key, |flow| {
            flow.weight = weight;
            flow.calls.insert(place);
        });
    }

    pub fn remove(&mut self, now: Time, key: FlowKey, place: Place) {
        self.change(now, key, |flow| flow.calls.remove(&place));
    }

    /// Charges a flow for a call that leaves it, here or on another node. Less than nothing is a refund.
    pub fn serve(&mut self, now: Time, key: FlowKey, weight: f64, service: f64) {
        let charge = service * f64::from(self.siblings(key)) / weight;
        let started = self.change(now, key, |flow| {
            let started = flow.served;
            flow.served += charge;
            started
        });
        let class = &mut self.classes[key.sender.priority as usize];
        class.last_service = service;
        let least_waiting = class.turns.first().map_or(started, |turn| turn.1.0);
        class.clock = class.clock.max(started.min(least_waiting));
        class.unserved_since = class.unserved_since.max(now);
    }

    /// For a flow whose turn has come. Those before it are held by limits of their own, which earns them no credit:
    /// the clock would stand still, and a newcomer would then take everything until it had caught up.
    pub fn pass_held_flows(&mut self, now: Time, key: FlowKey) {
        let Some(own @ (_, served, ..)) = self.flows.get(&key).and_then(|flow| flow.turn(key)) else {
            return;
        };
        let before = self.classes[key.sender.priority as usize].turns.range(..own);
        let held: Vec<_> = before.filter(|turn| turn.1 < served).map(|turn| turn.3).collect();
        for other in held {
            self.change(now, other, |flow| flow.served = served.0);
        }
    }

    pub fn learn_cost(&mut self, call: &Call, spent: Amounts) {
        if let Some(flow) = self.flows.get_mut(&call.standing.flow) {
            flow.costs.learn(call, spent);
        }
    }

    pub fn expect_cost(&mut self, key: FlowKey, input: f64, output: Option<f64>) {
        if let Some(flow) = self.flows.get_mut(&key) {
            flow.costs.expect(input, output);
        }
    }

    pub fn typical_cost(&self, key: FlowKey) -> Amounts {
        self.flows.get(&key).map(|flow| flow.costs.typical()).unwrap_or_default()
    }

    pub fn len_of(&self, key: FlowKey) -> usize {
        self.flows.get(&key).map_or(0, |flow| flow.calls.len())
    }

    /// The flow's calls that came before `position` and have not left, those that are away included.
    pub fn calls_before(&self, key: FlowKey, position: u64) -> u64 {
        self.flows.get(&key).map_or(0, |flow| flow.backlog.calls_before(position))
    }

    pub fn has_class(&self, priority: Priority) -> bool {
        !self.classes[priority as usize].turns.is_empty()
    }

    pub fn has_account(&self, account: Digest) -> bool {
        self.classes.iter().any(|class| class.flows_of_account.contains_key(&account))
    }

    fn siblings(&self, key: FlowKey) -> u32 {
        self.classes[key.sender.priority as usize].flows_of_account.get(&key.account).copied().unwrap_or(1)
    }

    pub fn is_empty(&self) -> bool {
        self.classes.iter().all(|class| class.turns.is_empty())
    }

    /// Whether a class above this one has had calls in the last minute.
    pub fn has_active_class_above(&self, now: Time, priority: Priority) -> bool {
        let is_active = |class: &Class| class.last_active.is_some_and(|at| now.since(at) < MINUTE);
        self.classes[..priority as usize].iter().any(is_active)
    }

    pub fn has_line_above(&self, priority: Priority) -> bool {
        let turns = self.classes[..priority as usize].iter().flat_map(|class| &class.turns);
        turns.take(FLOWS_COUNTED).map(|turn| self.calls_before(turn.3, u64::MAX)).sum::<u64>() > FEW_CALLS
    }

    pub fn is_starved(&self, now: Time, priority: Priority) -> bool {
        let is_backed_up =
            |class: &Class| !class.turns.is_empty() && now.since(class.waiting_since) >= STARVED_AFTER;
        now.since(self.classes[priority as usize].unserved_since) >= STARVED_AFTER
            && self.classes[..priority as usize].iter().any(is_backed_up)
    }

    /// The first call of each flow, in the order in which they should leave.
    pub fn heads(&self, now: Time) -> impl Iterator<Item = (FlowKey, CallId)> {
        let mut order = Priority::ALL;
        order.sort_by_key(|&priority| !self.is_starved(now, priority));
        let turns = order.into_iter().flat_map(|priority| &self.classes[priority as usize].turns);
        turns.map(|&(_, _, place, key)| (key, place.call))
    }

    /// The first calls of a class and its newest, flow by flow.
    pub fn ends_of(&self, priority: Priority, most: usize) -> impl Iterator<Item = (FlowKey, CallId)> {
        let flows = self.classes[priority as usize].turns.iter().map(|turn| turn.3);
        let calls_of = move |key| {
            let calls = &self.flows[&key].calls;
            let newest = calls.iter().rev().take(calls.len().saturating_sub(most / 2).min(most / 4));
            calls.iter().take(most / 2).chain(newest).map(move |place| (key, place.call))
        };
        flows.flat_map(calls_of).take(most)
    }

    /// The work that will leave while a flow sends `own`: in all, and in its workspace.
    pub fn work_during(
        &self,
        key: FlowKey,
        weight: f64,
        own: Amounts,
        counts_away: bool,
        is_left_out: impl Fn(FlowKey) -> bool,
    ) -> (Amounts, Amounts) {
        let own_share = weight / f64::from(self.siblings(key));
        let mut in_pool = own;
        let mut in_workspace = own;
        let turns = self.classes[..=key.sender.priority as usize].iter().flat_map(|class| &class.turns);
        for other in
            turns.map(|turn| turn.3).filter(|&other| other != key && !is_left_out(other)).take(FLOWS_COUNTED)
        {
            let flow = &self.flows[&other];
            let calls =
                if counts_away { flow.backlog.calls_before(u64::MAX) } else { flow.calls.len() as u64 };
            let mut work = flow.costs.typical().scaled(calls as f64);
            if other.sender.priority == key.sender.priority {
                let ratio = flow.weight / f64::from(self.siblings(other)) / own_share;
                work = work.zip(own.scaled(ratio), f64::min);
            }
            in_pool += work;
            if other.sender.workspace == key.sender.workspace {
                in_workspace += work;
            }
        }
        (in_pool, in_workspace)
    }
}
