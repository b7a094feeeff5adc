//! Real exchanges with the API. They are other projects' material, and live outside the repository.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead, BufReader},
    path::Path,
    thread,
};

use flate2::read::MultiGzDecoder;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::support::*;

#[derive(Deserialize)]
struct Exchange {
    path: String,
    method: String,
    url_path: String,
    request: Box<RawValue>,
    request_headers: BTreeMap<String, String>,
    status: u16,
    response_headers: BTreeMap<String, String>,
    response_body: String,
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_every_recorded_exchange_passes_byte_for_byte_with_its_cause() {
    let entries =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/recordings")).unwrap();
    let files =
        entries.map(|entry| entry.unwrap().path()).filter(|file| file.extension() == Some("gz".as_ref()));
    let lines = files.flat_map(|file| BufReader::new(MultiGzDecoder::new(File::open(file).unwrap())).lines());
    let mut exchanges: Vec<Exchange> =
        lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    // One stream was recorded only in part, and a cut stream must not pass for whole.
    let is_cut = |exchange: &mut Exchange| {
        exchange.response_body.starts_with("event: message_start")
            && !exchange.response_body.contains("message_stop")
    };
    assert_eq!(exchanges.extract_if(.., is_cut).count(), 1);
    // Refusals go first. After a burst of other recordings, a full budget in their headers would pass for stale.
    exchanges.sort_by_key(|exchange| exchange.status != 429);
    assert!(exchanges.len() > 4000);
    // Each exchange mostly waits, so several gateways share them.
    thread::scope(|scope| {
        for part in exchanges.chunks(exchanges.len().div_ceil(8)) {
            scope.spawn(|| replay_all(part));
        }
    });
}

fn replay_all(exchanges: &[Exchange]) {
    let (gateway, api) = Gateway::with("max_attempts = 1");
    let mut caller = Peer::connect(gateway.address);
    for (index, exchange) in exchanges.iter().enumerate() {
        replay(exchange, index, &mut caller, &api);
    }
}

fn replay(exchange: &Exchange, index: usize, caller: &mut Peer, api: &Api) {
    let Exchange { path, request_headers, response_headers, response_body, .. } = exchange;
    let add = |message: Message, (name, value): (&String, &String)| message.with(name, value);
    // A key for each, since some recorded budgets are nearly empty.
    let request = Message::request(&exchange.method, &exchange.url_path).with_key(&format!("key-{index}"));
    caller.send(&request_headers.iter().fold(request, add).with_body(exchange.request.get()));

    let mut upstream = api.accept();
    let seen = upstream.read();
    assert_eq!(seen.line, format!("{} {} HTTP/1.1", exchange.method, exchange.url_path));
    assert!(seen.text() == exchange.request.get(), "{path}");
    for (name, value) in request_headers.iter().filter(|header| header.0 != "accept-encoding") {
        assert_eq!(&seen.header(name), value, "{path}");
    }

    let head = response_headers.iter().fold(Message::reply(exchange.status), add);
    let reply = thread::scope(|scope| {
        scope.spawn(|| {
            if response_body.starts_with("event:") {
                upstream.send(&head.chunked());
                send_in_pieces(&mut upstream, response_body.as_bytes(), index as u64);
            } else {
                upstream.send(&head.with_body(response_body.as_bytes()));
            }
        });
        caller.read()
    });
    assert!(reply.status() == exchange.status && reply.text() == response_body, "{path}");
    let cause = expected_cause(exchange);
    assert_eq!(reply.header("paceline-cause"), cause, "{path}");
    for (name, value) in response_headers {
        let is_overruled = name == "x-should-retry" && ["spend_cap", "oversize"].contains(&cause);
        assert_eq!(reply.header(name), if is_overruled { "false" } else { value }, "{path}");
    }
}

/// From one byte to 16 kB.
fn send_in_pieces(upstream: &mut Peer, mut rest: &[u8], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    while !rest.is_empty() {
        let most = 1 << random.u32(..15);
        upstream.send_chunk(rest.split_off(..random.usize(1..=most).min(rest.len())).unwrap());
    }
    upstream.send_chunk("");
}

fn expected_cause(exchange: &Exchange) -> &'static str {
    let says = |words| exchange.response_body.contains(words);
    match exchange.status {
        200 if says("event: error") => "overloaded",
        400 if says("credit balance") => "spend_cap",
        429 if says("prompt bytes") => "unknown",
        429 => "oversize",
        503 => "interrupted",
        529 => "overloaded",
        _ => "",
    }
}
