//! Sums of the attempts by day and by minute. They outlive the attempts, and answer quickly for long periods.

mod day;
mod minute;

use std::collections::{BTreeMap, HashMap};

pub use day::{Use, UseKey, tenant_of};
pub use minute::{Minute, PoolKey, is_slow};
use paceline_core::Record;
use rusqlite::{Connection, Error, OptionalExtension, Result, Row, params, types::Type};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Period, rows::signed};

pub trait Sum: Default + Serialize + DeserializeOwned {
    type Key: Ord + Serialize + DeserializeOwned;
    const TABLE: &str;
    const STEP_MS: u64;
    /// In one step. Callers can make up names without end.
    const MOST_KEYS: u32;

    /// When the attempt counts, under which key, and what it adds.
    fn of(record: &Record) -> (u64, Self::Key, Self);
    fn merge(&mut self, other: &Self);
    /// What a key counts under once its step has too many.
    fn among_others(key: &Self::Key) -> Self::Key;
}

/// By the start of the step, and by key.
pub struct Sums<S: Sum>(pub BTreeMap<(u64, S::Key), S>);

impl<S: Sum> Default for Sums<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: Sum> Sums<S> {
    pub fn add(&mut self, record: &Record) {
        let (at_ms, key, sum) = S::of(record);
        self.0.entry((at_ms / S::STEP_MS * S::STEP_MS, key)).or_default().merge(&sum);
    }

    /// Adds the stored steps that begin in the period.
    pub(crate) fn load(&mut self, connection: &Connection, period: Period) -> Result<()> {
        let query =
            format!("SELECT start_ms, key, figures FROM {} WHERE start_ms >= ? AND start_ms < ?", S::TABLE);
        let mut statement = connection.prepare(&query)?;
        let mut rows = statement.query(period.as_parameters())?;
        while let Some(row) = rows.next()? {
            let start_ms = row.get::<_, i64>(0)?.cast_unsigned();
            self.0.entry((start_ms, from_json(row, 1)?)).or_default().merge(&from_json(row, 2)?);
        }
        Ok(())
    }

    /// Adds these to the stored ones.
    fn store(self, connection: &Connection) -> Result<()> {
        let table = S::TABLE;
        let mut count =
            connection.prepare_cached(&format!("SELECT count(*) FROM {table} WHERE start_ms = ?"))?;
        let mut select = connection
            .prepare_cached(&format!("SELECT figures FROM {table} WHERE start_ms = ? AND key = ?"))?;
        let mut replace = connection.prepare_cached(&format!("REPLACE INTO {table} VALUES (?, ?, ?)"))?;
        let mut stored = |start_ms: i64, key: &str| {
            select.query_row(params![start_ms, key], |row| from_json::<S>(row, 0)).optional()
        };
        let mut keys_in_step = HashMap::<i64, u32>::new();
        for ((start_ms, key), added) in self.0 {
            let start_ms = signed(start_ms);
            let mut name = to_json(&key);
            let mut sum = stored(start_ms, &name)?;
            if sum.is_none() {
                let keys = match keys_in_step.get(&start_ms) {
                    Some(&keys) => keys,
                    None => count.query_row([start_ms], |row| row.get(0))?,
                };
                keys_in_step.insert(start_ms, keys + 1);
                if keys >= S::MOST_KEYS {
                    name = to_json(&S::among_others(&key));
                    sum = stored(start_ms, &name)?;
                }
            }
            let mut sum = sum.unwrap_or_default();
            sum.merge(&added);
            replace.execute(params![start_ms, name, to_json(&sum)])?;
        }
        Ok(())
    }
}

/// What some new attempts add to both tables.
#[derive(Default)]
pub(crate) struct NewSums(Sums<Use>, Sums<Minute>);

impl NewSums {
    pub fn add(&mut self, record: &Record) {
        self.0.add(record);
        self.1.add(record);
    }

    pub fn store(self, connection: &Connection) -> Result<()> {
        self.0.store(connection)?;
        self.1.store(connection)
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("sums make valid JSON")
}

pub(crate) fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}
