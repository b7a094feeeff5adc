//! What to change, each with a figure from the traffic itself.

use paceline_core::{CacheMiss, Cause, Dimension, Priority, Shed};

use super::{
    Remedy,
    gain::{GREATEST_GAIN, calls_allowed, gain, gain_in_words, outside_share},
    tally::{Sum, Tally},
    verdict::{Verdict, budget_of},
};
use crate::evidence::LEAST_OUTSIDE_SHARE;
use crate::text::{count, number, percent, span};

/// A smaller share of the calls or the tokens is not worth advice.
const WORTH_SAYING: f64 = 0.1;
/// Seconds at the ceiling after which a higher limit is the answer.
const LONG: f64 = 120.0;

pub const HOW_TO_SPLIT: &str = r#"In place of "SHARED REST", send [{"type":"text","text":"SHARED"},{"type":"text","text":"REST"}], and add --auto-cache."#;

fn remedy<const N: usize>(kind: &str, text: String, figures: [(&str, f64); N]) -> Option<Remedy> {
    let figures =
        figures.into_iter().map(|(name, value)| (name.into(), (value * 1e3).round() / 1e3)).collect();
    Some(Remedy { kind: kind.into(), text, figures })
}

pub(super) fn all(tally: &Tally, verdict: &Verdict) -> Vec<Remedy> {
    let for_cause = match verdict.cause {
        Some(cause) if verdict.is_setting => {
            let setting = super::verdict::setting_name(cause);
            vec![remedy(
                "raise_setting",
                format!(
                    "Raise {setting} in Paceline's settings, for the pool or for the tenant that waited."
                ),
                [],
            )]
        }
        Some(Cause::Requests) => vec![smooth(tally, Dimension::Requests), merge(tally), batches(tally)],
        Some(Cause::InputTokens) => {
            let mut remedies = vec![cache_prefix(tally, true)];
            remedies.extend(tally.misses.iter().map(|(&miss, &missed)| cache_miss(tally, miss, missed)));
            remedies.extend([
                smooth(tally, Dimension::InputTokens),
                trim(tally),
                heaviest_tenants(tally),
                batches(tally),
            ]);
            remedies
        }
        Some(Cause::OutputTokens) => vec![shorten(tally), fewer_at_once(tally), batches(tally)],
        Some(Cause::Ramp) => vec![ramp_schedule(tally)],
        Some(Cause::Concurrency) => vec![concurrency(tally)],
        Some(cause) => vec![plain(tally, cause)],
        None => vec![lower_max_tokens(tally)],
    };
    let dimension = verdict
        .cause
        .and_then(budget_of)
        .filter(|&dimension| dimension != Dimension::Tokens && !verdict.is_setting);
    // Caching also lowers the bill, whatever binds.
    let input_binds = verdict.cause == Some(Cause::InputTokens) && !verdict.is_setting;
    let inside_block = tally.misses.get_key_value(&CacheMiss::InsideBlock);
    let general = [
        verdict
            .cause
            .filter(|cause| !cause.is_failure() && !verdict.is_setting)
            .and_then(|_| priorities(tally)),
        cache_prefix(tally, false).filter(|_| !input_binds),
        inside_block.filter(|_| !input_binds).and_then(|(&miss, &missed)| cache_miss(tally, miss, missed)),
        dimension.and_then(|dimension| raise_limit(tally, dimension)),
        outside(tally, dimension),
        stacked_retries(tally),
        undelivered(tally),
        // Each such call is lost, however few there are.
        plain(tally, Cause::Oversize).filter(|_| {
            verdict.cause != Some(Cause::Oversize) && tally.failures.contains_key(&Cause::Oversize)
        }),
        raise_budget(tally),
    ];
    for_cause.into_iter().chain(general).flatten().map(|remedy| tally.money.add_saving(remedy)).collect()
}

