//! What every part of a run shares: the clock, the events to come, the dice and the report.

use std::{collections::BTreeMap, fmt, time::Duration};

use fastrand::Rng;
use paceline_core::CallId;
use paceline_emulator::{Accepted, Gauges, Refused};

use crate::{
    Job, Lane, Setup,
    report::{Fate, Report},
};

const LONGEST_CALL: Duration = Duration::from_hours(1);

/// A job in a worker's hands.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub lane: usize,
    pub job: usize,
    pub began: Duration,
    pub sent: Duration,
    pub retry: u32,
    /// Its worker has gone on to the next job.
    pub is_replaced: bool,
    /// The gateway, and its name for the call.
    pub paced: Option<(usize, CallId)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Departure {
    TimedOut,
    Killed,
}

pub(super) enum Event {
    /// The SDK makes an attempt.
    Attempt(Task),
    PoolTimeout(usize),
    /// The caller closes its connection.
    HangUp(Task, Departure),
    /// A program is killed.
    Leave(usize),
    ServeLine,
    Send(Task),
    Arrive(Task),
    HeadLeaves(Task, Accepted),
    Head(Task, Accepted, Option<Gauges>),
    Progress(Task, u64),
    EndLeaves(Task, Accepted),
    End(Task, Accepted),
    Refused(Task, Box<Refused>),
    Death(usize),
}

impl Event {
    /// The attempt whose end makes this event void.
    pub fn attempt_in_progress(&self) -> Option<Task> {
        match *self {
            Self::HangUp(task, _)
            | Self::Send(task)
            | Self::Arrive(task)
            | Self::HeadLeaves(task, _)
            | Self::Head(task, ..)
            | Self::Progress(task, _)
            | Self::EndLeaves(task, _)
            | Self::End(task, _)
            | Self::Refused(task, _) => Some(task),
            Self::Attempt(_) | Self::ServeLine | Self::PoolTimeout(_) | Self::Leave(_) | Self::Death(_) => {
                None
            }
        }
    }
}

/// An event's time, and a serial number that orders those of one time.
pub(super) type Slot = (Duration, u64);

pub(super) struct World<'a> {
    pub setup: &'a Setup,
    pub now: Duration,
    pub random: Rng,
    pub report: Report,
    /// Boxed, since the tree moves its values.
    agenda: BTreeMap<Slot, Box<Event>>,
    scheduled: u64,
}

impl<'a> World<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        let fates = setup.lanes.iter().map(|lane| vec![Fate::default(); lane.jobs.len()]).collect();
        Self {
            setup,
            now: setup.start,
            random: Rng::with_seed(!setup.api.seed),
            report: Report { calls: setup.jobs().count(), fates, ..Report::default() },
            agenda: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn at(&mut self, time: Duration, event: Event) -> Slot {
        self.scheduled += 1;
        let slot = (time.max(self.now), self.scheduled);
        self.agenda.insert(slot, Box::new(event));
        slot
    }

    pub fn after_start(&mut self, seconds: f64, event: Event) {
        self.at(self.setup.start + Duration::from_secs_f64(seconds), event);
    }

    pub fn over_network(&mut self, event: Event) {
        let network = self.setup.network;
        let latency = Duration::from_secs_f64(network.delay + network.jitter * self.random.f64());
        self.at(self.now + latency, event);
    }

    pub fn cancel(&mut self, slot: Slot) {
        self.agenda.remove(&slot);
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.agenda.first_key_value().map(|(&(at, _), _)| at)
    }

    /// Moves the clock to it.
    pub fn next_event(&mut self) -> Option<Event> {
        let ((at, _), event) = self.agenda.pop_first()?;
        self.now = at;
        Some(*event)
    }

    pub fn has_attempts_in_progress(&self) -> bool {
        let mut coming = self.agenda.iter().take_while(|((at, _), _)| *at < self.now + LONGEST_CALL);
        coming.any(|(_, event)| event.attempt_in_progress().is_some())
    }

    pub fn lane(&self, task: Task) -> &'a Lane {
        &self.setup.lanes[task.lane]
    }

    pub fn job(&self, task: Task) -> &'a Job {
        &self.lane(task).jobs[task.job]
    }

    pub fn fate(&mut self, task: Task) -> &mut Fate {
        &mut self.report.fates[task.lane][task.job]
    }

    pub fn elapsed(&self) -> f64 {
        (self.now - self.setup.start).as_secs_f64()
    }

    pub fn log(&mut self, task: Task, what: fmt::Arguments) {
        if self.setup.keeps_timeline {
            self.report.timeline.push((self.elapsed(), format!("call {}.{} {what}", task.lane, task.job)));
        }
    }
}
