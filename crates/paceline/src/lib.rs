//! The `paceline` program. It is a library only so that its tests can reach inside; programs that
//! want pacing in process use `paceline-governor`.

pub mod commands;
mod config;
mod gateway;
mod sessions;
mod state;
