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
        let (mut kind, mut values) = (Kind::Number, numbers::readings(text));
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
        let (is_number, mut assumption) = (self.kind == Some(Kind::Number), None);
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
        Ok((seconds, assumption))
    }
}

/// The unit in which a count from 1970 falls between 2001 and 2096.
fn epoch_unit(value: f64) -> Option<TimeUnit> {
    let units = [(TimeUnit::S, 1e9), (TimeUnit::Ms, 1e12), (TimeUnit::Us, 1e15), (TimeUnit::Ns, 1e18)];
    units.into_iter().find(|&(_, start)| (start..4.0 * start).contains(&value)).map(|(unit, _)| unit)
}

/// In UTC, if it has a zone.
fn date(text: &str, order: DateOrder) -> Option<(DateTime, Kind)> {
    let text = text.replace(", ", " ").replace(['\u{a0}', '\u{202f}'], " ").replace(',', ".");
    let after_weekday = ["%A ", "%a "].into_iter().find_map(|format| prefix(format, &text));
    let text = after_weekday.map_or(&*text, |(_, rest)| rest);
    PLAIN_DATES.into_iter().chain(ORDERED_DATES[order as usize]).find_map(|format| {
        let (day, rest) = prefix(format, text)?;
        let day = day.to_date().ok().filter(|day| day.year() >= 1_900)?;
        let rest = rest.strip_prefix([' ', 'T', 't', ':', '_'])?.trim_start();
        let (time, zone) = TIMES.into_iter().find_map(|format| prefix(format, rest))?;
        let (local, zone) = (day.to_datetime(time.to_time().ok()?), zone.trim());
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
