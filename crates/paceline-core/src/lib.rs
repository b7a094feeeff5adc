//! Paceline's decisions: when each call may leave, and what follows a refusal.
//!
//! [`Pacer`] is a state machine with no I/O, no clock and seeded randomness, so the gateway and the
//! simulator run the same code. Time comes in as an argument.

mod amounts;
mod bucket;
mod call;
mod fleet;
mod hidden;
mod ledger;
mod pacer;
mod policy;
mod pool;
mod pricing;
mod queue;
mod recent;
mod record;
mod reply;
mod request;
mod retry_budget;
mod tickets;
mod time;

pub use call::*;
pub use fleet::{Bounds, Bulletin, Cursor, FleetStatus, Log, NodeStatus, Page, PoolUse};
pub use pacer::{Memory, Pacer};
pub use policy::*;
pub use record::*;
pub use reply::*;
pub use request::*;
pub use time::Time;
