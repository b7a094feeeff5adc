//! Callers can cause a line of the log with each call, so only so many are written.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

const LINES_A_MINUTE: u64 = 300;

/// When the minute began, and the lines asked for since.
pub(crate) struct LogBudget(Mutex<(Instant, u64)>);

impl LogBudget {
    pub fn new() -> Self {
        Self(Mutex::new((Instant::now(), 0)))
    }

    pub fn allows_line(&self) -> bool {
        let (began, lines) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if began.elapsed() >= Duration::from_secs(60) {
            if let left_out @ 1.. = lines.saturating_sub(LINES_A_MINUTE) {
                tracing::warn!("{left_out} lines were left out of the log");
            }
            *began = Instant::now();
            *lines = 0;
        }
        *lines += 1;
        if *lines == LINES_A_MINUTE + 1 {
            tracing::warn!("over {LINES_A_MINUTE} lines in a minute; the rest of this minute's are left out");
        }
        *lines <= LINES_A_MINUTE
    }
}
