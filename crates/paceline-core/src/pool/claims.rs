//! Admission through the fleet's log: our claims and their answers, and the calls of other nodes.

use super::{Call, Context, Pool, State, admission::Step, flights::Load};
use crate::{
    CallId, Digest, Request,
    amounts::Amounts,
    fleet::{Departure, Progress},
    pricing::Quote,
};

/// Seconds beyond the lead for which a claim that earlier entries have delayed is kept.
const LONGEST_SLIP: f64 = 0.03;

impl Pool {
    /// Returns false, and does nothing, if there is no fleet to ask.
    pub(super) fn claim(&mut self, cx: &mut Context, id: CallId, quote: &Quote, delay: f64) -> bool {
        let (now, organization) = (cx.now, cx.organization);
        let Some(fleet) = cx.shared.linked_fleet() else { return false };
        let flight = fleet.outbox.claim(
            now,
            id,
            Departure { delay: delay as f32, ..self.departure(organization, id, quote) },
        );
        let (cost, load) = (self.cost(quote), Load::of(quote, &self.pricing.pace));
        // Its next turn begins when each other waiting node could have had as much, so nodes share by cost.
        let waiting = fleet.peers.lines(fleet.outbox.answered, organization, &self.name).count();
        let next_turn = fleet.outbox.store_time(now.after(60.0 * self.service(cost) * waiting as f64)) + 1;
        let since = self.turns.since[self.calls[&id].flow.priority as usize].replace(next_turn);
        self.set_state(cx, id, State::Out, None);
        let call = self.call(id);
        (call.cost, call.claimed_load) = (cost, load);
        self.set_state(cx, id, State::Claiming { flight, since }, None);
        true
    }

    pub(super) fn departure(&self, organization: Digest, id: CallId, quote: &Quote) -> Departure {
        let Call { caller, flow, attempts, request, .. } = &self.calls[&id];
        Departure {
            key: caller.key,
            named_workspace: caller.workspace,
            tenant: caller.tenant,
            subscription: caller.subscription,
            organization,
            workspace: flow.workspace,
            priority: flow.priority,
            earlier_attempts: *attempts,
            delay: 0.0,
            request: abridged(request, quote),
        }
    }

    /// Called when all entries before the claim have been replayed, or never will be. Returns whether it held.
    pub fn answer_claim(&mut self, cx: &mut Context, id: CallId, flight: u64, is_caught_up: bool) -> bool {
        let Some(&Call { state: State::Claiming { flight: claimed, since }, flow, .. }) = self.calls.get(&id)
        else {
            return false;
        };
        if claimed != flight {
            return false;
        }
        self.accrue(cx);
        self.learn_concurrency(cx);
        let step = is_caught_up.then(|| self.judge_claim(cx, id));
        let Some(Step::Go(quote, seconds)) = step else {
            self.turns.since[flow.priority as usize] = since;
            self.refund_turn(cx, id, self.calls[&id].cost);
            self.rejoin(cx, id);
            return false;
        };
        let verdict = self.launch(cx, id, quote, Some(seconds));
        if let Some(fleet) = &mut cx.shared.fleet {
            fleet.flights.insert(id, flight);
            fleet.booked.insert((cx.now.after(seconds), id), verdict);
        }
        self.teach_when_due(cx);
        true
    }

    fn refund_turn(&mut self, cx: &Context, id: CallId, cost: Amounts) {
        let Call { flow, weight, .. } = self.calls[&id];
        self.queue.serve(cx.now, flow, weight, -self.service(cost));
    }

    fn judge_claim(&mut self, cx: &Context, id: CallId) -> Step {
        let lead = cx.shared.fleet.as_ref().map_or(0.0, |fleet| fleet.lead());
        self.judge(cx, id, Default::default(), lead + LONGEST_SLIP)
    }

    /// Tells of a call that waits for nobody.
    pub(super) fn announce(&mut self, cx: &mut Context, id: CallId, quote: &Quote) {
        let (now, organization) = (cx.now, cx.organization);
        if let Some(fleet) = cx.shared.linked_fleet() {
            fleet.announce(now, id, Progress::Claimed(Box::new(self.departure(organization, id, quote))));
        }
    }

    /// With no `delay`, it is resumed.
    pub fn admit_peers_call(&mut self, cx: &mut Context, call: Call, delay: Option<f64>) {
        self.accrue(cx);
        let (id, quote) = (call.id(), self.pricing.quote(cx.now, &call.request, call.flow.workspace, false));
        self.queue.serve(cx.now, call.flow, call.weight, self.service(self.cost(&quote)));
        self.calls.insert(id, call);
        // Its node has judged it again, from the entries that we have just replayed.
        let judged = if let Step::Go(_, seconds) = self.judge_claim(cx, id) { seconds } else { 0.0 };
        self.launch(cx, id, quote, delay.map(|delay| judged.max(delay.min(1.0))));
    }

    pub fn on_withdrawal(&mut self, cx: &mut Context, id: CallId) {
        if let Some(flight) = self.land(cx, id, Some(Amounts::default())) {
            self.limits.on_withdrawal(cx.now);
            self.refund_turn(cx, id, self.cost(&flight.quote));
            self.gap = self.gap.min(flight.gap_before);
        }
        self.forget(cx, id);
    }
}

/// Keeps only the prefixes that bear on the price or on the cache.
fn abridged(request: &Request, quote: &Quote) -> Request {
    let mut request = request.clone();
    let last = request.prompt.prefixes.len().saturating_sub(1);
    let needed = [quote.read.map(|read| read.0), quote.anchor.map(|anchor| anchor.0), Some(last)];
    let mut indices = 0..;
    request.prompt.prefixes.retain(|prefix| needed.contains(&indices.next()) || prefix.breakpoint.is_some());
    request
}
