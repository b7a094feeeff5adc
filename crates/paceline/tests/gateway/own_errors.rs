//! The calls that Paceline answers itself, always in the API's envelope.

use std::{net::Shutdown, sync::mpsc, thread};

use crate::support::*;

#[test]
fn an_invalid_header_of_ours_is_named_with_the_allowed_values() {
    let (gateway, api) = Gateway::with("");
    for (request, name, allowed) in [
        (
            call().with("paceline-priority", "urgent"),
            "paceline-priority",
            "interactive, normal and background",
        ),
        (call().with("paceline-deadline", "-1"), "paceline-deadline", "0 to 86400 seconds"),
        (call().with("paceline-deadline", "NaN"), "paceline-deadline", "0 to 86400 seconds"),
        (call().with("paceline-tenant", "x".repeat(129)), "paceline-tenant", "1 to 128 bytes"),
        (call().with("paceline-tenant", "a").with("paceline-tenant", "b"), "paceline-tenant", "only once"),
        (call().with("paceline-prio", "normal"), "paceline-prio ", "paceline-priority, paceline-tenant"),
    ] {
        let reply = gateway.exchange(&api, &request, &[]);
        let message = assert_own_error(&reply, 400, "invalid_request_error", "invalid_header");
        assert_says(&message, name);
        assert_says(&message, allowed);
    }
}

#[test]
fn a_request_for_a_tunnel_is_refused() {
    let (gateway, api) = Gateway::with("");
    let reply = gateway.exchange(&api, &Message::request("CONNECT", &api.address.to_string()), &[]);
    assert_own_error(&reply, 400, "invalid_request_error", "not_a_path");
}

#[test]
fn a_body_over_128_mb_is_refused_whether_or_not_it_states_its_length() {
    let (gateway, api) = Gateway::with("");
    let head = || Message::request("POST", "/v1/messages");
    let megabyte = vec![b' '; 1 << 20];
    // Like most clients, these two send everything before they read.
    let mut stated = gateway.send(&head().with("content-length", 129 << 20));
    (0..129).for_each(|_| _ = stated.write(&megabyte));
    let mut chunked = gateway.send(&head().chunked().with("expect", "100-continue"));
    assert_eq!(chunked.read_head().status(), 100);
    (0..160).for_each(|_| _ = chunked.send_chunk(&megabyte));
    let asking = gateway.send(&head().with("content-length", 129 << 20).with("expect", "100-continue"));
    for mut caller in [stated, chunked, asking] {
        let reply = caller.read();
        assert_own_error(&reply, 413, "request_too_large", "oversize");
        assert_eq!(reply.header("x-should-retry"), "false");
    }
    api.assert_idle();
}

#[test]
fn a_body_that_ends_early_is_not_sent() {
    let (gateway, api) = Gateway::with("");
    let mut caller = gateway.send(&call().without("content-length").with("content-length", 9999));
    caller.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_own_error(&caller.read(), 400, "invalid_request_error", "body_cut_short");
    api.assert_idle();
}

/// The cause is the limit that calls wait for, and the error code says why this one could not.
#[track_caller]
fn assert_turned_away(reply: &Message, reason: &str) -> String {
    assert!(reply.header("retry-after").parse::<u32>().unwrap() >= 1);
    let told = ["x-should-retry", "paceline-cause", "paceline-attempts"].map(|name| reply.header(name));
    assert_eq!(told, ["true", "concurrency", "0"]);
    assert_own_error(reply, 429, "rate_limit_error", reason)
}

#[test]
fn a_full_queue_turns_new_calls_away() {
    let (mut gateway, api) = Gateway::with("max_in_flight = 1\nmax_queued_calls = 1");
    let _running = (gateway.send(&call()), api.hold());
    let _queued = gateway.send(&call());
    gateway.process.wait_for("holding calls");
    assert_says(
        &assert_turned_away(&gateway.exchange(&api, &call(), &[]), "queue_full"),
        "the queue is full",
    );
}

#[test]
fn a_call_that_cannot_start_by_its_deadline_is_turned_away() {
    let (gateway, api) = Gateway::with("max_in_flight = 1");
    let _running = (gateway.send(&call()), api.hold());
    let reply = gateway.exchange(&api, &call().with("paceline-deadline", 0.2), &[]);
    assert_says(&assert_turned_away(&reply, "deadline"), "before its deadline");
}

#[test]
fn an_unreachable_upstream_is_tried_again_and_then_named() {
    // Bound but not listening, so that the port stays ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (home, url) = (Home::new("max_attempts = 3"), format!("http://{}", socket.local_addr().unwrap()));
    let gateway = Gateway::start(&mut home.serve(&url));
    for (request, told) in [(call(), ["3", "false"]), (Message::request("GET", "/v1/models"), ["", ""])] {
        let reply = gateway.send(&request).read();
        assert_says(&assert_own_error(&reply, 502, "api_error", "unreachable"), &url);
        assert_eq!([reply.header("paceline-attempts"), reply.header("x-should-retry")], told);
    }
}

#[test]
fn three_thousand_calls_at_once_finish_with_1024_descriptors() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum }).unwrap();
    let (mut home, api) = (Home::new(""), Api::start());
    home.prelude = "ulimit -n 1024";
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let (sender, callers) = mpsc::channel();
    let address = gateway.address;
    thread::spawn(move || {
        for _ in 0..3000 {
            let mut caller = Peer::connect(address);
            caller.send(&call());
            sender.send(caller).unwrap();
        }
    });
    (0..3000).for_each(|_| _ = api.answer(&success_with_limit(1_000_000, 999_000)));
    // Collected first, since a caller that closed its connection would make room.
    let mut callers: Vec<_> = callers.iter().collect();
    assert!(callers.iter_mut().all(|caller| caller.read().status() == 200));
}
