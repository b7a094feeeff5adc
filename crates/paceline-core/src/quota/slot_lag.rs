//! A limiter may count a call for a moment after its reply has ended. A call that takes the slot at once is then
//! refused, which says nothing against the cap. So slots are held for as long as such refusals suggest.

use std::{collections::VecDeque, time::Duration};

use crate::{Time, amounts::FadingSum, time::seconds};

/// A slot that is not free by then has been taken by someone else.
const LONGEST: Duration = Duration::from_secs(2);
/// A call that left this long after a slot was released did not come too soon for it. It allows for a round trip.
const JUST_RELEASED: Duration = Duration::from_millis(400);
/// A refusal doubles the guess, and adds this. The first step holds no slot, since one refusal may have another cause.
const STEP: Duration = Duration::from_millis(25);

#[derive(Debug, Default)]
pub(super) struct SlotLag {
    /// It fades, so that too long a guess cannot last.
    seconds: FadingSum<120>,
    /// Of the last calls, oldest first.
    ends: VecDeque<Time>,
    now: Time,
}

impl SlotLag {
    pub fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
        while self.ends.pop_front_if(|end| now.since(*end) > LONGEST).is_some() {}
    }

    pub fn on_end(&mut self) {
        self.ends.push_back(self.now);
    }

    fn guess(&self) -> Duration {
        seconds(self.seconds.get(self.now))
    }

    pub fn length(&self) -> Duration {
        self.guess().saturating_sub(STEP)
    }

    fn released(&self) -> usize {
        let length = self.length();
        self.ends.partition_point(|&end| end + length <= self.now)
    }

    /// The slots of calls that have ended.
    pub fn held(&self) -> u32 {
        (self.ends.len() - self.released()) as u32
    }

    pub fn until_next_release(&self) -> Option<Duration> {
        self.ends.get(self.released()).map(|&end| (end + self.length()).since(self.now))
    }

    /// The guess that a call tries, if it takes a slot which has just been released.
    pub fn guess_on_trial(&self) -> Option<Duration> {
        let end = self.ends[self.released().checked_sub(1)?];
        (self.now.since(end) <= self.length() + JUST_RELEASED).then(|| self.guess())
    }

    /// The call that `tried` a guess was refused. Gives whether a longer one may help.
    pub fn lengthen(&mut self, tried: Duration) -> bool {
        if tried > LONGEST * 3 / 4 {
            self.seconds = FadingSum::default();
            return false;
        }
        self.seconds.raise_to(self.now, (2 * tried + STEP).min(LONGEST).as_secs_f64());
        true
    }
}
