//! The sums that a pool's diagnosis is drawn from.

use std::collections::{BTreeMap, HashMap, VecDeque};

use paceline_core::{Attempt, CacheMiss, Cause, Digest, Dimension, Fate, RampFigures, Record};

use super::{
    TenantUse, masked,
    timeline::{Slot, Slots},
};

/// A budget with less than this share left is running low.
pub(super) const LOW: f64 = 0.1;
/// A shorter wait is the ordinary gap between calls.
const NOTABLE_WAIT: f64 = 0.25;
/// A longer pause between calls does not count as time at work.
const LONGEST_PAUSE: f64 = 60.0;
const MOST_TENANTS: usize = 10_000;
const TENANTS_SHOWN: usize = 20;
const LIVES_KEPT: usize = 1_024;
const MOST_RETRIED: usize = 50_000;
/// A repeat this soon after a failure is a program's retry, not a person's.
const RETRY_WITHIN_MS: u64 = 120_000;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    pub count: u64,
    pub total: f64,
}

impl Sum {
    pub fn add(&mut self, value: f64) {
        self.count += 1;
        self.total += value;
    }

    pub fn mean(&self) -> f64 {
        self.total / self.count.max(1) as f64
    }
}

#[derive(Debug, Default)]
pub(super) struct Budget {
    /// The last that was stated.
    pub limit: Option<f64>,
    pub used: f64,
    pub readings: u64,
    pub low_readings: u64,
    pub lowest: Option<f64>,
    /// Refusals whose own headers showed room in the minute's bucket.
    pub burst_refusals: u64,
    pub outside: Sum,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub from_ms: u64,
    pub to_ms: u64,
    pub seconds_at_work: f64,
    pub attempts: u64,
    /// Attempts that the API ran.
    pub accepted: u64,
    pub failures: BTreeMap<Cause, u64>,
    /// The cause of the last attempt, if that failed.
    pub last_failure: Option<Cause>,
    /// Seconds, by the limit waited for and whether that is the operator's own.
    pub waits: BTreeMap<(Cause, bool), Sum>,
    pub turned_away: BTreeMap<Cause, u64>,
    /// Indexed by [`Dimension`].
    pub budgets: [Budget; 4],
    pub prompt_tokens: f64,
    pub cache_reads: f64,
    pub repeated: Sum,
    /// Tokens that were written or paid for in vain.
    pub misses: BTreeMap<CacheMiss, Sum>,
    /// Counted input by its power of two.
    pub sizes: BTreeMap<u32, Sum>,
    pub max_tokens: Sum,
    pub duration: Sum,
    pub most_in_flight: u32,
    /// The most that the API ran at once, counted from its first concurrency refusal on.
    pub most_running: usize,
    /// The first ramp refusal's figures, budget and time.
    pub ramp: Option<(RampFigures, Dimension, u64)>,
    /// Tokens of replies that were abandoned or cut.
    pub undelivered: Sum,
    /// Calls that came again after a failure: on top of our retries, and on top of the SDK's.
    pub stacked_on_ours: u64,
    pub stacked_on_sdks: u64,
    pub timeline: Slots,
    /// When the last accepted calls began and ended.
    lives: VecDeque<(u64, u64)>,
    tenants: HashMap<String, TenantUse>,
    /// The last failure of each call that had been retried: by us, by its SDK, and when.
    retried: HashMap<Digest, Retried>,
}

#[derive(Clone, Copy, Debug)]
struct Retried {
    call: u64,
    by_us: bool,
    by_sdk: bool,
    ended_ms: u64,
}

