//! "What if" on a user's own traffic: other limits, more calls, a warmer cache, more gateways.

mod outcome;
mod recording;
mod scenario;
mod search;
mod traffic;
mod workers;

pub use outcome::{Outcome, Sent, Waits};
pub use recording::Recording;
pub use scenario::{Limits, Scenario};
pub use search::{smallest_limit, smallest_limits};
pub use traffic::{Call, Cost, Hidden, Pace, Program, Traffic};

/// In one run, which keeps them all in memory.
pub const MOST_CALLS: usize = 2_000_000;
