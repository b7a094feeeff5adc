//! What both stores promise.

use std::time::Duration;

use bytes::Bytes;
use paceline_core::{Bounds, Cursor, Page};
use paceline_governor::{Store, StoreError};
use paceline_test_redis::Server;
use tokio::time::sleep;

use crate::support::*;

fn timeless(page: &Page<Bytes>) -> (Vec<&Bytes>, u64, bool, bool) {
    (page.entries.iter().map(|(_, entry)| entry).collect(), page.cursor.sequence, page.has_more, page.has_gap)
}

/// Gives both stores the same steps, and returns the first at which their answers differ.
async fn first_difference(server: &Server, seed: u64, extra_in_redis: usize) -> Option<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let bounds = Bounds { entries: random.usize(1..10), page: random.usize(1..6), ..Bounds::default() };
    let redis =
        open(&server.url()).with_bounds(Bounds { entries: bounds.entries + extra_in_redis, ..bounds });
    let mut memory = Store::in_memory().with_bounds(bounds);
    server.flush();
    let mut readers = [[START; 2]; 3];
    let mut past = vec![[START; 2]];
    for step in 0..100 {
        if random.u8(..30) == 0 {
            server.run(random.choice([&["FLUSHALL"][..], &["DEL", META], &["DEL", LOG]]).unwrap());
            memory = Store::in_memory().with_bounds(bounds);
        }
        let reader = &mut readers[random.usize(..3)];
        let cursors = match random.u8(..16) {
            0 => [START; 2],
            1 | 2 => past[random.usize(..past.len())],
            3 => reader.map(|cursor| Cursor { epoch: u64::MAX, ..cursor }),
            4 => reader.map(|cursor| Cursor { sequence: u64::MAX, ..cursor }),
            5 => reader.map(|cursor| Cursor { ms: 0, sequence: 0, ..cursor }),
            _ => *reader,
        };
        let entry: Bytes = (0..random.usize(..20)).map(|_| random.u8(..)).collect();
        let expected = memory.exchange(AGREEMENT, cursors[0], entry.clone()).await.unwrap();
        let actual = redis.exchange(AGREEMENT, cursors[1], entry).await.unwrap();
        if timeless(&expected) != timeless(&actual) {
            return Some(format!("seed {seed}, step {step}, {cursors:?}: {expected:?} but {actual:?}"));
        }
        assert!(actual.entries.is_sorted_by(|older, newer| older.0 >= newer.0));
        *reader = [expected.cursor, actual.cursor];
        past.push(*reader);
    }
    None
}

#[tokio::test]
async fn redis_answers_as_memory_does() {
    let server = Server::start();
    for seed in 0..40 {
        assert_eq!(first_difference(&server, seed, 0).await, None);
    }
}

#[tokio::test]
async fn the_comparison_notices_a_store_that_keeps_one_entry_too_many() {
    assert!(first_difference(&Server::start(), 0, 1).await.is_some());
}

#[tokio::test]
async fn a_waiting_node_hears_of_anothers_entry() {
    let (server, memory) = (Server::start(), Store::in_memory());
    assert!(is_quiet(&memory, START).await);
    assert_shared(&memory, &memory.clone()).await;
    assert_shared(&open(&server.url()), &open(&server.url())).await;
}

#[tokio::test]
async fn a_node_with_another_secret_is_refused_and_adds_nothing() {
    let server = Server::start();
    for store in [Store::in_memory(), open(&server.url())] {
        let cursor = add(&store, START, "first").await.cursor;
        let refusal = store.exchange(AGREEMENT + 1, cursor, Bytes::new()).await.unwrap_err();
        assert_eq!(refusal, StoreError::Disagreement);
        assert!(refusal.is_fatal() && refusal.to_string().contains("redis.secret"));
        assert_eq!(texts(&add(&store, START, "second").await), ["first"]);
    }
}

#[tokio::test(start_paused = true)]
async fn entries_in_memory_age_on_tokios_clock() {
    let store = Store::in_memory();
    add(&store, START, "old").await;
    sleep(Duration::from_secs(90)).await;
    assert_eq!(add(&store, START, "new").await.entries, [(Duration::from_secs(90), "old".into())]);
}

#[tokio::test]
async fn a_store_can_be_driven_from_a_spawned_task() {
    let server = Server::start();
    let store = open(&server.url());
    let task = tokio::spawn(async move {
        let page = add(&store, START, "entry").await;
        store.news(START).await;
        page.cursor.sequence
    });
    assert_eq!(task.await.unwrap(), 1);
}
