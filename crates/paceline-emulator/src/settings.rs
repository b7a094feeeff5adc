//! Everything about the emulated API that can be varied. The field comments are the `--help` text.

use clap::{Args, Command, FromArgMatches, ValueEnum};

const LIMITS: &str = "Limits";
const HEADERS: &str = "Rate-limit headers";
const RAMP: &str = "Ramp limits";
const OUTSIDE: &str = "Outside traffic";
const FAULTS: &str = "Faults";
const REPLIES: &str = "Replies";

/// The longest reply that any current model gives.
pub(crate) const LONGEST_REPLY: u64 = 128_000;

#[derive(Args, Clone, Debug, PartialEq)]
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
    /// Charge max_tokens on admission and refund the unused part at the end, as the API did until mid-2025
    #[arg(long, help_heading = LIMITS)]
    pub reserve_max_tokens: bool,
    /// Calls in flight at once, across all models [default: no cap]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub concurrency: Option<u64>,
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

    /// Share of each limit, from 0 to 1, that an unseen client tries to take
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, help_heading = OUTSIDE)]
    pub outside_share: f64,
    /// Take that share in bursts about this far apart [default: steady random calls]
    #[arg(long, value_name = "SECONDS", help_heading = OUTSIDE)]
    pub outside_burst_seconds: Option<f64>,

    /// Chance, from 0 to 1, that a call gets a 529
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub overload_chance: f64,
    /// Chance that a stream is a 200 whose only event is an overloaded_error
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub stream_error_chance: f64,
    /// Chance that a stream's connection drops part of the way through
    #[arg(long, value_name = "CHANCE", default_value_t = 0.0, help_heading = FAULTS)]
    pub broken_stream_chance: f64,

    /// Time to the first token; varies by 20% either way from call to call
    #[arg(long, value_name = "SECONDS", default_value_t = 0.3, help_heading = REPLIES)]
    pub first_token_seconds: f64,
    /// Speed of generation; varies by 20% either way from call to call
    #[arg(long, value_name = "N", default_value_t = 100.0, help_heading = REPLIES)]
    pub tokens_per_second: f64,
    /// Mean length of a reply; varies fivefold. The request header emulator-output-tokens overrides it
    #[arg(long, value_name = "N", default_value_t = 200, help_heading = REPLIES)]
    pub reply_tokens: u64,
    /// Seed for everything random
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = REPLIES)]
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum Admission {
    /// Its whole input; a call larger than the limit never gets in
    Strict,
    /// Any level above zero; the bucket may go into debt
    Debt,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum HeaderMode {
    /// -limit, -remaining and -reset
    Full,
    /// -remaining and -reset only
    NoLimit,
    /// -limit and -remaining only
    NoReset,
    /// No rate-limit headers; refusals keep retry-after
    None,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum RampWindow {
    /// Usage starts from zero at each whole minute
    Calendar,
    /// Usage is that of the last 60 seconds
    Sliding,
}

/// The per-minute limits of each model.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Limits {
    pub rpm: u64,
    pub itpm: u64,
    pub otpm: u64,
}

/// A setting that cannot be used. The message names the flag and what it takes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSetting(String);

impl Default for Settings {
    /// The defaults of the flags, so that they are written once.
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("emulate")).get_matches_from(["emulate"]);
        Self::from_arg_matches(&no_flags).expect("every flag is optional")
    }
}

impl Settings {
    pub fn limits(&self) -> Limits {
        Limits { rpm: self.rpm, itpm: self.itpm, otpm: self.otpm }
    }

    pub fn validate(&self) -> Result<(), InvalidSetting> {
        // The upper bounds keep every sum and every `Duration` far from overflow.
        const MOST: f64 = 1e12;
        const DAY: f64 = 86_400.0;
        let count = |n: Option<u64>| n.map(|n| n as f64);
        let ranges = [
            ("rpm", count(Some(self.rpm)), 1.0, MOST),
            ("itpm", count(Some(self.itpm)), 1.0, MOST),
            ("otpm", count(Some(self.otpm)), 1.0, MOST),
            ("request-burst-seconds", Some(self.request_burst_seconds), 0.0, 60.0),
            ("token-burst-seconds", Some(self.token_burst_seconds), 0.0, 60.0),
            ("concurrency", count(self.concurrency), 1.0, MOST),
            ("workspace-tpm", count(self.workspace_tpm), 1.0, MOST),
            ("header-lag-seconds", Some(self.header_lag_seconds), 0.0, 600.0),
            ("input-ramp-step", count(self.input_ramp_step), 1.0, MOST),
            ("output-ramp-step", count(self.output_ramp_step), 1.0, MOST),
            ("ramp-memory-seconds", Some(self.ramp_memory_seconds), 0.0, DAY),
            ("ramp-half-life-seconds", Some(self.ramp_half_life_seconds), 1.0, DAY),
            ("outside-share", Some(self.outside_share), 0.0, 1.0),
            ("outside-burst-seconds", self.outside_burst_seconds, 0.1, DAY),
            ("overload-chance", Some(self.overload_chance), 0.0, 1.0),
            ("stream-error-chance", Some(self.stream_error_chance), 0.0, 1.0),
            ("broken-stream-chance", Some(self.broken_stream_chance), 0.0, 1.0),
            ("first-token-seconds", Some(self.first_token_seconds), 0.0, DAY),
            ("tokens-per-second", Some(self.tokens_per_second), 0.1, 1e9),
            ("reply-tokens", count(Some(self.reply_tokens)), 1.0, LONGEST_REPLY as f64),
        ];
        for (flag, value, least, most) in ranges {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(InvalidSetting(format!(
                    "--{flag} is {value}; set it between {least} and {most}"
                )));
            }
        }

        let outside_bursts = self.outside_burst_seconds.is_some();
        let needs = [
            (
                "input-ramp-floor",
                self.input_ramp_floor > 0,
                "input-ramp-step",
                self.input_ramp_step.is_some(),
            ),
            (
                "output-ramp-floor",
                self.output_ramp_floor > 0,
                "output-ramp-step",
                self.output_ramp_step.is_some(),
            ),
            ("outside-burst-seconds", outside_bursts, "outside-share", self.outside_share > 0.0),
        ];
        for (flag, is_set, other, other_is_set) in needs {
            if is_set && !other_is_set {
                return Err(InvalidSetting(format!("--{flag} does nothing alone; also set --{other}")));
            }
        }
        Ok(())
    }
}