impl Tally {
    pub fn add(&mut self, record: &Record) {
        let attempt = &record.attempt;
        let sent_ms = record.ended_ms.saturating_sub(attempt.duration.as_millis() as u64);
        self.extend_span(sent_ms, record.ended_ms);
        let waited = attempt.queued.as_secs_f64();
        if let Some(cause) = attempt.waited_for {
            if matches!(attempt.fate, Fate::TurnedAway(_)) {
                *self.turned_away.entry(cause).or_default() += 1;
            } else if waited >= NOTABLE_WAIT {
                self.waits.entry((cause, attempt.held_by_setting)).or_default().add(waited);
            }
        }
        if attempt.number == 0 {
            return;
        }
        self.attempts += 1;
        let mut slot = Slot { attempts: 1, waited, ..Slot::default() };
        self.read_budgets(attempt, &mut slot);
        self.last_failure = if let Fate::Failed(cause) = attempt.fate { Some(cause) } else { None };
        if let Some(cause) = self.last_failure {
            slot.refusals = 1;
            self.add_failure(attempt, cause);
        }
        if matches!(attempt.fate, Fate::Finished | Fate::Abandoned) || attempt.tokens.is_some() {
            slot.used = self.add_spending(record);
            self.count_running(sent_ms, record.ended_ms);
        }
        self.timeline.add(sent_ms, &slot);
        self.watch_retries(record, sent_ms);
    }

    fn extend_span(&mut self, sent_ms: u64, ended_ms: u64) {
        if self.to_ms == 0 {
            (self.from_ms, self.to_ms) = (sent_ms, sent_ms);
        }
        let pause = (sent_ms.saturating_sub(self.to_ms) as f64 / 1e3).min(LONGEST_PAUSE);
        self.seconds_at_work += pause + ended_ms.saturating_sub(sent_ms.max(self.to_ms)) as f64 / 1e3;
        (self.from_ms, self.to_ms) = (self.from_ms.min(sent_ms), self.to_ms.max(ended_ms));
    }

    fn read_budgets(&mut self, attempt: &Attempt, slot: &mut Slot) {
        for (index, (budget, reading)) in self.budgets.iter_mut().zip(attempt.readings).enumerate() {
            budget.limit = reading.limit.map(|limit| limit as f64).or(budget.limit);
            if let Some(&share) = attempt.outside.get(index) {
                budget.outside.add(share);
            }
            let Some(headroom) =
                reading.remaining.zip(reading.limit).map(|(left, limit)| left as f64 / limit as f64)
            else {
                continue;
            };
            budget.readings += 1;
            budget.low_readings += u64::from(headroom < LOW);
            budget.lowest = Some(budget.lowest.map_or(headroom, |lowest| lowest.min(headroom)));
            let is_refused = attempt.fate == Fate::Failed(Dimension::ALL[index].into());
            budget.burst_refusals += u64::from(is_refused && headroom > 2.0 * LOW);
            if index < 3 {
                (slot.limit[index], slot.headroom[index]) = (budget.limit, Some(headroom));
            }
        }
    }

    fn add_failure(&mut self, attempt: &Attempt, cause: Cause) {
        *self.failures.entry(cause).or_default() += 1;
        if cause == Cause::Ramp {
            let dimension = attempt.refused_on.filter(|&named| named == Dimension::OutputTokens);
            self.ramp.get_or_insert((attempt.ramp, dimension.unwrap_or(Dimension::InputTokens), self.to_ms));
        }
    }

    /// `in_flight` would also count the calls that were about to be refused.
    fn count_running(&mut self, sent_ms: u64, ended_ms: u64) {
        // Our view of a call is a little longer than the API's at both ends.
        let edge = ((ended_ms - sent_ms) / 10).min(100);
        let (began, ended) = (sent_ms + edge, ended_ms - edge);
        if self.failures.contains_key(&Cause::Concurrency) {
            let overlapping =
                self.lives.iter().rev().take_while(|life| life.1 > began).filter(|life| life.0 <= began);
            self.most_running = self.most_running.max(1 + overlapping.count());
        }
        if self.lives.len() == LIVES_KEPT {
            self.lives.pop_front();
        }
        self.lives.push_back((began, ended));
    }

