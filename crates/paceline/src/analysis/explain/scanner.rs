//! Gathers the clues of successive lines into errors, holding one error at a time.
//!
//! An error stays open through its line, its stack and the object dumped after it. The same message
//! while it is open is an echo, and afterwards it is another error.

use std::mem;

use http::{HeaderMap, HeaderName, HeaderValue};
use paceline_claude::status_of_error_type;

use super::clues::{Body, Clue, Pattern, is_header, next_clue, pattern, read_message, read_prose};

/// Strings within strings, as when one log quotes another.
const DEEPEST_QUOTING: u8 = 4;
/// Lines with no clue after which a reply or an object is taken to be over. Real replies have some 30 headers.
const LONGEST_GAP: u64 = 60;
const MOST_HEADERS: usize = 64;

static COLOUR: Pattern = Pattern::new(|| pattern(r"(?:\x1b|\\u001[bB])\[[0-9;?]*[A-Za-z]|\u{feff}"));
/// Most lines of a log have none of these, and are passed over at once.
static PROMISING: Pattern = Pattern::new(|| {
    pattern(
        r"(?i-u)error|exception|timeout|HTTP/|anthropic|retry|too many|limit|exceed|required|overloaded|paceline|curl|date|credit|connect|timed out|too_large|request_id|no body|Traceback|\b[45]\d\d [-{]|\{ *$",
    )
});
/// Source code that a traceback quotes, and curl's own remarks and request.
static NOISE: Pattern = Pattern::new(|| {
    pattern(r"(?:^|\s)(?:(?:raise|throw|return) (?:new )?[\w.]+\(|[{}] \[\d+ bytes data\])|^> [\w-]+: ")
});
static CONTINUATION: Pattern = Pattern::new(|| {
    pattern(
        r"(?:^|\s)at (?:async |new )?\S+(?::\d+| (?:\[as \w+\] )?\((?:.*:\d+|<anonymous>|index \d+)\))(?: \{)?$|</\w+>|Headers\(\{|\.\.\. \d+ lines matching",
    )
});
static EXCEPTION: Pattern = Pattern::new(|| pattern(r"(?:Error|Exception|Timeout|Interrupt)(?:: |$)"));
static STREAM: Pattern = Pattern::new(|| pattern(r"(?:^|\s)(?:event: ?\w+$|data: ?\{)"));
static NEVER_CONNECTED: Pattern = Pattern::new(|| {
    pattern(
        r"Connect(?:Error|Timeout)|ECONNREFUSED|ENOTFOUND|EAI_AGAIN|E(?:HOST|NET)UNREACH|CONNECT_TIMEOUT|CERT|Connection refused|is unreachable|name resolution|service not known|nodename nor|All connection attempts failed|curl: \((?:6|7|35|60)\)|Failed to connect",
    )
});

/// A real error that is quoted, as in a mail, can look like those.
fn is_noise(line: &str) -> bool {
    static STATED: Pattern = Pattern::new(|| pattern(r"\s\w*Error(?: code)?: [45]\d\d\b"));
    NOISE.is_match(line) && !STATED.is_match(line)
}

/// An error, or the headers of a reply that shows none.
#[derive(Default)]
pub struct FoundError {
    pub line: u64,
    pub status: Option<u16>,
    /// From a `status` field or implied by the words, so the error's type may overrule it.
    pub likely_status: Option<u16>,
    pub headers: HeaderMap,
    pub body: Body,
    pub is_connection_failure: bool,
    pub never_connected: bool,
    is_stream: bool,
    ends_traceback: bool,
}

/// Fields that may belong to an error, or just to the log's own record.
#[derive(Default)]
struct PendingFields {
    kind: Option<(usize, String)>,
    message: Option<(usize, String)>,
    code: Option<String>,
    status: Option<u16>,
}

#[derive(Default)]
pub struct Scanner {
    finished: Vec<FoundError>,
    open: FoundError,
    pending: PendingFields,
    line: u64,
    last_clue_line: u64,
    /// Braces still open.
    depth: usize,
    follows_element: bool,
    messages_seen: u64,
    in_traceback: bool,
    traceback_never_connected: bool,
}

