//! The smallest limits under which every call finishes, and 95 in 100 leave in time.

use paceline_journal::evidence::depths;

use super::{Limits, Outcome, Scenario, scenario::AMPLE};
use crate::Sender;

/// A search ends when its bounds are this close.
const PRECISION: f64 = 1.02;
/// In seconds of the limit.
const DEEPEST_DEBT: f64 = 60.0;

/// The smallest limit on requests, input or output, by `index`, if there were no other. `None` if none is enough.
pub fn smallest_limit(scenario: Scenario, index: usize, p95_wait: f64) -> Option<u64> {
    let unlimited = Scenario { limits: [None; 3], ..scenario }.run_within(p95_wait)?;
    Some(alone(scenario, &unlimited, index, p95_wait)).filter(|&limit| limit < AMPLE)
}

/// With what they give. If no limits are high enough, what comes of having none.
pub fn smallest_limits(scenario: Scenario, p95_wait: f64) -> (Option<[u64; 3]>, Outcome) {
    let under = |limits: Limits| Scenario { limits, ..scenario };
    let unlimited = under([None; 3]).run(Sender::Paceline);
    if !unlimited.is_within(p95_wait) {
        return (None, unlimited);
    }
    let search = |index| alone(scenario, &unlimited, index, p95_wait);
    let each = std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|index| scope.spawn(move || search(index)))
            .map(|search| search.join().expect("a simulation panicked"))
    });
    // Each has used up the allowed wait by itself, so together they may need more.
    let mut smallest = None;
    least(100, |percent| {
        let limits = each.map(|limit| limit.saturating_mul(percent).div_ceil(100).min(AMPLE));
        let Some(outcome) = (percent >= 100).then(|| under(limits.map(Some)).run_within(p95_wait)).flatten()
        else {
            return false;
        };
        smallest = Some((Some(limits), outcome));
        true
    });
    smallest.unwrap_or((None, unlimited))
}

fn alone(scenario: Scenario, unlimited: &Outcome, index: usize, p95_wait: f64) -> u64 {
    let fits_bucket = |limit, deepest: f64| {
        let draws = unlimited.sent.iter().map(|call| (call.at, call.cost[index]));
        depths(draws, limit as f64).filter(|&depth| depth > deepest + p95_wait).count()
            <= unlimited.calls / 20
    };
    // A run takes seconds and a plain bucket none, so the bucket makes the first guess.
    let guess = least(1, |limit| fits_bucket(limit, 60.0));
    least(guess, |limit| {
        let limits = std::array::from_fn(|other| (other == index).then_some(limit));
        // A burst can leave under any output limit, and then stop all later calls with its debt.
        fits_bucket(limit, 60.0 + DEEPEST_DEBT)
            && Scenario { limits, ..scenario }.run_within(p95_wait).is_some()
    })
}

/// The least value that is enough, to within the precision. Its steps away from the guess begin small and grow.
fn least(guess: u64, mut is_enough: impl FnMut(u64) -> bool) -> u64 {
    let mut short = 0;
    let mut enough = AMPLE;
    let mut next = guess.clamp(1, AMPLE - 1);
    let mut step = PRECISION;
    while enough - short > 1 && enough as f64 > short as f64 * PRECISION {
        *if is_enough(next) { &mut enough } else { &mut short } = next;
        step *= step;
        let wanted = match (short, enough) {
            (0, _) => enough as f64 / step,
            (_, AMPLE) => short as f64 * step,
            _ => (short as f64 * enough as f64).sqrt(),
        };
        next = (wanted as u64).min(enough - 1).max(short + 1);
    }
    enough
}
