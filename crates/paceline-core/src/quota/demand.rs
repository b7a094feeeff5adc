//! What a call asks of the quota, and the wait that it gets.
//!
//! The margin is a level left in a bucket, not a discount on its rate: it is paid for once, and traffic then
//! runs at the whole refill.

use std::time::Duration;

use crate::{
    Cause, Digest, Dimension, Priority, Reason, Time,
    amounts::{Amounts, Rate},
    time::MINUTE,
};

/// Standard deviations of the estimates in flight that the margin covers. Three leave about one refusal in
/// a thousand calls.
const SIGMAS: f64 = 3.0;
/// The most of a bucket that the error of input estimates may keep unused.
const MOST_FOR_ERROR: f64 = 0.25;
/// The most of a filling bucket that is kept for output. A long reply that is not streamed is out of
/// sight, so by the time we thought the bucket full it could have been running over for a while.
const MOST_FOR_OUTPUT: f64 = 0.5;
/// For lengths on a bell curve, 1.6 times their deviation, which is taken to be half their mean.
const UNEVEN_REPLIES: f64 = 0.8;
/// The part of the refill that a class counts on, however much the higher ones use.
const LEAST_REFILL: f64 = 0.1;
/// What is kept beyond their use, where a first call would otherwise wait long: behind a debt or in a window.
const LEAST_RESERVE: f64 = 0.03;
/// Calls come unevenly, so this many times their usual use is kept for the rest of a window.
const UNEVEN_USE: f64 = 1.5;
/// The most of each budget that a class leaves to higher ones.
pub(crate) const RESERVE: f64 = 0.15;
/// A class with fewer calls a minute than this has stopped. What it used fades, but never to nothing.
pub(super) const IDLE_CLASS: f64 = 0.5;
const LEAST_FORECAST_SHARE: f64 = 0.25;

/// The share of a bucket from which a level below zero is called a debt.
const NOTABLE_DEBT: f64 = 0.02;

/// Whose call it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Sender {
    pub priority: Priority,
    pub key: Digest,
    pub workspace: Digest,
}

/// Output that some calls have yet to produce.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PendingOutput {
    pub tokens: f64,
    /// Of all those calls together.
    pub speed: Rate,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub sender: Sender,
    /// Charged on admission. Output is charged later, as it is produced.
    pub cost: Amounts,
    /// What leaves before it.
    pub ahead: Amounts,
    /// Those of them that could leave now.
    pub calls_first: f64,
    /// Of the estimates in flight and its own.
    pub variance: Amounts,
    /// That of the calls in flight whose replies have not stated it yet.
    pub estimated_input: f64,
    pub own_output: PendingOutput,
    /// That of the calls in flight.
    pub other_output: PendingOutput,
    /// What higher classes have lately used in a minute, and will go on using.
    pub higher_use: Amounts,
    /// The most of each budget to leave to them.
    pub reserve: f64,
    /// It would rather wait than risk a debt that stops other calls.
    pub is_cautious: bool,
    /// It waits in line through an outage.
    pub waits_out_outages: bool,
    /// A refusal would be retried unseen.
    pub can_bear_refusal: bool,
}

/// The work that must leave before a call can.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlook {
    pub now: Time,
    pub sender: Sender,
    pub in_pool: Amounts,
    /// The part of that which is in the sender's workspace.
    pub in_workspace: Amounts,
    /// What higher classes will go on using in a minute.
    pub higher_use: Amounts,
    /// Limits that only refusals have shown count too.
    pub counts_learned: bool,
}

/// A bucket as it stands.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub level: f64,
    pub capacity: f64,
    pub rate: Rate,
    /// To be left in it.
    pub margin: f64,
}

impl Room {
    /// Rounding alone can put a level a little below zero.
    pub fn debt(self) -> f64 {
        if -self.level > (NOTABLE_DEBT * self.capacity).max(2.0) { -self.level } else { 0.0 }
    }

    /// Until `work` can have been spent beside higher classes that use so much in a minute.
    pub fn wait_to_spend_beside(self, dimension: Dimension, work: Amounts, higher: Amounts) -> Wait {
        let higher = higher.of(dimension);
        let unreserved = Self { level: self.level - higher.min(RESERVE * self.capacity), ..self };
        unreserved.wait_to_spend(dimension, work).leaving(higher / self.rate.over(MINUTE))
    }

    /// Until all of `work` can have been spent.
    pub fn wait_to_spend(self, dimension: Dimension, work: Amounts) -> Wait {
        Wait::new(self.rate.time_for(work.of(dimension) - self.level), dimension.into(), Reason::Refill)
    }
}

impl Demand {
    /// For a budget that takes any call while it is not in debt.
    pub(super) fn on_credit(&self) -> Self {
        Self { cost: Amounts::default(), variance: Amounts::default(), ..*self }
    }

