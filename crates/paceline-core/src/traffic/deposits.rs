//! A limiter may take a call's whole `max_tokens` from the output budget when it arrives, and give the rest back when
//! it ends. The Claude API did until 2025. Its headers then look as if we had spent what is about to come back.

use std::time::Duration;

use super::{Flight, Flights};
use crate::{
    Cause, Dimension, Reading, Refusal, Request, Time,
    amounts::Rate,
    time::{MINUTE, SECOND},
};

/// A wrong belief draws no refusal that would correct it, so it lapses.
const BELIEVED_FOR: Duration = MINUTE.saturating_mul(2);
/// Of the limit. Larger deposits would let calls go only one by one, so a wrong belief in them would cost too much.
const LARGEST: f64 = 0.5;
/// The calls of this long are checked against what the budget could have held.
const RECENT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Deposits {
    /// Of the headers' figures.
    rounding: f64,
    believed_until: Time,
}

impl Deposits {
    pub fn new(rounding: f64) -> Self {
        Self { rounding, believed_until: Time::default() }
    }

    /// What a call is charged on arrival.
    pub fn of(&self, now: Time, request: &Request, limit: Option<f64>) -> Option<f64> {
        let max_tokens = request.max_tokens.filter(|_| now < self.believed_until)? as f64;
        Some(max_tokens).filter(|_| limit.is_some_and(|limit| max_tokens <= LARGEST * limit))
    }

    /// Gives whether deposits explain the refusal of a call that is no longer among the `flights`.
    pub fn on_refusal(&mut self, now: Time, refused: &Flight, refusal: &Refusal, flights: &Flights) -> bool {
        let reading = refused.readings[Dimension::OutputTokens as usize];
        let Reading { limit: Some(limit), remaining: Some(left), .. } = reading else { return false };
        let Some(asked) = refusal.retry_after else { return false };
        let deposit = |flight: &Flight| flight.candidate.request.max_tokens.unwrap_or(0) as f64;
        if deposit(refused) > LARGEST * limit as f64 {
            return false;
        }
        let refill = Rate::per_minute(limit as f64);

        // A limiter that charges output as it is produced refuses nothing while some is left.
        let is_early = left > 0 || now < self.believed_until;
        let may_be_output = matches!(refusal.cause, Cause::OutputTokens | Cause::Unknown);
        let lacking = deposit(refused) - left as f64;
        // Waits are rounded up to whole seconds.
        let least = refill.over(asked.saturating_sub(SECOND)) - self.rounding;
        let most = refill.over(asked) + self.rounding;
        if !(is_early && may_be_output && lacking > 0.0 && (least..=most).contains(&lacking)) {
            return false;
        }
        let is_recent =
            |flight: &&Flight| flight.sent() <= refused.sent() && now.since(flight.sent()) < RECENT;
        let held: f64 = flights.iter().filter(is_recent).map(deposit).sum();
        let could_have_fitted = held > 0.0 && held <= refill.over(MINUTE + RECENT);
        if could_have_fitted {
            self.believed_until = now + BELIEVED_FOR;
        }
        could_have_fitted
    }
}
