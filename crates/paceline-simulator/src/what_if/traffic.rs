//! The calls of one pool, and what is known of the API that served them.

use std::f64::consts::GOLDEN_RATIO;

use paceline_core::{Price, Priority, RampFigures, Tokens};

use super::{Limits, Outcome};

/// Copies of a call borrow the sizes of calls this far apart, so that large ones do not come in clumps.
const STRIDE: usize = 17;
/// Copies arrive before the next call and within this many seconds, so that quiet times stay quiet.
const SPREAD: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Call {
    /// Seconds from the start until it was made.
    pub at: f64,
    /// If set, it is made this many seconds after a worker comes free, whenever that is.
    pub pause: Option<f64>,
    /// What counts against the input limit.
    pub input: u64,
    /// The rest of the prompt.
    pub cache_read: u64,
    pub output: u64,
    pub streamed: bool,
    /// `None` if its model has no price.
    pub cost: Option<Cost>,
}

impl Call {
    /// `written_for_hour` is part of the cache writes.
    pub fn of(tokens: Tokens, written_for_hour: u64, cache_reads_count: bool, price: Option<Price>) -> Self {
        let cache_read = if cache_reads_count { 0 } else { tokens.cache_read };
        let cost = price.map(|price| Cost {
            usd: price.of(&tokens, written_for_hour),
            saved_per_read: price.input - price.cache_read,
        });
        Self {
            input: tokens.prompt() - cache_read,
            cache_read,
            output: tokens.output,
            cost,
            ..Self::default()
        }
    }
}

/// In US dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub usd: f64,
    /// By each further token that is read from the cache.
    pub saved_per_read: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub calls: Vec<Call>,
    /// Each takes the next call when its last has ended. With none, calls come whatever became of earlier ones.
    pub workers: Option<usize>,
    /// Its workers are places in a line: each takes the next call when its last has left for the API.
    pub keeps_line: bool,
    /// Programs with the same number have one share of the quota.
    pub account: u64,
    pub priority: Priority,
}

impl Program {
    /// Hands all its calls to workers that never rest or, with none, makes each at its own time.
    pub fn set_workers(&mut self, workers: Option<usize>) {
        self.calls.iter_mut().for_each(|call| call.pause = workers.map(|_| 0.0));
        self.workers = workers;
        self.keeps_line = false;
    }

    /// So many times the calls in the same time, from so many times the workers. `owed` carries parts of a
    /// call from one program to the next.
    fn scaled(&self, factor: f64, owed: &mut f64) -> Self {
        let mut calls = Vec::new();
        let mut first_left_out = 0;
        for (index, call) in self.calls.iter().enumerate() {
            *owed += factor;
            let copies = owed.floor() as usize;
            *owed -= copies as f64;
            if copies == 0 {
                continue;
            }
            // Every second call would be all of one kind where two kinds take turns. These steps have no period.
            let place = (calls.len() as f64 * GOLDEN_RATIO).fract();
            let model = first_left_out + (place * (index + 1 - first_left_out) as f64) as usize;
            first_left_out = index + 1;
            let room = self.calls.get(index + 1).map_or(0.0, |next| (next.at - call.at).min(SPREAD));
            calls.extend((0..copies).map(|copy| Call {
                at: call.at + room * copy as f64 / copies as f64,
                pause: call.pause,
                ..self.calls[(model + STRIDE * copy) % self.calls.len()]
            }));
        }
        let workers = self.workers.map(|workers| ((workers as f64 * factor).round() as usize).max(1));
        Self { calls, workers, ..*self }
    }
}

/// How long replies take, as their caller sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub first_token_seconds: f64,
    pub tokens_per_second: f64,
}

impl Default for Pace {
    /// The middle of the scorecard's range.
    fn default() -> Self {
        Self { first_token_seconds: 0.9, tokens_per_second: 85.0 }
    }
}

/// What limits a pool though no header states it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hidden {
    pub concurrency: Option<u64>,
    /// The seconds of quota that may go at once: of requests, and of tokens.
    pub burst_seconds: [Option<f64>; 2],
    /// On input and on output, each with its allowance and step.
    pub ramps: [Option<RampFigures>; 2],
    /// Where in the API's calendar minute the traffic begins.
    pub start_second: f64,
    /// The requests, input and output that others take in a minute.
    pub outside: [f64; 3],
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub pool: String,
    pub programs: Vec<Program>,
    /// Its calls wait as long as it takes, as those of `paceline batch` do.
    pub is_batch: bool,
    /// The largest that any call asks for.
    pub max_tokens: Option<u64>,
    pub pace: Pace,
    /// As replies stated them.
    pub limits: Limits,
    pub hidden: Hidden,
    /// What really happened, if that is known.
    pub recorded: Option<Outcome>,
    /// What a reader of the result should know, as sentences.
    pub notes: Vec<String>,
}

impl Traffic {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.programs.iter().flat_map(|program| &program.calls)
    }

    /// Requests, counted input and output.
    pub fn totals(&self) -> [u64; 3] {
        self.calls().fold([0; 3], |[calls, input, output], call| {
            [calls + 1, input + call.input, output + call.output]
        })
    }

    /// `None` if a model has no price.
    pub fn cost_usd(&self) -> Option<f64> {
        self.calls().map(|call| Some(call.cost?.usd)).sum()
    }

    /// The share of all prompt tokens that is read from the cache.
    pub fn cache_hit_rate(&self) -> f64 {
        let read: u64 = self.calls().map(|call| call.cache_read).sum();
        read as f64 / (read + self.totals()[1]).max(1) as f64
    }

    pub fn set_cache_hit_rate(&mut self, rate: f64) {
        for call in self.programs.iter_mut().flat_map(|program| &mut program.calls) {
            let prompt = call.input + call.cache_read;
            let read = (prompt as f64 * rate).round();
            if let Some(cost) = &mut call.cost {
                cost.usd -= cost.usd.min(cost.saved_per_read * (read - call.cache_read as f64));
            }
            call.cache_read = read as u64;
            call.input = prompt - call.cache_read;
        }
    }

    pub fn scale(&mut self, factor: f64) {
        // The first call always stays.
        let mut owed = (1.0 - factor).max(0.0) + 1e-9;
        self.programs = self.programs.iter().map(|program| program.scaled(factor, &mut owed)).collect();
        self.programs.retain(|program| !program.calls.is_empty());
    }
}
