//! Entries of layout 1, which nodes of later versions must go on reading.

use std::sync::Arc;

use paceline_core::LogEntry;
use paceline_governor::Store;

use crate::{names, node};

/// What a node with the default prefix and no secret stores, and expects to find.
const AGREEMENT: u64 = 18_216_885_726_623_736_704;
const ENTRIES: &str = include_str!("layout-1.jsonl");

#[tokio::test(start_paused = true)]
async fn every_kind_of_entry_is_read_whole() {
    let store = Store::in_memory();
    for entry in ENTRIES.lines() {
        let log_entry: Arc<LogEntry> = serde_json::from_str(entry).unwrap();
        assert_eq!(serde_json::to_string(&log_entry).unwrap(), entry);
        store.exchange(AGREEMENT, Default::default(), entry.into()).await.unwrap();
    }
    store.exchange(AGREEMENT, Default::default(), "not an entry".into()).await.unwrap();
    let governor = node(store, "new").await;
    assert_eq!(names(&governor), ["new", "old"]);
    let pool = &governor.status()[0];
    assert_eq!((pool.budgets[1].limit, pool.budgets[1].burst_seconds), (200_000.0, Some(14.0)));
    assert_eq!((pool.most_in_flight, governor.fleet().unwrap().nodes[1].in_flight), (Some(6), 1));
}
