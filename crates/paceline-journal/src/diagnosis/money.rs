//! What a pool's calls cost, and what each remedy would save of that.

use paceline_core::{Fate, Price, Record};

use super::Remedy;
use crate::text::dollars;

/// A call's prices, and what Message Batches would multiply them by.
pub type Pricing = Option<(Price, f64)>;

/// US dollars. The total is as it was recorded, and its parts are at today's prices.
#[derive(Debug, Default)]
pub(super) struct Money {
    /// Cache reads apart.
    input: f64,
    output: f64,
    total: f64,
    /// If all of `input` had been read from the cache, if only its repeats had, and through Message Batches.
    saved_by_reading: f64,
    saved_by_caching: f64,
    saved_by_batches: f64,
    undelivered: f64,
    is_undelivered_unknown: bool,
    is_total_unknown: bool,
    are_parts_unknown: bool,
}

impl Money {
    pub fn add(&mut self, Record { attempt, details, .. }: &Record, pricing: Pricing) {
        self.is_undelivered_unknown |= attempt.is_unmeasured() && attempt.fate != Fate::Finished;
        let Some(tokens) = attempt.tokens.filter(|_| details.cost_usd != Some(0.0)) else { return };
        let Some((price, batches_factor)) = pricing else {
            self.total += details.cost_usd.unwrap_or_default();
            self.is_total_unknown |= details.cost_usd.is_none();
            return self.are_parts_unknown = true;
        };
        // Only the recorded cost shows whether its cache writes were the dearer ones that last an hour.
        let least = price.of(&tokens, 0);
        let total = details.cost_usd.unwrap_or(least);
        let of_tokens = total.min(price.of(&tokens, tokens.cache_write)).max(least);
        let input =
            of_tokens - price.output * tokens.output as f64 - price.cache_read * tokens.cache_read as f64;
        self.input += input;
        self.output += price.output * tokens.output as f64;
        self.total += total;
        self.saved_by_reading += input - price.cache_read * (tokens.prompt() - tokens.cache_read) as f64;
        self.saved_by_caching += (price.input - price.cache_read) * attempt.repeated_tokens as f64;
        self.saved_by_batches += (1.0 - batches_factor) * total;
        self.undelivered += if attempt.fate == Fate::Finished { 0.0 } else { total };
    }

    pub fn cost(&self) -> Option<f64> {
        Some(self.total).filter(|_| !self.is_total_unknown)
    }

    /// Adds what it would save. Most remedies change only the speed.
    pub fn add_saving(&self, mut remedy: Remedy) -> Remedy {
        let share = remedy.figures.get("input_share").copied().unwrap_or_default();
        let (bound, saving) = match &*remedy.kind {
            "cache_prefix" => ("about", self.saved_by_caching),
            "trim_contexts" => ("about", share * self.input / 2.0),
            "shorter_replies" => ("about", self.output / 4.0),
            "message_batches" => ("up to", self.saved_by_batches),
            "undelivered_replies" if self.is_undelivered_unknown => return remedy,
            "undelivered_replies" => ("up to", self.undelivered),
            kind if kind.starts_with("cache_") => ("up to", share * self.saved_by_reading),
            _ => ("", 0.0),
        };
        if !self.are_parts_unknown {
            remedy.figures.insert("saves_usd".into(), saving);
        }
        match self.cost().filter(|_| !self.are_parts_unknown) {
            _ if bound.is_empty() => {}
            Some(cost) => {
                remedy.text += &format!(" It would save {bound} {} of {}.", dollars(saving), dollars(cost))
            }
            None => remedy.text += " What it would save is unknown, since a model has no price.",
        }
        remedy
    }
}
