//! What each call and its upstream will do. Both sides work it out from the seed and the call's number.

use std::ops::Range;

use fastrand::Rng;

use crate::support::{DELTA, OVERLOADED_EVENT, PING, STOP};

/// In every 5,000 calls, these meet nothing but 529s.
const STORM: Range<u64> = 1_000..1_100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    Mixed,
    /// Every call has a key, a model name, a tenant and a cached prefix of its own.
    Distinct,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Ample,
    /// An organization whose limit binds, so that its calls queue.
    Narrow,
    Unpaced,
    /// An unknown key that turns out to be the ample organization's.
    NewKey,
    /// An unknown key and model, with limits of their own.
    NewPool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    Plain,
    WritesSlowly,
    ReadsSlowly,
    /// Anywhere in its head or body.
    LeavesWhileSending,
    /// In the queue, between attempts or at the API.
    LeavesWhileWaiting,
    LeavesDuringReply,
}

/// An answer which shows that the call did not run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Overloaded,
    OverloadedEvent,
    ServerError,
    RateLimit,
}

/// What the upstream does once it has stopped refusing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Whole,
    Stalls,
    /// Until the gateway hangs up.
    NeverBegins,
    NeverEnds,
    ResetUnanswered,
    Cut,
    ErrorEvent,
    Status(u16),
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub number: u64,
    pub lane: Lane,
    pub habit: Habit,
    pub refusal: Refusal,
    pub refusals: u8,
    pub ending: Ending,
    pub is_stream: bool,
    /// Only the connection's closing marks the reply's end.
    pub is_unframed: bool,
    /// Whoever hangs up does so with a reset.
    pub is_abrupt: bool,
    /// From 0 to 1: where in the bytes things go wrong.
    pub point: f64,
    pub words: usize,
    pub deltas: usize,
}

/// Chances are in thousandths, and `usual` has the rest.
fn pick<T: Copy>(random: &mut Rng, usual: T, chances: &[(u32, T)]) -> T {
    let mut roll = random.u32(..1_000);
    let is_hit = |&&(chance, _): &&(u32, T)| roll.checked_sub(chance).map(|rest| roll = rest).is_none();
    chances.iter().find(is_hit).map_or(usual, |&(_, choice)| choice)
}

impl Plan {
    pub fn plain(number: u64) -> Self {
        Self {
            number,
            lane: Lane::Ample,
            habit: Habit::Plain,
            refusal: Refusal::Overloaded,
            refusals: 0,
            ending: Ending::Whole,
            is_stream: false,
            is_unframed: false,
            is_abrupt: false,
            point: 0.5,
            words: 1_500,
            deltas: 3,
        }
    }

    pub fn new(traffic: Traffic, seed: u64, number: u64) -> Self {
        use {Ending::*, Habit::*, Refusal::*};
        if traffic == Traffic::Distinct {
            let lane = if number.is_multiple_of(2) { Lane::NewKey } else { Lane::NewPool };
            return Self { lane, ..Self::plain(number) };
        }
        let random = &mut Rng::with_seed(Rng::with_seed(seed << 32 ^ number).u64(..));
        let lane = pick(random, Lane::Ample, &[(10, Lane::Narrow), (50, Lane::Unpaced)]);
        let is_stream = lane != Lane::Unpaced && random.bool();
        let leaving = [(10, LeavesWhileSending), (20, LeavesWhileWaiting), (10, LeavesDuringReply)];
        let habit = pick(random, Plain, &[&leaving[..], &[(10, WritesSlowly), (10, ReadsSlowly)]].concat());
        let ending = match habit {
            LeavesWhileWaiting => pick(random, Whole, &[(300, NeverBegins), (300, Stalls)]),
            LeavesDuringReply => pick(random, Whole, &[(600, NeverEnds)]),
            _ => {
                let event = if is_stream { ErrorEvent } else { Status(502) };
                let broken = [(5, ResetUnanswered), (12, Cut), (3, event), (2, Status(504))];
                pick(random, Whole, &[&broken[..], &[(10, Stalls), (10, Status(400))]].concat())
            }
        };
        let is_storm = STORM.contains(&(number % 5_000));
        let refusal = match lane {
            _ if is_storm => Overloaded,
            Lane::Narrow => RateLimit,
            _ if is_stream && random.bool() => OverloadedEvent,
            _ => pick(random, Overloaded, &[(300, ServerError)]),
        };
        Self {
            number,
            lane,
            habit,
            refusal,
            refusals: if is_storm { u8::MAX } else { pick(random, 0, &[(20, 1), (5, 2)]) },
            ending,
            is_stream,
            is_unframed: is_stream && random.u32(..100) < if ending == Cut { 30 } else { 1 },
            is_abrupt: random.bool(),
            point: random.f64(),
            words: pick(random, 20, &[(300, 800), (5, 20_000), (1, 150_000)]),
            // The longest is more than the sockets hold.
            deltas: pick(random, 3, &[(100, 40), (if habit == ReadsSlowly { 20 } else { 0 }, 50_000)]),
        }
    }

    pub fn deadline(&self) -> Option<f64> {
        (self.lane == Lane::Narrow).then_some(0.05).or((self.refusals > 0).then_some(0.4))
    }

    pub fn request_body(&self) -> String {
        let Self { number, is_stream, .. } = self;
        let model = match self.lane {
            Lane::NewPool => format!("model-{number}x"),
            // A date, which leaves it in its pool.
            Lane::NewKey => format!("claude-sonnet-5-{number:08}"),
            _ => "claude-sonnet-5".to_owned(),
        };
        let text = format!("{number}{}", " word".repeat(self.words));
        let block = format!(r#"{{"type":"text","text":"{text}","cache_control":{{"type":"ephemeral"}}}}"#);
        let messages = format!(r#"[{{"role":"user","content":[{block}]}}]"#);
        format!(r#"{{"model":"{model}","max_tokens":64,"stream":{is_stream},"messages":{messages}}}"#)
    }

    /// The reply's body if nothing cuts it, and the length of its first event.
    pub fn reply_body(&self) -> (String, usize) {
        let Self { number, words, deltas, .. } = *self;
        let usage =
            format!(r#"{{"input_tokens":9,"cache_creation_input_tokens":{words},"output_tokens":16}}"#);
        let message = |text| format!(r#"{{"id":"msg_{number}","content":["{text}"],"usage":{usage}}}"#);
        if !self.is_stream {
            return (message("word ".repeat(20 * deltas)), 1);
        }
        let start = format!("event: message_start\ndata: {{\"message\":{}}}\n\n", message(String::new()));
        let end = if self.ending == Ending::ErrorEvent { OVERLOADED_EVENT } else { STOP };
        ([&start, PING, &DELTA.repeat(deltas), end].concat(), start.len())
    }
}
