use std::io::Write;

use flate2::{
    Compression,
    write::{DeflateEncoder, GzEncoder, ZlibEncoder},
};
use paceline_claude::{Opening, ReplyReader};
use paceline_core::{Cause, Tokens, Usage};
use serde_json::{Value, json};

use crate::{MODELS, hasher, headers};

pub const STREAM: &str = "content-type: text/event-stream; charset=utf-8\n";
pub const JSON: &str = "content-type: application/json\n";

pub fn reader(lines: &str) -> ReplyReader {
    ReplyReader::new(&headers(lines), &MODELS.model("claude-sonnet-5", false), MODELS.clone(), hasher())
}

fn fed(lines: &str, body: impl AsRef<[u8]>) -> ReplyReader {
    let mut reader = reader(lines);
    reader.feed(body.as_ref());
    reader
}

fn event(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap())
}

fn start() -> String {
    let usage = json!({"input_tokens": 9, "cache_read_input_tokens": 1, "output_tokens": 2});
    event(json!({"type": "message_start", "message": {"id": "msg_1", "usage": usage}}))
}

fn delta(delta: Value) -> String {
    event(json!({"type": "content_block_delta", "index": 0, "delta": delta}))
}

fn end() -> String {
    let usage = json!({"input_tokens": 9, "cache_read_input_tokens": null, "output_tokens": 16});
    event(json!({"type": "message_delta", "usage": usage}))
}

fn error(kind: &str) -> String {
    event(json!({"type": "error", "error": {"type": kind, "message": "No."}}))
}

pub fn whole_stream() -> String {
    start() + &delta(json!({"type": "text_delta", "text": "Say \"こんにちは\"\n"})) + &end()
}

fn final_usage() -> Option<Usage> {
    let tokens = Tokens { input: 9, cache_write: 0, cache_read: 1, output: 16 };
    Some(Usage { tokens, elsewhere: Vec::new(), reply: Some(hasher().digest(b"msg_1")), last_turn: None })
}

#[test]
fn stream_usage_is_cumulative_and_nulls_change_nothing() {
    let mut reader = fed(STREAM, start());
    assert_eq!((reader.usage().unwrap().tokens.output, reader.is_complete()), (2, false));
    reader.feed(end().trim_end().as_bytes());
    reader.finish();
    assert_eq!((reader.usage(), reader.is_complete()), (final_usage(), true));
}

#[test]
fn an_error_fails_the_opening_only_before_anything_else() {
    for sign_of_life in [": keep-alive\n\n".to_owned(), event(json!({"type": "ping"}))] {
        assert_eq!(fed(STREAM, sign_of_life + &error("overloaded_error")).opening(), Opening::Began);
    }
    let mut reader = fed(STREAM, "\n");
    assert_eq!(reader.opening(), Opening::Pending);
    reader.feed(error("overloaded_error").as_bytes());
    assert_eq!((reader.opening(), reader.failure()), (Opening::Failed(Cause::Overloaded.into()), None));

    let reader = fed(STREAM, start() + &delta(json!({"text": "Hi"})) + &error("overloaded_error"));
    assert_eq!(
        (reader.opening(), reader.failure(), reader.is_complete()),
        (Opening::Began, Some(Cause::Overloaded), false)
    );
}

#[test]
fn a_first_error_is_retryable_only_if_the_call_did_not_run_and_could() {
    for (kind, cause) in [
        ("api_error", Cause::ServerError),
        ("rate_limit_error", Cause::Unknown),
        ("billing_error", Cause::SpendCap),
        ("permission_error", Cause::NotEntitled),
        ("timeout_error", Cause::Interrupted),
        ("invalid_request_error", Cause::Interrupted),
        ("an_error_of_the_future", Cause::Interrupted),
    ] {
        assert!(
            matches!(fed(STREAM, error(kind)).opening(), Opening::Failed(refusal) if refusal.cause == cause),
            "{kind}"
        );
    }
}

#[test]
fn iterations_are_summed_by_pool() {
    let iteration = |kind, model: Value, input| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": 5});
    let iterations = [
        iteration("compaction", Value::Null, 1000),
        iteration("advisor_message", "claude-opus-4-8".into(), 300),
        iteration("fallback_message", "claude-opus-4-7".into(), 400),
        iteration("message", "claude-sonnet-5".into(), 20),
    ];
    let reply = json!({"usage": {"input_tokens": 20, "output_tokens": 5, "iterations": iterations}});
    let usage = fed(JSON, reply.to_string()).usage().unwrap();
    let tokens = |input| Tokens { input, output: 10, ..Tokens::default() };
    assert_eq!(usage.last_turn.map(|turn| turn.input), Some(20));
    assert_eq!((usage.tokens, usage.elsewhere), (tokens(1020), vec![("claude-opus-4".into(), tokens(700))]));
}

