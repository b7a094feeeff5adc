//! What the core needs to know of a request. None of it is prompt text.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

/// A keyed hash that stands for a key, an id or a prompt prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub u64);

impl Digest {
    /// Stands for this and `other` together, in that order.
    pub(crate) fn with(self, other: u64) -> Self {
        Self(self.0.rotate_left(21) ^ other)
    }
}

/// Kinds of content whose estimates err differently, and so are calibrated apart.
#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// ASCII letters and single spaces.
    Letters,
    Digits,
    /// ASCII punctuation, line breaks and indentation.
    Symbols,
    /// Two-byte characters: accented Latin, Greek, Cyrillic, Hebrew, Arabic.
    Alphabets,
    /// Three- and four-byte characters: CJK, Indic scripts, Thai, emoji.
    Ideographs,
    /// What the API adds around messages and blocks.
    Framing,
    /// Tool definitions and their hidden preamble.
    Tools,
    /// Images and PDFs.
    Media,
}

/// Uncalibrated tokens, indexed by [`Content`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size(pub [f32; Size::KINDS]);

impl Size {
    pub const KINDS: usize = 8;

    pub fn of(content: Content, tokens: f32) -> Self {
        let mut size = Self::default();
        size.add(content, tokens);
        size
    }

    pub fn add(&mut self, content: Content, tokens: f32) {
        self.0[content as usize] += tokens;
    }

    pub fn total(&self) -> f64 {
        self.0.iter().map(|&tokens| f64::from(tokens)).sum()
    }

    /// What was added after `prefix`.
    pub(crate) fn beyond(&self, prefix: &Size) -> Size {
        Size(std::array::from_fn(|kind| (self.0[kind] - prefix.0[kind]).max(0.0)))
    }
}

/// The prompt up to the end of one block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prefix {
    /// Equal for two requests exactly when the API's cache would take one prefix for the other.
    pub digest: Digest,
    pub size: Size,
    /// The cache lifetime, if a breakpoint stands here.
    pub breakpoint: Option<Duration>,
    /// Whether some breakpoint looks back this far for an entry.
    pub in_lookback: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    /// All that the body shows.
    pub size: Size,
    /// A first guess at the input that the body does not show: server tools, URLs, file ids.
    pub hidden_tokens: f64,
    /// Some of that is a document, whose length has no useful bound.
    #[serde(skip)]
    pub has_hidden_document: bool,
    /// Whether the API may overcharge it for a moment: it has a PDF, an image or a server tool.
    pub overcharged: bool,
    /// Shortest first: those in a breakpoint's look-back and the last few. The last is the whole prompt.
    pub prefixes: Vec<Prefix>,
    /// The reply that this request continues, if the body holds only a thread's new turn.
    pub continues: Option<Digest>,
    /// The prompt to a point inside its longest text, far enough in to be cached. It plays no part in pacing.
    #[serde(skip)]
    pub opening: Option<Digest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// As the request gave it, less any date or other suffix.
    pub name: Arc<str>,
    /// The name of the pool whose limits it shares. Fast mode is a pool of its own.
    pub pool: Arc<str>,
    pub fast: bool,
    /// The shortest prefix that is cached, in tokens.
    pub cache_minimum: u32,
    pub cache_reads_count: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub model: Model,
    pub prompt: Prompt,
    /// Equal for like calls, whose output and hidden input predict each other's.
    pub kind: Digest,
    pub max_tokens: Option<u64>,
    pub streamed: bool,
}

impl Request {
    /// Whether the API adds input that the body does not show.
    pub(crate) fn has_hidden_input(&self) -> bool {
        self.prompt.hidden_tokens > 0.0 || self.prompt.continues.is_some()
    }
}
