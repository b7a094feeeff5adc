//! Reads a Messages request: its model, its estimated size and the digests of its prefixes.

mod blocks;
mod features;
mod history;
mod marking;
mod media;
mod message;
mod prefixes;
mod prompt;
mod text;
mod tools;
mod weights;

use http::HeaderMap;
use paceline_core::{Digest, Request};

pub use self::{
    features::{Feature, Tally},
    history::Histories,
    marking::{Insertions, Layout},
    weights::WEIGHTS,
};
use self::{history::Recognition, prefixes::Transcript, prompt::Walk};
use crate::{Hasher, Models, decode_request, json::Json, models::plain_name};

/// Enough of a system prompt to tell tasks apart. Dates and retrieved text tend to come later.
const KIND_SYSTEM_BYTES: usize = 200;

/// A request as the gateway needs it.
pub struct CallReading {
    pub request: Request,
    /// A digest of what it holds besides its prompt, whether or not it is streamed.
    pub settings: Digest,
    /// The places that could take cache breakpoints, if those were asked for and the body need not be left alone.
    pub layout: Option<Layout>,
}

/// `None` unless the body is a JSON object with a string `model`. Anything else odd still gets an estimate.
pub fn read_request(body: &[u8], headers: &HeaderMap, models: &Models, hasher: &Hasher) -> Option<Request> {
    Some(read_call(body, headers, models, hasher, None, false)?.request)
}

/// Also gives the places that could take cache breakpoints, unless the body must be left alone.
pub fn read_layout(
    body: &[u8],
    headers: &HeaderMap,
    models: &Models,
    hasher: &Hasher,
) -> Option<(Request, Option<Layout>)> {
    read_call(body, headers, models, hasher, None, true).map(|read| (read.request, read.layout))
}

/// It gives the same with `histories` as without, but sooner if most of the messages have been read before.
pub fn read_call(
    body: &[u8],
    headers: &HeaderMap,
    models: &Models,
    hasher: &Hasher,
    histories: Option<&Histories>,
    wants_layout: bool,
) -> Option<CallReading> {
    let body = decode_request(body, headers)?;
    let mut recognition = Recognition::new(histories, &body);
    let json = &Json::parse_with(&body, Some(&mut recognition));
    let name = plain_name(json["model"].as_str()?);
    let (model, profile) = models.look_up(&name, json["speed"].text() == "fast");
    let scratch = &mut Transcript::with_capacity(512);
    let walk = Walk::over(json, &recognition.messages(json, profile, scratch), &name, profile, scratch);
    let request = Request {
        model,
        kind: kind(json, &name, walk.unseen_sources(), hasher),
        prompt: walk.prompt(hasher),
        max_tokens: json["max_tokens"].count(),
        streamed: json["stream"].is_true(),
    };
    let layout = wants_layout
        .then(|| Layout::new(json, headers, walk, recognition.spans(&body), profile.cache_minimum, hasher));
    Some(CallReading { request, settings: settings(json, hasher), layout: layout.flatten() })
}

fn settings(request: &Json, hasher: &Hasher) -> Digest {
    let is_setting = |name: &str| !matches!(name, "messages" | "system" | "tools" | "stream");
    let mut settings: Vec<_> = request.members().iter().filter(|(name, _)| is_setting(name)).collect();
    settings.sort_by_key(|(name, _)| name);
    let mut transcript = Transcript::with_capacity(128);
    for (name, value) in settings {
        transcript.text(name.as_bytes());
        transcript.envelope(value);
    }
    hasher.digest(transcript.bytes())
}

/// What the estimator counts in a request, and the column of [`WEIGHTS`] that prices it.
pub fn tally_request(body: &[u8], models: &Models) -> Option<(Tally, usize)> {
    let request = Json::parse(body);
    let name = plain_name(request["model"].as_str()?);
    let (_, profile) = models.look_up(&name, false);
    let scratch = &mut Transcript::with_capacity(512);
    let messages = Recognition::new(None, body).messages(&request, profile, scratch);
    Some((Walk::over(&request, &messages, &name, profile, scratch).total, features::column(&profile)))
}

/// A digest of what makes calls alike. The conversation, which varies, has no part in it.
fn kind(request: &Json, model: &str, unseen_sources: [bool; 3], hasher: &Hasher) -> Digest {
    let mut likeness = Transcript::with_capacity(512);
    likeness.text(model.as_bytes());
    let system = prompt::system_blocks(request).iter().flat_map(|block| blocks::text_of(block).bytes());
    // Digits are mostly a date or a count.
    let system = system.filter(|byte| !byte.is_ascii_digit());
    likeness.text(&system.take(KIND_SYSTEM_BYTES).collect::<Vec<_>>());
    for tool in request["tools"].items().iter().chain(request["mcp_servers"].items()) {
        likeness.value(&tool["name"]);
    }
    for setting in [&request["thinking"], &request["output_config"]["effort"], &request["max_tokens"]] {
        likeness.envelope(setting);
    }
    likeness.text(&unseen_sources.map(u8::from));
    hasher.digest(likeness.bytes())
}