    /// A call larger than the bucket leaves when that is full.
    pub(super) fn wait_for(&self, dimension: Dimension, room: Room) -> Wait {
        let Room { level, capacity, rate, margin } = room;
        let plain = self.cost.of(dimension) + margin;
        let least = if dimension.counts_output() { LEAST_RESERVE * capacity } else { 0.0 };
        let reserved = plain + (least + self.higher_use.of(dimension)).min(self.reserve * capacity);
        let error = SIGMAS * self.variance.of(dimension).max(0.0).sqrt();
        let wanted = if dimension.counts_output() {
            let for_output = self.overrun(rate) + error.min(MOST_FOR_OUTPUT * capacity);
            if self.other_output.speed > self.refill_left(rate) {
                // While the bucket drains, no refill is lost by waiting.
                reserved + for_output
            } else {
                (reserved + for_output.min(MOST_FOR_OUTPUT * capacity)).min(capacity)
            }
        } else {
            (reserved + error.min(MOST_FOR_ERROR * capacity)).min(capacity)
        };
        let reason = match level {
            _ if room.debt() > 0.0 => Reason::Debt,
            _ if level < plain => Reason::Refill,
            _ if level < reserved => Reason::Reserve,
            _ if dimension.counts_output() => Reason::ExpectedOutput,
            _ => Reason::Refill,
        };
        Wait::new(rate.time_for(wanted + self.ahead.of(dimension) - level), dimension.into(), reason)
    }

    /// Keeps the reserve in a window that gives nothing back for as long as it `lasts`. The duration is a guess.
    pub(super) fn wait_in_window(&self, dimension: Dimension, room: Room, lasts: Duration) -> Wait {
        let groups = [self.own_output, self.other_output];
        let output: f64 = groups.iter().map(|group| group.tokens.min(group.speed.over(lasts))).sum();
        let cost = (self.cost + self.ahead + Amounts::output(output)).of(dimension);
        // What is kept but not used is lost with the window, so less is kept as its end nears.
        let expected = Rate::per_minute(self.higher_use.of(dimension)).over(lasts + MINUTE / 6);
        let wanted = UNEVEN_USE * expected + LEAST_RESERVE * room.capacity;
        let kept = wanted.min(self.reserve * room.rate.over(lasts));
        let shortfall = (cost + kept).min(room.capacity) - room.level;
        Wait::new(room.rate.time_for(shortfall), dimension.into(), Reason::Reserve)
    }

    /// The part of the output's refill that higher classes leave.
    fn refill_left(&self, rate: Rate) -> Rate {
        (rate - Rate::per_minute(self.higher_use.output)).max(rate * LEAST_REFILL)
    }

    /// The most that this call and those in flight produce beyond the refill. That peaks as one of them ends.
    fn overrun(&self, rate: Rate) -> f64 {
        let rate = self.refill_left(rate);
        let groups = [self.own_output, self.other_output];
        let beyond_refill = |span: Duration| {
            let produced: f64 = groups.iter().map(|group| group.tokens.min(group.speed.over(span))).sum();
            produced - rate.over(span)
        };
        let if_alike =
            groups.iter().map(|group| beyond_refill(group.speed.time_for(group.tokens))).fold(0.0, f64::max);
        if self.is_cautious || if_alike == 0.0 {
            return if_alike;
        }
        // Many replies differ in length, and once the short ones have ended the refill keeps up with the rest.
        let share_of_speed =
            |part: Rate| part.over(MINUTE) / (self.own_output.speed + self.other_output.speed).over(MINUTE);
        if_alike * (1.0 - UNEVEN_REPLIES * share_of_speed(rate) * share_of_speed(self.other_output.speed))
    }
}

/// How long a call must wait, and why. The default is no wait.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wait {
    pub duration: Duration,
    pub cause: Option<Cause>,
    pub reason: Reason,
}

impl Wait {
    pub fn new(duration: Duration, cause: Cause, reason: Reason) -> Self {
        Self { duration, cause: Some(cause), reason }
    }

    pub fn is_over(self) -> bool {
        self.duration.is_zero()
    }

    /// Its duration is then only the time after which to look again.
    pub fn is_for_slot(self) -> bool {
        self.cause == Some(Cause::Concurrency) && self.reason != Reason::RetryAfter
    }

    pub fn longer(self, other: Self) -> Self {
        if other.duration > self.duration { other } else { self }
    }

    /// If higher classes go on taking this `share` of the limit. They may stop at any time.
    pub fn leaving(self, share: f64) -> Self {
        Self { duration: self.duration.div_f64((1.0 - share).max(LEAST_FORECAST_SHARE)), ..self }
    }

    pub fn because(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    pub fn at_most(self, longest: Duration) -> Self {
        Self { duration: self.duration.min(longest), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALF_FULL: Room =
        Room { level: 30_000.0, capacity: 60_000.0, rate: Rate::per_second(1_000.0), margin: 0.0 };

    fn beside(calls: f64, tokens_each: f64) -> Demand {
        let speed = Rate::per_second(100.0 * calls);
        Demand { other_output: PendingOutput { tokens: calls * tokens_each, speed }, ..Demand::default() }
    }

    #[test]
    fn only_output_beyond_the_refill_is_waited_for() {
        assert!(beside(10.0, 100_000.0).wait_for(Dimension::OutputTokens, HALF_FULL).is_over());
        let many = beside(20.0, 5_000.0);
        let wait = Demand { is_cautious: true, ..many }.wait_for(Dimension::OutputTokens, HALF_FULL);
        assert_eq!((wait.duration.as_secs(), wait.reason), (20, Reason::ExpectedOutput));
    }

    #[test]
    fn other_calls_count_on_some_replies_ending_early() {
        let wait = beside(20.0, 10_000.0).wait_for(Dimension::OutputTokens, HALF_FULL);
        assert_eq!(wait.duration.as_secs_f64().round(), 30.0);
    }

    #[test]
    fn a_call_larger_than_the_bucket_waits_until_it_is_full() {
        let large = Demand { cost: Amounts { input: 1e6, ..Amounts::default() }, ..Demand::default() };
        assert_eq!(large.wait_for(Dimension::InputTokens, HALF_FULL).duration.as_secs(), 30);
    }
}
