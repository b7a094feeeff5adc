//! The file of results, which is also the record of what is done. A line is written whole or taken back.

use std::{
    borrow::Cow,
    collections::VecDeque,
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, BufWriter, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{
    input::Input,
    marker::{Marker, Note},
};
use crate::lines::{name_of, printable};

const LINE_START: &str = r#"{"custom_id":"#;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Results {
    /// Fit for a terminal.
    pub name: String,
    pub succeeded: usize,
    pub errored: usize,
    /// Calls that the last run had sent, and whose results it did not write.
    pub lost: usize,
    path: PathBuf,
    file: File,
    /// Of the lines that are whole.
    length: u64,
    has_result: Vec<bool>,
    /// Lines that the disk has yet to take, and whether each is a success.
    unwritten: VecDeque<(String, bool)>,
    marker: Marker,
    note: Note,
}

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    custom_id: Cow<'a, str>,
    result: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(rename = "type")]
    kind: String,
}

impl Entry<'_> {
    fn parse(line: &[u8]) -> Option<Entry<'_>> {
        serde_json::from_slice(content(line)).ok()
    }

    fn is_success(&self) -> bool {
        self.result.kind == "succeeded"
    }
}

impl Results {
    /// Changes a file that is there only once all of it is known to be this input's.
    pub fn open(path: &Path, input: &Input, emulated: bool, drops_errors: bool) -> Result<Self> {
        let name = name_of(path);
        let found = fs::metadata(path).ok();
        ensure!(
            path != Path::new("-") && found.as_ref().is_none_or(|found| found.is_file()),
            "the output must be a regular file, since a run resumes from it"
        );
        let identity = |file: &fs::Metadata| (file.dev(), file.ino());
        ensure!(
            found.as_ref().map(identity) != Some(identity(&fs::metadata(&input.path)?)),
            "{name} is the input; choose another output"
        );
        let cannot_write = format!("cannot write {name}");
        let open =
            || OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        // A link has the marker of its target, which must exist for that.
        let path = open().and_then(|_| fs::canonicalize(path)).context(cannot_write.clone())?;
        let is_empty = || fs::metadata(&path).map_or(true, |file| file.len() == 0);
        let unrelated = || {
            let marker = name_of(&Marker::path(&path));
            anyhow!(
                "{name} is not empty, and no {marker} says that it is this batch's; choose another output"
            )
        };
        ensure!(is_empty() || Marker::path(&path).exists(), unrelated());
        let (marker, earlier) = Marker::lock(&path)?;
        let mut note = Note::new(input.digest, input.count(), emulated);
        if !is_empty() {
            check_origin(earlier.as_ref().ok_or_else(unrelated)?, &note, &name, input)?;
        }
        let earlier = earlier.filter(|earlier| check_origin(earlier, &note, &name, input).is_ok());
        note.in_flight = earlier.map_or(0, |earlier| earlier.in_flight);
        marker.write(&note).and_then(|()| marker.sync()).context(cannot_write.clone())?;
        let mut results = Self {
            name,
            succeeded: 0,
            errored: 0,
            lost: 0,
            path,
            file: open().context(cannot_write.clone())?,
            length: 0,
            has_result: vec![false; input.count()],
            unwritten: VecDeque::new(),
            marker,
            note,
        };
        results.read(input)?;
        results.lost = results.note.in_flight.min(results.left());
        if drops_errors && results.errored > 0 {
            results.drop_errors(input).context(cannot_write)?;
        }
        Ok(results)
    }

    fn read(&mut self, input: &Input) -> Result<()> {
        let (mut reader, mut line, mut is_ended) = (BufReader::new(&self.file), Vec::new(), true);
        for number in 1_u64.. {
            line.clear();
            if reader.read_until(b'\n', &mut line).with_context(|| format!("cannot read {}", self.name))? == 0
            {
                break;
            }
            let place = || format!("line {number} of {}", self.name);
            match Entry::parse(&line) {
                Some(entry) => {
                    let id = || printable(&Value::from(&*entry.custom_id).to_string());
                    let row = input.row_of(&entry.custom_id).with_context(|| {
                        format!(
                            "{} is for {}, which is not in {}; choose another output",
                            place(),
                            id(),
                            input.name
                        )
                    })?;
                    let is_repeated = std::mem::replace(&mut self.has_result[row], true);
                    ensure!(!is_repeated, "{} is a second result for {}; remove one", place(), id());
                    *if entry.is_success() { &mut self.succeeded } else { &mut self.errored } += 1;
                }
                None if content(&line).is_empty() => {}
                None if is_torn(&line) => {
                    say!("paceline: {} was cut short, and is removed", place());
                    self.file.set_len(self.length)?;
                    break;
                }
                None => bail!("{} is not a result; mend or remove it, or choose another output", place()),
            }
            (self.length, is_ended) = (self.length + line.len() as u64, line.ends_with(b"\n"));
        }
        if !is_ended {
            self.file
                .write_all_at(b"\n", self.length)
                .with_context(|| format!("cannot write {}", self.name))?;
            self.length += 1;
        }
        Ok(())
    }

