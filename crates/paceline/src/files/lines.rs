//! The one reader of request files: Message Batches lines or Messages bodies, however they were saved.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use http::HeaderMap;
use paceline_claude::{Hasher, Layout, Models, read_layout, read_request};
use paceline_core::Request;
use paceline_journal::text::printable;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::proxy::LARGEST_BODY;

/// The API's own limit on a request.
const LONGEST_LINE: u64 = LARGEST_BODY as u64;
/// And on a batch.
const LARGEST_DOCUMENT: u64 = 256 << 20;
const TOO_LONG: &str = "it is over 128 MB, the API's limit for one request";
const LONGEST_MODEL_NAME: usize = 80;
const GZIP_FIRST_BYTE: u8 = 0x1f;

/// One request of a file.
pub struct Line {
    /// Counted from 1, blank lines included.
    pub number: u64,
    /// `Null` if there is none.
    pub custom_id: Value,
    pub model: String,
    /// The Messages body, byte for byte.
    pub body: String,
}

impl Line {
    /// As the gateway would read it, though with digests that hold no secret.
    pub fn read(&self, models: &Models) -> Result<Request> {
        read_request(self.body.as_bytes(), &HeaderMap::new(), models, &Hasher::new([0; 32]))
            .with_context(|| self.unreadable())
    }

    /// With its places for cache breakpoints, if it can take any.
    pub fn read_layout(&self, models: &Models) -> Result<(Request, Option<Layout>)> {
        let read = read_layout(self.body.as_bytes(), &HeaderMap::new(), models, &Hasher::new([0; 32]));
        read.with_context(|| self.unreadable())
    }

    fn unreadable(&self) -> String {
        format!("cannot read the request on line {}", self.number)
    }
}

/// The whole prompt, cached or not.
pub fn input_tokens(request: &Request) -> u64 {
    (request.prompt.size.total() + request.prompt.hidden_tokens).round() as u64
}

/// Gives an error for each broken line and goes on, until the file itself cannot be read.
pub struct Lines {
    /// Fit for a terminal.
    pub name: String,
    input: Option<Box<dyn BufRead + Send>>,
    number: u64,
    has_begun: bool,
    /// The requests of a file that is not laid out one to a line, with the lines on which they start.
    document: VecDeque<(u64, String)>,
}

impl Lines {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let name = name_of(path);
        Ok(Self::new(&name, open(path).with_context(|| format!("cannot read {name}"))?))
    }

    /// `input` comes from [`decode`].
    pub fn new(name: &str, input: Box<dyn BufRead + Send>) -> Self {
        Self { name: name.into(), input: Some(input), number: 0, has_begun: false, document: VecDeque::new() }
    }

    fn read(&mut self) -> Result<Option<Line>> {
        if let Some((number, text)) = self.document.pop_front() {
            self.number = number;
            return parse(number, &text).map(Some);
        }
        let mut bytes = Vec::new();
        while let Some(mut input) = self.input.take() {
            self.number += 1;
            bytes.clear();
            // The first may be a whole list of requests.
            let longest = if self.has_begun { LONGEST_LINE } else { LARGEST_DOCUMENT };
            if input.by_ref().take(longest + 1).read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            ensure!(bytes.len() as u64 <= longest, TOO_LONG);
            self.input = Some(input);
            // UTF-16 with no byte order mark passes for UTF-8, but for its zeros.
            let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.context("it is not UTF-8 text; save the file as UTF-8")?;
            match text.trim_start_matches('\u{feff}').trim() {
                "" => {}
                text => {
                    let is_first = !std::mem::replace(&mut self.has_begun, true);
                    return match parse(self.number, text) {
                        Err(_) if is_first && self.read_document(text)? => self.read(),
                        line => line.map(Some),
                    };
                }
            }
        }
        Ok(None)
    }

    /// Gives whether the file from `first_line` on is requests in another layout. If not, it is left unread.
    fn read_document(&mut self, first_line: &str) -> Result<bool> {
        let Some(mut input) = self.input.take() else { return Ok(false) };
        let mut bytes = format!("{first_line}\n").into_bytes();
        input.by_ref().take(LARGEST_DOCUMENT).read_to_end(&mut bytes)?;
        let requests = match split_document(&bytes) {
            Ok(requests) => requests,
            Err(error) if matches!(first_line, "{" | "[") => {
                bail!("the JSON that starts there is broken: {error}, counting from there")
            }
            Err(_) => {
                self.input = Some(Box::new(Cursor::new(bytes.split_off(first_line.len() + 1)).chain(input)));
                return Ok(false);
            }
        };
        ensure!(
            input.fill_buf()?.is_empty(),
            "the file is over 256 MB; write each request on a line of its own"
        );
        let mut counted = 0;
        for request in requests {
            let start = request.get().as_ptr().addr() - bytes.as_ptr().addr();
            self.number += bytes[counted..start].iter().filter(|&&byte| byte == b'\n').count() as u64;
            counted = start;
            // In JSON these can only be spacing, which must not depend on how the file was saved.
            self.document.push_back((self.number, request.get().replace(['\r', '\n'], "")));
        }
        Ok(true)
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        let checked = |line: Option<Line>| {
            ensure!(line.as_ref().is_none_or(|line| line.body.len() as u64 <= LONGEST_LINE), TOO_LONG);
            Ok(line)
        };
        self.read()
            .and_then(checked)
            .with_context(|| format!("cannot read line {} of {}", self.number, self.name))
            .transpose()
    }
}

