//! The `paceline` program. This library exists for its `main` and its fuzzer, and may change in any version.
//! Programs that want pacing in process use `paceline-governor`.

/// `eprintln!`, without its panic when nobody reads standard error any more.
macro_rules! say {
    ($($text:tt)+) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($text)+) + "\n").as_bytes())
    };
}

mod admin;
pub mod analysis;
pub mod batch;
mod call_headers;
pub mod cli;
mod config;
pub mod files;
mod fleet;
mod memory;
mod net;
mod node;
mod print;
mod probe;
mod proxy;
mod redact;
mod session;
mod spending;
mod state;
mod telemetry;
mod tls;
