use std::time::Duration;

use bytes::Bytes;
use paceline_core::{Cursor, Page};
use paceline_governor::{Store, StoreError};
use tokio::time::{Instant, sleep, timeout};

/// Beyond what a Lua number holds exactly.
pub const AGREEMENT: u64 = u64::MAX - 1;
pub const META: &str = "{test}:meta";
pub const LOG: &str = "{test}:log";
pub const START: Cursor = Cursor { epoch: 0, ms: 0, sequence: 0 };
const PATIENCE: Duration = Duration::from_secs(60);

pub fn open(url: &str) -> Store {
    Store::redis(url, "test").unwrap()
}

pub async fn try_add(store: &Store, cursor: Cursor, entry: &str) -> Result<Page<Bytes>, StoreError> {
    store.exchange(AGREEMENT, cursor, Bytes::copy_from_slice(entry.as_bytes())).await
}

pub async fn add(store: &Store, cursor: Cursor, entry: &str) -> Page<Bytes> {
    try_add(store, cursor, entry).await.unwrap()
}

/// Tries until the store is back. Nothing on the way may be fatal.
pub async fn add_eventually(store: &Store, cursor: Cursor, entry: &str) -> Page<Bytes> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match try_add(store, cursor, entry).await {
            Ok(page) => return page,
            Err(error) => assert!(!error.is_fatal() && Instant::now() < deadline, "{error}"),
        }
        sleep(Duration::from_millis(50)).await;
    }
}

pub async fn failure(store: &Store) -> StoreError {
    try_add(store, START, "refused").await.unwrap_err()
}

pub fn texts(page: &Page<Bytes>) -> Vec<&str> {
    page.entries.iter().map(|(_, entry)| str::from_utf8(entry).unwrap()).collect()
}

pub async fn is_quiet(store: &Store, cursor: Cursor) -> bool {
    timeout(Duration::from_millis(50), store.news(cursor)).await.is_err()
}

/// A waiting reader is woken by another's entry and not by its own, and then reads it.
pub async fn assert_shared(reader: &Store, writer: &Store) {
    let cursor = add(reader, START, "mine").await.cursor;
    assert!(is_quiet(reader, cursor).await);
    let (woken, _) = tokio::join!(timeout(PATIENCE, reader.news(cursor)), add(writer, START, "theirs"));
    woken.unwrap();
    let page = add(reader, cursor, "mine again").await;
    assert_eq!((texts(&page), page.has_gap), (vec!["theirs"], false));
}
