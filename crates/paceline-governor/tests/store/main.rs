//! The store, in memory and on real servers.

mod log;
mod support;
