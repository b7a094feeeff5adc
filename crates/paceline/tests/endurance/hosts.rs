//! Calls go to the upstream alone, and never round in a circle.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use crate::support::*;

fn paced_and_not() -> [Message; 2] {
    [call(), Message::request("GET", "/v1/models")]
}

#[test]
fn no_target_or_header_chooses_the_host() {
    let ((gateway, api), decoy) = (Gateway::with(""), Api::start());
    let there = decoy.address;
    for method in ["POST", "GET"] {
        for (target, path) in [
            ("/v1/messages".to_owned(), None),
            (format!("http://{there}/v1/messages"), Some("/v1/messages")),
            (format!("https://{there}/v1/messages?a"), Some("/v1/messages?a")),
            (format!("http://{}@{there}/x", api.address), Some("/x")),
            (format!("http://{there}"), Some("/")),
            (format!("//{there}/v1/messages"), None),
            (format!("/@{there}/"), None),
            (format!("/\\{there}/"), None),
            (format!("/../http://{there}/"), None),
        ] {
            let mut request =
                Message { line: format!("{method} {target} HTTP/1.1"), ..call().without("host") };
            for name in ["host", "x-forwarded-host", "x-original-url", "alt-used"] {
                request = request.with(name, there);
            }
            let mut caller = gateway.send(&request.with("forwarded", format!("host={there}")));
            let seen = api.answer(&success());
            assert_eq!(seen.line, format!("{method} {} HTTP/1.1", path.unwrap_or(&target)));
            assert_eq!((seen.header("host"), caller.read().status()), (api.address.to_string(), 200));
        }
    }
    for (method, target) in [
        ("CONNECT", there.to_string()),
        ("CONNECT", format!("http://{there}/")),
        ("GET", there.to_string()),
        ("GET", format!("@{there}/")),
        ("OPTIONS", "*".to_owned()),
    ] {
        assert_eq!(gateway.exchange(&api, &Message::request(method, &target), &[]).status(), 400, "{target}");
    }
    decoy.assert_idle();
}

#[test]
fn no_reply_sends_the_gateway_elsewhere() {
    let ((gateway, api), decoy) = (Gateway::with(""), Api::start());
    for status in [301, 302, 303, 305, 307, 308, 421] {
        let reply = Message::reply(status).with("location", decoy.url()).with_body("");
        let reply = [reply.with("alt-svc", format!("http/1.1=\"{}\"", decoy.address))];
        for request in paced_and_not() {
            let relayed = gateway.exchange(&api, &request, &reply);
            assert_eq!((relayed.status(), relayed.header("location")), (status, decoy.url()));
        }
    }
    decoy.assert_idle();
}

/// An address that can be named as an upstream before it is known where it leads.
struct Forwarder(TcpListener);

impl Forwarder {
    fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    fn lead_to(self, address: SocketAddr) {
        let pour = |from: &TcpStream, to: &TcpStream| {
            let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
        };
        // Few, so that a loop which is not caught still ends.
        thread::spawn(move || {
            for near in self.0.incoming().flatten().take(20) {
                let far = TcpStream::connect(address).unwrap();
                pour(&near, &far);
                pour(&far, &near);
            }
        });
    }
}

/// With one slot, a call that queued behind itself would never be answered.
fn gateway_before(upstream: &str) -> (Gateway, Home) {
    let home = Home::new("max_in_flight = 1");
    (Gateway::start(&mut home.serve(upstream)), home)
}

#[track_caller]
fn assert_loop_is_caught(gateway: &mut Gateway) {
    for (request, attempts) in paced_and_not().iter().zip(["1", ""]) {
        let reply = gateway.send(request).read();
        assert_says(&assert_own_error(&reply, 508, "api_error", "loop"), "--upstream");
        assert_eq!([reply.header("x-should-retry"), reply.header("paceline-attempts")], ["false", attempts]);
    }
    gateway.process.wait_for("leads back to this gateway");
}

#[test]
fn a_gateway_that_reaches_itself_through_a_forwarder_says_so() {
    let forwarder = Forwarder::new();
    let (mut gateway, _home) = gateway_before(&format!("http://localhost:{}", forwarder.port()));
    forwarder.lead_to(gateway.address);
    assert_loop_is_caught(&mut gateway);
}

#[test]
fn a_gateway_that_reaches_itself_by_another_name_says_so() {
    // Bound but not listening, so that the port stays ours until the gateway shares it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (home, address) = (Home::new(""), socket.local_addr().unwrap());
    let mut command = home.serve(&format!("http://127.1:{}", address.port()));
    assert_loop_is_caught(&mut Gateway::start(command.args(["--listen", &address.to_string()])));
}

#[test]
fn two_gateways_that_point_at_each_other_say_so() {
    let forwarder = Forwarder::new();
    let (mut first, _home) = gateway_before(&format!("http://127.0.0.1:{}", forwarder.port()));
    let (mut second, _home) = gateway_before(&format!("http://{}", first.address));
    forwarder.lead_to(second.address);
    assert_loop_is_caught(&mut first);
    assert_loop_is_caught(&mut second);
}

#[test]
fn a_chain_of_two_gateways_works_and_each_is_known_in_a_joined_header() {
    let (far, api) = Gateway::with("");
    let (near, _home) = gateway_before(&format!("http://{}", far.address));
    for request in paced_and_not() {
        let mut caller = near.send(&request.clone().with("via", "1.1 office"));
        let via = api.answer(&success()).header("via");
        assert_eq!(caller.read().body, success().body);
        assert!(via.starts_with("1.1 office|") && via.matches("|1.1 paceline-").count() == 2, "{via}");
        for gateway in [&near, &far] {
            let returned = request.clone().with("via", via.replace('|', ", "));
            assert_eq!(gateway.exchange(&api, &returned, &[]).status(), 508);
        }
    }
}
