//! One budget that the API states in its headers.
//!
//! The level is the newest header's, plus the refill and less our debits since it was sampled. A header may
//! be stale and miss our latest debits, so our own count may put the level lower, but only by that much.

use std::{collections::VecDeque, time::Duration};

use super::{
    HEADER_LAG, PROBE_AFTER, Stamp,
    bucket::Bucket,
    demand::{Demand, IDLE_CLASS, Room, Wait},
    estimate_check::{EstimateCheck, Unseen},
    history::History,
    outside::Outside,
    window::{Shown, Window},
};
use crate::{
    Digest, Dimension, HeaderPrecision, Reading, Time,
    amounts::Rate,
    time::{MINUTE, SECOND, seconds},
};

/// The refill that is left in the bucket, because calls do not all take equally long to arrive.
const NETWORK_SLACK: Duration = Duration::from_millis(300);
const MOST_MARGIN: f64 = 0.1;
/// Where others take whatever is left, it is paid for with every call, and so is kept small.
const CONTESTED_SLACK: Duration = Duration::from_millis(100);
/// If it is empty while our own debits leave this share of it, others have taken that.
const TAKEN_BY_OTHERS: f64 = 0.1;
/// Our count of the last minute includes a few seconds more, and estimates.
const CERTAIN_SPENDING: f64 = 0.85;
/// A bucket that holds this much of the limit is taken to hold all of it.
const WHOLE: f64 = 0.75;
/// A reset that leaves time to refill this many limits is no bucket's.
const WINDOW_EVIDENCE: f64 = 1.25;
/// A bucket with less refill than this runs over while we wait out a margin for rounding.
const SHALLOW: Duration = Duration::from_secs(12);
/// A budget that replies have left out for this long has been lifted, and a header this old says nothing.
const STATED_FOR: Duration = Duration::from_secs(600);
/// Debits kept while waiting for a header that includes them: two minutes of the largest tier.
const LOG_LENGTH: usize = 32_768;
/// And where none has ever come: a cold start's burst.
const UNSAMPLED_LOG_LENGTH: usize = 1_024;

/// A header's figures, and the last of our debits that they include.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub reading: Reading,
    pub taken: Stamp,
    pub workspace: Digest,
    pub is_refusal: bool,
    /// Other nodes' calls are out of sight, and are no outside traffic.
    pub is_partial_view: bool,
    /// What its own call was charged on admission.
    pub cost: f64,
}

/// What we have spent of a budget.
#[derive(Clone, Copy, Debug)]
struct Spent {
    last_minute: f64,
    /// So shortly before a sample that it may be missing from it.
    just_before: f64,
}

impl Spent {
    fn of(dimension: Dimension, sampled: Time, history: &History) -> Self {
        let just_before = history.total(sampled - HEADER_LAG, sampled, dimension);
        Self { last_minute: history.last_minute.of(dimension), just_before }
    }
}

#[derive(Debug)]
struct Reported {
    level: f64,
    taken: Stamp,
    /// By how much it may overstate the level.
    error: f64,
    /// It came with a refusal, and had a reset that would show any debt.
    is_conclusive: bool,
    /// When it will be full, if it is a window. A window refills all at once.
    full_at: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Budget {
    /// What it counts.
    pub dimension: Dimension,
    precision: HeaderPrecision,
    /// Holds only our debits. `None` until a limit is known.
    own: Option<Bucket>,
    is_limit_stated: bool,
    most_remaining: f64,
    /// The most that headers show it to hold, which may be under a minute's limit.
    depth: Option<f64>,
    /// It took a call that emptied it, so it lets input run into debt. Room that we saved up for a call would only go
    /// to others, or be lost as a window slides. A refusal ends the belief, unless that window was empty.
    allows_debt: bool,
    window: Option<Window>,
    reported: Option<Reported>,
    /// The debits that `reported` does not include, oldest first, and their sum.
    log: VecDeque<(Stamp, f64)>,
    logged: f64,
    estimate_check: EstimateCheck,
    outside: Outside,
    /// When it was last stated, and to which workspace.
    pub stated: (Time, Digest),
}

impl Budget {
    pub fn new(dimension: Dimension, precision: HeaderPrecision) -> Self {
        Self {
            dimension,
            precision,
            own: None,
            is_limit_stated: false,
            most_remaining: 0.0,
            depth: None,
            allows_debt: false,
            window: None,
            reported: None,
            log: VecDeque::new(),
            logged: 0.0,
            estimate_check: EstimateCheck::default(),
            outside: Outside::default(),
            stated: Default::default(),
        }
    }

