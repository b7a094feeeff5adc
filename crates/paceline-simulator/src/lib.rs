//! Paceline's own decision code against the emulator's limiter, in virtual time. A seed fixes
//! everything, so an hour of traffic takes a moment and always goes the same way.

mod baselines;
mod engine;
mod ideal;
mod reading;
pub mod scenarios;
pub mod scorecard;
mod traces;
mod workload;

pub use engine::{Report, simulate};
pub use workload::{Job, Lane, Piece, Sender, Setup};
