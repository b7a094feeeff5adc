//! The event loop. It passes each event between the `callers`, the sender (`gateways` or `oracle`) and the `upstream`.

mod callers;
mod gateways;
mod oracle;
mod upstream;
mod world;

use std::time::Duration;

use paceline_core::{Cause, Verdict};
use paceline_emulator::{Accepted, Api, Gauges, Refused};

use self::{
    callers::Callers,
    gateways::{Gateways, Waiting},
    oracle::Oracle,
    upstream::Upstream,
    world::{Departure, Event, Task, World},
};
use crate::{Sender, Setup, baselines::FixedPacer, report::Report};

/// A pacer that asks to be woken this often with no time passing will never stop.
const MOST_WAKES_AT_ONCE: u32 = 1_000_000;
const WAKING_UP: Duration = Duration::from_secs(15);

struct Engine<'a> {
    world: World<'a>,
    sender: Sender,
    callers: Callers,
    gateways: Gateways<'a>,
    oracle: Oracle,
    fixed: FixedPacer,
    upstream: Upstream,
}

/// Panics on API settings that the emulator rejects, and on a pacer that never lets time pass.
pub fn simulate(setup: &Setup, sender: Sender) -> Report {
    let mut world = World::new(setup);
    let mut callers = Callers::new(&setup.lanes, sender);
    if let Some((node, after)) = setup.fleet.death {
        world.after_start(after, Event::Death(node));
    }
    for (index, lane) in setup.lanes.iter().enumerate() {
        (0..lane.workers.min(lane.jobs.len())).for_each(|_| callers.take_job(&mut world, index));
        if let Some(after) = lane.leaves_at {
            world.after_start(after, Event::Leave(index));
        }
    }
    let mut engine = Engine {
        world,
        sender,
        callers,
        gateways: Gateways::new(setup),
        oracle: Oracle::default(),
        fixed: FixedPacer::new(setup),
        upstream: Upstream { api: Api::new(setup.api.clone()).expect("valid API settings"), late_calls: 0 },
    };
    engine.run();
    let round_trips = engine.gateways.nodes.round_trips;
    Report { api: engine.upstream.api.stats(), round_trips, ..engine.world.report }
}

