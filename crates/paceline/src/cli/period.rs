//! `--since` and `--until`, with times as people type them.

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::{
    Span, Timestamp, ToSpan, ZonedDateTime,
    civil::{Date, Time},
    tz::TimeZone,
};
use paceline_journal::{Period, text::printable};

const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Args)]
pub struct PeriodFlags {
    /// The start, such as 2h, 7d, yesterday, 22:30, "monday 9am" or 2027-01-31 [default: all that is kept]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, written the same way. A day with no time is included whole [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

impl PeriodFlags {
    pub fn is_given(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    /// Times that name no zone are by this machine's clock. Whole days and months are in `zone_of_days`.
    pub fn resolve(&self, zone_of_days: TimeZone) -> Result<Period> {
        self.at(&Timestamp::now().to_zoned_datetime(TimeZone::system()), &zone_of_days)
    }

    fn at(&self, now: &ZonedDateTime, zone_of_days: &TimeZone) -> Result<Period> {
        let read = |flag: &str, text: &Option<String>| {
            let advice = |text| {
                format!(
                    "{flag} {:?} is not a time; write one such as 2h, 7d, yesterday, 22:30 or \"2027-01-31 09:00\"",
                    printable(text)
                )
            };
            let parse = |text| match When::parse(text, &now.with_time_zone(zone_of_days.clone()))? {
                days @ When::Days(..) => Some(days),
                _ => When::parse(text, now),
            };
            text.as_deref().map(|text| parse(text).with_context(|| advice(text))).transpose()
        };
        let since = read("--since", &self.since)?;
        let until = read("--until", &self.until)?;
        let start = since.as_ref().map(|since| since.start(now)).transpose()?;
        let named_start = start.filter(|_| !matches!(since, Some(When::Moment(_))));
        let end = until.map(|until| until.end(now, named_start)).transpose()?;
        let ms = |moment: Timestamp| moment.as_millisecond().max(0) as u64;
        let period = Period { since_ms: start.map_or(0, ms), until_ms: end.map_or(Period::ALL.until_ms, ms) };
        let shown = |moment: Option<Timestamp>| {
            moment
                .unwrap_or_default()
                .to_zoned_datetime(now.time_zone().clone())
                .strftime("%F %T")
                .to_string()
        };
        ensure!(
            period.since_ms < period.until_ms,
            "--until must be later than --since, and they were read as {} and {}",
            shown(end),
            shown(start)
        );
        Ok(period)
    }
}

enum When {
    Moment(Timestamp),
    /// The first and the last.
    Days(Date, Date, TimeZone),
    DayAndTime(Date, Time, TimeZone),
    /// It comes round again after so many days: each day, or on one day of the week.
    Recurring(Date, Time, TimeZone, Span),
}

impl When {
    fn parse(text: &str, now: &ZonedDateTime) -> Option<Self> {
        // It could be months or minutes.
        if text.trim().strip_suffix('M').is_some_and(|number| number.parse::<u32>().is_ok()) {
            return None;
        }
        let text = text.trim().to_lowercase();
        if let Ok(moment) = text.parse() {
            return Some(Self::Moment(moment));
        }
        let (text, zone) = match text.strip_suffix("utc") {
            Some(rest) => (rest.trim(), TimeZone::UTC),
            None => (text.as_str(), now.time_zone().clone()),
        };
        let today = now.with_time_zone(zone.clone()).date();
        let (text, latest) = match text.strip_prefix("last ") {
            Some(rest) => (rest, today.yesterday().ok()?),
            None => (text, today),
        };
        if let Some(time) = time_of_day(text) {
            return Some(Self::Recurring(today, time, zone, 1.day()));
        }
        if let Some(day) = day(text, today).or(weekday(text, latest)) {
            return Some(Self::Days(day, day, zone));
        }
        if let Some(first) = day(&format!("{text}-01"), today) {
            return Some(Self::Days(first, first.last_of_month(), zone));
        }
        for (index, _) in text.match_indices([' ', 't']) {
            let Some(time) = time_of_day(&text[index + 1..]) else { continue };
            if let Some(day) = day(&text[..index], today) {
                return Some(Self::DayAndTime(day, time, zone));
            }
            if let Some(day) = weekday(&text[..index], latest) {
                return Some(Self::Recurring(day, time, zone, 7.days()));
            }
        }
        let ago = if text == "now" { Span::new() } else { text.parse::<Span>().ok()?.abs() };
        Some(Self::Moment(now.checked_sub(ago).ok()?.timestamp()))
    }

    /// One that recurs is the last such.
    fn start(&self, now: &ZonedDateTime) -> Result<Timestamp> {
        match self {
            Self::Moment(moment) => Ok(*moment),
            Self::Days(first, _, zone) => moment(*first, Time::midnight(), zone),
            Self::DayAndTime(day, time, zone) => moment(*day, *time, zone),
            Self::Recurring(day, time, zone, period) => match moment(*day, *time, zone)? {
                past if past <= now.timestamp() => Ok(past),
                _ => moment(day.checked_sub(*period)?, *time, zone),
            },
        }
    }

