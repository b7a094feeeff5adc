//! Turns a request's tools, system prompt and messages into the blocks that the limiter prices and caches.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::request::{Request, ToolChoice};
use crate::{
    call::{Block, Ttl},
    hash,
    tokenizer::count_tokens,
};

// The preamble is Claude Sonnet 5's and the image limits are those of recent models, as the vendor
// documents them. The other figures are round numbers near what recorded traffic shows.
const TOOL_PREAMBLE: u64 = 354;
const FORCED_TOOL_PREAMBLE: u64 = 474;
const BUILT_IN_TOOL: u64 = 700;
const TOOL_BLOCK: u64 = 20;
const TURN: u64 = 5;
const IMAGE_PATCH_PIXELS: f64 = 28.0;
const IMAGE_LONGEST_EDGE: f64 = 2_576.0;
const IMAGE_MOST_TOKENS: f64 = 4_784.0;
const UNSEEN_IMAGE: u64 = 1_300;
const PDF_PAGE: u64 = 2_300;
const MOST_BREAKPOINTS: usize = 4;

pub(super) fn blocks(request: &Request) -> Result<Vec<Block>, String> {
    let mut blocks = Vec::new();
    for tool in request.tools.iter().filter(|tool| tool["defer_loading"] != true) {
        let definition = without_breakpoint(tool);
        let built_in = if tool["input_schema"].is_null() { BUILT_IN_TOOL } else { 0 };
        let tokens = count_tokens(&definition) + built_in;
        blocks.push(Block { hash: hash::of_text(&definition), tokens, breakpoint: breakpoint(tool) });
    }
    if let Some(first_tool) = blocks.first_mut() {
        let forced = matches!(request.tool_choice, ToolChoice::Any | ToolChoice::Tool { .. });
        first_tool.tokens += if forced { FORCED_TOOL_PREAMBLE } else { TOOL_PREAMBLE };
    }
    push_content(&mut blocks, &request.system, 0);

    // Changing either setting voids the cached messages, but not the tools or the system prompt.
    let settings = hash::of_text(&format!("{:?}{}", request.tool_choice, request.thinking));
    for (index, message) in request.messages.iter().enumerate() {
        let first = blocks.len();
        push_content(&mut blocks, &message.content, hash::chain(settings, message.role as u64));
        let missing = || format!("messages.{index}.content: must be a string or a non-empty list of blocks");
        blocks.get_mut(first).ok_or_else(missing)?.tokens += TURN;
    }

    check_breakpoints(request)?;
    if let Some(last) = blocks.last_mut() {
        last.breakpoint = last.breakpoint.or(ttl(&request.cache_control));
    }
    Ok(blocks)
}

fn check_breakpoints(request: &Request) -> Result<(), String> {
    let content = request.messages.iter().flat_map(|message| parts(&message.content));
    let blocks: Vec<_> = request.tools.iter().chain(parts(&request.system)).chain(content).collect();
    let within = blocks.iter().flat_map(|&block| parts(&block["content"]).iter().chain([block]));
    let mut lifetimes = Vec::new();
    for (block, lifetime) in within.filter_map(|block| Some((block, breakpoint(block)?))) {
        if matches!(block["type"].as_str(), Some("thinking" | "redacted_thinking"))
            || text_of(block) == Some("")
        {
            return Err("cache_control cannot be set on a thinking block or an empty text block.".into());
        }
        lifetimes.push(lifetime);
    }
    match (ttl(&request.cache_control), blocks.last().copied().and_then(breakpoint)) {
        (Some(automatic), Some(last)) if automatic != last => {
            return Err("The ttl of the top-level cache_control differs from that of the last block.".into());
        }
        (automatic, None) => lifetimes.extend(automatic),
        _ => {}
    }
    if lifetimes.windows(2).any(|pair| pair == [Ttl::FiveMinutes, Ttl::OneHour]) {
        return Err("A cache_control block with ttl='1h' must not come after one with ttl='5m'.".into());
    }
    match lifetimes.len() {
        ..=MOST_BREAKPOINTS => Ok(()),
        found => Err(format!(
            "A maximum of {MOST_BREAKPOINTS} blocks with cache_control may be provided. Found {found}."
        )),
    }
}

