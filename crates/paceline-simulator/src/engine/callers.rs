//! The programs and their SDKs: they take jobs, make attempts, retry, hang up and leave.

use std::{collections::VecDeque, time::Duration};

use paceline_emulator::CallId;

use super::{Engine, Event, Slot, Task};
use crate::{Lane, Sender, baselines::sdk_backoff};

const POOL_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Program {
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Departure {
    TimedOut,
    Killed,
}

impl Program {
    pub fn new(lane: &Lane) -> Self {
        Self {
            next_job: 0,
            connections: vec![None; lane.jobs.len()],
            open_connections: 0,
            pooled: VecDeque::new(),
            has_left: false,
        }
    }
}

impl Engine<'_> {
    pub(super) fn take_job(&mut self, index: usize) {
        let lane = &self.setup.lanes[index];
        let program = &mut self.programs[index];
        let job = program.next_job;
        let Some(next) = lane.jobs.get(job).filter(|_| !program.has_left) else { return };
        program.next_job += 1;
        let pause = Duration::from_secs_f64(lane.pauses.get(job).copied().unwrap_or(0.0));
        let due = self.setup.start + Duration::from_secs_f64(next.at);
        let began = if lane.are_jobs_due { due } else { due.max(self.now + pause) };
        let retry = lane.attempts_spent;
        let task = Task { lane: index, job, began, sent: began, retry, is_replaced: false, paced: None };
        self.at(began, Event::Attempt(task));
    }

    pub(super) fn attempt(&mut self, mut task: Task) {
        let lane = self.lane(task);
        let program = &mut self.programs[task.lane];
        if program.has_left {
            return;
        }
        if lane.connection_pool.is_some_and(|most| program.open_connections >= most) {
            program.pooled.push_back((task, self.now));
            self.at(self.now + POOL_TIMEOUT, Event::PoolTimeout(task.lane));
            return;
        }
        program.open_connections += 1;
        self.fate(task).began = Some((task.began - self.setup.start).as_secs_f64());
        match self.sender {
            Sender::Paceline => task = self.submit(task),
            Sender::Oracle => self.join_line(task),
            Sender::FixedPacer => {
                let turn = self.fixed.turn(self.now, self.job(task));
                self.at(turn, Event::Send(task));
            }
            _ => _ = self.at(self.now, Event::Send(task)),
        }
        let timeout = lane.hangs_up_after.map(|seconds| {
            self.at(self.now + Duration::from_secs_f64(seconds), Event::HangUp(task, Departure::TimedOut))
        });
        *self.connection(task) = Some(Connection { task, timeout, running: None });
    }

    pub(super) fn is_connected(&self, task: Task) -> bool {
        self.programs[task.lane].connections[task.job].is_some_and(|open| open.task.retry == task.retry)
    }

    pub(super) fn on_accepted(&mut self, task: Task, id: CallId) {
        if let Some(connection) = self.connection(task) {
            connection.running = Some(id);
        }
    }

    pub(super) fn stop_timeout(&mut self, task: Task) {
        if let Some(slot) = self.connection(task).as_mut().and_then(|connection| connection.timeout.take()) {
            self.agenda.remove(&slot);
        }
    }

    pub(super) fn time_out_in_pool(&mut self, lane: usize) {
        let is_overdue = |(_, since): &mut (Task, Duration)| *since + POOL_TIMEOUT <= self.now;
        if let Some((task, _)) = self.programs[lane].pooled.pop_front_if(is_overdue) {
            self.retry(task, None, false);
        }
    }

    pub(super) fn hang_up(&mut self, task: Task, departure: Departure) {
        self.log(task, format_args!("hung up: {departure:?}"));
        if let Some(id) = self.connection(task).and_then(|connection| connection.running) {
            self.api.cancel(self.now, id);
            self.report.paid_in_vain += usize::from(departure == Departure::TimedOut);
        }
        self.abandon(task);
        self.fail(task, None, departure == Departure::Killed);
    }

    pub(super) fn leave(&mut self, lane: usize) {
        let program = &mut self.programs[lane];
        program.has_left = true;
        // The newest goes first, so that no call is sent into the room that an older one has just left.
        let tasks: Vec<_> = program.connections.iter().rev().flatten().map(|open| open.task).collect();
        for task in tasks {
            self.at(self.now, Event::HangUp(task, Departure::Killed));
        }
    }

    pub(super) fn fail(&mut self, task: Task, asked: Option<Duration>, is_final: bool) {
        self.close_connection(task);
        self.retry(task, asked, is_final);
    }

    pub(super) fn close_connection(&mut self, task: Task) {
        self.stop_timeout(task);
        *self.connection(task) = None;
        let program = &mut self.programs[task.lane];
        program.open_connections -= 1;
        if let Some((task, _)) = program.pooled.pop_front() {
            self.attempt(task);
        }
    }

    pub(super) fn end_task(&mut self, task: Task) {
        self.report.seconds = self.elapsed();
        self.fate(task).ended = Some(self.elapsed());
        if !task.is_replaced {
            self.take_job(task.lane);
        }
    }

    fn retry(&mut self, task: Task, asked: Option<Duration>, is_final: bool) {
        let lane = self.lane(task);
        if is_final || task.retry >= self.sender.retries(lane) {
            self.log(task, format_args!("given up"));
            return self.end_task(task);
        }
        let longest = lane.longest_retry_after.filter(|_| self.sender != Sender::EndlessRetries);
        let asked = asked.filter(|&asked| longest.is_none_or(|longest| asked <= longest));
        let wait = sdk_backoff(task.retry, asked, &mut self.random);
        self.at(self.now + wait, Event::Attempt(Task { retry: task.retry + 1, paced: None, ..task }));
    }

    fn connection(&mut self, task: Task) -> &mut Option<Connection> {
        &mut self.programs[task.lane].connections[task.job]
    }
}
