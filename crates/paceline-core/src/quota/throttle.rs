//! The one answer to a refusal that the headers did not foretell: a bucket of our own, on probation.
//!
//! A refusal empties it and closes it until `retry-after`. Its rate is the figure that the refusal states, or
//! what passed between refusals, which for any bucket is its true refill. Its depth is what had been drawn when
//! the refusal came. It earns credit while it is closed, so a window that reopens is used at once.

use std::{collections::VecDeque, mem, time::Duration};

use super::{
    PROBE_AFTER, Stamp,
    bucket::Bucket,
    demand::{Demand, Room, Wait},
    history::{History, WINDOW},
    probation::{Probation, SHORTEST_HOLD},
};
use crate::{
    Cause, Dimension, Priority, Reason, Time,
    amounts::{Amounts, FadingSum, Rate},
    time::{MINUTE, SECOND},
};

/// The first pause after a refusal that asks for none. It doubles while nothing passes.
const FIRST_PAUSE: Duration = Duration::from_millis(600);
/// Eight probes a minute.
const LONGEST_PAUSE: Duration = Duration::from_millis(7_500);
/// No window is longer. A longer wait that no debt explains is taken a minute at a time, so it cannot last.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(61);
/// A longer wait than the deepest debt could explain says nothing about other calls.
const ABSURD_RETRY_AFTER: Duration = Duration::from_secs(900);
/// A pause that outlasts the refill of the refused call by this much was no bucket's. Waits are whole seconds.
const WINDOW_EVIDENCE: Duration = Duration::from_millis(2_500);
/// Calls arrive less evenly than they leave, which the shallowest limiters punish.
const JITTER_DISCOUNT: f64 = 0.992;
/// Timers fire late by up to this much, which must not slow the line.
const TIMER_TOLERANCE: Duration = Duration::from_millis(5);
const MARGIN: Duration = Duration::from_millis(300);
/// The part of the depth at a refusal that is used afterwards.
const SAFE_DEPTH: f64 = 0.9;
/// A budget with less than this share left, beside the call, may be empty for all that stale headers show.
const DRAINED: f64 = 0.2;
/// A rate within this factor of the API's figure is at that figure.
const NEAR: f64 = 1.05;
/// A stated budget that runs dry less often than this is left to its headers. A neighbour's burst draws one refusal
/// however slowly we send, and a lower rate would only leave it more.
const RARE: Duration = Duration::from_secs(4);
/// Between two moments at which a bucket is empty, no more than its refill passes. This leaves room for error.
const BEYOND_REFILL: f64 = 1.25;
/// So many refusals in a minute show that the highest rate which they allow is wrong.
const FREQUENT: usize = 6;
/// The part of the way to the lowest that each further one then goes.
const STEP_DOWN: f64 = 0.2;
/// Less than this part of what passed before is no error of measurement.
const CLEAR_FALL: f64 = 0.9;
/// After useless cuts, the rate starts again at this many times the most that passed. Pauses have lowered that.
const FRESH_START: f64 = 3.0;
/// The least of its rate that one refusal leaves. Too high a rate costs a refusal, and too low a one costs time.
const DEEPEST_CUT: f64 = 0.7;
/// The least of a stated limit that any number of refusals leave. A neighbour's bursts draw refusals however
/// slowly we send, and would otherwise cut the rate without end.
const LEAST_OF_FIGURE: f64 = 0.5;
/// A limiter that holds no more calls than this stores next to nothing, so a loosened rate that passed is real.
const SHALLOW_CALLS: f64 = 3.0;
/// The longest hold under the API's figure, where there may be much to gain.
const HOLD_UNDER_FIGURE: Duration = Duration::from_secs(15);
/// At that figure, only a rise in the limit could be gained.
const HOLD_AT_FIGURE: Duration = Duration::from_secs(45);
/// And where headers would show that, only a deeper burst.
const HOLD_WITH_HEADERS: Duration = Duration::from_secs(3_600);
/// How long one long pause is taken to show that the limiter counts by minutes.
const WINDOW_BELIEVED_FOR: Duration = Duration::from_secs(180);

