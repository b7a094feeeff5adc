//! Walks a request in the order that the model reads it: tools, system, messages.

use std::{collections::HashMap, mem, sync::Arc};

use paceline_core::{Content, Digest, Prefix, Prompt, Section, Size};

use super::{
    Feature, Tally,
    blocks::{Meter, text_of},
    marking::Location,
    message::{Block, Kind, Message},
    prefixes::{self, Boundary, Transcript, lifetime, quick_hash},
    tools::MCP_SERVER_TOKENS,
};
use crate::{Hasher, json::Json, models::Profile};

/// The API's defaults for clearing tool results: the input tokens from which it does, and the results that it keeps.
const CLEARING_TRIGGER: u64 = 100_000;
const RESULTS_KEPT: u64 = 3;

pub(super) struct Walk<'a> {
    pub total: Tally,
    request: &'a Json<'a>,
    pub breakpoints_in_messages: usize,
    meter: Meter,
    /// Tools that stay out of the prompt until a block refers to them, by the hash of the name.
    deferred: HashMap<u128, &'a Json<'a>>,
    size: Size,
    transcript: Transcript,
    boundaries: Vec<Boundary>,
    last_kind: Kind,
    /// The boundary at which automatic caching would put its breakpoint.
    last_cacheable: Option<usize>,
    results_to_clear: usize,
    section: Section,
    longest_text: LongestText,
}

#[derive(Default)]
struct LongestText {
    bytes: usize,
    opening: Option<u128>,
    size_before: Option<Size>,
}

/// The system prompt without Claude Code's attribution block, which varies and which the API removes.
pub(super) fn system_blocks<'a>(request: &'a Json<'a>) -> &'a [Json<'a>] {
    let is_attribution =
        |text: &str| text.starts_with("x-anthropic-billing-header") && text.lines().count() == 1;
    match request["system"].items() {
        [first, rest @ ..] if is_attribution(text_of(first)) => rest,
        all => all,
    }
}

/// How many of the oldest tool results `context_management` has the API clear from a prompt of this size.
fn cleared_results(request: &Json, messages: &[Arc<Message>], tokens: f64) -> usize {
    let edits = request["context_management"]["edits"].items();
    let Some(edit) = edits.iter().find(|edit| edit.kind().starts_with("clear_tool_uses")) else { return 0 };
    let blocks = messages.iter().flat_map(|message| &message.blocks);
    let results = blocks.filter(|block| block.kind == Kind::ToolResult).count() as u64;
    let trigger = &edit["trigger"];
    let reached = if trigger.kind() == "tool_uses" { results } else { tokens as u64 };
    let is_triggered = reached > trigger["value"].count().unwrap_or(CLEARING_TRIGGER);
    let kept = edit["keep"]["value"].count().unwrap_or(RESULTS_KEPT);
    if is_triggered { results.saturating_sub(kept) as usize } else { 0 }
}

impl<'a> Walk<'a> {
    pub fn over(
        request: &'a Json<'a>,
        messages: &[Arc<Message>],
        model: &str,
        profile: Profile,
        scratch: &mut Transcript,
    ) -> Self {
        let whole = Self::without(request, messages, model, profile, scratch, 0);
        match cleared_results(request, messages, whole.size.total()) {
            0 => whole,
            cleared => {
                let mut walk = Self::without(request, messages, model, profile, scratch, cleared);
                // What the API really clears is not certain, so the usage must not calibrate other calls.
                walk.meter.hidden_tokens += 1.0;
                walk
            }
        }
    }

    /// Leaves out the content of the first `cleared` tool results.
    fn without(
        request: &'a Json<'a>,
        messages: &[Arc<Message>],
        model: &str,
        profile: Profile,
        scratch: &mut Transcript,
        cleared: usize,
    ) -> Self {
        let mut walk = Self {
            total: Tally::default(),
            request,
            breakpoints_in_messages: messages.iter().map(|message| message.breakpoints).sum(),
            meter: Meter::new(profile),
            deferred: HashMap::new(),
            size: Size::default(),
            transcript: Transcript::with_capacity(256 + 64 * messages.len()),
            boundaries: Vec::with_capacity(2 * messages.len()),
            last_kind: Kind::Other,
            last_cacheable: None,
            results_to_clear: cleared,
            section: Section::Setup,
            longest_text: LongestText::default(),
        };
        // The API drops all that came before the last compaction.
        let is_summary = |block: &Block| block.kind == Kind::Compaction;
        let compacted = messages.iter().rposition(|message| message.blocks.iter().any(is_summary));
        let messages = &messages[compacted.unwrap_or(0)..];

        walk.transcript.text(model.as_bytes());
        walk.transcript.value(&request["thread"]["previous_message_id"]);
        walk.tools(scratch);
        walk.system(messages.iter().any(|message| message.has_citations), scratch);
        walk.messages(messages, compacted.unwrap_or(0));
        walk.close(scratch);
        walk
    }

