//! The sums that a pool's diagnosis is drawn from.

use std::collections::BTreeMap;

use paceline_core::{Attempt, CacheMiss, Cause, Dimension, Fate, Priority, RampFigures, Record};

use super::{
    callers::Callers,
    money::Money,
    stacking::{SDK_RETRIES, Stacking},
    timeline::{Slot, Slots},
    workspaces::Workspaces,
};

use crate::{
    evidence::{is_burst_refusal, is_shallow},
    sums::is_slow,
};

/// A budget with less than this share left is running low.
pub(super) const LOW: f64 = 0.1;
/// A shorter wait is the ordinary gap between calls.
const NOTABLE_WAIT: f64 = 0.25;
/// A longer pause between calls does not count as time at work.
const LONGEST_PAUSE: f64 = 60.0;
/// The share of the replies that must be slow for the API to be called slow.
const SLOW_SHARE: f64 = 0.25;
/// Output is spent over a call's life, which is counted in this many parts.
const OUTPUT_PARTS: u64 = 4;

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
    /// Readings that were nearly full by `reset`, yet far under the limit.
    pub shallow_readings: u64,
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
    /// The last refusal that no wait cures, and when that call was sent.
    stop: Option<(u64, Cause)>,
    last_accepted_ms: u64,
    /// First attempts that nobody waits for, the SDK's retries aside.
    pub patient_calls: u64,
    /// Errors that have nothing to do with limits, by status.
    pub rejections: BTreeMap<u16, u64>,
    /// Seconds, by the limit waited for and whether that is the operator's own.
    pub waits: BTreeMap<(Cause, bool), Sum>,
    /// Seconds, of calls that waited for no limit and then read the cache.
    pub cache_waits: Sum,
    /// Calls that were turned away: by the limit that they waited for, if that is known, and all by the reason.
    pub turned_away: BTreeMap<Cause, u64>,
    pub unsent: BTreeMap<&'static str, u64>,
    /// Those of them that were on an SDK's last try, and so probably lost.
    pub unsent_last_tries: u64,
    /// Callers that hung up before their calls had left.
    pub left_in_line: u64,
    pub first_token: Sum,
    pub slow_replies: u64,
    /// Indexed by [`Dimension`].
    pub budgets: [Budget; 4],
    pub prompt_tokens: f64,
    pub cache_reads: f64,
    pub repeated: Sum,
    /// Tokens that were written or paid for in vain.
    pub misses: BTreeMap<CacheMiss, Sum>,
    /// Counted input by its power of two.
    pub sizes: BTreeMap<u32, Sum>,
    pub largest_max_tokens: Option<u64>,
    pub duration: Sum,
    pub most_in_flight: u32,
    /// The organization's, if it drew a refusal.
    pub concurrency_cap: Option<usize>,
    /// The first ramp refusal's figures, budget and time.
    pub ramp: Option<(RampFigures, Dimension, u64)>,
    /// Tokens of replies that were abandoned or cut.
    pub undelivered: Sum,
    pub money: Money,
    pub stacking: Stacking,
    pub timeline: Slots,
    pub callers: Callers,
    pub workspaces: Workspaces,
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
                self.callers.add_wait(record, cause, waited);
            }
        } else if waited >= 1.0 && attempt.tokens.is_some_and(|tokens| tokens.cache_read > 0) {
            self.cache_waits.add(waited);
        }
        self.workspaces.add(record);
        if attempt.number == 0 {
            self.left_in_line += u64::from(attempt.fate == Fate::Abandoned);
            if let Fate::TurnedAway(reason) = attempt.fate {
                self.unsent_last_tries += u64::from(attempt.sdk_retries >= SDK_RETRIES);
                *self.unsent.entry(reason.name()).or_default() += 1;
                self.timeline.add(sent_ms, &Slot { refusals: 1, ..Slot::default() });
            }
            // An advisor or a fallback spent these for a call to another pool.
            if let Some(tokens) = attempt.tokens {
                let input = tokens.prompt().saturating_sub(tokens.cache_read) as f64;
                let output = tokens.output as f64;
                self.budgets
                    .iter_mut()
                    .zip([0.0, input, output, input + output])
                    .for_each(|(budget, used)| budget.used += used);
                self.timeline.add(sent_ms, &Slot { used: [0.0, input, output], ..Slot::default() });
            }
            return;
        }
        self.attempts += 1;
        let mut slot = Slot { attempts: 1, waited, ..Slot::default() };
        self.read_budgets(attempt, &mut slot);
        let is_new_call = attempt.number == 1 && attempt.sdk_retries == 0;
        self.patient_calls += u64::from(is_new_call && attempt.priority != Priority::Interactive);
        match attempt.fate {
            Fate::Failed(cause) => {
                slot.refusals = 1;
                self.add_failure(attempt, cause, sent_ms);
            }
            Fate::Rejected => {
                slot.refusals = 1;
                *self.rejections.entry(record.details.status.unwrap_or(0)).or_default() += 1;
            }
            _ => {}
        }
        if matches!(attempt.fate, Fate::Finished | Fate::Abandoned) || attempt.tokens.is_some() {
            let [requests, input, output] = self.add_spending(record);
            slot.used = [requests, input, 0.0];
            self.last_accepted_ms = self.last_accepted_ms.max(sent_ms);
            let part = Slot { used: [0.0, 0.0, output / OUTPUT_PARTS as f64], ..Slot::default() };
            for index in 0..OUTPUT_PARTS {
                self.timeline
                    .add(sent_ms + (record.ended_ms - sent_ms) * (2 * index + 1) / (2 * OUTPUT_PARTS), &part);
            }
        }
        self.timeline.add(sent_ms, &slot);
        self.stacking.add(record);
    }

    /// What stops every call, if none that was sent after its last refusal has been accepted.
    pub fn stopped_by(&self) -> Option<Cause> {
        // Calls that leave together may arrive in any order.
        self.stop.filter(|&(sent_ms, _)| sent_ms + 500 >= self.last_accepted_ms).map(|(_, cause)| cause)
    }

    fn extend_span(&mut self, sent_ms: u64, ended_ms: u64) {
        if self.to_ms == 0 {
            self.from_ms = sent_ms;
            self.to_ms = sent_ms;
        }
        let pause = (sent_ms.saturating_sub(self.to_ms) as f64 / 1e3).min(LONGEST_PAUSE);
        self.seconds_at_work += pause + ended_ms.saturating_sub(sent_ms.max(self.to_ms)) as f64 / 1e3;
        self.from_ms = self.from_ms.min(sent_ms);
        self.to_ms = self.to_ms.max(ended_ms);
    }

    fn read_budgets(&mut self, attempt: &Attempt, slot: &mut Slot) {
        for (index, (budget, reading)) in self.budgets.iter_mut().zip(attempt.readings).enumerate() {
            budget.limit = reading.limit.map(|limit| limit as f64).or(budget.limit);
            if let Some(&share) = attempt.outside.get(index) {
                budget.outside.add(share);
            }
            let Some(headroom) = reading.headroom() else { continue };
            let is_shallow = is_shallow(reading, attempt.duration.as_secs_f64());
            budget.readings += 1;
            budget.shallow_readings += u64::from(is_shallow);
            budget.low_readings += u64::from(headroom < LOW && !is_shallow);
            budget.lowest = Some(budget.lowest.map_or(headroom, |lowest| lowest.min(headroom)));
            budget.burst_refusals += u64::from(is_burst_refusal(attempt, Dimension::ALL[index]));
            if index < 3 {
                slot.limit[index] = budget.limit;
                slot.headroom[index] = Some(headroom);
            }
        }
    }

    fn add_failure(&mut self, attempt: &Attempt, cause: Cause, sent_ms: u64) {
        *self.failures.entry(cause).or_default() += 1;
        if matches!(cause, Cause::SpendCap | Cause::Subscription) {
            self.stop = self.stop.max(Some((sent_ms, cause)));
        }
        if cause == Cause::Ramp {
            let dimension = attempt.refused_on.filter(|&named| named == Dimension::OutputTokens);
            self.ramp.get_or_insert((attempt.ramp, dimension.unwrap_or(Dimension::InputTokens), self.to_ms));
        }
    }

    fn add_spending(&mut self, record: &Record) -> [f64; 3] {
        let attempt = &record.attempt;
        let [input, output] = attempt.counted_tokens().unwrap_or([attempt.estimated_input, 0]);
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
        self.largest_max_tokens = self.largest_max_tokens.max(attempt.max_tokens);
        if let Some(delay) = attempt.first_token {
            self.first_token.add(delay.as_secs_f64());
        }
        self.slow_replies += u64::from(is_slow(attempt));
        self.duration.add(attempt.duration.as_secs_f64());
        self.most_in_flight = self.most_in_flight.max(attempt.in_flight);
        if attempt.fate != Fate::Finished {
            self.undelivered.add(used[1] + used[2]);
        }
        self.callers.add_use(record, input, output);
        used
    }

    pub fn budget(&self, dimension: Dimension) -> &Budget {
        &self.budgets[dimension as usize]
    }

    pub fn per_minute(&self, dimension: Dimension) -> f64 {
        60.0 * self.budget(dimension).used / self.seconds_at_work.max(60.0)
    }

    pub fn is_api_slow(&self) -> bool {
        self.slow_replies > 1 && self.slow_replies as f64 >= SLOW_SHARE * self.accepted as f64
    }
}
