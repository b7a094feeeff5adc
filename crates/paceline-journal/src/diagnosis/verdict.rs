//! Picks the cause. A limit shows itself by refusing calls or, when pacing prevents that, by holding
//! them, so both count.

use std::collections::BTreeMap;

use paceline_core::{Cause, Dimension};

use super::{
    describe::limit_name,
    tally::{LOW, Tally},
};
use crate::text::{count, number, percent, span};

/// The share of the calls that a limit must have refused or held to be named.
const NOTABLE_SHARE: f64 = 0.02;
/// Faults that come and go are named only when they are more common than this.
const NOTABLE_FAULT_SHARE: f64 = 0.05;
/// The share of the readings in which a budget that refused nobody must be low to be named.
const LOW_SHARE: f64 = 0.25;
const THIN_BELOW: u64 = 20;

pub(super) struct Verdict {
    pub cause: Option<Cause>,
    /// What binds is the operator's own ceiling or cap.
    pub is_setting: bool,
    pub is_thin: bool,
    /// What is wrong, if no limit is to blame.
    pub trouble: Option<String>,
}

pub(super) fn budget_of(cause: Cause) -> Option<Dimension> {
    Dimension::ALL.into_iter().find(|&dimension| cause == dimension.into())
}

pub(super) fn judge(tally: &Tally) -> Verdict {
    let calls = tally.attempts.max(1) as f64;
    let refused = |cause| tally.failures.get(&cause).copied().unwrap_or(0) as f64;
    let is_low = |dimension| {
        // Tokens are held with a floor left in the bucket; requests are not.
        let low = if dimension == Dimension::Requests { LOW } else { 3.0 * LOW };
        tally.budget(dimension).lowest.is_some_and(|lowest| lowest < low)
    };
    let is_real = |cause: Cause| match budget_of(cause) {
        _ if refused(cause) > 0.0 => true,
        // Calls are also spaced as a precaution, and held at a cold start until a reply's length is known.
        Some(dimension) => {
            tally.budget(dimension).readings == 0 && tally.seconds_at_work > 30.0
                || is_low(dimension)
                || is_busy(tally, dimension)
        }
        None => true,
    };

    // A call held for a moment weighs less than one that was refused, or held for long.
    let mut weights: BTreeMap<(Cause, bool), f64> = BTreeMap::new();
    for (&(cause, is_setting), waits) in
        tally.waits.iter().filter(|&(&(cause, is_setting), _)| is_setting || is_real(cause))
    {
        *weights.entry((cause, is_setting)).or_default() +=
            waits.count as f64 * (waits.mean() / 2.0).min(10.0);
    }
    for (&cause, &refusals) in tally.failures.iter().chain(&tally.turned_away) {
        let is_fault =
            matches!(cause, Cause::Overloaded | Cause::ServerError | Cause::Unreachable | Cause::Interrupted);
        if !is_fault || refusals as f64 >= NOTABLE_FAULT_SHARE * calls {
            // Pacing lets these refuse only once or twice, and no header shows them.
            let least =
                if matches!(cause, Cause::Ramp | Cause::Concurrency) { NOTABLE_SHARE * calls } else { 0.0 };
            let is_setting = tally.waits.contains_key(&(cause, true)) && refused(cause) == 0.0;
            *weights.entry((cause, is_setting)).or_default() += 2.0 * least.max(refusals as f64);
        }
    }
    for dimension in Dimension::ALL {
        let low = tally.budget(dimension).low_readings as f64;
        let ran_dry =
            tally.budget(dimension).lowest.is_some_and(|lowest| lowest <= LOW) && is_busy(tally, dimension);
        if low >= LOW_SHARE * calls || ran_dry {
            *weights.entry((dimension.into(), false)).or_default() += low.max(LOW_SHARE * calls) / 4.0;
        }
    }
    let heaviest = weights
        .into_iter()
        .filter(|&(_, weight)| weight >= 2.0 * NOTABLE_SHARE * calls)
        .max_by(|a, b| a.1.total_cmp(&b.1));
    // These stop everything, whatever held calls back before.
    let stopper = tally.stopped_by();
    let (cause, is_setting) =
        stopper.map(|cause| (cause, false)).or(heaviest.map(|heaviest| heaviest.0)).unzip();
    Verdict {
        cause,
        is_setting: is_setting.unwrap_or(false),
        is_thin: tally.attempts < THIN_BELOW && stopper.is_none() && tally.unsent.is_empty(),
        trouble: other_trouble(tally),
    }
}

