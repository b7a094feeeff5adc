//! The file of results, which is also the record of what is done. A line is written whole or taken back.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, BufRead, BufReader, Seek, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paceline_claude::{Models, read_bill};
use paceline_journal::text::printable;
use serde_json::{Value, value::RawValue};
use tempfile::NamedTempFile;

use super::{
    input::Input,
    marker::{Marker, Note},
    result_line::ResultLine,
    resuming::{Resuming, identity, open},
};
use crate::{
    analysis::dead_letters::export::ID_PREFIX,
    files::{lines::name_of, replace, sync_name},
};

const LINE_START: &str = r#"{"custom_id":"#;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Results {
    /// Fit for a terminal.
    pub name: String,
    pub succeeded: usize,
    pub errored: usize,
    /// Calls that the last run had sent, and whose results it did not write.
    pub lost: usize,
    /// Errors that were removed, to be sent again.
    pub retried: usize,
    /// Results that another program erased during the run.
    pub vanished: usize,
    /// The ids of exported dead letters that have succeeded in this run.
    pub replayed: Vec<String>,
    path: PathBuf,
    file: File,
    /// Of the lines that are whole.
    length: u64,
    has_result: Vec<bool>,
    /// Lines that the disk has yet to take, and whether each is a success.
    unwritten: VecDeque<(String, bool)>,
    marker: Marker,
    note: Note,
    /// This run's upstream is on this machine.
    is_local: bool,
    is_note_attached: bool,
}

fn parse(line: &[u8]) -> Option<ResultLine<'_>> {
    serde_json::from_slice(content(line)).ok()
}

impl Results {
    /// Changes a file that is there only once all of it is known to be this input's.
    pub fn open(path: &Path, input: &Input, resuming: Resuming) -> Result<Self> {
        let name = name_of(path);
        let cannot_write = format!("cannot write {name}");
        let (path, marker, note) = resuming.claim(path, input)?;
        let is_note_attached = !note.has_batches;
        let mut results = Self {
            name,
            succeeded: 0,
            errored: 0,
            lost: 0,
            retried: 0,
            vanished: 0,
            replayed: Vec::new(),
            file: open(&path).context(cannot_write.clone())?,
            path,
            length: 0,
            has_result: vec![false; input.count()],
            unwritten: VecDeque::new(),
            marker,
            note,
            is_local: resuming.is_local,
            is_note_attached,
        };
        results.read(input)?;
        results
            .marker
            .write(&results.note)
            .and_then(|()| results.marker.sync())
            .context(cannot_write.clone())?;
        results.lost = results.note.in_flight.min(results.left());
        if resuming.drops_errors && results.errored > 0 {
            results.drop_errors(input).context(cannot_write)?;
        }
        if is_note_attached {
            results.note.attach_to(&results.file);
        }
        Ok(results)
    }

    /// Results that are moved away from their list of Message Batches must not resume unasked, and pay for those again.
    pub fn begin_batches(&mut self) -> io::Result<()> {
        self.is_note_attached = false;
        Note::detach_from(&self.file);
        self.note.has_batches = true;
        self.marker.write(&self.note)
    }

    pub fn end_batches(&mut self) -> io::Result<()> {
        self.note.has_batches = false;
        self.marker.write(&self.note)?;
        self.marker.sync()
    }

