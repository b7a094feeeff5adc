//! The event loop. It joins the programs and their SDKs (`callers`), the sender (`gateway` or `oracle`), and the
//! network and the API (`exchange`).

mod callers;
mod exchange;
mod gateway;
mod oracle;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    time::Duration,
};

use fastrand::Rng;
use paceline_core::{CallId, Head};
use paceline_emulator::{Accepted, Api, Limits, Refused};

use self::callers::{Departure, Program};
use crate::{
    Job, Lane, Sender, Setup,
    baselines::FixedPacer,
    nodes::Nodes,
    reading::Reader,
    report::{Fate, Report},
};

/// A pacer that asks to be woken this often with no time passing will never stop.
const MOST_WAKES_AT_ONCE: u32 = 1_000_000;
const WAKING_UP: Duration = Duration::from_secs(15);
const LONGEST_CALL: Duration = Duration::from_hours(1);

/// A job in a worker's hands.
#[derive(Clone, Copy)]
struct Task {
    lane: usize,
    job: usize,
    began: Duration,
    sent: Duration,
    retry: u32,
    /// Its worker has gone on to the next job.
    is_replaced: bool,
    /// The gateway, and its name for the call.
    paced: Option<(usize, CallId)>,
}

enum Event {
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
    Head(Task, Accepted, Box<Head>),
    Progress(Task, u64),
    EndLeaves(Task, Accepted),
    End(Task, Accepted),
    Refused(Task, Box<Refused>),
    ChangeLimits(Limits),
    Death(usize),
}

/// An event's time, and a serial number that orders those of one time.
type Slot = (Duration, u64);

struct Engine<'a> {
    setup: &'a Setup,
    sender: Sender,
    now: Duration,
    agenda: BTreeMap<Slot, Event>,
    scheduled: u64,
    random: Rng,
    api: Api,
    nodes: Nodes<'a>,
    fixed: FixedPacer,
    reader: Reader,
    programs: Vec<Program>,
    /// With the `retry-after` of the last refusal.
    waiting: BTreeMap<(usize, CallId), (Task, Option<Duration>)>,
    /// The oracle's.
    line: VecDeque<Task>,
    late_calls: usize,
    report: Report,
}

/// Panics on API settings that the emulator rejects, and on a pacer that never lets time pass.
pub fn simulate(setup: &Setup, sender: Sender) -> Report {
    let fates = setup.lanes.iter().map(|lane| vec![Fate::default(); lane.jobs.len()]).collect();
    let mut engine = Engine {
        setup,
        sender,
        now: setup.start,
        agenda: BTreeMap::new(),
        scheduled: 0,
        random: Rng::with_seed(!setup.api.seed),
        api: Api::new(setup.api.clone()).expect("valid API settings"),
        nodes: Nodes::new(setup),
        fixed: FixedPacer::new(setup),
        reader: Reader::new(&setup.api),
        programs: setup.lanes.iter().map(Program::new).collect(),
        waiting: BTreeMap::new(),
        line: VecDeque::new(),
        late_calls: 0,
        report: Report { calls: setup.jobs().count(), fates, ..Report::default() },
    };
    for &(after, limits) in &setup.limit_changes {
        engine.after_start(after, Event::ChangeLimits(limits));
    }
    if let Some((node, after)) = setup.fleet.death {
        engine.after_start(after, Event::Death(node));
    }
    for (index, lane) in setup.lanes.iter().enumerate() {
        (0..lane.workers.min(lane.jobs.len())).for_each(|_| engine.take_job(index));
        if let Some(after) = lane.leaves_at {
            engine.after_start(after, Event::Leave(index));
        }
    }
    engine.run();
    Report { api: engine.api.stats(), round_trips: engine.nodes.round_trips, ..engine.report }
}

