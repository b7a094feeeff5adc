use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use paceline_emulator::{Emulator, Settings};
use paceline_governor::{Governor, Headroom};
use paceline_test_redis::Server;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tower::{ServiceBuilder, ServiceExt};

use crate::REQUEST;

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1/messages", listener.local_addr().unwrap());
    (listener, url)
}

async fn api(settings: Settings) -> (Emulator, String) {
    let settings = Settings { first_token_seconds: 0.05, reply_tokens: 5, ..settings };
    let (emulator, (listener, url)) = (Emulator::new(settings).unwrap(), listen().await);
    tokio::spawn(emulator.clone().serve(listener));
    (emulator, url)
}

fn client(governor: Governor) -> ClientWithMiddleware {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap()).with(governor).build()
}

fn call(client: &ClientWithMiddleware, url: &str) -> RequestBuilder {
    client.post(url).header("x-api-key", "key").header("anthropic-version", "2023-06-01").body(REQUEST)
}

async fn text(call: RequestBuilder) -> String {
    call.send().await.unwrap().error_for_status().unwrap().text().await.unwrap()
}

#[tokio::test]
async fn every_call_finishes_where_most_would_be_refused() {
    let (api, url) = api(Settings { concurrency: Some(2), ..Settings::default() }).await;
    let client = client(Governor::new());
    let streamed = REQUEST.replacen('{', r#"{"stream":true,"#, 1);
    let calls = (0..30).map(|index| if index % 2 == 0 { REQUEST.into() } else { streamed.clone() });
    let texts = join_all(calls.map(|body: String| text(call(&client, &url).body(body)))).await;
    assert_eq!(texts.iter().filter(|text| text.contains("message_stop")).count(), 15);
    assert!(api.stats().accepted == 30 && api.stats().rate_limited() <= 10, "{:?}", api.stats());
}

#[tokio::test]
async fn a_reply_keeps_its_url_and_tells_how_the_call_fared() {
    let (_api, url) = api(Settings { rpm: 100, ..Settings::default() }).await;
    let client = client(Governor::new());
    let reply = call(&client, &url).header("paceline-priority", "interactive").send().await.unwrap();
    assert_eq!((reply.url().as_str(), &reply.headers()["paceline-attempts"]), (&*url, &1.into()));
    assert_eq!(Headroom::of(reply.headers()).requests, Some(0.99));

    let reply = call(&client, &url).header("paceline-priority", "urgent").send().await.unwrap();
    assert!(reply.status() == 400 && reply.text().await.unwrap().contains("interactive, normal"));
    for other in [call(&client, &url).body("not JSON"), call(&client, &format!("{url}/count_tokens"))] {
        assert!(!other.send().await.unwrap().headers().contains_key("paceline-attempts"));
    }
}

#[tokio::test]
async fn only_a_call_that_cannot_have_run_is_sent_again() {
    let (api, url) = api(Settings { overload_chance: 1.0, ..Settings::default() }).await;
    let client = client(Governor::builder().max_attempts(2).build());
    let reply = call(&client, &url).send().await.unwrap();
    assert_eq!((reply.status().as_u16(), reply.headers()["x-should-retry"].as_bytes()), (529, &b"false"[..]));
    assert_eq!(api.stats().refusals.values().sum::<u64>(), 2);

    let (listener, url) = listen().await;
    let (result, _) = tokio::join!(call(&client, &url).send(), async { drop(listener.accept().await) });
    assert!(!result.unwrap_err().is_connect());
    assert!(tokio::time::timeout(Duration::from_millis(50), listener.accept()).await.is_err());
}

#[tokio::test]
async fn governors_on_one_redis_share_their_limits() {
    let (server, (api, url)) = (Server::start(), api(Settings::default()).await);
    let mut clients = Vec::new();
    for name in ["a", "b"] {
        clients.push(client(Governor::builder().max_in_flight(1).join(&server.url(), name).await.unwrap()));
    }
    join_all(clients.iter().cycle().take(10).map(|client| text(call(client, &url)))).await;
    assert_eq!(api.stats().peak_in_flight, 1);
    assert!(Governor::builder().redis_secret("other").join(&server.url(), "c").await.is_err());
    let (url, join) = (server.url(), async |url: &str| Governor::builder().join(url, "d").await.unwrap());
    assert!(!join(&url).await.is_degraded());
    drop(server);
    assert!(join(&url).await.is_degraded());
}

#[tokio::test]
async fn a_redirect_takes_neither_the_key_nor_the_prompt_elsewhere() {
    for status in [302, 307] {
        let ((first, url), (elsewhere, location)) = (listen().await, listen().await);
        let answer = async |listener: TcpListener, reply: String| {
            let (mut stream, _) = listener.accept().await.unwrap();
            let mut request = vec![0; 4_096];
            let length = stream.read(&mut request).await.unwrap();
            stream
                .write_all(format!("HTTP/1.1 {reply}\r\ncontent-length: 0\r\n\r\n").as_bytes())
                .await
                .unwrap();
            String::from_utf8_lossy(&request[..length]).into_owned()
        };
        let redirected = tokio::spawn(answer(elsewhere, "200 OK".into()));
        let (reply, sent) = tokio::join!(
            call(&client(Governor::new()), &url).send(),
            answer(first, format!("{status} Moved\r\nlocation: {location}"))
        );
        assert!(
            sent.contains("Bearer key") && sent.contains(&format!("content-length: {}", REQUEST.len())),
            "{sent}"
        );
        match status {
            302 => assert!(!redirected.await.unwrap().contains("key")),
            _ => assert_eq!(reply.unwrap().status(), 307),
        }
    }
}

#[tokio::test]
async fn another_services_key_is_left_as_it_is() {
    let (listener, url) = listen().await;
    let request = client(Governor::new()).get(url.replace("messages", "weather")).header("x-api-key", "key");
    tokio::spawn(request.send());
    let mut sent = vec![0; 4_096];
    let length = listener.accept().await.unwrap().0.read(&mut sent).await.unwrap();
    assert!(str::from_utf8(&sent[..length]).unwrap().contains("x-api-key: key"));
}

#[tokio::test]
async fn a_stream_that_an_http2_server_refuses_is_sent_again() {
    let (listener, url) = listen().await;
    tokio::spawn(async move {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        connection.accept().await.unwrap().unwrap().1.send_reset(h2::Reason::REFUSED_STREAM);
        while let Some(Ok((_, mut reply))) = connection.accept().await {
            reply.send_response(http::Response::new(()), true).unwrap();
        }
    });
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http::<Full<Bytes>>();
    let client = ServiceBuilder::new().layer(Governor::new()).service(client);
    let reply = client.oneshot(http::Request::post(&url).body(Full::from(REQUEST)).unwrap()).await.unwrap();
    assert_eq!(reply.headers()["paceline-attempts"], "2");
}

#[tokio::test]
async fn as_a_tower_layer_it_paces_and_retries_any_client() {
    let (api, url) = api(Settings { concurrency: Some(2), ..Settings::default() }).await;
    let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
    let client = ServiceBuilder::new().layer(Governor::new()).service(client);
    let request = || {
        let request =
            http::Request::post(&url).header("x-api-key", "key").header("anthropic-version", "2023-06-01");
        request.body(Full::from(REQUEST)).unwrap()
    };
    let finish =
        async |_| client.clone().oneshot(request()).await.unwrap().collect().await.unwrap().to_bytes();
    assert!(
        join_all((0..20).map(finish))
            .await
            .iter()
            .all(|body| str::from_utf8(body).unwrap().contains("end_turn"))
    );
    assert!(api.stats().accepted == 20 && api.stats().rate_limited() <= 10, "{:?}", api.stats());
}

#[tokio::test]
async fn a_shared_prefix_is_cached_only_if_that_is_asked_for() {
    for is_on in [false, true] {
        let (api, url) = api(Settings::default()).await;
        let client = client(Governor::builder().auto_cache(is_on).build());
        let system = "Answer as a patient teacher would. ".repeat(400);
        for number in 0..4 {
            let messages = [serde_json::json!({ "role": "user", "content": format!("Question {number}") })];
            let body = serde_json::json!({ "model": "claude-sonnet-5", "max_tokens": 9, "system": system, "messages": messages });
            text(call(&client, &url).body(body.to_string())).await;
        }
        let used = api.stats();
        assert_eq!(used.cache_writing_calls, u64::from(is_on));
        assert_eq!(used.cache_read_tokens, 2 * used.cache_write_tokens);
    }
}

#[tokio::test]
async fn replies_that_are_read_only_at_the_end_hold_up_no_others() {
    let (_api, url) = api(Settings::default()).await;
    let client = client(Governor::builder().max_in_flight(1).deadline(Duration::from_secs(10)).build());
    let streamed = REQUEST.replacen('{', r#"{"stream":true,"#, 1);
    let bodies = [REQUEST, &streamed, &streamed, REQUEST].map(String::from);
    for reply in join_all(bodies.map(|body| call(&client, &url).body(body).send())).await {
        assert!(reply.unwrap().text().await.unwrap().contains("end_turn"));
    }
}

#[tokio::test]
async fn a_stream_that_is_dropped_frees_its_place() {
    let (_api, url) = api(Settings { tokens_per_second: 0.1, ..Settings::default() }).await;
    let client = client(Governor::builder().max_in_flight(1).deadline(Duration::from_secs(10)).build());
    for _ in 0..2 {
        let reply = call(&client, &url).body(REQUEST.replacen('{', r#"{"stream":true,"#, 1)).send().await;
        assert_eq!(reply.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_reply_that_is_cut_is_an_error() {
    let (listener, url) = listen().await;
    let cut = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        assert!(stream.read(&mut [0; 4_096]).await.unwrap() > 0);
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{").await.unwrap();
    };
    let (reply, ()) = tokio::join!(call(&client(Governor::new()), &url).send(), cut);
    assert!(reply.unwrap().bytes().await.is_err());
}

#[tokio::test]
async fn the_tower_layer_retries_any_failure_to_connect_except_a_bad_certificate() {
    for (failure, attempts) in [("dns error", 2), ("invalid peer certificate: UnknownIssuer", 1)] {
        let tries = Arc::new(AtomicU32::new(0));
        let counted = tries.clone();
        let connector = tower::service_fn(move |_| {
            counted.fetch_add(1, Relaxed);
            std::future::ready(Err::<TokioIo<TcpStream>, _>(std::io::Error::other(failure)))
        });
        let client = Client::builder(TokioExecutor::new()).build::<_, Full<Bytes>>(connector);
        let client = ServiceBuilder::new().layer(Governor::builder().max_attempts(2).build()).service(client);
        let request = http::Request::post("http://127.0.0.1/v1/messages").body(Full::from(REQUEST)).unwrap();
        assert!(client.oneshot(request).await.is_err());
        assert_eq!(tries.load(Relaxed), attempts);
    }
}

#[tokio::test]
async fn the_reqwest_layer_retries_a_failure_to_connect() {
    let (listener, url) = listen().await;
    drop(listener);
    let attempts = Arc::new(AtomicU32::new(0));
    let counted = attempts.clone();
    let counting = tower::util::MapRequestLayer::new(move |target| {
        counted.fetch_add(1, Relaxed);
        target
    });
    let plain = reqwest::Client::builder().no_proxy().connector_layer(counting).build().unwrap();
    let client = ClientBuilder::new(plain).with(Governor::builder().max_attempts(2).build()).build();
    assert!(call(&client, &url).send().await.unwrap_err().is_connect());
    assert_eq!(attempts.load(Relaxed), 2);
}
