//! Splits a stream into server-sent events.

use std::mem;

use super::progress::Progress;

/// How much of a line, and of an event's data, is kept. Events that state usage have a few hundred bytes.
const MAX_EVENT_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Events {
    /// The start of a line that the last chunk left unfinished.
    line: Vec<u8>,
    name: Vec<u8>,
    data: Vec<u8>,
}

impl Events {
    pub fn feed(&mut self, mut bytes: &[u8], progress: &mut Progress) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            if self.line.is_empty() {
                self.on_line(&bytes[..end.min(MAX_EVENT_BYTES)], progress);
            } else {
                let mut line = mem::take(&mut self.line);
                append(&mut line, &bytes[..end]);
                self.on_line(&line, progress);
            }
            bytes = &bytes[end + 1..];
        }
        append(&mut self.line, bytes);
        // Whoever holds the stream back until it begins must not wait for the end of an endless line.
        if self.line.len() == MAX_EVENT_BYTES {
            progress.begin();
        }
    }

    fn on_line(&mut self, line: &[u8], progress: &mut Progress) {
        // A comment keeps the caller's connection alive, as a ping does.
        if line.starts_with(b":") || line.len() == MAX_EVENT_BYTES || self.data.len() == MAX_EVENT_BYTES {
            progress.begin();
        }
        if let Some(name) = line.strip_prefix(b"event:") {
            name.trim_ascii().clone_into(&mut self.name);
        } else if let Some(data) = line.strip_prefix(b"data:") {
            append(&mut self.data, data);
        } else if matches!(line, b"" | b"\r") {
            if !self.data.is_empty() {
                progress.on_event(&self.name, &self.data);
            }
            self.name.clear();
            self.data.clear();
        }
    }
}

fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.extend_from_slice(&bytes[..bytes.len().min(MAX_EVENT_BYTES - buffer.len())]);
}
