//! Adds `cache_control` to a body. Bytes are only inserted, so all others stay as the caller wrote them.

use std::ops::Range;

use http::HeaderMap;
use paceline_core::{LONG_LIFETIME, Marker, Outline, Place, Prefix};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    blocks::text_of,
    prefixes::{self, Boundary, Transcript},
    prompt::Walk,
};
use crate::{Hasher, json::Json};

/// A long prompt has places only among its first and last blocks, where calls part from each other.
const FIRST_PLACES: usize = 32;
const LAST_PLACES: usize = 96;
/// Of the model's minimum. Estimates err by less, and a breakpoint under the minimum costs nothing.
const LEAST_SHARE: f64 = 0.7;
/// A change to the body would void these.
const HEADERS_ABOUT_BYTES: [&str; 5] =
    ["content-encoding", "content-digest", "content-md5", "digest", "x-amz-content-sha256"];

/// Where a block stands in the body.
#[derive(Clone, Copy)]
pub(super) enum Location {
    Tool(usize),
    System(usize),
    Message { message: usize, block: usize },
}

/// Unknown kinds of block are left alone.
pub(super) fn can_take_marker(block: &Json) -> bool {
    let is_fit = match block.kind() {
        "image" | "document" | "search_result" | "tool_use" | "tool_result" => true,
        kind => (kind == "text" || block.as_str().is_some()) && !text_of(block).trim().is_empty(),
    };
    is_fit && !has_own_marker(block)
}

pub(super) fn tool_takes_marker(tool: &Json) -> bool {
    tool["name"].as_str().is_some() && !has_own_marker(tool)
}

fn has_own_marker(block: &Json) -> bool {
    block.members().iter().any(|(name, _)| name == "cache_control")
}

/// Text to insert into one body, by offset.
#[derive(Clone, Debug, Default)]
pub struct Insertions(Vec<(usize, &'static str)>);

impl Insertions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// # Panics
    /// If `body` is shorter than the one that they were made for.
    pub fn apply(&self, body: &[u8]) -> Vec<u8> {
        let mut pieces = Vec::new();
        let mut copied = 0;
        for &(offset, text) in &self.0 {
            pieces.extend([&body[copied..offset], text.as_bytes()]);
            copied = offset;
        }
        pieces.push(&body[copied..]);
        pieces.concat()
    }
}

/// A request that can take breakpoints.
pub struct Layout {
    pub outline: Outline,
    transcript: Transcript,
    boundaries: Vec<Boundary>,
    /// Where each is in the body.
    messages: Vec<Range<usize>>,
}

impl Layout {
    /// `None` if adding to the body could break a rule that cannot be checked here.
    pub(super) fn new(
        request: &Json,
        headers: &HeaderMap,
        walk: Walk,
        messages: Vec<Range<usize>>,
        cache_minimum: u32,
        hasher: &Hasher,
    ) -> Option<Self> {
        let outside_messages = request.members().iter().filter(|(name, _)| name != "messages");
        let breakpoints = outside_messages.map(|(_, value)| count_breakpoints(value)).sum::<usize>()
            + usize::from(!request["cache_control"].is_null())
            + walk.breakpoints_in_messages;
        // The API may read either.
        let is_repeated = |part| request.members().iter().filter(|(name, _)| name == part).count() > 1;
        if ["tools", "system", "messages"].into_iter().any(is_repeated) {
            return None;
        }
        let (transcript, boundaries) = walk.into_blocks();
        let known_breakpoints = boundaries.iter().filter(|boundary| boundary.breakpoint.is_some()).count();
        let is_sealed = HEADERS_ABOUT_BYTES.iter().any(|&name| headers.contains_key(name));
        if is_sealed || !request["thread"].is_null() || breakpoints != known_breakpoints {
            return None;
        }
        let is_place = |&(number, boundary): &(usize, &Boundary)| {
            let is_near_end = number < FIRST_PLACES || number + LAST_PLACES >= boundaries.len();
            let is_long = boundary.size.total() >= LEAST_SHARE * f64::from(cache_minimum);
            boundary.breakpoint.is_some() || (is_near_end && is_long)
        };
        let kept: Vec<_> = boundaries.iter().enumerate().filter(is_place).collect();
        let digests =
            hasher.digest_prefixes(transcript.bytes(), kept.iter().map(|(_, boundary)| boundary.end));
        let places = kept.into_iter().zip(digests).map(|((number, boundary), digest)| Place {
            digest,
            tokens: boundary.size.total(),
            number: number as u32,
            section: boundary.section,
            can_mark: boundary.location.is_some() && boundary.breakpoint.is_none(),
            breakpoint: boundary.breakpoint,
        });
        Some(Self { outline: Outline(places.collect()), transcript, boundaries, messages })
    }

    /// What to insert into the body that this was read from, and the prompt's prefixes once that is done.
    /// `markers` come from [`Outline::fit`].
    pub fn mark(
        mut self,
        body: &[u8],
        markers: &[Marker],
        hasher: &Hasher,
    ) -> Option<(Insertions, Vec<Prefix>)> {
        let mut insertions = Vec::new();
        for marker in markers {
            let boundary = self.boundaries.get_mut(marker.number as usize)?;
            boundary.breakpoint = Some(marker.lifetime);
            let block = block_at(body, &self.messages, boundary.location?)?;
            let start = block.as_ptr().addr() - body.as_ptr().addr();
            let end = start + block.len();
            let member = match marker.lifetime == LONG_LIFETIME {
                true => r#","cache_control":{"type":"ephemeral","ttl":"1h"}"#,
                false => r#","cache_control":{"type":"ephemeral"}"#,
            };
            match block.starts_with('"') {
                true => {
                    insertions.extend([(start, r#"[{"type":"text","text":"#), (end, member), (end, "}]")])
                }
                false => insertions.push((end - 1, member)),
            }
        }
        insertions.sort_by_key(|&(offset, _)| offset);
        Some((Insertions(insertions), prefixes::select(&self.transcript, &self.boundaries, hasher)))
    }
}

pub(super) fn count_breakpoints(value: &Json) -> usize {
    match value {
        Json::List(items) => items.iter().map(count_breakpoints).sum(),
        _ => {
            // These hold the caller's own data, in which that name means nothing.
            let is_data = |name: &str| matches!(name, "input" | "input_schema" | "input_examples" | "schema");
            let parts = value.members().iter().filter(|(name, _)| !is_data(name));
            let within: usize = parts.map(|(_, value)| count_breakpoints(value)).sum();
            within + usize::from(!value["cache_control"].is_null())
        }
    }
}

/// These two are as written. A repeated key fails, since the API may read either.
#[derive(Deserialize)]
struct Parts<'a> {
    #[serde(borrow)]
    tools: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    system: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    content: &'a RawValue,
}

/// An object, or a string that stands for a list of one.
fn block_at<'a>(body: &'a [u8], messages: &[Range<usize>], location: Location) -> Option<&'a str> {
    let object = |block: &&'a RawValue| Some(block.get()).filter(|text| text.starts_with('{'));
    let parts = || serde_json::from_slice::<Parts>(body).ok();
    let (content, index) = match location {
        Location::Tool(index) => return object(parts()?.tools?.get(index)?),
        Location::System(index) => (parts()?.system?.get(), index),
        Location::Message { message, block } => {
            let message: Message = serde_json::from_slice(body.get(messages.get(message)?.clone())?).ok()?;
            (message.content.get(), block)
        }
    };
    if content.starts_with('"') {
        return Some(content);
    }
    object(serde_json::from_str::<Vec<&RawValue>>(content).ok()?.get(index)?)
}
