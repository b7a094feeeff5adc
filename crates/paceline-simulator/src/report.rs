//! What a run leaves behind. Times are seconds from the start.

use std::collections::BTreeMap;

use paceline_core::{Attempt, Cause, Notice};
use paceline_emulator::{RefusalKind, Stats};

use crate::judge::{COLD_START, rate_refusals};

/// A call that the API accepted.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub lane: usize,
    pub at: f64,
    /// From the program's making the call until it left for the API.
    pub waited: f64,
    pub duration: f64,
    /// Requests, input and output, as charged.
    pub cost: [f64; 3],
}

/// An attempt that the API refused, or that could not reach it.
#[derive(Clone, Copy, Debug)]
pub struct RefusedAttempt {
    pub lane: usize,
    pub sent_at: f64,
    pub kind: RefusalKind,
    /// No pacing could have avoided it.
    pub is_fault: bool,
}

/// What became of one job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    pub began: Option<f64>,
    /// The last time that the API accepted it.
    pub admission: Option<Admission>,
    /// When it finished or was given up.
    pub ended: Option<f64>,
    pub is_finished: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub calls: usize,
    pub finished: usize,
    pub turned_away: usize,
    /// Accepted calls that were cancelled because their caller's patience ran out.
    pub paid_in_vain: usize,
    /// Until the last call had finished or was given up.
    pub seconds: f64,
    /// The seconds for which each limit held calls in a gateway.
    pub held: BTreeMap<Cause, f64>,
    /// To the store, by all nodes.
    pub round_trips: usize,
    pub admissions: Vec<Admission>,
    pub refused: Vec<RefusedAttempt>,
    /// By lane, then by job.
    pub fates: Vec<Vec<Fate>>,
    /// What outside traffic had taken by the last admission.
    pub outside: [f64; 3],
    pub notices: Vec<(f64, Notice)>,
    /// With the time at which each ended, if the set-up asks for them.
    pub attempts: Vec<(f64, Attempt)>,
    /// Every event in words, if the set-up asks for that.
    pub timeline: Vec<(f64, String)>,
    pub api: Stats,
}

impl Report {
    /// Refusals by a limit, of calls sent after a cold start was over.
    pub fn warm_refusals(&self) -> usize {
        rate_refusals(self).filter(|refused| refused.sent_at >= COLD_START).count()
    }
}

pub(crate) fn percentile(sorted: &[f64], percent: usize) -> Option<f64> {
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}
