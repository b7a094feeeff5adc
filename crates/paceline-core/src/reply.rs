//! What the core needs to know of a reply.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::Digest;

/// One of the per-minute budgets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dimension {
    Requests,
    InputTokens,
    OutputTokens,
    /// Input and output together, as a workspace's budget counts them.
    Tokens,
}

impl Dimension {
    pub const ALL: [Self; 4] = [Self::Requests, Self::InputTokens, Self::OutputTokens, Self::Tokens];
    /// Those that a whole pool has.
    pub(crate) const OF_POOL: [Self; 3] = [Self::Requests, Self::InputTokens, Self::OutputTokens];

    pub(crate) fn counts_output(self) -> bool {
        matches!(self, Self::OutputTokens | Self::Tokens)
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["requests", "input tokens", "output tokens", "tokens"][*self as usize])
    }
}

/// One budget as a reply's headers state it. A missing or absurd value is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub limit: Option<u64>,
    pub remaining: Option<u64>,
    /// Seconds from the reply's `date` until the budget is full again. Often negative.
    pub full_in: Option<f64>,
}

/// How exact an API's headers are.
#[derive(Clone, Copy, Debug)]
pub struct HeaderPrecision {
    /// The most by which a remaining number of tokens is rounded, either way.
    pub token_rounding: f64,
    /// The most by which the time until a budget is full is wrong, either way.
    pub reset_rounding: Duration,
    /// By [`Dimension`]: the figure is sampled as the reply leaves, and not as the call is admitted.
    pub dates_from_reply: [bool; 4],
}

/// What a reply's headers say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub organization: Option<Digest>,
    pub workspace: Option<Digest>,
    /// Indexed by [`Dimension`]. `Tokens` is empty when it is merely input plus output.
    pub readings: [Reading; 4],
    /// It states a subscription's usage, and no per-minute budget.
    pub subscription: bool,
}

impl Head {
    /// The lowest remaining ÷ limit among the stated budgets, from 0 to 1.
    pub fn headroom(&self) -> Option<f64> {
        self.readings.iter().filter_map(Reading::headroom).reduce(f64::min)
    }
}

impl Reading {
    pub fn headroom(&self) -> Option<f64> {
        Some((self.remaining? as f64 / self.limit? as f64).min(1.0))
    }
}

/// Why a call was refused, failed or was held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Requests,
    InputTokens,
    OutputTokens,
    Workspace,
    Ramp,
    Concurrency,
    Overloaded,
    ServerError,
    /// Nothing was sent.
    Unreachable,
    /// A 429 that names no budget.
    Unknown,
    SpendCap,
    Oversize,
    NotEntitled,
    Subscription,
    /// Sent, and then broken off: it may have run.
    Interrupted,
}

impl Cause {
    /// The API could not serve the call, and no limit is to blame.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Overloaded | Self::ServerError | Self::Unreachable)
    }

    /// No wait that a call could bear will help.
    pub(crate) fn is_lasting(self) -> bool {
        matches!(self, Self::SpendCap | Self::Oversize | Self::NotEntitled | Self::Subscription)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl From<Dimension> for Cause {
    fn from(dimension: Dimension) -> Self {
        [Self::Requests, Self::InputTokens, Self::OutputTokens, Self::Workspace][dimension as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub cause: Cause,
    pub retry_after: Option<Duration>,
    /// The budget that the message names, whatever the cause.
    pub dimension: Option<Dimension>,
    /// The per-minute rate limit that the message states.
    pub limit: Option<u64>,
    pub ramp: RampFigures,
    /// The API said `x-should-retry: false`.
    pub is_final: bool,
    /// Its limit is on something that few calls have, such as a new schema, so no other call need wait.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spares_others: bool,
}

impl From<Cause> for Refusal {
    fn from(cause: Cause) -> Self {
        Self {
            cause,
            retry_after: None,
            dimension: None,
            limit: None,
            ramp: RampFigures::default(),
            is_final: false,
            spares_others: false,
        }
    }
}

/// What a ramp refusal's message states, in tokens per minute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RampFigures {
    pub allowance: Option<u64>,
    pub step: Option<u64>,
    /// The allowance is renewed "at the next minute boundary".
    pub by_clock_minute: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    /// Neither read from the cache nor written to it.
    pub input: u64,
    pub cache_write: u64,
    pub cache_read: u64,
    pub output: u64,
}

impl Tokens {
    /// The whole prompt, cached or not.
    pub fn prompt(&self) -> u64 {
        self.input.saturating_add(self.cache_write).saturating_add(self.cache_read)
    }
}

/// What a call has used so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// All iterations that ran on the requested model's pool.
    pub tokens: Tokens,
    /// Iterations that ran on other pools, by pool name: advisors and fallbacks.
    pub elsewhere: Vec<(Arc<str>, Tokens)>,
    /// The reply's id, by which a thread continues it.
    pub reply: Option<Digest>,
    /// The last iteration that answered, if it lists any. A thread goes on from that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_turn: Option<Tokens>,
}
