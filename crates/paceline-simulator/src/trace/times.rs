//! A trace's times. One value may read in two ways, as 01/02/2024 and 1,500 do, so the whole column decides.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use jiff::{SignedDuration, civil::DateTime, fmt::strtime::BrokenDownTime};

use super::{Hints, numbers, quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
    Days,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DateOrder {
    Dmy,
    Mdy,
}

const LONGEST_DAYS: f64 = 400.0;
/// Rounding to this many milliseconds makes bursts that never were.
const COARSE_MS: u64 = 5_000;
/// Spreadsheets count days from 1900. These are the years 2020 to 2060.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 43_831.0..58_441.0;

const PLAIN_DATES: [&str; 11] = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%d/%b/%Y",
    "%B %d %Y", "%b %d %Y", "%Y%m%d",
];
/// Indexed by [`DateOrder`].
const ORDERED_DATES: [[&str; 5]; 2] = [
    ["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y"],
    ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"],
];
const TIMES: [&str; 5] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H%M%S%.f"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    LocalDate,
    ZonedDate,
}

pub(super) struct Times {
    hints: Hints,
    kind: Option<Kind>,
    /// With a decimal point or the day first, and the other way. A value that does not fit ends a reading.
    readings: [Option<Vec<f64>>; 2],
    first_dates: [Option<DateTime>; 2],
    /// The first value that reads in two ways, and its line.
    doubt: Option<(u64, String)>,
}

impl Times {
    pub fn new(hints: Hints) -> Self {
        Self {
            hints,
            kind: None,
            readings: [Some(Vec::new()), Some(Vec::new())],
            first_dates: [None; 2],
            doubt: None,
        }
    }

    pub fn add(&mut self, line: u64, text: &str) -> Result<()> {
        let may_be_date = self.hints.time_unit.is_none() && self.kind != Some(Kind::Number);
        let is_date = may_be_date && compact_date(text).is_some();
        let mut kind = Kind::Number;
        let mut values = if is_date { [None; 2] } else { numbers::readings(text) };
        let mut is_doubtful = values[0] != values[1];
        if values == [None; 2] {
            let orders = [DateOrder::Dmy, DateOrder::Mdy].map(|order| self.hints.date_order.unwrap_or(order));
            let dates = orders.map(|order| date(text, order));
            (_, kind) = dates[0].or(dates[1]).with_context(|| {
                format!("{} is not a time; write a date with its time of day, or seconds", quoted(text))
            })?;
            is_doubtful = dates[0] != dates[1];
            values = [0, 1].map(|way| {
                let (date, _) = dates[way]?;
                Some(date.duration_since(*self.first_dates[way].get_or_insert(date)).as_secs_f64())
            });
        }
        for (reading, value) in self.readings.iter_mut().zip(values) {
            match (reading.as_mut(), value) {
                (Some(reading), Some(value)) => reading.push(value),
                _ => *reading = None,
            }
        }
        ensure!(
            *self.kind.get_or_insert(kind) == kind && self.readings.iter().any(Option::is_some),
            "{} is written in another way than the times above it",
            quoted(text)
        );
        if is_doubtful {
            self.doubt.get_or_insert_with(|| (line, quoted(text)));
        }
        Ok(())
    }

    /// Seconds since the earliest, and what had to be assumed.
    pub fn finish(self, named_unit: Option<TimeUnit>) -> Result<(Vec<f64>, Option<String>)> {
        let is_number = self.kind == Some(Kind::Number);
        let mut assumption = None;
        if let ([Some(one), Some(other)], Some((line, value))) = (&self.readings, self.doubt) {
            if is_number {
                let has_comma = value.contains(',');
                ensure!(
                    !has_comma,
                    "line {line}: {value} may have decimals or thousands; write times without commas"
                );
            } else if one != other {
                bail!(
                    "line {line}: {value} may have the day or the month first; add --date-order dmy or mdy"
                );
            } else {
                assumption = Some(format!(
                    "{value} may have the day or the month first; here both give the same times."
                ));
            }
        }
        let values = self.readings.into_iter().flatten().next().unwrap_or_default();
        let least = values.iter().copied().fold(f64::INFINITY, f64::min);
        let stated = if is_number {
            self.hints.time_unit.or(epoch_unit(least)).or(named_unit)
        } else {
            Some(TimeUnit::S)
        };
        if stated.is_none() {
            ensure!(
                !values.iter().all(|value| SPREADSHEET_DAYS.contains(value)),
                "its times may be seconds or a spreadsheet's days; add --time-unit s or days"
            );
            assumption = Some("Times were read as seconds; --time-unit changes that.".into());
        }
        let per_second = [1.0, 1e3, 1e6, 1e9, 1.0 / 86_400.0][stated.unwrap_or(TimeUnit::S) as usize];
        let seconds: Vec<_> = values.iter().map(|value| (value - least) / per_second).collect();
        ensure!(
            seconds.iter().all(|seconds| *seconds <= LONGEST_DAYS * 86_400.0),
            "its times span over {LONGEST_DAYS} days; look for a stray value, or add --time-unit"
        );
        // Numbers that count from the start were made for a trace, and may well be round.
        let is_from_clock = !is_number || least >= SPREADSHEET_DAYS.start;
        if let Some(loss) =
            lost_precision(&seconds).filter(|_| is_from_clock && !self.hints.takes_rounded_times)
        {
            bail!(
                "its times have lost their precision: {loss}. A spreadsheet does that when it shows no seconds, or a \
                 number as 1.77348E+12. Export them again in full, or add --keep-times if they are right"
            );
        }
        Ok((seconds, assumption))
    }
}

