//! The emulator over a real socket.

use std::{net::SocketAddr, time::Duration};

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use paceline_emulator::{Emulator, OutageKind, Settings, count_tokens};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

const KEY: (&str, &str) = ("x-api-key", "test");
const MESSAGES: &str = "POST /v1/messages";

struct Server {
    emulator: Emulator,
    address: SocketAddr,
}

impl Server {
    async fn start(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings =
            Settings { first_token_seconds: 0.0, tokens_per_second: 1e6, ..Settings::default() };
        change(&mut settings);
        let emulator = Emulator::new(settings).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(emulator.clone().serve(listener));
        Self { emulator, address }
    }

    async fn send(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: impl ToString,
    ) -> hyper::Result<Response<Incoming>> {
        let socket = TokioIo::new(TcpStream::connect(self.address).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        let (method, path) = route.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        sender.send_request(request.body(Full::<bytes::Bytes>::from(body.to_string())).unwrap()).await
    }

    async fn json(&self, route: &str, headers: &[(&str, &str)], body: impl ToString) -> Response<Value> {
        let (head, body) = self.send(route, headers, body).await.unwrap().into_parts();
        Response::from_parts(head, serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap())
    }

    /// The events of a stream, and whether it ended cleanly.
    async fn events(&self, headers: &[(&str, &str)], mut body: Value) -> (Vec<Value>, bool) {
        body["stream"] = json!(true);
        let mut stream = self.send(MESSAGES, headers, body).await.unwrap().into_body();
        let mut bytes = Vec::new();
        let clean = loop {
            match stream.frame().await {
                Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap()),
                end => break end.is_none(),
            }
        };
        let data = str::from_utf8(&bytes).unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
        (data.map(|data| serde_json::from_str(data).unwrap()).collect(), clean)
    }
}

fn hello(mut fields: Value) -> Value {
    let usual = json!({ "model": "claude-sonnet-5", "max_tokens": 999, "messages": [{ "role": "user", "content": "Hello" }] });
    for (name, value) in usual.as_object().unwrap() {
        fields.as_object_mut().unwrap().entry(name).or_insert(value.clone());
    }
    fields
}

fn tools() -> Value {
    let schema =
        json!({ "type": "object", "properties": { "unit": { "enum": ["C", "F"] } }, "required": ["unit"] });
    json!([{ "name": "weather", "input_schema": schema }, { "name": "time", "input_schema": {} }])
}

fn joined(events: &[Value], field: &str) -> String {
    events.iter().filter_map(|event| event["delta"][field].as_str()).collect()
}

#[tokio::test]
async fn a_reply_agrees_with_its_usage_the_token_count_and_the_statistics() {
    let server = Server::start(|_| ()).await;
    let reply = server.json("POST /v1/messages?beta=true", &[KEY], hello(json!({}))).await;
    assert_eq!(reply.headers()["anthropic-ratelimit-requests-remaining"], "999");
    let (text, usage) = (reply.body()["content"][0]["text"].as_str().unwrap(), &reply.body()["usage"]);
    assert_eq!(usage["output_tokens"], count_tokens(text));

    let count = server.json("POST /v1/messages/count_tokens", &[KEY], hello(json!({}))).await;
    assert_eq!(count.body()["input_tokens"], usage["input_tokens"]);
    let stats = server.json("GET /emulator/stats", &[], "").await.into_body();
    assert_eq!((&stats["finished"], &stats["output_tokens"]), (&json!(1), &usage["output_tokens"]));
}

