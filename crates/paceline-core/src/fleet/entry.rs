//! What a node tells the others. This is a stored format: a new field needs a default, and any other
//! change needs a new layout. It holds sizes, figures and keyed hashes, but no key and no text.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::{Digest, Ending, Head, Priority, Refusal, Request, Spent, Tokens, amounts::Amounts};

/// One entry of the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogEntry {
    pub(crate) node: u64,
    /// Rises when a node has lost the store. What it said of its calls before then no longer holds.
    pub(crate) generation: u32,
    pub(crate) name: Arc<str>,
    pub(crate) waiting: usize,
    /// The node has stopped.
    pub(crate) is_last: bool,
    /// Each with its age in seconds.
    pub(crate) events: Vec<(f32, Event)>,
    /// All of them, each time, so that a missed entry leaves none behind.
    pub(crate) lines: Vec<Line>,
    /// The counts of tenants' money that have changed, and now and then all that the node knows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) spent: Vec<Spent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    /// The node numbers its flights.
    Flight(u64, Progress),
    #[serde(rename = "lesson")]
    Snapshot(Box<Snapshot>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Progress {
    /// It is charged from here on, whether or not it turns out to fit.
    Claimed(Box<CallStarted>),
    /// It left while the node was on its own, so what it cost then is in the headers already.
    Resumed(Box<CallStarted>),
    /// Earlier entries had left no room for it, and it was not sent.
    Withdrawn,
    Head {
        head: Box<Head>,
        is_success: bool,
    },
    PromptUsage(Tokens),
    Output(u64),
    Refused {
        head: Box<Head>,
        refusal: Refusal,
        /// From 0 to 1: what readers may add to their wait. Ours add nothing.
        #[serde(rename = "luck")]
        jitter: f64,
    },
    Ended(Ending),
}

impl Progress {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Withdrawn | Self::Refused { .. } | Self::Ended(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallStarted {
    pub key: Digest,
    pub named_workspace: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<Digest>,
    pub tenant: Option<Digest>,
    pub subscription: bool,
    /// As far as its node knows them.
    pub organization: Digest,
    pub workspace: Digest,
    pub priority: Priority,
    pub earlier_attempts: u32,
    /// Seconds after the entry at which it leaves. Ours leave at once.
    pub delay: f32,
    pub request: Request,
}

/// The call at the head of a node's line for one pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Line {
    pub organization: Digest,
    pub pool: Arc<str>,
    /// Set if it waits for this workspace's budget, and so holds up no other.
    pub held_by: Option<Digest>,
    pub priority: Priority,
    /// When the node's turn began, in milliseconds on the store's clock.
    pub since: u64,
    pub cost: Amounts,
    pub variance: Amounts,
    /// All that the node has waiting, or expects back.
    pub backlog: Amounts,
}
