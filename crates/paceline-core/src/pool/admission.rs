//! Lets calls leave, in the queue's order, as soon as every limit has room for them.

use super::{
    Call, Context, Pool, State,
    flights::{Flight, Load},
};
use crate::{
    Action, CallId, Cause, Dimension, Notice, Priority, Time, Verdict,
    amounts::Amounts,
    ledger::{Demand, Stamp, Wait},
    pricing::{Quote, Writer},
    queue::FlowKey,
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

/// Of the nodes that wait for a slot, this many follow the log entry by entry. The rest look in now and then.
const NEAR_THE_FRONT: f64 = 3.0;

pub(super) enum Step {
    /// After this many seconds.
    Go(Quote, f64),
    Park(Writer),
    WaitForWorkspace(Quote, f64),
    Wait(Quote, Wait),
}

/// Calls that have not left yet, but will before the one in question.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ahead {
    cost: Amounts,
    load: Load,
    /// The slots that must be left for them.
    pub slots: f64,
}

impl Ahead {
    pub fn add(&mut self, cost: Amounts, load: &Load, sign: f64) {
        // Output is not charged on admission: it is in the load.
        self.cost += Amounts { output: 0.0, ..cost }.scaled(sign);
        self.load.add(load, sign);
        self.slots += sign;
        if self.cost.requests < 0.5 {
            *self = Self::default();
        }
    }
}

impl Pool {
    pub(super) fn dispatch(&mut self, cx: &mut Context) {
        while let Some((id, step)) = self.next_step(cx) {
            match step {
                Step::Go(quote, delay) => {
                    let Call { flow, weight, .. } = *self.call(id);
                    self.queue.serve(cx.now, flow, weight, self.service(self.cost(&quote)));
                    if !self.claim(cx, id, &quote, delay) {
                        self.send(cx, id, quote);
                    }
                }
                Step::Park(Writer { call: writer, readable_by, .. }) => {
                    self.say(cx, Notice::AwaitingCache);
                    self.set_state(cx, id, State::Parked { writer }, Some(readable_by));
                }
                Step::Wait(..) | Step::WaitForWorkspace(..) => {
                    unreachable!("only a call that can move has a step")
                }
            }
        }
    }

    fn next_step(&mut self, cx: &mut Context) -> Option<(CallId, Step)> {
        let (now, lead) = (cx.now, cx.shared.linked_fleet().map_or(0.0, |fleet| fleet.lead()));
        (self.wants_slot, self.line_wake) = (false, None);
        self.turns.lines.clear();
        self.holdups.set(now, None);
        let (mut held_workspaces, mut soonest) = (Vec::new(), None::<Wait>);
        loop {
            let is_free = |(flow, _): &(FlowKey, CallId)| !held_workspaces.contains(&flow.workspace);
            let Some((flow, id)) = self.queue.heads(now).find(is_free) else { break };
            let ahead = self.ahead_in_fleet(cx, id);
            let (quote, wait, held_by) = match self.judge(cx, id, ahead, lead) {
                Step::Wait(quote, wait) => (quote, wait, None),
                Step::WaitForWorkspace(quote, seconds) => {
                    (quote, Wait::default().at_least(seconds, Cause::Workspace), Some(flow.workspace))
                }
                step => return Some((id, step)),
            };
            soonest = soonest.filter(|soonest| soonest.seconds < wait.seconds).or(Some(wait));
            let needs_slot = wait.cause == Some(Cause::Concurrency);
            self.wants_slot = needs_slot && cx.concurrency.is_full();
            self.note_line(cx, id, &quote, held_by);

            if let Some(fleet) = cx.shared.linked_fleet() {
                let calls_ahead = ahead.0.cost.requests.max(ahead.1.cost.requests);
                fleet.outbox.awaits_news |= needs_slot && calls_ahead < NEAR_THE_FRONT;
                if calls_ahead > 0.0 {
                    // By then they will have gone, which only the log can tell us.
                    fleet.outbox.poll_by(now.after(wait.seconds - lead));
                }
            }
            let Some(workspace) = held_by else { break };
            held_workspaces.push(workspace);
        }
        let Wait { seconds, cause, is_setting } = soonest?;
        let counts_output = matches!(cause, Some(Cause::OutputTokens | Cause::Workspace | Cause::Ramp));
        let recheck = if counts_output { RECHECK_OUTPUT } else { RECHECK };
        // Woken a little into the lead, so that rounding cannot leave it just outside.
        self.line_wake = Some(now.after((seconds - 0.9 * lead).clamp(1e-9, recheck).max(0.1 * lead)));
        self.holdups.set(now, cause.map(|cause| (cause, is_setting)));
        if seconds > NOTABLE_WAIT && !matches!(cause, Some(Cause::Requests | Cause::Concurrency)) {
            self.smooth_until = self.smooth_until.max(now.after(SMOOTH_FOR));
        }
        let is_notable = seconds > NOTABLE_WAIT || self.calls.len() > self.flights.len() + 10;
        let is_cold = cause == Some(Cause::Requests) && self.limits.limit(Dimension::Requests).is_none();
        if let Some(cause) = cause.filter(|_| is_notable && !is_cold) {
            self.say(cx, Notice::Holding(cause));
        }
        None
    }

