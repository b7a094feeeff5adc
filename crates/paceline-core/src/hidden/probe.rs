//! When to try more than a learned limit allows: slowly, only while it binds, and half as often
//! after each try that fails.

use crate::Time;

/// A limit that has not bound for this many of its intervals is tried again anyway.
const IDLE_INTERVALS: f64 = 20.0;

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

    /// Counts an admission, and says whether it is time to try more.
    pub fn on_admission(&mut self, now: Time, binds: bool) -> bool {
        self.held_back += f64::from(binds);
        let patience = if self.trying { 1.0 } else { 2f64.powi(self.refusals - 1) };
        let intervals =
            if self.refusals == 0 { 1.0 } else { now.since(self.since) / (self.seconds * patience) };
        let is_due =
            intervals >= IDLE_INTERVALS || (intervals >= 1.0 && self.held_back >= self.calls * patience);
        if is_due {
            if self.trying {
                self.refusals = self.refusals.min(1);
            }
            (self.trying, self.held_back, self.since) = (true, 0.0, now);
        }
        is_due
    }
}
