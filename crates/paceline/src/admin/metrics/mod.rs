//! `/metrics`. Counters grow with each attempt; gauges are read when Prometheus asks.

mod gauges;
mod labels;
mod tenants;

use std::sync::{
    Arc, Mutex, OnceLock, PoisonError,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;
use labels::{Labels, PoolLabels, Standing, Tagged, tagged};
use paceline_core::{Attempt, Cause, Details, Digest, Fate, Record};
use paceline_journal::diagnosis::masked;
use prometheus_client::{
    encoding::text::encode_registry,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

use self::tenants::TenantMetrics;
use super::Snapshot;

const WAIT_SECONDS: [f64; 11] = [0.01, 0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0];
const ESTIMATE_RATIOS: [f64; 10] = [0.25, 0.5, 0.8, 0.9, 0.95, 1.05, 1.1, 1.25, 2.0, 4.0];

pub struct Metrics {
    registry: Registry,
    labels: Labels,
    tenants: TenantMetrics,
    calls: Family<PoolLabels, Counter>,
    retries: Family<PoolLabels, Counter>,
    refusals: Family<Tagged, Counter>,
    failures: Family<Tagged, Counter>,
    turned_away: Family<Tagged, Counter>,
    tokens: Family<Tagged, Counter>,
    cost: Family<PoolLabels, Dollars>,
    unpriced: Family<PoolLabels, Counter>,
    auto_cache: Family<Tagged, Counter>,
    auto_cache_saved: Family<PoolLabels, Gauge<f64, AtomicU64>>,
    unpaced: Family<[(&'static str, String); 1], Counter>,
    waits: Family<Tagged, Histogram>,
    estimates: Family<Tagged, Histogram>,
    /// Of the pools that have labels of their own.
    series: Mutex<HashMap<PoolId, Arc<Series>>>,
}

type Dollars = Counter<f64, AtomicU64>;
type PoolId = (Digest, Arc<str>);

/// The series that every call adds to, since finding one by its labels costs more than all the adding.
struct Series {
    labels: PoolLabels,
    calls: OnceLock<[Counter; 2]>,
    waits: [OnceLock<Histogram>; 3],
    tokens: OnceLock<[Counter; 4]>,
    estimates: [OnceLock<Histogram>; 2],
    cost: OnceLock<Dollars>,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    register(registry, name, help, M::default())
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("paceline");
        let to = &mut registry;
        Self {
            calls: add(to, "calls", "Calls sent to the API, each counted once"),
            retries: add(to, "retries", "Attempts after a call's first"),
            refusals: add(to, "refusals", "429s from the API, and its other refusals for a spend cap"),
            failures: add(to, "failures", "Attempts that failed other than by a refusal"),
            turned_away: add(to, "turned_away", "Calls answered unsent, with a time to come back"),
            tokens: add(to, "tokens", "Tokens, as replies stated them"),
            cost: add(to, "cost_usd", "What calls cost, in US dollars"),
            unpriced: add(to, "unpriced", "Calls whose cost is unknown, because a model has no price"),
            auto_cache: add(
                to,
                "auto_cache",
                "Attempts that could be given cache breakpoints, by what was done",
            ),
            auto_cache_saved: add(
                to,
                "auto_cache_saved_usd",
                "What added breakpoints have saved, less what their writes cost",
            ),
            unpaced: add(to, "unpaced", "Requests that were forwarded without pacing"),
            waits: register(
                to,
                "queue_seconds",
                "How long attempts waited for their turn",
                Family::<_, _>::new_with_constructor(|| Histogram::new(WAIT_SECONDS)),
            ),
            estimates: register(
                to,
                "estimate_ratio",
                "Tokens that counted against a limit, divided by the estimate",
                Family::<_, _>::new_with_constructor(|| Histogram::new(ESTIMATE_RATIOS)),
            ),
            tenants: TenantMetrics::new(to),
            labels: Labels::default(),
            series: Mutex::default(),
            registry,
        }
    }

    fn series(&self, attempt: &Attempt) -> Arc<Series> {
        let id = (attempt.organization, attempt.pool.clone());
        let mut known = self.series.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(series) = known.get(&id) {
            return series.clone();
        }
        let standing = match attempt.fate {
            Fate::Finished => Standing::Served,
            Fate::Rejected => Standing::Rejected,
            _ if attempt.readings.iter().any(|reading| reading.limit.is_some()) => Standing::Served,
            _ => Standing::Unproven,
        };
        let own = self.labels.of(&masked("org", attempt.organization), &attempt.pool, standing);
        let series = Arc::new(Series {
            labels: own.clone().unwrap_or_else(labels::other),
            calls: Default::default(),
            waits: Default::default(),
            tokens: Default::default(),
            estimates: Default::default(),
            cost: Default::default(),
        });
        known.extend(own.map(|_| (id, series.clone())));
        series
    }

    pub fn add(&self, record: &Record) {
        let Record { attempt, details, .. } = record;
        self.tenants.add(record);
        let series = self.series(attempt);
        let pool = &series.labels;
        match attempt.fate {
            Fate::TurnedAway(reason) => {
                self.turned_away.get_or_create(&tagged(pool, "reason", reason.name())).inc();
            }
            Fate::Failed(cause) if attempt.number > 0 => {
                // A workspace's spend cap comes as a 400.
                let is_refusal = details.status == Some(429) || cause == Cause::SpendCap;
                let family = if is_refusal { &self.refusals } else { &self.failures };
                family.get_or_create(&tagged(pool, "cause", cause.name())).inc();
            }
            _ => {}
        }
        if attempt.number > 0 {
            let calls = || [&self.calls, &self.retries].map(|family| family.get_or_create_owned(pool));
            series.calls.get_or_init(calls)[usize::from(attempt.number > 1)].inc();
            let waits = || self.waits.get_or_create_owned(&tagged(pool, "priority", attempt.priority.name()));
            series.waits[attempt.priority as usize].get_or_init(waits).observe(attempt.queued.as_secs_f64());
        }

        self.add_spending(&series, attempt, details);
        let Some((tokens, [input, output])) = attempt.tokens.zip(attempt.counted_tokens()) else { return };
        let kinds = ["input", "cache_write", "cache_read", "output"];
        let counters = || kinds.map(|kind| self.tokens.get_or_create_owned(&tagged(pool, "kind", kind)));
        let counts = [tokens.input, tokens.cache_write, tokens.cache_read, tokens.output];
        series
            .tokens
            .get_or_init(counters)
            .iter()
            .zip(counts)
            .for_each(|(counter, count)| _ = counter.inc_by(count));
        let outcomes =
            [("input", input, attempt.estimated_input), ("output", output, attempt.estimated_output)];
        for (ratios, (kind, real, estimate)) in series.estimates.iter().zip(outcomes) {
            // A reply that was cut short says nothing about the estimate.
            if attempt.fate == Fate::Finished && estimate > 0 {
                let histogram = || self.estimates.get_or_create_owned(&tagged(pool, "kind", kind));
                ratios.get_or_init(histogram).observe(real as f64 / estimate as f64);
            }
        }
    }

    fn add_spending(&self, series: &Series, attempt: &Attempt, details: &Details) {
        let pool = &series.labels;
        match details.cost_usd {
            Some(cost) => _ = series.cost.get_or_init(|| self.cost.get_or_create_owned(pool)).inc_by(cost),
            None if attempt.tokens.is_some() && attempt.number > 0 => {
                _ = self.unpriced.get_or_create(pool).inc()
            }
            None => {}
        }
        if let Some(action) = details.auto_cache {
            self.auto_cache.get_or_create(&tagged(pool, "action", action.name())).inc();
            self.auto_cache_saved
                .get_or_create(pool)
                .inc_by(details.auto_cache_saved_usd.unwrap_or_default());
        }
    }

    pub fn encode(&self, snapshot: &Snapshot) -> anyhow::Result<String> {
        let mut text = String::new();
        encode_registry(&mut text, &gauges::of(snapshot, &self.labels))?;
        for (kind, &requests) in &snapshot.unpaced {
            let counter = self.unpaced.get_or_create_owned(&[("kind", kind.clone())]);
            counter.inner().fetch_max(requests, Ordering::Relaxed);
        }
        encode_registry(&mut text, &self.registry)?;
        Ok(in_classic_format(text))
    }
}

/// The library writes OpenMetrics, which describes a counter without its `_total`. Prometheus's own
/// format, which every scraper and `promtool` read, wants the full name.
fn in_classic_format(text: String) -> String {
    let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    let counters: Vec<_> = counters.collect();
    let rename = |line: &str| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
        ["#", keyword, name, rest] if counters.contains(&name) => {
            format!("# {keyword} {name}_total {rest}\n")
        }
        _ => format!("{line}\n"),
    };
    text.lines().map(rename).collect()
}
