//! How deep a budget's bucket is, in seconds of its refill.

use paceline_core::Reading;

/// Rounding and late headers can take this much off a bucket that holds a minute.
const LEAST_WHOLE: f64 = 40.0;
/// `reset` and `date` are whole seconds.
const PRECISION: f64 = 1.0;

/// The depth of a bucket that `reset` shows to be full while `remaining` is far under the limit.
/// Each reading comes with its call's duration, since it may be as old as that.
pub fn shallow_depth(readings: impl Iterator<Item = (Reading, f64)>) -> Option<f64> {
    let in_seconds = |(reading, age): (Reading, f64)| {
        let level = 60.0 * reading.remaining? as f64 / reading.limit?.max(1) as f64;
        Some((level, level + reading.full_in?.max(0.0), age))
    };
    let seen: Vec<_> = readings.filter_map(in_seconds).collect();
    let fullest = seen.iter().map(|&(level, ..)| level).fold(PRECISION, f64::max);
    let depth = fullest.max(median(seen.iter().map(|&(_, depth, _)| depth))? - PRECISION);
    (depth + median(seen.iter().map(|&(.., age)| age))? < LEAST_WHOLE).then_some(depth)
}

/// How far from full each of these amounts leaves a bucket with no bottom. They come with their times and in order.
pub(super) fn depths(draws: impl Iterator<Item = (f64, f64)>, per_minute: f64) -> impl Iterator<Item = f64> {
    let (mut drawn, mut last) = (0.0, f64::NEG_INFINITY);
    draws.map(move |(at, amount)| {
        drawn = f64::max(drawn - (at - last), 0.0) + 60.0 * amount / per_minute.max(1.0);
        last = at;
        drawn
    })
}

/// The most that was drawn at once.
pub(super) fn deepest_draw(draws: impl Iterator<Item = (f64, f64)>, per_minute: f64) -> f64 {
    depths(draws, per_minute).fold(0.0, f64::max).min(60.0)
}

pub(super) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
