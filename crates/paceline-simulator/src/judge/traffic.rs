//! Draws programs: the sizes of their calls, when they make them, and their habits.

use std::{fmt::Write, rc::Rc, time::Duration};

use paceline_core::{Content, Priority};
use paceline_emulator::Settings;

use super::{DEADLINE, dice::Dice};
use crate::{Job, Lane, Piece};

/// An official SDK meets a longer `retry-after` with its own backoff.
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(1);
/// A heavy tail ends at this many times the mean, so that one call still fits a budget.
const TAIL_END: f64 = 8.0;
/// Takes under three minutes at the slowest speed that is drawn.
const LONGEST_REPLY: u64 = 8_000;

/// What a program's calls are like.
#[derive(Clone, Copy, Debug)]
pub(super) struct Profile {
    pub input: f64,
    pub output: f64,
    pub has_heavy_tail: bool,
    /// The part of each reply that is hidden thinking.
    pub hidden_share: f64,
    pub streamed_share: f64,
    /// How far the estimator is off.
    pub bias: f64,
}

/// When a program makes its calls. Times are seconds.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    AtOnce,
    Bursts {
        size: usize,
        span: f64,
    },
    /// Independent arrivals.
    Arrivals {
        span: f64,
    },
    /// Nearly even gaps.
    Trickle {
        span: f64,
    },
    Workers {
        count: usize,
        pause: f64,
    },
    /// Each worker holds one cached conversation after another.
    Conversations {
        count: usize,
        turns: usize,
    },
}

/// One or more lanes with the same calls and habits.
#[derive(Clone, Debug)]
pub(super) struct Program {
    pub lanes: Vec<Lane>,
    profile: Profile,
    shape: Shape,
}

impl Profile {
    pub fn draw(dice: &mut Dice, input: f64, output: f64) -> Self {
        let thinking = dice.between(0.5, 0.95);
        Self {
            has_heavy_tail: dice.has("heavy-tail", 0.3),
            hidden_share: if output > 500.0 && dice.has("thinking", 0.6) { thinking } else { 0.0 },
            ..Self::light(dice, input, output)
        }
    }

    /// With no heavy tail and no thinking.
    pub fn light(dice: &mut Dice, input: f64, output: f64) -> Self {
        Self {
            input,
            output,
            has_heavy_tail: false,
            hidden_share: 0.0,
            streamed_share: dice.pick(&[(5, "", 1.0), (4, "unstreamed", 0.0), (1, "unstreamed", 0.5)]),
            bias: dice.between(0.75, 1.25),
        }
    }

    pub fn mean_seconds(&self, api: &Settings) -> f64 {
        api.first_token_seconds + self.output / api.tokens_per_second
    }

    /// Sizes vary fivefold, or else follow Pareto's law with a shape of 1.5.
    fn size(&self, dice: &mut Dice, mean: f64) -> u64 {
        let luck = dice.random.f64();
        let factor = if self.has_heavy_tail {
            (0.4 * (1.0 - luck).powf(-1.0 / 1.5)).min(TAIL_END)
        } else {
            (1.0 + 4.0 * luck) / 3.0
        };
        (mean * factor).ceil() as u64
    }

    fn piece(&self, dice: &mut Dice) -> Piece {
        let tokens = self.size(dice, self.input);
        let estimate = (tokens as f64 * self.bias * dice.between(0.9, 1.1)) as f32;
        Piece { hash: dice.random.u64(..), tokens, content: Content::Letters, estimate }
    }

    fn job(&self, dice: &mut Dice, at: f64) -> Job {
        let output = self.size(dice, self.output).min(LONGEST_REPLY);
        Job {
            at,
            pieces: Rc::new([self.piece(dice)]),
            length: 1,
            breakpoint: None,
            output,
            hidden_output: (output as f64 * self.hidden_share) as u64,
            streamed: dice.chance(self.streamed_share),
        }
    }

    fn conversations(&self, dice: &mut Dice, calls: usize, turns: usize) -> Lane {
        let mut jobs = Vec::new();
        while jobs.len() < calls {
            let length = dice.random.usize(turns.div_ceil(2)..=turns).min(calls - jobs.len());
            let pieces: Rc<[Piece]> = (0..length).map(|_| self.piece(dice)).collect();
            jobs.extend((0..length).map(|last| Job {
                pieces: pieces.clone(),
                length: last + 1,
                breakpoint: Some(last),
                ..self.job(dice, 0.0)
            }));
        }
        Lane { pauses: jobs.iter().map(|_| dice.gap(0.5)).collect(), ..Lane::new(jobs, 1) }
    }
}

