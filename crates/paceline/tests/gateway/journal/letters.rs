//! Which calls become letters, what closes them, and the commands.

use serde_json::json;

use super::*;

const KEEP_BODIES: &str = "max_attempts = 1\n[journal]\nkeep_bodies = true";

fn call_with(member: &str, value: Value) -> Message {
    let mut body: Value = serde_json::from_slice(&call().body).unwrap();
    body[member] = value;
    call().with_body(serde_json::to_string_pretty(&body).unwrap())
}

/// Those that are open, and those expected back.
fn counts(site: &Site) -> (u64, u64) {
    Reader::open(site.home.state_file("journal.sqlite")).unwrap().count_letters().unwrap()
}

#[test]
fn every_failure_that_reached_its_caller_survives_a_kill() {
    let site = Site::new("max_attempts = 2");
    for round in 1..=3 {
        let gateway = site.serve();
        gateway.exchange(&site.api, &call().with("paceline-tenant", "acme"), &[overloaded(), overloaded()]);
        kill(gateway);
        assert_eq!(site.letters().len(), round);
    }
    let letter = &site.letters()[0];
    assert_eq!([&letter["cause"], &letter["tenant"]], ["overloaded", "acme"]);
    assert_eq!([&letter["history"][1]["attempt"], &letter["history"][1]["status"]], [2, 529]);
    assert_eq!(letter["body_hash"], site.letters()[1]["body_hash"]);
    assert_says(&site.dead_letters(&["export"]).2, "left out 3 letters: no body was kept");
}

#[test]
fn a_replay_of_an_export_closes_one_letter_of_the_same_key() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    let request = call_with("stream", json!(true)).with("paceline-tenant", "acme");
    gateway.exchange(&site.api, &request, &[overloaded()]);
    let packed = request.clone().with("content-encoding", "gzip").with_body(gzip(&request.body));
    gateway.exchange(&site.api, &packed, &[overloaded()]);
    gateway.stop();

    let export = site.dead_letters(&["export"]).1;
    let lines: Vec<Value> = export.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let params: Value = serde_json::from_slice(&call().body).unwrap();
    assert_eq!([&lines[0]["params"], &lines[1]["params"]], [&params, &params]);
    assert_ne!(lines[0]["custom_id"], lines[1]["custom_id"]);
    let id = lines[0]["custom_id"].as_str().unwrap();
    assert!(id.len() <= 64 && id.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-'));

    let others =
        [call().with_key("another"), call().with("paceline-tenant", "zenith"), call_with("top_k", json!(5))];
    for (replays, left) in [(&others[..], 2), (&[call()], 1), (&[call()], 0)] {
        let gateway = site.serve();
        replays.iter().for_each(|replay| _ = gateway.exchange(&site.api, replay, &[success()]));
        gateway.stop();
        assert_eq!(counts(&site), (left, 0));
    }
}

#[test]
fn a_batch_closes_the_letters_of_an_export_whatever_its_key() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    site.dead_letters(&["export", "--output", "again.jsonl"]);
    gateway.exchange(&site.api, &call_with("top_k", json!(5)), &[overloaded()]);

    let mut command = site.home.command(&["batch", "again.jsonl", "-o", "out.jsonl", "--state-dir", "state"]);
    command.args(["--upstream", &site.api.url()]).env("ANTHROPIC_API_KEY", "another");
    let mut batch =
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap();
    site.api.answer(&success());
    assert!(batch.wait().unwrap().success());
    let ids: Vec<_> = site.letters().iter().map(|letter| letter["id"].clone()).collect();
    assert_eq!(ids, [2]);
}

#[test]
fn an_sdks_retries_share_one_letter_and_its_success_closes_it() {
    let site = Site::new("max_attempts = 1");
    let gateway = site.serve();
    let retry = |count| call().with("x-stainless-retry-count", count);
    (0..3).for_each(|count| _ = gateway.exchange(&site.api, &retry(count), &[overloaded()]));
    let letters = site.letters();
    assert_eq!((letters.len(), letters[0]["history"].as_array().unwrap().len()), (1, 3));
    gateway.exchange(&site.api, &retry(3), &[success()]);
    eventually(|| counts(&site) == (0, 0));
}

#[test]
fn a_stream_closes_a_letter_only_by_finishing() {
    let site = Site::new("max_attempts = 1");
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    let stream_with = |events: &str| {
        let (mut caller, mut api) = (gateway.send(&call()), site.api.hold());
        api.send(&stream()).send_chunk(START);
        caller.read_head();
        caller.assert_receives(START);
        api.send_chunk(events).send_chunk("");
        caller.assert_receives(events);
    };
    stream_with(OVERLOADED_EVENT);
    assert_eq!(counts(&site), (2, 0));
    stream_with(STOP);
    eventually(|| counts(&site) == (1, 0));
    assert_eq!(site.letters()[0]["may_have_run"], true);
}

