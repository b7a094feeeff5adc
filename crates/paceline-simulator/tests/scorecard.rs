//! A short version of the scorecard, and behaviours that need a whole run to show.

use std::{num::NonZeroU64, path::Path, time::Duration};

use paceline_core::{Dimension, Notice, RampSetting};
use paceline_emulator::{HeaderMode, LimitChange, RampWindow};
use paceline_simulator::{
    Lane, Report, Sender, Setup,
    scenarios::{self, INPUT_BOUND, World},
    scorecard::{Row, Target},
    simulate,
};

/// The one row that misses its targets in some seeds, as `docs/figures.md` says. It has a test of its own.
const LONG_REPLIES: &str = "Output, 2 min, small tier";

fn assert_met(row: &Row, seeds: u64, minutes: f64) {
    let score = row.worst(Sender::Paceline, 0..seeds, minutes).unwrap();
    assert!(score.missed_seeds.is_empty(), "{}: {score} in seeds {:?}", row.name, score.missed_seeds);
}

#[test]
fn every_other_workload_meets_its_targets() {
    for row in scenarios::synthetic().into_iter().filter(|row| row.name != LONG_REPLIES) {
        // Seed 0 has no hidden limit, whose learning a short run could not make up for.
        let is_large = row.name.contains("Scale") && !row.name.contains("2 min");
        if is_large { assert_met(&row, 1, 8.0) } else { assert_met(&row, 3, 60.0) }
    }
}