#[test]
fn streamed_tokens_count_generated_text_alone() {
    let tokens = |payload| fed(STREAM, delta(payload).repeat(10)).streamed_tokens();
    assert_eq!(tokens(json!({"type": "text_delta", "text": "12345678"})), 20);
    assert_eq!(tokens(json!({"type": "thinking_delta", "thinking": "日本語"})), 30);
    assert_eq!(tokens(json!({"type": "input_json_delta", "partial_json": "{\"a\""})), 10);
    assert_eq!(tokens(json!({"type": "signature_delta", "signature": "A".repeat(4000)})), 0);
}

#[test]
fn a_compressed_stream_is_read_as_it_arrives() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(start().as_bytes()).and_then(|()| encoder.flush()).unwrap();
    assert_eq!(fed(&format!("{STREAM}content-encoding: gzip"), encoder.get_ref()).opening(), Opening::Began);
}

#[test]
fn deflate_is_read_with_or_without_its_zlib_header() {
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
    let mut bare = DeflateEncoder::new(Vec::new(), Compression::default());
    zlib.write_all(whole_stream().as_bytes()).and(bare.write_all(whole_stream().as_bytes())).unwrap();
    for body in [zlib.finish().unwrap(), bare.finish().unwrap()] {
        assert_eq!(fed(&format!("{STREAM}content-encoding: deflate"), body).usage(), final_usage());
    }
}

#[test]
fn an_unreadable_reply_is_not_held_back() {
    for encoding in ["br", "gzip"] {
        let reader = fed(&format!("{STREAM}content-encoding: {encoding}"), whole_stream());
        assert_eq!((reader.opening(), reader.usage()), (Opening::Began, None), "{encoding}");
    }
}

#[test]
fn usage_is_still_read_after_more_than_is_kept() {
    let mut stream = fed(STREAM, "data: ".to_owned() + &"x".repeat(2 << 20));
    assert_eq!(stream.opening(), Opening::Began);
    stream.feed(format!("\n\n{}", whole_stream()).as_bytes());
    assert_eq!(stream.usage(), final_usage());

    let content = json!([{"text": "\"]} \\".repeat(200_000), "input": {"usage": {"input_tokens": 1}}}]);
    let usage = json!({"input_tokens": 9, "cache_read_input_tokens": 1, "output_tokens": 16});
    let whole = fed(JSON, json!({"content": content, "id": "msg_1", "usage": usage}).to_string());
    assert_eq!((whole.usage(), whole.is_complete()), (final_usage(), true));
}

#[test]
fn a_stream_that_is_not_whole_is_billed_for_the_output_that_it_showed() {
    let cost = |body: String| fed("", body).bill().unwrap().cost;
    let text = delta(json!({"type": "text_delta", "text": "word".repeat(1_002)}));
    // The list price is $10 for a million tokens.
    assert!((cost(start() + &text + &error("overloaded_error")) - cost(start()) - 0.01).abs() < 1e-9);
    assert_eq!(cost(start() + &text + &end()), cost(start() + &end()));
}

#[test]
fn a_refusal_before_any_output_is_free_unless_its_category_is_billed() {
    for (category, output, is_free) in [
        (json!("cyber"), 0, true),
        (json!(null), 0, true),
        (json!("bio"), 0, false),
        (json!("cyber"), 7, false),
    ] {
        let stop = json!({"type": "refusal", "category": category});
        let usage = json!({"input_tokens": 900, "output_tokens": output});
        let whole = fed(JSON, json!({"stop_details": stop, "usage": usage}).to_string());
        let last = event(json!({"type": "message_delta", "delta": {"stop_details": stop}, "usage": usage}));
        for reader in [whole, fed("", start() + &last)] {
            assert_eq!(reader.bill().unwrap().cost == 0.0, is_free, "{category} {output}");
        }
    }
}

#[test]
fn a_fallbacks_speed_says_nothing_of_the_model_that_was_asked() {
    for (kind, ran_fast) in [("message", Some(false)), ("fallback_message", None)] {
        let iterations = json!([{"type": kind, "output_tokens": 5}]);
        let usage = json!({"output_tokens": 5, "speed": "standard", "iterations": iterations});
        assert_eq!(fed(JSON, json!({"usage": usage}).to_string()).ran_fast(), ran_fast);
    }
}
