//! A JSON object whose members keep their order and their exact text.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

/// Names, and the JSON of their values.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "IndexMap<String, Box<RawValue>>")]
pub struct Object(pub IndexMap<String, String>);

impl From<IndexMap<String, Box<RawValue>>> for Object {
    fn from(members: IndexMap<String, Box<RawValue>>) -> Self {
        Self(members.into_iter().map(|(name, json)| (name, json.get().into())).collect())
    }
}

impl Object {
    pub fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    pub fn json(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.json(name)?).ok()
    }

    pub fn set(&mut self, name: &str, json: impl Into<String>) {
        *self.slot(name) = json.into();
    }

    pub fn remove(&mut self, name: &str) -> Option<String> {
        self.0.shift_remove(name)
    }

    /// A null says that there is no news, so it replaces nothing.
    pub fn update(&mut self, newer: Self) {
        for (name, json) in newer.0 {
            let slot = self.slot(&name);
            if json != "null" {
                *slot = json;
            }
        }
    }

    /// Adds to a string, undecoded, so that an escaped pair may be split between two parts.
    pub fn append(&mut self, name: &str, string: &str) -> Option<()> {
        let rest = string.strip_prefix('"')?;
        let slot = self.slot(name);
        if !slot.starts_with('"') {
            *slot = "\"\"".into();
        }
        slot.pop();
        *slot += rest;
        Some(())
    }

    /// Adds to a list.
    pub fn push(&mut self, name: &str, json: &str) {
        let slot = self.slot(name);
        let items = slot.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if items.is_some_and(|items| !items.trim_start().is_empty()) {
            slot.pop();
            slot.push(',');
        } else {
            *slot = "[".into();
        }
        slot.extend([json, "]"]);
    }

    fn slot(&mut self, name: &str) -> &mut String {
        self.0.entry(name.into()).or_insert_with(|| "null".into())
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (index, (name, json)) in self.0.iter().enumerate() {
            write!(f, "{}{}:{json}", if index == 0 { "" } else { "," }, Value::from(name.as_str()))?;
        }
        f.write_str("}")
    }
}
