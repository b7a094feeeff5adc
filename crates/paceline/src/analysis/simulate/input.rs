//! Reads traffic from journals, a batch file or a trace, and tells them apart by their content.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, BufRead, Cursor, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use paceline_claude::Models;
use paceline_core::Tokens;
use paceline_journal::{
    Reader,
    text::{number, printable},
};
use paceline_simulator::{
    trace::{self, Arrival, DateOrder, Hints, InputIncludes, TimeUnit},
    what_if::{Call, MOST_CALLS, Program, Recording, Traffic},
};

use crate::{
    analysis::journals,
    cli::Target,
    cli::period::PeriodFlags,
    files::{
        CacheForecast,
        lines::{self, Lines, name_of},
        written_for_hour,
    },
};

const INPUT: &str = "Input";
const SQLITE_MARK: &[u8; 15] = b"SQLite format 3";
/// Enough of a file to hold the names in its first line.
const PEEK_BYTES: u64 = 1 << 20;
const USUAL_REPLY: u64 = 500;

#[derive(Args)]
pub struct Input {
    /// A trace (CSV or JSON Lines), a batch file, or journals of gateways; - is standard input [default: this machine's journal]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten, next_help_heading = INPUT)]
    period: PeriodFlags,
    /// The mean length of a batch's replies, up to each request's max_tokens [default: 500]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000), help_heading = INPUT)]
    reply_tokens: Option<u64>,
    /// The model of a trace that names none
    #[arg(long, value_name = "NAME", default_value = "claude-sonnet-5", help_heading = INPUT)]
    model: String,
    /// What a trace's times count, if they are plain numbers
    #[arg(long, value_name = "UNIT", help_heading = INPUT)]
    time_unit: Option<TimeUnit>,
    /// How to read a date such as 01/02/2026
    #[arg(long, value_name = "ORDER", help_heading = INPUT)]
    date_order: Option<DateOrder>,
    /// What a trace's count of input includes [default: by the names of its columns]
    #[arg(long, value_name = "WHAT", help_heading = INPUT)]
    input_includes: Option<InputIncludes>,
}

impl Input {
    /// The kind of input, and its traffic by pool.
    pub(super) fn read(
        &self,
        target: &Target,
        models: &Models,
        takes_rounded_times: bool,
    ) -> Result<(&'static str, Vec<Traffic>)> {
        let (source, pools) = match &self.files[..] {
            [path] if !is_journal(path) => {
                ensure!(!self.period.is_given(), "--since and --until are for journals only");
                let hints = Hints {
                    time_unit: self.time_unit,
                    date_order: self.date_order,
                    input_includes: self.input_includes,
                    takes_rounded_times,
                };
                self.read_file(path, models, hints)?
            }
            _ => ("journal", self.read_journals(target, models)?),
        };
        ensure!(
            self.reply_tokens.is_none() || source == "batch",
            "--reply-tokens is for batch files only; a {source} states its replies"
        );
        Ok((source, pools))
    }

    fn read_journals(&self, target: &Target, models: &Models) -> Result<Vec<Traffic>> {
        for path in &self.files {
            ensure!(
                is_journal(path),
                "{} is not a journal; give traces and batch files one at a time",
                name_of(path)
            );
        }
        let readers = journals::open(&self.files, target)?;
        ensure!(!readers.is_empty(), "there is nothing to replay. Name a trace or a batch file");
        let mut recording = Recording::default();
        Reader::merge(&readers, self.period.resolve(jiff::tz::TimeZone::system())?, |record| {
            if recording.calls() <= MOST_CALLS {
                recording.add(record, journals::price_of(record, models));
            }
        })?;
        ensure!(
            recording.calls() <= MOST_CALLS,
            "the journal has over {MOST_CALLS} calls; take fewer with --since"
        );
        let pools = recording.finish();
        let when = if self.period.is_given() { " in that time" } else { "" };
        ensure!(!pools.is_empty(), "the journal has no calls{when}");
        Ok(pools)
    }

    fn read_file(&self, path: &Path, models: &Models, hints: Hints) -> Result<(&'static str, Vec<Traffic>)> {
        let name = name_of(path);
        let open = || {
            let mut input = lines::open(path)?;
            let mut start = Vec::new();
            input.by_ref().take(PEEK_BYTES).read_to_end(&mut start)?;
            io::Result::Ok((is_batch(&start), Cursor::new(start).chain(input)))
        };
        let unreadable = || format!("cannot read {name}");
        match open().with_context(unreadable)? {
            (true, input) => Ok(("batch", self.read_batch(Lines::new(&name, Box::new(input)), models)?)),
            (false, input) => Ok(("trace", self.read_trace(input, models, hints).with_context(unreadable)?)),
        }
    }

