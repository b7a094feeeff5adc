//! An organization's calls in flight, under a configured cap and one learned from refusals.

use super::probe::Probe;
use crate::Time;

/// How things stood when a call left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    others: u32,
    ended: u64,
}

#[derive(Debug)]
pub(crate) struct Concurrency {
    in_flight: u32,
    /// Calls that the API accepted and has finished with.
    ended: u64,
    configured: u32,
    learned: Option<u32>,
    probe: Probe,
}

impl Concurrency {
    pub fn new(configured: Option<u32>) -> Self {
        let configured = configured.unwrap_or(u32::MAX);
        Self { in_flight: 0, ended: 0, configured, learned: None, probe: Probe::new(50.0, 5.0) }
    }

    pub fn cap(&self) -> u32 {
        self.learned.map_or(self.configured, |learned| learned.min(self.configured))
    }

    pub fn is_full(&self) -> bool {
        self.in_flight >= self.cap()
    }

    pub fn enter(&mut self, now: Time) -> Slot {
        let slot = Slot { others: self.in_flight, ended: self.ended };
        self.in_flight += 1;
        if let Some(cap) = self.learned.filter(|&cap| self.probe.on_admission(now, self.in_flight >= cap)) {
            self.learned = Some(cap.saturating_add((cap / 10).max(1)));
        }
        slot
    }

    pub fn leave(&mut self, was_accepted: bool) {
        self.in_flight -= 1;
        self.ended += u64::from(was_accepted);
    }

    /// The cap is at most the number of our calls that can have been running. Returns it if it fell.
    pub fn on_refusal(&mut self, now: Time, sent: Time, slot: Slot) -> Option<u32> {
        self.probe.on_refusal(now, sent);
        let running = u64::from(slot.others).min(u64::from(self.in_flight) + self.ended - slot.ended);
        let cap = (running as u32).max(1);
        self.learned.is_none_or(|learned| cap < learned).then(|| *self.learned.insert(cap))
    }
}
