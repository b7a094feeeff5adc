//! The one thread that writes. Each batch is one commit, and what cannot be written is counted.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use paceline_core::Digest;
use rusqlite::{Connection, TransactionBehavior};

use crate::{
    Error, Retention,
    clock::{AgeClock, signed_now_ms},
    database,
    journal::{Entry, Shared},
    letters, rows,
    sums::NewSums,
};

const LARGEST_BATCH: usize = 2_048;
/// A commit costs far more than a row, so an attempt waits this long for others.
const LINGER: Duration = Duration::from_millis(50);
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
/// A disk that is all but full takes a row now and then, which is no recovery.
const RECOVERED_AFTER: Duration = Duration::from_secs(2);

/// Changes when a file is replaced or mended.
type Stamp = Option<(u64, u64, Option<SystemTime>)>;

pub(crate) struct Writer {
    shared: Arc<Shared>,
    retention: Retention,
    clock: AgeClock,
    started: Instant,
    /// With the file's inode.
    connection: Option<(Connection, Option<u64>)>,
    /// A damaged or newer file, which is left alone while it stays as it is.
    refused: Option<Stamp>,
    has_checked_magic: bool,
    /// The part of the unwritten rows that the file knows of.
    noted_losses: u64,
    failed_at: Option<Instant>,
    has_written_since_failure: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, retention: Retention) -> Self {
        let written = fs::metadata(&shared.path).map(|file| file.mtime().saturating_mul(1_000));
        Self {
            clock: AgeClock::new(written.unwrap_or_else(|_| signed_now_ms())),
            started: Instant::now(),
            shared,
            retention,
            connection: None,
            refused: None,
            has_checked_magic: false,
            noted_losses: 0,
            failed_at: None,
            has_written_since_failure: true,
        }
    }

    pub fn run(mut self, entries: &Receiver<Entry>) {
        self.maintain(false);
        let mut maintained = Instant::now();
        let mut is_behind = false;
        let mut is_quiet = true;
        loop {
            match entries.recv_timeout(UPKEEP_EVERY.saturating_sub(maintained.elapsed())) {
                Ok(first) => {
                    if matches!(first, Entry::Attempt(_)) && !is_behind {
                        thread::sleep(LINGER);
                    }
                    let batch: Vec<_> =
                        [first].into_iter().chain(entries.try_iter()).take(LARGEST_BATCH).collect();
                    is_behind = batch.len() == LARGEST_BATCH;
                    is_quiet = false;
                    self.write(&batch);
                    if batch.iter().any(|entry| matches!(entry, Entry::Signal { checkpoint: true, .. })) {
                        self.maintain(true);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if maintained.elapsed() >= UPKEEP_EVERY {
                self.maintain(is_quiet);
                maintained = Instant::now();
                is_quiet = true;
            }
        }
    }

    fn stamp(&self) -> Stamp {
        fs::metadata(&self.shared.path).ok().map(|file| (file.ino(), file.len(), file.modified().ok()))
    }

    /// `None` if there is no connection, or the work failed and cost us it.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Option<T> {
        let result = work(&mut self.connection.as_mut()?.0);
        result.map_err(|error| self.fail(&Error::of(&self.shared.path, error))).ok()
    }

    fn fail(&mut self, error: &Error) {
        self.connection = None;
        self.failed_at = Some(Instant::now());
        self.has_written_since_failure = false;
        if matches!(error, Error::Damaged { .. } | Error::Newer { .. }) {
            self.refused = Some(self.stamp());
        } else if self.shared.state().health.problem.is_some() {
            // One full disk fails in several ways.
            return;
        }
        self.shared.report(error.to_string());
    }

    fn connect(&mut self) {
        let stamp = self.stamp();
        // Rows written to a file that has been moved or deleted would be lost unseen.
        self.connection.take_if(|(_, inode)| *inode != stamp.map(|stamp| stamp.0));
        if self.connection.is_some() || self.refused == Some(stamp) {
            return;
        }
        let is_new_file =
            self.refused.take().is_some() | !std::mem::replace(&mut self.has_checked_magic, true);
        let path = &self.shared.path;
        let magic = if is_new_file { database::check_magic(path) } else { Ok(()) };
        match magic.and_then(|()| database::open_or_create(path)) {
            Ok(connection) => self.connection = Some((connection, self.stamp().map(|stamp| stamp.0))),
            Err(error) => self.fail(&error),
        }
    }

    fn write(&mut self, batch: &[Entry]) {
        let rows =
            batch.iter().filter(|entry| matches!(entry, Entry::Attempt(_) | Entry::Failure(..))).count();
        let changes = batch.iter().filter(|entry| !matches!(entry, Entry::Signal { .. })).count();
        let is_written = changes > 0 && self.attempt(|connection| commit(connection, batch)).is_some();
        self.has_written_since_failure |= is_written;
        let mut state = self.shared.state();
        if is_written {
            state.health.written += rows as u64;
        } else {
            state.health.unwritten += changes as u64;
        }
        for entry in batch {
            if let Entry::Failure(identity, failure) = entry {
                state.queued_body_bytes -= failure.body.as_ref().map_or(0, String::len);
                state.prompts.extend(is_written.then_some(identity.prompt));
            }
        }
        drop(state);
        if batch.iter().any(|entry| matches!(entry, Entry::Failure(..) | Entry::Success(_))) {
            self.count_letters();
        }
    }

    fn count_letters(&mut self) {
        let query = "SELECT count(*) FROM letters WHERE opens_ms <= ?";
        if let Some(open) =
            self.attempt(|connection| connection.query_row(query, [signed_now_ms()], |row| row.get(0)))
        {
            self.shared.state().health.open_letters = i64::cast_unsigned(open);
        }
    }

    fn maintain(&mut self, checkpoint: bool) {
        self.connect();
        let retention = self.retention;
        let now_ms = self.clock.read(signed_now_ms(), self.started.elapsed());
        // After a failure the log may be what fills the disk.
        if self.failed_at.is_some() {
            _ = self
                .connection
                .as_ref()
                .map(|(connection, _)| database::checkpoint(connection, Duration::ZERO));
        }
        if let Some(removed @ 1..) = self.attempt(|connection| retention.apply(connection, now_ms)) {
            tracing::warn!("{removed} dead letters were removed to keep within the journal's retention");
        }
        self.note_losses();
        // A purge or a predecessor may have changed them, and time opens them.
        let prompts = self.attempt(|connection| {
            let mut statement = connection.prepare_cached("SELECT DISTINCT prompt_hash FROM letters")?;
            statement.query_map([], |row| Ok(Digest(i64::cast_unsigned(row.get(0)?))))?.collect()
        });
        if let Some(prompts) = prompts {
            self.shared.state().prompts = prompts;
        }
        self.count_letters();
        if checkpoint {
            self.attempt(|connection| database::checkpoint(connection, Duration::ZERO));
        }
    }

    /// Notes the count in the file and, once none have been lost for a while, declares the trouble over.
    fn note_losses(&mut self) {
        let unwritten = self.shared.state().health.unwritten;
        let lost = rows::signed(unwritten - self.noted_losses);
        if lost > 0 {
            let note = "UPDATE losses SET unwritten = unwritten + ?";
            if self.attempt(|connection| connection.execute(note, [lost])).is_some() {
                self.noted_losses = unwritten;
                self.has_written_since_failure = true;
            }
        } else if self.connection.is_some()
            && self.has_written_since_failure
            && self.failed_at.is_none_or(|failed_at| failed_at.elapsed() > RECOVERED_AFTER)
            && self.shared.state().health.problem.take().is_some()
        {
            self.failed_at = None;
            tracing::info!(
                "the journal is being written again; {unwritten} rows have been lost since the start"
            );
        }
    }
}

fn commit(connection: &mut Connection, batch: &[Entry]) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let attempts = batch.iter().filter_map(|entry| match entry {
        Entry::Attempt(record) => Some(&**record),
        _ => None,
    });
    rows::insert(&transaction, attempts.clone())?;
    let mut sums = NewSums::default();
    attempts.for_each(|record| sums.add(record));
    sums.store(&transaction)?;
    for entry in batch {
        match entry {
            Entry::Arrival(identity) => identity.arrive(&transaction)?,
            Entry::Success(identity) => identity.succeed(&transaction)?,
            Entry::Failure(identity, failure) => identity.fail(&transaction, failure)?,
            Entry::NoReturn(prompt) => letters::open(&transaction, *prompt)?,
            Entry::Attempt(_) | Entry::Signal { .. } => {}
        }
    }
    transaction.commit()
}