fn smooth(tally: &Tally, dimension: Dimension) -> Option<Remedy> {
    let budget = tally.budget(dimension);
    let mean = tally.per_minute(dimension);
    let limit = budget.limit?;
    let refusals = *tally.failures.get(&dimension.into())?;
    // A few refusals are what pacing costs; calls that were held are smooth already.
    let held = tally.waits.get(&(dimension.into(), false)).map_or(0, |waits| waits.count);
    (refusals > 2 && refusals > held).then_some(())?;
    let why = match budget.burst_refusals {
        0 => format!("They came faster than the limit refills, and {} followed.", count(refusals, "refusal")),
        bursts => format!(
            "{} came while the minute's budget had room, so bursts are the trouble.",
            count(bursts, "refusal")
        ),
    };
    let text = format!(
        "Send calls evenly, at no more than {} {dimension} a second; Paceline does so unless it is only observing. {why}",
        if limit < 600.0 { format!("{:.1}", limit / 60.0) } else { number(limit / 60.0) },
    );
    remedy(
        "smooth",
        text,
        [("per_second", limit / 60.0), ("mean_per_minute", mean), ("refusals", refusals as f64)],
    )
}

fn priorities(tally: &Tally) -> Option<Remedy> {
    let waits = tally.waits.values().fold(Sum::default(), |all, waits| Sum {
        count: all.count + waits.count,
        total: all.total + waits.total,
    });
    let mean = span(waits.mean());
    let text = match tally.callers.only_waiting_priority()? {
        Priority::Interactive => format!(
            "Only interactive calls waited, for {mean} on average. Send paceline-priority: background with every call that \
             nobody waits for, so that those leave room."
        ),
        Priority::Normal => format!(
            "If people wait for some of these calls, let those go first. All that waited were normal, so they stood in one line for {mean} on \
             average. Send paceline-priority: interactive with the calls that people wait for, and background with the rest."
        ),
        Priority::Background => return None,
    };
    remedy("priorities", text, [("mean_wait_seconds", waits.mean())]).filter(|_| waits.mean() >= 1.0)
}

fn merge(tally: &Tally) -> Option<Remedy> {
    let (gain, _) = gain(tally, Dimension::Requests, 1.0 / GREATEST_GAIN);
    let [input, output] = [Dimension::InputTokens, Dimension::OutputTokens]
        .map(|tokens| tally.budget(tokens).used / tally.accepted.max(1) as f64);
    let text = format!(
        "Merge small calls. They average {} input and {} output tokens, so the token limits have room for {gain:.0} times the work in as many requests.",
        number(input),
        number(output),
    );
    remedy("merge_calls", text, [("gain", gain)]).filter(|_| gain >= 2.0)
}

fn batches(tally: &Tally) -> Option<Remedy> {
    let text = format!(
        "Move work that can wait to Message Batches, which has limits of its own: up to {} here. `paceline batch --via batches` does that for a file.",
        count(tally.patient_calls, "call")
    );
    remedy("message_batches", text, [("calls", tally.patient_calls as f64)])
        .filter(|_| tally.patient_calls > 0)
}

fn cache_prefix(tally: &Tally, input_binds: bool) -> Option<Remedy> {
    // The very first write is paid once, however long the work goes on.
    let share = ((tally.repeated.total + tally.repeated.mean()) / tally.budget(Dimension::InputTokens).used)
        .min(0.999);
    let gain = gain(tally, Dimension::InputTokens, 1.0 - share);
    let mut text = format!(
        "Cache the repeated prefix. {} of the input that counted was a start of about {} tokens that a call in the five minutes before also had. \
         Add --auto-cache, or put cache_control on its last block.",
        percent(share),
        number(tally.repeated.mean()),
    );
    if input_binds {
        let gain = gain_in_words(gain, Dimension::InputTokens);
        text += &format!(" Cache reads do not count against the limit, which would then allow {gain}.");
    }
    let calls =
        calls_allowed(tally, Dimension::InputTokens, 1.0).unwrap_or(tally.per_minute(Dimension::Requests));
    let figures = [
        ("repeated_share", share),
        ("prefix_tokens", tally.repeated.mean()),
        ("gain", gain.0),
        ("calls_per_minute", calls * gain.0),
    ];
    remedy("cache_prefix", text, figures).filter(|_| share >= WORTH_SAYING && tally.repeated.count > 2)
}