fn push_content(blocks: &mut Vec<Block>, content: &Value, salt: u64) {
    let mut open_run = None;
    for part in parts(content) {
        let identity = text_of(part).map_or_else(|| hash::of_text(&without_breakpoint(part)), hash::of_text);
        let block =
            Block { hash: hash::chain(salt, identity), tokens: tokens(part), breakpoint: breakpoint(part) };
        // A run of tool calls, or of their results, is one position in the cache's look-back.
        let run = part["type"].as_str().filter(|kind| matches!(*kind, "tool_use" | "tool_result"));
        match blocks.last_mut().filter(|_| run.is_some() && run == open_run) {
            Some(last) => {
                *last = Block {
                    hash: hash::chain(last.hash, block.hash),
                    tokens: last.tokens + block.tokens,
                    ..block
                }
            }
            None => blocks.push(block),
        }
        open_run = run.filter(|_| block.breakpoint.is_none());
    }
}

/// Content is a list of blocks, or a string that stands for one text block.
pub(super) fn parts(content: &Value) -> &[Value] {
    match content {
        Value::Array(parts) => parts,
        Value::String(_) => std::slice::from_ref(content),
        _ => &[],
    }
}

fn text_of(part: &Value) -> Option<&str> {
    part.as_str().or(part["text"].as_str())
}

fn tokens(part: &Value) -> u64 {
    let within = |content: &Value| parts(content).iter().map(tokens).sum::<u64>();
    let source = &part["source"];
    let decoded = || BASE64_STANDARD.decode(source["data"].as_str()?).ok();
    match (part["type"].as_str().unwrap_or_default(), source["type"].as_str()) {
        ("image", _) => decoded().and_then(|bytes| image_tokens(&bytes)).unwrap_or(UNSEEN_IMAGE),
        ("document", Some("text" | "content")) => within(&source["data"]) + within(&source["content"]),
        ("document", _) => PDF_PAGE * decoded().map_or(0, |bytes| pdf_pages(&bytes)).max(1),
        ("tool_use" | "server_tool_use", _) => TOOL_BLOCK + count_tokens(&part["input"].to_string()),
        ("tool_result", _) => TOOL_BLOCK + within(&part["content"]),
        // Only readable fields count: signatures and encrypted results are base64.
        _ => text_of(part).map_or(0, count_tokens) + within(&part["thinking"]) + within(&part["content"]),
    }
}

fn image_tokens(bytes: &[u8]) -> Option<u64> {
    let size = imagesize::blob_size(bytes).ok()?;
    let width = size.width as f64;
    let height = size.height as f64;
    let scale = (IMAGE_LONGEST_EDGE / width.max(height)).min(1.0);
    let patches = |pixels: f64| (pixels * scale / IMAGE_PATCH_PIXELS).ceil();
    Some((patches(width) * patches(height)).min(IMAGE_MOST_TOKENS) as u64)
}

/// Sees only page objects that are not compressed.
fn pdf_pages(bytes: &[u8]) -> u64 {
    bytes.windows(6).filter(|name| name.starts_with(b"/Page") && !name[5].is_ascii_alphabetic()).count()
        as u64
}

fn breakpoint(part: &Value) -> Option<Ttl> {
    ttl(&part["cache_control"])
}

fn ttl(cache_control: &Value) -> Option<Ttl> {
    cache_control
        .is_object()
        .then(|| if cache_control["ttl"] == "1h" { Ttl::OneHour } else { Ttl::FiveMinutes })
}

