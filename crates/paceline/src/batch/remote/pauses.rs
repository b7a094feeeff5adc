//! When Message Batches is next asked anything.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);
/// An absurd `retry-after` must not hold a run for good.
const LONGEST_ASKED: Duration = Duration::from_mins(15);
/// Each pause is this part of the time waited so far, so that news is never much later than that.
const PART: u32 = 8;

pub struct Pauses {
    since: Instant,
    until: Instant,
}

impl Pauses {
    pub fn new() -> Self {
        Self { since: Instant::now(), until: Instant::now() }
    }

    pub fn is_over(&self) -> bool {
        Instant::now() >= self.until
    }

    pub fn begin(&mut self, asked: Option<Duration>) {
        let pause = (self.since.elapsed() / PART).clamp(SHORTEST, LONGEST);
        self.until = Instant::now() + pause.max(asked.unwrap_or_default().min(LONGEST_ASKED));
    }
}
