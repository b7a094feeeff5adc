//! What replies' headers show of a limit, read in one way by `diagnose`, `simulate` and `probe`.
//! Depths are in seconds of refill.

use paceline_core::{Attempt, Dimension, Fate, Reading};

/// A smaller share of a limit that others seem to take is within the error of its measurement.
pub const LEAST_OUTSIDE_SHARE: f64 = 0.1;
const MOST_OUTSIDE_SHARE: f64 = 0.95;
/// In seconds. Over less, a late header looks like other traffic.
const LEAST_WATCH: f64 = 10.0;
/// By how much two readings of `remaining` may differ at one level.
const TOKEN_ROUNDING: f64 = 1_000.0;
const REQUEST_ROUNDING: f64 = 2.0;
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

/// What a header showed of a budget, and all that we had spent of it by then.
#[derive(Clone, Copy)]
pub struct Level {
    pub at: f64,
    pub remaining: f64,
    pub spent: f64,
}

/// What other traffic takes in a minute, from levels in order of time. While a bucket is not full, its level plus
/// our spending rises at the refill less that. `None` if it was never watched for long enough.
pub fn taken_by_others(
    levels: &[Level],
    dimension: Dimension,
    per_minute: f64,
    capacity: f64,
) -> Option<f64> {
    let rounding = if dimension == Dimension::Requests { REQUEST_ROUNDING } else { TOKEN_ROUNDING };
    let refill = per_minute / 60.0;
    let cannot_have_filled =
        |a: &Level, b: &Level| a.remaining + refill * (b.at - a.at) + rounding / 2.0 < capacity;
    let span = |run: &[Level]| run[run.len() - 1].at - run[0].at;
    let run = levels.chunk_by(cannot_have_filled).max_by(|a, b| span(a).total_cmp(&span(b)))?;
    let taken = refill - slope(run);
    // Rounding, and not knowing just when our own use was charged, can each look like other traffic.
    let own_each_second = (run[run.len() - 1].spent - run[0].spent) / span(run);
    let is_clear =
        taken > LEAST_OUTSIDE_SHARE * refill && taken * span(run) > 2.0 * rounding + own_each_second;
    let taken = if is_clear { (60.0 * taken).min(MOST_OUTSIDE_SHARE * per_minute).floor() } else { 0.0 };
    (span(run) >= LEAST_WATCH).then_some(taken)
}

/// Of the level plus our spending, by least squares.
fn slope(levels: &[Level]) -> f64 {
    let middle = levels.iter().map(|level| level.at).sum::<f64>() / levels.len() as f64;
    let spread: f64 = levels.iter().map(|level| (level.at - middle).powi(2)).sum();
    levels.iter().map(|level| (level.at - middle) * (level.remaining + level.spent)).sum::<f64>() / spread
}
