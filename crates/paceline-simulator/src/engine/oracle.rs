//! A sender that can see the limiter. It serves calls in order, each as soon as it fits, and is never
//! refused by a limit. It shows what a draw allows.

use std::time::Duration;

use super::{Engine, Event, Task};

const LOOK_EVERY: Duration = Duration::from_millis(40);

impl Engine<'_> {
    pub(super) fn join_line(&mut self, task: Task) {
        if self.line.is_empty() {
            self.at(self.now, Event::ServeLine);
        }
        self.line.push_back(task);
    }

    pub(super) fn serve_line(&mut self) {
        while let Some(first) = self.line.pop_front() {
            let task = Task { sent: self.now, ..first };
            if !self.is_connected(task) {
                continue;
            }
            match self.offer(task) {
                Ok(accepted) => self.admit(task, accepted),
                // A key that never gets through must not hold the line.
                Err(refused) if refused.is_fault && self.lane(task).leaves_at.is_some() => {
                    self.over_network(Event::Refused(task, Box::new(refused)));
                }
                Err(_) => {
                    self.line.push_front(task);
                    self.at(self.now + LOOK_EVERY, Event::ServeLine);
                    return;
                }
            }
        }
    }
}
