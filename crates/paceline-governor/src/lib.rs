//! Keeps a Rust program's Claude API calls just under their rate limits, as the Paceline gateway does.
//! It needs no settings, because every reply states the limits.
//!
//! | For | Use | Feature |
//! |---|---|---|
//! | `reqwest` | [`Governor`] as a `reqwest-middleware` layer | `reqwest` |
//! | Any `tower` service | [`Governor`] as a `Layer` | `tower` |
//! | Any other client | [`Governor::permit`], or [`Governor::read`] and [`Governor::send`] | |
//! | One quota for many processes or gateways | `Builder::join` | `redis` |
//! | Only seeing what is left | [`Headroom`] | |
//!
//! With the layer, calls wait their turn and refusals are retried. Other requests pass through untouched.
//!
//! ```
//! # #[cfg(feature = "reqwest")]
//! # async fn example(url: &str, key: &str, request: String) -> Result<(), reqwest_middleware::Error> {
//! use paceline_governor::Governor;
//!
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new()).with(Governor::new()).build();
//! let reply = client.post(url).header("x-api-key", key).body(request).send().await?;
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod auto_cache;
mod budgets;
mod builder;
mod call;
mod controls;
mod driver;
mod exchange;
mod fleet;
mod governor;
mod headroom;
#[cfg(feature = "tower")]
mod layer;
mod log_budget;
#[cfg(feature = "reqwest")]
mod middleware;
mod outcome;
mod own_error;
mod permit;
#[cfg(any(feature = "reqwest", feature = "tower"))]
mod read_ahead;
mod record;
mod relay;
mod reservation;
mod store;
#[cfg(feature = "h2")]
mod transport_errors;

pub use auto_cache::{Additions, AutoCache};
pub use builder::Builder;
pub use call::Call;
pub use controls::{Controls, Options, parse_deadline, parse_tenant};
pub use governor::Governor;
pub use headroom::Headroom;
#[cfg(feature = "tower")]
pub use layer::Governed;
pub use outcome::{Answer, Failure, Outcome};
pub use own_error::OwnError;
pub use paceline_core::Priority;
pub use permit::{Permit, TurnedAway};
pub use record::Recorder;
pub use relay::Relay;
pub use store::{Store, StoreError};
#[cfg(feature = "h2")]
pub use transport_errors::failure_kind;
