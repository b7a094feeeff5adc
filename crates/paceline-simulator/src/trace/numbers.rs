//! Numbers as spreadsheets write them.

use anyhow::{Context, Result, ensure};

use super::quoted;

/// No model's context comes near this.
const MOST_TOKENS: f64 = 1e8;
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '_'];

/// With a decimal point, and with a decimal comma.
pub(super) fn readings(text: &str) -> [Option<f64>; 2] {
    ['.', ','].map(|decimal_mark| {
        let (whole, fraction) = text.split_once(decimal_mark).unwrap_or((text, ""));
        let groups: Vec<_> = whole.split(GROUP_MARKS).collect();
        let is_grouped = (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3);
        let point = if fraction.is_empty() { "" } else { "." };
        let number: f64 = format!("{}{point}{fraction}", groups.concat()).parse().ok()?;
        (number.is_finite() && (groups.len() == 1 || is_grouped)).then_some(number)
    })
}

pub(super) fn tokens(text: &str) -> Result<u64> {
    let is_count = |number: &f64| number.fract() == 0.0 && (0.0..=MOST_TOKENS).contains(number);
    let [point, comma] = readings(text).map(|number| number.filter(is_count));
    // Nobody writes a count with a comma and three decimals, but some exports give it three after a point.
    ensure!(
        !text.contains('.') || point.zip(comma).is_none_or(|(point, comma)| point == comma),
        "{} may have decimals or thousands; write token counts as plain digits",
        quoted(text)
    );
    let count = point.or(comma).with_context(|| format!("{} is not a count of tokens", quoted(text)))?;
    Ok(count as u64)
}
