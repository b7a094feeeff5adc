//! A ramp limit: a minute may use the recent peak plus a step, and never less than a floor.
//!
//! Time is cut into slots: a calendar window is one slot of a minute, a sliding window sixty of a second.
//! A window counts towards the peak only once it lies wholly before the current one, which is what holds
//! the climb to one step a minute. A ramp that refills keeps the calendar's slots to find its peak, and
//! admits by a level of its own.

use std::{collections::VecDeque, time::Duration};

use crate::{
    budget::TOLERANCE,
    settings::{RampWindow, Settings},
};

#[derive(Clone, Debug)]
pub(crate) struct Ramp {
    floor: f64,
    step: f64,
    memory_seconds: f64,
    half_life_seconds: f64,
    slot: Duration,
    slot_began: Duration,
    /// `total` as each slot of the previous window and the current one began.
    marks: VecDeque<f64>,
    at: Duration,
    total: f64,
    drain_per_second: f64,
    peak: f64,
    peak_at: Duration,
    /// What a ramp that refills lacks of its full allowance.
    unrefilled: Option<f64>,
}

impl Ramp {
    pub fn new(now: Duration, floor: u64, step: u64, settings: &Settings) -> Self {
        let slot_seconds = match settings.ramp_window {
            RampWindow::Calendar | RampWindow::Bucket => 60,
            RampWindow::Sliding => 1,
        };
        Self {
            floor: floor as f64,
            step: step as f64,
            memory_seconds: settings.ramp_memory_seconds,
            half_life_seconds: settings.ramp_half_life_seconds,
            slot: Duration::from_secs(slot_seconds),
            slot_began: Duration::from_secs(now.as_secs() / slot_seconds * slot_seconds),
            marks: vec![0.0; 120 / slot_seconds as usize].into(),
            at: now,
            total: 0.0,
            drain_per_second: 0.0,
            peak: 0.0,
            peak_at: Duration::ZERO,
            unrefilled: (settings.ramp_window == RampWindow::Bucket).then_some(0.0),
        }
    }

    pub fn advance(&mut self, now: Duration) {
        while self.slot_began + self.slot <= now {
            self.begin_next_slot();
        }
        self.drain_until(now);
    }

    pub fn charge(&mut self, amount: f64) {
        self.total += amount;
        self.unrefilled = self.unrefilled.map(|unrefilled| unrefilled + amount);
    }

    pub fn add_drain(&mut self, per_second: f64) {
        self.drain_per_second += per_second;
    }

    /// The allowance now, and a step later.
    pub fn figures(&self, limit: u64) -> (u64, u64) {
        let allowance = self.allowance();
        ((allowance as u64).min(limit), ((allowance + self.step) as u64).min(limit))
    }

    /// Seconds until `need` fits if nothing more is used, if it does not fit now.
    pub fn wait_for(&self, need: f64, limit: u64) -> Option<f64> {
        if self.admits(need, limit) {
            return None;
        }
        let mut future = Self { drain_per_second: 0.0, ..self.clone() };
        while !future.admits(need, limit) {
            let next_slot = future.slot_began + future.slot;
            if let Some(refilled) = future.refilled_at(need).filter(|&refilled| refilled < next_slot) {
                return Some((refilled - self.at).as_secs_f64());
            }
            future.begin_next_slot();
        }
        Some((future.at - self.at).as_secs_f64())
    }

    /// When a ramp that refills will hold `need`, at its present allowance.
    fn refilled_at(&self, need: f64) -> Option<Duration> {
        let allowance = self.allowance();
        let shortfall = self.unrefilled? + need.min(allowance) - allowance;
        Some(self.at + Duration::try_from_secs_f64(60.0 * shortfall / allowance).ok()?)
    }

    fn admits(&self, need: f64, limit: u64) -> bool {
        let used = self.unrefilled.unwrap_or(self.total - self.total_before_window());
        let allowance = self.allowance();
        // An unused window takes any one call, or a call larger than the floor could never run.
        used <= TOLERANCE || used + need <= allowance + TOLERANCE || allowance >= limit as f64
    }

    fn allowance(&self) -> f64 {
        (self.remembered_peak() + self.step).max(self.floor)
    }

    fn remembered_peak(&self) -> f64 {
        let overdue = (self.slot_began - self.peak_at).as_secs_f64() - self.memory_seconds;
        self.peak * (-overdue.max(0.0) / self.half_life_seconds).exp2()
    }

    fn total_before_window(&self) -> f64 {
        self.marks[self.marks.len() / 2]
    }

    fn begin_next_slot(&mut self) {
        self.slot_began += self.slot;
        self.drain_until(self.slot_began);
        self.marks.pop_front();
        self.marks.push_back(self.total);
        let mut previous_window = self.total_before_window() - self.marks[0];
        if self.unrefilled.is_some() {
            // A full bucket and its refill are two allowances, which must not earn more than one step.
            previous_window = previous_window.min(self.allowance());
        }
        if previous_window >= self.remembered_peak() {
            self.peak = previous_window;
            self.peak_at = self.slot_began;
        }
    }

    fn drain_until(&mut self, now: Duration) {
        let seconds = (now - self.at).as_secs_f64();
        self.total += self.drain_per_second * seconds;
        if let Some(unrefilled) = self.unrefilled {
            let gain = (self.allowance() / 60.0 - self.drain_per_second) * seconds;
            self.unrefilled = Some((unrefilled - gain).max(0.0));
        }
        self.at = now;
    }
}
