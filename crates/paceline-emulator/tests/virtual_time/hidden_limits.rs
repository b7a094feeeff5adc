use paceline_emulator::{RampWindow, RefusalKind::*};

use super::*;

fn ramped(window: RampWindow) -> Api {
    api(|s| {
        (s.itpm, s.input_ramp_floor, s.input_ramp_step, s.ramp_window) =
            (55_000, 20_000, Some(10_000), window)
    })
}

#[test]
fn a_ramp_climbs_one_step_a_minute_up_to_the_rate_limit() {
    for window in [RampWindow::Calendar, RampWindow::Sliding] {
        let mut api = ramped(window);
        let minutes = [0.0, 60.0, 120.0, 180.0, 240.0].map(|seconds| {
            let (admitted, refused) = flood(&mut api, seconds, 1_000);
            (admitted, refused.kind)
        });
        assert_eq!(
            minutes,
            [(20, InputRamp), (30, InputRamp), (40, InputRamp), (50, InputRamp), (55, InputTokens)]
        );
    }
}

#[test]
fn only_a_calendar_ramp_lifts_at_the_minute_boundary() {
    for (window, wait, ending) in
        [(RampWindow::Calendar, 15, " at the next minute boundary."), (RampWindow::Sliding, 60, ".")]
    {
        let refused = flood(&mut ramped(window), 45.0, 1_000).1;
        assert_eq!(verdict(&refused), (InputRamp, Some(wait)));
        let figures = format!("limit is 20,000 input tokens per minute and will increase to 30,000{ending}");
        assert!(refused.message.contains(&figures), "{}", refused.message);
        assert!(refused.body().contains(r#""details":{"error_code":"ramp_limit_exceeded"}"#));
    }
}

#[test]
fn a_ramp_remembers_its_peak_and_then_forgets_it() {
    let after_quiet = |minutes: f64| {
        let mut api = ramped(RampWindow::Calendar);
        for seconds in [0.0, 60.0, 120.0] {
            flood(&mut api, seconds, 1_000);
        }
        flood(&mut api, 180.0 + 60.0 * minutes, 1_000).0
    };
    assert_eq!([10.0, 15.0, 60.0].map(after_quiet), [50, 30, 20]);
}

#[test]
fn the_output_ramp_follows_generation_and_can_hide_its_figures() {
    let mut api = api(|s| (s.output_ramp_step, s.ramp_hide_figures) = (Some(1_000), true));
    send(&mut api, 0.0, 500_000, 2_000).unwrap();
    assert!(send(&mut api, 8.0, 1, 0).is_ok());
    let refused = send(&mut api, 13.0, 1, 0).unwrap_err();
    assert_eq!(verdict(&refused), (OutputRamp, Some(47)));
    assert!(refused.message.contains("maximum usage increase rate for output tokens"));
    assert!(!refused.message.contains(|character: char| character.is_ascii_digit()));
}

#[test]
fn the_concurrency_cap_spans_models() {
    let mut api = api(|s| s.concurrency = Some(1));
    let other = Call { model: "claude-opus-5", ..call(&[], 1) };
    let first = send(&mut api, 0.0, 1, 100).unwrap();
    assert_eq!(verdict(&api.arrive(at(0.1), &other).unwrap_err()), (Concurrency, None));
    api.finish(first.ends_at, first.id);
    assert!(api.arrive(first.ends_at, &other).is_ok());
    assert_eq!(api.stats().peak_in_flight, 1);
}

#[test]
fn a_slot_can_come_free_late() {
    let mut api = api(|s| (s.concurrency, s.slot_lag_seconds) = (Some(1), 0.5));
    let first = send(&mut api, 0.0, 1, 100).unwrap();
    api.finish(at(10.0), first.id);
    assert_eq!([10.4, 10.5].map(|seconds| send(&mut api, seconds, 1, 1).is_ok()), [false, true]);
}

#[test]
fn a_workspace_limit_holds_that_workspace_alone_and_shows_in_the_combined_headers() {
    let mut api = api(|s| (s.workspace_tpm, s.tokens_per_second) = (Some(12_000), 1e9));
    send(&mut api, 0.0, 4_000, 4_000).unwrap();
    let refused = send(&mut api, 0.5, 5_000, 0).unwrap_err();
    assert_eq!(verdict(&refused), (Workspace, Some(5)));
    let tokens = refused.gauges.unwrap().tokens;
    assert_eq!((tokens.limit, tokens.remaining), (Some(12_000), 4_000));
    assert!(api.arrive(at(0.5), &Call { workspace: "wrkspc_b", ..call(&[text(12_000)], 0) }).is_ok());
}

#[test]
fn the_spend_cap_never_lifts() {
    let mut api = api(|s| s.spend_cap_tokens = Some(3_000));
    assert_eq!(flood(&mut api, 0.0, 1_000).0, 3);
    let refused = send(&mut api, 86_400.0, 1, 0).unwrap_err();
    assert_eq!(verdict(&refused), (SpendCap, None));
    assert!(refused.body().contains("enforced_spend_limit_reached"));
}

#[test]
fn outside_traffic_takes_its_share_of_idle_buckets() {
    for bursts in [None, Some(30.0)] {
        let mut api = api(|s| (s.outside_share, s.outside_burst_seconds) = (0.4, bursts));
        send(&mut api, 0.0, 1, 0).unwrap();
        api.advance(at(3_600.0));
        let took = api.stats().outside;
        for (taken, limit) in [(took.requests, 1e3), (took.input_tokens, 2e6), (took.output_tokens, 4e5)] {
            assert!((taken / limit / 60.0 - 0.4).abs() < 0.02, "{took:?}");
        }
    }
}

#[test]
fn outside_traffic_takes_only_what_is_there() {
    let mut api = api(|s| (s.itpm, s.outside_share, s.outside_burst_seconds) = (60_000, 0.4, Some(30.0)));
    (0..=600).for_each(|second| drop(flood(&mut api, second.into(), 1_000)));
    let stats = api.stats();
    assert!((1.0..40_000.0).contains(&stats.outside.input_tokens), "{stats:?}");
    let unspent = 660_000.0 - stats.input_tokens as f64 - stats.outside.input_tokens;
    assert!((-0.01..1_000.0).contains(&unspent), "{stats:?}");
}

#[test]
fn faults_come_at_their_chances_and_stream_faults_only_to_streams() {
    for (streamed, expected) in [(true, [0.2, 0.4, 0.1]), (false, [0.2, 0.0, 0.0])] {
        let mut api =
            api(|s| (s.overload_chance, s.stream_error_chance, s.broken_stream_chance) = (0.2, 0.5, 0.25));
        for second in 0..10_000 {
            if let Ok(accepted) = api.arrive(at(second.into()), &Call { streamed, ..call(&[], 50) }) {
                api.finish(accepted.ends_at, accepted.id);
            }
        }
        let stats = api.stats();
        let refused = |kind| stats.refusals.get(&kind).copied().unwrap_or(0);
        for (count, chance) in
            [refused(Overloaded), refused(StreamError), stats.broken].into_iter().zip(expected)
        {
            assert!((count as f64 / 10_000.0 - chance).abs() < 0.02, "{stats:?}");
        }
        assert_eq!(stats.rate_limited(), 0);
    }
}
