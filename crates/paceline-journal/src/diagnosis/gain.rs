//! How many calls the limits allow, and how many more they would after a change.

use paceline_core::Dimension;

use super::tally::Tally;

/// The most that is promised: by then the program's own workers are likely to bind.
pub const GREATEST_GAIN: f64 = 100.0;

/// The share of a budget that others take.
pub fn outside_share(tally: &Tally, dimension: Dimension) -> f64 {
    // Output is counted from a call's start but charged over its life, so its sums are out of step.
    let is_in_step = matches!(dimension, Dimension::Requests | Dimension::InputTokens);
    // A bucket that holds less than a minute spills refill, which nobody took.
    let budget = tally.budget(dimension);
    let is_telling = is_in_step && 2 * budget.shallow_readings <= budget.readings;
    let measured = is_telling.then(|| tally.timeline.unaccounted_share(dimension as usize)).flatten();
    measured.unwrap_or(budget.outside.mean()).min(0.9)
}

/// The calls a minute that a budget allows, if they use `scale` times what they did.
pub fn calls_allowed(tally: &Tally, dimension: Dimension, scale: f64) -> Option<f64> {
    let budget = tally.budget(dimension);
    Some(
        budget.limit? * (1.0 - outside_share(tally, dimension)) * tally.accepted as f64
            / (budget.used * scale).max(1e-9),
    )
}

/// By how much throughput rises if calls use `scale` times as much of one budget, and what binds then.
pub fn gain(tally: &Tally, relieved: Dimension, scale: f64) -> (f64, Dimension) {
    let before = calls_allowed(tally, relieved, 1.0);
    let after = Dimension::ALL[..3].iter().filter_map(|&dimension| {
        Some((
            calls_allowed(tally, dimension, if dimension == relieved { scale } else { 1.0 })? / before?,
            dimension,
        ))
    });
    let (gain, binding) = after.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((1.0 / scale, relieved));
    (gain.clamp(1.0, GREATEST_GAIN), binding)
}

pub fn gain_in_words((gain, binding): (f64, Dimension), relieved: Dimension) -> String {
    let then = if binding == relieved { String::new() } else { format!(", and then {binding} would bind") };
    format!("{gain:.1} times as many calls a minute{then}")
}
