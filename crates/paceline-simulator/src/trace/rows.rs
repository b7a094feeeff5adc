//! Finds the columns of a trace, and gives each row's values as text.

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::TimeUnit;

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
    Model,
}

/// For each field, best first, without case or punctuation.
const NAMES: [&str; 6] = [
    "timestamp time arrival arrivaltime arrivedat starttime startedat start createdat created datetime ts t \
     seconds offset date",
    "inputtokens input inputlength contexttokens prompttokens requesttokens tokensin",
    "outputtokens output outputlength generatedtokens completiontokens responsetokens tokensout",
    "cachereadinputtokens cachereadtokens cacheread",
    "cachecreationinputtokens cachewritetokens cachewrite",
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

pub(super) struct Row([Option<String>; 6]);

impl Row {
    pub fn get(&self, field: Field) -> Option<&str> {
        self.0[field as usize].as_deref().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn needed(&self, field: Field) -> Result<&str> {
        self.get(field).with_context(|| format!("it has no value for {}", field.name()))
    }
}

struct Columns {
    /// Indexed by [`Field`].
    positions: [Option<usize>; 6],
    unit: Option<TimeUnit>,
    /// Set if the day and the time of day stand apart.
    date: Option<usize>,
}

impl Columns {
    fn find<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let plain = |name: &str| name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
        let names: Vec<_> = names.map(plain).collect();
        let position = |wanted: &str| names.iter().position(|name| name == wanted);
        let mut positions = NAMES.map(|wanted| wanted.split(' ').find_map(position));
        // Mooncake's traces count milliseconds, and do not say so.
        let is_mooncake = position("timestamp").and(position("inputlength")).is_some();
        let mut unit = is_mooncake.then_some(TimeUnit::Ms);
        if positions[0].is_none() {
            let with_unit = |(suffix, unit): (&str, _)| {
                Some((NAMES[0].split(' ').find_map(|name| position(&format!("{name}{suffix}")))?, unit))
            };
            (positions[0], unit) = UNIT_SUFFIXES.into_iter().find_map(with_unit).unzip();
        } else if positions[0] == position("seconds") {
            unit = Some(TimeUnit::S);
        }
        Self { positions, unit, date: position("date").filter(|&date| Some(date) != positions[0]) }
    }

    fn missing(&self) -> Vec<&'static str> {
        NEEDED
            .into_iter()
            .filter(|&field| self.positions[field as usize].is_none())
            .map(Field::name)
            .collect()
    }

    fn row(&self, value: impl Fn(usize) -> Option<String>) -> Row {
        let mut values = self.positions.map(|position| value(position?));
        let is_time_of_day = |time: &&mut String| time.trim().find(':').is_some_and(|colon| colon <= 2);
        if let Some((time, date)) = values[0].as_mut().filter(is_time_of_day).zip(self.date.and_then(value)) {
            *time = format!("{} {}", date.trim(), time.trim());
        }
        Row(values)
    }
}

type Visit<'a> = &'a mut dyn FnMut(u64, Row) -> Result<()>;

/// Visits each row with its line number, and gives the unit that the columns name. Every line of `text`
/// ends with a line feed.
pub(super) fn for_each(text: &str, visit: Visit) -> Result<Option<TimeUnit>> {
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

fn json_lines(text: &str, visit: Visit) -> Result<Option<TimeUnit>> {
    let mut first_unit = None;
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
        let (columns, values) =
            (Columns::find(object.keys().map(String::as_str)), Vec::from_iter(object.values()));
        ensure!(
            columns.missing().is_empty(),
            "line {number}: it has no {}",
            columns.missing().join(" and no ")
        );
        ensure!(
            *first_unit.get_or_insert(columns.unit) == columns.unit,
            "line {number}: its time is in another unit than the first line's"
        );
        let value = |position: usize| match values[position] {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        };
        visit(number, columns.row(value))?;
    }
    Ok(first_unit.flatten())
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn table(text: &str, visit: Visit) -> Result<Option<TimeUnit>> {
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
    let Some((index, separator, columns, header)) = best else { return Ok(None) };
    if let missing @ [_, ..] = &columns.missing()[..] {
        bail!(
            "line {}: the header has no column for {}; a trace needs time, input_tokens and output_tokens",
            index + 1,
            missing.join(" or ")
        );
    }

    let start: usize = text.split_inclusive('\n').take(index + 1).map(str::len).sum();
    let (mut rows, mut record) = (reader(&text[start..], separator), StringRecord::new());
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
        visit(number, columns.row(|position| record.get(position).map(String::from)))?;
    }
    Ok(columns.unit)
}
