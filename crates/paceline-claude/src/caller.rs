//! Who calls, and how their client behaves, as its headers show.

use std::time::Duration;

use http::HeaderMap;
use paceline_core::Caller;

use crate::{
    Hasher,
    headers::{seconds, text},
};

/// Node's `fetch` gives up on headers after this long, whatever the SDK states. So does Claude Code, on a
/// call that is not streamed.
const NODE_PATIENCE: Duration = Duration::from_secs(300);
/// The TypeScript SDK rounds its timeout down to whole seconds, so `0` means under one.
const UNDER_A_SECOND: Duration = Duration::from_millis(500);
/// From 60 s on, Claude Code stops retrying and older SDKs fall back to their own short backoff.
const SHORT_RETRY_AFTER: Duration = Duration::from_secs(59);
/// The first version of each SDK that honours any `retry-after`.
const HONOURS_LONG_WAITS: [(&str, (u32, u32)); 2] = [("python", (1, 6)), ("js", (0, 126))];
const PYTHON_CONNECTIONS: u32 = 1000;
/// What the official SDKs allow by default.
pub const SDK_RETRIES: u32 = 2;

/// What the caller may choose for itself, such as a priority, is left at its default.
pub fn read_caller(headers: &HeaderMap, is_fast_mode: bool, hasher: &Hasher) -> Caller {
    let secret = secret(headers);
    let claude_code = headers.contains_key("x-claude-code-session-id");
    let language = text(headers, "x-stainless-lang");
    let honours_long_waits = HONOURS_LONG_WAITS
        .iter()
        .any(|&(sdk, since)| language == Some(sdk) && sdk_version(headers) >= Some(since));
    let retry_count =
        text(headers, "x-stainless-retry-count").and_then(|count| count.parse().ok()).unwrap_or(0);
    Caller {
        key: hasher.digest(secret),
        workspace: text(headers, "anthropic-workspace-id").map(|id| hasher.digest(id.as_bytes())),
        recovers_itself: claude_code,
        // Claude Code drops to standard speed when fast mode is refused, which beats waiting.
        never_waits: claude_code && is_fast_mode,
        subscription: secret.starts_with(b"sk-ant-oat"),
        patience: patience(headers, claude_code),
        retry_count,
        is_last_try: retry_count >= SDK_RETRIES,
        longest_retry_after: (claude_code || !honours_long_waits).then_some(SHORT_RETRY_AFTER),
        connection_pool: (language == Some("python")).then_some(PYTHON_CONNECTIONS),
        ..Caller::default()
    }
}

fn secret(headers: &HeaderMap) -> &[u8] {
    let value = |name| headers.get(name).map_or(&[][..], |value| value.as_bytes().trim_ascii());
    match (value("x-api-key"), value("authorization").split_at_checked(7)) {
        ([], Some((scheme, token))) if scheme.eq_ignore_ascii_case(b"bearer ") => token.trim_ascii(),
        ([], _) => value("authorization"),
        (key, _) => key,
    }
}

fn patience(headers: &HeaderMap, claude_code: bool) -> Option<Duration> {
    let stated = seconds(headers, "x-stainless-read-timeout")
        .or_else(|| seconds(headers, "x-stainless-timeout"))
        .map(|stated| if stated.is_zero() { UNDER_A_SECOND } else { stated });
    let is_node =
        text(headers, "x-stainless-runtime") == Some("node") || text(headers, "user-agent") == Some("node");
    stated.into_iter().chain((is_node || claude_code).then_some(NODE_PATIENCE)).min()
}

fn sdk_version(headers: &HeaderMap) -> Option<(u32, u32)> {
    let mut parts = text(headers, "x-stainless-package-version")?.split('.');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
