use std::{collections::BTreeMap, io::Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::ZlibEncoder};
use paceline_claude::{ModelFacts, Models, read_request};
use paceline_core::Content;
use serde_json::{Value, json};

use crate::{MODELS, ask, gzip, hasher, headers, read, read_bytes, with};

fn tokens(request: &Value) -> f64 {
    read(request).prompt.size.total()
}

fn media_tokens(request: &Value) -> f32 {
    read(request).prompt.size.0[Content::Media as usize]
}

fn inline(kind: &str, bytes: &[u8]) -> Value {
    json!({"type": kind, "source": {"type": "base64", "data": STANDARD.encode(bytes)}})
}

fn png(width: u32, height: u32, padding: usize) -> Value {
    let head = [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], &width.to_be_bytes(), &height.to_be_bytes()].concat();
    inline("image", &[head, vec![0x5a; padding]].concat())
}

fn object_stream(objects: &[u8]) -> Vec<u8> {
    let mut encoder =
        ZlibEncoder::new(b"<</Type/ObjStm/Filter/FlateDecode>>stream\r\n".to_vec(), Compression::fast());
    encoder.write_all(objects).unwrap();
    [encoder.finish().unwrap(), b"\nendstream".repeat(40)].concat()
}

#[test]
fn models_fall_into_pools_by_exact_name() {
    for (name, pool) in [
        ("claude-opus-4-5-20251101", "claude-opus-4"),
        ("claude-opus-4-8[1m]", "claude-opus-4"),
        ("claude-sonnet-4-0", "claude-sonnet-4"),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku"),
        ("claude-fable-5-1", "claude-fable-5"),
        ("claude-opus-5-6", "claude-opus-5-6"),
        ("new\nmodel\u{1b}", "newmodel"),
    ] {
        assert_eq!(&*read(&with(ask("Hi"), "model", name)).model.pool, pool);
    }
    assert_eq!(MODELS.model(&"x".repeat(9000), false).pool.len(), 80);
    let fast = read(&with(ask("Hi"), "speed", "fast")).model;
    assert_eq!((&*fast.pool, fast.fast), ("claude-sonnet-4/fast", true));
    assert_eq!(&*MODELS.model("claude-opus-4-6", true).pool, "claude-opus-4");
}

#[test]
fn configuration_changes_only_the_facts_that_it_states() {
    let facts = |text| toml::from_str::<BTreeMap<String, ModelFacts>>(text);
    let models = Models::new(
        facts("claude-haiku-4-5.cache_reads_count = true\nclaude-x.pool = 'claude-opus-5'").unwrap(),
    );
    let haiku = models.model("claude-haiku-4-5-20251001", false);
    assert_eq!((haiku.cache_reads_count, haiku.cache_minimum), (true, 4096));
    let (mut added, pool) = (models.model("claude-x", false), models.model("claude-opus-5", false));
    added.name = pool.name.clone();
    assert_eq!(added, pool);
    assert!(facts("claude-x.pol = 'typo'").is_err());
}

#[test]
fn long_text_of_any_kind_gets_a_plausible_price() {
    for (text, per_character) in [
        ("The committee will meet again on Thursday, when the revised budget is ready. ", 0.18..0.28),
        ("    if let Some(row) = rows.get(index + 1) {\n        total += row.len();\n    }\n", 0.25..0.45),
        ("会議は木曜日に再開されます。", 0.9..1.2),
        ("Комитет снова соберётся в четверг. ", 0.3..0.5),
        ("a", 0.01..0.15),
        (" ", 0.01..0.15),
        ("─", 0.01..0.15),
    ] {
        let text = text.repeat(2000);
        let found = tokens(&ask(&*text)) / text.chars().count() as f64;
        assert!(per_character.contains(&found), "{found} for {text:.20}");
    }
}

#[test]
fn the_newer_tokenizer_counts_more_and_is_assumed_for_unknown_models() {
    let request = ask("Plain words in an ordinary sentence. ".repeat(100));
    let ratio = tokens(&with(request.clone(), "model", "claude-next")) / tokens(&request);
    assert!((1.2..1.5).contains(&ratio), "{ratio}");
}

