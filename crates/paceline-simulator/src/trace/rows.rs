//! Gives each row of a trace as text, from a table or from JSON Lines.

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::{
    columns::{Columns, Row},
    nested,
    session::Session,
    spans::{self, Spans},
};

const SEPARATORS: [u8; 5] = *b",;\t| ";
/// A title may stand above the header.
const HEADER_WITHIN_LINES: usize = 20;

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

/// Whether a line of JSON has a call's time and counts.
pub fn is_logged_call(line: &str) -> bool {
    let fields = nested::flatten(serde_json::from_str(line).unwrap_or_default());
    Columns::find(fields.iter().map(|(name, _)| name.as_str())).missing().is_empty()
}

fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

/// A table's rows and JSON's objects, each of which may have its own names.
struct Records<'a> {
    visit: Visit<'a>,
    first: Option<Columns>,
}

impl Records<'_> {
    fn add(&mut self, number: u64, record: Map<String, Value>) -> Result<()> {
        let fields = nested::flatten(record);
        let mut columns = Columns::find(fields.iter().map(|(name, _)| name.as_str()));
        ensure!(
            columns.missing().is_empty(),
            "line {number}: it has no {}",
            columns.missing().join(" and no ")
        );
        columns.check_cache_names()?;
        let value = |position: usize| fields[position].1.clone();
        columns.choose_time(value).with_context(|| format!("line {number}"))?;
        ensure!(
            self.first.as_ref().is_none_or(|first| first.unit == columns.unit),
            "line {number}: its time is in another unit than the first line's"
        );
        (self.visit)(number, columns.row(value))?;
        self.first.get_or_insert(columns);
        Ok(())
    }
}

fn json_lines(text: &str, visit: Visit) -> Result<Option<Columns>> {
    let mut records = Records { visit, first: None };
    let is_session = text.contains(r#""assistant""#) && text.contains(r#""uuid""#);
    let mut session = Session::default();
    let mut spans = Spans::default();
    let lines = (1..).zip(text.lines().map(|line| line.trim_matches(is_blank)));
    for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
        let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let reason = if error.is_data() { "it is not a JSON object".into() } else { error.to_string() };
            anyhow!(
                "line {number}: {}; write each call as one object on one line",
                reason.replace(" line 1 ", " ")
            )
        })?;
        if object.contains_key(spans::ROOT) {
            spans.add(number, &object);
        } else if is_session && object.contains_key("type") && !object.contains_key("usage") {
            session.add(number, object);
        } else {
            records.add(number, object)?;
        }
    }
    let mut gathered = session.calls.into_iter().chain(spans.into_calls());
    gathered.try_for_each(|(number, call)| records.add(number, call))?;
    Ok(records.first)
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
    ensure!(
        !columns.is_console_totals,
        "it holds the Console's totals of usage, which do not show single calls; use a log with one call to a line"
    );
    let may_nest = header.iter().any(nested::is_container);
    if let missing @ [_, ..] = &columns.missing()[..]
        && !(may_nest && text.contains('{'))
    {
        bail!(
            "line {}: the header has no column for {}; a trace needs time, input_tokens and output_tokens",
            index + 1,
            missing.join(" or ")
        );
    }

    let start: usize = text.split_inclusive('\n').take(index + 1).map(str::len).sum();
    let mut rows = reader(&text[start..], separator);
    let mut record = StringRecord::new();
    let mut has_rows = false;
    let mut records = Records { visit, first: None };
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
        if may_nest {
            records.add(
                number,
                header.iter().zip(&record).map(|(name, cell)| (name.into(), cell.into())).collect(),
            )?;
            continue;
        }
        let value = |position| record.get(position).map(String::from);
        if !std::mem::replace(&mut has_rows, true) {
            columns.check_cache_names()?;
            columns.choose_time(value).with_context(|| format!("line {number}"))?;
        }
        (records.visit)(number, columns.row(value))?;
    }
    Ok(records.first.or(has_rows.then_some(columns)))
}
