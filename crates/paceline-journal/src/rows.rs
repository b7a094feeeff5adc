//! A [`Record`] as a row of `attempts`, and back. Both follow the order of the columns in `schema.sql` and its migrations.

use std::time::Duration;

use paceline_core::{
    Attempt, CacheAction, Details, Digest, Fate, RampFigures, Reading, Record, Shed, Tokens,
};
use rusqlite::{
    Connection, Error, Result, Row, ToSql,
    types::{FromSql, Type},
};
use serde::{
    Serialize,
    de::{DeserializeOwned, value::StrDeserializer},
};

const COLUMNS: usize = 61;

pub(crate) fn insert<'a>(connection: &Connection, records: impl Iterator<Item = &'a Record>) -> Result<()> {
    let mut statement =
        connection.prepare_cached(&format!("INSERT INTO attempts VALUES ({})", ["?"; COLUMNS].join(",")))?;
    for Record { ended_ms, call, attempt, details } in records {
        let mut column = 0;
        let mut put = |values: &[&dyn ToSql]| {
            values.iter().try_for_each(|value| {
                column += 1;
                statement.raw_bind_parameter(column, value)
            })
        };
        let (outcome, cause) = outcome_and_cause(attempt.fate);
        put(&[&signed(*ended_ms), &signed(*call), &attempt.number, &attempt.sdk_retries])?;
        put(&[&details.model, &attempt.pool, &details.tenant, &attempt.priority.name()])?;
        put(&[&details.organization_id, &details.workspace_id, &details.request_id, &details.status])?;
        put(&[&outcome, &cause, &details.message, &attempt.retry_after.map(micros)])?;
        let RampFigures { allowance, step, by_clock_minute } = attempt.ramp;
        put(&[&name(attempt.refused_on), &allowance.map(signed), &step.map(signed), &by_clock_minute])?;
        put(&[&micros(attempt.queued), &attempt.waited_for.map(|cause| cause.name())])?;
        put(&[&attempt.held_by_setting, &micros(attempt.duration), &attempt.in_flight, &attempt.streamed])?;
        put(&[&attempt.max_tokens.map(signed), &signed(attempt.estimated_input)])?;
        put(&[&signed(attempt.estimated_output)])?;
        let tokens = attempt.tokens.map(|used| [used.input, used.cache_write, used.cache_read, used.output]);
        (0..4).try_for_each(|kind| put(&[&tokens.map(|tokens| signed(tokens[kind]))]))?;
        put(&[&attempt.cache_reads_count, &signed(attempt.repeated_tokens), &name(attempt.cache_miss)])?;
        for digest in
            [attempt.organization, attempt.workspace, attempt.key, attempt.account, attempt.fingerprint]
        {
            put(&[&signed(digest.0)])?;
        }
        for Reading { limit, remaining, full_in } in attempt.readings {
            put(&[&limit.map(signed), &remaining.map(signed), &full_in])?;
        }
        attempt.outside.iter().try_for_each(|share| put(&[share]))?;
        put(&[&details.limit_headers.as_deref().unwrap_or("{}")])?;
        put(&[&details.cost_usd, &details.auto_cache.map(CacheAction::name), &details.auto_cache_saved_usd])?;
        put(&[&attempt.first_token.map(micros)])?;
        statement.raw_execute()?;
    }
    Ok(())
}

