//! Use of the budgets over time. The step doubles as needed, so the length stays bounded.

use std::collections::VecDeque;

use super::{Step, Timeline};

const FIRST_STEP_MS: u64 = 1_000;
const MOST_STEPS: usize = 4_096;
const MOST_STEPS_SHOWN: usize = 240;
const SHORTEST_STEP_SHOWN_MS: u64 = 2_000;

/// Above this the bucket may have been running over.
const NEARLY_FULL: f64 = 0.95;
/// In minutes of quota. Less could be rounding, or headers that came late.
const LEAST_MISSING: f64 = 0.07;
/// In minutes.
const RECENT_USE_MEMORY: f64 = 2.0 / 60.0;
const LONGEST_TELLING_STEP_MS: u64 = 4_000;

/// Arrays are for requests, input and output.
#[derive(Clone, Debug, Default)]
pub(super) struct Slot {
    pub used: [f64; 3],
    pub limit: [Option<f64>; 3],
    pub headroom: [Option<f64>; 3],
    pub attempts: u64,
    pub refusals: u64,
    pub waited: f64,
}

impl Slot {
    pub fn merge(&mut self, other: &Slot) {
        for budget in 0..3 {
            self.used[budget] += other.used[budget];
            self.limit[budget] = other.limit[budget].or(self.limit[budget]);
            self.headroom[budget] =
                self.headroom[budget].into_iter().chain(other.headroom[budget]).reduce(f64::min);
        }
        self.attempts += other.attempts;
        self.refusals += other.refusals;
        self.waited += other.waited;
    }
}

#[derive(Clone, Debug)]
pub(super) struct Slots {
    step_ms: u64,
    /// The first slot's start, in steps since 1970.
    first: u64,
    slots: VecDeque<Slot>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { step_ms: FIRST_STEP_MS, first: 0, slots: VecDeque::new() }
    }
}

impl Slots {
    pub fn add(&mut self, at_ms: u64, slot: &Slot) {
        if self.slots.is_empty() {
            self.first = at_ms / self.step_ms;
        }
        let span = |slots: &Self| {
            let at = at_ms / slots.step_ms;
            (at + 1).max(slots.first + slots.slots.len() as u64) - at.min(slots.first)
        };
        while span(self) > MOST_STEPS as u64 {
            self.coarsen();
        }
        while at_ms / self.step_ms < self.first {
            self.slots.push_front(Slot::default());
            self.first -= 1;
        }
        let index = (at_ms / self.step_ms - self.first) as usize;
        self.slots.resize(self.slots.len().max(index + 1), Slot::default());
        self.slots[index].merge(slot);
    }

    fn coarsen(&mut self) {
        let fine = std::mem::take(&mut self.slots);
        let step_ms = self.step_ms;
        let first = self.first;
        self.step_ms *= 2;
        (first..).zip(&fine).for_each(|(step, slot)| self.add(step * step_ms, slot));
    }

    /// The most that was used of a budget in any minute, or per minute of a longer step.
    pub fn peak_per_minute(&self, budget: usize) -> f64 {
        let width = (60_000 / self.step_ms).max(1) as usize;
        let mut sum = 0.0;
        let mut peak = 0f64;
        for (index, slot) in self.slots.iter().enumerate() {
            sum += slot.used[budget]
                - index.checked_sub(width).map_or(0.0, |left| self.slots[left].used[budget]);
            peak = peak.max(sum);
        }
        peak * 60_000.0 / (width as u64 * self.step_ms) as f64
    }

    /// How low our own use alone must have drawn a budget.
    pub fn lowest_implied_headroom(&self, budget: usize) -> f64 {
        let mut level = 1f64;
        let mut lowest = 1f64;
        let mut limit = None;
        for slot in &self.slots {
            limit = slot.limit[budget].or(limit);
            level = (level + self.step_ms as f64 / 60_000.0
                - limit.map_or(0.0, |limit| slot.used[budget] / limit))
            .min(1.0);
            lowest = lowest.min(level);
        }
        lowest.max(0.0)
    }

    pub fn used_in_minute_before(&self, budget: usize, end_ms: u64) -> f64 {
        let steps = end_ms.saturating_sub(60_000) / self.step_ms..=end_ms / self.step_ms;
        let slots = (self.first..).zip(&self.slots).filter(|(step, _)| steps.contains(step));
        slots.map(|(_, slot)| slot.used[budget]).sum::<f64>() * (60_000.0 / self.step_ms as f64).min(1.0)
    }

    /// The share of a budget's refill that went neither to our calls nor into the bucket, over the
    /// times when that was not full. `None` if those were too short, or the steps are too long to tell.
    pub fn unaccounted_share(&self, budget: usize) -> Option<f64> {
        let step = self.step_ms as f64 / 60_000.0;
        // In minutes of quota. `expected` is the level if nobody else had spent any since the last reading.
        let mut missing = 0.0;
        let mut watched = 0.0;
        let mut expected = None::<f64>;
        let mut since = 0.0;
        let mut limit = None;
        let mut recent_use = 0f64;
        for slot in &self.slots {
            let is_same_limit = slot.limit[budget].is_none_or(|stated| limit.replace(stated) == Some(stated));
            expected =
                expected.map(|level| level + step).filter(|&level| level < NEARLY_FULL && is_same_limit);
            expected = expected.zip(limit).map(|(level, limit)| level - slot.used[budget] / limit);
            since += step;
            // While we drain the bucket fast, a header that comes late would pass for a neighbour.
            recent_use = recent_use * (-step / RECENT_USE_MEMORY).exp()
                + limit.map_or(0.0, |limit| slot.used[budget] / limit);
            if let Some(stated) = slot.headroom[budget] {
                if let Some(expected) = expected {
                    missing = missing + expected - stated;
                    watched += since;
                }
                expected = Some(stated)
                    .filter(|_| expected.is_some() || recent_use < 2.0 * RECENT_USE_MEMORY + step);
                since = 0.0;
            }
        }
        let share = if missing > LEAST_MISSING { missing / watched } else { 0.0 };
        (watched > 1.0 / 6.0 && self.step_ms <= LONGEST_TELLING_STEP_MS).then_some(share)
    }

    pub fn report(&self) -> Timeline {
        let mut shown = self.clone();
        while shown.slots.len() > MOST_STEPS_SHOWN || shown.step_ms < SHORTEST_STEP_SHOWN_MS {
            shown.coarsen();
        }
        let minutes = shown.step_ms as f64 / 60_000.0;
        let mut limits = [None; 3];
        let step = |slot: &Slot| {
            limits = std::array::from_fn(|budget| slot.limit[budget].or(limits[budget]));
            Step {
                used: std::array::from_fn(|budget| Some(slot.used[budget] / (limits[budget]? * minutes))),
                headroom: slot.headroom,
                attempts: slot.attempts,
                refusals: slot.refusals,
                mean_wait_seconds: slot.waited / slot.attempts.max(1) as f64,
            }
        };
        Timeline {
            start_ms: shown.first * shown.step_ms,
            step_ms: shown.step_ms,
            steps: shown.slots.iter().map(step).collect(),
        }
    }
}
