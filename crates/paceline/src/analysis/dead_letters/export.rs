//! Letters as lines for `batch`.

use std::{collections::BTreeMap, io::Write};

use anyhow::Result;
use paceline_journal::{Letter, Reader, text::count};
use serde::Serialize;
use serde_json::value::RawValue;

use super::open_letters;
use crate::print::write_json;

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

/// It calls `open` only when it has a line to write, and gives the number of lines.
pub fn export<W: Write>(open: impl FnOnce() -> Result<W>, reader: Option<&Reader>) -> Result<u64> {
    #[derive(Serialize)]
    struct Line<'a> {
        custom_id: String,
        /// Left as written, since the model sees the order of a tool's keys.
        params: BTreeMap<String, &'a RawValue>,
    }
    let mut open = Some(open);
    let mut out = None;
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
                if let Some(open) = open.take() {
                    out = Some(open()?);
                }
                out.iter_mut().try_for_each(|out| write_json(out, &line))?;
                exported += 1;
            }
            (reason, _) => *left_out.entry(reason.unwrap_or("its body is not valid JSON")).or_default() += 1,
        }
    }
    out.iter_mut().try_for_each(Write::flush)?;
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
