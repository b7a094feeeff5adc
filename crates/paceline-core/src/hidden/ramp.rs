//! A ramp limit on one kind of token: a minute's usage may be the recent peak plus one step.
//!
//! Usage is counted over a sliding minute, and a peak counts only once it is a minute old. That is
//! safe whether the API's minutes slide or not.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{RampFigures, RampSetting, Time};

/// Debits this close together share an entry, which bounds the window's length.
const GRAIN: f64 = 0.1;
/// Assumed: the vendor says only that the peak "decays after quiet periods".
const PEAK_MEMORY: f64 = 300.0;
/// A smaller figure is a misreading, and would stall the pool.
const LEAST_ALLOWANCE: f64 = 1_000.0;
/// The vendor changes steps and floors, so a learned ramp is not kept for ever.
const LEARNED_FOR: f64 = 3600.0;

#[derive(Debug, Default)]
struct Minute {
    entries: VecDeque<(Time, f64)>,
    total: f64,
}

impl Minute {
    fn push(&mut self, at: Time, amount: f64) {
        self.entries.push_back((at, amount));
        self.total += amount;
    }

    fn pop_if(&mut self, has_left: impl Fn(Time) -> bool) -> Option<(Time, f64)> {
        let entry = self.entries.pop_front_if(|(at, _)| has_left(*at))?;
        // Starting afresh keeps rounding errors from adding up.
        self.total = if self.entries.is_empty() { 0.0 } else { self.total - entry.1 };
        Some(entry)
    }
}

#[derive(Debug)]
struct Rule {
    floor: f64,
    step: f64,
    /// What a guessed step is multiplied by after each minute that it held us back in vain.
    growth: f64,
    grown: Time,
    peak: f64,
    peak_at: Time,
    /// Set once the allowance is seen to stop at the rate limit.
    top: f64,
    /// `None` for a configured ramp that has drawn no refusal.
    refused: Option<Time>,
}

impl Rule {
    fn allowance(&self) -> f64 {
        (self.peak + self.step).max(self.floor).min(self.top)
    }
}

/// Times are in seconds from the lesson's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RampLesson {
    floor: f64,
    step: f64,
    growth: f64,
    peak: f64,
    top: Option<f64>,
    refused_ago: Option<f64>,
    boundary_in: Option<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Ramp {
    current: Minute,
    previous: Minute,
    /// One of the API's minute boundaries, if it seems to have them.
    boundary: Option<Time>,
    /// A guess at the boundary has proved wrong.
    slides: bool,
    rule: Option<Rule>,
    is_configured: bool,
}

impl Ramp {
    pub fn new(now: Time, setting: Option<RampSetting>) -> Self {
        let rule = setting.map(|RampSetting { start, step }| Rule {
            floor: start.get() as f64,
            step: step.get() as f64,
            growth: 1.0,
            grown: now,
            peak: 0.0,
            peak_at: now,
            top: f64::INFINITY,
            refused: None,
        });
        Self { rule, is_configured: setting.is_some(), ..Self::default() }
    }

    /// Adds to what was used at `at`, unless that has left the window.
    pub fn record(&mut self, now: Time, at: Time, amount: f64) {
        self.advance(now);
        // Whoever configures a ramp wants no refusal, even from a window that slides in whole seconds.
        let at = if self.is_configured { at.after(1.0) } else { at };
        let minute = if leaves(self.boundary, at) > now { &mut self.current } else { &mut self.previous };
        let index = minute.entries.partition_point(|&(end, _)| end < at);
        match minute.entries.get_mut(index) {
            Some(entry) => entry.1 += amount,
            None => minute.entries.push_back((at.after(GRAIN), amount)),
        }
        minute.total += amount;
    }

    fn advance(&mut self, now: Time) {
        let boundary = self.boundary;
        while let Some((at, amount)) = self.current.pop_if(|at| leaves(boundary, at) <= now) {
            let left = leaves(boundary, at);
            while self.previous.pop_if(|at| leaves(boundary, at).after(60.0) <= left).is_some() {}
            self.previous.push(at, amount);
            let Some(rule) = &mut self.rule else { continue };
            if self.previous.total > rule.peak || left.since(rule.peak_at) > PEAK_MEMORY {
                (rule.peak, rule.peak_at) = (self.previous.total, left);
            }
        }
        while self.previous.pop_if(|at| leaves(boundary, at).after(60.0) <= now).is_some() {}
        if let Some(rule) = self.rule.as_mut().filter(|rule| now.since(rule.peak_at) > PEAK_MEMORY) {
            (rule.peak, rule.peak_at) = (self.previous.total.max(0.0), now);
        }
        let is_old = |rule: &mut Rule| rule.refused.is_some_and(|at| now.since(at) > LEARNED_FOR);
        self.rule.take_if(|rule| !self.is_configured && is_old(rule));
    }

    pub fn lesson(&self, now: Time) -> Option<RampLesson> {
        let &Rule { floor, step, growth, peak, top, refused, .. } = self.rule.as_ref()?;
        let (top, refused_ago) = (Some(top).filter(|top| top.is_finite()), refused.map(|at| now.since(at)));
        let boundary_in = self.boundary.map(|_| leaves(self.boundary, now).since(now));
        Some(RampLesson { floor, step, growth, peak, top, refused_ago, boundary_in })
    }

