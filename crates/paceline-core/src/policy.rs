//! What the operator may set. The defaults need no setting.

use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroU64},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Digest, Dimension};

/// A class that has gone unserved for this long behind a higher one's line gets one call through.
pub(crate) const STARVED_AFTER: Duration = Duration::from_secs(15);

/// Highest first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Priority {
    Interactive,
    #[default]
    Normal,
    Background,
}

impl Priority {
    pub const ALL: [Self; 3] = [Self::Interactive, Self::Normal, Self::Background];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl FromStr for Priority {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|priority| name.trim().eq_ignore_ascii_case(priority.name()));
        known.ok_or("the allowed values are interactive, normal and background")
    }
}

/// How long and how often Paceline tries on a call's behalf.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effort {
    /// For queueing and retrying together. It never cuts a reply in progress. With none, a call waits for as
    /// long as its caller does.
    pub deadline: Option<Duration>,
    /// With none, attempts last as long as the deadline.
    pub attempts: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RampSetting {
    /// Tokens allowed in the first minute after a quiet time.
    pub start: NonZeroU64,
    /// What each minute may add to the recent peak.
    pub step: NonZeroU64,
}

/// Limits of the operator's own, under those that the API states.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ceilings {
    pub requests_per_minute: Option<NonZeroU64>,
    pub input_tokens_per_minute: Option<NonZeroU64>,
    pub output_tokens_per_minute: Option<NonZeroU64>,
    /// The part of each stated limit to use, above 0 and up to 1.
    pub share: Option<f64>,
    pub input_ramp: Option<RampSetting>,
    pub output_ramp: Option<RampSetting>,
}

impl Ceilings {
    /// The ceiling on a budget whose stated limit is `limit`.
    pub(crate) fn on(&self, dimension: Dimension, limit: Option<f64>) -> Option<f64> {
        let fixed = match dimension {
            Dimension::Requests => self.requests_per_minute,
            Dimension::InputTokens => self.input_tokens_per_minute,
            Dimension::OutputTokens => self.output_tokens_per_minute,
            Dimension::Tokens => None,
        };
        let shared = self.share.zip(limit).map(|(share, limit)| share * limit);
        fixed.map(|fixed| fixed.get() as f64).into_iter().chain(shared).reduce(f64::min)
    }
}

/// A configured group of callers that share the quota as one.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub name: Arc<str>,
    pub weight: f64,
    pub highest_priority: Priority,
    /// In place of the policy's.
    pub auto_cache: Option<bool>,
    pub limits: TenantLimits,
}

/// For all of a tenant's calls together, whatever their model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantLimits {
    /// Requests, input tokens and output tokens.
    pub per_minute: [Option<NonZeroU64>; 3],
    pub max_in_flight: Option<NonZeroU32>,
    pub daily_budget_usd: Option<f64>,
    pub monthly_budget_usd: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Policy {
    /// Indexed by [`Priority`].
    pub effort: [Effort; 3],
    /// How long a caller that states no timeout is taken to wait.
    pub assumed_patience: Duration,
    /// The first retry's window. It doubles up to `longest_backoff`.
    pub first_backoff: Duration,
    pub longest_backoff: Duration,
    /// Learn and record, but neither pace nor retry.
    pub observe: bool,
    /// Add cache breakpoints to calls that do not say otherwise.
    pub auto_cache: bool,
    pub max_queued_calls: usize,
    pub max_queued_bytes: u64,
    /// Per organization.
    pub max_in_flight: Option<u32>,
    pub ceilings: Ceilings,
    /// By pool name. What these leave unset comes from `ceilings`.
    pub pool_ceilings: BTreeMap<String, Ceilings>,
    /// By an id that is the same in every run and on every node.
    pub tenants: BTreeMap<Digest, Tenant>,
    /// The tenant that the digest of a key, or of a workspace id, belongs to.
    pub members: BTreeMap<Digest, Digest>,
    /// For callers that belong to no tenant.
    pub highest_priority: Priority,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            effort: Default::default(),
            assumed_patience: Duration::from_secs(600),
            first_backoff: Duration::from_secs(1),
            longest_backoff: Duration::from_secs(8),
            observe: false,
            auto_cache: false,
            max_queued_calls: 100_000,
            max_queued_bytes: 1 << 30,
            max_in_flight: None,
            ceilings: Ceilings::default(),
            pool_ceilings: BTreeMap::new(),
            tenants: BTreeMap::new(),
            members: BTreeMap::new(),
            highest_priority: Priority::Interactive,
        }
    }
}

impl Policy {
    /// What the ceilings leave of a pool's limit per minute. `None` if there is neither.
    pub fn usable(&self, pool: &str, dimension: Dimension, limit: Option<f64>) -> Option<f64> {
        self.ceilings_of(pool).on(dimension, limit).into_iter().chain(limit).reduce(f64::min)
    }

    pub(crate) fn ceilings_of(&self, pool: &str) -> Ceilings {
        let own = self.pool_ceilings.get(pool).copied().unwrap_or_default();
        let all = self.ceilings;
        Ceilings {
            requests_per_minute: own.requests_per_minute.or(all.requests_per_minute),
            input_tokens_per_minute: own.input_tokens_per_minute.or(all.input_tokens_per_minute),
            output_tokens_per_minute: own.output_tokens_per_minute.or(all.output_tokens_per_minute),
            share: own.share.or(all.share),
            input_ramp: own.input_ramp.or(all.input_ramp),
            output_ramp: own.output_ramp.or(all.output_ramp),
        }
    }

    /// The most jitter that may follow the given failure, counted from 1.
    pub(crate) fn backoff_window(&self, failures: u32) -> Duration {
        let doubled = self.first_backoff.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.longest_backoff)
    }
}
