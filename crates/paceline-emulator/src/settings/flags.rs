//! Settings written back as the flags that give them.

use serde_json::{Value, json};

use super::Settings;

pub(super) fn of(settings: &Settings) -> Vec<String> {
    let defaults = json!(Settings::default());
    let own = json!(settings);
    let changed = own.as_object().into_iter().flatten().filter(|(name, value)| defaults[name] != **value);
    changed.flat_map(|(name, value)| flags(name, value)).collect()
}

fn flags(name: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Bool(_) => vec![format!("--{name}")],
        Value::Array(values) => values.iter().flat_map(|value| flags(name, value)).collect(),
        Value::String(text) => vec![format!("--{name}={text}")],
        number => vec![format!("--{name}={number}")],
    }
}
