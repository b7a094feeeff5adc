//! What a call will cost, predicted from its request and from what like calls have cost.

mod average;
mod calibration;
mod likeness;
mod output;
mod prefixes;
mod repeats;

use std::time::Duration;

pub(crate) use average::Average;
use calibration::Calibration;
pub(crate) use likeness::Likeness;
use output::Replies;
pub(crate) use output::{OutputPlan, Pace};
pub(crate) use prefixes::Writer;
use prefixes::{Lookup, Prefixes, Scoped};
pub(crate) use repeats::Repeat;
use repeats::Repeats;

use crate::{
    CallId, Digest, Prefix, Request, Size, Time, Tokens, Usage,
    amounts::{Amounts, Rate},
    recent::Recent,
};

/// The least that calls wait for one that is writing their prefix, and twice that if it is streamed.
const WRITER_WAIT: Duration = Duration::from_secs(10);
/// A cautious guess at how fast a prompt is read before the first token.
const PROMPT_SPEED: Rate = Rate::per_second(10_000.0);
/// A thread lapses after five idle minutes.
const THREAD_LIFE: Duration = Duration::from_secs(300);
/// No model's context or reply comes near this.
const MOST_TOKENS: f64 = 1e8;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Guess {
    pub tokens: f64,
    pub variance: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Estimate {
    /// What counts against the input limit.
    pub input: Guess,
    pub output: OutputPlan,
    /// When the cache entry or thread that it builds on will be gone.
    pub lapses: Option<Time>,
    /// The call whose cache entry it could read by waiting.
    pub writer: Option<Writer>,
    /// The part of `input` that the body shows.
    visible: f64,
    has_unknown_thread: bool,
    /// The prefix that it should read from the cache, and its length.
    pub read: Option<(usize, f64)>,
    /// The longest prefix of known length, and that length.
    pub anchor: Option<(usize, f64)>,
}

#[derive(Debug, Default)]
struct Kind {
    replies: Replies,
    hidden_input: Average,
    /// The part of that which was not cached, as a shared document may be.
    hidden_beyond_cache: Average,
    /// That of threads whose earlier turns we have not seen, as after a restart.
    unknown_threads: Average,
}

#[derive(Debug, Default)]
struct Thread {
    tokens: f64,
    cached: f64,
    lapses: Time,
}

#[derive(Debug)]
pub(crate) struct Estimator {
    calibration: Calibration,
    prefixes: Prefixes,
    repeats: Repeats,
    /// The share of predicted cache reads that did not happen.
    miss_rate: f64,
    kinds: Recent<Kind>,
    threads: Recent<Thread>,
    pub pace: Pace,
}

impl Default for Estimator {
    fn default() -> Self {
        Self {
            calibration: Calibration::default(),
            prefixes: Prefixes::default(),
            repeats: Repeats::default(),
            miss_rate: 0.0,
            kinds: Recent::new(4_096),
            threads: Recent::new(20_000),
            pace: Pace::default(),
        }
    }
}

impl Estimator {
    /// The cost if it were sent now.
    pub fn estimate(&self, now: Time, request: &Request, workspace: Digest, is_cautious: bool) -> Estimate {
        let prompt = &request.prompt;
        let scoped = Scoped { prompt, workspace };
        let Lookup { readable, mut lapses, writer } = self.prefixes.look_up(now, scoped);
        let anchor = self.prefixes.anchor(scoped, prompt.prefixes.len());
        let mut input = self.length(request, anchor, &prompt.size);
        let read = readable.map(|index| {
            let anchor = self.prefixes.anchor(scoped, index + 1);
            (index, self.length(request, anchor, &prompt.prefixes[index].size).tokens)
        });
        let mut saved = read.map_or(0.0, |(_, tokens)| tokens);
        let thread = prompt.continues.and_then(|reply| self.threads.get(reply));
        let has_unknown_thread = prompt.continues.is_some() && thread.is_none();
        if let Some(thread) = thread {
            input.tokens += thread.tokens;
            saved = thread.cached;
            lapses = Some(thread.lapses);
        }
        if !request.model.cache_reads_count && saved > 0.0 {
            if let Some((index, _)) = read.filter(|&(index, _)| anchor.is_none_or(|anchor| anchor.0 < index))
            {
                input.variance =
                    self.calibration.estimate(&prompt.size.beyond(&prompt.prefixes[index].size)).variance;
            }
            input.tokens = (input.tokens - saved).max(0.0) + self.miss_rate * saved;
            input.variance += self.miss_rate * (1.0 - self.miss_rate) * saved * saved;
        }
        let visible = input.tokens;

        let kind = self.kinds.get(request.kind);
        if request.has_hidden_input() {
            let prior = Guess { tokens: prompt.hidden_tokens, variance: prompt.hidden_tokens.powi(2) };
            let may_read_it = read.is_some() && prompt.has_hidden_document;
            let learned = kind.map(|kind| match may_read_it {
                _ if has_unknown_thread => kind.unknown_threads,
                true => kind.hidden_beyond_cache,
                false => kind.hidden_input,
            });
            let hidden = learned.and_then(|average| average.guess()).unwrap_or(prior);
            input = Guess {
                tokens: (visible + hidden.tokens).max(0.0),
                variance: input.variance + hidden.variance,
            };
        }
        let is_worth_waiting = |&(index, _): &(usize, Writer)| {
            let readable = readable.map(|index| prompt.prefixes[index].size).unwrap_or_default();
            let gain = self.calibration.tokens(&prompt.prefixes[index].size.beyond(&readable));
            let saves_much = gain >= f64::from(request.model.cache_minimum) || prompt.has_hidden_document;
            saves_much && self.miss_rate < 0.5
        };
        let writer = writer.filter(is_worth_waiting).map(|(_, writer)| writer);
        Estimate {
            input,
            output: self.output(request, is_cautious),
            lapses,
            writer,
            visible,
            has_unknown_thread,
            read,
            anchor,
        }
    }

    /// From like calls alone.
    pub fn output(&self, request: &Request, is_cautious: bool) -> OutputPlan {
        let replies = self.kinds.get(request.kind).map(|kind| kind.replies).unwrap_or_default();
        replies.plan(request, is_cautious)
    }

    /// The length of a prefix of `size`: the anchor's real length plus an estimate of the rest.
    fn length(&self, request: &Request, anchor: Option<(usize, f64)>, size: &Size) -> Guess {
        let Some((index, known)) = anchor else { return self.calibration.estimate(size) };
        let rest = self.calibration.estimate(&size.beyond(&request.prompt.prefixes[index].size));
        Guess { tokens: known + rest.tokens, ..rest }
    }

    /// Notes that a call which has just left will write its breakpoints.
    pub fn begin_writing(&mut self, now: Time, request: &Request, workspace: Digest, call: CallId) {
        let usual =
            (2 * self.pace.delay).max(WRITER_WAIT) + PROMPT_SPEED.time_for(request.prompt.size.total());
        let readable_by = now + if request.streamed { usual + WRITER_WAIT } else { usual };
        let writer = Writer { call, readable_by, shows_start: request.streamed };
        let scoped = Scoped { prompt: &request.prompt, workspace };
        self.prefixes.begin_writing(now, scoped, is_cacheable(&self.calibration, request), writer);
    }

    pub fn end_writing(&mut self, request: &Request, workspace: Digest, call: CallId) {
        self.prefixes.end_writing(Scoped { prompt: &request.prompt, workspace }, call);
    }

    /// A reply with no usage shows no write, so calls like it would wait for one writer after another.
    pub fn expect_no_cache(&mut self, sent: Time, request: &Request, workspace: Digest) {
        let scoped = Scoped { prompt: &request.prompt, workspace };
        self.prefixes.confirm(
            sent,
            scoped,
            None,
            is_cacheable(&self.calibration, request),
            &Tokens::default(),
        );
    }

    /// Adds to the number of a kind's calls in flight, and to what they have produced.
    pub fn count_unfinished(&mut self, kind: Digest, calls: f64, output: f64) {
        self.kinds.entry(kind).replies.count_unfinished(calls, output);
    }

    /// Learns from the first usage of a call, which tells the prompt's length and what was cached.
    pub fn learn_prompt(
        &mut self,
        sent: Time,
        request: &Request,
        workspace: Digest,
        estimate: &Estimate,
        tokens: &Tokens,
    ) -> Repeat {
        let prompt = &request.prompt;
        if !request.has_hidden_input() && tokens.prompt() > 0 {
            let (rest, known) = match estimate.anchor {
                Some((index, known)) => (prompt.size.beyond(&prompt.prefixes[index].size), known),
                None => (prompt.size, 0.0),
            };
            self.calibration.learn(&rest, tokens.prompt() as f64 - known);
        }
        if let Some((_, expected)) = estimate.read {
            let missed = (tokens.cache_read as f64) < 0.5 * expected;
            self.miss_rate += 0.1 * (f64::from(missed) - self.miss_rate);
        }
        let scoped = Scoped { prompt, workspace };
        let read = estimate.read.map(|(index, _)| index);
        self.prefixes.confirm(sent, scoped, read, is_cacheable(&self.calibration, request), tokens);
        self.repeats.note(sent, request, workspace, tokens.prompt(), |size| self.calibration.tokens(size))
    }

    pub fn learn_reply(
        &mut self,
        sent: Time,
        now: Time,
        request: &Request,
        estimate: &Estimate,
        usage: &Usage,
    ) {
        let tokens = &usage.tokens;
        let Amounts { input, output, .. } = counted(request.model.cache_reads_count, tokens);
        let kind = self.kinds.entry(request.kind);
        kind.replies.learn(output.min(output::longest_reply(request)));
        let hidden = input - estimate.visible;
        if estimate.has_unknown_thread {
            kind.unknown_threads.add(hidden);
        } else if request.has_hidden_input() {
            // The next call will read what the first one wrote.
            let written = if estimate.read.is_some() { 0.0 } else { tokens.cache_write as f64 };
            kind.hidden_beyond_cache.add((hidden - written).max(0.0));
            if estimate.read.is_none() || !request.prompt.has_hidden_document {
                kind.hidden_input.add(hidden);
            }
        }
        self.pace.learn(output, now.since(sent));
        if let Some(reply) = usage.reply {
            let turn = usage.last_turn.unwrap_or(*tokens);
            let cached = turn.cache_read as f64 + turn.cache_write as f64;
            let tokens = turn.prompt() as f64 + (turn.output as f64).min(output::longest_reply(request));
            *self.threads.entry(reply) = Thread { tokens, cached, lapses: now + THREAD_LIFE };
        }
    }
}

/// What counts against the limits.
pub(crate) fn counted(cache_reads_count: bool, tokens: &Tokens) -> Amounts {
    let free = if cache_reads_count { 0 } else { tokens.cache_read };
    let [input, output] =
        [tokens.prompt() - free, tokens.output].map(|tokens| (tokens as f64).min(MOST_TOKENS));
    Amounts { requests: 1.0, input, output }
}

fn is_cacheable(calibration: &Calibration, request: &Request) -> impl Fn(&Prefix) -> bool {
    // A document that is given by its id is probably what the last breakpoint is for.
    let last = request.prompt.prefixes.iter().rfind(|prefix| prefix.breakpoint.is_some());
    let with_document = last.filter(|_| request.prompt.has_hidden_document);
    move |prefix| {
        with_document.is_some_and(|last| last.digest == prefix.digest)
            || calibration.tokens(&prefix.size) >= f64::from(request.model.cache_minimum)
    }
}
