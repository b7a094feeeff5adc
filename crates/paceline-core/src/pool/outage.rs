//! A pool without the fleet's log: this node's share while the store is away, and what it tells the
//! nodes that did not see its limits learned.

use std::collections::BTreeMap;

use super::{Context, Pool};
use crate::{
    Cause, Dimension, Time,
    amounts::Amounts,
    fleet::{Event, Lesson, Occasion, Portion, Progress},
};

/// Seconds over which a node's use is averaged.
const USE_MEMORY: f64 = 20.0;
/// Seconds between lessons, so that the log always begins with one.
const TEACH_EVERY: f64 = 30.0;

/// What each node has lately spent. This one is `None`.
#[derive(Debug, Default)]
pub(super) struct Uses(BTreeMap<Option<u64>, (Time, Amounts)>);

impl Uses {
    pub fn add(&mut self, now: Time, node: Option<u64>, spent: Amounts) {
        let Some(before) = self.per_minute(now, node) else {
            self.0.retain(|_, (at, _)| now.since(*at) < 10.0 * USE_MEMORY);
            self.0.insert(node, (now, spent.scaled(60.0 / USE_MEMORY)));
            return;
        };
        self.0.insert(node, (now, before + spent.scaled(60.0 / USE_MEMORY)));
    }

    fn per_minute(&self, now: Time, node: Option<u64>) -> Option<Amounts> {
        self.0.get(&node).map(|&(at, amounts)| amounts.scaled((-now.since(at) / USE_MEMORY).exp()))
    }
}

impl Pool {
    pub fn use_by(&self, now: Time, node: Option<u64>) -> Option<Amounts> {
        self.uses.per_minute(now, node)
    }

    pub fn keep_to_share(&mut self, cx: &mut Context) {
        let peers = &cx.shared.nodes_when_lost;
        (self.turns.since, self.turns.has_shown_lines) = Default::default();
        let Some(fleet) = cx.shared.fleet.as_ref().filter(|_| !peers.is_empty()) else { return };
        let weight = |node| {
            let spent = self.use_by(cx.now, node).unwrap_or_default();
            let part = |dimension| Some(spent.of(dimension) / self.limits.limit(dimension)?);
            Dimension::ALL.into_iter().filter_map(part).fold(1e-3, f64::max)
        };
        let all = weight(None) + peers.iter().map(|&node| weight(Some(node))).sum::<f64>();
        let before: f64 =
            peers.iter().filter(|&&node| node < fleet.node).map(|&node| weight(Some(node))).sum();
        let portion =
            Portion { nodes: peers.len() as u32 + 1, used: weight(None) / all, used_before: before / all };
        self.limits.keep_to_share(cx.now, portion.part());
        cx.concurrency.keep_to_share(portion, cx.now.after(2.0 * self.pricing.pace.mean_duration()));
    }

    pub fn rejoin_fleet(&mut self, cx: &mut Context) {
        self.limits.end_share(cx.now);
        cx.concurrency.end_share(cx.now);
        self.teach(cx, Occasion::Return);
        let Some(fleet) = &mut cx.shared.fleet else { return };
        for (id, flight) in self.flights.iter().filter(|(id, _)| self.calls[id].peer.is_none()) {
            let departure = Box::new(self.departure(cx.organization, id, &flight.quote));
            fleet.announce(flight.sent.at, id, Progress::Resumed(departure));
        }
    }

    pub(super) fn teach_when_due(&mut self, cx: &mut Context) {
        if self.next_lesson <= cx.now {
            self.teach(cx, Occasion::Routine);
        }
    }

    pub(super) fn teach(&mut self, cx: &mut Context, occasion: Occasion) {
        let (limits, concurrency) = (self.limits.lesson(cx.now), cx.concurrency.lesson());
        let is_known = limits.budgets != [None; 3] || concurrency.is_some();
        let (now, organization) = (cx.now, cx.organization);
        let Some(fleet) = cx.shared.linked_fleet().filter(|_| is_known) else { return };
        self.next_lesson = now.after(TEACH_EVERY);
        let lesson = Lesson { organization, pool: self.name.clone(), occasion, concurrency, limits };
        fleet.outbox.post(now, Event::Lesson(Box::new(lesson)));
    }

    /// A node that has followed the log already knows what a routine lesson says.
    pub fn on_lesson(&mut self, cx: &mut Context, lesson: &Lesson, is_wanted: bool) {
        self.next_lesson = cx.now.after(TEACH_EVERY);
        if is_wanted {
            self.limits.adopt(cx.now, &lesson.limits, lesson.occasion);
            cx.concurrency.adopt(
                cx.now,
                lesson.concurrency,
                lesson.occasion == Occasion::Refusal(Cause::Concurrency),
            );
        }
    }
}
