//! The part of each limit that one node keeps to while it cannot hear the others, and the limits as one
//! node tells them to another.

use super::{Limits, TOKENS};
use crate::{
    Cause, Dimension, Reading, Time,
    amounts::Amounts,
    bucket::Bucket,
    fleet::{LimitsLesson, Occasion, STRAGGLING},
    hidden::Burst,
    ledger::{Demand, Wait},
};

/// Seconds of refill that each share leaves in its bucket.
const FLOOR: f64 = 2.0;
/// A budget with this much of its limit left has refill that no node is using.
const UNUSED_ABOVE: f64 = 0.9;

#[derive(Debug)]
pub(super) struct Share {
    pub part: f64,
    buckets: [Option<Bucket>; 3],
}

impl Share {
    pub fn wait(&self, now: Time, demand: &Demand) -> Wait {
        let known = Dimension::ALL
            .into_iter()
            .zip(&self.buckets)
            .filter_map(|(d, bucket)| Some((d, bucket.as_ref()?)));
        known.fold(Wait::default(), |wait, (dimension, bucket @ &Bucket { capacity, rate, .. })| {
            wait.at_least(
                bucket.wait(now, demand.level(dimension, capacity, capacity, rate, FLOOR * rate)),
                dimension,
            )
        })
    }

    pub fn take(&mut self, now: Time, amounts: Amounts) {
        for (dimension, bucket) in Dimension::ALL.into_iter().zip(&mut self.buckets) {
            if let Some(bucket) = bucket {
                bucket.take(now, amounts.of(dimension).min(15.0 * bucket.capacity));
            }
        }
    }
}

impl Limits {
    pub fn keep_to_share(&mut self, now: Time, part: f64) {
        self.share = Some(Share { part, buckets: Default::default() });
        self.for_each_ledger(|ledger| ledger.expect_unseen_calls(Time::NEVER));
        self.follow_share(now);
    }

    /// Each bucket starts with its part of what is there.
    pub(super) fn follow_share(&mut self, now: Time) {
        let depths = self.depths();
        let Some(Share { part, buckets }) = &mut self.share else { return };
        for (index, bucket) in buckets.iter_mut().enumerate() {
            let stated = self.ledger.budget(Dimension::ALL[index]);
            let stated = stated.limit().zip(stated.level(now)).zip(stated.rate(now));
            let set = self.ceilings[index].as_ref().map(|set| ((set.capacity, set.level(now)), set.rate));
            let lowest = stated.into_iter().chain(set).min_by(|a, b| a.1.total_cmp(&b.1));
            let Some(((limit, level), rate)) = lowest else { continue };
            let usable = depths[index].map_or(limit, |seconds| seconds * limit / 60.0);
            let first = || {
                let mut bucket = Bucket::full(now, *part * usable, *part * rate);
                bucket.take(now, *part * (limit - level));
                bucket
            };
            bucket.get_or_insert_with(first).reshape(now, *part * usable, *part * rate);
        }
    }

    /// A call that found a budget nearly full took nothing from the others, so its share pays nothing.
    /// That lets a node take up the shares of nodes that have died or fallen idle meanwhile.
    pub fn forgive_unused(&mut self, now: Time, readings: [Reading; 4], spent: Amounts) {
        let Some(Share { buckets, .. }) = &mut self.share else { return };
        // Output is not charged on admission, so a header need not include the call's own.
        let in_header = Amounts { output: 0.0, ..spent };
        for ((dimension, reading), bucket) in Dimension::ALL.into_iter().zip(readings).zip(buckets) {
            if let (Some(bucket), Some(limit), Some(left)) = (bucket, reading.limit, reading.remaining)
                && left as f64 + in_header.of(dimension) >= UNUSED_ABOVE * limit as f64
            {
                bucket.take(now, -spent.of(dimension));
            }
        }
    }

    /// The others are taken to have drawn their shares down as far as we have, until headers say more.
    pub fn end_share(&mut self, now: Time) {
        let Some(Share { part, buckets }) = self.share.take() else { return };
        self.for_each_ledger(|ledger| ledger.expect_unseen_calls(now.after(STRAGGLING)));
        for (dimension, bucket) in Dimension::ALL.into_iter().zip(buckets) {
            let budget = self.ledger.budget_mut(dimension);
            if let Some((bucket, limit)) = bucket.zip(budget.limit()) {
                // Nodes come back one by one, and must not each spend the same floor.
                let drawn = bucket.capacity - bucket.level(now) + (FLOOR + STRAGGLING) * bucket.rate;
                budget.lower_to(now, (limit - drawn / part).max(0.0));
            }
        }
    }

    pub fn lesson(&self, now: Time) -> LimitsLesson {
        let budget = |index: usize| self.ledger.budget(Dimension::ALL[index]);
        LimitsLesson {
            budgets: std::array::from_fn(|index| budget(index).limit().zip(budget(index).level(now))),
            spacing: self.spacing.lesson(),
            depths: self.bursts.each_ref().map(Burst::lesson),
            ramps: self.ramps.each_ref().map(|ramp| ramp.lesson(now)),
        }
    }

    /// Takes over what is not known here. A level is taken only if we may have missed what led to it.
    pub fn adopt(&mut self, now: Time, lesson: &LimitsLesson, occasion: Occasion) {
        for (dimension, &taught) in Dimension::ALL.into_iter().zip(&lesson.budgets) {
            let budget = self.ledger.budget_mut(dimension);
            let Some((limit, level)) = taught.filter(|(limit, _)| *limit >= 1.0) else { continue };
            if budget.limit().is_none() {
                budget.set_limit(now, limit);
            }
            if occasion == Occasion::Return || !budget.is_sampled() {
                budget.lower_to(now, level);
            }
        }
        self.follow_limits(now, 0);
        let is_about = |cause: Cause| occasion == Occasion::Refusal(cause);
        self.spacing.adopt(now, lesson.spacing, is_about(Cause::Requests));
        for (index, dimension) in TOKENS.into_iter().enumerate() {
            self.bursts[index].adopt(now, lesson.depths[index], is_about(dimension.into()));
            self.ramps[index].adopt(now, lesson.ramps[index], is_about(Cause::Ramp));
        }
    }
}