/// A block is the same block when its breakpoint has moved on.
fn without_breakpoint(part: &Value) -> String {
    let mut part = part.clone();
    if let Some(fields) = part.as_object_mut() {
        fields.retain(|name, _| name != "cache_control");
    }
    part.to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn blocks_of(content: Value, mut body: Value) -> Result<Vec<Block>, String> {
        body["model"] = json!("claude-sonnet-5");
        body["messages"] = json!([{ "role": "user", "content": content }]);
        blocks(&serde_json::from_value(body).unwrap())
    }

    fn inline(kind: &str, bytes: &[u8]) -> Value {
        json!({ "type": kind, "source": { "type": "base64", "data": BASE64_STANDARD.encode(bytes) } })
    }

    #[test]
    fn images_cost_by_pixels_whatever_their_bytes() {
        for (width, height, expected) in
            [(1_000u32, 1_000u32, 1_296), (1_920, 1_080, 2_691), (8_000, 8_000, 4_784)]
        {
            let header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR".as_slice();
            let png = [header, &width.to_be_bytes(), &height.to_be_bytes(), &[7; 50_000]].concat();
            assert_eq!(tokens(&inline("image", &png)), expected);
        }
        assert_eq!(tokens(&inline("image", &[7; 50_000])), UNSEEN_IMAGE);
    }

    #[test]
    fn pdfs_cost_by_page_and_signatures_nothing() {
        let pdf = b"%PDF <</Type /Pages>> <</Type /Page>> <</Type/Page/Parent 1 0 R>>";
        assert_eq!(tokens(&inline("document", pdf)), 2 * PDF_PAGE);
        assert_eq!(
            tokens(&json!({ "type": "thinking", "thinking": "so", "signature": "QUJD".repeat(999) })),
            1
        );
    }

    #[test]
    fn forcing_a_tool_lengthens_the_preamble_and_voids_only_the_messages() {
        let with = |choice| {
            let tools = json!([{ "name": "look", "input_schema": {} }]);
            blocks_of(json!("hi"), json!({ "tools": tools, "tool_choice": { "type": choice } })).unwrap()
        };
        let (auto, any) = (with("auto"), with("any"));
        assert!(auto[0].tokens > TOOL_PREAMBLE);
        assert_eq!(any[0].tokens - auto[0].tokens, FORCED_TOOL_PREAMBLE - TOOL_PREAMBLE);
        assert_eq!(auto[0].hash, any[0].hash);
        assert_ne!(auto[1].hash, any[1].hash);
    }

    #[test]
    fn automatic_caching_equals_a_breakpoint_on_the_last_block() {
        let mark = json!({ "type": "ephemeral", "ttl": "1h" });
        let automatic = blocks_of(json!("hi"), json!({ "cache_control": mark })).unwrap();
        let explicit = blocks_of(json!([{ "type": "text", "text": "hi", "cache_control": mark }]), json!({}));
        assert_eq!(automatic[0].breakpoint, Some(Ttl::OneHour));
        assert_eq!(Ok(automatic), explicit);
    }

    #[test]
    fn a_run_of_tool_results_is_one_position() {
        let results = vec![json!({ "type": "tool_result", "content": "ok" }); 30];
        let blocks = blocks_of(json!(results), json!({})).unwrap();
        assert_eq!(
            blocks.iter().map(|block| block.tokens).collect::<Vec<_>>(),
            [TURN + 30 * (TOOL_BLOCK + 1)]
        );
    }

    #[test]
    fn breakpoints_out_of_order_or_on_the_wrong_kind_of_block_are_errors() {
        let marked = |kind, text, ttl| json!({ "type": kind, "text": text, "cache_control": { "ttl": ttl } });
        let (short, long) = (marked("text", "a", "5m"), marked("text", "a", "1h"));
        assert!(blocks_of(json!([long, short]), json!({})).is_ok());
        for content in
            [json!([short, long]), json!([marked("text", "", "5m")]), json!([marked("thinking", "a", "5m")])]
        {
            assert!(blocks_of(content, json!({})).is_err());
        }
        assert!(blocks_of(json!([long]), json!({ "cache_control": {} })).is_err());
    }

    #[test]
    fn a_fifth_breakpoint_is_an_error() {
        let marked = json!({ "type": "text", "text": "hi", "cache_control": { "type": "ephemeral" } });
        assert!(blocks_of(json!(vec![&marked; 4]), json!({})).is_ok());
        assert!(blocks_of(json!(vec![&marked; 5]), json!({})).unwrap_err().contains("Found 5"));
    }
}
