//! Makes one call through the gateway, which paces it and retries all that did not run.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, request::Parts};
use http_body::Body as HttpBody;
use http_body_util::{BodyExt, Either, Full};
use paceline_claude::{Fault, read_fault, status_of_error_type};
use paceline_governor::Failure;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

use super::{
    message::{Assembler, Streamed},
    object::Object,
};
use crate::{
    proxy::{CALL_HEADER, LONGEST_SILENCE, Origin, Upstream, longest_without_output},
    redact::without_quotes,
};

/// For the body's end after a stream's last event.
const LAST_PAUSE: Duration = Duration::from_secs(2);
const SECOND: Duration = Duration::from_secs(1);

pub struct Caller {
    gateway: Upstream,
    head: Parts,
}

/// A request's body as it is sent.
#[derive(Clone, Default)]
pub struct Body {
    pub bytes: Bytes,
    max_tokens: Option<u64>,
}

impl Body {
    /// Streamed, so that a long generation keeps its connection and the gateway sees its output grow. A request
    /// can refuse that, and one that only warms the cache has nothing to stream.
    pub fn new(written: String) -> Self {
        let Some(mut request) = Object::parse(&written) else {
            return Self { bytes: written.into(), max_tokens: None };
        };
        let max_tokens = request.get("max_tokens");
        request.remove("custom_id");
        if request.json("stream") != Some("false") && max_tokens != Some(0) {
            request.set("stream", "true");
        }
        Self { bytes: request.to_string().into(), max_tokens }
    }
}

pub enum Ending {
    Succeeded {
        message: String,
        has_unapplied_deltas: bool,
    },
    /// With the JSON of the error, and of the message if that had begun.
    Failed {
        fault: Fault,
        error: String,
        beginning: Option<String>,
    },
    GatewayGone,
}

impl Caller {
    pub fn new(gateway: SocketAddr, headers: HeaderMap) -> Result<Self> {
        let (mut head, ()) = Request::post("/v1/messages").body(())?.into_parts();
        head.headers = headers;
        let gateway = Upstream::new(Origin::at(gateway))?;
        Ok(Self { gateway, head })
    }

    pub async fn call(&self, id: u64, line: u64, earlier_calls: u32, places: &[u32], body: Body) -> Ending {
        let mut head = self.head.clone();
        let places: String = places.iter().flat_map(|place| [" ".into(), place.to_string()]).collect();
        head.headers
            .insert(CALL_HEADER, format!("{id} {line}{places}").try_into().expect("it is plain text"));
        // By this the gateway knows a call that returns, and gives it its place and one letter.
        head.headers.insert("x-stainless-retry-count", earlier_calls.into());
        let (reply, answer) =
            match self.gateway.send(&head, Either::Right(Full::new(body.bytes.clone()))).await {
                Ok(reply) => reply.into_parts(),
                Err(Failure::Unreachable(_) | Failure::Blocked(_)) => return Ending::GatewayGone,
                Err(Failure::Interrupted(_)) => return interrupted(None),
            };
        let content_type = reply.headers.get("content-type").map_or(&[][..], |value| value.as_bytes());
        let is_stream = reply.status.is_success() && content_type.starts_with(b"text/event-stream");
        let (error, beginning) = if is_stream {
            let assembler = read_stream(answer, longest_without_output(body.max_tokens)).await;
            let beginning = assembler.beginning();
            match assembler.finish() {
                Streamed::Message { json, has_unapplied_deltas } => {
                    return Ending::Succeeded { message: json, has_unapplied_deltas };
                }
                Streamed::Error(event) => (event, beginning),
                Streamed::Broken => return interrupted(beginning),
            }
        } else {
            let text = read_whole(answer).await;
            if reply.status.is_success() && is_message(&text) {
                return Ending::Succeeded { message: text, has_unapplied_deltas: false };
            }
            (text, None)
        };
        let has_begun = if is_stream { beginning.is_some() } else { reply.status.is_success() };
        let fault = match read_fault(status_of(reply.status, &error), &reply.headers, error.as_bytes()) {
            Fault::Upstream(_) if has_begun => Fault::Interrupted,
            fault => fault,
        };
        let error = envelope(reply.status, &reply.headers, &error);
        let error = match fault {
            Fault::Postponed(_) => error,
            _ => without_quotes(&error, &self.head.headers, &body.bytes),
        };
        Ending::Failed { fault, error, beginning }
    }
}

