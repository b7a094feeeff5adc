//! A call as the limiter sees it, and what an accepted one is told.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub model: &'a str,
    pub key: &'a str,
    pub workspace: &'a str,
    /// Tools, system prompt and messages, in that order.
    pub prompt: &'a [Block],
    /// How long the reply would be if `max_tokens` allowed it.
    pub output_tokens: u64,
    pub max_tokens: u64,
    pub streamed: bool,
}

/// One position of a prompt.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Block {
    /// Of this block's content alone; the cache chains the hashes into prefixes.
    pub hash: u64,
    pub tokens: u64,
    /// Automatic caching is a breakpoint on the last block.
    pub breakpoint: Option<Ttl>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Ttl {
    FiveMinutes,
    OneHour,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CallId(pub(crate) u64);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Accepted {
    pub id: CallId,
    /// What the call will have used by `ends_at`.
    pub usage: Usage,
    /// When the reply's head goes out: at the first token of a stream, otherwise at `ends_at`.
    pub first_byte_at: Duration,
    pub ends_at: Duration,
    /// The connection drops at `ends_at`, so the caller never sees the final usage.
    pub broken: bool,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Usage {
    /// Neither read from the cache nor written to it.
    pub input_tokens: u64,
    pub cache_write_tokens: u64,
    /// The part of `cache_write_tokens` that is kept for an hour.
    pub cache_write_1h_tokens: u64,
    pub cache_read_tokens: u64,
    pub output_tokens: u64,
}

impl Ttl {
    pub(crate) fn duration(self) -> Duration {
        match self {
            Self::FiveMinutes => Duration::from_mins(5),
            Self::OneHour => Duration::from_hours(1),
        }
    }
}

impl Usage {
    /// What counts against the input limit.
    pub fn charged_input(&self) -> u64 {
        self.input_tokens + self.cache_write_tokens
    }
}
