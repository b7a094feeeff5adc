use paceline_emulator::{Admission, Limits, RefusalKind::*};

use super::*;

#[test]
fn a_bucket_holds_a_minute_and_refills_continuously() {
    let mut api = api(|s| s.rpm = 30);
    let (admitted, refused) = flood(&mut api, 0.0, 1);
    assert_eq!((admitted, verdict(&refused)), (30, (Requests, Some(2))));
    assert_eq!(flood(&mut api, 10.0, 1).0, 5);
    assert_eq!(flood(&mut api, 900.0, 1).0, 30);
}

#[test]
fn each_model_has_its_own_buckets() {
    let mut api = api(|s| s.rpm = 1);
    assert_eq!(flood(&mut api, 0.0, 1).0, 1);
    assert!(api.arrive(at(0.0), &Call { model: "claude-opus-5", ..call(&[], 0) }).is_ok());
}

#[test]
fn a_shallow_bucket_refuses_while_headers_show_plenty() {
    let mut api = api(|s| (s.rpm, s.request_burst_seconds) = (240, 1.0));
    let (admitted, refused) = flood(&mut api, 0.0, 1);
    assert_eq!((admitted, refused.gauges.unwrap().requests.remaining), (4, 236));
    assert!((1..1_000).all(|tick| send(&mut api, f64::from(tick) / 4.0, 1, 0).is_ok()));
}

#[test]
fn a_shallow_bucket_still_takes_one_call_of_any_size() {
    let mut api =
        api(|s| (s.rpm, s.request_burst_seconds, s.itpm, s.token_burst_seconds) = (6, 1.0, 60_000, 1.0));
    let (admitted, refused) = flood(&mut api, 0.0, 20_000);
    assert_eq!((admitted, verdict(&refused)), (1, (InputTokens, Some(20))));
}

#[test]
fn strict_admission_needs_the_whole_input_and_a_refusal_spends_nothing() {
    let mut api = api(|s| (s.rpm, s.itpm) = (2, 60_000));
    send(&mut api, 0.0, 50_000, 0).unwrap();
    assert_eq!(verdict(&send(&mut api, 0.0, 15_000, 0).unwrap_err()), (InputTokens, Some(5)));
    assert!(send(&mut api, 0.0, 10_000, 0).is_ok());
    assert_eq!((api.stats().input_tokens, api.stats().rate_limited()), (60_000, 1));
}

#[test]
fn a_call_larger_than_the_budget_is_told_not_to_retry() {
    let mut api = api(|s| s.itpm = 30_000);
    send(&mut api, 0.0, 9_000, 0).unwrap();
    let refused = send(&mut api, 0.0, 30_001, 0).unwrap_err();
    assert_eq!(verdict(&refused), (Oversize, None));
    assert_eq!(refused.headers()["x-should-retry"], "false");
    assert_eq!(refused.headers()["anthropic-ratelimit-input-tokens-remaining"], "30000");
    assert!(refused.body().contains("rate limit of 30,000 input tokens per minute"));
}

#[test]
fn debt_admission_lets_a_large_call_in_and_only_reset_shows_it() {
    let mut api = api(|s| (s.itpm, s.admission) = (30_000, Admission::Debt));
    let (admitted, refused) = flood(&mut api, 0.0, 90_000);
    assert_eq!((admitted, verdict(&refused)), (1, (InputTokens, Some(121))));
    let gauges = refused.gauges.unwrap();
    assert_eq!((gauges.input.remaining, gauges.input.reset.unwrap() - gauges.date), (0, 180));
    assert_eq!(api.stats().deepest_input_debt, 60_000);
}

#[test]
fn output_is_charged_as_it_is_generated_and_can_go_into_debt() {
    let mut api = api(|s| (s.otpm, s.tokens_per_second) = (6_000, 1_000.0));
    let long = send(&mut api, 0.0, 1, 20_000).unwrap();
    assert!(send(&mut api, 5.0, 1, 0).is_ok());
    assert_eq!(send(&mut api, 9.0, 1, 0).unwrap_err().kind, OutputTokens);
    api.finish(long.ends_at, long.id);
    let debt = 20_000.0 - 6_000.0 - 100.0 * long.ends_at.as_secs_f64();
    assert_eq!((api.stats().output_tokens, api.stats().deepest_output_debt), (20_000, debt.round() as u64));
}

#[test]
fn a_cancelled_call_stops_generating() {
    let mut api = api(|s| s.otpm = 1_000);
    let accepted = send(&mut api, 0.0, 1, 10_000).unwrap();
    api.cancel(accepted.ends_at / 100, accepted.id);
    api.advance(at(600.0));
    let stats = api.stats();
    assert_eq!(
        (stats.output_tokens, stats.deepest_output_debt, stats.cancelled, stats.in_flight),
        (100, 0, 1, 0)
    );
}

#[test]
fn max_tokens_counts_only_when_reserved_and_the_rest_comes_back() {
    let big = Call { max_tokens: 5_000, ..call(&[], 100) };
    let mut live = api(|s| s.otpm = 8_000);
    assert!((0..10).all(|_| live.arrive(at(0.0), &big).is_ok()));

    let mut reserving = api(|s| (s.otpm, s.reserve_max_tokens) = (8_000, true));
    let first = reserving.arrive(at(0.0), &big).unwrap();
    assert_eq!(reserving.gauges(first.first_byte_at, first.id).unwrap().output.remaining, 3_000);
    assert_eq!(reserving.arrive(at(0.0), &big).unwrap_err().kind, OutputTokens);
    assert!(reserving.arrive(first.ends_at, &big).is_ok());
}

#[test]
fn limits_change_mid_run() {
    let mut api = api(|s| s.rpm = 600);
    send(&mut api, 0.0, 1, 0).unwrap();
    let with_rpm = |rpm| Limits { rpm, ..Settings::default().limits() };
    api.set_limits(at(0.0), with_rpm(60)).unwrap();
    assert_eq!(flood(&mut api, 0.0, 1).0, 60);
    api.set_limits(at(10.0), with_rpm(120)).unwrap();
    let (admitted, refused) = flood(&mut api, 20.0, 1);
    assert_eq!((admitted, refused.gauges.unwrap().requests.limit), (10 + 20, Some(120)));
    assert!(api.set_limits(at(20.0), with_rpm(0)).is_err());
}

#[test]
fn time_that_runs_backwards_refills_nothing() {
    let mut api = api(|s| s.rpm = 60);
    flood(&mut api, 100.0, 1);
    assert_eq!(flood(&mut api, 0.0, 1).0, 0);
    assert_eq!(flood(&mut api, 101.0, 1).0, 1);
}

#[test]
fn a_bad_setting_says_what_to_change() {
    let error = |settings: Settings| settings.validate().unwrap_err().to_string();
    let base = Settings::default;
    assert_eq!(
        error(Settings { outside_share: 40.0, ..base() }),
        "--outside-share is 40; set it between 0 and 1"
    );
    assert!(error(Settings { tokens_per_second: f64::NAN, ..base() }).starts_with("--tokens-per-second"));
    assert!(error(Settings { input_ramp_floor: 9, ..base() }).ends_with("also set --input-ramp-step"));
}
