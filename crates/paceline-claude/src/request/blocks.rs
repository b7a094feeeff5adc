//! Counts the features of one content block or tool definition.

use super::{Feature, Tally, media, prefixes::quick_hash, text, tools};
use crate::{json::Json, models::Profile};

/// First guesses for sources given by URL or file id: a photograph, and a document of a few pages.
const UNSEEN_IMAGE_TOKENS: u32 = 1200;
const UNSEEN_DOCUMENT_TOKENS: u32 = 6000;
/// A signature is the whole thinking, encrypted and in base64. Recorded ones have about this much besides.
const EMPTY_SIGNATURE: usize = 300;

pub(super) struct Meter {
    pub profile: Profile,
    /// What was counted since this was last taken.
    pub tally: Tally,
    pub hidden_tokens: f64,
    pub has_unseen_image: bool,
    pub has_unseen_document: bool,
    pub overcharged: bool,
    /// The hashes of the names of the tools that were referred to, which brings deferred ones into the prompt.
    pub references: Vec<u128>,
}

/// The text of a text block, or of the string that stands for one.
pub(super) fn text_of<'a>(block: &'a Json) -> &'a str {
    block.as_str().unwrap_or_else(|| block["text"].text())
}

impl Meter {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            tally: Tally::default(),
            hidden_tokens: 0.0,
            has_unseen_image: false,
            has_unseen_document: false,
            overcharged: false,
            references: Vec::new(),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.tally += other.tally;
        self.hidden_tokens += other.hidden_tokens;
        self.has_unseen_image |= other.has_unseen_image;
        self.has_unseen_document |= other.has_unseen_document;
        self.overcharged |= other.overcharged;
    }

    pub fn tool(&mut self, tool: &Json) {
        if let Some(built_in) = tools::built_in(tool.kind()) {
            self.tally.add(Feature::ListedToken, built_in.definition);
            self.server_side(built_in.results);
        } else {
            self.tally.add(Feature::Tool, 1);
            for part in ["name", "description", "input_schema", "input_examples"] {
                self.json(&tool[part]);
            }
        }
    }

    pub fn server_side(&mut self, tokens: u32) {
        self.hidden_tokens += f64::from(tokens);
        self.overcharged |= tokens > 0;
    }

    pub fn block(&mut self, block: &Json) {
        match block.kind() {
            // Its citations are not counted as input.
            "text" => self.json(&block["text"]),
            "thinking" | "redacted_thinking" => {
                self.tally.add(Feature::ThinkingBlock, 1);
                self.json(&block["thinking"]);
                let signature = block["signature"].as_str().unwrap_or(block["data"].text());
                let bytes = signature.len().saturating_sub(EMPTY_SIGNATURE) / 4 * 3;
                let unseen = bytes.saturating_sub(block["thinking"].text().len());
                self.tally.add(Feature::SealedThinking, unseen as u32);
            }
            "image" => self.image(&block["source"]),
            "document" | "search_result" => self.document(block),
            "tool_reference" => {
                let name = block["tool_name"].as_str().unwrap_or(block["name"].text());
                self.references.push(quick_hash(name.as_bytes()));
            }
            kind if kind.ends_with("tool_use") => {
                self.tally.add(Feature::ToolUse, 1);
                self.json(&block["name"]);
                for (name, value) in block["input"].members() {
                    self.tally.add(Feature::Argument, 1);
                    text::count(name, &mut self.tally);
                    self.json(value);
                }
                if block["input"].members().is_empty() {
                    self.json(&block["input"]);
                }
            }
            kind => {
                self.tally.add(Feature::ToolResult, kind.ends_with("tool_result").into());
                self.tally.add(Feature::SealedResult, (kind == "web_search_result").into());
                self.tally.add(Feature::Summary, (kind == "compaction").into());
                self.contents(block);
            }
        }
    }

    /// JSON that the model sees as it is.
    pub fn json(&mut self, value: &Json) {
        match value {
            Json::Null => {}
            Json::Text(string) => text::count(string, &mut self.tally),
            Json::Raw(raw) => text::count(raw, &mut self.tally),
            Json::List(items) => {
                self.tally.add(Feature::JsonValue, items.len() as u32);
                items.iter().for_each(|item| self.json(item));
            }
            Json::Object(members) => {
                self.tally.add(Feature::JsonValue, members.len() as u32);
                for (name, value) in members {
                    text::count(name, &mut self.tally);
                    self.json(value);
                }
            }
        }
    }

    /// Whatever a result or an unknown block holds, less what is opaque or only bookkeeping.
    fn contents(&mut self, block: &Json) {
        match block {
            Json::List(items) => items.iter().for_each(|item| self.block(item)),
            Json::Object(members) => {
                let is_binary =
                    block.kind() != "text" && !block["media_type"].is_null() || block.kind() == "base64";
                for (name, value) in members {
                    let is_unseen =
                        matches!(&**name, "type" | "id" | "cache_control" | "is_error" | "signature")
                            || name.starts_with("encrypted_")
                            || name.ends_with("_id")
                            || name == "data" && (is_binary || is_base64(value.text()));
                    if !is_unseen {
                        self.block(value);
                    }
                }
            }
            scalar => self.json(scalar),
        }
    }

    fn image(&mut self, source: &Json) {
        self.overcharged = true;
        match source["data"].as_str() {
            Some(data) => self.tally.add(Feature::ImagePatch, media::image_patches(data, &self.profile)),
            None => {
                self.has_unseen_image = true;
                self.hidden_tokens += f64::from(UNSEEN_IMAGE_TOKENS);
            }
        }
    }

    fn document(&mut self, document: &Json) {
        self.tally.add(Feature::Document, 1);
        let source = &document["source"];
        for part in [&document["title"], &document["context"], &document["content"], &source["content"]] {
            self.block(part);
        }
        match source.kind() {
            "text" => self.json(&source["data"]),
            "base64" => {
                self.overcharged = true;
                self.tally.add(Feature::PdfPage, media::pdf_pages(source["data"].text()));
            }
            "url" | "file" => {
                self.has_unseen_document = true;
                self.server_side(UNSEEN_DOCUMENT_TOKENS);
            }
            _ => self.block(source),
        }
    }
}

/// Text has a space or a comma sooner than this.
fn is_base64(data: &str) -> bool {
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    data.as_bytes().get(..64).is_some_and(|head| head.iter().all(is_digit))
}
