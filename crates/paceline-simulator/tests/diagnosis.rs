//! The diagnosis against runs that were built to have one known cause, or none.

use std::rc::Rc;

use paceline_core::{Cause, Content, Details, Record};
use paceline_journal::diagnosis::{Diagnoser, PoolDiagnosis};
use paceline_simulator::{
    Lane, Piece, Report, Sender, Setup,
    scenarios::{INPUT_BOUND, Tier, World},
    simulate,
};

const AMPLE: Tier = [4_000, 2_000_000, 400_000];

fn diagnose(report: &Report) -> PoolDiagnosis {
    let mut diagnoser = Diagnoser::default();
    for (call, (seconds, attempt)) in (0..).zip(&report.attempts) {
        let organization_id = attempt.readings[0].remaining.map(|_| "org".into());
        let details = Details { organization_id, ..Details::default() };
        let ended_ms = 1_800_000_000_000 + (1e3 * seconds) as u64;
        diagnoser.add(&Record { ended_ms, call, attempt: attempt.clone(), details });
    }
    let mut pools = diagnoser.finish().pools;
    assert_eq!(pools.len(), 1);
    pools.remove(0)
}

fn run(mut setup: Setup, observe: bool) -> Report {
    (setup.keeps_attempts, setup.policy.observe, setup.max_tokens) = (true, observe, 4_096);
    simulate(&setup, Sender::Paceline)
}

/// From a quarter of a minute past the bucket's depth to five minutes, by seed.
fn world(seed: u64, tier: Tier) -> World {
    let mut world = World::new(seed, [0.25, 0.5, 2.0, 5.0][seed as usize / 2 % 4], tier);
    // A limit on bursts of requests would be a second cause.
    world.api.request_burst_seconds = 60.0;
    world
}

/// So many calls of a middling size from so many workers, within every stated limit.
fn modest(seed: u64, calls: usize, workers: usize, change: impl FnOnce(&mut World)) -> Setup {
    let mut world = world(seed, AMPLE);
    change(&mut world);
    let mut lane = world.batch(0.2, 1_000.0, 150.0);
    lane.jobs.truncate(calls);
    Setup::new(world.api, vec![Lane { workers, ..lane }])
}

type Case = (Option<Cause>, fn(u64) -> Setup);

const CASES: [Case; 16] = [
    (None, |seed| modest(seed, 30 + 10 * seed as usize, 40, |_| {})),
    (None, |seed| modest(seed, 25, 25, |world| world.api.rpm = 50)),
    (None, |seed| {
        let mut world = world(seed, INPUT_BOUND);
        let lane = world.arrivals(0.5, 2_000.0, 200.0);
        Setup::new(world.api, vec![lane])
    }),
    (None, |seed| modest(seed, 300, 8, |world| world.api.overload_chance = 0.01)),
    (Some(Cause::Requests), |seed| world(seed, [60, 2_000_000, 400_000]).saturated(200.0, 50.0)),
    (Some(Cause::Requests), |seed| {
        modest(seed, 60, 30, |world| (world.api.rpm, world.api.request_burst_seconds) = (240, 1.0))
    }),
    (Some(Cause::InputTokens), |seed| world(seed, INPUT_BOUND).saturated(2_000.0, 100.0)),
    (Some(Cause::InputTokens), |seed| {
        let mut world = world(seed, INPUT_BOUND);
        world.api.outside_share = 0.4;
        world.saturated(2_000.0, 100.0)
    }),
    (Some(Cause::OutputTokens), |seed| world(seed, [1_000, 2_000_000, 20_000]).saturated(300.0, 200.0)),
    (Some(Cause::OutputTokens), |seed| world(seed, [1_000, 2_000_000, 8_000]).saturated(300.0, 600.0)),
    (Some(Cause::Ramp), |seed| {
        modest(seed, 200, 32, |world| {
            (world.api.input_ramp_floor, world.api.input_ramp_step) = (40_000, Some(30_000));
            world.api.ramp_hide_figures = seed.is_multiple_of(3);
        })
    }),
    (Some(Cause::Ramp), |seed| modest(seed, 200, 16, |world| world.api.output_ramp_step = Some(6_000))),
    (Some(Cause::Concurrency), |seed| {
        modest(seed, 100, 24, |world| world.api.concurrency = Some(3 + seed % 6))
    }),
    (Some(Cause::Workspace), |seed| modest(seed, 100, 24, |world| world.api.workspace_tpm = Some(60_000))),
    (Some(Cause::SpendCap), |seed| {
        modest(seed, 100, 8, |world| world.api.spend_cap_tokens = Some(20_000 + 4_000 * seed))
    }),
    (Some(Cause::Overloaded), |seed| {
        modest(seed, 100, 16, |world| world.api.overload_chance = 0.15 + 0.02 * seed as f64)
    }),
];

