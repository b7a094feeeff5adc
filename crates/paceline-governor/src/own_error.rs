//! Paceline's own errors, in the API's envelope so that clients raise and retry them as usual.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use paceline_core::{Cause, Shed};
use serde_json::json;

/// An error that Paceline gives in the API's place.
pub struct OwnError {
    /// It also decides the error's `type`.
    pub status: StatusCode,
    /// Follows `paceline_` in `details.error_code`.
    pub code: &'static str,
    /// One clause, with no full stop.
    pub message: String,
    /// With none, the caller's own policy applies.
    pub should_retry: Option<bool>,
    /// When to try again.
    pub retry_after: Option<Duration>,
}

impl OwnError {
    /// One that another try would meet again.
    pub fn new(status: StatusCode, code: &'static str, message: &str) -> Self {
        Self { status, code, message: message.into(), should_retry: Some(false), retry_after: None }
    }

    /// A 400.
    pub fn invalid(code: &'static str, message: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// For a call that was not sent. `cause` is the limit that it would have waited for.
    pub fn turned_away(reason: Shed, cause: Option<Cause>, retry_after: Duration) -> Self {
        let limit = cause.map(|cause| match cause.is_failure() {
            true => format!(" (calls are waiting for the {} failures to end)", cause.name()),
            false => format!(" (calls are waiting for the {} limit)", cause.name()),
        });
        let later = |why| {
            let limit = limit.unwrap_or_default();
            let message = format!("{why}{limit}; it was not sent, so try it again after retry-after");
            (StatusCode::TOO_MANY_REQUESTS, message)
        };
        let (status, message) = match reason {
            Shed::Deadline => later("the call cannot start before its deadline"),
            Shed::QueueFull => later("the queue is full"),
            Shed::DailyBudget | Shed::MonthlyBudget => later("a budget is spent"),
            Shed::ShuttingDown => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the gateway is shutting down; the call was not sent, so try it again".into(),
            ),
        };
        Self {
            status,
            code: reason.name(),
            message,
            should_retry: Some(true),
            retry_after: Some(retry_after),
        }
    }

    /// As its caller gets it.
    pub fn reply(self) -> Response<Bytes> {
        let kind = match self.status {
            StatusCode::BAD_REQUEST => "invalid_request_error",
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ => "api_error",
        };
        let message = format!("Paceline: {}.", self.message);
        let code = format!("paceline_{}", self.code);
        let error = json!({ "type": kind, "message": message, "details": { "error_code": code } });
        let mut reply = Response::new(json!({ "type": "error", "error": error }).to_string().into());
        *reply.status_mut() = self.status;
        let headers = reply.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let date = httpdate::fmt_http_date(SystemTime::now());
        headers.insert(header::DATE, date.try_into().expect("a date is plain text"));
        if self.status != StatusCode::BAD_REQUEST {
            headers.insert("paceline-cause", HeaderValue::from_static(self.code));
        }
        if let Some(wait) = self.retry_after {
            headers.insert(header::RETRY_AFTER, wait.as_secs().into());
        }
        if let Some(should) = self.should_retry {
            headers.insert("x-should-retry", HeaderValue::from_static(if should { "true" } else { "false" }));
        }
        reply
    }
}