    /// Whether a call can leave within `tolerance` seconds, after those ahead in the pool and in its workspace.
    pub(super) fn judge(&mut self, cx: &Context, id: CallId, ahead: (Ahead, Ahead), tolerance: f64) -> Step {
        let (now, call, calls_ahead) = (cx.now, &self.calls[&id], ahead.0.cost.requests);
        let flow = call.flow;
        let mut quote = self.pricing.quote(now, &call.request, flow.workspace, false);
        if !self.pricing.pace.is_learned() && self.flights.len() + calls_ahead as usize >= FIRST_CALLS {
            quote.output_unseen =
                call.request.max_tokens.map_or(LONG_REPLY, |most| LONG_REPLY.min(most as f64))
                    - quote.output.tokens;
        }
        if let Some(writer) = quote.writer.filter(|writer| writer.readable_by < call.latest_start) {
            return Step::Park(writer);
        }
        let (load, spare) = (Load::of(&quote, &self.pricing.pace), self.queue.spare(now, flow.priority));
        let demand = |mut in_flight: Load, ahead: Ahead| {
            in_flight.add(&ahead.load, 1.0);
            Demand { ahead: ahead.cost, ..in_flight.demand(quote.input.tokens, &load, spare) }
        };
        let for_workspace = demand(self.flights.load_in(flow.workspace), ahead.1);
        let for_workspace = self.limits.workspace_wait(now, flow.workspace, &for_workspace);
        if for_workspace > tolerance {
            return Step::WaitForWorkspace(quote, for_workspace);
        }
        let gap = if flow.priority < self.gap.1 { 0.0 } else { self.gap.0.since(now) };
        let gap =
            if calls_ahead > 0.0 { gap + calls_ahead * self.gap_after(now, self.cost(&quote)) } else { gap };
        let mut wait = self.limits.wait(now, &demand(self.flights.load, ahead.0));
        if gap > wait.seconds {
            let (cause, is_setting) = self.holdups.last.unwrap_or((Cause::Requests, false));
            wait = Wait { seconds: gap, cause: Some(cause), is_setting };
        }
        if wait.seconds > tolerance {
            Step::Wait(quote, wait)
        } else if cx.concurrency.free_slots() < 1.0 + ahead.0.slots {
            let is_setting = cx.concurrency.is_configured();
            let turn = calls_ahead * self.pricing.pace.mean_duration() / f64::from(cx.concurrency.cap());
            let seconds =
                if calls_ahead < NEAR_THE_FRONT { RECHECK } else { (turn / 2.0).clamp(0.05, RECHECK) };
            Step::Wait(
                quote,
                Wait { seconds: seconds + tolerance, cause: Some(Cause::Concurrency), is_setting },
            )
        } else {
            Step::Go(quote, wait.seconds.max(for_workspace))
        }
    }

    fn gap_after(&self, now: Time, cost: Amounts) -> f64 {
        if now < self.smooth_until { (60.0 * self.service(cost) / CATCH_UP).min(LONGEST_GAP) } else { 0.0 }
    }

    /// Makes calls resume one by one when a hold ends, however many nodes they wait on.
    pub(super) fn stagger_after(&mut self, hold: Time) {
        self.gap = (self.gap.0.max(hold), Priority::Interactive);
        self.smooth_until = self.smooth_until.max(hold.after(1.0));
    }

    /// A call's share of the budget that is most used, by which flows take turns.
    pub(super) fn service(&self, cost: Amounts) -> f64 {
        let shares = Dimension::ALL.into_iter().filter_map(|dimension| {
            let limit = self.limits.limit(dimension)?;
            Some(((self.served_lately + cost).of(dimension) / limit, cost.of(dimension) / limit))
        });
        shares.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(1e-3, |(_, share)| share.max(1e-9))
    }

    /// A call larger than the budget counts as one bucket: it may well be refused, and spend nothing.
    pub(super) fn cost(&self, quote: &Quote) -> Amounts {
        let input = quote.input.tokens.min(self.limits.limit(Dimension::InputTokens).unwrap_or(f64::MAX));
        Amounts { requests: 1.0, input, output: quote.output.tokens }
    }

    pub(super) fn send(&mut self, cx: &mut Context, id: CallId, quote: Quote) {
        self.announce(cx, id, &quote);
        let verdict = self.launch(cx, id, quote, Some(0.0));
        cx.shared.actions.push_back(Action::Decide(id, verdict));
    }

    /// It leaves after `delay` seconds. With none, it left long ago, and only what it has yet to spend is charged.
    pub(super) fn launch(
        &mut self,
        cx: &mut Context,
        id: CallId,
        quote: Quote,
        delay: Option<f64>,
    ) -> Verdict {
        let is_resumed = delay.is_none();
        self.set_state(cx, id, State::Out, None);
        let (cost, priority) = (self.cost(&quote), self.calls[&id].flow.priority);
        let (gap, gap_before) = (self.gap_after(cx.now, cost), self.gap);
        if let Some(delay) = delay {
            if gap > 0.0 {
                self.gap = (cx.now.after(delay + gap), priority);
            }
            self.limits.on_admission(cx.now, delay);
            self.served_lately = self.served_lately.scaled(0.995) + cost;
            self.turns.served[priority as usize] = cx.now;
        }
        let produced =
            if is_resumed { self.pricing.pace.produced(self.flights.accrued.since(cx.now)) } else { 0.0 };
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
            charged: Amounts { output: produced, ..cost },
            gap_before,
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
        self.take_off(cx, id, flight, is_resumed);
        Verdict::Send { waited_for: waited_for.map(|binding| binding.0) }
    }

    /// Reserves all that a call in flight holds. `land` gives it back.
    pub(super) fn take_off(&mut self, cx: &mut Context, id: CallId, mut flight: Flight, is_paid: bool) {
        let is_peers = self.calls[&id].peer.is_some();
        flight.slot = cx.concurrency.enter(cx.now, is_peers);
        self.peers_flights += usize::from(is_peers);
        if !is_paid {
            self.limits.debit(cx.now, flight.sent, flight.workspace, flight.charged);
        }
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
