//! Lets calls leave, in the queue's order, as soon as every limit has room for them.

use super::{
    Context, Pool, State,
    flights::{Flight, Load},
};
use crate::{
    Action, CallId, Cause, Dimension, Notice, Verdict,
    amounts::Amounts,
    ledger::{Stamp, Wait},
    pricing::{Quote, Writer},
};

/// A wait is worked out afresh this often, since what it rests on changes with time.
const RECHECK: f64 = 1.0;
const RECHECK_OUTPUT: f64 = 0.2;
/// Ordinary spacing is not worth a line in the log.
const NOTABLE_WAIT: f64 = 0.11;

/// Until a reply has finished, calls beyond the first few are taken to be long. With that many in
/// flight, holding the rest back wastes no refill.
const FIRST_CALLS: usize = 10;
const LONG_REPLY: f64 = 16_000.0;

/// A line that a token budget has held resumes at no more than this multiple of the refill, so that
/// a mistake is found out before many calls have made it.
const CATCH_UP: f64 = 10.0;
const LONGEST_GAP: f64 = 0.1;
const SMOOTH_FOR: f64 = 30.0;

enum Step {
    Send(Quote),
    Park(Writer),
}

impl Pool {
    pub(super) fn dispatch(&mut self, cx: &mut Context) {
        while let Some((id, step)) = self.next_step(cx) {
            match step {
                Step::Send(quote) => {
                    let (flow, service) = (self.call(id).flow, self.service(&quote));
                    self.queue.serve(cx.now, flow, service);
                    if cx.now < self.smooth_until {
                        self.gap =
                            (cx.now.after((60.0 * service / CATCH_UP).min(LONGEST_GAP)), flow.priority);
                    }
                    self.send(cx, id, quote);
                }
                Step::Park(Writer { call: writer, readable_by, .. }) => {
                    self.say(cx, Notice::AwaitingCache);
                    self.set_state(cx, id, State::Parked { writer }, Some(readable_by));
                }
            }
        }
    }

    fn next_step(&mut self, cx: &mut Context) -> Option<(CallId, Step)> {
        let now = cx.now;
        self.wants_slot = false;
        self.line_wake = None;
        self.holdups.set(now, None);
        let (mut held_workspaces, mut soonest) = (Vec::new(), None::<Wait>);
        let mut note =
            |wait: Wait| soonest = soonest.filter(|soonest| soonest.seconds < wait.seconds).or(Some(wait));
        for (flow, id) in self.queue.heads(now) {
            if held_workspaces.contains(&flow.workspace) {
                continue;
            }
            let call = &self.calls[&id];
            let mut quote = self.pricing.quote(now, &call.request, flow.workspace, false);
            if !self.pricing.pace.is_learned() && self.flights.len() >= FIRST_CALLS {
                quote.output_unseen =
                    call.request.max_tokens.map_or(LONG_REPLY, |most| LONG_REPLY.min(most as f64))
                        - quote.output.tokens;
            }
            if let Some(writer) = quote.writer.filter(|writer| writer.readable_by < call.latest_start) {
                return Some((id, Step::Park(writer)));
            }
            let (load, spare) = (Load::of(&quote, &self.pricing.pace), self.queue.spare(now, flow.priority));
            let demand = |in_flight: Load| in_flight.demand(quote.input.tokens, &load, spare);
            let seconds = self.limits.workspace_wait(
                now,
                flow.workspace,
                &demand(self.flights.load_in(flow.workspace)),
            );
            if seconds > 0.0 {
                held_workspaces.push(flow.workspace);
                note(Wait::default().at_least(seconds, Cause::Workspace));
                continue;
            }
            let gap = if flow.priority < self.gap.1 { 0.0 } else { self.gap.0.since(now) };
            let (cause, is_setting) = self.holdups.last.unwrap_or((Cause::Requests, false));
            match self.limits.wait(now, &demand(self.flights.load)) {
                wait if gap > wait.seconds => note(Wait { seconds: gap, cause: Some(cause), is_setting }),
                wait if wait.seconds > 0.0 => note(wait),
                _ if cx.concurrency.is_full() => {
                    self.wants_slot = true;
                    note(Wait {
                        seconds: RECHECK,
                        cause: Some(Cause::Concurrency),
                        is_setting: cx.concurrency.is_configured(),
                    });
                }
                _ => return Some((id, Step::Send(quote))),
            }
            break;
        }
        let Wait { seconds, cause, is_setting } = soonest?;
        let counts_output = matches!(cause, Some(Cause::OutputTokens | Cause::Workspace | Cause::Ramp));
        self.line_wake = Some(now.after(seconds.min(if counts_output { RECHECK_OUTPUT } else { RECHECK })));
        self.holdups.set(now, cause.map(|cause| (cause, is_setting)));
        if seconds > NOTABLE_WAIT && !matches!(cause, Some(Cause::Requests | Cause::Concurrency)) {
            self.smooth_until = now.after(SMOOTH_FOR);
        }
        let is_notable = seconds > NOTABLE_WAIT || self.calls.len() > self.flights.len() + 10;
        let is_cold = cause == Some(Cause::Requests) && self.limits.limit(Dimension::Requests).is_none();
        if let Some(cause) = cause.filter(|_| is_notable && !is_cold) {
            self.say(cx, Notice::Holding(cause));
        }
        None
    }

