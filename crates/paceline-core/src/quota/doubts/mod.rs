//! Whether a refusal that the API does not explain should hold up its key's other calls. With no gateway it would
//! hold up only the call that got it.

mod random_refusals;
mod stated_waits;

use std::time::Duration;

use random_refusals::RandomRefusals;
use stated_waits::StatedWaits;

use super::{MOST_SCOPES, Reservation, Slots};
use crate::{Cause, Dimension, Head, Reading, Refusal, Time, recent::Recent};

/// What a refusal means for other calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lesson {
    /// A limit was met, and they wait as the refused call was asked to.
    Limit,
    /// A limit was met, but they wait only this long.
    ShorterWait(Duration),
    /// Nothing.
    Chance,
}

#[derive(Debug, Default)]
struct OfKey {
    waits: StatedWaits,
    refusals: RandomRefusals,
}

#[derive(Debug)]
pub(crate) struct Doubts(Recent<OfKey>);

impl Doubts {
    pub fn new() -> Self {
        Self(Recent::new(MOST_SCOPES))
    }

    pub fn on_sent(&mut self, sent: &Reservation) {
        if let Some(key) = self.0.get_mut(sent.sender.key) {
            key.waits.on_sent(sent);
            key.refusals.on_sent();
        }
    }

    /// The call was refused, failed or never left.
    pub fn on_not_passed(&mut self, sent: &Reservation) {
        if let Some(key) = self.0.get_mut(sent.sender.key) {
            key.waits.on_not_passed(sent);
        }
    }

    /// The refused call has left its slot.
    pub fn on_refusal(
        &mut self,
        now: Time,
        refused: &Reservation,
        head: &Head,
        refusal: &Refusal,
        max_tokens: Option<u64>,
        slots: &Slots,
    ) -> Lesson {
        if is_explained(head, refusal, max_tokens.unwrap_or(0)) {
            return Lesson::Limit;
        }
        let key = self.0.entry(refused.sender.key);
        let may_be_chance = refusal.cause == Cause::Unknown && !head.readings.iter().any(is_nearly_spent);
        if may_be_chance && key.refusals.is_chance(now, refused.stamp.at) {
            return Lesson::Chance;
        }
        let shorter = refusal.retry_after.and_then(|wait| key.waits.shorter_wait(now, refused, wait, slots));
        shorter.map_or(Lesson::Limit, Lesson::ShorterWait)
    }
}

fn is_nearly_spent(reading: &Reading) -> bool {
    reading.remaining.zip(reading.limit).is_some_and(|(remaining, limit)| remaining < limit / 10)
}

/// Whether it is clear which limit was met. A limiter that reserves `max_tokens` refuses calls while less than that is
/// left, which the API does not.
fn is_explained(head: &Head, refusal: &Refusal, max_tokens: u64) -> bool {
    let Reading { remaining, limit, .. } = head.readings[Dimension::OutputTokens as usize];
    let may_reserve = remaining.is_some_and(|left| (1..max_tokens).contains(&left))
        && limit.is_none_or(|limit| max_tokens <= limit);
    match refusal.cause {
        _ if refusal.is_final => true,
        Cause::Unknown => false,
        Cause::OutputTokens => refusal.dimension.is_some() && !may_reserve,
        _ => true,
    }
}
