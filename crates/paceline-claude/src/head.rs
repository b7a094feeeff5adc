//! The budgets that a reply's headers state. An absurd value reads as absent, so it cannot stall a pool.

use std::ops::RangeInclusive;

use http::HeaderMap;
use jiff::Timestamp;
use paceline_core::{Dimension, Head, Reading};

use crate::{
    Hasher,
    headers::{http_date, seconds_between, text},
};

const LARGEST_FIGURE: u64 = 1_000_000_000_000;
const SMALLEST_TOKEN_LIMIT: u64 = 100;
/// Recorded debt reaches eight minutes ahead, and a figure can be as stale as the longest call.
const PLAUSIBLE_RESET_SECONDS: RangeInclusive<f64> = -7200.0..=900.0;
/// Each token `remaining` is rounded to this.
const ROUNDING: u64 = 1000;

/// The limit, remaining and reset headers of each [`Dimension`].
type Families = [[&'static str; 3]; 4];

macro_rules! families {
    ($prefix:literal) => {
        families!($prefix: "requests", "input-tokens", "output-tokens", "tokens")
    };
    ($prefix:literal: $($family:literal),+) => {
        [$([
            concat!($prefix, $family, "-limit"),
            concat!($prefix, $family, "-remaining"),
            concat!($prefix, $family, "-reset"),
        ]),+]
    };
}

const STANDARD: Families = families!("anthropic-ratelimit-");
const FAST: Families = families!("anthropic-fast-");

/// With `fast`, the readings are those of the fast-mode pool.
pub fn read_head(headers: &HeaderMap, fast: bool, hasher: &Hasher) -> Head {
    let digest = |name| text(headers, name).map(|id| hasher.digest(id.as_bytes()));
    let readings = read_budgets(headers, fast);
    Head {
        organization: digest("anthropic-organization-id"),
        workspace: digest("anthropic-workspace-id"),
        readings,
        subscription: readings == [Reading::default(); 4]
            && headers.keys().any(|name| name.as_str().starts_with("anthropic-ratelimit-unified-")),
    }
}

pub fn read_budgets(headers: &HeaderMap, fast: bool) -> [Reading; 4] {
    let families = if fast { &FAST } else { &STANDARD };
    let date = http_date(headers, "date");
    let [requests, input, output, combined] =
        Dimension::ALL.map(|dimension| reading(headers, dimension, families[dimension as usize], date));
    let is_alone = !families[1..3].as_flattened().iter().any(|&name| headers.contains_key(name));
    let is_own_budget = is_alone || is_below_sum(combined, [input, output]);
    [requests, input, output, if is_own_budget { combined } else { Reading::default() }]
}

fn reading(headers: &HeaderMap, dimension: Dimension, names: [&str; 3], date: Option<Timestamp>) -> Reading {
    let [limit, remaining, reset] = names.map(|name| text(headers, name));
    let [limit, remaining] = [limit, remaining]
        .map(|figure| figure?.parse::<u64>().ok().filter(|&figure| figure <= LARGEST_FIGURE));
    let smallest = if dimension == Dimension::Requests { 1 } else { SMALLEST_TOKEN_LIMIT };
    // What remains of an absurdly small limit is as absurd, and would be taken for the limit.
    if limit.is_some_and(|limit| limit < smallest) {
        return Reading::default();
    }
    let full_in = || Some(seconds_between(date?, rfc3339(reset?)?));
    Reading {
        limit,
        remaining: remaining.map(|remaining| remaining.min(limit.unwrap_or(remaining))),
        full_in: full_in().filter(|seconds| PLAUSIBLE_RESET_SECONDS.contains(seconds)),
    }
}

/// A missing part counts as zero, so `combined` passes only if it cannot be input plus output.
fn is_below_sum(combined: Reading, parts: [Reading; 2]) -> bool {
    let limits: u64 = parts.iter().filter_map(|part| part.limit).sum();
    let remaining: u64 = parts.iter().filter_map(|part| part.remaining).sum();
    match combined.limit {
        Some(limit) if limits > 0 => limit < limits,
        _ => combined.remaining.is_some_and(|combined| combined + 2 * ROUNDING < remaining),
    }
}

/// `jiff` also takes ISO 8601's shorter forms and zone annotations, so the shape is checked first.
fn rfc3339(value: &str) -> Option<Timestamp> {
    let is_complete = matches!(value.as_bytes().get(10..17)?, [b'T' | b't', _, _, b':', _, _, b':']);
    let has_offset = matches!(value.as_bytes(), [.., b'Z' | b'z'] | [.., b'+' | b'-', _, _, b':', _, _]);
    if is_complete && has_offset { value.parse().ok() } else { None }
}
