//! Behaviour that takes minutes, under a paused clock and with an API in memory.

use std::{
    cell::RefCell,
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use paceline_claude::Hasher;
use paceline_core::{Cause, Policy};
use paceline_governor::{Answer, Controls, Governor, Outcome, Relay};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

const PING: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";
const OVERLOADED: &str = r#"{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}"#;

/// A body whose pieces each come after some seconds.
struct Script(mpsc::Receiver<Bytes>);

impl Body for Script {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }
}

fn reply(status: u16, headers: &[(&str, &str)], pieces: Vec<(u64, String)>) -> Response<Script> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        for (seconds, piece) in pieces {
            sleep(Duration::from_secs(seconds)).await;
            _ = sender.send(piece.into()).await;
        }
    });
    let head = headers
        .iter()
        .fold(Response::builder().status(status), |head, &(name, value)| head.header(name, value));
    head.body(Script(receiver)).unwrap()
}

fn stream(pieces: Vec<(u64, String)>) -> Response<Script> {
    reply(200, &[("content-type", "text/event-stream")], pieces)
}

/// The first and last events, which both state the input as the API's do.
fn usage_events(input: u64) -> [String; 2] {
    let usage = |output| {
        format!(r#""usage":{{"input_tokens":{input},"cache_read_input_tokens":1,"output_tokens":{output}}}"#)
    };
    [
        format!(
            "event: message_start\ndata: {{\"type\":\"message_start\",\"message\":{{{}}}}}\n\n",
            usage(1)
        ),
        format!("event: message_delta\ndata: {{\"type\":\"message_delta\",{}}}\n\n", usage(16)),
    ]
}

fn success(input: u64) -> Response<Script> {
    stream(usage_events(input).map(|event| (0, event)).into())
}

fn governor(input_tokens_per_minute: u64) -> Governor {
    let mut policy = Policy::default();
    policy.ceilings.input_tokens_per_minute = input_tokens_per_minute.try_into().ok();
    Governor::builder().policy(policy).hasher(Hasher::new([0; 32])).build()
}

fn words(count: usize) -> String {
    format!("\"{}\"", "word ".repeat(count))
}

/// Gives the outcome, and the second at which each attempt left.
async fn send(
    governor: &Governor,
    content: &str,
    mut api: impl FnMut(usize) -> Response<Script>,
) -> (Outcome<Script, String>, Vec<f64>) {
    let body = format!(
        r#"{{"model":"claude-sonnet-4-5","stream":true,"messages":[{{"role":"user","content":{content}}}]}}"#
    );
    let call = governor.read(&HeaderMap::new(), body.as_bytes(), &Controls::default()).unwrap();
    let (began, times) = (Instant::now(), RefCell::new(Vec::new()));
    let transport = |_| {
        times.borrow_mut().push(began.elapsed().as_secs_f64());
        std::future::ready(Ok(api(times.borrow().len())))
    };
    (governor.send(call, transport).await, times.take())
}

fn relayed(outcome: Outcome<Script, String>) -> Response<Relay<Script>> {
    let Answer::Reply(reply) = outcome.answer else { panic!("the call got no reply") };
    reply
}

/// Each piece, and the seconds for which the caller waited for it.
async fn read(outcome: Outcome<Script, String>) -> Vec<(u64, String)> {
    let (mut body, mut pieces, mut since) = (relayed(outcome).into_body(), Vec::new(), Instant::now());
    while let Some(Ok(frame)) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
        pieces
            .push((since.elapsed().as_secs(), String::from_utf8(frame.into_data().unwrap().into()).unwrap()));
        since = Instant::now();
    }
    pieces
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_a_floor_in_each_of_its_forms_and_nonsense_is_ignored() {
    let date = ("date", "Thu, 31 Dec 2026 12:00:00 GMT");
    let throttled =
        r#"{"error":{"type":"rate_limit_error","message":"rate limit of 50 requests per minute"}}"#;
    for (header, floor) in [
        (("retry-after", "30"), 30.0),
        (("retry-after-ms", "1500"), 1.5),
        (("retry-after", "Thu, 31 Dec 2026 12:00:45 GMT"), 45.0),
        (("retry-after", "-1"), 0.0),
        (("retry-after", "abc"), 0.0),
    ] {
        for (status, body) in [(429, throttled), (529, OVERLOADED)] {
            let api = |attempt| {
                if attempt == 1 { reply(status, &[date, header], vec![(0, body.into())]) } else { success(9) }
            };
            let (_, times) = send(&governor(0), &words(9), api).await;
            assert!((floor..floor + 3.0).contains(&times[1]), "{status} {header:?}: {times:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retries_stop_at_the_deadline() {
    let api = |_| reply(529, &[("retry-after", "100")], vec![(0, OVERLOADED.into())]);
    let (outcome, times) = send(&governor(0), &words(9), api).await;
    assert_eq!((times.len(), outcome.cause), (6, Some(Cause::Overloaded)));
    assert!(outcome.waited < Duration::from_secs(600));
    assert_eq!(relayed(outcome).headers()["x-should-retry"], "false");
}

#[tokio::test(start_paused = true)]
async fn pings_go_out_on_time_for_an_hour_and_the_deadline_cuts_nothing() {
    let [start, stop] = usage_events(9);
    let pieces = [vec![(0, start)], vec![(30, PING.to_owned()); 120], vec![(600, stop)]].concat();
    let (outcome, _) = send(&governor(0), &words(9), |_| stream(pieces.clone())).await;
    assert_eq!(read(outcome).await, pieces);
}

#[tokio::test(start_paused = true)]
async fn a_silent_reply_is_held_back_only_briefly_and_then_never_retried() {
    for (status, body) in [(200, format!("event: error\ndata: {OVERLOADED}\n\n")), (400, "{}".into())] {
        let began = Instant::now();
        let api = |_| reply(status, &[("content-type", "text/event-stream")], vec![(100, body.clone())]);
        let (outcome, times) = send(&governor(0), &words(9), api).await;
        assert!(began.elapsed() < Duration::from_secs(20) && times.len() == 1);
        assert_eq!(read(outcome).await[0].1, body);
    }
}

#[tokio::test(start_paused = true)]
async fn usage_that_a_stream_states_twice_is_charged_once() {
    let (governor, mut waits) = (governor(10_000), Vec::new());
    for _ in 0..5 {
        let (outcome, times) = send(&governor, &words(2400), |_| success(2400)).await;
        read(outcome).await;
        waits.push(times[0]);
    }
    // Charged twice, the third would wait. Not charged at all, the fifth would not.
    assert!(waits[2] < 1.0 && waits[4] > 5.0, "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn an_image_is_priced_by_its_pixels_and_not_by_its_base64() {
    // The header of a PNG of 1,000 by 1,000 pixels, padded to 1.9 MB.
    let data = format!("iVBORw0KGgoAAAANSUhEUgAAA+gAAAPoCAYAAAAA{}", "Ab3/".repeat(633_000));
    let image = format!(
        r#"[{{"type":"image","source":{{"type":"base64","media_type":"image/png","data":"{data}"}}}}]"#
    );
    let in_result = format!(r#"[{{"type":"tool_result","tool_use_id":"t","content":{image}}}]"#);
    for (content, must_wait) in [(image, false), (in_result, false), (format!("\"{data}\""), true)] {
        // Part of the budget is spent, since a call of any size may leave on a full one.
        let governor = governor(50_000);
        read(send(&governor, &words(20_000), |_| success(20_000)).await.0).await;
        let (_, times) = send(&governor, &content, |_| success(1300)).await;
        assert_eq!(times[0] > 1.0, must_wait, "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_503_that_comes_late_may_be_a_timeout_and_is_not_resent() {
    for (seconds, header, attempts) in [(1, "server", 2), (30, "server", 1), (30, "paceline-attempts", 2)] {
        let governor = governor(0);
        let body = br#"{"model":"claude-sonnet-4-5","messages":[{"role":"user","content":"Hi"}]}"#;
        let call = governor.read(&HeaderMap::new(), body, &Controls::default()).unwrap();
        let mut replies = [reply(503, &[(header, "1")], Vec::new()), success(10)].into_iter();
        let transport = |_| {
            let reply = replies.next().unwrap();
            async move {
                sleep(Duration::from_secs(seconds)).await;
                Ok(reply)
            }
        };
        let outcome: Outcome<Script, String> = governor.send(call, transport).await;
        assert_eq!(
            (outcome.attempts, outcome.cause),
            (attempts, (attempts == 1).then_some(Cause::Interrupted))
        );
    }
}
