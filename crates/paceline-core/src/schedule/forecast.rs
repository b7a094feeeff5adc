//! When a call's turn will come, and so whether it is turned away and for how long.

use std::time::Duration;

use super::{Blocked, FlowKey, blocked::owner, call::Call, queue::Queue};
use crate::{
    Priority, Time,
    amounts::Amounts,
    context::Context,
    quota::{Outlook, Wait},
    time::SECOND,
    traffic::Traffic,
};

/// A forecast may be wrong, and a caller may not retry, so only a wait this many times too long is hopeless.
const HOPELESS: f64 = 1.5;
/// The part of its next wait by which a call is first asked back early. Late returns idle the quota.
const LEAD: f64 = 0.4;
/// A call that has come back in vain is lost if its next try ends before its turn. If that try is shorter than this,
/// it is put off by the difference, or by the wait if that is less.
const SAFE_STAY: Duration = Duration::from_secs(20);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);
/// The share of a caller's connections that must be waiting here for more calls to be waiting inside it.
const CROWDED: f64 = 0.9;

pub(super) struct Forecast<'a> {
    pub queue: &'a Queue,
    pub traffic: &'a Traffic,
    pub blocked: &'a [Blocked],
    /// What other nodes have waiting.
    pub elsewhere: &'a [(Priority, Amounts)],
    pub call: &'a Call,
    /// The call's own estimate.
    pub cost: Amounts,
}

impl Forecast<'_> {
    /// From the calls that are really in line, under stated limits alone.
    pub fn is_hopeless(&self, cx: &Context) -> bool {
        let flow = self.call.standing.flow;
        // Not by its own size: a small call that stayed would pass those sent away, whose times count from it.
        let ahead = self.queue.typical_cost(flow).scaled(self.queue.len_of(flow) as f64);
        // Its own tokens are left out, since even the largest call leaves once the bucket is full.
        let work = ahead + Amounts { requests: 1.0, ..Amounts::default() };
        self.wait(cx, work, false).duration > self.call.latest_start.since(cx.now).mul_f64(HOPELESS)
    }

    /// The time after which to come back, and what the wait is for.
    pub fn retry_after(&self, cx: &Context) -> (Duration, Wait) {
        let flow = self.call.standing.flow;
        let each = self.queue.typical_cost(flow);
        let ahead = self.queue.calls_before(flow, self.call.position);
        let wait = self.wait(cx, each.scaled(ahead as f64) + self.cost.without_output(), true);
        let stay = self.call.latest_start.since(self.call.arrived);
        let away = match self.call.has_returned {
            true => wait.duration + SAFE_STAY.saturating_sub(stay).min(wait.duration),
            false => wait.duration - stay.mul_f64(LEAD).min(wait.duration / 2),
        };
        let longest = self.call.caller.longest_retry_after.unwrap_or(LONGEST_RETRY_AFTER);
        (away.min(longest).max(SECOND), wait)
    }

    fn wait(&self, cx: &Context, own: Amounts, counts_learned: bool) -> Wait {
        let flow = self.call.standing.flow;
        // A line that the limits of its own tenant, workspace or key hold is not ahead of anyone else.
        let is_held = |other: FlowKey| {
            self.blocked.iter().any(|held| {
                let holds = |flow| owner(held.scope, flow) == owner(held.scope, &held.flow);
                holds(&other) && !holds(&flow)
            })
        };
        let (mut in_pool, in_workspace) =
            self.queue.work_during(flow, self.call.standing.weight, own, counts_learned, is_held);
        let here = in_pool;
        for &(priority, backlog) in self.elsewhere.iter().filter(|_| counts_learned) {
            if priority < flow.sender.priority {
                in_pool += backlog;
            } else if priority == flow.sender.priority {
                in_pool += backlog.zip(here, f64::min);
            }
        }
        // It may be anyone's, so it does not count against a tenant's or a workspace's limit.
        if self.call.has_returned {
            in_pool.output += self.traffic.output_to_come(flow.sender);
        }
        let duration = self.traffic.estimator.pace.mean_duration();
        let of_tenant = cx.shared.tenants.forecast(cx.now, flow.account, own, duration);
        // Higher classes go on calling. If they have a line, their work is counted already.
        let higher_use = match counts_learned && !self.queue.has_line_above(flow.sender.priority) {
            true => self.traffic.use_above(cx.now, flow.sender.priority),
            false => Amounts::default(),
        };
        self.traffic
            .forecast(
                cx.slots,
                Outlook {
                    now: cx.now,
                    sender: flow.sender,
                    in_pool,
                    in_workspace,
                    higher_use,
                    counts_learned,
                },
            )
            .longer(of_tenant)
    }
}

/// Notices a caller whose connections are all waiting here, so that its further calls time out inside it, unseen.
/// Turning new ones away brings them all out, and gives each its time.
#[derive(Debug, Default)]
pub(super) struct Crowding {
    /// Since when, and when that was last seen.
    span: Option<(Time, Time)>,
}

impl Crowding {
    pub fn should_turn_away(
        &mut self,
        cx: &Context,
        call: &Call,
        queued_in_flow: usize,
        in_flight: usize,
    ) -> bool {
        let Some(connections) = call.caller.connection_pool else { return false };
        let now = cx.now;
        let patience = call.caller.patience.unwrap_or(cx.shared.policy.assumed_patience);
        // Connections that are busy with replies are no reason: turning calls away would not free them.
        if queued_in_flow <= in_flight
            || ((queued_in_flow + in_flight) as f64) < CROWDED * f64::from(connections)
        {
            return false;
        }
        let recent = self.span.filter(|&(_, last)| now.since(last) < patience);
        let since = recent.map_or(now, |(since, _)| since);
        self.span = Some((since, now));
        now.since(since) > patience / 2 && !call.has_returned && !call.caller.is_last_try
    }
}
