//! What fails one request, what is tried again, and what stops the run.

use super::*;

const ONE_AT_A_TIME: &str = "max_in_flight = 1\nmax_attempts = 1\n[journal]\nkeep_bodies = true";

fn coded(status: u16, code: &str) -> Message {
    let error =
        json!({ "type": "invalid_request_error", "message": "No.", "details": { "error_code": code } });
    Message::reply(status).with_body(json!({ "type": "error", "error": error }).to_string())
}

#[test]
fn a_403_about_one_request_fails_only_that() {
    Site::new("", 1).run(&[], &[coded(403, "organization_media_urls_disabled")]).assert_is(3, [0, 1, 0]);
}

#[test]
fn a_rejected_request_is_written_as_errored_and_the_rest_go_on() {
    let site = Site::new("", 2);
    let rejection = error(400, "invalid_request_error", &format!("Bad {KEY}")).with("request-id", "req_1");
    site.run(&[], &[rejection, success()]).assert_is(3, [1, 1, 0]);
    let error = json!({ "type": "error", "error": { "type": "invalid_request_error", "message": "Bad [hidden]" },
        "request_id": "req_1" });
    assert!(site.results().values().any(|result| *result == json!({ "type": "errored", "error": error })));
    site.run(&[], &[]).assert_is(3, [1, 1, 0]);
    site.run(&["--retry-failed"], &[success()]).assert_is(0, [2, 0, 0]);
    assert_eq!(site.results().len(), 2);
}

#[test]
fn a_spend_cap_or_a_bad_key_stops_the_run_and_fails_no_row() {
    let site = Site::new("", 1);
    let refusals = [
        (error(401, "authentication_error", "invalid x-api-key"), "bad_key"),
        (error(403, "permission_error", "This key is disabled"), "bad_key"),
        (error(400, "invalid_request_error", "Your credit balance is too low"), "spend_cap"),
        (error(429, "budget_exceeded", "Budget has been exceeded! Current cost: 51.2"), "spend_cap"),
        (coded(400, "organization_on_hold"), "organization_on_hold"),
        (coded(400, "cmek_key_disabled"), "cmek_key_disabled"),
        (Message::reply(404).with_body("<html>"), "bad_upstream"),
    ];
    for (refusal, cause) in refusals {
        let ran = site.run(&[], &[refusal]);
        ran.assert_is(4, [0, 0, 1]);
        assert_eq!(ran.summary["stopped"]["cause"], cause);
    }

    site.write("in.jsonl", lines(400));
    let capped = site.run(&[&format!("{QUICK},spend-cap-tokens=2000")], &[]);
    let done = site.results().len() as u64;
    assert!(done > 0);
    capped.assert_is(4, [done, 0, 400 - done]);
    site.run(&[QUICK], &[]).assert_is(0, [400, 0, 0]);
}

#[test]
fn an_interrupted_call_is_retried_twice_and_leaves_one_letter_at_most() {
    let site = Site::new("", 1);
    let process = site.start(&[]);
    drop(site.api.hold());
    site.api.hold().send(&stream()).send_chunk(format!("{START}{PING}"));
    site.api.hold().send(&stream()).send_chunk(format!("{START}{OVERLOADED_EVENT}")).send_chunk("");
    let ran = finish(process);
    ran.assert_is(3, [0, 1, 0]);
    assert_eq!([&ran.summary["retries"], &ran.summary["exhausted"]], [2, 1]);
    // The two streams that began had stated their usage.
    assert_eq!([&ran.summary["input_tokens"], &ran.summary["output_tokens"]], [18, 2]);
    assert_eq!(site.results()["id-1"]["error"]["error"]["type"], "overloaded_error");
    assert_eq!(site.letters().len(), 1);

    let process = site.start(&["--retry-failed"]);
    site.api.answer(&Message::reply(502).with_body("<html>"));
    site.api.hold().send(&stream()).send_chunk(format!("{START}{STOP}")).send_chunk("");
    let ran = finish(process);
    ran.assert_is(0, [1, 0, 0]);
    assert_eq!((&ran.summary["retries"], site.letters().len()), (&json!(1), 0));
}

