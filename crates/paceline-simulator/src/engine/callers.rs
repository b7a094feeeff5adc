//! The programs and their SDKs: they take jobs, open connections, retry, and leave.

use std::{collections::VecDeque, time::Duration};

use paceline_emulator::CallId;

use super::world::{Departure, Event, Slot, Task, World};
use crate::{Lane, Sender, baselines::sdk_backoff};

const POOL_TIMEOUT: Duration = Duration::from_secs(600);

struct Program {
    next_job: usize,
    /// By job.
    connections: Vec<Option<Connection>>,
    open_connections: u32,
    /// Waiting inside the SDK for a connection, and since when.
    pooled: VecDeque<(Task, Duration)>,
    has_left: bool,
}

/// One attempt by the SDK, from its start to its answer.
#[derive(Clone, Copy)]
struct Connection {
    task: Task,
    timeout: Option<Slot>,
    /// The API's name for the call, once it has accepted it.
    running: Option<CallId>,
}

pub(super) struct Callers {
    sender: Sender,
    /// By lane.
    programs: Vec<Program>,
}

impl Callers {
    pub fn new(lanes: &[Lane], sender: Sender) -> Self {
        let program = |lane: &Lane| Program {
            next_job: 0,
            connections: vec![None; lane.jobs.len()],
            open_connections: 0,
            pooled: VecDeque::new(),
            has_left: false,
        };
        Self { sender, programs: lanes.iter().map(program).collect() }
    }

    pub fn take_job(&mut self, world: &mut World, index: usize) {
        let lane = &world.setup.lanes[index];
        let program = &mut self.programs[index];
        let job = program.next_job;
        let Some(next) = lane.jobs.get(job).filter(|_| !program.has_left) else { return };
        program.next_job += 1;
        let pause = Duration::from_secs_f64(lane.pauses.get(job).copied().unwrap_or(0.0));
        let due = world.setup.start + Duration::from_secs_f64(next.at);
        let began = if lane.are_jobs_due { due } else { due.max(world.now + pause) };
        let retry = lane.attempts_spent;
        let task = Task { lane: index, job, began, sent: began, retry, is_replaced: false, paced: None };
        world.at(began, Event::Attempt(task));
    }

    /// Gives whether it got a connection. If the pool has none free, it waits there.
    pub fn claim_connection(&mut self, world: &mut World, task: Task) -> bool {
        let program = &mut self.programs[task.lane];
        if program.has_left {
            return false;
        }
        if world.lane(task).connection_pool.is_some_and(|most| program.open_connections >= most) {
            program.pooled.push_back((task, world.now));
            world.at(world.now + POOL_TIMEOUT, Event::PoolTimeout(task.lane));
            return false;
        }
        program.open_connections += 1;
        world.fate(task).began = Some((task.began - world.setup.start).as_secs_f64());
        true
    }

    pub fn await_answer(&mut self, world: &mut World, task: Task) {
        let timeout = world.lane(task).hangs_up_after.map(|seconds| {
            world.at(world.now + Duration::from_secs_f64(seconds), Event::HangUp(task, Departure::TimedOut))
        });
        *self.connection(task) = Some(Connection { task, timeout, running: None });
    }

    pub fn is_connected(&self, task: Task) -> bool {
        self.programs[task.lane].connections[task.job].is_some_and(|open| open.task.retry == task.retry)
    }

    pub fn on_accepted(&mut self, task: Task, id: CallId) {
        if let Some(connection) = self.connection(task) {
            connection.running = Some(id);
        }
    }

    pub fn running(&mut self, task: Task) -> Option<CallId> {
        self.connection(task).and_then(|connection| connection.running)
    }

    pub fn stop_timeout(&mut self, world: &mut World, task: Task) {
        if let Some(slot) = self.connection(task).as_mut().and_then(|connection| connection.timeout.take()) {
            world.cancel(slot);
        }
    }

    pub fn time_out_in_pool(&mut self, world: &mut World, lane: usize) {
        let is_overdue = |(_, since): &mut (Task, Duration)| *since + POOL_TIMEOUT <= world.now;
        if let Some((task, _)) = self.programs[lane].pooled.pop_front_if(is_overdue) {
            self.retry(world, task, None, false);
        }
    }

    pub fn leave(&mut self, world: &mut World, lane: usize) {
        let program = &mut self.programs[lane];
        program.has_left = true;
        // The newest goes first, so that no call is sent into the room that an older one has just left.
        for open in program.connections.iter().rev().flatten() {
            world.at(world.now, Event::HangUp(open.task, Departure::Killed));
        }
    }

    /// Gives the task that has waited longest for a connection.
    pub fn close_connection(&mut self, world: &mut World, task: Task) -> Option<Task> {
        self.stop_timeout(world, task);
        *self.connection(task) = None;
        let program = &mut self.programs[task.lane];
        program.open_connections -= 1;
        program.pooled.pop_front().map(|(next, _)| next)
    }

    pub fn end_task(&mut self, world: &mut World, task: Task) {
        world.report.seconds = world.elapsed();
        world.fate(task).ended = Some(world.elapsed());
        if !task.is_replaced {
            self.take_job(world, task.lane);
        }
    }

    pub fn retry(&mut self, world: &mut World, task: Task, asked: Option<Duration>, is_final: bool) {
        let lane = world.lane(task);
        if is_final || task.retry >= self.sender.retries(lane) {
            world.log(task, format_args!("given up"));
            return self.end_task(world, task);
        }
        let longest = lane.longest_retry_after.filter(|_| self.sender != Sender::EndlessRetries);
        let asked = asked.filter(|&asked| longest.is_none_or(|longest| asked <= longest));
        let wait = sdk_backoff(task.retry, asked, &mut world.random);
        world.at(world.now + wait, Event::Attempt(Task { retry: task.retry + 1, paced: None, ..task }));
    }

    fn connection(&mut self, task: Task) -> &mut Option<Connection> {
        &mut self.programs[task.lane].connections[task.job]
    }
}
