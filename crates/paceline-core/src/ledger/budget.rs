//! One per-minute budget. Our own bucket leads and the headers correct it:
//! `level = min(reported + refill since - debits since, own bucket)`.

use std::collections::VecDeque;

use super::{Demand, Stamp, brim::Brim, outside::Outside};
use crate::{
    Dimension, Reading, Time,
    bucket::{Bucket, refill_time},
};

/// Token figures are rounded to the nearest 1,000.
const ROUNDING: f64 = 500.0;
/// Seconds of refill left in the bucket, because calls do not all take equally long to arrive.
const NETWORK_SLACK: f64 = 0.3;
/// `reset` and `date` are each cut to whole seconds.
const RESET_PRECISION: f64 = 2.0;
/// Seconds by which a debt may have grown since its header was sampled.
const DEBT_STALENESS: f64 = 3.0;
/// Recordings show debts of up to eight buckets.
const DEEPEST_DEBT: f64 = 15.0;
/// Seconds by which a header may be older than we think.
const STALENESS: f64 = 10.0;
/// Standard deviations of the output since the last header that a shallow bucket must have room for.
const BLIND_SIGMAS: f64 = 2.5;
/// Debits kept while waiting for a sample that includes them; fewer where none has ever come.
const LOG_LENGTH: usize = 65_536;
const UNSAMPLED_LOG_LENGTH: usize = 512;

/// A header's figure, and the last of our debits that it includes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub reading: Reading,
    pub taken: Stamp,
    /// Taken while a call that the API overcharges was unsettled.
    pub inflated: bool,
    /// How far the estimates in flight could have put our prediction off.
    pub doubt: f64,
}

#[derive(Debug)]
struct Reported {
    level: f64,
    taken: Stamp,
    /// The part of its deficit that is put down to a passing overcharge.
    inflation: f64,
    is_reconciled: bool,
}

#[derive(Debug)]
pub(crate) struct Budget {
    dimension: Dimension,
    /// Holds only our debits. `None` until a limit is known.
    own: Option<Bucket>,
    limit_is_stated: bool,
    reported: Option<Reported>,
    /// The debits that `reported` does not include, oldest first, and their sum.
    log: VecDeque<(Stamp, f64)>,
    logged: f64,
    /// The debits of about the last `STALENESS` seconds, and when that was worked out.
    recent: (f64, Time),
    outside: Outside,
    brim: Brim,
    /// Debits up to this one were in no gap, so their errors explain none.
    watched_from: u64,
    /// Until when other nodes may spend without our hearing of it. That is no outside traffic.
    pub unseen_until: Time,
}

impl Budget {
    pub fn new(dimension: Dimension) -> Self {
        Self {
            dimension,
            own: None,
            limit_is_stated: false,
            reported: None,
            log: VecDeque::new(),
            logged: 0.0,
            recent: Default::default(),
            outside: Outside::default(),
            brim: Brim::default(),
            watched_from: 0,
            unseen_until: Time::default(),
        }
    }

    pub fn limit(&self) -> Option<f64> {
        self.own.as_ref().map(|own| own.capacity)
    }

    /// The refill per second that outside traffic leaves to us.
    pub fn rate(&self, now: Time) -> Option<f64> {
        self.own.as_ref().map(|own| (own.rate - self.outside.rate(now)).max(0.1 * own.rate))
    }

    pub fn outside_share(&self, now: Time) -> f64 {
        let own = self.own.as_ref().filter(|_| self.outside.is_established());
        own.map_or(0.0, |own| (self.outside.rate(now) / own.rate).min(1.0))
    }

    fn steady_rate(&self, now: Time) -> Option<f64> {
        self.own.as_ref().map(|own| (own.rate - self.outside.steady_rate(now)).max(0.1 * own.rate))
    }

    pub fn has_outside_traffic(&self, now: Time) -> bool {
        self.outside.rate(now) > 0.0
    }

    /// A call was refused although we thought there was room.
    pub fn on_ambush(&mut self, now: Time) {
        self.outside.on_ambush(now, self.limit().unwrap_or(0.0));
    }

    /// How far our own calls have drawn the bucket down.
    pub fn own_deficit(&self, now: Time) -> f64 {
        self.own.as_ref().map_or(0.0, |own| own.capacity - own.level(now))
    }

    pub fn level(&self, now: Time) -> Option<f64> {
        let own = self.own.as_ref()?.level(now);
        Some(self.reported_level(now).map_or(own, |reported| reported.min(own)))
    }

