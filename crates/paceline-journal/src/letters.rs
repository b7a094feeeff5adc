//! Dead letters: one for each call that failed, however often its caller tried it, until it succeeds.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use paceline_core::{Cause, Digest, Fate, Record};
use rusqlite::{Connection, OptionalExtension, Result, Row, named_params, params};
use serde::{Deserialize, Serialize};

use crate::{
    clock::signed_now_ms,
    rows::{outcome_and_cause, signed},
    sums::from_json,
};

/// How late a call that was turned away may come back. SDKs return on time, and a restart takes seconds.
const GRACE: Duration = Duration::from_secs(10);
/// The header has whole seconds, and the caller's timer may run a little fast.
const EARLIEST_RETURN: f64 = 0.9;
const LONGEST_HISTORY: usize = 50;

/// The line of a batch's input that a call came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub file: Arc<str>,
    pub line: u64,
}

/// One arrival of a request at the gateway.
#[derive(Debug)]
pub struct CallIdentity {
    pub key: Digest,
    /// Of the key and the prompt. It is known for every call, so it tells cheaply that no letter matches.
    pub prompt: Digest,
    /// Of the body, whatever its layout and whether or not it is streamed.
    pub body: Digest,
    /// Of what the body holds besides the prompt. It is also `body` once the body has been let go.
    pub settings: Digest,
    /// As the caller named it.
    pub tenant: Option<Arc<str>>,
    pub source: Option<Source>,
    pub sdk_retries: u32,
    pub arrived_ms: u64,
    /// It has taken back the entry of a call that was turned away, so it stands for that call alone.
    pub has_returned: AtomicBool,
}

/// How an arrival ended badly.
#[derive(Debug)]
pub struct Failure {
    /// Its attempts, oldest first.
    pub history: Vec<Record>,
    /// Set if it was turned away.
    pub retry_after: Option<Duration>,
    /// The caller was told not to retry.
    pub is_final: bool,
    pub continues_thread: bool,
    pub body: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Letter {
    pub id: i64,
    pub ended_ms: u64,
    /// False while a call that was turned away is expected back.
    pub is_open: bool,
    /// Of its last attempt, or why it was turned away.
    pub cause: String,
    pub model: String,
    pub tenant: Option<String>,
    pub source: Option<Source>,
    pub body_hash: String,
    pub has_body: bool,
    pub may_have_run: bool,
    pub continues_thread: bool,
    pub history: Vec<Step>,
}

/// An attempt, or a turning away.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub ended_ms: u64,
    /// 0 if it was not sent.
    pub attempt: u32,
    pub sdk_retries: u32,
    pub queued_ms: u64,
    pub waited_for: Option<Cause>,
    pub status: Option<u16>,
    pub cause: Option<String>,
    pub request_id: Option<String>,
    pub message: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

impl From<&Record> for Step {
    fn from(Record { ended_ms, attempt, details, .. }: &Record) -> Self {
        Self {
            ended_ms: *ended_ms,
            attempt: attempt.number,
            sdk_retries: attempt.sdk_retries,
            queued_ms: attempt.queued.as_millis() as u64,
            waited_for: attempt.waited_for,
            status: details.status,
            cause: outcome_and_cause(attempt.fate).1.map(str::to_owned),
            request_id: details.request_id.clone(),
            message: details.message.clone(),
            source: None,
        }
    }
}

impl Letter {
    pub(crate) const COLUMNS: &str = "id, ended_ms, opens_ms, cause, model, tenant, body_hash, \
        body IS NOT NULL, may_have_run, continues_thread, history";

    pub(crate) fn read(row: &Row) -> Result<Self> {
        let history: Vec<Step> = from_json(row, 10)?;
        Ok(Self {
            id: row.get(0)?,
            ended_ms: row.get::<_, i64>(1)?.cast_unsigned(),
            is_open: row.get::<_, i64>(2)? <= signed_now_ms(),
            cause: row.get(3)?,
            model: row.get(4)?,
            tenant: row.get(5)?,
            source: history.iter().rev().find_map(|step| step.source.clone()),
            body_hash: row.get(6)?,
            has_body: row.get(7)?,
            may_have_run: row.get(8)?,
            continues_thread: row.get(9)?,
            history,
        })
    }
}

/// An earlier arrival of this very call: its SDK has counted one more retry, or it was due back.
const IS_EARLIER_ARRIVAL: &str = "named_tenant IS :tenant
    AND ((NOT is_final AND sdk_retries = :sdk_retries - 1) OR returns_ms <= :arrived_ms)";

/// It comes from the same line of the same batch, in whichever run.
const IS_SAME_LINE: &str = "(:line NOTNULL
    AND history ->> '$[#-1].source.line' IS :line AND history ->> '$[#-1].source.file' IS :file)";

