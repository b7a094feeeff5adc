//! The state directory: one owner-only folder per upstream, with one writer at a time.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use paceline_core::{Digest, Memory, Spent};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{files::replace, proxy::Origin};

const MEMORY_FORMAT: u32 = 1;
const SPENDING_FORMAT: u32 = 1;
const LONGEST_LOG: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    fleet: Option<Digest>,
    #[serde(flatten)]
    memory: Memory,
}

#[derive(Serialize, Deserialize)]
struct SavedSpending {
    format: u32,
    spent: Vec<Spent>,
}

#[derive(Clone)]
pub struct State(PathBuf);

impl State {
    pub fn root(chosen: Option<&Path>) -> Result<PathBuf> {
        let base = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
        let default = base
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .map(|base| base.join("paceline"));
        chosen
            .map(Path::to_owned)
            .or(default)
            .context("there is no home directory to keep state in; pass --state-dir")
    }

    /// The upstream's folder, or this host's own if it has had to make one.
    pub fn of(root: &Path, upstream: &Origin) -> Self {
        let (shared, own) = Self::folders(root, upstream);
        if own.0.exists() { own } else { shared }
    }

    /// The same, for a gateway or its commands. Where hosts share a home directory, neither loopback nor SQLite's
    /// locks reach another's gateway, so a host that finds one makes a folder of its own.
    pub fn for_gateway(root: &Path, upstream: &Origin) -> Self {
        let (shared, own) = Self::folders(root, upstream);
        if own.0.exists() || shared.is_held_by_other_host() { own } else { shared }
    }

    fn folders(root: &Path, upstream: &Origin) -> (Self, Self) {
        let folder_name = |url: String| blake3::hash(url.as_bytes()).to_hex()[..16].to_owned();
        // Stored state may be under the URL as it was written, with its `/v1`.
        let as_written = folder_name(upstream.to_string());
        let name = if root.join(&as_written).exists() { as_written } else { folder_name(upstream.name()) };
        (Self(root.join(&name)), Self(root.join(format!("{name}-{}", host_id()))))
    }

    fn is_held_by_other_host(&self) -> bool {
        let path = self.0.join("lock");
        let is_others =
            fs::read_to_string(&path).is_ok_and(|holder| !holder.is_empty() && holder != host_id());
        is_others && File::open(path).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    pub fn at(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    /// The folders of all upstreams.
    pub fn all(root: &Path) -> impl Iterator<Item = Self> {
        fs::read_dir(root).into_iter().flatten().flatten().map(|entry| Self(entry.path()))
    }

    pub fn last_used(&self) -> Option<std::time::SystemTime> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        // Readers touch SQLite's side files.
        let written = files.filter(|file| !file.file_name().to_string_lossy().ends_with("-shm"));
        written.filter_map(|file| file.metadata().ok().filter(|file| file.len() > 0)?.modified().ok()).max()
    }

    pub fn journal_path(&self) -> PathBuf {
        self.0.join("journal.sqlite")
    }

    fn open(&self, name: &str) -> Result<File> {
        let file =
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0).and_then(|()| {
                OpenOptions::new().create(true).append(true).mode(0o600).open(self.0.join(name))
            });
        file.with_context(|| format!("cannot write to {}; choose another --state-dir", self.0.display()))
    }

    /// `None` if another gateway is the writer.
    pub fn claim(self) -> Result<Option<Writer>> {
        let lock = self.open("lock")?;
        match lock.try_lock() {
            Ok(()) => {
                // With a full disk it goes unnamed, which only another host would notice.
                _ = lock.set_len(0).and_then(|()| (&lock).write_all(host_id().as_bytes()));
                Ok(Some(Writer {
                    state: self,
                    _lock: lock,
                    saved: Memory::default(),
                    tolerates_full_disk: false,
                    fleet: None,
                }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).context("cannot lock the state; choose another --state-dir")
            }
        }
    }

    /// How to reach the running gateway, if there is one.
    pub fn contact<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join("gateway.json")).ok()?).ok()
    }
}

pub struct Writer {
    pub state: State,
    _lock: File,
    saved: Memory,
    /// Set for a gateway that callers reach by its address, and so can serve with no files.
    pub tolerates_full_disk: bool,
    /// The mark of the fleet whose hashes the memory is in. Those of another would match no key.
    pub fleet: Option<Digest>,
}

