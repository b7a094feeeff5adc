//! Tells what became of each attempt, and how the pool stands.

use std::time::Duration;

use super::{Context, Pool, fingerprint, flights::Flight, holdups::Binding};
use crate::{
    Action, Attempt, CallId, Digest, Dimension, Fate, PoolStatus, Refusal, Time, hidden::Concurrency,
};

impl Pool {
    /// `flight` is the attempt or, for a call that ended while it waited, what it was waiting for.
    pub(super) fn record(
        &self,
        cx: &mut Context,
        id: CallId,
        flight: Result<&Flight, Option<Binding>>,
        fate: Fate,
        refusal: Option<&Refusal>,
    ) {
        let Some(call) = self.calls.get(&id).filter(|call| call.peer.is_none()) else { return };
        let (waited_for, held_by_setting) =
            flight.map_or_else(|binding| binding, |flight| flight.waited_for).unzip();
        let flight = flight.ok();
        let sent = flight.map_or(cx.now, |flight| flight.sent.at);
        let (tokens, repeat) = flight.map(|flight| (flight.tokens, flight.repeat)).unwrap_or_default();
        let unread = |tokens: crate::Tokens| {
            (repeat.share * tokens.prompt() as f64 - tokens.cache_read as f64).max(0.0)
        };
        // Sizes are estimates, so a prefix that was read may seem a little longer than the read.
        let repeated_tokens =
            tokens.map(|tokens| (unread(tokens), tokens)).map_or(0.0, |(unread, tokens)| {
                if unread > 0.25 * tokens.cache_read as f64 { unread } else { 0.0 }
            });
        let attempt = Attempt {
            pool: self.name.clone(),
            organization: cx.organization,
            workspace: call.flow.workspace,
            key: call.caller.key,
            account: call.flow.account,
            priority: call.flow.priority,
            fingerprint: fingerprint(call),
            number: flight.map_or(0, |_| call.attempts),
            sdk_retries: call.caller.retry_count,
            streamed: call.request.streamed,
            max_tokens: call.request.max_tokens,
            queued: Duration::from_secs_f64(sent.since(call.waiting_since)),
            waited_for,
            duration: Duration::from_secs_f64(cx.now.since(sent)),
            in_flight: flight.map_or(cx.concurrency.in_flight(), |flight| flight.slot.in_flight),
            estimated_input: flight.map_or(call.cost.input, |flight| flight.quote.input.tokens) as u64,
            estimated_output: flight.map_or(call.cost.output, |flight| flight.quote.output.tokens) as u64,
            tokens,
            cache_reads_count: call.request.model.cache_reads_count,
            repeated_tokens: repeated_tokens as u64,
            cache_miss: repeat.suspect.filter(|_| tokens.is_some_and(|tokens| tokens.cache_read == 0)),
            readings: flight.map(|flight| flight.readings).unwrap_or_default(),
            outside: std::array::from_fn(|index| self.limits.outside_share(cx.now, Dimension::ALL[index])),
            fate,
            retry_after: refusal.and_then(|refusal| refusal.retry_after),
            refused_on: refusal.and_then(|refusal| refusal.dimension),
            ramp: refusal.map(|refusal| refusal.ramp).unwrap_or_default(),
            held_by_setting: held_by_setting.unwrap_or(false),
        };
        cx.shared.actions.push_back(Action::Record(id, Box::new(attempt)));
    }

    pub fn status(&self, now: Time, organization: Digest, concurrency: &Concurrency) -> PoolStatus {
        let waiting = self.calls.len() - self.flights.len();
        PoolStatus {
            organization,
            pool: self.name.clone(),
            budgets: self.limits.status(now),
            waiting,
            in_flight: self.own_flights(),
            binding: self.stopped_by.map(|stop| stop.0).or(self
                .holdups
                .last
                .filter(|_| !self.queue.is_empty())
                .map(|binding| binding.0)),
            most_in_flight: Some(concurrency.cap()).filter(|&cap| cap < u32::MAX),
        }
    }
}