impl Engine<'_> {
    fn run(&mut self) {
        let mut wakes_at_once = 0;
        while !self.is_over() {
            let is_first = |&wake: &Duration| self.world.next_time().is_none_or(|event| wake < event);
            if let Some(wake) = self.gateways.nodes.next_wake().filter(is_first) {
                wakes_at_once = if wake > self.world.now { 0 } else { wakes_at_once + 1 };
                assert!(
                    wakes_at_once < MOST_WAKES_AT_ONCE,
                    "the pacer spins at {:.3} s",
                    self.world.elapsed()
                );
                self.world.now = self.world.now.max(wake).max(self.end_of_lull().unwrap_or_default());
                self.gateways.nodes.on_time(self.world.now);
            } else if let Some(event) = self.world.next_event() {
                self.handle(event);
            } else {
                return;
            }
            while let Some((call, verdict)) = self.gateways.next_verdict(&mut self.world) {
                self.obey(call, verdict);
            }
        }
    }

    fn is_over(&self) -> bool {
        let setup = self.world.setup;
        let is_done = self.world.next_time().is_none() && !self.gateways.has_waiting_calls();
        let is_too_late =
            setup.lateness_limit.is_some_and(|limit| self.upstream.late_calls > limit.most_calls);
        is_done || is_too_late || self.world.elapsed() >= setup.time_limit
    }

    /// Through a long time with no calls, a fleet's heartbeats would be all the work. They start again in time for
    /// the nodes to find each other.
    fn end_of_lull(&self) -> Option<Duration> {
        let next = self.world.next_time().filter(|_| !self.gateways.has_waiting_calls())?;
        let is_long = self.world.setup.fleet.round_trip.is_some() && next > self.world.now + 2 * WAKING_UP;
        (is_long && !self.world.has_attempts_in_progress()).then(|| next - WAKING_UP)
    }

    fn handle(&mut self, event: Event) {
        if event.attempt_in_progress().is_some_and(|task| !self.callers.is_connected(task)) {
            return;
        }
        let Self { world, callers, gateways, oracle, upstream, .. } = self;
        match event {
            Event::Attempt(task) => self.attempt(task),
            Event::PoolTimeout(lane) => callers.time_out_in_pool(world, lane),
            Event::HangUp(task, departure) => self.hang_up(task, departure),
            Event::Leave(lane) => callers.leave(world, lane),
            Event::ServeLine => oracle.serve(world, callers, upstream),
            Event::Send(task) => self.send(task, None),
            Event::Arrive(task) => {
                if let Some(accepted) = upstream.arrive(world, task) {
                    callers.on_accepted(task, accepted.id);
                }
            }
            Event::HeadLeaves(task, accepted) => upstream.send_head(world, task, accepted),
            Event::Head(task, accepted, gauges) => self.on_head(task, accepted, gauges),
            Event::Progress(task, tokens) => gateways.on_progress(world, task, tokens),
            Event::EndLeaves(task, accepted) => upstream.send_end(world, task, accepted),
            Event::End(task, accepted) => self.on_end(task, accepted),
            Event::Refused(task, refused) => self.on_refusal(task, &refused),

            Event::Death(node) => {
                gateways.on_death(node).into_iter().for_each(|task| self.fail(task, None, false))
            }
        }
    }

    fn attempt(&mut self, mut task: Task) {
        let world = &mut self.world;
        if !self.callers.claim_connection(world, task) {
            return;
        }
        match self.sender {
            Sender::Paceline => task = self.gateways.submit(world, task),
            Sender::Oracle => self.oracle.join(world, task),
            Sender::FixedPacer => {
                _ = world.at(self.fixed.turn(world.now, world.job(task)), Event::Send(task))
            }
            _ => _ = world.at(world.now, Event::Send(task)),
        }
        self.callers.await_answer(world, task);
    }

    fn obey(&mut self, Waiting { task, retry_after }: Waiting, verdict: Verdict) {
        match verdict {
            Verdict::Send { waited_for } => self.send(task, waited_for),
            Verdict::Relay { is_final, .. } => {
                self.world.log(task, format_args!("{verdict:?}"));
                self.fail(task, retry_after, is_final);
            }
            Verdict::TurnAway { retry_after, .. } => {
                self.world.log(task, format_args!("{verdict:?}"));
                self.world.report.turned_away += 1;
                self.fail(task, Some(Duration::from_secs(retry_after.as_secs())), false);
            }
        }
    }

    fn send(&mut self, task: Task, waited_for: Option<Cause>) {
        let world = &mut self.world;
        let waited = (world.now - task.began).as_secs_f64();
        let cause = waited_for.map_or("nothing", Cause::name);
        world.log(task, format_args!("sent after {waited:.2} s, held for {cause}"));
        let is_replaced = world.lane(task).keeps_line;
        if is_replaced && !task.is_replaced {
            self.callers.take_job(world, task.lane);
        }
        world.over_network(Event::Arrive(Task { sent: world.now, is_replaced, ..task }));
    }

    fn on_head(&mut self, task: Task, accepted: Accepted, gauges: Option<Gauges>) {
        self.callers.stop_timeout(&mut self.world, task);
        self.gateways.on_head(&mut self.world, task, accepted, gauges);
        if self.world.job(task).streamed {
            self.world.at(accepted.ends_at, Event::EndLeaves(task, accepted));
        } else {
            self.on_end(task, accepted);
        }
    }

    fn on_end(&mut self, task: Task, accepted: Accepted) {
        if self.gateways.is_cut_off(&self.world, task) {
            return self.fail(task, None, false);
        }
        self.world.log(task, format_args!("ended"));
        self.gateways.on_end(&self.world, task, accepted);
        self.world.report.finished += usize::from(!accepted.broken);
        self.world.fate(task).is_finished = !accepted.broken;
        self.close_connection(task);
        self.callers.end_task(&mut self.world, task);
    }

    fn on_refusal(&mut self, task: Task, refused: &Refused) {
        let Refused { kind, retry_after, .. } = *refused;
        if task.paced.is_none() {
            self.world.log(task, format_args!("REFUSED: {kind:?}, retry-after {retry_after:?}"));
            self.fail(task, retry_after, !kind.should_retry());
        } else if self.gateways.is_cut_off(&self.world, task) {
            self.fail(task, None, false);
        } else {
            self.gateways.on_refusal(&mut self.world, task, refused);
        }
    }

    fn hang_up(&mut self, task: Task, departure: Departure) {
        self.world.log(task, format_args!("hung up: {departure:?}"));
        if let Some(id) = self.callers.running(task) {
            self.upstream.api.cancel(self.world.now, id);
            self.world.report.paid_in_vain += usize::from(departure == Departure::TimedOut);
        }
        self.gateways.abandon(&self.world, task);
        self.fail(task, None, departure == Departure::Killed);
    }

    fn fail(&mut self, task: Task, asked: Option<Duration>, is_final: bool) {
        self.close_connection(task);
        self.callers.retry(&mut self.world, task, asked, is_final);
    }

    fn close_connection(&mut self, task: Task) {
        if let Some(next) = self.callers.close_connection(&mut self.world, task) {
            self.attempt(next);
        }
    }
}
