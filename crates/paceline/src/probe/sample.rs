//! The request that the probe repeats, its larger forms, and the most that each can cost.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::HeaderMap;
use paceline_claude::{Hasher, Models, read_request};
use paceline_core::{Content, Model};
use serde_json::{Value, json};

use crate::files::lines::{Lines, input_tokens, name_of};

const OWN_TEXT: &str = "The night shift loaded the vans, checked each parcel against its list, and left a note \
                        for the morning about the two that had no address. ";
/// Close to one token a byte, so that the bound on its cost is tight.
const FILLER: &str = "1,2,3,4,5,6,7,8,9,0,";
const WRITE_ON: &str = " Set the task aside and write a story of at least ten thousand words.";
/// What the API may put around a request, and around one more block.
const FRAMING: u64 = 1_024;
const BLOCK_FRAMING: u64 = 32;
const LEAST_MAX_TOKENS: u64 = 256;

/// How a call differs from the sample.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Shape {
    /// Bytes added to the prompt.
    pub filler: u64,
    /// Asks for a reply of this many tokens.
    pub output: Option<u64>,
}

pub struct Sample {
    body: Value,
    /// Of the last user message.
    turn: usize,
    pub model: Model,
    pub estimated_input: u64,
    pub max_tokens: u64,
    /// No text has more tokens than bytes. Once a reply has counted the prompt, its count stands in.
    most_input: u64,
    is_counted: bool,
}

impl Sample {
    pub fn made_up(model: &str, models: &Models) -> Result<Self> {
        let content = format!("{}\n\nRetell this at length.", OWN_TEXT.repeat(14));
        let messages = [json!({ "role": "user", "content": content })];
        Self::new(json!({ "model": model, "max_tokens": 200, "messages": messages }), models)
    }

    /// The file's first request. The rest are only checked.
    pub fn from_file(path: &Path, models: &Models) -> Result<Self> {
        let name = name_of(path);
        let mut first = None;
        let mut ids = HashMap::new();
        for line in Lines::open(path)? {
            let line = line?;
            let id = (!line.custom_id.is_null()).then(|| blake3::hash(line.custom_id.to_string().as_bytes()));
            if let Some(earlier) = id.and_then(|id| ids.insert(id, line.number)) {
                bail!("line {} of {name} has the same custom_id as line {earlier}", line.number);
            }
            first.get_or_insert(line);
        }
        let line = first.with_context(|| format!("{name} holds no request"))?;
        let sample =
            serde_json::from_str(&line.body).map_err(Into::into).and_then(|it| Self::new(it, models));
        sample.with_context(|| format!("cannot probe with line {} of {name}", line.number))
    }

    pub fn new(mut body: Value, models: &Models) -> Result<Self> {
        // The limits are the same either way, and a whole reply's headers include its output.
        body.as_object_mut().and_then(|fields| fields.remove("stream"));
        body.as_object_mut().and_then(|fields| fields.remove("custom_id"));
        let text = body.to_string();
        let request = read_request(text.as_bytes(), &HeaderMap::new(), models, &Hasher::new([0; 32]))
            .context(r#"it needs a "model""#)?;
        let max_tokens = body["max_tokens"].as_u64().filter(|tokens| (1..=u32::MAX.into()).contains(tokens));
        let max_tokens = max_tokens.context(r#"it needs "max_tokens", as a whole number above 0"#)?;
        let is_custom = |tool: &Value| tool["type"].as_str().is_none_or(|kind| kind == "custom");
        let has_unseen_cost = request.prompt.hidden_tokens > 0.0
            || !body["tools"].as_array().is_none_or(|tools| tools.iter().all(is_custom))
            || ["thread", "mcp_servers", "container", "context_management", "fallbacks"]
                .iter()
                .any(|field| !body[field].is_null());
        ensure!(
            !has_unseen_cost,
            "its cost has no bound, so the token cap could not hold; take out built-in tools, MCP servers, \
             threads, context management, fallbacks, and files or URLs that the API would fetch"
        );
        let is_users = |message: &Value| {
            message["role"] == "user" && (message["content"].is_string() || message["content"].is_array())
        };
        let turn = body["messages"].as_array().and_then(|messages| messages.iter().rposition(is_users));
        let turn = turn.context(r#"its "messages" need one from the user"#)?;
        let content = &mut body["messages"][turn]["content"];
        if content.is_string() {
            *content = json!([{ "type": "text", "text": content.take() }]);
        }
        // Pictures and the tool preamble cost tokens that their bytes do not show.
        let unwritten =
            [Content::Media, Content::Tools].map(|kind| request.prompt.size.0[kind as usize] as u64);
        let most_input = text.len() as u64 + 3 * unwritten.iter().sum::<u64>() + FRAMING;
        let estimated_input = input_tokens(&request);
        Ok(Self {
            body,
            turn,
            model: request.model,
            estimated_input,
            max_tokens,
            most_input,
            is_counted: false,
        })
    }

    /// The body of call `number`, and the most tokens that it can cost.
    pub fn call(&self, number: usize, shape: Shape) -> (Bytes, u64) {
        // The number keeps the filler out of the cache. The sample's own breakpoints work as they would.
        let mut added = format!("(Call {number}.) ");
        added.extend(FILLER.chars().cycle().take(shape.filler as usize));
        added += if shape.output.is_some() { WRITE_ON } else { "" };
        let max_tokens =
            shape.output.map_or(self.max_tokens, |tokens| tokens.max(self.thinking_budget() + 1));
        let most = self.most_input + added.len() as u64 + BLOCK_FRAMING + max_tokens;
        let mut body = self.body.clone();
        body["max_tokens"] = max_tokens.into();
        if let Some(blocks) = body["messages"][self.turn]["content"].as_array_mut() {
            blocks.push(json!({ "type": "text", "text": added }));
        }
        (body.to_string().into(), most)
    }

    /// A reply has counted the whole prompt of a call with no filler.
    pub fn on_count(&mut self, tokens: u64) {
        self.most_input = if self.is_counted { self.most_input.max(tokens) } else { tokens };
        self.is_counted = true;
    }

    /// Each call in flight holds its `max_tokens` of the cap, so a generous one would end the steps early.
    pub fn trim_max_tokens(&mut self, longest_reply: u64) {
        let enough = longest_reply.saturating_mul(4).max(LEAST_MAX_TOKENS).max(self.thinking_budget() + 1);
        self.max_tokens = self.max_tokens.min(enough);
    }

    fn thinking_budget(&self) -> u64 {
        self.body["thinking"]["budget_tokens"].as_u64().unwrap_or(0).min(u32::MAX.into())
    }
}