impl Writer {
    /// Ends once another gateway has claimed the state. Trying the lock instead could make that claim fail.
    pub fn until_claimed_again(&self) -> impl Future<Output = ()> + use<> {
        let path = self.state.0.join("lock");
        let written = move || fs::metadata(&path).and_then(|lock| lock.modified()).ok();
        let ours = written();
        async move {
            while written() == ours {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Whole or not at all, and readable by the owner alone.
    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        replace(&self.state.0.join(name), |copy| copy.write_all(bytes)).map(drop)
    }

    fn write_at_start(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let is_full = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
            )
        };
        match self.write(name, bytes) {
            Err(error) if self.tolerates_full_disk && is_full(&error) => {
                tracing::warn!("the disk is full, so this run goes without the state file {name}");
                Ok(())
            }
            written => written.context("cannot write the state; choose another --state-dir"),
        }
    }

    /// The key of the hashes by which API keys are known, made on first use.
    pub fn secret(&self) -> Result<[u8; 32]> {
        if let Some(secret) =
            fs::read(self.state.0.join("secret")).ok().and_then(|bytes| bytes.try_into().ok())
        {
            return Ok(secret);
        }
        let secret = random_bytes()?;
        self.write_at_start("secret", &secret)?;
        Ok(secret)
    }

    pub fn publish(&self, contact: &impl Serialize) -> Result<()> {
        self.write_at_start("gateway.json", &serde_json::to_vec(contact)?)
    }

    /// It is only a first guess, so a file that cannot be read is no reason to stop.
    pub fn load_memory(&self) -> Memory {
        let Ok(bytes) = fs::read(self.state.0.join("limits.json")) else { return Memory::default() };
        let saved = serde_json::from_slice(&bytes).ok().filter(|saved: &Saved| saved.format == MEMORY_FORMAT);
        saved.map(|saved| if saved.fleet == self.fleet { saved.memory } else { Memory::default() }).unwrap_or_else(|| {
            tracing::warn!("limits.json in the state directory is damaged or from a newer version; learning the limits afresh");
            Memory::default()
        })
    }

    pub fn save_memory(&mut self, memory: Memory) {
        if memory != self.saved {
            let saved = Saved { format: MEMORY_FORMAT, fleet: self.fleet, memory };
            match serde_json::to_vec(&saved)
                .map_err(io::Error::from)
                .and_then(|bytes| self.write("limits.json", &bytes))
            {
                Ok(()) => self.saved = saved.memory,
                Err(error) => tracing::warn!("cannot save the learned limits: {error}"),
            }
        }
    }

    /// A file that cannot be read is a reason to stop, since every budget would start afresh.
    pub fn load_spending(&self) -> Result<Vec<Spent>> {
        let path = self.state.0.join("spending.json");
        let advice = || {
            format!(
                "cannot read what tenants have spent from {}; restore it, or remove it to count from nothing",
                path.display()
            )
        };
        let saved: SavedSpending = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            bytes => serde_json::from_slice(&bytes.with_context(advice)?).with_context(advice)?,
        };
        ensure!(
            saved.format == SPENDING_FORMAT,
            "{} is from a newer Paceline; upgrade this one",
            path.display()
        );
        Ok(saved.spent)
    }

    pub fn save_spending(&self, spent: Vec<Spent>) -> io::Result<()> {
        self.write("spending.json", &serde_json::to_vec(&SavedSpending { format: SPENDING_FORMAT, spent })?)
    }

    pub fn open_log(&self) -> Result<BoundedLog> {
        self.state.open("gateway.log").map(BoundedLog)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        _ = fs::remove_file(self.state.0.join("gateway.json"));
    }
}

/// Starts afresh when it has grown long. The journal is what lasts.
pub struct BoundedLog(File);

impl Write for BoundedLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.metadata()?.len() > LONGEST_LOG {
            self.0.set_len(0)?;
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Equal for processes that share a loopback address. Containers may have one name and several networks.
fn host_id() -> String {
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let id = format!("{:?} {network:?}", rustix::system::uname().nodename());
    blake3::hash(id.as_bytes()).to_hex()[..8].to_owned()
}

pub fn random_bytes() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::from).context("the system gave no random bytes")?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_an_upstream_share_a_folder_unless_one_has_its_own_from_0_1_0() {
        let root = tempfile::tempdir().unwrap();
        let folder = |url| State::of(root.path(), &Origin::parse(url, "").unwrap()).0;
        assert_eq!(folder("https://example.com/v1"), folder("https://example.com"));
        let stored = root.path().join(&blake3::hash(b"https://example.com/v1").to_hex()[..16]);
        fs::create_dir(&stored).unwrap();
        assert_eq!(folder("https://example.com/v1"), stored);
    }
}