#[test]
fn the_cause_is_right_in_98_runs_of_100_paced_or_observed() {
    let (mut runs, mut wrong) = (0, Vec::new());
    for (index, (cause, setup)) in CASES.iter().enumerate() {
        for (seed, observe) in (0..16).flat_map(|seed| [(seed, false), (seed, true)]) {
            let report = run(setup(seed), observe);
            let diagnosis = diagnose(&report);
            assert_eq!(diagnosis.attempts, report.api.accepted + report.api.refusals.values().sum::<u64>());
            assert!(diagnosis.cause.is_none() || !diagnosis.remedies.is_empty());
            runs += 1;
            if diagnosis.cause != *cause {
                wrong.push(format!(
                    "case {index}, seed {seed}, observe {observe}: {} {:?}",
                    diagnosis.verdict, diagnosis.evidence
                ));
            }
        }
    }
    println!("{} of {runs} right\n{}", runs - wrong.len(), wrong.join("\n"));
    assert!(100 * wrong.len() <= 2 * runs);
}

fn figure(diagnosis: &PoolDiagnosis, kind: &str, name: &str) -> Option<f64> {
    diagnosis.remedies.iter().find(|remedy| remedy.kind == kind).map(|remedy| remedy.figures[name])
}

fn with_prefix(seed: u64, tokens: u64, output: f64, is_cached: bool) -> Setup {
    let mut world = World::new(seed, if is_cached { 4.0 } else { 1.0 }, INPUT_BOUND);
    let prefix = Piece { hash: 1, tokens, content: Content::Letters, estimate: 0.9 * tokens as f32 };
    let mut lane = world.batch(1.0, 1_000.0, output);
    for job in &mut lane.jobs {
        (job.pieces, job.length, job.breakpoint) =
            (Rc::new([prefix, job.pieces[0]]), 2, is_cached.then_some(0));
    }
    Setup::new(world.api, vec![lane])
}

/// Once the first bucketful has gone.
fn calls_per_minute(report: &Report) -> f64 {
    let steady: Vec<_> = report.admissions.iter().filter(|call| call.at > 60.0).collect();
    60.0 * steady.len() as f64 / (steady[steady.len() - 1].at - 60.0)
}

#[test]
fn following_the_caching_advice_gains_what_it_promised() {
    // In the last, output binds before the whole gain is had.
    for (seed, tokens, output) in
        [(0, 1_500, 100.0), (1, 4_000, 100.0), (2, 12_000, 100.0), (3, 8_000, 800.0)]
    {
        let [before, after] =
            [false, true].map(|is_cached| run(with_prefix(seed, tokens, output, is_cached), false));
        let gained = calls_per_minute(&after) / calls_per_minute(&before);
        for report in [before, run(with_prefix(seed, tokens, output, false), true)] {
            let promised = figure(&diagnose(&report), "cache_prefix", "gain").unwrap();
            println!("prefix of {tokens}: promised {promised:.2}, gained {gained:.2}");
            assert!((gained / promised - 1.0).abs() <= 0.2);
        }
        assert_eq!(figure(&diagnose(&after), "cache_prefix", "gain"), None);
    }
}

#[test]
fn a_neighbours_share_a_concurrency_cap_and_the_use_of_a_full_limit_are_measured() {
    for observe in [false, true] {
        let shared = diagnose(&run(CASES[7].1(6), observe));
        assert!(
            figure(&shared, "outside_traffic", "share").is_some_and(|share| (0.3..0.5).contains(&share)),
            "{shared:?}"
        );
        for (case, seed) in [2, 4, 6, 8].into_iter().flat_map(|case| (0..16).map(move |seed| (case, seed))) {
            let alone = diagnose(&run(CASES[case].1(seed), observe));
            assert_eq!(
                figure(&alone, "outside_traffic", "share"),
                None,
                "case {case}, seed {seed}, observe {observe}"
            );
            assert_eq!(figure(&alone, "stacked_retries", "calls"), None);
        }
        assert_eq!(
            figure(&diagnose(&run(CASES[12].1(2), observe)), "concurrency", "calls_in_flight"),
            Some(5.0)
        );
    }
    let saturated = diagnose(&run(CASES[6].1(6), false));
    assert!(figure(&saturated, "raise_limit", "peak_per_minute").is_some_and(|used| used > 200_000.0));
}

#[test]
fn the_refill_that_a_shallow_bucket_spills_is_not_outside_traffic() {
    for (load, share) in [(0.4, 0.0), (1.0, 0.0), (0.7, 0.4)] {
        let mut world = World::new(4, 5.0, INPUT_BOUND);
        (world.api.show_bursts, world.api.outside_share) = (true, share);
        let lane = world.arrivals(load, 2_000.0, 100.0);
        let diagnosis = diagnose(&run(Setup::new(world.api, vec![lane]), false));
        assert_eq!(figure(&diagnosis, "outside_traffic", "share").is_some(), share > 0.0, "{load}");
        assert_eq!(diagnosis.cause, (load + share >= 1.0).then_some(Cause::InputTokens), "{load}");
    }
}
