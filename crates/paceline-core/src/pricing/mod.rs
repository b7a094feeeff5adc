//! What a call will cost, predicted from its request and from what like calls have cost.

mod calibration;
mod output;
mod prefixes;
mod repeats;

use calibration::Calibration;
use output::Average;
pub(crate) use output::Pace;
pub(crate) use prefixes::Writer;
use prefixes::{Prefixes, Scoped};
pub(crate) use repeats::Repeat;
use repeats::Repeats;

use crate::{CallId, Digest, Prefix, Request, Size, Time, Tokens, Usage, amounts::Amounts, recent::Recent};

/// Assumed of a reply before any has finished: ten such calls fit the smallest output limit seen.
const FIRST_GUESS: Estimate = Estimate { tokens: 500.0, variance: 250.0 * 250.0 };
/// Finished calls of one kind after which its prices are as good as they will get.
const WELL_KNOWN: f64 = 300.0;
/// The least that calls wait for one that is writing their prefix, and twice that if it is streamed.
const WRITER_WAIT: f64 = 10.0;
/// A thread lapses after five idle minutes.
const THREAD_LIFE: f64 = 300.0;
/// No model's context or reply comes near this.
const MOST_TOKENS: f64 = 1e8;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Estimate {
    pub tokens: f64,
    pub variance: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quote {
    /// What counts against the input limit.
    pub input: Estimate,
    pub output: Estimate,
    /// What to add to `output` if like calls in flight are about to end: the first to finish are the shortest.
    pub output_unseen: f64,
    /// No like call had finished.
    pub is_first_guess: bool,
    /// When the cache entry or thread that it builds on will be gone.
    pub lapses: Option<Time>,
    /// The call whose cache entry it could read by waiting.
    pub writer: Option<Writer>,
    /// The part of `input` that the body shows.
    pub visible: f64,
    /// The prefix that it should read from the cache, and its length.
    pub read: Option<(usize, f64)>,
    /// The longest prefix of known length, and that length.
    pub anchor: Option<(usize, f64)>,
}

#[derive(Debug, Default)]
struct Kind {
    output: Average,
    hidden_input: Average,
    finished: f64,
    /// What its calls in flight have produced so far.
    unfinished_output: f64,
}

impl Kind {
    fn output_unseen(&self) -> f64 {
        self.unfinished_output / self.finished.max(1.0)
    }
}

#[derive(Debug, Default)]
struct Thread {
    tokens: f64,
    cached: f64,
    lapses: Time,
}

#[derive(Debug)]
pub(crate) struct Pricing {
    calibration: Calibration,
    prefixes: Prefixes,
    repeats: Repeats,
    /// The share of predicted cache reads that did not happen.
    miss_rate: f64,
    kinds: Recent<Kind>,
    threads: Recent<Thread>,
    any_output: Average,
    pub pace: Pace,
}

impl Default for Pricing {
    fn default() -> Self {
        Self {
            calibration: Calibration::default(),
            prefixes: Prefixes::default(),
            repeats: Repeats::default(),
            miss_rate: 0.0,
            kinds: Recent::new(4_096),
            threads: Recent::new(20_000),
            any_output: Average::default(),
            pace: Pace::default(),
        }
    }
}

impl Pricing {
    /// The price if it were sent now or, with `after_queue`, once the calls in the queue have been.
    pub fn quote(&self, now: Time, request: &Request, workspace: Digest, after_queue: bool) -> Quote {
        let prompt = &request.prompt;
        let scoped = Scoped { prompt, workspace };
        let hit = self.prefixes.hit(now, scoped, after_queue);
        let anchor = self.prefixes.anchor(scoped, prompt.prefixes.len());
        let mut input = self.length(request, anchor, &prompt.size);
        let read = hit.map(|hit| {
            let anchor = self.prefixes.anchor(scoped, hit.index + 1);
            (hit.index, self.length(request, anchor, &prompt.prefixes[hit.index].size).tokens)
        });
        let mut lapses = hit.and_then(|hit| hit.lapses);
        let mut saved = read.map_or(0.0, |(_, tokens)| tokens);
        if let Some(thread) = prompt.continues.and_then(|reply| self.threads.get(reply)) {
            input.tokens += thread.tokens;
            (saved, lapses) = (thread.cached, Some(thread.lapses));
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
        if has_hidden_input(request) {
            let prior = Estimate { tokens: prompt.hidden_tokens, variance: prompt.hidden_tokens.powi(2) };
            let hidden = kind.and_then(|kind| kind.hidden_input.estimate()).unwrap_or(prior);
            input = Estimate {
                tokens: (visible + hidden.tokens).max(0.0),
                variance: input.variance + hidden.variance,
            };
        }
        let most = request.max_tokens.map_or(MOST_TOKENS, |most| most as f64);
        let output = self.output(request.kind, most);
        Quote {
            input,
            output,
            output_unseen: kind.map_or(0.0, Kind::output_unseen).min(most - output.tokens),
            is_first_guess: kind.is_none(),
            lapses,
            writer: hit
                .and_then(|hit| hit.writer)
                .filter(|writer| writer.readable_by > now && self.miss_rate < 0.5),
            visible,
            read,
            anchor,
        }
    }

    pub fn output(&self, kind: Digest, max_tokens: f64) -> Estimate {
        let like = self.kinds.get(kind).and_then(|kind| kind.output.estimate());
        let Estimate { tokens, variance } = like.or(self.any_output.estimate()).unwrap_or(FIRST_GUESS);
        Estimate { tokens: tokens.min(max_tokens), variance: variance.min(max_tokens * max_tokens / 4.0) }
    }

    /// The relative error that the prices of a whole line of such calls may have in common. Zero once
    /// more finished calls would no longer reduce it much.
    pub fn shared_error(&self, request: &Request, counts_output: bool) -> f64 {
        let Some((kind, output)) =
            self.kinds.get(request.kind).and_then(|kind| Some((kind, kind.output.estimate()?)))
        else {
            return 1.0;
        };
        let of_mean =
            ((output.variance / kind.finished).sqrt() + kind.output_unseen() / 4.0) / output.tokens.max(1.0);
        match counts_output {
            _ if kind.finished >= WELL_KNOWN && kind.output_unseen() < output.tokens / 4.0 => 0.0,
            true => of_mean,
            false if has_hidden_input(request) => 0.5 / kind.finished.sqrt(),
            false => self.calibration.shared_error(&request.prompt.size),
        }
    }

    pub fn set_unfinished_output(&mut self, kind: Digest, tokens: f64) {
        if let Some(kind) = self.kinds.get_mut(kind) {
            kind.unfinished_output = tokens;
        }
    }

    /// The length of a prefix of `size`: the anchor's real length plus an estimate of the rest.
    fn length(&self, request: &Request, anchor: Option<(usize, f64)>, size: &Size) -> Estimate {
        let Some((index, known)) = anchor else { return self.calibration.estimate(size) };
        let rest = self.calibration.estimate(&size.beyond(&request.prompt.prefixes[index].size));
        Estimate { tokens: known + rest.tokens, ..rest }
    }

    /// Notes that the call will write its breakpoints: some time, or now if it is being `sent`.
    pub fn claim(&mut self, now: Time, request: &Request, workspace: Digest, sent: Option<CallId>) {
        // The first token of a long prompt takes longer.
        let usual = (2.0 * self.pace.delay).max(WRITER_WAIT) + request.prompt.size.total() / 10_000.0;
        let readable_by = now.after(if request.streamed { usual + WRITER_WAIT } else { usual });
        let writer = sent.map(|call| Writer { call, readable_by, shows_start: request.streamed });
        let scoped = Scoped { prompt: &request.prompt, workspace };
        self.prefixes.claim(now, scoped, is_cacheable(&self.calibration, request), writer);
    }

    pub fn release(&mut self, request: &Request, workspace: Digest, call: CallId) {
        self.prefixes.release(Scoped { prompt: &request.prompt, workspace }, call);
    }

    /// Learns from the first usage of a call, which tells the prompt's length and what was cached.
    pub fn learn_prompt(
        &mut self,
        sent: Time,
        request: &Request,
        workspace: Digest,
        quote: &Quote,
        tokens: &Tokens,
    ) -> Repeat {
        let prompt = &request.prompt;
        if !has_hidden_input(request) && tokens.prompt() > 0 {
            let (rest, known) = match quote.anchor {
                Some((index, known)) => (prompt.size.beyond(&prompt.prefixes[index].size), known),
                None => (prompt.size, 0.0),
            };
            self.calibration.learn(&rest, tokens.prompt() as f64 - known);
        }
        if let Some((_, expected)) = quote.read {
            let missed = (tokens.cache_read as f64) < 0.5 * expected;
            self.miss_rate += 0.1 * (f64::from(missed) - self.miss_rate);
        }
        let (scoped, read) = (Scoped { prompt, workspace }, quote.read.map(|read| read.0));
        self.prefixes.confirm(sent, scoped, read, is_cacheable(&self.calibration, request), tokens);
        self.repeats.note(sent, request, workspace, tokens.prompt(), |size| self.calibration.tokens(size))
    }

    pub fn learn_reply(&mut self, sent: Time, now: Time, request: &Request, quote: &Quote, usage: &Usage) {
        let tokens = &usage.tokens;
        let Amounts { input, output, .. } = counted(request.model.cache_reads_count, tokens);
        let kind = self.kinds.entry(request.kind);
        kind.output.add(output);
        kind.finished += 1.0;
        if has_hidden_input(request) {
            kind.hidden_input.add(input - quote.visible);
        }
        self.any_output.add(output);
        self.pace.learn(output, now.since(sent));
        if let Some(reply) = usage.reply {
            let cached = tokens.cache_read as f64 + tokens.cache_write as f64;
            let tokens = tokens.prompt() as f64 + output;
            *self.threads.entry(reply) = Thread { tokens, cached, lapses: now.after(THREAD_LIFE) };
        }
    }
}

pub(crate) fn has_hidden_input(request: &Request) -> bool {
    request.prompt.hidden_tokens > 0.0 || request.prompt.continues.is_some()
}

/// What counts against the limits.
pub(crate) fn counted(cache_reads_count: bool, tokens: &Tokens) -> Amounts {
    let free = if cache_reads_count { 0 } else { tokens.cache_read };
    let [input, output] =
        [tokens.prompt() - free, tokens.output].map(|tokens| (tokens as f64).min(MOST_TOKENS));
    Amounts { requests: 1.0, input, output }
}

fn is_cacheable(calibration: &Calibration, request: &Request) -> impl Fn(&Prefix) -> bool {
    |prefix| calibration.tokens(&prefix.size) >= f64::from(request.model.cache_minimum)
}
