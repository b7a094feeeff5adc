//! The last quarter of an hour of each pool, in memory, so that the plots need no journal.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use paceline_core::{Attempt, Digest, Dimension, Fate, PoolStatus};
use paceline_journal::diagnosis::masked;
use serde::Serialize;

use super::counted_tokens;

pub const STEP: Duration = Duration::from_secs(2);
const STEPS_KEPT: usize = 450;
const MOST_POOLS: usize = 32;

/// Arrays are for requests, input and output, as in a diagnosis's timeline.
#[derive(Clone, Serialize)]
struct Step {
    at_ms: u64,
    used: [Option<f32>; 3],
    headroom: [Option<f32>; 3],
    refusals: u64,
    waiting: usize,
    in_flight: usize,
}

#[derive(Default)]
struct Track {
    steps: VecDeque<Step>,
    /// Since the last step.
    spent: [f64; 3],
    refusals: u64,
    /// The core lists an idle pool only if it knows its limits. Any other is plotted for as long
    /// as its last call is in view.
    steps_to_live: usize,
}

#[derive(Serialize)]
pub struct Plot {
    organization: String,
    pool: Arc<str>,
    steps: VecDeque<Step>,
}

type Tracks = HashMap<(Digest, Arc<str>), Track>;

#[derive(Default)]
pub struct History(Mutex<Tracks>);

impl History {
    fn tracks(&self) -> MutexGuard<'_, Tracks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, attempt: &Attempt) {
        if attempt.number == 0 || attempt.fate == Fate::Rejected {
            return;
        }
        let mut tracks = self.tracks();
        let Some(track) = track_of(&mut tracks, attempt.organization, &attempt.pool) else { return };
        track.steps_to_live = STEPS_KEPT;
        track.refusals += u64::from(matches!(attempt.fate, Fate::Failed(_)));
        if let Some([input, output]) = counted_tokens(attempt) {
            track.spent.iter_mut().zip([1, input, output]).for_each(|(sum, spent)| *sum += spent as f64);
        }
    }

    /// Ends a step.
    pub fn sample(&self, at_ms: u64, pools: &[PoolStatus]) {
        let mut tracks = self.tracks();
        for pool in pools.iter().filter(|pool| !pool.budgets.is_empty()) {
            track_of(&mut tracks, pool.organization, &pool.pool);
        }
        tracks.retain(|(organization, name), track| {
            let pool = pools.iter().find(|pool| pool.organization == *organization && pool.pool == *name);
            track.end_step(at_ms, pool);
            pool.is_some() || track.steps_to_live > 0
        });
    }

    pub fn plots(&self) -> Vec<Plot> {
        let plot = |((organization, pool), track): (&(Digest, Arc<str>), &Track)| Plot {
            organization: masked("org", *organization),
            pool: pool.clone(),
            steps: track.steps.clone(),
        };
        self.tracks().iter().map(plot).collect()
    }
}

fn track_of<'a>(tracks: &'a mut Tracks, organization: Digest, pool: &Arc<str>) -> Option<&'a mut Track> {
    let key = (organization, pool.clone());
    (tracks.len() < MOST_POOLS || tracks.contains_key(&key)).then(|| tracks.entry(key).or_default())
}

impl Track {
    fn end_step(&mut self, at_ms: u64, pool: Option<&PoolStatus>) {
        let budget = |index: usize| {
            let mut budgets = pool?.budgets.iter();
            budgets.find(|budget| budget.dimension == Dimension::ALL[index] && budget.workspace.is_none())
        };
        let (spent, minutes) = (std::mem::take(&mut self.spent), STEP.as_secs_f64() / 60.0);
        if self.steps.len() == STEPS_KEPT {
            self.steps.pop_front();
        }
        self.steps.push_back(Step {
            at_ms,
            used: std::array::from_fn(|index| Some((spent[index] / (budget(index)?.limit * minutes)) as f32)),
            headroom: std::array::from_fn(|index| Some(budget(index)?.headroom as f32)),
            refusals: std::mem::take(&mut self.refusals),
            waiting: pool.map_or(0, |pool| pool.waiting),
            in_flight: pool.map_or(0, |pool| pool.in_flight),
        });
        self.steps_to_live = self.steps_to_live.saturating_sub(1);
    }
}
