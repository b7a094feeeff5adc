//! Other tools keep a call's counts in objects within its record.

use serde_json::{Map, Value};

/// Members that lead to counts, by the end of their names. Prompts and replies are not searched.
const CONTAINERS: [&str; 7] =
    ["usage", "usageobject", "details", "message", "metadata", "attributes", "cachecreation"];
/// A tool's `input` is text, and its `usage.input` the count.
const COUNTS: &str = "usage";

/// Without case or punctuation.
pub(super) fn plain(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "")
}

/// Names and values. Of those with one name, the first is the best.
pub(super) fn flatten(record: Map<String, Value>) -> Vec<(String, Option<String>)> {
    let mut counts = Vec::new();
    let mut own = Vec::new();
    let mut others = Vec::new();
    for (name, value) in record {
        let inner = if plain(&name).starts_with(COUNTS) { &mut counts } else { &mut others };
        match value {
            Value::Object(object) if is_container(&name) => inner.extend(flatten(object)),
            // A table's cell, or a database's export, holds an object as text.
            Value::String(text) if text.starts_with('{') && is_container(&name) => {
                inner.extend(flatten(serde_json::from_str(&text).unwrap_or_default()));
            }
            Value::Null => own.push((name, None)),
            Value::String(text) => own.push((name, Some(text))),
            other => own.push((name, Some(other.to_string()))),
        }
    }
    [counts, own, others].concat()
}

pub(super) fn is_container(name: &str) -> bool {
    let key = plain(name);
    !key.contains("cost") && CONTAINERS.iter().any(|end| key.ends_with(end))
}