#[tokio::test]
async fn a_stream_has_the_real_sequence_of_events() {
    let server = Server::start(|_| ()).await;
    let (events, clean) =
        server.events(&[KEY, ("emulator-output-tokens", "300")], hello(json!({ "tools": tools() }))).await;
    let mut names: Vec<_> =
        events.iter().map(|event| event["type"].as_str().unwrap().replace("content_block_", "")).collect();
    names.dedup();
    assert_eq!(
        names.join(" "),
        "message_start start ping delta stop start delta stop message_delta message_stop"
    );
    assert_eq!(joined(&events, "partial_json"), r#"{"unit":"C"}"#);
    assert_eq!(joined(&events, "stop_reason"), "tool_use");
    assert_eq!(events[events.len() - 2]["usage"]["output_tokens"], 300);
    assert!(clean);
}

#[tokio::test]
async fn content_follows_max_tokens_and_tool_choice() {
    let server = Server::start(|_| ()).await;
    let result = json!([{ "role": "user", "content": [{ "type": "tool_result", "content": "9" }] }]);
    let reminded = json!([result[0], { "role": "system", "content": "Be brief." }, { "role": "user", "content": "Done." }]);
    for (fields, expected) in [
        (json!({ "max_tokens": 5 }), "text max_tokens"),
        (json!({ "max_tokens": 0 }), "max_tokens"),
        (json!({ "tools": tools() }), "text weather tool_use"),
        (json!({ "tools": tools(), "messages": result }), "text end_turn"),
        (json!({ "tools": tools(), "messages": reminded }), "text end_turn"),
        (json!({ "tools": tools(), "tool_choice": { "type": "none" } }), "text end_turn"),
        (
            json!({ "tools": tools(), "tool_choice": { "type": "any" }, "messages": result }),
            "weather tool_use",
        ),
        (json!({ "tools": tools(), "tool_choice": { "type": "tool", "name": "time" } }), "time tool_use"),
    ] {
        let reply = server.json(MESSAGES, &[KEY], hello(fields)).await.into_body();
        let blocks = reply["content"]
            .as_array()
            .unwrap()
            .iter()
            .map(|block| block.get("name").unwrap_or(&block["type"]));
        let summary: Vec<_> = blocks.chain([&reply["stop_reason"]]).filter_map(Value::as_str).collect();
        assert_eq!(summary.join(" "), expected);
    }
}

#[tokio::test]
async fn errors_use_the_envelope_and_spend_nothing() {
    let server = Server::start(|_| ()).await;
    let with = |fields| hello(fields).to_string();
    let valid = || with(json!({}));
    for (route, headers, body, status, error_type) in [
        (MESSAGES, vec![], valid(), 401, "authentication_error"),
        (MESSAGES, vec![("x-api-key", "sk-invalid")], valid(), 401, "authentication_error"),
        (MESSAGES, vec![KEY], "{".into(), 400, "invalid_request_error"),
        (MESSAGES, vec![KEY], with(json!({ "max_tokens": null })), 400, "invalid_request_error"),
        (MESSAGES, vec![KEY], with(json!({ "messages": [] })), 400, "invalid_request_error"),
        (MESSAGES, vec![KEY], with(json!({ "model": "other" })), 404, "not_found_error"),
        ("GET /v1/nothing", vec![KEY], String::new(), 404, "not_found_error"),
        (MESSAGES, vec![KEY], " ".repeat((128 << 20) + 1), 413, "request_too_large"),
        (MESSAGES, vec![KEY, ("emulator-output-tokens", "-1")], valid(), 400, "invalid_request_error"),
        (MESSAGES, vec![KEY, ("emulator-fail", "nonsense")], valid(), 400, "invalid_request_error"),
        (MESSAGES, vec![KEY, ("emulator-fail", "input_ramp")], valid(), 429, "rate_limit_error"),
        (MESSAGES, vec![KEY, ("emulator-fail", "server_error")], valid(), 500, "api_error"),
        (MESSAGES, vec![KEY, ("emulator-fail", "stream_error")], valid(), 529, "overloaded_error"),
    ] {
        let reply = server.json(route, &headers, body).await;
        assert_eq!(
            (reply.status().as_u16(), reply.body()["error"]["type"].as_str()),
            (status, Some(error_type))
        );
        assert_eq!(reply.headers().contains_key("anthropic-organization-id"), status != 401);
    }
    assert_eq!(server.emulator.stats().accepted, 0);
}

#[tokio::test]
async fn the_header_or_else_the_key_picks_the_workspace() {
    let server = Server::start(|_| ()).await;
    let key = ("authorization", "Bearer sk-wrkspc_a");
    for (headers, workspace) in [
        (vec![KEY], "wrkspc_default"),
        (vec![key], "wrkspc_a"),
        (vec![key, ("anthropic-workspace-id", "wrkspc_b")], "wrkspc_b"),
    ] {
        assert_eq!(
            server.json("GET /v1/models", &headers, "").await.headers()["anthropic-workspace-id"],
            workspace
        );
    }
}

#[tokio::test]
async fn a_stream_can_fail_at_its_first_event_or_midway() {
    let server = Server::start(|_| ()).await;
    let (events, clean) = server.events(&[KEY, ("emulator-fail", "stream_error")], hello(json!({}))).await;
    assert_eq!(
        (events.len(), events[0]["error"]["type"].as_str(), clean),
        (1, Some("overloaded_error"), true)
    );

    let broken = [KEY, ("emulator-fail", "broken_stream")];
    let (events, clean) = server.events(&broken, hello(json!({}))).await;
    assert_eq!(count_tokens(&joined(&events, "text")), server.emulator.stats().output_tokens);
    assert!(!clean && joined(&events, "stop_reason").is_empty());
    assert!(server.send(MESSAGES, &broken, hello(json!({}))).await.is_err());
    assert_eq!(server.emulator.stats().broken, 2);
}

#[tokio::test]
async fn hanging_up_cancels_a_call() {
    for streamed in [true, false] {
        let server = Server::start(|s| s.tokens_per_second = 0.1).await;
        let in_flight = async |calls| {
            while server.emulator.stats().in_flight != calls {
                tokio::task::yield_now().await;
            }
        };
        let call = async {
            server.send(MESSAGES, &[KEY], hello(json!({ "stream": streamed }))).await?.collect().await
        };
        tokio::select! {
            _ = call => panic!("the reply takes minutes"),
            () = in_flight(1) => {}
        }
        tokio::time::timeout(Duration::from_secs(5), in_flight(0)).await.unwrap();
        assert_eq!(server.emulator.stats().cancelled, 1);
    }
}

#[tokio::test]
async fn an_outage_refuses_connections_and_then_ends() {
    let server = Server::start(|settings| {
        settings.outage_after_seconds = 0.1;
        settings.outage_seconds = Some(1.0);
        settings.outage_kind = OutageKind::Unreachable;
    })
    .await;
    assert_eq!(server.json(MESSAGES, &[KEY], hello(json!({}))).await.status(), 200);
    for is_open in [false, true] {
        let change = async {
            while TcpStream::connect(server.address).await.is_ok() != is_open {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(10), change).await.unwrap();
    }
    assert_eq!(server.json(MESSAGES, &[KEY], hello(json!({}))).await.status(), 200);
}

#[tokio::test]
async fn a_failing_key_and_a_hidden_organization_reach_the_caller() {
    let server = Server::start(|settings| {
        settings.failing_key = Some("bad".into());
        settings.hide_organization = true;
    })
    .await;
    for (key, status) in [(KEY, 200), (("authorization", "Bearer bad"), 500)] {
        let reply = server.json(MESSAGES, &[key], hello(json!({}))).await;
        assert_eq!(reply.status(), status);
        assert!(!reply.headers().contains_key("anthropic-organization-id"));
    }
}
