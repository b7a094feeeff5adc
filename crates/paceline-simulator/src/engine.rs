//! The event loop: programs, their SDKs, the sender, a network and the API.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use paceline_core::{
    Action, Attempt, CallId, Caller, Cause, Digest, Ending, Head, Notice, Pacer, Time, Usage, Verdict,
};
use paceline_emulator::{Accepted, Api, Call, Limits, Refused, Stats};

use crate::{
    Job, Sender, Setup,
    baselines::{FixedPacer, sdk_backoff},
    nodes::Nodes,
    reading::{self, MODEL, Reader},
};

/// Seconds each way: the least, and how much more a message may take.
const LATENCY: (f64, f64) = (0.02, 0.005);
pub(crate) const MEAN_ROUND_TRIP: f64 = 2.0 * LATENCY.0 + LATENCY.1;
const POOL_TIMEOUT: Duration = Duration::from_secs(600);
/// Tokens between a stream's reports of its progress.
const PROGRESS_EVERY: u64 = 256;

/// A call that the API accepted. Times are seconds from the start.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub lane: usize,
    pub at: f64,
    /// From the program's making the call until it left for the API.
    pub waited: f64,
    pub duration: f64,
    /// Requests, input and output, as charged.
    pub cost: [f64; 3],
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub calls: usize,
    pub finished: usize,
    pub turned_away: usize,
    /// Until the last call had finished or was given up.
    pub seconds: f64,
    /// The seconds for which each limit held calls in a gateway.
    pub held: BTreeMap<Cause, f64>,
    /// To the store, by all nodes.
    pub round_trips: usize,
    pub admissions: Vec<Admission>,
    /// What outside traffic had taken by the last admission.
    pub outside: [f64; 3],
    pub notices: Vec<(f64, Notice)>,
    /// With the time at which each ended, if the set-up asks for them.
    pub attempts: Vec<(f64, Attempt)>,
    pub api: Stats,
}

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

#[derive(Default)]
struct Program {
    next_job: usize,
    connections: u32,
    /// Waiting inside the SDK for a connection, and since when.
    pooled: VecDeque<(Task, Duration)>,
}

struct Engine<'a> {
    setup: &'a Setup,
    sender: Sender,
    now: Duration,
    agenda: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    random: Rng,
    api: Api,
    nodes: Nodes<'a>,
    fixed: FixedPacer,
    reader: Reader,
    programs: Vec<Program>,
    /// With the `retry-after` of the last refusal.
    waiting: BTreeMap<(usize, CallId), (Task, Option<Duration>)>,
    report: Report,
}

/// Panics on API settings that the emulator rejects.
pub fn simulate(setup: &Setup, sender: Sender) -> Report {
    let seed = setup.api.seed;
    let mut engine = Engine {
        setup,
        sender,
        now: setup.start,
        agenda: BTreeMap::new(),
        scheduled: 0,
        random: Rng::with_seed(!seed),
        api: Api::new(setup.api.clone()).expect("valid API settings"),
        nodes: Nodes::new(setup),
        fixed: FixedPacer::new(setup),
        reader: Reader::new(),
        programs: setup.lanes.iter().map(|_| Program::default()).collect(),
        waiting: BTreeMap::new(),
        report: Report { calls: setup.jobs().count(), ..Report::default() },
    };
    for &(after, limits) in &setup.limit_changes {
        engine.at(setup.start + Duration::from_secs_f64(after), Event::ChangeLimits(limits));
    }
    if let Some((node, after)) = setup.fleet.death {
        engine.at(setup.start + Duration::from_secs_f64(after), Event::Death(node));
    }
    for (index, lane) in setup.lanes.iter().enumerate() {
        (0..lane.workers.min(lane.jobs.len())).for_each(|_| engine.take_job(index));
    }
    engine.run();
    Report { api: engine.api.stats(), round_trips: engine.nodes.round_trips, ..engine.report }
}

