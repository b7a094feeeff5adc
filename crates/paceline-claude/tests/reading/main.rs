//! The crate's promises, on made-up requests and replies.

mod callers;
mod estimates;
mod heads;
mod histories;
mod prefixes;
mod properties;
mod refusals;
mod replies;

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use flate2::{Compression, write::GzEncoder};
use http::HeaderMap;
use paceline_claude::{Hasher, Models, read_request};
use paceline_core::Request;
use serde_json::{Value, json};

static MODELS: LazyLock<Arc<Models>> = LazyLock::new(Arc::default);

fn hasher() -> Hasher {
    Hasher::new([7; 32])
}

/// From lines of `name: value`, in which `arl-` stands for `anthropic-ratelimit-`.
fn headers(lines: &str) -> HeaderMap {
    let pairs = lines.lines().filter_map(|line| line.trim().split_once(": "));
    pairs
        .map(|(name, value)| {
            (name.replace("arl-", "anthropic-ratelimit-").parse().unwrap(), value.parse().unwrap())
        })
        .collect()
}

/// The header lines of one budget.
fn budget(family: &str, remaining: u64, limit: u64) -> String {
    format!("arl-{family}-remaining: {remaining}\narl-{family}-limit: {limit}\n")
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read_bytes(body: impl AsRef<[u8]>) -> Option<Request> {
    read_request(body.as_ref(), &HeaderMap::new(), &MODELS, &hasher())
}

fn read(request: &Value) -> Request {
    read_bytes(request.to_string()).unwrap()
}

/// A request with one user turn.
fn ask(content: impl Into<Value>) -> Value {
    json!({"model": "claude-sonnet-4-6", "max_tokens": 64, "messages": [{"role": "user", "content": content.into()}]})
}

fn with(mut request: Value, key: &str, value: impl Into<Value>) -> Value {
    request[key] = value.into();
    request
}
