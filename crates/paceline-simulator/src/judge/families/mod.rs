//! Puts a limiter and some programs together, in one way for each family.

mod company;
mod hang_up;
mod interactive;
mod limited;
mod outage;
mod timeouts;
mod unlimited;

use std::time::Duration;

use paceline_emulator::{Counting, Settings};

use super::{
    Draw, Family,
    dice::Dice,
    limiter, runs,
    traffic::{Profile, Program, Shape},
};
use crate::{Job, Network, Setup};

/// A run that lasts this long has stalled: it is six times the most quota that a draw has.
const TIME_LIMIT: f64 = 6.0 * 3_600.0;
/// Requests, input and output per minute. The tokens are those of the smallest tier there has been.
const LEAST_LIMITS: [f64; 3] = [10.0, 20_000.0, 8_000.0];

/// The limit that the traffic is sized to fill. The first three index a list of limits.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Binding {
    Requests,
    Input,
    Output,
    Concurrency,
}

/// A draw in the making.
struct Plan {
    dice: Dice,
    api: Settings,
    network: Network,
    programs: Vec<Program>,
}

pub(super) fn draw(family: Family, seed: u64) -> Draw {
    let mut candidates = (0..).map(|attempt| candidate(family, seed, attempt));
    candidates
        .find(|draw| !(has_edges(draw) && runs::ends_at_an_edge(draw)))
        .expect("there is no last candidate")
}

/// Whether a limit opens in steps of a minute, in a run short enough for one step to matter.
fn has_edges(draw: &Draw) -> bool {
    let api = &draw.setup.api;
    let has_ramp = api.input_ramp_step.or(api.output_ramp_step).is_some();
    let has_window = [api.request_counting, api.token_counting] != [Counting::Bucket; 2];
    let is_long = draw.features.iter().any(|feature| feature == limited::LONG_RUN);
    draw.family == Family::Limited && (has_ramp || has_window) && !is_long
}

fn candidate(family: Family, seed: u64, attempt: u64) -> Draw {
    let mut dice = Dice::new(seed ^ (family as u64) << 56 ^ attempt << 48);
    let api = limiter::plain(seed, &mut dice);
    let network = limiter::network(&mut dice);
    let mut plan = Plan { dice, api, network, programs: Vec::new() };
    match family {
        Family::Limited => limited::fill(&mut plan),
        Family::Unlimited => unlimited::fill(&mut plan),
        Family::Interactive => interactive::fill(&mut plan),
        Family::Outage => outage::fill(&mut plan),
        Family::HangUp => hang_up::fill(&mut plan),
        Family::Company => company::fill(&mut plan),
        Family::Timeouts => timeouts::fill(&mut plan),
    }
    let mut first_lane = 0;
    let describe = |program: &Program| {
        let lanes = first_lane..first_lane + program.lanes.len();
        first_lane = lanes.end;
        format!("lanes {lanes:?}: {}", program.describe())
    };
    let traffic = plan.programs.iter().map(describe).collect();
    let start = Duration::from_secs_f64(plan.dice.between(0.0, 60.0));
    Draw { family, seed, setup: Setup { start, ..plan.setup() }, features: plan.dice.features, traffic }
}

impl Binding {
    fn draw(dice: &mut Dice, weights: [u32; 4]) -> Self {
        dice.pick(&[
            (weights[0], "binds:requests", Self::Requests),
            (weights[1], "binds:input", Self::Input),
            (weights[2], "binds:output", Self::Output),
            (weights[3], "binds:concurrency", Self::Concurrency),
        ])
    }

    /// Mean input and output of calls that fill a realistic limit of this kind at the given rate.
    fn sizes(self, dice: &mut Dice, calls_per_minute: f64) -> (f64, f64) {
        let least = |index: usize| 1.5 * LEAST_LIMITS[index] / calls_per_minute;
        let input = match self {
            Self::Input => dice.log_between(least(1).max(500.0), 30_000.0),
            _ => dice.log_between(100.0, 10_000.0),
        };
        let output = match self {
            Self::Output => dice.log_between(least(2).max(200.0), 3_000.0),
            _ => dice.log_between(30.0, 1_000.0),
        };
        (input, output)
    }
}

impl Plan {
    fn setup(&self) -> Setup {
        let lanes = self.programs.iter().flat_map(|program| program.lanes.clone()).collect();
        Setup { network: self.network, time_limit: TIME_LIMIT, ..Setup::new(self.api.clone(), lanes) }
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.programs.iter().flat_map(Program::jobs)
    }

