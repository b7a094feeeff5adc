//! Keeps keys, passwords and prompts out of what is shown or written.

use std::{collections::HashMap, mem, sync::LazyLock};

use http::HeaderMap;
use regex::Regex;
use serde_json::Value;

const HIDDEN: &str = "[hidden]";
/// So many letters and digits in a row that a message shares with its request are a quotation.
const QUOTATION: usize = 12;
/// A header's value with fewer is a stand-in, and may be an ordinary word.
const SHORTEST_SECRET: usize = 8;
/// One that mixes letters and digits is no word.
const SHORTEST_MIXED_SECRET: usize = 5;
const PUBLIC_HEADERS: [&str; 5] =
    ["accept-encoding", "anthropic-beta", "anthropic-version", "content-type", "user-agent"];
/// These members of a prompt name its parts, as the API's own errors do.
const PUBLIC_MEMBERS: [&str; 5] = ["type", "role", "id", "tool_use_id", "media_type"];

/// Hides whatever looks like a key or a password.
pub fn without_secrets(text: &str) -> String {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?xi) (?<before> :// ) [^\n]* (?<after> @ ) | (?<lead> \bBearer\ | api-key:\ | password= ) [^\s,)]+
            | (?:sk-ant-|\bsk-) [\w-]+";
        Regex::new(pattern).expect("a valid pattern")
    });
    SECRET.replace_all(text, format!("${{before}}${{lead}}{HIDDEN}${{after}}")).into_owned()
}

/// Hides what an error, in JSON or not, quotes of the request that had these headers and this body.
pub fn without_quotes(error: &str, headers: &HeaderMap, body: &[u8]) -> String {
    let mut private = Vec::new();
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    for part in ["system", "messages", "metadata", "mcp_servers"] {
        collect_strings(&request[part], &mut private);
    }
    // A body that is not well-formed text has no parts.
    private.extend(request.is_null().then(|| letters(&String::from_utf8_lossy(body))));
    let secrets = headers.iter().filter(|(name, _)| !PUBLIC_HEADERS.contains(&name.as_str()));
    let secrets = secrets.filter_map(|(_, value)| value.to_str().ok()?.rsplit(' ').next());
    let secrets: Vec<_> = secrets.filter(|value| could_be_secret(value)).collect();
    private.extend(secrets.iter().map(|secret| letters(secret)));
    let clean = |text: &str| {
        let text = secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
        hide_shared(&text, &private)
    };
    let Ok(mut envelope) = serde_json::from_str(error) else { return clean(error) };
    change_strings(&mut envelope, &clean);
    envelope.to_string()
}

pub fn could_be_secret(value: &str) -> bool {
    let is_mixed = value.contains(char::is_alphabetic) && value.contains(char::is_numeric);
    value.len() >= if is_mixed { SHORTEST_MIXED_SECRET } else { SHORTEST_SECRET }
}

/// Without spacing and punctuation, a quotation is the same however it was wrapped.
fn letters(text: &str) -> Vec<char> {
    text.chars().filter(|letter| letter.is_alphanumeric()).collect()
}

/// As it is, and as it reads in an echo of the body: with JSON's escapes, or with those of Python's bytes.
fn spellings(text: &str) -> Vec<Vec<char>> {
    let json = Value::from(text).to_string();
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("u{unit:04x}"),
    };
    let in_ascii: String = json.encode_utf16().map(escape).collect();
    let as_bytes = json.as_bytes().escape_ascii().to_string();
    let mut all = Vec::from([text, &json, &in_ascii, &as_bytes].map(letters));
    all.dedup();
    all
}

fn collect_strings(value: &Value, found: &mut Vec<Vec<char>>) {
    match value {
        Value::String(text) => found.extend(spellings(text)),
        Value::Number(number) => found.push(letters(&number.to_string())),
        Value::Array(items) => items.iter().for_each(|item| collect_strings(item, found)),
        Value::Object(members) => {
            let private = members.iter().filter(|(name, _)| !PUBLIC_MEMBERS.contains(&name.as_str()));
            private.for_each(|(_, member)| collect_strings(member, found));
            // In a tool's input, the names are the user's too.
            found.extend(members.get("input").iter().flat_map(|input| spellings(&input.to_string())));
        }
        _ => {}
    }
}

