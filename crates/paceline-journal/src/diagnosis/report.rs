//! What a diagnosis says. Ids are masked, so it can be shared.

use std::collections::BTreeMap;

use paceline_core::Cause;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Diagnosis {
    /// Milliseconds since 1970. Zero if there are no attempts.
    pub from_ms: u64,
    pub to_ms: u64,
    /// Those with a trouble first, then the busiest.
    pub pools: Vec<PoolDiagnosis>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolDiagnosis {
    pub pool: String,
    pub organization: String,
    /// From the first attempt that was read to the last.
    pub from_ms: u64,
    pub to_ms: u64,
    /// `None` if nothing binds.
    pub cause: Option<Cause>,
    /// A limit binds, calls fail, or the API is slow.
    pub is_troubled: bool,
    pub is_api_slow: bool,
    /// Those that were sent to the API.
    pub attempts: u64,
    /// Of their tokens, at today's prices. `None` if a model has no price.
    pub cost_usd: Option<f64>,
    /// Too few attempts to be sure.
    pub is_thin: bool,
    pub verdict: String,
    pub evidence: Vec<String>,
    /// Those for the cause first.
    pub remedies: Vec<Remedy>,
    /// The heaviest first.
    pub tenants: Vec<TenantUse>,
    pub timeline: Timeline,
    /// The worst few, in order of time.
    pub spells: Vec<Spell>,
    pub spells_left_out: usize,
}

/// A stretch of time in which calls waited, failed or were slow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spell {
    pub from_ms: u64,
    pub to_ms: u64,
    pub cause: Option<Cause>,
    pub attempts: u64,
    pub verdict: String,
    /// The pool's verdict, evidence and remedies are this spell's.
    pub is_judged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remedy {
    /// A fixed name, such as `cache_prefix`.
    pub kind: String,
    pub text: String,
    /// The numbers in the text.
    pub figures: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TenantUse {
    pub tenant: String,
    pub attempts: u64,
    /// What counted against the limit.
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub output_tokens: u64,
    /// Of the budget that binds or, if none does, of the one that it uses most of.
    pub share: f64,
}

/// Equal steps of time. A step of over a minute shows its worst minute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    pub start_ms: u64,
    pub step_ms: u64,
    pub steps: Vec<Step>,
}

/// Arrays are for requests, input and output. `None` where no limit was stated.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    /// Our use ÷ the refill in that time. A full bucket lets it pass 1 for a while.
    pub used: [Option<f64>; 3],
    /// The lowest that a reply stated.
    pub headroom: [Option<f64>; 3],
    pub attempts: u64,
    /// With every other failure, and the calls that were turned away.
    pub refusals: u64,
    pub mean_wait_seconds: f64,
}
