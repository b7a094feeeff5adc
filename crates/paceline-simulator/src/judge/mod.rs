//! Holds Paceline against a direct client that retries without end, on limiters and traffic drawn at
//! random. One family and one seed fix one draw.
//!
//! Every draw is one on which a pacer that knew the limiter could meet every target. The modules that
//! draw say what they do to keep it so; `targets` says how each figure is worked out.

mod description;
mod dice;
mod families;
mod limiter;
mod runs;
mod summary;
mod targets;
mod traffic;

use std::panic::{self, AssertUnwindSafe};
pub(crate) use targets::{COLD_START, REFUSALS_A_MINUTE, rate_refusals};

use clap::ValueEnum;
use serde::Serialize;

pub use self::{
    description::describe,
    runs::Runs,
    summary::Summary,
    targets::{Figure, Target},
};
use crate::{Fleet, Lane, Sender, Setup, scenarios::ROUND_TRIP};

/// Seconds within which a call must finish: an official SDK's patience.
const DEADLINE: f64 = 600.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Family {
    /// 2 to 60 minutes of quota, under any limiter
    Limited,
    /// No limit binds
    Unlimited,
    /// Interactive calls beside background work
    Interactive,
    /// An outage of 10 s to 4 minutes, or 529 for 40% of calls
    Outage,
    /// Callers that hang up at a time that they do not state
    HangUp,
    /// A company gateway that states a fixed wait, reserves max_tokens or refuses at random
    Company,
    /// SDKs whose stated timeout is far shorter than the line
    Timeouts,
}

/// One limiter and one traffic.
#[derive(Clone, Debug)]
pub struct Draw {
    pub family: Family,
    pub seed: u64,
    pub setup: Setup,
    /// Short names for what sets it apart, by which failures are grouped.
    pub features: Vec<String>,
    /// One line for each program.
    pub traffic: Vec<String>,
}

/// What is on trial.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub family: Family,
    pub sender: Sender,
    /// Gateways that share a store. With none, there is one gateway and no store.
    pub nodes: Option<usize>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Judgement {
    pub family: Family,
    pub seed: u64,
    pub features: Vec<String>,
    pub figures: Vec<Figure>,
    /// What a run panicked with. There are then no figures.
    pub panic: Option<String>,
}

impl Trial {
    pub fn draw(self, seed: u64) -> Draw {
        let mut draw = families::draw(self.family, seed);
        if let Some(nodes) = self.nodes {
            draw.setup.fleet = Fleet::even(nodes, ROUND_TRIP);
        }
        draw
    }

    pub fn judge(self, seed: u64) -> Judgement {
        let draw = self.draw(seed);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| Runs::of(&draw, self.sender).figures(&draw)));
        let panic = outcome.as_ref().err().map(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").to_string()
        });
        let figures = outcome.unwrap_or_default();
        Judgement { family: self.family, seed, features: draw.features, figures, panic }
    }
}

impl Judgement {
    pub fn is_met(&self) -> bool {
        self.panic.is_none() && self.figures.iter().all(Figure::is_met)
    }
}

/// A program that is killed only disturbs the others, and nothing is required for it.
fn is_judged(lane: &Lane) -> bool {
    lane.leaves_at.is_none()
}
