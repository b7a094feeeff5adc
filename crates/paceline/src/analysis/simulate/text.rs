//! A finding in words and figures, for the terminal and the page alike.

use paceline_core::Dimension;
use paceline_journal::{
    diagnosis::limit_name,
    text::{cost, count, number, percent, printable, span},
};
use paceline_simulator::what_if::{Limits, Outcome, Traffic, Waits};

use super::{Finding, Smallest};
use crate::print::table;

pub(super) fn describe(finding: &Finding) -> String {
    let (heads, rows) = figures(finding);
    let heading = format!("{}: {}", printable(&finding.pool), verdict(finding));
    let mut parts = vec![heading, conditions(finding).join("\n"), table(heads, rows, 1)];
    parts.extend(finding.smallest_limits.as_ref().map(smallest));
    parts.push(finding.notes.join("\n"));
    parts.join("\n\n")
}

pub(super) fn verdict(
    Finding { with_paceline: with, without_paceline: without, calls, .. }: &Finding,
) -> String {
    let binding = match with.binding {
        Some(cause) => format!("Calls are held up by {}", limit_name(cause)),
        None => "No limit binds".into(),
    };
    format!(
        "{binding}. With Paceline {} of {} finish, and without it {}.",
        number(with.finished as f64),
        count(*calls, "call"),
        number(without.finished as f64)
    )
}

pub(super) fn conditions(finding: &Finding) -> Vec<String> {
    let scale = if finding.scale == 1.0 { String::new() } else { format!(" (×{})", finding.scale) };
    let cached = Some(finding.cache_hit_rate).filter(|&rate| rate > 0.0);
    let cached = cached.map(|rate| format!(", with {} of the prompts read from the cache", percent(rate)));
    let most = finding.workers.iter().max().map(|&most| count(most as u64, "worker"));
    let workers = most.map(|most| match finding.workers.len() {
        1 => most,
        runs => format!("{runs} runs of up to {most}"),
    });
    let lines = finding.lines.iter().max().map(|&most| match finding.lines.len() {
        1 => format!("a batch that keeps {} waiting", count(most as u64, "call")),
        runs => format!("{runs} batches that keep up to {} waiting", count(most as u64, "call")),
    });
    let open = (finding.open_arrivals > 0).then(|| {
        format!("{} made without waiting for earlier ones", count(finding.open_arrivals as u64, "call"))
    });
    let nodes = (finding.nodes > 1).then(|| format!("Gateways: {}, which share a Redis.", finding.nodes));
    let lines = [
        format!("Limits: {}.", limits(finding.limits)),
        format!(
            "Traffic{scale}: {} input and {} output tokens{}.",
            number(finding.input_tokens as f64),
            number(finding.output_tokens as f64),
            cached.unwrap_or_default()
        ),
        format!("Cost of all the calls: {}.", cost(finding.cost_usd)),
        format!("Callers: {}.", Vec::from_iter(workers.into_iter().chain(lines).chain(open)).join(", and ")),
    ];
    lines.into_iter().chain(nodes).collect()
}

fn limits(limits: Limits) -> String {
    let [requests, input, output] = [0, 1, 2].map(|index| {
        let amount = limits[index].map_or("unlimited".into(), |limit| number(limit as f64));
        format!("{amount} {}", Dimension::ALL[index])
    });
    format!("{requests}, {input} and {output} a minute")
}

/// The heads and rows of the comparison.
pub(super) fn figures(finding: &Finding) -> (Vec<String>, Vec<Vec<String>>) {
    let mut columns = vec![("With Paceline", &finding.with_paceline), ("Without", &finding.without_paceline)];
    columns.extend(finding.recorded.as_ref().map(|recorded| ("As recorded", recorded)));
    let row = |name: &str, cell: &dyn Fn(&Outcome) -> String| {
        [name.into()].into_iter().chain(columns.iter().map(|(_, outcome)| cell(outcome))).collect()
    };
    let wait = |name, pick: fn(Waits) -> f64| {
        row(name, &|run| run.wait_seconds.map_or("-".into(), |waits| span(pick(waits))))
    };
    let rows = vec![
        row("Calls finished", &|run| number(run.finished as f64)),
        row("Calls lost", &|run| number((run.calls - run.finished) as f64)),
        row("429s from the API", &|run| number(run.refusals as f64)),
        row("Turned away to come back", &|run| number(run.turned_away as f64)),
        row("Time", &|run| span(run.seconds)),
        wait("Median wait", |waits| waits.p50),
        wait("p95 wait", |waits| waits.p95),
        wait("Longest wait", |waits| waits.longest),
        row("Binding limit", &|run| {
            run.binding.map_or("none".into(), |cause| cause.name().replace('_', " "))
        }),
    ];
    ([""].into_iter().chain(columns.iter().map(|(head, _)| *head)).map(String::from).collect(), rows)
}

pub(super) fn smallest(found: &Smallest) -> String {
    let wanted = span(found.p95_wait_seconds);
    let run = &found.with_paceline;
    if !found.is_met {
        return format!(
            "No limits give a p95 wait of {wanted} with every call finished. With none at all it is {}, and {} of {} finish.",
            run.wait_seconds.map_or("endless".into(), |waits| span(waits.p95)),
            number(run.finished as f64),
            count(run.calls as u64, "call")
        );
    }
    let tier = found
        .tier
        .map_or("No published tier covers them.".into(), |tier| format!("The {tier} tier covers them."));
    let longest = span(run.wait_seconds.map_or(0.0, |waits| waits.longest));
    format!(
        "The smallest limits for a p95 wait of {wanted}: {}. The longest wait is then {longest}. {tier}",
        limits(found.limits)
    )
}

/// What the result rests on, beyond the flags.
pub(super) fn assumptions(traffic: &Traffic, limits: Limits) -> Vec<String> {
    let hidden = &traffic.hidden;
    let mut notes = traffic.notes.clone();
    let oversize = traffic.calls().filter(|call| limits[1].is_some_and(|limit| call.input > limit)).count();
    if oversize > 0 {
        notes.push(format!(
            "{} can never be sent: a prompt must fit a minute's input limit.",
            count(oversize as u64, "call")
        ));
    }
    let bursts = ["requests", "tokens"].into_iter().zip(hidden.burst_seconds);
    let bursts =
        bursts.filter_map(|(what, seconds)| Some(format!("at most {} of {what} at once", span(seconds?))));
    let outside = Dimension::ALL.into_iter().zip(hidden.outside).filter(|&(_, amount)| amount > 0.0);
    let kept: Vec<_> = (hidden
        .concurrency
        .map(|cap| format!("a cap of {} in flight", count(cap, "call")))
        .into_iter())
    .chain(bursts)
    .chain(hidden.ramps.iter().any(Option::is_some).then(|| "a ramp".into()))
    .chain(outside.map(|(what, amount)| format!("outside traffic of {} {what} a minute", number(amount))))
    .collect();
    if !kept.is_empty() {
        notes.push(format!("Kept from the journal: {}.", kept.join("; ")));
    }
    notes.push(format!(
        "Replies take {} and then give {} tokens a second. Waits cover only the calls that finish.",
        span(traffic.pace.first_token_seconds),
        number(traffic.pace.tokens_per_second)
    ));
    notes
}
