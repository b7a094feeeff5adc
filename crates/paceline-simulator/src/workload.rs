//! What is sent, by whom, and to what kind of API.

use std::{ops::Range, rc::Rc, time::Duration};

use paceline_core::{Content, Policy, Priority};
use paceline_emulator::Settings;

/// One block of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub hash: u64,
    pub tokens: u64,
    pub content: Content,
    /// What an uncalibrated estimator makes of it.
    pub estimate: f32,
}

#[derive(Clone, Debug)]
pub struct Job {
    /// It is not started before this many seconds have passed.
    pub at: f64,
    /// The prompt is the first `length` of these, so the turns of a conversation share them.
    pub pieces: Rc<[Piece]>,
    pub length: usize,
    /// The piece that carries a cache breakpoint.
    pub breakpoint: Option<usize>,
    pub output: u64,
    /// The part of `output` that is thinking, which a stream does not show.
    pub hidden_output: u64,
    pub streamed: bool,
}

impl Job {
    pub fn prompt(&self) -> &[Piece] {
        &self.pieces[..self.length]
    }

    pub fn input(&self) -> u64 {
        self.prompt().iter().map(|piece| piece.tokens).sum()
    }
}

/// One program: its workers take its jobs in order, through an SDK.
#[derive(Clone, Debug)]
pub struct Lane {
    pub jobs: Vec<Job>,
    pub workers: usize,
    /// A worker takes its next job as soon as the last has left for the API.
    pub keeps_line: bool,
    /// A job's wait counts from its own time, however much later a worker takes it.
    pub are_jobs_due: bool,
    /// Seconds that a worker rests before each job. Those past its end have none.
    pub pauses: Vec<f64>,
    pub key: u64,
    pub priority: Priority,
    /// Equal for programs whose calls are alike.
    pub kind: u64,
    /// In place of the set-up's.
    pub max_tokens: Option<u64>,
    /// In place of the sender's, unless those are endless.
    pub retries: Option<u32>,
    /// The SDK meets a longer `retry-after` with its own backoff.
    pub longest_retry_after: Option<Duration>,
    /// The SDK's connections, beyond which calls wait inside it.
    pub connection_pool: Option<u32>,
    /// Seconds that the SDK says it will wait for a reply to begin.
    pub patience: Option<f64>,
    /// Seconds after which it really closes an attempt whose reply has not begun.
    pub hangs_up_after: Option<f64>,
    /// Seconds after the start at which the program is killed.
    pub leaves_at: Option<f64>,
    /// SDK attempts that each call has used up before it first arrives.
    pub attempts_spent: u32,
    /// The gateway that it uses. With none, its calls are spread over them all.
    pub node: Option<usize>,
}

impl Lane {
    pub fn new(jobs: Vec<Job>, workers: usize) -> Self {
        Self {
            jobs,
            workers,
            keeps_line: false,
            are_jobs_due: false,
            pauses: Vec::new(),
            key: 0,
            priority: Priority::Normal,
            kind: 0,
            max_tokens: None,
            retries: None,
            longest_retry_after: None,
            connection_pool: None,
            patience: Some(600.0),
            hangs_up_after: None,
            leaves_at: None,
            attempts_spent: 0,
            node: None,
        }
    }

    /// The key as the API sees it.
    pub fn api_key(&self) -> String {
        format!("key-{}", self.key)
    }
}

/// Seconds each way between the sender and the API. Messages closer together than `jitter` may swap.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    pub delay: f64,
    /// How much more a message may take.
    pub jitter: f64,
}

impl Network {
    pub const USUAL: Self = Self { delay: 0.02, jitter: 0.005 };

    pub(crate) fn mean_round_trip(self) -> f64 {
        2.0 * self.delay + self.jitter
    }
}

#[derive(Clone, Debug)]
pub struct Outage {
    /// After the start.
    pub seconds: Range<f64>,
    /// The store refuses connections and comes back empty. Otherwise it is frozen.
    pub is_crash: bool,
}

/// The gateways.
#[derive(Clone, Debug)]
pub struct Fleet {
    /// Each one's part of the calls. They add up to 1.
    pub loads: Vec<f64>,
    /// Seconds to the store and back. With none, each gateway is on its own.
    pub round_trip: Option<f64>,
    pub outage: Option<Outage>,
    /// A gateway, and the seconds after which it is killed. Its callers then use the next one.
    pub death: Option<(usize, f64)>,
}

impl Fleet {
    pub fn even(nodes: usize, round_trip: Option<f64>) -> Self {
        Self { loads: vec![1.0 / nodes as f64; nodes], round_trip, outage: None, death: None }
    }

    pub(crate) fn node_of(&self, lane: usize, job: usize) -> usize {
        let mut point = fastrand::Rng::with_seed((lane as u64) << 32 | job as u64).f64();
        let is_past = |load: &f64| {
            point -= load;
            point < 0.0
        };
        self.loads.iter().position(is_past).unwrap_or(0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Lateness {
    /// A call that waits longer is late.
    pub seconds: f64,
    pub most_calls: usize,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub fleet: Fleet,
    pub api: Settings,
    pub lanes: Vec<Lane>,
    pub policy: Policy,
    pub max_tokens: u64,
    /// Each call gives its reply's real length as `max_tokens`, which only an ideal client could.
    pub states_true_output: bool,
    pub network: Network,
    /// Seconds after which the run is cut short.
    pub time_limit: f64,
    /// It is also cut short once more calls than these have been late.
    pub lateness_limit: Option<Lateness>,
    pub keeps_attempts: bool,
    pub keeps_timeline: bool,
    /// On the API's clock, whose calendar minutes start at zero.
    pub start: Duration,
}

impl Setup {
    pub fn new(api: Settings, lanes: Vec<Lane>) -> Self {
        let start = Duration::from_secs(api.seed * 17 % 60);
        Self {
            fleet: Fleet::even(1, None),
            api,
            lanes,
            policy: Policy::default(),
            max_tokens: 32_000,
            states_true_output: false,
            network: Network::USUAL,
            time_limit: f64::INFINITY,
            lateness_limit: None,
            keeps_attempts: false,
            keeps_timeline: false,
            start,
        }
    }

    pub(crate) fn max_tokens_of(&self, lane: &Lane) -> u64 {
        lane.max_tokens.unwrap_or(self.max_tokens)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.lanes.iter().flat_map(|lane| &lane.jobs)
    }
}

/// What stands between the programs and the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Paceline,
    /// Nothing but the SDK's two retries.
    SdkDefaults,
    /// The SDK with 100 retries.
    ManyRetries,
    /// Evenly at 90% of limits that it is told, with the SDK's two retries.
    FixedPacer,
    /// A direct client that obeys any `retry-after`, backs off as the SDK does, and never gives up.
    EndlessRetries,
    /// It sees the limiter, and sends each call in turn as soon as it fits.
    Oracle,
}

impl Sender {
    /// The scorecard's columns.
    pub const ALL: [Self; 4] = [Self::Paceline, Self::SdkDefaults, Self::ManyRetries, Self::FixedPacer];

    pub(crate) fn retries(self, lane: &Lane) -> u32 {
        match self {
            Self::EndlessRetries => u32::MAX,
            Self::ManyRetries => lane.retries.unwrap_or(100),
            _ => lane.retries.unwrap_or(2),
        }
    }
}
