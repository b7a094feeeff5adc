//! `--via batches`, against an API that misbehaves as the emulator does not.

use rustix::process::Signal;

use super::*;

fn json_reply(body: Value) -> Message {
    Message::reply(200).with_body(body.to_string())
}

fn batch(id: &str, status: &str) -> Message {
    json_reply(json!({ "id": id, "created_at": "", "processing_status": status, "request_counts": {} }))
}

/// The result of a submission's first request.
fn result(submission: &Message, result: Value) -> Message {
    let body: Value = serde_json::from_slice(&submission.body).unwrap();
    json_reply(json!({ "custom_id": body["requests"][0]["custom_id"], "result": result }))
}

/// The list of batches is always empty. `answer` is given every other request, and its path after `batches`.
fn run(
    site: &Site,
    flags: &[&str],
    mut answer: impl FnMut(Message, &str) -> Message + Send + 'static,
) -> Ran {
    let api = Api::start();
    let mut command = site.command(&api.url(), &["in.jsonl", "-o", "out.jsonl", "--via", "batches"]);
    thread::spawn(move || {
        for mut peer in api.connections().map(Peer::over) {
            let request = peer.read();
            let path = request.line.split(' ').nth(1).unwrap().replace("/v1/messages/batches", "");
            let empty = json_reply(json!({ "data": [], "has_more": false }));
            peer.send(&if path.starts_with('?') { empty } else { answer(request, &path) });
        }
    });
    finish(Process::start(command.args(flags)))
}

#[test]
fn an_error_that_quotes_a_prompt_is_stored_and_shown_without_it() {
    let site = Site::new("", 0);
    site.write("in.jsonl", body(PROMPT).to_string());
    let quote = |status, kind| error(status, kind, &format!("Bad: {PROMPT}"));
    let refused = run(&site, &[], move |_, _| quote(401, "authentication_error"));
    refused.assert_is(4, [0, 0, 1]);

    let error: Value = serde_json::from_slice(&quote(400, "invalid_request_error").body).unwrap();
    let mut submission = Message::default();
    let errored = run(&site, &[], move |request, path| match path {
        "/one/results" => result(&submission, json!({ "type": "errored", "error": error })),
        "/one" => batch("one", "ended"),
        _ => {
            submission = request;
            batch("one", "in_progress")
        }
    });
    errored.assert_is(3, [0, 1, 0]);
    assert_says(&site.read("out.jsonl"), "Bad: [hidden]");
    for ran in [refused, errored] {
        assert!(!format!("{}{}", ran.log, ran.summary).contains("Lemuria"), "{}", ran.log);
    }
}

#[test]
fn a_batch_that_is_gone_is_named_once_the_others_are_collected() {
    let site = Site::new("", 2);
    let message: Value = serde_json::from_slice(&success().body).unwrap();
    let mut submissions = Vec::new();
    let ran = run(&site, &[], move |request, path| {
        submissions.extend(path.is_empty().then_some(request));
        match (path, submissions.len()) {
            // So that the two requests are submitted apart.
            ("", 1) => error(400, "invalid_request_error", "Too many"),
            ("", 2) | ("/kept", 2) => batch("kept", "in_progress"),
            ("", _) => batch("gone", "in_progress"),
            ("/kept", _) => batch("kept", "ended"),
            ("/kept/results", _) => {
                result(&submissions[1], json!({ "type": "succeeded", "message": message }))
            }
            _ => error(404, "not_found_error", "No such batch"),
        }
    });
    ran.assert_is(4, [1, 0, 1]);
    assert_says(&ran.log, "cannot find gone");
}

#[test]
fn submissions_that_always_fail_end_in_an_outage() {
    let ran = run(&Site::new("", 1), &["--max-outage", "2"], |_, _| error(500, "api_error", "Oops"));
    ran.assert_is(4, [0, 0, 1]);
    assert_eq!(ran.summary["stopped"]["cause"], "outage");
}

#[test]
fn the_forecast_does_not_halve_the_cost_of_fast_mode_which_goes_directly() {
    let site = Site::new("", 0);
    for (speed, factor) in [("fast", 1.0), ("standard", 0.5)] {
        let mut request = body("Hi");
        request["model"] = json!("claude-opus-5");
        request["speed"] = json!(speed);
        site.write("in.jsonl", request.to_string());
        let cost = |flags: &[&str]| site.run(flags, &[]).summary["most_cost_usd"].as_f64().unwrap();
        assert_eq!(cost(&["--dry-run", "--via", "batches"]), factor * cost(&["--dry-run"]));
    }
}

#[test]
fn a_signal_before_the_upload_makes_no_batch() {
    let site = Site::new("", 2);
    let flags = ["in.jsonl", "-o", "out.jsonl", "--via", "batches"];
    let api = Api::start();
    let mut process = Process::start(&mut site.command(&api.url(), &flags));
    let mut listing = api.hold();
    process.signal(Signal::INT);
    process.wait_for("stopping");
    listing.send(&json_reply(json!({ "data": [], "has_more": false })));
    assert_eq!(finish(process).summary["remaining"], 2);
    api.assert_idle();
}

#[test]
fn two_submissions_of_one_size_whose_answers_were_lost_are_both_found() {
    let site = Site::new("", 2);
    let api = Api::start();
    let mut command = site.command(&api.url(), &["in.jsonl", "-o", "out.jsonl", "--via", "batches"]);
    let message: Value = serde_json::from_slice(&success().body).unwrap();
    thread::spawn(move || {
        let mut submissions = Vec::new();
        for mut peer in api.connections().map(Peer::over) {
            let request = peer.read();
            let path = request.line.split(' ').nth(1).unwrap().replace("/v1/messages/batches", "");
            submissions.extend(path.is_empty().then_some(request));
            let ended = |id| json!({ "id": id, "created_at": "", "processing_status": "ended", "request_counts": { "succeeded": 1 } });
            let listed = if submissions.len() < 3 { vec![] } else { vec![ended("1"), ended("2")] };
            peer.send(&match (&*path, submissions.len()) {
                // So that the two requests are submitted apart.
                ("", 1) => error(400, "invalid_request_error", "Too many"),
                ("", 2 | 3) => Message::reply(504),
                ("", _) => error(401, "authentication_error", "Submitted twice"),
                ("/1" | "/2", _) => json_reply(ended(&path[1..])),
                ("/1/results" | "/2/results", _) => {
                    let submission = &submissions[path[1..2].parse::<usize>().unwrap()];
                    result(submission, json!({ "type": "succeeded", "message": message }))
                }
                _ => json_reply(json!({ "data": listed, "has_more": false })),
            });
        }
    });
    finish(Process::start(&mut command)).assert_is(0, [2, 0, 0]);
}
