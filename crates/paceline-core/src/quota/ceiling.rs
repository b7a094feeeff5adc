//! Limits that no header corrects: the operator's ceilings and ramps, and a node's share of a fleet's limit.

use std::time::Duration;

use super::{
    bucket::Bucket,
    demand::{Demand, Room, Wait},
    history::History,
};
use crate::{Cause, Dimension, RampSetting, Reason, Time, time::MINUTE};

/// A minute, and a second for a window that slides in whole seconds.
const RAMP_WINDOW: Duration = Duration::from_secs(61);
/// Assumed: the vendor says only that the peak decays after quiet periods.
const PEAK_MEMORY: Duration = Duration::from_secs(300);
/// A ramp is checked only on admission, so output that is further off than this does not count yet.
const OUTPUT_LOOKAHEAD: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Ceiling {
    pub dimension: Dimension,
    pub reason: Reason,
    pub bucket: Bucket,
    /// The refill to leave in it.
    pub margin: Duration,
}

impl Ceiling {
    pub fn room(&self, now: Time) -> Room {
        let Bucket { capacity, rate, .. } = self.bucket;
        Room { level: self.bucket.level(now), capacity, rate, margin: rate.over(self.margin) }
    }

    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        demand.wait_for(self.dimension, self.room(now)).because(self.reason)
    }
}

/// A minute may use the recent peak plus a step. Minutes slide, and a peak counts only once it is a minute old,
/// which is safe whether the API's minutes slide or not.
#[derive(Debug)]
pub(super) struct ConfiguredRamp {
    pub dimension: Dimension,
    setting: RampSetting,
    peak: f64,
    peak_at: Time,
}

impl ConfiguredRamp {
    pub fn new(dimension: Dimension, setting: RampSetting) -> Self {
        Self { dimension, setting, peak: 0.0, peak_at: Time::default() }
    }

    pub fn allowance(&self) -> f64 {
        (self.peak + self.setting.step.get() as f64).max(self.setting.start.get() as f64)
    }

    pub fn advance(&mut self, now: Time, history: &History) {
        let previous = history.total(now - RAMP_WINDOW - MINUTE, now - RAMP_WINDOW, self.dimension);
        if previous >= self.peak || now.since(self.peak_at) > PEAK_MEMORY {
            self.peak = previous;
            self.peak_at = now;
        }
    }

    pub fn check(&self, now: Time, demand: &Demand, history: &History) -> Wait {
        let cost = match self.dimension {
            Dimension::OutputTokens => {
                demand.other_output.tokens.min(demand.other_output.speed.over(OUTPUT_LOOKAHEAD))
            }
            dimension => demand.cost.of(dimension) + demand.ahead.of(dimension),
        };
        // The errors of a cold start's estimates all lean one way, so they add up to more than is usual.
        let error = 6.0 * demand.variance.of(self.dimension).max(0.0).sqrt();
        let used = history.total(now - RAMP_WINDOW, now, self.dimension);
        let oldest =
            history.between(now - RAMP_WINDOW, now, self.dimension).find(|&(_, amount)| amount > 0.0);
        match oldest.filter(|_| used + cost + error > self.allowance()) {
            Some((at, _)) => {
                let leaves = (at + RAMP_WINDOW).since(now) + Duration::from_millis(1);
                Wait::new(leaves, Cause::Ramp, Reason::Ceiling)
            }
            None => Wait::default(),
        }
    }
}

/// `part` of a bucket, with that part of what is in it.
pub(super) fn part_of(now: Time, room: Room, part: f64) -> Bucket {
    let mut bucket = Bucket::full(now, room.capacity * part, room.rate * part);
    bucket.set_level(now, room.level * part);
    bucket
}
