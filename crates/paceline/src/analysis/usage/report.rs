//! The journal's daily sums, grouped and priced.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use indexmap::IndexMap;
use jiff::Timestamp;
use paceline_claude::{Models, Service};
use paceline_core::Tokens;
use paceline_journal::{
    Period, Reader,
    sums::{Sum, Sums, Use, UseKey},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    Tenant,
    Model,
    Priority,
    /// In UTC
    Day,
}

impl Grouping {
    pub fn name(self) -> &'static str {
        ["tenant", "model", "priority", "day"][self as usize]
    }

    fn value(self, day_ms: u64, key: &UseKey) -> String {
        match self {
            Self::Tenant => key.tenant.to_string(),
            Self::Model => key.model.to_string(),
            Self::Priority => key.priority.name().into(),
            Self::Day => {
                Timestamp::from_millisecond(day_ms as i64).unwrap_or_default().strftime("%F").to_string()
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub period: Period,
    pub tenant: Option<String>,
    pub by: Vec<Grouping>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// Wider than was asked, where only daily sums are left.
    pub period: Period,
    pub by: Vec<Grouping>,
    /// By day if they have one, and then the costliest first.
    pub rows: Vec<Row>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Row {
    /// One for each grouping.
    pub names: Vec<String>,
    pub used: Use,
    pub unpriced_calls: u64,
}

impl Question {
    pub fn answer(&self, readers: &[Reader], models: &Models) -> Result<Report> {
        let mut report = Report { period: self.period, by: self.by.clone(), rows: Vec::new() };
        for (index, reader) in readers.iter().enumerate() {
            for earlier in &readers[..index] {
                ensure!(
                    !reader.shares_attempts_with(earlier)?,
                    "{} and {} hold the same calls, so one is a copy; name only the newer",
                    earlier.path().display(),
                    reader.path().display()
                );
            }
            let mut days = Sums::<Use>::default();
            let period = reader.add_sums(&mut days, self.period)?;
            let wanted = days
                .0
                .into_iter()
                .filter(|((_, key), _)| self.tenant.as_ref().is_none_or(|name| **name == *key.tenant));
            let rows = wanted.map(|((day_ms, key), used)| {
                let names = self.by.iter().map(|by| by.value(day_ms, &key)).collect();
                Row::priced(names, &key, used, models)
            });
            report.add(Report { period, by: Vec::new(), rows: rows.collect() });
        }
        Ok(report)
    }
}

impl Row {
    /// Calls that had no price when they were made get today's, if there is one now.
    fn priced(names: Vec<String>, key: &UseKey, mut used: Use, models: &Models) -> Self {
        let mut unpriced_calls = 0;
        if !key.is_priced {
            let tokens = Tokens {
                input: used.input_tokens,
                cache_write: used.cache_write_tokens,
                cache_read: used.cache_read_tokens,
                output: used.output_tokens,
            };
            match models.prices.of(&key.model, Service { is_fast: key.is_fast, ..Service::default() }) {
                Some(price) => used.priced_cost_usd = price.of(&tokens, 0),
                // An advisor's tokens have no calls of their own.
                None => unpriced_calls = (used.calls + used.failures + used.abandoned).max(1),
            }
        }
        Self { names, used, unpriced_calls }
    }

    fn merge(&mut self, other: &Self) {
        self.used.merge(&other.used);
        self.unpriced_calls += other.unpriced_calls;
    }

    /// A call waits anew before each attempt, and each such wait counts as one.
    pub fn mean_wait_seconds(&self) -> f64 {
        let Use { calls, refusals, failures, turned_away, abandoned, .. } = self.used;
        self.used.waited_seconds / (calls + refusals + failures + turned_away + abandoned).max(1) as f64
    }
}

impl Report {
    pub fn add(&mut self, other: Self) {
        self.period.since_ms = self.period.since_ms.min(other.period.since_ms);
        self.period.until_ms = self.period.until_ms.max(other.period.until_ms);
        let mut by_names = BTreeMap::<Vec<String>, Row>::new();
        for mut row in self.rows.drain(..).chain(other.rows) {
            by_names.entry(std::mem::take(&mut row.names)).or_default().merge(&row);
        }
        self.rows = by_names.into_iter().map(|(names, row)| Row { names, ..row }).collect();
        let day = self.by.iter().position(|&by| by == Grouping::Day);
        self.rows.sort_by(|a, b| {
            let [day_of_a, day_of_b] = [a, b].map(|row| row.names.get(day?));
            day_of_a.cmp(&day_of_b).then(b.used.priced_cost_usd.total_cmp(&a.used.priced_cost_usd))
        });
    }

    /// It has no names.
    pub fn total(&self) -> Row {
        let mut total = Row::default();
        self.rows.iter().for_each(|row| total.merge(row));
        total
    }

    /// As JSON and CSV give it.
    pub fn describe(&self, row: &Row) -> IndexMap<&'static str, Value> {
        let rounded = |figure: f64| Value::from((figure * 1e9).round() / 1e9);
        let used = &row.used;
        let names = self.by.iter().zip(&row.names).map(|(by, name)| (by.name(), name.as_str().into()));
        let figures = [
            ("calls", used.calls.into()),
            ("input_tokens", used.input_tokens.into()),
            ("cache_write_tokens", used.cache_write_tokens.into()),
            ("cache_read_tokens", used.cache_read_tokens.into()),
            ("output_tokens", used.output_tokens.into()),
            ("cost_usd", if row.unpriced_calls == 0 { rounded(used.priced_cost_usd) } else { Value::Null }),
            ("priced_cost_usd", rounded(used.priced_cost_usd)),
            ("unpriced_calls", row.unpriced_calls.into()),
            ("auto_cache_saved_usd", rounded(used.auto_cache_saved_usd)),
            ("mean_wait_seconds", rounded(row.mean_wait_seconds())),
            ("longest_wait_seconds", rounded(used.longest_wait_seconds)),
            ("refusals", used.refusals.into()),
            ("failures", used.failures.into()),
            ("turned_away", used.turned_away.into()),
            ("over_budget", used.over_budget.into()),
            ("abandoned", used.abandoned.into()),
            ("unmeasured", used.unmeasured.into()),
        ];
        names.chain(figures).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_waits_of_attempts_that_failed_do_not_raise_the_mean_above_the_longest() {
        let used = Use { calls: 1, refusals: 1, failures: 2, waited_seconds: 2.0, ..Use::default() };
        assert_eq!(Row { used, ..Row::default() }.mean_wait_seconds(), 0.5);
    }
}
