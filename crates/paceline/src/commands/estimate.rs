//! Prices a file of requests offline, one line at a time.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use flate2::bufread::MultiGzDecoder;
use http::HeaderMap;
use paceline_claude::{Hasher, Models, read_request};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::config::Config;

/// The API's own limit on a request.
const LONGEST_LINE: u64 = 128 << 20;
const LONGEST_MODEL_NAME: usize = 80;
const GZIP_FIRST_BYTE: u8 = 0x1f;

#[derive(Args)]
pub struct Estimate {
    /// Message Batches lines or Messages bodies, one to a line of up to 128 MB, plain or gzip; - is standard input
    file: PathBuf,
    /// Print one line of JSON for each request, in place of the totals
    #[arg(long)]
    json: bool,
    /// A TOML file of settings, for its model table
    #[arg(long, env = "PACELINE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

/// A Message Batches line, or a Messages body.
#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(default)]
    custom_id: Value,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(default)]
    model: Value,
    #[serde(borrow)]
    messages: Option<&'a RawValue>,
}

struct Priced {
    custom_id: Value,
    model: String,
    input_tokens: u64,
}

#[derive(Default)]
struct Total {
    requests: u64,
    input_tokens: u64,
}

impl Total {
    fn add(&mut self, input_tokens: u64) {
        self.requests += 1;
        self.input_tokens += input_tokens;
    }
}

impl Estimate {
    pub fn run(self) -> Result<()> {
        let models = Config::load(self.config.as_deref())?.models();
        let name = if self.file == Path::new("-") { Path::new("standard input") } else { &self.file };
        let name = printable(&name.to_string_lossy());
        let mut input = open(&self.file).with_context(|| format!("cannot read {name}"))?;
        let (mut line, mut overall, mut by_model) = (Vec::new(), Total::default(), BTreeMap::new());
        for number in 1u64.. {
            let place = || format!("cannot read line {number} of {name}");
            line.clear();
            if input.by_ref().take(LONGEST_LINE + 1).read_until(b'\n', &mut line).with_context(place)? == 0 {
                break;
            }
            let Some(Priced { custom_id, model, input_tokens }) =
                price(&line, &models).with_context(place)?
            else {
                continue;
            };
            if self.json {
                let result = json!({ "custom_id": custom_id, "input_tokens": input_tokens });
                writeln!(io::stdout(), "{}", printable(&result.to_string()))?;
            } else {
                by_model.entry(model).or_insert_with(Total::default).add(input_tokens);
            }
            overall.add(input_tokens);
        }
        if overall.requests == 0 {
            say!("paceline: {name} holds no requests");
        }
        if !self.json {
            writeln!(io::stdout(), "{}", table(by_model, overall))?;
        }
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut input: Box<dyn BufRead> = if path == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        Box::new(BufReader::new(File::open(path)?))
    };
    let is_gzip = input.fill_buf()?.first() == Some(&GZIP_FIRST_BYTE);
    Ok(if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(input))) } else { input })
}

/// `None` for a blank line.
fn price(line: &[u8], models: &Models) -> Result<Option<Priced>> {
    ensure!(line.len() as u64 <= LONGEST_LINE, "it is over 128 MB, the API's limit for one request");
    // UTF-16 with no byte order mark passes for UTF-8, but for its zeros.
    let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
    let text =
        text.context("it is not UTF-8 text; save the file as UTF-8")?.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    let Fields { custom_id, params, mut model, mut messages } = fields(text)?;
    let body = params.map_or(text, RawValue::get);
    if params.is_some() {
        Fields { model, messages, .. } = fields(body).context("in its params")?;
    }
    let request = read_request(body.as_bytes(), &HeaderMap::new(), models, &Hasher::new([0; 32]));
    let (Some(request), Value::String(model), Some(_)) = (request, model, messages) else {
        bail!(r#"it needs "model" and "messages", by themselves or under "params""#);
    };
    Ok(Some(Priced {
        custom_id,
        model: model.chars().take(LONGEST_MODEL_NAME).collect(),
        input_tokens: (request.prompt.size.total() + request.prompt.hidden_tokens).round() as u64,
    }))
}

fn fields(text: &str) -> Result<Fields<'_>> {
    const FORM: &str = "write each request as one JSON object on one line";
    ensure!(text.starts_with('{'), "it is not a JSON object; {FORM}");
    // The parser sees one line, so its own line number would mislead.
    serde_json::from_str(text)
        .map_err(|error| anyhow!("{}; {FORM}", error.to_string().replace(" line 1 ", " ")))
}

fn table(by_model: BTreeMap<String, Total>, overall: Total) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["Model", "Requests", "Input tokens"]);
    for (model, Total { requests, input_tokens }) in by_model.into_iter().chain([("Total".into(), overall)]) {
        table.add_row([printable(&model), requests.to_string(), input_tokens.to_string()]);
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

/// Writes what would steer a terminal, or reorder its text, as JSON escapes. JSON keeps its meaning.
fn printable(text: &str) -> String {
    let steers = |letter: char| {
        letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|letter| if steers(letter) { format!("\\u{:04x}", letter as u32) } else { letter.into() })
        .collect()
}