    /// A call's share of the budget that is most used, by which flows take turns.
    fn service(&mut self, quote: &Quote) -> f64 {
        let cost = self.cost(quote);
        self.served_lately = self.served_lately.zip(cost, |lately, cost| 0.995 * lately + cost);
        let shares = Dimension::ALL.into_iter().filter_map(|dimension| {
            let limit = self.limits.limit(dimension)?;
            Some((self.served_lately.of(dimension) / limit, cost.of(dimension) / limit))
        });
        shares.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(1e-3, |(_, share)| share.max(1e-9))
    }

    /// A call larger than the budget counts as one bucket: it may well be refused, and spend nothing.
    pub(super) fn cost(&self, quote: &Quote) -> Amounts {
        let input = quote.input.tokens.min(self.limits.limit(Dimension::InputTokens).unwrap_or(f64::MAX));
        Amounts { requests: 1.0, input, output: quote.output.tokens }
    }

    pub(super) fn send(&mut self, cx: &mut Context, id: CallId, quote: Quote) {
        self.set_state(cx, id, State::Out, None);
        self.limits.on_admission(cx.now);
        self.call(id).attempts += 1;
        self.call(id).first_sent.get_or_insert(cx.now);
        let call = &self.calls[&id];
        let backed_off = call.last_refusal.map(|cause| (cause, false));
        let waited_for = self
            .holdups
            .longest(cx.now, &call.holdups_then, cx.now.since(call.waiting_since) / 3.0)
            .or(backed_off);
        let flight = Flight {
            sent: cx.stamp(cx.now),
            slot: Default::default(),
            workspace: call.flow.workspace,
            kind: call.request.kind,
            quote,
            charged: Amounts { output: 0.0, ..self.cost(&quote) },
            load: Load::of(&quote, &self.pricing.pace),
            max_tokens: call.request.max_tokens.map_or(f64::MAX, |most| most as f64),
            streamed: None,
            haste: 1.0,
            inflates: call.request.prompt.overcharged,
            began: None,
            waited_for,
            readings: Default::default(),
            tokens: None,
            repeat: Default::default(),
            left_a_full_bucket: self.limits.is_full(cx.now, Dimension::InputTokens),
        };
        self.take_off(cx, id, flight);
        cx.shared
            .actions
            .push_back(Action::Decide(id, Verdict::Send { waited_for: waited_for.map(|binding| binding.0) }));
    }

    /// Reserves all that a call in flight holds. `land` gives it back.
    pub(super) fn take_off(&mut self, cx: &mut Context, id: CallId, mut flight: Flight) {
        flight.slot = cx.concurrency.enter(cx.now);
        self.limits.debit(cx.now, flight.sent, flight.workspace, flight.charged);
        if flight.began.is_none() {
            self.pricing.claim(flight.sent.at, &self.calls[&id].request, flight.workspace, Some(id));
        }
        self.flights.insert(id, flight);
    }

    /// Charges the output that calls in flight have produced since the last time.
    pub(super) fn accrue(&mut self, cx: &mut Context) {
        let Some((since, produced)) = self.flights.accrue(cx.now, &mut self.pricing) else { return };
        for (workspace, output) in produced {
            // Charged at the start of the interval, so that the refill during it counts.
            self.limits.debit(cx.now, cx.stamp(since), workspace, Amounts { output, ..Amounts::default() });
        }
        let Some((missing, noise)) = self.limits.take_missing_output(cx.now) else { return };
        for (sent, workspace, output) in self.flights.reconcile(missing, noise) {
            self.limits.settle(
                sent,
                Stamp { at: cx.now, ..sent },
                workspace,
                Amounts { output, ..Amounts::default() },
            );
        }
    }
}
