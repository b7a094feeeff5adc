//! `estimate`.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
};

use paceline_claude::{Hasher, Models, read_request};
use serde_json::{Value, json};

use crate::support::*;

fn body(model: &str) -> Value {
    let system = PROMPT.repeat(300);
    let tools = [json!({ "type": "web_search_20250305", "name": "web_search" })];
    json!({ "model": model, "system": system, "tools": tools, "messages": [{ "role": "user", "content": "Où ?" }] })
}

fn line(id: &str, model: &str) -> String {
    json!({ "custom_id": id, "params": body(model) }).to_string() + "\n"
}

fn tokens(model: &str) -> u64 {
    let (body, hasher) = (body(model).to_string(), Hasher::new([0; 32]));
    let prompt =
        read_request(body.as_bytes(), &Default::default(), &Models::default(), &hasher).unwrap().prompt;
    (prompt.size.total() + prompt.hidden_tokens).round() as u64
}

/// The exit code, standard output and standard error.
fn estimate(settings: &str, file: impl AsRef<[u8]>, flags: &[&str]) -> (i32, String, String) {
    let home = Home::new(settings);
    fs::write(home.path("batch"), file).unwrap();
    let output =
        home.command(&["estimate", "batch", "--config", "paceline.toml"]).args(flags).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// At so many dollars for a million tokens.
fn result(id: impl Into<Value>, input_tokens: u64, price: Option<f64>) -> String {
    let cost = price.map(|price| price * 1e-6 * input_tokens as f64);
    let result = json!({ "custom_id": id.into(), "input_tokens": input_tokens, "input_cost_usd": cost, "most_cost_usd": cost });
    result.to_string() + "\n"
}

#[test]
fn each_request_gets_its_whole_prompt_however_the_file_was_saved() {
    let [a, b] = [line("a", "claude-opus-5"), line("b", "claude-opus-5")];
    let expected =
        result("a", tokens("claude-opus-5"), Some(5.0)) + &result("b", tokens("claude-opus-5"), Some(5.0));
    let plain = format!("{a}{b}");
    for file in [
        plain.clone().into_bytes(),
        plain.trim_end().into(),
        format!("\u{feff}{a}\u{feff}{b}").replace('\n', "\r\n").into(),
        format!("\n{a} \t\r\n\n{b}\n").into(),
        [gzip(&a), gzip(&b)].concat(),
    ] {
        assert_eq!(estimate("", file, &["--json"]), (0, expected.clone(), String::new()));
    }
}

#[test]
fn totals_are_given_for_each_model_and_overall() {
    let file =
        line("a", "claude-opus-5") + &line("b", "claude-haiku-4-5") + &body("claude-opus-5").to_string();
    let (opus, haiku) = (2 * tokens("claude-opus-5"), tokens("claude-haiku-4-5"));
    assert_eq!(
        estimate("", file, &[]).1.split_whitespace().collect::<Vec<_>>().join(" "),
        format!(
            "Model Requests Input tokens Input cost With longest replies claude-haiku-4-5 1 {haiku} $0.014 $0.014 \
             claude-opus-5 2 {opus} $0.14 $0.14 Total 3 {} $0.16 $0.16",
            opus + haiku
        )
    );
}

#[test]
fn a_breakpoint_is_priced_as_a_write_and_then_as_reads() {
    let costs = |cache_control: Value| {
        let messages = [json!({ "role": "user", "content": PROMPT.repeat(3_000) })];
        let body = json!({ "model": "claude-opus-5", "cache_control": cache_control, "messages": messages });
        let (_, output, _) = estimate("", format!("{body}\n{body}"), &["--json"]);
        let of_input_price = |line: &str| {
            let line: Value = line.parse().unwrap();
            let [cost, tokens] = ["input_cost_usd", "input_tokens"].map(|name| line[name].as_f64().unwrap());
            (100.0 * cost / (5e-6 * tokens)).round()
        };
        Vec::from_iter(output.lines().map(of_input_price))
    };
    assert_eq!(costs(Value::Null), [100.0, 100.0]);
    assert_eq!(costs(json!({ "type": "ephemeral" })), [125.0, 10.0]);
    assert_eq!(costs(json!({ "type": "ephemeral", "ttl": "1h" })), [200.0, 10.0]);
}

#[test]
fn the_configured_model_table_applies() {
    let (_, output, _) = estimate("[models.new]\ntool_preamble = 1286", body("new").to_string(), &["--json"]);
    assert_eq!(output, result(Value::Null, tokens("new") + 1000, None));
}

#[test]
fn a_line_that_cannot_be_read_is_named() {
    let good = line("a", "m");
    for (bad, why) in [
        (&good.as_bytes()[..40], "EOF while parsing"),
        (b"[1]", "not a JSON object"),
        (br#"{"custom_id":"a","params":"text"}"#, "in its params"),
        (br#"{"custom_id":"a","params":{"messages":[]}}"#, "it needs \"model\""),
        (br#"{"model":"m","prompt":"Hi"}"#, "and \"messages\""),
        (b"{\"model\":\"caf\xe9\"}", "not UTF-8"),
    ] {
        let (code, totals, complaint) = estimate("", [good.as_bytes(), b"\n", bad].concat(), &[]);
        assert_eq!((code, &*totals), (1, ""));
        assert_says(&complaint, "cannot read line 3 of batch");
        assert_says(&complaint, why);
    }
    let whole = gzip(&good);
    assert_eq!(estimate("", &whole[..whole.len() - 4], &[]).0, 1);
}

#[test]
fn an_empty_file_does_not_pass_in_silence() {
    assert_eq!(
        estimate("", "\n", &["--json"]),
        (0, String::new(), "paceline: batch holds no requests\n".into())
    );
}

#[test]
fn an_endless_line_is_refused_at_the_limit() {
    let (status, complaint) = Process::start(&mut Home::new("").command(&["estimate", "/dev/zero"])).finish();
    assert_eq!(status.code(), Some(1));
    assert_says(&complaint, "line 1 of /dev/zero: it is over 128 MB");
}

#[test]
fn standard_input_is_answered_line_by_line_until_nobody_reads() {
    let home = Home::new("");
    let mut process = Process::start(&mut home.command(&["estimate", "-", "--json"]));
    let mut input = process.child.stdin.take().unwrap();
    input.write_all(line("a", "m").as_bytes()).unwrap();
    let first = BufReader::new(process.child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(first + "\n", result("a", tokens("m"), None));
    input.write_all(line("b", "m").as_bytes()).unwrap();
    drop(input);
    let (status, complaint) = process.finish();
    assert_eq!((status.code(), &*complaint), (Some(0), ""));
}

#[test]
fn names_in_the_file_cannot_steer_the_terminal() {
    let name = "\u{1b}[2J\u{9b}2J\u{202e}\r\u{7f}";
    let [table, json] = [&[][..], &["--json"]].map(|flags| estimate("", line(name, name), flags).1);
    assert_says(&table, r"\u001b[2J\u009b2J\u202e");
    assert!(!(table + &json).contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r', '\u{7f}']));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["custom_id"], name);
}
