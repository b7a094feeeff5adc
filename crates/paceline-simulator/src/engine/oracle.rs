//! A sender that can see the limiter. It serves calls in order, each as soon as it fits, and is never
//! refused by a limit. It shows what a draw allows.

use std::{collections::VecDeque, time::Duration};

use super::{
    callers::Callers,
    upstream::Upstream,
    world::{Event, Task, World},
};

const LOOK_EVERY: Duration = Duration::from_millis(40);

#[derive(Default)]
pub(super) struct Oracle {
    line: VecDeque<Task>,
}

impl Oracle {
    pub fn join(&mut self, world: &mut World, task: Task) {
        if self.line.is_empty() {
            world.at(world.now, Event::ServeLine);
        }
        self.line.push_back(task);
    }

    pub fn serve(&mut self, world: &mut World, callers: &mut Callers, upstream: &mut Upstream) {
        while let Some(first) = self.line.pop_front() {
            let task = Task { sent: world.now, ..first };
            if !callers.is_connected(task) {
                continue;
            }
            match upstream.offer(world, task) {
                Ok(accepted) => callers.on_accepted(task, accepted.id),
                // A key that never gets through must not hold the line.
                Err(refused) if refused.is_fault && world.lane(task).leaves_at.is_some() => {
                    world.over_network(Event::Refused(task, Box::new(refused)));
                }
                Err(_) => {
                    self.line.push_front(task);
                    world.at(world.now + LOOK_EVERY, Event::ServeLine);
                    return;
                }
            }
        }
    }
}
