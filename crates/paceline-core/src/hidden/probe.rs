//! When to try more than a learned limit allows: slowly, only while it binds, and half as often
//! after each try that fails.

use crate::Time;

/// A limit that seldom binds is tried again anyway after this many of its shortest intervals.
const IDLE_INTERVALS: f64 = 120.0;

/// Calls held back by a limit that is only assumed. One refusal in that many is cheap.
const FIRST_TRY_AFTER: f64 = 200.0;

#[derive(Debug)]
pub(super) struct Probe {
    /// The shortest interval between tries, in calls that the limit held back and in seconds.
    calls: f64,
    seconds: f64,
    refusals: i32,
    trying: bool,
    held_back: f64,
    since: Time,
    last_refusal: Option<Time>,
}

impl Probe {
    /// A deeper burst gains at most a minute's quota, once, so it is not worth many refusals.
    pub fn for_bursts() -> Self {
        Self::new(2_000.0, 60.0)
    }

    pub fn new(calls: f64, seconds: f64) -> Self {
        Self {
            calls,
            seconds,
            refusals: 0,
            trying: false,
            held_back: 0.0,
            since: Time::default(),
            last_refusal: None,
        }
    }

    /// Whether the refusal is news: those of calls that were in flight together are one signal.
    pub fn on_refusal(&mut self, now: Time, sent: Time) -> bool {
        if self.last_refusal.is_some_and(|last| sent <= last) {
            return false;
        }
        self.refusals = (self.refusals + 1).min(7);
        (self.trying, self.held_back, self.since, self.last_refusal) = (false, 0.0, now, Some(now));
        true
    }

    pub fn refusals(&self) -> i32 {
        self.refusals
    }

    /// Starts the wait for the next try, as another node has after so many refusals.
    pub fn restart(&mut self, now: Time, refusals: i32) {
        (self.refusals, self.trying, self.held_back, self.since) = (refusals.clamp(1, 7), false, 0.0, now);
    }

    /// Counts an admission, and says whether it is time to try more.
    pub fn on_admission(&mut self, now: Time, binds: bool) -> bool {
        self.held_back += f64::from(binds);
        let patience = if self.trying { 1.0 } else { 2f64.powi(self.refusals - 1) };
        let intervals = now.since(self.since) / (self.seconds * patience);
        let is_due = match self.refusals {
            0 => self.held_back >= FIRST_TRY_AFTER,
            _ => intervals >= IDLE_INTERVALS || (intervals >= 1.0 && self.held_back >= self.calls * patience),
        };
        if is_due {
            if self.trying {
                self.refusals = self.refusals.min(1);
            }
            (self.trying, self.held_back, self.since) = (true, 0.0, now);
        }
        is_due
    }
}
