//! The errors that only a gateway can meet.

use http::StatusCode;
use paceline_core::Cause;
use paceline_governor::{Failure, OwnError};

use super::LARGEST_BODY;

pub fn not_a_path() -> OwnError {
    OwnError::invalid("not_a_path", "it forwards paths only; set it as the base URL, not as a proxy")
}

pub fn looped() -> OwnError {
    let message = "the upstream leads back to this gateway; give --upstream the API's address";
    OwnError::new(StatusCode::LOOP_DETECTED, "loop", message)
}

pub fn body_cut_short() -> OwnError {
    let message = "the request's body stalled or ended early; it was not sent";
    OwnError { should_retry: Some(true), ..OwnError::invalid("body_cut_short", message) }
}

pub fn foreign_page() -> OwnError {
    let message =
        "a page of another website may not use this gateway; to allow one, list it in allowed_origins";
    OwnError::new(StatusCode::FORBIDDEN, "foreign_page", message)
}

pub fn unknown_token() -> OwnError {
    let message = "invalid x-api-key; this gateway takes only the tokens that its operator has issued";
    OwnError::new(StatusCode::UNAUTHORIZED, "unknown_token", message)
}

pub fn token_without_key() -> OwnError {
    let message = "that is a token for a team's gateway, and this one holds no key; start that gateway, or give its address";
    OwnError::new(StatusCode::UNAUTHORIZED, "unknown_token", message)
}

pub fn closed_path() -> OwnError {
    let message =
        "a token opens only Messages, token counting and the model list; other paths need a key of your own";
    OwnError::new(StatusCode::FORBIDDEN, "closed_path", message)
}

pub fn unreadable_call() -> OwnError {
    let message =
        "the body must be a JSON object that names a model, plain or in gzip or deflate; it was not sent";
    OwnError::invalid("unreadable_call", message)
}

pub fn unreadable_error(status: StatusCode) -> OwnError {
    OwnError::new(
        status,
        "unreadable_error",
        "the upstream's error could not be read, and so is not passed on",
    )
}

pub fn body_too_large(most_bytes: usize) -> OwnError {
    let limit = if most_bytes == LARGEST_BODY { "the API's limit" } else { "this gateway's room in memory" };
    let message = &format!("the request's body is over {limit} of {} MB; it was not sent", most_bytes >> 20);
    OwnError::new(StatusCode::PAYLOAD_TOO_LARGE, Cause::Oversize.name(), message)
}

pub fn no_reply(failure: &Failure<String>, is_final: bool) -> OwnError {
    let message = match failure {
        Failure::Unreachable(error) | Failure::Blocked(error) => {
            format!("the upstream is unreachable, so the call was not sent: {error}")
        }
        Failure::Interrupted(error) => {
            format!("the call was interrupted and may have run, so it was not resent: {error}")
        }
    };
    let status = StatusCode::BAD_GATEWAY;
    let code = failure.cause().name();
    OwnError { status, code, message, should_retry: is_final.then_some(false), retry_after: None }
}
