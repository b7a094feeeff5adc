//! The most calls that the API ran at once for one organization. A record's `in_flight` would also
//! count the calls that were about to be refused, and may leave out those of other gateways.

use std::collections::VecDeque;

use paceline_core::{Cause, Fate, Record};

const LIVES_KEPT: usize = 1_024;

#[derive(Debug, Default)]
pub(super) struct Overlap {
    /// When the last calls that finished began and ended, and how many were running at that end.
    lives: VecDeque<(u64, u64, u32)>,
    /// From the first refusal on: how often a call began with so many others running.
    seen: Vec<u64>,
}

impl Overlap {
    /// Gives the most calls that are known so far to have run at once with this one.
    pub fn add(&mut self, Record { attempt, ended_ms, .. }: &Record) -> u32 {
        if attempt.fate == Fate::Failed(Cause::Concurrency) {
            self.seen.resize(LIVES_KEPT + 1, 0);
        }
        if attempt.fate != Fate::Finished {
            return 0;
        }
        // Our view of a call is a little longer than the API's at both ends.
        let duration = (attempt.duration.as_millis() as u64).min(*ended_ms);
        let edge = (duration / 10).min(100);
        let began = ended_ms - duration + edge;
        let ended = ended_ms - edge;
        if !self.seen.is_empty() {
            let overlapping =
                self.lives.iter().rev().take_while(|life| life.1 > began).filter(|life| life.0 <= began);
            self.seen[overlapping.count()] += 1;
        }
        let mut most = 1;
        for (_, _, running) in self.lives.iter_mut().rev().take_while(|life| life.1 > began) {
            *running += 1;
            most = most.max(*running);
        }
        if self.lives.len() == LIVES_KEPT {
            self.lives.pop_front();
        }
        self.lives.push_back((began, ended, 1));
        most
    }

    /// The highest count that is not much rarer than the one below: a reply that reaches us late
    /// seems to overlap the next call.
    pub fn cap(&self) -> Option<usize> {
        let is_usual = |pair: &[u64]| pair[1] > 0 && 3 * pair[1] >= pair[0];
        (!self.seen.is_empty())
            .then(|| self.seen.windows(2).rposition(is_usual).map_or(1, |others| others + 2))
    }
}