    /// Makes the programs so far `minutes` of the binding limit's quota, and leaves room in the others.
    fn size_limits(&mut self, binding: Binding, minutes: f64) {
        let new_input = |job: &Job| job.pieces[job.length - 1].tokens;
        let calls = self.jobs().count() as u64;
        let input = self.jobs().map(new_input).sum();
        let output = self.jobs().map(|job| job.output).sum();
        let work = [calls, input, output];
        let limits = std::array::from_fn(|index| {
            let room = if index == binding as usize { 1.0 } else { self.dice.log_between(1.3, 10.0) };
            room * work[index] as f64 / minutes
        });
        self.set_limits(limits);
        if binding == Binding::Concurrency {
            self.cap_concurrency(minutes, 1.0);
        }
    }

    /// Raises a limit that the largest call would not fit with room to spare.
    fn set_limits(&mut self, limits: [f64; 3]) {
        let largest_input = self.jobs().map(Job::input).max().unwrap_or(0) as f64;
        let largest_output = self.jobs().map(|job| job.output).max().unwrap_or(0) as f64;
        let largest = [1.0, largest_input * self.api.input_estimate.max(1.0), largest_output];
        let least =
            |index: usize| LEAST_LIMITS[index].max(1.25 * largest[index] / limiter::lowest_factor(&self.api));
        let [rpm, itpm, otpm] = std::array::from_fn(|index| limits[index].max(least(index)).ceil() as u64);
        self.api.rpm = rpm;
        self.api.itpm = itpm;
        self.api.otpm = otpm;
    }

    fn cap_concurrency(&mut self, minutes: f64, room: f64) {
        let seconds =
            |job: &Job| self.api.first_token_seconds + job.output as f64 / self.api.tokens_per_second;
        let mean_in_flight = self.jobs().map(seconds).sum::<f64>() / (60.0 * minutes);
        self.api.concurrency = Some(((room * mean_in_flight).ceil() as u64).max(2));
    }

    /// Gives each program its own key in some draws, and then sometimes its own workspace.
    fn draw_keys(&mut self) {
        if self.programs.len() > 1 && self.dice.has("keys", 0.5) {
            let stride = self.dice.one_of(&[1, 2]);
            for (index, program) in self.programs.iter_mut().enumerate() {
                program.set(|lane| lane.key = stride * index as u64);
            }
        }
    }

    /// Adds a program that wants more than the limit gives it.
    fn add_load(&mut self, profile: Profile, load: Load) -> &mut Program {
        let dice = &mut self.dice;
        let Load { calls, calls_per_minute, most_waiting } = load;
        let most_waiting = most_waiting.max(2.0);
        let in_flight = calls_per_minute * (profile.mean_seconds(&self.api) + 1.0) / 60.0;
        let count =
            (in_flight * dice.log_between(1.5, 12.0)).min(in_flight + most_waiting).ceil() as usize + 1;
        // The line is at its longest when the last call arrives.
        let span = 60.0 * (calls as f64 - most_waiting).max(0.2 * calls as f64) / calls_per_minute;
        let size = (most_waiting * dice.between(0.2, 0.5)).min(calls as f64 / 2.0).ceil() as usize;
        let turns = (calls_per_minute as usize / 4).clamp(3, 25);
        let fits_at_once = calls as f64 <= most_waiting;
        let shape = dice.pick(&[
            (if fits_at_once { 6 } else { 0 }, "", Shape::AtOnce),
            (2, "", Shape::Bursts { size, span: span + 30.0 * size as f64 / calls_per_minute }),
            (2, "", Shape::Arrivals { span }),
            (3, "", Shape::Workers { count, pause: 0.0 }),
            (1, "", Shape::Workers { count, pause: 1.0 }),
            (2, "", Shape::Conversations { count, turns }),
        ]);
        let mut program = Program::draw(dice, profile, shape, calls);
        program.draw_habits(dice);
        self.programs.push(program);
        self.programs.last_mut().expect("one was just added")
    }
}

/// One program's part of the work.
#[derive(Clone, Copy)]
struct Load {
    calls: usize,
    /// Its part of the slowest rate at which the limiter lets calls in.
    calls_per_minute: f64,
    most_waiting: f64,
}
