//! What a probe's calls add up to. As JSON, this is the report.

use std::collections::BTreeMap;

use paceline_core::{Cause, Dimension, Tokens};
use serde::Serialize;

use super::{
    call::{Call, Fate, Transport},
    ceilings::{Factor, Profile, SAFE_SHARE},
    limits::{self, Limit, Source, peak_in_flight, used_by},
    steps::{Ending, ProbeRun, Step, is_lasting},
};

#[derive(Serialize)]
pub struct Findings {
    pub model: String,
    pub token_cap: u64,
    /// A call whose cost is unknown counts as the most that it can have been.
    pub tokens_spent: u64,
    pub seconds: f64,
    pub sample: Profile,
    /// What more calls like the sample run into first.
    pub first_limit: Option<Limit>,
    pub limits: Vec<Limit>,
    /// The most input and output tokens that were served in 60 s. A ramp above these would not have shown.
    pub busiest_minute: BusiestMinute,
    pub factors: Vec<Outcome>,
    pub steps: Vec<Row>,
    pub baseline: Vec<SavedRefusal>,
    /// The first of each cause.
    pub refusals: Vec<SavedRefusal>,
}

#[derive(Serialize)]
pub struct BusiestMinute {
    pub input_tokens: f64,
    pub output_tokens: f64,
}

#[derive(Serialize)]
pub struct Outcome {
    pub factor: Factor,
    pub unit: &'static str,
    /// The fixed rate at which a size was raised.
    pub at_calls_per_minute: Option<f64>,
    pub ended: Ending,
    pub limit: Option<Cause>,
    pub ceiling: Option<f64>,
    pub safe_setting: Option<f64>,
    /// The steps did not get as far as this limit.
    pub is_extrapolated: bool,
}

#[derive(Serialize)]
pub struct Row {
    /// `None` for the baseline.
    pub factor: Option<Factor>,
    /// An input size is what the replies counted.
    pub setting: f64,
    pub served: usize,
    pub refused: usize,
    pub held: usize,
    pub failed: usize,
    pub peak_in_flight: usize,
    pub mean: Profile,
    /// What the step used of each limit, as a share of what that allows.
    pub load: BTreeMap<Cause, f64>,
    /// The least share of each budget that a reply showed to be left.
    pub headroom: BTreeMap<Cause, f64>,
}

#[derive(Serialize)]
pub struct SavedRefusal {
    pub status: Option<u16>,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub tokens: Tokens,
}

impl Findings {
    pub fn of<T: Transport>(probe_run: &ProbeRun<T>) -> Self {
        let calls = &probe_run.sender.calls;
        let mut limits = limits::find(calls);
        let sample = Profile::of_sample(calls);
        let steps: Vec<Row> =
            (0..probe_run.steps.len()).filter_map(|step| row(probe_run, step, &limits)).collect();
        for &(factor, _, ending) in &probe_run.endings {
            limits.extend(unexplained(factor, ending, &steps, &sample, &limits, calls));
        }
        let factors = probe_run.endings.iter().map(|&(factor, per_minute, ended)| {
            let stopper = match ended {
                Ending::Thin(it) | Ending::Refill(it) | Ending::Refusal(it) | Ending::Gateway(it) => Some(it),
                _ => None,
            };
            let first =
                sample.first_limit(factor, per_minute, &limits).map(|(it, ceiling)| (it.name, ceiling));
            // A limit of unknown size leaves only the steps to go by.
            let unsized_ =
                stopper.filter(|&it| it != Cause::Oversize && limits.iter().all(|limit| limit.name != it));
            let first = unsized_.map(|cause| (cause, last_clean(factor, &steps).unwrap_or(0.0))).or(first);
            Outcome {
                factor,
                unit: factor.unit(),
                at_calls_per_minute: matches!(factor, Factor::Input | Factor::Output).then_some(per_minute),
                ended,
                limit: first.map(|(cause, _)| cause),
                ceiling: first.map(|(_, ceiling)| (10.0 * ceiling).round() / 10.0),
                safe_setting: first
                    .map(|(_, ceiling)| safe(factor, ceiling))
                    .filter(|&setting| setting > 0.0),
                is_extrapolated: first.is_some_and(|(cause, _)| Some(cause) != stopper),
            }
        });
        let mut refusals: Vec<SavedRefusal> =
            calls.iter().filter(|call| call.refusal().is_some()).map(keep).collect();
        refusals.sort_by_key(|kept| kept.cause);
        refusals.dedup_by_key(|kept| kept.cause);
        let lasting = refusals.iter().filter_map(|kept| kept.cause).find(|&cause| is_lasting(cause));
        let spent = probe_run.sender.spent;
        let lasting = lasting.map(|cause| Limit::new(cause, None, spent as f64, Source::Measured));
        Self {
            model: probe_run.sender.sample.model.name.to_string(),
            token_cap: probe_run.plan.token_cap,
            tokens_spent: spent,
            seconds: probe_run.sender.now(),
            sample,
            first_limit: lasting.or(sample.first_limit(Factor::Rate, 0.0, &limits).map(|(limit, _)| limit)),
            busiest_minute: BusiestMinute {
                input_tokens: busiest_minute(calls, Dimension::InputTokens),
                output_tokens: busiest_minute(calls, Dimension::OutputTokens),
            },
            factors: factors.collect(),
            baseline: calls.iter().filter(|call| call.step == 0).map(keep).collect(),
            limits,
            steps,
            refusals,
        }
    }
}

