//! The budgets that a reply's headers state. An absurd value reads as absent, so it cannot stall a pool.

use std::{ops::RangeInclusive, time::Duration};

use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use paceline_core::{Dimension, Head, HeaderPrecision, Reading};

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

/// As recordings show: `reset` and `date` are each cut to whole seconds, and only the output figure is sampled
/// as the reply leaves.
pub const HEADER_PRECISION: HeaderPrecision = HeaderPrecision {
    token_rounding: ROUNDING as f64 / 2.0,
    reset_rounding: Duration::from_secs(2),
    dates_from_reply: [false, false, true, false],
};

/// In the order of [`Dimension`].
const FAMILIES: [&str; 4] = ["requests", "input-tokens", "output-tokens", "tokens"];
const FIGURES: [&str; 3] = ["limit", "remaining", "reset"];

/// A family's headers, in the order of [`FIGURES`].
type Family<'a> = [Option<&'a HeaderValue>; 3];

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
    let families = families(headers, if fast { "anthropic-fast-" } else { "anthropic-ratelimit-" });
    let date = http_date(headers, "date");
    let [requests, input, output, combined] =
        Dimension::ALL.map(|dimension| reading(families[dimension as usize], dimension, date));
    let is_alone = families[1..3].as_flattened().iter().all(Option::is_none);
    // As the tightest of the limits it may repeat the output's, which input does not spend.
    let is_output = (combined.limit, combined.remaining) == (output.limit, output.remaining);
    let is_own_budget = is_alone || (is_below_sum(combined, [input, output]) && !is_output);
    [requests, input, output, if is_own_budget { combined } else { Reading::default() }]
}

/// One pass, which costs far less than twelve lookups.
fn families<'a>(headers: &'a HeaderMap, prefix: &str) -> [Family<'a>; 4] {
    let mut families = [[None; 3]; 4];
    let place = |name: &str| {
        let name = name.strip_prefix(prefix)?;
        let (family, rest) =
            (0..4).find_map(|family| Some((family, name.strip_prefix(FAMILIES[family])?)))?;
        Some((family, FIGURES.iter().position(|&figure| rest.strip_prefix('-') == Some(figure))?))
    };
    for (name, value) in headers {
        if let Some((family, figure)) = place(name.as_str()) {
            families[family][figure].get_or_insert(value);
        }
    }
    families
}

fn reading(family: Family, dimension: Dimension, date: Option<Timestamp>) -> Reading {
    let [limit, remaining, reset] = family.map(|value| Some(value?.to_str().ok()?.trim_ascii()));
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
