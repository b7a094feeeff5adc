//! OpenTelemetry's own JSON, in which a line holds many spans, and only some of those are calls.

use std::collections::HashSet;

use serde_json::{Map, Value};

/// A line that has this member is an export of spans.
pub(super) const ROOT: &str = "resourceSpans";
/// An agent's or a workflow's span may add up the usage of the calls within it.
const OPERATIONS: [&str; 3] = ["chat", "text_completion", "generate_content"];

struct Span {
    line: u64,
    id: Value,
    fields: Map<String, Value>,
}

#[derive(Default)]
pub(super) struct Spans {
    calls: Vec<Span>,
    parents: HashSet<Value>,
}

impl Spans {
    pub fn add(&mut self, line: u64, export: &Map<String, Value>) {
        let scopes = items(&export[ROOT]).flat_map(|resource| items(&resource["scopeSpans"]));
        for span in scopes.flat_map(|scope| items(&scope["spans"])) {
            let mut fields: Map<_, _> = items(&span["attributes"]).filter_map(attribute).collect();
            if is_call(&fields) {
                fields.insert("timestamp".into(), span["startTimeUnixNano"].clone());
                self.parents.extend(span.get("parentSpanId").cloned());
                self.calls.push(Span { line, id: span["spanId"].clone(), fields });
            }
        }
    }

    /// With the numbers of their lines. A call that both its client and a gateway traced counts once.
    pub fn into_calls(self) -> impl Iterator<Item = (u64, Map<String, Value>)> {
        let innermost = self.calls.into_iter().filter(move |span| !self.parents.contains(&span.id));
        innermost.map(|span| (span.line, span.fields))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Its value stands in an object, under the name of its type.
fn attribute(attribute: &Value) -> Option<(String, Value)> {
    let name = attribute["key"].as_str().filter(|name| name.starts_with("gen_ai."))?;
    Some((name.into(), attribute["value"].as_object()?.values().next()?.clone()))
}

fn is_call(fields: &Map<String, Value>) -> bool {
    let operation = fields.get("gen_ai.operation.name").and_then(Value::as_str);
    operation.is_none_or(|name| OPERATIONS.contains(&name))
        && fields.keys().any(|name| name.starts_with("gen_ai.usage."))
}
