//! The limiter's behaviour, through its public interface and in virtual time.

mod buckets;
mod cache;
mod headers;
mod hidden_limits;
mod limiters;
mod properties;
mod windows;

use std::time::Duration;

use paceline_emulator::{Accepted, Api, Block, Call, RefusalKind, Refused, Settings};

/// An API whose replies begin at once, which keeps the arithmetic in tests short.
fn api(change: impl FnOnce(&mut Settings)) -> Api {
    let mut settings = Settings { first_token_seconds: 0.0, ..Settings::default() };
    change(&mut settings);
    Api::new(settings).unwrap()
}

fn at(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn text(tokens: u64) -> Block {
    Block { hash: tokens, tokens, breakpoint: None }
}

fn call(prompt: &[Block], output_tokens: u64) -> Call<'_> {
    Call {
        model: "claude-sonnet-5",
        key: "sk-a",
        workspace: "wrkspc_a",
        prompt,
        output_tokens,
        max_tokens: 64_000,
        streamed: true,
    }
}

fn send(api: &mut Api, seconds: f64, input: u64, output: u64) -> Result<Accepted, Refused> {
    api.arrive(at(seconds), &call(&[text(input)], output))
}

/// Sends like calls at one moment until one is refused. Returns how many got in, and the refusal.
fn flood(api: &mut Api, seconds: f64, input: u64) -> (usize, Refused) {
    (0..100_000).find_map(|sent| Some((sent, send(api, seconds, input, 0).err()?))).expect("a refusal")
}

fn verdict(refused: &Refused) -> (RefusalKind, Option<u64>) {
    (refused.kind, refused.retry_after.map(|wait| wait.as_secs()))
}