#[test]
fn the_letter_of_a_broken_stream_is_closed_only_by_the_same_request() {
    let site = Site::new("");
    let gateway = site.serve();
    let at = |temperature| call_with("temperature", json!(temperature));
    let (mut caller, mut api) = (gateway.send(&at(0.5)), site.api.hold());
    api.send(&stream()).send_chunk(START).send_chunk(OVERLOADED_EVENT).send_chunk("");
    caller.read();
    for (temperature, left) in [(0.7, 1), (0.5, 0)] {
        gateway.exchange(&site.api, &at(temperature), &[success()]);
        // A later failure is committed before its caller hears of it, and so is all that came before.
        let mut caller = gateway.send(&call_with("system", json!(temperature)));
        drop(site.api.hold());
        caller.read();
        assert_eq!(site.letters().iter().filter(|letter| letter["cause"] == "overloaded").count(), left);
    }
}

#[test]
fn each_return_takes_back_one_call_that_was_turned_away() {
    let site = Site::new("max_in_flight = 1");
    let gateway = site.serve();
    let (mut first, mut running) = (gateway.send(&call()), site.api.hold());
    let hurried = |count| call().with("paceline-deadline", 0).with("x-stainless-retry-count", count);
    for count in [0, 0, 0, 1] {
        assert_eq!(gateway.exchange(&site.api, &hurried(count), &[]).status(), 429);
    }
    assert_says(&site.dead_letters(&["list"]).2, "leaves out 3 calls turned away");
    // It left before they came, so it is not their replay.
    running.send(&success());
    first.read();
    gateway.exchange(&site.api, &call().with("x-stainless-retry-count", 2), &[success()]);
    gateway.stop();
    let (open, expected) = counts(&site);
    assert_eq!(open + expected, 2);
}

#[test]
fn an_export_is_private_and_says_what_it_leaves_out() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    let continuation = call_with("thread", json!({ "previous_message_id": "msg_1" }));
    gateway.exchange(&site.api, &continuation, &[overloaded()]);
    let mut caller = gateway.send(&call());
    drop(site.api.hold());
    assert_eq!(caller.read().status(), 502);

    let file = site.home.path("again.jsonl");
    fs::write(&file, "{\"custom_id\":\"letter-1-ab\",\"params\":{}}\n".repeat(20)).unwrap();
    let (_, _, log) = site.dead_letters(&["export", "--output", "again.jsonl"]);
    for words in ["exported 1 letter", "1 letter: it may have run", "1 letter: it continues a thread"] {
        assert_says(&log, words);
    }
    assert_eq!(fs::read_to_string(&file).unwrap().lines().count(), 1);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn prompts_show_only_when_asked_for_and_a_purge_erases_them() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    let steering = "\u{1b}[2J\u{9b}2J\u{202e}";
    let request = call_with("system", json!(steering.repeat(2_000)));
    gateway.exchange(&site.api, &request, &[error(529, "overloaded_error", steering)]);
    let commands: [(&[&str], bool); 5] = [
        (&["list"], false),
        (&["--json", "list"], false),
        (&["show", "1"], true),
        (&["show", "1", "--json"], true),
        (&["export"], true),
    ];
    for (arguments, shows_prompt) in commands {
        let (has_succeeded, output, _) = site.dead_letters(arguments);
        assert_eq!((has_succeeded, output.contains(PROMPT)), (true, shows_prompt), "{arguments:?}");
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{arguments:?}");
    }
    assert!(site.state_holds(PROMPT) && !site.state_holds(KEY));

    assert_says(&site.dead_letters(&["purge", "1", "99"]).2, "nothing was purged: there is no letter 99");
    let purge = site.home.command(&["dead-letters", "--state-dir", "state", "purge"]).output().unwrap();
    assert_eq!(purge.stdout, b"Purged 1 letter.\n");
    assert!(!site.state_holds(PROMPT) && !site.state_holds("2J\u{202e}\\u001b"));
    assert_says(&site.dead_letters(&["show", "1"]).2, "there is no letter 1");
}

#[test]
fn an_export_is_not_emptied_for_letters_that_cannot_be_exported() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    let continuation = call_with("thread", json!({ "previous_message_id": "msg_1" }));
    gateway.exchange(&site.api, &continuation, &[overloaded()]);
    let earlier = "{\"custom_id\":\"letter-1-ab\",\"params\":{}}\n";
    fs::write(site.home.path("again.jsonl"), earlier).unwrap();
    assert_says(&site.dead_letters(&["export", "--output", "again.jsonl"]).2, "is left as it is");
    assert_eq!(fs::read_to_string(site.home.path("again.jsonl")).unwrap(), earlier);
}

#[test]
fn neither_a_purge_nor_an_export_erases_by_a_guess() {
    let site = Site::new(KEEP_BODIES);
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    gateway.stop();
    site.dead_letters(&["export", "--output", "again.jsonl"]);
    Gateway::start(&mut site.home.serve(&Api::start().url())).stop();
    for (flags, words) in [
        ("purge 1 --state-dir state", "name one with --upstream"),
        ("export --output again.jsonl --state-dir mistyped", "again.jsonl is left as it is"),
    ] {
        let output = site.home.command(&["dead-letters"]).args(flags.split(' ')).output().unwrap();
        assert!(!output.status.success());
        assert_says(&String::from_utf8_lossy(&output.stderr), words);
    }
    assert_says(&std::fs::read_to_string(site.home.path("again.jsonl")).unwrap(), PROMPT);
}
