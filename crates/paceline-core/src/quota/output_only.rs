//! The headers state a workspace's tightest limit as one on "tokens", even if it is on output alone. Charging input to
//! that would hold calls while it is full.

use super::{MOST_SCOPES, Reservation};
use crate::{Cause, Digest, Dimension, Reading, Refusal, recent::Recent};

/// Twice the headers' rounding.
const UNCERTAIN_TOKENS: f64 = 1_000.0;
/// A budget that lacks less than this share of a call's input was not charged for it.
const UNCHARGED: f64 = 0.75;

#[derive(Debug, Default)]
struct Belief {
    limit: u64,
    /// A refusal has shown that it counts input after all.
    is_disproved: bool,
}

/// By workspace.
#[derive(Debug)]
pub(super) struct OutputOnly(Recent<Belief>);

impl OutputOnly {
    pub fn new() -> Self {
        Self(Recent::new(MOST_SCOPES))
    }

    /// The readings with the limit on tokens in the place of the output's, if that is what it is.
    pub fn corrected(&self, workspace: Digest, readings: [Reading; 4]) -> Option<[Reading; 4]> {
        let [requests, input, _, tokens] = readings;
        let belief = self.0.get(workspace).filter(|belief| !belief.is_disproved)?;
        (tokens.limit == Some(belief.limit)).then_some([requests, input, tokens, Reading::default()])
    }

    pub fn on_accepted(&mut self, call: &Reservation, [_, input, _, tokens]: [Reading; 4]) {
        let Some(limit) = tokens.limit else { return };
        let drawn = |reading: Reading| Some(reading.limit?.saturating_sub(reading.remaining?) as f64);
        // The input budget shows whether these headers are new enough to include the call.
        let charged = drawn(input).map_or(0.0, |drawn| drawn.min(call.cost.input));
        let is_uncharged = drawn(tokens).is_some_and(|drawn| drawn + UNCERTAIN_TOKENS < UNCHARGED * charged);
        let workspace = call.sender.workspace;
        if is_uncharged && self.0.get(workspace).is_none_or(|belief| belief.limit != limit) {
            *self.0.entry(workspace) = Belief { limit, is_disproved: false };
        }
    }

    pub fn on_refusal(&mut self, workspace: Digest, refusal: &Refusal) {
        if let Some(belief) = self.0.get_mut(workspace) {
            belief.is_disproved |=
                refusal.cause == Cause::Workspace && refusal.dimension != Some(Dimension::OutputTokens);
        }
    }
}