    /// Per minute.
    pub fn limit(&self) -> Option<f64> {
        self.own.as_ref().map(|own| own.rate.over(MINUTE).round())
    }

    pub fn stated_limit(&self) -> Option<f64> {
        self.limit().filter(|_| self.is_limit_stated)
    }

    pub fn is_sampled(&self) -> bool {
        self.reported.is_some()
    }

    pub fn is_window(&self) -> bool {
        self.window.is_some()
    }

    pub fn outside_share(&self, now: Time) -> f64 {
        self.limit().map_or(0.0, |limit| (self.outside.rate(now).over(MINUTE) / limit).min(1.0))
    }

    pub fn room(&self, now: Time) -> Option<Room> {
        let own = self.own.as_ref()?;
        let by_header =
            self.reported.as_ref().map_or(f64::MAX, |reported| self.by_header(now, reported, own.rate));
        // A count of requests is cut to a whole number, and one of tokens is rounded either way.
        let rounding = match (own.capacity < own.rate.over(SHALLOW), self.dimension) {
            (true, Dimension::Requests) => 1.0,
            (true, _) => self.rounding(),
            (false, _) if self.allows_debt => 0.0,
            (false, _) => -self.rounding().min(MOST_MARGIN * own.capacity),
        };
        let level = own.level(now).min(by_header + rounding);
        let slack = if self.allows_debt { CONTESTED_SLACK } else { NETWORK_SLACK };
        let margin = own.rate.over(slack).min(MOST_MARGIN * own.capacity);
        Some(Room { level, capacity: own.capacity, rate: own.rate, margin })
    }

    /// Not capped: the refill that a full bucket loses is in our own count.
    fn by_header(&self, now: Time, reported: &Reported, rate: Rate) -> f64 {
        reported.level + rate.over(now.since(reported.taken.at)) - self.logged
    }

    /// When the newest header was sampled, and what is left of its level with no refill counted on.
    pub fn shown(&self, now: Time) -> Option<(Time, f64)> {
        let sampled = self.reported.as_ref()?.taken.at;
        let room = self.room(now)?;
        Some((sampled, room.level - room.rate.over(now.since(sampled))))
    }

    pub fn check(&self, now: Time, demand: &Demand, history: &History) -> Wait {
        // Without a stated limit the refill is unknown. That is left to a refusal to show, where one would.
        let risks_debt = self.dimension.counts_output() && demand.is_cautious;
        let is_paced = self.is_limit_stated || !self.is_sampled() || risks_debt;
        let Some(mut room) = self.room(now) else { return Wait::default() };
        // Our own count must not hold the line for longer than the API asked, since no header comes to correct it.
        if let Some(reported) = self.reported.as_ref().filter(|reported| reported.is_conclusive)
            && self.logged <= self.rounding()
            && history.is_silent(now, PROBE_AFTER)
        {
            let by_header = self.by_header(now, reported, room.rate) - self.rounding();
            room.level = room.level.max(by_header.min(room.capacity));
        }
        let mut for_reserve = Wait::default();
        if let Some(window) = &self.window {
            let shown = self.reported.as_ref().map(|reported| Shown {
                level: reported.level.max(0.0) - self.logged,
                sampled: reported.taken.at,
                full_at: reported.full_at,
                error: reported.error,
                rounding: self.rounding(),
            });
            room = window.adjust(now, room, shown, history);
            for_reserve =
                shown.map_or(for_reserve, |it| window.wait_for_reserve(now, demand, room, it, history));
        }
        // A debt would stop a higher class too.
        let by_bucket = match self.allows_debt && demand.higher_use.requests < IDLE_CLASS {
            _ if !is_paced => Wait::default(),
            true => demand.on_credit().wait_for(self.dimension, room),
            false => demand.wait_for(self.dimension, room),
        };
        let for_check = self.unseen_input().and_then(|it| self.estimate_check.wait(now, demand, room, it));
        by_bucket.at_most(for_check.unwrap_or(Duration::MAX)).longer(for_reserve)
    }

    fn unseen_input(&self) -> Option<Unseen> {
        let ((first, _), (last, _)) = self.log.front().zip(self.log.back())?;
        let unseen = Unseen { amount: self.logged, first: first.at, last: last.at };
        (self.dimension == Dimension::InputTokens).then_some(unseen)
    }

    pub fn advance(&mut self, now: Time) {
        self.window.take_if(|window| window.has_lapsed(now));
        self.reported.take_if(|reported| now.since(reported.taken.at) > STATED_FOR);
        let Some((reported, own)) = self.reported.as_mut().zip(self.own.as_ref()) else { return };
        if let Some(full_at) = reported.full_at.take_if(|full_at| *full_at <= now) {
            reported.level = own.capacity;
            reported.taken.at = full_at;
            self.raise_own_count(now, f64::MAX);
        }
    }

