//! `--auto-cache` in the gateway, against an API that the test plays.

use serde_json::{Value, json};

use crate::support::*;

const MARKER: &str = r#","cache_control":{"type":"ephemeral"}"#;

fn system() -> String {
    format!("\"{}\"", "Answer as a patient teacher would. ".repeat(400))
}

fn question(number: usize) -> Message {
    let messages = json!([{ "role": "user", "content": format!("Question {number}") }]);
    call().with_body(format!(
        r#"{{ "model":"claude-sonnet-5", "max_tokens":9, "system": {} ,"messages":{messages}}}"#,
        system()
    ))
}

fn marked(number: usize) -> String {
    question(number).text().replace(&system(), &format!(r#"[{{"type":"text","text":{}{MARKER}}}]"#, system()))
}

fn reply(written: u64, read: u64) -> Message {
    let usage = json!({ "input_tokens": 10, "output_tokens": 1, "cache_creation_input_tokens": written, "cache_read_input_tokens": read });
    success().with_body(json!({ "type": "message", "content": [], "usage": usage }).to_string())
}

/// Gives the body that the API got last, and the caller's reply.
fn exchange(gateway: &Gateway, api: &Api, request: &Message, replies: &[Message]) -> (String, Message) {
    let mut caller = gateway.send(request);
    let mut sent: Vec<_> = replies.iter().map(|reply| api.answer(reply).text().to_owned()).collect();
    (sent.pop().unwrap(), caller.read())
}

#[test]
fn a_prefix_is_marked_from_its_second_call_and_the_saving_is_shown() {
    let (gateway, api) = Gateway::with("auto_cache = true");
    let (sent, answer) = exchange(&gateway, &api, &question(0), &[reply(0, 0)]);
    assert_eq!((&*sent, &*answer.header("paceline-auto-cache")), (question(0).text(), "unmarked"));
    assert_eq!(exchange(&gateway, &api, &question(1), &[reply(4_000, 0)]).0, marked(1));
    let (sent, answer) = exchange(&gateway, &api, &question(2), &[reply(0, 4_000)]);
    assert_eq!((sent, answer.text()), (marked(2), reply(0, 4_000).text()));
    assert_eq!(
        answer.header("paceline-auto-cache"),
        "marked; breakpoints=1; read=4000; written=0; saved-usd=0.007200"
    );

    let metrics = Peer::connect(gateway.admin())
        .send(&Message::request("GET", "/metrics").without("host").with("host", "localhost"))
        .read();
    let value = |name: &str| {
        let line = metrics.text().lines().find(|line| line.starts_with(name)).unwrap();
        (line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() * 1e6).round()
    };
    assert_eq!(["paceline_cost_usd_total", "paceline_auto_cache_saved_usd"].map(value), [10_890.0, 5_200.0]);
}

#[test]
fn a_header_comes_before_the_tenant_and_that_before_the_setting() {
    let tenant = |choice| format!("[tenants.a]\nworkspaces = [\"wrkspc_a\"]\nauto_cache = {choice}");
    for (settings, header, is_marked) in [
        (String::new(), None, false),
        (String::new(), Some("On"), true),
        ("auto_cache = true".into(), Some("off"), false),
        (tenant(true), None, true),
        (format!("auto_cache = true\n{}", tenant(false)), None, false),
        ("auto_cache = true\nobserve = true".into(), Some("on"), false),
    ] {
        let (gateway, api) = Gateway::with(&settings);
        let send = |number| {
            let request = question(number).with("anthropic-workspace-id", "wrkspc_a");
            let request =
                header.into_iter().fold(request, |request, value| request.with("paceline-auto-cache", value));
            exchange(&gateway, &api, &request, &[reply(0, 0)]).0
        };
        assert_eq!(
            [send(0), send(1)].map(|sent| sent.contains(MARKER)),
            [false, is_marked],
            "{settings} {header:?}"
        );
    }
}

#[test]
fn a_rejected_body_is_sent_as_it_came_and_its_kind_is_left_alone_if_that_works() {
    let (gateway, api) = Gateway::with("auto_cache = true");
    let rejection = || error(400, "invalid_request_error", "No.");
    exchange(&gateway, &api, &question(0), &[reply(0, 0)]);
    let (sent, answer) = exchange(&gateway, &api, &question(1), &[rejection(), rejection()]);
    assert_eq!((&*sent, answer.status()), (question(1).text(), 400));
    let (sent, answer) = exchange(&gateway, &api, &question(2), &[rejection(), reply(0, 0)]);
    assert_eq!(
        (&*sent, answer.status(), &*answer.header("paceline-auto-cache")),
        (question(2).text(), 200, "rejected")
    );
    assert_eq!(exchange(&gateway, &api, &question(3), &[reply(0, 0)]).0, question(3).text());
}

#[test]
fn writes_that_are_never_read_stop() {
    let (gateway, api) = Gateway::with("auto_cache = true");
    let is_marked =
        |&number: &usize| exchange(&gateway, &api, &question(number), &[reply(4_000, 0)]).0.contains(MARKER);
    assert_eq!((0..20).filter(is_marked).collect::<Vec<_>>(), [1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_call_that_comes_back_unrun_is_not_taken_for_a_repeat() {
    let (gateway, api) = Gateway::with("auto_cache = true\nmax_attempts = 1");
    exchange(&gateway, &api, &question(0), &[overloaded()]);
    assert_eq!(exchange(&gateway, &api, &question(0), &[reply(0, 0)]).0, question(0).text());
}

#[test]
fn without_the_flag_diagnose_says_what_it_would_gain_and_how_to_split_a_string() {
    for (in_one_string, kind, words) in
        [(false, "cache_prefix", "--auto-cache"), (true, "cache_inside_block", r#""text":"SHARED""#)]
    {
        let (home, api) = (Home::new(""), Api::start());
        let gateway = Gateway::start(&mut home.serve(&api.url()));
        let usage = json!({ "usage": { "input_tokens": 4_000, "output_tokens": 1 } });
        for number in 0..11 {
            let ending = if in_one_string { format!("{number}\" ,") } else { "\" ,".into() };
            let request = call().with_body(question(number).text().replace("\" ,", &ending));
            exchange(&gateway, &api, &request, &[success().with_body(usage.to_string())]);
        }
        gateway.stop();
        let output = home.command(&["diagnose", "--json", "--state-dir", "state"]).output().unwrap();
        let pool = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["pools"][0];
        let remedy = &pool["remedies"][0];
        assert_eq!(remedy["kind"], kind, "{pool}");
        assert_says(remedy["text"].as_str().unwrap(), words);
        assert_says(remedy["text"].as_str().unwrap(), "$0.072 of $0.088");
    }
}

#[test]
fn diagnose_prices_a_cache_write_for_an_hour_at_twice_the_input() {
    let (home, api) = (Home::new(""), Api::start());
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let usage = json!({ "cache_creation_input_tokens": 10_000, "cache_creation": { "ephemeral_1h_input_tokens": 10_000 } });
    exchange(&gateway, &api, &question(0), &[success().with_body(json!({ "usage": usage }).to_string())]);
    gateway.stop();
    let output = home.command(&["diagnose", "--json", "--state-dir", "state"]).output().unwrap();
    let cost = serde_json::from_slice::<Value>(&output.stdout).unwrap()["pools"][0]["cost_usd"].as_f64();
    assert_eq!(cost.map(|usd| (usd * 1e4).round()), Some(400.0));
}

#[test]
fn twins_that_all_write_and_never_read_are_marked_only_for_a_while() {
    let (gateway, api) = Gateway::with("auto_cache = true");
    let marked_in_round = |round: usize| {
        let body = question(0).text().replace("patient", &format!("patient {round}"));
        let request = call().with_body(body).with("paceline-priority", "interactive");
        let mut callers = [(); 4].map(|()| gateway.send(&request));
        let mut upstreams = [(); 4].map(|()| api.accept());
        let sent = upstreams.each_mut().map(|upstream| upstream.read().text().contains("cache_control"));
        for (upstream, is_marked) in upstreams.iter_mut().zip(sent) {
            upstream.send(&reply(4_000 * u64::from(is_marked), 0).with("connection", "close"));
        }
        callers.iter_mut().for_each(|caller| _ = caller.read());
        sent.contains(&true)
    };
    assert_eq!((0..9).map(marked_in_round).filter(|&is_marked| is_marked).count(), 6);
}
