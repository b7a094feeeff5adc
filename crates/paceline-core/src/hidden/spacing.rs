//! The gap between calls. The API may enforce a minute's requests second by second, and shows it
//! only by refusing.

use serde::{Deserialize, Serialize};

use super::probe::Probe;
use crate::{Time, bucket::Bucket};

/// Calls per second while the limit is unknown, and the least before any refusal.
const OPENING_RATE: f64 = 10.0;
const OPENING_BURST: f64 = 10.0;
/// Seconds by which a timer may fire late without slowing the line.
const TIMER_TOLERANCE: f64 = 0.003;
/// The share by which gaps are first widened, because calls arrive less evenly than they leave.
const LEAST_SLACK: f64 = 0.008;

/// A probe adds this share of the refill each second, so that few calls are on their way when it fails.
const BOLDNESS: f64 = 0.1;
const BOLDEST: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Gait {
    /// No refusal so far.
    Opening,
    /// One call every 60 ÷ RPM seconds, beyond what is known to be allowed at once.
    Careful,
    /// Ever faster than the refill, to use what the bucket holds.
    Bold { since: Time },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SpacingLesson {
    slack: f64,
    burst: f64,
    refusals: i32,
}

#[derive(Debug)]
pub(crate) struct Spacing {
    gate: Bucket,
    gait: Gait,
    /// The refill of requests per second: `None` until a reply has said.
    rate: Option<f64>,
    slack: f64,
    careful_burst: f64,
    probe: Probe,
}

impl Spacing {
    pub fn new(now: Time) -> Self {
        let gate = Bucket::full(now, 1.0, OPENING_RATE);
        Self {
            gate,
            gait: Gait::Opening,
            rate: None,
            slack: LEAST_SLACK,
            probe: Probe::for_bursts(),
            careful_burst: 1.0,
        }
    }

    pub fn set_rate(&mut self, now: Time, rate: f64, in_flight: usize) {
        let was_unknown = self.rate.replace(rate).is_none();
        self.reshape(now);
        if was_unknown {
            self.gate.set_level(now, (self.gate.capacity - in_flight.saturating_sub(1) as f64).max(0.0));
        }
    }

    fn reshape(&mut self, now: Time) {
        let Some(rate) = self.rate else { return };
        let burst = rate.clamp(1.0, OPENING_BURST).max(5.0 * TIMER_TOLERANCE * rate);
        let (burst, rate) = match self.gait {
            Gait::Opening => (burst, rate.max(OPENING_RATE)),
            Gait::Careful if self.careful_burst > 1.0 => (self.careful_burst, rate),
            Gait::Careful => (1.0 + TIMER_TOLERANCE * rate, rate / (1.0 + self.slack)),
            Gait::Bold { since } => {
                (burst, (rate * (1.0 + BOLDNESS * now.since(since)).min(BOLDEST)).max(OPENING_RATE))
            }
        };
        self.gate.reshape(now, burst, rate);
    }

    /// The seconds of quota that may go at once, if a refusal has shown that there is such a limit.
    pub fn burst_seconds(&self) -> Option<f64> {
        self.rate.filter(|_| self.gait == Gait::Careful).map(|rate| self.gate.capacity / rate)
    }

    pub fn wait(&self, now: Time, calls_ahead: f64, is_forecast: bool) -> f64 {
        // A long line would make the gait bold.
        let rate = self.rate.map_or(f64::MAX, |rate| (BOLDEST * rate).max(OPENING_RATE));
        let quickest = if self.gait == Gait::Careful || !is_forecast { self.gate.rate } else { rate };
        self.gate.wait(now, 1.0 + calls_ahead * self.gate.rate / quickest)
    }

    pub fn lesson(&self) -> Option<SpacingLesson> {
        let (slack, burst, refusals) = (self.slack, self.careful_burst, self.probe.refusals());
        (self.gait == Gait::Careful).then_some(SpacingLesson { slack, burst, refusals })
    }

    pub fn adopt(&mut self, now: Time, taught: Option<SpacingLesson>, overrides: bool) {
        if let Some(taught) = taught.filter(|_| overrides || self.gait == Gait::Opening) {
            self.probe.restart(now, taught.refusals);
            (self.gait, self.slack, self.careful_burst) = (Gait::Careful, taught.slack, taught.burst);
            self.reshape(now);
        }
    }

    pub fn on_withdrawal(&mut self, now: Time) {
        self.gate.take(now, -1.0);
    }

    /// `calls` is more than one where each of ours stands for those of nodes that we cannot hear.
    pub fn on_admission(&mut self, now: Time, delay: f64, calls: f64) {
        self.gate.book(now, delay, calls);
        let is_bold = matches!(self.gait, Gait::Bold { .. });
        if !is_bold && self.rate.is_some() && self.probe.on_admission(now, self.gate.level(now) < 1.0) {
            (self.gait, self.slack) = (Gait::Bold { since: now }, (self.slack / 1.5).max(LEAST_SLACK));
            self.reshape(now);
        }
    }

    /// `drawn`: if the minute's bucket had room, the calls by which we were ahead of its refill.
    /// Returns whether this slowed the line.
    pub fn on_refusal(&mut self, now: Time, sent: Time, drawn: Option<f64>) -> bool {
        if !self.probe.on_refusal(now, sent) {
            return false;
        }
        let was_careful = std::mem::replace(&mut self.gait, Gait::Careful) == Gait::Careful;
        if was_careful && drawn.is_some() && self.careful_burst == 1.0 {
            self.slack = (3.0 * self.slack).min(0.5);
        }
        // A small lead is no proof of a bucket: a window of one second allows none on top of its rate.
        let lead =
            drawn.filter(|&drawn| !was_careful && drawn > 2.0 * self.rate.unwrap_or(f64::MAX).max(2.0));
        self.careful_burst = lead.map_or(1.0, |drawn| 0.7 * drawn);
        self.reshape(now);
        self.gate.set_level(now, 0.0);
        !was_careful
    }
}
