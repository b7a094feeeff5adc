//! Paceline's own decision code against the emulator's limiter, in virtual time. A seed fixes
//! everything, so an hour of traffic takes a moment and always goes the same way.

mod baselines;
mod engine;
mod ideal;
mod nodes;
mod reading;
pub mod scenarios;
pub mod scorecard;
pub mod trace;
pub mod what_if;
mod workload;

pub use engine::{Report, simulate};
pub use workload::{Fleet, Job, Lane, Outage, Piece, Sender, Setup};
