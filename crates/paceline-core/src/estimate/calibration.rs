//! Turns a prompt's uncalibrated size into tokens, with one weight per kind of content. A Kalman
//! filter learns the weights from `usage`, and so also knows how far to trust each estimate.

use super::Guess;
use crate::Size;

const KINDS: usize = Size::KINDS;
/// Prior variances: of each weight alone, and of all together, as with another tokenizer.
const OWN_VARIANCE: f64 = 0.3 * 0.3;
const SHARED_VARIANCE: f64 = 0.15 * 0.15;
/// Added per observation, so that the weights follow traffic that changes.
const DRIFT: f64 = 0.002 * 0.002;
/// Tokens of error that even a tiny prompt has.
const LEAST_ERROR: f64 = 8.0;

#[derive(Debug)]
pub(super) struct Calibration {
    weights: [f64; KINDS],
    covariance: [[f64; KINDS]; KINDS],
    /// The squared relative error that no weights could remove.
    scatter: f64,
}

impl Default for Calibration {
    fn default() -> Self {
        let prior = |row, column| SHARED_VARIANCE + if row == column { OWN_VARIANCE } else { 0.0 };
        let covariance = std::array::from_fn(|row| std::array::from_fn(|column| prior(row, column)));
        Self { weights: [1.0; KINDS], covariance, scatter: 0.08 * 0.08 }
    }
}

fn dot(a: &[f64; KINDS], b: &[f64; KINDS]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Calibration {
    pub fn tokens(&self, size: &Size) -> f64 {
        dot(&self.weights, &size.0.map(f64::from))
    }

    pub fn estimate(&self, size: &Size) -> Guess {
        let size = size.0.map(f64::from);
        let tokens = dot(&self.weights, &size);
        let of_weights = dot(&self.covariance.map(|row| dot(&row, &size)), &size);
        Guess { tokens, variance: of_weights.max(0.0) + self.scatter * tokens * tokens }
    }

    pub fn learn(&mut self, size: &Size, real: f64) {
        let Guess { tokens, variance } = self.estimate(size);
        let variance = variance + LEAST_ERROR * LEAST_ERROR;
        // Squared standard deviations. An outlier widens the variance more than it moves the weights.
        let surprise = (real - tokens).powi(2) / variance;
        let variance = variance * (surprise / 16.0).max(1.0);
        let size = size.0.map(f64::from);
        let gain = self.covariance.map(|row| dot(&row, &size));
        for (kind, row) in self.covariance.iter_mut().enumerate() {
            self.weights[kind] =
                (self.weights[kind] + gain[kind] * (real - tokens) / variance).clamp(0.02, 20.0);
            row.iter_mut().zip(gain).for_each(|(cell, other)| *cell -= gain[kind] * other / variance);
            if size[kind] > 0.0 {
                row[kind] += DRIFT * surprise.clamp(1.0, 1e3);
            }
        }
        if tokens > 10.0 * LEAST_ERROR {
            self.scatter = (self.scatter * (0.92 + 0.08 * surprise.min(25.0))).clamp(1e-4, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Content;

    #[test]
    fn prose_and_japanese_are_calibrated_apart() {
        let mut calibration = Calibration::default();
        let (prose, japanese) = (Size::of(Content::Letters, 2000.0), Size::of(Content::Ideographs, 2000.0));
        for _ in 0..5 {
            calibration.learn(&prose, 1500.0);
            calibration.learn(&japanese, 3000.0);
        }
        assert!((calibration.estimate(&prose).tokens - 1500.0).abs() < 30.0);
        assert!((calibration.estimate(&japanese).tokens - 3000.0).abs() < 60.0);
        let unseen = calibration.estimate(&Size::of(Content::Alphabets, 2000.0));
        assert!(unseen.variance > 4.0 * calibration.estimate(&prose).variance);
    }

    #[test]
    fn one_absurd_usage_does_not_spoil_the_weights() {
        let mut calibration = Calibration::default();
        let prose = Size::of(Content::Letters, 1000.0);
        (0..20).for_each(|_| calibration.learn(&prose, 1000.0));
        calibration.learn(&prose, 1e15);
        assert!((calibration.estimate(&prose).tokens - 1000.0).abs() < 50.0);
    }
}
