//! Adding cache breakpoints to random requests, and what replies cost.

mod marked;

use fastrand::Rng;
use http::HeaderMap;
use paceline_claude::{Hasher, Models, Prices, read_bill, read_layout};
use serde_json::{Value, json};

fn text(random: &mut Rng) -> String {
    let words = ["plain ", "\"quoted\" ", "ünï}] ", "\\\n", "😀"];
    words[random.usize(..words.len())].repeat([0, 1, 30, 900][random.usize(..4)])
}

fn with_mark(mut block: Value, random: &mut Rng) -> Value {
    let marks = [json!({ "type": "ephemeral" }), json!({ "type": "ephemeral", "ttl": "1h" }), Value::Null];
    if let Some(mark) = marks.get(random.usize(..30)) {
        block["cache_control"] = mark.clone();
    }
    block
}

fn content(random: &mut Rng) -> Value {
    let block = |random: &mut Rng| {
        let plain = json!({ "type": "text", "text": text(random) });
        let block = match random.u8(..8) {
            0 => json!({ "type": "thinking", "thinking": text(random), "signature": "x" }),
            1 => json!({ "type": "tool_use", "id": "a", "name": "look", "input": { "for": text(random) } }),
            2 => json!({ "type": "tool_result", "tool_use_id": "a", "content": [with_mark(plain, random)] }),
            3 => json!({ "type": "document", "source": { "type": "text", "data": text(random) } }),
            4 => json!({ "type": "from_the_future", "text": text(random) }),
            _ => plain,
        };
        with_mark(block, random)
    };
    if random.bool() { text(random).into() } else { (0..random.usize(1..5)).map(|_| block(random)).collect() }
}

#[test]
fn a_marked_body_obeys_the_rules_and_differs_only_by_its_markers() {
    let (models, mut added) = (Models::default(), 0);
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let tool = |_| {
            with_mark(
                json!({ "name": "look", "description": text(random), "defer_loading": random.u8(..5) == 0 }),
                random,
            )
        };
        let tools: Value = (0..seed % 3).map(tool).collect();
        let role = |turn: u64| if turn.is_multiple_of(2) { "user" } else { "assistant" };
        let messages: Value =
            (0..=seed % 7).map(|turn| json!({ "role": role(turn), "content": content(random) })).collect();
        let request = json!({ "model": "claude-sonnet-4-5", "tools": tools, "system": content(random), "messages": messages });
        let request = with_mark(request, random);
        let body = if random.bool() { request.to_string() } else { format!(" {request:#}\r\n") };
        added += marked::mark_and_check(&body, &models, random);
    }
    assert!(added > 400, "{added}");
}

#[test]
fn a_body_that_is_signed_or_part_of_a_thread_is_left_alone() {
    let has_layout = |more: &str, header: &'static str| {
        let body = format!(r#"{{"model":"claude-sonnet-5","messages":[]{more}}}"#);
        let headers = HeaderMap::from_iter([(header.try_into().unwrap(), "x".try_into().unwrap())]);
        read_layout(body.as_bytes(), &headers, &Models::default(), &Hasher::new([0; 32])).unwrap().1.is_some()
    };
    assert_eq!(
        [has_layout("", "a"), has_layout("", "content-digest"), has_layout(r#","thread":{}"#, "a")],
        [true, false, false]
    );
}

#[test]
fn a_tools_parameter_may_be_called_cache_control() {
    let tool =
        json!({ "name": "set", "input_schema": { "properties": { "cache_control": { "type": "string" } } } });
    let body = json!({ "model": "claude-sonnet-5", "tools": [tool], "messages": [] }).to_string();
    let read = read_layout(body.as_bytes(), &HeaderMap::new(), &Models::default(), &Hasher::new([0; 32]));
    assert!(read.unwrap().1.is_some());
}

#[test]
fn each_kind_of_token_and_of_service_has_its_price() {
    let cost = |model: &str, more: Value, settings: &str| {
        let mut usage = json!({ "input_tokens": 100_000, "output_tokens": 100_000 });
        usage.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let models = Models::default().with_prices(&toml::from_str::<Prices>(settings).unwrap());
        let (_, bill) =
            read_bill(json!({ "model": model, "usage": usage }).to_string().as_bytes(), false, &models);
        bill.map(|bill| (bill.cost * 1e6).round() / 1e6)
    };
    let cache = json!({
        "cache_read_input_tokens": 1_000_000,
        "cache_creation_input_tokens": 3_000_000,
        "cache_creation": { "ephemeral_1h_input_tokens": 1_000_000 },
    });
    let opus = "claude-opus-5-5-20260922";
    for (model, more, settings, expected) in [
        (opus, json!({}), "", Some(2.4)),
        (opus, cache, "", Some(20.6)),
        (opus, json!({ "speed": "fast", "inference_geo": "us" }), "", Some(5.28)),
        (
            opus,
            json!({ "service_tier": "batch", "server_tool_use": { "web_search_requests": 3 } }),
            "",
            Some(1.23),
        ),
        (opus, json!({}), "discount = 0.25\nmodels.claude-opus-5-5.output = 10", Some(1.05)),
        ("claude-haiku-5-5", json!({}), "", Some(0.06)),
        ("claude-haiku-5-5", json!({ "input_tokens": 200_000 }), "", Some(0.35)),
        ("claude-sonnet-5", json!({ "speed": "fast" }), "", None),
        ("claude-next", json!({}), "models.claude-next.input = 1", None),
        ("claude-next", json!({}), "models.claude-next = { input = 1, output = 2 }", Some(0.3)),
    ] {
        assert_eq!(cost(model, more.clone(), settings), expected, "{model} {more} {settings}");
    }
    assert!(
        ["discount = 20", "batches = -1", "models.a.inputs = 1"]
            .iter()
            .all(|bad| toml::from_str::<Prices>(bad).is_err())
    );
}
