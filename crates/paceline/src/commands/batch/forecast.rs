//! `--dry-run`: what a file costs in each pool, which budget binds, and how long it takes.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use comfy_table::{CellAlignment, Table, presets};
use paceline_core::{Cause, Digest, Request};
use paceline_journal::diagnosis::{number, span};
use serde::Serialize;

use crate::lines::{input_tokens, printable};

/// A prefix that has not come up for so many others will have left the cache.
const MOST_PREFIXES: usize = 100_000;
/// The gateway lets this many calls go at once, and spaces the rest by up to `LONGEST_GAP` seconds.
const FIRST_CALLS: f64 = 10.0;
const LONGEST_GAP: f64 = 0.1;

pub struct Forecast {
    reply_tokens: Option<u64>,
    cached: HashSet<Digest>,
    pools: BTreeMap<Arc<str>, Work>,
}

#[derive(Default, Serialize)]
struct Work {
    requests: u64,
    input_tokens: u64,
    /// Less the expected cache reads, where those are free.
    counted_input_tokens: u64,
    least_output_tokens: u64,
    most_output_tokens: u64,
    /// Their `max_tokens` is missing or not a number, so they add no output.
    without_max_tokens: u64,
}

#[derive(Serialize)]
pub struct Report {
    requests: u64,
    input_tokens: u64,
    /// Pools run side by side, so these are the slowest one's. `None` unless every pool has a limit.
    least_seconds: Option<f64>,
    most_seconds: Option<f64>,
    pools: Vec<Pool>,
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

impl Forecast {
    pub fn new(reply_tokens: Option<u64>) -> Self {
        Self { reply_tokens, cached: HashSet::new(), pools: BTreeMap::new() }
    }

    pub fn add(&mut self, request: &Request) {
        let (tokens, free) = (input_tokens(request), self.read_from_cache(request));
        let longest = request.max_tokens.unwrap_or(0);
        let expected = self.reply_tokens.map(|mean| mean.min(longest));
        let work = self.pools.entry(request.model.pool.clone()).or_default();
        work.requests += 1;
        work.without_max_tokens += u64::from(request.max_tokens.is_none());
        work.input_tokens += tokens;
        work.counted_input_tokens +=
            tokens.saturating_sub(if request.model.cache_reads_count { 0 } else { free });
        work.least_output_tokens = work.least_output_tokens.saturating_add(expected.unwrap_or(0));
        work.most_output_tokens = work.most_output_tokens.saturating_add(expected.unwrap_or(longest));
    }

    fn read_from_cache(&mut self, request: &Request) -> u64 {
        let prefixes = &request.prompt.prefixes;
        let read = prefixes.iter().rfind(|prefix| prefix.in_lookback && self.cached.contains(&prefix.digest));
        if self.cached.len() >= MOST_PREFIXES {
            self.cached.clear();
        }
        let long_enough =
            prefixes.iter().filter(|prefix| prefix.size.total() >= request.model.cache_minimum.into());
        self.cached
            .extend(long_enough.filter(|prefix| prefix.breakpoint.is_some()).map(|prefix| prefix.digest));
        read.map_or(0, |prefix| prefix.size.total() as u64)
    }

    /// `limits_of` gives a pool's requests, input tokens and output tokens a minute.
    pub fn report(self, limits_of: impl Fn(&str) -> [Option<u64>; 3]) -> Report {
        let pool = |(pool, work): (Arc<str>, Work)| {
            let [least, most] = [work.least_output_tokens, work.most_output_tokens]
                .map(|output| pace([work.requests, work.counted_input_tokens, output], limits_of(&pool)));
            Pool { pool, work, least, most }
        };
        let pools: Vec<_> = self.pools.into_iter().map(pool).collect();
        let slowest = |pace: fn(&Pool) -> Option<Pace>| {
            pools.iter().try_fold(0.0, |slowest: f64, pool| Some(slowest.max(pace(pool)?.seconds)))
        };
        Report {
            requests: pools.iter().map(|pool| pool.work.requests).sum(),
            input_tokens: pools.iter().map(|pool| pool.work.input_tokens).sum(),
            least_seconds: slowest(|pool| pool.least),
            most_seconds: slowest(|pool| pool.most),
            pools,
        }
    }
}

/// Each budget starts with a minute's worth.
fn pace(work: [u64; 3], limits: [Option<u64>; 3]) -> Option<Pace> {
    let budgets =
        [Cause::Requests, Cause::InputTokens, Cause::OutputTokens].into_iter().zip(work).zip(limits);
    let paces = budgets.filter_map(|((binding, work), limit)| {
        let (work, each) = (work as f64, 60.0 / limit? as f64);
        let spaced =
            if binding == Cause::Requests { (work - FIRST_CALLS) * each.min(LONGEST_GAP) } else { 0.0 };
        Some((Pace { binding, seconds: (work * each - 60.0).max(spaced).max(0.0) }, work * each))
    });
    paces.max_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds).then(a.1.total_cmp(&b.1))).map(|(pace, _)| pace)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        let header =
            ["Pool", "Requests", "Input tokens", "Counted input", "Output tokens", "Binding", "Time"];
        table.load_style(presets::NOTHING).set_header(header);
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
            table.add_row([printable(pool), requests, input, counted, output, binding, time]);
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        write!(f, "{}\n\n", table.trim_fmt())?;
        if let lacking @ 1.. = self.pools.iter().map(|pool| pool.work.without_max_tokens).sum::<u64>() {
            writeln!(f, "Requests with no number for max_tokens, which the API will reject: {lacking}.")?;
        }
        write!(f, "Nothing was sent. ")?;
        let Some((least, most)) = self.least_seconds.zip(self.most_seconds) else {
            return write!(
                f,
                "For the time, give --tier or, for a model without published limits, --rpm, --itpm or --otpm."
            );
        };
        write!(f, "The batch needs {}, plus its last reply.", range([least, most].map(span), "to"))?;
        if most > least { write!(f, " --reply-tokens narrows that.") } else { Ok(()) }
    }
}

fn range([least, most]: [String; 2], word: &str) -> String {
    if least == most { least } else { format!("{least} {word} {most}") }
}
