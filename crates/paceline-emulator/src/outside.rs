//! When an unseen client of the same organization calls, and how much it wants.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    flight::vary,
    settings::{Limits, Settings},
};

/// Above this rate several outside calls arrive as one, so that a huge request limit costs no more time.
const MOST_VISITS_PER_MINUTE: f64 = 600.0;

#[derive(Debug)]
pub(crate) struct Outside {
    share: f64,
    burst_seconds: Option<f64>,
    is_greedy: bool,
    rng: Rng,
    next_at: Duration,
}

pub(crate) struct Visit {
    pub at: Duration,
    /// Requests, input tokens and output tokens.
    pub wants: [f64; 3],
}

impl Outside {
    pub fn new(now: Duration, settings: &Settings, seed: u64) -> Option<Self> {
        (settings.outside_share > 0.0).then(|| {
            let mut outside = Self {
                share: settings.outside_share,
                burst_seconds: settings.outside_greedy.then_some(1.0).or(settings.outside_burst_seconds),
                is_greedy: settings.outside_greedy,
                rng: Rng::with_seed(seed),
                next_at: now,
            };
            outside.schedule(settings.limits());
            outside
        })
    }

    pub fn visit_by(&mut self, now: Duration, limits: Limits) -> Option<Visit> {
        let at = self.next_at;
        if at > now {
            return None;
        }
        self.schedule(limits);
        let minutes_of_quota = self.share * self.mean_gap_seconds(limits) / 60.0;
        // Single calls vary fivefold in size; the many calls of a burst average out.
        let size = if self.burst_seconds.is_some() { 1.0 } else { (1.0 + 4.0 * self.rng.f64()) / 3.0 };
        let per_minute = [limits.rpm as f64, limits.itpm as f64 * size, limits.otpm as f64 * size];
        Some(Visit { at, wants: per_minute.map(|amount| amount * minutes_of_quota) })
    }

    fn mean_gap_seconds(&self, limits: Limits) -> f64 {
        // At least one visit an hour keeps the gap within a `Duration`, however small the share.
        let per_minute = (self.share * limits.rpm as f64).clamp(1.0 / 60.0, MOST_VISITS_PER_MINUTE);
        self.burst_seconds.unwrap_or(60.0 / per_minute)
    }

    fn schedule(&mut self, limits: Limits) {
        let mean = self.mean_gap_seconds(limits);
        let gap = match self.burst_seconds {
            Some(_) if self.is_greedy => mean,
            Some(_) => vary(mean, &mut self.rng),
            None => mean * (1.0 - self.rng.f64()).ln().abs(),
        };
        self.next_at += Duration::from_secs_f64(gap);
    }
}
