//! The course of a probe: a baseline, then each factor raised in steps until something stops it.

use std::time::Duration;

use anyhow::{Result, bail};
use paceline_core::Cause;
use serde::Serialize;
use tokio::time::sleep;

use super::{
    call::{Call, Fate, Transport},
    ceilings::{Factor, Profile, SAFE_SHARE, request_limit},
    limits::{self, Limit, peak_in_flight},
    sample::Shape,
    sender::{Load, Sender},
};

const BASELINE_CALLS: usize = 4;
const BASELINE_TRIES: usize = 10;
const MOST_STEPS: usize = 10;
/// A budget is thin with this share left, and rested with the next.
pub const THIN: f64 = 0.25;
const RESTED: f64 = 0.6;
const LONGEST_REST: f64 = 60.0;
/// The rate goes up to this many times what the stated limits sustain, to drain a bucket within a minute.
const OVERDRIVE: f64 = 4.0;
/// The share of its ceiling at which the rate is then held.
const HELD_SHARE: f64 = 0.95;
/// Calls a minute that a gateway lets through whatever the request limit, less a margin.
const OPEN_RATE: f64 = 540.0;
/// The fastest rate at which sizes are raised.
const SIZE_RATE: f64 = 60.0;
/// The highest setting of each factor.
const TOPS: [f64; 4] = [f64::MAX, 256.0, 100_000.0, 2_048.0];
/// One held or failed call may be chance.
const HELD_CALLS: usize = 3;
const FAILURES_IN_A_ROW: usize = 5;

pub struct Plan {
    pub factors: Vec<Factor>,
    pub token_cap: u64,
    pub step_seconds: f64,
}

/// Why a factor was raised no further.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "by", content = "limit", rename_all = "snake_case")]
pub enum Ending {
    /// Little of the budget was left.
    Thin(Cause),
    /// The load took nearly all that the budget gains in a minute.
    Refill(Cause),
    Refusal(Cause),
    Gateway(Cause),
    TokenCap,
    LastStep,
    /// The calls did not become as large or as many as the step asked.
    NoGrowth,
    Errors,
    Interruption,
}

#[derive(Clone, Copy)]
pub struct Step {
    /// `None` for the baseline.
    pub factor: Option<Factor>,
    pub setting: f64,
    /// The rate at which its calls start, unless they wait for each other.
    pub per_minute: f64,
}

pub struct ProbeRun<'a, T> {
    pub plan: &'a Plan,
    pub sender: Sender<'a, T>,
    pub steps: Vec<Step>,
    /// With the rate at which each factor's calls were started, if that was fixed.
    pub endings: Vec<(Factor, f64, Ending)>,
    /// Told what is about to happen.
    pub progress: fn(&str),
}

impl<'a, T: Transport> ProbeRun<'a, T> {
    pub fn new(plan: &'a Plan, sender: Sender<'a, T>, progress: fn(&str)) -> Self {
        Self { plan, sender, steps: Vec::new(), endings: Vec::new(), progress }
    }

    /// What it has found stays if the future is dropped.
    pub async fn run(&mut self) -> Result<()> {
        self.baseline().await?;
        for (index, &factor) in self.plan.factors.iter().enumerate() {
            // The rate names the first limit, so it gets most. What one factor leaves goes to the next.
            let weight = if factor == Factor::Rate { 6 } else { 1 };
            let later = self.plan.factors.len() - index - 1;
            let left = self.plan.token_cap.saturating_sub(self.sender.spent);
            let cap = self.plan.token_cap - left + left / (weight + later as u64) * weight;
            let first_call = self.sender.calls.len();
            let mut ending = self.raise(factor, cap).await;
            self.sender.wait_for_calls().await;
            if factor == Factor::Rate {
                // What was still in flight may have been refused.
                let late = stopped_by(&self.sender.calls[first_call..], &[]);
                ending = late.filter(|it| matches!(it, Ending::Refusal(_))).unwrap_or(ending);
                ending = self.hold(first_call, ending, cap).await;
            }
            if let Some(last) = self.endings.last_mut() {
                last.2 = ending;
            }
            if matches!(ending, Ending::Refusal(cause) if is_lasting(cause)) {
                break;
            }
        }
        Ok(())
    }

