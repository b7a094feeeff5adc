//! Header values as text, durations and times. A value that does not parse is absent.

use std::time::Duration;

use http::HeaderMap;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

/// Longer than any quota period, and short enough to add to any instant.
const LONGEST_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);

/// `name` is in lower case. Among so few headers, a search is quicker than hashing it.
pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let (_, value) = headers.iter().find(|(other, _)| other.as_str() == name)?;
    Some(value.to_str().ok()?.trim()).filter(|value| !value.is_empty())
}

/// A decimal number of seconds.
pub(crate) fn seconds(headers: &HeaderMap, name: &str) -> Option<Duration> {
    duration(text(headers, name)?.parse().ok()?)
}

pub(crate) fn http_date(headers: &HeaderMap, name: &str) -> Option<Timestamp> {
    DateTimeParser::new().relaxed_weekday(true).parse_timestamp(text(headers, name)?).ok()
}

pub(crate) fn seconds_between(earlier: Timestamp, later: Timestamp) -> f64 {
    later.duration_since(earlier).as_secs_f64()
}

/// The wait that a reply asks for, from the same sources and in the same order as the official SDKs.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let milliseconds = || duration(text(headers, "retry-after-ms")?.parse::<f64>().ok()? / 1000.0);
    let date = || duration(seconds_between(http_date(headers, "date")?, http_date(headers, "retry-after")?));
    milliseconds().or_else(|| seconds(headers, "retry-after")).or_else(date)
}

fn duration(seconds: f64) -> Option<Duration> {
    (seconds.is_finite() && seconds >= 0.0)
        .then(|| Duration::from_secs_f64(seconds.abs().min(LONGEST_WAIT.as_secs_f64())))
}
