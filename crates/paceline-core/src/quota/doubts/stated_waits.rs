//! Whether the wait that a refusal asks of one call is true of the others too.
//!
//! A company's gateway may always ask for the same long wait, or have room again as soon as a call ends. So the
//! refused call waits alone while others try, until their refusals have borne the wait out.

use std::time::Duration;

use crate::{
    Time,
    quota::{Reservation, Slots},
    time::{MINUTE, SECOND},
};

/// Testing a wait this short would gain next to nothing.
const NEVER_TESTED: Duration = Duration::from_secs(2);
/// Until a test has gone against the waits, others try after this long, and only in a wait of twice that.
const FIRST_TRY: Duration = Duration::from_millis(2_400);
/// Each further test that bears the waits out makes them believed this many times as long.
const CONFIRMATION: u32 = 2;
/// The most tests that count, for or against.
const MOST_CREDIT: i32 = 3;
/// A call with less than this share of the refused one's input may fit where that did not.
const LIKE_SIZE: f64 = 0.8;

/// One stated wait, and the calls that leave during it.
#[derive(Debug)]
struct Test {
    wait: Duration,
    ends: Time,
    refused_input: f64,
    /// The number of calls that had ended when it began.
    ended_before: u64,
    last_refusal: Time,
    /// Calls since then that disprove the wait, unless they turn out not to have passed.
    tries: u32,
}

impl Test {
    fn is_try(&self, call: &Reservation) -> bool {
        let is_in_wait = call.stamp.at > self.last_refusal && call.stamp.at + NEVER_TESTED < self.ends;
        is_in_wait && call.cost.input >= LIKE_SIZE * self.refused_input
    }
}

#[derive(Debug, Default)]
pub(super) struct StatedWaits {
    test: Option<Test>,
    /// Above zero if the last tests bore the waits out, and below if they did not.
    credit: i32,
    believed_until: Time,
    /// When the last refusal that named a budget came, and what it asked for.
    last_named: (Time, Option<Duration>),
    /// How many before it asked for the same.
    repeats: u32,
}

impl StatedWaits {
    pub fn on_sent(&mut self, sent: &Reservation) {
        if let Some(test) = &mut self.test {
            test.tries += u32::from(test.is_try(sent));
        }
    }

    pub fn on_not_passed(&mut self, sent: &Reservation) {
        if let Some(test) = &mut self.test {
            test.tries = test.tries.saturating_sub(test.is_try(sent).into());
        }
    }

    /// A refusal that names its limit is believed, unless the last three have asked for the same wait.
    pub fn seem_fixed(&mut self, now: Time, refused: &Reservation, wait: Option<Duration>) -> bool {
        let (last, last_wait) = self.last_named;
        if refused.stamp.at > last {
            self.repeats = if wait == last_wait { self.repeats.saturating_add(1) } else { 0 };
            self.last_named = (now, wait);
        }
        self.repeats >= 2
    }

    /// How long other calls wait, if that is not as long as the refused one was asked to.
    pub fn shorter_wait(
        &mut self,
        now: Time,
        refused: &Reservation,
        wait: Duration,
        slots: &Slots,
    ) -> Option<Duration> {
        // Refusals of calls that left together are one signal.
        let is_new = self.test.as_ref().is_none_or(|test| refused.stamp.at > test.last_refusal);
        if is_new {
            self.end_test_if_decided(now);
            if !self.is_worth_testing(now, wait) || self.is_borne_out(now, refused, wait, slots) {
                return None;
            }
        }
        Some(if self.credit < 0 { Duration::ZERO } else { FIRST_TRY.min(wait) })
    }

    fn end_test_if_decided(&mut self, now: Time) {
        if self.test.take_if(|test| test.tries > 0).is_some() {
            self.credit = (self.credit.min(0) - 1).max(-MOST_CREDIT);
        }
        self.test.take_if(|test| test.ends < now);
    }

    fn is_worth_testing(&self, now: Time, wait: Duration) -> bool {
        let shortest = if self.credit < 0 { NEVER_TESTED } else { 2 * FIRST_TRY };
        self.test.is_some() || (wait > shortest && now >= self.believed_until)
    }

    /// Begins a test if none is running. The waits hold if they vary, and if a call's end has made no room.
    fn is_borne_out(&mut self, now: Time, refused: &Reservation, wait: Duration, slots: &Slots) -> bool {
        let test = self.test.get_or_insert(Test {
            wait,
            ends: now + wait,
            refused_input: refused.cost.input,
            ended_before: slots.ended(),
            last_refusal: now,
            tries: 0,
        });
        test.last_refusal = now;
        let varies = wait.abs_diff(test.wait) > SECOND;
        let has_one_ended = slots.ended() > test.ended_before;
        let is_borne_out = varies && (slots.in_flight() == 0 || (has_one_ended && self.credit >= 0));
        if is_borne_out {
            self.test = None;
            self.credit = (self.credit + 1).min(MOST_CREDIT);
            if let Ok(earlier_tests) = u32::try_from(self.credit - 1) {
                self.believed_until = now + wait + MINUTE * CONFIRMATION.pow(earlier_tests);
            }
        }
        is_borne_out
    }
}
