//! A made-up tokenizer with realistic totals.
//!
//! Text is cut into runs of like characters, and each run into pieces whose lengths depend on a hash of
//! what comes next. As with a real vocabulary, two words of one length can cost differently, so no estimate
//! that counts characters is ever exactly right.

use crate::hash;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Script {
    Latin,
    Digit,
    Space,
    Punctuation,
    /// Chinese, Japanese and Korean.
    EastAsian,
    OtherAlphabet,
    Symbol,
}

/// The tokens that the emulator charges for `text`.
pub fn count_tokens(text: &str) -> u64 {
    let mut tokens = 0;
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let script = Script::of(first);
        let (run, after) = rest.split_at(run_length(rest, script));
        // A single space is part of the piece that follows it.
        if run != " " || after.is_empty() {
            tokens += count_pieces(run, script);
        }
        rest = after;
    }
    tokens
}

fn run_length(text: &str, script: Script) -> usize {
    let starts_a_word = |before: char, next: char| before.is_ascii_lowercase() && next.is_ascii_uppercase();
    let mut pairs = text.chars().zip(text.char_indices().skip(1));
    let end = pairs.find(|&(before, (_, next))| Script::of(next) != script || starts_a_word(before, next));
    end.map_or(text.len(), |(_, (at, _))| at)
}

fn count_pieces(mut run: &str, script: Script) -> u64 {
    let lengths = script.piece_lengths();
    let mut tokens = 0;
    while !run.is_empty() {
        let roll = hash::of_text(split_after(run, 6).0);
        run = split_after(run, lengths[(roll % lengths.len() as u64) as usize]).1;
        tokens += if script == Script::Symbol { 2 } else { 1 };
    }
    tokens
}

fn split_after(text: &str, chars: usize) -> (&str, &str) {
    text.split_at(text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at))
}

impl Script {
    fn of(character: char) -> Self {
        match character {
            'a'..='z' | 'A'..='Z' => Self::Latin,
            '0'..='9' => Self::Digit,
            _ if character.is_whitespace() => Self::Space,
            '\0'..='\x7f' | '\u{2010}'..='\u{206f}' => Self::Punctuation,
            '\u{3000}'..='\u{d7af}' | '\u{ff00}'..='\u{ffef}' => Self::EastAsian,
            _ if character.is_alphanumeric() => Self::OtherAlphabet,
            _ => Self::Symbol,
        }
    }

    /// Equally likely lengths of a piece, in characters, tuned to the ratios in this file's tests.
    fn piece_lengths(self) -> &'static [usize] {
        match self {
            Self::Latin => &[3, 5, 6, 7, 8, 9, 10, 12],
            Self::Digit => &[1, 2, 3],
            Self::Space => &[3, 5, 8, 12],
            Self::Punctuation => &[1, 1, 2, 2, 3],
            Self::EastAsian => &[1, 1, 1, 1, 1, 2],
            Self::OtherAlphabet => &[1, 2, 3, 4],
            Self::Symbol => &[1],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROSE: &str = "The harbour was quiet when the ferry came in, and the few passengers who had made the \
        crossing stood together by the rail. Nobody had expected the weather to change so quickly. By evening \
        the council had decided that the market would move indoors, although several traders complained that \
        their customers would never find them there. It was, the chairman admitted, an imperfect arrangement.";
    const CODE: &str = r#"
def load_prices(path, currency="EUR"):
    prices = {}
    with open(path, encoding="utf-8") as handle:
        for row in csv.DictReader(handle):
            if row["currency"] != currency or not row.get("amount"):
                continue
            prices[row["id"]] = round(float(row["amount"]) * 100)
    return sorted(prices.items(), key=lambda item: item[1])[:25]
"#;
    const JAPANESE: &str = "港に船が着いたとき、あたりはとても静かでした。天気がこれほど早く変わるとは、誰も思っていません\
        でした。夕方になって、市場を屋内に移すことが決まりましたが、何人かの商人は不満を口にしました。";

    fn characters_per_token(text: &str) -> f64 {
        text.chars().count() as f64 / count_tokens(text) as f64
    }

    #[test]
    fn totals_are_realistic_for_prose_code_and_japanese() {
        let ratios = [PROSE, CODE, JAPANESE].map(characters_per_token);
        let [prose, code, japanese] = ratios;
        // Samples this short stray by a tenth or so from the 4.2 and 3 of whole files.
        assert!((3.7..4.7).contains(&prose), "{ratios:?}");
        assert!((2.6..3.4).contains(&code), "{ratios:?}");
        assert!((1.0..1.3).contains(&japanese), "{ratios:?}");
    }

    #[test]
    fn words_of_one_length_cost_differently() {
        let costs =
            ["together", "chairman", "expected", "crossing", "admitted", "although"].map(count_tokens);
        assert!(costs.iter().min() < costs.iter().max(), "{costs:?}");
    }
}
