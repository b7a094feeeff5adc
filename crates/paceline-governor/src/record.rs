//! Adds to an attempt's record what only the HTTP exchange shows.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, HeaderValue, StatusCode};
use paceline_claude::Share;
use paceline_core::{Attempt, Details, Fate, Record};
use serde::Serializer;

const LONGEST_TEXT: usize = 1_000;
/// Ids, figures, times and single words are shorter.
const LONGEST_VALUE: usize = 64;
const MOST_HEADERS: usize = 64;

/// Called for every attempt, on the path of the call, so it must not block.
pub type Recorder = Arc<dyn Fn(Record) + Send + Sync>;

pub(crate) fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned()
}

pub(crate) fn read_reply(details: &mut Details, status: StatusCode, headers: &HeaderMap) {
    let text = |name| headers.get(name).and_then(storable).map(str::to_owned);
    details.status = Some(status.as_u16());
    details.organization_id = text("anthropic-organization-id");
    details.workspace_id = text("anthropic-workspace-id");
    // Another gateway's error may name the request by its key.
    details.request_id = text("request-id").filter(|id| status.is_success() || id.starts_with("req_"));
    details.limit_headers = limit_headers(headers);
}

/// Anything else may quote the key or the prompt.
fn storable(value: &HeaderValue) -> Option<&str> {
    let text = value.to_str().ok().filter(|text| text.len() <= LONGEST_VALUE)?;
    let is_word =
        text.bytes().all(|byte| byte != b' ') && text.as_bytes().array_windows().all(|run| run != b"sk-");
    (is_word || httpdate::parse_http_date(text).is_ok()).then_some(text)
}

fn limit_headers(headers: &HeaderMap) -> Option<String> {
    const OTHERS: [&str; 4] = ["anthropic-fast-", "anthropic-priority-", "retry-after", "x-should-retry"];
    let about_limits = headers.iter().filter_map(|(name, value)| {
        let name = name.as_str();
        let is_other = || OTHERS.iter().any(|start| name.starts_with(start));
        let name = name.strip_prefix("anthropic-ratelimit-").or_else(|| is_other().then_some(name))?;
        Some((name, storable(value)?))
    });
    let mut json = Vec::with_capacity(512);
    serde_json::Serializer::new(&mut json).collect_map(about_limits.take(MOST_HEADERS)).ok()?;
    String::from_utf8(json).ok()
}

/// Leaves what the next attempt has in common with this one.
pub(crate) fn take(details: &mut Details) -> Details {
    let next = Details { model: details.model.clone(), tenant: details.tenant.clone(), ..Details::default() };
    std::mem::replace(details, next)
}

/// What an attempt used of another pool. It was not sent there, so its number is 0.
pub(crate) fn split_off(record: &mut Record, Share { model, tokens, cost }: Share) -> Record {
    if let Some((whole, part)) = record.details.cost_usd.as_mut().zip(cost) {
        *whole = (*whole - part).max(0.0);
    }
    let attempt = Attempt {
        pool: model.pool,
        number: 0,
        fate: Fate::Finished,
        tokens: Some(tokens),
        queued: Duration::ZERO,
        first_token: None,
        waited_for: None,
        estimated_input: 0,
        estimated_output: 0,
        repeated_tokens: 0,
        cache_miss: None,
        readings: Default::default(),
        outside: Default::default(),
        ..record.attempt.clone()
    };
    let details = Details {
        model: model.name,
        limit_headers: None,
        cost_usd: cost,
        auto_cache: None,
        auto_cache_saved_usd: None,
        ..record.details.clone()
    };
    Record { attempt, details, ..*record }
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_errors_request_id_is_kept_only_if_it_is_the_apis() {
        for (id, is_kept) in [("req_011CQ", true), ("corp-key-0123456789", false)] {
            let headers = HeaderMap::from_iter([("request-id".parse().unwrap(), id.parse().unwrap())]);
            let mut details = Details::default();
            read_reply(&mut details, StatusCode::BAD_GATEWAY, &headers);
            assert_eq!(details.request_id.is_some(), is_kept, "{id}");
        }
    }
}
