//! Predictions from a recorded run, against what the same programs then do under the new limits.

use std::time::Duration;

use fastrand::Rng;
use paceline_core::{Attempt, Cause, Details, Fate, Policy, Record};
use paceline_simulator::{
    Lane, Sender, Setup,
    scenarios::{INPUT_BOUND, Tier, World},
    simulate,
    what_if::{Limits, Outcome, Recording, Scenario, Traffic, smallest_limits},
};

const AMPLE: Tier = [4_000, 2_000_000, 400_000];

/// Three minutes' worth of calls at the lower limits.
fn setup(seed: u64, [rpm, itpm, otpm]: Tier, program: impl FnOnce(&mut World) -> Lane) -> Setup {
    let mut world = World::new(seed, 3.0, INPUT_BOUND);
    (world.api.request_burst_seconds, world.api.token_burst_seconds) = (60.0, 60.0);
    let lane = program(&mut world);
    (world.api.rpm, world.api.itpm, world.api.otpm) = (rpm, itpm, otpm);
    Setup { keeps_attempts: true, ..Setup::new(world.api, vec![lane]) }
}

fn record(setup: &Setup) -> Traffic {
    record_with(setup, |_| {})
}

fn record_with(setup: &Setup, change: impl Fn(&mut Attempt)) -> Traffic {
    let mut recording = Recording::default();
    for (seconds, mut attempt) in simulate(setup, Sender::Paceline).attempts {
        change(&mut attempt);
        let status = matches!(attempt.fate, Fate::Failed(_)).then_some(429);
        let ended_ms = 1_800_000_000_000 + (1e3 * (seconds + setup.start.as_secs_f64())) as u64;
        let call = attempt.fingerprint.0.wrapping_add(attempt.sdk_retries.into());
        recording.add(
            &Record { ended_ms, call, attempt, details: Details { status, ..Details::default() } },
            None,
        );
    }
    let mut pools = recording.finish();
    assert_eq!(pools.len(), 1);
    pools.remove(0)
}

fn predict(traffic: &Traffic, limits: Limits) -> Outcome {
    Scenario { traffic, limits, nodes: 1, policy: &Policy::default() }.run(Sender::Paceline)
}

/// Each rests between the two numbers of seconds.
fn workers(world: &mut World, workers: usize, rests: [f64; 2]) -> Lane {
    let (lane, mut random) = (world.batch(1.0, 2_000.0, 100.0), Rng::with_seed(world.api.seed));
    let rest = |job| if job < workers { 0.0 } else { rests[0] + (rests[1] - rests[0]) * random.f64() };
    Lane { workers, pauses: (0..lane.jobs.len()).map(rest).collect(), ..lane }
}

/// As `paceline batch` keeps one. It has calls enough that the chance speed of the last reply counts for little.
fn line(world: &mut World, length: usize) -> Lane {
    Lane { workers: length, keeps_line: true, ..world.batch(3.0, 2_000.0, 100.0) }
}

/// Clumps of so many calls, at even times.
fn clockwork(world: &mut World, clump: usize) -> Lane {
    let mut lane = world.batch(1.0, 2_000.0, 100.0);
    (0..).zip(&mut lane.jobs).for_each(|(index, job)| job.at = 0.4 * (index / clump * clump) as f64);
    Lane { workers: usize::MAX, ..lane }
}

