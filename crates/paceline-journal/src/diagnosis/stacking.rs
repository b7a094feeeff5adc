//! Layers of retries. A retry count above zero is one layer at work; two show when a call that one
//! of them has given up on comes straight back.

use std::collections::HashMap;

use paceline_core::{Digest, Fate, Record};

const MOST_CALLS: usize = 50_000;
/// A repeat this soon after a failure is a program's retry, not a person's.
const RETRY_WITHIN_MS: u64 = 120_000;
/// The SDKs' default.
pub(super) const SDK_RETRIES: u32 = 2;

#[derive(Clone, Copy, Debug)]
struct Last {
    /// Whether it failed after our retries, and after its SDK's.
    failed_after: [bool; 2],
    ended_ms: u64,
}

#[derive(Debug, Default)]
pub(super) struct Stacking {
    last: HashMap<Digest, Last>,
    /// Calls that came back on top of our retries, and of the SDK's.
    returns: [u64; 2],
    /// Calls that repeat another that had not been given up on.
    identical_calls: u64,
}

impl Stacking {
    pub fn add(&mut self, Record { attempt, ended_ms, .. }: &Record) {
        if self.last.len() >= MOST_CALLS {
            self.last.clear();
        }
        let has_failed = matches!(attempt.fate, Fate::Failed(_));
        let failed_after =
            [attempt.number > 1, attempt.sdk_retries >= SDK_RETRIES].map(|retried| retried && has_failed);
        let last = self.last.insert(attempt.fingerprint, Last { failed_after, ended_ms: *ended_ms });
        let Some(last) = last.filter(|_| attempt.number == 1) else { return };
        // Times are cut to milliseconds, so a prompt return can seem to come before the failure.
        let arrived_ms =
            (ended_ms + 2).saturating_sub((attempt.queued + attempt.duration).as_millis() as u64);
        let is_soon = (last.ended_ms..last.ended_ms + RETRY_WITHIN_MS).contains(&arrived_ms);
        let is_new = attempt.sdk_retries == 0;
        let came_back = last.failed_after.map(|had_failed| had_failed && is_soon && is_new);
        self.returns = std::array::from_fn(|layer| self.returns[layer] + u64::from(came_back[layer]));
        self.identical_calls += u64::from(is_new && came_back == [false; 2]);
    }

    /// On top of our retries, and of the SDK's. Among identical calls a return proves nothing.
    pub fn returns(&self) -> [u64; 2] {
        self.returns.map(|returns| if 4 * self.identical_calls > returns { 0 } else { returns })
    }
}