impl Scanner {
    /// Gives the errors that this line shows to be complete.
    pub fn read_line(&mut self, number: u64, line: &str) -> Vec<FoundError> {
        self.line = number;
        let line = COLOUR.replace_all(line, "");
        let line = line.trim_end();
        let is_idle = self.open.line == 0 && self.depth == 0;
        let quotes_lines = line.contains(r"\n");
        if (is_idle && !PROMISING.is_match(line)) || (!quotes_lines && is_noise(line)) {
            return Vec::new();
        }
        if line.contains("Traceback (most recent call last):") && !quotes_lines {
            // `logging.exception` prints an error and, on the very next line, its traceback.
            if self.open.ends_traceback || self.last_clue_line + 1 < number {
                self.close();
            }
            self.in_traceback = true;
            self.depth = 0;
        } else if number - self.last_clue_line > LONGEST_GAP && !self.in_traceback {
            self.close();
            self.depth = 0;
        } else if self.open.body.message.is_some() && self.depth == 0 && !self.in_traceback {
            if !CONTINUATION.is_match(line) || line.contains("Error: ") {
                self.close();
            }
        } else if STREAM.is_match(line) {
            self.open.is_stream = true;
            self.last_clue_line = number;
        }
        let was_in_object = self.depth > 0;
        self.read_text(line, 0);
        if NEVER_CONNECTED.is_match(line) {
            self.open.never_connected |= self.open.is_connection_failure;
            self.traceback_never_connected |= self.in_traceback && line.contains("httpx");
        }
        if self.in_traceback && EXCEPTION.is_match(line) {
            self.in_traceback = false;
            self.last_clue_line = number;
        }
        // A body that a log cut short must not swallow the lines after it.
        if !was_in_object && !line.ends_with(['{', '[', ',']) {
            self.depth = 0;
        }
        if self.depth == 0 {
            self.pending = PendingFields::default();
        }
        mem::take(&mut self.finished)
    }

    pub fn finish(mut self) -> Vec<FoundError> {
        self.close();
        self.finished
    }

