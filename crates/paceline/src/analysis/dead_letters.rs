//! The calls that ran out of attempts or time: look at them, run them again, or forget them.

pub(crate) mod export;
mod text;

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use export::{export, is_export};
use paceline_journal::{Error, Letter, Reader, purge_letters, text::count};
use text::{list, show};

use crate::{
    admin::{AdminClient, AdminFlags, LetterQuestion},
    cli::Target,
    files::OutputFile,
    print::write_json,
};

/// Letters that are read at once, and listed under one heading.
const PAGE: usize = 5_000;

#[derive(Args)]
pub struct DeadLetters {
    #[command(subcommand)]
    action: Option<Action>,
    /// Give the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// List the open letters, newest first. It shows no prompt
    #[command(after_help = "Example:\n  paceline dead-letters list --limit 20")]
    List {
        /// Show only the newest
        #[arg(long, value_name = "COUNT")]
        limit: Option<usize>,
    },
    /// Show one letter with its attempts and, if it was kept, its body
    #[command(after_help = "Example:\n  paceline dead-letters show 12")]
    Show {
        /// As `list` gives it
        id: i64,
    },
    /// Write the open letters as Message Batches lines, ready to be run again
    #[command(after_help = "Example:\n  paceline dead-letters export -o again.jsonl")]
    Export {
        /// A file for them, which only its owner can read. It replaces an earlier export [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Remove letters, and overwrite what they held
    #[command(after_help = "Example:\n  paceline dead-letters purge 12 13")]
    Purge {
        /// The letters to remove [default: all, with the calls that may still come back]
        ids: Vec<i64>,
    },
}

impl DeadLetters {
    pub async fn run(self) -> Result<()> {
        match self.admin.one()? {
            Some(gateway) => self.ask(&gateway).await,
            None => self.read_journal(),
        }
    }

    async fn ask(self, gateway: &AdminClient) -> Result<()> {
        match self.action.unwrap_or(Action::List { limit: None }) {
            Action::List { limit } => {
                let question = LetterQuestion { before: i64::MAX, limit: limit.unwrap_or(usize::MAX) };
                let letters: Vec<Letter> = gateway.ask("letters", &question).await?;
                list(&mut BufWriter::new(io::stdout()), letters.into_iter().map(Ok), self.json)
            }
            Action::Show { id } => {
                let question = LetterQuestion { before: id.saturating_add(1), limit: 1 };
                let letters: Vec<Letter> = gateway.ask("letters", &question).await?;
                let letter =
                    letters.first().filter(|letter| letter.id == id).with_context(|| no_letter(id))?;
                show(&mut io::stdout(), letter, None, self.json)
            }
            Action::Export { .. } | Action::Purge { .. } => {
                bail!(
                    "the admin port shows no prompt and changes nothing, so export and purge must run on the gateway's own host"
                )
            }
        }
    }

    fn read_journal(self) -> Result<()> {
        let state = match self.action {
            Some(Action::Purge { .. }) => self.target.certain_state()?,
            _ => self.target.state()?,
        };
        let path = state.journal_path();
        let reader = match Reader::open(&path) {
            Err(missing @ Error::Missing(_)) => {
                say!("paceline: {missing}, so there are no letters; check --state-dir and --upstream");
                None
            }
            reader => Some(reader?),
        };
        let reader = reader.as_ref();
        let out = &mut BufWriter::new(io::stdout().lock());
        match self.action.unwrap_or(Action::List { limit: None }) {
            Action::List { limit } => {
                list(out, open_letters(reader)?.take(limit.unwrap_or(usize::MAX)), self.json)?;
            }
            Action::Show { id } => {
                let (letter, body) = find(reader, id)?;
                show(out, &letter, body, self.json)?;
            }
            Action::Export { output: None } => _ = export(|| Ok(&mut *out), reader)?,
            Action::Export { output: Some(path) } => {
                let file = OutputFile::check(&path, "an export", is_export)?;
                let exported = export(|| Ok(BufWriter::new(file.create_private()?)), reader)
                    .with_context(|| format!("cannot export to {}", path.display()))?;
                if exported == 0 {
                    // After a purge, the last export is the only copy of its prompts.
                    let is_filled = path.metadata().is_ok_and(|file| file.len() > 0);
                    ensure!(!is_filled, "no letter was exported, so {} is left as it is", path.display());
                    file.create_private()?;
                }
            }
            Action::Purge { ids } => {
                for &id in &ids {
                    find(reader, id).context("nothing was purged")?;
                }
                let purged = reader.map_or(Ok(0), |_| purge_letters(&path, &ids))?;
                if self.json {
                    write_json(&mut *out, &BTreeMap::from([("purged", purged)]))?;
                } else {
                    writeln!(out, "Purged {}.", count(purged as u64, "letter"))?;
                }
            }
        }
        Ok(out.flush()?)
    }
}

fn find(reader: Option<&Reader>, id: i64) -> Result<(Letter, Option<String>)> {
    reader.map(|reader| reader.letter(id)).transpose()?.flatten().with_context(|| no_letter(id))
}

fn no_letter(id: i64) -> String {
    format!("there is no letter {id}; `dead-letters list` gives the ids")
}

/// Newest first. It says what else there is, since a list that seems whole would mislead.
fn open_letters(reader: Option<&Reader>) -> Result<impl Iterator<Item = Result<Letter, Error>>> {
    if let Some((_, expected @ 1..)) = reader.map(Reader::count_letters).transpose()? {
        say!(
            "paceline: the list leaves out {} turned away, which may still come back",
            count(expected, "call")
        );
    }
    if let Some(unwritten @ 1..) = reader.and_then(Reader::unwritten) {
        say!("paceline: the journal could not write {}, so letters may be missing", count(unwritten, "row"));
    }
    let first = reader.map(|reader| reader.letters(PAGE));
    let pages = std::iter::successors(first, move |page| {
        Some(reader?.letters_before(page.as_ref().ok()?.last()?.id, PAGE))
    });
    Ok(pages.flat_map(|page| {
        page.map_or_else(|error| vec![Err(error)], |letters| letters.into_iter().map(Ok).collect())
    }))
}