    /// Not capped: the refill that a full bucket loses is the own bucket's business.
    fn reported_level(&self, now: Time) -> Option<f64> {
        let reported = self.reported.as_ref()?;
        Some(reported.level + self.steady_rate(now)? * now.since(reported.taken.at) - self.logged)
    }

    fn rounding(&self, limit: f64) -> f64 {
        if self.dimension == Dimension::Requests { 0.0 } else { ROUNDING.min(0.1 * limit) }
    }

    /// `depth` is the seconds of refill that can be spent at once, where a refusal has shown it to be under a minute.
    pub fn wait(&self, now: Time, demand: &Demand, depth: Option<f64>) -> f64 {
        let (Some(own), Some(steady), Some(mean)) = (&self.own, self.steady_rate(now), self.rate(now)) else {
            return 0.0;
        };
        // Over a long line bursts average out, and a neighbour may stop: a forecast must err early.
        let rate = if demand.is_forecast { mean.max(0.5 * own.rate) } else { steady };
        let depth = depth.map(|seconds| seconds * own.rate);
        let depth = depth.into_iter().chain(self.brim.capacity(own.capacity)).reduce(f64::min);
        let (limit, usable) = (own.capacity, depth.unwrap_or(own.capacity));
        // Output is charged by the clock, so even our own count of it is only as good as the headers.
        let inexact = if self.dimension == Dimension::OutputTokens { self.rounding(usable) } else { 0.0 };
        let wanted =
            demand.level(self.dimension, limit, usable, own.rate, NETWORK_SLACK * own.rate + inexact);
        let by_own = own.wait(now, limit - usable + wanted);
        let Some(reported) = self.reported_level(now) else { return by_own };
        let reach = self.brim.reach(limit);
        let unusable = (reach - usable).max(0.0);
        // A floor near the top of the bucket would let the refill run over, so in a bucket little
        // deeper than the rounding the headers get the benefit of the doubt.
        let rounding = self.rounding(limit);
        let margin =
            (rounding + self.outside.floor(now).min(0.5 * reach)).min(0.95 * usable - 3.0 * rounding);
        let wanted = demand.level(self.dimension, reach, usable - rounding, rate, margin.max(-rounding));
        // A shallow bucket can be emptied unseen. Then it is worth letting it run over to be sure.
        let unseen = match &self.reported {
            Some(last)
                if depth.is_some() && self.dimension == Dimension::OutputTokens && !demand.is_forecast =>
            {
                let strayed = (BLIND_SIGMAS * demand.drift * now.since(last.taken.at))
                    .min(demand.doubt(self.dimension));
                strayed.max((0.1 * demand.own_burn.tokens).min(0.5 * usable))
            }
            _ => 0.0,
        };
        by_own.max(refill_time(unusable + wanted.max(unseen) - reported, rate))
    }

    pub fn debit(&mut self, stamp: Stamp, amount: f64) {
        if amount == 0.0 {
            return;
        }
        let amount = self.take_own(stamp.at, amount);
        self.recent = (self.spent_lately(stamp.at) + amount.max(0.0), self.recent.1.max(stamp.at));
        if !self.includes(stamp) {
            self.log(stamp, amount);
        }
    }

    fn log(&mut self, stamp: Stamp, amount: f64) {
        self.logged += amount;
        let is_last = self.log.back().is_none_or(|(last, _)| last.order < stamp.order);
        let order = |(logged, _): &(Stamp, f64)| logged.order;
        match if is_last { Err(self.log.len()) } else { self.log.binary_search_by_key(&stamp.order, order) } {
            Ok(index) => self.log[index].1 += amount,
            Err(index) => self.log.insert(index, (stamp, amount)),
        }
        match &self.reported {
            None if self.log.len() > UNSAMPLED_LOG_LENGTH => {
                // Kept as part of the oldest, since a debt may have built up before any limit is known.
                self.log[0].1 += self.log.remove(1).map_or(0.0, |(_, amount)| amount);
            }
            Some(_) if self.log.len() > LOG_LENGTH => {
                let oldest = self.log[0].0;
                if let ((Some(level), _), Some(reported)) =
                    (self.predict(oldest, f64::MAX), &mut self.reported)
                {
                    (reported.level, reported.taken) = (level, oldest);
                }
            }
            _ => {}
        }
    }

    /// Corrects the debit made at `stamp`. If the sample includes that, only the own bucket changes.
    pub fn settle(&mut self, now: Time, stamp: Stamp, error: f64) {
        if error == 0.0 {
            return;
        }
        let error = self.take_own(now, error);
        if !self.includes(stamp) {
            self.log(stamp, error);
        } else if stamp.order > self.watched_from {
            self.outside.explain(error);
        }
    }

