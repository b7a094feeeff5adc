//! The core through its public face, on a hand-turned clock.

mod bounds;
mod budgets;
mod caches;
mod deposits;
mod doubts;
mod invariants;
mod overload;
mod queueing;
mod records;
mod refusals;
mod tenants;

use std::{collections::HashMap, time::Duration};

use paceline_core::*;

const PRECISION: HeaderPrecision = HeaderPrecision {
    token_rounding: 500.0,
    reset_rounding: Duration::from_secs(2),
    dates_from_reply: [false, false, true, false],
};

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn request(input: u64) -> Request {
    let model = Model {
        name: "sonnet".into(),
        pool: "sonnet".into(),
        fast: false,
        cache_minimum: 1_024,
        cache_reads_count: false,
    };
    let prompt = Prompt { size: Size::of(Content::Letters, input as f32), ..Prompt::default() };
    Request { model, prompt, kind: Digest(1), max_tokens: Some(4_096), streamed: true }
}

fn reading(limit: u64, remaining: u64) -> Reading {
    Reading { limit: Some(limit), remaining: Some(remaining), full_in: None }
}

/// Ample but for the given budget.
fn head(dimension: Dimension, stated: Reading) -> Head {
    let mut readings = [
        reading(10_000, 9_999),
        reading(10_000_000, 10_000_000),
        reading(2_000_000, 2_000_000),
        Reading::default(),
    ];
    readings[dimension as usize] = stated;
    Head { organization: Some(Digest(1_000)), workspace: Some(Digest(2_000)), readings, subscription: false }
}

fn ample() -> Head {
    head(Dimension::Tokens, Reading::default())
}

fn input_budget(limit: u64, remaining: u64) -> Head {
    head(Dimension::InputTokens, reading(limit, remaining))
}

fn refusal(cause: Cause, retry_after: f64) -> Refusal {
    Refusal { retry_after: Some(seconds(retry_after)), ..cause.into() }
}

/// Paceline tried for as long as it could.
fn gave_up(cause: Cause, is_final: bool) -> Verdict {
    Verdict::Relay { cause, is_final, is_exhausted: true }
}

fn relayed(cause: Cause, is_final: bool) -> Verdict {
    Verdict::Relay { cause, is_final, is_exhausted: false }
}

fn uncached(input: u64) -> Tokens {
    Tokens { input, output: 10, ..Tokens::default() }
}

struct Rig {
    pacer: Pacer,
    now: f64,
    verdicts: HashMap<CallId, (f64, Verdict)>,
    notices: Vec<Notice>,
    attempts: Vec<Attempt>,
}

impl Rig {
    fn new() -> Self {
        Self::with(Policy::default())
    }

    fn with(policy: Policy) -> Self {
        Self {
            pacer: Pacer::new(policy, PRECISION, 1),
            now: 0.0,
            verdicts: HashMap::new(),
            notices: Vec::new(),
            attempts: Vec::new(),
        }
    }

    /// A pool whose limits are known and whose estimates are exact, after a quiet minute.
    fn warm(mut self, head: &Head) -> Self {
        for _ in 0..40 {
            let id = self.call(200);
            self.leaves(id);
            self.finish(id, head, uncached(200));
            self.pass(65.0);
        }
        self
    }

    fn time(&self) -> Time {
        seconds(self.now).into()
    }

    fn act<T>(&mut self, event: impl FnOnce(&mut Pacer, Time) -> T) -> T {
        let now = self.time();
        let result = event(&mut self.pacer, now);
        while let Some(action) = self.pacer.poll_action() {
            match action {
                Action::Decide(id, verdict) => {
                    assert_eq!(self.verdicts.insert(id, (self.now, verdict)), None)
                }
                Action::Notify(_, notice) => self.notices.push(notice),
                Action::Record(_, attempt) => self.attempts.push(*attempt),
            }
        }
        result
    }

    fn submit(&mut self, caller: Caller, request: Request) -> CallId {
        self.act(|pacer, now| pacer.submit(now, caller, request, 1_000))
    }

    fn call(&mut self, input: u64) -> CallId {
        self.submit(Caller::default(), request(input))
    }

    fn calls(&mut self, count: usize, input: u64) -> Vec<CallId> {
        (0..count).map(|_| self.call(input)).collect()
    }

    /// Turns the clock to the next wake, unless that is after `end`.
    fn step(&mut self, end: f64) -> bool {
        let Some(wake) =
            self.pacer.next_wake().map(|wake| Duration::from(wake).as_secs_f64()).filter(|&wake| wake <= end)
        else {
            return false;
        };
        self.now = self.now.max(wake + 1e-8);
        self.act(|pacer, now| pacer.on_time(now));
        true
    }

    fn pass(&mut self, seconds: f64) {
        let end = self.now + seconds;
        while self.step(end) {}
        self.now = self.now.max(end);
    }

    /// Waits for the call's next verdict, and gives its time.
    fn verdict(&mut self, id: CallId) -> (f64, Verdict) {
        let end = self.now + 3_600.0;
        while !self.verdicts.contains_key(&id) {
            assert!(self.step(end), "{id:?} waits for ever");
        }
        self.verdicts.remove(&id).unwrap()
    }

    fn leaves(&mut self, id: CallId) -> f64 {
        let (at, verdict) = self.verdict(id);
        assert!(matches!(verdict, Verdict::Send { .. }), "{verdict:?}");
        at
    }

    /// The seconds from now until it leaves.
    fn wait_of(&mut self, id: CallId) -> f64 {
        let since = self.now;
        self.leaves(id) - since
    }

    fn sent(&self, ids: &[CallId]) -> usize {
        ids.iter().filter(|id| matches!(self.verdicts.get(id), Some((_, Verdict::Send { .. })))).count()
    }

    fn finish(&mut self, id: CallId, head: &Head, tokens: Tokens) {
        self.act(|pacer, now| pacer.on_head(now, id, head, true));
        self.end(id, tokens);
    }

    fn end(&mut self, id: CallId, tokens: Tokens) {
        self.act(|pacer, now| pacer.on_end(now, id, Ending::Complete(Usage { tokens, ..Usage::default() })));
    }

    fn cancel(&mut self, id: CallId) {
        self.act(|pacer, now| pacer.on_end(now, id, Ending::Abandoned));
    }

    fn refuse(&mut self, id: CallId, head: &Head, refusal: &Refusal) {
        self.act(|pacer, now| pacer.on_refusal(now, id, head, refusal));
    }

    /// A small call is sent and answered with these headers.
    fn hear(&mut self, head: &Head) {
        let id = self.call(10);
        self.leaves(id);
        self.finish(id, head, uncached(10));
    }
}

#[track_caller]
fn assert_between(value: f64, low: f64, high: f64) {
    assert!((low..=high).contains(&value), "{value} is not between {low} and {high}");
}
