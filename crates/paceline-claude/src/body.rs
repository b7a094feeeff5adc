//! A request's body as a whole: its text, and a digest by which it is known again.

use std::borrow::Cow;

use http::HeaderMap;
use paceline_core::Digest;

use crate::{Hasher, encoding::decode, json::Json};

/// The API's own limit, which it also applies after decoding.
const MAX_BODY_BYTES: usize = 128 << 20;
/// More text than any model's context holds, so that a prompt which only repeats itself is still read.
const ALWAYS_DECODED: usize = 8 << 20;
/// Beyond that, work stays in proportion to what was sent. JSON shrinks about tenfold, and media hardly at all.
const MAX_EXPANSION: usize = 32;

/// The most that a compressed request is decoded to.
pub fn largest_decoded(body: &[u8]) -> usize {
    body.len().saturating_mul(MAX_EXPANSION).clamp(ALWAYS_DECODED, MAX_BODY_BYTES)
}

/// `None` if it cannot be decoded, or is too large once it is.
pub fn decode_request<'a>(body: &'a [u8], headers: &HeaderMap) -> Option<Cow<'a, [u8]>> {
    decode(body, headers, largest_decoded(body))
}

/// Equal for decoded bodies that differ only in spacing, escapes, the order of keys and `stream`.
pub fn digest_request(body: &[u8], hasher: &Hasher) -> Digest {
    let mut request = Json::parse(body);
    let Json::Object(members) = &mut request else { return hasher.digest(body) };
    members.retain(|(name, _)| name != "stream");
    let mut state = blake3::Hasher::new();
    absorb(&mut state, &request);
    hasher.digest(state.finalize().as_bytes())
}

fn absorb(state: &mut blake3::Hasher, value: &Json) {
    let mut put = |mark: u8, length: usize, bytes: &[u8]| {
        state.update(&[mark]).update(&(length as u64).to_le_bytes()).update(bytes);
    };
    match value {
        Json::Null => put(b'n', 0, b""),
        Json::Text(text) => put(b'"', text.len(), text.as_bytes()),
        Json::Raw(raw) => match raw.parse::<f64>() {
            // A fraction has many spellings.
            Ok(number) if raw.contains(['.', 'e', 'E']) => put(b'.', 8, &number.to_le_bytes()),
            _ => put(b'#', raw.len(), raw.as_bytes()),
        },
        Json::List(items) => {
            put(b'[', items.len(), b"");
            items.iter().for_each(|item| absorb(state, item));
        }
        Json::Object(members) => {
            put(b'{', members.len(), b"");
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by_key(|(name, _)| name);
            for (name, value) in members {
                absorb(state, &Json::Text(Cow::Borrowed(name)));
                absorb(state, value);
            }
        }
    }
}
