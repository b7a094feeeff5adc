//! What the Claude API's bytes mean: a request's cost, a caller's habits, a reply's limits and usage.
//!
//! Everything here is stateless reading, with no I/O and no clock. No input makes it panic, and time and
//! memory stay linear in the input.

mod body;
mod caller;
mod clients;
mod encoding;
mod error_text;
mod fault;
mod has_run;
mod hasher;
mod head;
mod headers;
mod json;
mod models;
mod prices;
mod refusal;
mod reply;
mod request;

pub use body::{decode_request, digest_request, largest_decoded};
pub use caller::{SDK_RETRIES, read_caller};
pub use clients::{BASE_URL_VARIABLES, Habits, LongWaits, PATIENT_VARIABLES, SHORT_RETRY_AFTER};
pub use encoding::narrow_accept_encoding;
pub use error_text::{read_error_message, storable_error_text};
pub use fault::{Fault, read_fault};
pub use has_run::{may_blame_breakpoints, read_refusal_after};
pub use hasher::Hasher;
pub use head::{HEADER_PRECISION, read_budgets, read_head};
pub use headers::retry_after;
pub use models::{ModelFacts, Models, Tier};
pub use prices::{Prices, Service};
pub use refusal::{read_refusal, status_of_error_type};
pub use reply::{Bill, EventSink, Events, Opening, ReplyReader, Share, StreamedOutput, read_bill};
pub use request::{CallReading, Histories, Insertions, Layout, read_call, read_layout, read_request};

/// The estimator's inner figures, for the example that fits its weights.
#[doc(hidden)]
pub mod fitting {
    pub use crate::request::{Feature, Tally, WEIGHTS, tally_request};
}
