//! Settings written back as the flags that give them.

use serde_json::{Value, json};

use super::Settings;

impl Settings {
    /// One `--flag` or `--flag=value` for each setting that differs from its default.
    pub fn to_flags(&self) -> Vec<String> {
        let defaults = json!(Self::default());
        let own = json!(self);
        let changed = own.as_object().into_iter().flatten().filter(|(name, value)| defaults[name] != **value);
        changed.flat_map(|(name, value)| flags(name, value)).collect()
    }
}

fn flags(name: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Bool(_) => vec![format!("--{name}")],
        Value::Array(values) => values.iter().flat_map(|value| flags(name, value)).collect(),
        Value::String(text) => vec![format!("--{name}={text}")],
        number => vec![format!("--{name}={number}")],
    }
}