    /// Corrects output that was charged bit by bit between `start` and `end`.
    pub fn settle_spread(&mut self, start: Stamp, end: Stamp, error: f64) {
        let sampled = self.reported.as_ref().map_or(0.0, |reported| reported.taken.at.since(start.at));
        let included = if sampled > 0.0 { (sampled / end.at.since(start.at)).min(1.0) } else { 0.0 };
        self.settle(end.at, start, error * included);
        self.settle(end.at, end, error * (1.0 - included));
    }

    fn includes(&self, stamp: Stamp) -> bool {
        self.reported.as_ref().is_some_and(|reported| stamp.order <= reported.taken.order)
    }

    /// About the last `STALENESS` seconds of our debits.
    pub fn spent_lately(&self, now: Time) -> f64 {
        self.recent.0 * (-now.since(self.recent.1) / STALENESS).exp()
    }

    /// Returns the amount, bounded so that an absurd `usage` cannot stall the pool for ever.
    fn take_own(&mut self, now: Time, amount: f64) -> f64 {
        let Some((level, own)) = self.level(now).zip(self.own.as_mut()) else { return amount };
        let amount = amount.min((level + DEEPEST_DEBT * own.capacity).max(0.0));
        own.take(now, amount);
        amount
    }

    pub fn set_limit(&mut self, now: Time, limit: f64) {
        let own = match &mut self.own {
            Some(own) => {
                own.reshape(now, limit, limit / 60.0);
                own
            }
            None => {
                let own = self.own.insert(Bucket::per_minute(Time::default(), limit));
                self.log.iter().for_each(|&(stamp, amount)| own.take(stamp.at, amount));
                own
            }
        };
        own.set_level(now, own.level(now).max(-DEEPEST_DEBT * limit));
    }

    pub fn is_sampled(&self) -> bool {
        self.reported.is_some()
    }

    pub fn lower_to(&mut self, now: Time, level: f64) {
        if let Some(own) = &mut self.own {
            own.set_level(now, own.level(now).min(level.max(-DEEPEST_DEBT * own.capacity)));
        }
    }

    pub fn observe(&mut self, now: Time, sample: Sample) {
        let Reading { limit, remaining, .. } = sample.reading;
        let is_newest = self.reported.as_ref().is_none_or(|last| last.taken.order <= sample.taken.order);
        let known = self.limit();
        self.limit_is_stated |= limit.is_some();
        let limit = match (limit, remaining) {
            (Some(limit), _) => Some(limit as f64).filter(|_| is_newest),
            (None, Some(remaining))
                if !self.limit_is_stated && remaining as f64 > self.rounding(f64::MAX) =>
            {
                // `requests-remaining` already has the call itself taken off.
                let highest = (remaining + u64::from(self.dimension == Dimension::Requests)) as f64;
                Some(highest.max(known.unwrap_or(0.0)))
            }
            (None, _) => None,
        };
        if let Some(limit) = limit.filter(|&limit| Some(limit) != known) {
            self.set_limit(now, limit);
            // A step in the limit moves the level too, and no neighbour did that.
            (self.reported, self.brim) = (None, Brim::default());
        }
        if let (Some(remaining), true) = (remaining, is_newest) {
            self.adopt(now, remaining as f64, &sample);
        }
    }

    /// The figure that a header's `remaining` would be, if it counted down from the limit.
    pub fn counted_from_limit(&self, remaining: f64) -> f64 {
        self.limit().map_or(remaining, |limit| (remaining + self.brim.shortfall(limit)).min(limit))
    }

    fn find_brim(&mut self, remaining: f64, full_in: f64, age: f64, limit: f64) {
        let (rate, rounding, before) = (limit / 60.0, self.rounding(limit), self.counted_from_limit(0.0));
        // `requests-remaining` already has the call itself taken off, and is cut to a whole number.
        let own = f64::from(self.dimension == Dimension::Requests);
        let refill = rate * (full_in - RESET_PRECISION).max(0.0);
        // A figure of nothing may hide a debt, which the refill has to pay first.
        let least = if remaining == 0.0 { own } else { remaining - rounding + refill.max(own) };
        let most = remaining + rounding + own + rate * (full_in + age + RESET_PRECISION).max(0.0);
        self.brim.observe(least..most, limit);
        let shift = self.counted_from_limit(0.0) - before;
        if let Some(reported) = &mut self.reported {
            reported.level += shift;
        }
    }

