//! What `--dry-run` says.

use std::{collections::BTreeMap, fmt, sync::Arc};

use paceline_core::{Cause, add_costs};
use paceline_journal::{
    diagnosis::HOW_TO_SPLIT,
    text::{dollars, number, printable, span},
};
use serde::Serialize;

use crate::print::table;

const MOST_LINES: usize = 10;

#[derive(Serialize)]
pub(super) struct Work {
    pub requests: u64,
    pub input_tokens: u64,
    /// Less the expected cache reads, where those are free.
    pub counted_input_tokens: u64,
    pub least_output_tokens: u64,
    pub most_output_tokens: u64,
    /// Of direct calls. `None` if a model has no price.
    pub least_cost_usd: Option<f64>,
    pub most_cost_usd: Option<f64>,
    /// What `--auto-cache` does, or would do.
    pub auto_cache_free_tokens: u64,
    pub auto_cache_saves_usd: Option<f64>,
}

impl Default for Work {
    fn default() -> Self {
        Self {
            requests: 0,
            input_tokens: 0,
            counted_input_tokens: 0,
            least_output_tokens: 0,
            most_output_tokens: 0,
            least_cost_usd: Some(0.0),
            most_cost_usd: Some(0.0),
            auto_cache_free_tokens: 0,
            auto_cache_saves_usd: Some(0.0),
        }
    }
}

#[derive(Default, Serialize)]
pub(super) struct Warnings {
    /// Their `max_tokens` is missing or not a number, so they add no output.
    pub without_max_tokens: Flagged,
    /// They can never be sent, so they add no time.
    pub over_input_limit: Flagged,
    pub shared_inside_a_string: Flagged,
}

#[derive(Default, Serialize)]
pub(super) struct Flagged {
    count: usize,
    first_lines: Vec<u64>,
}

impl Flagged {
    pub fn add(&mut self, line: u64) {
        self.count += 1;
        self.first_lines.extend((self.count <= MOST_LINES).then_some(line));
    }

