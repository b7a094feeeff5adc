//! What replies' headers show of a limit, read in one way by `diagnose`, `simulate` and `probe`.
//! Depths are in seconds of refill.

use paceline_core::{Attempt, Dimension, Fate, Reading};

/// A smaller share of a limit that others seem to take is within the error of its measurement.
pub const LEAST_OUTSIDE_SHARE: f64 = 0.1;
/// Rounding and late headers can take this much off a bucket that holds a minute.
const LEAST_WHOLE: f64 = 40.0;
/// `reset` and `date` are whole seconds.
const PRECISION: f64 = 1.0;
/// With this share of a limit to spare, no error of ours or of the headers explains a refusal.
const CLEAR_ROOM: f64 = 0.2;

/// The level, and the level at which `reset` shows the bucket to be full.
fn level_and_depth(reading: Reading) -> Option<(f64, f64)> {
    let level = 60.0 * reading.remaining? as f64 / reading.limit?.max(1) as f64;
    Some((level, level + reading.full_in?.max(0.0)))
}

/// Whether `reset` shows the bucket to be full far under the limit. The reading may be `age` seconds old.
pub fn is_shallow(reading: Reading, age: f64) -> bool {
    level_and_depth(reading).is_some_and(|(_, depth)| depth + age < LEAST_WHOLE)
}

/// The depth of such a bucket, from readings and their calls' durations.
pub fn shallow_depth(readings: impl Iterator<Item = (Reading, f64)>) -> Option<f64> {
    let seen: Vec<_> = readings.filter_map(|(reading, age)| Some((level_and_depth(reading)?, age))).collect();
    let fullest = seen.iter().map(|&((level, _), _)| level).fold(PRECISION, f64::max);
    let depth = fullest.max(median(seen.iter().map(|&((_, depth), _)| depth))? - PRECISION);
    (depth + median(seen.iter().map(|&(_, age)| age))? < LEAST_WHOLE).then_some(depth)
}

/// Whether this budget refused it although the headers showed room, so that a shallower bucket must lie behind them.
pub fn is_burst_refusal(attempt: &Attempt, dimension: Dimension) -> bool {
    let reading = attempt.readings[dimension as usize];
    let needed = match dimension {
        Dimension::Requests => 1,
        Dimension::OutputTokens => 0,
        Dimension::InputTokens | Dimension::Tokens => attempt.estimated_input,
    };
    let spare = Reading { remaining: reading.remaining.map(|left| left.saturating_sub(needed)), ..reading };
    attempt.fate == Fate::Failed(dimension.into()) && spare.headroom().is_some_and(|share| share > CLEAR_ROOM)
}

/// How far from full each of these amounts leaves a bucket with no bottom. They come with their times and in order.
pub fn depths(draws: impl Iterator<Item = (f64, f64)>, per_minute: f64) -> impl Iterator<Item = f64> {
    let mut drawn = 0.0;
    let mut last = f64::NEG_INFINITY;
    draws.map(move |(at, amount)| {
        drawn = f64::max(drawn - (at - last), 0.0) + 60.0 * amount / per_minute.max(1.0);
        last = at;
        drawn
    })
}

/// The most that was drawn at once.
pub fn deepest_draw(draws: impl Iterator<Item = (f64, f64)>, per_minute: f64) -> f64 {
    depths(draws, per_minute).fold(0.0, f64::max).min(60.0)
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