    /// Which of an image, a document and a thread's earlier turns the body refers to without showing.
    pub fn unseen_sources(&self) -> [bool; 3] {
        [self.meter.has_unseen_image, self.meter.has_unseen_document, self.previous_message().is_some()]
    }

    pub fn prompt(&self, hasher: &Hasher) -> Prompt {
        let prefixes = prefixes::select(&self.transcript, &self.boundaries, hasher);
        Prompt {
            size: self.size,
            hidden_tokens: self.meter.hidden_tokens,
            has_hidden_document: self.meter.has_unseen_document,
            overcharged: self.meter.overcharged,
            opening: self.opening(&prefixes, hasher),
            prefixes,
            continues: self.previous_message().map(|id| hasher.digest(id.as_bytes())),
        }
    }

    pub fn into_blocks(self) -> (Transcript, Vec<Boundary>) {
        (self.transcript, self.boundaries)
    }

    fn opening(&self, prefixes: &[Prefix], hasher: &Hasher) -> Option<Digest> {
        let LongestText { opening, size_before, .. } = self.longest_text;
        let start = &opening?.to_le_bytes();
        let before = match size_before {
            Some(size) => prefixes.iter().find(|prefix| prefix.size == size)?.digest,
            None => Digest::default(),
        };
        Some(Digest(hasher.digest(start).0 ^ before.0))
    }

    fn previous_message(&self) -> Option<&str> {
        self.request["thread"]["previous_message_id"].as_str()
    }

    fn has_tools(&self) -> bool {
        !self.request["tools"].items().is_empty() || !self.request["mcp_servers"].items().is_empty()
    }

    /// The preamble's size, and the least that it is for any `tool_choice`.
    fn preamble(&self) -> (u32, u32) {
        let Profile { tool_preamble, forced_tool_preamble, .. } = self.meter.profile;
        let is_forced = matches!(self.request["tool_choice"].kind(), "any" | "tool");
        let size = if is_forced { forced_tool_preamble } else { tool_preamble };
        if self.has_tools() { (size, tool_preamble.min(forced_tool_preamble)) } else { (0, 0) }
    }

    fn tools(&mut self, scratch: &mut Transcript) {
        self.meter.tally.add(Feature::ListedToken, self.preamble().1);
        for (index, tool) in self.request["tools"].items().iter().enumerate() {
            if tool["defer_loading"].is_true() {
                self.deferred.insert(quick_hash(tool["name"].text().as_bytes()), tool);
            } else if !is_web_search(tool) || !tool["cache_control"].is_null() {
                let tool = Block::of_tool(tool, self.meter.profile, scratch);
                self.meter.add(&tool.meter);
                self.weigh(Some(Content::Tools));
                self.end_block(&tool, Some(Location::Tool(index)));
            }
        }
    }

    /// Starts with the settings whose change voids the cached system prompt, but not the tools.
    fn system(&mut self, has_citations: bool, scratch: &mut Transcript) {
        let request = self.request;
        for tool in request["tools"].items() {
            if is_web_search(tool) && tool["cache_control"].is_null() && !tool["defer_loading"].is_true() {
                self.meter.tool(tool);
                self.transcript.envelope(tool);
            }
        }
        for server in request["mcp_servers"].items() {
            self.meter.server_side(MCP_SERVER_TOKENS);
            self.transcript.value(&server["url"]);
        }
        for format in [&request["output_config"]["format"], &request["output_format"]] {
            self.meter.tally.add(Feature::OutputSchema, (!format.is_null()).into());
            self.meter.json(&format["schema"]);
            self.transcript.envelope(format);
        }
        self.weigh(Some(Content::Tools));
        self.meter.tally.add(Feature::Citations, has_citations.into());
        self.transcript.text(&[has_citations, request["speed"].text() == "fast"].map(u8::from));
        let blocks = system_blocks(request);
        let first = request["system"].items().len() - blocks.len();
        for (index, block) in (first..).zip(blocks) {
            self.block(&Block::read(block, self.meter.profile, scratch), Some(Location::System(index)));
        }
    }

