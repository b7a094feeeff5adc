//! A pool's calls in flight, and the sums over them that each admission needs.

use std::{collections::BTreeMap, time::Duration};

use super::flight::{Flight, Load};
use crate::{
    CallId, Digest, Priority, Time,
    amounts::{Amounts, FadingSum},
    estimate::Estimator,
    quota::Sender,
    time::MINUTE,
};

/// The time between charges. Each takes a pass over the calls in flight.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
struct Loads {
    all: Load,
    interactive: Load,
}

impl Loads {
    fn add(&mut self, flight: &Flight, sign: f64) {
        self.all.add(&flight.load, sign);
        if flight.candidate.sender.priority == Priority::Interactive {
            self.interactive.add(&flight.load, sign);
        }
    }

    /// Lower classes leave room for a person's call, so it need not allow for their output.
    fn seen_by(&self, priority: Priority) -> Load {
        match priority {
            Priority::Interactive => self.interactive,
            _ => self.all,
        }
    }
}

#[derive(Debug, Default)]
struct RecentUse {
    requests: FadingSum<30>,
    input: FadingSum<30>,
    output: FadingSum<30>,
}

impl RecentUse {
    fn per_minute(&self, now: Time) -> Amounts {
        let per_minute = |sum: &FadingSum<30>| sum.rate(now).over(MINUTE);
        Amounts {
            requests: per_minute(&self.requests),
            input: per_minute(&self.input),
            output: per_minute(&self.output),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Flights {
    /// Boxed, since the tree moves its values.
    flights: BTreeMap<CallId, Box<Flight>>,
    local: usize,
    in_pool: Loads,
    by_workspace: BTreeMap<Digest, Loads>,
    use_by_class: [RecentUse; 3],
    accrued: Time,
}

impl Flights {
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    pub fn local(&self) -> usize {
        self.local
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flight> {
        self.flights.values().map(Box::as_ref)
    }

    /// Their loads must be left as they are.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Flight> {
        self.flights.values_mut().map(Box::as_mut)
    }

    pub fn get(&self, id: CallId) -> Option<&Flight> {
        self.flights.get(&id).map(Box::as_ref)
    }

    /// Its load must be left as it is.
    pub fn get_mut(&mut self, id: CallId) -> Option<&mut Flight> {
        self.flights.get_mut(&id).map(Box::as_mut)
    }

    pub fn load_in_pool(&self, sender: Sender) -> Load {
        self.in_pool.seen_by(sender.priority)
    }

    pub fn load_in_workspace(&self, sender: Sender) -> Load {
        self.by_workspace
            .get(&sender.workspace)
            .map(|loads| loads.seen_by(sender.priority))
            .unwrap_or_default()
    }

    /// What the classes above have lately used in a minute.
    pub fn use_above(&self, now: Time, priority: Priority) -> Amounts {
        let higher = &self.use_by_class[..priority as usize];
        higher.iter().fold(Amounts::default(), |sum, used| sum + used.per_minute(now))
    }

    pub fn count_accepted(&mut self, now: Time, priority: Priority, input: f64) {
        let used = &mut self.use_by_class[priority as usize];
        used.requests.add(now, 1.0);
        used.input.add(now, input);
    }

    pub fn insert(&mut self, flight: Box<Flight>) {
        self.count(&flight, 1.0);
        self.local += usize::from(flight.candidate.is_local);
        self.flights.insert(flight.reservation.call, flight);
    }

    pub fn remove(&mut self, id: CallId) -> Option<Box<Flight>> {
        let flight = self.flights.remove(&id)?;
        self.count(&flight, -1.0);
        self.local -= usize::from(flight.candidate.is_local);
        Some(flight)
    }

    fn count(&mut self, flight: &Flight, sign: f64) {
        self.in_pool.add(flight, sign);
        self.by_workspace.entry(flight.candidate.sender.workspace).or_default().add(flight, sign);
    }

    /// When a tick has passed: the time of the last one, and each sender's output since.
    pub fn accrue(&mut self, now: Time, estimator: &mut Estimator) -> Option<(Time, BTreeMap<Sender, f64>)> {
        if now.since(self.accrued) < TICK {
            return None;
        }
        let mut by_sender = BTreeMap::<Sender, f64>::new();
        let mut by_kind = BTreeMap::<Digest, f64>::new();
        self.in_pool = Loads::default();
        self.by_workspace.clear();
        for flight in self.flights.values_mut() {
            let plan = estimator.output(&flight.candidate.request, flight.candidate.is_cautious);
            let produced = flight.accrue(now, plan, &estimator.pace);
            if flight.deposit.is_none() {
                *by_sender.entry(flight.candidate.sender).or_default() += produced;
            }
            *by_kind.entry(flight.candidate.request.kind).or_default() += produced;
            self.in_pool.add(flight, 1.0);
            self.by_workspace.entry(flight.candidate.sender.workspace).or_default().add(flight, 1.0);
        }
        for (kind, produced) in by_kind {
            estimator.count_unfinished(kind, 0.0, produced);
        }
        for (sender, &produced) in &by_sender {
            self.use_by_class[sender.priority as usize].output.add(now, produced);
        }
        Some((std::mem::replace(&mut self.accrued, now), by_sender))
    }
}