    async fn baseline(&mut self) -> Result<()> {
        (self.progress)("baseline: one call at a time");
        self.steps.push(Step { factor: None, setting: 1.0, per_minute: OPEN_RATE });
        let load = Load { calls: 1, per_minute: OPEN_RATE, most_in_flight: 1, shape: Shape::default() };
        let mut served = 0;
        for _ in 0..BASELINE_TRIES {
            if !self.sender.send(0, load, self.plan.token_cap, |_| false).await {
                break;
            }
            self.sender.wait_for_calls().await;
            let calls = &self.sender.calls;
            let last = &calls[calls.len() - 1];
            served += usize::from(last.is_served());
            let is_hopeless = last.fate == Fate::Rejected
                || last.refusal().is_some_and(|it| is_lasting(it.cause) || it.cause == Cause::Oversize);
            let is_thin = thinnest(&limits::find(calls), last).is_some_and(|(_, left)| left < RESTED);
            if is_hopeless || served == BASELINE_CALLS || (served >= 2 && is_thin) {
                break;
            }
            if !last.is_served() {
                self.pause(last.retry_after().unwrap_or(0.0).max(0.5), "for the next try").await;
            }
        }
        let calls = &self.sender.calls;
        let Some(longest) = calls.iter().filter(|call| call.is_served()).map(|call| call.tokens.output).max()
        else {
            let status =
                calls.last().and_then(|call| call.status).map(|status| format!(" (status {status})"));
            let message =
                calls.last().and_then(|call| call.message.as_deref()).unwrap_or("no reason was given");
            bail!("the sample was not served{}: {message}", status.unwrap_or_default());
        };
        self.sender.sample.trim_max_tokens(longest);
        Ok(())
    }

    async fn raise(&mut self, factor: Factor, cap: u64) -> Ending {
        let limits = limits::find(&self.sender.calls);
        let sample = Profile::of_sample(&self.sender.calls);
        let sustained = sample.first_limit(Factor::Rate, 0.0, &limits).map(|(_, rate)| rate);
        let within_requests = request_limit(&limits).map_or(OPEN_RATE, |limit| 0.95 * limit);
        let per_minute = match factor {
            Factor::Rate | Factor::Concurrency => within_requests,
            _ => sustained.map_or(SIZE_RATE, |rate| (rate / 2.0).clamp(1.0, SIZE_RATE).floor()),
        };
        self.endings.push((factor, per_minute, Ending::Interruption));
        if self.sender.spent.saturating_add(self.sender.sample.call(0, Shape::default()).1) > cap {
            return Ending::TokenCap;
        }
        self.rest(factor, &limits).await;

        let first = sample.first_limit(factor, per_minute, &limits);
        let ceiling = first.map_or(f64::MAX, |(_, ceiling)| ceiling);
        let (start, growth, top) = match factor {
            Factor::Rate => {
                let top = (OVERDRIVE * ceiling).min(within_requests.max(OPEN_RATE));
                (sustained.map_or(top / 4.0, |rate| rate / 2.0).max(60.0 / self.plan.step_seconds), 2.0, top)
            }
            Factor::Concurrency => (2.0, 2.0, ceiling.ceil()),
            Factor::Input => (4.0 * sample.input_tokens.max(64.0), 4.0, ceiling),
            Factor::Output => (2.0 * sample.output_tokens.max(32.0), 2.0, ceiling),
        };
        let top = top.min(TOPS[factor as usize]).max(1.0);
        let first_step = self.steps.len();
        let first_call = self.sender.calls.len();
        let mut setting = start.min(top).round();
        let mut reached = 0.0;
        let mut tokens_a_byte = 1.0;
        for step in first_step..first_step + MOST_STEPS {
            // Until a reply has counted the filler, each of its bytes is taken for a token.
            let is_guess = factor == Factor::Input && step == first_step;
            let at_most = if is_guess { "at most " } else { "" };
            (self.progress)(&format!("{}: {at_most}{setting} {}", factor.name(), factor.unit()));
            let filler = ((setting - sample.input_tokens).max(1.0) / tokens_a_byte) as u64;
            let load = self.load(factor, setting, per_minute, filler);
            self.steps.push(Step { factor: Some(factor), setting, per_minute: load.per_minute });
            let stop = |calls: &[Call]| stopped_by(&calls[first_call..], &limits);
            let is_within_cap = self.sender.send(step, load, cap, |calls| stop(calls).is_some()).await;
            // A pause between rates would let the buckets refill.
            if factor != Factor::Rate {
                self.sender.wait_for_calls().await;
            }
            if let Some(ending) = stop(&self.sender.calls).or((!is_within_cap).then_some(Ending::TokenCap)) {
                return ending;
            }
            let calls = || self.sender.calls.iter().filter(|call| call.step == step);
            let mean = Profile::of(calls());
            let before = reached;
            reached = [setting, peak_in_flight(calls(), 0.0) as f64, mean.input_tokens, mean.output_tokens]
                [factor as usize];
            // The rate goes on at its top, since a ramp shows only once a minute's worth has been sent.
            if factor != Factor::Rate {
                if reached >= SAFE_SHARE * ceiling || (setting >= top.round() && !is_guess) {
                    break;
                } else if reached < (setting / 2.0).max(1.1 * before) && factor != Factor::Input {
                    return Ending::NoGrowth;
                }
            }
            if factor == Factor::Input && reached > sample.input_tokens {
                tokens_a_byte = ((reached - sample.input_tokens) / filler.max(1) as f64).clamp(0.1, 1.0);
            }
            setting = (setting * growth).min(top).round();
        }
        first
            .filter(|_| reached >= SAFE_SHARE * ceiling)
            .map_or(Ending::LastStep, |(it, _)| Ending::Refill(it.name))
    }