fn hex(digest: Digest) -> String {
    format!("{:016x}", digest.0)
}

pub(crate) fn open(connection: &Connection, prompt: Digest) -> Result<()> {
    let mut statement =
        connection.prepare_cached("UPDATE letters SET opens_ms = min(opens_ms, ?) WHERE prompt_hash = ?")?;
    statement.execute([signed_now_ms(), signed(prompt.0)]).map(drop)
}

impl CallIdentity {
    /// Removes one letter of the same request that meets the condition. Gives whether it may have run,
    /// and its history.
    fn take(&self, connection: &Connection, condition: &str) -> Result<Option<(bool, Vec<Step>)>> {
        if self.has_returned.load(Relaxed) {
            return Ok(None);
        }
        let mut statement = connection.prepare_cached(&format!(
            "DELETE FROM letters WHERE id = (
                SELECT id FROM letters
                WHERE prompt_hash = :prompt AND body_hash IN (:body, :settings) AND key_hash = :key
                    AND ended_ms <= :arrived_ms AND {condition}
                ORDER BY {IS_SAME_LINE} DESC, named_tenant IS :tenant DESC,
                    sdk_retries = :sdk_retries - 1 DESC, may_have_run, id
                LIMIT 1
            ) RETURNING may_have_run, history"
        ))?;
        let values = named_params! {
            ":prompt": signed(self.prompt.0),
            ":body": hex(self.body),
            ":settings": hex(self.settings),
            ":key": signed(self.key.0),
            ":tenant": self.tenant,
            ":file": self.source.as_ref().map(|source| &*source.file),
            ":line": self.source.as_ref().map(|source| signed(source.line)),
            ":sdk_retries": self.sdk_retries,
            ":arrived_ms": signed(self.arrived_ms),
        };
        statement.query_row(values, |row| Ok((row.get(0)?, from_json(row, 1)?))).optional()
    }

    /// A letter that is already open, or that tells of attempts, stays until this arrival has an outcome.
    pub(crate) fn arrive(&self, connection: &Connection) -> Result<()> {
        let condition = format!("opens_ms > :arrived_ms AND NOT was_sent AND {IS_EARLIER_ARRIVAL}");
        self.has_returned.store(self.take(connection, &condition)?.is_some(), Relaxed);
        Ok(())
    }

    /// An export names no tenant, so a replay that names none stands for any of its key's.
    pub(crate) fn succeed(&self, connection: &Connection) -> Result<()> {
        self.take(connection, "(:tenant IS NULL OR named_tenant = :tenant)").map(drop)
    }

    pub(crate) fn fail(&self, connection: &Connection, failure: &Failure) -> Result<()> {
        let Some(last) = failure.history.last() else { return Ok(()) };
        let is_this_call = format!("({IS_SAME_LINE} OR {IS_EARLIER_ARRIVAL})");
        let (may_have_run, mut history) = self.take(connection, &is_this_call)?.unwrap_or_default();
        // A refusal states no usage, so a reply that did had begun.
        let has_run = last.attempt.fate == Fate::Failed(Cause::Interrupted) || last.attempt.tokens.is_some();
        history.extend(
            failure.history.iter().map(|record| Step { source: self.source.clone(), ..record.into() }),
        );
        let was_sent = history.iter().any(|step| step.attempt > 0);
        history.drain(..history.len().saturating_sub(LONGEST_HISTORY));
        let after = |wait: Duration| signed(last.ended_ms + wait.as_millis() as u64);
        let mut statement = connection
            .prepare_cached("INSERT INTO letters VALUES (NULL,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)")?;
        statement.execute(params![
            signed(last.ended_ms),
            after(failure.retry_after.map_or(Duration::ZERO, |wait| wait + GRACE)),
            failure
                .retry_after
                .map(|wait| after(Duration::from_secs(wait.as_secs()).mul_f64(EARLIEST_RETURN))),
            self.sdk_retries,
            failure.is_final,
            signed(self.key.0),
            signed(self.prompt.0),
            hex(self.body),
            self.tenant,
            last.details.tenant,
            last.details.model,
            outcome_and_cause(last.attempt.fate).1.unwrap_or_default(),
            was_sent,
            may_have_run || has_run,
            failure.continues_thread,
            serde_json::to_string(&history).expect("steps make valid JSON"),
            failure.body,
        ])?;
        Ok(())
    }
}
