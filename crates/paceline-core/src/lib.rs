//! Paceline's decisions.

mod reply;
mod request;

pub use reply::*;
pub use request::*;
