//! What the core tells of each attempt, for the journal.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Cause, Digest, Dimension, Priority, RampFigures, Reading, Shed, Tokens};

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Finished,
    /// An error that has nothing to do with limits.
    Rejected,
    /// Refused or failed, before or after its reply began.
    Failed(Cause),
    /// The caller hung up.
    Abandoned,
    TurnedAway(Shed),
}

/// Why a call with a cache breakpoint wrote or paid for what it might have read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheMiss {
    /// The prefix is under the model's minimum.
    TooShort,
    /// The same prefix was last used longer ago than its lifetime.
    Expired,
    /// The call that was writing the same prefix had not begun its reply.
    Concurrent,
    /// A shorter prefix repeats, but the breakpoint stands after something that changes.
    BreakpointTooLate,
    /// No earlier call had this prefix. Natural once; if it is usual, something near the start changes.
    NewPrefix,
    /// What it shares with earlier calls ends inside a block, where no breakpoint can stand.
    InsideBlock,
}

/// What was done for an attempt that could have been given cache breakpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CacheAction {
    Marked,
    Unmarked,
    /// It went as it came, because the API had rejected it with the breakpoints.
    Rejected,
}

impl CacheAction {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One sending of a call, or a call's end without one.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub pool: Arc<str>,
    /// Until a reply has named them, the organization is one that all such keys share, and the workspace is the key.
    pub organization: Digest,
    pub workspace: Digest,
    pub key: Digest,
    /// The configured tenant, or else the key.
    pub account: Digest,
    pub priority: Priority,
    /// Equal for identical calls with one key.
    pub fingerprint: Digest,
    /// From 1, or 0 if it was never sent.
    pub number: u32,
    pub sdk_retries: u32,
    pub streamed: bool,
    pub max_tokens: Option<u64>,
    /// Since its arrival or its last refusal.
    pub queued: Duration,
    pub waited_for: Option<Cause>,
    pub duration: Duration,
    /// From its sending until a streamed reply began.
    pub first_token: Option<Duration>,
    /// The organization's calls in flight when it left, itself included.
    pub in_flight: u32,
    /// What was expected to count against the limits.
    pub estimated_input: u64,
    pub estimated_output: u64,
    /// As far as the reply stated them.
    pub tokens: Option<Tokens>,
    pub cache_reads_count: bool,
    /// The start of its prompt that a call in the last five minutes also had, but that was not read
    /// from the cache. Zero if that is under the model's minimum.
    pub repeated_tokens: u64,
    pub cache_miss: Option<CacheMiss>,
    /// Indexed by [`Dimension`].
    pub readings: [Reading; 4],
    /// The estimated share of the request, input and output limits that others were taking.
    pub outside: [f64; 3],
    pub fate: Fate,
    pub retry_after: Option<Duration>,
    /// The budget that a refusal names, and what a ramp's message states.
    pub refused_on: Option<Dimension>,
    pub ramp: RampFigures,
    /// The call was held by the operator's own ceiling or cap, not by a limit of the API's.
    pub held_by_setting: bool,
}

impl Attempt {
    /// It may have been billed, but no usage was seen.
    pub fn is_unmeasured(&self) -> bool {
        let may_have_run =
            matches!(self.fate, Fate::Finished | Fate::Abandoned | Fate::Failed(Cause::Interrupted));
        may_have_run && self.number > 0 && self.tokens.is_none()
    }

    /// The input and output tokens that counted against the limits, if the reply stated its usage.
    pub fn counted_tokens(&self) -> Option<[u64; 2]> {
        let tokens = self.tokens?;
        let free = if self.cache_reads_count { 0 } else { tokens.cache_read };
        Some([tokens.prompt() - free, tokens.output])
    }
}

/// An attempt with what only the HTTP exchange shows. It holds no credential, prompt or reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Milliseconds since 1970.
    pub ended_ms: u64,
    /// Shared by the attempts of one call, within one run.
    pub call: u64,
    pub attempt: Attempt,
    pub details: Details,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    pub model: Arc<str>,
    /// As the caller named it.
    pub tenant: Option<Arc<str>>,
    pub status: Option<u16>,
    pub organization_id: Option<String>,
    pub workspace_id: Option<String>,
    pub request_id: Option<String>,
    /// Every header about limits or retrying, as a JSON object, with `anthropic-ratelimit-` left off the names.
    pub limit_headers: Option<String>,
    /// The error's message.
    pub message: Option<String>,
    /// With what advisors and fallbacks used. `None` if no usage was stated, or a model has no price.
    pub cost_usd: Option<f64>,
    pub auto_cache: Option<CacheAction>,
    /// Negative for a call that only wrote. `None` if the caller had breakpoints of its own.
    pub auto_cache_saved_usd: Option<f64>,
}
