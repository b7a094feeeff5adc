//! The findings in words, tables and plots. The terminal gets the same cards as the page, less the plots.

use std::collections::BTreeMap;

use paceline_core::{Cause, Dimension};
use paceline_journal::text::printable;

use super::{
    ceilings::Factor,
    drill::{Drill, Round},
    findings::{Findings, Outcome, Row},
    limits::{Limit, Source},
    steps::{Ending, THIN, is_lasting},
};
use crate::{
    admin::sheet::{Block, Plot, Series, Sheet, Unit},
    print::table,
};

const LIMITS: [(Cause, &str); 6] = [
    (Cause::Requests, "requests"),
    (Cause::InputTokens, "input_tokens"),
    (Cause::OutputTokens, "output_tokens"),
    (Cause::Workspace, "neutral"),
    (Cause::Ramp, "warn"),
    (Cause::Concurrency, "bad"),
];

pub fn sheet(subject: String, findings: Option<&Findings>, drill: Option<&Drill>) -> Sheet {
    let mut cards = Vec::from_iter(findings.map(|findings| ("Result".into(), result(findings))));
    cards.extend(drill.map(|drill| ("Retry drill".into(), drill_blocks(drill))));
    if let Some(findings) = findings {
        let limits = findings.limits.iter().map(describe);
        let refusals = findings.refusals.iter().filter_map(|it| it.message.as_ref());
        let lines: Vec<String> =
            limits.chain(refusals.map(|message| format!("The API said: {message}"))).collect();
        cards.extend((!lines.is_empty()).then(|| ("Limits".into(), vec![Block::List(lines)])));
        cards.push(("Steps".into(), vec![plots(&findings.steps), steps(&findings.steps)]));
    }
    Sheet { title: "Paceline probe".into(), subject, cards }
}

pub fn text(sheet: &Sheet) -> String {
    let mut parts = vec![printable(&sheet.subject)];
    // A terminal is read from its last line.
    for (heading, blocks) in sheet.cards.iter().rev() {
        let blocks = blocks.iter().filter_map(|block| match block {
            Block::Verdict { text, .. } => Some(printable(text)),
            Block::List(lines) => {
                Some(lines.iter().map(|line| format!("- {}", printable(line))).collect::<Vec<_>>().join("\n"))
            }
            Block::Table { heads, rows, first_numeric } => Some(table(heads, rows, *first_numeric)),
            Block::Plots(_) => None,
        });
        parts.push(format!("{heading}\n{}", blocks.collect::<Vec<_>>().join("\n")));
    }
    parts.join("\n\n")
}

pub fn figure(value: f64) -> String {
    if value < 10.0 {
        return ((10.0 * value).round() / 10.0).to_string();
    }
    paceline_journal::text::number(value.round())
}

fn words(cause: Cause) -> String {
    if cause == Cause::Unknown { "an unnamed limit".into() } else { cause.name().replace('_', " ") }
}

fn describe(limit: &Limit) -> String {
    let name = words(limit.name);
    let value = figure(limit.value);
    if is_lasting(limit.name) {
        return format!("{name}, met after {value} tokens");
    }
    let unit = limit.counts.map_or("calls in flight".into(), |dimension| format!("{dimension} a minute"));
    let source = match limit.source {
        Source::Header => "stated in the headers",
        Source::Remaining => "the most that the headers showed to remain",
        Source::Message => "stated in a refusal",
        Source::Measured if limit.counts == Some(Dimension::Requests) => "the last rate that went through",
        Source::Measured => "measured",
    };
    let mut text = format!("{name}: {value} {unit} ({source})");
    text.extend(limit.taken_by_others.map(|taken| format!("; other traffic takes about {}", figure(taken))));
    text.extend(limit.burst_seconds.map(|seconds| format!("; only about {seconds} s of it may go at once")));
    text.extend(limit.ramp_step.map(|step| format!("; it rises by {} a minute in use", figure(step as f64))));
    text
}

fn result(findings: &Findings) -> Vec<Block> {
    let Findings { sample, busiest_minute: busiest, .. } = findings;
    let verdict = match &findings.first_limit {
        Some(limit) => {
            Block::Verdict { tone: "good", text: format!("The first limit is {}.", describe(limit)) }
        }
        None => Block::Verdict { tone: "warn", text: "No limit was stated, and the steps met none.".into() },
    };
    let mut lines: Vec<String> = findings.factors.iter().map(advice).collect();
    lines.push(format!(
        "A call like the sample takes {} input tokens, {} more from the cache, {} output tokens and {:.1} s.",
        figure(sample.input_tokens),
        figure(sample.cache_read_tokens),
        figure(sample.output_tokens),
        sample.seconds
    ));
    if findings.limits.iter().all(|limit| limit.name != Cause::Ramp) {
        lines.push(format!(
            "The busiest minute had {} input and {} output tokens. A ramp above that would not have shown.",
            figure(busiest.input_tokens),
            figure(busiest.output_tokens)
        ));
    }
    let spent = figure(findings.tokens_spent as f64);
    let cap = figure(findings.token_cap as f64);
    lines.push(format!("Spent {spent} tokens of a cap of {cap}, in {:.0} s.", findings.seconds));
    vec![verdict, Block::List(lines)]
}

