//! The small file beside the results. It says whose results they are and how many calls are in flight, and
//! its lock keeps a second run out.

use std::{
    fs::{File, OpenOptions, TryLockError},
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::lines::name_of;

const FORMAT: u64 = 1;
/// It is always this long, so that one write replaces it whole and needs no room on the disk.
const LENGTH: usize = 256;
const ATTRIBUTE: &str = "user.paceline";

#[derive(Serialize, Deserialize)]
pub struct Note {
    paceline_batch_format: u64,
    pub input_digest: String,
    pub requests: usize,
    pub emulated: bool,
    /// Some results came from an upstream on this machine, as `paceline emulate` is.
    #[serde(default)]
    pub local: bool,
    /// Some came from another machine.
    #[serde(default)]
    pub remote: bool,
    /// A file beside it lists requests that may be at Message Batches.
    #[serde(default)]
    pub has_batches: bool,
    /// Calls that were sent and have no result.
    pub in_flight: usize,
}

impl Note {
    pub fn new(digest: u128, requests: usize, emulated: bool) -> Self {
        let input_digest = format!("{digest:032x}");
        Self {
            paceline_batch_format: FORMAT,
            input_digest,
            requests,
            emulated,
            local: false,
            remote: false,
            has_batches: false,
            in_flight: 0,
        }
    }

    /// Keeps a copy among the results' own attributes, which follow them when they are moved, if the file system
    /// has such.
    pub fn attach_to(&self, results: &File) {
        let text = serde_json::to_vec(self).unwrap_or_default();
        _ = fsetxattr(results, ATTRIBUTE, &text, XattrFlags::empty());
    }

    pub fn detach_from(results: &File) {
        _ = fremovexattr(results, ATTRIBUTE);
    }

    pub fn attached_to(results: &File) -> Option<Self> {
        let mut text = [0; LENGTH];
        let length = fgetxattr(results, ATTRIBUTE, &mut text).ok()?;
        serde_json::from_slice(&text[..length])
            .ok()
            .filter(|note: &Self| note.paceline_batch_format == FORMAT)
    }
}

pub struct Marker(File);

impl Marker {
    pub fn path(results: &Path) -> PathBuf {
        results.with_added_extension("paceline")
    }

    /// With what the last run noted, if there was one. The lock ends when the process does.
    pub fn lock(results: &Path) -> Result<(Self, Option<Note>)> {
        let path = Self::path(results);
        let name = name_of(&path);
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another run is writing {}", name_of(results)),
            locked => locked.with_context(|| format!("cannot lock {name}"))?,
        }
        let mut text = Vec::new();
        (&file).take(64 << 10).read_to_end(&mut text).with_context(|| format!("cannot read {name}"))?;
        if text.is_empty() {
            return Ok((Self(file), None));
        }
        let note: Value = serde_json::from_slice(&text).unwrap_or_default();
        let format = note["paceline_batch_format"].as_u64().unwrap_or_default();
        ensure!(format <= FORMAT, "{name} has format {format}, from a newer Paceline; upgrade to resume it");
        let note = serde_json::from_value(note).ok();
        let note =
            note.with_context(|| format!("{name} is damaged, or not Paceline's; choose another output"))?;
        Ok((Self(file), Some(note)))
    }

    pub fn write(&self, note: &Note) -> io::Result<()> {
        let text = serde_json::to_string(note)?;
        self.0.write_all_at(format!("{text:width$}\n", width = LENGTH - 1).as_bytes(), 0)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}
