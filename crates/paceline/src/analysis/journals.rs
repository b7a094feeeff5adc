//! Finds the journals that a command is to read.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use paceline_claude::{Models, Service};
use paceline_core::{Price, Record};
use paceline_journal::{Error, Reader};

use crate::{cli::Target, proxy::Origin, state::State};

/// The named ones, or else this machine's. It says so if that is missing, or if any has lost rows.
pub fn open(named: &[PathBuf], target: &Target) -> Result<Vec<Reader>> {
    let upstream = target.config()?.upstream.map(|url| Origin::parse(&url, "--upstream")).transpose()?;
    let mut readers = Vec::new();
    let mut seen = HashSet::new();
    for path in named {
        let reader = Reader::open(journal_at(path, upstream.as_ref())?)?;
        // Named twice, its calls still count once.
        if seen.insert(reader.path().canonicalize()?) {
            readers.push(reader);
        }
    }
    if named.is_empty() {
        match Reader::open(target.state()?.journal_path()) {
            Err(error @ Error::Missing(_)) => say!(
                "paceline: {error}. Send calls through `paceline exec` or `paceline serve` first, or name \
                 the gateway's --state-dir and --upstream."
            ),
            reader => readers.push(reader?),
        }
    }
    for reader in &readers {
        if let Some(unwritten @ 1..) = reader.unwritten() {
            let path = reader.path().display();
            say!("paceline: {unwritten} rows could not be written to {path}, so the figures may be low.");
        }
    }
    Ok(readers)
}

/// Takes a journal, an upstream's folder or a whole state directory.
fn journal_at(path: &Path, upstream: Option<&Origin>) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let own = State::at(path).journal_path();
    if let Some(upstream) = upstream.filter(|_| !own.exists()) {
        return Ok(State::of(path, upstream).journal_path());
    }
    let mut found = State::all(path).map(|state| state.journal_path()).filter(|journal| journal.exists());
    let first = found.next().filter(|_| !own.exists());
    // Copying loses the times that tell which was used last.
    ensure!(
        first.is_none() || found.next().is_none(),
        "{} holds several journals; name each that you mean, or pick one with --upstream",
        path.display()
    );
    Ok(first.unwrap_or(own))
}

/// Today's, for an attempt's model.
pub fn price_of(Record { attempt, details, .. }: &Record, models: &Models) -> Option<Price> {
    let prompt_tokens = attempt.tokens.map_or(attempt.estimated_input, |tokens| tokens.prompt());
    let service = Service { is_fast: attempt.pool.ends_with("/fast"), prompt_tokens, ..Service::default() };
    models.prices.of(&details.model, service)
}
