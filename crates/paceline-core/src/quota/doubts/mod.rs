//! Whether a refusal that may mislead should hold up its key's other calls. With no gateway it would
//! hold up only the call that got it.

mod random_refusals;
mod stated_waits;

use std::time::Duration;

use random_refusals::RandomRefusals;
use stated_waits::StatedWaits;

use super::{MOST_SCOPES, Reservation, SHORT_WAIT, Slots};
use crate::{Cause, Dimension, Head, Refusal, Time, recent::Recent};

/// Room for more calls than this is more than a header's delay explains.
const FEW_CALLS: f64 = 50.0;
/// In tokens.
const SMALL_CALL: f64 = 1_000.0;
/// Under this share of a limit, our speed is no reason for a refusal. Pauses after true refusals can halve it.
const WELL_UNDER: f64 = 0.4;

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

/// What our own traffic can explain of a refusal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnPart {
    /// How fast we have lately spent the limit that it names, against its refill. Zero if that is unknown.
    pub share_of_limit: f64,
    /// The cached part of the call's prompt. A limiter may charge that on arrival and give it back while the call
    /// runs, and a wait that is worked out from such a charge ends early.
    pub cache_read: f64,
    /// Likewise, by how much it may have overestimated the input of the calls that have just left.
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
        ours: OwnPart,
        slots: &Slots,
    ) -> Lesson {
        if refusal.spares_others {
            return Lesson::Chance;
        }
        let key = self.0.entry(refused.sender.key);
        let is_budget = matches!(refusal.cause, Cause::Requests | Cause::InputTokens | Cause::OutputTokens);
        let is_wait_fixed = is_budget && key.waits.seem_fixed(now, refused, refusal.retry_after);
        if refusal.is_final || !(is_budget || refusal.cause == Cause::Unknown) {
            return Lesson::Limit;
        }
        // A wrong belief would cost each call that it lets go the whole wait.
        let is_brief = refusal.retry_after.is_none_or(|wait| wait <= SHORT_WAIT);
        let may_be_chance =
            is_brief && !shows_spent_budget(head, refused) && ours.share_of_limit < WELL_UNDER;
        if may_be_chance && key.refusals.is_chance(now, refused.stamp) {
            return Lesson::Chance;
        }
        let is_wait_believed = match refusal.cause {
            Cause::Requests => true,
            Cause::InputTokens => {
                ours.overcharge <= 2.0 * refused.cost.input
                    && !may_charge_reads(head, refused.cost.input, ours.cache_read)
            }
            // A limiter that holds `max_tokens` has room again as soon as a call ends.
            Cause::OutputTokens => slots.in_flight() == 0,
            _ => false,
        };
        if is_wait_believed && !is_wait_fixed {
            return Lesson::Limit;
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
