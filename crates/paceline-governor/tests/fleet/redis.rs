//! What a fleet asks of Redis, and what it does when Redis fails.

use std::time::Duration;

use paceline_core::Policy;
use paceline_governor::{Governor, Store};
use paceline_test_redis::{Cluster, Sentinels, Server};
use tokio::time::{Instant, sleep};

use crate::{Call, behaviours::a_refusal_holds_every_node, names, node, node_with, plain, until};

fn open(url: &str) -> Store {
    Store::redis(url, "paceline").unwrap()
}

fn is_degraded(governor: &Governor) -> bool {
    governor.fleet().unwrap().is_degraded
}

#[tokio::test]
async fn a_call_that_does_not_wait_costs_at_most_three_round_trips() {
    let server = Server::start();
    let governor = node(open(&server.url()), "a").await;
    Call::small(&governor).gets(plain()).await;
    let (before, began) = (server.calls("evalsha"), Instant::now());
    for _ in 0..50 {
        Call::small(&governor).gets(plain()).await;
        sleep(Duration::from_millis(5)).await;
    }
    assert!(server.calls("evalsha") - before <= 3 * 50 + began.elapsed().as_secs());
}

#[tokio::test]
async fn waiting_nodes_do_not_spin() {
    let (server, policy) = (Server::start(), Policy { max_in_flight: Some(1), ..Policy::default() });
    let mut nodes = Vec::new();
    for name in ["a", "b", "c"] {
        nodes.push(node_with(policy.clone(), open(&server.url()), name).await);
    }
    let _running = Call::small(&nodes[0]).leaves().await;
    let _waiting = [Call::small(&nodes[1]), Call::small(&nodes[2])];
    let commands = || server.calls("evalsha") + server.calls("xread");
    sleep(Duration::from_millis(300)).await;
    let (before, began) = (commands(), Instant::now());
    sleep(Duration::from_secs(2)).await;
    // Three heartbeats a second, each of which the two waiting nodes hear of and fetch.
    assert!(commands() - before <= 20 * (began.elapsed().as_secs() + 1), "{}", commands() - before);
}

#[tokio::test]
async fn a_flushed_store_is_told_the_limits_and_the_calls_in_flight_again() {
    let server = Server::start();
    let a = node(open(&server.url()), "a").await;
    Call::small(&a).gets(plain()).await;
    let _running = Call::small(&a).leaves().await;
    server.flush();
    let b = node(open(&server.url()), "b").await;
    until("b hears of a's call", || b.fleet().unwrap().nodes.get(1).is_some_and(|a| a.in_flight == 1)).await;
    assert_eq!(b.status()[0].budgets[0].limit, 60_000.0);
}

#[tokio::test]
async fn calls_go_on_while_the_store_is_frozen() {
    let server = Server::start();
    let (a, b) = (node(open(&server.url()), "a").await, node(open(&server.url()), "b").await);
    server.freeze();
    Call::small(&a).gets(plain()).await;
    assert!(is_degraded(&a));
    server.thaw();
    until("a is back", || !is_degraded(&a)).await;
    until("b has what a learned alone", || b.status().iter().any(|pool| !pool.budgets.is_empty())).await;
}

#[tokio::test]
async fn a_fleet_outlives_a_sentinel_failover() {
    let mut group = Sentinels::start();
    let url = group.url();
    let a = node(open(&url), "a").await;
    group.primary.kill();
    Call::small(&a).gets(plain()).await;
    assert!(is_degraded(&a));
    until("the replica takes over", || !is_degraded(&a)).await;
    assert_eq!(names(&node(open(&url), "newcomer").await), ["newcomer", "a"]);
    a.leave().await;
    a_refusal_holds_every_node(&|| Store::redis(&url, "after").unwrap()).await;
}

#[tokio::test]
async fn a_fleet_runs_on_a_cluster() {
    let cluster = Cluster::start();
    a_refusal_holds_every_node(&|| open(&cluster.url())).await;
}
