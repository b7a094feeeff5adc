//! Which calls predict each other's output and hidden input.

use crate::{Digest, Request, recent::Recent};

const REMEMBERED: usize = 4_096;
/// The weight of each call in the recent share of new kinds.
const WEIGHT: f64 = 0.05;
/// Above this share, which takes seven new kinds in a row, a new one is unlikely to teach us much in time.
const MOSTLY_NEW: f64 = 0.3;

#[derive(Debug)]
pub(crate) struct Likeness {
    seen_kinds: Recent<bool>,
    /// For each shared kind.
    new_shares: Recent<f64>,
}

impl Likeness {
    pub fn new() -> Self {
        Self { seen_kinds: Recent::new(REMEMBERED), new_shares: Recent::new(REMEMBERED) }
    }

    /// Where a system prompt starts with a name or an id, each call is of a new kind. Those count as one kind, or
    /// nothing would ever be learned of them.
    pub fn kind_of(&mut self, request: &Request, callers: Digest) -> Digest {
        // Other callers' calls are not like calls, whatever they look like.
        let own = request.kind.with(callers.0);
        let model = request.model.name.bytes().fold(callers, |digest, byte| digest.with(byte.into()));
        let doublings = request.max_tokens.and_then(u64::checked_ilog2).unwrap_or(0);
        let shared = model.with(request.prompt.hidden_tokens.to_bits()).with(doublings.into());
        let is_new = !std::mem::replace(self.seen_kinds.entry(own), true);
        let new_share = self.new_shares.entry(shared);
        *new_share += WEIGHT * (f64::from(is_new) - *new_share);
        if is_new && *new_share > MOSTLY_NEW { shared } else { own }
    }
}
