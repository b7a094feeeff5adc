//! What the Claude API's bytes mean: a request's cost, a caller's habits, a reply's limits and usage.
//!
//! Everything here is stateless reading, with no I/O and no clock. No input makes it panic, and time and
//! memory stay linear in the input.

mod body;
mod caller;
mod encoding;
mod hasher;
mod head;
mod headers;
mod json;
mod models;
mod refusal;
mod reply;
mod request;

pub use body::{decode_request, digest_request, largest_decoded};
pub use caller::{SDK_RETRIES, read_caller};
pub use encoding::narrow_accept_encoding;
pub use hasher::Hasher;
pub use head::{HEADER_PRECISION, read_budgets, read_head};
pub use models::{ModelFacts, Models, Tier};
pub use refusal::{read_error_message, read_refusal, status_of_error_type};
pub use reply::{Opening, ReplyReader};
pub use request::{read_call, read_request};

/// The estimator's inner figures, for the example that fits its weights.
#[doc(hidden)]
pub mod fitting {
    pub use crate::request::{Feature, Tally, WEIGHTS, tally_request};
}
