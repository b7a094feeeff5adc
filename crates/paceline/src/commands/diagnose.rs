//! The diagnosis of what the journal holds: as text, as JSON, or as a page to share.

use std::{
    fs,
    io::{Write, stdout},
    path::PathBuf,
};

use anyhow::{Context, Result};
use clap::Args;
use jiff::{Span, SpanRelativeTo};
use paceline_journal::{Error, Reader, diagnosis::Diagnosis};

use super::Target;
use crate::admin::{self, now_ms};

#[derive(Args)]
pub struct Diagnose {
    /// How far back to look, such as 90s, 15m, 2h or 7d [default: all that is kept]
    #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
    since: Option<u64>,
    /// Print the diagnosis as JSON
    #[arg(long)]
    json: bool,
    /// Also write a self-contained report with plots. Ids are masked
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

fn parse_milliseconds(text: &str) -> Result<u64, &'static str> {
    let duration = text.parse().and_then(|span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let milliseconds = duration.ok().and_then(|duration| duration.as_millis().try_into().ok());
    milliseconds.ok_or("give a number and a unit, such as 90s, 15m, 2h or 7d")
}

impl Diagnose {
    pub fn run(self) -> Result<()> {
        let diagnosis = self.read()?;
        if let Some(path) = &self.html {
            fs::write(path, admin::report(&diagnosis)?)
                .with_context(|| format!("cannot write the report to {}", path.display()))?;
            say!("Wrote the report to {}.", path.display());
        }
        match self.json {
            true => writeln!(stdout(), "{}", serde_json::to_string(&diagnosis)?)?,
            false => write!(stdout(), "{diagnosis}")?,
        }
        Ok(())
    }

    fn read(&self) -> Result<Diagnosis> {
        let reader = match Reader::open(self.target.state()?.journal_path()) {
            Err(missing @ Error::Missing(_)) => {
                say!(
                    "paceline: {missing}. Send calls through `paceline exec` or `paceline serve` first, or name \
                     the gateway's --state-dir and --upstream."
                );
                return Ok(Diagnosis::default());
            }
            reader => reader?,
        };
        let diagnosis =
            admin::diagnose(&reader, self.since.map_or(0, |since| now_ms().saturating_sub(since)))?;
        if let Some(unwritten @ 1..) = reader.unwritten() {
            say!(
                "paceline: {unwritten} rows could not be written to this journal, so its figures may be low."
            );
        }
        if diagnosis.pools.is_empty() {
            match self.since {
                Some(_) => say!("paceline: leave out --since to look at all that is kept."),
                None => say!("paceline: send calls through `paceline exec` or `paceline serve` first."),
            }
        }
        Ok(diagnosis)
    }
}
