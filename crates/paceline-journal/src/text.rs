//! Numbers, times and other people's words, as every report and message writes them.

use jiff::{Timestamp, tz::TimeZone};

/// Rounded, with thousands separators.
pub fn number(value: f64) -> String {
    let digits = format!("{:.0}", value.max(0.0));
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// US dollars, to two figures or to the cent.
pub fn dollars(amount: f64) -> String {
    let sign = if amount < 0.0 { "-" } else { "" };
    let size = amount.abs();
    match size {
        1_000.0.. => format!("{sign}${}", number(size)),
        0.0 | 0.1.. => format!("{sign}${size:.2}"),
        _ => format!("{sign}${size:.*}", (1.0 - size.log10().floor()).min(6.0) as usize),
    }
}

/// A model with no price makes a cost unknown, and never zero.
pub fn cost(amount: Option<f64>) -> String {
    amount.map_or("unknown".into(), dollars)
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.005 { "under 1%".into() } else { format!("{:.0}%", 100.0 * share) }
}

pub fn span(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let in_units = |count: u64, large: &str, small: &str| match (count / 60, count % 60) {
        (many, 0) => format!("{many} {large}"),
        (many, rest) => format!("{many} {large} {rest} {small}"),
    };
    match whole {
        ..10 => format!("{seconds:.1} s"),
        10..120 => format!("{whole} s"),
        120..7_200 => in_units(whole, "min", "s"),
        _ => in_units(whole / 60, "h", "min"),
    }
}

/// Two moments by this machine's clock. The second has its day only if that is another.
pub fn clock_times(from_ms: u64, to_ms: u64) -> String {
    let local = |ms: u64| {
        Timestamp::from_millisecond(ms as i64).unwrap_or_default().to_zoned_datetime(TimeZone::system())
    };
    let from = local(from_ms);
    let to = local(to_ms);
    format!(
        "{} to {}",
        from.strftime("%F %T"),
        to.strftime(if from.date() == to.date() { "%T %Z" } else { "%F %T %Z" })
    )
}

pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count as f64), if count == 1 { "" } else { "s" })
}

/// Writes what would steer a terminal, or reorder its text, as JSON escapes. JSON keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => safe += &format!("\\u{:04x}", u32::from(letter)),
            false => safe.push(letter),
        }
    }
    safe
}
