//! The file beside the results that lists the requests which are at Message Batches. Each submission is on the disk
//! before it is sent, and stays until its results are.

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::submission::Submission;
use crate::{
    batch::{input::Input, results::Results},
    files::{lines::name_of, replace, sync_name},
    proxy::Origin,
};

const FORMAT: u64 = 1;
/// In the place of an upstream.
pub const EMBEDDED_EMULATOR: &str = "--emulate";
pub const STILL_BILLED: &str = "Its Message Batches are billed either way, and only the input that they came from can collect or cancel them";

#[derive(Serialize, Deserialize)]
pub struct SubmissionFile {
    paceline_batches_format: u64,
    input_digest: String,
    upstream: String,
    pub submissions: Vec<Submission>,
    #[serde(skip)]
    path: PathBuf,
}

impl SubmissionFile {
    pub fn path(results: &Path) -> PathBuf {
        results.with_added_extension("batches")
    }

    /// The caller holds the lock on `results`.
    pub fn open(results: &Path, input: &Input, upstream: &str) -> Result<Self> {
        let path = Self::path(results);
        let name = name_of(&path);
        let input_digest = format!("{:032x}", input.digest);
        let submissions = Vec::new();
        let new = Self {
            paceline_batches_format: FORMAT,
            input_digest,
            upstream: upstream.into(),
            submissions,
            path,
        };
        let file = match File::open(&new.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(new),
            file => file.with_context(|| format!("cannot read {name}"))?,
        };
        let stored: Option<Self> = serde_json::from_reader(BufReader::new(file)).ok();
        let stored = stored.filter(|stored| stored.paceline_batches_format == FORMAT).with_context(|| {
            format!("{name} is damaged, from a newer Paceline or not Paceline's; upgrade, or choose another output")
        })?;
        // An embedded emulator's batches ended with its process.
        if stored.submissions.is_empty() || stored.upstream == EMBEDDED_EMULATOR {
            return Ok(new);
        }
        let ranks = stored.submissions.iter().flat_map(|submission| &submission.ranks);
        ensure!(
            stored.input_digest == new.input_digest
                && ranks.max().is_none_or(|&rank| (rank as usize) < input.count()),
            "{name} lists batches of another input, or {} has changed; restore it, or choose another output. {STILL_BILLED}",
            input.name
        );
        ensure!(
            Origin::parse(&stored.upstream, "").is_ok_and(|origin| origin.name() == upstream),
            "{name} lists batches at another upstream; resume with the same one"
        );
        Ok(Self { submissions: stored.submissions, ..new })
    }

    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    pub fn save(&self) -> io::Result<()> {
        replace(&self.path, |copy| Ok(serde_json::to_writer(copy, self)?))?;
        sync_name(&self.path)
    }

    /// The results' marker says that there is a list only while there is one, so that a lost list is noticed.
    pub fn begin(&self, results: &mut Results) -> Result<()> {
        self.save().and_then(|()| results.begin_batches()).with_context(|| self.cannot_write())
    }

    pub fn remove_if_empty(&self, results: &mut Results) -> Result<()> {
        if !self.submissions.is_empty() || !self.path.exists() {
            return Ok(());
        }
        results.end_batches().and_then(|()| fs::remove_file(&self.path)).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.name())
    }
}
