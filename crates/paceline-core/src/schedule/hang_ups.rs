//! The patience of callers that do not state it, learned from when they hang up.
//!
//! It never turns a call away. A call too old to be answered in time is only passed over, and if its caller is
//! still there afterwards, that counts against the belief.

use std::{collections::VecDeque, time::Duration};

use crate::{Digest, recent::Recent};

const CALLERS_KEPT: usize = 10_000;
const OUTCOMES_KEPT: usize = 9;
/// Fewer may be people who changed their minds.
const LEAST_HANG_UPS: usize = 3;
/// How much later than any other a caller must still be there to have outlasted them.
const TIMER_SPREAD: f64 = 1.1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Patience {
    /// Most callers are still there at this age.
    pub least: Duration,
    /// None is at this one.
    pub most: Duration,
}

/// For each group of callers, the ages at which the last few hung up, or `None` for one that outlasted them.
#[derive(Debug)]
pub(super) struct HangUps(Recent<VecDeque<Option<Duration>>>);

impl Default for HangUps {
    fn default() -> Self {
        Self(Recent::new(CALLERS_KEPT))
    }
}

impl HangUps {
    pub fn patience(&self, callers: Digest) -> Option<Patience> {
        let outcomes = self.0.get(callers)?;
        let mut ages: Vec<_> = outcomes.iter().flatten().copied().collect();
        ages.sort_unstable();
        let is_habit = ages.len() >= LEAST_HANG_UPS && 2 * ages.len() > outcomes.len();
        is_habit.then(|| Patience {
            least: ages[ages.len() / 4],
            most: ages[ages.len() - 1].mul_f64(TIMER_SPREAD),
        })
    }

    pub fn on_hang_up(&mut self, callers: Digest, age: Duration) {
        self.add(callers, Some(age));
    }

    pub fn on_still_there(&mut self, callers: Digest, age: Duration) {
        if self.patience(callers).is_some_and(|patience| age >= patience.most) {
            self.add(callers, None);
        }
    }

    fn add(&mut self, callers: Digest, outcome: Option<Duration>) {
        let outcomes = self.0.entry(callers);
        outcomes.push_front(outcome);
        outcomes.truncate(OUTCOMES_KEPT);
    }
}