fn change_strings(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Number(number) if change(&number.to_string()).contains(HIDDEN) => *value = HIDDEN.into(),
        Value::Array(items) => items.iter_mut().for_each(|item| change_strings(item, change)),
        Value::Object(members) => {
            // The error's own name is no quotation, even if the prompt is about errors.
            let is_name = |name: &str, value: &Value| {
                matches!(name, "type" | "error_code")
                    && value
                        .as_str()
                        .is_some_and(|text| text.bytes().all(|it| it.is_ascii_lowercase() || it == b'_'))
            };
            let others = members.iter_mut().filter(|(name, value)| !is_name(name, value));
            others.for_each(|(_, member)| change_strings(member, change));
            *members = mem::take(members).into_iter().map(|(name, member)| (change(&name), member)).collect();
        }
        _ => {}
    }
}

fn hide_shared(text: &str, private: &[Vec<char>]) -> String {
    let (places, own): (Vec<usize>, Vec<char>) =
        text.char_indices().filter(|(_, it)| it.is_alphanumeric()).unzip();
    let mut is_shared: HashMap<&[char], bool> = own.windows(QUOTATION).map(|run| (run, false)).collect();
    if is_shared.is_empty() {
        return text.into();
    }
    for run in private.iter().flat_map(|letters| letters.windows(QUOTATION)) {
        if let Some(shared) = is_shared.get_mut(run) {
            *shared = true;
        }
    }
    let mut shown = String::new();
    let mut hidden_until = None;
    for (index, _) in own.windows(QUOTATION).enumerate().filter(|(_, run)| is_shared[run]) {
        let shown_from = hidden_until.unwrap_or(0);
        if hidden_until.is_none() || places[index] > shown_from {
            shown.extend([&text[shown_from..places[index]], HIDDEN]);
        }
        let last = index + QUOTATION - 1;
        hidden_until = Some(places[last] + own[last].len_utf8());
    }
    shown + &text[hidden_until.unwrap_or(0)..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_quotation_is_hidden_however_it_is_cut_or_spaced_and_the_rest_stays() {
        let body = json!({ "model": "claude-sonnet-5", "messages": [{ "role": "user", "content": "Name the \"rivers\" of Lémuria, please." }] });
        let headers = HeaderMap::from_iter([(
            http::header::AUTHORIZATION,
            "Bearer tok_0123456789abcdef".parse().unwrap(),
        )]);
        for (message, expected) in [
            ("model: claude-sonnet-5", "model: claude-sonnet-5"),
            (r#"Bad: 'Name the \"rivers\" of Lém...' here"#, "Bad: '[hidden]...' here"),
            ("tok_0123456789abcdef and tok_0123456789a…", "[hidden] and [hidden]…"),
        ] {
            let error = json!({ "error": { "type": "api_error", "message": message } }).to_string();
            let clean: Value =
                serde_json::from_str(&without_quotes(&error, &headers, body.to_string().as_bytes())).unwrap();
            assert_eq!(clean["error"], json!({ "type": "api_error", "message": expected }));
        }
    }

    #[test]
    fn an_echo_of_the_body_is_hidden_with_its_escapes_and_its_tools_input() {
        let call =
            json!({ "type": "tool_use", "input": { "card": 4111111111111111_u64, "has_diabetes_type": 2 } });
        let body = json!({ "system": "Имя пациента", "messages": [{ "content": "Name:\nBob\nPIN:\n4821" }, { "content": [call] }] });
        let headers = HeaderMap::from_iter([("x-corp".parse().unwrap(), "pw12345".parse().unwrap())]);
        for echo in [
            r"\u0418\u043c\u044f \u043f",
            r"\xd0\x98\xd0\xbc\xd1\x8f",
            r"Name:\nBob\nPIN:\n4821",
            "4111111111111111",
            "has_diabetes_type",
            "pw12345",
        ] {
            let clean = without_quotes(&format!("Oops: {echo}"), &headers, body.to_string().as_bytes());
            assert_eq!(clean.replace('\\', ""), "Oops: [hidden]", "{echo}");
        }
        let echo = json!({ "errors": { "pw12345": 7 }, "input": call["input"] }).to_string();
        let clean: Value =
            serde_json::from_str(&without_quotes(&echo, &headers, body.to_string().as_bytes())).unwrap();
        assert_eq!(
            clean,
            json!({ "errors": { "[hidden]": 7 }, "input": { "card": "[hidden]", "[hidden]": 2 } })
        );
    }

    #[test]
    fn keys_and_passwords_are_hidden_wherever_they_stand() {
        assert_eq!(without_secrets("redis://me:p@ss@host:1"), "redis://[hidden]@host:1");
        assert_eq!(without_secrets("x=sk-ant-a_b-c, Bearer abc"), "x=[hidden], Bearer [hidden]");
    }
}
