mod program;
mod wire;

use std::{
    io::Write,
    thread,
    time::{Duration, Instant},
};

use flate2::{Compression, write::GzEncoder};
pub use program::{Gateway, Home, Process};
use serde_json::json;
pub use wire::{Api, Message, Peer};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const KEY: &str = "sk-ant-api03-not-a-real-key";
pub const PROMPT: &str = "Name the rivers of Lemuria.";

pub const START: &str = concat!(
    "event: message_start\n",
    r#"data: {"type":"message_start","message":{"usage":{"input_tokens":9,"output_tokens":1}}}"#,
    "\n\n"
);
pub const PING: &str = "event: ping\ndata: {\"type\": \"ping\"}\n\n";
pub const DELTA: &str = concat!(
    "event: content_block_delta\n",
    r#"data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Hi"}}"#,
    "\n\n"
);
pub const STOP: &str = concat!(
    "event: message_delta\n",
    r#"data: {"type":"message_delta","usage":{"output_tokens":16}}"#,
    "\n\nevent: message_stop\ndata: {\"type\":\"message_stop\"}\n\n"
);
pub const OVERLOADED_EVENT: &str = concat!(
    "event: error\n",
    r#"data: {"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}"#,
    "\n\n"
);

pub fn call() -> Message {
    let messages = [json!({ "role": "user", "content": PROMPT })];
    let body = json!({ "model": "claude-sonnet-5", "max_tokens": 64, "messages": messages });
    Message::request("POST", "/v1/messages").with("x-api-key", KEY).with_body(body.to_string())
}

pub fn success() -> Message {
    let body = r#"{"type":"message","content":[],"usage":{"input_tokens":9,"output_tokens":16}}"#;
    Message::reply(200).with("content-type", "application/json").with_body(body)
}

/// A success that states a limit on requests.
pub fn success_with_limit(per_minute: u64, remaining: u64) -> Message {
    success()
        .with("anthropic-ratelimit-requests-limit", per_minute)
        .with("anthropic-ratelimit-requests-remaining", remaining)
}

/// A stream's head; its events follow as chunks.
pub fn stream() -> Message {
    Message::reply(200).with("content-type", "text/event-stream").chunked()
}

pub fn error(status: u16, kind: &str, message: &str) -> Message {
    let body = json!({ "type": "error", "error": { "type": kind, "message": message } });
    Message::reply(status).with("content-type", "application/json").with_body(body.to_string())
}

pub fn overloaded() -> Message {
    error(529, "overloaded_error", "Overloaded").with("x-should-retry", "true")
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

/// Checks one of Paceline's own errors, and gives its message.
#[track_caller]
pub fn assert_own_error(reply: &Message, status: u16, kind: &str, code: &str) -> String {
    let body: serde_json::Value = serde_json::from_slice(&reply.body).unwrap();
    assert_eq!(
        (reply.status(), &body["type"], &body["error"]["type"]),
        (status, &json!("error"), &json!(kind))
    );
    assert_eq!(body["error"]["details"]["error_code"], format!("paceline_{code}"));
    assert_eq!(reply.header("content-type"), "application/json");
    body["error"]["message"].as_str().unwrap().to_owned()
}

#[track_caller]
pub fn eventually(mut is_true: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_true() {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        thread::sleep(Duration::from_millis(5));
    }
}
