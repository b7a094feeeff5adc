//! The diagnosis of a period. Quiet hours would dilute a short incident, so each busy spell is judged on its own.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::Record;

use super::{
    Diagnoser, Diagnosis, PoolDiagnosis, Pricing, Spell, limit_name, masked,
    spells::{BusySpell, Minutes},
};
use crate::{
    Error, Period, Reader, now_ms,
    sums::{Minute, PoolKey, Sum, Sums, tenant_of},
    text::{count, span},
};

/// For each pool.
const MOST_SPELLS: usize = 10;
/// Traffic that lasts no longer than this is judged as a whole, if that shows a trouble.
const ONE_RUN_MS: u64 = 2 * 3_600_000;
/// These take the pool's whole traffic to work out, and one tenant's would make them wrong.
const ABOUT_THE_POOL: [&str; 2] = ["outside_traffic", "raise_limit"];

pub struct Review<'a> {
    pub readers: &'a [Reader],
    pub period: Period,
    pub tenant: Option<&'a str>,
    pub prices: Arc<dyn Fn(&Record) -> Pricing>,
    /// About how many attempts to read for the whole period, and as many again for its spells.
    pub most_attempts: u64,
}

impl Review<'_> {
    pub fn run(&self) -> Result<Diagnosis, Error> {
        let sums = self.minutes()?;
        let recent = self.recent_part(&sums);
        let mut diagnosis = self.diagnose(recent, |_| true)?;
        let (Some(((first_ms, _), _)), Some(((last_ms, _), _))) =
            (sums.0.first_key_value(), sums.0.last_key_value())
        else {
            return Ok(diagnosis);
        };
        let traffic = Period {
            since_ms: *first_ms,
            until_ms: now_ms().max(*last_ms).min(last_ms + Minute::STEP_MS) + 1,
        }
        .within(self.period);
        let is_whole = recent == self.period && !self.has_lost_attempts(traffic)?;
        if !is_whole {
            diagnosis.from_ms = traffic.since_ms;
            diagnosis.to_ms = traffic.until_ms;
        }
        let minutes = by_pool(sums, &mut diagnosis.pools);
        let spells: Vec<_> = minutes.iter().map(Minutes::spells).collect();
        let judged: usize = spells.iter().map(|spells| spells.len().min(MOST_SPELLS)).sum();
        for ((pool, minutes), spells) in diagnosis.pools.iter_mut().zip(&minutes).zip(spells) {
            let is_one_run = is_whole && pool.to_ms - pool.from_ms <= ONE_RUN_MS;
            if !is_one_run {
                pool.timeline = minutes.timeline(traffic);
            }
            if !is_whole {
                pool.attempts = minutes.0.values().map(|minute| minute.attempts).sum();
                pool.cost_usd = None;
                let covered = span((pool.to_ms - pool.from_ms) as f64 / 1e3);
                pool.evidence.extend(
                    (pool.to_ms > 0)
                        .then(|| format!("These figures are from the last {covered} of traffic.")),
                );
            }
            pool.spells_left_out = spells.len().saturating_sub(MOST_SPELLS);
            let mut keeps_verdict = is_one_run && pool.is_troubled;
            for spell in spells.iter().take(MOST_SPELLS) {
                let part = minutes.first_part(spell.period, self.most_attempts / judged as u64);
                let own = self.judge(pool, spell, part)?;
                if own.is_troubled {
                    add_spell(
                        pool,
                        spell.period.within(self.period),
                        own,
                        std::mem::replace(&mut keeps_verdict, true),
                    );
                }
            }
            pool.spells.sort_by_key(|spell| spell.from_ms);
            pool.remedies.retain(|remedy| self.tenant.is_none() || !ABOUT_THE_POOL.contains(&&*remedy.kind));
        }
        diagnosis.pools.sort_by_key(|pool| !pool.is_troubled);
        Ok(diagnosis)
    }

    fn minutes(&self) -> Result<Sums<Minute>, Error> {
        let mut sums = Sums::default();
        match self.readers {
            // Stored sums know no tenants, and would count twice what is in two copies of a journal.
            [reader] if self.tenant.is_none() => _ = reader.add_sums(&mut sums, self.period)?,
            _ => self.for_each(self.period, |record| sums.add(record))?,
        }
        Ok(sums)
    }

    fn has_lost_attempts(&self, period: Period) -> Result<bool, Error> {
        let removed: Result<Vec<_>, _> = self.readers.iter().map(Reader::removed_until_ms).collect();
        Ok(removed?.into_iter().any(|until_ms| until_ms >= period.since_ms))
    }

    /// The end of the period, with as many attempts as may be read.
    fn recent_part(&self, sums: &Sums<Minute>) -> Period {
        let mut records = 0;
        let first = sums.0.iter().rev().find(|(_, minute)| {
            records += minute.records;
            records > self.most_attempts
        });
        first.map_or(self.period, |((start_ms, _), _)| self.period.within(Period::since(*start_ms)))
    }

    fn for_each(&self, period: Period, mut visit: impl FnMut(&Record)) -> Result<(), Error> {
        let is_named = |record: &Record, name| {
            record.details.tenant.as_deref() == Some(name) || *tenant_of(record) == *name
        };
        Reader::merge(self.readers, period, |record| {
            if self.tenant.is_none_or(|name| is_named(record, name)) {
                visit(record);
            }
        })
    }

    fn diagnose(&self, period: Period, counts: impl Fn(&Record) -> bool) -> Result<Diagnosis, Error> {
        let mut diagnoser = Diagnoser::with_prices(self.prices.clone());
        self.for_each(period, |record| {
            if counts(record) {
                diagnoser.add(record);
            }
        })?;
        Ok(diagnoser.finish())
    }

    /// By the attempts that left in `part` of the spell or, if those have been removed, by its sums.
    fn judge(&self, pool: &PoolDiagnosis, spell: &BusySpell, part: Period) -> Result<PoolDiagnosis, Error> {
        let endings = Period { until_ms: part.until_ms + spell.sum.longest_attempt_ms, ..part };
        let own = self.diagnose(endings.within(self.period), |Record { attempt, ended_ms, .. }| {
            *attempt.pool == *pool.pool
                && part.contains(ended_ms.saturating_sub(attempt.duration.as_millis() as u64))
        })?;
        let closest =
            own.pools.into_iter().max_by_key(|own| (own.organization == pool.organization, own.attempts));
        let attempts = spell.sum.attempts;
        Ok(closest.map_or_else(|| by_sums_alone(spell), |own| PoolDiagnosis { attempts, ..own }))
    }
}