    /// A burst limit or a cap on concurrency stops the rate within seconds, but a lower ramp shows only
    /// after a minute's worth of calls. So the rate that seems to last is kept up for the rest of that.
    async fn hold(&mut self, first_call: usize, ending: Ending, cap: u64) -> Ending {
        let met = match ending {
            Ending::Refusal(Cause::Ramp) | Ending::TokenCap | Ending::Errors => return ending,
            Ending::Refusal(cause) if is_lasting(cause) => return ending,
            Ending::Refusal(cause) | Ending::Gateway(cause) => Some(cause),
            _ => None,
        };
        let all = &self.sender.calls;
        let calls = &self.sender.calls[first_call..];
        let limits = limits::find(all);
        let ceiling = Profile::of_sample(all).first_limit(Factor::Rate, 0.0, &limits).map(|(_, rate)| rate);
        if met.is_some_and(|cause| cause != Cause::Concurrency && limits.iter().all(|it| it.name != cause)) {
            return ending;
        }
        let in_flight =
            limits.iter().find(|limit| limit.name == Cause::Concurrency).map(|it| it.value as usize);
        let open_rate = if in_flight.is_none() && met == Some(Cause::Concurrency) {
            let peak = peak_in_flight(calls.iter(), 0.0) as f64;
            OPEN_RATE.min(60.0 * peak / Profile::of_sample(all).seconds)
        } else {
            request_limit(&limits).unwrap_or(OPEN_RATE)
        };
        let per_minute = (HELD_SHARE * ceiling.unwrap_or(f64::MAX).min(open_rate)).floor().max(1.0);
        let now = self.sender.now();
        let began = calls.iter().map(|call| call.sent).fold(now, f64::min);
        let told = calls.iter().filter_map(|call| Some(call.ended + call.retry_after()?)).fold(now, f64::max);
        let missing = per_minute - calls.iter().filter(|call| call.is_served()).count() as f64;
        let count = missing.min((began + self.rate_seconds() - told) * per_minute / 60.0);
        if count < 1.0 {
            return ending;
        }
        self.pause(told - now, "for the budgets to refill").await;
        (self.progress)(&format!("rate: holding {per_minute} calls a minute"));
        self.steps.push(Step { factor: Some(Factor::Rate), setting: per_minute, per_minute });
        let most_in_flight = in_flight.unwrap_or(usize::MAX);
        let load = Load { calls: count as usize, per_minute, most_in_flight, shape: Shape::default() };
        let step = self.steps.len() - 1;
        let news = |calls: &[Call]| {
            let causes =
                calls.iter().filter(|call| call.step == step).filter_map(Call::refusal).map(|it| it.cause);
            causes.into_iter().find(|&cause| Some(cause) != met)
        };
        let is_enough = |calls: &[Call]| {
            let unserved = calls.iter().filter(|call| call.step == step && !call.is_served()).count();
            news(calls).is_some() || unserved > HELD_CALLS.max(load.calls / 5)
        };
        self.sender.send(step, load, cap, is_enough).await;
        self.sender.wait_for_calls().await;
        news(&self.sender.calls).map_or(ending, Ending::Refusal)
    }

