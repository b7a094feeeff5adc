//! Reads a request's headers and body, and rejects what the API would reject. Unknown fields are ignored.

use clap::ValueEnum;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::Value;

use super::prompt;
use crate::{api::Failure, call::Block, refusal::RefusalKind, settings::LONGEST_REPLY};

pub(super) const LARGEST_BODY: usize = 128 << 20;

/// An error that comes before the limiter sees the call.
#[derive(Debug)]
pub(super) enum Rejection {
    Invalid(String),
    Unauthenticated(&'static str),
    NotFound(String),
    TooLarge,
    QueueFull,
    Internal,
}

#[derive(Debug, Deserialize)]
pub(super) struct Request {
    pub model: String,
    pub messages: Vec<Message>,
    pub max_tokens: Option<u64>,
    pub stream: Option<bool>,
    #[serde(default)]
    pub system: Value,
    #[serde(default)]
    pub tools: Vec<Value>,
    #[serde(default)]
    pub tool_choice: ToolChoice,
    #[serde(default)]
    pub thinking: Value,
    #[serde(default)]
    pub cache_control: Value,
    #[serde(default)]
    pub speed: Value,
    #[serde(default)]
    pub thread: Value,
}

#[derive(Debug, Deserialize)]
pub(super) struct Message {
    pub role: Role,
    pub content: Value,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    User,
    Assistant,
    System,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case", tag = "type")]
pub(super) enum ToolChoice {
    #[default]
    Auto,
    Any,
    Tool {
        name: String,
    },
    None,
}

impl Rejection {
    /// The status, the error's type and its message.
    pub fn describe(&self) -> (StatusCode, &str, &str) {
        match self {
            Self::Invalid(message) => (StatusCode::BAD_REQUEST, "invalid_request_error", message),
            Self::Unauthenticated(message) => (StatusCode::UNAUTHORIZED, "authentication_error", message),
            Self::NotFound(message) => (StatusCode::NOT_FOUND, "not_found_error", message),
            Self::QueueFull => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "Too many batch requests are queued")
            }
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "api_error", "Internal server error"),
            Self::TooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                "request_too_large",
                "Request exceeds the maximum size of 128 MB",
            ),
        }
    }
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<(Self, Vec<Block>), Rejection> {
        let request: Self = serde_json::from_slice(body)
            .map_err(|error| Rejection::Invalid(format!("The request body is not valid: {error}")))?;
        if !request.model.starts_with("claude-") {
            return Err(Rejection::NotFound(format!("model: {}", request.model)));
        }
        if request.messages.is_empty() {
            return Err(Rejection::Invalid("messages: at least one message is required".into()));
        }
        let prompt = prompt::blocks(&request).map_err(Rejection::Invalid)?;
        Ok((request, prompt))
    }

    /// The definition of the tool that the reply calls.
    pub fn tool_to_call(&self) -> Result<Option<&Value>, Rejection> {
        // Claude Code follows a result with system messages and notices, so it would otherwise never finish.
        let mut parts = self.messages.iter().flat_map(|message| prompt::parts(&message.content));
        let has_result = parts.any(|part| part["type"] == "tool_result");
        let first_custom = self.tools.iter().find(|tool| tool["input_schema"].is_object());
        let forced = match &self.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => return Ok(first_custom.filter(|_| !has_result)),
            ToolChoice::Any => first_custom.or(self.tools.first()),
            ToolChoice::Tool { name } => self.tools.iter().find(|tool| tool["name"] == **name),
        };
        forced.map(Some).ok_or_else(|| Rejection::Invalid("tool_choice: no such tool in `tools`".into()))
    }
}

/// Reads to the end even past the limit: a client that is still sending would miss an early answer.
pub(super) async fn read_body(mut body: Incoming, largest: usize) -> Result<Vec<u8>, Rejection> {
    let mut kept = Some(Vec::new());
    while let Some(frame) = body.frame().await {
        let frame =
            frame.map_err(|error| Rejection::Invalid(format!("The request body broke off: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        kept = kept.filter(|kept| kept.len() + data.len() <= largest);
        if let Some(kept) = &mut kept {
            kept.extend_from_slice(&data);
        }
    }
    kept.ok_or(Rejection::TooLarge)
}

pub(super) fn key(headers: &HeaderMap) -> Option<&str> {
    text(headers, "x-api-key").or_else(|| text(headers, "authorization")?.strip_prefix("Bearer "))
}

/// The caller's workspace: the one in the header, else the one that ends the key, else the default.
pub(super) fn authenticate(headers: &HeaderMap) -> Result<&str, Rejection> {
    let key = key(headers).ok_or(Rejection::Unauthenticated("x-api-key header is required"))?;
    if key.ends_with("invalid") {
        return Err(Rejection::Unauthenticated("invalid x-api-key"));
    }
    let in_key = key.find("wrkspc_").map(|at| &key[at..]);
    Ok(text(headers, "anthropic-workspace-id").or(in_key).unwrap_or("wrkspc_default"))
}

pub(super) fn asked_output_tokens(headers: &HeaderMap) -> Result<Option<u64>, Rejection> {
    let Some(value) = text(headers, "emulator-output-tokens") else { return Ok(None) };
    value.parse().ok().filter(|tokens| *tokens <= LONGEST_REPLY).map(Some).ok_or_else(|| {
        Rejection::Invalid(format!(
            "emulator-output-tokens: must be a whole number from 0 to {LONGEST_REPLY}"
        ))
    })
}

pub(super) fn asked_failure(headers: &HeaderMap) -> Result<Option<Failure>, Rejection> {
    match text(headers, "emulator-fail") {
        None => Ok(None),
        Some("broken_stream") => Ok(Some(Failure::BrokenStream)),
        Some(kind) => {
            RefusalKind::from_str(kind, false).map(|kind| Some(Failure::Refusal(kind))).map_err(|_| {
                let kinds = RefusalKind::value_variants().iter().filter_map(ValueEnum::to_possible_value);
                let names: String = kinds.map(|kind| format!("{}, ", kind.get_name())).collect();
                Rejection::Invalid(format!("emulator-fail: must be one of {names}broken_stream"))
            })
        }
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
}
