//! The store, in memory and on real servers.

mod access;
mod faults;
mod layout;
mod log;
mod support;
mod topologies;
mod urls;