    fn read_text(&mut self, text: &str, quoting: u8) {
        let mut rest = text;
        let messages_before = self.messages_seen;
        while let Some(clue) = next_clue(&mut rest) {
            self.last_clue_line = self.line;
            let follows_element = mem::take(&mut self.follows_element);
            match clue {
                // An HTTP client's log names its other hosts' replies too.
                Clue::Reply(_) if text.contains("HTTP Request: ") && !text.contains("/v1/messages") => return,
                Clue::Reply(status) => {
                    self.close();
                    self.found().status = Some(status);
                }
                Clue::Headline(status, message) => {
                    let starts_anew = quoting == 0 && self.depth > 0 && !text.contains("cause");
                    if starts_anew || self.open.status.is_some_and(|open| open != status) {
                        self.close();
                        self.depth = if starts_anew { 0 } else { self.depth };
                    }
                    match message {
                        Some(message) => self.state(read_message(message)),
                        None => self.pending.status = Some(status),
                    }
                    self.found().status = Some(status);
                    // Python's `repr` of an older error has the whole body, escaped, inside its quotes.
                    if quoting == 0 && message.is_none() && rest.starts_with(r"{\") {
                        return self.read_text(&rest.replace(r"\'", "'").replace(r#"\""#, "\""), 1);
                    }
                }
                Clue::Time => {}
                Clue::Field(name, value) => self.read_field(name, value, quoting),
                Clue::Open { is_value } => {
                    if follows_element && !is_value && self.open.body.message.is_some() {
                        self.close();
                    }
                    self.depth += 1;
                }
                Clue::Close { has_comma } => {
                    // A type whose message was left out is still an error.
                    if let Some((_, kind)) = self.pending.kind.take_if(|(depth, _)| *depth >= self.depth)
                        && status_of_error_type(&kind).is_some()
                        && self.open.body.message.is_none()
                    {
                        self.state(Body { kind: Some(kind), ..Body::default() });
                    }
                    self.pending.message.take_if(|(depth, _)| *depth >= self.depth);
                    self.depth = self.depth.saturating_sub(1);
                    self.follows_element = has_comma;
                }
            }
        }
        if self.messages_seen == messages_before
            && let Some((status, body)) = read_prose(text)
        {
            if status.is_none() && self.open.status.is_some() {
                self.close();
            }
            self.state(body);
            self.open.likely_status = self.open.likely_status.or(status);
            self.open.is_connection_failure = status.is_none() && self.open.status.is_none();
        }
    }

    fn read_field(&mut self, name: &str, value: String, quoting: u8) {
        let is_here = |field: &mut (usize, String)| field.0 == self.depth;
        match name {
            "status" | "status_code" | "statusCode" => {
                self.pending.status = value.parse().ok().filter(|status| (400..600).contains(status));
                self.open.likely_status =
                    self.open.likely_status.or(self.pending.status.filter(|_| self.open.line > 0));
            }
            "error_code" | "errorCode" if self.open.body.message.is_some() => {
                self.open.body.code = Some(value)
            }
            "error_code" | "errorCode" => self.pending.code = Some(value),
            "type" if value.ends_with("_error") || status_of_error_type(&value).is_some() => {
                if let Some((_, message)) = self.pending.message.take_if(is_here) {
                    self.state(Body { kind: Some(value), code: None, message: Some(message) });
                } else {
                    if self.open.body.message.is_some() {
                        self.open.body.kind.get_or_insert_with(|| value.clone());
                    }
                    self.pending.kind = Some((self.depth, value));
                }
            }
            "message" if self.pending.kind.as_mut().is_some_and(is_here) => {
                let kind = self.pending.kind.take().map(|(_, kind)| kind);
                self.state(Body { kind, ..read_message(&value) });
            }
            // A log's own records have dates too.
            _ if name.eq_ignore_ascii_case("date") && !value.ends_with("GMT") => {}
            _ if is_header(name) => self.add_header(name, &value),
            _ => {
                let depth = self.depth;
                let messages_before = self.messages_seen;
                if quoting < DEEPEST_QUOTING && PROMISING.is_match(&value) {
                    for line in value.lines().filter(|line| !is_noise(line)) {
                        self.read_text(line, quoting + 1);
                    }
                    self.depth = depth;
                }
                if name == "message" && self.messages_seen == messages_before {
                    self.pending.message = Some((depth, value));
                }
            }
        }
    }

    fn add_header(&mut self, name: &str, value: &str) {
        let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
            return;
        };
        if self.open.headers.contains_key(&name) && self.open.body.message.is_none() {
            self.close();
        }
        let status = self.pending.status;
        let found = self.found();
        found.likely_status = found.likely_status.or(status);
        if found.headers.len() < MOST_HEADERS {
            found.headers.insert(name, value);
        }
    }

    /// Takes an error's message: the open error's own, an echo of it, or the start of the next.
    fn state(&mut self, body: Body) {
        let message = body.message.unwrap_or_default();
        let status = self.pending.status.take();
        let code = self.pending.code.take();
        let is_another = match &self.open.body.message {
            Some(open) => !open.contains(message.trim_end_matches(['.', '…'])) && !message.contains(open),
            None => match (self.open.status, body.kind.as_deref().and_then(status_of_error_type)) {
                (Some(..400), _) => !self.open.is_stream,
                (Some(status), Some(usual)) => (status == 429) != (usual == 429),
                _ => false,
            },
        };
        if is_another {
            self.close();
        }
        let in_traceback = self.in_traceback;
        self.found().ends_traceback |= in_traceback;
        let open = &mut self.open;
        open.never_connected |= mem::take(&mut self.traceback_never_connected);
        open.likely_status = open.likely_status.or(status);
        open.body.message.get_or_insert(message);
        open.body.kind = body.kind.or(open.body.kind.take());
        open.body.code = body.code.or(code).or(open.body.code.take());
        self.in_traceback = false;
        self.last_clue_line = self.line;
        self.messages_seen += 1;
    }

    fn found(&mut self) -> &mut FoundError {
        if self.open.line == 0 {
            self.open.line = self.line;
        }
        &mut self.open
    }

    fn close(&mut self) {
        let found = mem::take(&mut self.open);
        if found.line > 0 {
            self.finished.push(found);
        }
    }
}
