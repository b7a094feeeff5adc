use super::Guess;

const MEMORY: u32 = 500;
/// In standard deviations. A value this far out suggests that the traffic has changed.
const SURPRISE: f64 = 4.0;

/// A running mean and variance: exact at first, then over about the last `MEMORY` values.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Average {
    pub count: u32,
    pub mean: f64,
    pub variance: f64,
}

impl Average {
    pub fn add(&mut self, value: f64) {
        let deviation = value - self.mean;
        self.add_evenly(value);
        if deviation.abs() > SURPRISE * self.variance.sqrt() {
            self.count = self.count.div_ceil(2);
        }
    }

    /// For a mean that many calls are added up by, where rare large values must weigh no more than others.
    pub fn add_evenly(&mut self, value: f64) {
        self.count = (self.count + 1).min(MEMORY);
        let weight = 1.0 / f64::from(self.count);
        let deviation = value - self.mean;
        self.mean += weight * deviation;
        self.variance = (1.0 - weight) * (self.variance + weight * deviation * deviation);
    }

    /// Few values say little about the spread, so it starts wide.
    pub fn guess(&self) -> Option<Guess> {
        let unseen = (self.mean / 2.0).powi(2) / f64::from(self.count);
        (self.count > 0).then_some(Guess { tokens: self.mean, variance: self.variance + unseen })
    }
}
