//! The API's end of the network: it takes or refuses attempts, and sends their replies on their way.

use paceline_emulator::{Accepted, Api, Call, Refused};

use super::world::{Event, Task, World};
use crate::{
    reading::{self, MODEL},
    report::{Admission, RefusedAttempt},
};

pub(super) struct Upstream {
    pub api: Api,
    /// The calls that waited for longer than the set-up allows.
    pub late_calls: usize,
}

impl Upstream {
    pub fn offer(&mut self, world: &mut World, task: Task) -> Result<Accepted, Refused> {
        let job = world.job(task);
        let lane = world.lane(task);
        let call = Call {
            model: MODEL,
            key: &lane.api_key(),
            workspace: reading::workspace(lane.key),
            prompt: &reading::blocks(job),
            output_tokens: job.output,
            max_tokens: if world.setup.states_true_output {
                job.output
            } else {
                world.setup.max_tokens_of(lane)
            },
            streamed: job.streamed,
        };
        self.api.arrive(world.now, &call).inspect(|&accepted| self.start_reply(world, task, accepted))
    }

    /// `None` if it is refused.
    pub fn arrive(&mut self, world: &mut World, task: Task) -> Option<Accepted> {
        let refused = match self.offer(world, task) {
            Ok(accepted) => return Some(accepted),
            Err(refused) => refused,
        };
        world.report.refused.push(RefusedAttempt {
            lane: task.lane,
            sent_at: (task.sent - world.setup.start).as_secs_f64(),
            kind: refused.kind,
            is_fault: refused.is_fault,
        });
        world.over_network(Event::Refused(task, Box::new(refused)));
        None
    }

    pub fn send_head(&mut self, world: &mut World, task: Task, accepted: Accepted) {
        let gauges = self.api.gauges(world.now, accepted.id);
        world.over_network(Event::Head(task, accepted, gauges));
        if !world.job(task).streamed {
            self.api.finish(world.now, accepted.id);
        }
    }

    pub fn send_end(&mut self, world: &mut World, task: Task, accepted: Accepted) {
        self.api.finish(world.now, accepted.id);
        world.over_network(Event::End(task, accepted));
    }

    fn start_reply(&mut self, world: &mut World, task: Task, accepted: Accepted) {
        let input = accepted.usage.charged_input();
        let output = accepted.usage.output_tokens;
        world.log(task, format_args!("accepted: {input} in, {output} out"));
        let admission = Admission {
            lane: task.lane,
            at: world.elapsed(),
            waited: (task.sent - task.began).as_secs_f64(),
            duration: (accepted.ends_at - world.now).as_secs_f64(),
            cost: [1, input, output].map(|amount| amount as f64),
        };
        let is_late = world.setup.lateness_limit.is_some_and(|limit| admission.waited > limit.seconds);
        self.late_calls += usize::from(is_late);
        world.report.admissions.push(admission);
        world.fate(task).admission = Some(admission);
        if world.setup.api.outside_share > 0.0 {
            let outside = self.api.stats().outside;
            world.report.outside = [outside.requests, outside.input_tokens, outside.output_tokens];
        }
        world.at(accepted.first_byte_at, Event::HeadLeaves(task, accepted));
    }
}