    fn add_spending(&mut self, Record { attempt, details, .. }: &Record) -> [f64; 3] {
        let (input, output) = attempt.tokens.map_or((attempt.estimated_input, 0), |tokens| {
            (tokens.prompt() - if attempt.cache_reads_count { 0 } else { tokens.cache_read }, tokens.output)
        });
        let used = [1.0, input as f64, output as f64];
        self.accepted += 1;
        self.budgets
            .iter_mut()
            .zip([used[0], used[1], used[2], used[1] + used[2]])
            .for_each(|(budget, used)| budget.used += used);
        self.prompt_tokens += attempt.tokens.map_or(input, |tokens| tokens.prompt()) as f64;
        self.cache_reads += attempt.tokens.map_or(0, |tokens| tokens.cache_read) as f64;
        if attempt.repeated_tokens > 0 && !attempt.cache_reads_count {
            self.repeated.add(attempt.repeated_tokens as f64);
        }
        if let Some(miss) = attempt.cache_miss {
            self.misses.entry(miss).or_default().add(used[1]);
        }
        self.sizes.entry(input.max(1).ilog2()).or_default().add(used[1]);
        attempt.max_tokens.into_iter().for_each(|most| self.max_tokens.add(most as f64));
        self.duration.add(attempt.duration.as_secs_f64());
        self.most_in_flight = self.most_in_flight.max(attempt.in_flight);
        if attempt.fate != Fate::Finished {
            self.undelivered.add(used[1] + used[2]);
        }
        let name = details.tenant.as_deref().map_or_else(|| masked("key", attempt.key), str::to_owned);
        let name = if self.tenants.len() < MOST_TENANTS || self.tenants.contains_key(&name) {
            name
        } else {
            "others".into()
        };
        let tenant = self.tenants.entry(name).or_default();
        tenant.attempts += 1;
        tenant.input_tokens = tenant.input_tokens.saturating_add(input);
        tenant.output_tokens = tenant.output_tokens.saturating_add(output);
        used
    }

    /// A retry count above zero is one layer at work. Two layers show when a call that one of them
    /// has given up on comes straight back.
    fn watch_retries(&mut self, Record { attempt, call, ended_ms, .. }: &Record, sent_ms: u64) {
        let arrived_ms = sent_ms.saturating_sub(attempt.queued.as_millis() as u64);
        let last = self.retried.remove(&attempt.fingerprint);
        let came_back = |last: &Retried| {
            last.call != *call && (last.ended_ms..last.ended_ms + RETRY_WITHIN_MS).contains(&(arrived_ms + 2))
        };
        if let Some(last) = last.filter(|last| attempt.number == 1 && came_back(last)) {
            self.stacked_on_ours += u64::from(last.by_us);
            self.stacked_on_sdks += u64::from(last.by_sdk && attempt.sdk_retries == 0);
        }
        // The SDKs stop after two retries. Before that, a first attempt is a twin of the call.
        let (by_us, by_sdk) = (attempt.number > 1, attempt.sdk_retries >= 2);
        if matches!(attempt.fate, Fate::Failed(_)) && (by_us || by_sdk) {
            if self.retried.len() >= MOST_RETRIED {
                self.retried.clear();
            }
            self.retried
                .insert(attempt.fingerprint, Retried { call: *call, by_us, by_sdk, ended_ms: *ended_ms });
        }
    }

    pub fn budget(&self, dimension: Dimension) -> &Budget {
        &self.budgets[dimension as usize]
    }

    pub fn per_minute(&self, dimension: Dimension) -> f64 {
        60.0 * self.budget(dimension).used / self.seconds_at_work.max(60.0)
    }

    pub fn heaviest_tenants(&self) -> Vec<TenantUse> {
        let mut tenants: Vec<_> = self
            .tenants
            .iter()
            .map(|(name, used)| TenantUse { tenant: name.clone(), ..used.clone() })
            .collect();
        tenants.sort_by(|a, b| (b.input_tokens, &a.tenant).cmp(&(a.input_tokens, &b.tenant)));
        tenants.truncate(TENANTS_SHOWN);
        tenants
    }
}
