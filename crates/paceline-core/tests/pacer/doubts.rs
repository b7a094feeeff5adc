//! Refusals that name nothing, or whose waits mislead.

use super::*;

/// Twenty workers for `minutes`, whose replies take a second. `limiter` gives each attempt's refusal, if it has one.
/// Returns the calls finished and the refusals.
fn run(minutes: f64, limiter: impl FnMut(f64) -> Option<Option<f64>>) -> (usize, usize) {
    run_with(Cause::Unknown, &Head::default(), minutes, limiter)
}

fn run_with(
    cause: Cause,
    head: &Head,
    minutes: f64,
    mut limiter: impl FnMut(f64) -> Option<Option<f64>>,
) -> (usize, usize) {
    let mut rig = Rig::new();
    // Each call, when its reply ends, and when it may be sent again.
    let mut workers: Vec<_> = rig.calls(20, 100).into_iter().map(|id| (id, f64::MAX, 0.0)).collect();
    let (mut finished, mut refusals) = (0, 0);
    while rig.now < 60.0 * minutes {
        rig.pass(0.02);
        for (id, ends, asked) in &mut workers {
            if rig.now >= *ends {
                rig.finish(*id, head, uncached(100));
                finished += 1;
                (*id, *ends, *asked) = (rig.call(100), f64::MAX, 0.0);
            } else if let Some((at, verdict)) = rig.verdicts.remove(id) {
                assert!(matches!(verdict, Verdict::Send { .. }) && at > *asked - 1e-6, "{verdict:?} at {at}");
                let Some(wait) = limiter(rig.now) else {
                    *ends = rig.now + 1.0;
                    continue;
                };
                refusals += 1;
                *asked = rig.now + wait.unwrap_or(0.0);
                rig.refuse(*id, head, &Refusal { retry_after: wait.map(seconds), ..cause.into() });
            }
        }
    }
    (finished, refusals)
}

/// Lets `limit` calls pass in each `length` of time, and states what `wait` makes of the time that is left.
fn window(limit: u32, length: f64, wait: fn(f64) -> f64) -> impl FnMut(f64) -> Option<Option<f64>> {
    let mut counts = HashMap::new();
    move |now| {
        let count = counts.entry((now / length) as u32).or_insert(0);
        *count += 1;
        (*count > limit).then(|| Some(wait(length - now % length)))
    }
}

#[test]
fn a_wait_that_is_always_the_same_holds_only_the_call_that_got_it() {
    let (finished, _) = run(5.0, window(50, 10.0, |_| 30.0));
    assert!(finished > 1_400, "{finished} of 1,500");
}

#[test]
fn a_call_whose_waits_always_end_in_a_spent_window_is_not_lost() {
    let (finished, _) = run(20.0, window(50, 60.0, |_| 60.0));
    assert_eq!(finished, 1_000);
}

#[test]
fn waits_that_are_true_are_seldom_tested() {
    let (finished, refusals) = run(5.0, window(50, 30.0, f64::ceil));
    assert_eq!(finished, 500);
    assert!(refusals <= 20, "{refusals} in ten windows");
}

#[test]
fn refusals_by_chance_hardly_slow_the_other_calls() {
    for wait in [None, Some(2.0)] {
        let mut random = fastrand::Rng::with_seed(1);
        let (finished, _) = run(5.0, |_| (random.f64() < 0.06).then_some(wait));
        // With no gateway, the workers would finish 5,100 to 5,600.
        assert!(finished > 4_400, "{finished}");
    }
}

#[test]
fn a_limit_that_follows_refusals_by_chance_is_learned() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut limit = window(50, 30.0, f64::ceil);
    let mut late_refusals = 0;
    run(5.0, |now| match now < 60.0 {
        true => (random.f64() < 0.06).then_some(None),
        false => limit(now).inspect(|_| late_refusals += 1),
    });
    assert!(late_refusals <= 32, "{late_refusals} in four minutes");
}

#[test]
fn no_call_is_sent_before_its_wait_is_over_when_refusals_turn_out_to_be_chance() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (_, refusals) = run(1.0, |_| (random.f64() < 0.08).then(|| Some(1.0 + 3.0 * random.f64())));
        assert!(refusals > 0);
    }
}

#[test]
fn a_wait_that_is_always_the_same_is_doubted_even_if_the_limit_is_named() {
    let (finished, _) = run_with(Cause::Requests, &Head::default(), 10.0, window(50, 10.0, |_| 30.0));
    assert!(finished > 2_250, "{finished} of 3,000");
}

#[test]
fn a_budget_that_holds_only_seconds_does_not_explain_refusals_by_chance() {
    let shallow = head(Dimension::Requests, reading(600_000, 20_000));
    let mut random = fastrand::Rng::with_seed(1);
    let (finished, _) = run_with(Cause::Unknown, &shallow, 5.0, |_| (random.f64() < 0.06).then_some(None));
    assert!(finished > 4_400, "{finished}");
}

#[test]
fn refusals_by_chance_may_name_a_limit() {
    let mut random = fastrand::Rng::with_seed(1);
    let by_chance = |_| (random.f64() < 0.06).then_some(Some(1.0));
    let (finished, _) = run_with(Cause::Requests, &Head::default(), 5.0, by_chance);
    assert!(finished > 4_400, "{finished}");
}
