use std::time::Duration;

use paceline_claude::read_refusal;
use paceline_core::{Cause, Dimension, RampFigures, Refusal};
use serde_json::json;

use crate::{budget, gzip, headers};

const ITPM: &str =
    "This request would exceed your rate limit of 200,000 input tokens per minute (org: 1, model: m).";

fn refusal(status: u16, lines: &str, body: impl AsRef<[u8]>) -> Option<Refusal> {
    read_refusal(status.try_into().unwrap(), &headers(lines), body.as_ref())
}

fn error(kind: &str, message: &str) -> String {
    json!({"type": "error", "error": {"type": kind, "message": message, "details": null}}).to_string()
}

fn coded(code: &str, message: &str) -> String {
    json!({"type": "error", "error": {"message": message, "details": {"error_code": code}}}).to_string()
}

fn throttle(lines: &str, message: &str) -> Refusal {
    refusal(429, lines, error("rate_limit_error", message)).unwrap()
}

#[test]
fn an_empty_input_budget_is_blamed_though_the_combined_one_looks_healthy() {
    let lines = budget("input-tokens", 0, 200_000)
        + &budget("output-tokens", 80_000, 80_000)
        + &budget("requests", 4000, 4000)
        + &budget("tokens", 80_000, 280_000)
        + "x-should-retry: true\nretry-after: 16";
    for message in [ITPM, "Rate limited"] {
        let Refusal { cause, retry_after, is_final, .. } = throttle(&lines, message);
        assert_eq!(
            (cause, retry_after, is_final),
            (Cause::InputTokens, Some(Duration::from_secs(16)), false)
        );
    }
}

#[test]
fn one_limit_is_known_in_all_its_sentences() {
    for lead in [
        "your organization's rate limit",
        "your organization’s rate limit",
        "the rate limit for your organization (12345678-1234)",
    ] {
        for (unit, dimension) in [
            ("input tokens", Dimension::InputTokens),
            ("output tokens", Dimension::OutputTokens),
            ("requests", Dimension::Requests),
        ] {
            let refusal = throttle(
                "",
                &format!("This request would exceed {lead} of 30,000 {unit} per minute (org: 7, model: m)."),
            );
            assert_eq!(
                (refusal.cause, refusal.dimension, refusal.limit),
                (dimension.into(), Some(dimension), Some(30_000))
            );
        }
    }
}

#[test]
fn wording_outranks_a_budget_that_happens_to_be_drained() {
    for (message, cause) in [
        (
            "This request would exceed your account's monthly spend limit. Please try again later.",
            Cause::SpendCap,
        ),
        ("Extra usage is required for long context requests.", Cause::NotEntitled),
        (
            "This request would exceed your rate limit of 0 fast mode input tokens per minute",
            Cause::NotEntitled,
        ),
        ("Number of concurrent connections has exceeded your rate limit.", Cause::Concurrency),
        ("Number of concurrent requests across all models has exceeded your limit.", Cause::Concurrency),
        ("This request would exceed your account’s rate limit.", Cause::Subscription),
        (
            "This request would exceed your workspace's rate limit of 9,000 input tokens per minute",
            Cause::Workspace,
        ),
        ("This request would exceed your rate limit of 20,000,000 prompt bytes per hour", Cause::Unknown),
        ("Rate limited", Cause::Requests),
    ] {
        assert_eq!(throttle(&budget("requests", 0, 50), message).cause, cause, "{message}");
    }
    assert_eq!(throttle(&budget("requests", 1, 50), "Rate limited").cause, Cause::Unknown);
}

#[test]
fn each_status_and_code_has_its_cause() {
    let capped = "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC.";
    let reset = "upstream connect error or disconnect/reset before headers. reset reason: connection";
    for (status, body, cause) in [
        (429, coded("enforced_spend_limit_reached", ITPM), Some(Cause::SpendCap)),
        (429, coded("schema_compilation_rate_limit_exceeded", ITPM), Some(Cause::Unknown)),
        (429, coded("a_code_of_the_future", ITPM), Some(Cause::InputTokens)),
        (429, "<html>".to_owned(), Some(Cause::Unknown)),
        (400, error("invalid_request_error", capped), Some(Cause::SpendCap)),
        (400, error("invalid_request_error", "Your credit balance is too low"), Some(Cause::SpendCap)),
        (400, error("invalid_request_error", "Tool 'set_spend_limit' not found in provided tools"), None),
        (402, error("billing_error", ""), Some(Cause::SpendCap)),
        (529, error("overloaded_error", "Overloaded"), Some(Cause::Overloaded)),
        (500, error("api_error", ""), Some(Cause::ServerError)),
        (503, coded("authorization_check_unavailable", ""), Some(Cause::ServerError)),
        (503, format!("{reset} failure"), Some(Cause::ServerError)),
        (503, format!("{reset} termination"), Some(Cause::Interrupted)),
        (503, coded("change_outcome_unknown", ""), Some(Cause::Interrupted)),
        (500, error("timeout_error", ""), Some(Cause::Interrupted)),
        (500, "<html>".to_owned(), Some(Cause::Interrupted)),
        (502, "<html>".to_owned(), Some(Cause::Interrupted)),
        (504, error("api_error", ""), Some(Cause::Interrupted)),
        (400, error("invalid_request_error", "prompt is too long"), None),
        (401, error("authentication_error", ""), None),
        (404, error("not_found_error", ""), None),
        (200, error("overloaded_error", ""), None),
    ] {
        assert_eq!(refusal(status, "", &body).map(|refusal| refusal.cause), cause, "{status} {body}");
        assert_eq!(
            refusal(status, "content-encoding: gzip", gzip(body.as_bytes())),
            refusal(status, "", &body)
        );
    }
}