pub fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { printable(&path.to_string_lossy()) }
}

/// `-` is standard input.
pub fn open(path: &Path) -> io::Result<Box<dyn BufRead + Send>> {
    if path == Path::new("-") { decode(io::stdin()) } else { File::open(path).and_then(decode) }
}

/// A whole small file, however it was saved.
pub fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(decode(File::open(path)?)?)
}

/// Unpacks gzip, drops a byte order mark, and turns UTF-16 that has one into UTF-8.
pub fn decode(input: impl Read + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let mut input = BufReader::new(input);
    let is_gzip = input.fill_buf()?.first() == Some(&GZIP_FIRST_BYTE);
    let input: Box<dyn Read + Send> =
        if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    Ok(Box::new(BufReader::with_capacity(64 << 10, text)))
}

/// The API's `{"requests": [...]}`, a list, or objects that are laid out over many lines.
fn split_document(bytes: &[u8]) -> serde_json::Result<Vec<&RawValue>> {
    #[derive(Deserialize)]
    struct Batch<'a> {
        #[serde(borrow)]
        requests: Vec<&'a RawValue>,
    }
    let mut requests = Vec::new();
    for value in serde_json::Deserializer::from_slice(bytes).into_iter::<&RawValue>() {
        let value = value?;
        let listed = serde_json::from_str(value.get());
        let listed = listed.or_else(|_| serde_json::from_str(value.get()).map(|batch: Batch| batch.requests));
        requests.extend(listed.unwrap_or_else(|_| vec![value]));
    }
    Ok(requests)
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

fn parse(number: u64, text: &str) -> Result<Line> {
    let Fields { custom_id, params, mut model, mut messages } = fields(text)?;
    let body = params.map_or(text, RawValue::get);
    if params.is_some() {
        Fields { model, messages, .. } = fields(body).context("in its params")?;
    }
    let (Value::String(model), Some(_)) = (model, messages) else {
        bail!(r#"it needs "model" and "messages", by themselves or under "params""#);
    };
    Ok(Line { number, custom_id, model: model.chars().take(LONGEST_MODEL_NAME).collect(), body: body.into() })
}

fn fields(text: &str) -> Result<Fields<'_>> {
    const FORM: &str = "write each request as one JSON object on one line";
    ensure!(text.starts_with('{'), "it is not a JSON object; {FORM}");
    serde_json::from_str(text).map_err(|error| {
        // Python writes these for a missing number, and pandas for any missing value.
        let rest = text.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let is_number = ["NaN", "Infinity"].iter().any(|word| rest.starts_with(word));
        let advice =
            if is_number { "JSON has no NaN or Infinity, so write a value in its place" } else { FORM };
        // The parser sees one line, so its own line number would mislead.
        anyhow!("{}; {advice}", error.to_string().replace(" line 1 ", " "))
    })
}
