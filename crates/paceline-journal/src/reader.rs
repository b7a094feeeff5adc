//! What commands do with a journal, whether its gateway is running, stopped or was killed.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use paceline_core::Record;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row, TransactionBehavior};

use crate::{
    Error, Letter, Period,
    clock::signed_now_ms,
    database, rows,
    sums::{Sum, Sums},
};

/// For a diagnosis that is reading meanwhile to end.
const PURGE_WAIT: Duration = Duration::from_secs(20);

pub struct Reader {
    connection: Connection,
    path: PathBuf,
}

impl Reader {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        Ok(Self { connection: database::open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?, path })
    }

    /// In order of ending. Durations are kept to the microsecond.
    pub fn for_each(&self, since_ms: u64, visit: impl FnMut(&Record)) -> Result<(), Error> {
        Self::merge(std::slice::from_ref(self), Period::since(since_ms), visit)
    }

    /// The attempts of several journals in order of ending. One that is in two copies comes once.
    pub fn merge(readers: &[Self], period: Period, mut visit: impl FnMut(&Record)) -> Result<(), Error> {
        let query = "SELECT * FROM attempts WHERE ended_ms >= ? AND ended_ms < ? ORDER BY ended_ms";
        let failed = |source: usize| move |error| Error::of(&readers[source].path, error);
        let mut statements = Vec::new();
        for (source, reader) in readers.iter().enumerate() {
            statements.push(reader.connection.prepare(query).map_err(failed(source))?);
        }
        let mut streams = Vec::new();
        let mut heads = BTreeMap::new();
        for (source, statement) in statements.iter_mut().enumerate() {
            streams.push(statement.query_map(period.as_parameters(), rows::read).map_err(failed(source))?);
        }
        let mut advance = |source: usize, heads: &mut BTreeMap<_, _>| {
            let next = streams[source].next().transpose().map_err(failed(source));
            next.map(|next| heads.extend(next.map(|record| ((record.ended_ms, source), record))))
        };
        (0..readers.len()).try_for_each(|source| advance(source, &mut heads))?;
        // Where the attempts of this millisecond were first seen. Nodes may use the same call numbers.
        let mut moment = 0;
        let mut sources = HashMap::new();
        while let Some(((ended_ms, source), record)) = heads.pop_first() {
            if std::mem::replace(&mut moment, ended_ms) != ended_ms {
                sources.clear();
            }
            let identity = (record.call, record.attempt.number, record.attempt.fingerprint);
            if *sources.entry(identity).or_insert(source) == source {
                visit(&record);
            }
            advance(source, &mut heads)?;
        }
        Ok(())
    }

    /// Whether one is a copy of the other, of whatever age. The later of their first attempts is then in both.
    pub fn shares_attempts_with(&self, other: &Self) -> Result<bool, Error> {
        let first = |reader: &Self| {
            let query = "SELECT ended_ms, call_hash FROM attempts ORDER BY ended_ms LIMIT 1";
            reader.query(query, [], |row| <(i64, i64)>::try_from(row))
        };
        let has = |reader: &Self, attempt: &(i64, i64)| {
            let query = "SELECT 1 FROM attempts WHERE ended_ms = ? AND call_hash = ?";
            reader.query(query, *attempt, |_| Ok(())).map(|found| !found.is_empty())
        };
        let Some(later) = first(self)?.into_iter().chain(first(other)?).max() else { return Ok(false) };
        Ok(has(self, &later)? && has(other, &later)?)
    }

    /// Adds the period's sums, and gives the period that they cover. That is wider where it begins or ends inside
    /// a step whose attempts have been removed.
    pub fn add_sums<S: Sum>(&self, sums: &mut Sums<S>, period: Period) -> Result<Period, Error> {
        let alone = std::slice::from_ref(self);
        if !self.has_sums()? {
            return Self::merge(alone, period, |record| sums.add(record)).map(|()| period);
        }
        let removed_until_ms = self.removed_until_ms()?;
        let outer = period.rounded_to(S::STEP_MS);
        let first_whole_ms = period.since_ms.next_multiple_of(S::STEP_MS);
        let last_whole_ms = period.until_ms / S::STEP_MS * S::STEP_MS;
        let covered = Period {
            since_ms: if period.since_ms > removed_until_ms { period.since_ms } else { outer.since_ms },
            until_ms: if last_whole_ms > removed_until_ms { period.until_ms } else { outer.until_ms },
        };
        let whole_steps = Period {
            since_ms: if covered.since_ms == period.since_ms { first_whole_ms } else { outer.since_ms },
            until_ms: if covered.until_ms == period.until_ms { last_whole_ms } else { outer.until_ms },
        };
        sums.load(&self.connection, whole_steps).map_err(|error| Error::of(&self.path, error))?;
        let before = Period { until_ms: whole_steps.since_ms, ..covered };
        let after = Period { since_ms: whole_steps.until_ms.max(whole_steps.since_ms), ..covered };
        for part in [before, after] {
            Self::merge(alone, part.within(covered), |record| sums.add(record))?;
        }
        Ok(covered)
    }

    /// Attempts that ended up to this time may have been removed.
    pub fn removed_until_ms(&self) -> Result<u64, Error> {
        if !self.has_sums()? {
            return Ok(0);
        }
        let until_ms = self.connection.query_row("SELECT until_ms FROM removals", [], |row| row.get(0));
        until_ms.map(i64::cast_unsigned).map_err(|error| Error::of(&self.path, error))
    }

    /// Reading does not migrate a journal.
    fn has_sums(&self) -> Result<bool, Error> {
        database::version(&self.connection)
            .map(|version| version >= 3)
            .map_err(|error| Error::of(&self.path, error))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The rows that were ever lost, as far as a gateway could note that afterwards.
    pub fn unwritten(&self) -> Option<u64> {
        let count = self.connection.query_row("SELECT unwritten FROM losses", [], |row| row.get(0));
        count.ok().map(i64::cast_unsigned)
    }

    /// The newest open letters, newest first.
    pub fn letters(&self, limit: usize) -> Result<Vec<Letter>, Error> {
        self.letters_before(i64::MAX, limit)
    }

    /// The same, of those with a lower id.
    pub fn letters_before(&self, id: i64, limit: usize) -> Result<Vec<Letter>, Error> {
        let columns = Letter::COLUMNS;
        let query =
            format!("SELECT {columns} FROM letters WHERE +opens_ms <= ? AND id < ? ORDER BY id DESC LIMIT ?");
        self.query(&query, [signed_now_ms(), id, clamped(limit as u64)], Letter::read)
    }

    /// The open letters, and the calls that were turned away and are still expected back.
    pub fn count_letters(&self) -> Result<(u64, u64), Error> {
        let query = "SELECT count(*) FILTER (WHERE opens_ms <= ?), count(*) FROM letters";
        let counts = self.connection.query_row(query, [signed_now_ms()], |row| <(u32, u32)>::try_from(row));
        counts
            .map(|(open, all)| (open.into(), (all - open).into()))
            .map_err(|error| Error::of(&self.path, error))
    }

    /// With its body, if that was kept.
    pub fn letter(&self, id: i64) -> Result<Option<(Letter, Option<String>)>, Error> {
        let query = format!("SELECT {}, body FROM letters WHERE id = ?", Letter::COLUMNS);
        let letter =
            self.connection.query_row(&query, [id], |row| Ok((Letter::read(row)?, row.get("body")?)));
        letter.optional().map_err(|error| Error::of(&self.path, error))
    }

    fn query<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, Error> {
        let run =
            || self.connection.prepare(query)?.query_map(values, read)?.collect::<rusqlite::Result<_>>();
        run().map_err(|error| Error::of(&self.path, error))
    }
}

fn clamped(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Removes these letters or, with no ids, all, and overwrites what they held. Gives their number.
pub fn purge_letters(path: &Path, ids: &[i64]) -> Result<usize, Error> {
    let mut connection = database::open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    let mut purge = || {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let remove = |id| transaction.execute("DELETE FROM letters WHERE id = ?", [id]);
        let removed = match ids {
            [] => transaction.execute("DELETE FROM letters", [])?,
            _ => ids.iter().map(remove).sum::<rusqlite::Result<_>>()?,
        };
        transaction.commit()?;
        // In short tries, since the gateway cannot write during one.
        let pause = Duration::from_millis(100);
        for _ in 0..PURGE_WAIT.as_millis() / pause.as_millis() {
            if database::checkpoint(&connection, pause / 2)? {
                return Ok(Some(removed));
            }
            std::thread::sleep(pause / 2);
        }
        Ok(None)
    };
    purge().map_err(|error| Error::of(path, error))?.ok_or_else(|| Error::StillRead(path.to_owned()))
}