impl<'a> Engine<'a> {
    fn run(&mut self) {
        while !(self.agenda.is_empty() && self.waiting.is_empty()) {
            let next_event = self.agenda.first_key_value().map(|(key, _)| key.0);
            let wake = self.nodes.next_wake().filter(|&wake| next_event.is_none_or(|event| wake < event));
            if let Some(wake) = wake {
                self.now = self.now.max(wake);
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

    fn at(&mut self, time: Duration, event: Event) {
        self.scheduled += 1;
        self.agenda.insert((time.max(self.now), self.scheduled), event);
    }

    fn over_network(&mut self, event: Event) {
        let latency = Duration::from_secs_f64(LATENCY.0 + LATENCY.1 * self.random.f64());
        self.at(self.now + latency, event);
    }

    fn tell(&mut self, task: Task, event: impl FnOnce(&mut Pacer, Time, CallId)) {
        if let Some((node, id)) = task.paced {
            self.nodes.act(self.now, node, |pacer, now| event(pacer, now, id));
        }
    }

    fn is_cut_off(&self, task: Task) -> bool {
        task.paced.is_some_and(|(node, _)| self.nodes.is_dead(self.now, node))
    }

    fn job(&self, task: Task) -> &'a Job {
        &self.setup.lanes[task.lane].jobs[task.job]
    }

    fn elapsed(&self) -> f64 {
        (self.now - self.setup.start).as_secs_f64()
    }

    fn end_task(&mut self, task: Task) {
        self.report.seconds = self.elapsed();
        if !task.is_replaced {
            self.take_job(task.lane);
        }
    }

    fn take_job(&mut self, lane: usize) {
        let job = self.programs[lane].next_job;
        let Some(next) = self.setup.lanes[lane].jobs.get(job) else { return };
        self.programs[lane].next_job += 1;
        let pause = Duration::from_secs_f64(self.setup.lanes[lane].pauses.get(job).copied().unwrap_or(0.0));
        let began = (self.now + pause).max(self.setup.start + Duration::from_secs_f64(next.at));
        let retry = self.setup.lanes[lane].attempts_spent;
        self.at(
            began,
            Event::Attempt(Task { lane, job, began, sent: began, retry, is_replaced: false, paced: None }),
        );
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Attempt(task) => self.attempt(task),
            Event::PoolTimeout(lane) => {
                if let Some((task, _)) =
                    self.programs[lane].pooled.pop_front_if(|(_, since)| *since + POOL_TIMEOUT <= now)
                {
                    self.retry(task, None, false);
                }
            }
            Event::Send(task) => {
                let is_replaced = self.setup.lanes[task.lane].keeps_line;
                if is_replaced && !task.is_replaced {
                    self.take_job(task.lane);
                }
                self.over_network(Event::Arrive(Task { sent: now, is_replaced, ..task }))
            }
            Event::Arrive(task) => self.arrive(task),
            Event::HeadLeaves(task, accepted) => {
                let head =
                    self.reader.head(self.setup.lanes[task.lane].key, self.api.gauges(now, accepted.id));
                self.over_network(Event::Head(task, accepted, Box::new(head)));
                if !self.job(task).streamed {
                    self.api.finish(now, accepted.id);
                }
            }
            Event::Head(task, accepted, head) => self.on_head(task, accepted, &head),
            Event::Progress(task, tokens) => {
                self.tell(task, |pacer, now, id| pacer.on_output(now, id, tokens))
            }
            Event::EndLeaves(task, accepted) => {
                self.api.finish(now, accepted.id);
                self.over_network(Event::End(task, accepted));
            }
            Event::End(task, accepted) => self.on_end(task, accepted),
            Event::Refused(task, _) if self.is_cut_off(task) => self.fail(task, None, false),
            Event::Refused(task, refused) => match task.paced {
                Some(id) => {
                    let (head, refusal) = self.reader.refusal(&refused);
                    self.waiting.insert(id, (task, refusal.retry_after));
                    self.tell(task, |pacer, now, id| pacer.on_refusal(now, id, &head, &refusal));
                }
                None => self.fail(task, refused.retry_after, !refused.kind.should_retry()),
            },
            Event::ChangeLimits(limits) => self.api.set_limits(now, limits).expect("valid limits"),
            Event::Death(dead) => {
                let cut_off: Vec<_> = self.waiting.extract_if(.., |(node, _), _| *node == dead).collect();
                cut_off.into_iter().for_each(|(_, (task, _))| self.fail(task, None, false));
            }
        }
    }

    fn attempt(&mut self, task: Task) {
        let (lane, program) = (&self.setup.lanes[task.lane], &mut self.programs[task.lane]);
        if lane.connection_pool.is_some_and(|most| program.connections >= most) {
            program.pooled.push_back((task, self.now));
            return self.at(self.now + POOL_TIMEOUT, Event::PoolTimeout(task.lane));
        }
        program.connections += 1;
        if self.sender != Sender::Paceline {
            let turn = if self.sender == Sender::FixedPacer {
                self.fixed.turn(self.now, self.job(task))
            } else {
                self.now
            };
            return self.at(turn, Event::Send(task));
        }
        let caller = Caller {
            key: Digest(lane.key.wrapping_mul(0x2545_F491_4F6C_DD1D)),
            priority: lane.priority,
            patience: lane.patience.map(Duration::from_secs_f64),
            retry_count: task.retry,
            connection_pool: lane.connection_pool,
            ..Caller::default()
        };
        let job = self.job(task);
        let request = self.reader.request(job, self.setup.max_tokens);
        let node = lane.node.unwrap_or_else(|| self.setup.fleet.node_of(task.lane, task.job));
        let node = (node + usize::from(self.nodes.is_dead(self.now, node))) % self.setup.fleet.loads.len();
        let submit = |pacer: &mut Pacer, now| pacer.submit(now, caller, request, 4 * job.input());
        let id = (node, self.nodes.act(self.now, node, submit).expect("one gateway is left"));
        self.waiting.insert(id, (Task { paced: Some(id), ..task }, None));
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Record(_, attempt) => {
                if let Some(cause) = attempt.waited_for {
                    *self.report.held.entry(cause).or_default() += attempt.queued.as_secs_f64();
                }
                if self.setup.keeps_attempts {
                    self.report.attempts.push((self.elapsed(), *attempt));
                }
            }
            Action::Notify(..) if node > 0 => {}
            Action::Notify(_, notice) => self.report.notices.push((self.elapsed(), notice)),
            Action::Decide(id, verdict) => {
                let (task, asked) =
                    self.waiting.remove(&(node, id)).expect("one verdict for each call that waits");
                match verdict {
                    Verdict::Send { .. } => self.handle(Event::Send(task)),
                    Verdict::Relay { is_final, .. } => self.fail(task, asked, is_final),
                    Verdict::TurnAway { retry_after, .. } => {
                        self.report.turned_away += 1;
                        self.fail(task, Some(Duration::from_secs(retry_after.as_secs())), false);
                    }
                }
            }
        }
    }