    pub fn debit(&mut self, stamp: Stamp, amount: f64) {
        if amount == 0.0 {
            return;
        }
        self.take_own(stamp.at, amount);
        if !self.is_in_header(stamp) {
            self.add_to_log(stamp, amount);
        }
    }

    /// Corrects the debit that was made at `stamp`.
    pub fn correct(&mut self, now: Time, stamp: Stamp, error: f64) {
        if error == 0.0 {
            return;
        }
        // A refusal will tell of any more input than this, and an absurd figure must not stall the pool.
        let error =
            self.limit().filter(|_| !self.dimension.counts_output()).map_or(error, |limit| error.min(limit));
        let before = self.own.as_ref().map_or(0.0, |own| own.level(now));
        self.take_own(now, error);
        if self.is_in_header(stamp) {
            self.outside.explain(now, error);
            self.raise_own_count(now, before);
        } else {
            self.add_to_log(stamp, error);
        }
    }

    /// Corrects output that was charged bit by bit between `start` and `end`.
    pub fn correct_spread(&mut self, start: Stamp, end: Stamp, error: f64) {
        let sampled = self.reported.as_ref().map_or(start.at, |reported| reported.taken.at);
        let span = end.at.since(start.at);
        let in_header = match sampled >= end.at {
            true => 1.0,
            false if span.is_zero() => 0.0,
            false => sampled.since(start.at).div_duration_f64(span),
        };
        self.correct(end.at, start, error * in_header);
        self.correct(end.at, end, error * (1.0 - in_header));
    }

    /// Charges what was spent unseen since `start`. A header from after that may show it already.
    pub fn charge_unseen(&mut self, start: Time, end: Stamp, amount: f64) {
        let header = self.reported.as_ref().map(|reported| reported.taken).filter(|taken| taken.at >= start);
        self.correct(end.at, header.unwrap_or(end), amount);
    }

    /// Falls back on our own count, if the newest header was sampled since `stamp`.
    pub fn forget_header_since(&mut self, stamp: Stamp) {
        if self.is_in_header(stamp) {
            self.reported = None;
            self.outside = Outside::default();
        }
    }

    /// Takes a limit and a level from elsewhere, as a first guess.
    pub fn assume(&mut self, now: Time, limit: f64, level: f64) {
        if self.own.is_none() {
            self.set_limit(now, limit);
            self.stated.0 = now;
        }
        if let Some(own) = &mut self.own {
            own.set_level(now, own.level(now).min(level));
        }
    }

    pub fn observe(&mut self, now: Time, mut sample: Sample, history: &History) {
        if sample.is_refusal {
            self.estimate_check.on_refusal(now);
        }
        let Reading { limit, remaining, .. } = sample.reading;
        if limit.or(remaining).is_none() {
            if self.own.is_some() && now.since(self.stated.0) > STATED_FOR {
                *self = Self::new(self.dimension, self.precision);
            }
            return;
        }
        let spent = Spent::of(self.dimension, sample.taken.at, history);
        let is_overtaken =
            self.reported.as_ref().is_some_and(|newest| newest.taken.order > sample.taken.order);
        // The first call of a burst saw the most, and its reply may come last.
        let guess = remaining
            .filter(|_| limit.is_none())
            .and_then(|remaining| self.guess_limit(now, remaining, spent.last_minute));
        if is_overtaken && guess <= self.limit().map(|old| 2.0 * old) {
            return;
        }
        self.stated = (now, sample.workspace);
        self.is_limit_stated |= limit.is_some();
        let limit = limit.map(|limit| limit as f64).or(guess);
        if let Some(limit) = limit.filter(|&limit| limit >= 1.0 && Some(limit) != self.limit()) {
            self.set_limit(now, limit);
        }
        if let Some(remaining) = remaining {
            self.learn_debt(now, remaining, &mut sample);
            self.adopt(now, remaining as f64, &sample, spent);
        }
    }

    fn learn_debt(&mut self, now: Time, remaining: u64, sample: &mut Sample) {
        let is_contested =
            self.own.as_ref().is_some_and(|own| own.level(now) > TAKEN_BY_OTHERS * own.capacity);
        let is_fixed = self.window.as_ref().is_some_and(|window| !window.slides);
        if is_fixed || self.dimension != Dimension::InputTokens {
            self.allows_debt = false;
        } else if sample.is_refusal {
            self.allows_debt &= self.is_window() && remaining == 0;
        } else if remaining == 0 && (is_contested || self.is_window()) && sample.cost > self.rounding() {
            self.allows_debt = true;
            // All that it proves is that there was no debt before its own call.
            sample.taken.order -= 1;
        }
    }