#[test]
fn images_cost_their_pixels_wherever_they_stand() {
    let image = png(1000, 1000, 1_900_000);
    for block in [json!({"type": "tool_result", "content": [image]}), image] {
        let prompt = read(&ask([block])).prompt;
        assert!((1296.0..1340.0).contains(&prompt.size.total()) && prompt.overcharged, "{:?}", prompt.size);
    }
    let screen = ask([png(1920, 1080, 0)]);
    assert_eq!(
        (media_tokens(&screen), media_tokens(&with(screen, "model", "claude-opus-5"))),
        (1568.0, 2691.0)
    );
    assert_eq!(media_tokens(&ask([png(u32::MAX, 1, 0)])), 56.0);
    assert_eq!(media_tokens(&ask([inline("image", b"not an image")])), 1568.0);

    let metadata = [&b"\xff\xe1\xea\x62"[..], &[0; 60_000]].concat();
    let jpeg = [&b"\xff\xd8"[..], &metadata, b"\xff\xc0\0\x11\x08\0\x38\0\x54\x03"].concat();
    assert_eq!(media_tokens(&ask([inline("image", &jpeg)])), 6.0);
}

#[test]
fn pdfs_cost_their_pages_or_else_a_default() {
    let pages = |pdf: &[u8]| media_tokens(&ask([inline("document", pdf)])) / 2300.0;
    let objects = b"<</Type /Pages/Count 3>> <</Type /Page>> <</Type/Page/Parent 1 0 R>> <</Type\n/Page >>";
    assert_eq!(pages(objects), 3.0);
    assert_eq!(pages(&[object_stream(objects), object_stream(objects)].concat()), 6.0);
    assert_eq!(pages(b"not a PDF"), 1.0);
    assert_eq!(pages(&object_stream(&[&objects[..], &vec![b' '; 8 << 20]].concat())), 1.0);
}

#[test]
fn opaque_data_is_never_text() {
    let opaque = "QUJD".repeat(50_000);
    for block in [
        json!({"type": "web_search_tool_result", "content": [{"type": "web_search_result", "encrypted_content": opaque}]}),
        json!({"type": "audio", "source": {"type": "base64", "data": opaque}}),
    ] {
        assert!(tokens(&ask([block.clone()])) < 1000.0, "{}", block["type"]);
    }
}

#[test]
fn earlier_thinking_counts_only_where_the_model_keeps_it() {
    let is_counted = |model, next: Value| {
        let thought =
            json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm. ".repeat(500)}]});
        tokens(&json!({"model": model, "messages": [thought, {"role": "user", "content": next}]})) > 500.0
    };
    assert!(is_counted("claude-sonnet-4-6", "Go on".into()));
    assert!(!is_counted("claude-haiku-4-5", "Go on".into()));
    assert!(is_counted("claude-haiku-4-5", json!([{"type": "tool_result", "content": "4"}])));
}

#[test]
fn thinking_is_priced_from_its_signature_where_its_text_is_left_out() {
    let priced = |text: String| {
        let block = json!({"type": "thinking", "thinking": text, "signature": "A".repeat(8_000)});
        tokens(&json!({"model": "claude-sonnet-5", "messages": [{"role": "assistant", "content": [block]}]}))
    };
    // A recorded signature of this length held 2,474 tokens.
    for sentences in [0, 50, 250] {
        let tokens = priced("Let me think it through. ".repeat(sentences));
        assert!((1_700.0..2_700.0).contains(&tokens), "{sentences}: {tokens}");
    }
    let redacted = json!({"type": "redacted_thinking", "data": "A".repeat(8_000)});
    assert!((1_300.0..2_700.0).contains(&tokens(&ask([redacted]))));
}

#[test]
fn tool_results_that_the_api_will_clear_are_not_priced() {
    let result =
        json!({"role": "user", "content": [{"type": "tool_result", "content": "word ".repeat(2_000)}]});
    let request = json!({"model": "claude-sonnet-5", "messages": vec![result; 10]});
    let share_priced = |trigger: u64| {
        let trigger = json!({"type": "input_tokens", "value": trigger});
        let edit = json!({"type": "clear_tool_uses_20250919", "trigger": trigger, "keep": {"value": 2}});
        tokens(&with(request.clone(), "context_management", json!({"edits": [edit]}))) / tokens(&request)
    };
    assert!((0.19..0.23).contains(&share_priced(5_000)), "{}", share_priced(5_000));
    assert_eq!(share_priced(500_000), 1.0);
}