pub(crate) fn read(row: &Row) -> Result<Record> {
    let row = &mut Columns { row, next: 0 };
    let ended_ms = row.count()?;
    let call = row.count()?;
    let number = row.get()?;
    let sdk_retries = row.get()?;
    let model = row.get()?;
    let pool = row.get()?;
    let tenant = row.get()?;
    let priority = row.named()?;
    let organization_id = row.get()?;
    let workspace_id = row.get()?;
    let request_id = row.get()?;
    let status = row.get()?;
    let fate = row.fate()?;
    let message = row.get()?;
    let mut attempt = Attempt {
        first_token: None,
        pool,
        number,
        sdk_retries,
        priority: priority.unwrap_or_default(),
        fate,
        retry_after: row.figure()?.map(Duration::from_micros),
        refused_on: row.named()?,
        ramp: RampFigures { allowance: row.figure()?, step: row.figure()?, by_clock_minute: row.get()? },
        queued: Duration::from_micros(row.count()?),
        waited_for: row.named()?,
        held_by_setting: row.get()?,
        duration: Duration::from_micros(row.count()?),
        in_flight: row.get()?,
        streamed: row.get()?,
        max_tokens: row.figure()?,
        estimated_input: row.count()?,
        estimated_output: row.count()?,
        tokens: row.tokens()?,
        cache_reads_count: row.get()?,
        repeated_tokens: row.count()?,
        cache_miss: row.named()?,
        organization: Digest(row.count()?),
        workspace: Digest(row.count()?),
        key: Digest(row.count()?),
        account: Digest(row.count()?),
        fingerprint: Digest(row.count()?),
        readings: [row.reading()?, row.reading()?, row.reading()?, row.reading()?],
        outside: [row.share()?, row.share()?, row.share()?],
    };
    let limit_headers = row.text()?.filter(|&headers| headers != "{}").map(str::to_owned);
    let mut details = Details {
        model,
        tenant,
        status,
        organization_id,
        workspace_id,
        request_id,
        limit_headers,
        message,
        ..Details::default()
    };
    // Reading does not migrate a journal of an earlier version, which has fewer columns.
    if row.has_more() {
        details.cost_usd = row.get()?;
        details.auto_cache = row.named()?;
        details.auto_cache_saved_usd = row.get()?;
    }
    if row.has_more() {
        attempt.first_token = row.figure()?.map(Duration::from_micros);
    }
    Ok(Record { ended_ms, call, attempt, details })
}

/// SQLite's integers are signed. The bits are kept, so the way back is exact.
pub(crate) fn signed(number: u64) -> i64 {
    number.cast_signed()
}

fn micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

fn name(variant: Option<impl Serialize>) -> Option<String> {
    Some(serde_json::to_value(variant?).ok()?.as_str()?.to_owned())
}

pub(crate) fn outcome_and_cause(fate: Fate) -> (&'static str, Option<&'static str>) {
    match fate {
        Fate::Finished => ("finished", None),
        Fate::Rejected => ("rejected", None),
        Fate::Abandoned => ("abandoned", None),
        Fate::Failed(cause) => ("failed", Some(cause.name())),
        Fate::TurnedAway(reason) => ("turned_away", Some(reason.name())),
    }
}

struct Columns<'a> {
    row: &'a Row<'a>,
    next: usize,
}

impl<'a> Columns<'a> {
    fn has_more(&self) -> bool {
        self.next < self.row.as_ref().column_count()
    }

    fn get<T: FromSql>(&mut self) -> Result<T> {
        self.next += 1;
        self.row.get(self.next - 1)
    }

    fn text(&mut self) -> Result<Option<&'a str>> {
        self.next += 1;
        Ok(self.row.get_ref(self.next - 1)?.as_str_or_null()?)
    }

    fn bad(&self, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::FromSqlConversionFailure(self.next - 1, Type::Text, error.into())
    }

    fn count(&mut self) -> Result<u64> {
        self.get().map(i64::cast_unsigned)
    }

    fn figure(&mut self) -> Result<Option<u64>> {
        Ok(self.get::<Option<i64>>()?.map(i64::cast_unsigned))
    }

    fn share(&mut self) -> Result<f64> {
        Ok(self.get::<Option<f64>>()?.unwrap_or(0.0))
    }

    fn named<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let parse = |name| T::deserialize(StrDeserializer::<serde_json::Error>::new(name));
        self.text()?.map(parse).transpose().map_err(|error| self.bad(error))
    }

    fn reading(&mut self) -> Result<Reading> {
        Ok(Reading { limit: self.figure()?, remaining: self.figure()?, full_in: self.get()? })
    }

    fn tokens(&mut self) -> Result<Option<Tokens>> {
        Ok(match [self.figure()?, self.figure()?, self.figure()?, self.figure()?] {
            [Some(input), Some(cache_write), Some(cache_read), Some(output)] => {
                Some(Tokens { input, cache_write, cache_read, output })
            }
            _ => None,
        })
    }

    fn fate(&mut self) -> Result<Fate> {
        let fate = match self.text()? {
            Some("failed") => self.named()?.map(Fate::Failed),
            outcome => {
                let names = (outcome.unwrap_or_default(), self.text()?);
                let turned_away = Shed::ALL.map(Fate::TurnedAway);
                let mut others =
                    [Fate::Finished, Fate::Rejected, Fate::Abandoned].into_iter().chain(turned_away);
                others.find(|&fate| outcome_and_cause(fate) == names)
            }
        };
        fate.ok_or_else(|| self.bad("unknown outcome"))
    }
}
