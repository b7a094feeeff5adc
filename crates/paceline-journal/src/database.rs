//! Opens the file, and leaves alone whatever is not a sound journal of this version or an earlier one.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, config::DbConfig};

use crate::{rows, sums::NewSums};

pub const VERSION: u32 = 3;
/// "Pace".
const APPLICATION_ID: u32 = 0x5061_6365;
const MAGIC: &[u8; 16] = b"SQLite format 3\0";
/// For a predecessor's batch or a purge to end.
const LOCK_WAIT: Duration = Duration::from_secs(2);
/// Checking a larger file would hold up each start. Its damage shows when it is met.
const CHECKED_UP_TO: u64 = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no journal at {}", .0.display())]
    Missing(PathBuf),
    #[error(
        "the journal {} has version {version}, from a newer Paceline, and this one knows version {VERSION}; upgrade, or move the file away",
        path.display()
    )]
    Newer { path: PathBuf, version: u32 },
    #[error("the journal {} is damaged ({reason}); move it away with its -wal and -shm files", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("the journal {} cannot be used ({reason}); check the disk's room and the file's permissions", path.display())]
    Unavailable { path: PathBuf, reason: String },
    #[error("the letters are removed, but a reader of {} keeps their text in its files; purge again when it has ended", .0.display())]
    StillRead(PathBuf),
}

impl Error {
    pub(crate) fn of(path: &Path, error: rusqlite::Error) -> Self {
        let path = path.to_owned();
        let reason = error.to_string();
        match error.sqlite_error_code() {
            // `Unknown` is a missing table or column, and no code a value of the wrong kind.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) | None => {
                Self::Damaged { path, reason }
            }
            Some(_) => Self::Unavailable { path, reason },
        }
    }

    fn of_file(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::Missing(path.to_owned()),
            _ => Self::Unavailable { path: path.to_owned(), reason: error.to_string() },
        }
    }

    fn damaged(path: &Path, reason: &str) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_owned() }
    }
}

/// Changes nothing. A file that has no tables yet counts as missing.
pub(crate) fn open(path: &Path, access: OpenFlags) -> Result<Connection, Error> {
    fs::metadata(path).map_err(|error| Error::of_file(path, error))?;
    let connection = connect(path, access).map_err(|error| Error::of(path, error))?;
    check_version(path, &connection)?;
    Ok(connection)
}

fn connect(path: &Path, access: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    // Or closing would write to a file that we have refused.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.busy_timeout(LOCK_WAIT)?;
    connection.pragma_update(None, "secure_delete", true)?;
    Ok(connection)
}

fn check_version(path: &Path, connection: &Connection) -> Result<(), Error> {
    let query = "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_schema)
        FROM pragma_user_version, pragma_application_id";
    let marks = connection.query_row(query, [], |row| <(u32, u32, u32)>::try_from(row));
    match marks.map_err(|error| Error::of(path, error))? {
        (1..=VERSION, APPLICATION_ID, _) => Ok(()),
        (version, ..) if version > VERSION => Err(Error::Newer { path: path.to_owned(), version }),
        (0, 0, 0) => Err(Error::Missing(path.to_owned())),
        _ => Err(Error::damaged(path, "it is some other database")),
    }
}

/// SQLite would take its first page from the log, and in time write that over whatever is in the file.
///
/// Closing a file drops all of this process's locks on it, so this is for before the first connection.
pub(crate) fn check_magic(path: &Path) -> Result<(), Error> {
    let mut start = Vec::new();
    _ = File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
    if start.is_empty() || start == MAGIC {
        Ok(())
    } else {
        Err(Error::damaged(path, "it is not a database"))
    }
}

pub(crate) fn open_or_create(path: &Path) -> Result<Connection, Error> {
    // SQLite gives its side files the mode of this one.
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(Error::of_file(path, error)),
        _ => {}
    }
    let failed = |error| Error::of(path, error);
    let mut connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(failed)?;
    match check_version(path, &connection) {
        Err(Error::Missing(_)) => create(&mut connection).map_err(failed)?,
        checked => checked?,
    }
    if fs::metadata(path).is_ok_and(|file| file.len() <= CHECKED_UP_TO) {
        let check = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0));
        if check.map_err(failed)? != "ok" {
            return Err(Error::damaged(path, "it fails SQLite's check"));
        }
    }
    migrate(&mut connection).map_err(failed)?;
    // A commit then outlives the process without waiting for the disk.
    connection
        .execute_batch("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608")
        .map_err(failed)?;
    Ok(connection)
}

fn create(connection: &mut Connection) -> rusqlite::Result<()> {
    // Each page costs several system calls on its way to the file, and the usual size holds only five rows.
    connection.execute_batch(
        "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL",
    )?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another gateway may have been quicker.
    if transaction.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? == 0 {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "user_version", 1)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    }
    transaction.commit()
}

pub(crate) fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

fn migrate(connection: &mut Connection) -> rusqlite::Result<()> {
    if version(connection)? == VERSION {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another gateway may have been quicker.
    if version(&transaction)? == 1 {
        transaction.execute_batch(include_str!("migration-to-2.sql"))?;
        transaction.pragma_update(None, "user_version", 2)?;
    }
    if version(&transaction)? == 2 {
        transaction.execute_batch(include_str!("migration-to-3.sql"))?;
        sum_attempts(&transaction)?;
        transaction.pragma_update(None, "user_version", 3)?;
    }
    transaction.commit()
}

fn sum_attempts(connection: &Connection) -> rusqlite::Result<()> {
    let mut sums = NewSums::default();
    for record in connection.prepare("SELECT * FROM attempts")?.query_map([], rows::read)? {
        sums.add(&record?);
    }
    sums.store(connection)
}

/// Moves the log into the file and empties it, so that nothing deleted lingers in either. False if a
/// reader stood in the way for longer than `wait`.
pub(crate) fn checkpoint(connection: &Connection, wait: Duration) -> rusqlite::Result<bool> {
    connection.busy_timeout(wait)?;
    let is_busy = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
    connection.busy_timeout(LOCK_WAIT)?;
    Ok(!is_busy?)
}
