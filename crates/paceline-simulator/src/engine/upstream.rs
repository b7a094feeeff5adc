//! An attempt's way over the network to the API, and its reply's way back.

use std::time::Duration;

use paceline_core::{Cause, Ending, Head, Usage};
use paceline_emulator::{Accepted, Call, Refused};

use super::{Engine, Event, Task};
use crate::{
    reading::{self, MODEL},
    report::{Admission, RefusedAttempt},
};

/// Tokens between a stream's reports of its progress.
const PROGRESS_EVERY: u64 = 256;

impl Engine<'_> {
    pub(super) fn send(&mut self, task: Task, waited_for: Option<Cause>) {
        let waited = (self.now - task.began).as_secs_f64();
        let cause = waited_for.map_or("nothing", Cause::name);
        self.log(task, format_args!("sent after {waited:.2} s, held for {cause}"));
        let is_replaced = self.lane(task).keeps_line;
        if is_replaced && !task.is_replaced {
            self.take_job(task.lane);
        }
        self.over_network(Event::Arrive(Task { sent: self.now, is_replaced, ..task }));
    }

    pub(super) fn offer(&mut self, task: Task) -> Result<Accepted, Refused> {
        let job = self.job(task);
        let lane = self.lane(task);
        let call = Call {
            model: MODEL,
            key: &lane.api_key(),
            workspace: reading::workspace(lane.key),
            prompt: &reading::blocks(job),
            output_tokens: job.output,
            max_tokens: if self.setup.states_true_output {
                job.output
            } else {
                self.setup.max_tokens_of(lane)
            },
            streamed: job.streamed,
        };
        self.api.arrive(self.now, &call)
    }

    pub(super) fn arrive(&mut self, task: Task) {
        match self.offer(task) {
            Ok(accepted) => self.admit(task, accepted),
            Err(refused) => {
                self.report.refused.push(RefusedAttempt {
                    lane: task.lane,
                    sent_at: (task.sent - self.setup.start).as_secs_f64(),
                    kind: refused.kind,
                    is_fault: refused.is_fault,
                });
                self.over_network(Event::Refused(task, Box::new(refused)));
            }
        }
    }

    pub(super) fn send_head(&mut self, task: Task, accepted: Accepted) {
        let head = self.reader.head(self.lane(task).key, self.api.gauges(self.now, accepted.id));
        self.over_network(Event::Head(task, accepted, Box::new(head)));
        if !self.job(task).streamed {
            self.api.finish(self.now, accepted.id);
        }
    }

    pub(super) fn on_head(&mut self, task: Task, accepted: Accepted, head: &Head) {
        let remaining = head.readings.map(|reading| reading.remaining);
        self.log(task, format_args!("head, remaining {:?}", &remaining[..3]));
        self.stop_timeout(task);
        self.tell(task, |pacer, now, id| pacer.on_head(now, id, head, true));
        if !self.job(task).streamed {
            return self.on_end(task, accepted);
        }
        if task.paced.is_some() {
            self.tell(task, |pacer, now, id| {
                pacer.on_prompt_usage(now, id, &reading::tokens(accepted.usage))
            });
            self.schedule_progress(task, accepted);
        }
        self.at(accepted.ends_at, Event::EndLeaves(task, accepted));
    }

    pub(super) fn send_end(&mut self, task: Task, accepted: Accepted) {
        self.api.finish(self.now, accepted.id);
        self.over_network(Event::End(task, accepted));
    }

    pub(super) fn on_end(&mut self, task: Task, accepted: Accepted) {
        if self.is_cut_off(task) {
            return self.fail(task, None, false);
        }
        self.log(task, format_args!("ended"));
        let usage = Usage { tokens: reading::tokens(accepted.usage), ..Usage::default() };
        let ending =
            if accepted.broken { Ending::Failed(Cause::Interrupted) } else { Ending::Complete(usage) };
        self.tell(task, |pacer, now, id| pacer.on_end(now, id, ending));
        self.report.finished += usize::from(!accepted.broken);
        self.fate(task).is_finished = !accepted.broken;
        self.close_connection(task);
        self.end_task(task);
    }

    pub(super) fn admit(&mut self, task: Task, accepted: Accepted) {
        let input = accepted.usage.charged_input();
        let output = accepted.usage.output_tokens;
        self.log(task, format_args!("accepted: {input} in, {output} out"));
        let admission = Admission {
            lane: task.lane,
            at: self.elapsed(),
            waited: (task.sent - task.began).as_secs_f64(),
            duration: (accepted.ends_at - self.now).as_secs_f64(),
            cost: [1, input, output].map(|amount| amount as f64),
        };
        let is_late = self.setup.lateness_limit.is_some_and(|limit| admission.waited > limit.seconds);
        self.late_calls += usize::from(is_late);
        self.report.admissions.push(admission);
        self.fate(task).admission = Some(admission);
        if self.setup.api.outside_share > 0.0 {
            let outside = self.api.stats().outside;
            self.report.outside = [outside.requests, outside.input_tokens, outside.output_tokens];
        }
        self.on_accepted(task, accepted.id);
        self.at(accepted.first_byte_at, Event::HeadLeaves(task, accepted));
    }

    /// Hidden output comes first, and takes its time like any other.
    fn schedule_progress(&mut self, task: Task, accepted: Accepted) {
        let output = accepted.usage.output_tokens;
        let hidden = self.job(task).hidden_output.min(output);
        let span = accepted.ends_at - accepted.first_byte_at;
        for shown in (PROGRESS_EVERY..output - hidden).step_by(PROGRESS_EVERY as usize) {
            let at = self.now + span.mul_f64((hidden + shown) as f64 / output as f64);
            // A stream's bytes give only a rough count of its tokens.
            self.at(at, Event::Progress(task, shown * 9 / 10));
        }
    }

    pub(super) fn over_network(&mut self, event: Event) {
        let network = self.setup.network;
        let latency = Duration::from_secs_f64(network.delay + network.jitter * self.random.f64());
        self.at(self.now + latency, event);
    }
}
