//! What people do without Paceline.

use std::time::Duration;

use fastrand::Rng;

use crate::{Job, Setup};

/// The official SDKs' wait before a retry, counted from 0.
pub(crate) fn sdk_backoff(retry: u32, asked: Option<Duration>, random: &mut Rng) -> Duration {
    let seconds = (0.5 * 2f64.powi(retry.min(8) as i32)).min(8.0) * (1.0 - 0.25 * random.f64());
    asked.filter(|asked| !asked.is_zero()).unwrap_or(Duration::from_secs_f64(seconds))
}

/// Knows the limits and the mean reply, estimates input as we do before calibration, and knows
/// nothing of caches or neighbours.
pub(crate) struct FixedPacer {
    per_second: [f64; 3],
    mean_output: f64,
    free_at: Duration,
}

impl FixedPacer {
    pub fn new(setup: &Setup) -> Self {
        let per_second =
            [setup.api.rpm, setup.api.itpm, setup.api.otpm].map(|limit| 0.9 * limit as f64 / 60.0);
        let mean_output =
            setup.jobs().map(|job| job.output as f64).sum::<f64>() / setup.jobs().count() as f64;
        Self { per_second, mean_output, free_at: Duration::ZERO }
    }

    pub fn turn(&mut self, now: Duration, job: &Job) -> Duration {
        let cost = [1.0, job.prompt().iter().map(|piece| f64::from(piece.estimate)).sum(), self.mean_output];
        let seconds = cost.iter().zip(self.per_second).map(|(cost, rate)| cost / rate).fold(0.0, f64::max);
        let turn = self.free_at.max(now);
        self.free_at = turn + Duration::from_secs_f64(seconds);
        turn
    }
}
