//! What has held a pool's line up, and for how long, so that each call's wait is put down to the
//! limit that caused most of it.

use crate::{Cause, Time};

const CAUSES: [Cause; 7] = [
    Cause::Requests,
    Cause::InputTokens,
    Cause::OutputTokens,
    Cause::Workspace,
    Cause::Ramp,
    Cause::Concurrency,
    Cause::Unknown,
];

/// A limit, and whether it is the operator's own setting.
pub(super) type Binding = (Cause, bool);

/// Seconds, for each cause and then for each as a setting.
pub(super) type Totals = [f64; 2 * CAUSES.len()];

#[derive(Debug, Default)]
pub(super) struct Holdups {
    totals: Totals,
    since: Option<Time>,
    /// What holds the line or, if nothing does, what last did.
    pub last: Option<Binding>,
}

impl Holdups {
    pub fn totals(&self, now: Time) -> Totals {
        let mut totals = self.totals;
        let index = self.last.and_then(|(cause, is_setting)| {
            Some(CAUSES.iter().position(|&known| known == cause)? + CAUSES.len() * usize::from(is_setting))
        });
        if let Some((index, since)) = index.zip(self.since) {
            totals[index] += now.since(since);
        }
        totals
    }

    pub fn set(&mut self, now: Time, binding: Option<Binding>) {
        self.totals = self.totals(now);
        (self.since, self.last) = (binding.map(|_| now), binding.or(self.last));
    }

    /// What held the line longest since the totals were `then`, if for long enough to be the reason.
    pub fn longest(&self, now: Time, then: &Totals, least_seconds: f64) -> Option<Binding> {
        let seconds = self.totals(now).into_iter().zip(then).map(|(now, then)| now - then).enumerate();
        let (index, _) = seconds
            .filter(|&(_, seconds)| seconds > least_seconds.max(1e-6))
            .max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((CAUSES[index % CAUSES.len()], index >= CAUSES.len()))
    }
}