/// Gives `take` each piece, and each second that passes, until the body ends or that says to stop. Time is
/// counted in ticks, so that a process that was suspended does not give up on a reply that is there.
async fn read(mut body: impl HttpBody<Data = Bytes> + Unpin, mut take: impl FnMut(&[u8], Duration) -> bool) {
    let mut clock = interval(SECOND);
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    clock.reset();
    loop {
        let goes_on = tokio::select! {
            biased;
            _ = clock.tick() => take(&[], SECOND),
            frame = body.frame() => match frame {
                Some(Ok(frame)) => take(&frame.into_data().unwrap_or_default(), Duration::ZERO),
                _ => false,
            },
        };
        if !goes_on {
            return;
        }
    }
}

/// Reads past the last event, or the gateway would take the call for abandoned.
async fn read_stream(
    body: impl HttpBody<Data = Bytes> + Unpin,
    longest_without_output: Duration,
) -> Assembler {
    let mut assembler = Assembler::default();
    let mut without_bytes = Duration::ZERO;
    let mut without_output = Duration::ZERO;
    read(body, |bytes, waited| {
        let has_output = assembler.feed(bytes);
        without_bytes = if bytes.is_empty() { without_bytes + waited } else { Duration::ZERO };
        without_output = if has_output { Duration::ZERO } else { without_output + waited };
        let patience = if assembler.has_ended() { LAST_PAUSE } else { longest_without_output };
        without_bytes < LONGEST_SILENCE && without_output < patience
    })
    .await;
    assembler
}

/// A body that was cut is no JSON, and so no message.
async fn read_whole(body: impl HttpBody<Data = Bytes> + Unpin) -> String {
    let mut whole = Vec::new();
    let mut silence = Duration::ZERO;
    read(body, |bytes, waited| {
        whole.extend_from_slice(bytes);
        silence = if bytes.trim_ascii().is_empty() { silence + waited } else { Duration::ZERO };
        silence < LONGEST_SILENCE
    })
    .await;
    String::from_utf8_lossy(&whole).into_owned()
}

fn is_message(json: &str) -> bool {
    Object::parse(json).is_some_and(|reply| {
        reply.json("content").is_some_and(|content| content.starts_with('['))
            && reply.json("type").is_none_or(|kind| kind == r#""message""#)
    })
}

/// An error under a 200 is judged by its type.
fn status_of(stated: StatusCode, error: &str) -> StatusCode {
    let error: Value = serde_json::from_str(error).unwrap_or_default();
    let usual =
        error["error"]["type"].as_str().and_then(status_of_error_type).filter(|_| stated.is_success());
    usual.and_then(|status| status.try_into().ok()).unwrap_or(stated)
}

/// The API's own error or, for anything else, one in the same form.
fn envelope(status: StatusCode, headers: &HeaderMap, body: &str) -> String {
    let mut envelope = match serde_json::from_str::<Value>(body) {
        Ok(envelope) if envelope["error"]["type"].is_string() => envelope,
        _ => {
            let message = format!(
                "the reply had status {}, and was neither a message nor an error of the API's",
                status.as_u16()
            );
            own_error(&message, "bad_reply")
        }
    };
    envelope["type"] = "error".into();
    if let (Value::Null, Some(id)) = (&envelope["request_id"], headers.get("request-id")) {
        envelope["request_id"] = id.to_str().ok().into();
    }
    envelope.to_string()
}

fn interrupted(beginning: Option<String>) -> Ending {
    let error = own_error("the reply broke off or fell silent, and the call may have run", "interrupted");
    Ending::Failed { fault: Fault::Interrupted, error: error.to_string(), beginning }
}

fn own_error(message: &str, code: &str) -> Value {
    let details = json!({ "error_code": format!("paceline_{code}") });
    let error =
        json!({ "type": "api_error", "message": format!("Paceline: {message}."), "details": details });
    json!({ "type": "error", "error": error })
}

#[cfg(test)]
mod tests;
