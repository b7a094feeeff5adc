//! Finds the API errors in any text, and says what each means and what helps.

mod advice;
mod clues;
pub mod finding;
mod report;
pub mod scanner;
mod wrapping;

use std::{
    io::{self, BufRead, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;

use self::{finding::Finding, report::Report, scanner::Scanner, wrapping::Unwrapper};
use crate::files::lines;

/// A longer line is read in pieces of this size.
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Args)]
pub struct Explain {
    /// curl's output, an error body, an SDK's error or a whole log, plain or gzip; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Print one line of JSON for each error
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let name =
            if self.file == Path::new("-") { "standard input".into() } else { format!("{:?}", self.file) };
        let input = lines::open(&self.file).with_context(|| format!("cannot read {name}"))?;
        let mut out = io::stdout().lock();
        let mut report = Report::default();
        let mut show = |finding: Finding| {
            if self.json {
                return writeln!(out, "{}", serde_json::to_string(&finding)?);
            }
            report.add(finding);
            Ok(())
        };
        let mut has_errors = false;
        let mut last_success = None;
        let outcome = scan(input, |finding| {
            if finding.is_error {
                has_errors = true;
                return show(finding);
            }
            last_success = Some(finding);
            Ok(())
        });
        match last_success {
            _ if has_errors => {}
            Some(success) => show(success)?,
            None if outcome.is_err() => {}
            None if self.json => say!("paceline: no Claude API error found in {name}"),
            None => writeln!(out, "No Claude API error found in {name}, and no rate-limit headers.")?,
        }
        // What came before a damaged part is still worth showing.
        report.write(&mut out)?;
        outcome.with_context(|| format!("stopped before the end of {name}"))
    }
}

fn scan(mut input: impl BufRead, mut found: impl FnMut(Finding) -> io::Result<()>) -> io::Result<()> {
    let mut scanner = Scanner::default();
    let mut line = Vec::new();
    let mut number = 1;
    let mut unwrapper = Unwrapper::default();
    let outcome = loop {
        line.clear();
        let outcome = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        // Text copied from a web page has no-break spaces, and a progress bar ends its lines with CR alone.
        for part in
            String::from_utf8_lossy(&line).replace('\u{a0}', " ").trim_end_matches(['\r', '\n']).split('\r')
        {
            for (number, line) in unwrapper.push(number, part) {
                scanner
                    .read_line(number, line.trim_end())
                    .iter()
                    .filter_map(Finding::of)
                    .try_for_each(&mut found)?;
            }
        }
        number += u64::from(line.ends_with(b"\n"));
        if !matches!(outcome, Ok(1..)) {
            break outcome;
        }
    };
    let last = unwrapper.finish().map(|(number, line)| scanner.read_line(number, &line)).unwrap_or_default();
    last.iter().chain(&scanner.finish()).filter_map(Finding::of).try_for_each(found)?;
    outcome.map(drop)
}
