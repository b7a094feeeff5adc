//! What a file asks of each pool and costs, which budget binds, and how long it takes.

mod report;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use paceline_claude::{Models, Service};
use paceline_core::{Digest, Dimension, LONG_LIFETIME, Outline, Policy, Price, Request, add_costs};
pub use report::Report;
use report::{Warnings, Work};

use super::{
    input::Demand,
    sharing::{Shared, Sharing},
};
use crate::{
    cli::limits::LimitFlags,
    files::{CacheForecast, MOST_PREFIXES, lines::input_tokens, written_for_hour},
};

/// The estimate of a prompt is very seldom under its true length by more.
const ESTIMATE_MARGIN: f64 = 1.3;
/// What the API fetches by itself is only guessed at. These allow for the largest image, and for a long PDF.
const UNSEEN_MARGIN: f64 = 4.0;
const DOCUMENT_MARGIN: f64 = 33.0;
const LONGEST_PROMPT: f64 = 1e6;

pub struct Forecast<'a> {
    pub sharing: Sharing,
    limits: LimitFlags,
    models: &'a Models,
    reply_tokens: Option<u64>,
    auto_caches: bool,
    is_via_batches: bool,
    warnings: Warnings,
    cache: CacheForecast,
    openings: HashSet<Digest>,
    pools: BTreeMap<Arc<str>, Work>,
}

impl<'a> Forecast<'a> {
    pub fn new(
        reply_tokens: Option<u64>,
        limits: LimitFlags,
        models: &'a Models,
        auto_caches: bool,
        is_via_batches: bool,
    ) -> Self {
        Self {
            sharing: Default::default(),
            limits,
            models,
            reply_tokens,
            auto_caches,
            is_via_batches,
            warnings: Default::default(),
            cache: Default::default(),
            openings: Default::default(),
            pools: Default::default(),
        }
    }

    /// Without an `outline`, it cannot tell what `--auto-cache` would do.
    pub fn add(&mut self, line: u64, request: &Request, outline: Option<&Outline>) -> Demand {
        let shared = self.sharing.add(outline, request.model.cache_minimum);
        let mut tokens = self.cache.add(request);
        self.note_shared_string(line, request, tokens.cache_read.max(shared.read));
        if request.max_tokens.is_none() {
            self.warnings.without_max_tokens.add(line);
        }
        let prompt = tokens.prompt();
        let longest = request.max_tokens.unwrap_or(0);
        let price = self.models.price(&request.model, prompt);
        let free = |read| if request.model.cache_reads_count { 0 } else { read };
        let unmarked = prompt - free(tokens.cache_read);
        let counted = unmarked.saturating_sub(if self.auto_caches { free(shared.read) } else { 0 });
        let demand = Demand {
            prompt: prompt.try_into().unwrap_or(u32::MAX),
            counted_input: counted.try_into().unwrap_or(u32::MAX),
            max_tokens: longest.try_into().unwrap_or(u32::MAX),
            most_cost: self.most_cost(request).unwrap_or_default() as f32,
        };
        let work = self.pools.entry(request.model.pool.clone()).or_default();
        work.requests += 1;
        work.input_tokens += prompt;
        let [_, input_limit, _] = self.limits.of(self.models, &request.model.pool);
        if !self.is_via_batches && input_limit.is_some_and(|limit| unmarked > limit) {
            self.cache.take_back(request, tokens.cache_read);
            self.warnings.over_input_limit.add(line);
            return demand;
        }
        let saving = price.map(|price| saving(price, shared));
        work.counted_input_tokens += counted;
        work.auto_cache_free_tokens += free(shared.read);
        work.auto_cache_saves_usd = add_costs(work.auto_cache_saves_usd, saving);
        let expected = self.reply_tokens.map(|mean| mean.min(longest));
        let bounds = [
            (expected.unwrap_or(0), &mut work.least_output_tokens, &mut work.least_cost_usd),
            (expected.unwrap_or(longest), &mut work.most_output_tokens, &mut work.most_cost_usd),
        ];
        let saved = saving.filter(|_| self.auto_caches).unwrap_or_default();
        let for_hour = written_for_hour(request, tokens);
        for (output, all_output, all_cost) in bounds {
            tokens.output = output;
            *all_output = all_output.saturating_add(output);
            *all_cost = add_costs(*all_cost, price.map(|price| price.of(&tokens, for_hour) - saved));
        }
        demand
    }

    fn note_shared_string(&mut self, line: u64, request: &Request, read: u64) {
        if self.openings.len() >= MOST_PREFIXES {
            self.openings.clear();
        }
        let is_repeated = request.prompt.opening.is_some_and(|opening| !self.openings.insert(opening));
        if is_repeated && 2 * read < input_tokens(request) {
            self.warnings.shared_inside_a_string.add(line);
        }
    }

    /// With nothing read from the cache, and the longest reply.
    fn most_cost(&self, request: &Request) -> Option<f64> {
        let margin = if request.prompt.has_hidden_document { DOCUMENT_MARGIN } else { UNSEEN_MARGIN };
        let unseen = (margin * request.prompt.hidden_tokens).min(LONGEST_PROMPT);
        let prompt = ESTIMATE_MARGIN * request.prompt.size.total() + unseen;
        // A workspace's settings can choose the dearer region too, which no request shows.
        let service = Service {
            is_fast: request.model.fast,
            is_batch: false,
            is_us_only: true,
            prompt_tokens: prompt as u64,
        };
        let price = self.models.prices.of(&request.model.name, service)?;
        let longest_lifetime = request.prompt.prefixes.iter().filter_map(|prefix| prefix.breakpoint).max();
        let input = match longest_lifetime {
            Some(LONG_LIFETIME) => price.cache_write_hour,
            None if !self.auto_caches => price.input,
            _ => price.cache_write,
        };
        Some(input * prompt + price.output * request.max_tokens.unwrap_or(0) as f64)
    }

    pub fn finish(self, ceilings: &Policy) -> (Report, Sharing) {
        let limits = |pool: &str| {
            let stated = self.limits.of(self.models, pool).map(|limit| limit.map(|limit| limit as f64));
            let usable = |index| ceilings.usable(pool, Dimension::ALL[index], stated[index]);
            std::array::from_fn(|index| usable(index).map(|limit| limit.ceil() as u64))
        };
        let mut report = Report::new(self.pools, limits, self.warnings, self.auto_caches);
        report.has_tier = self.limits.tier.is_some();
        report.set_route(self.is_via_batches, self.models.prices.batches_factor());
        (report, self.sharing)
    }
}

fn saving(price: Price, Shared { read, written }: Shared) -> f64 {
    (price.input - price.cache_read) * read as f64 - (price.cache_write - price.input) * written as f64
}