    pub fn adopt(&mut self, now: Time, taught: Option<RampLesson>, overrides: bool) {
        let Some(RampLesson { floor, step, growth, peak, top, refused_ago, boundary_in }) = taught else {
            return;
        };
        if overrides || self.rule.as_ref().is_none_or(|rule| self.is_configured && rule.peak < peak) {
            let (top, refused) = (top.unwrap_or(f64::INFINITY), refused_ago.map(|ago| now.before(ago)));
            self.rule = Some(Rule { floor, step, growth, grown: now, peak, peak_at: now, top, refused });
            self.boundary = boundary_in.map(|seconds| now.after(seconds));
        }
    }

    pub fn allowance(&self) -> Option<f64> {
        self.rule.as_ref().map(Rule::allowance)
    }

    /// Seconds until `wanted` fits. With `ahead` queued before it, a rough figure.
    pub fn wait(&mut self, now: Time, wanted: f64, ahead: f64, is_forecast: bool) -> f64 {
        if self.rule.is_some() {
            self.advance(now);
        }
        let Some(rule) = &mut self.rule else { return 0.0 };
        let allowance = rule.allowance();
        let excess = self.current.total + wanted.min(allowance) + ahead - allowance;
        let Some(&(oldest, _)) = self.current.entries.front().filter(|_| excess > 1e-6) else { return 0.0 };
        if !is_forecast && now.since(rule.grown) > 61.0 {
            (rule.step, rule.grown) = (rule.step * rule.growth, now);
        }
        // Whole minutes at an allowance that rises by a step in each.
        let minutes =
            ((allowance.powi(2) + 2.0 * rule.step * excess.min(ahead)).sqrt() - allowance) / rule.step;
        leaves(self.boundary, oldest).since(now) + 60.0 * minutes.floor()
    }

    /// A wait that ends before our sliding minute would is taken for a minute boundary, until a later
    /// one ends somewhere else.
    fn learn_window(&mut self, now: Time, reopens: Time, is_stated: bool) {
        let expected = self.current.entries.front().map(|&(oldest, _)| leaves(self.boundary, oldest));
        let is_early = expected.is_some_and(|expected| expected.since(reopens) > 2.5);
        if is_stated || (is_early && self.boundary.is_none() && !self.slides) {
            self.boundary = Some(reopens);
        } else if is_early && self.boundary.take().is_some() {
            self.slides = true;
            while let Some((at, amount)) = self.previous.entries.pop_back_if(|(at, _)| now.since(*at) < 60.0)
            {
                self.current.entries.push_front((at, amount));
                (self.current.total, self.previous.total) =
                    (self.current.total + amount, self.previous.total - amount);
            }
        }
    }

    /// Returns the allowance now held, if the refusal is news.
    pub fn on_refusal(&mut self, now: Time, refusal: &RampRefusal) -> Option<f64> {
        self.advance(now);
        let RampRefusal { figures, sent, retry_after, cost, limit } = *refusal;
        let last = self.rule.take();
        let is_news = last.as_ref().and_then(|last| last.refused).is_none_or(|refused| sent > refused);
        if let Some(reopens) = retry_after.filter(|_| is_news).map(|wait| now.after(wait)) {
            self.learn_window(now, reopens, figures.by_clock_minute);
        }
        // With nothing sent there is no successful level to hold, so a few calls a minute stand in.
        let used = if self.current.total > cost {
            self.current.total + cost / 2.0
        } else {
            (4.0 * cost).max(LEAST_ALLOWANCE)
        };
        let level = match (figures.allowance.map(|stated| (stated as f64).max(LEAST_ALLOWANCE)), &last) {
            // Refused again well under the stated figure: others spend part of it.
            (Some(stated), Some(_)) if is_news && used + cost < 0.8 * stated => used,
            (Some(stated), _) => stated,
            (None, _) => used,
        };
        let (step, growth) = match (figures.step, &last) {
            (Some(step @ 1..), _) => (step as f64, 1.0),
            (_, Some(last)) if !is_news => (last.step, last.growth),
            (_, Some(last)) if last.peak > 0.0 => ((level - last.peak).max(0.05 * level), 1.1),
            _ => (level, 2.0),
        };
        let peak = (level - step).max(0.0);
        if self.previous.total > peak {
            self.previous = Minute::default();
        }
        self.rule = Some(Rule {
            floor: last.map_or(level, |last| last.floor.min(level)),
            step: step.min(level),
            growth,
            grown: now,
            peak,
            peak_at: now,
            top: limit
                .filter(|limit| (0.95 * limit..=1.05 * limit).contains(&level))
                .unwrap_or(f64::INFINITY),
            refused: Some(now),
        });
        is_news.then_some(level)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RampRefusal {
    pub figures: RampFigures,
    pub sent: Time,
    pub retry_after: Option<f64>,
    /// Of the refused call.
    pub cost: f64,
    pub limit: Option<f64>,
}

/// When usage from `at` stops counting against the allowance.
fn leaves(boundary: Option<Time>, at: Time) -> Time {
    match boundary {
        Some(boundary) if at < boundary => boundary.min(at.after(60.0)),
        // `retry-after` is rounded up, so the real boundary comes up to a second before ours.
        Some(boundary) => boundary.after(60.0 * (((at.since(boundary) + 1.1) / 60.0).floor() + 1.0)),
        None => at.after(60.0),
    }
}