type Program = (&'static str, Option<usize>, fn(&mut World) -> Lane);

const PROGRAMS: [Program; 12] = [
    ("many workers", Some(48), |world| workers(world, 48, [0.0, 0.02])),
    ("few workers", Some(6), |world| workers(world, 6, [0.0, 0.02])),
    ("one agent", Some(1), |world| workers(world, 1, [0.0, 1.0])),
    ("workers that rest", Some(12), |world| workers(world, 12, [2.0, 2.0])),
    ("workers that rest unevenly", Some(16), |world| workers(world, 16, [0.5, 2.5])),
    ("light arrivals", None, |world| world.arrivals(0.5, 2_000.0, 100.0)),
    ("heavy arrivals", None, |world| world.arrivals(1.8, 2_000.0, 100.0)),
    ("even arrivals", None, |world| clockwork(world, 1)),
    ("clumps", None, |world| clockwork(world, 20)),
    ("a long line", Some(256), |world| line(world, 256)),
    ("a short line", Some(16), |world| line(world, 16)),
    ("a late line", Some(64), |world| {
        let mut lane = line(world, 64);
        (0..).zip(&mut lane.jobs).for_each(|(index, job)| job.at = f64::from(index.min(200)));
        lane
    }),
];

#[test]
fn calls_that_a_stopped_run_took_back_and_the_next_one_made_are_not_lost() {
    let attempts = simulate(&setup(0, AMPLE, |world| line(world, 16)), Sender::Paceline).attempts;
    let made = || attempts.iter().map(|(_, attempt)| attempt.clone()).filter(|it| it.fate == Fate::Finished);
    let withdrawn = made().take(3).map(|it| Attempt { fate: Fate::Abandoned, number: 0, tokens: None, ..it });
    let mut recording = Recording::default();
    for (call, attempt) in (0..).zip(withdrawn.chain(made().skip(1).take(4))) {
        recording.add(&Record { ended_ms: 60_000 * call, call, attempt, details: Details::default() }, None);
    }
    let recorded = recording.finish().remove(0).recorded.unwrap();
    assert_eq!((recorded.calls, recorded.finished), (5, 4));
}

#[test]
fn a_run_under_one_limit_predicts_the_run_under_another() {
    let mut misses = Vec::new();
    for (seed, (name, workers, program)) in (0..3).flat_map(|seed| PROGRAMS.map(|program| (seed, program))) {
        for (from, to) in [(INPUT_BOUND, AMPLE), (AMPLE, INPUT_BOUND)] {
            let traffic = record(&setup(seed, from, program));
            assert_eq!(traffic.limits, from.map(Some));
            let real = simulate(&setup(seed, to, program), Sender::Paceline).seconds;
            let (found, error) =
                (traffic.programs[0].workers, predict(&traffic, to.map(Some)).seconds / real - 1.0);
            // Workers with uneven rests, and a line, look like arrivals until a limit makes them wait.
            let is_hidden = (name.ends_with("unevenly") || name.ends_with("line")) && from == AMPLE;
            let is_mistaken = found.is_some() != workers.is_some()
                || traffic.programs[0].keeps_line != name.ends_with("line");
            if (is_mistaken && !is_hidden) || error.abs() > 0.05 {
                misses.push(format!(
                    "{name}, seed {seed}, from {from:?}: {found:?} workers, off by {error:.3}"
                ));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn workers_taken_for_arrivals_would_be_predicted_badly() {
    let mut traffic = record(&setup(0, INPUT_BOUND, PROGRAMS[0].2));
    let as_workers = predict(&traffic, AMPLE.map(Some)).seconds;
    traffic.programs[0].set_workers(None);
    assert!(predict(&traffic, AMPLE.map(Some)).seconds > 3.0 * as_workers);
}

#[test]
fn limits_that_no_header_states_are_kept() {
    type Change = fn(&mut Setup);
    let cases: [(Cause, Change); 4] = [
        (Cause::Concurrency, |setup| setup.api.concurrency = Some(5)),
        (Cause::Requests, |setup| (setup.api.rpm, setup.api.request_burst_seconds) = (120, 1.0)),
        (Cause::Ramp, |setup| {
            (setup.api.input_ramp_floor, setup.api.input_ramp_step) = (90_000, Some(60_000))
        }),
        (Cause::InputTokens, |setup| (setup.api.itpm, setup.api.outside_share) = (150_000, 0.4)),
    ];
    for (cause, change) in cases {
        let mut setup = setup(0, AMPLE, PROGRAMS[0].2);
        change(&mut setup);
        let traffic = record(&setup);
        let (again, recorded) = (predict(&traffic, traffic.limits), traffic.recorded.unwrap());
        assert_eq!(again.binding, Some(cause));
        let error = again.seconds / recorded.seconds - 1.0;
        assert!(error.abs() < 0.05, "{cause:?} is off by {error}: {:?}", traffic.hidden);
    }
}

#[test]
fn a_shallow_bucket_that_the_headers_show_is_no_neighbour() {
    let traffic = record_with(&setup(0, AMPLE, PROGRAMS[5].2), |attempt| {
        attempt.readings[2].remaining = Some(AMPLE[2] / 12);
        (attempt.readings[2].full_in, attempt.outside[2]) = (Some(1.0), 0.93);
    });
    assert_eq!(traffic.hidden.outside, [0.0; 3]);
    assert_eq!(traffic.hidden.burst_seconds.map(|seconds| seconds.map(f64::round)), [None, Some(5.0)]);
}

#[test]
fn a_call_counts_once_however_often_it_was_tried() {
    for observe in [true, false] {
        let mut setup = setup(0, INPUT_BOUND, |world| world.arrivals(3.0, 2_000.0, 100.0));
        (setup.policy.observe, setup.api.overload_chance) = (observe, 0.1);
        setup.policy.effort.iter_mut().for_each(|effort| effort.deadline = Some(Duration::from_secs(20)));
        let (real, recorded) = (simulate(&setup, Sender::Paceline), record(&setup).recorded.unwrap());
        assert!(real.attempts.len() > real.calls + 100);
        assert_eq!((recorded.calls, recorded.finished), (real.calls, real.finished));
    }
}

#[test]
fn scaling_multiplies_calls_and_workers_but_not_time() {
    let arrivals = record(&setup(0, AMPLE, PROGRAMS[5].2));
    let mut tripled = arrivals.clone();
    tripled.scale(3.0);
    assert_eq!(tripled.totals(), arrivals.totals().map(|total| 3 * total));
    assert_eq!(tripled.calls().last().unwrap().at, arrivals.calls().last().unwrap().at);

    let mut halved = record(&setup(0, AMPLE, PROGRAMS[0].2));
    halved.scale(0.5);
    assert_eq!((halved.totals()[0], halved.programs[0].workers), (200, Some(24)));
}

#[test]
fn the_smallest_limits_are_enough_and_none_has_much_to_spare() {
    let (traffic, policy) = (record(&setup(0, AMPLE, PROGRAMS[6].2)), Policy::default());
    let scenario = Scenario { traffic: &traffic, limits: [None; 3], nodes: 1, policy: &policy };
    let limits = smallest_limits(scenario, 5.0).0.unwrap().map(Some);
    let p95 = |limits| predict(&traffic, limits).wait_seconds.unwrap().p95;
    assert!(p95(limits) <= 5.0);
    for index in 0..3 {
        let mut lower = limits;
        lower[index] = lower[index].map(|limit| limit * 9 / 10);
        assert!(p95(lower) > 5.0, "{lower:?} are enough too");
    }

    let mut capped = traffic.clone();
    capped.hidden.concurrency = Some(2);
    assert_eq!(smallest_limits(Scenario { traffic: &capped, ..scenario }, 5.0).0, None);
}

#[test]
fn no_output_limit_is_advised_that_a_burst_meets_only_by_a_deep_debt() {
    let mut burst = setup(0, AMPLE, |world| workers(world, 60, [0.0, 0.02]));
    burst.lanes[0].jobs.truncate(60);
    let output: u64 = burst.lanes[0].jobs.iter().map(|job| job.output).sum();
    let (traffic, policy) = (record(&burst), Policy::default());
    let scenario = Scenario { traffic: &traffic, limits: [None; 3], nodes: 1, policy: &policy };
    let [.., advised] = smallest_limits(scenario, 5.0).0.unwrap();
    assert!(advised > output / 3, "{advised} for {output}");
}

#[test]
fn a_neighbour_shows_in_a_run_of_a_minute_or_two() {
    for (seed, share) in (0..4).flat_map(|seed| [(seed, 0.0), (seed, 0.4)]) {
        let mut setup = setup(seed, INPUT_BOUND, |world| workers(world, 48, [0.0, 0.02]));
        setup.api.outside_share = share;
        setup.lanes[0].jobs.truncate(190);
        let found = record(&setup).hidden.outside[1] / INPUT_BOUND[1] as f64;
        // A neighbour gets less than it wants of a bucket that is often empty.
        let report = simulate(&setup, Sender::Paceline);
        let minutes = report.admissions.last().unwrap().at / 60.0;
        let taken = report.outside[1] as f64 / minutes / INPUT_BOUND[1] as f64;
        assert!((found - taken).abs() <= 0.2 * taken, "seed {seed}: {found} for {taken}");
    }
}
