//! Takes in what replies say: budgets from their headers, and the true cost from their usage.

use std::sync::Arc;

use super::{Context, Pool, flights::Flight};
use crate::{
    CallId, Digest, Dimension, Ending, Fate, Notice, Reading, Tokens,
    amounts::Amounts,
    ledger::{Demand, Sample, Stamp},
    pricing::{counted, has_hidden_input},
};

impl Pool {
    pub fn on_head(&mut self, cx: &mut Context, id: CallId, readings: [Reading; 4], is_success: bool) {
        self.accrue(cx);
        let Some(flight) = self.flights.get_mut(id) else { return };
        flight.readings = readings;
        let Flight { sent, workspace, .. } = *flight;
        if is_success {
            self.limits.on_success();
            self.stopped_by.take_if(|stop| stop.1 < sent.at);
        }
        self.observe(cx, sent, workspace, readings);
    }

    pub(super) fn observe(
        &mut self,
        cx: &mut Context,
        sent: Stamp,
        workspace: Digest,
        readings: [Reading; 4],
    ) {
        let in_flight = Demand { variance: self.flights.load.variance, ..Demand::default() };
        for (dimension, reading) in Dimension::ALL.into_iter().zip(readings) {
            // Only the output figure dates from the reply; the others date from the call's start.
            // Another node's reply may be heard of after later output was charged. It is then just stale.
            let replied = cx.now.max(self.flights.accrued);
            let taken = if dimension == Dimension::OutputTokens { cx.stamp(replied) } else { sent };
            let inflated =
                self.flights.inflating > 0 && matches!(dimension, Dimension::InputTokens | Dimension::Tokens);
            let sample = Sample { reading, taken, inflated, doubt: in_flight.doubt(dimension) };
            self.limits.observe(cx.now.max(taken.at), workspace, dimension, sample);
        }
        self.limits.follow_limits(cx.now, self.flights.len());
        if self.limits.notices.iter().any(|notice| matches!(notice, Notice::Limit { .. }))
            && !self.queue.is_empty()
        {
            self.schedule_review(cx.now);
        }
    }

    /// The reply has begun: the prompt's length is known, and what it wrote to the cache is readable.
    pub fn on_prompt_usage(&mut self, cx: &mut Context, id: CallId, tokens: &Tokens) {
        if self.flights.get_mut(id).is_none_or(|flight| flight.began.is_some()) {
            return;
        }
        let Some(mut flight) = self.flights.remove(id) else { return };
        let request = &self.calls[&id].request;
        flight.repeat =
            self.pricing.learn_prompt(flight.sent.at, request, flight.workspace, &flight.quote, tokens);
        flight.tokens = Some(*tokens);
        let mut input = counted(request.model.cache_reads_count, tokens).input;
        if has_hidden_input(request) {
            // Server tools go on adding input while they run.
            input = input.max(flight.charged.input);
        } else {
            flight.load.variance.input = 0.0;
        }
        let error = Amounts { input: input - flight.charged.input, ..Amounts::default() };
        self.limits.settle(flight.sent, cx.stamp(cx.now), flight.workspace, error);
        (flight.charged.input, flight.began) = (input, Some(cx.now));
        let workspace = flight.workspace;
        self.flights.insert(id, flight);
        self.release_prefixes(cx, id, workspace);
    }

    pub fn on_output(&mut self, cx: &Context, id: CallId, tokens: u64) {
        if let Some(flight) = self.flights.get_mut(id) {
            flight.streamed = Some((tokens as f64, cx.now));
        }
    }

    /// Ends a call in any state. Returns what it used of other pools.
    pub fn on_end(&mut self, cx: &mut Context, id: CallId, ending: Ending) -> Vec<(Arc<str>, Tokens)> {
        self.accrue(cx);
        let (fate, spent) = match &ending {
            Ending::Complete(usage) => {
                self.on_prompt_usage(cx, id, &usage.tokens);
                let cache_reads_count =
                    self.calls.get(&id).is_some_and(|call| call.request.model.cache_reads_count);
                (Fate::Finished, Some(counted(cache_reads_count, &usage.tokens)))
            }
            Ending::Unmeasured => (Fate::Finished, None),
            Ending::Failed(cause) => (Fate::Failed(*cause), None),
            Ending::Abandoned => (Fate::Abandoned, None),
            Ending::Rejected => (Fate::Rejected, Some(Amounts { requests: 1.0, ..Amounts::default() })),
        };
        let (mut flight, mut elsewhere) = (self.land(cx, id, spent), Vec::new());
        match (&mut flight, ending) {
            (Some(flight), Ending::Complete(usage)) => {
                if let Some((suggested, _)) = flight.by_stream(cx.now) {
                    self.pricing.pace.learn_stream(usage.tokens.output as f64, suggested);
                }
                self.pricing.learn_reply(
                    flight.sent.at,
                    cx.now,
                    &self.calls[&id].request,
                    &flight.quote,
                    &usage,
                );
                if self.calls[&id].peer.is_none() {
                    self.retry_budget.deposit();
                    self.limits.forgive_unused(cx.now, flight.readings, spent.unwrap_or_default());
                }
                (flight.tokens, elsewhere) = (Some(usage.tokens), usage.elsewhere);
            }
            (Some(Flight { tokens: Some(tokens), streamed: Some((shown, _)), .. }), _) => {
                tokens.output = *shown as u64
            }
            _ => {}
        }
        self.record(cx, id, flight.as_ref().ok_or(self.holdups.last), fate, None);
        self.forget(cx, id);
        elsewhere
    }

    /// Charges what a call to another pool used of this one.
    pub fn charge(&mut self, cx: &mut Context, workspace: Digest, tokens: &Tokens) {
        let amounts = Amounts { requests: 0.0, ..counted(false, tokens) };
        self.limits.debit(cx.now, cx.stamp(cx.now), workspace, amounts);
    }

    /// The one way in which a reservation ends. Where `spent` is unknown, the estimate stands.
    pub(super) fn land(&mut self, cx: &mut Context, id: CallId, spent: Option<Amounts>) -> Option<Flight> {
        let flight = self.flights.remove(id)?;
        let spent = spent.unwrap_or(Amounts {
            output: flight.charged.output.max(flight.streamed.map_or(0.0, |shown| shown.0)),
            ..flight.charged
        });
        self.limits.settle(flight.sent, cx.stamp(cx.now), flight.workspace, spent - flight.charged);
        let peer = self.calls[&id].peer;
        cx.concurrency.leave(peer.is_some(), spent.requests > 0.0);
        self.peers_flights -= usize::from(peer.is_some());
        if cx.shared.fleet.is_some() {
            self.uses.add(cx.now, peer, spent);
        }
        if flight.inflates && self.flights.inflating == 0 {
            self.limits.deflate(flight.workspace);
        }
        if flight.began.is_none() {
            self.release_prefixes(cx, id, flight.workspace);
        }
        Some(flight)
    }

    fn release_prefixes(&mut self, cx: &mut Context, writer: CallId, workspace: Digest) {
        self.pricing.release(&self.calls[&writer].request, workspace, writer);
        while let Some(&(_, waiter)) =
            self.parked.range((writer, CallId(0))..=(writer, CallId(u64::MAX))).next()
        {
            self.rejoin(cx, waiter);
        }
    }
}
