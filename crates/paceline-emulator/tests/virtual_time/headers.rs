use paceline_emulator::{HeaderMode, ORGANIZATION_ID, VIRTUAL_EPOCH};

use super::*;

#[test]
fn tokens_are_rounded_to_the_nearest_thousand_and_summed() {
    for (input, remaining) in [(499, 60_000), (501, 59_000), (1_400, 59_000)] {
        let mut api = api(|s| (s.itpm, s.otpm) = (60_000, 8_000));
        let accepted = send(&mut api, 0.0, input, 0).unwrap();
        let gauges = api.gauges(accepted.first_byte_at, accepted.id).unwrap();
        assert_eq!((gauges.requests.remaining, gauges.input.remaining), (999, remaining));
        assert_eq!((gauges.tokens.limit, gauges.tokens.remaining), (Some(68_000), remaining + 8_000));
        assert_eq!(gauges.tokens.reset, gauges.output.reset);
    }
}

#[test]
fn a_json_reply_shows_input_from_its_start_and_output_from_its_end() {
    let mut api = api(|s| (s.itpm, s.otpm, s.tokens_per_second) = (600_000, 6_000, 1_000.0));
    let accepted = api.arrive(at(0.0), &Call { streamed: false, ..call(&[text(10_000)], 4_400) }).unwrap();
    assert_eq!(accepted.first_byte_at, accepted.ends_at);
    let gauges = api.gauges(accepted.ends_at, accepted.id).unwrap();
    assert_eq!((gauges.input.remaining, gauges.input.reset), (590_000, Some(VIRTUAL_EPOCH + 1)));
    assert!(gauges.input.reset < Some(gauges.date));
    assert_eq!(gauges.output.remaining, 2_000);
}

#[test]
fn a_stream_shows_nothing_that_happened_after_its_admission() {
    let mut api = api(|s| s.first_token_seconds = 1.0);
    let accepted = send(&mut api, 0.0, 5_000, 9_000).unwrap();
    send(&mut api, 0.1, 900_000, 0).unwrap();
    let gauges = api.gauges(accepted.first_byte_at, accepted.id).unwrap();
    assert_eq!((gauges.input.remaining, gauges.output.remaining), (1_995_000, 400_000));
}

#[test]
fn lagging_headers_show_the_past() {
    let mut api = api(|s| (s.itpm, s.header_lag_seconds) = (60_000, 5.0));
    let shown = [(0.0, 30_000), (4.0, 10_000), (7.0, 1), (10.0, 1)].map(|(seconds, input)| {
        let accepted = send(&mut api, seconds, input, 0).unwrap();
        api.gauges(at(seconds), accepted.id).unwrap().input.remaining
    });
    assert_eq!(shown, [60_000, 60_000, 32_000, 25_000]);
}

#[test]
fn a_refusal_renders_as_the_api_writes_it() {
    let refused = flood(&mut api(|s| s.rpm = 5), 0.0, 1).1;
    let headers = refused.headers();
    for (name, value) in [
        ("date", "Fri, 01 Jan 2027 00:00:00 GMT"),
        ("retry-after", "12"),
        ("x-should-retry", "true"),
        ("anthropic-organization-id", ORGANIZATION_ID),
        ("anthropic-workspace-id", "wrkspc_a"),
        ("anthropic-ratelimit-requests-limit", "5"),
        ("anthropic-ratelimit-requests-remaining", "0"),
        ("anthropic-ratelimit-requests-reset", "2027-01-01T00:01:00Z"),
    ] {
        assert_eq!(headers[name], value);
    }
    let body: serde_json::Value = serde_json::from_str(&refused.body()).unwrap();
    assert_eq!((refused.status().as_u16(), body["error"]["type"].as_str()), (429, Some("rate_limit_error")));
    assert_eq!(body["request_id"], headers["request-id"].to_str().unwrap());
}

#[test]
fn header_modes_leave_figures_out() {
    for (mode, count) in
        [(HeaderMode::Full, 12), (HeaderMode::NoLimit, 8), (HeaderMode::NoReset, 8), (HeaderMode::None, 0)]
    {
        let headers = flood(&mut api(|s| (s.rpm, s.headers) = (5, mode)), 0.0, 1).1.headers();
        assert_eq!(headers.keys().filter(|name| name.as_str().contains("ratelimit")).count(), count);
        assert_eq!(headers["retry-after"], "12");
    }
}