    /// Stands in for a limit that no header states.
    fn guess_limit(&mut self, now: Time, remaining: u64, last_minute: f64) -> Option<f64> {
        // A count of requests already has the call itself taken off.
        let before_call = remaining as f64 + f64::from(self.dimension == Dimension::Requests);
        self.most_remaining = self.most_remaining.max(before_call);
        let known = self.limit().unwrap_or(0.0);
        // What remains may be a few seconds' worth. Output is paced by the guess, so what has refilled counts too.
        let refilled = CERTAIN_SPENDING * last_minute - (self.most_remaining - before_call);
        let seemed_drained = self.room(now).is_some_and(|room| room.level < room.capacity / 2.0);
        let least = match self.dimension.counts_output() {
            true if seemed_drained && before_call >= self.most_remaining => refilled.round().max(2.0 * known),
            true if refilled > known / CERTAIN_SPENDING => refilled.round(),
            _ => known,
        };
        (!self.is_limit_stated && remaining > 0).then_some(before_call.max(least))
    }

    fn set_limit(&mut self, now: Time, limit: f64) {
        match &mut self.own {
            Some(own) => own.reshape(now, limit, Rate::per_minute(limit)),
            None => {
                let own = self.own.insert(Bucket::per_minute(Time::default(), limit));
                self.log.iter().for_each(|&(stamp, amount)| own.take(stamp.at, amount));
            }
        }
        // A step in the limit moves the level too, and no neighbour did that.
        self.reported = None;
        self.depth = None;
        // Against too low a guess, a bucket's reset looks like a window's.
        self.window.take_if(|_| !self.is_limit_stated);
    }

    fn adopt(&mut self, now: Time, remaining: f64, sample: &Sample, spent: Spent) {
        let Some((rate, counted)) = self.own.as_ref().map(|own| (own.rate, own.level(now))) else { return };
        let limit = rate.over(MINUTE);
        let full_in = sample.reading.full_in.filter(|_| self.is_limit_stated);
        let age = now.since(sample.taken.at).as_secs_f64();
        let refill_needed = full_in.map(|full_in| rate.over(seconds(full_in + age)));
        let reset_error = rate.over(self.precision.reset_rounding);
        let held = match refill_needed {
            // An empty header may hide a debt, which the refill has to pay first.
            Some(_) if remaining == 0.0 => 0.0,
            Some(needed) => remaining + needed,
            None if self.is_limit_stated => remaining + sample.cost + self.rounding(),
            None => limit,
        };
        let depth_seen = match refill_needed {
            _ if held + reset_error + self.rounding() >= WHOLE * limit => Some(limit),
            // Too deep a guess draws refusals for good, so only what is certain counts.
            Some(needed) => (needed + remaining + reset_error < WHOLE * limit)
                .then(|| (held - reset_error).max(remaining + 1.0) - self.rounding()),
            // With no reset, a low level shows a shallow bucket only once some refill has run over.
            None => (self.depth.is_some() || self.lacks_refill(held, sample)).then_some(held),
        };
        if let Some(seen) = depth_seen {
            self.depth = Some(seen.max(rate.over(SECOND)).max(self.depth.unwrap_or(0.0)));
        }
        let depth =
            if self.is_limit_stated { self.depth.unwrap_or(limit) } else { limit.min(self.most_remaining) };
        let full_in = sample.reading.full_in;
        let refill_to_reset = full_in.map_or(0.0, |full_in| rate.over(seconds(full_in))) - reset_error;
        let is_partly_spent = remaining > 0.0 && remaining < limit;
        if is_partly_spent && remaining + refill_to_reset - self.rounding() > WINDOW_EVIDENCE * limit {
            self.window.get_or_insert(Window::new(now, self.dimension)).confirm(now);
        }
        if let Some((window, full_in)) = self.window.as_mut().zip(full_in)
            && remaining < limit
            && spent.just_before > 0.5
        {
            window.on_reset(seconds(full_in + age));
        }

        // Only the reset shows a debt. It is believed as far as our own count bears it out, since a bucket
        // may be deeper than its limit. A refusal gives the rest.
        let level = match refill_needed.filter(|_| remaining == 0.0 && self.dimension != Dimension::Requests)
        {
            Some(needed) => (depth - needed + reset_error).clamp(counted.min(0.0), 0.0),
            None => remaining,
        };
        self.learn_outside(now, level, sample, spent);
        let full_in = full_in.map(seconds).filter(|_| self.is_window());
        self.reported = Some(Reported {
            level,
            taken: sample.taken,
            error: self.rounding() + spent.just_before,
            is_conclusive: sample.is_refusal && refill_needed.is_some(),
            full_at: full_in.map(|wait| now + wait + SECOND),
        });
        if let Some(own) = &mut self.own {
            // What we have drawn is missing from the smaller bucket too.
            own.take(now, (own.capacity - depth).max(0.0));
            own.reshape(now, depth, own.rate);
        }
        self.raise_own_count(now, f64::MAX);
    }

