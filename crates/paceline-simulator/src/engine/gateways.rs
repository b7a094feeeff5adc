//! Paceline as the sender: what the pacers are told, and the verdicts that they give.

use std::{collections::BTreeMap, time::Duration};

use paceline_claude::SDK_RETRIES;
use paceline_core::{Action, CallId, Caller, Cause, Digest, Ending, Pacer, Time, Usage, Verdict};
use paceline_emulator::{Accepted, Gauges, Refused};

use super::world::{Event, Task, World};
use crate::{
    Setup,
    nodes::Nodes,
    reading::{self, Reader},
};

/// Tokens between a stream's reports of its progress.
const PROGRESS_EVERY: u64 = 256;

/// A call that has no verdict yet.
pub(super) struct Waiting {
    pub task: Task,
    /// That of its last refusal.
    pub retry_after: Option<Duration>,
}

pub(super) struct Gateways<'a> {
    pub nodes: Nodes<'a>,
    reader: Reader,
    waiting: BTreeMap<(usize, CallId), Waiting>,
}

impl<'a> Gateways<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self { nodes: Nodes::new(setup), reader: Reader::new(&setup.api), waiting: BTreeMap::new() }
    }

    pub fn has_waiting_calls(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns the task with the gateway's name for it.
    pub fn submit(&mut self, world: &mut World, task: Task) -> Task {
        let lane = world.lane(task);
        let caller = Caller {
            key: Digest(lane.key.wrapping_mul(0x2545_F491_4F6C_DD1D)),
            priority: lane.priority,
            patience: lane.patience.map(Duration::from_secs_f64),
            retry_count: task.retry,
            is_last_try: task.retry >= SDK_RETRIES,
            longest_retry_after: lane.longest_retry_after,
            connection_pool: lane.connection_pool,
            ..Caller::default()
        };
        let job = world.job(task);
        let fleet = &world.setup.fleet;
        let request = self.reader.request(job, lane.kind, world.setup.max_tokens_of(lane));
        let node = lane.node.unwrap_or_else(|| fleet.node_of(task.lane, task.job));
        let node = (node + usize::from(self.nodes.is_dead(world.now, node))) % fleet.loads.len();
        let submit = |pacer: &mut Pacer, now| pacer.submit(now, caller, request, 4 * job.input());
        let id = (node, self.nodes.act(world.now, node, submit).expect("one gateway is left"));
        let task = Task { paced: Some(id), ..task };
        self.waiting.insert(id, Waiting { task, retry_after: None });
        world.log(task, format_args!("submitted, {}, retry {}", lane.priority.name(), task.retry));
        task
    }

    pub fn is_cut_off(&self, world: &World, task: Task) -> bool {
        task.paced.is_some_and(|(node, _)| self.nodes.is_dead(world.now, node))
    }

    pub fn on_head(&mut self, world: &mut World, task: Task, accepted: Accepted, gauges: Option<Gauges>) {
        let head = self.reader.head(world.lane(task).key, gauges);
        let remaining = head.readings.map(|reading| reading.remaining);
        world.log(task, format_args!("head, remaining {:?}", &remaining[..3]));
        self.tell(world, task, |pacer, now, id| pacer.on_head(now, id, &head, true));
        if world.job(task).streamed && task.paced.is_some() {
            let tokens = reading::tokens(accepted.usage);
            self.tell(world, task, |pacer, now, id| pacer.on_prompt_usage(now, id, &tokens));
            schedule_progress(world, task, accepted);
        }
    }

    pub fn on_progress(&mut self, world: &World, task: Task, tokens: u64) {
        self.tell(world, task, |pacer, now, id| pacer.on_output(now, id, tokens));
    }

    pub fn on_end(&mut self, world: &World, task: Task, accepted: Accepted) {
        let usage = Usage { tokens: reading::tokens(accepted.usage), ..Usage::default() };
        let ending =
            if accepted.broken { Ending::Failed(Cause::Interrupted) } else { Ending::Complete(usage) };
        self.tell(world, task, |pacer, now, id| pacer.on_end(now, id, ending));
    }

    pub fn abandon(&mut self, world: &World, task: Task) {
        if let Some(id) = task.paced {
            self.waiting.remove(&id);
        }
        self.tell(world, task, |pacer, now, id| pacer.on_end(now, id, Ending::Abandoned));
    }

    pub fn on_refusal(&mut self, world: &mut World, task: Task, refused: &Refused) {
        let Refused { kind, retry_after, .. } = *refused;
        let (head, refusal) = self.reader.refusal(refused);
        let cause = refusal.cause.name();
        let fault = if refused.is_fault { " (a fault)" } else { "" };
        let remaining = head.readings.map(|reading| reading.remaining);
        world.log(
            task,
            format_args!(
                "REFUSED: {kind:?}{fault}, read as {cause}, retry-after {retry_after:?}, remaining {:?}",
                &remaining[..3]
            ),
        );
        self.waiting.extend(task.paced.map(|id| (id, Waiting { task, retry_after: refusal.retry_after })));
        self.tell(world, task, |pacer, now, id| pacer.on_refusal(now, id, &head, &refusal));
    }

    /// Gives the calls that were waiting on that node.
    pub fn on_death(&mut self, dead: usize) -> Vec<Task> {
        self.waiting.extract_if(.., |(node, _), _| *node == dead).map(|(_, call)| call.task).collect()
    }

    /// Records and notices that come before it go into the report.
    pub fn next_verdict(&mut self, world: &mut World) -> Option<(Waiting, Verdict)> {
        let elapsed = world.elapsed();
        let World { setup, report, .. } = world;
        loop {
            match self.nodes.actions.pop_front()? {
                (_, Action::Record(_, attempt)) => {
                    if let Some(cause) = attempt.waited_for {
                        *report.held.entry(cause).or_default() += attempt.queued.as_secs_f64();
                    }
                    if setup.keeps_attempts {
                        report.attempts.push((elapsed, *attempt));
                    }
                }
                (node, Action::Notify(_, notice)) => {
                    if setup.keeps_timeline {
                        report.timeline.push((elapsed, format!("NOTICE from node {node}: {notice}")));
                    }
                    if node == 0 {
                        report.notices.push((elapsed, notice));
                    }
                }
                (node, Action::Decide(id, verdict)) => {
                    let call =
                        self.waiting.remove(&(node, id)).expect("one verdict for each call that waits");
                    return Some((call, verdict));
                }
            }
        }
    }

    fn tell(&mut self, world: &World, task: Task, event: impl FnOnce(&mut Pacer, Time, CallId)) {
        if let Some((node, id)) = task.paced {
            self.nodes.act(world.now, node, |pacer, now| event(pacer, now, id));
        }
    }
}

/// Hidden output comes first, and takes its time like any other.
fn schedule_progress(world: &mut World, task: Task, accepted: Accepted) {
    let output = accepted.usage.output_tokens;
    let hidden = world.job(task).hidden_output.min(output);
    let span = accepted.ends_at - accepted.first_byte_at;
    for shown in (PROGRESS_EVERY..output - hidden).step_by(PROGRESS_EVERY as usize) {
        let at = world.now + span.mul_f64((hidden + shown) as f64 / output as f64);
        // A stream's bytes give only a rough count of its tokens.
        world.at(at, Event::Progress(task, shown * 9 / 10));
    }
}
