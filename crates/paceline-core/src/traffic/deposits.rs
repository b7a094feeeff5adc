//! A limiter may take a call's whole `max_tokens` from the output budget when it arrives, and give the rest back when
//! it ends. The Claude API did until 2025. Its headers then look as if we had spent what is about to come back.

use std::time::Duration;

use super::{Flight, Flights};
use crate::{
    Cause, Dimension, Reading, Refusal, Request, Time,
    amounts::Rate,
    time::{MINUTE, SECOND},
};

/// A wrong belief draws no refusal that would correct it, so it lapses. Each new one lasts twice as long.
const BELIEVED_FOR: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(120)];
/// The calls of this long are checked against what the budget could have held.
const RECENT: Duration = Duration::from_secs(30);
/// Of the limit. The wait for a larger deposit is too easily matched by chance.
const SMALL: f64 = 0.5;
/// Of the limit. Less of it may be missing by an error of ours.
const NOTABLE_GAP: f64 = 0.25;

#[derive(Debug)]
pub(super) struct Deposits {
    /// Of the headers' figures.
    rounding: f64,
    believed_until: Time,
    lasts: Duration,
}

impl Deposits {
    pub fn new(rounding: f64) -> Self {
        Self { rounding, believed_until: Time::default(), lasts: Duration::ZERO }
    }

    /// What a call is charged on arrival.
    pub fn of(&self, now: Time, request: &Request, limit: Option<f64>) -> Option<f64> {
        Some(deposit(request, limit?)).filter(|&deposit| deposit > 0.0 && now < self.believed_until)
    }

    /// A stream's headers come while its deposit is held, so they end the belief if they show none.
    pub fn on_accepted(&mut self, flight: &Flight) {
        if let Some(((limit, left), deposit)) = output_budget(flight).zip(flight.deposit)
            && limit - left + self.rounding < deposit / 2.0
        {
            *self = Self::new(self.rounding);
        }
    }

    /// Gives whether deposits explain the refusal of a call that is no longer among the `flights`. `spent` is our
    /// output of the last minute.
    pub fn on_refusal(
        &mut self,
        now: Time,
        refused: &Flight,
        refusal: &Refusal,
        flights: &Flights,
        spent: f64,
    ) -> bool {
        let Some((limit, left)) = output_budget(refused) else { return false };
        let own = deposit(&refused.candidate.request, limit);
        if !self.could_be_for(own - left, limit, refusal) {
            return false;
        }
        let was_believed = now < self.believed_until + self.lasts;
        let held = held_before(now, refused, flights, limit);
        let could_have_fitted = held > 0.0 && held <= Rate::per_minute(limit).over(MINUTE + RECENT);
        let gap = limit - left - spent;
        let fills_gap = gap > NOTABLE_GAP * limit && held + self.rounding > gap;
        // A limiter that charges output as it is produced refuses nothing while some is left.
        let is_early = left > 0.0;
        let has_its_wait = refusal.retry_after.is_some();
        let is_telling = match fills_gap {
            true => is_early || has_its_wait,
            false => is_early && has_its_wait && own <= SMALL * limit,
        };
        if !(was_believed || (could_have_fitted && is_telling)) {
            return false;
        }
        if now >= self.believed_until {
            self.lasts = (2 * self.lasts).clamp(BELIEVED_FOR[0], BELIEVED_FOR[1]);
        }
        self.believed_until = now + self.lasts;
        true
    }

    /// Whether the refusal is what a call would get that was `lacking` so much of its deposit.
    fn could_be_for(&self, lacking: f64, limit: f64, refusal: &Refusal) -> bool {
        match (refusal.cause, refusal.retry_after) {
            _ if lacking + self.rounding <= 0.0 => false,
            (Cause::OutputTokens | Cause::Unknown, Some(wait)) => {
                let refill = Rate::per_minute(limit);
                // Waits are rounded up to whole seconds.
                let least = refill.over(wait.saturating_sub(SECOND)) - self.rounding;
                let most = refill.over(wait) + self.rounding;
                (least..=most).contains(&lacking)
            }
            (cause, _) => cause == Cause::OutputTokens,
        }
    }
}

/// The deposits of the calls in flight that left shortly before the refused one.
fn held_before(now: Time, refused: &Flight, flights: &Flights, limit: f64) -> f64 {
    let is_recent = |flight: &&Flight| flight.sent() <= refused.sent() && now.since(flight.sent()) < RECENT;
    flights.iter().filter(is_recent).map(|flight| deposit(&flight.candidate.request, limit)).sum()
}

fn deposit(request: &Request, limit: f64) -> f64 {
    limit.min(request.max_tokens.unwrap_or(0) as f64)
}

/// The limit and what is left of it, by the call's headers.
fn output_budget(flight: &Flight) -> Option<(f64, f64)> {
    let Reading { limit, remaining, .. } = flight.readings[Dimension::OutputTokens as usize];
    Some((limit? as f64, remaining? as f64))
}
