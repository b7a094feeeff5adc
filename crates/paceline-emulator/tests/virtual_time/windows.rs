use paceline_emulator::{Admission, Counting, RefusalKind::*, VIRTUAL_EPOCH};

use super::*;

fn counted(counting: Counting, change: impl FnOnce(&mut Settings)) -> Api {
    api(|s| {
        s.itpm = 60_000;
        s.request_counting = counting;
        s.token_counting = counting;
        change(s);
    })
}

#[test]
fn a_fixed_window_opens_whole_at_the_minute_boundary() {
    let mut api = counted(Counting::Fixed, |_| {});
    let (admitted, refused) = flood(&mut api, 45.0, 1_000);
    assert_eq!((admitted, verdict(&refused)), (60, (InputTokens, Some(15))));
    let input = refused.gauges.unwrap().input;
    assert_eq!((input.remaining, input.reset), (0, Some(VIRTUAL_EPOCH + 60)));
    assert_eq!([59.9, 60.0].map(|seconds| flood(&mut api, seconds, 1_000).0), [0, 60]);
}

#[test]
fn a_sliding_window_gives_each_charge_back_a_minute_later() {
    let mut api = counted(Counting::Sliding, |_| {});
    send(&mut api, 10.0, 20_000, 0).unwrap();
    let (admitted, refused) = flood(&mut api, 45.0, 1_000);
    assert_eq!((admitted, verdict(&refused)), (40, (InputTokens, Some(25))));
    assert_eq!(refused.gauges.unwrap().input.reset, Some(VIRTUAL_EPOCH + 105));
    assert_eq!(verdict(&send(&mut api, 45.0, 21_000, 0).unwrap_err()), (InputTokens, Some(60)));
    assert_eq!([69.9, 70.0, 105.0].map(|seconds| flood(&mut api, seconds, 1_000).0), [0, 20, 40]);
}

#[test]
fn a_short_window_is_enforced_under_headers_that_show_the_minute() {
    for counting in [Counting::Fixed, Counting::Sliding] {
        let mut api = counted(counting, |s| {
            s.rpm = 120;
            s.request_burst_seconds = 5.0;
        });
        let (admitted, refused) = flood(&mut api, 0.0, 1);
        assert_eq!((admitted, verdict(&refused)), (10, (Requests, Some(5))));
        assert_eq!(refused.gauges.unwrap().requests.remaining, 110);
    }
}

#[test]
fn a_window_with_debt_admits_the_call_that_overfills_it() {
    let mut api = counted(Counting::Sliding, |s| s.admission = Admission::Debt);
    assert_eq!(flood(&mut api, 0.0, 25_000).0, 3);
    assert_eq!(api.stats().deepest_input_debt, 15_000);
}

#[test]
fn output_fills_a_window_as_it_is_generated() {
    for counting in [Counting::Fixed, Counting::Sliding] {
        let mut api = counted(counting, |s| s.otpm = 1_000);
        send(&mut api, 0.0, 1, 1_500).unwrap();
        assert!(send(&mut api, 5.0, 1, 0).is_ok());
        let refused = send(&mut api, 30.0, 1, 0).unwrap_err();
        assert_eq!((refused.kind, api.stats().deepest_output_debt), (OutputTokens, 500));
        let reopens = 30.0 + refused.retry_after.unwrap().as_secs_f64();
        assert!(send(&mut api, reopens - 1.1, 1, 0).is_err());
        assert!(send(&mut api, reopens, 1, 0).is_ok());
    }
}

#[test]
fn stale_headers_show_a_window_as_it_was() {
    let mut api = counted(Counting::Fixed, |s| s.header_lag_seconds = 3.0);
    send(&mut api, 10.0, 20_000, 0).unwrap();
    let shown = [12.0, 14.0, 62.0, 64.0].map(|seconds| {
        let accepted = send(&mut api, seconds, 0, 0).unwrap();
        api.gauges(at(seconds), accepted.id).unwrap().input.remaining
    });
    assert_eq!(shown, [60_000, 40_000, 40_000, 60_000]);
}

#[test]
fn a_bucket_may_be_deeper_than_a_minute() {
    assert_eq!(flood(&mut counted(Counting::Bucket, |s| s.token_burst_seconds = 120.0), 0.0, 1_000).0, 120);
}

#[test]
fn an_arrival_estimate_is_corrected_at_the_first_token() {
    for counting in [Counting::Bucket, Counting::Fixed, Counting::Sliding] {
        let mut api = counted(counting, |s| {
            s.input_estimate = 1.5;
            s.first_token_seconds = 1.0;
        });
        assert_eq!([0.0, 0.5, 1.5].map(|seconds| flood(&mut api, seconds, 10_000).0), [4, 0, 1]);
        assert_eq!(api.stats().input_tokens, 50_000);
    }
}
