//! What goes into the core with a call, and what comes out.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Attempt, Cause, Digest, Dimension, Priority, Usage};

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
    /// Tenants divide their key's share.
    pub tenant: Option<Digest>,
    pub priority: Priority,
    /// In place of the configured one.
    pub deadline: Option<Duration>,
    /// How long it waits for a reply's first byte before it hangs up.
    pub patience: Option<Duration>,
    /// The credential looks like a subscription's.
    pub subscription: bool,
    /// Its recovery depends on seeing every error, as Claude Code's does.
    pub recovers_itself: bool,
    /// The attempts that it has already made at this call.
    pub retry_count: u32,
    /// It would ignore a longer `retry-after`, or give up.
    pub longest_retry_after: Option<Duration>,
    /// The most connections it opens. Further calls wait inside it, unseen, until they time out.
    pub connection_pool: Option<u32>,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shed {
    Deadline,
    QueueFull,
    ShuttingDown,
}

impl Shed {
    pub fn name(self) -> &'static str {
        ["deadline", "queue_full", "shutting_down"][self as usize]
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
    /// Never sent, and worth another try. The call is over.
    TurnAway {
        reason: Shed,
        waited_for: Option<Cause>,
        retry_after: Duration,
    },
}

/// Something that the operator should hear of.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Limit {
        dimension: Dimension,
        per_minute: u64,
        of_workspace: bool,
    },
    Holding(Cause),
    Refused {
        cause: Cause,
        retry_after: Option<Duration>,
    },
    TurningAway(Shed),
    AwaitingCache,
    RetriesSpent,
    /// With the seconds of quota that may go at once.
    Bursts {
        dimension: Dimension,
        seconds: f64,
    },
    Ramp {
        dimension: Dimension,
        per_minute: u64,
    },
    Concurrency(u32),
    Outside {
        dimension: Dimension,
        share: f64,
    },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Limit { dimension, per_minute, of_workspace } => {
                let whose = if of_workspace { "a workspace's" } else { "the" };
                write!(f, "learned {whose} limit of {per_minute} {dimension} a minute")
            }
            Self::Holding(Cause::Requests) => {
                write!(f, "holding calls to stay under the requests limit, or a hidden one on bursts")
            }
            Self::Holding(cause) => {
                write!(f, "holding calls to stay under the {} limit", cause.name().replace('_', " "))
            }
            Self::Refused { cause, retry_after } => {
                write!(f, "a call was refused or failed ({})", cause.name())?;
                retry_after.map_or(Ok(()), |wait| write!(f, "; the API asks for a wait of {wait:.0?}"))
            }
            Self::TurningAway(reason) => {
                write!(f, "turning calls away with a time to come back ({})", reason.name())
            }
            Self::AwaitingCache => {
                write!(f, "holding calls until the first has written their shared prefix to the cache")
            }
            Self::RetriesSpent => write!(f, "giving up on calls: too few succeed to pay for more retries"),
            Self::Bursts { dimension, seconds: ..1.0 } => {
                write!(
                    f,
                    "learned that {dimension} are limited within the minute, and pass only if evenly spaced"
                )
            }
            Self::Bursts { dimension, seconds } => {
                write!(
                    f,
                    "learned that {dimension} are limited within the minute; at most {seconds:.1} s of them pass at once"
                )
            }
            Self::Ramp { dimension, per_minute } => {
                write!(
                    f,
                    "learned a ramp limit of {per_minute} {dimension} a minute, which rises step by step"
                )
            }
            Self::Concurrency(cap) => write!(f, "learned a limit of {cap} calls in flight"),
            Self::Outside { dimension, share } => {
                write!(f, "traffic from elsewhere takes about {:.0}% of the {dimension}", 100.0 * share)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Decide(CallId, Verdict),
    /// Comes before any verdict that follows from it.
    Record(CallId, Box<Attempt>),
    /// With the pool's name.
    Notify(Arc<str>, Notice),
}
