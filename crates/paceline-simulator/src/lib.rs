//! Paceline's own decision code against the emulator's limiter, in virtual time. A seed fixes
//! everything, so an hour of traffic takes a moment and always goes the same way.

mod baselines;
mod engine;
mod ideal;
pub mod judge;
mod nodes;
mod reading;
mod report;
pub mod scenarios;
pub mod scorecard;
pub mod trace;
pub mod what_if;
mod workload;

pub use engine::simulate;
pub use report::Report;
pub use workload::{Fleet, Job, Lane, Network, Outage, Piece, Sender, Setup};
