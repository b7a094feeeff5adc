//! What an error message says. The vendor declares its wording unstable, so this matches short phrases and
//! takes each figure's meaning from the words before it.

use paceline_core::{Cause, Dimension, RampFigures};

/// Real messages have under 700 characters.
const LONGEST_MESSAGE: usize = 2000;

const CAUSES: [(Cause, &[&str]); 5] = [
    (Cause::Ramp, &["usage increase rate", "acceleration limit", "ramp limit", "next minute boundary"]),
    (Cause::Concurrency, &["concurrent requests", "concurrent connections"]),
    (Cause::Subscription, &["your account's rate limit", "you've hit your limit"]),
    // No header describes these, so a budget that happens to be low must not take the blame.
    (Cause::Unknown, &["per hour", "per day", "daily rate limit", "schema compilation"]),
    (
        Cause::Workspace,
        &["your workspace", "this workspace", "the workspace", "workspace's", "workspace rate limit"],
    ),
];

const DIMENSIONS: [(&str, Dimension); 6] = [
    ("requests per minute", Dimension::Requests),
    ("input tokens per minute", Dimension::InputTokens),
    ("output tokens per minute", Dimension::OutputTokens),
    ("tokens per minute", Dimension::Tokens),
    ("number of requests has exceeded your per-minute", Dimension::Requests),
    ("number of request tokens has exceeded your per-minute", Dimension::Tokens),
];

#[derive(Clone, Copy, PartialEq)]
enum Figure {
    RateLimit,
    Allowance,
    NextAllowance,
    Step,
}

const LEAD_INS: [(&str, Figure); 12] = [
    ("rate limit", Figure::RateLimit),
    ("current", Figure::Allowance),
    ("allow", Figure::Allowance),
    ("ramp limit", Figure::Allowance),
    ("acceleration limit", Figure::Allowance),
    ("increase to", Figure::NextAllowance),
    ("increases to", Figure::NextAllowance),
    ("rise to", Figure::NextAllowance),
    ("rises to", Figure::NextAllowance),
    ("step", Figure::Step),
    (" by ", Figure::Step),
    (" add", Figure::Step),
];

const SPEND_CAPS: [&str; 6] = [
    "api usage limits",
    "spend limit",
    "spending limit",
    "credit balance is too low",
    "budget has been exceeded",
    "exceededbudget",
];

pub(super) struct Wording {
    /// In lower case, with straight apostrophes, and with spaces in the names of Vertex's quotas.
    text: String,
    pub is_spend_cap: bool,
}

impl Wording {
    pub fn new(message: &str) -> Self {
        let text = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_lowercase().replace('’', "'");
        // An error about a tool named `set_spend_limit` is none.
        let is_spend_cap = SPEND_CAPS.iter().any(|phrase| text.contains(phrase));
        Self { text: text.replace('_', " "), is_spend_cap }
    }

    pub fn is_not_entitled(&self) -> bool {
        self.has_any(&["required for long context", "extra usage is required", "usage credits are required"])
            || self.limit() == Some(0)
    }

    pub fn is_fast_mode(&self) -> bool {
        self.has_any(&["fast mode"])
    }

    /// The edge's words for a connection that broke after it had passed the request on.
    pub fn is_broken_connection(&self) -> bool {
        self.has_any(&["reset reason: connection termination", "reset reason: remote reset"])
    }

    /// The cause of a 429 that is not the organization's per-minute budget.
    pub fn cause(&self) -> Option<Cause> {
        CAUSES.iter().find(|(_, phrases)| self.has_any(phrases)).map(|&(cause, _)| cause)
    }

    pub fn dimension(&self) -> Option<Dimension> {
        self.first_of(&DIMENSIONS)
    }

    /// Only input and output ramp.
    pub fn ramp_dimension(&self) -> Option<Dimension> {
        self.first_of(&[("input", Dimension::InputTokens), ("output", Dimension::OutputTokens)])
    }

    /// The per-minute rate limit.
    pub fn limit(&self) -> Option<u64> {
        self.dimension().and_then(|_| self.figure(Figure::RateLimit))
    }

    pub fn ramp(&self) -> RampFigures {
        let allowance = self.figure(Figure::Allowance);
        let rise = || self.figure(Figure::NextAllowance)?.checked_sub(allowance?);
        RampFigures {
            allowance: allowance.filter(|&allowance| allowance > 0),
            step: self.figure(Figure::Step).or_else(rise).filter(|&step| step > 0),
            by_clock_minute: self.has_any(&["minute boundary"]),
        }
    }

    fn has_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.text.contains(phrase))
    }

    fn first_of(&self, phrases: &[(&str, Dimension)]) -> Option<Dimension> {
        let found =
            phrases.iter().filter_map(|&(phrase, dimension)| Some((self.text.find(phrase)?, dimension)));
        found.min_by_key(|&(at, _)| at).map(|(_, dimension)| dimension)
    }

    /// The first number whose nearest lead-in announces `wanted`.
    fn figure(&self, wanted: Figure) -> Option<u64> {
        let mut lead_start = 0;
        let mut word_start = 0;
        for word in self.text.split_inclusive(' ') {
            let lead = &self.text[lead_start..word_start];
            word_start += word.len();
            let digits = word.trim_matches([' ', '(', ')', '.', ';', ':']).replace(',', "");
            let Ok(number) = digits.parse::<u32>() else { continue };
            lead_start = word_start - usize::from(word.ends_with(' '));
            let lead_ins =
                LEAD_INS.iter().filter_map(|&(phrase, figure)| Some((lead.rfind(phrase)?, figure)));
            if lead_ins.max_by_key(|&(at, _)| at).is_some_and(|(_, figure)| figure == wanted) {
                return Some(number.into());
            }
        }
        None
    }
}
