//! Marks a body at random, and checks the result the simple way.

use fastrand::Rng;
use http::HeaderMap;
use paceline_claude::{Hasher, Models, read_layout, read_request};
use paceline_core::{LONG_LIFETIME, Marker, SHORT_LIFETIME};
use serde_json::{Value, json};

/// Gives the number of markers that were added.
pub fn mark_and_check(body: &str, models: &Models, random: &mut Rng) -> usize {
    let (headers, hasher) = (HeaderMap::new(), Hasher::new([0; 32]));
    let Some((_, Some(layout))) = read_layout(body.as_bytes(), &headers, models, &hasher) else {
        return 0;
    };
    let lifetimes = [None, Some(SHORT_LIFETIME), Some(LONG_LIFETIME)];
    let wanted = layout
        .outline
        .0
        .iter()
        .filter_map(|place| Some(Marker { number: place.number, lifetime: random.choice(lifetimes)?? }));
    let markers = layout.outline.fit(&wanted.collect::<Vec<_>>());
    let Some((insertions, prefixes)) = layout.mark(body.as_bytes(), &markers, &hasher) else { return 0 };
    let marked = String::from_utf8(insertions.apply(body.as_bytes())).unwrap();
    assert_eq!(read_request(marked.as_bytes(), &headers, models, &hasher).unwrap().prompt.prefixes, prefixes);
    let mut rest = marked.bytes();
    assert!(body.bytes().all(|byte| rest.any(|other| other == byte)), "a byte has changed: {marked}");

    let [mut before, mut after]: [Value; 2] = [body, &marked].map(|text| serde_json::from_str(text).unwrap());
    assert!(obeys_rules(&mut after) || !obeys_rules(&mut before), "{marked}");
    let mut added = 0;
    for (old, new) in blocks(&mut before).into_iter().zip(blocks(&mut after)) {
        if old.get("cache_control").is_none() {
            added += usize::from(new.as_object_mut().and_then(|new| new.remove("cache_control")).is_some());
        }
    }
    assert_eq!((after, added), (before, markers.len()));
    added
}

/// In the order of the prompt. Each string becomes the text block that it stands for.
fn blocks(request: &mut Value) -> Vec<&mut Value> {
    let [mut tools, mut system, mut messages] = [None, None, None];
    for (name, value) in request.as_object_mut().unwrap() {
        match &**name {
            "tools" => tools = Some(value),
            "system" => system = Some(value),
            "messages" => messages = Some(value),
            _ => {}
        }
    }
    let contents = messages
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(|message| message.get_mut("content"));
    let mut all = Vec::new();
    for list in tools.into_iter().chain(system).chain(contents) {
        if list.is_string() {
            *list = json!([{ "type": "text", "text": list.take() }]);
        }
        all.extend(list.as_array_mut().into_iter().flatten());
    }
    all
}

fn obeys_rules(request: &mut Value) -> bool {
    let automatic = request["cache_control"].clone();
    let mut marks = Vec::new();
    for block in blocks(request) {
        for part in block
            .get("content")
            .and_then(Value::as_array)
            .cloned()
            .into_iter()
            .flatten()
            .chain([block.clone()])
        {
            let is_unfit =
                part["type"].as_str().is_some_and(|kind| kind.ends_with("thinking")) || part["text"] == "";
            if part["cache_control"].is_object() && (is_unfit || part["defer_loading"] == true) {
                return false;
            }
            marks.push(part["cache_control"].clone());
        }
    }
    let is_long: Vec<_> = marks
        .iter()
        .chain([&automatic])
        .filter(|mark| mark.is_object())
        .map(|mark| mark["ttl"] == "1h")
        .collect();
    is_long.len() <= 4 && is_long.is_sorted_by(|earlier, later| earlier >= later)
}
