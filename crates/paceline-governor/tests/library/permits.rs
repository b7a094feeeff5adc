use std::time::Duration;

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use paceline_governor::{Governor, Options, Permit};
use tokio::time::Instant;

use crate::REQUEST;

const MESSAGE: &str = r#"{"type":"message","usage":{"input_tokens":9,"output_tokens":5}}"#;
const REFUSAL: &str = r#"{"type":"error","error":{"type":"rate_limit_error","message":"Slow down."}}"#;
const FAILED_STREAM: &str =
    "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";

async fn permit(governor: &Governor) -> Permit {
    governor.permit(&HeaderMap::new(), REQUEST.as_bytes()).await.unwrap()
}

async fn answer(mut permit: Permit, status: u16, headers: &[(&str, &str)], body: &str) -> Option<Permit> {
    let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    permit.on_head(StatusCode::from_u16(status).unwrap(), &headers.collect());
    body.as_bytes().chunks(7).for_each(|bytes| permit.on_bytes(bytes));
    permit.finish().await
}

#[tokio::test(start_paused = true)]
async fn two_hours_of_calls_launched_at_once_all_finish_at_the_limit() {
    let (governor, began) = (Governor::new(), Instant::now());
    let call = || async {
        answer(permit(&governor).await, 200, &[("anthropic-ratelimit-requests-limit", "10")], MESSAGE).await
    };
    assert!(join_all((0..1_200).map(|_| call())).await.iter().all(Option::is_none));
    assert!((119.0..121.0).contains(&(began.elapsed().as_secs_f64() / 60.0)), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_refusal_gives_another_permit_after_its_wait_and_within_the_attempts() {
    let (governor, began) = (Governor::builder().max_attempts(4).build(), Instant::now());
    let second = answer(permit(&governor).await, 429, &[("retry-after", "20")], REFUSAL).await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(20));
    let third = answer(second, 200, &[("content-type", "text/event-stream")], FAILED_STREAM).await.unwrap();
    assert!(third.unreachable().await.unwrap().unreachable().await.is_none());
    assert!(answer(permit(&governor).await, 400, &[], "{}").await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_permit_frees_its_place() {
    let (governor, headers) = (Governor::builder().max_in_flight(1).build(), HeaderMap::new());
    let hurried = Options { deadline: Some(Duration::from_secs(1)), ..Options::default() };
    let held = permit(&governor).await;
    assert!(governor.permit_with(&headers, REQUEST.as_bytes(), &hurried).await.is_err());
    drop(held);
    assert!(governor.permit_with(&headers, REQUEST.as_bytes(), &hurried).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn each_ceiling_holds_its_own_budget() {
    // Each allows 20 of these calls a minute, and the first minute's at once.
    for builder in [
        Governor::builder().requests_per_minute(20),
        Governor::builder().input_tokens_per_minute(180),
        Governor::builder().output_tokens_per_minute(100),
    ] {
        let (governor, began) = (builder.build(), Instant::now());
        for _ in 0..220 {
            assert!(answer(permit(&governor).await, 200, &[], MESSAGE).await.is_none());
        }
        assert!((9.5..11.0).contains(&(began.elapsed().as_secs_f64() / 60.0)), "{:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_503_that_comes_late_gives_no_other_permit() {
    for (seconds, is_resent) in [(1, true), (60, false)] {
        let first = permit(&Governor::new()).await;
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        assert_eq!(answer(first, 503, &[], "").await.is_some(), is_resent);
    }
}

#[test]
fn a_call_needs_no_runtime_but_its_own() {
    let runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let idle = runtime();
    let governor = idle.block_on(async { Governor::new() });
    let retried = async { answer(permit(&governor).await, 429, &[("retry-after", "2")], REFUSAL).await };
    assert!(
        runtime().block_on(async {
            tokio::time::timeout(Duration::from_secs(60), retried).await.unwrap().is_some()
        })
    );
}
