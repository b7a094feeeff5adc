//! Paceline's decisions: when each call may leave, and what follows a refusal.
//!
//! [`Pacer`] is a state machine with no I/O, no clock and seeded randomness, so the gateway and the
//! simulator run the same code. Time comes in as an argument.
//!
//! Each organization's calls to one group of models form a pool, which has these parts:
//!
//! | Part | Owns | Answers |
//! |---|---|---|
//! | `estimate` | What like calls have cost, and which prefixes are cached | What will this call cost? |
//! | `quota` | Stated budgets, learned throttles and configured ceilings | How long until that fits? |
//! | `traffic` | The calls in flight, from any node. It alone writes to the two above | What is still to be spent? |
//! | `schedule` | This node's waiting calls. It only reads `traffic` | Which is next, and which must give up? |
//!
//! A call waits for one of three reasons: another is ahead of it in `schedule`, `quota` gives it a wait
//! (every such [`Reason`] is listed in one place), or another call is writing its prefix to the cache.
//!
//! `fleet` turns other nodes' log entries into calls in flight. None of the parts above knows of it.
//!
//! [`CachePlanner`] stands beside the pacer, and chooses the cache breakpoints that a call is given before it queues.

mod amounts;
mod auto_cache;
mod call;
mod context;
mod estimate;
mod fleet;
mod keys;
mod notice;
mod pacer;
mod policy;
mod pool;
mod pools;
mod price;
mod quota;
mod recent;
mod record;
mod reply;
mod request;
mod schedule;
mod status;
mod time;
mod traffic;

pub use auto_cache::{
    CachePlan, CachePlanner, LONG_LIFETIME, Marker, Outline, Place, SHORT_LIFETIME, Section,
};
pub use call::{Action, CallId, Caller, Ending, FailurePatience, Shed, Verdict};
pub use fleet::{Bounds, Cursor, FleetStatus, Log, LogEntry, NodeStatus, Page, PoolUse};
pub use keys::Memory;
pub use notice::Notice;
pub use pacer::Pacer;
pub use policy::{Ceilings, Effort, Policy, Priority, RampSetting, Tenant, TenantLimits};
pub use price::{Price, add_costs};
pub use quota::{Day, Spent};
pub use record::{Attempt, CacheAction, CacheMiss, Details, Fate, Record};
pub use reply::{Cause, Dimension, Head, HeaderPrecision, RampFigures, Reading, Refusal, Tokens, Usage};
pub use request::{Content, Digest, Model, Prefix, Prompt, Request, Size};
pub use status::{BudgetStatus, PoolStatus, Reason, TenantStatus, WaitStatus};
pub use time::Time;