impl<'a> Engine<'a> {
    fn run(&mut self) {
        let mut wakes_at_once = 0;
        while !self.is_over() {
            let next_event = self.agenda.first_key_value().map(|(key, _)| key.0);
            let wake = self.nodes.next_wake().filter(|&wake| next_event.is_none_or(|event| wake < event));
            if let Some(wake) = wake {
                wakes_at_once = if wake > self.now { 0 } else { wakes_at_once + 1 };
                assert!(wakes_at_once < MOST_WAKES_AT_ONCE, "the pacer spins at {:.3} s", self.elapsed());
                self.now = self.now.max(wake).max(self.end_of_lull().unwrap_or_default());
                self.nodes.on_time(self.now);
            } else if let Some(((at, _), event)) = self.agenda.pop_first() {
                self.now = at;
                self.handle(event);
            } else {
                return;
            }
            while let Some((node, action)) = self.nodes.actions.pop_front() {
                self.carry_out(node, action);
            }
        }
    }

    fn is_over(&self) -> bool {
        let is_done = self.agenda.is_empty() && self.waiting.is_empty();
        let is_too_late = self.setup.lateness_limit.is_some_and(|limit| self.late_calls > limit.most_calls);
        is_done || is_too_late || self.elapsed() >= self.setup.time_limit
    }

    /// Through a long time with no calls, a fleet's heartbeats would be all the work. They start again in time for
    /// the nodes to find each other.
    fn end_of_lull(&self) -> Option<Duration> {
        let (&(next, _), _) = self.agenda.first_key_value().filter(|_| self.waiting.is_empty())?;
        let is_long = self.setup.fleet.round_trip.is_some() && next > self.now + 2 * WAKING_UP;
        let coming = self.agenda.iter().take_while(|((at, _), _)| *at < self.now + LONGEST_CALL);
        let is_idle = || coming.into_iter().all(|(_, event)| event.attempt_in_progress().is_none());
        (is_long && is_idle()).then(|| next - WAKING_UP)
    }

    fn handle(&mut self, event: Event) {
        if event.attempt_in_progress().is_some_and(|task| !self.is_connected(task)) {
            return;
        }
        match event {
            Event::Attempt(task) => self.attempt(task),
            Event::PoolTimeout(lane) => self.time_out_in_pool(lane),
            Event::HangUp(task, departure) => self.hang_up(task, departure),
            Event::Leave(lane) => self.leave(lane),
            Event::ServeLine => self.serve_line(),
            Event::Send(task) => self.send(task, None),
            Event::Arrive(task) => self.arrive(task),
            Event::HeadLeaves(task, accepted) => self.send_head(task, accepted),
            Event::Head(task, accepted, head) => self.on_head(task, accepted, &head),
            Event::Progress(task, tokens) => {
                self.tell(task, |pacer, now, id| pacer.on_output(now, id, tokens))
            }
            Event::EndLeaves(task, accepted) => self.send_end(task, accepted),
            Event::End(task, accepted) => self.on_end(task, accepted),
            Event::Refused(task, refused) => self.on_refusal(task, &refused),
            Event::ChangeLimits(limits) => self.api.set_limits(self.now, limits).expect("valid limits"),
            Event::Death(node) => self.on_death(node),
        }
    }

    fn at(&mut self, time: Duration, event: Event) -> Slot {
        self.scheduled += 1;
        let slot = (time.max(self.now), self.scheduled);
        self.agenda.insert(slot, event);
        slot
    }

    fn after_start(&mut self, seconds: f64, event: Event) {
        self.at(self.setup.start + Duration::from_secs_f64(seconds), event);
    }

    fn lane(&self, task: Task) -> &'a Lane {
        &self.setup.lanes[task.lane]
    }

    fn job(&self, task: Task) -> &'a Job {
        &self.lane(task).jobs[task.job]
    }

    fn fate(&mut self, task: Task) -> &mut Fate {
        &mut self.report.fates[task.lane][task.job]
    }

    fn elapsed(&self) -> f64 {
        (self.now - self.setup.start).as_secs_f64()
    }

    fn log(&mut self, task: Task, what: fmt::Arguments) {
        if self.setup.keeps_timeline {
            self.report.timeline.push((self.elapsed(), format!("call {}.{} {what}", task.lane, task.job)));
        }
    }
}

impl Event {
    /// The attempt whose end makes this event void.
    fn attempt_in_progress(&self) -> Option<Task> {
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
            Self::Attempt(_)
            | Self::ServeLine
            | Self::PoolTimeout(_)
            | Self::Leave(_)
            | Self::ChangeLimits(_)
            | Self::Death(_) => None,
        }
    }
}
