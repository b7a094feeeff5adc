//! Real Redis servers for tests, on free loopback ports, killed on drop. `REDIS_SERVER` names another
//! binary, such as `valkey-server`. Everything here blocks, and panics when it fails.

mod groups;
mod server;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

pub use groups::{Cluster, Sentinels};
pub use redis::Value;
pub use server::Server;

/// Polls another process until it gets somewhere.
#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(10));
    }
}
