//! Many draws' judgements: each target's figures, the draws that miss, and what those have in common.

use std::{collections::BTreeMap, fmt};

use comfy_table::{Table, presets};
use rayon::prelude::*;
use serde::Serialize;

use super::{Figure, Judgement, Target, Trial, targets::Bound};
use crate::report::percentile;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub targets: Vec<TargetSummary>,
    pub draws: Vec<Judgement>,
}

#[derive(Debug, Serialize)]
pub struct TargetSummary {
    pub target: Target,
    /// Those to which the target applies.
    pub draws: usize,
    pub passing: usize,
    pub median: f64,
    /// Only one draw in a hundred is worse.
    pub p99: f64,
    pub worst: f64,
    pub is_met: bool,
}

impl Summary {
    /// Uses every core.
    pub fn of(trial: Trial, seeds: std::ops::Range<u64>) -> Self {
        let seeds: Vec<_> = seeds.collect();
        let draws: Vec<_> = seeds.into_par_iter().with_max_len(1).map(|seed| trial.judge(seed)).collect();
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for figure in draws.iter().flat_map(|draw| &draw.figures) {
            by_target.entry(figure.target).or_default().push(*figure);
        }
        let targets = by_target.iter().map(|(&target, figures)| TargetSummary::of(target, figures)).collect();
        Self { targets, draws }
    }

    pub fn is_met(&self) -> bool {
        self.targets.iter().all(|target| target.is_met) && self.draws.iter().all(|draw| draw.panic.is_none())
    }

    fn target_table(&self) -> Table {
        let mut table = table(["Target", "Figure", "Bound", "Passing", "Median", "p99", "Worst", "Met"]);
        for summary in &self.targets {
            let rule = summary.target.rule();
            let share = 100.0 * rule.share;
            let bound = match rule.bound {
                Bound::AtMost(most) => format!("<= {most} in {share}%"),
                Bound::AtLeast(least) => format!(">= {least} in {share}%"),
                Bound::None => "none".into(),
            };
            let passing = format!("{} of {}", percent(summary.passing, summary.draws), summary.draws);
            let [median, p99, worst] =
                [summary.median, summary.p99, summary.worst].map(|it| format!("{it:.3}"));
            let met = match rule.bound {
                Bound::None => "",
                _ if summary.is_met => "yes",
                _ => "NO",
            };
            table.add_row([rule.name, rule.meaning, &bound, &passing, &median, &p99, &worst, met]);
        }
        table
    }

    /// The features whose draws fail most often come first.
    fn feature_table(&self) -> Table {
        let mut by_feature = BTreeMap::<&str, Vec<&Judgement>>::new();
        for draw in &self.draws {
            for feature in draw.features.iter().map(String::as_str).chain(["(all)"]) {
                by_feature.entry(feature).or_default().push(draw);
            }
        }
        let failing = |draws: &[&Judgement]| draws.iter().filter(|draw| !draw.is_met()).count();
        let rate = |draws: &[&Judgement]| failing(draws) as f64 / draws.len() as f64;
        let mut rows: Vec<_> = by_feature.into_iter().filter(|(_, draws)| failing(draws) > 0).collect();
        rows.sort_by(|(_, a), (_, b)| rate(b).total_cmp(&rate(a)));

        let missed = self.targets.iter().filter(|it| it.passing < it.draws).map(|it| it.target);
        let mut table =
            table(["Feature", "Draws", "Failing"].into_iter().chain(missed.clone().map(|it| it.rule().name)));
        for (feature, draws) in rows {
            let missing = |target| {
                let figures = draws.iter().flat_map(|draw| &draw.figures);
                percent(figures.filter(|it| it.target == target && !it.is_met()).count(), draws.len())
            };
            let totals =
                [feature.to_string(), draws.len().to_string(), percent(failing(&draws), draws.len())];
            table.add_row(totals.into_iter().chain(missed.clone().map(missing)));
        }
        table
    }
}

impl TargetSummary {
    fn of(target: Target, figures: &[Figure]) -> Self {
        let rule = target.rule();
        let mut values: Vec<_> = figures.iter().map(|figure| figure.value).collect();
        values.sort_by(f64::total_cmp);
        if matches!(rule.bound, Bound::AtLeast(_)) {
            values.reverse();
        }
        let [median, p99, worst] =
            [50, 99, 100].map(|percent| percentile(&values, percent).unwrap_or(f64::NAN));
        let draws = figures.len();
        let passing = figures.iter().filter(|figure| figure.is_met()).count();
        Self {
            target,
            draws,
            passing,
            median,
            p99,
            worst,
            is_met: passing as f64 / draws as f64 >= rule.share,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.target_table())?;
        let failing: Vec<_> = self.draws.iter().filter(|draw| !draw.is_met()).collect();
        writeln!(f, "\n{} of {} draws miss a bound.", failing.len(), self.draws.len())?;
        for draw in &failing {
            let is_shown = |figure: &&Figure| !figure.is_met() || figure.target == Target::OracleTime;
            let missed = draw.figures.iter().filter(is_shown).map(Figure::to_string);
            let missed: Vec<_> =
                missed.chain(draw.panic.iter().map(|text| format!("panic: {text}"))).collect();
            writeln!(f, "seed {}: {} | {}", draw.seed, missed.join(" "), draw.features.join(" "))?;
        }
        if failing.is_empty() { Ok(()) } else { writeln!(f, "\n{}", self.feature_table()) }
    }
}

fn table<'a>(header: impl IntoIterator<Item = &'a str>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header.into_iter().collect::<Vec<_>>());
    table
}

fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole as f64)
}