    /// A time of day is the first such after a start that was named by the calendar or the clock. A weekday's is the
    /// last such, unless that is before the start.
    fn end(&self, now: &ZonedDateTime, start: Option<Timestamp>) -> Result<Timestamp> {
        match (self, start) {
            (Self::Days(_, last, zone), _) => moment(last.tomorrow()?, Time::midnight(), zone),
            (Self::Recurring(_, time, zone, period), Some(start)) if period.get_days() == 1 => {
                let local = start.to_zoned_datetime(zone.clone());
                moment(
                    if *time > local.time() { local.date() } else { local.date().tomorrow()? },
                    *time,
                    zone,
                )
            }
            (Self::Recurring(day, time, zone, _), Some(start)) if self.start(now)? <= start => {
                moment(*day, *time, zone)
            }
            _ => self.start(now),
        }
    }
}

fn moment(day: Date, time: Time, zone: &TimeZone) -> Result<Timestamp> {
    Ok(zone.to_timestamp(day.to_datetime(time))?)
}

/// The last such day up to `latest`.
fn weekday(text: &str, latest: Date) -> Option<Date> {
    let wanted = WEEKDAYS.iter().position(|name| text.len() >= 3 && name.starts_with(text))?;
    let days_ago = (i64::from(latest.weekday().to_monday_zero_offset()) - wanted as i64).rem_euclid(7);
    latest.checked_sub(days_ago.days()).ok()
}

fn day(text: &str, today: Date) -> Option<Date> {
    match text {
        "today" => Some(today),
        "yesterday" => today.yesterday().ok(),
        // With the year last, day and month could be in either order.
        _ => Date::strptime("%Y-%m-%d", text.replace('/', "-")).ok().filter(|day| day.year() >= 1970),
    }
}

pub fn time_of_day(text: &str) -> Option<Time> {
    let text = text.trim().trim_start_matches("at ").replace(' ', "");
    match text.as_str() {
        "midnight" => Some(Time::midnight()),
        "noon" => Time::new(12, 0, 0, 0).ok(),
        _ => ["%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p"]
            .iter()
            .find_map(|format| Time::strptime(format, &text).ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On Saturday 2 January 2027 at 09:00, two hours east of UTC.
    fn period(since: &str, until: &str) -> Result<String> {
        let now =
            "2027-01-02T07:00Z".parse::<Timestamp>()?.to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(2)));
        let period =
            PeriodFlags { since: Some(since.into()), until: Some(until.into()) }.at(&now, now.time_zone())?;
        let show = |ms| Timestamp::from_millisecond(ms as i64).unwrap().strftime("%m-%d %R").to_string();
        Ok(format!("{} to {}", show(period.since_ms), show(period.until_ms)))
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (since, until, in_utc) in [
            ("2h", "now", "01-02 05:00 to 01-02 07:00"),
            ("2 days ago", "90m", "12-31 07:00 to 01-02 05:30"),
            ("22:00", "6am", "01-01 20:00 to 01-02 04:00"),
            ("Yesterday 2:30 PM", "15:00", "01-01 12:30 to 01-01 13:00"),
            ("yesterday", "yesterday", "12-31 22:00 to 01-01 22:00"),
            ("last Monday at noon", "tue", "12-28 10:00 to 12-29 22:00"),
            ("saturday 11pm", "now", "12-26 21:00 to 01-02 07:00"),
            ("sat 8am", "sat 5pm", "01-02 06:00 to 01-02 15:00"),
            ("sat 10am", "sat 5pm", "12-26 08:00 to 12-26 15:00"),
            ("last saturday", "friday", "12-25 22:00 to 01-01 22:00"),
            ("2026-12", "2026/12/15", "11-30 22:00 to 12-15 22:00"),
            ("2027-01-01T03:00", "2027-01-01 03:00:00 UTC", "01-01 01:00 to 01-01 03:00"),
            ("2027-01-01T03:00:00Z", "2027-01-01T03:00-01:00", "01-01 03:00 to 01-01 04:00"),
        ] {
            assert_eq!(period(since, until).unwrap(), in_utc, "{since} to {until}");
        }
    }

    #[test]
    fn whole_days_may_be_in_utc_while_clock_times_stay_local() {
        let now = "1970-01-02T12:00Z".parse::<Timestamp>().unwrap();
        let now = now.to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(2)));
        let flags = PeriodFlags { since: Some("yesterday 22:00".into()), until: Some("today".into()) };
        let period = flags.at(&now, &TimeZone::UTC).unwrap();
        assert_eq!([period.since_ms, period.until_ms], [20, 48].map(|hours| hours * 3_600_000));
    }

    #[test]
    fn what_is_no_time_or_could_be_two_is_refused() {
        for since in ["5", "soon", "01/02/27", "01-03", "25:00", "1M", ""] {
            assert!(period(since, "now").unwrap_err().to_string().contains("is not a time"), "{since}");
        }
        assert!(period("1h", "2h").unwrap_err().to_string().contains("07:00:00 and 2027-01-02 08:00:00"));
    }
}