/// What a refusal tells a throttle.
#[derive(Clone, Copy, Debug)]
pub(super) struct Signal {
    pub sent: Time,
    pub priority: Priority,
    pub cost: f64,
    pub retry_after: Option<Duration>,
    /// The limit per minute that the refusal or the headers state.
    pub figure: Option<f64>,
    /// The stated budget that it names, if headers show it.
    pub budget: Option<Room>,
    /// That budget is counted by the minute.
    pub is_window: bool,
    /// Headers state that budget's limit, and not only what remains.
    pub is_limit_stated: bool,
}

impl Signal {
    /// The stated budget, if that was low enough to be what refused.
    fn drained_budget(&self) -> Option<Room> {
        self.budget.filter(|room| room.level < 2.0 * self.cost + DRAINED * room.capacity)
    }
}

/// A moment at which the limiter was empty, and all that had passed by then.
#[derive(Clone, Copy, Debug)]
struct Mark {
    at: Time,
    passed: Amounts,
    /// All the time that the throttle had been closed for.
    paused: Duration,
}

/// The pause after a refusal. It is judged at its end, when the calls that left together have all come back.
#[derive(Debug)]
struct Pause {
    until: Time,
    signal: Signal,
}

#[derive(Debug)]
pub(super) struct Throttle {
    pub cause: Cause,
    pub dimension: Dimension,
    /// Before any loosening.
    rate: Rate,
    depth: f64,
    figure: Option<f64>,
    /// The level of the stated budget at the last refusal. Whatever a header shows above that is room.
    refused_level: Option<f64>,
    /// The stated budget knows better when calls may go on, or refusals come by chance.
    only_pauses: bool,
    /// What a minute allows, once a long pause has shown that the limiter counts by minutes.
    window: Option<f64>,
    window_seen: Time,
    bucket: Bucket,
    probation: Probation,
    passed: Amounts,
    paused: Duration,
    marks: VecDeque<Mark>,
    /// The most that has passed since refusals became frequent.
    best: Rate,
    /// What has certainly passed in a second. It fades, since the limit may have fallen.
    proven: FadingSum<120>,
    pause: Option<Pause>,
    /// When we heard of the first of the last refusals. Those of calls that had left by then are one signal.
    refused: Time,
    /// Refusals in a row with nothing passing between them.
    repeats: u32,
    /// The highest class that was refused. A higher one is not held on a lower one's evidence.
    priority: Priority,
    last_sent: Time,
}

impl Throttle {
    pub fn new(now: Time, cause: Cause, dimension: Dimension, rate: Rate, depth: f64) -> Self {
        Self {
            cause,
            dimension,
            rate,
            depth,
            figure: None,
            refused_level: None,
            only_pauses: false,
            window: None,
            window_seen: now,
            bucket: Bucket::full(now, depth, rate),
            probation: Probation::new(now, SHORTEST_HOLD),
            passed: Amounts::default(),
            paused: Duration::ZERO,
            marks: VecDeque::new(),
            best: Rate::default(),
            proven: FadingSum::default(),
            pause: None,
            refused: Time::default(),
            repeats: 0,
            priority: Priority::Normal,
            last_sent: now,
        }
    }

    pub fn after_refusal(
        now: Time,
        cause: Cause,
        dimension: Dimension,
        signal: Signal,
        history: &History,
    ) -> Self {
        // Too high a guess costs one more refusal, which measures the rate. Too low a one costs time.
        let began = history.between(now - MINUTE, now, dimension).next().map_or(now, |(at, _)| at);
        let spent = history.total(began, now, dimension).max(signal.cost).max(1.0);
        let guess = Rate::of(spent, now.since(began).max(SECOND));
        let mut throttle =
            Self::new(now, cause, dimension, signal.figure.map_or(guess, Rate::per_minute), 1.0);
        throttle.priority = signal.priority;
        throttle.close(now, signal, history);
        throttle
    }

    pub fn room(&self, now: Time) -> Room {
        let Bucket { capacity, rate, .. } = self.bucket;
        Room { level: self.bucket.level(now), capacity, rate, margin: rate.over(MARGIN) }
    }

    /// Per minute, as the API last stated it.
    pub fn figure(&self) -> Option<f64> {
        self.figure
    }

    /// Until the next refusal. What it has learned is kept, in case a limit is to blame after all.
    pub fn set_aside(&mut self) {
        self.only_pauses = true;
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.pause.is_none() && self.probation.has_expired(now)
    }

