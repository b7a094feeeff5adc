//! Whether a refusal that the API does not explain should hold up its key's other calls. With no gateway it would
//! hold up only the call that got it.

mod random_refusals;
mod stated_waits;

use std::time::Duration;

use random_refusals::RandomRefusals;
use stated_waits::StatedWaits;

use super::{MOST_SCOPES, Reservation, SHORT_WAIT, Slots};
use crate::{Cause, Dimension, Head, Reading, Refusal, Time, recent::Recent};

/// Room for more calls than this is more than a header's delay explains.
const FEW_CALLS: f64 = 50.0;
/// In tokens.
const SMALL_CALL: f64 = 1_000.0;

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

/// What a limiter may charge a call on arrival beyond its cost, and give back while it runs. A wait that is worked out
/// from such charges ends early.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PassingCharges {
    pub max_tokens: u64,
    /// The part of its prompt that is cached.
    pub cache_read: f64,
    /// By how much it may have overestimated the input of the calls that have just left.
    pub overcharge: f64,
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
            key.refusals.on_sent(sent.stamp);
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
        charges: PassingCharges,
        slots: &Slots,
    ) -> Lesson {
        if refusal.spares_others {
            return Lesson::Chance;
        }
        let key = self.0.entry(refused.sender.key);
        let is_budget = matches!(refusal.cause, Cause::Requests | Cause::InputTokens | Cause::OutputTokens);
        let is_wait_fixed = is_budget && key.waits.seem_fixed(now, refused, refusal.retry_after);
        let is_explained = match refusal.cause {
            Cause::Unknown => false,
            Cause::InputTokens => {
                charges.overcharge <= 2.0 * refused.cost.input
                    && !may_charge_reads(head, refused.cost.input, charges.cache_read)
            }
            Cause::OutputTokens => refusal.dimension.is_some() && !may_reserve(head, charges.max_tokens),
            _ => true,
        };
        if refusal.is_final || (is_explained && !is_wait_fixed) {
            return Lesson::Limit;
        }
        // A wrong belief would cost each call that it lets go the whole wait.
        let is_brief = refusal.retry_after.is_none_or(|wait| wait <= SHORT_WAIT);
        let may_be_chance = refusal.cause == Cause::Unknown && is_brief && !shows_spent_budget(head, refused);
        if may_be_chance && key.refusals.is_chance(now, refused.stamp) {
            return Lesson::Chance;
        }
        let shorter = refusal.retry_after.and_then(|wait| key.waits.shorter_wait(now, refused, wait, slots));
        shorter.map_or(Lesson::Limit, Lesson::ShorterWait)
    }
}

/// A budget that holds only a few seconds' worth always shows little of its limit, so the calls that fit count too.
fn shows_spent_budget(head: &Head, refused: &Reservation) -> bool {
    Dimension::ALL.into_iter().zip(head.readings).any(|(dimension, reading)| {
        let call = if dimension == Dimension::Requests { 1.0 } else { refused.cost.input.max(SMALL_CALL) };
        let is_spent = |(left, limit): (u64, u64)| left < limit / 10 && (left as f64) < FEW_CALLS * call;
        reading.remaining.zip(reading.limit).is_some_and(is_spent)
    })
}

/// The headers show room for the call's true cost, and it was mostly cached.
fn may_charge_reads(head: &Head, cost: f64, cache_read: f64) -> bool {
    let remaining = head.readings[Dimension::InputTokens as usize].remaining;
    cache_read > cost && remaining.is_some_and(|left| left as f64 > cost)
}

/// A limiter that reserves `max_tokens` refuses calls while less than that is left, which the API does not.
fn may_reserve(head: &Head, max_tokens: u64) -> bool {
    let Reading { remaining, limit, .. } = head.readings[Dimension::OutputTokens as usize];
    remaining.is_some_and(|left| (1..max_tokens).contains(&left))
        && limit.is_none_or(|limit| max_tokens <= limit)
}