    fn read_trace(&self, input: impl BufRead, models: &Models, hints: Hints) -> Result<Vec<Traffic>> {
        let trace = trace::read(input, hints)?;
        let mut pools: BTreeMap<_, Vec<Call>> = BTreeMap::new();
        for arrival in &trace.arrivals {
            let model = models.model(arrival.model.as_deref().unwrap_or(&self.model), false);
            let Arrival { input, cache_write, cache_read, output, .. } = *arrival;
            let tokens = Tokens { input: input - cache_write, cache_write, cache_read, output };
            let price = models.price(&model, tokens.prompt());
            let call = Call::of(tokens, arrival.written_for_hour, model.cache_reads_count, price);
            pools.entry(model.pool).or_default().push(Call { at: arrival.seconds, ..call });
        }
        let with_note = |(pool, calls)| Traffic {
            notes: [trace.columns.clone()].into_iter().chain(trace.assumption.clone()).collect(),
            ..traffic(pool, calls)
        };
        Ok(pools.into_iter().map(with_note).collect())
    }

    fn read_batch(&self, mut lines: Lines, models: &Models) -> Result<Vec<Traffic>> {
        let mean_reply = self.reply_tokens.unwrap_or(USUAL_REPLY);
        let mut ids = HashMap::new();
        let mut cache = CacheForecast::default();
        let mut pools: BTreeMap<_, (Vec<Call>, Option<u64>)> = BTreeMap::new();
        let name = lines.name.clone();
        for (index, line) in (&mut lines).enumerate() {
            ensure!(index < MOST_CALLS, "{name} has over {MOST_CALLS} requests; use a part of it");
            let line = line?;
            let id = Some(&line.custom_id).filter(|id| !id.is_null()).map(|id| printable(&id.to_string()));
            if let Some((first, id)) = id.and_then(|id| Some((ids.insert(id.clone(), line.number)?, id))) {
                bail!("line {} of {name} repeats the custom_id {id} of line {first}", line.number);
            }
            let request = line.read(models)?;
            let longest = request.max_tokens.with_context(|| {
                format!("line {} of {name} needs a whole number for max_tokens", line.number)
            })?;
            // Replies vary fivefold. Steps of the golden ratio cover that range evenly at any count.
            let spread = (1.0 + 4.0 * ((index as f64 + 0.5) * 0.618_033_988_75).fract()) / 3.0;
            let output = ((mean_reply as f64 * spread).round() as u64).max(1).min(longest);
            let tokens = Tokens { output, ..cache.add(&request) };
            let price = models.price(&request.model, tokens.prompt());
            let for_hour = written_for_hour(&request, tokens);
            let (calls, max_tokens) = pools.entry(request.model.pool).or_default();
            *max_tokens = request.max_tokens.max(*max_tokens);
            calls.push(Call::of(tokens, for_hour, request.model.cache_reads_count, price));
        }
        let note = format!(
            "Input is estimated. Replies are taken to average {} tokens, within max_tokens; --reply-tokens changes that.",
            number(mean_reply as f64)
        );
        let batch = |(pool, (calls, max_tokens))| Traffic {
            is_batch: true,
            max_tokens,
            notes: vec![note.clone()],
            ..traffic(pool, calls)
        };
        Ok(pools.into_iter().map(batch).collect())
    }
}

fn traffic(pool: Arc<str>, mut calls: Vec<Call>) -> Traffic {
    let start = calls[0].at;
    calls.iter_mut().for_each(|call| call.at -= start);
    Traffic {
        pool: pool.to_string(),
        programs: vec![Program { calls, ..Program::default() }],
        ..Traffic::default()
    }
}

/// A pipe is never one, and must not be read twice.
fn is_journal(path: &Path) -> bool {
    let mut start = [0; SQLITE_MARK.len()];
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    path.is_dir() || (is_read && &start == SQLITE_MARK)
}

/// By names alone, so that a broken first line is still reported in a batch's terms.
fn is_batch(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    let first = match trace::first_json_line(&text).unwrap_or_default() {
        // It is indented.
        "{" | "[{" => &*text,
        line => line,
    };
    // A log of calls may hold their prompts too.
    let has_counts =
        [r#""completion_tokens":"#, r#""output_tokens":"#].iter().any(|name| first.contains(name));
    let has_request =
        [r#""params""#, r#""messages""#, r#""custom_id""#].iter().any(|name| first.contains(name));
    has_request && !has_counts && !trace::is_logged_call(first)
}
