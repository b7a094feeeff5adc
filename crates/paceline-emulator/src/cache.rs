//! The prompt cache: which part of a prompt is read, which is written, and for how long it stays.

use std::{collections::HashMap, time::Duration};

use crate::{
    call::{Block, Ttl, Usage},
    hash,
};

/// The positions that a breakpoint searches, itself included.
const LOOK_BACK: usize = 20;

#[derive(Debug, Default)]
pub(crate) struct Cache {
    entries: HashMap<u64, Entry>,
    sweep_at_len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    prefix: u64,
    ttl: Ttl,
    expires_at: Duration,
}

/// What a call would do to the cache. Nothing has happened yet, since the call may still be refused.
#[derive(Debug, Default)]
pub(crate) struct Lookup {
    pub usage: Usage,
    /// The entry that was hit, with its life renewed.
    pub renewed: Option<Entry>,
    pub writes: Vec<Entry>,
}

impl Cache {
    /// `scope` keeps the entries of different models and workspaces apart.
    pub fn look_up(&self, now: Duration, scope: u64, prompt: &[Block], minimum: u64) -> Lookup {
        let cacheable =
            prompt.iter().rposition(|block| block.breakpoint.is_some()).map_or(0, |last| last + 1);
        let prefixes: Vec<(u64, u64)> = prompt[..cacheable]
            .iter()
            .scan((scope, 0), |prefix, block| {
                *prefix = (hash::chain(prefix.0, block.hash), prefix.1 + block.tokens);
                Some(*prefix)
            })
            .collect();
        let entry = |prefix, ttl: Ttl| Entry { prefix, ttl, expires_at: now + ttl.duration() };

        let mut lookup = Lookup::default();
        let mut read = 0;
        let mut kept = 0;
        let mut kept_an_hour = 0;
        for (position, &(prefix, tokens)) in prefixes.iter().enumerate() {
            let Some(ttl) = prompt[position].breakpoint.filter(|_| tokens >= minimum) else { continue };
            let hit = prefixes[..=position].iter().rev().take(LOOK_BACK).find_map(|(prefix, tokens)| {
                self.entries.get(prefix).filter(|found| found.expires_at > now).map(|found| (found, *tokens))
            });
            if let Some((found, tokens)) = hit.filter(|&(_, tokens)| tokens > read) {
                read = tokens;
                lookup.renewed = Some(entry(found.prefix, found.ttl));
            }
            lookup.writes.push(entry(prefix, ttl));
            kept = tokens;
            if ttl == Ttl::OneHour {
                kept_an_hour = tokens;
            }
        }
        lookup.usage = Usage {
            input_tokens: prompt.iter().map(|block| block.tokens).sum::<u64>() - kept,
            cache_write_tokens: kept - read,
            cache_write_1h_tokens: kept_an_hour.saturating_sub(read),
            cache_read_tokens: read,
            output_tokens: 0,
        };
        lookup
    }

    pub fn store(&mut self, now: Duration, entries: impl IntoIterator<Item = Entry>) {
        for entry in entries {
            let stored = self.entries.entry(entry.prefix).or_insert(entry);
            if entry.expires_at > stored.expires_at {
                *stored = entry;
            }
        }
        // Sweeping only when the map has doubled keeps the cost per entry constant.
        if self.entries.len() > self.sweep_at_len {
            self.entries.retain(|_, entry| entry.expires_at > now);
            self.sweep_at_len = (2 * self.entries.len()).max(1_024);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lapsed_entries_are_dropped() {
        let mut cache = Cache::default();
        for second in 0..20_000 {
            let now = Duration::from_secs(second);
            let block = Block { hash: second, tokens: 2_000, breakpoint: Some(Ttl::FiveMinutes) };
            let lookup = cache.look_up(now, 0, &[block], 1_024);
            cache.store(now, lookup.writes);
        }
        assert!((300..=1_024).contains(&cache.entries.len()));
    }
}