fn advice(outcome: &Outcome) -> String {
    let ended = match outcome.ended {
        Ending::Thin(cause) => format!("the budget for {} ran thin", words(cause)),
        Ending::Refill(cause) => format!("the load neared the limit on {}", words(cause)),
        Ending::Refusal(cause) => format!("the API refused a call for {}", words(cause)),
        Ending::Gateway(cause) => format!("the gateway held calls for {}", words(cause)),
        Ending::TokenCap => "the token cap ended the steps".into(),
        Ending::LastStep => "the last step met no limit".into(),
        Ending::NoGrowth => "the calls did not grow with the steps".into(),
        Ending::Errors => "errors ended the steps".into(),
        Ending::Interruption => "the steps were interrupted".into(),
    };
    let Outcome { factor, unit, .. } = outcome;
    let at = outcome.at_calls_per_minute.map(|rate| format!(" at {rate} calls a minute")).unwrap_or_default();
    let Some((limit, ceiling)) = outcome.limit.zip(outcome.ceiling) else {
        return format!("{}: no limit found{at}; {ended}.", factor.name());
    };
    let safe = outcome.safe_setting.map_or("no setting is safe".into(), |setting| {
        let unit = if setting == 1.0 { unit.replacen("calls", "call", 1) } else { unit.to_string() };
        format!("keep to {} {unit}", figure(setting))
    });
    let basis = if outcome.is_extrapolated { "Extrapolated" } else { "Reached" };
    format!(
        "{}: {safe}{at}; the limit on {} is met at {}. {basis}: {ended}.",
        factor.name(),
        words(limit),
        figure(ceiling)
    )
}

fn steps(steps: &[Row]) -> Block {
    let heads =
        ["Factor", "Setting", "Served", "429s", "Held", "Failed", "In flight", "Input", "Output", "Time"];
    let cells = |row: &Row| {
        let thinnest = row.headroom.iter().min_by(|a, b| a.1.total_cmp(b.1));
        let counts = [row.served, row.refused, row.held, row.failed, row.peak_in_flight];
        let mut cells = vec![row.factor.map_or("baseline", Factor::name).into(), figure(row.setting)];
        cells.extend(counts.map(|count| count.to_string()));
        cells.extend([row.mean.input_tokens, row.mean.output_tokens].map(|mean| figure(mean.round())));
        cells.push(format!("{:.1} s", row.mean.seconds));
        cells.push(thinnest.map_or("-".into(), |(&it, left)| format!("{} {:.0}%", words(it), 100.0 * left)));
        cells
    };
    let heads = heads.into_iter().chain(["Least left"]).map(Into::into).collect();
    Block::Table { heads, rows: steps.iter().map(cells).collect(), first_numeric: 1 }
}

fn plots(steps: &[Row]) -> Block {
    let plot = |title: String, rows: &[&Row], xs: Vec<f64>, shares: fn(&Row) -> &BTreeMap<Cause, f64>| {
        let series = LIMITS.into_iter().map(|(cause, color)| {
            let values = rows.iter().map(|row| shares(row).get(&cause).copied()).collect();
            Series { name: words(cause), color, values }
        });
        let series: Vec<Series> = series.filter(|it| it.values.iter().any(Option::is_some)).collect();
        (rows.len() > 1 && !series.is_empty()).then(|| Plot {
            title,
            xs,
            series,
            unit: Unit::Share,
            ..Plot::default()
        })
    };
    let loads = Factor::ALL.into_iter().filter_map(|factor| {
        let mut rows: Vec<&Row> = steps.iter().filter(|row| row.factor == Some(factor)).collect();
        rows.sort_by(|a, b| a.setting.total_cmp(&b.setting));
        rows.dedup_by_key(|row| row.setting);
        let xs = rows.iter().map(|row| row.setting).collect();
        let plot = plot(format!("Load by {}", factor.unit()), &rows, xs, |row| &row.load)?;
        Some(Plot { limit: Some(1.0), ..plot })
    });
    let rows = Vec::from_iter(steps);
    let xs = (0..steps.len()).map(|step| step as f64).collect();
    let left = plot("Budget left by step".into(), &rows, xs, |row| &row.headroom);
    Block::Plots(loads.chain(left.map(|plot| Plot { top: Some(1.0), limit: Some(THIN), ..plot })).collect())
}

fn drill_blocks(drill: &Drill) -> Vec<Block> {
    let (tone, word) = if drill.has_passed { ("good", "Passed") } else { ("bad", "Failed") };
    let text = format!(
        "{word}: {} workers {}. The 429s were injected and cost nothing.",
        drill.workers, drill.route
    );
    let line = |round: &Round| {
        let findings = round.faults.join("; ");
        let good = format!(
            "none resumed early, and {} restarts were spread over {:.2} s",
            round.restarts.len(),
            round.restarts.last().zip(round.restarts.first()).map_or(0.0, |(last, first)| last - first)
        );
        format!("{}: {}.", round.name, if findings.is_empty() { good } else { findings })
    };
    let plot = |round: &Round| {
        let end = round.restarts.last().unwrap_or(&round.deadline);
        let xs: Vec<f64> = (0..=100).map(|part| end * (f64::from(part) / 100.0)).collect();
        let series = [("before the deadline", "bad", &round.early), ("after it", "good", &round.restarts)];
        let series = series.map(|(name, color, times)| {
            let so_far = |x: &f64| Some(times.iter().filter(|time| *time <= x).count() as f64);
            Series { name: name.into(), color, values: xs.iter().map(so_far).collect() }
        });
        let title = format!("{}: calls", round.name);
        Plot { title, xs, x_unit: Unit::Seconds, series: series.into(), ..Plot::default() }
    };
    vec![
        Block::Verdict { tone, text },
        Block::List(drill.rounds.iter().map(line).collect()),
        Block::Plots(drill.rounds.iter().map(plot).collect()),
    ]
}
