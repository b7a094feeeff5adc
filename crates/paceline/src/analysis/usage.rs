//! What was used and what it cost, as a table, CSV or JSON.

mod report;

use std::{
    collections::HashSet,
    io::{Write, stdout},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use csv::{QuoteStyle, WriterBuilder};
use jiff::{Timestamp, tz::TimeZone};
use paceline_journal::{
    Period,
    text::{count, dollars, number, printable, span},
};
pub use report::{Grouping, Question};
use report::{Report, Row};
use serde_json::Value;

use super::journals;
use crate::{
    admin::{AdminFlags, Snapshot},
    cli::{Target, period::PeriodFlags},
    print,
};

#[derive(Args)]
pub struct Usage {
    /// Journals or state directories of several gateways, to add up [default: this machine's]
    #[arg(value_name = "JOURNAL", conflicts_with = "admin")]
    journals: Vec<PathBuf>,
    /// What each row stands for. Give several with commas
    #[arg(long, value_name = "WHAT", value_delimiter = ',', default_value = "tenant", ignore_case = true)]
    by: Vec<Grouping>,
    #[command(flatten)]
    period: PeriodFlags,
    /// Count only this tenant's calls
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// How to print it
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// The same as --format csv
    #[arg(long, conflicts_with_all = ["format", "json"])]
    csv: bool,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        // Budgets count days in UTC, and so do the sums.
        let question =
            Question { period: self.period.resolve(TimeZone::UTC)?, tenant: self.tenant, by: self.by };
        let gateways = self.admin.all()?;
        let readers =
            if gateways.is_empty() { journals::open(&self.journals, &self.target)? } else { Vec::new() };
        ensure!(!(readers.is_empty() && gateways.is_empty()), "there is no journal to count from");
        let mut report = question.answer(&readers, &self.target.config()?.models())?;
        let mut instances = HashSet::new();
        for gateway in gateways {
            let status: Snapshot = gateway.ask("status", &()).await?;
            ensure!(
                instances.insert(status.instance),
                "two --admin addresses lead to one gateway, whose calls would be counted twice"
            );
            report.add(gateway.ask("usage", &question).await?);
        }
        if report.period != question.period {
            say!(
                "paceline: only daily sums are left of that time, so the figures cover {}.",
                in_words(report.period)
            );
        }
        if report.rows.is_empty() && question.tenant.is_some() {
            say!("paceline: no calls have that tenant's name; leave out --tenant to see the names.");
        }
        if let unpriced @ 1.. = report.total().unpriced_calls {
            say!(
                "paceline: the cost of {} is unknown, since a model has no price; set it under [prices] in the settings.",
                count(unpriced, "call")
            );
        }
        if let unmeasured @ 1.. = report.total().used.unmeasured {
            say!(
                "paceline: the tokens and cost leave out {} that gave no usage but may have been billed, as when a caller times out.",
                count(unmeasured, "call")
            );
        }
        match self.format {
            format if self.json || format == Format::Json => write_json(&report),
            format if self.csv || format == Format::Csv => write_csv(&report),
            _ => write_table(&report),
        }
    }
}

fn moments(period: Period) -> [Option<Timestamp>; 2] {
    let ends = [(period.since_ms, Period::ALL.since_ms), (period.until_ms, Period::ALL.until_ms)];
    ends.map(|(ms, open)| Timestamp::from_second((ms / 1_000) as i64).ok().filter(|_| ms != open))
}

fn in_words(period: Period) -> String {
    let [since, until] =
        moments(period).map(|moment| moment.map(|moment| moment.strftime("%F %R UTC").to_string()));
    format!("{} until {}", since.unwrap_or("the beginning".into()), until.unwrap_or("now".into()))
}

fn write_json(report: &Report) -> Result<()> {
    let mut all = report.describe(&report.total());
    let [since, until] = moments(report.period).map(|moment| moment.map(|moment| moment.to_string()));
    all.insert("since", since.into());
    all.insert("until", until.into());
    all.insert(
        "rows",
        serde_json::to_value(Vec::from_iter(report.rows.iter().map(|row| report.describe(row))))?,
    );
    print::write_json(stdout(), &all)
}

fn write_csv(report: &Report) -> Result<()> {
    let mut csv = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(Vec::new());
    let blank = Row { names: vec![String::new(); report.by.len()], ..Row::default() };
    csv.write_record(report.describe(&blank).keys())?;
    for row in &report.rows {
        csv.write_record(report.describe(row).values().map(|value| match value {
            Value::Null => String::new(),
            Value::String(name) => as_text(name),
            figure => figure.to_string(),
        }))?;
    }
    Ok(stdout().write_all(&csv.into_inner()?)?)
}

/// A spreadsheet runs a cell that begins with any of several signs, however it is quoted.
fn as_text(name: &str) -> String {
    let name = printable(name);
    if name.starts_with(char::is_alphanumeric) { name } else { format!("'{name}") }
}

fn write_table(report: &Report) -> Result<()> {
    if report.rows.is_empty() {
        return Ok(writeln!(stdout(), "No calls were recorded from {}.", in_words(report.period))?);
    }
    let figures = [
        "calls",
        "input",
        "cache write",
        "cache read",
        "output",
        "cost",
        "saved",
        "mean wait",
        "longest",
        "429s",
        "failed",
        "unsent",
    ];
    let heads = report.by.iter().map(|by| by.name()).chain(figures);
    let mut rows = Vec::new();
    let mut total = Row { names: vec![String::new(); report.by.len()], ..report.total() };
    total.names[0] = "Total".into();
    for row in report.rows.iter().chain([&total]) {
        let used = &row.used;
        let counts = |counts: &[u64]| Vec::from_iter(counts.iter().map(|&count| number(count as f64)));
        let cost = match row.unpriced_calls + used.unmeasured {
            0 => dollars(used.priced_cost_usd),
            _ if used.priced_cost_usd > 0.0 => format!("over {}", dollars(used.priced_cost_usd)),
            _ => "unknown".into(),
        };
        rows.push(
            [
                row.names.iter().map(|name| printable(name)).collect(),
                counts(&[
                    used.calls,
                    used.input_tokens,
                    used.cache_write_tokens,
                    used.cache_read_tokens,
                    used.output_tokens,
                ]),
                vec![
                    cost,
                    dollars(used.auto_cache_saved_usd),
                    span(row.mean_wait_seconds()),
                    span(used.longest_wait_seconds),
                ],
                counts(&[used.refusals, used.failures, used.turned_away + used.over_budget]),
            ]
            .concat(),
        );
    }
    Ok(writeln!(
        stdout(),
        "From {}:\n\n{}",
        in_words(report.period),
        print::table(heads, rows, report.by.len())
    )?)
}
