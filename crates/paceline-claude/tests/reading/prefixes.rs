use std::time::Duration;

use paceline_core::{Digest, Prefix};
use serde_json::{Value, json};

use crate::{ask, hasher, read, with};

fn prefixes(request: &Value) -> Vec<Prefix> {
    read(request).prompt.prefixes
}

fn digests(request: &Value) -> Vec<Digest> {
    prefixes(request).iter().map(|prefix| prefix.digest).collect()
}

fn text(text: impl ToString) -> Value {
    json!({"type": "text", "text": text.to_string()})
}

fn marked(block: Value) -> Value {
    with(block, "cache_control", json!({"type": "ephemeral"}))
}

/// One position each of tools, system and messages.
fn three_levels() -> Value {
    with(with(ask("Hi"), "system", "Be brief."), "tools", json!([{"name": "add"}]))
}

#[test]
fn a_change_voids_its_level_and_those_after_it() {
    let cited = json!({"type": "document", "citations": {"enabled": true}});
    let later = |block| json!([{"role": "user", "content": [text("Hi"), block]}]);
    for (key, value, levels_kept) in [
        ("model", json!("claude-sonnet-4-5"), 0),
        ("tools", json!([{"name": "subtract"}]), 0),
        ("tools", json!([{"name": "add"}, {"type": "web_search_20250305"}]), 1),
        ("speed", json!("fast"), 1),
        ("system", json!("Be long."), 1),
        ("messages", later(cited), 1),
        ("messages", later(json!({"type": "image"})), 2),
        ("tool_choice", json!({"type": "any"}), 2),
        ("thinking", json!({"type": "adaptive"}), 2),
        ("output_config", json!({"effort": "low"}), 2),
        ("messages", json!([{"role": "assistant", "content": "Hi"}]), 2),
        ("messages", later(text("More")), 3),
        ("max_tokens", json!(9), 3),
        ("tools", json!([marked(json!({"name": "add"})), {"name": "later", "defer_loading": true}]), 3),
        ("system", json!([text("x-anthropic-billing-header: cch=1f2e3;"), marked(text("Be brief."))]), 3),
    ] {
        let changed = digests(&with(three_levels(), key, value.clone()));
        let kept = digests(&three_levels()).iter().zip(&changed).take_while(|(a, b)| a == b).count();
        assert_eq!(kept, levels_kept, "{key}: {value}");
    }
}

#[test]
fn cache_control_is_left_out_only_where_the_api_reads_it() {
    let result = |content: Value| ask(json!([{"type": "tool_result", "content": content}]));
    let nested = result(json!([marked(text("4"))]));
    assert_eq!(digests(&result("4".into())), digests(&nested));
    assert!(prefixes(&nested)[0].breakpoint.is_some());
    let call = |input: Value| ask(json!([{"type": "tool_use", "input": input}]));
    assert_ne!(digests(&call(json!({}))), digests(&call(marked(json!({})))));
}

#[test]
fn only_look_back_positions_and_the_last_twenty_are_kept() {
    let mut blocks: Vec<_> = (0..100).map(text).collect();
    blocks[49]["cache_control"] = json!({"type": "ephemeral", "ttl": "1h"});
    let prompt = read(&ask(blocks.clone())).prompt;
    let in_lookback: Vec<_> = prompt.prefixes.iter().map(|prefix| prefix.in_lookback).collect();
    assert_eq!(in_lookback, [[true; 20], [false; 20]].concat());
    assert_eq!(prompt.prefixes[19].breakpoint, Some(Duration::from_secs(3600)));
    assert_eq!(prompt.prefixes[39].size, prompt.size);

    let shorter = prefixes(&ask(&blocks[..31])).pop().unwrap();
    assert_eq!((shorter.digest, shorter.size), (prompt.prefixes[0].digest, prompt.prefixes[0].size));
}

#[test]
fn a_run_of_tool_calls_or_results_is_one_position() {
    let run = |kind| (0..30).map(move |id| json!({"type": kind, "id": id}));
    let blocks: Vec<_> = [text("Go")].into_iter().chain(run("tool_use")).chain(run("tool_result")).collect();
    let found = prefixes(&with(ask(blocks), "cache_control", json!({"type": "ephemeral"})));
    assert_eq!(found.len(), 3);
    assert!(found[0].in_lookback && found[0].digest == digests(&ask("Go"))[0]);
}

#[test]
fn automatic_caching_marks_the_last_block_that_can_be_cached() {
    let request = marked(ask(json!([text("Hi"), {"type": "thinking", "thinking": "Hmm"}, text("")])));
    let breakpoints: Vec<_> = prefixes(&request).iter().map(|prefix| prefix.breakpoint).collect();
    assert_eq!(breakpoints, [Some(Duration::from_secs(300)), None, None]);
}

#[test]
fn a_thread_names_the_reply_that_it_continues() {
    let thread = |id| with(ask("Go on"), "thread", json!({"type": "continue", "previous_message_id": id}));
    assert_eq!(read(&thread("msg_1")).prompt.continues, Some(hasher().digest(b"msg_1")));
    assert_ne!(digests(&thread("msg_1")), digests(&thread("msg_2")));
    assert_eq!(read(&thread("msg_1")).kind, read(&thread("msg_2")).kind);
}

#[test]
fn calls_are_alike_whatever_the_user_says() {
    let kind = |key, value| read(&with(three_levels(), key, value)).kind;
    let usual = read(&three_levels()).kind;
    assert_eq!(kind("messages", json!([{"role": "user", "content": "Something else"}])), usual);
    assert_eq!(kind("system", json!("It is 9:59.")), kind("system", json!("It is 10:00.")));
    for (key, value) in [
        ("model", json!("claude-opus-5")),
        ("system", json!("Write essays.")),
        ("tools", json!([])),
        ("thinking", json!({"type": "adaptive"})),
        ("max_tokens", json!(4096)),
    ] {
        assert_ne!(kind(key, value), usual, "{key}");
    }
}