fn cache_miss(tally: &Tally, miss: CacheMiss, missed: Sum) -> Option<Remedy> {
    let (kind, why) = match miss {
        CacheMiss::TooShort => (
            "cache_too_short",
            "the prefix is under the model's minimum. Put the breakpoint later, or lengthen what is shared",
        ),
        CacheMiss::Expired => (
            "cache_expired",
            "the entry had expired. Use the one-hour lifetime, or send like calls closer together",
        ),
        CacheMiss::Concurrent => (
            "cache_concurrent",
            "they left before the first call's reply had begun. Send one first, as Paceline does when it paces",
        ),
        CacheMiss::BreakpointTooLate => (
            "cache_breakpoint_late",
            "the breakpoint stands after something that changes. Move it to the end of the shared part",
        ),
        CacheMiss::NewPrefix => (
            "cache_prefix_changes",
            "the prefix was new each time. Look for a timestamp, an id or a changing order of tools near its start",
        ),
        CacheMiss::InsideBlock => ("cache_inside_block", "what they share ends inside one string"),
    };
    let share = missed.total / tally.budget(Dimension::InputTokens).used;
    let calls = format!("{} with {} of the input", count(missed.count, "call"), percent(share));
    let text = match miss {
        CacheMiss::InsideBlock => {
            format!("Split the prompt. {calls} cannot be cached, because {why}. {HOW_TO_SPLIT}")
        }
        _ => format!("Mend the cache. {calls} asked for it and read nothing, because {why}."),
    };
    // Each prefix is new once.
    let is_usual = miss != CacheMiss::NewPrefix || missed.count as f64 > 0.5 * tally.accepted as f64;
    remedy(kind, text, [("calls", missed.count as f64), ("input_share", share)])
        .filter(|_| share >= WORTH_SAYING && missed.count > 1 && is_usual)
}

fn trim(tally: &Tally) -> Option<Remedy> {
    let mut largest = Sum::default();
    let mut from = 0.0;
    for (&power, size) in tally.sizes.iter().rev() {
        if largest.count as f64 >= 0.05 * tally.accepted as f64 {
            break;
        }
        largest = Sum { count: largest.count + size.count, total: largest.total + size.total };
        from = 2f64.powi(power as i32);
    }
    let share = largest.total / tally.budget(Dimension::InputTokens).used;
    let gain = gain(tally, Dimension::InputTokens, 1.0 - share / 2.0);
    let text = format!(
        "Trim the largest contexts. The {} of {} tokens or more average {} and take {} of the input. Halving them would allow {}.{}",
        count(largest.count, "call"),
        number(from),
        number(largest.mean()),
        percent(share),
        gain_in_words(gain, Dimension::InputTokens),
        if tally.repeated.count == 0 && tally.cache_reads == 0.0 {
            " If they start with the same text, give that a block of its own and cache it."
        } else {
            ""
        },
    );
    remedy("trim_contexts", text, [("from_tokens", from), ("input_share", share), ("gain", gain.0)])
        .filter(|_| share >= WORTH_SAYING)
}

fn heaviest_tenants(tally: &Tally) -> Option<Remedy> {
    let tenants = tally.callers.heaviest(Some(Dimension::InputTokens));
    let used = tally.budget(Dimension::InputTokens).used;
    tenants.get(1)?;
    let shares: Vec<_> = tenants
        .iter()
        .take(3)
        .map(|tenant| format!("{} {}", tenant.tenant, percent(tenant.input_tokens as f64 / used)))
        .collect();
    let text = format!("Start with the heaviest tenants, or lower their priority: {}.", shares.join(", "));
    remedy("heaviest_tenants", text, [("input_share", tenants[0].input_tokens as f64 / used)])
}

fn shorten(tally: &Tally) -> Option<Remedy> {
    let mean = tally.budget(Dimension::OutputTokens).used / tally.accepted.max(1) as f64;
    let gain = gain(tally, Dimension::OutputTokens, 0.75);
    let text = format!(
        "Ask for shorter replies, or less thinking. They average {} tokens; a quarter less would allow {}. Lowering max_tokens (now up to {}) does not \
         help, since only what is generated counts.",
        number(mean),
        gain_in_words(gain, Dimension::OutputTokens),
        number(tally.largest_max_tokens.unwrap_or(0) as f64),
    );
    remedy("shorter_replies", text, [("mean_output_tokens", mean), ("gain", gain.0)])
}

fn lower_max_tokens(tally: &Tally) -> Option<Remedy> {
    let waits = tally.waits.get(&(Cause::OutputTokens, false))?;
    let max_tokens = tally.largest_max_tokens? as f64;
    let mean = tally.budget(Dimension::OutputTokens).used / tally.accepted.max(1) as f64;
    let text = format!(
        "Lower max_tokens, or give this work the normal priority. Until replies have shown their length, background \
         calls leave room for all of it ({}), and these averaged {} tokens.",
        number(max_tokens),
        number(mean),
    );
    let is_background = tally.callers.only_waiting_priority() == Some(Priority::Background);
    remedy("lower_max_tokens", text, [("max_tokens", max_tokens), ("mean_output_tokens", mean)])
        .filter(|_| is_background && waits.mean() >= 2.0 && max_tokens > 4.0 * mean)
}

