//! An accepted call, from its admission until its reply has gone out.

use std::time::Duration;

use fastrand::Rng;

use crate::{cache::Entry, call::Accepted, gauges::Readings, pool::Cost, settings::Settings};

/// Whose budgets a call draws on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub pool: usize,
    pub workspace: u64,
}

#[derive(Debug)]
pub(crate) struct Flight {
    pub scope: Scope,
    pub phase: Phase,
    pub accepted: Accepted,
    pub streamed: bool,
    pub admitted_at: Duration,
    pub first_token_at: Duration,
    pub tokens_per_second: f64,
    pub cost: Cost,
    pub at_admission: Readings,
    pub cache_writes: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Phase {
    Reading,
    Generating,
    Stopped,
}

pub(crate) struct Speed {
    pub first_token: Duration,
    pub tokens_per_second: f64,
}

impl Flight {
    pub fn generated_by(&self, now: Duration) -> u64 {
        let tokens = now.saturating_sub(self.first_token_at).as_secs_f64() * self.tokens_per_second;
        (tokens.round() as u64).min(self.accepted.usage.output_tokens)
    }
}

impl Speed {
    pub fn draw(settings: &Settings, rng: &mut Rng) -> Self {
        let first_token = Duration::from_secs_f64(vary(settings.first_token_seconds, rng));
        // Multiples of 1/1024 add and subtract exactly, so a pool's total speed returns to zero.
        let tokens_per_second = (vary(settings.tokens_per_second, rng) * 1024.0).round() / 1024.0;
        Self { first_token, tokens_per_second }
    }
}

/// Up to 20% either side of `value`.
pub(crate) fn vary(value: f64, rng: &mut Rng) -> f64 {
    value * (0.8 + 0.4 * rng.f64())
}
