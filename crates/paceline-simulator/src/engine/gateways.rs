//! Paceline as the sender: what the pacers are told, and what follows from their verdicts.

use std::time::Duration;

use paceline_claude::SDK_RETRIES;
use paceline_core::{Action, CallId, Caller, Digest, Ending, Pacer, Time, Verdict};
use paceline_emulator::Refused;

use super::{Engine, Task};

impl Engine<'_> {
    /// Returns the task with the gateway's name for it.
    pub(super) fn submit(&mut self, task: Task) -> Task {
        let lane = self.lane(task);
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
        let job = self.job(task);
        let request = self.reader.request(job, lane.kind, self.setup.max_tokens_of(lane));
        let node = lane.node.unwrap_or_else(|| self.setup.fleet.node_of(task.lane, task.job));
        let node = (node + usize::from(self.nodes.is_dead(self.now, node))) % self.setup.fleet.loads.len();
        let submit = |pacer: &mut Pacer, now| pacer.submit(now, caller, request, 4 * job.input());
        let id = (node, self.nodes.act(self.now, node, submit).expect("one gateway is left"));
        let task = Task { paced: Some(id), ..task };
        self.waiting.insert(id, (task, None));
        self.log(task, format_args!("submitted, {}, retry {}", lane.priority.name(), task.retry));
        task
    }

    pub(super) fn tell(&mut self, task: Task, event: impl FnOnce(&mut Pacer, Time, CallId)) {
        if let Some((node, id)) = task.paced {
            self.nodes.act(self.now, node, |pacer, now| event(pacer, now, id));
        }
    }

    pub(super) fn is_cut_off(&self, task: Task) -> bool {
        task.paced.is_some_and(|(node, _)| self.nodes.is_dead(self.now, node))
    }

    pub(super) fn abandon(&mut self, task: Task) {
        if let Some(id) = task.paced {
            self.waiting.remove(&id);
        }
        self.tell(task, |pacer, now, id| pacer.on_end(now, id, Ending::Abandoned));
    }

    pub(super) fn on_refusal(&mut self, task: Task, refused: &Refused) {
        let Refused { kind, retry_after, .. } = *refused;
        let Some(id) = task.paced else {
            self.log(task, format_args!("REFUSED: {kind:?}, retry-after {retry_after:?}"));
            return self.fail(task, retry_after, !kind.should_retry());
        };
        if self.is_cut_off(task) {
            return self.fail(task, None, false);
        }
        let (head, refusal) = self.reader.refusal(refused);
        let cause = refusal.cause.name();
        let fault = if refused.is_fault { " (a fault)" } else { "" };
        let remaining = head.readings.map(|reading| reading.remaining);
        self.log(
            task,
            format_args!(
                "REFUSED: {kind:?}{fault}, read as {cause}, retry-after {retry_after:?}, remaining {:?}",
                &remaining[..3]
            ),
        );
        self.waiting.insert(id, (task, refusal.retry_after));
        self.tell(task, |pacer, now, id| pacer.on_refusal(now, id, &head, &refusal));
    }

    pub(super) fn on_death(&mut self, dead: usize) {
        let cut_off: Vec<_> = self.waiting.extract_if(.., |(node, _), _| *node == dead).collect();
        cut_off.into_iter().for_each(|(_, (task, _))| self.fail(task, None, false));
    }

    pub(super) fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Record(_, attempt) => {
                if let Some(cause) = attempt.waited_for {
                    *self.report.held.entry(cause).or_default() += attempt.queued.as_secs_f64();
                }
                if self.setup.keeps_attempts {
                    self.report.attempts.push((self.elapsed(), *attempt));
                }
            }
            Action::Notify(_, notice) => {
                if self.setup.keeps_timeline {
                    self.report.timeline.push((self.elapsed(), format!("NOTICE from node {node}: {notice}")));
                }
                if node == 0 {
                    self.report.notices.push((self.elapsed(), notice));
                }
            }
            Action::Decide(id, verdict) => {
                let (task, asked) =
                    self.waiting.remove(&(node, id)).expect("one verdict for each call that waits");
                self.obey(task, verdict, asked);
            }
        }
    }

    fn obey(&mut self, task: Task, verdict: Verdict, asked: Option<Duration>) {
        match verdict {
            Verdict::Send { waited_for } => self.send(task, waited_for),
            Verdict::Relay { is_final, .. } => {
                self.log(task, format_args!("{verdict:?}"));
                self.fail(task, asked, is_final);
            }
            Verdict::TurnAway { retry_after, .. } => {
                self.log(task, format_args!("{verdict:?}"));
                self.report.turned_away += 1;
                self.fail(task, Some(Duration::from_secs(retry_after.as_secs())), false);
            }
        }
    }
}