fn other_trouble(tally: &Tally) -> Option<String> {
    let all = (tally.attempts + tally.unsent.values().sum::<u64>()).max(1) as f64;
    let is_common = |times: &u64| *times as f64 >= NOTABLE_FAULT_SHARE * all;
    let rejected = tally.rejections.iter().filter(|(_, times)| is_common(times)).map(|(status, &times)| {
        let hint = if *status == 401 { ", which means that the API does not take the key" } else { "" };
        (
            times,
            format!(
                "{} of calls fail with status {status}{hint}; no limit is to blame",
                percent(times as f64 / all)
            ),
        )
    });
    let unsent = tally.unsent.iter().filter(|(_, times)| is_common(times)).map(|(reason, &times)| {
        (
            times,
            format!("{} of calls were not sent, because {}", percent(times as f64 / all), why_unsent(reason)),
        )
    });
    let slow = tally
        .is_api_slow()
        .then(|| (tally.slow_replies, "the API itself was slow, and no limit is to blame".into()));
    rejected.chain(unsent).chain(slow).max().map(|(_, words)| words)
}

fn why_unsent(reason: &str) -> &'static str {
    match reason {
        "deadline" => "they could not start before their deadline",
        "queue_full" => "the queue was full",
        "shutting_down" => "the gateway was stopping",
        _ => "their tenant's budget was spent",
    }
}

/// Whether some minute used the whole limit.
fn is_busy(tally: &Tally, dimension: Dimension) -> bool {
    let peak = (dimension != Dimension::Tokens).then(|| tally.timeline.peak_per_minute(dimension as usize));
    peak.zip(tally.budget(dimension).limit).is_some_and(|(peak, limit)| peak >= 0.95 * limit)
}

pub fn setting_name(cause: Cause) -> String {
    match cause {
        Cause::Concurrency => "max_in_flight".into(),
        _ => format!("{}_per_minute or share", cause.name()),
    }
}

impl Verdict {
    pub fn sentence(&self, tally: &Tally) -> String {
        let finding =
            match (self.cause, self.cause.and_then(budget_of).map(|dimension| tally.budget(dimension))) {
                (None, _) => self.trouble.clone().unwrap_or("nothing binds".into()),
                (Some(cause), _) if self.is_setting => {
                    format!("held by your own setting, {}", setting_name(cause))
                }
                (Some(cause), Some(budget)) => {
                    let limit = budget
                        .limit
                        .map(|limit| format!(" of {} a minute", number(limit)))
                        .unwrap_or_default();
                    let how = if budget.burst_refusals > 0 && budget.low_readings == 0 {
                        ", of which only a part may be used at once"
                    } else {
                        ""
                    };
                    format!("bound by {}{limit}{how}", limit_name(cause))
                }
                (Some(cause @ (Cause::Ramp | Cause::Concurrency | Cause::Unknown)), _) => {
                    format!("bound by {}", limit_name(cause))
                }
                (Some(cause @ (Cause::SpendCap | Cause::Subscription)), _) => {
                    format!("stopped by {}", limit_name(cause))
                }
                (Some(cause), _) => format!("failing because of {}", limit_name(cause)),
            };
        let doubt = if self.is_thin {
            format!(", but the evidence is thin ({})", count(tally.attempts, "attempt"))
        } else {
            String::new()
        };
        format!("{finding}{doubt}.")
    }
}