#[test]
fn tools_bring_a_preamble_and_deferred_ones_wait_for_a_reference() {
    let tool = |deferred| json!([{"name": "big", "description": "Does much. ".repeat(1000), "defer_loading": deferred}]);
    let deferred = with(ask("Hi"), "tools", tool(true));
    assert_eq!((tokens(&deferred) - tokens(&ask("Hi"))).round(), 497.0);
    assert_eq!(
        (tokens(&with(deferred.clone(), "tool_choice", json!({"type": "any"}))) - tokens(&deferred)).round(),
        92.0
    );
    let found =
        ask(json!([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "big"}]}]));
    assert!(tokens(&with(found, "tools", tool(true))) > 3000.0);
    assert!(read(&with(ask("Hi"), "tools", tool(false))).prompt.size.0[Content::Tools as usize] > 3000.0);
}

#[test]
fn what_the_body_does_not_show_gets_a_prior() {
    for request in [
        with(ask("Hi"), "tools", json!([{"type": "web_search_20250305", "name": "web_search"}])),
        ask(json!([{"type": "document", "source": {"type": "file", "file_id": "file_1"}}])),
        ask(json!([{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}])),
    ] {
        let read = read(&request);
        assert!(read.prompt.hidden_tokens > 1000.0 && read.prompt.overcharged, "{request}");
        assert_ne!(read.kind, crate::read(&ask("Hi")).kind);
    }
    let bash = read(&with(ask("Hi"), "tools", json!([{"type": "bash_20250124", "name": "bash"}]))).prompt;
    assert_eq!((bash.hidden_tokens, bash.overcharged), (0.0, false));
}

#[test]
fn only_an_object_with_a_model_is_a_request() {
    for body in [
        "",
        "[]",
        "{}",
        r#"{"model": 4}"#,
        r#"{"model": "m""#,
        r#"{"model": "m"} x"#,
        r#"{"model": "m", "a": [1,]}"#,
    ] {
        assert_eq!(read_bytes(body), None, "{body}");
    }
    let request = read(&with(ask("Hi"), "stream", true));
    assert_eq!((request.max_tokens, request.streamed), (Some(64), true));
}

#[test]
fn odd_json_still_has_its_text_counted() {
    let text = "word ".repeat(1000);
    let deep = format!("{}\"{text}\"{}", "[".repeat(100_000), "]".repeat(100_000));
    let many = format!("[{}\"{text}\"]", "0,".repeat(1_100_000));
    for (rest, most) in [
        (format!(r#""messages": [{{"content": "\ud83d {text}\udc00"}}], "max_tokens": 1e999"#), 1100.0),
        (format!(r#""messages": "lost", "messages": "{text}", "system": 7, "stream": "yes""#), 1100.0),
        (
            format!(r#""messages": [{{"content": [{{"type": "new", "body": {{"lines": ["{text}"]}}}}]}}]"#),
            1100.0,
        ),
        (format!(r#""messages": [{{"content": {deep}}}]"#), 20_000.0),
        (format!(r#""messages": {many}"#), 4e6),
    ] {
        let found =
            read_bytes(format!(r#"{{"model": "claude-haiku-4-5", {rest}}}"#)).unwrap().prompt.size.total();
        assert!((900.0..most).contains(&found), "{found} for {rest:.60}");
    }
}

#[test]
fn a_compressed_body_is_decoded_up_to_the_size_limit() {
    let read_as = |encoding, body: &[u8]| {
        read_request(body, &headers(&format!("content-encoding: {encoding}")), &MODELS, &hasher())
    };
    let body = gzip(ask("Hi").to_string().as_bytes());
    assert_eq!(read_as("gzip", &body), Some(read(&ask("Hi"))));
    assert_eq!(read_as("br", &body), None);
    let padded = |mebibytes| [body.clone(), gzip(&vec![b' '; 1 << 20]).repeat(mebibytes)].concat();
    assert!(read_as("gzip", &padded(1)).is_some());
    assert_eq!(read_as("gzip", &padded(128)), None);
}