    /// Starts with the settings whose change voids only the cached messages. `first` is their place in the body.
    fn messages(&mut self, messages: &[Arc<Message>], first: usize) {
        let request = self.request;
        for setting in [&request["tool_choice"], &request["thinking"], &request["output_config"]["effort"]] {
            self.transcript.envelope(setting);
        }
        self.transcript.text(&[messages.iter().any(|message| message.has_image).into()]);
        let (preamble, counted) = self.preamble();
        self.meter.tally.add(Feature::ListedToken, preamble - counted);
        self.meter.tally.add(Feature::Request, 1);
        self.meter.tally.add(Feature::ThinkingBudget, (request["thinking"].kind() == "enabled").into());

        // Every model keeps the thinking of the turn in progress, which tool results do not end.
        let turn_start = messages.iter().rposition(|message| message.starts_turn).unwrap_or(0);
        let mut speaker = None;
        for (index, message) in messages.iter().enumerate() {
            // The API joins consecutive messages of one role.
            if speaker.replace(message.role_hash) != Some(message.role_hash) {
                self.meter.tally.add(Feature::Turn, 1);
                self.transcript.hash(message.role_hash);
            }
            let keeps_thinking = self.meter.profile.keeps_thinking || index >= turn_start;
            self.section = if message.is_assistants { Section::Assistant } else { Section::User };
            for (place, block) in message.blocks.iter().enumerate() {
                if keeps_thinking || block.kind != Kind::Thinking {
                    self.block(block, Some(Location::Message { message: first + index, block: place }));
                }
            }
        }
    }

    fn block(&mut self, block: &Block, location: Option<Location>) {
        if block.text_bytes > self.longest_text.bytes {
            let size_before = self.boundaries.last().map(|last| last.size);
            self.longest_text = LongestText { bytes: block.text_bytes, opening: block.opening, size_before };
        }
        if block.kind == Kind::ToolResult && self.results_to_clear > 0 {
            self.results_to_clear -= 1;
            self.meter.tally.add(Feature::ToolResult, 1);
        } else {
            self.meter.add(&block.meter);
            let referred = block.meter.references.iter().filter_map(|name| self.deferred.remove(name));
            referred.for_each(|tool| self.meter.tool(tool));
        }
        self.weigh(None);
        self.end_block(block, location);
    }

    fn weigh(&mut self, content: Option<Content>) {
        let tally = mem::take(&mut self.meter.tally);
        tally.weigh(&self.meter.profile, content, &mut self.size);
        self.total += tally;
    }

    fn end_block(&mut self, block: &Block, location: Option<Location>) {
        self.transcript.hash(block.hash);
        let kind = block.kind;
        let continues_run = mem::replace(&mut self.last_kind, kind) == kind
            && matches!(kind, Kind::ToolUse | Kind::ToolResult);
        let position = self.boundaries.last().map_or(0, |last| last.position + usize::from(!continues_run));
        self.boundaries.pop_if(|last| continues_run && last.breakpoint.is_none());
        if kind != Kind::Thinking && !block.is_empty {
            self.last_cacheable = Some(self.boundaries.len());
        }
        self.boundaries.push(Boundary {
            end: self.transcript.bytes().len(),
            position,
            size: self.size,
            breakpoint: block.breakpoint,
            section: self.section,
            location: location.filter(|_| block.takes_marker),
        });
    }

    /// Makes the last boundary the whole prompt, and places the automatic breakpoint.
    fn close(&mut self, scratch: &mut Transcript) {
        if self.boundaries.last().is_none_or(|last| last.end < self.transcript.bytes().len()) {
            self.block(&Block::read(&Json::Null, self.meter.profile, scratch), None);
        }
        if let Some(last) = self.last_cacheable {
            let breakpoint = &mut self.boundaries[last].breakpoint;
            *breakpoint = breakpoint.or(lifetime(&self.request["cache_control"]));
        }
    }
}

fn is_web_search(tool: &Json) -> bool {
    tool.kind().starts_with("web_search")
}
