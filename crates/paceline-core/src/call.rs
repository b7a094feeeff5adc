//! What goes into the core with a call, and what comes out.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Attempt, Cause, Digest, Notice, Price, Priority, Usage};

/// Rises with each call, so it is also the call's place in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallId(pub(crate) u64);

impl CallId {
    pub fn number(self) -> u64 {
        self.0
    }
}

/// Who sends a call, and what they can put up with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub key: Digest,
    /// The workspace that the request names.
    pub workspace: Option<Digest>,
    /// The configured tenant that it has proved to be, whatever its key.
    pub account: Option<Digest>,
    /// What its tokens take from its tenant's budgets.
    pub price: Option<Price>,
    /// Tenants divide their key's share.
    pub tenant: Option<Digest>,
    pub priority: Priority,
    /// In place of the configured one.
    pub deadline: Option<Duration>,
    /// How long it waits for a reply's first byte before it hangs up.
    pub patience: Option<Duration>,
    /// Its credential is of a kind that is replaced every few minutes.
    pub has_renewed_token: bool,
    /// Its recovery depends on seeing every error.
    pub recovers_itself: bool,
    /// It has a better use for a refusal than for a wait, such as a slower model to fall back on.
    pub never_waits: bool,
    /// In place of the deadline, for a call that keeps failing.
    pub failure_patience: Option<FailurePatience>,
    /// The attempts that it has already made at this call.
    pub retry_count: u32,
    /// By its default settings, it would not try this call again.
    pub is_last_try: bool,
    /// It may send a call again after being told not to.
    pub retries_regardless: bool,
    /// It would ignore a longer `retry-after`, or give up.
    pub longest_retry_after: Option<Duration>,
    /// The most connections it opens. Further calls wait inside it, unseen, until they time out.
    pub connection_pool: Option<u32>,
}

/// How long failures are retried before the caller hears of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FailurePatience {
    /// Only these can be one request's own. Overloads and failed connections are waited out.
    ForServerErrors(Duration),
    ForAll(Duration),
}

/// How an attempt ended, if not with a refusal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Complete(Usage),
    /// It ran to its end, but its usage could not be read.
    Unmeasured,
    /// Its reply began, and then broke off or ended with an error.
    Failed(Cause),
    /// The caller hung up.
    Abandoned,
    /// The API answered with an error that has nothing to do with limits.
    Rejected,
}

/// Why a call was answered without being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Shed {
    Deadline,
    QueueFull,
    ShuttingDown,
    /// Its tenant has spent that budget.
    DailyBudget,
    MonthlyBudget,
}

impl Shed {
    pub const ALL: [Self; 5] =
        [Self::Deadline, Self::QueueFull, Self::ShuttingDown, Self::DailyBudget, Self::MonthlyBudget];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Trying again does not help before the budget's day or month is over.
    pub fn is_budget(self) -> bool {
        matches!(self, Self::DailyBudget | Self::MonthlyBudget)
    }
}

/// What to do with a call. One follows each submission and each refusal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Send {
        waited_for: Option<Cause>,
    },
    /// Give the caller the last refusal; if `is_final`, tell it not to retry. The call is over.
    Relay {
        cause: Cause,
        is_final: bool,
        /// Its attempts or its time ran out.
        is_exhausted: bool,
    },
    /// It has not run and, unless a budget is spent, is worth another try. The call is over.
    TurnAway {
        reason: Shed,
        waited_for: Option<Cause>,
        retry_after: Duration,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Decide(CallId, Verdict),
    /// Comes before any verdict that follows from it.
    Record(CallId, Box<Attempt>),
    /// With the pool's name.
    Notify(Arc<str>, Notice),
}
