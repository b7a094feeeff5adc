//! `simulate`.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::*;

/// Standard output, or else standard error.
fn run(home: &Home, flags: &str) -> Result<String, String> {
    let output = home.command(&["simulate"]).args(flags.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn on_file(file: impl AsRef<[u8]>, flags: &str) -> Result<String, String> {
    let home = Home::new("");
    fs::write(home.path("input"), file).unwrap();
    run(&home, &format!("input {flags}"))
}

fn first_pool(output: Result<String, String>) -> Value {
    serde_json::from_str::<Value>(&output.unwrap()).unwrap()["pools"][0].take()
}

fn pool(file: impl AsRef<[u8]>, flags: &str) -> Value {
    first_pool(on_file(file, &format!("{flags} --json")))
}

/// 240,000 input tokens in a minute.
fn trace() -> String {
    let rows = (0..120).map(|index| format!("{},2000,50\n", f64::from(index) / 2.0));
    rows.fold("seconds,input_tokens,output_tokens\n".into(), |text, row| text + &row)
}

fn batch(ids: impl Iterator<Item = u32>) -> String {
    let system =
        [json!({ "type": "text", "text": PROMPT.repeat(300), "cache_control": { "type": "ephemeral" } })];
    let line = |id| {
        let messages = [json!({ "role": "user", "content": format!("{id} {PROMPT}") })];
        let params =
            json!({ "model": "claude-sonnet-5", "max_tokens": 4096, "system": system, "messages": messages });
        json!({ "custom_id": format!("row-{id}"), "params": params }).to_string() + "\n"
    };
    ids.map(line).collect()
}

#[track_caller]
fn assert_takes(pool: &Value, seconds: f64) {
    let taken = pool["with_paceline"]["seconds"].as_f64().unwrap();
    assert!((seconds..1.06 * seconds).contains(&taken), "{taken} s, not {seconds} s");
}

#[test]
fn each_call_costs_what_its_own_model_and_cache_writes_do() {
    let header = "seconds,model,input_tokens,output_tokens,cache_write_5m,cache_write_1h";
    let cost = |rows: &str, flags: &str| {
        let pool = pool(format!("{header}\n{rows}"), &format!("--itpm 9000000 {flags}"));
        (1e3 * pool["cost_usd"].as_f64().unwrap()).round()
    };
    assert_eq!(cost("0,claude-opus-4-5,1000,0,0,0\n1,claude-opus-4-1,1000,0,0,0", ""), 5.0 + 15.0);
    assert_eq!(cost("0,claude-opus-4-5,0,0,4000,1000", ""), 25.0 + 10.0);
    assert_eq!(cost("0,claude-opus-4-5,10000,0,0,0", "--cache-hit-rate 80%"), 10.0 + 4.0);
}

#[test]
fn a_trace_takes_as_long_as_its_binding_limit_needs() {
    // The first minute's quota is there at the start.
    let tight = pool(trace(), "--tier start --itpm 80000");
    assert_takes(&tight, 120.0);
    assert_eq!(tight["limits"], json!({ "rpm": 1_000, "itpm": 80_000, "otpm": 400_000 }));
    let (with, without) = (&tight["with_paceline"], &tight["without_paceline"]);
    assert_eq!((&with["finished"], &with["refusals"]), (&json!(120), &json!(0)));
    assert_eq!((&with["binding"], &without["binding"]), (&json!("input_tokens"), &json!("input_tokens")));
    assert!(without["finished"].as_u64() < Some(120) && without["refusals"].as_u64() > Some(0));

    assert_takes(&pool(trace(), "--itpm 80000 --nodes 3"), 120.0);
    assert_takes(&pool(trace(), "--itpm 180000 --scale 3"), 180.0);
    assert_takes(
        &pool(trace(), "--itpm 80000 --workers 1 --first-token-seconds 1.5 --tokens-per-second 50"),
        295.0,
    );
    let cached = pool(trace(), "--itpm 80000 --cache-hit-rate 75%");
    assert_takes(&cached, 60.0);
    assert_eq!(
        (&cached["input_tokens"], &cached["with_paceline"]["binding"]),
        (&json!(60_000), &Value::Null)
    );
}

#[test]
fn a_file_gives_the_same_result_however_it_was_saved() {
    for clean in [trace(), batch(0..5)] {
        let expected = on_file(&clean, "--itpm 80000").unwrap();
        let windows = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [gzip(&windows), windows.into_bytes(), utf16] {
            assert_eq!(on_file(file, "--itpm 80000").unwrap(), expected);
        }
    }
}

#[test]
fn a_batch_waits_as_long_as_it_takes_and_pays_once_for_a_cached_prefix() {
    let found = pool(batch(0..200), "--tier start --otpm 5000 --reply-tokens 250");
    assert_takes(&found, 535.0);
    assert_eq!(found["with_paceline"]["finished"], 200);
    assert_eq!(found["with_paceline"]["binding"], "output_tokens");
    assert!(found["cache_hit_rate"].as_f64() > Some(0.95));
}

#[test]
fn a_batch_far_under_the_limits_is_not_held() {
    assert_says(&on_file(batch(0..20), "--tier start").unwrap(), "No limit binds");
}

#[test]
fn the_journal_is_the_default_and_brings_its_limits() {
    let (home, api) = (Home::new(""), Api::start());
    assert_says(&run(&home, "--state-dir state").unwrap_err(), "Name a trace or a batch file");
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    gateway.exchange(&api, &call(), &[success_with_limit(600, 599)]);
    gateway.exchange(&api, &call(), &[overloaded(), success()]);
    gateway.exchange(&api, &call(), &[error(400, "invalid_request_error", "No.")]);
    gateway.stop();

    let found = first_pool(run(&home, "--state-dir state --itpm 5000 --json"));
    assert_eq!(found["limits"], json!({ "rpm": 600, "itpm": 5_000, "otpm": null }));
    assert_eq!([&found["calls"], &found["output_tokens"], &found["recorded"]["finished"]], [2, 32, 2]);
    assert_eq!(first_pool(run(&home, "state state --itpm 5000 --json")), found);
    assert_says(&run(&home, "state --since 0s").unwrap_err(), "no calls in that time");
}

#[test]
fn the_smallest_limits_stand_in_for_unknown_ones() {
    let found = pool(trace(), "--p95-wait 30s");
    assert_eq!(found["limits"], found["smallest_limits"]["limits"]);
    assert_eq!(found["smallest_limits"]["tier"], "start");
    // The 114th call is made at 56.5 s, so 228,000 tokens must be had in 86.5 s and the first filling.
    assert!((93_000..103_000).contains(&found["limits"]["itpm"].as_u64().unwrap()), "{found}");
    assert!(found["with_paceline"]["wait_seconds"]["p95"].as_f64() <= Some(30.0));
}

#[test]
fn each_pool_has_its_own_limits_and_its_name_stays_text() {
    let home = Home::new("");
    let rows = "t,input,output,model\n0,900,5,claude-opus-5\n1,2000,5,</script>\u{202e}x\n";
    fs::write(home.path("input"), rows).unwrap();
    let text = run(&home, "input --itpm 1000 --html page.html").unwrap();
    assert_says(&text, "claude-opus-5: No limit binds.");
    assert_says(&text, "1 call can never be sent");
    assert!(!text.contains('\u{202e}'));
    assert!(!run(&home, "input --tier start").unwrap().contains("script"));
    let page = fs::read_to_string(home.path("page.html")).unwrap();
    assert_says(&page, "Calls served so far");
    assert!(!page.contains("</script>\u{202e}"));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (file, flags, words) in [
        (trace(), "", "give --tier"),
        (trace(), "--tier start --model other", "no tier's limits are published for other"),
        (trace(), "--tier start --since 1h", "journals only"),
        (trace(), "--tier start --cache-hit-rate 80", "from 0% to 100%"),
        (trace() + &"60,1,1\n".repeat(2_000), "--tier start --scale 1000", "2,000,000 at most"),
        (trace() + "61,many,5", "--tier start", "cannot read input: line 122"),
        (
            batch([1, 2, 1].into_iter()),
            "--tier start",
            "line 3 of input repeats the custom_id \"row-1\" of line 1",
        ),
        (batch(0..2) + "{\"custom_id\"", "--tier start", "line 3 of input"),
    ] {
        assert_says(&on_file(file, flags).unwrap_err(), words);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_both_public_traces_are_read_as_they_are() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/traces");
    for (name, calls, minutes) in [
        ("AzureLLMInferenceTrace_code.csv.gz", 8_819, 57.2),
        ("mooncake_conversation_trace.jsonl.gz", 12_031, 58.9),
    ] {
        let found = pool(fs::read(folder.join(name)).unwrap(), "--tier build");
        assert_eq!(found["with_paceline"]["finished"], calls);
        assert_takes(&found, 60.0 * minutes);
    }
}

#[test]
fn a_mistyped_pool_is_refused() {
    let home = Home::new("[pools.\"claude-sonet-5\"]\nrequests_per_minute = 5");
    fs::write(home.path("input"), trace()).unwrap();
    assert_says(
        &run(&home, "input --tier build --config paceline.toml").unwrap_err(),
        "would apply to nothing",
    );
}

#[test]
fn a_log_with_prompts_is_a_trace_and_an_indented_list_of_requests_a_batch() {
    let usage = json!({ "inputTokens": 50_000, "outputTokens": 20 });
    let logged = json!({ "timestamp": "2026-01-01T09:00:00Z", "messages": [], "usage": usage });
    assert_says(&on_file(logged.to_string(), "--tier start").unwrap(), "50,000");
    let requests: Vec<Value> = batch(0..3).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for file in [json!(requests), json!({ "requests": requests })] {
        let indented = serde_json::to_string_pretty(&file).unwrap();
        assert_eq!(pool(indented, "--tier start"), pool(batch(0..3), "--tier start"));
    }
}

#[test]
fn half_of_a_trace_has_half_of_each_kind_of_call() {
    let rows = (0..600).map(|second| format!("{second},{},1\n", [20_000, 200][second % 2]));
    let trace = rows.fold("seconds,input,output\n".to_owned(), |text, row| text + &row);
    let seconds = pool(trace, "--itpm 100000 --scale 0.5")["with_paceline"]["seconds"].as_f64().unwrap();
    assert!((1_500.0..2_000.0).contains(&seconds), "{seconds}");
}
