//! Letters as lines for `batch`.

use std::{collections::BTreeMap, io::Write, path::Path};

use anyhow::Result;
use paceline_journal::{Letter, Reader, purge_letters, text::count};
use serde::Serialize;
use serde_json::value::RawValue;

use super::open_letters;
use crate::print::write_json;

pub const ID_PREFIX: &str = "letter-";

/// Why it cannot simply be run again.
pub fn obstacle(letter: &Letter) -> Option<&'static str> {
    let obstacles = [
        // Only that updates its results, and to do both would pay twice.
        (letter.source.is_some(), "use `batch --retry-failed`"),
        (letter.may_have_run, "it may have run"),
        (letter.continues_thread, "it continues a thread"),
        (!letter.has_body, "no body was kept"),
    ];
    obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

#[derive(Serialize)]
struct Line {
    custom_id: String,
    /// Left as written, since the model sees the order of a tool's keys.
    params: BTreeMap<String, Box<RawValue>>,
}

fn custom_id(letter: &Letter) -> String {
    format!("{ID_PREFIX}{}-{}", letter.id, letter.body_hash)
}

/// The error is why it is left out.
fn line_of(letter: &Letter, body: String) -> Result<Line, &'static str> {
    if let Some(reason) = obstacle(letter) {
        return Err(reason);
    }
    // In JSON these can only be spacing.
    let body = body.replace(['\n', '\r', '\t'], " ");
    let params = serde_json::from_str(&body).map_err(|_| "its body is not valid JSON")?;
    let mut line = Line { custom_id: custom_id(letter), params };
    line.params.remove("stream");
    Ok(line)
}

/// It calls `open` only when it has a line to write, and gives the number of lines.
pub fn export<W: Write>(open: impl FnOnce() -> Result<W>, reader: Option<&Reader>) -> Result<u64> {
    let ids: Vec<_> =
        open_letters(reader)?.map(|letter| letter.map(|letter| letter.id)).collect::<Result<_, _>>()?;
    // One at a time, as bodies may be large. One that has closed meanwhile is gone.
    let mut letters = ids.iter().rev().filter_map(|&id| reader?.letter(id).transpose());
    let mut left_out = BTreeMap::new();
    let mut next_line = || -> Result<_> {
        while let Some((letter, body)) = letters.next().transpose()? {
            match line_of(&letter, body.unwrap_or_default()) {
                Ok(line) => return Ok(Some(line)),
                Err(reason) => *left_out.entry(reason).or_default() += 1,
            }
        }
        Ok(None)
    };
    let mut exported = 0;
    let mut next = next_line()?;
    if next.is_some() {
        let mut out = open()?;
        while let Some(line) = next {
            write_json(&mut out, &line)?;
            exported += 1;
            next = next_line()?;
        }
        out.flush()?;
    }
    say!("paceline: exported {}", count(exported, "letter"));
    for (reason, letters) in left_out {
        let hint =
            if reason.contains("kept") { "; to keep them, set keep_bodies under [journal]" } else { "" };
        say!("paceline: left out {}: {reason}{hint}", count(letters, "letter"));
    }
    Ok(exported)
}

/// The results of running one have the same ids.
pub fn is_export(start: &str) -> bool {
    let after_id = start.strip_prefix(r#"{"custom_id":"letter-"#).and_then(|rest| rest.split_once('"'));
    after_id.is_some_and(|(_, rest)| rest.starts_with(r#","params":"#))
}

/// Closes the letters whose exported lines have succeeded. The gateway has closed only those that were sent through it
/// with their own key.
pub fn close_replayed(journal: &Path, custom_ids: &[String]) -> Result<()> {
    let reader = Reader::open(journal)?;
    let mut open = Vec::new();
    for name in custom_ids {
        let Some(id) = name.split('-').nth(1).and_then(|id| id.parse().ok()) else { continue };
        if reader.letter(id)?.is_some_and(|(letter, _)| custom_id(&letter) == *name) {
            open.push(id);
        }
    }
    drop(reader);
    if !open.is_empty() {
        purge_letters(journal, &open)?;
    }
    Ok(())
}