    /// The time that the rate's steps and its hold have: a minute, unless steps are short.
    fn rate_seconds(&self) -> f64 {
        (15.0 * self.plan.step_seconds).min(60.0)
    }

    fn load(&self, factor: Factor, setting: f64, per_minute: f64, filler: u64) -> Load {
        let paced = |per_minute: f64, least: usize, shape: Shape| {
            let calls = ((per_minute * self.plan.step_seconds / 60.0).round() as usize).max(least);
            Load { calls, per_minute, most_in_flight: usize::MAX, shape }
        };
        let plain = Shape::default();
        let workers = setting as usize;
        match factor {
            Factor::Rate => paced(setting, 1, plain),
            Factor::Concurrency => {
                Load { calls: 2 * workers, per_minute, most_in_flight: workers, shape: plain }
            }
            Factor::Input => paced(per_minute, 2, Shape { filler, ..plain }),
            Factor::Output => paced(per_minute, 2, Shape { output: Some(setting as u64), ..plain }),
        }
    }

    /// Lets what came before wear off, so that it is not blamed on this factor.
    async fn rest(&self, factor: Factor, limits: &[Limit]) {
        let calls = &self.sender.calls;
        let now = self.sender.now();
        let told = calls.iter().filter_map(|call| Some(call.ended + call.retry_after()? + 1.0));
        let served = calls.iter().filter(|call| call.is_served());
        let latest = served
            .clone()
            .max_by(|a, b| a.sent.total_cmp(&b.sent))
            .into_iter()
            .chain(served.clone().next_back());
        let refilled = latest.flat_map(|call| {
            limits.iter().filter_map(move |limit| {
                let minutes = (RESTED - limit.headroom(call)?) * limit.capacity() / limit.available();
                Some(call.ended + 60.0 * minutes.max(limit.burst_seconds.unwrap_or(0.0) / 60.0))
            })
        });
        self.pause(told.chain(refilled).fold(now, f64::max) - now, "for the budgets to refill").await;

        // A ramp may count by the clock's minute. Steps across two would raise the allowance that they measure.
        let clock = calls.iter().rev().find_map(|call| Some(call.clock_second? - call.ended));
        if let Some(second) = clock.map(|offset| (offset + self.sender.now()).rem_euclid(60.0))
            && factor == Factor::Rate
            && second + self.rate_seconds().min(55.0) > 60.0
        {
            self.pause(60.0 - second, "for a new minute on the API's clock").await;
        }
    }

    async fn pause(&self, seconds: f64, reason: &str) {
        let seconds = seconds.clamp(0.0, LONGEST_REST);
        if seconds >= 2.0 {
            (self.progress)(&format!("waiting {seconds:.0} s {reason}"));
        }
        sleep(Duration::from_secs_f64(seconds)).await;
    }
}

/// No wait that a probe could make will lift it.
pub fn is_lasting(cause: Cause) -> bool {
    matches!(cause, Cause::SpendCap | Cause::NotEntitled | Cause::Subscription)
}

/// The budget of which the call's reply shows least to be left.
pub fn thinnest(limits: &[Limit], call: &Call) -> Option<(Cause, f64)> {
    let shares = limits.iter().filter_map(|limit| Some((limit.name, limit.headroom(call)?)));
    shares.min_by(|a, b| a.1.total_cmp(&b.1))
}

/// What ends a factor, among its calls so far.
fn stopped_by(calls: &[Call], limits: &[Limit]) -> Option<Ending> {
    let refusals = calls.iter().filter_map(Call::refusal);
    if let Some(refusal) = refusals.min_by_key(|refusal| !is_lasting(refusal.cause)) {
        return Some(Ending::Refusal(refusal.cause));
    }
    if let Some((cause, _)) = calls.iter().filter_map(|call| thinnest(limits, call)).find(|it| it.1 <= THIN) {
        return Some(Ending::Thin(cause));
    }
    let held = |call: &Call| if let Fate::Held(cause) = call.fate { Some(cause) } else { None };
    if let Some(cause) = calls.iter().filter_map(held).nth(HELD_CALLS - 1) {
        return Some(Ending::Gateway(cause));
    }
    let mut runs = calls.split(Call::is_served);
    let is_failing = runs.any(|run| run.len() >= FAILURES_IN_A_ROW);
    (is_failing || calls.iter().any(|call| call.fate == Fate::Rejected)).then_some(Ending::Errors)
}