#[test]
fn only_the_limit_on_new_schemas_spares_other_calls() {
    for (code, spares_others) in [("schema_compilation_rate_limit_exceeded", true), ("another", false)] {
        let status = http::StatusCode::TOO_MANY_REQUESTS;
        let refusal =
            paceline_claude::read_refusal(status, &Default::default(), coded(code, ITPM).as_bytes());
        assert_eq!(refusal.unwrap().spares_others, spares_others);
    }
}

#[test]
fn a_limit_that_is_soon_over_is_no_spent_subscription() {
    assert_eq!(throttle("retry-after: 5", "You've hit your limit").cause, Cause::Unknown);
    assert_eq!(throttle("", "You've hit your limit of 60 requests per minute").cause, Cause::Requests);
}

#[test]
fn a_spent_subscription_is_known_by_its_header() {
    let refusal = throttle("arl-unified-status: rejected\nretry-after: 287441", "Error");
    assert_eq!(
        (refusal.cause, refusal.retry_after),
        (Cause::Subscription, Some(Duration::from_secs(287_441)))
    );
}

#[test]
fn a_full_bucket_means_oversize_unless_the_wait_is_short() {
    for (remaining, advice, cause) in [
        (200_000, "x-should-retry: false", Cause::Oversize),
        (200_000, "retry-after: 41", Cause::Oversize),
        (200_000, "retry-after: 2", Cause::InputTokens),
        (200_000, "", Cause::InputTokens),
        (190_000, "retry-after: 41", Cause::InputTokens),
    ] {
        assert_eq!(
            throttle(&(budget("input-tokens", remaining, 200_000) + advice), ITPM).cause,
            cause,
            "{advice}"
        );
    }
}

#[test]
fn the_workspace_is_blamed_when_its_budget_is_the_drained_one() {
    let lines = |input| {
        budget("input-tokens", input, 200_000)
            + &budget("output-tokens", 80_000, 80_000)
            + &budget("tokens", 0, 30_000)
            + "retry-after: 45"
    };
    assert_eq!(throttle(&lines(200_000), ITPM).cause, Cause::Workspace);
    assert_eq!(throttle(&lines(200_000), "Rate limited").cause, Cause::Workspace);
    assert_eq!(throttle(&lines(0), ITPM).cause, Cause::InputTokens);
}

#[test]
fn a_ramp_gives_whatever_figures_its_message_has() {
    let older = "This request would exceed your organization's maximum usage increase rate for input tokens per minute. \
        Your current limit is 58,276 input tokens per minute, and will increase to 68,276 at the next minute boundary.";
    let Refusal { cause, dimension, limit, ramp, .. } = throttle("", older);
    assert_eq!((cause, dimension, limit), (Cause::Ramp, Some(Dimension::InputTokens), None));
    assert_eq!(ramp, RampFigures { allowance: Some(58_276), step: Some(10_000), by_clock_minute: true });

    let reworded = "Your allowance is 40,000 output tokens per minute. It grows by up to 5,000 a minute, to your rate limit of 400,000.";
    let Refusal { cause, dimension, limit, ramp, .. } =
        refusal(429, "", coded("ramp_limit_exceeded", reworded)).unwrap();
    assert_eq!((cause, dimension, limit), (Cause::Ramp, Some(Dimension::OutputTokens), Some(400_000)));
    assert_eq!(ramp, RampFigures { allowance: Some(40_000), step: Some(5000), by_clock_minute: false });

    assert_eq!(refusal(429, "", coded("ramp_limit_exceeded", "Slow down.")), Some(Cause::Ramp.into()));
}

#[test]
fn retry_after_is_read_in_every_form() {
    for (lines, seconds) in [
        ("retry-after: 30", Some(30.0)),
        ("retry-after: 0.25", Some(0.25)),
        ("retry-after: 30 \n retry-after-ms: 1500", Some(1.5)),
        ("retry-after: 30 \n retry-after-ms: soon", Some(30.0)),
        ("retry-after: Thu, 31 Dec 2026 12:00:09 GMT \n date: Thu, 31 Dec 2026 12:00:00 GMT", Some(9.0)),
        ("retry-after: Thu, 31 Dec 2026 12:00:09 GMT", None),
        ("retry-after: 1e300", Some(366.0 * 86_400.0)),
        ("retry-after: -1", None),
        ("retry-after: NaN", None),
        ("retry-after: abc", None),
    ] {
        assert_eq!(throttle(lines, ITPM).retry_after, seconds.map(Duration::from_secs_f64), "{lines}");
    }
}
