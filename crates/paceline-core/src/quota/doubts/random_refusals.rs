//! Notices refusals that come however slowly we send, as a crowded platform's do. Holding other calls for them would
//! only lose time. If a limit is to blame after all, the next burst draws many more, and that ends the belief.

use std::{collections::VecDeque, time::Duration};

use crate::{Time, quota::Stamp, time::MINUTE};

/// A throttle that draws so many refusals in so short a time is not preventing them.
const REFUSALS: usize = 5;
const WITHIN: Duration = Duration::from_secs(60);
/// The calls that must have left between the first of them and the last, for chance to be the cause.
const LEAST_CALLS: u64 = 20;
/// So many refusals among so many calls in a row are more than luck makes of one in ten.
const DENSE: (usize, usize) = (10, 32);
/// More calls than leave while a refusal comes back.
const CALLS_KEPT: usize = 512;
/// The time without a belief after one has proved wrong. It doubles each time, up to half an hour.
const FIRST_GAP: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(super) struct RandomRefusals {
    sent: u64,
    /// The order of each of the last calls, and whether it was refused.
    calls: VecDeque<(u64, bool)>,
    /// When each of the last refusals came, and how many calls had been sent by then.
    refusals: VecDeque<(Time, u64)>,
    believed_until: Option<Time>,
    next_belief: Time,
    lasting_beliefs: u32,
    wrong_beliefs: u32,
}

impl RandomRefusals {
    pub fn on_sent(&mut self, sent: Stamp) {
        self.sent += 1;
        if self.calls.len() == CALLS_KEPT {
            self.calls.pop_front();
        }
        self.calls.push_back((sent.order, false));
    }

    /// Refusals are judged in the order in which their calls left, since those of a burst all come back together.
    fn is_dense(&mut self, sent: Stamp) -> bool {
        let Some(index) = self.calls.iter().rposition(|&(order, _)| order == sent.order) else {
            return false;
        };
        self.calls[index].1 = true;
        let (refusals, calls) = DENSE;
        self.calls.range(..=index).rev().take(calls).filter(|&&(_, is_refused)| is_refused).count()
            >= refusals
    }

    pub fn is_chance(&mut self, now: Time, sent: Stamp) -> bool {
        if self.believed_until.take_if(|until| *until < now).is_some() {
            self.lasting_beliefs = (self.lasting_beliefs + 1).min(3);
        }
        if self.is_dense(sent) {
            self.refusals.clear();
            if self.believed_until.take().is_some() {
                self.next_belief = now + FIRST_GAP * 2u32.pow(self.wrong_beliefs);
                self.wrong_beliefs = (self.wrong_beliefs + 1).min(9);
            }
        }
        // Refusals of calls that left together are one signal.
        if self.believed_until.is_none() && self.refusals.back().is_none_or(|&(last, _)| sent.at > last) {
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
