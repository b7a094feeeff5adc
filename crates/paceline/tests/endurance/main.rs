//! The built program under long, hostile and outsized traffic. Memory and descriptors are read from `/proc`.
#![cfg(target_os = "linux")]

mod gauges;
mod hosts;
mod limits;
mod soak;
#[allow(dead_code, unused_imports, reason = "the other tests use the rest")]
#[path = "../gateway/support/mod.rs"]
mod support;
