//! The calls that ran out of attempts or time: look at them, run them again, or forget them.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use comfy_table::{Table, presets::NOTHING};
use jiff::Timestamp;
use paceline_journal::{
    Error, Letter, Reader, purge_letters,
    text::{count, printable},
};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    admin::{AdminClient, AdminFlags, LetterQuestion},
    cli::Target,
    files::OutputFile,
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
        /// A file for them, which only its owner can read [default: standard output]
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
                let found = reader.map(|reader| reader.letter(id)).transpose()?.flatten();
                let (letter, body) = found.with_context(|| no_letter(id))?;
                show(out, &letter, body, self.json)?;
            }
            Action::Export { output: None } => export(out, reader)?,
            Action::Export { output: Some(path) } => {
                let file = OutputFile::check(&path, "an export", is_export)?;
                // After a purge, the last export is the only copy of its prompts.
                let is_filled = path.metadata().is_ok_and(|file| file.len() > 0);
                let newest = reader.map(|reader| reader.letters(1)).transpose()?.unwrap_or_default();
                ensure!(
                    !(is_filled && newest.is_empty()),
                    "there are no letters, so {} is left as it is",
                    path.display()
                );
                export(&mut BufWriter::new(file.create_private()?), reader)
                    .with_context(|| format!("cannot export to {}", path.display()))?;
            }
            Action::Purge { ids } => {
                let purged = reader.map_or(Ok(0), |_| purge_letters(&path, &ids))?;
                if self.json {
                    write_json(out, &BTreeMap::from([("purged", purged)]))?;
                } else {
                    writeln!(out, "Purged {}.", count(purged as u64, "letter"))?;
                }
            }
        }
        Ok(out.flush()?)
    }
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

/// A page at a time, so that memory does not grow with their number.
fn list(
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

fn show(out: &mut impl Write, letter: &Letter, body: Option<String>, json: bool) -> Result<()> {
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

/// Why it cannot simply be run again.
fn obstacle(letter: &Letter) -> Option<&'static str> {
    let obstacles = [
        // Only that updates its results, and to do both would pay twice.
        (letter.source.is_some(), "use `batch --retry-failed`"),
        (letter.may_have_run, "it may have run"),
        (letter.continues_thread, "it continues a thread"),
        (!letter.has_body, "no body was kept"),
    ];
    obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

fn export(out: &mut impl Write, reader: Option<&Reader>) -> Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        custom_id: String,
        /// Left as written, since the model sees the order of a tool's keys.
        params: BTreeMap<String, &'a RawValue>,
    }
    let mut exported = 0;
    let mut left_out = BTreeMap::new();
    let ids: Vec<_> =
        open_letters(reader)?.map(|letter| letter.map(|letter| letter.id)).collect::<Result<_, _>>()?;
    for &id in ids.iter().rev() {
        // One at a time, as bodies may be large. One that has closed meanwhile is gone.
        let Some((letter, body)) = reader.map(|reader| reader.letter(id)).transpose()?.flatten() else {
            continue;
        };
        // In JSON these can only be spacing.
        let body = body.unwrap_or_default().replace(['\n', '\r', '\t'], " ");
        match (obstacle(&letter), serde_json::from_str(&body)) {
            (None, Ok(params)) => {
                let custom_id = format!("letter-{}-{}", letter.id, letter.body_hash);
                let mut line = Line { custom_id, params };
                line.params.remove("stream");
                write_json(out, &line)?;
                exported += 1;
            }
            (reason, _) => *left_out.entry(reason.unwrap_or("its body is not valid JSON")).or_default() += 1,
        }
    }
    out.flush()?;
    say!("paceline: exported {}", count(exported, "letter"));
    for (reason, letters) in left_out {
        let hint =
            if reason.contains("kept") { "; to keep them, set keep_bodies under [journal]" } else { "" };
        say!("paceline: left out {}: {reason}{hint}", count(letters, "letter"));
    }
    Ok(())
}

/// The results of running one have the same ids.
fn is_export(start: &str) -> bool {
    let after_id = start.strip_prefix(r#"{"custom_id":"letter-"#).and_then(|rest| rest.split_once('"'));
    after_id.is_some_and(|(_, rest)| rest.starts_with(r#","params":"#))
}

/// One line. JSON allows some characters that steer a terminal to stand as they are, so those are escaped.
fn write_json(out: &mut impl Write, value: &impl Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", printable(&serde_json::to_string(value)?))?)
}

fn write_table<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header).add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    writeln!(out, "{}", table.trim_fmt())
}

fn time(ms: u64) -> String {
    Timestamp::from_second((ms / 1_000) as i64).unwrap_or_default().to_string()
}
