//! What has held a pool's line up, and for how long, so that each call's wait is put down to the limit that
//! caused most of it.

use std::time::Duration;

use foldhash::HashMap;

use super::{Blocked, Scope};
use crate::{Cause, Digest, Reason, Time, quota::Wait};

const CAUSES: [Cause; 10] = [
    Cause::Requests,
    Cause::InputTokens,
    Cause::OutputTokens,
    Cause::Workspace,
    Cause::Ramp,
    Cause::Concurrency,
    Cause::Unknown,
    Cause::Overloaded,
    Cause::ServerError,
    Cause::Unreachable,
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub cause: Cause,
    /// The limit is the operator's own.
    pub is_setting: bool,
}

impl Binding {
    pub fn of(wait: Wait) -> Option<Self> {
        Some(Self {
            cause: wait.cause?,
            is_setting: matches!(wait.reason, Reason::Ceiling | Reason::TenantCeiling),
        })
    }
}

/// For each cause: by the API's limit, and by the operator's.
pub(super) type Totals = [[Duration; 2]; CAUSES.len()];

#[derive(Debug, Default)]
pub(super) struct WaitCauses {
    pub shared: Holds,
    /// For each tenant in line that its own ceiling has held, since that holds nobody else.
    of_tenants: HashMap<Digest, Holds>,
}

impl WaitCauses {
    pub fn of(&self, account: Digest) -> &Holds {
        self.of_tenants.get(&account).unwrap_or(&self.shared)
    }

    pub fn update(&mut self, now: Time, blocked: &[Blocked], is_in_line: impl Fn(Digest) -> bool) {
        let shared = blocked.iter().rfind(|held| held.scope != Scope::Tenant);
        let shared = shared.and_then(|held| Binding::of(held.wait));
        self.shared.set(now, shared);
        self.of_tenants.retain(|&account, _| is_in_line(account));
        self.of_tenants.values_mut().for_each(|holds| holds.set(now, shared));
        for held in blocked.iter().filter(|held| held.scope == Scope::Tenant) {
            let holds = self.of_tenants.entry(held.flow.account).or_insert_with(|| self.shared.clone());
            holds.set(now, Binding::of(held.wait));
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Holds {
    totals: Totals,
    since: Option<Time>,
    /// What holds the line or, if nothing does, what last did.
    pub last: Option<Binding>,
}

impl Holds {
    pub fn totals(&self, now: Time) -> Totals {
        let mut totals = self.totals;
        if let Some((binding, since)) = self.last.zip(self.since)
            && let Some(index) = CAUSES.iter().position(|&cause| cause == binding.cause)
        {
            totals[index][usize::from(binding.is_setting)] += now.since(since);
        }
        totals
    }

    fn set(&mut self, now: Time, binding: Option<Binding>) {
        if self.since.is_some() {
            self.totals = self.totals(now);
        }
        self.since = binding.map(|_| now);
        self.last = binding.or(self.last);
    }

    /// What held the line longest since the totals were `then`, if for more than `least`.
    pub fn longest(&self, now: Time, then: &Totals, least: Duration) -> Option<Binding> {
        let totals = self.totals(now);
        let held = (0..CAUSES.len()).flat_map(|index| [(index, 0), (index, 1)]).map(|(index, setting)| {
            let binding = Binding { cause: CAUSES[index], is_setting: setting == 1 };
            (totals[index][setting].saturating_sub(then[index][setting]), binding)
        });
        held.filter(|&(time, _)| time > least).max_by_key(|&(time, _)| time).map(|(_, binding)| binding)
    }
}
