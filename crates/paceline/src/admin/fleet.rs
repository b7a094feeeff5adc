//! The fleet's part of a snapshot: its nodes, and what each spends of each pool.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::{Dimension, FleetStatus, NodeStatus};
use paceline_journal::diagnosis::masked;
use serde::{Deserialize, Serialize};

use super::PoolView;

#[derive(Serialize, Deserialize)]
pub struct FleetView {
    pub is_degraded: bool,
    /// This node first.
    pub nodes: Vec<NodeView>,
    pub pools: Vec<FleetUse>,
}

/// See [`NodeStatus`].
#[derive(Serialize, Deserialize)]
pub struct NodeView {
    pub name: Arc<str>,
    pub waiting: usize,
    pub in_flight: usize,
    pub silent_seconds: f64,
}

/// Arrays are for requests, input and output.
#[derive(Serialize, Deserialize)]
pub struct FleetUse {
    pub organization: String,
    pub pool: Arc<str>,
    pub limits: [Option<f64>; 3],
    pub per_minute: [f64; 3],
    pub nodes: Vec<NodeUse>,
}

#[derive(Serialize, Deserialize)]
pub struct NodeUse {
    pub name: Arc<str>,
    pub per_minute: [f64; 3],
}

impl FleetView {
    pub fn new(FleetStatus { is_degraded, nodes }: FleetStatus, known: &[PoolView]) -> Self {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for node in &nodes {
            for used in &node.uses {
                let part = NodeUse { name: node.name.clone(), per_minute: used.per_minute };
                parts.entry((used.pool.clone(), masked("org", used.organization))).or_default().push(part);
            }
        }
        let pools = parts.into_iter().map(|((pool, organization), nodes)| {
            let view = known.iter().find(|view| view.pool == pool && view.organization == organization);
            let limit = |index: usize| {
                let mut budgets = view?.budgets.iter().filter(|budget| budget.workspace.is_none());
                Some(budgets.find(|budget| budget.dimension == Dimension::ALL[index])?.limit)
            };
            let sum = |index: usize| nodes.iter().map(|node| node.per_minute[index]).sum();
            FleetUse {
                limits: [0, 1, 2].map(limit),
                per_minute: [0, 1, 2].map(sum),
                organization,
                pool,
                nodes,
            }
        });
        let view = |NodeStatus { name, waiting, in_flight, silent_seconds, .. }| NodeView {
            name,
            waiting,
            in_flight,
            silent_seconds,
        };
        Self { is_degraded, pools: pools.collect(), nodes: nodes.into_iter().map(view).collect() }
    }
}
