//! The simulated callers' habits.

use std::{rc::Rc, time::Duration};

use paceline_core::Content;
use paceline_emulator::{OutageKind, Settings};
use paceline_simulator::{Job, Lane, Network, Piece, Report, Sender, Setup, simulate};

/// Calls made at once, whose replies are not streamed and take about 10 s.
fn lane(calls: u64) -> Lane {
    let job = |hash| Job {
        at: 0.0,
        pieces: Rc::new([Piece { hash, tokens: 100, content: Content::Letters, estimate: 100.0 }]),
        length: 1,
        breakpoint: None,
        output: 1_000,
        hidden_output: 0,
        streamed: false,
    };
    Lane::new((0..calls).map(job).collect(), usize::MAX)
}

fn run(api: Settings, lane: Lane, sender: Sender) -> Report {
    simulate(&Setup::new(api, vec![lane]), sender)
}

#[test]
fn a_hang_up_cancels_the_call_and_each_attempt_is_paid_in_vain() {
    for sender in [Sender::SdkDefaults, Sender::Paceline] {
        let report = run(Settings::default(), Lane { hangs_up_after: Some(5.0), ..lane(1) }, sender);
        assert_eq!((report.finished, report.paid_in_vain), (0, 3));
        assert_eq!((report.api.cancelled, report.api.in_flight), (3, 0));
    }
}

#[test]
fn a_killed_program_sends_nothing_more() {
    for sender in [Sender::EndlessRetries, Sender::Paceline] {
        let api = Settings { rpm: 10, ..Settings::default() };
        let report = run(api, Lane { leaves_at: Some(20.0), ..lane(30) }, sender);
        assert!(report.admissions.last().is_some_and(|last| last.at <= 20.0));
        assert_eq!((report.paid_in_vain, report.api.in_flight), (0, 0));
    }
}

#[test]
fn only_endless_retries_outlast_an_outage() {
    let api =
        Settings { outage_seconds: Some(900.0), outage_kind: OutageKind::Unreachable, ..Settings::default() };
    let never_retries = Lane { retries: Some(0), ..lane(5) };
    let plain = run(api.clone(), never_retries.clone(), Sender::SdkDefaults);
    assert_eq!((plain.finished, plain.refused.len()), (0, 5));
    assert_eq!(run(api, never_retries, Sender::EndlessRetries).finished, 5);
}

#[test]
fn an_sdk_backs_off_in_place_of_a_wait_that_is_too_long() {
    let api = Settings { throttled_key: Some(lane(1).api_key()), ..Settings::default() };
    let seconds = |longest| {
        let lane = Lane { longest_retry_after: Some(Duration::from_secs(longest)), ..lane(1) };
        run(api.clone(), lane, Sender::SdkDefaults).seconds
    };
    assert!(seconds(59) < 2.0);
    assert!(seconds(60) > 120.0);
}

#[test]
fn jitter_reorders_calls() {
    let is_in_order = |jitter| {
        let network = Network { delay: 0.02, jitter };
        let setup = Setup { network, ..Setup::new(Settings::default(), vec![lane(20)]) };
        let report = simulate(&setup, Sender::SdkDefaults);
        report.fates[0].iter().map(|fate| fate.admission.unwrap().at).is_sorted()
    };
    assert_eq!([0.0, 0.1].map(is_in_order), [true, false]);
}
