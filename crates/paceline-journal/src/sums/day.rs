//! What was used in one day (UTC). This is a stored format.

use std::sync::Arc;

use paceline_core::{Fate, Priority, Record};
use serde::{Deserialize, Serialize};

use super::Sum;
use crate::diagnosis::masked;

const OTHERS: &str = "others";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UseKey {
    pub tenant: Arc<str>,
    pub is_configured: bool,
    pub model: Arc<str>,
    pub priority: Priority,
    /// If not, `priced_cost_usd` leaves these tokens out.
    pub is_priced: bool,
    /// Kept only for calls with no price, which are priced later.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fast: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Use {
    /// Those that finished.
    pub calls: u64,
    pub input_tokens: u64,
    pub cache_write_tokens: u64,
    pub cache_read_tokens: u64,
    pub output_tokens: u64,
    /// Of the calls whose model has a price.
    pub priced_cost_usd: f64,
    pub auto_cache_saved_usd: f64,
    pub waited_seconds: f64,
    pub longest_wait_seconds: f64,
    /// Attempts that got a 429 from the API, whether or not a later one finished.
    pub refusals: u64,
    /// Attempts that failed in any other way.
    pub failures: u64,
    /// Calls that Paceline answered unsent: with a time to come back, and because a budget was spent.
    pub turned_away: u64,
    pub over_budget: u64,
    /// Their callers hung up.
    pub abandoned: u64,
    /// Attempts that may have been billed, but whose tokens and cost are not known.
    pub unmeasured: u64,
}

/// The configured tenant, or else the one that the caller named, or else its key's mask.
pub fn tenant_of(Record { attempt, details, .. }: &Record) -> Arc<str> {
    let Some(named) = &details.tenant else { return masked("key", attempt.key).into() };
    match named.split_once('/') {
        Some((configured, _)) if attempt.account != attempt.key => configured.into(),
        _ => named.clone(),
    }
}

impl Sum for Use {
    type Key = UseKey;
    const TABLE: &str = "days";
    const STEP_MS: u64 = 86_400_000;
    const MOST_KEYS: u32 = 5_000;

    fn of(record: &Record) -> (u64, UseKey, Self) {
        let Record { attempt, details, .. } = record;
        let was_sent = attempt.number > 0;
        let tokens = attempt.tokens.unwrap_or_default();
        let is_priced = details.cost_usd.is_some() || attempt.tokens.is_none();
        let key = UseKey {
            tenant: tenant_of(record),
            is_configured: attempt.account != attempt.key,
            model: details.model.clone(),
            priority: attempt.priority,
            is_priced,
            is_fast: !is_priced && attempt.pool.ends_with("/fast"),
        };
        let mut used = Self {
            input_tokens: tokens.input,
            cache_write_tokens: tokens.cache_write,
            cache_read_tokens: tokens.cache_read,
            output_tokens: tokens.output,
            priced_cost_usd: details.cost_usd.unwrap_or_default(),
            auto_cache_saved_usd: details.auto_cache_saved_usd.unwrap_or_default(),
            waited_seconds: attempt.queued.as_secs_f64(),
            longest_wait_seconds: attempt.queued.as_secs_f64(),
            unmeasured: attempt.is_unmeasured().into(),
            ..Self::default()
        };
        match attempt.fate {
            Fate::Finished => used.calls = was_sent.into(),
            Fate::Failed(_) if details.status == Some(429) => used.refusals = 1,
            Fate::Failed(_) | Fate::Rejected => used.failures = 1,
            Fate::TurnedAway(reason) if reason.is_budget() => {
                used = Self { over_budget: 1, ..Self::default() }
            }
            Fate::TurnedAway(_) => used.turned_away = 1,
            Fate::Abandoned => used.abandoned = 1,
        }
        (record.ended_ms, key, used)
    }

    fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(other.cache_read_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.priced_cost_usd += other.priced_cost_usd;
        self.auto_cache_saved_usd += other.auto_cache_saved_usd;
        self.waited_seconds += other.waited_seconds;
        self.longest_wait_seconds = self.longest_wait_seconds.max(other.longest_wait_seconds);
        self.refusals += other.refusals;
        self.failures += other.failures;
        self.turned_away += other.turned_away;
        self.over_budget += other.over_budget;
        self.abandoned += other.abandoned;
        self.unmeasured += other.unmeasured;
    }

    fn among_others(key: &UseKey) -> UseKey {
        let tenant = if key.is_configured { key.tenant.clone() } else { OTHERS.into() };
        UseKey { tenant, model: OTHERS.into(), ..*key }
    }
}
