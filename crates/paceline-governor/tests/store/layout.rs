//! What is stored, and what is left alone.

use std::{collections::BTreeMap, time::Duration};

use paceline_core::{Bounds, Cursor};
use paceline_governor::{Store, StoreError};
use paceline_test_redis::{Server, Value};

use crate::support::*;

fn keys(server: &Server) -> Vec<String> {
    let mut keys: Vec<String> = server.query(&["KEYS", "*"]);
    keys.sort();
    keys
}

fn contents_and_expiries(server: &Server) -> [[Value; 2]; 2] {
    [META, LOG].map(|key| ["DUMP", "PEXPIRETIME"].map(|command| server.query(&[command, key])))
}

/// Writes layout 1 by hand, as epoch 7 with an entry at each of these seconds from now.
fn write_log(server: &Server, offsets: &[i64]) -> Vec<Cursor> {
    let (now, _): (u64, u64) = server.query(&["TIME"]);
    server.run(&[
        "HSET",
        META,
        "layout",
        "1",
        "agreement",
        &AGREEMENT.to_string(),
        "epoch",
        "7",
        "skew",
        "0",
    ]);
    let write = |(offset, sequence): (&i64, u64)| {
        let ms = now.saturating_add_signed(*offset) * 1000;
        let us = format!("{ms}250");
        server.run(&["XADD", LOG, &format!("{ms}-{sequence}"), "us", &us, "entry", &offset.to_string()]);
        server.run(&["HSET", META, "sequence", &sequence.to_string(), "us", &us]);
        Cursor { epoch: 7, ms, sequence }
    };
    offsets.iter().zip(1..).map(write).collect()
}

#[tokio::test]
async fn layout_1_is_written_as_it_always_was() {
    let server = Server::start();
    let Cursor { epoch, ms, .. } = add(&open(&server.url()), START, "hello").await.cursor;
    assert_eq!(keys(&server), [LOG, META]);
    let meta: BTreeMap<String, u64> = server.query(&["HGETALL", META]);
    let us = meta["us"];
    assert_eq!(us / 1000, ms);
    let fields =
        [("layout", 1), ("agreement", AGREEMENT), ("epoch", epoch), ("sequence", 1), ("us", us), ("skew", 0)];
    assert_eq!(meta, fields.map(|(name, value)| (name.into(), value)).into());
    let log: Vec<(String, [String; 4])> = server.query(&["XRANGE", LOG, "-", "+"]);
    assert_eq!(log, [(format!("{ms}-1"), ["us", &us.to_string(), "entry", "hello"].map(String::from))]);
}

#[tokio::test]
async fn layout_1_is_read_with_ages_from_the_servers_clock_and_trimmed_by_age() {
    let server = Server::start();
    let cursors = write_log(&server, &[-500, -400, -100]);
    let store = open(&server.url());
    let page = add(&store, cursors[0], "new").await;
    assert_eq!((texts(&page), page.has_gap), (vec!["-400", "-100"], false));
    assert_eq!((page.cursor.epoch, page.cursor.sequence), (7, 4));
    let now: u64 = server.query(&["HGET", META, "us"]);
    assert_eq!(page.entries[1].0, Duration::from_micros(now - cursors[2].ms * 1000 - 250));

    assert!(!add(&store, cursors[1], "in time").await.has_gap);
    let page = add(&store, cursors[0], "too late").await;
    assert_eq!((texts(&page), page.has_gap), (vec!["-100", "new", "in time"], true));
}

#[tokio::test]
async fn time_goes_on_when_the_servers_clock_steps_back() {
    let server = Server::start();
    let ahead = write_log(&server, &[3600])[0];
    let store = open(&server.url());
    let cursor = add(&store, ahead, "after the step").await.cursor;
    assert_eq!(cursor, Cursor { sequence: 2, ..ahead });
    let age = add(&store, ahead, "later").await.entries[0].0;
    assert!(Duration::ZERO < age && age < Duration::from_secs(60), "{age:?}");
}

#[tokio::test]
async fn a_full_page_is_read_at_once() {
    let server = Server::start();
    let (store, size) = (open(&server.url()), Bounds::default().page);
    let mut cursor = START;
    for _ in 0..=size {
        cursor = add(&store, cursor, "entry").await.cursor;
    }
    let page = add(&store, START, "newcomer").await;
    assert_eq!((page.entries.len(), page.has_more, page.cursor.sequence), (size, true, size as u64));
}

#[tokio::test]
async fn every_write_gives_every_key_ten_minutes() {
    let server = Server::start();
    let store = open(&server.url());
    for _ in 0..2 {
        add(&store, START, "entry").await;
        for key in [META, LOG] {
            assert!((540..=600).contains(&server.query::<i64>(&["TTL", key])), "{key}");
            server.run(&["EXPIRE", key, "100"]);
        }
    }
}

#[tokio::test]
async fn prefixes_and_databases_keep_fleets_apart() {
    let server = Server::start();
    let url = server.url();
    for store in [open(&url), Store::redis(&url, "other").unwrap(), open(&format!("{url}/3"))] {
        assert_eq!(add(&store, START, "entry").await.cursor.sequence, 1);
    }
}

#[tokio::test]
async fn a_newer_layout_is_refused_by_name_and_left_untouched() {
    let server = Server::start();
    server.run(&["HSET", META, "layout", "2", "unknown", "field"]);
    server.run(&["SET", LOG, "no longer a stream", "EX", "77"]);
    let before = contents_and_expiries(&server);
    let error = failure(&open(&server.url())).await;
    assert_eq!(error, StoreError::NewerLayout { stored: 2, known: 1 });
    assert!(error.is_fatal() && ["layout 2", "layout 1"].iter().all(|it| error.to_string().contains(it)));
    assert_eq!(contents_and_expiries(&server), before);
}

#[tokio::test]
async fn someone_elses_key_is_named_and_left_untouched() {
    let server = Server::start();
    for (command, kind) in [
        (&["SET", META, "theirs"][..], "string"),
        (&["HSET", META, "their", "field"], "hash"),
        (&["RPUSH", LOG, "theirs"], "list"),
        (&["XADD", LOG, "*", "their", "field"], "stream"),
    ] {
        server.flush();
        server.run(command);
        let before = contents_and_expiries(&server);
        let expected = StoreError::WrongType { key: command[1].into(), kind: kind.into() };
        assert_eq!(failure(&open(&server.url())).await, expected);
        assert_eq!(contents_and_expiries(&server), before);
    }
}
