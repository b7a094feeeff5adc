//! What a fleet does, whichever store it has.

use std::time::Duration;

use paceline_core::Policy;
use paceline_governor::Store;
use paceline_test_redis::Server;
use tokio::time::Instant;

use crate::{Call, names, node, node_with, plain, reply, success, until};

macro_rules! with_both_stores {
    ($($behaviour:ident),+ $(,)?) => {$(
        mod $behaviour {
            use super::*;

            #[tokio::test(start_paused = true)]
            async fn in_memory() {
                let store = Store::in_memory();
                $behaviour(&|| store.clone()).await;
            }

            #[tokio::test]
            async fn in_redis() {
                let server = Server::start();
                $behaviour(&|| Store::redis(&server.url(), "paceline").unwrap()).await;
            }
        }
    )+};
}

with_both_stores!(
    only_one_node_gets_the_last_of_a_budget,
    a_refusal_holds_every_node,
    a_freed_slot_goes_to_a_node_that_waits,
    one_node_writes_a_cold_prefix,
    a_newcomer_knows_what_the_fleet_learned,
);

type Open<'a> = &'a dyn Fn() -> Store;

const INPUT_LIMIT: [(&str, &str); 2] = [
    ("anthropic-ratelimit-input-tokens-limit", "60000"),
    ("anthropic-ratelimit-input-tokens-remaining", "60000"),
];

fn words(count: usize) -> String {
    format!("\"{}\"", "word ".repeat(count))
}

async fn only_one_node_gets_the_last_of_a_budget(open: Open<'_>) {
    let (a, b) = (node(open(), "a").await, node(open(), "b").await);
    Call::small(&a).gets(success(&INPUT_LIMIT, r#""input_tokens":10"#)).await;
    let (mut first, mut second) = (Call::new(&a, &words(35_000)), Call::new(&b, &words(35_000)));
    let (_running, mut other) = tokio::select! {
        running = first.leaves() => (running, second),
        running = second.leaves() => (running, first),
    };
    assert!(other.is_held().await);
}

pub async fn a_refusal_holds_every_node(open: Open<'_>) {
    let (a, b) = (node(open(), "a").await, node(open(), "b").await);
    let message = "This request would exceed your organization's rate limit of 60,000 requests per minute.";
    let error = format!(r#"{{"type":"error","error":{{"type":"rate_limit_error","message":"{message}"}}}}"#);
    let mut refused = Call::small(&a);
    let attempt = refused.leaves().await;
    let began = Instant::now();
    _ = attempt.send(reply(429, &[("retry-after", "1")], error));
    until("the refusal is taken in", || a.waiting_calls() == 1).await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    Call::small(&b).gets(plain()).await;
    assert!(began.elapsed() >= Duration::from_secs(1));
    refused.gets(plain()).await;
}

async fn a_freed_slot_goes_to_a_node_that_waits(open: Open<'_>) {
    let policy = Policy { max_in_flight: Some(1), ..Policy::default() };
    let (a, b) = (node_with(policy.clone(), open(), "a").await, node_with(policy, open(), "b").await);
    let running = Call::small(&a).leaves().await;
    let mut waiting = Call::small(&b);
    assert!(waiting.is_held().await);
    _ = running.send(plain());
    waiting.gets(plain()).await;
}

async fn one_node_writes_a_cold_prefix(open: Open<'_>) {
    let (a, b) = (node(open(), "a").await, node(open(), "b").await);
    let cached =
        format!(r#"[{{"type":"text","text":{},"cache_control":{{"type":"ephemeral"}}}}]"#, words(5_000));
    let writing = Call::new(&a, &cached).leaves().await;
    let mut reader = Call::new(&b, &cached);
    assert!(reader.is_held().await);
    _ = writing.send(success(&[], r#""input_tokens":1,"cache_creation_input_tokens":5000"#));
    reader.gets(plain()).await;
}

async fn a_newcomer_knows_what_the_fleet_learned(open: Open<'_>) {
    let a = node(open(), "a").await;
    let mostly_spent = [INPUT_LIMIT[0], ("anthropic-ratelimit-input-tokens-remaining", "10000")];
    Call::small(&a).gets(success(&mostly_spent, r#""input_tokens":50000"#)).await;
    a.leave().await;
    let b = node(open(), "b").await;
    let input = &b.status()[0].budgets[1];
    assert!(input.limit == 60_000.0 && input.headroom < 0.5, "{input:?}");
    assert_eq!(names(&b), ["b"]);
}
