//! Keeps a Rust program's Claude API calls just under their rate limits, as the Paceline gateway does.
//! It needs no settings, because every reply states the limits.
//!
//! | For | Use | Feature |
//! |---|---|---|
//! | `reqwest` | [`Governor`] as a `reqwest-middleware` layer | `reqwest` |
//! | Any other client | [`Governor::permit`] | |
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
//! // A redirect would carry the key to another address.
//! let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
//! let client = reqwest_middleware::ClientBuilder::new(client).with(Governor::new()).build();
//! let reply = client.post(url).header("x-api-key", key).body(request).send().await?;
//! # Ok(()) }
//! ```

mod builder;
mod controls;
mod exchange;
mod fleet;
mod governor;
mod headroom;
mod log_budget;
#[cfg(feature = "reqwest")]
mod middleware;
mod own_error;
mod permit;
mod record;
mod relay;
mod reservation;
mod store;

pub use builder::Builder;
pub use controls::Options;
pub use governor::Governor;
pub use headroom::Headroom;
pub use paceline_core::Priority;
pub use permit::{Permit, TurnedAway};
pub use store::StoreError;

// What the gateway is built from. It may change in any version.
#[doc(hidden)]
pub use {
    controls::{parse_deadline, parse_tenant},
    exchange::{Answer, Failure, Outcome},
    governor::Paced,
    own_error::OwnError,
    record::Recorder,
    relay::Relay,
    store::Store,
};
