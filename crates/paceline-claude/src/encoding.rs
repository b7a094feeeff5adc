//! The content encodings that can be read: gzip and deflate.

use std::{
    borrow::Cow,
    io::{self, Write},
};

use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    Identity,
    Gzip,
    Deflate,
}

impl Encoding {
    /// `None` for an unknown encoding, or a stack of several.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(CONTENT_ENCODING).iter();
        match (values.next(), values.next()) {
            (None, _) => Some(Self::Identity),
            (Some(value), None) => Self::named(value.to_str().ok()?),
            _ => None,
        }
    }

    fn named(name: &str) -> Option<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "" | "identity" => Some(Self::Identity),
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "deflate" => Some(Self::Deflate),
            _ => None,
        }
    }
}

/// Leaves in `accept-encoding` only what a [`ReplyReader`](crate::ReplyReader) can read.
pub fn narrow_accept_encoding(headers: &mut HeaderMap) {
    let (readable, unreadable): (Vec<_>, Vec<_>) = (headers.get_all(ACCEPT_ENCODING).iter())
        .flat_map(|value| value.to_str().unwrap_or("*").split(','))
        .map(str::trim)
        .partition(|offer| offer.split(';').next().and_then(Encoding::named).is_some());
    if !unreadable.is_empty() {
        let narrowed = HeaderValue::try_from(readable.join(", ")).ok().filter(|value| !value.is_empty());
        headers.insert(ACCEPT_ENCODING, narrowed.unwrap_or(HeaderValue::from_static("identity")));
    }
}

/// Decodes a body chunk by chunk into `W`, in constant memory.
pub(crate) enum Decoder<W: Write> {
    Identity(W),
    Gzip(Box<MultiGzDecoder<W>>),
    Zlib(Box<ZlibDecoder<W>>),
    BareDeflate(Box<DeflateDecoder<W>>),
}

impl<W: Write> Decoder<W> {
    /// `deflate` should have a zlib header, but some senders leave it out. The body's first byte tells.
    pub fn new(encoding: Encoding, first_byte: u8, sink: W) -> Self {
        match encoding {
            Encoding::Identity => Self::Identity(sink),
            Encoding::Gzip => Self::Gzip(MultiGzDecoder::new(sink).into()),
            Encoding::Deflate if first_byte & 0x8f == 0x08 => Self::Zlib(ZlibDecoder::new(sink).into()),
            Encoding::Deflate => Self::BareDeflate(DeflateDecoder::new(sink).into()),
        }
    }

    pub fn feed(&mut self, chunk: &[u8]) -> io::Result<()> {
        let writer: &mut dyn Write = match self {
            Self::Identity(sink) => sink,
            Self::Gzip(decoder) => decoder,
            Self::Zlib(decoder) => decoder,
            Self::BareDeflate(decoder) => decoder,
        };
        let written = writer.write_all(chunk);
        writer.flush().and(written)
    }

    pub fn sink(&self) -> &W {
        match self {
            Self::Identity(sink) => sink,
            Self::Gzip(decoder) => decoder.get_ref(),
            Self::Zlib(decoder) => decoder.get_ref(),
            Self::BareDeflate(decoder) => decoder.get_ref(),
        }
    }

    pub fn sink_mut(&mut self) -> &mut W {
        match self {
            Self::Identity(sink) => sink,
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Zlib(decoder) => decoder.get_mut(),
            Self::BareDeflate(decoder) => decoder.get_mut(),
        }
    }
}

/// A whole body, or `None` if it cannot be decoded or would decode to more than `limit` bytes.
pub(crate) fn decode<'a>(body: &'a [u8], headers: &HeaderMap, limit: usize) -> Option<Cow<'a, [u8]>> {
    let encoding = Encoding::of(headers)?;
    if encoding == Encoding::Identity {
        return (body.len() <= limit).then_some(Cow::Borrowed(body));
    }
    let mut bytes = Vec::new();
    Decoder::new(encoding, *body.first()?, Capped { bytes: &mut bytes, limit }).feed(body).ok()?;
    Some(Cow::Owned(bytes))
}

struct Capped<'a> {
    bytes: &'a mut Vec<u8>,
    limit: usize,
}

impl Write for Capped<'_> {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + chunk.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(chunk)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
