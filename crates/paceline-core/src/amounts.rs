//! How much is spent, and how fast. These are estimates, so they are not whole numbers.

use std::{
    ops::{Add, AddAssign, Mul, Sub, SubAssign},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{Dimension, Time, time::seconds};

/// Shortfalls below this are floating-point error.
const NEGLIGIBLE: f64 = 1e-6;

/// A quantity of each budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Amounts {
    pub requests: f64,
    pub input: f64,
    pub output: f64,
}

impl Amounts {
    pub fn output(output: f64) -> Self {
        Self { output, ..Self::default() }
    }

    pub fn only(self, dimension: Dimension) -> Self {
        match dimension {
            Dimension::Requests => Self { requests: self.requests, ..Self::default() },
            Dimension::InputTokens => Self { input: self.input, ..Self::default() },
            Dimension::OutputTokens => Self::output(self.output),
            Dimension::Tokens => Self { requests: 0.0, ..self },
        }
    }

    /// The part that is charged on admission.
    pub fn without_output(self) -> Self {
        Self { output: 0.0, ..self }
    }

    pub fn of(self, dimension: Dimension) -> f64 {
        match dimension {
            Dimension::Requests => self.requests,
            Dimension::InputTokens => self.input,
            Dimension::OutputTokens => self.output,
            Dimension::Tokens => self.input + self.output,
        }
    }

    pub fn scaled(self, factor: f64) -> Self {
        self.zip(self, |amount, _| amount * factor)
    }

    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            requests: combine(self.requests, other.requests),
            input: combine(self.input, other.input),
            output: combine(self.output, other.output),
        }
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amounts {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// Requests or tokens in a span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Rate(f64);

impl Rate {
    pub const fn per_second(amount: f64) -> Self {
        Self(amount)
    }

    pub const fn per_minute(amount: f64) -> Self {
        Self(amount / 60.0)
    }

    pub fn of(amount: f64, span: Duration) -> Self {
        Self(amount / span.as_secs_f64().max(NEGLIGIBLE))
    }

    pub fn over(self, span: Duration) -> f64 {
        self.0 * span.as_secs_f64()
    }

    pub fn time_for(self, amount: f64) -> Duration {
        if amount > NEGLIGIBLE { seconds(amount / self.0) } else { Duration::ZERO }
    }

    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }
}

impl Add for Rate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Rate {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul<f64> for Rate {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0 * factor)
    }
}

/// A sum of about the last `MEMORY_SECONDS` of what was added.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FadingSum<const MEMORY_SECONDS: u64> {
    sum: f64,
    at: Time,
}

impl<const MEMORY_SECONDS: u64> FadingSum<MEMORY_SECONDS> {
    const MEMORY: Duration = Duration::from_secs(MEMORY_SECONDS);

    pub fn add(&mut self, now: Time, amount: f64) {
        self.sum = self.get(now) + amount;
        self.at = self.at.max(now);
    }

    pub fn raise_to(&mut self, now: Time, least: f64) {
        self.add(now, (least - self.get(now)).max(0.0));
    }

    pub fn get(&self, now: Time) -> f64 {
        // Most sums stay empty, and the power is dear.
        if self.sum == 0.0 {
            return 0.0;
        }
        self.sum * (-now.since(self.at).div_duration_f64(Self::MEMORY)).exp()
    }

    pub fn rate(&self, now: Time) -> Rate {
        Rate::of(self.get(now), Self::MEMORY)
    }
}
