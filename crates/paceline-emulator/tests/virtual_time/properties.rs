use fastrand::Rng;
use paceline_emulator::{Admission, RampWindow, Stats};

use super::*;

fn random_settings(rng: &mut Rng) -> Settings {
    Settings {
        rpm: rng.u64(5..300),
        itpm: rng.u64(10_000..200_000),
        otpm: rng.u64(2_000..40_000),
        request_burst_seconds: rng.choice([1.0, 10.0, 60.0]).unwrap(),
        token_burst_seconds: rng.choice([1.0, 10.0, 60.0]).unwrap(),
        admission: rng.choice([Admission::Strict, Admission::Debt]).unwrap(),
        workspace_tpm: rng.bool().then(|| rng.u64(10_000..200_000)),
        input_ramp_step: rng.bool().then(|| rng.u64(2_000..20_000)),
        output_ramp_step: rng.bool().then(|| rng.u64(500..5_000)),
        ramp_window: rng.choice([RampWindow::Calendar, RampWindow::Sliding]).unwrap(),
        seed: rng.u64(..),
        ..Settings::default()
    }
}

/// Ten minutes of far more calls than the limits allow.
fn saturate(settings: Settings) -> Stats {
    let mut api = Api::new(settings).unwrap();
    let mut rng = Rng::with_seed(0);
    (0..=6_000)
        .for_each(|tick| drop(send(&mut api, f64::from(tick) / 10.0, rng.u64(1..5_000), rng.u64(..500))));
    api.stats()
}

#[test]
fn retry_after_is_enough_and_a_second_less_is_not() {
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        // Instant replies, because output generated during the wait is new spending.
        let instant =
            Settings { first_token_seconds: 0.0, tokens_per_second: 1e9, ..random_settings(&mut rng) };
        let mut api = Api::new(instant).unwrap();
        let mut now = 0.0;
        for _ in 0..20 {
            now += 0.01 + rng.f64() / 5.0;
            let (input, output) = (rng.u64(1..10_000), rng.u64(..2_000));
            let Err(refused) = send(&mut api, now, input, output) else { continue };
            kinds.insert(refused.kind);
            now += refused.retry_after.unwrap().as_secs_f64();
            assert!(send(&mut api, now - 1.0, input, output).is_err(), "seed {seed}: {refused:?} was late");
            assert!(send(&mut api, now, input, output).is_ok(), "seed {seed}: {refused:?} was early");
        }
    }
    assert_eq!(kinds.len(), 6, "every timed refusal is covered: {kinds:?}");
}

#[test]
fn strict_admission_never_grants_more_than_the_bucket_and_its_refill() {
    for seed in 0..20 {
        let settings = Settings {
            admission: Admission::Strict,
            outside_share: 0.3,
            ..random_settings(&mut Rng::with_seed(seed))
        };
        let stats = saturate(settings.clone());
        assert!(stats.accepted as f64 + stats.outside.requests <= 11.0 * settings.rpm as f64, "seed {seed}");
        assert!(
            stats.input_tokens as f64 + stats.outside.input_tokens <= 11.0 * settings.itpm as f64,
            "seed {seed}"
        );
        assert_eq!(stats.deepest_input_debt, 0, "seed {seed}");
    }
}

#[test]
fn a_seed_decides_the_whole_run() {
    let run = |seed| {
        saturate(Settings {
            itpm: 99_000,
            outside_share: 0.3,
            overload_chance: 0.1,
            seed,
            ..Settings::default()
        })
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn timing_varies_by_a_fifth_either_way() {
    let mut api = Api::new(Settings::default()).unwrap();
    let calls: Vec<_> = (0..500).map(|_| send(&mut api, 0.0, 1, 100).unwrap()).collect();
    let first_tokens = calls.iter().map(|call| call.first_byte_at.as_secs_f64() / 0.3).collect();
    let speeds = calls.iter().map(|call| 1.0 / (call.ends_at - call.first_byte_at).as_secs_f64()).collect();
    for mut ratios in [first_tokens, speeds] as [Vec<f64>; 2] {
        ratios.sort_by(f64::total_cmp);
        assert!((0.799..0.82).contains(&ratios[0]) && (1.18..1.201).contains(&ratios[499]));
    }
}
