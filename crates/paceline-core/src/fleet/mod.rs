//! Several nodes acting as one.

mod log;
mod status;

pub use log::{Bounds, Cursor, Log, Page};
pub use status::{FleetStatus, NodeStatus, PoolUse};
