//! The one reader of traces: CSV or JSON Lines with a time and token counts for each call.

mod numbers;
mod rows;
mod times;

use std::{io::Read, sync::Arc};

use anyhow::{Context, Result, ensure};
pub use rows::first_json_line;
use rows::{Field, Row};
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
    pub cache_read: u64,
    pub output: u64,
    pub model: Option<Arc<str>>,
}

/// What a file may leave open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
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

    let (mut arrivals, mut times) = (Vec::new(), Times::new(hints));
    let columns = rows::for_each(&text, &mut |line, row| {
        ensure!(arrivals.len() < MOST_CALLS, "it has over {MOST_CALLS} calls; use a part of it");
        let mut add = || {
            times.add(line, row.needed(Field::Time)?)?;
            arrival(&row).map(|arrival| arrivals.push(arrival))
        };
        add().with_context(|| format!("line {line}"))
    })?;
    let columns = columns.context("it holds no calls")?;
    let (seconds, assumption) = times.finish(columns.unit)?;
    arrivals.iter_mut().zip(seconds).for_each(|(arrival, seconds)| arrival.seconds = seconds);
    arrivals.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(Trace { arrivals, columns: columns.describe(), assumption })
}

fn arrival(row: &Row) -> Result<Arrival> {
    let needed = |field| numbers::tokens(row.needed(field)?);
    let optional = |field| row.get(field).map_or(Ok(0), numbers::tokens);
    let written = match row.get(Field::CacheWrite) {
        Some(total) => numbers::tokens(total)?,
        None => optional(Field::CacheWrite5m)? + optional(Field::CacheWrite1h)?,
    };
    Ok(Arrival {
        seconds: 0.0,
        input: needed(Field::Input)? + written,
        cache_read: optional(Field::CacheRead)?,
        output: needed(Field::Output)?,
        model: row.get(Field::Model).map(Arc::from),
    })
}

/// A value for a message: short, and harmless to a terminal.
fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(60).collect::<String>())
}
