//! The log in this process, on Tokio's clock.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use paceline_core::{Bounds, Cursor, Log, Page};
use tokio::{sync::watch, time::Instant};

use super::StoreError;

static NEXT_EPOCH: AtomicU64 = AtomicU64::new(1);

pub struct Memory {
    log: watch::Sender<Log<Bytes>>,
    /// The first exchange's agreement and time.
    first: OnceLock<(u64, Instant)>,
}

impl Memory {
    pub fn new(bounds: Bounds) -> Self {
        let log = Log::new(NEXT_EPOCH.fetch_add(1, Ordering::Relaxed), bounds);
        Self { log: watch::Sender::new(log), first: OnceLock::new() }
    }

    pub fn exchange(&self, agreement: u64, cursor: Cursor, entry: Bytes) -> Result<Page<Bytes>, StoreError> {
        let (agreed, started) = *self.first.get_or_init(|| (agreement, Instant::now()));
        let mut answer = Err(StoreError::Disagreement);
        if agreement == agreed {
            let entry = Some(entry).filter(|entry| !entry.is_empty());
            self.log.send_modify(|log| answer = Ok(log.exchange(started.elapsed(), cursor, entry)));
        }
        answer
    }

    pub async fn news(&self, cursor: Cursor) {
        let has_news = |log: &Log<Bytes>| self.first.get().is_some() && log.has_news(cursor);
        // The sender is ours, so the wait cannot fail.
        let _ = self.log.subscribe().wait_for(has_news).await;
    }
}
