//! What the requests of a file would read from the prompt cache and write to it, by their own breakpoints.

use std::collections::HashSet;

use paceline_core::{Digest, LONG_LIFETIME, Request, Tokens};

use super::lines::input_tokens;

/// A prefix that has not come up for so many others will have left the cache.
pub const MOST_PREFIXES: usize = 100_000;

#[derive(Default)]
pub struct CacheForecast {
    cached: HashSet<Digest>,
}

impl CacheForecast {
    /// The input of the next request.
    pub fn add(&mut self, request: &Request) -> Tokens {
        let prefixes = &request.prompt.prefixes;
        let read = prefixes.iter().rfind(|prefix| prefix.in_lookback && self.cached.contains(&prefix.digest));
        if self.cached.len() >= MOST_PREFIXES {
            self.cached.clear();
        }
        let mut kept = prefixes.iter().filter(|prefix| {
            prefix.breakpoint.is_some() && prefix.size.total() >= request.model.cache_minimum.into()
        });
        self.cached.extend(kept.clone().map(|prefix| prefix.digest));
        let [cache_read, kept] =
            [read, kept.next_back()].map(|prefix| prefix.map_or(0, |it| it.size.total() as u64));
        let cache_write = kept.saturating_sub(cache_read);
        let input = input_tokens(request).saturating_sub(cache_read + cache_write);
        Tokens { input, cache_write, cache_read, output: 0 }
    }

    /// For a request that will not run, and so writes nothing beyond what it would have `read`.
    pub fn take_back(&mut self, request: &Request, read: u64) {
        let written = request.prompt.prefixes.iter().filter(|prefix| prefix.size.total() as u64 > read);
        written.for_each(|prefix| _ = self.cached.remove(&prefix.digest));
    }
}

/// The part of a request's cache writes that lasts an hour, and so costs more.
pub fn written_for_hour(request: &Request, tokens: Tokens) -> u64 {
    let last = request.prompt.prefixes.iter().rfind(|prefix| prefix.breakpoint == Some(LONG_LIFETIME));
    last.map_or(0, |prefix| prefix.size.total() as u64).saturating_sub(tokens.cache_read)
}
