//! Finds the columns of a trace, and gives each row's values as text.

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::{TimeUnit, numbers, quoted, times::is_clock_time};

const SEPARATORS: [u8; 5] = *b",;\t| ";
/// A title may stand above the header.
const HEADER_WITHIN_LINES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Time,
    Input,
    Output,
    CacheRead,
    CacheWrite,
    CacheWrite5m,
    CacheWrite1h,
    Model,
}

/// For each field, best first, without case or punctuation.
const NAMES: [&str; 8] = [
    "timestamp time arrival arrivaltime arrivedat starttime startedat start createdat created datetime ts t \
     seconds offset date",
    "inputtokens input inputlength contexttokens prompttokens requesttokens tokensin",
    "outputtokens output outputlength generatedtokens completiontokens responsetokens tokensout",
    "cachereadinputtokens cachereadtokens cacheread",
    "cachecreationinputtokens cachewritetokens cachewrite",
    "cachewrite5m cachewritetokens5m ephemeral5minputtokens",
    "cachewrite1h cachewritetokens1h ephemeral1hinputtokens",
    "model",
];
/// They may end the name of the time.
const UNIT_SUFFIXES: [(&str, TimeUnit); 7] = [
    ("s", TimeUnit::S),
    ("sec", TimeUnit::S),
    ("seconds", TimeUnit::S),
    ("ms", TimeUnit::Ms),
    ("milliseconds", TimeUnit::Ms),
    ("us", TimeUnit::Us),
    ("ns", TimeUnit::Ns),
];
const NEEDED: [Field; 3] = [Field::Time, Field::Input, Field::Output];

impl Field {
    fn name(self) -> &'static str {
        ["time", "input_tokens", "output_tokens"][self as usize]
    }
}

pub(super) struct Row([Option<String>; NAMES.len()]);

impl Row {
    pub fn get(&self, field: Field) -> Option<&str> {
        self.0[field as usize].as_deref().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn needed(&self, field: Field) -> Result<&str> {
        self.get(field).with_context(|| format!("it has no value for {}", field.name()))
    }
}

pub(super) struct Columns {
    /// As the file spells them.
    names: Vec<String>,
    /// Indexed by [`Field`].
    positions: [Option<usize>; NAMES.len()],
    pub unit: Option<TimeUnit>,
    /// Every column that is named like a time, best first.
    times: Vec<(usize, Option<TimeUnit>)>,
    /// The day, which may stand apart from the time of day.
    date: Option<usize>,
}

impl Columns {
    fn find<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let plain = |name: &String| name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
        let names: Vec<_> = names.map(String::from).collect();
        let plain: Vec<_> = names.iter().map(plain).collect();
        let position = |wanted: &str| plain.iter().position(|name| name == wanted);
        let mut positions = NAMES.map(|wanted| wanted.split(' ').find_map(position));
        let unit_of = |name: &str, suffix: &str| match (name, suffix) {
            // Mooncake's traces count milliseconds, and do not say so.
            ("timestamp", "") => Some(position("inputlength").map(|_| TimeUnit::Ms)),
            (_, "") => Some((name == "seconds").then_some(TimeUnit::S)),
            _ => UNIT_SUFFIXES.into_iter().find(|unit| unit.0 == suffix).map(|unit| Some(unit.1)),
        };
        let mut times = Vec::new();
        for name in NAMES[0].split(' ') {
            let named =
                |(at, column): (usize, &String)| Some((at, unit_of(name, column.strip_prefix(name)?)?));
            for time in plain.iter().enumerate().filter_map(named) {
                // "ts" is also "t" in seconds.
                if times.iter().all(|&(at, _)| at != time.0) {
                    times.push(time);
                }
            }
        }
        positions[0] = times.first().map(|time| time.0);
        Self { positions, unit: None, times, date: position("date"), names }
    }

    /// By a row's values, since a column called "time" may hold a latency.
    fn choose_time(&mut self, value: impl Fn(usize) -> Option<String>) -> Result<()> {
        let holding = |is_right: fn(&str) -> bool| {
            let holds =
                |(at, _): &&(usize, _)| self.time(*at, &value).is_some_and(|time| is_right(time.trim()));
            self.times.iter().filter(holds).copied().collect::<Vec<_>>()
        };
        let mut chosen = self.times[0];
        if self.times.len() > 1 {
            match (&holding(is_clock_time)[..], &holding(|time| numbers::readings(time) != [None; 2])[..]) {
                (&[best, ..], _) | (_, &[best]) => chosen = best,
                (_, [one, other, ..]) => bail!(
                    "either of the columns {} and {} may say when a call was made; rename the one that does not",
                    quoted(&self.names[one.0]),
                    quoted(&self.names[other.0])
                ),
                _ => {}
            }
        }
        (self.positions[0], self.unit) = (Some(chosen.0), chosen.1);
        Ok(())
    }

    pub fn describe(&self) -> String {
        let roles = [
            "time",
            "input",
            "output",
            "cache reads",
            "cache writes",
            "5-minute writes",
            "1-hour writes",
            "model",
        ];
        let used = |(role, position): (_, Option<usize>)| {
            Some(format!("{role} from {}", quoted(&self.names[position?])))
        };
        format!(
            "Columns used: {}.",
            Vec::from_iter(roles.into_iter().zip(self.positions).filter_map(used)).join(", ")
        )
    }

