//! The patience of callers that leave sooner than they state, learned from when they hang up.
//!
//! A call too old to be answered in time is only passed over, and if its caller is still there afterwards, that
//! counts against the belief.

use std::{collections::VecDeque, time::Duration};

use crate::{Digest, Time, recent::Recent, time::SECOND};

const CALLERS_KEPT: usize = 10_000;
const OUTCOMES_KEPT: usize = 9;
/// Fewer may be people who changed their minds.
const LEAST_HANG_UPS: usize = 3;
/// A timeout ends calls at ages within this factor of the usual one. People cancel at any age.
const ALIKE: f64 = 1.25;
/// Programs often stop reading once they have enough, and after like waits. Only a timer is this exact.
const ALIKE_WHILE_READING: f64 = 1.02;
/// How much later than any other a caller must still be there to have outlasted them.
const TIMER_SPREAD: f64 = 1.1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Patience {
    /// Most callers are still there at this age.
    pub least: Duration,
    /// None is at this one.
    pub most: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HangUp {
    pub age: Duration,
    /// Its reply had begun.
    pub was_reading: bool,
}

impl HangUp {
    fn is_near(&self, usual: Duration) -> bool {
        let factor = if self.was_reading { ALIKE_WHILE_READING } else { ALIKE };
        (usual.div_f64(factor)..=usual.mul_f64(factor)).contains(&self.age)
    }
}

#[derive(Debug, Default)]
struct Outcomes {
    /// The last few, or `None` for a caller that outlasted them.
    hang_ups: VecDeque<Option<HangUp>>,
    last_counted: Option<Time>,
}

/// For each group of callers.
#[derive(Debug)]
pub(super) struct HangUps(Recent<Outcomes>);

impl Default for HangUps {
    fn default() -> Self {
        Self(Recent::new(CALLERS_KEPT))
    }
}

impl HangUps {
    pub fn patience(&self, callers: Digest) -> Option<Patience> {
        let outcomes = &self.0.get(callers)?.hang_ups;
        let mut alike: Vec<_> = outcomes.iter().flatten().collect();
        alike.sort_unstable();
        let median = alike.get(alike.len() / 2)?.age;
        alike.retain(|hang_up| hang_up.is_near(median));
        let is_habit = alike.len() >= LEAST_HANG_UPS && 2 * alike.len() > outcomes.len();
        is_habit.then(|| Patience {
            least: alike[alike.len() / 4].age,
            most: alike[alike.len() - 1].age.mul_f64(TIMER_SPREAD),
        })
    }

    /// Hang-ups at one moment count once, since a program that is killed ends all its calls together.
    pub fn on_hang_up(&mut self, now: Time, callers: Digest, hang_up: HangUp) {
        let last = &mut self.0.entry(callers).last_counted;
        if last.is_none_or(|last| now.since(last) >= SECOND) {
            *last = Some(now);
            self.add(callers, Some(hang_up));
        }
    }

    pub fn on_still_there(&mut self, callers: Digest, age: Duration) {
        if self.patience(callers).is_some_and(|patience| age >= patience.most) {
            self.add(callers, None);
        }
    }

    fn add(&mut self, callers: Digest, outcome: Option<HangUp>) {
        let outcomes = &mut self.0.entry(callers).hang_ups;
        outcomes.push_front(outcome);
        outcomes.truncate(OUTCOMES_KEPT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patience_after(ages: &[u64], gap: Duration, was_reading: bool) -> Option<[u64; 2]> {
        let mut hang_ups = HangUps::default();
        for (index, &age) in (0..).zip(ages) {
            let hang_up = HangUp { age: Duration::from_secs(age), was_reading };
            hang_ups.on_hang_up(Time::default() + index * gap, Digest(1), hang_up);
        }
        hang_ups.patience(Digest(1)).map(|patience| [patience.least.as_secs(), patience.most.as_secs()])
    }

    #[test]
    fn only_hang_ups_at_like_ages_are_a_timeout() {
        assert_eq!(patience_after(&[1, 1, 300], SECOND, false), None);
        assert_eq!(patience_after(&[3, 20, 45, 8, 120], SECOND, false), None);
        assert_eq!(patience_after(&[30, 2, 30, 300, 30], SECOND, false), Some([30, 33]));
    }

    #[test]
    fn callers_that_stop_reading_show_a_timeout_only_by_one_exact_age() {
        assert_eq!(patience_after(&[28, 33, 30, 35, 31], SECOND, true), None);
        assert_eq!(patience_after(&[30, 30, 30], SECOND, true), Some([30, 33]));
    }

    #[test]
    fn a_program_that_is_killed_shows_no_timeout() {
        assert_eq!(patience_after(&[30; 50], Duration::from_millis(1), false), None);
    }
}
