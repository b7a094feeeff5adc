//! A rough count of a stream's output, for as long as no usage has stated it. Hidden thinking is not in it.

/// Output is measured in ASCII characters, of which a token has about this many.
const CHARACTERS_PER_TOKEN: u64 = 4;

#[derive(Clone, Copy, Default)]
pub struct StreamedOutput {
    characters: u64,
}

impl StreamedOutput {
    /// Takes the data of a `content_block_delta` event.
    pub fn add(&mut self, data: &[u8]) {
        self.characters += delta_characters(data);
    }

    pub fn tokens(self) -> u64 {
        self.characters.div_ceil(CHARACTERS_PER_TOKEN)
    }
}

/// The length of a delta's generated text, in ASCII characters of the same cost. Deltas are most of a
/// stream, so they are scanned and not parsed. Signatures and citations have none of these keys.
fn delta_characters(data: &[u8]) -> u64 {
    const KEYS: [&[u8]; 4] = [b"\"text\"", b"\"thinking\"", b"\"partial_json\"", b"\"content\""];
    let colon = memchr::memchr_iter(b':', data).find(|&at| KEYS.iter().any(|key| data[..at].ends_with(key)));
    let mut text =
        colon.and_then(|at| data[at + 1..].trim_ascii_start().strip_prefix(b"\"")).unwrap_or_default();
    let mut characters = 0;
    loop {
        let (cost, rest) = match text {
            [] | [b'"', ..] => return characters,
            [b'\\', b'u', b'0', b'0'..=b'7', _, _, rest @ ..] | [0xC0..0xE0, rest @ ..] => (2, rest),
            [b'\\', b'u', _, _, _, _, rest @ ..] | [0xE0..=0xFF, rest @ ..] => (CHARACTERS_PER_TOKEN, rest),
            [0x80..0xC0, rest @ ..] => (0, rest),
            [b'\\', _, rest @ ..] | [_, rest @ ..] => (1, rest),
        };
        characters += cost;
        text = rest;
    }
}
