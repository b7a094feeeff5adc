//! How long replies are and how fast they come, learned from finished calls.

use super::Estimate;

/// A running mean and variance: exact at first, then over about the last `MEMORY` values.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Average {
    pub count: u32,
    mean: f64,
    variance: f64,
}

const MEMORY: u32 = 500;

impl Average {
    pub fn add(&mut self, value: f64) {
        self.count = (self.count + 1).min(MEMORY);
        let (weight, deviation) = (1.0 / f64::from(self.count), value - self.mean);
        self.mean += weight * deviation;
        self.variance = (1.0 - weight) * (self.variance + weight * deviation * deviation);
        // Far outside the usual, so the traffic may have changed: remember less.
        if deviation * deviation > 16.0 * self.variance {
            self.count = self.count.div_ceil(2);
        }
    }

    /// Few values say little about the spread, so it starts wide.
    pub fn estimate(&self) -> Option<Estimate> {
        let unseen = (self.mean / 2.0).powi(2) / f64::from(self.count);
        (self.count > 0).then_some(Estimate { tokens: self.mean, variance: self.variance + unseen })
    }
}

/// Fits `duration = delay + tokens ÷ speed`.
#[derive(Debug)]
pub(crate) struct Pace {
    /// Seconds to the first token.
    pub delay: f64,
    pub tokens_per_second: f64,
    /// The squared relative error of `produced`.
    pub scatter: f64,
    tokens: Average,
    seconds: Average,
    covariance: f64,
    /// Real output ÷ what its stream suggested.
    stream_ratio: Average,
}

impl Default for Pace {
    fn default() -> Self {
        let (tokens, seconds) = Default::default();
        Self {
            delay: 0.0,
            tokens_per_second: 60.0,
            scatter: 0.3 * 0.3,
            tokens,
            seconds,
            covariance: 0.0,
            stream_ratio: Average::default(),
        }
    }
}

impl Pace {
    pub fn is_learned(&self) -> bool {
        self.tokens.count > 0
    }

    pub fn produced(&self, age: f64) -> f64 {
        (age - self.delay).max(0.0) * self.tokens_per_second
    }

    pub fn duration(&self, tokens: f64) -> f64 {
        self.delay + tokens / self.tokens_per_second
    }

    /// What to multiply a stream's own count by, and the squared relative error of the result.
    pub fn stream_correction(&self) -> (f64, f64) {
        let Average { count, mean, variance } = self.stream_ratio;
        let unseen = 0.2 * 0.2 / f64::from(count + 1).powi(2);
        if count == 0 { (1.0, unseen) } else { (mean, variance / (mean * mean) + unseen) }
    }

    pub fn learn_stream(&mut self, real: f64, suggested: f64) {
        self.stream_ratio.add((real / suggested.max(1.0)).clamp(0.1, 100.0));
    }

    pub fn mean_duration(&self) -> f64 {
        self.seconds.mean
    }

    pub(super) fn learn(&mut self, tokens: f64, seconds: f64) {
        let error = (self.produced(seconds) - tokens) / tokens.max(self.tokens.mean).max(1.0);
        let deviations = (tokens - self.tokens.mean) * (seconds - self.seconds.mean);
        self.tokens.add(tokens);
        self.seconds.add(seconds);
        let weight = 1.0 / f64::from(self.tokens.count);
        self.covariance = (1.0 - weight) * (self.covariance + weight * deviations);
        self.scatter += 0.1 * ((error * error).min(1.0) - self.scatter);

        let (mean_tokens, mean_seconds) = (self.tokens.mean.max(1.0), self.seconds.mean.max(1e-6));
        // Replies of one length cannot tell delay from speed; the ridge then puts all down to speed.
        let ridge = (0.1 * mean_tokens).powi(2);
        let slope = (self.covariance + ridge * mean_seconds / mean_tokens) / (self.tokens.variance + ridge);
        self.delay = (mean_seconds - slope * mean_tokens).clamp(0.0, 0.8 * mean_seconds);
        self.tokens_per_second = (mean_tokens / (mean_seconds - self.delay)).clamp(1.0, 5000.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_and_speed_are_told_apart() {
        let mut pace = Pace::default();
        for tokens in [100.0, 500.0, 250.0, 900.0, 50.0].repeat(4) {
            pace.learn(tokens, 2.0 + tokens / 100.0);
        }
        assert!((pace.delay - 2.0).abs() < 0.1, "{pace:?}");
        assert!((pace.tokens_per_second - 100.0).abs() < 2.0, "{pace:?}");
    }
}
