//! Why a call was refused, and the status, headers and wording that say so.

use std::time::Duration;

use clap::ValueEnum;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    gauges::Gauges,
    settings::{RampWindow, Settings},
};

/// Every key belongs to this organization.
pub const ORGANIZATION_ID: &str = "0e3a1a70-0000-4000-8000-000000000001";

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum RefusalKind {
    Requests,
    InputTokens,
    OutputTokens,
    Workspace,
    InputRamp,
    OutputRamp,
    Concurrency,
    SpendCap,
    /// The input is larger than a whole minute's budget.
    Oversize,
    /// A 529.
    Overloaded,
    /// A 200 whose stream has one event, an `overloaded_error`.
    StreamError,
    /// A 500.
    ServerError,
    /// A gateway's limit on one key.
    Key,
    /// The connection is refused, so there is no reply.
    #[value(skip)]
    Unreachable,
}

/// A call that did not run and spent nothing.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Refused {
    pub kind: RefusalKind,
    /// No limit called for it, so no pacing could have avoided it.
    pub is_fault: bool,
    /// When true, the fewest whole seconds after which the call fits, if nothing else is spent meanwhile.
    pub retry_after: Option<Duration>,
    pub gauges: Option<Box<Gauges>>,
    pub message: String,
    pub(crate) serial: u64,
    /// Absent when the reply names neither it nor the organization.
    pub(crate) workspace: Option<String>,
    pub(crate) is_vague: bool,
}

impl RefusalKind {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Overloaded => StatusCode::from_u16(529).expect("a three-digit status"),
            Self::StreamError => StatusCode::OK,
            Self::ServerError => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unreachable => StatusCode::BAD_GATEWAY,
            _ => StatusCode::TOO_MANY_REQUESTS,
        }
    }

    pub fn should_retry(self) -> bool {
        !matches!(self, Self::SpendCap | Self::Oversize)
    }

    /// Whether a refill ends this refusal, so that it can state a `retry-after`.
    pub(crate) fn is_timed(self) -> bool {
        use RefusalKind::*;
        matches!(self, Requests | InputTokens | OutputTokens | Workspace | InputRamp | OutputRamp)
    }

    /// Whether a limit that pacing can keep to gives this refusal.
    pub(crate) fn is_pacing_limit(self) -> bool {
        self.is_timed() || self == Self::Concurrency
    }

    pub(crate) fn message(
        self,
        model: &str,
        settings: &Settings,
        ramp_figures: Option<(u64, u64)>,
    ) -> String {
        let per_minute = |whose: &str, limit: u64, unit: &str| {
            format!(
                "This request would exceed {whose} rate limit of {} {unit} per minute (org: {ORGANIZATION_ID}, \
                 model: {model}). Reduce the prompt length or the maximum tokens requested, or try again later.",
                with_commas(limit)
            )
        };
        match self {
            _ if settings.vague_refusals && self.is_pacing_limit() => "Rate limited".into(),
            Self::Requests => per_minute("your", settings.rpm, "requests"),
            Self::InputTokens | Self::Oversize => per_minute("your", settings.itpm, "input tokens"),
            Self::OutputTokens => per_minute("your", settings.otpm, "output tokens"),
            Self::Workspace => {
                per_minute("your workspace's", settings.workspace_tpm.unwrap_or(settings.itpm), "tokens")
            }
            Self::InputRamp => ramp_message("input tokens", ramp_figures, settings),
            Self::OutputRamp => ramp_message("output tokens", ramp_figures, settings),
            Self::Concurrency => {
                "Number of concurrent requests across all models has exceeded your organization's limit."
                    .into()
            }
            Self::SpendCap => "You have reached your API usage limits.".into(),
            Self::Overloaded | Self::StreamError => "Overloaded".into(),
            Self::ServerError => "Internal server error".into(),
            Self::Key => "Rate limit exceeded for this key.".into(),
            Self::Unreachable => "Connection refused".into(),
        }
    }
}

impl Refused {
    pub fn status(&self) -> StatusCode {
        self.kind.status()
    }

    pub fn headers(&self) -> HeaderMap {
        let mut headers = reply_headers(self.serial, self.workspace.as_deref(), self.gauges.as_deref());
        if self.kind != RefusalKind::StreamError {
            let should_retry = if self.kind.should_retry() { "true" } else { "false" };
            headers.insert("x-should-retry", HeaderValue::from_static(should_retry));
        }
        if let Some(wait) = self.retry_after {
            headers.insert(header::RETRY_AFTER, wait.as_secs().into());
        }
        headers
    }

    /// The error envelope, as JSON text. For [`RefusalKind::StreamError`] it is the data of the event.
    pub fn body(&self) -> String {
        let (error_type, code) = match self.kind {
            RefusalKind::Overloaded | RefusalKind::StreamError => ("overloaded_error", None),
            RefusalKind::ServerError | RefusalKind::Unreachable => ("api_error", None),
            RefusalKind::InputRamp | RefusalKind::OutputRamp if !self.is_vague => {
                ("rate_limit_error", Some("ramp_limit_exceeded"))
            }
            RefusalKind::SpendCap => ("rate_limit_error", Some("enforced_spend_limit_reached")),
            _ => ("rate_limit_error", None),
        };
        let mut body = envelope(self.serial, error_type, &self.message);
        if let Some(code) = code {
            body["error"]["details"] = json!({ "error_code": code });
        }
        body.to_string()
    }
}

pub(crate) fn envelope(serial: u64, error_type: &str, message: &str) -> Value {
    json!({ "type": "error", "error": { "type": error_type, "message": message }, "request_id": request_id(serial) })
}

/// What every reply carries. Without a workspace it names no organization either.
pub(crate) fn reply_headers(serial: u64, workspace: Option<&str>, gauges: Option<&Gauges>) -> HeaderMap {
    let mut headers = gauges.map(Gauges::headers).unwrap_or_default();
    headers.insert("request-id", request_id(serial).try_into().expect("an id is ASCII"));
    if let Some(workspace) = workspace {
        headers.insert("anthropic-organization-id", HeaderValue::from_static(ORGANIZATION_ID));
        if let Ok(workspace) = workspace.try_into() {
            headers.insert("anthropic-workspace-id", workspace);
        }
    }
    headers
}

fn request_id(serial: u64) -> String {
    format!("req_{serial:024}")
}

fn ramp_message(unit: &str, figures: Option<(u64, u64)>, settings: &Settings) -> String {
    let when = match settings.ramp_window {
        RampWindow::Calendar => " at the next minute boundary",
        RampWindow::Sliding | RampWindow::Bucket => "",
    };
    let figures = figures.filter(|_| !settings.ramp_hide_figures).map_or_else(String::new, |(now, next)| {
        let now = with_commas(now);
        let next = with_commas(next);
        format!(" Your current limit is {now} {unit} per minute and will increase to {next}{when}.")
    });
    format!(
        "This request would exceed your organization's maximum usage increase rate for {unit} per minute.\
         {figures} Scale up more gradually to stay within the acceleration limit."
    )
}

fn with_commas(number: u64) -> String {
    match number / 1_000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1_000),
    }
}