    /// The wait that a refusal has imposed, if that is not over.
    pub fn pause(&self, now: Time, priority: Priority) -> Wait {
        let pause = self.pause.as_ref().filter(|_| priority >= self.priority);
        pause.map_or(Wait::default(), |pause| {
            Wait::new(pause.until.since(now), self.cause, Reason::RetryAfter)
        })
    }

    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        if self.pause.is_some() || self.only_pauses || demand.sender.priority < self.priority {
            return self.pause(now, demand.sender.priority);
        }
        let mut room = self.room(now);
        room.capacity -= room.rate.over(TIMER_TOLERANCE).min(room.capacity / 2.0);
        let wait = Wait::new(demand.wait_for(self.dimension, room).duration, self.cause, Reason::Throttle);
        let probe_at = self.last_sent + PROBE_AFTER.max(self.probation.hold);
        wait.at_most(probe_at.since(now))
    }

    pub fn on_sent(&mut self, now: Time) {
        self.last_sent = now;
    }

    pub fn debit(&mut self, at: Time, amounts: Amounts) {
        self.passed += amounts;
        self.bucket.take(at, amounts.of(self.dimension));
    }

    /// Corrects the debit that was made at `stamp`.
    pub fn correct(&mut self, now: Time, stamp: Stamp, error: Amounts) {
        self.passed += error;
        match self.marks.back_mut() {
            // The limiter was empty after that debit, whatever its size.
            Some(mark) if stamp.at <= self.refused => mark.passed += error,
            _ => self.bucket.take(now, error.of(self.dimension)),
        }
    }

    /// No inference may outvote a header that shows room. `level` is what is left of that.
    pub fn on_header(&mut self, now: Time, sampled: Time, level: f64) {
        if let Some(refused_level) = self.refused_level.filter(|_| sampled > self.refused) {
            self.raise_to(now, level - refused_level);
        }
    }

    fn raise_to(&mut self, now: Time, level: f64) {
        if level > self.bucket.level(now) {
            self.bucket.capacity = self.bucket.capacity.max(level);
            self.bucket.set_level(now, level);
        }
    }

    /// The refused call has been refunded. Returns whether the refusal was a new signal.
    pub fn on_refusal(&mut self, now: Time, signal: Signal, history: &History) -> bool {
        let is_new = signal.sent > self.refused;
        let until = now + asked_wait(&signal);
        match &mut self.pause {
            Some(pause) => pause.until = pause.until.max(until),
            None if is_new => self.close(now, signal, history),
            None => {}
        }
        self.priority = self.priority.min(signal.priority);
        is_new
    }

    fn close(&mut self, now: Time, signal: Signal, history: &History) {
        self.marks.push_back(Mark { at: signal.sent, passed: self.passed, paused: self.paused });
        let is_rare = now.since(self.refused) > RARE;
        // Output is refused late, so its refusals are always rare. But a window has no rate to learn.
        let is_explained = if self.dimension.counts_output() { signal.is_window } else { is_rare };
        let is_paced = signal.is_limit_stated || self.dimension.counts_output();
        self.only_pauses = is_explained && is_paced && signal.drained_budget().is_some();
        self.refused = now;
        let backoff = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.repeats)).min(LONGEST_PAUSE);
        // A sliding window reopens as the oldest of its calls leaves it.
        let mut spent = history.between(now - WINDOW + FIRST_PAUSE, now, self.dimension);
        let slides =
            spent.find(|&(_, amount)| amount > 0.5).map_or(backoff, |(at, _)| (at + WINDOW).since(now));
        let until = now + asked_wait(&signal).max(backoff.min(slides));
        self.refused_level = signal.drained_budget().map(|room| {
            let refill = room.rate.over(signal.retry_after.unwrap_or(SECOND));
            // Output may be in debt by any amount. Any other wait beyond the call's own cost is a window's.
            let most = if self.dimension.counts_output() {
                room.capacity * SAFE_DEPTH - room.level
            } else {
                signal.cost
            };
            let shortfall = refill.min(most);
            (room.level + shortfall - signal.cost).max(0.0)
        });
        self.pause = Some(Pause { until, signal });
    }

    /// Returns whether a pause has ended with new figures.
    pub fn advance(&mut self, now: Time, history: &History) -> bool {
        if let Some(pause) = self.pause.take_if(|pause| pause.until <= now) {
            return self.reopen(&pause, history);
        }
        if self.pause.is_none() {
            let since = self.probation.advanced;
            let filling = self.bucket.wait(since, self.bucket.capacity);
            // Refill that runs over is in no measure of what passed.
            if now.since(since) > filling + self.bucket.rate.time_for(self.bucket.capacity).max(SECOND) {
                self.marks.clear();
            }
            if !filling.is_zero() || self.marks.is_empty() {
                self.probation.advance(now, filling);
            }
            let factor = self.probation.factor();
            let depth = self.depth + (self.rate * (factor - 1.0)).over(SECOND);
            self.bucket.reshape(now, depth.max(self.bucket.level(now)), self.rate * factor);
            if let Some(allowance) = self.window {
                self.raise_to(now, allowance - history.total(now - WINDOW, now, self.dimension));
            }
        }
        false
    }

    fn reopen(&mut self, pause: &Pause, history: &History) -> bool {
        let Pause { until, signal } = *pause;
        let is_news = match self.marks.make_contiguous() {
            [.., before, last] => last.passed.requests - before.passed.requests > 0.5,
            _ => true,
        };
        if !is_news {
            self.marks.pop_back();
        }
        self.repeats = if is_news { 0 } else { self.repeats + 1 };
        let Some(&mark) = self.marks.back() else { return false };
        let mut hold = self.probation.hold;
        // The last minute may have had parts of two windows.
        let last_minute = history.total(mark.at - WINDOW - SECOND, self.refused, self.dimension);
        let last_minute = last_minute.min(signal.figure.unwrap_or(f64::MAX));
        if is_news {
            let fastest = signal.figure.map_or(self.rate, Rate::per_minute);
            let mut drawn = SAFE_DEPTH * history.drawn(self.refused, self.dimension, fastest);
            if self.probation.is_loosening() {
                drawn = drawn.max(self.depth);
            }
            hold = self.learn_rate(&signal);
            self.depth =
                signal.budget.zip(self.refused_level).map_or(drawn, |(room, level)| room.capacity - level);
            self.depth = self.depth.max(1.0 + self.rate.over(TIMER_TOLERANCE));
            let is_believed = until.since(self.window_seen) < WINDOW_BELIEVED_FOR;
            self.window = self.window.filter(|_| is_believed).and(Some(last_minute));
        }
        self.paused += until.since(self.refused);
        // The API has said that the refused call fits now. What else the pause has earned is left as a margin.
        let mut level = signal.cost + self.rate.over(MARGIN);
        // Under a hidden limit on output, a long pause goes on a debt. Replies in progress add to it meanwhile.
        if self.dimension.counts_output() && signal.budget.is_some() {
            level -= (self.passed - mark.passed).output;
        } else if until.since(mark.at) > self.rate.time_for(signal.cost) + WINDOW_EVIDENCE {
            self.depth = self.depth.max(last_minute);
            self.window = Some(last_minute);
            self.window_seen = until;
            level = self.depth;
            hold = SHORTEST_HOLD;
        }
        self.bucket = Bucket::full(until, self.depth, self.rate);
        self.bucket.set_level(until, level);
        self.probation = Probation::new(until, hold);
        self.last_sent = until;
        is_news
    }

    /// Returns the next hold.
    fn learn_rate(&mut self, signal: &Signal) -> Duration {
        let figure = signal.figure.map(|figure| Rate::per_minute(figure) * JITTER_DISCOUNT);
        if let Some(figure) = figure.filter(|_| signal.figure != self.figure) {
            self.figure = signal.figure;
            self.rate = figure;
            return SHORTEST_HOLD;
        }
        while self.marks.get(1).is_some_and(|second| self.refused.since(second.at) > MINUTE) {
            self.marks.pop_front();
        }
        if self.paused.is_zero() {
            return SHORTEST_HOLD;
        }
        if let Some(measured) = self.measure(signal.cost) {
            self.rate =
                self.undo_useless_cuts(measured).unwrap_or_else(|| self.next_rate(measured, signal.cost));
            self.keep_what_is_proven(measured.0);
            self.rate =
                figure.map_or(self.rate, |figure| self.rate.min(figure).max(figure * LEAST_OF_FIGURE));
            // One of the refusals was a stray, so they confirm nothing. Only output runs on into debt.
            if !self.dimension.counts_output()
                && figure.is_some_and(|figure| measured.0 > figure * BEYOND_REFILL)
            {
                return SHORTEST_HOLD;
            }
        }
        let is_at_figure = self.cause != Cause::Ramp
            && signal.figure.is_some_and(|figure| self.rate * NEAR > Rate::per_minute(figure));
        // With no limit in them, headers that count down from a few seconds' worth would not show a rise.
        let shows_minute = |(room, figure): (Room, f64)| 2.0 * room.capacity > figure;
        let shows_rise =
            signal.budget.zip(signal.figure).is_some_and(|it| signal.is_limit_stated || shows_minute(it));
        match (is_at_figure, shows_rise) {
            (true, true) => HOLD_WITH_HEADERS,
            (true, false) => self.probation.next_hold(false, HOLD_AT_FIGURE),
            (false, _) => self.probation.next_hold(false, HOLD_UNDER_FIGURE),
        }
    }

    /// A bucket lets as much pass at any rate that it refuses. If less has passed with each cut and refusals go on,
    /// they come whatever we send, as a neighbour's bursts or a flaky gateway's do.
    fn undo_useless_cuts(&mut self, (least, most): (Rate, Rate)) -> Option<Rate> {
        if self.marks.len() <= FREQUENT {
            self.best = Rate::default();
            return None;
        }
        self.best = self.best.max(least);
        if most > self.best * CLEAR_FALL {
            return None;
        }
        self.marks.drain(..self.marks.len() - 1);
        Some(mem::take(&mut self.best) * FRESH_START)
    }

    /// Each pause lowers what is measured, so refusals that come by the clock would cut the rate without end.
    fn keep_what_is_proven(&mut self, least: Rate) {
        // Output is refused late, after more has passed than the refill.
        if !self.dimension.counts_output() {
            self.proven.raise_to(self.refused, least.over(SECOND));
            self.rate = self.rate.max(Rate::per_second(self.proven.get(self.refused)));
        }
    }

    fn next_rate(&self, (least, most): (Rate, Rate), cost: f64) -> Rate {
        let rate = self.rate;
        match self.probation.is_loosening() {
            true if self.is_shallow(cost) => least.max(rate * self.probation.factor().min(2.0).sqrt()),
            true => least.max(rate),
            false => {
                let step = if self.marks.len() > FREQUENT { STEP_DOWN } else { 0.0 };
                let lower = (rate * JITTER_DISCOUNT).min(rate - (rate - least) * step);
                lower.min(most).max(rate * DEEPEST_CUT)
            }
        }
    }

    pub fn is_shallow(&self, cost: f64) -> bool {
        self.depth <= (SHALLOW_CALLS * cost).max(self.rate.over(2 * SECOND))
    }

    /// The least and the most that the refill can have been between the first mark and the last.
    fn measure(&self, cost: f64) -> Option<(Rate, Rate)> {
        let (first, last) = self.marks.front().zip(self.marks.back()).filter(|_| self.marks.len() > 1)?;
        let passed = (last.passed - first.passed).of(self.dimension);
        let span = last.at.since(first.at);
        // The limiter may have held a call more or less at either mark, and a shallow one ran over in our pauses.
        let paused = (last.paused - first.paused).min(SECOND * (self.marks.len() as u32 - 1));
        let spilled = if self.is_shallow(cost) { paused.min(span * 3 / 4) } else { Duration::ZERO };
        Some((Rate::of(passed - cost, span), Rate::of((passed + cost).max(1.0), span - spilled)))
    }
}

fn asked_wait(signal: &Signal) -> Duration {
    let asked = signal.retry_after.filter(|&asked| asked < ABSURD_RETRY_AFTER);
    let is_in_debt = signal.budget.is_some_and(|room| room.level < 0.0);
    asked.unwrap_or_default().min(if is_in_debt { ABSURD_RETRY_AFTER } else { LONGEST_RETRY_AFTER })
}
