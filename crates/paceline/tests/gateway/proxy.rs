//! What goes in comes out.

use crate::support::*;

/// Headers are handled apart for a paced call and for any other.
fn paced_and_not() -> [Message; 2] {
    [call(), Message::request("GET", "/v1/models")]
}

#[test]
fn any_method_path_query_and_status_pass() {
    let (gateway, api) = Gateway::with("");
    for (method, target, status) in [
        ("GET", "/v1/models?limit=2&after_id=a%2Fb&x", 200),
        ("POST", "/v1/messages?beta=true", 201),
        ("POST", "/v1/messages/count_tokens", 429),
        ("DELETE", "/v1/files/../f%20g//", 404),
        ("PATCH", "/", 500),
        ("PURGE", "/v1/messages", 418),
    ] {
        let request = Message { line: format!("{method} {target} HTTP/1.1"), ..call() };
        let mut caller = gateway.send(&request);
        let seen = api.answer(&Message::reply(status).with_body(*b"\xff\0 not JSON"));
        assert_eq!((seen.line, seen.body), (request.line, request.body));
        let reply = caller.read();
        assert_eq!((reply.status(), &reply.body[..]), (status, &b"\xff\0 not JSON"[..]));
    }
}

#[test]
fn end_to_end_headers_pass_both_ways_and_only_via_is_added() {
    let (gateway, api) = Gateway::with("");
    let ends = |message: Message, own: &[&str]| {
        let mut headers = message.headers;
        headers.retain(|(name, _)| !own.iter().any(|own| name.starts_with(own)));
        headers.sort_by(|a, b| a.0.cmp(&b.0));
        headers
    };
    for request in paced_and_not() {
        let request = request.with("anthropic-beta", "b").with("x-name", "Zoë").with("anthropic-beta", "a,c");
        let reply = success().with("set-cookie", "b=2").with("request-id", "req_1").with("set-cookie", "a=1");
        let mut caller = gateway.send(&request);
        let seen = api.answer(&reply);
        assert_eq!(seen.header("host"), api.address.to_string());
        assert_eq!(ends(seen, &["host", "via"]), ends(request, &["host"]));
        assert_eq!(ends(caller.read(), &["paceline-"]), ends(reply, &["connection"]));
    }
}

