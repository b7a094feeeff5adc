//! What a gateway logs and keeps, and how it ends.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn the_log_speaks_plainly_and_neither_it_nor_the_state_holds_a_secret() {
    let (home, api) = (Home::new(""), Api::start());
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let refusal =
        error(429, "rate_limit_error", "This would exceed your rate limit of 4,000 requests per minute");
    let success = success_with_limit(4000, 3999).with("anthropic-organization-id", "org-of-ours");
    gateway.exchange(&api, &call(), &[refusal.with("retry-after-ms", 300), success]);
    let is_private = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o077 == 0;
    assert!(is_private(&home.state_file("")) && is_private(&home.state_file("gateway.json")));

    let mut written = gateway.stop();
    assert_says(&written, "claude-sonnet-5: learned the limit of 4000 requests a minute");
    assert_says(&written, "a call was refused or failed (requests); the API asks for a wait of 300ms");
    assert_says(&written, "s: the API has just refused a call (requests)");
    for file in fs::read_dir(home.state_file("")).unwrap().map(|entry| entry.unwrap().path()) {
        assert!(is_private(&file), "{file:?}");
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        // The journal alone names the organization.
        written += &if file.ends_with("journal.sqlite") { text.replace("org-of-ours", "") } else { text };
    }
    assert!([KEY, PROMPT, "org-of-ours"].iter().all(|secret| !written.contains(secret)), "{written}");
}

/// With a limit of one request a minute, a second call cannot start while the first still runs.
#[track_caller]
fn assert_knows_the_limit(home: &Home, api: &Api) {
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let _running = (gateway.send(&call()), api.hold());
    let reply = gateway.exchange(api, &call().with("paceline-deadline", 5), &[]);
    assert_says(&assert_own_error(&reply, 429, "rate_limit_error", "deadline"), "the requests limit");
}

#[test]
fn limits_are_remembered_across_a_restart() {
    let (home, api) = (Home::new(""), Api::start());
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    gateway.exchange(&api, &call(), &[success_with_limit(1, 0).with("anthropic-organization-id", "org")]);
    gateway.stop();
    assert_knows_the_limit(&home, &api);
}

#[test]
fn limits_saved_in_the_first_format_still_load() {
    let (home, api) = (Home::new(""), Api::start());
    Gateway::start(&mut home.serve(&api.url())).stop();
    fs::write(home.state_file("secret"), [b'0'; 32]).unwrap();
    fs::write(home.state_file("limits.json"), include_str!("limits-format-1.json")).unwrap();
    assert_knows_the_limit(&home, &api);
}

#[test]
fn damaged_limits_are_learned_afresh() {
    let (home, api) = (Home::new(""), Api::start());
    Gateway::start(&mut home.serve(&api.url())).stop();
    fs::write(home.state_file("limits.json"), "{\"format\":1,\"ke").unwrap();
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    assert_eq!(gateway.exchange(&api, &call(), &[success()]).status(), 200);
    assert_says(&gateway.stop(), "learning the limits afresh");
}

#[test]
fn on_a_signal_waiting_calls_are_turned_away_and_running_ones_finish() {
    for signal in [Signal::TERM, Signal::INT] {
        let (mut gateway, api) = Gateway::with("max_in_flight = 1");
        let mut idle = gateway.send(&call().with("paceline-priority", "none"));
        idle.read();
        let (mut running, mut upstream) = (gateway.send(&call()), api.hold());
        let mut queued = gateway.send(&call());
        gateway.process.wait_for("holding calls");
        assert_eq!(gateway.health(), 200);

        gateway.process.signal(signal);
        idle.assert_closed();
        for reply in [queued.read(), gateway.exchange(&api, &call(), &[])] {
            assert_own_error(&reply, 503, "api_error", "shutting_down");
            assert_eq!([reply.header("x-should-retry"), reply.header("connection")], ["true", "close"]);
        }
        assert_eq!(gateway.health(), 503);
        upstream.send(&success());
        assert_eq!(running.read().body, success().body);
        assert!(gateway.process.finish().0.success());
    }
}

#[test]
fn calls_that_outlast_the_set_time_are_cut_off_and_leave_their_letters() {
    let (home, api) = (Home::new("shutdown_seconds = 0.1"), Api::start());
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let (mut unanswered, _upstream) = (gateway.send(&call()), api.hold());
    let (mut streaming, mut upstream) = (gateway.send(&call()), api.hold());
    upstream.send(&stream()).send_chunk(START);
    streaming.read_head();
    assert_says(&gateway.stop(), "time is up");
    assert_own_error(&unanswered.read(), 502, "api_error", "interrupted");
    streaming.assert_receives(START);
    streaming.assert_closed();
    let journal = paceline_journal::Reader::open(home.state_file("journal.sqlite")).unwrap();
    let mut rows = 0;
    journal.for_each(0, |_| rows += 1).unwrap();
    let letters = journal.letters(9).unwrap();
    assert_eq!((rows, letters.iter().filter(|letter| letter.may_have_run).count()), (2, 2));
}

#[test]
fn a_second_signal_ends_it_at_once() {
    let (mut gateway, api) = Gateway::with("shutdown_seconds = 600");
    let _running = (gateway.send(&call()), api.hold());
    gateway.process.signal(Signal::INT);
    gateway.process.wait_for("stopping");
    gateway.process.insist(Signal::TERM);
    assert_says(&gateway.process.finish().1, "told again to stop");
}

#[test]
fn two_signals_at_once_are_one_request_to_stop() {
    let (mut gateway, api) = Gateway::with("");
    let (mut running, mut upstream) = (gateway.send(&call()), api.hold());
    [Signal::INT, Signal::TERM].into_iter().for_each(|signal| gateway.process.signal(signal));
    gateway.process.wait_for("stopping");
    upstream.send(&success());
    assert_eq!(running.read().status(), 200);
    assert!(!gateway.process.finish().1.contains("told again"));
}

#[test]
fn large_bodies_do_not_outgrow_a_limit_on_memory() {
    let (mut home, api) = (Home::new("max_in_flight = 1"), Api::start());
    home.prelude = "ulimit -d 524288";
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let request = call().with_body(call().text().replace(PROMPT, &"word ".repeat(6 << 20)));
    let running = (gateway.send(&call()), api.hold());
    let address = gateway.address;
    let send = || Peer::connect(address).send(&request.clone().with("paceline-deadline", 1)).read().status();
    let statuses =
        std::thread::scope(|scope| [(); 20].map(|()| scope.spawn(send)).map(|it| it.join().unwrap()));
    assert_eq!((statuses, gateway.health()), ([429; 20], 200));
    drop(running);
}

#[test]
fn stalled_uploads_give_way() {
    let (gateway, api) = Gateway::with("max_queued_megabytes = 1");
    let start = Message {
        body: vec![b' '; 100 << 10],
        ..call().without("content-length").with("content-length", 128 << 20)
    };
    let _stalled = [(); 4].map(|()| gateway.send(&start));
    let request = call().with_body(call().text().replace(PROMPT, &"word ".repeat(20_000)));
    assert_eq!(gateway.exchange(&api, &request, &[success()]).status(), 200);
}
