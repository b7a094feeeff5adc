//! How a gateway stands at one moment, with its ids masked.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use paceline_core::{BudgetStatus, Cause, Dimension, PoolStatus, TenantStatus, WaitStatus};
use paceline_journal::diagnosis::masked;
use serde::{Deserialize, Serialize};

use super::FleetView;
use crate::proxy::LastMinute;

/// A budget with less than this left binds even if no call waits, as none does when only observing.
const NEARLY_SPENT: f64 = 0.1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub at_ms: u64,
    /// Tells this running gateway from others.
    pub instance: u32,
    /// The settings in use are older than those in the file.
    pub has_reload_failed: bool,
    /// The settings that have changed in the file, and need a restart.
    pub awaiting_restart: Vec<String>,
    pub is_observing: bool,
    pub journal: JournalView,
    pub pools: Vec<PoolView>,
    pub fleet: Option<FleetView>,
    /// The requests that have been forwarded without pacing, by kind.
    pub unpaced: BTreeMap<String, u64>,
    pub holds_key: bool,
    /// Requests that were refused for lack of a known token, since the gateway started.
    pub unknown_tokens: u64,
    pub last_minute: LastMinute,
    /// The configured ones.
    pub tenants: Vec<TenantStatus>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct JournalView {
    pub unwritten: u64,
    pub problem: Option<String>,
    pub open_letters: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PoolView {
    pub organization: String,
    pub pool: Arc<str>,
    /// The lowest of the budgets'.
    pub headroom: Option<f64>,
    pub binding: Option<Cause>,
    pub wait: Option<WaitView>,
    pub waiting: usize,
    pub in_flight: usize,
    pub most_in_flight: Option<u32>,
    pub budgets: Vec<BudgetView>,
}

/// Why the head of a line waits.
#[derive(Serialize, Deserialize)]
pub struct WaitView {
    #[serde(flatten)]
    pub status: WaitStatus,
    /// The same in words.
    pub text: String,
}

/// See [`BudgetStatus`].
#[derive(Serialize, Deserialize)]
pub struct BudgetView {
    pub dimension: Dimension,
    pub workspace: Option<String>,
    pub limit: f64,
    pub headroom: f64,
    #[serde(default)]
    pub debt: f64,
    pub is_binding: bool,
    pub outside_share: f64,
    pub ramp_allowance: Option<f64>,
    pub throttle: Option<f64>,
    pub burst_seconds: Option<f64>,
}

impl PoolView {
    /// Those that bind first, in an order that otherwise holds still from one look to the next.
    pub fn sorted(pools: impl IntoIterator<Item = PoolStatus>) -> Vec<Self> {
        let mut pools: Vec<_> = pools.into_iter().map(Self::new).collect();
        pools.sort_by_cached_key(|pool| {
            (
                pool.binding.is_none(),
                Reverse(pool.headroom.is_some()),
                pool.pool.clone(),
                pool.organization.clone(),
            )
        });
        pools
    }

    fn new(status: PoolStatus) -> Self {
        let cause_of = |budget: &BudgetStatus| match budget.workspace {
            Some(_) => Cause::Workspace,
            None if budget.ramp_allowance.is_some() && status.binding == Some(Cause::Ramp) => Cause::Ramp,
            None => budget.dimension.into(),
        };
        let lowest_of = |cause: Option<Cause>| {
            let budgets = status.budgets.iter();
            budgets
                .filter(|budget| cause.is_none_or(|cause| cause == cause_of(budget)))
                .min_by(|a, b| a.headroom.total_cmp(&b.headroom))
        };
        let bound = lowest_of(status.binding)
            .filter(|budget| status.binding.is_some() || budget.headroom < NEARLY_SPENT);
        let view = |budget: &BudgetStatus| BudgetView {
            dimension: budget.dimension,
            workspace: budget.workspace.map(|id| masked("workspace", id)),
            limit: budget.limit,
            headroom: budget.headroom,
            debt: budget.debt,
            throttle: budget.throttle,
            is_binding: bound == Some(budget),
            outside_share: budget.outside_share,
            ramp_allowance: budget.ramp_allowance,
            burst_seconds: budget.burst_seconds,
        };
        Self {
            organization: masked("org", status.organization),
            pool: status.pool.clone(),
            headroom: lowest_of(None).map(|budget| budget.headroom),
            binding: status.binding.or(bound.map(cause_of)),
            wait: status.wait.map(|status| WaitView { status, text: status.to_string() }),
            waiting: status.waiting,
            in_flight: status.in_flight,
            most_in_flight: status.most_in_flight,
            budgets: status.budgets.iter().map(view).collect(),
        }
    }
}
