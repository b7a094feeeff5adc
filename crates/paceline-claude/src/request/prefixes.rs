//! Digests of a prompt's prefixes, equal where the API's cache would take one prefix for another.

use std::time::Duration;

use paceline_core::{Prefix, Section, Size};

use twox_hash::XxHash3_128;

use super::marking::Location;
use crate::{Hasher, json::Json};

/// Positions that a breakpoint searches for an entry, its own included.
const LOOKBACK: usize = 20;
/// The API refuses more.
const MAX_BREAKPOINTS: usize = 4;
/// Longer strings enter the transcript as their hash, so that they are not copied.
const LONGEST_COPIED: usize = 256;

/// Many times faster than the keyed hash, through which it passes before it is stored or shared.
pub(super) fn quick_hash(bytes: &[u8]) -> u128 {
    XxHash3_128::oneshot(bytes)
}

/// A prompt in one unambiguous form, whatever its JSON's escapes, spacing and shorthands.
pub(super) struct Transcript(Vec<u8>);

impl Transcript {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// It replaces what the transcript held.
    pub fn hash_of_block(&mut self, block: &Json) -> u128 {
        self.0.clear();
        self.block(block);
        quick_hash(&self.0)
    }

    pub fn hash(&mut self, hash: u128) {
        self.0.push(b'h');
        self.0.extend(hash.to_le_bytes());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn text(&mut self, text: &[u8]) {
        self.0.push(b'"');
        self.0.extend((text.len() as u32).to_le_bytes());
        if text.len() > LONGEST_COPIED {
            self.hash(quick_hash(text));
        } else {
            self.0.extend(text);
        }
    }

    /// JSON that the model sees, in which the order of keys matters.
    pub fn value(&mut self, value: &Json) {
        match value {
            Json::Null => self.0.push(b'n'),
            Json::Text(text) => self.text(text.as_bytes()),
            Json::Raw(raw) => self.enclose(b'#', |this| this.text(raw.as_bytes())),
            Json::List(items) => self.enclose(b'[', |this| items.iter().for_each(|item| this.value(item))),
            Json::Object(members) => self.enclose(b'{', |this| {
                for (name, value) in members {
                    this.text(name.as_bytes());
                    this.value(value);
                }
            }),
        }
    }

    /// A content block. A string equals the text block that holds it.
    fn block(&mut self, block: &Json) {
        match block.kind() {
            "text" if block["citations"].items().is_empty() => self.value(&block["text"]),
            _ => self.envelope(block),
        }
    }

    /// JSON that the API reads, in which key order, unset members and `cache_control` do not matter.
    pub fn envelope(&mut self, envelope: &Json) {
        let Json::Object(members) = envelope else { return self.value(envelope) };
        let is_set = |value: &Json| !matches!(value, Json::Null | Json::Raw("false"));
        let mut members: Vec<_> =
            members.iter().filter(|(name, value)| name != "cache_control" && is_set(value)).collect();
        members.sort_by_key(|(name, _)| name);
        self.enclose(b'{', |this| {
            for (name, value) in members {
                this.text(name.as_bytes());
                match &**name {
                    "input" | "input_schema" | "schema" => this.value(value),
                    _ => this.enclose(b'[', |this| value.items().iter().for_each(|item| this.block(item))),
                }
            }
        });
    }

    fn enclose(&mut self, mark: u8, write: impl FnOnce(&mut Self)) {
        self.0.push(mark);
        write(self);
        self.0.push(b'.');
    }
}

/// A place where a cache entry could end.
pub(super) struct Boundary {
    /// Where it is in the transcript.
    pub end: usize,
    /// Boundaries share a position when a breakpoint stands inside a run of tool calls or results.
    pub position: usize,
    pub size: Size,
    pub breakpoint: Option<Duration>,
    pub section: Section,
    /// Of its block, if that can be given a breakpoint.
    pub location: Option<Location>,
}

/// The lifetime that a `cache_control` asks for.
pub(super) fn lifetime(cache_control: &Json) -> Option<Duration> {
    let minutes = if cache_control["ttl"].text() == "1h" { 60 } else { 5 };
    matches!(cache_control, Json::Object(_)).then_some(Duration::from_secs(minutes * 60))
}

/// The prefixes in a breakpoint's look-back, and the last few.
pub(super) fn select(transcript: &Transcript, boundaries: &[Boundary], hasher: &Hasher) -> Vec<Prefix> {
    let last_position = boundaries.last().map_or(0, |last| last.position);
    let mut kept = Vec::new();
    let mut breakpoints = 0;
    let mut next_breakpoint = None;
    for boundary in boundaries.iter().rev() {
        let breakpoint = boundary.breakpoint.filter(|_| breakpoints < MAX_BREAKPOINTS);
        if breakpoint.is_some() {
            breakpoints += 1;
            next_breakpoint = Some(boundary.position);
        }
        let is_near = |position: usize| position - boundary.position < LOOKBACK;
        let in_lookback = next_breakpoint.is_some_and(is_near);
        if (in_lookback || is_near(last_position)) && kept.len() < (MAX_BREAKPOINTS + 2) * LOOKBACK {
            kept.push((boundary, breakpoint, in_lookback));
        }
    }
    kept.reverse();
    let digests = hasher.digest_prefixes(transcript.bytes(), kept.iter().map(|(boundary, ..)| boundary.end));
    (kept.into_iter().zip(digests))
        .map(|((boundary, breakpoint, in_lookback), digest)| Prefix {
            digest,
            size: boundary.size,
            breakpoint,
            in_lookback,
        })
        .collect()
}
