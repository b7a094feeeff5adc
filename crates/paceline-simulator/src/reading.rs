//! Puts jobs and the emulator's answers into the core's terms. Refusals go through the gateway's
//! own reader; successes skip the round trip through text, which would take most of the time.

use std::time::Duration;

use paceline_claude::{Hasher, Models, read_head, read_refusal};
use paceline_core::{Cause, Digest, Head, Model, Prefix, Prompt, Reading, Refusal, Request, Tokens};
use paceline_emulator::{Block, Gauge, Gauges, ORGANIZATION_ID, RefusalKind, Refused, Settings, Ttl, Usage};

use crate::Job;

pub(crate) const MODEL: &str = "claude-sonnet-5";

const LOOKBACK: usize = 20;

pub(crate) fn workspace(key: u64) -> &'static str {
    ["wrkspc_even", "wrkspc_odd"][key as usize % 2]
}

pub(crate) fn blocks(job: &Job) -> Vec<Block> {
    let breakpoint = |index| (job.breakpoint == Some(index)).then_some(Ttl::FiveMinutes);
    let pieces = job.prompt().iter().enumerate();
    pieces
        .map(|(index, piece)| Block { hash: piece.hash, tokens: piece.tokens, breakpoint: breakpoint(index) })
        .collect()
}

pub(crate) fn tokens(usage: Usage) -> Tokens {
    let input = usage.input_tokens;
    let output = usage.output_tokens;
    Tokens { input, output, cache_write: usage.cache_write_tokens, cache_read: usage.cache_read_tokens }
}

pub(crate) struct Reader {
    hasher: Hasher,
    model: Model,
    organization: Digest,
    workspaces: [Digest; 2],
    names_organization: bool,
}

impl Reader {
    pub fn new(api: &Settings) -> Self {
        let hasher = Hasher::new([7; 32]);
        let workspaces = [0, 1].map(|key| hasher.digest(workspace(key).as_bytes()));
        let organization = hasher.digest(ORGANIZATION_ID.as_bytes());
        Self {
            hasher,
            model: Models::default().model(MODEL, false),
            organization,
            workspaces,
            names_organization: !api.hide_organization,
        }
    }

    pub fn request(&self, job: &Job, kind: u64, max_tokens: u64) -> Request {
        let mut prompt = Prompt::default();
        let mut digest = 0u64;
        for (index, piece) in job.prompt().iter().enumerate() {
            prompt.size.add(piece.content, piece.estimate);
            digest = (digest.rotate_left(23) ^ piece.hash).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let in_lookback = job.breakpoint.is_some_and(|at| (index..index + LOOKBACK).contains(&at));
            if in_lookback || index + LOOKBACK >= job.length {
                let breakpoint = (job.breakpoint == Some(index)).then_some(Duration::from_mins(5));
                prompt.prefixes.push(Prefix {
                    digest: Digest(digest),
                    size: prompt.size,
                    breakpoint,
                    in_lookback,
                });
            }
        }
        Request {
            model: self.model.clone(),
            prompt,
            kind: Digest(kind),
            max_tokens: Some(max_tokens),
            streamed: job.streamed,
        }
    }

    pub fn head(&self, key: u64, gauges: Option<Gauges>) -> Head {
        let readings =
            gauges.map(|Gauges { date, requests, input, output, tokens, shows_requests, shows_tokens }| {
                let read = |gauge: Gauge, is_shown: bool| {
                    if !is_shown {
                        return Reading::default();
                    }
                    let full_in = gauge.reset.map(|reset| reset as f64 - date as f64);
                    Reading { limit: gauge.limit, remaining: Some(gauge.remaining), full_in }
                };
                let is_sum =
                    tokens.limit == input.limit.zip(output.limit).map(|(input, output)| input + output);
                [
                    read(requests, shows_requests),
                    read(input, shows_tokens),
                    read(output, shows_tokens),
                    read(tokens, shows_tokens && !is_sum),
                ]
            });
        let organization = self.names_organization.then_some(self.organization);
        let workspace = self.names_organization.then_some(self.workspaces[key as usize % 2]);
        Head { organization, workspace, readings: readings.unwrap_or_default(), subscription: false }
    }

    pub fn refusal(&self, refused: &Refused) -> (Head, Refusal) {
        if refused.kind == RefusalKind::Unreachable {
            return (Head::default(), Cause::Unreachable.into());
        }
        let headers = refused.headers();
        // The one refusal that comes as a 200 is a stream's first event.
        let refusal = read_refusal(refused.status(), &headers, refused.body().to_string().as_bytes());
        (read_head(&headers, false, &self.hasher), refusal.unwrap_or(Cause::Overloaded.into()))
    }
}
