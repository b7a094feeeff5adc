//! Letters as `list` and `show` print them.

use std::io::{self, Write};

use anyhow::Result;
use jiff::Timestamp;
use paceline_journal::{Error, Letter, text::printable};
use serde::Serialize;
use serde_json::value::RawValue;

use super::{PAGE, export::obstacle};
use crate::print::{table, write_json};

/// A page at a time, so that memory does not grow with their number.
pub fn list(
    out: &mut impl Write,
    letters: impl Iterator<Item = Result<Letter, Error>>,
    json: bool,
) -> Result<()> {
    let mut letters = letters.peekable();
    if json {
        write!(out, "[")?;
        for (index, letter) in letters.enumerate() {
            write!(
                out,
                "{}{}",
                if index == 0 { "" } else { "," },
                printable(&serde_json::to_string(&letter?)?)
            )?;
        }
        writeln!(out, "]")?;
        return Ok(out.flush()?);
    }
    if letters.peek().is_none() {
        writeln!(out, "No dead letters.")?;
    }
    let row = |letter: Letter| {
        [
            letter.id.to_string(),
            time(letter.ended_ms),
            letter.cause.clone(),
            letter.model.clone(),
            letter.tenant.clone().unwrap_or_default(),
            letter.history.iter().filter(|step| step.attempt > 0).count().to_string(),
            obstacle(&letter).unwrap_or("yes").to_owned(),
            source(&letter).unwrap_or_default(),
        ]
    };
    while letters.peek().is_some() {
        let page: Vec<_> = letters.by_ref().take(PAGE).collect::<Result<_, _>>()?;
        let header = ["id", "time", "cause", "model", "tenant", "attempts", "exportable", "input"];
        write_table(out, header, page.into_iter().map(row))?;
    }
    Ok(out.flush()?)
}

pub fn show(out: &mut impl Write, letter: &Letter, body: Option<String>, json: bool) -> Result<()> {
    #[derive(Serialize)]
    struct Whole<'a> {
        #[serde(flatten)]
        letter: &'a Letter,
        body: Option<Box<RawValue>>,
    }
    let body = body.map(|body| body.replace(['\n', '\r', '\t'], " "));
    if json {
        return write_json(
            out,
            &Whole { letter, body: body.and_then(|body| RawValue::from_string(body).ok()) },
        );
    }
    let facts = [
        ("letter", letter.id.to_string()),
        ("state", if letter.is_open { "open" } else { "expected back" }.to_owned()),
        ("time", time(letter.ended_ms)),
        ("cause", letter.cause.clone()),
        ("model", letter.model.clone()),
        ("tenant", letter.tenant.clone().unwrap_or_else(|| "none".into())),
        ("input", source(letter).unwrap_or_else(|| "none".into())),
        ("body hash", letter.body_hash.clone()),
        ("exportable", obstacle(letter).unwrap_or("yes").to_owned()),
    ];
    facts.iter().try_for_each(|(name, value)| writeln!(out, "{name:<12}{}", printable(value)))?;
    let rows = letter.history.iter().map(|step| {
        [
            time(step.ended_ms),
            if step.attempt == 0 { "not sent".into() } else { step.attempt.to_string() },
            step.sdk_retries.to_string(),
            step.status.map(|status| status.to_string()).unwrap_or_default(),
            step.cause.clone().unwrap_or_default(),
            step.request_id.clone().unwrap_or_default(),
            step.message.clone().unwrap_or_default(),
        ]
    });
    writeln!(out)?;
    write_table(out, ["time", "attempt", "SDK retries", "status", "cause", "request id", "message"], rows)?;
    Ok(body.map_or(Ok(()), |body| writeln!(out, "\n{}", printable(&body)))?)
}

fn source(letter: &Letter) -> Option<String> {
    letter.source.as_ref().map(|source| format!("{}:{}", source.file, source.line))
}

fn write_table<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    writeln!(out, "{}", table(header, rows.map(|row| row.map(|cell| printable(&cell))), N))
}

fn time(ms: u64) -> String {
    Timestamp::from_second((ms / 1_000) as i64).unwrap_or_default().to_string()
}
