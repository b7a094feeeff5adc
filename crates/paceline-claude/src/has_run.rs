//! Errors that usually come before a call runs, but can come after it. Sending such a call again could pay twice.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use memchr::memmem;
use paceline_core::{Cause, Refusal};

use crate::{encoding::decode, headers, read_refusal, refusal::MAX_ERROR_BYTES};

/// A call that is not going to run is told so sooner than this.
const PROMPT_ANSWER: Duration = Duration::from_secs(10);
/// What a 503 says of a call that reached no model.
const NEVER_BEGUN: [&str; 4] =
    ["connection failure", "connection timeout", "no healthy upstream", "authorization_check_unavailable"];

/// As [`read_refusal`], for a reply that `took` so long. Some gateways answer 503 when they give up on a call that they
/// have passed on.
pub fn read_refusal_after(
    took: Duration,
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
) -> Option<Refusal> {
    let mut refusal = read_refusal(status, headers, body)?;
    // With a Paceline, the time has gone on its line, and it says whether the call may have run.
    let is_late = took > PROMPT_ANSWER && !headers.contains_key("paceline-attempts");
    let is_unavailable = status == StatusCode::SERVICE_UNAVAILABLE && refusal.cause == Cause::ServerError;
    if is_late && is_unavailable && !says_any(headers, body, &NEVER_BEGUN) {
        refusal.cause = Cause::Interrupted;
    }
    Some(refusal)
}

/// Whether a rejection may be of added cache breakpoints, and not of the reply. `body` is as received.
pub fn may_blame_breakpoints(status: StatusCode, headers: &HeaderMap, body: &[u8], took: Duration) -> bool {
    let queued = headers::text(headers, "paceline-queue-ms").and_then(|ms| ms.parse().ok()).unwrap_or(0);
    let is_prompt = took.saturating_sub(Duration::from_millis(queued)) <= PROMPT_ANSWER;
    let says = |phrase| says_any(headers, body, &[phrase]);
    match status.as_u16() {
        413 => true,
        400 | 403 | 422 => says("cache_control") || (is_prompt && !says("output blocked")),
        _ => false,
    }
}

fn says_any(headers: &HeaderMap, body: &[u8], phrases: &[&str]) -> bool {
    let text = decode(body, headers, MAX_ERROR_BYTES).unwrap_or_default().to_ascii_lowercase();
    phrases.iter().any(|phrase| memmem::find(&text, phrase.as_bytes()).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATE: Duration = Duration::from_secs(30);

    #[test]
    fn a_late_503_that_says_it_reached_nothing_is_safe_to_resend() {
        let body = b"upstream connect error. reset reason: connection failure";
        let refusal = read_refusal_after(LATE, StatusCode::SERVICE_UNAVAILABLE, &HeaderMap::new(), body);
        assert_eq!(refusal.unwrap().cause, Cause::ServerError);
    }

    #[test]
    fn time_in_another_gateways_line_does_not_make_a_rejection_late() {
        let headers = HeaderMap::from_iter([("paceline-queue-ms".parse().unwrap(), 29_000.into())]);
        assert!(may_blame_breakpoints(StatusCode::BAD_REQUEST, &headers, b"No.", LATE));
    }

    #[test]
    fn breakpoints_are_not_blamed_for_an_error_that_follows_the_reply() {
        for (message, seconds, is_blamed) in [
            ("No.", 1, true),
            ("No.", 30, false),
            ("cache_control: Extra inputs are not permitted", 30, true),
            ("Output blocked by content filtering policy", 1, false),
        ] {
            let took = Duration::from_secs(seconds);
            let blamed =
                may_blame_breakpoints(StatusCode::BAD_REQUEST, &HeaderMap::new(), message.as_bytes(), took);
            assert_eq!(blamed, is_blamed, "{message}");
        }
    }
}
