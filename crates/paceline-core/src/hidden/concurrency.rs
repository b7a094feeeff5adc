//! An organization's calls in flight, under a configured cap and one learned from refusals.

use super::probe::Probe;
use crate::Time;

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
    share: f64,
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
            share: 1.0,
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
        (f64::from(self.cap()) * self.share).floor().max(1.0) - f64::from(self.in_flight)
    }

    pub fn is_full(&self) -> bool {
        self.free_slots() < 1.0
    }

    /// The cap is the organization's, so the pool in which this node has the least decides.
    pub fn keep_to_share(&mut self, share: f64) {
        self.share = self.share.min(share);
    }

    pub fn end_share(&mut self) {
        self.share = 1.0;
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

    pub fn enter(&mut self, now: Time) -> Slot {
        self.in_flight += 1;
        self.unrefused = self.unrefused.saturating_add(1);
        if let Some(cap) = self.learned.filter(|&cap| self.probe.on_admission(now, self.in_flight == cap)) {
            self.raise = self.raise.saturating_mul(2).max(1);
            self.learned = Some(cap.saturating_add(self.raise));
        }
        Slot { in_flight: self.in_flight, ended: self.ended }
    }

    pub fn leave(&mut self, was_accepted: bool) {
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
        let running = ((u64::from(self.in_flight) + self.ended - slot.ended) as f64 / self.share) as u32;
        let step_back = std::mem::take(&mut self.raise).max(u32::from(is_news));
        let cap =
            self.learned.map_or(running, |learned| running.min(learned.saturating_sub(step_back))).max(1);
        (self.learned.replace(cap) != Some(cap)).then_some(cap)
    }
}
