//! Drives the built program over real sockets. Each test plays both the caller and the API, one step
//! at a time, so that the order of events needs no sleeps.

mod admin;
mod auto_cache;
mod batch;
mod command_line;
mod estimate;
mod exec;
mod explain;
mod fleet;
mod journal;
mod leaks;
mod lifecycle;
mod own_errors;
mod probe;
mod proxy;
mod recordings;
mod refusals;
mod settings;
mod simulate;
mod streams;
mod support;
mod team;
mod tls;
