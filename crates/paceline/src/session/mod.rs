//! How commands on one machine share a gateway. An owner-only file names its control port and two
//! tokens, with which each side proves itself: after a crash the port may be anybody's. Each command
//! gets a port of its own, so its calls can be given defaults and counted without being altered.

mod client;
mod env_files;
mod environment;
mod host;
mod joining;
mod protocol;

pub use client::{Session, ask_status, ask_to_yield, upstream_behind};
pub use env_files::ensure_no_other_upstream;
pub use environment::point_at;
pub use host::Host;
pub use joining::Joining;
pub use protocol::SessionOptions;
