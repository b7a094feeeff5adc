//! One call: how it is sent, and what is kept of its reply. That is never a prompt, a key or the reply's text.

use std::{cell::Cell, collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use paceline_claude::{Hasher, Models, ReplyReader, read_error_message, read_head, read_refusal};
use paceline_core::{Cause, Dimension, Model, Reading, Refusal, Tokens};
use paceline_emulator::ORGANIZATION_ID;
use paceline_journal::text::printable;
use serde_json::Value;

use super::sample::Shape;
use crate::{
    proxy::{Origin, Upstream},
    redact::without_quotes,
};

/// Shorter than any `retry-after`, so that the gateway shows a refusal or a long wait and does not absorb it.
pub const DEADLINE: Duration = Duration::from_millis(250);
const REPLY_WITHIN: Duration = Duration::from_mins(10);
const LONGEST_MESSAGE: usize = 700;
const KEPT_HEADERS: [&str; 5] =
    ["anthropic-ratelimit-", "anthropic-fast-", "anthropic-priority-", "retry-after", "request-id"];

/// A way to a gateway.
pub trait Transport {
    /// `output` is the length of reply that the body asks for.
    async fn send(&self, body: Bytes, output: Option<u64>) -> Result<Response<Bytes>>;
}

pub struct Http {
    gateway: Upstream,
    headers: HeaderMap,
    is_emulated: Cell<bool>,
}

impl Http {
    pub fn new(gateway: Origin, headers: HeaderMap) -> Result<Self> {
        Ok(Self { gateway: Upstream::new(gateway)?, headers, is_emulated: Cell::new(false) })
    }

    pub async fn exchange(&self, request: http::request::Builder, body: Bytes) -> Result<Response<Bytes>> {
        let mut sent = request.body(body)?;
        sent.headers_mut().extend(self.headers.clone());
        let (head, mut answer) = self.gateway.fetch(sent.clone()).await?.into_parts();
        if !head.status.is_success() {
            answer = without_quotes(&String::from_utf8_lossy(&answer), sent.headers(), sent.body()).into();
        }
        Ok(Response::from_parts(head, answer))
    }
}

impl Transport for Http {
    async fn send(&self, body: Bytes, output: Option<u64>) -> Result<Response<Bytes>> {
        let mut request = Request::post("/v1/messages");
        // The emulator does not read prompts, so it has to be asked for a long reply in its own way.
        if let Some(tokens) = output.filter(|_| self.is_emulated.get()) {
            request = request.header("emulator-output-tokens", tokens);
        }
        let reply = tokio::time::timeout(REPLY_WITHIN, self.exchange(request, body)).await??;
        if let Some(organization) = reply.headers().get("anthropic-organization-id") {
            self.is_emulated.set(organization == ORGANIZATION_ID);
        }
        Ok(reply)
    }
}

#[derive(Clone, PartialEq)]
pub enum Fate {
    Served,
    /// By the API, for a limit.
    Refused(Refusal),
    /// Not sent, because the gateway saw no room in this budget.
    Held(Cause),
    /// The API will not take the request or the key.
    Rejected,
    /// For a reason that says nothing about limits.
    Failed {
        may_have_run: bool,
    },
}

pub struct Call {
    pub step: usize,
    pub shape: Shape,
    /// Seconds into the probe at which it left the gateway.
    pub sent: f64,
    pub ended: f64,
    pub fate: Fate,
    pub status: Option<u16>,
    pub tokens: Tokens,
    cache_reads_count: bool,
    pub readings: [Reading; 4],
    /// The second of the minute on the API's clock, as it ended.
    pub clock_second: Option<f64>,
    pub headers: BTreeMap<String, String>,
    /// An error's words. Only a refusal's go into a report, since others may quote the request.
    pub message: Option<String>,
}

impl Call {
    pub fn new(step: usize, shape: Shape, sent: f64, ended: f64) -> Self {
        let fate = Fate::Failed { may_have_run: true };
        Self {
            step,
            shape,
            sent,
            ended,
            fate,
            status: Default::default(),
            tokens: Default::default(),
            cache_reads_count: false,
            readings: Default::default(),
            clock_second: Default::default(),
            headers: Default::default(),
            message: Default::default(),
        }
    }

    pub fn read(&mut self, reply: Result<Response<Bytes>>, model: &Model, models: &Arc<Models>) {
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => return self.message = Some(printable(&error.to_string())),
        };
        let status = reply.status();
        let headers = reply.headers();
        let body = reply.body();
        let hasher = Hasher::new([0; 32]);
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let queued = text("paceline-queue-ms").and_then(|ms| ms.parse::<u32>().ok()).unwrap_or(0);
        self.sent = (self.sent + f64::from(queued) / 1e3).min(self.ended);
        self.status = Some(status.as_u16());
        self.cache_reads_count = model.cache_reads_count;
        self.readings = read_head(headers, model.fast, &hasher).readings;
        self.clock_second = text("date")
            .and_then(|date| date.rsplit(':').next()?.get(..2)?.parse::<u8>().ok().map(f64::from));
        let names = headers.keys().map(|name| name.as_str());
        let kept = names.filter(|name| KEPT_HEADERS.iter().any(|start| name.starts_with(start)));
        self.headers = kept.filter_map(|name| Some((name.into(), printable(text(name)?)))).collect();
        if status.is_success() {
            let mut reader = ReplyReader::new(headers, model, models.clone(), hasher);
            reader.feed(body);
            match reader.usage() {
                Some(usage) => (self.fate, self.tokens) = (Fate::Served, usage.tokens),
                None => self.message = Some("the reply states no usage".into()),
            }
            return;
        }
        let message = read_error_message(headers, body);
        self.message = message.map(|text| printable(&text.chars().take(LONGEST_MESSAGE).collect::<String>()));
        let envelope: Value = serde_json::from_slice(body).unwrap_or_default();
        let own_code =
            envelope["error"]["details"]["error_code"].as_str().and_then(|it| it.strip_prefix("paceline_"));
        let unsent = Fate::Failed { may_have_run: false };
        self.fate = match (own_code, read_refusal(status, headers, body)) {
            (Some("interrupted"), _) => Fate::Failed { may_have_run: true },
            (Some(_), _) => {
                let cause = serde_json::from_value(text("paceline-cause").into()).ok();
                let is_held = |&cause: &Cause| status == StatusCode::TOO_MANY_REQUESTS && is_limit(cause);
                cause.filter(is_held).map_or(unsent, Fate::Held)
            }
            (None, Some(refusal)) if is_limit(refusal.cause) => Fate::Refused(refusal),
            (None, Some(refusal)) if refusal.cause == Cause::Overloaded => unsent,
            (None, None) if status.as_u16() < 500 => Fate::Rejected,
            (None, _) => Fate::Failed { may_have_run: true },
        };
    }

    pub fn is_served(&self) -> bool {
        self.fate == Fate::Served
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        if let Fate::Refused(refusal) = &self.fate { Some(refusal) } else { None }
    }

    /// Seconds that it was told to wait.
    pub fn retry_after(&self) -> Option<f64> {
        let seconds = self.headers.get("retry-after").filter(|_| !self.is_served())?.parse().ok();
        seconds.filter(|seconds: &f64| seconds.is_finite())
    }

    /// What counts against the input limit.
    pub fn charged_input(&self) -> f64 {
        let free = if self.cache_reads_count { 0 } else { self.tokens.cache_read };
        (self.tokens.prompt() - free) as f64
    }

    /// What it had taken from a budget by then. Output is charged as it is written.
    pub fn used_by(&self, time: f64, dimension: Dimension) -> f64 {
        if !self.is_served() || time < self.sent {
            return 0.0;
        }
        let written = if time >= self.ended { 1.0 } else { (time - self.sent) / (self.ended - self.sent) };
        amount(dimension, self.charged_input(), written * self.tokens.output as f64)
    }
}

/// What one call of this size takes from a budget.
pub fn amount(dimension: Dimension, input: f64, output: f64) -> f64 {
    [1.0, input, output, input + output][dimension as usize]
}

fn is_limit(cause: Cause) -> bool {
    !matches!(cause, Cause::Overloaded | Cause::ServerError | Cause::Unreachable | Cause::Interrupted)
}
