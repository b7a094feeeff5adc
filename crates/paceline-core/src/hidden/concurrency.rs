//! An organization's calls in flight, under a configured cap and one learned from refusals.

use super::probe::Probe;
use crate::{
    Time,
    fleet::{Portion, STRAGGLING},
};

const LONE_AFTER: u32 = 10;

/// How things stood once a call had left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    pub in_flight: u32,
    ended: u64,
}

#[derive(Debug)]
pub(crate) struct Concurrency {
    in_flight: u32,
    /// Calls that the API accepted and has finished with.
    ended: u64,
    configured: u32,
    learned: Option<u32>,
    /// What the last probe added to it.
    raise: u32,
    /// Calls admitted since the last refusal.
    unrefused: u32,
    probe: Probe,
    /// This node's part of the cap, while it cannot hear the others.
    share: Option<Portion>,
    share_ends: Option<Time>,
    /// Those of the calls in flight that other nodes sent.
    peers_in_flight: u32,
    /// The slots that they held when we last heard them, and when those calls should be over.
    last_held: Option<(u32, Time)>,
}

impl Concurrency {
    pub fn new(configured: Option<u32>) -> Self {
        let configured = configured.unwrap_or(u32::MAX);
        Self {
            in_flight: 0,
            ended: 0,
            configured,
            learned: None,
            raise: 0,
            unrefused: 0,
            probe: Probe::new(100.0, 5.0),
            share: None,
            share_ends: None,
            peers_in_flight: 0,
            last_held: None,
        }
    }

    pub fn cap(&self) -> u32 {
        self.learned.map_or(self.configured, |learned| learned.min(self.configured))
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn is_configured(&self) -> bool {
        self.cap() == self.configured
    }

    pub fn free_slots(&self) -> f64 {
        let own = f64::from(self.in_flight - self.peers_in_flight);
        let peers = self.peers_in_flight.max(self.last_held.map_or(0, |(slots, _)| slots));
        let free = f64::from(self.cap().max(1)) - f64::from(peers) - own;
        self.share.map_or(free, |share| free.min(share.slots(self.cap()) - own))
    }

    pub fn is_full(&self) -> bool {
        self.free_slots() < 1.0
    }

    /// The cap is the organization's, so the pool in which this node has the least decides.
    pub fn keep_to_share(&mut self, share: Portion, calls_end_by: Time) {
        let (slots, until) = self.last_held.unwrap_or_default();
        self.last_held = Some((slots.max(self.peers_in_flight), until.max(calls_end_by)));
        let is_new_outage = self.share_ends.take().is_some();
        if is_new_outage || self.share.is_none_or(|kept| share.part() < kept.part()) {
            self.share = Some(share);
        }
    }

    /// Nodes come back one by one, and the calls of those still away are not counted here.
    pub fn end_share(&mut self, now: Time) {
        self.share_ends = Some(now.after(STRAGGLING));
    }

    pub fn advance(&mut self, now: Time) {
        self.last_held.take_if(|(_, until)| *until <= now);
        if self.share_ends.take_if(|ends| *ends <= now).is_some() {
            (self.share, self.last_held) = (None, None);
        }
    }

    /// The learned cap, and the refusals that it has cost.
    pub fn lesson(&self) -> Option<(u32, i32)> {
        Some((self.learned?, self.probe.refusals()))
    }

    pub fn adopt(&mut self, now: Time, taught: Option<(u32, i32)>, overrides: bool) {
        if let Some((cap, refusals)) = taught.filter(|_| overrides || self.learned.is_none()) {
            self.probe.restart(now, refusals);
            (self.learned, self.raise) = (Some(cap.max(1)), 0);
        }
    }

    pub fn enter(&mut self, now: Time, is_peers: bool) -> Slot {
        self.peers_in_flight += u32::from(is_peers);
        self.in_flight += 1;
        self.unrefused = self.unrefused.saturating_add(1);
        if let Some(cap) = self.learned.filter(|&cap| self.probe.on_admission(now, self.in_flight == cap)) {
            self.raise = self.raise.saturating_mul(2).max(1);
            self.learned = Some(cap.saturating_add(self.raise));
        }
        Slot { in_flight: self.in_flight, ended: self.ended }
    }

    pub fn leave(&mut self, is_peers: bool, was_accepted: bool) {
        self.peers_in_flight -= u32::from(is_peers);
        self.in_flight -= 1;
        self.ended += u64::from(was_accepted);
    }

    /// The cap is at most the number of our calls that can have been running. Returns it if it fell.
    pub fn on_refusal(&mut self, now: Time, sent: Time, slot: Slot) -> Option<u32> {
        // The API may free a slot a moment after we have its reply, so a lone refusal proves nothing.
        let is_lone = std::mem::take(&mut self.unrefused) > LONE_AFTER;
        if is_lone && self.learned.is_some() && self.raise == 0 {
            return None;
        }
        let is_news = self.probe.on_refusal(now, sent);
        let seen = (u64::from(self.in_flight) + self.ended - slot.ended) as f64;
        // Nodes that we cannot hear are taken to fill their shares.
        let running = match (self.share, self.learned) {
            (Some(share), Some(_)) => seen + (f64::from(self.cap()) - share.slots(self.cap())),
            (Some(share), None) => seen / share.part(),
            (None, _) => seen,
        } as u32;
        let step_back = std::mem::take(&mut self.raise).max(u32::from(is_news));
        let cap =
            self.learned.map_or(running, |learned| running.min(learned.saturating_sub(step_back))).max(1);
        (self.learned.replace(cap) != Some(cap)).then_some(cap)
    }
}
