//! The most calls that the API ran at once for one organization, once it has refused one for that.
//! A record's `in_flight` would also count the calls that were about to be refused.

use std::collections::VecDeque;

use paceline_core::{Cause, Fate, Record};

const LIVES_KEPT: usize = 1_024;

#[derive(Debug, Default)]
pub(super) struct Overlap {
    /// When the last calls that finished began and ended.
    lives: VecDeque<(u64, u64)>,
    pub most: Option<usize>,
}

impl Overlap {
    pub fn add(&mut self, Record { attempt, ended_ms, .. }: &Record) {
        if attempt.fate == Fate::Failed(Cause::Concurrency) {
            self.most.get_or_insert(1);
        }
        if attempt.fate != Fate::Finished {
            return;
        }
        // Our view of a call is a little longer than the API's at both ends.
        let duration = (attempt.duration.as_millis() as u64).min(*ended_ms);
        let edge = (duration / 10).min(100);
        let (began, ended) = (ended_ms - duration + edge, ended_ms - edge);
        if let Some(most) = &mut self.most {
            let overlapping =
                self.lives.iter().rev().take_while(|life| life.1 > began).filter(|life| life.0 <= began);
            *most = (*most).max(1 + overlapping.count());
        }
        if self.lives.len() == LIVES_KEPT {
            self.lives.pop_front();
        }
        self.lives.push_back((began, ended));
    }
}