fn safe(factor: Factor, ceiling: f64) -> f64 {
    let setting = SAFE_SHARE * ceiling;
    match factor {
        Factor::Concurrency if ceiling >= 1.0 => setting.floor().max(1.0),
        Factor::Rate if setting < 10.0 => (10.0 * setting).floor() / 10.0,
        _ => setting.floor(),
    }
}

/// A limit that stopped the rate or the concurrency, though no figure that we know accounts for that.
fn unexplained(
    factor: Factor,
    ending: Ending,
    steps: &[Row],
    sample: &Profile,
    limits: &[Limit],
    calls: &[Call],
) -> Option<Limit> {
    let (Ending::Refusal(cause) | Ending::Gateway(cause)) = ending else { return None };
    let mut known = limits.iter().filter(|limit| limit.name == cause).peekable();
    let is_cap = cause == Cause::Concurrency || (cause, factor) == (Cause::Unknown, Factor::Concurrency);
    if is_cap && known.peek().is_none() {
        // The API did not name the cap, or the gateway knew it already and nothing was refused.
        let peak = peak_in_flight(calls.iter(), (sample.seconds / 20.0).min(0.1));
        return Some(Limit::new(cause, None, peak as f64, Source::Measured));
    }
    let stopped_at =
        steps.iter().filter(|row| row.factor == Some(factor)).map(|row| row.setting).reduce(f64::max)?;
    let is_explained = known.any(|limit| {
        limit.name == Cause::Ramp
            || limit.burst_seconds.is_some()
            || sample.ceiling(factor, 0.0, limit).is_some_and(|ceiling| stopped_at >= 0.7 * ceiling)
    });
    let rate = last_clean(factor, steps).unwrap_or(stopped_at / 2.0).max(1.0);
    let limit = Limit::new(cause, Some(Dimension::Requests), rate, Source::Measured);
    (factor == Factor::Rate && !is_explained && !is_lasting(cause)).then_some(limit)
}

fn last_clean(factor: Factor, steps: &[Row]) -> Option<f64> {
    let rows = steps.iter().filter(|row| row.factor == Some(factor));
    rows.take_while(|row| row.refused + row.held == 0).last().map(|row| row.setting)
}

fn row<T>(probe_run: &ProbeRun<T>, step: usize, limits: &[Limit]) -> Option<Row> {
    let all = &probe_run.sender.calls;
    let calls = || all.iter().filter(|call| call.step == step);
    let count = |is_counted: fn(&Fate) -> bool| calls().filter(|call| is_counted(&call.fate)).count();
    let last_sent = calls().map(|call| call.sent).reduce(f64::max)?;
    let first_sent = calls().map(|call| call.sent).fold(last_sent, f64::min);
    let least =
        |limit: &Limit| Some((limit.name, calls().filter_map(|it| limit.headroom(it)).reduce(f64::min)?));
    let Step { factor, setting, per_minute } = probe_run.steps[step];
    let mean = Profile::of(calls());
    let is_counted = factor == Some(Factor::Input) && calls().any(Call::is_served);
    let setting = if is_counted { mean.input_tokens.round() } else { setting };
    let per_minute = per_minute.min(if factor.is_none_or(|it| it == Factor::Concurrency) {
        60.0 * setting / mean.seconds
    } else {
        f64::MAX
    });
    let share = |limit: &Limit| Some((limit.name, per_minute / mean.ceiling(Factor::Rate, 0.0, limit)?));
    Some(Row {
        factor,
        setting,
        served: count(|fate| *fate == Fate::Served),
        refused: count(|fate| matches!(fate, Fate::Refused(_))),
        held: count(|fate| matches!(fate, Fate::Held(_))),
        failed: count(|fate| matches!(fate, Fate::Failed { .. } | Fate::Rejected)),
        peak_in_flight: peak_in_flight(
            all.iter().filter(|it| it.sent <= last_sent && it.ended >= first_sent),
            0.0,
        ),
        mean,
        load: limits.iter().filter(|_| calls().any(Call::is_served)).filter_map(share).collect(),
        headroom: limits.iter().filter_map(least).collect(),
    })
}

fn busiest_minute(calls: &[Call], dimension: Dimension) -> f64 {
    let starts = calls.iter().step_by(calls.len() / 200 + 1).map(|call| call.sent - 1e-6);
    let minutes =
        starts.map(|start| used_by(calls, start + 60.0, dimension) - used_by(calls, start, dimension));
    minutes.fold(0.0, f64::max).round()
}

fn keep(call: &Call) -> SavedRefusal {
    let cause = call.refusal().map(|refusal| refusal.cause);
    let message = call.message.clone().filter(|_| cause.is_some());
    SavedRefusal { status: call.status, cause, message, headers: call.headers.clone(), tokens: call.tokens }
}
