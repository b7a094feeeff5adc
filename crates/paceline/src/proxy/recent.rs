//! How calls have fared in the last minute.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
};

use paceline_core::{Cause, Fate, Record, Shed};
use paceline_journal::{diagnosis::limit_name, now_ms};
use serde::{Deserialize, Serialize};

const STEP_MS: u64 = 10_000;
const STEPS: u64 = 6;

#[derive(Default, Serialize, Deserialize)]
pub struct LastMinute {
    pub finished: u64,
    /// By what is to blame, in words.
    pub failed: BTreeMap<String, u64>,
}

/// Each step's number, and its counts by what was to blame. `None` counts the calls that finished.
type Steps = VecDeque<(u64, BTreeMap<Option<&'static str>, u64>)>;

#[derive(Default)]
pub struct Recent(Mutex<Steps>);

impl Recent {
    pub fn add(&self, Record { attempt, details, ended_ms, .. }: &Record) {
        let blame = match attempt.fate {
            Fate::Finished if attempt.number > 0 => None,
            Fate::Finished | Fate::Abandoned => return,
            Fate::Rejected if details.status == Some(401) => Some("a key that the API does not take"),
            Fate::Rejected => Some("requests that the API rejects"),
            Fate::Failed(cause) => Some(limit_name(cause)),
            Fate::TurnedAway(Shed::DailyBudget | Shed::MonthlyBudget) => Some("a tenant's spent budget"),
            Fate::TurnedAway(Shed::QueueFull) => Some("a full queue"),
            Fate::TurnedAway(Shed::Deadline) => Some("a wait longer than their deadline"),
            Fate::TurnedAway(Shed::ShuttingDown) => Some(limit_name(Cause::Interrupted)),
        };
        self.count(*ended_ms, blame);
    }

    pub fn add_unknown_token(&self) {
        self.count(now_ms(), Some("unknown tokens"));
    }

    pub fn last_minute(&self) -> LastMinute {
        let mut all = LastMinute::default();
        for (blame, &count) in self.steps(now_ms() / STEP_MS).iter().flat_map(|(_, counts)| counts) {
            match *blame {
                Some(blame) => *all.failed.entry(blame.into()).or_default() += count,
                None => all.finished += count,
            }
        }
        all
    }

    fn count(&self, at_ms: u64, blame: Option<&'static str>) {
        let step = at_ms / STEP_MS;
        let mut steps = self.steps(step);
        if steps.back().is_none_or(|(last, _)| *last < step) {
            steps.push_back((step, BTreeMap::new()));
        }
        if let Some((_, counts)) = steps.back_mut() {
            *counts.entry(blame).or_default() += 1;
        }
    }

    fn steps(&self, now: u64) -> MutexGuard<'_, Steps> {
        let mut steps = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        steps.retain(|(step, _)| now.abs_diff(*step) <= STEPS);
        steps
    }
}
