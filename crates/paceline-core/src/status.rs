//! How a pool stands, as people are shown it.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Cause, Digest, Dimension, Priority};

/// Every reason for which the call at the head of a line may have to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// A budget that the API states has too little in it.
    #[default]
    Refill,
    /// A stated budget is below zero.
    Debt,
    /// There is room now, but the replies being written will use it.
    ExpectedOutput,
    /// There is room now, but it is kept for a higher priority.
    Reserve,
    /// The API has just refused a call.
    RetryAfter,
    /// A limit that was learned from refusals.
    Throttle,
    /// The operator's own ceiling, ramp or cap.
    Ceiling,
    /// A ceiling or cap of the call's tenant.
    TenantCeiling,
    /// The tenant's calls in flight may spend the rest of its money.
    TenantBudget,
    /// This node's part of a limit, while it cannot hear the other nodes.
    FleetShare,
    /// A burst leaves in growing waves, so that a hidden limit costs few refusals.
    Waves,
    /// The API is failing, and one call at a time finds out whether it still is.
    Outage,
    /// Another call is writing the same prefix to the cache.
    Cache,
    /// Its caller is expected to hang up before a reply could come.
    HangUp,
}

/// Why the head of a line waits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitStatus {
    pub priority: Priority,
    pub reason: Reason,
    /// The limit or the failure behind it.
    pub cause: Option<Cause>,
    /// From now, if nothing changes. `None` if it waits for a call to end.
    pub seconds: Option<f64>,
}

impl fmt::Display for WaitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.cause.unwrap_or(Cause::Unknown).name().replace('_', " ");
        write!(f, "the next {} call waits ", self.priority.name())?;
        match self.seconds {
            Some(..0.1) => write!(f, "under 0.1 s")?,
            Some(seconds) => write!(f, "about {seconds:.1} s")?,
            None => write!(f, "until another ends")?,
        }
        match self.reason {
            Reason::Refill => write!(f, ": the {cause} budget must refill"),
            Reason::Debt => write!(f, ": the {cause} budget is in debt"),
            Reason::ExpectedOutput => write!(f, ": the expected replies need more of the {cause} budget"),
            Reason::Reserve => write!(f, ": the rest of the {cause} budget is kept for a higher priority"),
            Reason::RetryAfter => write!(f, ": the API has just refused a call ({cause})"),
            Reason::Throttle => write!(f, ": it keeps to a limit learned from refusals ({cause})"),
            Reason::Ceiling => write!(f, ": it keeps to your own ceiling ({cause})"),
            Reason::TenantCeiling => write!(f, ": it keeps to its tenant's ceiling ({cause})"),
            Reason::TenantBudget => {
                write!(f, ": its tenant's calls in flight may spend the rest of its budget")
            }
            Reason::FleetShare => write!(f, ": this node keeps to its share of the fleet's limit ({cause})"),
            Reason::Waves => write!(f, ": a burst leaves in growing waves"),
            Reason::Outage => write!(f, ": the API is failing ({cause}), so one call a second tries it"),
            Reason::Cache => write!(f, ": another call is writing its prefix to the cache"),
            Reason::HangUp => write!(f, ": callers like its own hang up before a reply could come"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BudgetStatus {
    pub dimension: Dimension,
    /// Per minute: the operator's ceiling, if that is lower than the API's limit.
    pub limit: f64,
    /// By our count, from 0 to 1.
    pub headroom: f64,
    /// How far below zero it is.
    pub debt: f64,
    pub outside_share: f64,
    /// Tokens a minute, while a ramp allows less than the limit.
    pub ramp_allowance: Option<f64>,
    /// What a throttle lets through in a minute, if refusals have set one.
    pub throttle: Option<f64>,
    /// The seconds of quota that may go at once, if that is less than a minute's.
    pub burst_seconds: Option<f64>,
    /// Set if it is the budget of one workspace or one key.
    pub workspace: Option<Digest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolStatus {
    pub organization: Digest,
    pub pool: Arc<str>,
    pub budgets: Vec<BudgetStatus>,
    pub waiting: usize,
    pub in_flight: usize,
    /// What the waiting calls wait for, or a cap that refuses them all.
    pub binding: Option<Cause>,
    pub wait: Option<WaitStatus>,
    /// The organization's, learned or configured.
    pub most_in_flight: Option<u32>,
}

/// In a fleet, its figures are those of all nodes together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: Arc<str>,
    pub in_flight: u32,
    pub spent_today_usd: f64,
    pub spent_this_month_usd: f64,
    pub daily_budget_usd: Option<f64>,
    pub monthly_budget_usd: Option<f64>,
}
