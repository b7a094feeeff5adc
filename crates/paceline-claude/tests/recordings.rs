//! Every recorded exchange, against an oracle that parses whole bodies the simple way.

mod corpus;
mod marked;

use std::{io::Write, sync::Arc};

use corpus::Exchange;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, StatusCode};
use paceline_claude::{
    Hasher, ModelFacts, Models, Opening, ReplyReader, read_head, read_refusal, read_request,
};
use paceline_core::{Cause, Dimension, Reading, Tokens};
use serde_json::{Map, Value};

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_every_recorded_exchange_is_read_correctly() {
    let exchanges = corpus::load();
    assert!(exchanges.len() > 4000);
    let (models, hasher) = (Arc::new(Models::default()), Hasher::new([0; 32]));
    for exchange in &exchanges {
        let at = format!("{} {}", exchange.source, exchange.path);
        let request =
            read_request(exchange.request.get().as_bytes(), &HeaderMap::new(), &models, &hasher).expect(&at);
        let status = StatusCode::from_u16(exchange.status).unwrap();
        let (cause, usage) = (expected_cause(exchange), expected_usage(exchange));
        check_head(exchange, &hasher, &at);

        for (headers, body, chunk_sizes) in forms(exchange) {
            if !status.is_success() {
                assert_eq!(read_refusal(status, &headers, &body).map(|refusal| refusal.cause), cause, "{at}");
                continue;
            }
            for chunk_size in chunk_sizes {
                let mut reader = ReplyReader::new(&headers, &request.model, models.clone(), hasher.clone());
                body.chunks(chunk_size).for_each(|chunk| reader.feed(chunk));
                reader.finish();
                let read = reader.usage().map(|usage| {
                    let elsewhere = usage.elsewhere.iter().map(|(_, tokens)| *tokens).collect();
                    (usage.tokens, elsewhere, reader.is_complete())
                });
                assert_eq!(read, usage, "{at}");
                assert_eq!(
                    reader.opening(),
                    cause.map_or(Opening::Began, |cause| Opening::Failed(cause.into())),
                    "{at}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_every_recorded_request_can_be_marked_within_the_rules() {
    // With no minimum, short requests have places too.
    let name = |exchange: &Exchange| {
        serde_json::from_str::<Value>(exchange.request.get()).unwrap()["model"].as_str().unwrap().to_owned()
    };
    let (exchanges, mut random) = (corpus::load(), fastrand::Rng::with_seed(0));
    let facts = ModelFacts { cache_minimum: Some(0), ..ModelFacts::default() };
    let models = Models::new(exchanges.iter().map(|exchange| (name(exchange), facts.clone())).collect());
    let added: usize = exchanges
        .iter()
        .map(|exchange| marked::mark_and_check(exchange.request.get(), &models, &mut random))
        .sum();
    assert!(added > exchanges.len(), "{added}");
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_costs_equal_an_independent_sum() {
    let (models, hasher) = (Arc::new(Models::default()), Hasher::new([0; 32]));
    let (mut priced, mut total) = (0, 0.0);
    for exchange in corpus::load().iter().filter(|exchange| exchange.status == 200) {
        let request =
            read_request(exchange.request.get().as_bytes(), &HeaderMap::new(), &models, &hasher).unwrap();
        let mut reader = ReplyReader::new(&headers(exchange), &request.model, models.clone(), hasher.clone());
        reader.feed(exchange.response_body.as_bytes());
        reader.finish();
        let (cost, expected) = (reader.bill().map(|bill| bill.cost), expected_cost(exchange));
        // A stream that was cut has output that it never stated.
        let unstated = if reader.is_complete() { 0.0 } else { 1e-4 * reader.streamed_tokens() as f64 };
        let allowed = -1e-9..unstated + 1e-9;
        let is_equal = cost
            .zip(expected)
            .map_or(cost == expected, |(cost, expected)| allowed.contains(&(cost - expected)));
        assert!(is_equal, "{} {}: {cost:?}, not {expected:?}", exchange.source, request.model.name);
        priced += usize::from(cost.is_some());
        total += cost.unwrap_or_default();
    }
    println!("{priced} replies cost ${total:.4}");
    assert!(priced > 4_000, "{priced}");
}

/// For a million tokens of input, five-minute writes, one-hour writes, reads and output. The first match counts.
const PRICES: [(&[&str], [f64; 5]); 12] = [
    (&["fable-5-2", "mythos-5-2"], [8.0, 10.0, 16.0, 0.2, 40.0]),
    (&["fable-5-1", "mythos-5-1"], [10.0, 12.5, 20.0, 0.25, 50.0]),
    (&["fable-5", "mythos-5"], [10.0, 12.5, 20.0, 1.0, 50.0]),
    (&["opus-5-5"], [4.0, 5.0, 8.0, 0.2, 20.0]),
    (&["opus-5", "opus-4-5", "opus-4-6", "opus-4-7", "opus-4-8"], [5.0, 6.25, 10.0, 0.5, 25.0]),
    (&["opus-4", "3-opus"], [15.0, 18.75, 30.0, 1.5, 75.0]),
    (&["sonnet-5-5"], [2.0, 2.5, 4.0, 0.1, 10.0]),
    (&["sonnet-5"], [2.0, 2.5, 4.0, 0.2, 10.0]),
    (&["sonnet-4", "3-7-sonnet", "3-5-sonnet"], [3.0, 3.75, 6.0, 0.3, 15.0]),
    (&["haiku-4-5"], [1.0, 1.25, 2.0, 0.1, 5.0]),
    (&["3-5-haiku"], [0.8, 1.0, 1.6, 0.08, 4.0]),
    (&["3-haiku"], [0.25, 0.3, 0.5, 0.03, 1.25]),
];

fn expected_cost(exchange: &Exchange) -> Option<f64> {
    let (mut usage, mut model) = (Map::new(), None);
    for document in exchange.documents() {
        let message = document.get("message").unwrap_or(&document);
        model = model.or(message["model"].as_str().map(String::from));
        usage.extend(
            message["usage"].as_object().cloned().into_iter().flatten().filter(|(_, value)| !value.is_null()),
        );
    }
    let usage = Some(Value::from(usage)).filter(|usage| usage["output_tokens"].is_number())?;
    let cost = |part: &Value| {
        let model = part["model"].as_str().or(model.as_deref())?;
        let (_, prices) = PRICES.iter().find(|(names, _)| names.iter().any(|name| model.contains(name)))?;
        let count = |path| part.pointer(path).and_then(Value::as_f64).unwrap_or(0.0);
        let for_hour = count("/cache_creation/ephemeral_1h_input_tokens");
        let writes = count("/cache_creation_input_tokens") - for_hour;
        let counts = [
            count("/input_tokens"),
            writes,
            for_hour,
            count("/cache_read_input_tokens"),
            count("/output_tokens"),
        ];
        Some(counts.iter().zip(prices).map(|(count, price)| count * price / 1e6).sum::<f64>())
    };
    let parts = usage["iterations"]
        .as_array()
        .filter(|parts| !parts.is_empty())
        .cloned()
        .unwrap_or(vec![usage.clone()]);
    let factor = if usage["speed"] == "fast" { 2.0 } else { 1.0 }
        * if usage["inference_geo"] == "us" { 1.1 } else { 1.0 };
    let searches = usage["server_tool_use"]["web_search_requests"].as_f64().unwrap_or(0.0);
    Some(factor * parts.iter().map(cost).sum::<Option<f64>>()? + 0.01 * searches)
}

/// The reply as recorded and as gzip, each with the chunk sizes to try.
fn forms(exchange: &Exchange) -> [(HeaderMap, Vec<u8>, Vec<usize>); 2] {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(exchange.response_body.as_bytes()).unwrap();
    let mut compressed = headers(exchange);
    compressed.insert("content-encoding", "gzip".parse().unwrap());
    [
        (headers(exchange), exchange.response_body.clone().into_bytes(), vec![1, 61, usize::MAX]),
        (compressed, encoder.finish().unwrap(), vec![97]),
    ]
}

fn headers(exchange: &Exchange) -> HeaderMap {
    exchange
        .response_headers
        .iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}

/// No recorded account has a workspace limit, so the combined family counts only where it stands alone.
fn check_head(exchange: &Exchange, hasher: &Hasher, at: &str) {
    let stated = |family: &str| {
        let limit = exchange.response_headers.get(&format!("anthropic-ratelimit-{family}-limit"));
        limit.and_then(|limit| limit.parse::<u64>().ok())
    };
    let combined = stated("tokens").filter(|_| stated("input-tokens").is_none());
    let readings = read_head(&headers(exchange), false, hasher).readings;
    let limits = [stated("requests"), stated("input-tokens"), stated("output-tokens"), combined];
    assert_eq!(readings.map(|reading| reading.limit), limits, "{at}");
    if let Reading { limit: Some(_), full_in, .. } = readings[Dimension::Requests as usize] {
        assert_eq!(full_in.is_some(), exchange.response_headers.contains_key("date"), "{at}");
    }
}

fn expected_cause(exchange: &Exchange) -> Option<Cause> {
    let says = |words| exchange.response_body.contains(words);
    match exchange.status {
        200 if says("event: error") => Some(Cause::Overloaded),
        400 if says("credit balance") => Some(Cause::SpendCap),
        429 if says("prompt bytes") => Some(Cause::Unknown),
        429 => Some(Cause::Oversize),
        503 => Some(Cause::Interrupted),
        529 => Some(Cause::Overloaded),
        _ => None,
    }
}

/// The tokens of the requested model, those of its advisor, and whether they are final.
fn expected_usage(exchange: &Exchange) -> Option<(Tokens, Vec<Tokens>, bool)> {
    let (mut usage, mut is_final) = (Map::new(), false);
    for document in exchange.documents() {
        is_final |= document["usage"].is_object();
        for stated in [&document["message"]["usage"], &document["usage"]] {
            usage.extend(stated.as_object().cloned().unwrap_or_default());
        }
    }
    let usage = (!usage.is_empty()).then_some(Value::Object(usage))?;
    let iterations = usage["iterations"].as_array().cloned().unwrap_or_else(|| vec![usage.clone()]);
    let (advisor, own): (Vec<_>, Vec<_>) =
        iterations.iter().partition(|iteration| iteration["type"] == "advisor_message");
    let sum = |iterations: &[&Value]| {
        let field = |name| iterations.iter().filter_map(|iteration| iteration[name].as_u64()).sum();
        Tokens {
            input: field("input_tokens"),
            cache_write: field("cache_creation_input_tokens"),
            cache_read: field("cache_read_input_tokens"),
            output: field("output_tokens"),
        }
    };
    Some((sum(&own), if advisor.is_empty() { Vec::new() } else { vec![sum(&advisor)] }, is_final))
}
