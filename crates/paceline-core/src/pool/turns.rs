//! Taking turns with other nodes. Each shows the head of its line, and leaves room for the heads that
//! come before its own: by class, then by how long the node has waited. So a large call is not starved,
//! and nodes do not all claim at the same moment.

use super::{Context, Pool, admission::Ahead, flights::Load};
use crate::{
    CallId, Digest, Priority, Time,
    amounts::Amounts,
    fleet::Line,
    pricing::Quote,
    queue::{self, STARVED_AFTER},
};

/// Seconds within which nodes hear of each other's backlogs.
const BACKLOG_NEWS: f64 = 0.5;
/// How much earlier the turn of a call that cannot wait is taken to have begun.
const HEAD_START_MS: u64 = 60_000;

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// When this node's turn began for each class, on the store's clock.
    pub since: [Option<u64>; 3],
    /// When a call of each class last left any node.
    pub served: [Time; 3],
    /// Our heads, as of the last look at the line.
    pub lines: Vec<Line>,
    pub has_shown_lines: bool,
    /// The calls that other nodes had waiting when ours were last judged.
    backlog_allowed_for: f64,
}

impl Pool {
    /// What goes before this call in the pool, and in its workspace: other nodes' heads and our own claims.
    pub(super) fn ahead_in_fleet(&mut self, cx: &mut Context, id: CallId) -> (Ahead, Ahead) {
        let (mut in_pool, mut in_workspace) = (self.claimed, self.claimed);
        let (now, organization, flow) = (cx.now, cx.organization, self.calls[&id].flow);
        let Some(fleet) = cx.shared.linked_fleet() else { return (in_pool, in_workspace) };
        let store_time = fleet.outbox.store_time(now);
        let since = *self.turns.since[flow.priority as usize].get_or_insert(store_time);
        let since = self.hastened(id, since);
        let rank = |priority: Priority, since: u64, node: u64| {
            let waited = store_time.saturating_sub(since) as f64 / 1e3;
            let is_starved = waited.min(now.since(self.turns.served[priority as usize])) >= STARVED_AFTER;
            (if is_starved { None } else { Some(priority) }, since, node)
        };
        let own = rank(flow.priority, since, fleet.node);
        for (node, line) in fleet.peers.lines(fleet.outbox.answered, organization, &self.name) {
            if rank(line.priority, line.since, node) < own {
                let load = Load::of_line(line, &self.pricing.pace);
                match line.held_by {
                    None => {
                        in_pool.add(line.cost, &load, 1.0);
                        // A slot stands empty while it changes hands, so equals get one only if they need it.
                        let waited = store_time.saturating_sub(line.since) as f64 / 1e3;
                        let can_wait = line.priority == flow.priority
                            && waited < 2.0 * self.pricing.pace.mean_duration();
                        in_pool.slots -= f64::from(can_wait);
                    }
                    Some(workspace) if workspace == flow.workspace => in_workspace.add(line.cost, &load, 1.0),
                    Some(_) => {}
                }
            }
        }
        (in_pool, in_workspace)
    }

    fn hastened(&self, id: CallId, since: u64) -> u64 {
        if self.calls[&id].place.can_wait { since } else { since.saturating_sub(HEAD_START_MS) }
    }

    /// Notes a head that has to wait, for the other nodes to see.
    pub(super) fn note_line(&mut self, cx: &mut Context, id: CallId, quote: &Quote, held_by: Option<Digest>) {
        let call = &self.calls[&id];
        let Some(since) = self.turns.since[call.flow.priority as usize] else { return };
        let since = self.hastened(id, since);
        let (backlog, _) =
            self.queue.ahead(call.flow, call.weight, call.cost, queue::Ahead::QueuedAndPromised);
        let (organization, pool, priority) = (cx.organization, self.name.clone(), call.flow.priority);
        // All that it waits for, or others would keep the level just short of it.
        let cost = Amounts { output: quote.output.tokens + quote.output_unseen, ..self.cost(quote) };
        let variance = Amounts { requests: 0.0, input: quote.input.variance, output: quote.output.variance };
        self.turns.lines.push(Line { organization, pool, held_by, priority, since, cost, variance, backlog });
    }

    pub(super) fn show_lines(&mut self, cx: &mut Context) {
        let (now, organization, lines) = (cx.now, cx.organization, std::mem::take(&mut self.turns.lines));
        let Some(fleet) = cx.shared.linked_fleet() else { return };
        for priority in Priority::ALL.into_iter().filter(|&priority| !self.queue.has_class(priority)) {
            self.turns.since[priority as usize] = None;
        }
        if std::mem::replace(&mut self.turns.has_shown_lines, !lines.is_empty()) || !lines.is_empty() {
            fleet.outbox.set_lines(now, (organization, self.name.clone()), lines);
        }
        // The call that writes their prefix may be another node's.
        fleet.outbox.awaits_news |= !self.parked.is_empty();
    }

    /// What other nodes will send while this one sends `own`.
    pub(super) fn peers_work_during(&self, cx: &Context, priority: Priority, own: Amounts) -> Amounts {
        let Some(fleet) = cx.shared.fleet.as_ref() else { return Amounts::default() };
        let lines = fleet.peers.lines(fleet.outbox.answered, cx.organization, &self.name);
        let work =
            lines.filter(|(_, line)| line.held_by.is_none() && line.priority <= priority).map(|(_, line)| {
                line.backlog
                    .zip(own, |theirs, ours| if line.priority < priority { theirs } else { theirs.min(ours) })
            });
        work.fold(Amounts::default(), |sum, work| sum + work)
    }

    /// Whether a call is too new to be given a time: as many may just have come to other nodes.
    pub(super) fn awaits_peers_backlog(cx: &mut Context, age: f64) -> bool {
        let now = cx.now;
        let fleet = cx.shared.linked_fleet().filter(|fleet| age < BACKLOG_NEWS && !fleet.peers.0.is_empty());
        fleet.map(|fleet| fleet.outbox.publish_by(now.after(0.2))).is_some()
    }

    /// Calls that came to several nodes at once were each judged as if they had the quota to themselves.
    pub fn on_peers_news(&mut self, cx: &mut Context) {
        self.learn_concurrency(cx);
        let waiting =
            Amounts { requests: (self.calls.len() - self.flights.len()) as f64, ..Amounts::default() };
        let backlog = self.peers_work_during(cx, Priority::Background, waiting).requests;
        if backlog > 1.5 * self.turns.backlog_allowed_for + 0.25 * waiting.requests + 10.0 {
            self.turns.backlog_allowed_for = backlog;
            self.schedule_review(cx.now);
        }
        self.turns.backlog_allowed_for = self.turns.backlog_allowed_for.min(backlog);
    }
}
