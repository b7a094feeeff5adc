//! Each outsized input meets a limit, under a cap on peak memory, while an ordinary call still goes through.

use std::{
    io::{Read, Write},
    thread,
};

use crate::{gauges::eventually, support::*};

const MEGABYTE: usize = 1 << 20;

#[track_caller]
fn assert_serves_others(gateway: &Gateway, api: &Api) {
    assert_eq!(gateway.exchange(api, &call().with_key("another"), &[success()]).status(), 200);
}

/// A request with `extra` as one more member.
fn call_with(extra: &str) -> Message {
    call().with_body(format!(r#"{{"model":"claude-sonnet-5","messages":[],"extra":{extra}}}"#))
}

/// Gzip members may be joined, so a huge text need not be made.
fn bomb(start: &str, filler: &str, megabytes: usize, end: &str) -> Vec<u8> {
    let mut encoder = flate2::read::GzEncoder::new(
        std::io::Cursor::new(filler.repeat(MEGABYTE / filler.len())),
        flate2::Compression::best(),
    );
    let mut member = Vec::new();
    encoder.read_to_end(&mut member).unwrap();
    [gzip(start), member.repeat(megabytes), gzip(end)].concat()
}

#[test]
fn a_head_over_32_kb_or_100_headers_is_refused() {
    let (gateway, api) = Gateway::with("");
    let padded = |bytes: usize| call().with("x-padding", "x".repeat(bytes));
    let many = (0..100).fold(call(), |request, index| request.with(&format!("x-{index}"), index));
    for request in [padded(33 << 10), many] {
        assert_eq!(gateway.send(&request).read_head().status(), 431);
    }
    assert_eq!(gateway.exchange(&api, &padded(31 << 10), &[success()]).status(), 200);
}

#[test]
fn a_reply_with_too_large_a_head_counts_as_interrupted() {
    let (gateway, api) = Gateway::with("");
    let many = (0..100).fold(success(), |reply, index| reply.with(&format!("x-{index}"), index));
    assert_own_error(&gateway.exchange(&api, &call(), &[many]), 502, "api_error", "interrupted");
    let (mut caller, mut upstream) = (gateway.send(&call()), api.hold());
    // The gateway may hang up before it has all been written.
    _ = write!(upstream.0.get_mut(), "HTTP/1.1 200 OK\r\nx-padding: {}", "x".repeat(MEGABYTE));
    assert_own_error(&caller.read(), 502, "api_error", "interrupted");
}

#[test]
fn deep_and_wide_bodies_are_paced_and_filed_in_little_memory() {
    let (gateway, api) = Gateway::with("max_attempts = 1\n[journal]\nkeep_bodies = true");
    let deep = ["[".repeat(MEGABYTE), "]".repeat(MEGABYTE)].concat();
    let wide = format!("[{}0]", r#"{"":0},"#.repeat(MEGABYTE));
    let escapes = format!("[{}\"{}\"]", r#""\n","#.repeat(MEGABYTE - 99), "x".repeat(256));
    for (extra, letters) in [deep, wide, escapes].iter().zip(1..) {
        let reply = gateway.exchange(&api, &call_with(extra), &[overloaded()]);
        assert_eq!((reply.status(), &*reply.header("paceline-attempts")), (529, "1"));
        assert!(eventually(PATIENCE, || gateway.metric("dead_letters") == letters));
        assert_serves_others(&gateway, &api);
    }
    gateway.assert_stayed_under(300.0);
}

#[test]
fn a_large_body_is_filed_before_its_stream_is_seen_to_fail() {
    let (gateway, api) = Gateway::with("[journal]\nkeep_bodies = true");
    let mut caller = gateway.send(&call_with(&format!("\"{}\"", "x".repeat(MEGABYTE))));
    api.hold().send(&stream()).send_chunk(START).send_chunk(OVERLOADED_EVENT).send_chunk("");
    assert!(caller.read().text().ends_with(OVERLOADED_EVENT));
    assert_eq!(gateway.metric("dead_letters"), 1);
}

#[test]
fn many_requests_that_expand_hugely_go_to_the_api_unread() {
    let (gateway, api) = Gateway::with("");
    let body = bomb(r#"{"model":"claude-sonnet-5","system":""#, "x", 120, "\"}");
    let request = call().with("content-encoding", "gzip").with_body(body);
    let mut callers: Vec<_> = (0..24).map(|_| gateway.send(&request)).collect();
    let mut other = gateway.send(&call());
    let order: Vec<_> = (0..=callers.len()).map(|_| api.answer(&success()).body).collect();
    assert_eq!(order.iter().filter(|body| **body == request.body).count(), callers.len());
    assert_ne!(order.last(), Some(&call().body), "the ordinary call waited for them all");
    assert_eq!(other.read().header("paceline-attempts"), "1");
    assert!(callers.iter_mut().all(|caller| caller.read().header("paceline-attempts").is_empty()));
    gateway.assert_stayed_under(150.0);
}

#[test]
fn many_replies_that_expand_hugely_are_relayed_unread() {
    let (gateway, api) = Gateway::with("max_attempts = 1");
    let json = |status| Message::reply(status).with("content-type", "application/json");
    let replies = [
        (stream().without("transfer-encoding"), bomb(START, PING, 1000, STOP)),
        (json(200), bomb(r#"{"content":[""#, "x", 1000, r#""],"usage":{"output_tokens":1}}"#)),
        (json(400), bomb(r#"{"error":{"message":""#, "x", 1000, "\"}}")),
    ];
    for (head, body) in replies {
        let reply = head.with("content-encoding", "gzip").with_body(body);
        let calls: Vec<_> = (0..4).map(|_| (gateway.send(&call()), api.hold())).collect();
        thread::scope(|scope| {
            for (mut caller, mut upstream) in calls {
                let reply = &reply;
                scope.spawn(move || _ = upstream.send(reply));
                scope.spawn(move || assert!(caller.read().body == reply.body));
            }
            assert_serves_others(&gateway, &api);
        });
    }
    // Had their ends been read, their output would be counted. Only the ordinary calls' is.
    assert!(eventually(PATIENCE, || gateway.metric("calls_total") == 15));
    assert!(gateway.metric("tokens_total") <= 3 * (9 + 16) + 4 * (9 + 1));
    assert_eq!(gateway.metric("failures_total"), 0);
    gateway.assert_stayed_under(100.0);
}

#[test]
fn an_endless_stream_line_or_error_is_relayed_as_it_comes() {
    let (gateway, api) = Gateway::with("");
    let megabyte = "x".repeat(MEGABYTE);
    for head in [stream(), Message::reply(400).chunked()] {
        let (mut caller, mut upstream) = (gateway.send(&call()), api.hold());
        thread::scope(|scope| {
            scope.spawn(|| {
                upstream.send(&head).send_chunk("data: ");
                (0..200).for_each(|_| _ = upstream.send_chunk(&megabyte));
            });
            assert_eq!(caller.read_head().status(), head.status());
            // Meanwhile this caller reads nothing, so the upstream has to wait for it.
            assert_serves_others(&gateway, &api);
            let mut received = 0;
            while received < 200 * MEGABYTE {
                received += caller.read_chunk().len();
            }
        });
    }
    gateway.assert_stayed_under(100.0);
}

#[test]
fn a_flood_of_queued_bodies_is_turned_away() {
    let (gateway, api) = Gateway::with("max_in_flight = 1\nmax_queued_megabytes = 8");
    // Keys whose organization is unknown would share the one slot.
    gateway.exchange(&api, &call(), &[success().with("anthropic-organization-id", "flooded")]);
    let _running = (gateway.send(&call()), api.hold());
    let request = call_with(&format!("\"{}\"", "x".repeat(MEGABYTE - 99)));
    let _queued: Vec<_> = (0..8).map(|_| gateway.send(&request)).collect();
    assert!(eventually(PATIENCE, || gateway.metric("queue_depth") == 8));
    for _ in 0..20 {
        assert_own_error(&gateway.send(&request).read(), 429, "rate_limit_error", "queue_full");
    }
    assert_serves_others(&gateway, &api);
    gateway.assert_stayed_under(100.0);
}

#[test]
fn bodies_that_wait_in_no_queue_are_limited_too() {
    let (gateway, api) = Gateway::with("max_queued_megabytes = 8");
    let request = call().with_body(vec![b'x'; 16 * MEGABYTE]);
    // The second round shows that the first has given all its room back.
    for _ in 0..2 {
        let (mut callers, mut upstreams) = (Vec::new(), Vec::new());
        for _ in 0..16 {
            callers.push(gateway.send(&request));
            // Left unread, so that the gateway has to keep it.
            upstreams.push(api.accept());
        }
        assert_own_error(&gateway.send(&request).read(), 429, "rate_limit_error", "queue_full");
        assert_serves_others(&gateway, &api);
        for (mut caller, mut upstream) in callers.into_iter().zip(upstreams) {
            upstream.read();
            upstream.send(&success());
            assert_eq!(caller.read().status(), 200);
        }
    }
    gateway.assert_stayed_under(500.0);
}

#[test]
fn a_flood_of_news_does_not_flood_the_log() {
    let (gateway, api) = Gateway::with("");
    for index in 0..400 {
        let reply = success_with_limit(50, 49).with("anthropic-organization-id", format!("org-{index}"));
        gateway.exchange(&api, &call().with_key(&index.to_string()), &[reply]);
    }
    let log = gateway.stop();
    assert_says(&log, "are left out");
    assert!(log.lines().count() < 310, "{log}");
}

#[test]
fn idle_connections_to_the_admin_port_leave_descriptors_for_calls() {
    let (mut home, api) = (Home::new(""), Api::start());
    home.prelude = "ulimit -n 128";
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    let mut idle: Vec<_> = (0..200).map(|_| Peer::connect(gateway.admin())).collect();
    assert_eq!(gateway.health(), 200);
    assert_serves_others(&gateway, &api);
    assert!(gateway.descriptors() < 96);
    idle[0].assert_closed();
}
