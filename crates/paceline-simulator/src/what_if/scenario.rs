//! Puts traffic and limits into the engine's terms, and runs them.

use std::{num::NonZeroU64, rc::Rc, time::Duration};

use fastrand::Rng;
use paceline_core::{Content, Policy};
use paceline_emulator::{RampWindow, Settings};

use super::{Call, Outcome, Program, Traffic};
use crate::{
    Fleet, Job, Lane, Network, Piece, Sender, Setup, reading::MODEL, scenarios::ROUND_TRIP, simulate,
    workload::Lateness,
};

/// Requests, input and output a minute. `None` is no limit.
pub type Limits = [Option<u64>; 3];

/// Stands for no limit.
pub(super) const AMPLE: u64 = 100_000_000_000;
/// The Python SDK's.
const CONNECTIONS: u32 = 1_000;
/// Like `batch`, the simulation keeps only a part of a file in line.
const BATCH_LINE: usize = 1_024;
/// The emulator varies speed by ±20%, which makes the mean reply this much longer.
const SLOWING: f64 = 1.0137;

#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub traffic: &'a Traffic,
    pub limits: Limits,
    /// Gateways that share a store.
    pub nodes: usize,
    pub policy: &'a Policy,
}

impl Scenario<'_> {
    pub fn run(&self, sender: Sender) -> Outcome {
        Outcome::of(simulate(&self.setup(sender), sender), sender)
    }

    /// Paceline's run, if every call finishes and 95 in 100 wait no longer than this.
    pub(super) fn run_within(&self, p95_wait: f64) -> Option<Outcome> {
        let late = Lateness { seconds: p95_wait, most_calls: self.traffic.calls().count() / 20 };
        let setup = Setup { lateness_limit: Some(late), ..self.setup(Sender::Paceline) };
        let outcome = Outcome::of(simulate(&setup, Sender::Paceline), Sender::Paceline);
        outcome.is_within(p95_wait).then_some(outcome)
    }

    fn setup(&self, sender: Sender) -> Setup {
        let traffic = self.traffic;
        let mut random = Rng::with_seed(0);
        let lanes = traffic.programs.iter().map(|program| self.lane(program, sender, &mut random)).collect();
        let longest_reply = traffic.calls().map(|call| call.output).max();
        let is_fleet = self.nodes > 1 && sender == Sender::Paceline;
        Setup {
            fleet: if is_fleet { Fleet::even(self.nodes, ROUND_TRIP) } else { Fleet::even(1, None) },
            policy: self.policy(),
            max_tokens: traffic.max_tokens.max(longest_reply).unwrap_or(0).max(1),
            start: Duration::from_secs_f64(traffic.hidden.start_second),
            ..Setup::new(self.api(), lanes)
        }
    }

    fn lane(&self, program: &Program, sender: Sender, random: &mut Rng) -> Lane {
        let start = program.calls.first().map_or(0.0, |first| first.at);
        let job = |call: &Call| {
            // Our estimates err as they do in the scorecard.
            let estimate = (call.input as f64 * (0.9 + 0.2 * random.f64())) as f32;
            let piece =
                Piece { hash: random.u64(..), tokens: call.input, content: Content::Letters, estimate };
            Job {
                at: if call.pause.is_some() { start } else { call.at },
                pieces: Rc::new([piece]),
                length: 1,
                breakpoint: None,
                output: call.output,
                hidden_output: 0,
                streamed: call.streamed,
            }
        };
        let lane = Lane {
            pauses: program.calls.iter().map(|call| call.pause.unwrap_or(0.0)).collect(),
            keeps_line: program.keeps_line,
            // Even keys share a workspace.
            key: 2 * program.account,
            priority: program.priority,
            ..Lane::new(program.calls.iter().map(job).collect(), program.workers.unwrap_or(usize::MAX))
        };
        match (self.traffic.is_batch || program.keeps_line, sender) {
            (true, Sender::Paceline) if program.workers.is_none() => {
                Lane { patience: None, workers: BATCH_LINE, keeps_line: true, are_jobs_due: true, ..lane }
            }
            (true, Sender::Paceline) => Lane { patience: None, ..lane },
            (true, _) => Lane { connection_pool: Some(CONNECTIONS), ..lane },
            (false, _) => lane,
        }
    }

    fn policy(&self) -> Policy {
        let mut policy = self.policy.clone();
        // The engine knows every pool by one name.
        let own = policy.pool_ceilings.get(&self.traffic.pool);
        policy.pool_ceilings = own.map(|ceilings| (MODEL.into(), *ceilings)).into_iter().collect();
        policy.observe = false;
        if self.traffic.is_batch {
            policy.effort.iter_mut().for_each(|effort| effort.deadline = Some(Duration::MAX));
            policy.max_queued_calls = usize::MAX;
            policy.max_queued_bytes = u64::MAX;
            // The emulator would let a cold batch run any way into debt, which nobody should plan on.
            let output_limit = self.limits[2].and_then(NonZeroU64::new);
            let ceiling = &mut policy.ceilings.output_tokens_per_minute;
            *ceiling = ceiling.iter().copied().chain(output_limit).min();
        }
        policy
    }

    fn api(&self) -> Settings {
        let Traffic { hidden, pace, .. } = self.traffic;
        let limits @ [rpm, itpm, otpm] = self.limits.map(|limit| limit.unwrap_or(AMPLE).clamp(1, AMPLE));
        let [input_ramp, output_ramp] = hidden.ramps.map(Option::unwrap_or_default);
        let by_clock_minute = input_ramp.by_clock_minute || output_ramp.by_clock_minute;
        // The emulator's neighbour takes one share of every limit, so it is that of the limit that matters.
        let totals = self.traffic.totals();
        let load = |index: &usize| totals[*index] as f64 / limits[*index] as f64;
        let tightest = (0..3).max_by(|a, b| load(a).total_cmp(&load(b))).unwrap_or(0);
        Settings {
            rpm,
            itpm,
            otpm,
            request_burst_seconds: hidden.burst_seconds[0].unwrap_or(60.0),
            token_burst_seconds: hidden.burst_seconds[1].unwrap_or(60.0),
            concurrency: hidden.concurrency,
            input_ramp_floor: input_ramp.allowance.unwrap_or(0),
            input_ramp_step: input_ramp.step,
            output_ramp_floor: output_ramp.allowance.unwrap_or(0),
            output_ramp_step: output_ramp.step,
            ramp_window: if by_clock_minute { RampWindow::Calendar } else { RampWindow::Sliding },
            outside_share: (hidden.outside[tightest] / limits[tightest] as f64).min(0.95),
            first_token_seconds: (pace.first_token_seconds - Network::USUAL.mean_round_trip())
                .clamp(0.0, 3_600.0),
            tokens_per_second: (pace.tokens_per_second * SLOWING).clamp(0.1, 1e9),
            ..Settings::default()
        }
    }
}