pub(super) fn evidence(tally: &Tally, verdict: &Verdict) -> Vec<String> {
    let attempts = tally.attempts.max(1) as f64;
    let failures: Vec<_> = tally
        .failures
        .iter()
        .map(|(cause, &times)| format!("{} for {}", number(times as f64), limit_name(*cause)))
        .collect();
    let failures = if failures.is_empty() {
        "none was refused".into()
    } else {
        format!("refused or failed: {}", failures.join(", "))
    };
    let mut lines = vec![format!(
        "{} in {} of traffic; {failures}.",
        count(tally.attempts, "attempt"),
        span(tally.seconds_at_work)
    )];
    for (&(cause, is_setting), waits) in
        tally.waits.iter().filter(|(_, waits)| waits.count as f64 >= NOTABLE_SHARE * attempts)
    {
        let what = match limit_name(cause) {
            _ if is_setting => format!("your own {}", setting_name(cause)),
            name if verdict.cause != Some(cause) && budget_of(cause).is_some() => {
                format!("{name} or as a precaution")
            }
            name => name.into(),
        };
        lines.push(format!(
            "Calls waited {} for {what}, {} on average.",
            count(waits.count, "time"),
            span(waits.mean())
        ));
    }
    if tally.cache_waits.count > 0 {
        lines.push(format!(
            "Calls waited {} for another to cache a start that they share, {} on average. That saves money, and \
             interactive calls never wait for it.",
            count(tally.cache_waits.count, "time"),
            span(tally.cache_waits.mean())
        ));
    }
    lines.extend(tally.workspaces.evidence());
    // Short holds as a precaution are not worth naming anyone for.
    if verdict.cause.is_some() {
        lines.extend(tally.callers.who_waited());
    }
    if tally.left_in_line > 0 {
        lines.push(format!(
            "{} hung up while waiting, so those calls were never sent.",
            count(tally.left_in_line, "caller")
        ));
    }
    for (status, &times) in &tally.rejections {
        lines.push(format!(
            "{} got status {status}, which has nothing to do with limits.",
            count(times, "attempt")
        ));
    }
    for (reason, &times) in &tally.unsent {
        lines.push(format!(
            "Paceline answered {} unsent, because {}.",
            count(times, "call"),
            why_unsent(reason)
        ));
    }
    if tally.unsent_last_tries > 0 {
        lines.push(format!(
            "{} had used the two retries that SDKs make by default, and may be lost.",
            count(tally.unsent_last_tries, "unsent call")
        ));
    }
    if ["deadline", "queue_full", "shutting_down"].iter().any(|reason| tally.unsent.contains_key(reason)) {
        lines.push(
            "A call that is turned away is lost unless its caller retries. `paceline dead-letters list` shows any \
             that were lost; a longer timeout or more retries would save them."
                .into(),
        );
    }
    lines.extend(speed_of_api(tally));
    for dimension in [Dimension::Requests, Dimension::InputTokens, Dimension::OutputTokens] {
        let budget = tally.budget(dimension);
        let Some((limit, lowest)) = budget.limit.zip(budget.lowest) else { continue };
        let used = tally.per_minute(dimension);
        let low = percent(budget.low_readings as f64 / budget.readings as f64);
        let low = if budget.low_readings > 0 {
            format!(", and it was under {} in {low} of replies", percent(LOW))
        } else {
            String::new()
        };
        let over = if tally.seconds_at_work < 60.0 { "in under a minute" } else { "a minute on average" };
        let burst = if used > 1.005 * limit {
            " That is possible because a full budget can be spent at once, on top of its refill."
        } else {
            ""
        };
        lines.push(format!(
            "{} {dimension} {over}, {} of the limit of {}.{burst} Its lowest headroom was {}{low}.",
            number(used),
            percent(used / limit),
            number(limit),
            percent(lowest),
        ));
    }
    if tally.accepted > 0 && tally.budgets.iter().all(|budget| budget.readings == 0) {
        lines.push("No reply stated its limits, so only refusals and waits can show one.".into());
    }
    lines
}

fn speed_of_api(tally: &Tally) -> Option<String> {
    let to_begin = (tally.first_token.count > 0)
        .then(|| format!(" and {} to begin a stream", span(tally.first_token.mean())));
    let judgement = match tally.is_api_slow() {
        true => {
            format!("{} of its replies were slow", percent(tally.slow_replies as f64 / tally.accepted as f64))
        }
        false => "it was not slow".into(),
    };
    let whole = span(tally.duration.mean());
    (tally.accepted > 0).then(|| {
        format!(
            "On average the API took {whole} for a reply{}, so {judgement}.",
            to_begin.unwrap_or_default()
        )
    })
}