fn by_sums_alone(spell: &BusySpell) -> PoolDiagnosis {
    let cause = spell.likely_cause();
    let Minute { records, troubled, rejected, attempts, .. } = spell.sum;
    PoolDiagnosis {
        cause,
        attempts,
        is_troubled: troubled + rejected > 0,
        verdict: cause.map_or("calls failed or were slow.".into(), |cause| {
            format!("held up by {}.", limit_name(cause))
        }),
        evidence: vec![format!(
            "{} of {} waited, failed or were slow. Only sums are left of this time, so it cannot say whose.",
            troubled + rejected,
            count(records, "attempt")
        )],
        ..PoolDiagnosis::default()
    }
}

/// The worst spell speaks for its pool, unless that `keeps_verdict`.
fn add_spell(pool: &mut PoolDiagnosis, period: Period, own: PoolDiagnosis, keeps_verdict: bool) {
    pool.spells.push(Spell {
        from_ms: period.since_ms,
        to_ms: period.until_ms,
        cause: own.cause,
        attempts: own.attempts,
        verdict: own.verdict.clone(),
        is_judged: !keeps_verdict,
    });
    if !keeps_verdict {
        pool.cause = own.cause;
        pool.is_troubled = true;
        pool.is_api_slow = own.is_api_slow;
        pool.is_thin = own.is_thin;
        pool.verdict = own.verdict;
        pool.evidence = own.evidence;
        pool.remedies = own.remedies;
    }
}

/// The minutes of each of `pools`, to which it adds those whose attempts were not read.
fn by_pool(sums: Sums<Minute>, pools: &mut Vec<PoolDiagnosis>) -> Vec<Minutes> {
    let mut places = BTreeMap::<PoolKey, usize>::new();
    let mut minutes = Vec::new();
    for ((start_ms, key), minute) in sums.0 {
        let place = *places.entry(key).or_insert_with_key(|key| {
            let organization = masked("org", key.organization);
            // A key's first attempts do not know its organization, and gateways may differ in their masks.
            let same_name = pools.iter().enumerate().filter(|(_, pool)| *pool.pool == *key.pool);
            let closest =
                same_name.max_by_key(|(_, pool)| (pool.organization == organization, pool.attempts));
            closest.map(|(place, _)| place).unwrap_or_else(|| {
                let verdict = "nothing binds.".into();
                pools.push(PoolDiagnosis {
                    pool: key.pool.to_string(),
                    organization,
                    verdict,
                    ..PoolDiagnosis::default()
                });
                pools.len() - 1
            })
        });
        minutes.resize_with(pools.len(), Minutes::default);
        minutes[place].0.entry(start_ms).or_default().merge(&minute);
    }
    minutes
}
