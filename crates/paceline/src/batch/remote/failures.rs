//! What becomes of a request that a batch has ended without billing.

use std::collections::HashMap;

use paceline_claude::Fault;

use super::{collecting::Unfinished, submission::Submission};
use crate::batch::summary::Stop;

/// How often a request is submitted in one run, while the API fails it or lets it expire.
const MOST_SUBMISSIONS: u8 = 3;

pub enum Next {
    SubmitAgain,
    WriteError {
        id: String,
        error: String,
    },
    /// It is left for a later run.
    Stop(Stop),
}

/// By row.
#[derive(Default)]
pub struct Failures(HashMap<u32, u8>);

impl Failures {
    pub fn contains(&self, row: u32) -> bool {
        self.0.contains_key(&row)
    }

    pub fn add(&mut self, row: u32, unfinished: Unfinished, submission: &Submission) -> Next {
        let earlier_failures = self.0.get(&row).copied().unwrap_or(0);
        let is_last = earlier_failures + 1 >= MOST_SUBMISSIONS;
        // A request that has failed is submitted without markers.
        let was_marked = submission.has_markers && earlier_failures == 0;
        if !matches!(unfinished, Unfinished::Cancelled) {
            self.0.insert(row, earlier_failures + 1);
        }
        match unfinished {
            Unfinished::Errored { fault: Fault::Account(_), .. } => Next::SubmitAgain,
            Unfinished::Errored { id, error, fault }
                if is_last || (fault == Fault::Request && !was_marked) =>
            {
                Next::WriteError { id, error }
            }
            Unfinished::Expired if is_last => {
                Next::Stop(Stop::new("expired", "requests have expired three times"))
            }
            Unfinished::Cancelled if !submission.is_cancelled => {
                Next::Stop(Stop::new("cancelled", "someone cancelled a batch"))
            }
            _ => Next::SubmitAgain,
        }
    }
}
