//! The smallest limits under which every call finishes, and 95 in 100 leave in time.

use super::{Limits, Outcome, Scenario, scenario::AMPLE};
use crate::Sender;

/// A search ends when its bounds are this close.
const PRECISION: f64 = 1.02;

fn is_met(outcome: &Outcome, p95_wait: f64) -> bool {
    outcome.finished == outcome.calls && outcome.wait_seconds.is_some_and(|waits| waits.p95 <= p95_wait)
}

/// The smallest limit on requests, input or output, by `index`, if there were no other. `None` if none is enough.
pub fn smallest_limit(scenario: Scenario, index: usize, guess: u64, p95_wait: f64) -> Option<u64> {
    let is_enough = |limit| {
        let limits = std::array::from_fn(|other| (other == index).then_some(limit));
        is_met(&Scenario { limits, ..scenario }.run(Sender::Paceline), p95_wait)
    };
    Some(least(guess, is_enough)).filter(|&limit| limit < AMPLE)
}

/// With what they give. If no limits are high enough, what comes of having none.
pub fn smallest_limits(scenario: Scenario, p95_wait: f64) -> (Option<[u64; 3]>, Outcome) {
    let run = |limits: Limits| Scenario { limits, ..scenario }.run(Sender::Paceline);
    let is_met = |outcome: &Outcome| is_met(outcome, p95_wait);
    let unlimited = run([None; 3]);
    if !is_met(&unlimited) {
        return (None, unlimited);
    }
    let minutes = (unlimited.seconds + p95_wait) / 60.0 + 1.0;
    let guesses = scenario.traffic.totals().map(|total| (total as f64 / minutes) as u64);
    let alone = |index: usize| smallest_limit(scenario, index, guesses[index], p95_wait).unwrap_or(AMPLE);
    let each = std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|index| scope.spawn(move || alone(index)))
            .map(|search| search.join().expect("a simulation panicked"))
    });
    // Each has used up the allowed wait by itself, so together they may need more.
    let raised = |percent: u64| each.map(|limit| limit.saturating_mul(percent).div_ceil(100).min(AMPLE));
    let percent = least(100, |percent| percent >= 100 && is_met(&run(raised(percent).map(Some))));
    let limits = raised(percent);
    let outcome = run(limits.map(Some));
    if is_met(&outcome) { (Some(limits), outcome) } else { (None, unlimited) }
}

/// The least value that is enough, to within the precision.
fn least(guess: u64, is_enough: impl Fn(u64) -> bool) -> u64 {
    let (mut short, mut enough, mut next) = (0, AMPLE, guess.clamp(1, AMPLE - 1));
    while enough - short > 1 && enough as f64 > short as f64 * PRECISION {
        *if is_enough(next) { &mut enough } else { &mut short } = next;
        next = match (short, enough) {
            (0, _) => enough / 2,
            (_, AMPLE) if 2 * short < AMPLE => 2 * short,
            _ => short.midpoint(enough),
        };
    }
    enough
}