impl Shape {
    fn name(self) -> &'static str {
        match self {
            Self::AtOnce => "at-once",
            Self::Bursts { .. } => "bursts",
            Self::Arrivals { .. } => "arrivals",
            Self::Trickle { .. } => "trickle",
            Self::Workers { .. } => "workers",
            Self::Conversations { .. } => "conversations",
        }
    }

    fn times(self, dice: &mut Dice, calls: usize) -> Vec<f64> {
        let part = |index: usize| index as f64 / calls as f64;
        let mut time = |index: usize| match self {
            Self::Bursts { size, span } => span * part(index / size * size),
            Self::Arrivals { span } if index > 0 => span * dice.random.f64(),
            Self::Trickle { span } if index > 0 => {
                span * (index as f64 + 0.4 * dice.random.f64()) / calls as f64
            }
            _ => 0.0,
        };
        let mut times: Vec<_> = (0..calls).map(&mut time).collect();
        times.sort_by(f64::total_cmp);
        times
    }
}

impl Program {
    /// Its callers are official SDKs with their default settings.
    pub fn draw(dice: &mut Dice, profile: Profile, shape: Shape, calls: usize) -> Self {
        dice.note(shape.name());
        let lanes = if let Shape::Conversations { count, turns } = shape {
            let count = count.min(calls);
            (0..count).map(|index| profile.conversations(dice, (calls + index) / count, turns)).collect()
        } else {
            let jobs = shape.times(dice, calls).into_iter().map(|at| profile.job(dice, at)).collect();
            let mut lane = Lane::new(jobs, usize::MAX);
            if let Shape::Workers { count, pause } = shape {
                lane.workers = count;
                lane.pauses = (0..calls).map(|job| if job < count { 0.0 } else { dice.gap(pause) }).collect();
            }
            vec![lane]
        };
        let mut program = Self { lanes, profile, shape };
        let longest = program.jobs().map(|job| job.output).max().unwrap_or(1);
        let max_tokens = longest.next_power_of_two().max(dice.one_of(&[256, 1_024, 4_096, 16_000, 32_000]));
        let kind = dice.random.u64(..);
        program.set(|lane| {
            lane.kind = kind;
            lane.max_tokens = Some(max_tokens);
            lane.retries = Some(2);
            lane.longest_retry_after = Some(LONGEST_RETRY_AFTER);
            lane.hangs_up_after = Some(DEADLINE);
        });
        program
    }

    pub fn draw_habits(&mut self, dice: &mut Dice) {
        let retries = dice.pick(&[(7, "", 2), (2, "never-retries", 0), (1, "", 10)]);
        let patience = (!dice.has("unstated-patience", 0.2)).then_some(DEADLINE);
        self.set(|lane| {
            lane.retries = Some(retries);
            lane.patience = patience;
        });
    }

    pub fn set(&mut self, change: impl FnMut(&mut Lane)) {
        self.lanes.iter_mut().for_each(change);
    }

    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.set(|lane| lane.priority = priority);
        self
    }

    pub fn delay(&mut self, seconds: f64) {
        self.set(|lane| lane.jobs.iter_mut().for_each(|job| job.at += seconds));
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.lanes.iter().flat_map(|lane| &lane.jobs)
    }

    pub fn describe(&self) -> String {
        let Profile { input, output, has_heavy_tail, hidden_share, streamed_share, bias } = self.profile;
        let lane = &self.lanes[0];
        let shape = match self.shape {
            Shape::AtOnce => "at once".into(),
            Shape::Bursts { size, span } => format!("in bursts of {size} over {span:.0} s"),
            Shape::Arrivals { span } => format!("at random over {span:.0} s"),
            Shape::Trickle { span } => format!("evenly over {span:.0} s"),
            Shape::Workers { count, pause } => format!("by {count} workers that rest {pause:.1} s"),
            Shape::Conversations { count, turns } => {
                format!("in {count} cached conversations of up to {turns} turns")
            }
        };
        let mut text = format!(
            "{} {} calls {shape}, from {:.0} s, with {}; about {input:.0} new tokens in (estimated at {bias} times \
             that) and {output:.0} out, {}; {:.0}% hidden, {:.0}% streamed; max_tokens {}; {} retries; hangs up \
             after {} s, {}",
            self.jobs().count(),
            lane.priority.name(),
            lane.jobs[0].at,
            lane.api_key(),
            if has_heavy_tail { "heavy-tailed" } else { "varying fivefold" },
            100.0 * hidden_share,
            100.0 * streamed_share,
            lane.max_tokens.unwrap_or_default(),
            lane.retries.unwrap_or_default(),
            lane.hangs_up_after.unwrap_or_default(),
            lane.patience
                .map_or("and states no patience".into(), |seconds| format!("and states {seconds} s")),
        );
        if let Some(seconds) = lane.leaves_at {
            write!(text, "; killed at {seconds:.0} s").ok();
        }
        text
    }
}
