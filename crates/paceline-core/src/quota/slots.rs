//! An organization's calls in flight, under a configured cap and a throttle learned from refusals.

use std::time::Duration;

use super::{
    demand::Wait,
    portion::{Portion, RETURN_SPREAD},
    probation::{Probation, SHORTEST_HOLD},
    slot_lag::SlotLag,
};
use crate::{
    Cause, Reason, Time,
    amounts::Amounts,
    time::{MINUTE, SECOND},
};

/// One more slot is then tried every few minutes.
const LONGEST_HOLD: Duration = Duration::from_secs(300);
/// The smaller a cap, the more it costs if it is wrong, and so the sooner it is tried.
const HOLD_PER_SLOT: Duration = Duration::from_secs(15);
/// After a refusal under the cap, which may have been only the API's delay in freeing a slot.
const HOLD_AFTER_FALL: Duration = Duration::from_secs(15);

const MOST_MISSES: u32 = 5;
/// After so many, a node that cannot hear the others gives up a slot of its share.
const REFUSALS_FOR_SLOT: u32 = 3;

/// How things stood once a call had left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    pub in_flight: u32,
    ended: u64,
    is_local: bool,
    /// The slots that were still held for calls that had ended.
    held: u32,
    lag_on_trial: Option<Duration>,
}

#[derive(Debug)]
struct Learned {
    cap: u32,
    probation: Probation,
    /// When we heard of the first of the last refusals. Those of calls that had left by then are one signal.
    refused: Time,
    /// The longest that a refusal should take to come back.
    verdict_within: Duration,
    last_entry: Time,
    /// More calls than the cap have run together since the last refusal.
    was_exceeded: bool,
}

impl Learned {
    fn new(now: Time, cap: u32, hold: Duration, round_trip: Duration) -> Self {
        Self {
            cap: cap.max(1),
            probation: Probation::new(now, hold),
            refused: now,
            verdict_within: 2 * round_trip,
            last_entry: now,
            was_exceeded: false,
        }
    }

    fn loosened(&self) -> u32 {
        (f64::from(self.cap) * self.probation.factor()) as u32
    }
}

/// This node's part of the cap, while it cannot hear the others.
#[derive(Debug)]
struct Share {
    portion: Portion,
    /// The slots that the others held when we last heard them, and when those calls should be over.
    held_elsewhere: (u32, Time),
    ends: Option<Time>,
    /// Those that came once the others' calls should have been over.
    refusals: u32,
}

