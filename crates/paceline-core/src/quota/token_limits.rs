//! The headers state a workspace's tightest limit as one on "tokens", whether it counts input, output or both. Charging
//! it for too much would hold calls while it is full, and for too little costs a refusal, which says what it counts.

use std::time::Duration;

use super::{MOST_SCOPES, Reservation, bucket::Bucket};
use crate::{Cause, Digest, Dimension, Head, Reading, Refusal, Time, recent::Recent};

/// Twice the headers' rounding.
const UNCERTAIN_TOKENS: f64 = 1_000.0;
/// A budget that lacks less than this share of a call's input was not charged for it.
const UNCHARGED: f64 = 0.75;
/// A bucket does not let input run this many limits ahead of its refill. A window may, and then draws one refusal.
const IMPOSSIBLE_DEBT: f64 = 0.5;
/// The evidence rests on estimates, so a guess that it does not bear out again ends.
const GUESS_LASTS: Duration = Duration::from_secs(120);
/// A refusal may say "tokens" loosely, and too strict a reading draws no other to correct it.
const NAME_LASTS: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
struct Known {
    /// By a refusal, and when.
    named: Option<(Dimension, Time)>,
    /// When headers last suggested that it is on output alone.
    guessed: Option<Time>,
    /// What would be left of it if it counted input.
    by_input: Option<Bucket>,
}

/// By workspace and figure.
#[derive(Debug)]
pub(super) struct TokenLimits(Recent<Known>);

impl TokenLimits {
    pub fn new() -> Self {
        Self(Recent::new(MOST_SCOPES))
    }

    /// What the limit on tokens in these headers is taken to count.
    pub fn counted(&self, workspace: Digest, head: &Head) -> Dimension {
        let known = key(workspace, head).and_then(|key| self.0.get(key));
        let counted =
            known.and_then(|known| known.named.or(known.guessed.map(|at| (Dimension::OutputTokens, at))));
        counted.map_or(Dimension::InputTokens, |(dimension, _)| dimension)
    }

    pub fn on_accepted(&mut self, call: &Reservation, head: &Head) {
        let Some(key) = key(call.sender.workspace, head) else { return };
        let [_, input, _, tokens] = head.readings;
        let drawn = |reading: Reading| Some(reading.limit?.saturating_sub(reading.remaining?) as f64);
        // The input budget shows whether these headers are new enough to include the call.
        let charged = drawn(input).map_or(0.0, |drawn| drawn.min(call.cost.input));
        let Some((drawn, limit)) = drawn(tokens).zip(tokens.limit.map(|limit| limit as f64)) else { return };
        let charged = charged.min(limit);
        let known = self.0.entry(key);
        known.named.take_if(|(_, at)| call.stamp.at.since(*at) > NAME_LASTS);
        known.guessed.take_if(|at| call.stamp.at.since(*at) > GUESS_LASTS);
        let by_input = known.by_input.get_or_insert_with(|| Bucket::per_minute(call.stamp.at, limit));
        by_input.take(call.stamp.at, charged);
        let is_too_full =
            by_input.level(call.stamp.at) < -IMPOSSIBLE_DEBT * limit && drawn + UNCERTAIN_TOKENS < limit;
        if is_too_full || drawn + UNCERTAIN_TOKENS < UNCHARGED * charged {
            known.guessed = known.guessed.max(Some(call.stamp.at));
        }
    }

    pub fn on_refusal(&mut self, now: Time, workspace: Digest, head: &Head, refusal: &Refusal) {
        let is_about_it = refusal.cause == Cause::Workspace
            && refusal.dimension != Some(Dimension::Requests)
            && refusal
                .limit
                .is_none_or(|limit| head.readings[Dimension::Tokens as usize].limit == Some(limit));
        if let Some(key) = key(workspace, head).filter(|_| is_about_it) {
            let known = self.0.entry(key);
            known.named = refusal.dimension.map(|dimension| (dimension, now)).or(known.named);
        }
    }
}

fn key(workspace: Digest, head: &Head) -> Option<Digest> {
    Some(workspace.with(head.readings[Dimension::Tokens as usize].limit?))
}

/// The budget in the headers that would show the limit which refused.
pub(super) fn stated_as(cause: Cause, refused: Dimension) -> Dimension {
    if cause == Cause::Workspace && refused != Dimension::Requests { Dimension::Tokens } else { refused }
}