#[test]
fn replies_far_longer_than_the_output_bucket_all_finish_with_a_few_refusals_an_hour() {
    let row = scenarios::synthetic().into_iter().find(|row| row.name == LONG_REPLIES).unwrap();
    for seed in [0, 1, 2, 9, 39, 114] {
        let setup = (row.setup)(seed, 60.0);
        let report = simulate(&setup, Sender::Paceline);
        let score = row.score(&setup, &report);
        let is_in_time = matches!(score.measures[0], Target::Time(ratio) if ratio <= 1.05);
        assert!(report.finished == report.calls && is_in_time, "seed {seed}: {score}");
        assert!(report.warm_refusals() <= 6, "seed {seed}: {score}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn with_shared_data_both_traces_meet_their_targets() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/traces");
    scenarios::traces(&folder).unwrap().iter().for_each(|row| assert_met(row, 3, 60.0));
}

#[test]
fn the_baselines_miss_the_same_targets() {
    let rows = scenarios::synthetic();
    let row = rows.iter().find(|row| row.name == "Cold shared prefix").unwrap();
    for sender in &Sender::ALL[1..] {
        assert_eq!(row.worst(*sender, 0..1, 10.0).unwrap().missed_seeds, [0], "{sender:?}");
    }
}

fn run(minutes: f64, change: impl FnOnce(&mut Setup)) -> Report {
    let mut setup = World::new(0, minutes, INPUT_BOUND).saturated(2_000.0, 100.0);
    change(&mut setup);
    let report = simulate(&setup, Sender::Paceline);
    assert_eq!(report.finished, report.calls);
    report
}

fn input_in_minute(report: &Report, minute: usize) -> f64 {
    report.admissions.iter().filter(|call| call.at as usize / 60 == minute).map(|call| call.cost[1]).sum()
}

#[test]
fn a_seed_fixes_the_whole_run() {
    let [first, second] =
        [(); 2].map(|()| run(5.0, |setup| (setup.api.overload_chance, setup.api.outside_share) = (0.1, 0.3)));
    assert_eq!((first.api, first.notices), (second.api, second.notices));
}

#[test]
fn limits_that_fall_and_rise_are_followed() {
    let report = run(15.0, |setup| {
        setup.api.limit_change =
            [(180.0, 0.4), (420.0, 2.0)].map(|(seconds, factor)| LimitChange { seconds, factor }).into();
    });
    assert!(report.api.rate_limited() <= 1);
    for (minute, limit) in [(2, 200_000.0), (5, 80_000.0), (8, 400_000.0)] {
        assert!((input_in_minute(&report, minute) / limit - 1.0).abs() < 0.05, "minute {minute}");
    }
}

#[test]
fn a_configured_ramp_draws_no_refusal() {
    for window in [RampWindow::Calendar, RampWindow::Sliding] {
        let report = run(10.0, |setup| {
            (setup.api.input_ramp_floor, setup.api.input_ramp_step, setup.api.ramp_window) =
                (50_000, Some(30_000), window);
            let [start, step] = [50_000, 30_000].map(|tokens| NonZeroU64::new(tokens).unwrap());
            setup.policy.ceilings.input_ramp = Some(RampSetting { start, step });
        });
        assert_eq!(report.api.rate_limited(), 0, "{window:?}");
        assert!(input_in_minute(&report, 8) > 190_000.0);
    }
}

#[test]
fn a_learned_ramp_is_climbed_again_after_quiet() {
    let report = run(12.0, |setup| {
        (setup.api.input_ramp_floor, setup.api.input_ramp_step) = (50_000, Some(30_000));
        (setup.api.ramp_memory_seconds, setup.api.ramp_half_life_seconds) = (300.0, 60.0);
        setup.lanes[0].jobs[650..].iter_mut().for_each(|job| job.at = 2_400.0);
    });
    let minutes_at_work = (0..60).filter(|&minute| input_in_minute(&report, minute) > 0.0).count();
    assert!(report.warm_refusals() <= 8 * minutes_at_work, "{:?}", report.api.refusals);
    assert!(input_in_minute(&report, 40) <= 50_000.0 && input_in_minute(&report, 43) > 120_000.0);
}

#[test]
fn outside_traffic_is_reported_only_when_there_is_some() {
    for share in [0.0, 0.4] {
        let notices = run(15.0, |setup| setup.api.outside_share = share).notices;
        let reported = notices.iter().rev().find_map(|(_, notice)| match *notice {
            Notice::Outside { dimension: Dimension::InputTokens, share } => Some(share),
            _ => None,
        });
        assert!((reported.unwrap_or(0.0) - share).abs() < 0.08, "{reported:?}");
    }
}

#[test]
fn all_finish_with_few_refusals_whatever_else_the_api_does() {
    let changes: [fn(&mut Setup); 6] = [
        |setup| setup.api.headers = HeaderMode::NoLimit,
        |setup| setup.api.headers = HeaderMode::None,
        |setup| setup.api.workspace_tpm = Some(100_000),
        |setup| setup.api.overload_chance = 0.2,
        |setup| setup.api.stream_error_chance = 0.2,
        |setup| setup.api.input_estimate = 1.4,
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let report = run(5.0, change);
        // With no headers, only refusals can show the limit.
        let most = if index == 1 { 2.0 * report.seconds / 60.0 } else { report.calls as f64 / 100.0 };
        assert!(report.warm_refusals() as f64 <= most, "{index}: {:?}", report.api.refusals);
    }
}

#[test]
fn max_tokens_is_not_reserved_and_an_api_that_reserves_it_is_followed() {
    for reserves in [false, true] {
        let mut setup = World::new(0, 0.0, INPUT_BOUND).saturated(2_000.0, 100.0);
        (setup.api.reserve_max_tokens, setup.max_tokens) = (reserves, 8_192);
        setup.lanes[0].jobs.truncate(50);
        let [paced, direct] = [Sender::Paceline, Sender::EndlessRetries]
            .map(|sender| simulate(&setup, sender).admissions[49].at);
        assert!(paced < 1.25 * direct + 1.0, "{reserves}: {paced} s against {direct} s");
    }
}

#[test]
fn a_shallow_bucket_that_headers_count_down_from_is_no_neighbour() {
    let names = ["Input, small tier", "Output, short, small tier", "Neighbour, steady", "Interactive, input"];
    let rows = scenarios::synthetic().into_iter().filter(|row| names.contains(&row.name.as_str()));
    for mut row in rows {
        let (target, targets) = (row.refusals, row.targets.clone());
        // These seeds allow a second of requests, and 60, 15 and 30 s of tokens.
        for (seed, headers) in
            [1, 4, 7].into_iter().flat_map(|seed| [(seed, HeaderMode::Full), (seed, HeaderMode::NoReset)])
        {
            let mut setup = (row.setup)(seed, 60.0);
            (setup.api.show_bursts, setup.api.headers) = (true, headers);
            // With no `reset` the depth stays unknown, which costs refusals but must cost no speed.
            row.refusals = if headers == HeaderMode::Full { target } else { 1.5 };
            row.targets = targets.clone();
            // Nor can the reserve be sized, so background work leaves more unused than it need.
            if headers == HeaderMode::NoReset && row.name.starts_with("Interactive") {
                row.targets = vec![Target::InteractiveWait(0.1)];
            }
            let score = row.score(&setup, &simulate(&setup, Sender::Paceline));
            assert!(score.missed_seeds.is_empty(), "{}, seed {seed}, {headers:?}: {score}", row.name);
        }
    }
}

#[test]
fn a_launch_loses_no_call_whose_last_attempt_was_timed_too_early() {
    let row = scenarios::synthetic().into_iter().find(|row| row.name == "All at once, Python").unwrap();
    let score = row.varied(|setup| setup.api.show_bursts = true).worst(Sender::Paceline, 4..5, 60.0).unwrap();
    assert!(score.missed_seeds.is_empty(), "{score}");
}

#[test]
fn a_launch_of_six_deadlines_finishes_on_the_sdks_two_retries() {
    let mut lost = Vec::new();
    for seed in 0..26 {
        let mut world = World::new(seed, 2.0, INPUT_BOUND);
        (world.api.request_burst_seconds, world.api.token_burst_seconds) = (60.0, 60.0);
        let mut lane = Lane { workers: usize::MAX, ..world.batch(1.0, 2_000.0, 30.0) };
        // A real client takes a while to open its connections.
        (0..)
            .zip(&mut lane.jobs)
            .for_each(|(index, job)| job.at = f64::from(index) * 0.003 * (seed % 13) as f64);
        let mut setup = Setup::new(world.api, vec![lane]);
        setup.policy.effort.iter_mut().for_each(|effort| effort.deadline = Some(Duration::from_secs(30)));
        let report = simulate(&setup, Sender::Paceline);
        lost.extend((report.finished < report.calls).then_some((seed, report.calls - report.finished)));
    }
    assert_eq!(lost, []);
}
