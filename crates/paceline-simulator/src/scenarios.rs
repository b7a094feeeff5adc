//! The scorecard's workloads. The seed picks the traffic, and also what the vendor does not publish.

use std::{fs::File, path::Path, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use fastrand::Rng;
use flate2::read::GzDecoder;
use paceline_core::{Content, Priority};
use paceline_emulator::{Admission, RampWindow, Settings};

use crate::{
    Job, Lane, Piece, Setup,
    scorecard::{Row, Target},
    trace::{self, Arrival},
};

/// Requests, input and output per minute.
pub type Tier = [u64; 3];
const SMALL: Tier = [50, 30_000, 8_000];
const SCALE: Tier = [13_000, 10_000_000, 2_000_000];
pub const INPUT_BOUND: Tier = [1_000, 200_000, 80_000];
const OUTPUT_BOUND: Tier = [1_000, 2_000_000, 20_000];
const START: Tier = [4_000, 2_000_000, 400_000];
/// Seconds to a fleet's store and back: 2 ms each way.
pub const ROUND_TRIP: Option<f64> = Some(0.004);
const CONTENTS: [Content; 3] = [Content::Letters, Content::Symbols, Content::Ideographs];

/// One guess at the API, and a source of traffic for it.
pub struct World {
    pub api: Settings,
    pub minutes: f64,
    random: Rng,
    /// How far the estimator is off for prose, code and Japanese.
    bias: [f64; 3],
}

impl World {
    pub fn new(seed: u64, minutes: f64, [rpm, itpm, otpm]: Tier) -> Self {
        let mut random = Rng::with_seed(seed);
        let pick = |options: &[f64], stride: u64| options[(seed / stride) as usize % options.len()];
        let api = Settings {
            rpm,
            itpm,
            otpm,
            seed,
            admission: if seed.is_multiple_of(2) { Admission::Strict } else { Admission::Debt },
            request_burst_seconds: pick(&[60.0, 1.0, 10.0], 1),
            token_burst_seconds: pick(&[60.0, 60.0, 30.0, 60.0, 15.0], 1),
            header_lag_seconds: pick(&[0.0, 1.0, 3.0], 3),
            ramp_window: if (seed / 2).is_multiple_of(2) {
                RampWindow::Calendar
            } else {
                RampWindow::Sliding
            },
            first_token_seconds: 0.3 + 1.2 * random.f64(),
            tokens_per_second: 50.0 + 70.0 * random.f64(),
            ..Settings::default()
        };
        Self { api, minutes, bias: std::array::from_fn(|_| 0.7 + 0.6 * random.f64()), random }
    }

    /// Sizes vary fivefold.
    fn about(&mut self, mean: f64) -> u64 {
        (mean * (1.0 + 4.0 * self.random.f64()) / 3.0).ceil() as u64
    }

    fn piece(&mut self, tokens: u64) -> Piece {
        let kind = self.random.usize(..CONTENTS.len());
        let estimate = tokens as f64 * self.bias[kind] * (0.9 + 0.2 * self.random.f64());
        Piece { hash: self.random.u64(..), tokens, content: CONTENTS[kind], estimate: estimate as f32 }
    }

    fn job(&mut self, at: f64, input: u64, output: u64) -> Job {
        Job {
            at,
            pieces: Rc::new([self.piece(input)]),
            length: 1,
            breakpoint: None,
            output,
            hidden_output: 0,
            streamed: self.random.bool(),
        }
    }

    /// The calls a minute that the limits allow, at these mean sizes.
    fn calls_per_minute(&self, input: f64, output: f64) -> f64 {
        (self.api.rpm as f64).min(self.api.itpm as f64 / input).min(self.api.otpm as f64 / output)
    }

    /// A batch that takes `share` of the quota for the whole run, with workers to spare.
    pub fn batch(&mut self, share: f64, input: f64, output: f64) -> Lane {
        let per_minute = share * self.calls_per_minute(input, output);
        let calls = (per_minute * (self.minutes + 1.0)) as usize;
        let job = |_| {
            let input = self.about(input);
            let output = self.about(output);
            self.job(0.0, input, output)
        };
        let jobs = (0..calls).map(job).collect();
        let in_flight =
            per_minute / 60.0 * (self.api.first_token_seconds + output / self.api.tokens_per_second);
        Lane::new(jobs, ((3.0 * in_flight) as usize).max(48.min(per_minute as usize + 4)))
    }

    /// Calls that come at random moments, whatever became of the earlier ones.
    pub fn arrivals(&mut self, share: f64, input: f64, output: f64) -> Lane {
        let gap = 60.0 / (share * self.calls_per_minute(input, output));
        let mut at = 0.0;
        let mut jobs = Vec::new();
        while at < 60.0 * self.minutes {
            let input = self.about(input);
            let output = self.about(output);
            jobs.push(self.job(at, input, output));
            at -= gap * (1.0 - self.random.f64()).ln();
        }
        Lane::new(jobs, usize::MAX)
    }

    pub fn saturated(mut self, input: f64, output: f64) -> Setup {
        let lane = self.batch(1.0, input, output);
        Setup::new(self.api, vec![lane])
    }
}

fn shared_prefix(mut world: World) -> Setup {
    let prefix = world.piece(20_000);
    let mut lane = world.batch(1.0, 1_000.0, 100.0);
    for job in &mut lane.jobs {
        job.pieces = Rc::new([prefix, job.pieces[0]]);
        job.length = 2;
        job.breakpoint = Some(0);
    }
    Setup::new(world.api, vec![lane])
}

/// Each agent holds conversations of 10 to 50 turns, one after another, behind one system prompt.
fn agents(mut world: World) -> Setup {
    const AGENTS: usize = 30;
    const TURN: f64 = 1_500.0;
    let system = world.piece(5_000);
    let turns_each = (world.calls_per_minute(TURN, 200.0) * (world.minutes + 1.0)) as usize / AGENTS;
    let agent = |_| {
        let mut jobs = Vec::new();
        while jobs.len() < turns_each {
            let turns: Vec<_> = (0..world.random.usize(10..=50)).map(|_| world.about(TURN)).collect();
            let pieces: Rc<[_]> =
                [system].into_iter().chain(turns.into_iter().map(|tokens| world.piece(tokens))).collect();
            for last in 1..pieces.len() {
                let pieces = pieces.clone();
                let output = world.about(200.0);
                jobs.push(Job {
                    at: 0.0,
                    pieces,
                    length: last + 1,
                    breakpoint: Some(last),
                    output,
                    hidden_output: 0,
                    streamed: world.random.bool(),
                });
            }
        }
        jobs.truncate(turns_each);
        Lane::new(jobs, 1)
    };
    let lanes = (0..AGENTS).map(agent).collect();
    Setup::new(world.api, lanes)
}

/// It starts at 5 to 15% of the limit, and rises by as much each minute.
fn ramp(mut world: World, on_output: bool, hides_figures: bool) -> Setup {
    let limit = if on_output { world.api.otpm } else { world.api.itpm };
    let [floor, step] = [(); 2].map(|()| limit * world.random.u64(5..=15) / 100);
    world.api.ramp_hide_figures = hides_figures;
    if on_output {
        world.api.output_ramp_floor = floor;
        world.api.output_ramp_step = Some(step);
        return world.saturated(500.0, 400.0);
    }
    world.api.input_ramp_floor = floor;
    world.api.input_ramp_step = Some(step);
    world.saturated(5_000.0, 200.0)
}

fn concurrency(mut world: World) -> Setup {
    let cap = world.random.u64(5..=40);
    world.api.concurrency = Some(cap);
    let per_minute =
        60.0 * cap as f64 / (world.api.first_token_seconds + 300.0 / world.api.tokens_per_second);
    let lane = world.batch(per_minute / world.calls_per_minute(500.0, 300.0), 500.0, 300.0);
    Setup::new(world.api, vec![Lane { workers: 100, ..lane }])
}

fn neighbour(mut world: World, burst_seconds: Option<f64>) -> Setup {
    world.api.outside_share = 0.4;
    world.api.outside_burst_seconds = burst_seconds;
    let lane = world.batch(0.6, 2_000.0, 200.0);
    Setup::new(world.api, vec![lane])
}

fn trace(seed: u64, minutes: f64, arrivals: &[Arrival]) -> Setup {
    let span = arrivals.last().map_or(1.0, |last| last.seconds / 60.0);
    let limit =
        |amount: fn(&Arrival) -> u64| (1.2 * arrivals.iter().map(amount).sum::<u64>() as f64 / span) as u64;
    let mut world =
        World::new(seed, minutes, [limit(|_| 1), limit(|call| call.input), limit(|call| call.output)]);
    let within = arrivals.iter().filter(|call| call.seconds < 60.0 * minutes);
    let jobs = within.map(|call| world.job(call.seconds, call.input, call.output)).collect();
    let mut setup = Setup::new(world.api, vec![Lane { patience: None, ..Lane::new(jobs, usize::MAX) }]);
    setup.policy.effort.iter_mut().for_each(|effort| effort.deadline = Some(Duration::MAX));
    setup
}

fn interactive(mut world: World) -> Setup {
    let person = Lane { priority: Priority::Interactive, ..world.arrivals(0.1, 2_000.0, 200.0) };
    let batch = Lane { priority: Priority::Background, ..world.batch(0.9, 2_000.0, 200.0) };
    Setup::new(world.api, vec![person, batch])
}

fn tenants(mut world: World) -> Setup {
    let tenant = |(key, size)| Lane { key, workers: 16, ..world.batch(1.0 / 3.0, size, 50.0) };
    let lanes = [(2, 400.0), (4, 4_000.0), (6, 20_000.0)].map(tenant).into();
    Setup::new(world.api, lanes)
}

/// Half the run's length in quota. Node's calls all arrive, with one attempt taken as already spent.
fn launch(mut world: World, is_python: bool) -> Setup {
    world.minutes /= 2.0;
    let (input, output) =
        [(2_000.0, 50.0), (500.0, 50.0), (200.0, 1_000.0)][(world.api.seed / 2) as usize % 3];
    let lane = Lane { workers: usize::MAX, ..world.batch(1.0, input, output) };
    let python = Lane { connection_pool: Some(1_000), ..lane.clone() };
    Setup::new(
        world.api,
        vec![if is_python { python } else { Lane { patience: Some(300.0), attempts_spent: 1, ..lane } }],
    )
}

fn row(
    name: &str,
    tier: Tier,
    refusals: f64,
    targets: &[Target],
    make: impl Fn(World) -> Setup + Sync + 'static,
) -> Row {
    let setup = Box::new(move |seed, minutes| make(World::new(seed, minutes, tier)));
    Row { name: name.into(), refusals, targets: targets.into(), setup }
}

pub fn synthetic() -> Vec<Row> {
    let tight = [Target::Time(1.02)];
    let loose = [Target::Time(1.05)];
    let mut rows = Vec::new();
    for (tier, limits) in [("small", SMALL), ("Scale", SCALE)] {
        let bound =
            |by, make: fn(World) -> Setup| row(&format!("{by}, {tier} tier"), limits, 0.2, &tight, make);
        rows.extend([
            bound("Requests", |world| world.saturated(200.0, 50.0)),
            bound("Input", |world| world.saturated(2_000.0, 100.0)),
            bound("Output, short", |world| world.saturated(300.0, 400.0)),
            bound("Output, 2 min", |world| {
                let output = 120.0 * world.api.tokens_per_second;
                world.saturated(1_000.0, output)
            }),
        ]);
    }
    let served = [Target::InteractiveWait(0.1), Target::Used(0.95)];
    rows.extend([
        row(
            "Cold shared prefix",
            INPUT_BOUND,
            0.1,
            &[Target::Time(1.02), Target::CacheWrites(1.0)],
            shared_prefix,
        ),
        row("30 agents", INPUT_BOUND, 0.2, &[Target::Used(0.95)], agents),
        row("Input ramp", START, 0.5, &loose, |world| ramp(world, false, false)),
        row("Input ramp, no figures", START, 1.0, &loose, |world| ramp(world, false, true)),
        row("Output ramp", START, 0.5, &loose, |world| ramp(world, true, false)),
        row("Output ramp, no figures", START, 1.0, &loose, |world| ramp(world, true, true)),
        row("Concurrency cap", START, 0.5, &loose, concurrency),
        row("Neighbour, steady", INPUT_BOUND, 1.0, &loose, |world| neighbour(world, None)),
        row("Neighbour, bursts", INPUT_BOUND, 1.0, &loose, |world| neighbour(world, Some(30.0))),
        row("Interactive, input", INPUT_BOUND, 0.1, &served, interactive),
        row("Interactive, output", OUTPUT_BOUND, 0.1, &served, interactive),
        row("Three tenants", INPUT_BOUND, 0.1, &[Target::ShareError(0.1)], tenants),
        row("All at once, Python", INPUT_BOUND, 0.1, &loose, |world| launch(world, true)),
        row("All at once, Node", INPUT_BOUND, 0.1, &loose, |world| launch(world, false)),
    ]);
    rows
}

pub fn traces(folder: &Path) -> Result<Vec<Row>> {
    let row = |(name, arrivals): (&str, Vec<Arrival>)| {
        let setup = Box::new(move |seed, minutes| trace(seed, minutes, &arrivals));
        Row { name: name.into(), refusals: 0.2, targets: vec![Target::MeanWait(1.0)], setup }
    };
    let read = |name: &str| {
        let path = folder.join(name);
        let trace = File::open(&path).map(|file| trace::read(GzDecoder::new(file), trace::Hints::default()));
        let trace = trace.map_err(Into::into).flatten();
        trace.map(|trace| trace.arrivals).with_context(|| format!("cannot read {}", path.display()))
    };
    let azure = read("AzureLLMInferenceTrace_code.csv.gz")?;
    let mooncake = read("mooncake_conversation_trace.jsonl.gz")?;
    Ok([("Azure trace", azure), ("Mooncake trace", mooncake)].map(row).into())
}
