//! Which limit binds, on what evidence, and what to change. One pass over the records, in memory
//! that does not grow with their number.

mod callers;
mod describe;
mod gain;
mod money;
mod overlap;
mod remedies;
mod report;
mod review;
mod spells;
mod stacking;
mod tally;
mod timeline;
mod verdict;
mod workspaces;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub use describe::limit_name;
pub use money::Pricing;
use overlap::Overlap;
use paceline_core::{Digest, Dimension, Record};
pub use remedies::HOW_TO_SPLIT;
pub use report::*;
pub use review::Review;
use tally::Tally;

/// Pools beyond this many are left out: they come from mistyped models or bad keys.
const MOST_POOLS: usize = 1_000;
const MOST_KEYS: usize = 100_000;
const MOST_UNPLACED: usize = 20_000;

/// Takes records in about the order in which they ended, from one gateway or several.
#[derive(Default)]
pub struct Diagnoser {
    pools: HashMap<(Digest, Arc<str>), Tally>,
    overlaps: HashMap<Digest, Overlap>,
    /// The first digest seen for each organization's id. Gateways with different secrets differ in it.
    digests: HashMap<String, Digest>,
    /// Organizations whose gateways differ so. Those took each other for outside traffic.
    uncoordinated: HashSet<Digest>,
    /// The organization that a reply has named for each key.
    organizations: HashMap<Digest, Digest>,
    /// Records of keys that no reply has placed yet. An early 529 names no organization.
    unplaced: HashMap<Digest, Vec<Record>>,
    unplaced_count: usize,
    prices: Option<PriceList>,
}

type PriceList = Arc<dyn Fn(&Record) -> Pricing>;

impl Diagnoser {
    /// One that also says what calls cost. By default no model has a price.
    fn with_prices(prices: PriceList) -> Self {
        Self { prices: Some(prices), ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) {
        let key = record.attempt.key;
        let digest = record.attempt.organization;
        if let Some(id) = &record.details.organization_id
            && self.organizations.len().max(self.digests.len()) < MOST_KEYS
        {
            let organization = *self.digests.entry(id.clone()).or_insert(digest);
            self.uncoordinated.extend((organization != digest).then_some(organization));
            self.organizations.insert(key, organization);
            for earlier in self.unplaced.remove(&key).unwrap_or_default() {
                self.unplaced_count -= 1;
                self.count(organization, &earlier);
            }
        }
        match self.organizations.get(&key) {
            Some(&organization) => self.count(organization, record),
            None => {
                self.unplaced.entry(key).or_default().push(record.clone());
                self.unplaced_count += 1;
                if self.unplaced_count >= MOST_UNPLACED {
                    self.count_unplaced();
                }
            }
        }
    }

    fn count_unplaced(&mut self) {
        self.unplaced_count = 0;
        let mut records: Vec<_> = self.unplaced.drain().flat_map(|(_, records)| records).collect();
        records.sort_by_key(|record| record.ended_ms);
        records.iter().for_each(|record| self.count(record.attempt.organization, record));
    }

    fn count(&mut self, organization: Digest, record: &Record) {
        let pool = (organization, record.attempt.pool.clone());
        if self.pools.len() < MOST_POOLS || self.pools.contains_key(&pool) {
            let tally = self.pools.entry(pool).or_default();
            tally.add(record);
            tally.money.add(record, self.prices.as_ref().and_then(|prices| prices(record)));
            // A gateway that is not in a fleet has counted only its own calls.
            let running = self.overlaps.entry(organization).or_default().add(record);
            tally.most_in_flight = tally.most_in_flight.max(running);
        }
    }

    pub fn finish(mut self) -> Diagnosis {
        self.count_unplaced();
        for ((organization, _), tally) in &mut self.pools {
            tally.concurrency_cap = self.overlaps.get(organization).and_then(Overlap::cap);
            if self.uncoordinated.contains(organization) {
                tally.budgets.iter_mut().for_each(|budget| budget.outside = Default::default());
            }
            let tokens = &mut tally.budgets[Dimension::Tokens as usize];
            tokens.limit =
                if tally.workspaces.is_empty() { tokens.limit } else { tally.workspaces.token_limit() };
            // A stream's headers come before its output, so they can miss a bucket that it emptied.
            let output = &mut tally.budgets[Dimension::OutputTokens as usize];
            let implied = tally.timeline.lowest_implied_headroom(Dimension::OutputTokens as usize);
            output.lowest = output.lowest.map(|stated| stated.min(implied));
        }
        let from_ms = self.pools.values().map(|tally| tally.from_ms).min().unwrap_or(0);
        let to_ms = self.pools.values().map(|tally| tally.to_ms).max().unwrap_or(0);
        let diagnose = |((organization, pool), tally): (&(Digest, Arc<str>), &Tally)| {
            let verdict = verdict::judge(tally);
            PoolDiagnosis {
                pool: pool.to_string(),
                organization: masked("org", *organization),
                from_ms: tally.from_ms,
                to_ms: tally.to_ms,
                cause: verdict.cause,
                is_troubled: verdict.cause.is_some() || verdict.trouble.is_some(),
                is_api_slow: tally.is_api_slow(),
                attempts: tally.attempts,
                cost_usd: tally.money.cost(),
                is_thin: verdict.is_thin,
                verdict: verdict.sentence(tally),
                evidence: verdict::evidence(tally, &verdict),
                remedies: remedies::all(tally, &verdict),
                tenants: tally.callers.heaviest(verdict.cause.and_then(verdict::budget_of)),
                timeline: tally.timeline.report(),
                ..PoolDiagnosis::default()
            }
        };
        let mut pools: Vec<_> = self.pools.iter().map(diagnose).collect();
        pools.sort_by_cached_key(|pool| {
            (!pool.is_troubled, u64::MAX - pool.attempts, pool.pool.clone(), pool.organization.clone())
        });
        Diagnosis { from_ms, to_ms, pools }
    }
}

/// A name for an id that tells it from others and gives nothing away: part of its keyed hash.
pub fn masked(kind: &str, id: Digest) -> String {
    format!("{kind}-{:06x}", id.0 >> 40)
}