    fn warn(&self, f: &mut fmt::Formatter<'_>, fault: &str) -> fmt::Result {
        let lines = self.first_lines.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
        match self.count {
            0 => Ok(()),
            1 => writeln!(f, "Line {lines}: {fault}."),
            2..=MOST_LINES => writeln!(f, "Lines {lines}: {fault}."),
            count => writeln!(f, "Lines {lines} and {} more: {fault}.", count - MOST_LINES),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    requests: u64,
    input_tokens: u64,
    /// Pools run side by side, so these are the slowest one's. `None` unless every pool has a limit.
    least_seconds: Option<f64>,
    most_seconds: Option<f64>,
    /// By the route that was asked for.
    least_cost_usd: Option<f64>,
    most_cost_usd: Option<f64>,
    /// `None` if it would change nothing.
    auto_cache: Option<AutoCacheGain>,
    pools: Vec<Pool>,
    #[serde(flatten)]
    warnings: Warnings,
    #[serde(skip)]
    pub(super) has_tier: bool,
    /// `None` if that is the route.
    #[serde(skip)]
    cost_via_batches: Option<String>,
}

#[derive(Serialize)]
struct AutoCacheGain {
    is_on: bool,
    free_tokens: u64,
    saves_usd: Option<f64>,
    least_seconds: Option<f64>,
    most_seconds: Option<f64>,
}

#[derive(Serialize)]
struct Pool {
    pool: Arc<str>,
    #[serde(flatten)]
    work: Work,
    /// With the least output, and with the most.
    least: Option<Pace>,
    most: Option<Pace>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct Pace {
    binding: Cause,
    seconds: f64,
}

impl Report {
    pub(super) fn new(
        pools: BTreeMap<Arc<str>, Work>,
        limits: impl Fn(&str) -> [Option<u64>; 3],
        warnings: Warnings,
        auto_caches: bool,
    ) -> Self {
        let paces = |pool: &str, work: &Work, input: u64| {
            [work.least_output_tokens, work.most_output_tokens]
                .map(|output| pace([work.requests, input, output], limits(pool)))
        };
        let slowest = |input: &dyn Fn(&Work) -> u64| {
            let seconds = |bound: usize| {
                let longer = |slowest: f64, (pool, work): (&Arc<str>, _)| {
                    Some(slowest.max(paces(pool, work, input(work))[bound]?.seconds))
                };
                pools.iter().try_fold(0.0, longer)
            };
            (seconds(0), seconds(1))
        };
        let sum = |cost: fn(&Work) -> Option<f64>| pools.values().map(cost).fold(Some(0.0), add_costs);
        let free_tokens = pools.values().map(|work| work.auto_cache_free_tokens).sum();
        let still_counted = |work: &Work| if auto_caches { 0 } else { work.auto_cache_free_tokens };
        let (least_seconds, most_seconds) =
            slowest(&|work| work.counted_input_tokens.saturating_sub(still_counted(work)));
        let saves_usd = sum(|work| work.auto_cache_saves_usd);
        let gain = AutoCacheGain { is_on: auto_caches, free_tokens, saves_usd, least_seconds, most_seconds };
        let (least_seconds, most_seconds) = slowest(&|work| work.counted_input_tokens);
        let pool = |(pool, work): (Arc<str>, Work)| {
            let [least, most] = paces(&pool, &work, work.counted_input_tokens);
            Pool { pool, work, least, most }
        };
        Self {
            requests: pools.values().map(|work| work.requests).sum(),
            input_tokens: pools.values().map(|work| work.input_tokens).sum(),
            least_seconds,
            most_seconds,
            least_cost_usd: sum(|work| work.least_cost_usd),
            most_cost_usd: sum(|work| work.most_cost_usd),
            auto_cache: (free_tokens > 0).then_some(gain),
            pools: pools.into_iter().map(pool).collect(),
            warnings,
            has_tier: false,
            cost_via_batches: None,
        }
    }

    pub(super) fn set_route(&mut self, is_via_batches: bool, batches_factor: f64) {
        // Requests in fast mode go directly.
        let factor = |pool: &Pool| if pool.pool.ends_with("/fast") { 1.0 } else { batches_factor };
        let total = |cost: fn(&Work) -> Option<f64>| -> Option<f64> {
            self.pools.iter().map(|pool| Some(cost(&pool.work)? * factor(pool))).sum()
        };
        let costs = [total(|work| work.least_cost_usd), total(|work| work.most_cost_usd)];
        if !is_via_batches {
            self.cost_via_batches = cost_range(costs);
            return;
        }
        [self.least_cost_usd, self.most_cost_usd] = costs;
        if let Some(gain) = &mut self.auto_cache {
            gain.saves_usd = total(|work| work.auto_cache_saves_usd);
        }
    }

    /// A pool with a model that has no price.
    pub fn unpriced_pool(&self) -> Option<String> {
        self.pools.iter().find(|pool| pool.work.most_cost_usd.is_none()).map(|pool| printable(&pool.pool))
    }

    /// `None` if a model has no price.
    pub fn cost(&self) -> Option<String> {
        cost_range([self.least_cost_usd, self.most_cost_usd])
    }

    fn write_money(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cost(), &self.cost_via_batches) {
            (Some(cost), Some(less)) => writeln!(f, "It would cost {cost}, or {less} with --via batches.")?,
            (Some(cost), None) => writeln!(
                f,
                "It would cost {cost} through Message Batches. The times are those of direct calls."
            )?,
            (None, _) => {
                let pool = self.unpriced_pool().unwrap_or_default();
                writeln!(
                    f,
                    "Its cost is unknown, since {pool} has no price; set its input and output under [prices] in the settings."
                )?;
            }
        }
        let Some(gain) = &self.auto_cache else { return Ok(()) };
        let read = number(gain.free_tokens as f64);
        let saved = gain.saves_usd.map(dollars);
        let saved = saved.map(|saved| format!(", to save {saved}")).unwrap_or_default();
        if gain.is_on {
            return writeln!(
                f,
                "That counts on --auto-cache, which reads {read} tokens from the cache{saved}."
            );
        }
        write!(f, "With --auto-cache, {read} tokens would be read from the cache{saved}")?;
        match gain.least_seconds.zip(gain.most_seconds) {
            Some((least, most)) => {
                writeln!(f, ", and it would need {}.", range([least, most].map(span), "to"))
            }
            None => writeln!(f, "."),
        }
    }
}

fn cost_range([least, most]: [Option<f64>; 2]) -> Option<String> {
    Some(range([least?, most?].map(dollars), "to"))
}

/// Each budget starts with a minute's worth.
fn pace(work: [u64; 3], limits: [Option<u64>; 3]) -> Option<Pace> {
    let budgets =
        [Cause::Requests, Cause::InputTokens, Cause::OutputTokens].into_iter().zip(work).zip(limits);
    let refills =
        budgets.filter_map(|((binding, work), limit)| Some((binding, 60.0 * work as f64 / limit? as f64)));
    let (binding, refill_seconds) = refills.max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Pace { binding, seconds: (refill_seconds - 60.0).max(0.0) })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        let header =
            ["Pool", "Requests", "Input tokens", "Counted input", "Output tokens", "Tightest limit", "Time"];
        for Pool { pool, work, least, most } in &self.pools {
            let [requests, input, counted] = [work.requests, work.input_tokens, work.counted_input_tokens]
                .map(|count| number(count as f64));
            let output =
                range([work.least_output_tokens, work.most_output_tokens].map(|n| number(n as f64)), "to");
            let [binding, time] = least.zip(*most).map_or(["-".into(), "-".into()], |(least, most)| {
                let paces = [least, most];
                [
                    range(paces.map(|pace| pace.binding.name().into()), "or"),
                    range(paces.map(|pace| span(pace.seconds)), "to"),
                ]
            });
            rows.push([printable(pool), requests, input, counted, output, binding, time]);
        }
        write!(f, "{}\n\n", table(header, rows, 1))?;
        self.warnings
            .without_max_tokens
            .warn(f, "max_tokens is missing or not a number, which the API rejects")?;
        self.warnings
            .over_input_limit
            .warn(f, "the prompt seems to be over a minute's input limit, which the API refuses, so the cost and time leave it out")?;
        self.warnings
            .shared_inside_a_string
            .warn(f, "a long string starts as an earlier line's does, but only whole blocks can be cached")?;
        if self.warnings.shared_inside_a_string.count > 0 {
            writeln!(f, "{HOW_TO_SPLIT}")?;
        }
        self.write_money(f)?;
        write!(f, "Nothing was sent. ")?;
        let Some((least, most)) = self.least_seconds.zip(self.most_seconds) else {
            if !self.has_tier {
                return write!(f, "For the time, give --tier, or --rpm, --itpm or --otpm.");
            }
            let unknown = self.pools.iter().filter(|pool| pool.least.is_none());
            let names = unknown.map(|pool| printable(&pool.pool)).collect::<Vec<_>>().join(", ");
            return write!(
                f,
                "No limits are published for {names}: check the spelling, or give --rpm, --itpm or --otpm."
            );
        };
        write!(f, "The batch needs {}, plus its last reply.", range([least, most].map(span), "to"))?;
        if most > least { write!(f, " --reply-tokens narrows that.") } else { Ok(()) }
    }
}

fn range([least, most]: [String; 2], word: &str) -> String {
    if least == most { least } else { format!("{least} {word} {most}") }
}
