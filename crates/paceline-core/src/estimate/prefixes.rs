//! What is known of prompt prefixes, by digest: their real length, and whether the API has them
//! cached. No prompt text is kept.

use std::time::Duration;

use super::Recent;
use crate::{CallId, Digest, Prefix, Prompt, Time, Tokens};

const REMEMBERED: usize = 50_000;
/// A shorter prompt is estimated well enough without its history.
const WORTH_REMEMBERING: u64 = 1_000;
/// An entry this close to its end may be gone by the time the call arrives.
const EXPIRY_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    tokens: Option<u64>,
    /// What a hit renews it for.
    lifetime: Duration,
    cached_until: Time,
    writer: Option<Writer>,
    /// A breakpoint here cached nothing, so nobody should wait for the next one.
    is_uncacheable: bool,
}

/// A call in flight that is writing a prefix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Writer {
    pub call: CallId,
    /// When to stop waiting.
    pub readable_by: Time,
    /// A reply that is not streamed does not show when it has begun, so by then it is taken to have.
    pub shows_start: bool,
}

impl Writer {
    /// Its stream has not begun in time, so the next call takes over.
    fn has_stalled(&self, now: Time) -> bool {
        self.shows_start && self.readable_by <= now
    }
}

/// What the cache has for a call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lookup {
    /// The longest prefix that it can expect to read now.
    pub readable: Option<usize>,
    pub lapses: Option<Time>,
    /// A longer one that a call is writing.
    pub writer: Option<(usize, Writer)>,
}

/// One workspace's view of a prompt: caches are not shared between workspaces.
#[derive(Clone, Copy)]
pub(super) struct Scoped<'a> {
    pub prompt: &'a Prompt,
    pub workspace: Digest,
}

impl Scoped<'_> {
    fn key(&self, prefix: &Prefix) -> Digest {
        Digest(prefix.digest.0 ^ self.workspace.0)
    }

    fn breakpoints(&self) -> impl DoubleEndedIterator<Item = (&Prefix, Duration)> {
        self.prompt.prefixes.iter().filter_map(|prefix| Some((prefix, prefix.breakpoint?)))
    }
}

#[derive(Debug)]
pub(super) struct Prefixes(Recent<Entry>);

impl Default for Prefixes {
    fn default() -> Self {
        Self(Recent::new(REMEMBERED))
    }
}

impl Prefixes {
    pub fn look_up(&self, now: Time, scoped: Scoped) -> Lookup {
        let mut found = Lookup::default();
        let candidates = scoped.prompt.prefixes.iter().enumerate().filter(|(_, prefix)| prefix.in_lookback);
        for (index, prefix) in candidates.rev() {
            let Some(entry) = self.0.get(scoped.key(prefix)).filter(|entry| !entry.is_uncacheable) else {
                continue;
            };
            if entry.cached_until > now + EXPIRY_MARGIN {
                return Lookup { readable: Some(index), lapses: Some(entry.cached_until), ..found };
            }
            match entry.writer.filter(|writer| !writer.has_stalled(now)) {
                Some(writer) if writer.readable_by <= now => {
                    return Lookup { readable: Some(index), ..found };
                }
                writer => found.writer = found.writer.or(writer.map(|writer| (index, writer))),
            }
        }
        found
    }

    /// The longest of the first `count` prefixes whose real length is known, and that length.
    pub fn anchor(&self, scoped: Scoped, count: usize) -> Option<(usize, f64)> {
        let known = |(index, prefix)| Some((index, self.0.get(scoped.key(prefix))?.tokens? as f64));
        scoped.prompt.prefixes[..count].iter().enumerate().rev().find_map(known)
    }

    /// Notes that a call is writing the prompt's breakpoints.
    pub fn begin_writing(
        &mut self,
        now: Time,
        scoped: Scoped,
        is_cacheable: impl Fn(&Prefix) -> bool,
        writer: Writer,
    ) {
        for (prefix, _) in scoped.breakpoints().filter(|(prefix, _)| is_cacheable(prefix)) {
            let entry = self.0.entry(scoped.key(prefix));
            entry.writer = entry.writer.filter(|writer| !writer.has_stalled(now)).or(Some(writer));
        }
    }

    pub fn end_writing(&mut self, scoped: Scoped, call: CallId) {
        for (prefix, _) in scoped.breakpoints() {
            if let Some(entry) = self.0.get_mut(scoped.key(prefix)) {
                entry.writer.take_if(|writer| writer.call == call);
            }
        }
    }

    /// Records what a call's usage shows. Lifetimes run from the start of the request.
    pub fn confirm(
        &mut self,
        sent: Time,
        scoped: Scoped,
        read: Option<usize>,
        is_cacheable: impl Fn(&Prefix) -> bool,
        tokens: &Tokens,
    ) {
        let cached = tokens.cache_read.saturating_add(tokens.cache_write);
        let shows_all = scoped.prompt.hidden_tokens == 0.0 && scoped.prompt.continues.is_none();
        for (from_last, (prefix, lifetime)) in scoped.breakpoints().rev().enumerate() {
            if !is_cacheable(prefix) && (from_last > 0 || cached == 0) {
                continue;
            }
            let entry = self.0.entry(scoped.key(prefix));
            entry.is_uncacheable = cached == 0;
            entry.lifetime = lifetime;
            if cached > 0 {
                entry.cached_until = entry.cached_until.max(sent + lifetime);
                entry.tokens = Some(cached).filter(|_| from_last == 0 && shows_all).or(entry.tokens);
            }
        }
        let read = read.filter(|_| tokens.cache_read > 0).map(|index| &scoped.prompt.prefixes[index]);
        if let Some(entry) = read.and_then(|prefix| self.0.get_mut(scoped.key(prefix))) {
            entry.cached_until = entry.cached_until.max(sent + entry.lifetime);
        }
        if let Some(whole) =
            scoped.prompt.prefixes.last().filter(|_| shows_all && tokens.prompt() >= WORTH_REMEMBERING)
        {
            self.0.entry(scoped.key(whole)).tokens = Some(tokens.prompt());
        }
    }
}
