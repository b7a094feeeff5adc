//! Notices prompts that start as earlier ones did, cached or not: what caching would save, and why a
//! cache missed. It plays no part in pacing.

use std::time::Duration;

use crate::{CacheMiss, Digest, Request, Size, Time, Tokens, recent::Recent};

const REMEMBERED: usize = 50_000;
/// The shorter cache lifetime.
const WITHIN: Duration = Duration::from_secs(300);
/// A reply that has not begun by now is taken to have.
const BEGINS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Repeat {
    /// The share of the prompt that an earlier call began with.
    pub share: f64,
    /// What to blame, should the usage show a miss.
    pub suspect: Option<CacheMiss>,
}

impl Repeat {
    /// The repeated tokens that were not read from the cache.
    pub fn unread(self, tokens: Tokens) -> u64 {
        let read = tokens.cache_read as f64;
        let unread = self.share * tokens.prompt() as f64 - read;
        // Sizes are estimates, so a prefix that was read may seem a little longer than the read.
        if unread > 0.25 * read { unread as u64 } else { 0 }
    }
}

#[derive(Debug)]
pub(crate) struct Repeats {
    /// When each prefix was first sent after a pause, and last.
    sent: Recent<Option<(Time, Time)>>,
}

impl Default for Repeats {
    fn default() -> Self {
        Self { sent: Recent::new(REMEMBERED) }
    }
}

impl Repeats {
    /// Takes note of a call that the API accepted. `length` estimates a prefix's tokens.
    pub fn note(
        &mut self,
        sent: Time,
        request: &Request,
        workspace: Digest,
        prompt_tokens: u64,
        length: impl Fn(&Size) -> f64,
    ) -> Repeat {
        let prompt = &request.prompt;
        let minimum = f64::from(request.model.cache_minimum);
        let whole = length(&prompt.size).max(1.0);
        let mut repeat = Repeat::default();
        // Input that the body does not show is no part of any prefix.
        let shown =
            if prompt.hidden_tokens > 0.0 { (whole / prompt_tokens.max(1) as f64).min(1.0) } else { 1.0 };
        for prefix in &prompt.prefixes {
            let share = shown * length(&prefix.size) / whole;
            if share * (prompt_tokens as f64) < minimum {
                repeat.suspect = prefix.breakpoint.map(|_| CacheMiss::TooShort).or(repeat.suspect);
                continue;
            }
            let entry = self.sent.entry(Digest(prefix.digest.0 ^ workspace.0));
            let earlier = *entry;
            let recent = earlier.filter(|&(_, last)| sent.since(last) < WITHIN);
            *entry = Some(recent.map_or((sent, sent), |(first, last)| (first, last.max(sent))));
            if let Some(lifetime) = prefix.breakpoint {
                repeat.suspect = Some(match earlier {
                    Some((_, last)) if sent.since(last) >= lifetime => CacheMiss::Expired,
                    Some((first, _)) if sent.since(first) < BEGINS_WITHIN => CacheMiss::Concurrent,
                    None if repeat.share > 0.0 => CacheMiss::BreakpointTooLate,
                    _ => CacheMiss::NewPrefix,
                });
            }
            if recent.is_some() {
                repeat.share = share;
            }
        }
        if let Some(opening) = prompt.opening {
            let earlier = self.sent.entry(Digest(opening.0 ^ workspace.0)).replace((sent, sent));
            if earlier.is_some_and(|(_, last)| sent.since(last) < WITHIN) && repeat.share < 0.5 {
                repeat.suspect = Some(CacheMiss::InsideBlock);
            }
        }
        repeat
    }
}
