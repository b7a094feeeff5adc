//! Everything about the emulated API that can be varied. The field comments are the `--help` text.

mod flags;
mod validation;
mod values;

use clap::{Args, Command, FromArgMatches};
use serde::Serialize;

pub use self::{
    validation::InvalidSetting,
    values::{Admission, Counting, HeaderMode, LimitChange, OutageKind, RampWindow, RetryAfter, Stray},
};

const LIMITS: &str = "Limits";
const HEADERS: &str = "Rate-limit headers";
const REFUSALS: &str = "Refusals";
const RAMP: &str = "Ramp limits";
const OUTSIDE: &str = "Outside traffic";
const FAULTS: &str = "Faults";
const BATCHES: &str = "Message Batches";
const REPLIES: &str = "Replies";

/// The longest reply that any current model gives.
pub(crate) const LONGEST_REPLY: u64 = 128_000;

#[derive(Args, Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[group(skip)]
pub struct Settings {
    /// Requests per minute, for each model
    #[arg(long, value_name = "N", default_value_t = 1_000, help_heading = LIMITS)]
    pub rpm: u64,
    /// Input tokens per minute, for each model. Cache reads are free
    #[arg(long, value_name = "N", default_value_t = 2_000_000, help_heading = LIMITS)]
    pub itpm: u64,
    /// Output tokens per minute, for each model
    #[arg(long, value_name = "N", default_value_t = 400_000, help_heading = LIMITS)]
    pub otpm: u64,
    /// How requests are counted
    #[arg(long, value_enum, default_value_t = Counting::Bucket, help_heading = LIMITS)]
    pub request_counting: Counting,
    /// How input and output tokens are counted
    #[arg(long, value_enum, default_value_t = Counting::Bucket, help_heading = LIMITS)]
    pub token_counting: Counting,
    /// Seconds of the request limit that can be spent at once; 1 enforces it per second
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0, help_heading = LIMITS)]
    pub request_burst_seconds: f64,
    /// Seconds of the input and output limits that can be spent at once
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0, help_heading = LIMITS)]
    pub token_burst_seconds: f64,
    /// Count `remaining` down from what can be spent at once, and not from the minute's limit
    #[arg(long, help_heading = LIMITS)]
    pub show_bursts: bool,
    /// What a call needs in the input bucket to get in
    #[arg(long, value_enum, default_value_t = Admission::Strict, help_heading = LIMITS)]
    pub admission: Admission,
    /// Charge this many times the real input on arrival, and correct that at the first token
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, help_heading = LIMITS)]
    pub input_estimate: f64,
    /// Count cache reads in that charge too, until the first token
    #[arg(long, help_heading = LIMITS)]
    pub estimate_cache_reads: bool,
    /// This many seconds after the first call, set the three limits to FACTOR times their flags. Repeatable
    #[arg(long, value_name = "SECONDS:FACTOR", help_heading = LIMITS)]
    pub limit_change: Vec<LimitChange>,
    /// Charge max_tokens on admission and refund the unused part at the end, as the API did until mid-2025
    #[arg(long, help_heading = LIMITS)]
    pub reserve_max_tokens: bool,
    /// Calls in flight at once, across all models [default: no cap]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub concurrency: Option<u64>,
    /// A call counts against --concurrency for this long after it has ended
    #[arg(long, value_name = "SECONDS", default_value_t = 0.0, help_heading = LIMITS)]
    pub slot_lag_seconds: f64,
    /// Input plus output tokens per minute, for each workspace and model [default: no limit]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub workspace_tpm: Option<u64>,
    /// Refuse every call once this many input and output tokens have been charged [default: no cap]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub spend_cap_tokens: Option<u64>,
    /// Shortest prefix that the prompt cache keeps [default: the model's own, 512 to 4096]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub cache_min_tokens: Option<u64>,

    /// Which rate-limit headers replies carry
    #[arg(long, value_enum, default_value_t = HeaderMode::Full, help_heading = HEADERS)]
    pub headers: HeaderMode,
    /// Show each bucket as it was this much earlier, on top of the usual staleness
    #[arg(long, value_name = "SECONDS", default_value_t = 0.0, help_heading = HEADERS)]
    pub header_lag_seconds: f64,
    /// Leave out the headers that name the organization and the workspace
    #[arg(long, help_heading = HEADERS)]
    pub hide_organization: bool,

    /// The wait that a refusal by a rate limit states
    #[arg(long, value_enum, default_value_t = RetryAfter::True, help_heading = REFUSALS)]
    pub retry_after: RetryAfter,
    /// State this wait in every refusal by a rate limit, whatever would work
    #[arg(long, value_name = "SECONDS", conflicts_with = "retry_after", help_heading = REFUSALS)]
    pub fixed_wait_seconds: Option<u64>,
    /// Refuse with "Rate limited" and no error code, whichever limit was met
    #[arg(long, help_heading = REFUSALS)]
    pub vague_refusals: bool,

    /// Turn on the input ramp: a minute may use this many tokens more than the recent peak
    #[arg(long, value_name = "N", help_heading = RAMP)]
    pub input_ramp_step: Option<u64>,
    /// Input tokens per minute that the ramp always allows
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = RAMP)]
    pub input_ramp_floor: u64,
    /// Turn on the output ramp: a minute may use this many tokens more than the recent peak
    #[arg(long, value_name = "N", help_heading = RAMP)]
    pub output_ramp_step: Option<u64>,
    /// Output tokens per minute that the ramp always allows
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = RAMP)]
    pub output_ramp_floor: u64,
    /// How a ramp measures a minute
    #[arg(long, value_enum, default_value_t = RampWindow::Calendar, help_heading = RAMP)]
    pub ramp_window: RampWindow,
    /// How long a peak is remembered in full
    #[arg(long, value_name = "SECONDS", default_value_t = 600.0, help_heading = RAMP)]
    pub ramp_memory_seconds: f64,
    /// How long a peak takes to halve after that
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0, help_heading = RAMP)]
    pub ramp_half_life_seconds: f64,
    /// Leave the current and next allowance out of a ramp refusal's message
    #[arg(long, help_heading = RAMP)]
    pub ramp_hide_figures: bool,
    /// The wait that a ramp's refusal states
    #[arg(long, value_enum, default_value_t = RetryAfter::True, help_heading = RAMP)]
    pub ramp_retry_after: RetryAfter,

    /// Share of each limit, from 0 to 1, that an unseen client tries to take
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, help_heading = OUTSIDE)]
    pub outside_share: f64,
    /// Take that share in bursts about this far apart [default: steady random calls]
    #[arg(long, value_name = "SECONDS", help_heading = OUTSIDE)]
    pub outside_burst_seconds: Option<f64>,
    /// Take that share of the refill once a second, or as much of it as is there
    #[arg(long, conflicts_with = "outside_burst_seconds", help_heading = OUTSIDE)]
    pub outside_greedy: bool,

    /// Chance, from 0 to 1, that a call gets a 529
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub overload_chance: f64,
    /// Chance that a call gets a 500
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub server_error_chance: f64,
    /// Chance that a call gets the request limit's 429, however much is left
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub refusal_chance: f64,
    /// Chance that a stream is a 200 whose only event is an overloaded_error
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub stream_error_chance: f64,
    /// Chance that a stream's connection drops part of the way through
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub broken_stream_chance: f64,
    /// Refuse one call, this many seconds after the first, as KIND (such as concurrency). Repeatable
    #[arg(long, value_name = "SECONDS:KIND", help_heading = FAULTS)]
    pub stray: Vec<Stray>,
    /// Fail every call for this long [default: no outage]
    #[arg(long, value_name = "SECONDS", help_heading = FAULTS)]
    pub outage_seconds: Option<f64>,
    /// How long after the first call the outage begins
    #[arg(long, value_name = "SECONDS", default_value_t = 0.0, help_heading = FAULTS)]
    pub outage_after_seconds: f64,
    /// How calls fail in the outage
    #[arg(long, value_enum, default_value_t = OutageKind::Overloaded, help_heading = FAULTS)]
    pub outage_kind: OutageKind,
    /// Every call with this key gets a 500
    #[arg(long, value_name = "KEY", help_heading = FAULTS)]
    pub failing_key: Option<String>,
    /// Every call with this key gets a 429 that asks for a wait of 60 s
    #[arg(long, value_name = "KEY", help_heading = FAULTS)]
    pub throttled_key: Option<String>,

    /// How long a batch takes. Its requests finish at even steps
    #[arg(long, value_name = "SECONDS", default_value_t = 3.0, help_heading = BATCHES)]
    pub batch_seconds: f64,
    /// When a batch's unfinished requests expire
    #[arg(long, value_name = "SECONDS", default_value_t = 86_400.0, help_heading = BATCHES)]
    pub batch_expiry_seconds: f64,
    /// How long a cancellation takes to have effect
    #[arg(long, value_name = "SECONDS", default_value_t = 0.5, help_heading = BATCHES)]
    pub batch_cancel_seconds: f64,
    /// How long after a batch is made its answer goes out
    #[arg(long, value_name = "SECONDS", default_value_t = 0.0, help_heading = BATCHES)]
    pub batch_answer_seconds: f64,
    /// The most requests in batches that have not ended
    #[arg(long, value_name = "N", default_value_t = 200_000, help_heading = BATCHES)]
    pub batch_queue: usize,
    /// The chance that a request of a batch ends in a server error
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = BATCHES)]
    pub batch_error_chance: f64,

    /// Time to the first token; varies by 20% either way from call to call
    #[arg(long, value_name = "SECONDS", default_value_t = 0.3, help_heading = REPLIES)]
    pub first_token_seconds: f64,
    /// Speed of generation; varies by 20% either way from call to call
    #[arg(long, value_name = "N", default_value_t = 100.0, help_heading = REPLIES)]
    pub tokens_per_second: f64,
    /// Let the prompt decide those two variations, so that a call takes equally long in every run
    #[arg(long, help_heading = REPLIES)]
    pub speed_by_prompt: bool,
    /// Mean length of a reply; varies fivefold. The request header emulator-output-tokens overrides it
    #[arg(long, value_name = "N", default_value_t = 200, help_heading = REPLIES)]
    pub reply_tokens: u64,
    /// Seed for everything random
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = REPLIES)]
    pub seed: u64,
}

/// The per-minute limits of each model.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Limits {
    pub rpm: u64,
    pub itpm: u64,
    pub otpm: u64,
}

impl Default for Settings {
    /// The defaults of the flags, so that they are written once.
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("emulate")).get_matches_from(["emulate"]);
        Self::from_arg_matches(&no_flags).expect("every flag is optional")
    }
}

impl Settings {
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        validation::check(self)
    }

    /// One `--flag` or `--flag=value` for each setting that differs from its default.
    pub fn to_flags(&self) -> Vec<String> {
        flags::of(self)
    }

    pub fn limits(&self) -> Limits {
        Limits { rpm: self.rpm, itpm: self.itpm, otpm: self.otpm }
    }
}

impl Limits {
    pub(crate) fn scaled(self, factor: f64) -> Self {
        let scale = |limit: u64| ((limit as f64 * factor).round() as u64).max(1);
        Self { rpm: scale(self.rpm), itpm: scale(self.itpm), otpm: scale(self.otpm) }
    }
}