    /// By a copy that takes the file's place, so that a kill leaves the one or the other.
    fn drop_errors(&mut self, input: &Input) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(Path::new("."));
        let copy = NamedTempFile::with_prefix_in(".paceline-", folder)?;
        let mut writer = BufWriter::new(copy.as_file());
        for line in BufReader::new(File::open(&self.path)?).split(b'\n') {
            let line = line?;
            match Entry::parse(&line) {
                Some(entry) if !entry.is_success() => {
                    input.row_of(&entry.custom_id).into_iter().for_each(|row| self.has_result[row] = false);
                }
                _ => writer.write_all(&line).and_then(|()| writer.write_all(b"\n"))?,
            }
        }
        writer.into_inner()?.set_permissions(self.file.metadata()?.permissions())?;
        copy.as_file().sync_all()?;
        self.file = copy.persist(&self.path)?;
        (self.length, self.errored) = (self.file.metadata()?.len(), 0);
        File::open(folder)?.sync_all()
    }

    pub fn has_result(&self, row: usize) -> bool {
        self.has_result[row]
    }

    /// The requests that have no result in the file.
    pub fn left(&self) -> usize {
        self.has_result.len() - self.succeeded - self.errored
    }

    pub fn unwritten(&self) -> usize {
        self.unwritten.len()
    }

    /// Takes the JSON of a message or of an error. If the write fails, the line is kept for `flush`.
    pub fn add(&mut self, row: usize, id: &str, outcome: Result<String, String>) -> io::Result<()> {
        let (kind, member, json) = match &outcome {
            Ok(message) => ("succeeded", "message", message),
            Err(error) => ("errored", "error", error),
        };
        // In JSON these can only be spacing.
        let (id, json) = (printable(&Value::from(id).to_string()), json.replace(['\n', '\r'], ""));
        let line = format!("{LINE_START}{id},\"result\":{{\"type\":\"{kind}\",\"{member}\":{json}}}}}\n");
        self.has_result[row] = true;
        self.unwritten.push_back((line, outcome.is_ok()));
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while let Some((line, is_success)) = self.unwritten.front() {
            let written = self.file.write_all_at(line.as_bytes(), self.length);
            written.inspect_err(|_| _ = self.file.set_len(self.length))?;
            self.length += line.len() as u64;
            *if *is_success { &mut self.succeeded } else { &mut self.errored } += 1;
            self.unwritten.pop_front();
        }
        Ok(())
    }

    /// Against a power cut. It also notices that the file is no longer where it was.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        let is_there = self.file.metadata()?.nlink() > 0;
        if is_there { Ok(()) } else { Err(io::Error::other("it was removed or replaced during the run")) }
    }

    /// The count is only for the next run's information, so a failure stops nothing.
    pub fn note_in_flight(&mut self, calls: usize) {
        let calls = calls + self.unwritten.len();
        if std::mem::replace(&mut self.note.in_flight, calls) != calls {
            _ = self.marker.write(&self.note);
        }
    }
}

fn check_origin(earlier: &Note, now: &Note, name: &str, input: &Input) -> Result<()> {
    ensure!(
        earlier.input_digest == now.input_digest,
        "{} has changed since {name} was begun, or is another file ({} requests then, {} now); restore it, or choose another output",
        input.name,
        earlier.requests,
        now.requests
    );
    let kind = if earlier.emulated { "with" } else { "without" };
    ensure!(earlier.emulated == now.emulated, "{name} was begun {kind} --emulate; choose another output");
    Ok(())
}

fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii()
}

/// The start of one of our lines, as a kill leaves it. A power cut may leave zeros.
fn is_torn(line: &[u8]) -> bool {
    let is_ours = line.iter().zip(LINE_START.bytes()).all(|(&byte, ours)| byte == ours || byte == 0);
    is_ours && !line.ends_with(b"\n")
}