    /// Whether the level is under what the last header, the refill and our debits make it.
    fn lacks_refill(&self, level: f64, sample: &Sample) -> bool {
        let Some((own, last)) = self.own.as_ref().zip(self.reported.as_ref()) else { return false };
        level < last.level + own.rate.over(sample.taken.at.since(last.taken.at)) - self.logged
    }

    /// Drops the debits that the sample includes, and notes what they leave unexplained.
    fn learn_outside(&mut self, now: Time, level: f64, sample: &Sample, spent: Spent) {
        let mut predicted = self.own.clone().zip(self.reported.as_ref()).map(|(own, last)| {
            let mut bucket = Bucket::full(last.taken.at, own.capacity, own.rate);
            bucket.set_level(last.taken.at, last.level);
            bucket
        });
        while let Some((stamp, amount)) =
            self.log.pop_front_if(|(stamp, _)| stamp.order <= sample.taken.order)
        {
            self.logged -= amount;
            if let Some(bucket) = &mut predicted {
                bucket.take(stamp.at, amount);
            }
        }
        let Some((bucket, last)) = predicted.zip(self.reported.as_ref()) else { return };
        let gap = bucket.level(sample.taken.at) - level;
        let noise =
            2.0 * self.rounding() + bucket.rate.over(self.precision.reset_rounding) + spent.just_before;
        // A full bucket forgets the errors that would have cancelled this one.
        let was_full = level + noise >= bucket.capacity;
        // A limiter that counts by minutes does not refill as predicted, and shows only what we spent.
        let limit = bucket.rate.over(MINUTE);
        let is_all_ours =
            bucket.capacity >= WHOLE * limit && level + spent.last_minute + self.rounding() >= limit;
        // The depth of a debt is too uncertain to measure by, and so is a time of refusals and their refunds.
        if !sample.is_partial_view && !sample.is_refusal && level.min(last.level) >= 0.0 {
            let span = sample.taken.at.since(last.taken.at);
            self.outside.learn(now, Some(gap).filter(|_| !was_full && !is_all_ours), span, noise);
        } else {
            self.outside.learn(now, None, Duration::ZERO, noise);
        }
    }

    /// Our count may not outvote a header that shows room. It is raised to at most `highest`.
    fn raise_own_count(&mut self, now: Time, highest: f64) {
        let Some((own, reported)) = self.own.as_mut().zip(self.reported.as_ref()) else { return };
        let refilled = (reported.level + own.rate.over(now.since(reported.taken.at))).min(own.capacity);
        // Requests are never in debt. An empty header of tokens may hide any debt.
        let is_requests = self.dimension == Dimension::Requests;
        let error = if is_requests { reported.error.min(reported.level) } else { reported.error };
        let certain = (refilled - self.logged - error).min(highest);
        if (reported.level > 0.0 || is_requests) && own.level(now) < certain {
            own.set_level(now, certain);
        }
    }

    fn rounding(&self) -> f64 {
        if self.dimension == Dimension::Requests { 0.0 } else { self.precision.token_rounding }
    }

    fn take_own(&mut self, at: Time, amount: f64) {
        if let Some(own) = &mut self.own {
            own.take(at, amount);
        }
    }

    fn is_in_header(&self, stamp: Stamp) -> bool {
        self.reported.as_ref().is_some_and(|reported| stamp.order <= reported.taken.order)
    }

    fn add_to_log(&mut self, stamp: Stamp, amount: f64) {
        self.logged += amount;
        match self.log.binary_search_by_key(&stamp.order, |(logged, _)| logged.order) {
            Ok(index) => self.log[index].1 += amount,
            Err(index) => self.log.insert(index, (stamp, amount)),
        }
        if self.log.len() > if self.is_sampled() { LOG_LENGTH } else { UNSAMPLED_LOG_LENGTH } {
            self.log[0].1 += self.log.remove(1).map_or(0.0, |(_, amount)| amount);
        }
    }
}
