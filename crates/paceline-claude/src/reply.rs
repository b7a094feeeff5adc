//! Watches a successful reply's body go by. The answers do not depend on how it is split into chunks, and
//! memory is bounded however long it is.

mod bill;
mod events;
mod outline;
mod progress;
mod streamed_output;

use std::{
    io::{self, Write},
    mem,
    sync::Arc,
};

use http::HeaderMap;
use paceline_core::{Cause, Model, Refusal, Usage};

pub use self::{
    bill::{Bill, Share, read_bill},
    events::{EventSink, Events},
    streamed_output::StreamedOutput,
};
use self::{outline::Outline, progress::Progress};
use crate::{
    Hasher, Models,
    encoding::{Decoder, Encoding},
    headers::text,
};

/// A compressed reply is read while it has decoded to no more than this, plus so much for each byte received.
const ALWAYS_DECODED: usize = 4 << 20;
const MAX_EXPANSION: usize = 64;
/// Events that state usage have a few hundred bytes.
const MAX_EVENT_BYTES: usize = 256 << 10;
/// A long chunk earns its allowance piece by piece.
const PIECE_BYTES: usize = 4096;

/// How a reply starts.
#[derive(Clone, Debug, PartialEq)]
pub enum Opening {
    /// A stream whose first event is not yet whole.
    Pending,
    /// There is something to pass on, if only a ping. A reply that is not a readable stream begins at once.
    Began,
    /// The stream's first event is an error.
    Failed(Refusal),
}

pub struct ReplyReader {
    decoder: Decoder<Body>,
    state: State,
}

#[derive(PartialEq)]
enum State {
    /// The decoder is chosen when the first byte shows the encoding's variant.
    Unstarted(Encoding),
    Reading,
    Unreadable,
    /// It expands too much to be worth reading, which says nothing against it.
    TooLarge,
}

impl ReplyReader {
    pub fn new(headers: &HeaderMap, model: &Model, models: Arc<Models>, hasher: Hasher) -> Self {
        let mut progress = Progress::new(model.clone(), models, hasher);
        let state = Encoding::of(headers).map_or(State::Unreadable, State::Unstarted);
        let content_type = text(headers, "content-type").map(str::to_ascii_lowercase);
        let format = content_type.map(|name| Format::new(name.starts_with("text/event-stream")));
        if state == State::Unreadable || matches!(format, Some(Format::Json(_))) {
            progress.begin();
        }
        Self { decoder: Decoder::Identity(Body { format, progress, room: usize::MAX }), state }
    }

    /// Takes the body's next bytes, as received.
    pub fn feed(&mut self, chunk: &[u8]) {
        let Some(&first_byte) = chunk.first() else { return };
        if let State::Unstarted(encoding) = self.state {
            let body = self.decoder.sink_mut();
            let room = if encoding == Encoding::Identity { usize::MAX } else { ALWAYS_DECODED };
            let body = Body { format: mem::take(&mut body.format), progress: body.progress.clone(), room };
            self.decoder = Decoder::new(encoding, first_byte, body);
            self.state = State::Reading;
        }
        if self.state == State::Reading && self.decode(chunk).is_err() {
            let body = self.decoder.sink_mut();
            self.state = if body.room == 0 { State::TooLarge } else { State::Unreadable };
            body.progress.begin();
        }
    }

    fn decode(&mut self, chunk: &[u8]) -> io::Result<()> {
        if matches!(self.decoder, Decoder::Identity(_)) {
            return self.decoder.feed(chunk);
        }
        chunk.chunks(PIECE_BYTES).try_for_each(|piece| {
            self.decoder.sink_mut().room += MAX_EXPANSION * piece.len();
            self.decoder.feed(piece)
        })
    }

    /// Marks the end of the body, which completes a last event that lacks its blank line.
    pub fn finish(&mut self) {
        if let Body { format: Some(Format::Stream(events)), progress, .. } = self.decoder.sink_mut() {
            events.finish(progress);
        }
    }

    pub fn opening(&self) -> Opening {
        self.progress().opening.clone()
    }

    /// The latest usage that the reply has stated.
    pub fn usage(&self) -> Option<Usage> {
        self.progress().usage().filter(|_| self.state != State::TooLarge || self.is_complete())
    }

    /// For that usage and any output streamed since, if every model in it has a price.
    pub fn bill(&self) -> Option<Bill> {
        self.progress().bill()
    }

    /// What advisors and fallbacks have used of other pools.
    pub fn shares(&self) -> Vec<Share> {
        self.progress().shares()
    }

    /// Whether it is a stream that has had its `message_start`.
    pub fn has_started_message(&self) -> bool {
        self.progress().has_started
    }

    /// Whether it is a stream that has had no `stop_reason`, no last event and no error.
    pub fn is_unfinished_stream(&self) -> bool {
        let Body { format, progress, .. } = self.decoder.sink();
        let is_read = matches!(self.state, State::Unstarted(_) | State::Reading);
        is_read && matches!(format, Some(Format::Stream(_))) && !progress.has_stopped
    }

    /// Whether it is a JSON object that has begun and not ended.
    pub fn is_unfinished_json(&self) -> bool {
        let is_open = matches!(&self.decoder.sink().format, Some(Format::Json(outline)) if outline.is_open());
        is_open && self.state == State::Reading
    }

    /// Whether the final usage has been seen.
    pub fn is_complete(&self) -> bool {
        self.progress().is_complete
    }

    /// A rough count of the output streamed so far. Hidden thinking is not in it.
    pub fn streamed_tokens(&self) -> u64 {
        self.progress().streamed.tokens()
    }

    /// As its usage states, whatever the request asked for. `None` if a fallback answered, whose speed is its own.
    pub fn ran_fast(&self) -> Option<bool> {
        self.progress().charges.ran_fast()
    }

    /// The cause of an error event that came after the stream began.
    pub fn failure(&self) -> Option<Cause> {
        self.progress().failure
    }

    fn progress(&self) -> &Progress {
        &self.decoder.sink().progress
    }
}

/// Where decoded bytes go.
struct Body {
    /// Without a `content-type`, the first byte decides.
    format: Option<Format>,
    progress: Progress,
    /// How many more bytes it takes.
    room: usize,
}

enum Format {
    Stream(Events),
    Json(Outline),
}

impl Format {
    fn new(is_stream: bool) -> Self {
        if is_stream { Self::Stream(Events::new(MAX_EVENT_BYTES)) } else { Self::Json(Outline::default()) }
    }
}

impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.saturating_sub(bytes.len());
        if self.room == 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        match self.format.get_or_insert_with(|| Format::new(!bytes.starts_with(b"{"))) {
            Format::Stream(events) => events.feed(bytes, &mut self.progress),
            Format::Json(outline) => {
                self.progress.begin();
                if let Some(message) = outline.feed(bytes) {
                    self.progress.on_whole_message(message);
                }
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