    fn missing(&self) -> Vec<&'static str> {
        NEEDED
            .into_iter()
            .filter(|&field| self.positions[field as usize].is_none())
            .map(Field::name)
            .collect()
    }

    fn time(&self, position: usize, value: impl Fn(usize) -> Option<String>) -> Option<String> {
        let time = value(position)?;
        let is_time_of_day = time.trim().find(':').is_some_and(|colon| colon <= 2);
        let date = self.date.filter(|&date| is_time_of_day && date != position).and_then(value);
        Some(date.map(|date| format!("{} {}", date.trim(), time.trim())).unwrap_or(time))
    }

    fn row(&self, value: impl Fn(usize) -> Option<String>) -> Row {
        Row(std::array::from_fn(|field| {
            let position = self.positions[field]?;
            if field == Field::Time as usize { self.time(position, &value) } else { value(position) }
        }))
    }
}

type Visit<'a> = &'a mut dyn FnMut(u64, Row) -> Result<()>;

/// Visits each row with its line number, and gives the columns of the first. Every line of `text` ends with a
/// line feed.
pub(super) fn for_each(text: &str, visit: Visit) -> Result<Option<Columns>> {
    if first_json_line(text).is_some() { json_lines(text, visit) } else { table(text, visit) }
}

/// A stray line may stand above it, which is then an error of JSON Lines and not a table's title.
pub fn first_json_line(text: &str) -> Option<&str> {
    let lines = text.lines().map(|line| line.trim_matches(is_blank)).filter(|line| !line.is_empty());
    lines.take(3).find(|line| line.starts_with('{') || line.starts_with("[{"))
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

fn json_lines(text: &str, visit: Visit) -> Result<Option<Columns>> {
    let mut first: Option<Columns> = None;
    let lines = (1..).zip(text.lines().map(|line| line.trim_matches(is_blank)));
    for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
        let mut object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let reason = if error.is_data() { "it is not a JSON object".into() } else { error.to_string() };
            anyhow!(
                "line {number}: {}; write each call as one object on one line",
                reason.replace(" line 1 ", " ")
            )
        })?;
        if let Some(Value::Object(usage)) = object.remove("usage") {
            object.extend(usage);
        }
        let (mut columns, values) =
            (Columns::find(object.keys().map(String::as_str)), Vec::from_iter(object.values()));
        ensure!(
            columns.missing().is_empty(),
            "line {number}: it has no {}",
            columns.missing().join(" and no ")
        );
        let value = |position: usize| match values[position] {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        };
        columns.choose_time(value).with_context(|| format!("line {number}"))?;
        ensure!(
            first.as_ref().is_none_or(|first| first.unit == columns.unit),
            "line {number}: its time is in another unit than the first line's"
        );
        visit(number, columns.row(value))?;
        first.get_or_insert(columns);
    }
    Ok(first)
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn table(text: &str, visit: Visit) -> Result<Option<Columns>> {
    let lines = text.split_inclusive('\n').enumerate().filter(|(_, line)| !line.trim().is_empty());
    let headers = lines.take(HEADER_WITHIN_LINES).flat_map(|(index, line)| {
        SEPARATORS.into_iter().filter_map(move |separator| {
            let mut header = reader(line, separator).records().next()?.ok()?;
            header.trim();
            Some((index, separator, Columns::find(header.iter()), header))
        })
    });
    // Words of a title can pass for names that spaces separate.
    let best = headers.min_by_key(|(_, separator, columns, _)| (columns.missing().len(), *separator == b' '));
    let Some((index, separator, mut columns, header)) = best else { return Ok(None) };
    if let missing @ [_, ..] = &columns.missing()[..] {
        bail!(
            "line {}: the header has no column for {}; a trace needs time, input_tokens and output_tokens",
            index + 1,
            missing.join(" or ")
        );
    }

    let start: usize = text.split_inclusive('\n').take(index + 1).map(str::len).sum();
    let (mut rows, mut record) = (reader(&text[start..], separator), StringRecord::new());
    let mut has_rows = false;
    while rows.read_record(&mut record)? {
        let inner_lines = record.as_slice().matches('\n').count() as u64;
        let number = index as u64 + rows.position().line() - inner_lines;
        // A quote that is left open takes in every row after it, and the last line feed too.
        let is_open =
            rows.position().byte() as usize == text.len() - start && record.as_slice().ends_with('\n');
        ensure!(!is_open, "line {}: a quote is never closed", number + 1);
        record.trim();
        if record == header || record.iter().all(str::is_empty) {
            continue;
        }
        // A separator within a value moves the values after it.
        ensure!(
            record.iter().skip(header.len()).all(str::is_empty),
            "line {number}: it has {} values, and the header has {} names",
            record.len(),
            header.len()
        );
        let value = |position| record.get(position).map(String::from);
        if !std::mem::replace(&mut has_rows, true) {
            columns.choose_time(value).with_context(|| format!("line {number}"))?;
        }
        visit(number, columns.row(value))?;
    }
    Ok(has_rows.then_some(columns))
}
