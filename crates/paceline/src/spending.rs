//! What some calls have cost, and what added cache breakpoints have saved of that.

use std::{fmt, ops::AddAssign};

use paceline_core::{CacheAction, Record, add_costs};
use paceline_journal::text::{count, dollars, number};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spending {
    /// `None` if a model has no price.
    pub cost_usd: Option<f64>,
    /// Calls that were given breakpoints, and the tokens that they read from the cache.
    pub auto_cache_calls: u64,
    pub auto_cache_read_tokens: u64,
    pub auto_cache_saved_usd: f64,
}

impl Default for Spending {
    fn default() -> Self {
        Self {
            cost_usd: Some(0.0),
            auto_cache_calls: 0,
            auto_cache_read_tokens: 0,
            auto_cache_saved_usd: 0.0,
        }
    }
}

impl Spending {
    pub fn of(Record { attempt, details, .. }: &Record) -> Self {
        let Some(tokens) = attempt.tokens.filter(|_| attempt.number > 0) else { return Self::default() };
        let is_marked = details.auto_cache == Some(CacheAction::Marked);
        Self {
            cost_usd: details.cost_usd,
            auto_cache_calls: is_marked.into(),
            auto_cache_read_tokens: if is_marked { tokens.cache_read } else { 0 },
            auto_cache_saved_usd: details.auto_cache_saved_usd.unwrap_or_default(),
        }
    }
}

impl AddAssign for Spending {
    fn add_assign(&mut self, other: Self) {
        self.cost_usd = add_costs(self.cost_usd, other.cost_usd);
        self.auto_cache_calls += other.auto_cache_calls;
        self.auto_cache_read_tokens =
            self.auto_cache_read_tokens.saturating_add(other.auto_cache_read_tokens);
        self.auto_cache_saved_usd += other.auto_cache_saved_usd;
    }
}

impl fmt::Display for Spending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cost_usd {
            Some(cost) => write!(f, "The calls cost {}.", dollars(cost))?,
            None => write!(
                f,
                "The cost is unknown, since a model has no price; set its input and output under [prices] in the settings."
            )?,
        }
        if self.auto_cache_calls == 0 {
            return Ok(());
        }
        let calls = count(self.auto_cache_calls, "call");
        let read = number(self.auto_cache_read_tokens as f64);
        write!(f, " Auto-cache marked {calls}, which read {read} tokens from the cache")?;
        match self.auto_cache_saved_usd {
            // No price is known, or the calls had breakpoints of their own.
            0.0 => write!(f, "."),
            saved @ 0.0.. => write!(f, " and saved {}.", dollars(saved)),
            saved => write!(f, " and cost {} more.", dollars(-saved)),
        }
    }
}
