//! All that the walk over a prompt needs of one message or block. It holds none of the text, so it can be kept.

use std::time::Duration;

use super::{
    blocks::{Meter, text_of},
    marking::{can_take_marker, count_breakpoints, tool_takes_marker},
    prefixes::{Transcript, lifetime, quick_hash},
};
use crate::{json::Json, models::Profile};

/// Enough for a token of most text.
const BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ToolUse,
    ToolResult,
    Thinking,
    /// The API drops all that came before it.
    Compaction,
    Other,
}

pub(super) struct Block {
    pub kind: Kind,
    pub meter: Meter,
    /// Equal where the API's cache would take one block for the other.
    pub hash: u128,
    pub breakpoint: Option<Duration>,
    pub is_empty: bool,
    pub takes_marker: bool,
    pub text_bytes: usize,
    /// The hash of as much of its text's start as could be cached.
    pub opening: Option<u128>,
}

impl Block {
    /// `scratch` saves an allocation.
    pub fn read(block: &Json, profile: Profile, scratch: &mut Transcript) -> Self {
        let mut meter = Meter::new(profile);
        meter.block(block);
        let text = text_of(block);
        let kind = match block.kind() {
            "tool_use" => Kind::ToolUse,
            "tool_result" => Kind::ToolResult,
            "thinking" | "redacted_thinking" => Kind::Thinking,
            "compaction" if !block["content"].is_null() => Kind::Compaction,
            _ => Kind::Other,
        };
        Self {
            kind,
            takes_marker: can_take_marker(block),
            text_bytes: text.len(),
            opening: text.as_bytes().get(..BYTES_PER_TOKEN * profile.cache_minimum as usize).map(quick_hash),
            ..Self::measured(block, meter, scratch)
        }
    }

    /// A tool's definition, which is measured in another way.
    pub fn of_tool(tool: &Json, profile: Profile, scratch: &mut Transcript) -> Self {
        let mut meter = Meter::new(profile);
        meter.tool(tool);
        Self { takes_marker: tool_takes_marker(tool), ..Self::measured(tool, meter, scratch) }
    }

    fn measured(block: &Json, meter: Meter, scratch: &mut Transcript) -> Self {
        Self {
            kind: Kind::Other,
            meter,
            hash: scratch.hash_of_block(block),
            // A mark on a block inside a tool result is taken to stand at the result's end.
            breakpoint: with_nested(block).find_map(|block| lifetime(&block["cache_control"])),
            is_empty: (block.kind() == "text" || block.members().is_empty()) && text_of(block).is_empty(),
            takes_marker: false,
            text_bytes: 0,
            opening: None,
        }
    }
}

pub(super) struct Message {
    /// What it was measured for.
    pub profile: Profile,
    pub role_hash: u128,
    pub is_assistants: bool,
    /// A user's message that holds no tool result.
    pub starts_turn: bool,
    pub has_image: bool,
    pub has_citations: bool,
    /// Wherever they stand in it.
    pub breakpoints: usize,
    pub blocks: Vec<Block>,
}

impl Message {
    pub fn read(message: &Json, profile: Profile, scratch: &mut Transcript) -> Self {
        // Something other than an object, in the place of a message, is taken for its content.
        let is_object = !message.members().is_empty();
        let content = if is_object { &message["content"] } else { message }.items();
        let mut blocks: Vec<_> = content.iter().map(|block| Block::read(block, profile, scratch)).collect();
        blocks.iter_mut().for_each(|block| block.takes_marker &= is_object);
        let role = message["role"].text();
        let nested = || content.iter().flat_map(with_nested);
        Self {
            profile,
            role_hash: quick_hash(role.as_bytes()),
            is_assistants: role == "assistant",
            starts_turn: role == "user" && !blocks.iter().any(|block| block.kind == Kind::ToolResult),
            has_image: nested().any(|block| block.kind() == "image"),
            has_citations: nested().any(|block| block["citations"]["enabled"].is_true()),
            breakpoints: count_breakpoints(message),
            blocks,
        }
    }
}

fn with_nested<'a>(block: &'a Json<'a>) -> impl Iterator<Item = &'a Json<'a>> {
    std::iter::once(block).chain(block["content"].items())
}