/// What is wrong, if calls share times that all fall on a coarse grid.
fn lost_precision(seconds: &[f64]) -> Option<String> {
    let mut times: Vec<_> = seconds.iter().map(|seconds| (1e3 * seconds).round() as u64).collect();
    times.sort_unstable();
    times.dedup();
    match times.iter().copied().fold(0, common_divisor) {
        _ if times.len() == seconds.len() => None,
        0 => Some("all are the same".into()),
        step => (step >= COARSE_MS).then(|| format!("they come in steps of {} s", step as f64 / 1e3)),
    }
}

fn common_divisor(one: u64, other: u64) -> u64 {
    if other == 0 { one } else { common_divisor(other, one % other) }
}

/// A date or a Unix time, which no duration would be.
pub(super) fn is_clock_time(text: &str) -> bool {
    numbers::readings(text).into_iter().flatten().any(|number| epoch_unit(number).is_some())
        || [DateOrder::Dmy, DateOrder::Mdy].into_iter().any(|order| date(text, order).is_some())
}

/// Digits alone, as in 20260314090001: to the day, the minute, the second or a part of it.
fn compact_date(text: &str) -> Option<DateTime> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_compact =
        whole.starts_with("20") && matches!((whole.len(), fraction), (8 | 12 | 17, "") | (14, _));
    let digits = is_compact.then(|| format!("{:0<23}", [whole, fraction].concat()))?;
    format!("{}T{}.{}", digits.get(..8)?, digits.get(8..14)?, digits.get(14..)?).parse().ok()
}

/// The unit in which a count from 1970 falls between 2001 and 2096.
fn epoch_unit(value: f64) -> Option<TimeUnit> {
    let units = [(TimeUnit::S, 1e9), (TimeUnit::Ms, 1e12), (TimeUnit::Us, 1e15), (TimeUnit::Ns, 1e18)];
    units.into_iter().find(|&(_, start)| (start..4.0 * start).contains(&value)).map(|(unit, _)| unit)
}

/// In UTC, if it has a zone.
fn date(text: &str, order: DateOrder) -> Option<(DateTime, Kind)> {
    if let Some(date) = compact_date(text) {
        return Some((date, Kind::LocalDate));
    }
    let text = text.replace(", ", " ").replace(['\u{a0}', '\u{202f}'], " ").replace(',', ".");
    let after_weekday = ["%A ", "%a "].into_iter().find_map(|format| prefix(format, &text));
    let text = after_weekday.map_or(&*text, |(_, rest)| rest);
    PLAIN_DATES.into_iter().chain(ORDERED_DATES[order as usize]).find_map(|format| {
        let (day, rest) = prefix(format, text)?;
        let day = day.to_date().ok().filter(|day| day.year() >= 1_900)?;
        let rest = rest.strip_prefix([' ', 'T', 't', ':', '_'])?.trim_start();
        let (time, zone) = TIMES.into_iter().find_map(|format| prefix(format, rest))?;
        let local = day.to_datetime(time.to_time().ok()?);
        let zone = zone.trim();
        let offset =
            ["UTC", "GMT", "Z", "z"].into_iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
        if offset.is_empty() {
            return Some((local, if zone.is_empty() { Kind::LocalDate } else { Kind::ZonedDate }));
        }
        let offset =
            ["%:z", "%z", "%:::z"].into_iter().find_map(|format| BrokenDownTime::parse(format, offset).ok());
        let ahead = SignedDuration::from_secs(offset?.offset()?.seconds().into());
        Some((local.checked_sub(ahead).ok()?, Kind::ZonedDate))
    })
}

fn prefix<'a>(format: &str, text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parsed, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
    Some((parsed, text.get(length..)?))
}
