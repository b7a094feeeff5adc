//! What an error means. The cause of an API error comes from the code that the gateway uses.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use paceline_claude::{Hasher, read_head, read_refusal, status_of_error_type};
use paceline_core::{Cause, Dimension, Reading, Refusal};
use serde::Serialize;
use serde_json::json;

use super::{
    advice::{Advice, Facts, advise},
    clues::{Pattern, pattern},
    scanner::FoundError,
};
use crate::redact::without_secrets;

/// Real messages have under 700 characters.
const LONGEST_MESSAGE: usize = 800;

/// Each of Paceline's own codes, and the words that identify it when only the message was kept.
const OWN_ERRORS: [(&str, &str); 10] = [
    ("deadline", "before its deadline"),
    ("queue_full", "the queue is full"),
    ("shutting_down", "is shutting down"),
    ("spend_cap", "has reached its spend limit"),
    ("unreachable", "upstream is unreachable"),
    ("interrupted", "call was interrupted"),
    ("oversize", "request's body is over"),
    ("invalid_header", "header is invalid"),
    ("not_a_path", "forwards paths only"),
    ("body_cut_short", "ended early"),
];

#[derive(Serialize)]
pub struct Finding {
    pub line: u64,
    pub is_error: bool,
    pub cause: Option<Cause>,
    pub status: Option<u16>,
    pub message: Option<String>,
    pub headroom: BTreeMap<String, Budget>,
    pub retry_after_seconds: Option<f64>,
    pub limit: Option<u64>,
    pub ramp_allowance: Option<u64>,
    pub ramp_step: Option<u64>,
    pub lifts_at: Option<String>,
    #[serde(flatten)]
    pub advice: Advice,
}

#[derive(Serialize)]
pub struct Budget {
    pub share: Option<f64>,
    pub remaining: Option<u64>,
    pub limit: Option<u64>,
    pub full_in_seconds: Option<f64>,
}

impl Finding {
    /// `None` for a reply that shows neither an error nor a budget, such as a proxy's preamble.
    pub fn of(found: &FoundError) -> Option<Self> {
        let FoundError { headers, body, .. } = found;
        let message = body.message.as_deref().unwrap_or_default();
        let status = status(found);
        let headroom = headroom(headers);
        let is_error = body.message.is_some() || status.is_some_and(|status| status >= 400);
        if !is_error && headroom.is_empty() {
            return None;
        }
        let details = json!({ "error_code": body.code });
        let envelope = json!({ "error": { "type": body.kind, "message": message, "details": details } });
        let judge = |status| {
            read_refusal(StatusCode::from_u16(status).ok()?, headers, envelope.to_string().as_bytes())
        };
        let mut refusal = status.and_then(judge);
        let own = own_code(found);
        if let Some(code) = own {
            let retry_after = refusal.and_then(|refusal| refusal.retry_after);
            refusal = own_cause(code, message).map(|cause| Refusal { retry_after, ..cause.into() });
        } else if found.is_connection_failure {
            refusal =
                Some(if found.never_connected { Cause::Unreachable } else { Cause::Interrupted }.into());
        }
        let cause = refusal.as_ref().map(|refusal| refusal.cause);
        let refusal = refusal.unwrap_or(Cause::Unknown.into());
        let stated = cause.and_then(|cause| headroom.get(cause.name())?.limit);
        let limit = refusal.limit.or(stated);
        let lifts_at = lifts_at(cause, message, headers);
        let facts = Facts {
            is_error,
            cause,
            status,
            own,
            refusal: &refusal,
            limit,
            lifts_at: lifts_at.as_deref(),
            shows_input_budget: headroom.keys().any(|name| name.ends_with("input_tokens")),
        };
        Some(Self {
            line: found.line,
            is_error,
            cause,
            status,
            message: Some(shareable(message)).filter(|message| !message.is_empty()),
            advice: advise(&facts),
            headroom,
            retry_after_seconds: refusal.retry_after.as_ref().map(Duration::as_secs_f64),
            limit,
            ramp_allowance: refusal.ramp.allowance,
            ramp_step: refusal.ramp.step,
            lifts_at,
        })
    }
}

