//! One draw in full, for finding out why it fails.

use std::collections::BTreeMap;

use super::{Draw, Runs, targets::rate_refusals};
use crate::{Network, Report};

pub fn describe(draw: &Draw, runs: &Runs) -> String {
    let Network { delay, jitter } = draw.setup.network;
    let mut lines = vec![
        format!("{:?} draw {}: {}", draw.family, draw.seed, draw.features.join(" ")),
        format!("Limiter: paceline emulate {}", draw.setup.api.to_flags().join(" ")),
        format!("Network: {delay} s each way, and up to {jitter} s more"),
        format!("Start: {:.2} s into a minute", draw.setup.start.as_secs_f64()),
        "Traffic:".into(),
    ];
    lines.extend(draw.traffic.iter().map(|program| format!("  {program}")));
    let reports = [
        ("On trial", Some(&runs.tried)),
        ("Direct", Some(&runs.direct)),
        ("Ideal", runs.ideal.as_ref()),
        ("Oracle", runs.oracle.as_ref()),
    ];
    for (name, report) in reports {
        lines.extend(report.map(|report| format!("{name}: {}", describe_run(draw, report))));
    }
    for figure in runs.figures(draw) {
        let verdict = if figure.is_met() { "ok    " } else { "MISSED" };
        lines.push(format!("{verdict} {figure} ({})", figure.target.rule().meaning));
    }
    lines.join("\n")
}

fn describe_run(draw: &Draw, report: &Report) -> String {
    let mut refusals = BTreeMap::<_, usize>::new();
    rate_refusals(report).for_each(|refused| *refusals.entry(refused.kind).or_default() += 1);
    let last_admission = report.admissions.last().map_or(0.0, |last| last.at);
    let mut lines = vec![format!(
        "{} of {} finished in {:.1} s, last admission at {last_admission:.1} s; refusals {refusals:?} and {} faults; \
         {} turned away; {} paid in vain; deepest output debt {}",
        report.finished,
        report.calls,
        report.seconds,
        report.refused.iter().filter(|refused| refused.is_fault).count(),
        report.turned_away,
        report.paid_in_vain,
        report.api.deepest_output_debt,
    )];
    let api = &draw.setup.api;
    for (index, (name, limit)) in
        [("requests", api.rpm), ("input", api.itpm), ("output", api.otpm)].into_iter().enumerate()
    {
        let mut minutes = vec![0.0; last_admission as usize / 60 + 1];
        for call in &report.admissions {
            minutes[call.at as usize / 60] += 100.0 * call.cost[index] / limit as f64;
        }
        lines.push(format!("  % of the {name} limit admitted, by minute: {minutes:.0?}"));
    }
    if !report.held.is_empty() {
        lines.push(format!("  call-seconds held: {:.0?}", report.held));
    }
    lines.join("\n")
}
