//! A bucket that holds less than a minute's limit, and whose `remaining` counts down from there. Left
//! unnoticed, the refill that it spills would pass for outside traffic. A near `reset` gives it away.

use std::ops::Range;

/// A bucket that holds this much of the limit is taken to hold all of it.
const WHOLE: f64 = 0.75;
/// Seconds of refill. A rounded figure can make a bucket seem to hold nothing.
const SHALLOWEST: f64 = 0.5;

#[derive(Debug, Default)]
pub(super) struct Brim {
    /// The most that it has certainly held.
    least: f64,
    has_seemed_shallow: bool,
    highest_level: f64,
}

impl Brim {
    /// `capacity` is what one header allows.
    pub fn observe(&mut self, capacity: Range<f64>, limit: f64) {
        self.least = self.least.max(capacity.start);
        self.has_seemed_shallow |= capacity.end < WHOLE * limit;
    }

    /// What it holds, if that is well under the limit.
    pub fn capacity(&self, limit: f64) -> Option<f64> {
        (self.has_seemed_shallow && self.least < WHOLE * limit)
            .then(|| self.least.max(SHALLOWEST * limit / 60.0))
    }

    pub fn on_level(&mut self, level: f64) {
        self.highest_level = self.highest_level.max(level);
    }

    /// The highest level that headers have shown, or the limit once they have come near it.
    pub fn highest(&self, limit: f64) -> f64 {
        if self.highest_level < WHOLE * limit { self.highest_level } else { limit }
    }

    /// The highest level that is worth waiting for.
    pub fn reach(&self, limit: f64) -> f64 {
        if self.least < WHOLE * limit && self.capacity(limit).is_none() { self.highest(limit) } else { limit }
    }

    /// What to add to `remaining` for it to count down from the limit.
    pub fn shortfall(&self, limit: f64) -> f64 {
        self.capacity(limit).map_or(0.0, |capacity| limit - capacity)
    }
}
