//! A token budget that is enforced over less than a minute: only the top of the bucket can be used.

use super::probe::Probe;
use crate::Time;

/// Seconds of depth added with each call of a probe: so little that it ends with a single refusal.
const DEEPENING: f64 = 0.05;

/// The part of the depth at a refusal that is then used.
const SAFETY: f64 = 0.95;
/// Refusals this close together are not a neighbour's separate bursts.
const REPEAT_WITHIN: f64 = 10.0;

#[derive(Debug)]
pub(crate) struct Burst {
    /// In seconds of refill.
    pub depth: Option<f64>,
    probe: Probe,
    /// The depth before the probe that is under way.
    probed_from: Option<f64>,
    refused: Option<Time>,
    /// The depth that the first refusal showed.
    first_seen: f64,
}

impl Default for Burst {
    fn default() -> Self {
        Self { depth: None, probed_from: None, refused: None, first_seen: 0.0, probe: Probe::for_bursts() }
    }
}

impl Burst {
    /// `drawn` is how far the bucket was seen to be drawn down when the call was refused. With a
    /// neighbour about, that may be an old figure.
    pub fn on_refusal(&mut self, now: Time, sent: Time, drawn: f64, has_neighbour: bool) -> bool {
        if !self.probe.on_refusal(now, sent) {
            return false;
        }
        let is_repeat = self.refused.replace(now).is_some_and(|last| now.since(last) < REPEAT_WITHIN);
        let (seen, probed_from) = (SAFETY * drawn, self.probed_from.take());
        let seconds = match (self.depth, probed_from) {
            (_, Some(proven)) => seen.max(proven),
            (None, None) => {
                self.first_seen = seen;
                seen
            }
            (Some(depth), None) if drawn > 1.5 * depth => seen,
            // What looked like a shallower bucket was the neighbour's bursts, seen late.
            (Some(depth), None) if has_neighbour && !is_repeat => depth.max(self.first_seen),
            (Some(depth), None) => seen.clamp(0.8 * depth, SAFETY * depth),
        };
        self.depth = Some(seconds.max(0.5));
        true
    }

    /// The depth, and the refusals that it has cost.
    pub fn lesson(&self) -> Option<(f64, i32)> {
        Some((self.depth?, self.probe.refusals()))
    }

    pub fn adopt(&mut self, now: Time, taught: Option<(f64, i32)>, overrides: bool) {
        if let Some((depth, refusals)) = taught.filter(|_| overrides || self.depth.is_none()) {
            self.probe.restart(now, refusals);
            self.first_seen = if self.depth.is_none() { depth } else { self.first_seen };
            (self.depth, self.probed_from) = (Some(depth), None);
        }
    }

    /// `drawn` is the bucket's deficit in seconds of refill.
    pub fn on_admission(&mut self, now: Time, drawn: f64) {
        let Some(depth) = &mut self.depth else { return };
        let binds = drawn > 0.25 * *depth;
        if self.probe.on_admission(now, binds) {
            self.probed_from.get_or_insert(*depth);
        }
        if self.probed_from.is_some() && binds {
            *depth += DEEPENING;
            if *depth >= 60.0 {
                (self.depth, self.probed_from) = (None, None);
            }
        }
    }
}