    fn arrive(&mut self, task: Task) {
        let (job, workspace) = (self.job(task), reading::workspace(self.setup.lanes[task.lane].key));
        let (prompt, output_tokens) = (&reading::blocks(job), job.output);
        let call = Call {
            model: MODEL,
            workspace,
            prompt,
            output_tokens,
            max_tokens: self.setup.max_tokens,
            streamed: job.streamed,
        };
        let accepted = match self.api.arrive(self.now, &call) {
            Ok(accepted) => accepted,
            Err(refused) => return self.over_network(Event::Refused(task, Box::new(refused))),
        };
        self.report.admissions.push(Admission {
            lane: task.lane,
            at: self.elapsed(),
            waited: (task.sent - task.began).as_secs_f64(),
            duration: (accepted.ends_at - self.now).as_secs_f64(),
            cost: [1, accepted.usage.charged_input(), accepted.usage.output_tokens]
                .map(|amount| amount as f64),
        });
        if self.setup.api.outside_share > 0.0 {
            let outside = self.api.stats().outside;
            self.report.outside = [outside.requests, outside.input_tokens, outside.output_tokens];
        }
        self.at(accepted.first_byte_at, Event::HeadLeaves(task, accepted));
    }

    fn on_head(&mut self, task: Task, accepted: Accepted, head: &Head) {
        self.tell(task, |pacer, now, id| pacer.on_head(now, id, head, true));
        if !self.job(task).streamed {
            return self.on_end(task, accepted);
        }
        if task.paced.is_some() {
            self.tell(task, |pacer, now, id| {
                pacer.on_prompt_usage(now, id, &reading::tokens(accepted.usage))
            });
            let (output, span) = (accepted.usage.output_tokens, accepted.ends_at - accepted.first_byte_at);
            for tokens in (PROGRESS_EVERY..output).step_by(PROGRESS_EVERY as usize) {
                // A stream's bytes give only a rough count of its tokens.
                self.at(
                    self.now + span.mul_f64(tokens as f64 / output as f64),
                    Event::Progress(task, tokens * 9 / 10),
                );
            }
        }
        self.at(accepted.ends_at, Event::EndLeaves(task, accepted));
    }

    fn on_end(&mut self, task: Task, accepted: Accepted) {
        let usage = Usage { tokens: reading::tokens(accepted.usage), ..Usage::default() };
        if self.is_cut_off(task) {
            return self.fail(task, None, false);
        }
        let ending =
            if accepted.broken { Ending::Failed(Cause::Interrupted) } else { Ending::Complete(usage) };
        self.tell(task, |pacer, now, id| pacer.on_end(now, id, ending));
        self.report.finished += usize::from(!accepted.broken);
        self.free_connection(task.lane);
        self.end_task(task);
    }

    fn free_connection(&mut self, lane: usize) {
        self.programs[lane].connections -= 1;
        if let Some((task, _)) = self.programs[lane].pooled.pop_front() {
            self.attempt(task);
        }
    }

    fn fail(&mut self, task: Task, asked: Option<Duration>, is_final: bool) {
        self.free_connection(task.lane);
        self.retry(task, asked, is_final);
    }

    fn retry(&mut self, task: Task, asked: Option<Duration>, is_final: bool) {
        if is_final || task.retry >= self.sender.retries() {
            return self.end_task(task);
        }
        let wait = sdk_backoff(task.retry, asked, &mut self.random);
        self.at(self.now + wait, Event::Attempt(Task { retry: task.retry + 1, paced: None, ..task }));
    }
}
