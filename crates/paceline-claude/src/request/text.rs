//! Counts what a tokenizer splits text by: words, numbers, punctuation, layout and script.

use super::{Feature, Tally};

/// Few enough bytes for each count to fit a `u8`, which lets the compiler use whole vector registers.
const SPAN: usize = 224;
/// How many earlier bytes decide what a byte counts as.
const CONTEXT: usize = 3;

const ASCII_FEATURES: [Feature; 10] = {
    use Feature::*;
    [Word, Letter, InnerCapital, Number, Digit, SymbolRun, Symbol, LineBreak, Indent, Repeat]
};

#[multiversion::multiversion(targets("x86_64+avx2"))]
pub(super) fn count(text: &str, tally: &mut Tally) {
    let text = text.as_bytes();
    // Its first bytes differ, so that the start of a text does not look like a run.
    let mut window = [0; CONTEXT + SPAN];
    window[0] = 1;
    for (index, span) in text.chunks(SPAN).enumerate() {
        window[CONTEXT..][..span.len()].copy_from_slice(span);
        // Bytes beyond ASCII count as nothing here, so they can pad the span to whole registers.
        let padded = CONTEXT + span.len().next_multiple_of(32);
        window[CONTEXT + span.len()..padded].fill(0x80);
        for (feature, count) in ASCII_FEATURES.into_iter().zip(count_ascii(&window[..padded])) {
            tally.add(feature, count.into());
        }
        window.copy_within(SPAN.., 0);
        if !span.is_ascii() {
            for at in (index * SPAN..).take(span.len()).filter(|&at| text[at] >= 0xC0) {
                tally.add(wide_character(text, at), 1);
            }
        }
    }
}

/// Counts [`ASCII_FEATURES`] after the context. It has no branches, for the sake of vector code.
#[inline(always)]
fn count_ascii(window: &[u8]) -> [u8; ASCII_FEATURES.len()] {
    let is_letter = |byte: u8| (byte | 0x20).wrapping_sub(b'a') < 26;
    let is_digit = |byte: u8| byte.wrapping_sub(b'0') < 10;
    let is_symbol = |byte: u8| (byte.wrapping_sub(b'!') < 94) & !is_letter(byte) & !is_digit(byte);
    let is_blank = |byte: u8| (byte == b' ') | (byte == b'\t');
    let mut counts = [0u8; ASCII_FEATURES.len()];
    for bytes in window.windows(CONTEXT + 1) {
        let (third, second, previous, byte) = (bytes[0], bytes[1], bytes[2], bytes[3]);
        // Digits are grouped in threes at most, so a run of one is not cheap.
        let repeats =
            (byte == previous) & (byte == second) & (byte == third) & (byte < 0x80) & !is_digit(byte);
        let (letter, symbol) = (is_letter(byte) & !repeats, is_symbol(byte) & !repeats);
        let found = [
            letter & !is_letter(previous),
            letter,
            letter & (byte < b'a') & is_letter(previous),
            is_digit(byte) & !is_digit(previous),
            is_digit(byte),
            symbol & !is_symbol(previous),
            symbol,
            (byte == b'\n') & (previous != b'\n'),
            is_blank(byte) & ((previous == b'\n') | (is_blank(previous) & (second > b' '))),
            repeats,
        ];
        counts = std::array::from_fn(|index| counts[index].wrapping_add(found[index].into()));
    }
    counts
}

/// What the multi-byte character at `at` counts as.
fn wide_character(text: &[u8], at: usize) -> Feature {
    let (before, rest) = text.split_at(at);
    match *rest {
        [0xD0..0xD4, ..] => Feature::Cyrillic,
        [..0xE0, ..] => Feature::TwoBytes,
        // Rules and progress bars. Tokenizers merge runs of these, but not of letters or emoji.
        [0xE2, second, third, ..] if before.ends_with(&[0xE2, second, third, 0xE2, second, third]) => {
            Feature::Repeat
        }
        [..0xF0, ..] => Feature::ThreeBytes,
        _ => Feature::FourBytes,
    }
}