/// An error inside a stream comes under a 200, and is judged by its type.
fn status(found: &FoundError) -> Option<u16> {
    let usual = found.body.kind.as_deref().and_then(status_of_error_type);
    let stated = found.status.filter(|&status| status >= 400 || found.body.message.is_none());
    let likely = found.likely_status.filter(|&likely| usual.is_none_or(|usual| usual == 500 && likely > 500));
    stated.or(likely).or(usual)
}

fn own_code(found: &FoundError) -> Option<&'static str> {
    let code = found.body.code.as_deref().and_then(|code| code.strip_prefix("paceline_"));
    let message = found.body.message.as_deref().filter(|message| message.starts_with("Paceline: "));
    let is_it = |&(name, words): &(&str, &str)| {
        code == Some(name) || message.is_some_and(|text| text.contains(words))
    };
    OWN_ERRORS.into_iter().find(is_it).map(|(name, _)| name)
}

/// A call that was turned away has the cause that it would have waited for.
fn own_cause(code: &str, message: &str) -> Option<Cause> {
    let awaited = message.split_once("waiting for the ").and_then(|(_, rest)| rest.split(' ').next());
    serde_json::from_value(awaited.unwrap_or(code).into()).ok()
}

fn headroom(headers: &HeaderMap) -> BTreeMap<String, Budget> {
    let mut budgets = BTreeMap::new();
    for (is_fast, prefix) in [(false, ""), (true, "fast_")] {
        let readings = read_head(headers, is_fast, &Hasher::new([0; 32])).readings;
        for (dimension, Reading { limit, remaining, full_in }) in Dimension::ALL.into_iter().zip(readings) {
            if limit.or(remaining).is_some() {
                let share = remaining.zip(limit).map(|(remaining, limit)| remaining as f64 / limit as f64);
                let full_in_seconds = full_in.filter(|&seconds| seconds > 0.0);
                let name = format!("{prefix}{}", Cause::from(dimension).name());
                budgets.insert(name, Budget { share, remaining, limit, full_in_seconds });
            }
        }
    }
    for window in ["5h", "7d"] {
        let used = figure::<f64>(headers, &format!("anthropic-ratelimit-unified-{window}-utilization"));
        if let Some(used) = used.filter(|used| used.is_finite()) {
            let share = Some((1.0 - used).clamp(0.0, 1.0));
            let budget = Budget { share, remaining: None, limit: None, full_in_seconds: None };
            budgets.insert(format!("subscription_{window}"), budget);
        }
    }
    budgets
}

fn figure<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

fn lifts_at(cause: Option<Cause>, message: &str, headers: &HeaderMap) -> Option<String> {
    static DATE: Pattern = Pattern::new(|| pattern(r"\b\d{4}-\d\d-\d\d(?: at \d\d:\d\d UTC|T[\d:]{8}Z)?"));
    match cause? {
        Cause::SpendCap => Some(DATE.find(message)?.as_str().into()),
        Cause::Subscription => {
            let reset = Timestamp::from_second(figure(headers, "anthropic-ratelimit-unified-reset")?).ok()?;
            Some(reset.strftime("%Y-%m-%d at %H:%M UTC").to_string())
        }
        _ => None,
    }
}

/// Without ids and keys, and without what would steer a terminal or reorder its text.
fn shareable(message: &str) -> String {
    static ID: Pattern = Pattern::new(|| {
        pattern(
            r"(?xi) (?<lead> \b(?:org|organization|workspace)(?:[_\ -]id)?(?::\ ?|=|\ \() )[^\s,)]+
            | \b(?:wrkspc|org)[_-]\w{6,} | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        )
    });
    static STEERING: Pattern = Pattern::new(|| pattern(r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]"));
    let message = without_secrets(message);
    let masked = ID.replace_all(&message, "${lead}[hidden]");
    STEERING.replace_all(&masked[..masked.floor_char_boundary(LONGEST_MESSAGE)], " ").trim().into()
}
