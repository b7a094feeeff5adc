//! `explain`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    path::Path,
    process::Stdio,
};

use flate2::read::MultiGzDecoder;
use serde_json::{Value, json};

use crate::support::*;

const INPUT_LIMIT: &str = "This request would exceed your organization's rate limit of 30,000 input tokens per \
                           minute (org: ORG-SECRET, model: claude-sonnet-5).";

fn explain(input: impl AsRef<[u8]>, flags: &[&str]) -> String {
    let home = Home::new("");
    fs::write(home.path("log"), input).unwrap();
    let output = home.command(&["explain", "log"]).args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn findings(input: impl AsRef<[u8]>) -> Vec<Value> {
    explain(input, &["--json"]).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// An ordinary error's is empty.
fn causes(input: impl AsRef<[u8]>) -> Vec<String> {
    findings(input).iter().map(|finding| finding["cause"].as_str().unwrap_or_default().into()).collect()
}

fn body(kind: &str, message: &str) -> String {
    format!(
        r#"{{"type":"error","error":{{"type":"{kind}","message":{}}},"request_id":"req_TEST"}}"#,
        json!(message)
    )
}

fn limited(message: &str) -> String {
    body("rate_limit_error", message)
}

fn forms_with_headers(status: u64, headers: &[(&str, &str)], body: &str) -> Vec<String> {
    let list = |form: fn(&str, &str) -> String| {
        headers.iter().map(|(name, value)| form(name, value)).collect::<String>()
    };
    let plain = list(|name, value| format!("{name}: {value}\r\n"));
    let verbose = list(|name, value| format!("< {}: {value}\r\n", name.to_uppercase()));
    let dump = list(|name, value| format!("    '{name}': '{value}',\n"));
    let curl = format!("HTTP/2 {status} \r\n{plain}\r\n{body}\n");
    let mut forms = vec![
        format!("HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n{curl}"),
        format!(
            "> POST /v1/messages HTTP/1.1\n}} [5 bytes data]\n< HTTP/1.1 {status} X\n{verbose}<\n{{ [9 bytes data]\n* Connection #0 left intact\n{body}\n"
        ),
        curl.lines().map(|line| format!("2026-12-31T08:00:00.429Z \x1b[31m{line}\x1b[0m\n")).collect(),
        format!("{}\n", json!({ "level": "warn", "reply": curl })),
        curl,
    ];
    if body.starts_with('{') {
        forms.push(format!("Error: {status} {body}\n    at f (file:///a.js:1:2) {{\n  status: {status},\n  headers: {{\n{dump}  }},\n  error: {body}\n}}\n"));
    }
    forms
}

fn forms_without_headers(status: u64, body: &str) -> Vec<String> {
    let Ok(parsed) = serde_json::from_str::<Value>(body) else { return vec![format!("{body}\n")] };
    let (kind, message) =
        (parsed["error"]["type"].as_str().unwrap(), parsed["error"]["message"].as_str().unwrap());
    let python = |text: &str| match (text.contains('\''), text.contains('"')) {
        (true, false) => json!(text).to_string(),
        _ => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n")),
    };
    let older = format!(
        "Error code: {status} - {{'type': 'error', 'error': {{'type': '{kind}', 'message': {}}}}}",
        python(message)
    );
    let newer = format!("{status} {message} (request_id: req_TEST, path: /v1/messages, type: {kind})");
    let forms = [
        body.into(),
        format!("{parsed:#}"),
        format!("API Error: {status} {body}"),
        format!("APIStatusError({})", python(&older)),
        format!(
            "job failed\nTraceback (most recent call last):\n    raise self._error(reply) from None\nanthropic.APIStatusError: {newer}"
        ),
        format!("08:00:00,512 ERROR job 417 failed: {}", newer.replace('\n', " ")),
        json!({ "message": older, "level": "error" }).to_string(),
        json!({ "log": json!({ "msg": format!("{status} {body}"), "err": parsed }).to_string() }).to_string(),
        older,
    ];
    forms.map(|form| form + "\n").into()
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_every_recorded_error_has_its_cause_in_every_form() {
    let entries =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/recordings")).unwrap();
    let files =
        entries.map(|entry| entry.unwrap().path()).filter(|file| file.extension() == Some("gz".as_ref()));
    let lines = files.flat_map(|file| BufReader::new(MultiGzDecoder::new(File::open(file).unwrap())).lines());
    let mut cases = Vec::new();
    for line in lines {
        let exchange: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let (status, body) =
            (exchange["status"].as_u64().unwrap(), exchange["response_body"].as_str().unwrap());
        let cause = match status {
            200 if !body.contains("event: error") => continue,
            200 | 529 => "overloaded",
            400 if body.contains("credit balance") => "spend_cap",
            429 if body.contains("prompt bytes") => "unknown",
            429 => "oversize",
            503 => "interrupted",
            _ => "",
        };
        let headers = exchange["response_headers"].as_object().unwrap().iter();
        let headers: Vec<_> = headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap())).collect();
        cases.extend(forms_with_headers(status, &headers, body).into_iter().map(|form| (form, cause)));
        let cause = if cause == "oversize" { "input_tokens" } else { cause };
        cases.extend(forms_without_headers(status, body).into_iter().map(|form| (form, cause)));
    }
    assert!(cases.len() > 3000);
    assert_log_has(&cases);
}

/// Reads the cases as one log, so that each must also be told from its neighbours.
fn assert_log_has(cases: &[(String, &str)]) {
    let mut found =
        findings(cases.iter().map(|case| case.0.as_str()).collect::<String>()).into_iter().peekable();
    let mut last_line = 0;
    for (form, cause) in cases {
        last_line += form.lines().count() as u64;
        let own =
            std::iter::from_fn(|| found.next_if(|finding| finding["line"].as_u64().unwrap() <= last_line));
        let own: Vec<_> =
            own.map(|finding| finding["cause"].as_str().unwrap_or_default().to_owned()).collect();
        assert_eq!(own, [*cause], "{form}");
    }
}

#[test]
fn reported_refusals_have_their_cause_in_every_form_and_as_a_bare_sentence() {
    let curly = INPUT_LIMIT.replace('\'', "’");
    let reports = [
        (
            429,
            "This request would exceed your account's monthly spend limit. Please try again later.",
            "spend_cap",
        ),
        (
            400,
            "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC.",
            "spend_cap",
        ),
        (429, "Extra usage is required for long context requests.", "not_entitled"),
        (429, "Number of concurrent connections has exceeded your rate limit.", "concurrency"),
        (429, INPUT_LIMIT, "input_tokens"),
        (429, &curly, "input_tokens"),
        (
            429,
            "This request would exceed the rate limit for your organization (ORG-SECRET) of 30,000 input tokens per minute",
            "input_tokens",
        ),
        (429, "This request would exceed your account's rate limit. Please try again later.", "subscription"),
        (529, "Overloaded", "overloaded"),
    ];
    let mut cases = Vec::new();
    for (status, message, cause) in reports {
        let kind = match status {
            400 => "invalid_request_error",
            429 => "rate_limit_error",
            _ => "overloaded_error",
        };
        let body = body(kind, message);
        let forms = [
            forms_with_headers(status, &[], &body),
            forms_without_headers(status, &body),
            vec![format!("{message}\n")],
        ];
        cases.extend(forms.concat().into_iter().map(|form| (form, cause)));
    }
    assert_log_has(&cases);
    assert!(!explain(cases.into_iter().map(|case| case.0).collect::<String>(), &[]).contains("SECRET"));
}

#[test]
fn headers_give_the_cause_the_headroom_and_the_wait() {
    let headers = [
        ("retry-after", "16"),
        ("anthropic-ratelimit-input-tokens-limit", "200000"),
        ("anthropic-ratelimit-input-tokens-remaining", "0"),
        ("anthropic-ratelimit-output-tokens-limit", "80000"),
        ("anthropic-ratelimit-output-tokens-remaining", "80000"),
        ("anthropic-ratelimit-tokens-limit", "280000"),
        ("anthropic-ratelimit-tokens-remaining", "80000"),
    ];
    let forms = forms_with_headers(429, &headers, &limited("Rate limited"));
    let found = findings(forms.concat());
    assert_eq!(found.len(), forms.len());
    for finding in found {
        assert_eq!(
            (&finding["cause"], &finding["retry_after_seconds"]),
            (&json!("input_tokens"), &json!(16.0))
        );
        assert_eq!(finding["headroom"]["input_tokens"]["share"], 0.0);
        assert_eq!(finding["headroom"]["output_tokens"]["share"], 1.0);
    }
    assert!(!explain(&forms[0], &[]).contains("oversize"));
    assert_says(&explain(limited(INPUT_LIMIT), &[]), "oversize prompt");
    let success = explain(&forms_with_headers(200, &headers, r#"{"type":"message"}"#)[0], &[]);
    assert_says(&success, "No error (200)");
    assert_says(&success, "output_tokens: 100%");
}

#[test]
fn the_figures_that_an_error_states_are_in_the_advice() {
    let ramp = "This request would exceed your organization's maximum usage increase rate for input tokens per \
                minute. Your current limit is 58,276 and will increase to 68,276 at the next minute boundary.";
    let cases = [
        (ramp, "58,276 tokens, then add at most 10,000 tokens"),
        (INPUT_LIMIT, "limit of 30,000 a minute"),
        (
            "You have reached your API usage limits. You will regain access on 2027-01-01 at 00:00 UTC.",
            "lifts on 2027-01-01",
        ),
        (
            "HTTP/2 429\nanthropic-ratelimit-unified-status: rejected\nretry-after: 287441",
            "lifts in 79 h 50 min",
        ),
        ("HTTP/2 429\nretry-after-ms: 1500", "at least 1.5 s"),
        (
            "HTTP/2 429\ndate: Thu, 31 Dec 2026 12:00:00 GMT\nretry-after: Thu, 31 Dec 2026 12:00:30 GMT",
            "at least 30 s",
        ),
        ("HTTP/2 429\nretry-after: -1", "Back off"),
        (&body("authentication_error", "invalid x-api-key"), "not a rate limit"),
        ("GET /a HTTP/1.1\" 404\nsent 429 rows\nValueError: 500 is too many", "No Claude API error found"),
    ];
    for (input, words) in cases {
        assert_says(&explain(input, &[]), words);
    }
}

#[test]
fn a_tenants_spent_budget_is_not_raised_in_the_console() {
    let message =
        "Paceline: tenant \"research\" has reached its spend limit: its daily_budget_usd of $1 is spent";
    let error = json!({ "type": "rate_limit_error", "message": message, "details": { "error_code": "paceline_spend_cap" } });
    let advice = explain(json!({ "type": "error", "error": error }).to_string(), &[]);
    assert!(advice.contains("SIGHUP") && !advice.contains("Console"), "{advice}");
}

#[test]
fn codes_streams_and_failed_connections_have_their_cause() {
    let coded = |code: &str, message: &str| {
        let error =
            json!({ "type": "rate_limit_error", "message": message, "details": { "error_code": code } });
        format!("{}\n", json!({ "type": "error", "error": error }))
    };
    let overloaded = body("overloaded_error", "Overloaded");
    let cases = [
        (coded("enforced_spend_limit_reached", "No."), "spend_cap"),
        (coded("ramp_limit_exceeded", "No."), "ramp"),
        (coded("paceline_queue_full", "Paceline: the queue is full."), ""),
        (
            "Paceline: the call cannot start before its deadline (calls are waiting for the ramp limit)\n"
                .into(),
            "ramp",
        ),
        (
            format!(
                "HTTP/2 200\n\nevent: content_block_delta\ndata: {{\"delta\":{{\"text\":\"{{\"}}}}\n\nevent: error\ndata: {overloaded}\n"
            ),
            "overloaded",
        ),
        (
            format!(
                "HTTP Request: POST http://h/v1/messages \"HTTP/1.1 529 X\"\nError code: 529 - {overloaded}\n"
            ),
            "overloaded",
        ),
        (format!("{}\n", &limited(INPUT_LIMIT)[..160]), "input_tokens"),
        (format!("{}\n", limited(INPUT_LIMIT)), "input_tokens"),
        ("HTTP/1.1 502 Bad Gateway\n\n<html>\n</html>\n".into(), "interrupted"),
        ("curl: (28) Operation timed out after 5 milliseconds\n".into(), "interrupted"),
        ("failed: 502 Bad Gateway (request_id: req_TEST, path: /v1/messages)\n".into(), "interrupted"),
        ("failed: 429 status code (no body)\n".into(), "unknown"),
        ("{\"error\":{\"type\":\"overloaded_error\"}}\n".into(), "overloaded"),
        ("curl: (7) Failed to connect to 127.0.0.1 port 8429\n".into(), "unreachable"),
        ("anthropic.APIConnectionError: Connection error.\n".into(), "interrupted"),
    ];
    assert_log_has(&cases);
    assert_eq!(causes(format!("[{overloaded}, {overloaded}]")), ["overloaded"; 2]);
}

#[test]
fn the_gateways_own_errors_are_known_by_their_words_alone() {
    let (gateway, api) = Gateway::with("");
    let rejected = gateway.send(&call().with("paceline-priority", "soon")).read();
    let mut caller = gateway.send(&call());
    let mut upstream = api.accept();
    upstream.read();
    upstream.hang_up();
    for (reply, words) in [(rejected, "Paceline rejected"), (caller.read(), "interrupted (")] {
        let body: Value = serde_json::from_str(reply.text()).unwrap();
        assert_says(&explain(reply.text(), &[]), words);
        assert_says(&explain(body["error"]["message"].as_str().unwrap(), &[]), words);
    }
}

#[test]
fn repeats_are_grouped_in_the_text_and_the_groups_are_bounded() {
    let log = format!("{}\nworking\n", limited(INPUT_LIMIT)).repeat(3);
    assert_eq!(causes(&log).len(), 3);
    assert_says(&explain(&log, &[]), "input_tokens (429), 3 times, lines 1 to 5");
    let varied: String = (0..300).map(|n| body("not_found_error", &format!("model: m{n}")) + "\n").collect();
    assert_eq!(explain(varied, &[]).matches("Meaning").count(), 100);
}

#[test]
fn ids_keys_and_terminal_controls_are_not_repeated() {
    let message = "sk-ant-api03-SECRET wrkspc_01SECRET 5ec2e700-2222-3333-4444-555555555555 \x1b]0;x\x07 \u{9b} \u{202e}";
    for flags in [&[][..], &["--json"]] {
        let text = explain(body("permission_error", message), flags);
        assert_says(&text, "[hidden] [hidden] [hidden]");
        assert!(!text.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn the_encoding_changes_nothing() {
    let text = forms_without_headers(429, &limited(INPUT_LIMIT)).concat();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = findings(&text);
    for bytes in [gzip(&text), utf16, windows.into_bytes(), [b"\xff\xc3 ", text.as_bytes()].concat()] {
        assert_eq!(findings(bytes), expected);
    }
    assert_eq!(findings(text.replace(' ', "\u{a0}")), expected);
    assert_eq!(causes("Overloaded\r 40%|####\rOverloaded"), ["overloaded"; 2]);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let home = Home::new("");
    fs::write(home.path("log"), "Overloaded\n".repeat(5000)).unwrap();
    let mut command = home.command(&["explain", "--json"]);
    command.stdin(File::open(home.path("log")).unwrap()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn no_input_makes_it_panic() {
    let headers = [("retry-after", "1e300"), ("anthropic-ratelimit-unified-5h-utilization", "NaN")];
    let body = limited(&INPUT_LIMIT.replace('\'', "’"));
    let source =
        [forms_with_headers(429, &headers, &body), forms_without_headers(429, &body)].concat().concat();
    for seed in 0..4 {
        let (mut random, mut input) = (fastrand::Rng::with_seed(seed), b"\n".to_vec());
        for _ in 0..3000 {
            let rest = &source.as_bytes()[random.usize(..source.len())..];
            input.extend(rest.iter().take(random.usize(..120)));
            input.extend(random.bool().then(|| random.u8(..)));
        }
        let found = findings(&input);
        assert!(found.len() > 10 && found.iter().all(|finding| finding["remedy"].is_string()), "seed {seed}");
    }
}

#[test]
fn a_wrapped_error_is_read_once_and_whole() {
    let headline = format!("API Error: Request rejected (429) · {INPUT_LIMIT}");
    for width in [40, 57, 80] {
        let indented = headline.split(' ').fold(vec![String::from("  ⎿ ")], |mut lines, word| {
            lines.extend((lines[lines.len() - 1].len() + word.len() > width).then(|| "    ".into()));
            lines.last_mut().unwrap().extend([" ", word]);
            lines
        });
        let letters: Vec<_> = headline.chars().collect();
        let cut: Vec<String> = letters.chunks(width.max(50)).map(String::from_iter).collect();
        for lines in [indented, cut] {
            let found = findings(format!("{0}\n{0}\n", lines.join("\n")));
            let read: Vec<_> = found.iter().map(|it| (it["cause"].as_str(), it["limit"].as_u64())).collect();
            assert_eq!(read, [(Some("input_tokens"), Some(30_000)); 2], "{lines:#?}");
        }
    }
}

#[test]
fn an_sdks_error_is_read_at_any_width_and_in_a_frame() {
    let id = "0a1b2c3d-4e5f-6789-abcd-123456789abc";
    let message = format!(
        "This request would exceed the rate limit for your organization ({id}) of 30,000 input tokens per minute."
    );
    let error = format!(
        "anthropic.RateLimitError: Error code: 429 - {{'type': 'error', 'error': {{'type': 'rate_limit_error', 'message': '{message}'}}}}"
    );
    for width in (40..=160).filter(|width| width % 20 == 0 || width % 7 == 6) {
        for (before, after) in [("", ""), ("web-1  | ", ""), ("│ ", "│")] {
            let lines = error
                .as_bytes()
                .chunks(width)
                .map(|line| format!("{before}{}{after}\n", str::from_utf8(line).unwrap()));
            // A frame hides a space at the edge.
            if after.is_empty() || width % 20 == 0 {
                let found = findings(lines.collect::<String>());
                let read: Vec<_> =
                    found.iter().map(|it| (it["cause"].as_str(), it["limit"].as_u64())).collect();
                assert_eq!(read, [(Some("input_tokens"), Some(30_000))], "{width} {before}: {found:?}");
                assert!(!found[0].to_string().contains("9abc"), "{width}: {found:?}");
            }
        }
    }
}

#[test]
fn other_programs_and_platforms_errors_have_their_cause() {
    for (line, cause) in [
        (
            "  ⎿  API Error (api.anthropic.com | 504: Gateway time-out) · Retrying in 2 seconds… (attempt 2/10)",
            "interrupted",
        ),
        ("✻ 529 Overloaded · Retrying in 6s · attempt 3/10", "overloaded"),
        ("  ⎿  You've hit your limit · resets 3pm (UTC)", "subscription"),
        (
            "API Error: Server is temporarily limiting requests (not your usage limit) · Rate limited",
            "unknown",
        ),
        (
            "An error occurred (ThrottlingException) when calling the InvokeModel operation: Too many tokens, please wait.",
            "unknown",
        ),
        (
            r#"API Error (429 {"error":{"code":429,"message":"Quota exceeded for aiplatform.googleapis.com/online_prediction_input_tokens_per_minute_per_base_model","status":"RESOURCE_EXHAUSTED"}})"#,
            "input_tokens",
        ),
        (
            "RateLimitError: Error code: 429 - {'error': {'message': 'Budget has been exceeded! Current cost: 5', 'type': 'budget_exceeded'}}",
            "spend_cap",
        ),
    ] {
        assert_eq!(causes(line), [cause], "{line}");
    }
}

#[test]
fn milliseconds_are_no_status_and_a_quoted_error_is_no_noise() {
    let error = limited(INPUT_LIMIT);
    for line in [
        format!("2026-03-14 09:00:01,401 - {error}"),
        format!("> RateLimitError: 429 {error}"),
        format!("ERROR failed to return result(s): Error code: 429 - {error}"),
    ] {
        let log = format!("09:00:01,503 - {{\"event\":\"ok\"}}\n09:00:02.429 {{\"event\":\"ok\"}}\n{line}");
        assert_eq!(causes(log), ["input_tokens"], "{line}");
    }
}
