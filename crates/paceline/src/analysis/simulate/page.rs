//! The findings as a page with plots.

use paceline_core::Dimension;
use paceline_simulator::what_if::{Outcome, Sent, Waits};

use super::{Finding, text};
use crate::admin::sheet::{Block, Plot, Series, Sheet, Unit};

const MOST_STEPS: f64 = 120.0;
const SHORTEST_STEP: f64 = 5.0;

/// From the calls that were sent before a step, and those within it.
type Measure<'a> = &'a dyn Fn(&[Sent], &[Sent]) -> Option<f64>;

pub(super) fn sheet(source: &str, findings: &[Finding]) -> Sheet {
    let cards = findings.iter().map(|finding| (finding.pool.clone(), card(finding))).collect();
    Sheet {
        title: "Paceline simulation".into(),
        subject: format!("A {source}, replayed in virtual time"),
        cards,
    }
}

fn card(finding: &Finding) -> Vec<Block> {
    let run = &finding.with_paceline;
    let tone = match run.binding {
        _ if run.finished < run.calls => "bad",
        Some(_) => "warn",
        None => "good",
    };
    let (heads, rows) = text::figures(finding);
    let smallest = finding.smallest_limits.as_ref().map(text::smallest);
    vec![
        Block::Verdict { tone, text: text::verdict(finding) },
        Block::List(text::conditions(finding).into_iter().chain(smallest).collect()),
        Block::Table { heads, rows, first_numeric: 1 },
        Block::Plots(plots(finding)),
        Block::List(finding.notes.clone()),
    ]
}

fn plots(finding: &Finding) -> Vec<Plot> {
    let runs =
        [("With Paceline", "good", &finding.with_paceline), ("Without", "bad", &finding.without_paceline)];
    let seconds = finding.with_paceline.seconds.max(finding.without_paceline.seconds);
    // Whole minutes where there are enough of them, since limits are stated by the minute.
    let unit = if seconds > 600.0 { 60.0 } else { SHORTEST_STEP };
    let step = (seconds / MOST_STEPS / unit).ceil().max(1.0) * unit;
    let xs: Vec<_> = (0..=(seconds / step) as usize + 1).map(|index| index as f64 * step).collect();
    let plot = |title: String, unit, limit: Option<u64>, value: Measure| {
        let values = |Outcome { sent, .. }: &Outcome| {
            let until = |time: f64| sent.partition_point(|call| call.at < time);
            xs.iter()
                .map(|&end| value(&sent[..until(end - step)], &sent[until(end - step)..until(end)]))
                .collect()
        };
        let series = runs.map(|(name, color, run)| Series { name: name.into(), color, values: values(run) });
        let limit = limit.map(|limit| limit as f64);
        // A bucket's first filling, spent within seconds, would flatten all else.
        let top = limit.map(|limit| 2.0 * limit);
        Plot { title, xs: xs.clone(), x_unit: Unit::Seconds, series: series.into(), unit, top, limit }
    };
    let served = plot("Calls served so far".into(), Unit::Count, None, &|before, within| {
        Some((before.len() + within.len()) as f64)
    });
    let waits = plot("p95 wait of the calls served".into(), Unit::Seconds, None, &|_, within| {
        Waits::of(within.iter().map(|call| call.waited)).map(|waits| waits.p95)
    });
    let budgets = (0..3).map(|index| {
        let title = format!("Use of {} a minute", Dimension::ALL[index]);
        // A long step shows its busiest minute, which a mean would dilute with idle time.
        plot(title, Unit::Count, finding.limits[index], &|_, within| {
            let part = step.min(60.0);
            let parts = within.chunk_by(|a, b| (a.at / part).floor() == (b.at / part).floor());
            Some(
                parts.map(|calls| calls.iter().map(|call| call.cost[index]).sum()).fold(0.0, f64::max) * 60.0
                    / part,
            )
        })
    });
    [served, waits].into_iter().chain(budgets).collect()
}
