//! Counts what a tokenizer splits text by: words, numbers, punctuation, layout and script.

use super::{Feature, Tally};

/// The bytes that are counted side by side, in one vector register.
const LANES: usize = 32;
/// Few enough rounds for each lane's count to fit a `u8`.
const SPAN: usize = 255 * LANES;
/// How many earlier bytes decide what a byte counts as.
const CONTEXT: usize = 3;

const ASCII_FEATURES: [Feature; 10] = {
    use Feature::*;
    [Word, Letter, InnerCapital, Number, Digit, SymbolRun, Symbol, LineBreak, Indent, Repeat]
};

/// For each of [`ASCII_FEATURES`], a count in each lane.
type Counts = [[u8; LANES]; ASCII_FEATURES.len()];

#[multiversion::multiversion(targets("x86_64+avx2"))]
pub(super) fn count(text: &str, tally: &mut Tally) {
    let text = text.as_bytes();
    for start in (0..text.len()).step_by(SPAN) {
        let mut counts = Counts::default();
        let end = text.len().min(start + SPAN);
        for at in (start..end).step_by(LANES) {
            let edge;
            let window = match text.get(at.wrapping_sub(CONTEXT)..).and_then(<[u8]>::first_chunk) {
                Some(window) => window,
                None => {
                    edge = padded(text, at);
                    &edge
                }
            };
            count_ascii(window, &mut counts);
        }
        for (feature, lanes) in ASCII_FEATURES.into_iter().zip(counts) {
            tally.add(feature, lanes.into_iter().map(u32::from).sum());
        }
        if !text[start..end].is_ascii() {
            for at in (start..end).filter(|&at| text[at] >= 0xC0) {
                tally.add(wide_character(text, at), 1);
            }
        }
    }
}

/// A window that reaches past an end of the text. The bytes before the start differ, so that they do not
/// look like a run, and those after the end are beyond ASCII, so that they count as nothing.
fn padded(text: &[u8], at: usize) -> [u8; CONTEXT + LANES] {
    let mut window = [0x80; CONTEXT + LANES];
    window[..CONTEXT].copy_from_slice(if at == 0 { &[1, 0, 0] } else { &text[at - CONTEXT..at] });
    let bytes = &text[at..text.len().min(at + LANES)];
    window[CONTEXT..][..bytes.len()].copy_from_slice(bytes);
    window
}

/// Counts the bytes after the context. It has no branches, for the sake of vector code.
#[inline(always)]
fn count_ascii(window: &[u8; CONTEXT + LANES], counts: &mut Counts) {
    let is_letter = |byte: u8| (byte | 0x20).wrapping_sub(b'a') < 26;
    let is_digit = |byte: u8| byte.wrapping_sub(b'0') < 10;
    let is_symbol = |byte: u8| (byte.wrapping_sub(b'!') < 94) & !is_letter(byte) & !is_digit(byte);
    let is_blank = |byte: u8| (byte == b' ') | (byte == b'\t');
    for lane in 0..LANES {
        let third = window[lane];
        let second = window[lane + 1];
        let previous = window[lane + 2];
        let byte = window[lane + 3];
        // Digits are grouped in threes at most, so a run of one is not cheap.
        let repeats =
            (byte == previous) & (byte == second) & (byte == third) & (byte < 0x80) & !is_digit(byte);
        let letter = is_letter(byte) & !repeats;
        let symbol = is_symbol(byte) & !repeats;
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
        for (lanes, found) in counts.iter_mut().zip(found) {
            lanes[lane] = lanes[lane].wrapping_add(found.into());
        }
    }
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
