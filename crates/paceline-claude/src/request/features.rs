//! What the estimator counts. An estimate is the sum of these counts, each times its weight.

use std::ops::{AddAssign, Index};

use paceline_core::{Content, Size};

use super::WEIGHTS;
use crate::models::Profile;

macro_rules! features {
    ($($(#[$doc:meta])* $feature:ident: $content:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Feature {
            $($(#[$doc])* $feature,)+
        }

        impl Feature {
            pub const COUNT: usize = [$(Self::$feature),+].len();
            pub const ALL: [Self; Self::COUNT] = [$(Self::$feature),+];
            const CONTENT: [Content; Self::COUNT] = [$(Content::$content),+];
        }
    };
}

features! {
    /// A run of ASCII letters.
    Word: Letters,
    Letter: Letters,
    /// A capital that follows a letter, as in identifiers, acronyms and random strings.
    InnerCapital: Letters,
    /// A run of digits.
    Number: Digits,
    Digit: Digits,
    /// A run of punctuation.
    SymbolRun: Symbols,
    Symbol: Symbols,
    /// A run of line breaks.
    LineBreak: Symbols,
    /// Indentation, or a gap of several blanks.
    Indent: Symbols,
    /// A character that continues a run of itself.
    Repeat: Symbols,
    Cyrillic: Alphabets,
    /// Any other character of two bytes.
    TwoBytes: Alphabets,
    ThreeBytes: Ideographs,
    FourBytes: Ideographs,
    Request: Framing,
    /// A change of speaker.
    Turn: Framing,
    /// A member or item of JSON that the model sees: its quotes and separators.
    JsonValue: Symbols,
    ToolUse: Framing,
    /// An argument of a tool call.
    Argument: Framing,
    ToolResult: Framing,
    /// Thinking with a fixed budget is switched on.
    ThinkingBudget: Framing,
    ThinkingBlock: Framing,
    /// A byte of thinking that is only in its signature. If the API does not count those, that spoils no text's weight.
    SealedThinking: Framing,
    /// A document or search result.
    Document: Framing,
    /// The instructions that come with citations.
    Citations: Framing,
    /// The instructions around a compaction's summary.
    Summary: Framing,
    /// A web search result, whose text is encrypted.
    SealedResult: Media,
    /// A tool that the caller defines.
    Tool: Tools,
    /// The instructions that come with an output schema.
    OutputSchema: Tools,
    /// A token of a preamble or built-in tool, whose size is listed.
    ListedToken: Tools,
    /// A 28-pixel square of an image.
    ImagePatch: Media,
    PdfPage: Media,
}

/// How often each [`Feature`] occurs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally([u64; Feature::COUNT]);

impl Tally {
    pub(super) fn add(&mut self, feature: Feature, count: u32) {
        self.0[feature as usize] += u64::from(count);
    }

    /// Adds the tokens of these counts to `size`: all as `content` if given, or else each as its own.
    pub(super) fn weigh(&self, profile: &Profile, content: Option<Content>, size: &mut Size) {
        let column = column(profile);
        for ((&count, weights), own) in self.0.iter().zip(WEIGHTS).zip(Feature::CONTENT) {
            if count > 0 {
                size.add(content.unwrap_or(own), count as f32 * weights[column]);
            }
        }
    }
}

impl Index<Feature> for Tally {
    type Output = u64;

    fn index(&self, feature: Feature) -> &u64 {
        &self.0[feature as usize]
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }
}

/// The column of [`WEIGHTS`] for a model's tokenizer.
pub(super) fn column(profile: &Profile) -> usize {
    usize::from(profile.tokenizer > 1)
}