#[test]
fn hop_by_hop_headers_and_our_own_stop_at_the_gateway() {
    let (gateway, api) = Gateway::with("");
    let hops = [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5"), ("upgrade", "h2c")];
    let outward = [("te", "trailers"), ("proxy-authorization", "Basic eDp5")];
    let ours = [("paceline-priority", "Interactive"), ("paceline-tenant", "a"), ("paceline-deadline", "9.5")];
    let add = |message: Message, &(name, value): &(&str, &str)| message.with(name, value);
    let request_only = [&hops[..], &outward, &ours].concat();
    for request in paced_and_not() {
        let mut caller = gateway.send(&request_only.iter().fold(request, add));
        let seen = api.answer(&hops.iter().fold(success(), add));
        request_only.iter().for_each(|(name, _)| assert_eq!(seen.header(name), "", "{name}"));
        let reply = caller.read();
        hops.iter().for_each(|(name, _)| assert_eq!(reply.header(name), "", "{name}"));
    }
}

#[test]
fn replies_with_no_body_keep_their_length_and_their_connection() {
    let (gateway, api) = Gateway::with("");
    let mut caller = Peer::connect(gateway.address);
    for (method, status, length) in [("HEAD", 200, "1234"), ("DELETE", 204, ""), ("GET", 200, "0")] {
        caller.send(&Message::request(method, "/api/hello"));
        let reply = Message::reply(status);
        api.answer(&if length.is_empty() { reply } else { reply.with("content-length", length) });
        let reply = caller.read_head();
        assert_eq!((reply.status(), &*reply.header("content-length")), (status, length));
    }
}

#[test]
fn a_redirect_is_relayed_and_not_followed() {
    let (gateway, api) = Gateway::with("");
    let elsewhere = format!("{}/elsewhere", api.url());
    for request in paced_and_not() {
        let reply = gateway.exchange(&api, &request, &[Message::reply(307).with("location", &elsewhere)]);
        assert_eq!((reply.status(), &reply.header("location")), (307, &elsewhere));
    }
}

#[test]
fn an_upstream_with_a_path_is_put_before_each_request() {
    let (home, api) = (Home::new(""), Api::start());
    let gateway = Gateway::start(&mut home.serve(&format!("{}/claude/", api.url())));
    let _caller = gateway.send(&call());
    assert_eq!(api.answer(&success()).line, "POST /claude/v1/messages HTTP/1.1");
}

#[test]
fn a_compressed_error_keeps_its_bytes_and_labels_and_is_understood() {
    let (gateway, api) = Gateway::with("max_attempts = 1");
    for (plain, cause) in [
        (error(404, "not_found_error", "model: x"), ""),
        (error(400, "invalid_request_error", "Your credit balance is too low"), "spend_cap"),
    ] {
        let sent = plain.clone().with("content-encoding", "gzip").with_body(gzip(plain.body));
        let reply = gateway.exchange(&api, &call(), std::slice::from_ref(&sent));
        assert_eq!((reply.status(), &reply.body), (sent.status(), &sent.body));
        assert_eq!([reply.header("content-encoding"), reply.header("paceline-cause")], ["gzip", cause]);
    }
}

#[test]
fn a_compressed_request_is_paced_and_sent_as_it_came() {
    let (gateway, api) = Gateway::with("");
    let request = call().with("content-encoding", "gzip").with_body(gzip(call().body));
    assert_eq!(gateway.exchange(&api, &request, &[success()]).header("paceline-attempts"), "1");
}

#[test]
fn accept_encoding_is_narrowed_only_where_the_reply_must_be_read() {
    let (gateway, api) = Gateway::with("");
    let [paced, other] = paced_and_not();
    for (request, offered, expected) in [
        (&paced, "br, gzip;q=0.5, zstd", "gzip;q=0.5"),
        (&paced, "zstd", "identity"),
        (&paced, "gzip,deflate", "gzip,deflate"),
        (&other, "br, zstd", "br, zstd"),
    ] {
        let _caller = gateway.send(&request.clone().with("accept-encoding", offered));
        assert_eq!(api.answer(&success()).header("accept-encoding"), expected);
    }
}

#[test]
fn an_upload_streams_through() {
    let (gateway, api) = Gateway::with("");
    for method in ["POST", "GET"] {
        let mut caller = gateway.send(&Message::request(method, "/v1/files").chunked());
        caller.send_chunk("first part");
        let mut upstream = api.accept();
        assert_eq!(upstream.read_head().header("transfer-encoding"), "chunked");
        upstream.assert_receives("first part");
        caller.send_chunk("second part").send_chunk("");
        upstream.assert_receives("second part");
        upstream.assert_receives("");
        upstream.send(&success());
        assert_eq!(caller.read().status(), 200);
    }
}

#[test]
fn a_chunked_call_that_waits_to_be_asked_for_its_body_is_sent_whole() {
    let (gateway, api) = Gateway::with("");
    let mut caller = gateway.send(&call().chunked().with("expect", "100-continue"));
    assert_eq!(caller.read_head().status(), 100);
    caller.send_chunk(&call().body[..9]).send_chunk(&call().body[9..]).send_chunk("");
    assert_eq!(api.answer(&success()).body, call().body);
    assert_eq!(caller.read().header("paceline-attempts"), "1");
}

#[test]
fn a_body_that_is_no_request_is_left_for_the_api_to_judge() {
    let (gateway, api) = Gateway::with("");
    let refusal = [error(400, "invalid_request_error", "The request body is not valid JSON")];
    for body in [&b"{\"model\": "[..], b"", b"[]", b"\xff\xfe"] {
        assert_eq!(gateway.exchange(&api, &call().with_body(body), &refusal).body, refusal[0].body);
    }
}

#[test]
fn a_reply_reports_its_wait_attempts_and_headroom() {
    let (gateway, api) = Gateway::with("");
    let replies = [overloaded().with("retry-after-ms", 150), success_with_limit(4000, 1000)];
    let reply = gateway.exchange(&api, &call(), &replies);
    let reported = ["attempts", "headroom", "cause"].map(|name| reply.header(&format!("paceline-{name}")));
    assert_eq!(reported, ["2", "0.250", ""]);
    assert!(reply.header("paceline-queue-ms").parse::<u64>().unwrap() >= 100);
}
