//! A diagnosis of a period, with its prices and with the limit that would have been enough.

use std::sync::Arc;

use anyhow::Result;
use paceline_claude::Models;
use paceline_core::{Dimension, Policy, Record};
use paceline_journal::{
    Period, Reader,
    diagnosis::{Diagnosis, PoolDiagnosis, Review, masked},
    text::{number, span},
};
use paceline_simulator::what_if::{Recording, Scenario, smallest_limit};
use serde::{Deserialize, Serialize};

use crate::analysis::journals;

/// A search replays them about ten times, which then takes a few seconds.
const MOST_CALLS_REPLAYED: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    pub period: Period,
    pub tenant: Option<String>,
    /// With none, no limit is searched for.
    pub p95_wait_seconds: Option<f64>,
}

impl Question {
    pub fn answer(&self, readers: &[Reader], models: Arc<Models>, most_attempts: u64) -> Result<Diagnosis> {
        let prices = Arc::new(move |record: &Record| {
            Some((journals::price_of(record, &models)?, models.prices.batches_factor()))
        });
        let tenant = self.tenant.as_deref();
        let mut diagnosis = Review { readers, period: self.period, tenant, prices, most_attempts }.run()?;
        let organizations: Vec<_> = diagnosis.pools.iter().map(|pool| pool.organization.clone()).collect();
        for pool in &mut diagnosis.pools {
            let Some(place) = pool.remedies.iter().position(|remedy| remedy.kind == "raise_limit") else {
                continue;
            };
            let limit = pool.remedies[place].figures["limit"] as u64;
            let enough = match self.p95_wait_seconds {
                Some(wait) => {
                    enough_limit(readers, pool, &organizations, limit, wait)?.map(|enough| (enough, wait))
                }
                None => None,
            };
            let remedy = &mut pool.remedies[place];
            match enough {
                Some((enough, wait)) if enough > limit => {
                    remedy
                        .figures
                        .extend([("ask_for".into(), enough as f64), ("p95_wait_seconds".into(), wait)]);
                    remedy.text += &format!(
                        " In a replay of these calls, a limit of {} a minute lets 95 in 100 start within {}.",
                        number(enough as f64),
                        span(wait)
                    );
                }
                Some(_) => _ = pool.remedies.remove(place),
                None => remedy.text += " `paceline simulate --p95-wait 5s` finds how much is enough.",
            }
        }
        Ok(diagnosis)
    }
}

/// For the calls that the pool's verdict rests on.
fn enough_limit(
    readers: &[Reader],
    pool: &PoolDiagnosis,
    organizations: &[String],
    limit: u64,
    p95_wait: f64,
) -> Result<Option<u64>> {
    let judged = pool.spells.iter().find(|spell| spell.is_judged);
    let (since_ms, last_ms) = judged.map_or((pool.from_ms, pool.to_ms), |spell| (spell.from_ms, spell.to_ms));
    let mut recording = Recording::default();
    Reader::merge(readers, Period { since_ms, until_ms: last_ms + 1 }, |record| {
        // A key's first attempts do not know their organization.
        let organization = masked("org", record.attempt.organization);
        let is_own = organization == pool.organization || !organizations.contains(&organization);
        if is_own && *record.attempt.pool == *pool.pool && recording.calls() < MOST_CALLS_REPLAYED {
            recording.add(record, None);
        }
    })?;
    let traffic = recording.finish().into_iter().max_by_key(|traffic| traffic.calls().count());
    let index = Dimension::ALL[..3].iter().position(|&dimension| pool.cause == Some(dimension.into()));
    let Some((traffic, index)) = traffic.zip(index) else { return Ok(None) };
    let scenario = Scenario { traffic: &traffic, limits: [None; 3], nodes: 1, policy: &Policy::default() };
    let to_two_figures = |limit: u64| limit.next_multiple_of(10u64.pow(limit.ilog10().saturating_sub(1)));
    Ok(smallest_limit(scenario, index, p95_wait)
        .map(|enough| if enough > limit { to_two_figures(enough) } else { enough }))
}
