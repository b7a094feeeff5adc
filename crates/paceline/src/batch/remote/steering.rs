//! `--by`: which requests wait for Message Batches, which are taken back from it, and which go directly.

use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

use paceline_journal::text::span;

use super::deadline::{TimeEstimate, Work};
use crate::batch::input::Input;

pub struct Steering {
    by: SystemTime,
    pub whole: Duration,
    /// Batches have been quick, so until then they get more even if time is short.
    trusted_until: Instant,
}

#[derive(Default)]
pub struct Plan {
    /// So many of the newest submissions.
    pub cancel: usize,
    /// So many from the queue's front go directly, and so many of the rest may be submitted.
    pub send_directly: usize,
    pub submit: usize,
}

impl Steering {
    pub fn new(by: SystemTime) -> Self {
        let whole = by.duration_since(SystemTime::now()).unwrap_or_default();
        Self { by, whole, trusted_until: Instant::now() }
    }

    /// By the wall clock, which goes on while the machine sleeps.
    pub fn left(&self) -> Duration {
        self.by.duration_since(SystemTime::now()).unwrap_or_default()
    }

    pub fn on_batch_done(&mut self, took: Duration) {
        if self.left() > 6 * took {
            self.trusted_until = Instant::now() + 2 * took;
        }
    }

    /// `submitted` is newest first, and `backlog` is what the direct calls have yet to do.
    pub fn decide(
        &self,
        estimate: &TimeEstimate,
        input: &Input,
        backlog: &Work,
        queue: &VecDeque<u32>,
        submitted: &[Work],
    ) -> Plan {
        let mut local = Work::of(input, queue.iter().copied());
        local.extend(backlog);
        let mut all = local.clone();
        submitted.iter().for_each(|work| all.extend(work));
        let is_tight = estimate.safe_time(&all) + estimate.margin >= estimate.left;
        let is_last_moment = estimate.left <= estimate.margin;
        if !is_tight || (Instant::now() < self.trusted_until && !is_last_moment) {
            return Plan { submit: queue.len(), ..Plan::default() };
        }
        let rows_until = |is_enough: &dyn Fn(&Work) -> bool| {
            let mut work = backlog.clone();
            let is_wanted = |row: &&u32| {
                let is_wanted = !is_enough(&work);
                work.add(input, **row as usize, 1.0);
                is_wanted
            };
            queue.iter().take_while(is_wanted).count()
        };
        // What cannot be done directly in time has a chance only at Message Batches.
        let has_surplus =
            estimate.least_time(&local) > estimate.left && estimate.left > 2.0 * estimate.margin;
        let kept = if has_surplus {
            rows_until(&|work| estimate.safe_time(work) >= estimate.left)
        } else {
            queue.len()
        };
        let can_be_done = |work: &&Work| {
            local.extend(work);
            is_last_moment || estimate.least_time(&local) <= estimate.left
        };
        Plan {
            cancel: submitted.iter().take_while(can_be_done).count(),
            send_directly: rows_until(&|work| estimate.is_kept_busy_by(work)).min(kept),
            submit: queue.len() - kept,
        }
    }
}

/// Tells the user whether direct calls could do all the work in the time that is left.
pub fn outlook(estimate: &TimeEstimate, work: &Work, left: Duration) -> String {
    let needed = estimate.least_time(work);
    let time = span(needed + estimate.reply);
    let left = span(left.as_secs_f64());
    match needed > estimate.left {
        true => format!(
            "the time cannot be met at your limits: direct calls need {time}, and {left} is left. It can be met only if \
             Message Batches is quick, so both are used"
        ),
        false => format!(
            "{left} is left; direct calls would need {time}, and the rest is sent directly if time runs short"
        ),
    }
}
