//! Taking turns with other nodes in one pool. Each shows the head of its line, and leaves room for the heads that
//! come before its own: by class, then by how long the node has waited. So a large call is not starved, and nodes
//! do not all claim at the same moment.

use std::time::Duration;

use super::entry::Line;
use crate::{
    Priority, Reason, Time,
    amounts::Amounts,
    estimate::Pace,
    policy::STARVED_AFTER,
    pool::Pool,
    pools::PoolKey,
    schedule::{Blocked, Call, Scope},
    traffic::{Ahead, Load, Precedence},
};

/// How much earlier the turn of a call that cannot wait is taken to have begun, in milliseconds. With more, it
/// would count as starved at once, and pass higher classes.
const HEAD_START: u64 = STARVED_AFTER.as_millis() as u64 / 2;

/// The other nodes' lines, as this node sees them now.
pub(super) struct PeerLines<'a> {
    pub node: u64,
    /// In milliseconds on the store's clock.
    pub store_time: u64,
    pub lines: Vec<(u64, &'a Line)>,
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// When this node's turn began for each class, on the store's clock.
    pub since: [Option<u64>; 3],
    /// Our own calls whose claims are on their way.
    pub claimed: Ahead,
    pub next_snapshot: Time,
}

impl Turns {
    /// Adds what goes before this call: other nodes' heads, and our own claims.
    pub fn precedence(
        &mut self,
        call: &Call,
        own: Precedence,
        others: &PeerLines,
        pace: &Pace,
    ) -> Precedence {
        let mut first = Precedence { in_pool: self.claimed, in_workspace: self.claimed, ..own };
        let sender = call.standing.flow.sender;
        self.since[sender.priority as usize].get_or_insert(others.store_time);
        let waited = |since: u64| Duration::from_millis(others.store_time.saturating_sub(since));
        // A lower class goes first only if a higher one's line is what keeps it waiting.
        let is_starved = |priority: Priority, since: u64| {
            waited(since) >= STARVED_AFTER && others.lines.iter().any(|(_, line)| line.priority < priority)
        };
        let rank = |priority: Priority, since: u64, node: u64| {
            // Our own head is a higher line too, once we have had to show it.
            let is_behind_us = sender.priority < priority && self.is_backed_up(sender.priority, others);
            let goes_first = is_starved(priority, since) || (is_behind_us && waited(since) >= STARVED_AFTER);
            (Some(priority).filter(|_| !goes_first), since, node)
        };
        let own_rank = rank(sender.priority, self.turn_began(call), others.node);
        if own_rank.0.is_none() {
            first.reserve = 0.0;
        }
        for &(_, line) in
            others.lines.iter().filter(|(node, line)| rank(line.priority, line.since, *node) < own_rank)
        {
            // A slot stands empty while it changes hands, so equals get one only if they have waited long.
            let can_wait = line.priority == sender.priority && waited(line.since) < 2 * pace.mean_duration();
            let ahead = Ahead { slots: f64::from(!can_wait), ..as_ahead(line, pace) };
            match line.held_by {
                None => first.in_pool.add(&ahead),
                Some(workspace) if workspace == sender.workspace => first.in_workspace.add(&ahead),
                Some(_) => {}
            }
        }
        first
    }

    fn is_backed_up(&self, priority: Priority, others: &PeerLines) -> bool {
        self.since[priority as usize].is_some_and(|since| since != others.store_time)
    }

    fn turn_began(&self, call: &Call) -> u64 {
        let since = self.since[call.priority() as usize].unwrap_or_default();
        if call.can_wait() { since } else { since.saturating_sub(HEAD_START) }
    }

    /// The heads that have to wait, for the other nodes to see.
    pub fn lines(&mut self, key: &PoolKey, pool: &Pool) -> Vec<Line> {
        let line = |blocked: &Blocked| {
            let Blocked { flow, estimate, .. } = *blocked;
            let cost = pool.traffic.cost(&estimate);
            Some(Line {
                organization: key.0,
                pool: key.1.clone(),
                held_by: (blocked.scope != Scope::Pool).then_some(flow.sender.workspace),
                priority: flow.sender.priority,
                since: self.turn_began(pool.schedule.call(blocked.id)?),
                // All that it waits for, or others would keep the level just short of it.
                cost: Amounts { output: estimate.output.allowed, ..cost },
                variance: Amounts {
                    requests: 0.0,
                    input: estimate.input.variance,
                    output: estimate.output.likely.variance,
                },
                backlog: pool.schedule.backlog(flow),
            })
        };
        let lines =
            pool.schedule.blocked.iter().filter(|blocked| needs_room(blocked)).filter_map(line).collect();
        for priority in Priority::ALL.into_iter().filter(|&priority| !pool.schedule.has_class(priority)) {
            self.since[priority as usize] = None;
        }
        lines
    }
}

/// No room is left for a call that only its tenant's limits hold, or whose key has been stopped.
fn needs_room(blocked: &Blocked) -> bool {
    match blocked.scope {
        Scope::Tenant => false,
        Scope::Workspace | Scope::Key => !matches!(blocked.wait.reason, Reason::RetryAfter | Reason::Outage),
        Scope::Pool => true,
    }
}

fn as_ahead(line: &Line, pace: &Pace) -> Ahead {
    let load = Load {
        output_to_come: line.cost.output,
        output_to_come_variance: line.variance.output,
        speed: pace.speed,
        variance: line.variance.without_output(),
        ..Load::default()
    };
    Ahead { cost: line.cost.without_output(), load, slots: 1.0 }
}