impl Share {
    /// Nodes' figures differ a little, so their whole slots may add up to more than the cap.
    fn slots(&self, cap: u32) -> f64 {
        (self.portion.slots(cap) - f64::from(self.refusals / REFUSALS_FOR_SLOT)).max(1.0)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Slots {
    configured: Option<u32>,
    learned: Option<Learned>,
    /// The most calls within the learned cap that have certainly run together.
    proven_cap: u32,
    lag: SlotLag,
    share: Option<Share>,
    in_flight: u32,
    local_in_flight: u32,
    /// Calls that the API accepted and has finished with.
    ended: u64,
    paused_until: Time,
    misses: u32,
    next_guess: Time,
    wrong_guesses: u32,
}

impl Slots {
    pub fn new(configured: Option<u32>) -> Self {
        Self { configured, ..Self::default() }
    }

    pub fn configure(&mut self, cap: Option<u32>) {
        self.configured = cap;
    }

    pub fn cap(&self) -> Option<u32> {
        self.learned.as_ref().map(Learned::loosened).into_iter().chain(self.configured).min()
    }

    pub fn configured_cap(&self) -> Option<u32> {
        self.configured
    }

    pub fn learned_cap(&self) -> Option<u32> {
        self.learned.as_ref().map(|learned| learned.cap)
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    fn free(&self) -> f64 {
        let Some(cap) = self.cap() else { return f64::MAX };
        let free = f64::from(cap.max(1)) - f64::from(self.in_flight + self.lag.held());
        let Some(share) = &self.share else { return free };
        let local = f64::from(self.local_in_flight);
        free.min(f64::from(cap) - f64::from(share.held_elsewhere.0) - local).min(share.slots(cap) - local)
    }

    pub fn is_full(&self) -> bool {
        self.free() < 1.0
    }

    /// The wait for a slot cannot be known, so this gives the time at which to look again.
    pub fn check(&self, now: Time, calls_ahead: f64) -> Wait {
        if self.free() >= 1.0 + calls_ahead {
            return Wait::new(self.paused_until.since(now), Cause::Concurrency, Reason::RetryAfter);
        }
        let reason = if self.cap() == self.configured { Reason::Ceiling } else { Reason::Throttle };
        Wait::new(self.lag.until_next_release().unwrap_or(SECOND), Cause::Concurrency, reason)
    }

    pub fn advance(&mut self, now: Time) {
        let is_full = self.is_full();
        self.lag.advance(now);
        if let Some(learned) = &mut self.learned {
            let is_settled = now.since(learned.last_entry) > learned.verdict_within;
            let accepted = if is_settled { self.in_flight } else { 0 };
            learned.was_exceeded |= accepted > learned.cap;
            self.proven_cap = self.proven_cap.max(accepted).min(learned.cap);
            learned.probation.advance(now, if is_full { Duration::MAX } else { Duration::ZERO });
        }
        self.learned.take_if(|learned| learned.probation.has_expired(now));
        self.share.take_if(|share| share.ends.is_some_and(|ends| ends <= now));
        if let Some(share) = self.share.as_mut().filter(|share| share.held_elsewhere.1 <= now) {
            share.held_elsewhere.0 = 0;
        }
    }

    pub fn enter(&mut self, is_local: bool) -> Slot {
        if let Some(learned) = &mut self.learned {
            learned.last_entry = learned.probation.advanced;
        }
        self.in_flight += 1;
        self.local_in_flight += u32::from(is_local);
        Slot {
            in_flight: self.in_flight,
            ended: self.ended,
            is_local,
            held: self.lag.held(),
            lag_on_trial: self.lag.guess_on_trial(),
        }
    }

    pub fn leave(&mut self, slot: Slot, was_accepted: bool) {
        self.in_flight -= 1;
        self.local_in_flight -= u32::from(slot.is_local);
        self.ended += u64::from(was_accepted);
        if was_accepted && self.learned.is_some() {
            self.lag.on_end();
        }
    }

    /// The number of our calls that can have been running when one that has since left its slot was refused.
    fn running_beside(&self, slot: Slot) -> u32 {
        let since_ended = u32::try_from(self.ended - slot.ended).unwrap_or(u32::MAX);
        self.in_flight.saturating_add(since_ended).min(slot.in_flight - 1) + slot.held
    }

    /// Whether a call was refused beside fewer calls than have run, just after one of them had ended.
    fn came_too_soon(&self, sent: Time, slot: Slot) -> bool {
        let is_new = self.learned.as_ref().is_some_and(|learned| sent > learned.refused);
        // A later call of ours, or a node that we cannot hear, may have taken the slot.
        let had_room =
            self.running_beside(slot).max(self.in_flight) < self.proven_cap && self.share.is_none();
        is_new && had_room && slot.lag_on_trial.is_some()
    }

    /// Whether a refusal that names nothing could be a cap's, which always refuses at the same number. Each time
    /// that the guess proves wrong, it is left alone for twice as long.
    pub fn could_explain(&mut self, now: Time, sent: Time, slot: Slot) -> bool {
        if now < self.next_guess {
            return false;
        }
        let running = self.running_beside(slot);
        match self.learned.as_ref().filter(|learned| sent > learned.refused) {
            // Once slots are held, each longer lag has to be tried before the cap is doubted.
            Some(_) if self.came_too_soon(sent, slot) => {
                self.misses += u32::from(self.lag.length().is_zero())
            }
            Some(learned) if learned.cap == running && !learned.was_exceeded => {
                self.misses = self.misses.saturating_sub(1)
            }
            Some(_) => self.misses += 2,
            None => {}
        }
        let fits = running > 0 && self.misses < MOST_MISSES;
        if !fits {
            self.learned = None;
            self.misses = 0;
            self.next_guess = now + MINUTE * 2u32.pow(self.wrong_guesses);
            self.wrong_guesses = (self.wrong_guesses + 1).min(6);
        }
        fits
    }

    /// The refused call has left its slot. The cap is the number of our calls that can have been running.
    pub fn on_refusal(&mut self, now: Time, sent: Time, slot: Slot) {
        let mut running = self.running_beside(slot);
        if self.came_too_soon(sent, slot) && slot.lag_on_trial.is_some_and(|tried| self.lag.lengthen(tried)) {
            self.paused_until = self.paused_until.max(now + self.lag.length() / 2);
            return;
        }
        // Nodes that we cannot hear are taken to fill their shares.
        let learned_cap = self.learned_cap();
        if let Some(Share { portion, held_elsewhere, refusals, .. }) = &mut self.share {
            *refusals += u32::from(held_elsewhere.0 == 0);
            running = learned_cap.unwrap_or((f64::from(running) / portion.part()) as u32);
        }
        if self.in_flight == 0 || self.share.is_some() {
            // The slot is not held by a call whose end we will see.
            self.paused_until = now + SECOND;
        }
        let (cap, hold) = match &mut self.learned {
            Some(learned) if sent <= learned.refused => return learned.cap = learned.cap.min(running.max(1)),
            // We had gone over the cap to try it. The call that did so may have overtaken this one.
            Some(Learned { cap, probation, .. }) if running.max(self.in_flight) >= *cap => {
                let longest = LONGEST_HOLD.min(HOLD_PER_SLOT * *cap);
                (running.max(*cap), probation.next_hold(running > *cap + *cap / 10, longest))
            }
            Some(Learned { cap, probation, .. }) => {
                (running.min(*cap - 1), probation.next_hold(false, HOLD_AFTER_FALL))
            }
            None => (running, SHORTEST_HOLD),
        };
        self.learned = Some(Learned::new(now, cap, hold, now.since(sent)));
    }

    /// Takes a cap that another node has learned.
    pub fn assume(&mut self, now: Time, cap: u32) {
        self.learned.get_or_insert_with(|| Learned::new(now, cap, MINUTE, SECOND));
    }

    /// The cap is the organization's, so the pool in which this node has the least decides.
    pub fn keep_to_share(&mut self, portion: Portion, calls_end_by: Time) {
        let is_smaller = |kept: &Share| kept.ends.is_some() || portion.part() < kept.portion.part();
        if self.share.as_ref().is_none_or(is_smaller) {
            let held_elsewhere = (self.in_flight - self.local_in_flight, calls_end_by);
            // A slot that one node tries now would be refused to another.
            if let Some(Learned { probation, .. }) = &mut self.learned {
                *probation = Probation::new(probation.advanced, probation.hold.max(MINUTE));
            }
            self.share = Some(Share { portion, held_elsewhere, ends: None, refusals: 0 });
        }
    }

    pub fn end_share(&mut self, now: Time) {
        if let Some(share) = &mut self.share {
            share.ends = Some(now + RETURN_SPREAD);
        }
    }
}

/// How many times over so many slots must fill before the last call of `work` has one.
pub(crate) fn rounds_before(work: Amounts, slots: u32) -> f64 {
    ((work.requests - 1.0) / f64::from(slots.max(1))).floor().max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_of_one_is_tried_again_within_half_a_minute_however_often_it_was_confirmed() {
        let mut slots = Slots::new(None);
        let mut now = Time::default();
        slots.enter(true);
        for _ in 0..6 {
            let refused = slots.enter(true);
            slots.leave(refused, false);
            now = now + SECOND;
            slots.on_refusal(now, now, refused);
        }
        assert!(slots.is_full());
        slots.advance(now + 30 * SECOND);
        assert!(!slots.is_full());
    }
}
