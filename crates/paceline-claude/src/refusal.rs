//! Why the API refused a call: by error code first, then by headers and wording.

mod wording;

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use paceline_core::{Cause, Dimension, Reading, Refusal};

use self::wording::Wording;
use crate::{encoding::decode, head, headers, json::Json};

/// A larger error body is judged by its status and headers alone.
pub(crate) const MAX_ERROR_BYTES: usize = 256 << 10;
/// Sub-minute enforcement also refuses on a full bucket, but asks for seconds. Recorded oversize refusals
/// ask for 41 s and more, or say not to retry.
const OVERSIZE_WAIT: Duration = Duration::from_secs(30);
const BRIEF_WAIT: Duration = Duration::from_secs(60);
/// A budget this low explains a refusal whose message does not.
const DRAINED_SHARE: f64 = 0.05;

/// `body` is as received. `None` for a success, and for an ordinary error that has no cause.
pub fn read_refusal(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Option<Refusal> {
    if status.as_u16() < 400 {
        return None;
    }
    let body = decode(body, headers, MAX_ERROR_BYTES).unwrap_or_default();
    let envelope = Json::parse(&body);
    let error = &envelope["error"];
    let wording = Wording::new(error["message"].as_str().unwrap_or(&String::from_utf8_lossy(&body)));
    classify(status.as_u16(), headers, error, &wording)
}

/// The status that goes with an error's `type`, for an error that has none of its own.
pub fn status_of_error_type(kind: &str) -> Option<u16> {
    Some(match kind {
        "invalid_request_error" => 400,
        "authentication_error" => 401,
        "billing_error" => 402,
        "permission_error" => 403,
        "not_found_error" => 404,
        "conflict_error" => 409,
        "request_too_large" => 413,
        "rate_limit_error" => 429,
        "api_error" => 500,
        "timeout_error" => 504,
        "overloaded_error" => 529,
        _ => return None,
    })
}

/// The cause of an `error` event, which is judged like a reply with the status of its type.
pub(crate) fn read_error_event(error: &Json) -> Refusal {
    // Of an unknown type, nothing says that the call did not run.
    let status = status_of_error_type(error.kind()).unwrap_or(504);
    let otherwise = if matches!(status, 401 | 403) { Cause::NotEntitled } else { Cause::Interrupted };
    classify(status, &HeaderMap::new(), error, &Wording::new(error["message"].text()))
        .unwrap_or(Refusal { is_final: true, ..otherwise.into() })
}

fn classify(status: u16, headers: &HeaderMap, error: &Json, wording: &Wording) -> Option<Refusal> {
    let mut refusal = Refusal {
        retry_after: headers::retry_after(headers),
        dimension: wording.dimension(),
        limit: wording.limit().filter(|&limit| limit > 0),
        is_final: headers::text(headers, "x-should-retry") == Some("false"),
        ..Cause::Unknown.into()
    };
    refusal.cause = match (error["details"]["error_code"].text(), status, error.kind()) {
        ("ramp_limit_exceeded", ..) => Cause::Ramp,
        ("schema_compilation_rate_limit_exceeded", ..) => {
            refusal.spares_others = true;
            Cause::Unknown
        }
        ("change_outcome_unknown", ..) => Cause::Interrupted,
        ("paceline_unreachable", ..) => Cause::Unreachable,
        (.., "budget_exceeded" | "insufficient_quota") => Cause::SpendCap,
        (code, ..) if code.ends_with("spend_limit_reached") => Cause::SpendCap,
        (_, 402, _) => Cause::SpendCap,
        (_, 400 | 429, _) if wording.is_spend_cap => Cause::SpendCap,
        (_, 429, _) => throttle_cause(&refusal, headers, wording),
        (_, 500.., "timeout_error") => Cause::Interrupted,
        (_, 529, _) | (_, 500 | 503, "overloaded_error") => Cause::Overloaded,
        (_, 503, _) if wording.is_broken_connection() => Cause::Interrupted,
        (_, 503, _) if headers::text(headers, "paceline-cause") == Some(Cause::Interrupted.name()) => {
            Cause::Interrupted
        }
        (_, 500, "api_error") | (_, 503, _) => Cause::ServerError,
        // Some hop in between failed, and cannot know whether the call ran.
        (_, 500 | 502 | 504 | 520.., _) => Cause::Interrupted,
        _ => return None,
    };
    if refusal.cause == Cause::Ramp {
        refusal.ramp = wording.ramp();
        refusal.dimension = wording.ramp_dimension();
    }
    Some(refusal)
}

fn throttle_cause(refusal: &Refusal, headers: &HeaderMap, wording: &Wording) -> Cause {
    if wording.is_not_entitled() {
        return Cause::NotEntitled;
    }
    if headers::text(headers, "anthropic-ratelimit-unified-status") == Some("rejected") {
        return Cause::Subscription;
    }
    // A company's gateway may use a subscription's words for a limit that is soon over.
    let is_brief = refusal.dimension.is_some() || refusal.retry_after.is_some_and(|wait| wait <= BRIEF_WAIT);
    if let Some(cause) = wording.cause().filter(|&cause| cause != Cause::Subscription || !is_brief) {
        return cause;
    }
    let fast = head::read_budgets(headers, true);
    let standard = head::read_budgets(headers, false);
    let Some(dimension) = refusal.dimension else {
        return emptiest(&fast).or_else(|| emptiest(&standard)).map_or(Cause::Unknown, Cause::from);
    };
    let readings = if wording.is_fast_mode() { fast } else { standard };
    let named = readings[dimension as usize];
    let workspace = readings[Dimension::Tokens as usize];
    let states = |reading: Reading| refusal.limit.is_some() && refusal.limit == reading.limit;
    let blames_workspace =
        (states(workspace) && !states(named)) || (is_drained(workspace) && !is_drained(named));
    if dimension != Dimension::Requests && blames_workspace {
        return Cause::Workspace;
    }
    let had_all_the_room =
        named.limit.is_some() && named.remaining == named.limit && workspace.remaining == workspace.limit;
    if dimension == Dimension::InputTokens
        && had_all_the_room
        && (states(named) || refusal.limit.is_none())
        && (refusal.is_final || refusal.retry_after >= Some(OVERSIZE_WAIT))
    {
        return Cause::Oversize;
    }
    // Plain "tokens" are a workspace's only if something says so.
    if dimension == Dimension::Tokens && workspace == Reading::default() {
        Cause::InputTokens
    } else {
        dimension.into()
    }
}

fn share_left(reading: Reading) -> Option<f64> {
    Some(reading.remaining? as f64 / reading.limit.unwrap_or(1) as f64)
}

fn is_drained(reading: Reading) -> bool {
    share_left(reading).is_some_and(|share| share <= DRAINED_SHARE)
}

/// The emptiest of the drained budgets. A call needs only one request, so any that remain are enough.
fn emptiest(readings: &[Reading; 4]) -> Option<Dimension> {
    let drained = Dimension::ALL.into_iter().zip(*readings).filter(|&(dimension, reading)| {
        is_drained(reading) && (dimension != Dimension::Requests || reading.remaining == Some(0))
    });
    let shares = drained.filter_map(|(dimension, reading)| Some((dimension, share_left(reading)?)));
    shares.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(dimension, _)| dimension)
}
