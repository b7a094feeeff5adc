//! Traffic that spends a budget without passing through us, seen as a lasting gap between the level that
//! we predict and the level that the API reports.

use std::time::Duration;

use crate::{
    Time,
    amounts::{FadingSum, Rate},
    time::seconds,
};

/// Two periods of a neighbour that bursts twice a minute.
type Sum = FadingSum<60>;

/// A shorter watch cannot tell a neighbour from a stale header.
const LEAST_WATCH: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct Outside {
    gaps: Sum,
    seconds: Sum,
    /// The part of `gaps` that errors of our own could explain.
    noise: Sum,
    /// Whether the newest gap was counted, and with it the errors of our estimates.
    is_counting: bool,
}

impl Outside {
    /// `None` is a span that shows no traffic but ours.
    pub fn learn(&mut self, now: Time, gap: Option<f64>, span: Duration, noise: f64) {
        self.is_counting = gap.is_some();
        self.gaps.add(now, gap.unwrap_or(0.0));
        self.seconds.add(now, span.as_secs_f64());
        // The gaps of a noisy moment fade slowly, and so must its noise.
        self.noise.raise_to(now, noise);
    }

    /// An earlier gap turned out to be the error of one of our estimates.
    pub fn explain(&mut self, now: Time, amount: f64) {
        if self.is_counting {
            self.gaps.add(now, -amount);
        }
    }

    /// The more clearly the gap stands out from the noise, the more of it counts.
    pub fn rate(&self, now: Time) -> Rate {
        let gaps = self.gaps.get(now);
        if gaps <= 0.0 {
            return Rate::default();
        }
        let clear = (2.0 * (gaps - self.noise.get(now))).clamp(0.0, gaps);
        Rate::of(clear, seconds(self.seconds.get(now)).max(LEAST_WATCH))
    }
}
