//! A line of results, as Message Batches give it and as `batch` writes it.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

#[derive(Deserialize)]
pub struct ResultLine<'a> {
    #[serde(borrow)]
    pub custom_id: Cow<'a, str>,
    #[serde(borrow)]
    pub result: Outcome<'a>,
}

#[derive(Deserialize)]
pub struct Outcome<'a> {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(borrow)]
    pub message: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

impl Outcome<'_> {
    pub fn is_success(&self) -> bool {
        self.kind == "succeeded"
    }

    pub fn error(&self) -> Value {
        self.error.and_then(|error| serde_json::from_str(error.get()).ok()).unwrap_or_default()
    }
}