fn fewer_at_once(tally: &Tally) -> Option<Remedy> {
    let enough =
        (calls_allowed(tally, Dimension::OutputTokens, 1.0)? * tally.duration.mean() / 60.0).ceil().max(1.0);
    let text = format!(
        "Run fewer at once. {} in flight would fill the output limit; there were up to {}.",
        count(enough as u64, "call"),
        tally.most_in_flight
    );
    remedy("fewer_at_once", text, [("calls_in_flight", enough)])
        .filter(|_| enough < f64::from(tally.most_in_flight))
}

fn ramp_schedule(tally: &Tally) -> Option<Remedy> {
    let (stated, dimension, refused_ms) =
        tally.ramp.unwrap_or((Default::default(), Dimension::InputTokens, tally.to_ms));
    let allowed = tally.timeline.used_in_minute_before(dimension as usize, refused_ms);
    let start = stated.allowance.map_or(allowed, |allowance| allowance as f64).max(1.0);
    let step = stated.step.map_or(start / 2.0, |step| step as f64).max(1.0);
    let limit = tally.budget(dimension).limit.unwrap_or(f64::MAX);
    let wanted = wanted_per_minute(tally, dimension).max(start + step).min(limit.max(start));
    let minutes = ((wanted - start) / step).ceil();
    let mut schedule: Vec<_> = (0..=minutes.min(3.0) as u32)
        .map(|minute| number((start + f64::from(minute) * step).min(wanted)))
        .collect();
    schedule.extend((minutes > 3.0).then(|| format!("and so on to {}", number(wanted))));
    let text = format!(
        "Rise in steps of {}{} {dimension} a minute: {}, which takes {minutes:.0} min. Start that much earlier or keep traffic steady, since the \
         allowance falls after quiet. The {}_ramp setting follows such a schedule with no refusal.",
        if stated.step.is_some() { "" } else { "perhaps " },
        number(step),
        schedule.join(", "),
        if dimension == Dimension::OutputTokens { "output" } else { "input" },
    );
    remedy(
        "ramp_schedule",
        text,
        [("start", start), ("step", step), ("wanted_per_minute", wanted), ("minutes", minutes)],
    )
}

/// What the same workers would use if they were never held or refused.
fn wanted_per_minute(tally: &Tally, dimension: Dimension) -> f64 {
    let waited: f64 = tally.waits.values().map(|waits| waits.total).sum();
    let by_waits = 1.0 + waited / tally.duration.total.max(1.0);
    let by_refusals = tally.attempts as f64 / tally.accepted.max(1) as f64;
    tally.per_minute(dimension) * by_waits.max(by_refusals).min(GREATEST_GAIN)
}

fn concurrency(tally: &Tally) -> Option<Remedy> {
    let cap = tally.concurrency_cap.map_or(tally.most_in_flight, |cap| cap as u32).max(1);
    let calls = 60.0 * f64::from(cap) / tally.duration.mean().max(1e-3);
    let text = format!(
        "Keep to {} in flight across all models (max_in_flight), which allows about {} calls a minute at {} each. Shorter replies free a place \
         sooner, and a higher tier allows more.",
        count(cap.into(), "call"),
        number(calls),
        span(tally.duration.mean()),
    );
    remedy("concurrency", text, [("calls_in_flight", cap.into()), ("calls_per_minute", calls)])
}

