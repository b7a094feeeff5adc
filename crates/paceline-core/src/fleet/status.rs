//! The fleet as people are shown it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Digest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetStatus {
    /// The store does not answer, so this node keeps to its share, and `nodes` is as it last was.
    pub is_degraded: bool,
    /// This node first.
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: Arc<str>,
    pub waiting: usize,
    pub in_flight: usize,
    /// Since it was last heard from.
    pub silent_seconds: f64,
    pub uses: Vec<PoolUse>,
}

/// What one node has lately spent of one pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolUse {
    pub organization: Digest,
    pub pool: Arc<str>,
    /// Requests, input tokens and output tokens.
    pub per_minute: [f64; 3],
}
