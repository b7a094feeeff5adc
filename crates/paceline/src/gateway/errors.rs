//! Paceline's own errors, in the API's envelope so that SDKs raise and retry them as usual.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use http_body_util::{Either, Full};
use paceline_core::{Cause, Shed};
use paceline_governor::Failure;
use serde_json::json;

use super::Reply;

pub enum OwnError {
    BadHeader { name: HeaderName, allowed: &'static str },
    NotAPath,
    BodyTooLarge,
    BodyCutShort,
    Upstream { failure: Failure<String>, is_final: bool },
    TurnedAway { reason: Shed, cause: Option<Cause>, retry_after: Duration },
}

impl OwnError {
    fn describe(&self) -> (StatusCode, &'static str, &'static str, String) {
        let invalid = |code, message| (StatusCode::BAD_REQUEST, "invalid_request_error", code, message);
        match self {
            Self::BadHeader { name, allowed } => {
                invalid("invalid_header", format!("the {name} header is invalid: {allowed}"))
            }
            Self::NotAPath => {
                invalid("not_a_path", "it forwards paths only; set it as the base URL, not as a proxy".into())
            }
            Self::BodyCutShort => {
                invalid("body_cut_short", "the request's body stalled or ended early; it was not sent".into())
            }
            Self::BodyTooLarge => {
                let message = "the request's body is over the API's limit of 128 MB; it was not sent".into();
                (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", Cause::Oversize.name(), message)
            }
            Self::Upstream { failure, .. } => {
                let message = match failure {
                    Failure::Unreachable(error) => {
                        format!("the upstream is unreachable, so the call was not sent: {error}")
                    }
                    Failure::Interrupted(error) => {
                        format!("the call was interrupted and may have run, so it was not resent: {error}")
                    }
                };
                (StatusCode::BAD_GATEWAY, "api_error", failure.cause().name(), message)
            }
            Self::TurnedAway { reason: reason @ Shed::ShuttingDown, .. } => {
                let message = "the gateway is shutting down; the call was not sent, so try it again".into();
                (StatusCode::SERVICE_UNAVAILABLE, "api_error", reason.name(), message)
            }
            Self::TurnedAway { reason, cause, .. } => {
                let why = if *reason == Shed::Deadline {
                    "the call cannot start before its deadline"
                } else {
                    "the queue is full"
                };
                let limit = cause
                    .map(|cause| format!(" (calls are waiting for the {} limit)", cause.name()))
                    .unwrap_or_default();
                let message = format!("{why}{limit}; it was not sent, so try it again after retry-after");
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", reason.name(), message)
            }
        }
    }

    pub fn reply(self) -> Reply {
        let (status, kind, code, message) = self.describe();
        let details = json!({ "error_code": format!("paceline_{code}") });
        let body = json!({ "type": "error", "error": { "type": kind, "message": format!("Paceline: {message}."), "details": details } });
        let mut reply = Response::new(Either::Right(Full::from(body.to_string())));
        *reply.status_mut() = status;
        let headers = reply.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if status != StatusCode::BAD_REQUEST {
            headers.insert("paceline-cause", HeaderValue::from_static(code));
        }
        let should_retry = match self {
            Self::TurnedAway { retry_after, .. } => {
                headers.insert(header::RETRY_AFTER, retry_after.as_secs().into());
                "true"
            }
            Self::BodyCutShort => "true",
            // The caller's own policy applies, as it would to a broken connection.
            Self::Upstream { is_final: false, .. } => return reply,
            _ => "false",
        };
        headers.insert("x-should-retry", HeaderValue::from_static(should_retry));
        reply
    }
}