    fn adopt(&mut self, now: Time, remaining: f64, sample: &Sample) {
        let Some((limit, rate)) = self.own.as_ref().map(|own| (own.capacity, own.rate)) else { return };
        let (rounding, age) = (self.rounding(limit), now.since(sample.taken.at));
        let is_empty = remaining == 0.0;
        if let Some(full_in) = sample.reading.full_in.filter(|_| self.limit_is_stated) {
            self.find_brim(remaining, full_in, age, limit);
        }
        let remaining = self.counted_from_limit(remaining);
        let level = match sample.reading.full_in {
            // Only `reset` shows debt. Beyond what we ran up ourselves, one bucket of it is believed;
            // a refusal will state the rest.
            Some(full_in) if is_empty && self.dimension != Dimension::Requests => {
                let by_reset = limit - rate * (full_in + age);
                let is_debt = by_reset < remaining - rate * RESET_PRECISION;
                if is_debt {
                    let grown = DEBT_STALENESS * self.spent_lately(now) / STALENESS;
                    (by_reset - rate * RESET_PRECISION - grown).max(-self.own_deficit(now).max(limit))
                } else {
                    remaining
                }
            }
            // Under a small limit `reset` is finer than the rounded figure.
            Some(full_in) if rate * RESET_PRECISION < rounding => {
                (limit - rate * (full_in + age)).clamp(remaining - rounding, remaining + rounding).min(limit)
            }
            _ => remaining,
        };
        let last = self.reported.as_ref().map(|last| (last.taken.at, last.inflation));
        self.brim.on_level(level);
        let brim = self.brim.highest(limit);
        let (predicted, was_full) = self.predict(sample.taken, brim);
        let mut inflation = 0.0;
        let last = last.filter(|last| last.0 >= self.unseen_until || sample.inflated);
        if sample.inflated || last.is_none() {
            self.watched_from = sample.taken.order;
        }
        if sample.inflated {
            let expected = predicted.unwrap_or(limit - self.own_deficit(now) + self.logged);
            inflation = (expected + last.map_or(0.0, |last| last.1) - level).max(0.0);
        } else if let (Some(predicted), Some((last_taken, _))) = (predicted, last) {
            let noise = 2.0 * rounding + sample.doubt + 0.01 * limit + 1.0;
            // A full bucket forgets the errors that would have cancelled this one.
            let was_full = predicted >= brim || was_full;
            let gap = if was_full && predicted - level < noise {
                if brim < limit { 0.0 } else { (predicted - level).min(0.0) }
            } else {
                predicted - level
            };
            self.outside.learn(now, gap, sample.taken.at.since(last_taken), noise);
        }

        let level = level.max(self.logged - DEEPEST_DEBT * limit);
        self.reported = Some(Reported { level, taken: sample.taken, inflation, is_reconciled: false });

        // We may count what the API does not. The own bucket is lifted to what is certainly there.
        let certain = (level - rounding + rate * age).min(limit) - self.logged - 2.0 * self.spent_lately(now);
        if let Some(own) = self.own.as_mut().filter(|own| !is_empty && own.level(now) < certain) {
            own.set_level(now, certain);
        }
    }

    /// Drops the debits up to `until` from the log, and says where they should have left the level and
    /// whether the bucket was full on the way.
    fn predict(&mut self, until: Stamp, brim: f64) -> (Option<f64>, bool) {
        let mut was_full = false;
        let mut bucket = self.own.as_ref().zip(self.reported.as_ref()).map(|(own, reported)| {
            let mut bucket = Bucket::full(reported.taken.at, own.capacity.min(brim), own.rate);
            bucket.set_level(reported.taken.at, reported.level);
            bucket
        });
        while let Some((stamp, amount)) = self.log.pop_front_if(|(stamp, _)| stamp.order <= until.order) {
            self.logged -= amount;
            if let Some(bucket) = &mut bucket {
                was_full |= bucket.level(stamp.at) >= bucket.capacity;
                bucket.take(stamp.at, amount);
            }
        }
        (bucket.map(|bucket| bucket.level(until.at)), was_full)
    }

    /// Once for each sample: what it shows was spent beyond our own debits, and how inexact that is.
    pub fn take_missing(&mut self, now: Time) -> Option<(f64, f64)> {
        self.reported.as_mut().filter(|reported| !reported.is_reconciled)?.is_reconciled = true;
        let own = self.own.as_ref().filter(|_| !self.has_outside_traffic(now) && now >= self.unseen_until)?;
        let missing = own.level(now) - self.reported_level(now)?.min(own.capacity);
        Some((missing, 0.6 * self.rounding(own.capacity) + 0.01 * own.capacity))
    }

    /// The overcharged calls have settled, so the API has given back what it took in advance.
    pub fn deflate(&mut self) {
        if let Some(reported) = &mut self.reported {
            reported.level += std::mem::take(&mut reported.inflation);
        }
    }
}