#[test]
fn an_exhausted_call_has_one_letter_that_points_at_its_line_and_is_not_exported() {
    let site = Site::new("max_attempts = 2\n[journal]\nkeep_bodies = true", 0);
    site.write("in.jsonl", format!("\n\n{}", lines(1)));
    for flags in [&["--max-outage=0"][..], &["--max-outage=0", "--retry-failed"]] {
        site.run(flags, &[overloaded(), overloaded()]).assert_is(3, [0, 1, 0]);
        let sources: Vec<_> = site.letters().iter().map(|letter| letter["source"].clone()).collect();
        let file = site.home.path("in.jsonl").canonicalize().unwrap();
        assert_eq!(sources, [json!({ "file": file, "line": 3 })]);
    }
    assert_says(&site.dead_letters(&["list"]), "in.jsonl:3");
    assert_eq!(site.dead_letters(&["export"]), "");
    site.run(&["--retry-failed"], &[success()]).assert_is(0, [1, 0, 0]);
    assert!(site.letters().is_empty());
}

#[test]
fn running_an_export_closes_the_letters_that_succeed() {
    let site = Site::new(ONE_AT_A_TIME, 0);
    let gateway = Gateway::start(&mut site.home.serve(&site.api.url()));
    for prompt in ["One", "Two"] {
        gateway.exchange(&site.api, &call().with_body(body(prompt).to_string()), &[overloaded()]);
    }
    site.write("in.jsonl", site.dead_letters(&["export"]));
    site.run(&[], &[success(), error(400, "invalid_request_error", "No.")]).assert_is(3, [1, 1, 0]);
    assert_eq!(site.letters().len(), 1);
}

#[test]
fn a_call_that_is_turned_away_comes_back_with_no_retry_spent() {
    let site = Site::new("max_in_flight = 1\nmax_queued_calls = 1", 4);
    let mut gateway = Gateway::start(&mut site.home.serve(&site.api.url()));
    let process = site.start(&[]);
    gateway.process.wait_for("turning calls away");
    (0..4).for_each(|_| _ = site.api.answer(&success()));
    let ran = finish(process);
    ran.assert_is(0, [4, 0, 0]);
    assert_eq!((&ran.summary["retries"], site.letters().len()), (&json!(0), 0));
}

#[test]
fn the_loss_of_the_gateway_stops_the_run_and_fails_no_row() {
    let site = Site::new(ONE_AT_A_TIME, 5);
    let gateway = Gateway::start(&mut site.home.serve(&site.api.url()));
    let process = site.start(&[]);
    let _held = site.api.hold();
    drop(gateway);
    let ran = finish(process);
    ran.assert_is(4, [0, 0, 5]);
    assert_eq!(ran.summary["stopped"]["cause"], "gateway_stopped");
}

#[test]
fn a_reply_that_ends_in_an_error_counts_at_its_highest_cost() {
    let blocked = error(400, "invalid_request_error", "Output blocked");
    let events = format!("{START}{DELTA}event: error\ndata: {}\n\n", blocked.text())
        .replace(r#"{"usage""#, r#"{"model":"claude-sonnet-5","usage""#);
    let reply = Message::reply(200).with("content-type", "text/event-stream").with_body(events);
    let ran = Site::new("", 2).run(&["--max-cost", "0.001"], &[reply]);
    assert_eq!(ran.summary["stopped"]["cause"], "max_cost", "{}", ran.log);
}

#[test]
fn results_with_no_price_count_at_their_highest_cost_in_a_resumed_run_too() {
    let site = Site::new("", 2);
    let usage = json!({ "input_tokens": 9, "output_tokens": 16 });
    let message = json!({ "type": "message", "model": "company-large", "content": [], "usage": usage });
    let reply = success().with_body(message.to_string());
    site.run(&["--max-cost", "0.001"], &[reply]).assert_is(4, [1, 0, 1]);
    site.run(&["--max-cost", "0.001"], &[]).assert_is(4, [1, 0, 1]);
}
