//! Whether a run may write to its output: a file that has results must be this input's, from the same kind of upstream.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};

use super::{
    input::Input,
    marker::{Marker, Note},
    remote::submission_file::SubmissionFile,
};
use crate::files::lines::name_of;

#[derive(Clone, Copy)]
pub struct Resuming {
    pub is_emulated: bool,
    /// The upstream is on this machine.
    pub is_local: bool,
    pub drops_errors: bool,
    /// Results with no note of their input are taken for this one's.
    pub trusts_output: bool,
}

impl Resuming {
    /// Gives the output's path with links followed, its locked marker, and what this run is to note there.
    pub fn claim(self, path: &Path, input: &Input) -> Result<(PathBuf, Marker, Note)> {
        let name = name_of(path);
        let found = fs::metadata(path).ok();
        ensure!(
            path != Path::new("-") && found.as_ref().is_none_or(|found| found.is_file()),
            "the output must be a regular file, since a run resumes from it"
        );
        ensure!(
            found.as_ref().map(identity) != Some(identity(&fs::metadata(&input.path)?)),
            "{name} is the input; choose another output"
        );
        ensure!(
            !found.as_ref().is_some_and(is_redirected_to),
            "{name} is also where this command's own output goes, which would overwrite results"
        );
        // A link has the marker of its target, which must exist for that.
        let path = open(path)
            .and_then(|_| fs::canonicalize(path))
            .with_context(|| format!("cannot write {name}"))?;
        let is_empty = || fs::metadata(&path).map_or(true, |file| file.len() == 0);
        let unrelated = || {
            let marker = name_of(&Marker::path(&path));
            anyhow!(
                "{name} is not empty, and no {marker} says that it is this batch's; choose another output or, \
                 if it is, add --trust-output"
            )
        };
        let attached = Note::attached_to(&open(&path)?).filter(|_| !is_empty());
        ensure!(
            is_empty() || Marker::path(&path).exists() || attached.is_some() || self.trusts_output,
            unrelated()
        );
        let (marker, earlier) = Marker::lock(&path)?;
        let earlier = earlier.or(attached);
        let mut note = Note::new(input.digest, input.count(), self.is_emulated);
        match &earlier {
            _ if is_empty() => {}
            Some(earlier) => {
                check_origin(earlier, &note, &name, input)?;
                ensure!(
                    !earlier.local || self.is_local || self.trusts_output,
                    "{name} has results from an upstream on this machine, such as the emulator; choose another output or, \
                     if those results are real, add --trust-output"
                );
                ensure!(
                    !earlier.remote || !self.is_local || self.trusts_output,
                    "{name} has results from a remote upstream, and this one is on this machine; choose another output \
                     or, if its replies are real, add --trust-output"
                );
                note.local = earlier.local && !self.trusts_output;
                note.remote = earlier.remote && !self.trusts_output;
            }
            None => ensure!(self.trusts_output, unrelated()),
        }
        let earlier = earlier.filter(|earlier| check_origin(earlier, &note, &name, input).is_ok());
        let list = SubmissionFile::path(&path);
        let had_batches = earlier.as_ref().is_some_and(|earlier| earlier.has_batches && !earlier.emulated);
        ensure!(
            !had_batches || list.exists() || self.trusts_output,
            "{} is missing, and the requests that it lists would be paid for twice; restore it or, to send them \
             again, add --trust-output",
            name_of(&list)
        );
        note.has_batches = list.exists();
        note.in_flight = earlier.map_or(0, |earlier| earlier.in_flight);
        Ok((path, marker, note))
    }
}

pub fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

pub fn identity(file: &fs::Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

fn is_redirected_to(file: &fs::Metadata) -> bool {
    let streams = [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    let mut targets = streams.into_iter().flatten().flat_map(|stream| File::from(stream).metadata());
    targets.any(|target| identity(&target) == identity(file))
}

fn check_origin(earlier: &Note, now: &Note, name: &str, input: &Input) -> Result<()> {
    let change = if earlier.requests == now.requests {
        "an id or a body differs".into()
    } else {
        format!("the number of requests was {}, and is {}", earlier.requests, now.requests)
    };
    ensure!(
        earlier.input_digest == now.input_digest,
        "{} has changed since {name} was begun, or is another file: {change}; restore it, or choose another output",
        input.name
    );
    let kind = if earlier.emulated { "with" } else { "without" };
    ensure!(earlier.emulated == now.emulated, "{name} was begun {kind} --emulate; choose another output");
    Ok(())
}
