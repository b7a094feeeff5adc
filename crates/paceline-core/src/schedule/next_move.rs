//! Looks down the line for the first call that does not just wait. It changes nothing in the line.

use std::ops::ControlFlow::{self, Break, Continue};

use super::{Blocked, BlockedHeads, Call, Schedule, Scope, State, overtaking};
use crate::{
    CallId, Cause, Priority, Shed, Time,
    context::Context,
    estimate::Estimate,
    quota::{Contender, RESERVE},
    traffic::{Check, Precedence, Traffic},
};

/// What becomes of that call.
pub(super) enum Move {
    Leave(Estimate),
    /// It leaves before that call.
    Overtake(Estimate, CallId),
    StepAside(State, Time),
    TurnAwayForBudget(Shed),
    OutOfTime,
    /// What it was hurrying for has been renewed, or has lapsed.
    LoseUrgency(Estimate),
}

pub(super) struct Look<'a, P> {
    pub schedule: &'a Schedule,
    pub traffic: &'a Traffic,
    /// Says what a call must leave to other nodes.
    pub precedence: P,
}

impl<P: FnMut(&Call, Precedence) -> Precedence> Look<'_, P> {
    /// Adds the heads that must wait to `blocked`.
    pub fn first_move(&mut self, cx: &mut Context, blocked: &mut BlockedHeads) -> Option<(CallId, Move)> {
        let schedule = self.schedule;
        for (flow, id) in schedule.calls.queue.heads(cx.now) {
            if blocked.hold_up(&flow) {
                continue;
            }
            match self.move_of(cx, id) {
                Break(next) => return Some((id, next)),
                Continue(head) => {
                    blocked.add(head);
                    if head.scope == Scope::Pool {
                        return self.overtaking_move(cx, blocked, &head);
                    }
                }
            }
        }
        None
    }

    fn overtaking_move(
        &mut self,
        cx: &mut Context,
        blocked: &BlockedHeads,
        head: &Blocked,
    ) -> Option<(CallId, Move)> {
        let Self { schedule, traffic, .. } = *self;
        let now = cx.now;
        let room = overtaking::room_before(now, &schedule.calls[head.id], head)?;
        let is_small = |id| {
            let call = &schedule.calls[id];
            let most = room.for_call(call);
            // The first figure is there already, and rules out most calls.
            call.expected_input < most
                && traffic.estimate(now, &schedule.candidate(now, id)).input.tokens < most
        };
        let mut behind = schedule.calls.queue.ends_of(head.flow.sender.priority, overtaking::LOOKED_AT);
        let (_, id) = behind.find(|(flow, id)| !blocked.hold_up(flow) && is_small(*id))?;
        match self.move_of(cx, id).break_value()? {
            Move::Leave(estimate) => Some((id, Move::Overtake(estimate, head.id))),
            next => Some((id, next)),
        }
    }

    fn move_of(&mut self, cx: &mut Context, id: CallId) -> ControlFlow<Move, Blocked> {
        let Self { schedule, traffic, .. } = *self;
        let flow = schedule.calls[id].standing.flow;
        if let Some(budget) = cx.shared.tenants.spent_budget(flow.account) {
            return Break(Move::TurnAwayForBudget(budget));
        }
        let call = &schedule.calls[id];
        let candidate = schedule.candidate(cx.now, id);
        let estimate = traffic.estimate(cx.now, &candidate);
        if !call.can_wait() && call.urgent_at(cx.now, &estimate).is_none_or(|at| at > cx.now) {
            return Break(Move::LoseUrgency(estimate));
        }
        // Replies may have shown meanwhile that it needs more time.
        let start_by = call.start_by(&cx.shared.policy, traffic, &estimate);
        if start_by < cx.now && start_by < call.latest_start {
            return Break(Move::OutOfTime);
        }
        if let Some((state, until)) = schedule.reason_to_step_aside(cx.now, traffic, id, &estimate) {
            return Break(Move::StepAside(state, until));
        }
        let of_tenant = cx.shared.tenants.check(cx.now, flow.account, traffic.cost(&estimate));
        let of_pool = of_tenant.is_over().then(|| {
            let first = (self.precedence)(call, own_precedence(schedule, cx.now, flow.sender.priority));
            traffic.check(cx.now, cx.slots, &candidate, &estimate, &first)
        });
        let pool = (cx.organization, candidate.request.model.pool.clone());
        let contender = &Contender { pool, sender: flow.sender };
        let (wait, scope) = match of_pool {
            Some(Check::SenderWaits(wait)) if wait.cause == Some(Cause::Workspace) => {
                (wait, Scope::Workspace)
            }
            Some(Check::SenderWaits(wait)) => (wait, Scope::Key),
            Some(Check::PoolWaits(wait)) => (wait, Scope::Pool),
            _ => (cx.shared.tenants.ask_turn(cx.now, flow.account, contender, of_tenant), Scope::Tenant),
        };
        if wait.is_over() || scope != Scope::Tenant {
            cx.shared.tenants.end_turn(flow.account, contender);
        }
        // The pause that held the line for it has been dropped, or was an earlier refusal's.
        if wait.is_over() && cx.now < call.backs_off_until {
            return Break(Move::StepAside(State::BackingOff, call.backs_off_until));
        }
        if wait.is_over() {
            return Break(Move::Leave(estimate));
        }
        Continue(Blocked { id, flow, estimate, wait, since: cx.now, scope })
    }
}

fn own_precedence(schedule: &Schedule, now: Time, priority: Priority) -> Precedence {
    let keeps_reserve =
        schedule.is_cautious(now, priority) && !schedule.calls.queue.is_starved(now, priority);
    Precedence { reserve: if keeps_reserve { RESERVE } else { 0.0 }, ..Precedence::default() }
}
