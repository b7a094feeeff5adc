//! Notices refusals that come however slowly we send, as a crowded platform's do. Holding other calls for them would
//! only lose time. If a limit is to blame after all, the next burst draws many more, and that ends the belief.

use std::{collections::VecDeque, time::Duration};

use crate::{Time, time::MINUTE};

/// A throttle that draws so many refusals in so short a time is not preventing them.
const REFUSALS: usize = 5;
const WITHIN: Duration = Duration::from_secs(30);
/// The calls that must have left between the first of them and the last, for chance to be the cause.
const LEAST_CALLS: u64 = 20;
/// The weight of each call in the recent share that was refused.
const WEIGHT: f64 = 0.05;
/// More than luck makes of that share, where one call in ten is refused.
const MOST_SHARE: f64 = 0.3;
/// The time without a belief after one has proved wrong. It doubles each time, up to half an hour.
const FIRST_GAP: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(super) struct RandomRefusals {
    sent: u64,
    recent_share: f64,
    /// When each of the last refusals came, and how many calls had been sent by then.
    refusals: VecDeque<(Time, u64)>,
    believed_until: Option<Time>,
    next_belief: Time,
    lasting_beliefs: u32,
    wrong_beliefs: u32,
}

impl RandomRefusals {
    pub fn on_sent(&mut self) {
        self.sent += 1;
        self.recent_share *= 1.0 - WEIGHT;
    }

    pub fn is_chance(&mut self, now: Time, sent: Time) -> bool {
        self.recent_share += WEIGHT;
        if self.believed_until.take_if(|until| *until < now).is_some() {
            self.lasting_beliefs = (self.lasting_beliefs + 1).min(3);
        }
        if self.recent_share > MOST_SHARE {
            self.refusals.clear();
            if self.believed_until.take().is_some() {
                self.next_belief = now + FIRST_GAP * 2u32.pow(self.wrong_beliefs);
                self.wrong_beliefs = (self.wrong_beliefs + 1).min(9);
            }
        }
        // Refusals of calls that left together are one signal.
        if self.believed_until.is_none() && self.refusals.back().is_none_or(|&(last, _)| sent > last) {
            self.count(now);
        }
        self.believed_until.is_some()
    }

    fn count(&mut self, now: Time) {
        self.refusals.retain(|&(at, _)| now.since(at) < WITHIN);
        self.refusals.push_back((now, self.sent));
        if self.refusals.len() == REFUSALS
            && let Some((_, sent_before)) = self.refusals.pop_front()
            && self.sent - sent_before > LEAST_CALLS
            && now >= self.next_belief
        {
            self.believed_until = Some(now + MINUTE * 3u32.pow(self.lasting_beliefs));
            self.refusals.clear();
        }
    }
}