    fn read(&mut self, input: &Input) -> Result<()> {
        let mut reader = BufReader::new(&self.file);
        let mut line = Vec::new();
        let mut is_ended = true;
        for number in 1_u64.. {
            line.clear();
            if reader.read_until(b'\n', &mut line).with_context(|| format!("cannot read {}", self.name))? == 0
            {
                break;
            }
            let place = || format!("line {number} of {}", self.name);
            match parse(&line) {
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
                    *if entry.result.is_success() { &mut self.succeeded } else { &mut self.errored } += 1;
                }
                None if content(&line).is_empty() => {}
                None if is_torn(&line) => {
                    say!("paceline: {} was cut short, and is removed", place());
                    self.file.set_len(self.length)?;
                    break;
                }
                None => bail!("{} is not a result; mend or remove it, or choose another output", place()),
            }
            self.length += line.len() as u64;
            is_ended = line.ends_with(b"\n");
        }
        if !is_ended {
            self.file
                .write_all_at(b"\n", self.length)
                .with_context(|| format!("cannot write {}", self.name))?;
            self.length += 1;
        }
        Ok(())
    }

    fn drop_errors(&mut self, input: &Input) -> io::Result<()> {
        self.file = replace(&self.path, |copy| {
            for line in BufReader::new(File::open(&self.path)?).split(b'\n') {
                let line = line?;
                match parse(&line) {
                    Some(entry) if !entry.result.is_success() => {
                        if let Some(row) = input.row_of(&entry.custom_id) {
                            self.has_result[row] = false;
                        }
                    }
                    _ => copy.write_all(&line).and_then(|()| copy.write_all(b"\n"))?,
                }
            }
            copy.get_ref().set_permissions(self.file.metadata()?.permissions())
        })?;
        self.length = self.file.metadata()?.len();
        self.retried = self.errored;
        self.errored = 0;
        sync_name(&self.path)
    }

    /// With links followed.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Of the results in the file: as far as their costs are known, and with the others at their highest.
    pub fn cost(&self, input: &Input, models: &Models) -> io::Result<(f64, f64)> {
        let mut known = 0.0;
        let mut unknown = 0.0;
        for line in BufReader::new(File::open(&self.path)?).split(b'\n') {
            let line = line?;
            let Some(ResultLine { custom_id, result }) = parse(&line) else { continue };
            let Some(message) = result.message else { continue };
            match read_bill(message.get().as_bytes(), false, models).1 {
                Some(bill) => known += bill.cost,
                None => {
                    unknown +=
                        input.row_of(&custom_id).map_or(0.0, |row| input.demand_of(row).most_cost.into())
                }
            }
        }
        Ok((known, known + unknown))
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

    /// Takes the JSON of a message or of an error. If the write fails, the line is kept for later.
    pub fn add(&mut self, row: usize, id: &str, outcome: Result<String, String>) -> io::Result<()> {
        let (kind, member, json) = match &outcome {
            Ok(message) => ("succeeded", "message", message),
            Err(error) => ("errored", "error", error),
        };
        if outcome.is_ok() && id.starts_with(ID_PREFIX) {
            self.replayed.push(id.into());
        }
        // In JSON these can only be spacing.
        let id = printable(&Value::from(id).to_string());
        let json = json.replace(['\n', '\r'], "");
        let line = format!("{LINE_START}{id},\"result\":{{\"type\":\"{kind}\",\"{member}\":{json}}}}}\n");
        self.has_result[row] = true;
        self.unwritten.push_back((line, outcome.is_ok()));
        let is_noted = if self.is_local { &mut self.note.local } else { &mut self.note.remote };
        if outcome.is_ok() && !*is_noted {
            *is_noted = true;
            self.marker.write(&self.note)?;
            if self.is_note_attached {
                self.note.attach_to(&self.file);
            }
        }
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        // Another program has written to it, so the lines wait for `sync`.
        if self.file.metadata()?.len() != self.length {
            return Ok(());
        }
        while let Some((line, is_success)) = self.unwritten.front() {
            let written = self.file.write_all_at(line.as_bytes(), self.length);
            written.inspect_err(|_| _ = self.file.set_len(self.length))?;
            self.length += line.len() as u64;
            *if *is_success { &mut self.succeeded } else { &mut self.errored } += 1;
            self.unwritten.pop_front();
        }
        Ok(())
    }

    /// Syncs against a power cut. If another program has changed the file, it mends that and gives an error.
    pub fn sync(&mut self, input: &Input) -> io::Result<()> {
        let ours = self.file.metadata()?;
        let is_ours = |found: fs::Metadata| identity(&found) == identity(&ours) && found.len() == self.length;
        if fs::metadata(&self.path).is_ok_and(is_ours) {
            return self.flush().and_then(|()| self.file.sync_data());
        }
        let finished = self.succeeded + self.errored + self.unwritten.len();
        let restored = self.restore(input);
        self.vanished += finished.saturating_sub(self.succeeded + self.errored + self.unwritten.len());
        restored.and(Err(io::Error::other("another program changed it during the run")))
    }

    /// Goes on in the file that now has the name, and adds the results that it lacks from the one still open.
    fn restore(&mut self, input: &Input) -> io::Result<()> {
        let mut old = self.file.try_clone()?;
        let had_result = self.has_result.clone();
        let errors = self.errored + self.unwritten.iter().filter(|(_, is_success)| !is_success).count();
        let adopted = open(&self.path).map_err(Into::into).and_then(|file| self.adopt(file, input));
        // An older copy's errors would take the place of results that this run has paid for.
        let has_other_results =
            self.errored > errors || self.has_result.iter().zip(had_result).any(|(&has, had)| has && !had);
        if adopted.is_err() || has_other_results {
            let prefix = self.path.with_added_extension("rescued-");
            let folder = prefix.parent().unwrap_or(Path::new("."));
            let (file, path) =
                NamedTempFile::with_prefix_in(prefix.file_name().unwrap_or_default(), folder)?.keep()?;
            say!(
                "paceline: the results are now in {}; rename it to {} before you resume",
                name_of(&path),
                self.name
            );
            self.path = path;
            self.adopt(file, input).map_err(io::Error::other)?;
        }
        old.rewind()?;
        let unwritten =
            std::mem::take(&mut self.unwritten).into_iter().map(|(line, _)| Ok(line.into_bytes()));
        for line in unwritten.chain(BufReader::new(old).split(b'\n')) {
            let line = line?;
            let Some(entry) = parse(&line) else { continue };
            if input
                .row_of(&entry.custom_id)
                .is_some_and(|row| !std::mem::replace(&mut self.has_result[row], true))
            {
                self.unwritten.push_back((
                    format!("{}\n", String::from_utf8_lossy(content(&line))),
                    entry.result.is_success(),
                ));
                // A line that fails stays in memory, and the last flush reports it.
                _ = self.flush();
            }
        }
        self.flush().and_then(|()| self.file.sync_data())
    }

    fn adopt(&mut self, file: File, input: &Input) -> Result<()> {
        self.file = file;
        self.length = 0;
        self.succeeded = 0;
        self.errored = 0;
        self.has_result.fill(false);
        self.read(input)
    }

    /// The count is only for the next run's information, so a failure stops nothing.
    pub fn note_in_flight(&mut self, calls: usize) {
        let calls = calls + self.unwritten.len() + self.vanished;
        if std::mem::replace(&mut self.note.in_flight, calls) != calls {
            _ = self.marker.write(&self.note);
        }
    }
}

fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii()
}

/// The start of one of our lines, as a kill leaves it. A power cut may leave zeros.
fn is_torn(line: &[u8]) -> bool {
    let is_ours = line.iter().zip(LINE_START.bytes()).all(|(&byte, ours)| byte == ours || byte == 0);
    // A request begins as a result does.
    is_ours && !line.ends_with(b"\n") && serde_json::from_slice::<&RawValue>(line).is_err()
}

#[cfg(test)]
mod tests {
    use super::{super::input::Demand, *};

    #[test]
    fn a_trials_results_are_not_taken_for_those_of_a_remote_upstream() {
        let folder = tempfile::tempdir().unwrap();
        let [requests, output] = ["requests", "output"].map(|name| folder.path().join(name));
        fs::write(&requests, r#"{"model":"claude-sonnet-5","max_tokens":1,"messages":[]}"#).unwrap();
        let demand = Demand { prompt: 0, counted_input: 0, max_tokens: 0, most_cost: 0.0 };
        let input = Input::check(&requests, &Models::default(), false, &mut |_, _, _| demand).unwrap();
        let open = |is_local, trusts_output| {
            Results::open(
                &output,
                &input,
                Resuming { is_emulated: false, is_local, drops_errors: false, trusts_output },
            )
        };
        open(true, false).unwrap().add(0, "request-1", Ok("{}".into())).unwrap();
        assert!(open(false, false).err().unwrap().to_string().contains("such as the emulator"));
        assert_eq!(open(true, false).unwrap().left(), 0);
        assert_eq!(open(false, true).unwrap().left(), 0);
        // A run on a local upstream that adds nothing leaves real results real.
        drop(open(true, false).unwrap());
        assert_eq!(open(false, false).unwrap().left(), 0);
        open(true, false).unwrap().add(0, "request-1", Ok("{}".into())).unwrap();
        assert!(open(false, false).err().unwrap().to_string().contains("such as the emulator"));
        fs::remove_file(&output).unwrap();
        open(false, false).unwrap().add(0, "request-1", Ok("{}".into())).unwrap();
        assert!(open(true, false).err().unwrap().to_string().contains("this one is on this machine"));
    }
}
