//! The one reader of traces: CSV or JSON Lines with a time and token counts for each call.

mod cache;
mod columns;
mod nested;
mod numbers;
mod rows;
mod session;
mod spans;
mod times;

use std::{io::Read, sync::Arc};

use anyhow::{Context, Result, ensure};
use cache::Counts;
pub use cache::InputIncludes;
use columns::{Field, Row};
pub use rows::{first_json_line, is_logged_call};
use times::Times;
pub use times::{DateOrder, TimeUnit};

use crate::what_if::MOST_CALLS;

const MOST_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    /// Since the first call.
    pub seconds: f64,
    /// Cache writes included.
    pub input: u64,
    pub cache_write: u64,
    /// The part of that which is kept for an hour.
    pub written_for_hour: u64,
    pub cache_read: u64,
    pub output: u64,
    pub model: Option<Arc<str>>,
}

/// What a file may leave open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub input_includes: Option<InputIncludes>,
    pub takes_rounded_times: bool,
}

#[derive(Debug)]
pub struct Trace {
    /// In order of time, and at least one.
    pub arrivals: Vec<Arrival>,
    /// Those that were used, as a sentence.
    pub columns: String,
    /// What had to be taken for granted, as a sentence.
    pub assumption: Option<String>,
}

/// `input` is unpacked text.
pub fn read(input: impl Read, hints: Hints) -> Result<Trace> {
    let mut bytes = Vec::new();
    input.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is over 512 MB; use a part of it");
    ensure!(!bytes.contains(&0), "it is not UTF-8 text; save it as CSV in UTF-8");
    // Columns that play no part may be in any encoding.
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n") + "\n";
    drop(bytes);

    let mut calls = Vec::new();
    let mut models = Vec::new();
    let mut times = Times::new(hints);
    let columns = rows::for_each(&text, &mut |line, row| {
        ensure!(calls.len() < MOST_CALLS, "it has over {MOST_CALLS} calls; use a part of it");
        models.push(row.get(Field::Model).map(Arc::from));
        let mut add = || {
            times.add(line, row.needed(Field::Time)?)?;
            counts(&row).map(|counts| calls.push(counts))
        };
        add().with_context(|| format!("line {line}"))
    })?;
    let columns = columns.context("it holds no calls")?;
    let (seconds, assumption) = times.finish(columns.unit)?;
    let includes = cache::decide(&calls, hints.input_includes)?;
    let arrival = |((call, model), seconds): ((Counts, _), _)| Arrival {
        seconds,
        input: call.charged_input(includes.unwrap_or(InputIncludes::Nothing)),
        cache_write: call.cache_write,
        written_for_hour: call.written_for_hour,
        cache_read: call.cache_read,
        output: call.output,
        model,
    };
    let mut arrivals: Vec<_> = calls.into_iter().zip(models).zip(seconds).map(arrival).collect();
    arrivals.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let columns = columns.describe() + includes.map_or("", InputIncludes::describe);
    Ok(Trace { arrivals, columns, assumption })
}

fn counts(row: &Row) -> Result<Counts> {
    let needed = |field| numbers::tokens(row.needed(field)?);
    let optional = |field| row.get(field).map_or(Ok(0), numbers::tokens);
    let written_for_hour = optional(Field::CacheWrite1h)?;
    let cache_write = match row.get(Field::CacheWrite) {
        Some(total) => numbers::tokens(total)?,
        None => optional(Field::CacheWrite5m)? + written_for_hour,
    };
    Ok(Counts {
        input: needed(Field::Input)?,
        cache_read: optional(Field::CacheRead)?,
        cache_write,
        written_for_hour,
        output: needed(Field::Output)?,
        // It may be a price.
        total: needed(Field::Total).ok(),
        convention: row.convention,
    })
}

/// A value for a message: short, and harmless to a terminal.
fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(60).collect::<String>())
}
