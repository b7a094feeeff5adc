//! How far each factor can be raised before each limit stops it.

use paceline_core::{Cause, Dimension};
use serde::Serialize;

use super::{
    call::{Call, amount},
    limits::Limit,
    sample::Shape,
};

/// The share of a ceiling that is safe. A load above it leaves the budget thin.
pub const SAFE_SHARE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Factor {
    Rate,
    Concurrency,
    Input,
    Output,
}

impl Factor {
    pub const ALL: [Self; 4] = [Self::Rate, Self::Concurrency, Self::Input, Self::Output];

    pub fn name(self) -> &'static str {
        ["rate", "concurrency", "input size", "output length"][self as usize]
    }

    pub fn unit(self) -> &'static str {
        ["calls a minute", "calls in flight", "input tokens a call", "output tokens a call"][self as usize]
    }
}

/// The mean of some served calls.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Profile {
    /// Less what was read from the cache.
    pub input_tokens: f64,
    pub cache_read_tokens: f64,
    pub output_tokens: f64,
    pub seconds: f64,
}

impl Profile {
    pub fn of<'a>(calls: impl Iterator<Item = &'a Call>) -> Self {
        let served: Vec<&Call> = calls.filter(|call| call.is_served()).collect();
        let mean = |figure: fn(&Call) -> f64| {
            served.iter().fold(0.0, |sum, call| sum + figure(call)) / served.len().max(1) as f64
        };
        Self {
            input_tokens: mean(Call::charged_input),
            cache_read_tokens: mean(|call| call.tokens.cache_read as f64),
            output_tokens: mean(|call| call.tokens.output as f64),
            seconds: mean(|call| call.ended - call.sent),
        }
    }

    /// The sample as it is. Its first call is left out if there are more, since that one fills the cache.
    pub fn of_sample(calls: &[Call]) -> Self {
        let plain = || calls.iter().filter(|call| call.is_served() && call.shape == Shape::default());
        Self::of(plain().skip(usize::from(plain().count() > 1)))
    }

    /// The setting at which `limit` is used up, if the factor can use it up. Sizes are raised at `per_minute`.
    pub fn ceiling(&self, factor: Factor, per_minute: f64, limit: &Limit) -> Option<f64> {
        let Self { input_tokens: input, output_tokens: output, seconds, .. } = *self;
        let each = limit.counts.map_or(seconds / 60.0, |dimension| amount(dimension, input, output));
        let rate = limit.available() / each;
        let for_each_call = limit.available() / per_minute;
        let ceiling = match (factor, limit.counts) {
            (Factor::Rate, _) => rate,
            (Factor::Concurrency, None) => limit.value,
            (Factor::Concurrency, _) => rate * seconds / 60.0,
            (Factor::Input, Some(Dimension::InputTokens | Dimension::Tokens)) => for_each_call - each + input,
            (Factor::Output, Some(Dimension::OutputTokens | Dimension::Tokens)) => {
                for_each_call - each + output
            }
            // A longer reply is in flight for longer.
            (Factor::Output, None) => output * rate / per_minute,
            _ => return None,
        };
        ceiling.is_finite().then_some(ceiling.max(0.0))
    }

    /// The limit that the factor meets first, and the setting at which it does.
    pub fn first_limit(&self, factor: Factor, per_minute: f64, limits: &[Limit]) -> Option<(Limit, f64)> {
        let ceilings =
            limits.iter().filter_map(|limit| Some((*limit, self.ceiling(factor, per_minute, limit)?)));
        ceilings.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

pub fn request_limit(limits: &[Limit]) -> Option<f64> {
    limits.iter().find(|limit| limit.name == Cause::Requests).map(|limit| limit.value)
}
