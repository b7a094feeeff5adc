//! Drives Paceline's decisions on Tokio: it waits for each call's turn, sends it through the
//! transport it is given, retries within bounds, and settles the cost as the reply goes by.

mod exchange;
mod fleet;
mod governor;
mod permit;
mod record;
mod relay;
mod store;

pub use exchange::{Answer, Failure, Outcome};
pub use governor::{Governor, Options, Paced};
pub use record::Recorder;
pub use relay::Relay;
pub use store::{Store, StoreError};
