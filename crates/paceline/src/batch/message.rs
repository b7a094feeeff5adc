//! Builds from a stream the message that the call would have got unstreamed. Members and blocks that it does
//! not know pass through as they came.

use std::mem;

use paceline_claude::{EventSink, Events, StreamedOutput};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::object::Object;

/// Where a block keeps the deltas that nothing here knows how to apply.
pub const UNAPPLIED: &str = "paceline_unapplied_deltas";

pub struct Assembler {
    events: Events,
    draft: Draft,
}

#[derive(Default)]
struct Draft {
    /// Those that were not pings.
    events: u64,
    has_stop_reason: bool,
    message: Option<Object>,
    blocks: Vec<Block>,
    output: StreamedOutput,
    ending: Option<Streamed>,
}

#[derive(Debug, PartialEq)]
pub enum Streamed {
    Message {
        json: String,
        has_unapplied_deltas: bool,
    },
    /// The JSON of an error event.
    Error(String),
    /// It ended early, or made no sense.
    Broken,
}

struct Block {
    index: u64,
    members: Object,
    /// Holds `partial_json`, a tool's input so far.
    input: Object,
}

impl Default for Assembler {
    fn default() -> Self {
        Self { events: Events::new(usize::MAX), draft: Draft::default() }
    }
}

impl Assembler {
    /// Gives whether the chunk ended any event but a ping.
    pub fn feed(&mut self, chunk: &[u8]) -> bool {
        let before = self.draft.events;
        self.events.feed(chunk, &mut self.draft);
        self.draft.events > before
    }

    /// The message without its content, if it has begun. Its usage has the output so far, as an estimate.
    pub fn beginning(&self) -> Option<String> {
        let mut message = self.draft.message.clone()?;
        let mut usage: Object = message.get("usage").unwrap_or_default();
        let output = self.draft.output.tokens().max(usage.get("output_tokens").unwrap_or(0));
        usage.set("output_tokens", output.to_string());
        message.set("usage", usage.to_string());
        Some(message.to_string())
    }

    pub fn has_ended(&self) -> bool {
        self.draft.ending.is_some()
    }

    pub fn finish(mut self) -> Streamed {
        self.events.finish(&mut self.draft);
        self.draft.ending.take().unwrap_or_else(|| self.draft.end_early())
    }
}

impl EventSink for Draft {
    fn on_event(&mut self, _: &[u8], data: &[u8]) {
        if self.ending.is_none() && self.apply(data).is_none() {
            self.ending = Some(self.end_early());
        }
    }
}

impl Draft {
    /// Some gateways end with `[DONE]` or with nothing. As for the official SDKs, a reason to stop is enough.
    fn end_early(&mut self) -> Streamed {
        self.has_stop_reason.then(|| self.complete()).flatten().unwrap_or(Streamed::Broken)
    }

    fn complete(&mut self) -> Option<Streamed> {
        let mut message = self.message.take()?;
        let mut has_unapplied_deltas = false;
        for block in mem::take(&mut self.blocks) {
            let block = block.into_whole();
            has_unapplied_deltas |= block.json(UNAPPLIED).is_some();
            message.push("content", &block.to_string());
        }
        Some(Streamed::Message { json: message.to_string(), has_unapplied_deltas })
    }

    fn apply(&mut self, data: &[u8]) -> Option<()> {
        let mut event = Object::parse(str::from_utf8(data).ok()?)?;
        let kind: String = event.get("type").unwrap_or_default();
        self.events += u64::from(kind != "ping");
        match kind.as_str() {
            "message_start" => self.message = Some(event.get("message")?),
            "content_block_start" => {
                let (members, message): (Object, _) = (event.get("content_block")?, self.message.as_mut()?);
                if members.json("type") == Some(r#""fallback""#) {
                    message.set("model", members.get::<Object>("to")?.json("model")?);
                }
                if message.json("incomplete_content").is_some_and(|json| json != "null") {
                    message.set("incomplete_content", "[]");
                }
                self.blocks.push(Block { index: event.get("index")?, members, input: Object::default() });
            }
            "content_block_delta" => {
                self.output.add(data);
                let place = self.place_of(&event)?;
                self.blocks[place].apply(event.json("delta")?)?;
            }
            "content_block_stop" if event.get("incomplete") == Some(true) => {
                let block = self.blocks.remove(self.place_of(&event)?);
                self.message.as_mut()?.set("incomplete_content", format!("[{}]", block.into_incomplete()));
            }
            "message_delta" => {
                let message = self.message.as_mut()?;
                let mut usage: Object = message.get("usage").unwrap_or_default();
                usage.update(event.get("usage").unwrap_or_default());
                message.update(event.get("delta").unwrap_or_default());
                event.0.retain(|name, _| !matches!(name.as_str(), "type" | "delta" | "usage"));
                message.update(event);
                message.set("usage", usage.to_string());
                self.has_stop_reason = message.get::<String>("stop_reason").is_some();
            }
            "message_stop" => self.ending = Some(self.complete()?),
            "error" => self.ending = Some(Streamed::Error(event.to_string())),
            _ => {}
        }
        Some(())
    }

    fn place_of(&self, event: &Object) -> Option<usize> {
        let index: u64 = event.get("index")?;
        self.blocks.iter().rposition(|block| block.index == index)
    }
}

impl Block {
    fn apply(&mut self, json: &str) -> Option<()> {
        let mut delta = Object::parse(json)?;
        let kind: String = delta.get("type")?;
        delta.remove("type");
        let mut append = |to: &mut Object, name| to.append(name, &delta.remove(name)?);
        match kind.as_str() {
            "text_delta" => append(&mut self.members, "text")?,
            "thinking_delta" => append(&mut self.members, "thinking")?,
            "input_json_delta" => append(&mut self.input, "partial_json")?,
            "citations_delta" => self.members.push("citations", delta.json("citation")?),
            "signature_delta" | "compaction_delta" => self.members.update(delta),
            _ => self.members.push(UNAPPLIED, json),
        }
        Some(())
    }

    fn into_whole(mut self) -> Object {
        let Some(parts) = self.input.json("partial_json").filter(|&json| json != "\"\"") else {
            return self.members;
        };
        let input = serde_json::from_str::<String>(parts).ok();
        match input.filter(|input| serde_json::from_str::<IgnoredAny>(input).is_ok()) {
            Some(input) => self.members.set("input", input),
            // `max_tokens` cut it off.
            None => {
                self.members
                    .push(UNAPPLIED, &format!(r#"{{"type":"input_json_delta","partial_json":{parts}}}"#));
            }
        }
        self.members
    }

    /// As the API shows a block that it left out of `content`. Empty for a kind that it does not show.
    fn into_incomplete(self) -> String {
        let mut block = self.members;
        let kind: String = block.get("type").unwrap_or_default();
        match kind.as_str() {
            "text" if block.get::<Vec<IgnoredAny>>("citations").is_none_or(|list| list.is_empty()) => {
                block.set("citations", "null");
            }
            "text" => {}
            "thinking" => _ = block.remove("signature"),
            "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                block.remove("input");
                if let Some(id) = block.remove("id") {
                    block.set("tool_use_id", id);
                }
                block.set("partial_json", self.input.json("partial_json").unwrap_or("\"\""));
            }
            _ => return String::new(),
        }
        block.set("type", Value::from(format!("incomplete_{kind}")).to_string());
        block.to_string()
    }
}

#[cfg(test)]
mod tests;