fn plain(tally: &Tally, cause: Cause) -> Option<Remedy> {
    let advice = match cause {
        Cause::Workspace => {
            "Raise the workspace's rate limit in the Console, or move the work to another workspace. The organization's limits are not the trouble"
        }
        Cause::SpendCap => {
            "Raise the spend cap or add credit in the Console. No retry helps before then, or before the month's end"
        }
        Cause::Overloaded => {
            "Try another model or Message Batches. Overload is on the API's side, and no limit of yours would change it"
        }
        Cause::Oversize => {
            "Split, trim or cache the largest prompts, or ask for a higher input limit. They can never be accepted as they are"
        }
        Cause::NotEntitled => {
            "Turn off the feature that these calls ask for, such as fast mode or long context, or have it enabled"
        }
        Cause::Subscription => "Wait for the subscription's window to reset, or use an API key",
        Cause::Unreachable => "Check the upstream's address, the network and HTTPS_PROXY",
        Cause::Interrupted => "Stream long calls, and check the timeouts of any proxy on the way",
        Cause::ServerError => {
            "Check the API's status page, and quote a request id from the journal to its support"
        }
        _ => "Set a ceiling in Paceline's settings just under the rate at which these refusals start",
    };
    let failures = tally.failures.get(&cause).copied().unwrap_or(0) as f64;
    let figure = match tally.budget(Dimension::Tokens).limit.filter(|_| cause == Cause::Workspace) {
        Some(limit) => format!("The workspace allows {} tokens a minute", number(limit)),
        None => format!("{} of attempts failed this way", percent(failures / tally.attempts.max(1) as f64)),
    };
    remedy(cause.name(), format!("{advice}. {figure}."), [("failures", failures)])
}

fn raise_limit(tally: &Tally, dimension: Dimension) -> Option<Remedy> {
    let limit = tally.budget(dimension).limit?;
    let used = tally.per_minute(dimension);
    let is_at_ceiling =
        tally.seconds_at_work >= LONG && used >= 0.85 * limit * (1.0 - outside_share(tally, dimension));
    let peak = tally.timeline.peak_per_minute(dimension as usize);
    let text = format!(
        "Ask for a higher limit on {dimension}. You used {} a minute on average over {}, and {} in the busiest minute, against a limit of {}; \
         {} of prompt tokens were read from the cache.",
        number(used),
        span(tally.seconds_at_work),
        number(peak),
        number(limit),
        percent(tally.cache_reads / tally.prompt_tokens.max(1.0)),
    );
    remedy("raise_limit", text, [("limit", limit), ("mean_per_minute", used), ("peak_per_minute", peak)])
        .filter(|_| is_at_ceiling)
}

fn outside(tally: &Tally, binding: Option<Dimension>) -> Option<Remedy> {
    let dimension = binding.unwrap_or(Dimension::InputTokens);
    let share = outside_share(tally, dimension);
    let text = format!(
        "Find the clients that bypass this gateway. They took about {} of the limit on {dimension}. Send them through it, or give them a \
         workspace with a limit of its own. If they are other nodes of a fleet, give `paceline diagnose` all the nodes' journals.",
        percent(share),
    );
    remedy("outside_traffic", text, [("share", share)]).filter(|_| share >= LEAST_OUTSIDE_SHARE)
}

fn stacked_retries(tally: &Tally) -> Option<Remedy> {
    let [on_ours, on_sdks] = tally.stacking.returns();
    let (calls, under) =
        (on_ours, "Paceline had given up retrying").max((on_sdks, "the SDK had used up its retries"));
    let text = format!(
        "Turn off your program's own retry loop. {} came back as new after {under}, and layers of retries multiply.",
        count(calls, "call")
    );
    remedy("stacked_retries", text, [("calls", calls as f64)]).filter(|_| calls >= 3)
}

fn undelivered(tally: &Tally) -> Option<Remedy> {
    let Sum { count: replies, total: tokens } = tally.undelivered;
    let text = format!(
        "At least {} tokens were paid for in {} whose reply nobody received whole. If their callers timed out, raise the timeouts or stream.",
        number(tokens),
        count(replies, "call"),
    );
    remedy("undelivered_replies", text, [("tokens", tokens), ("calls", replies as f64)])
        .filter(|_| tokens > 0.0 && replies as f64 > 0.01 * tally.accepted as f64)
}

fn raise_budget(tally: &Tally) -> Option<Remedy> {
    let budgets = [Shed::DailyBudget, Shed::MonthlyBudget];
    let calls: u64 = budgets.iter().filter_map(|budget| tally.unsent.get(budget.name())).sum();
    let text = format!(
        "Raise the tenant's daily_budget_usd or monthly_budget_usd, or wait for the next day or month (UTC). A spent \
         budget refused {}, and `paceline status` shows whose it is.",
        count(calls, "call"),
    );
    remedy("raise_budget", text, [("calls", calls as f64)]).filter(|_| calls > 0)
}
