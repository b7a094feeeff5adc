//! A server that dies, stalls or refuses writes, and what exchanging and waiting cost it.

use std::time::Duration;

use futures_util::FutureExt;
use paceline_governor::StoreError;
use paceline_test_redis::Server;
use tokio::{
    task::yield_now,
    time::{Instant, timeout},
};

use crate::support::*;

fn connections(server: &Server) -> u64 {
    server.info("total_connections_received").unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_restarted_server_is_a_new_log() {
    let mut server = Server::start();
    let store = open(&server.url());
    let cursor = add(&store, START, "before").await.cursor;
    server.kill();
    assert!(is_quiet(&store, cursor).await);
    assert!(!failure(&store).await.is_fatal());
    assert!(!failure(&open(&server.url())).await.is_fatal());
    server.restart();
    let page = add(&store, cursor, "after").await;
    assert!(page.has_gap && page.entries.is_empty() && page.cursor.epoch != cursor.epoch);
    assert_shared(&store, &open(&server.url())).await;
}

#[tokio::test]
async fn a_server_that_lost_its_last_entries_shows_a_gap_even_once_their_numbers_are_reused() {
    let mut server = Server::start();
    let store = open(&server.url());
    add(&store, START, "saved").await;
    server.run(&["SAVE"]);
    let cursor = add(&store, START, "lost").await.cursor;
    server.restart();
    let reused = add_eventually(&store, START, "another").await.cursor;
    assert_eq!((reused.epoch, reused.sequence), (cursor.epoch, cursor.sequence));
    let page = add(&store, cursor, "back").await;
    assert_eq!((texts(&page), page.has_gap), (vec!["saved", "another"], true));
}

#[tokio::test]
async fn a_frozen_server_costs_a_second_and_gets_only_the_entry_that_was_under_way() {
    let server = Server::start();
    let store = open(&server.url());
    let cursor = add(&store, START, "before").await.cursor;
    server.freeze();
    for entry in ["under way", "never sent"] {
        let started = Instant::now();
        let error = try_add(&store, cursor, entry).await.unwrap_err();
        assert_eq!(error, StoreError::Unavailable("no answer within 1s".into()));
        assert!(started.elapsed() < Duration::from_secs(3));
    }
    server.thaw();
    let page = add(&store, cursor, "after").await;
    assert_eq!((texts(&page), page.has_gap), (vec!["under way"], false));
}

#[tokio::test]
async fn a_server_that_takes_no_writes_is_unavailable_and_brings_no_news() {
    let (server, other) = (Server::start(), Server::start());
    let (store, port) = (open(&server.url()), other.port().to_string());
    other.freeze();
    for (fault, cause, cure) in [
        (&["CONFIG", "SET", "maxmemory", "1"][..], "maxmemory", &["CONFIG", "SET", "maxmemory", "0"][..]),
        (&["REPLICAOF", "127.0.0.1", &port], "read only", &["REPLICAOF", "NO", "ONE"]),
    ] {
        let cursor = add(&store, START, "before").await.cursor;
        server.run(fault);
        let error = failure(&store).await;
        assert!(!error.is_fatal() && error.to_string().contains(cause), "{error}");
        assert!(is_quiet(&store, START).await);
        server.run(cure);
        let page = add(&store, cursor, "after").await;
        assert!(page.entries.is_empty() && !page.has_gap);
    }
}

#[tokio::test]
async fn a_server_with_too_many_clients_is_not_taken_for_a_wrong_password() {
    let server = Server::with_config(Some("secret"), "maxclients 1");
    let first = open(&server.url());
    add(&first, START, "first").await;
    assert!(!failure(&open(&server.url())).await.is_fatal());
}

#[tokio::test]
async fn an_exchange_is_one_command_and_a_cancelled_wait_opens_no_connection() {
    let server = Server::start();
    let store = open(&server.url());
    let mut cursor = add(&store, START, "first").await.cursor;
    timeout(Duration::from_secs(60), store.news(START)).await.unwrap();
    server.run(&["CONFIG", "RESETSTAT"]);
    for _ in 0..100 {
        for _ in 0..5 {
            assert_eq!(store.news(cursor).now_or_never(), None);
            yield_now().await;
        }
        cursor = add(&store, cursor, "next").await.cursor;
    }
    assert_eq!(connections(&server), 1, "only the one that asks");
    assert_eq!(server.calls("evalsha"), 100);
    assert!((1..=200).contains(&server.calls("xread")));
}

#[tokio::test]
async fn a_wait_that_fails_neither_resolves_nor_spins() {
    let server = Server::with_config(None, "user default on nopass ~* +@all -xread");
    let store = open(&server.url());
    add(&store, START, "first").await;
    let (before, started) = (connections(&server), Instant::now());
    for _ in 0..6 {
        assert!(is_quiet(&store, START).await);
    }
    assert!(connections(&server) - before <= 2 + started.elapsed().as_secs());
}
