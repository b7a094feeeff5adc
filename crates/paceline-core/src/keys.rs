//! Whose budgets each key spends, as replies have shown.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Caller, Digest, Head, Policy, Tenant, TenantLimits,
    quota::Sender,
    recent::Recent,
    schedule::{FlowKey, Standing},
};

const KEYS_KEPT: usize = 100_000;
/// Of keys and of pools, from one run to the next.
pub(crate) const REMEMBERED: usize = 1_000;
/// Shared by all keys whose organization no reply has named, so that a ceiling holds for them together.
const UNNAMED: Digest = Digest(0);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub organization: Digest,
    pub workspace: Digest,
    pub subscription: bool,
}

/// What is worth keeping from one run to the next, as a first guess. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub(crate) keys: Vec<(Digest, Identity)>,
    /// Organization, pool name, and requests, input and output per minute.
    pub(crate) pools: Vec<(Digest, Arc<str>, [Option<u64>; 3])>,
}

/// A key that names different workspaces is a different credential in each.
pub(crate) fn credential(caller: &Caller) -> Digest {
    Digest(caller.key.0 ^ caller.workspace.map_or(0, |workspace| workspace.0.rotate_left(32)))
}

#[derive(Debug)]
pub(crate) struct Keys {
    known: Recent<Identity>,
    /// That of the last renewed token to be named. A new token most likely replaces that one.
    organization_of_tokens: Digest,
}

impl Default for Keys {
    fn default() -> Self {
        Self { known: Recent::new(KEYS_KEPT), organization_of_tokens: UNNAMED }
    }
}

impl Keys {
    pub fn is_known(&self, caller: &Caller) -> bool {
        self.known.get(credential(caller)).is_some()
    }

    pub fn identity(&self, caller: &Caller) -> Identity {
        let key = credential(caller);
        let organization = if caller.has_renewed_token { self.organization_of_tokens } else { UNNAMED };
        let unknown =
            Identity { organization, workspace: caller.workspace.unwrap_or(key), subscription: false };
        self.known.get(key).copied().unwrap_or(unknown)
    }

    /// Notes where a reply has placed the caller.
    pub fn learn(&mut self, caller: &Caller, identity: Identity) {
        self.set(credential(caller), identity);
        if caller.has_renewed_token && !identity.subscription {
            self.organization_of_tokens = self.identity(caller).organization;
        }
    }

    /// A subscription has no per-minute budgets, and must not spend those of others.
    pub fn organization(&self, caller: &Caller) -> Digest {
        match self.identity(caller) {
            Identity { organization: UNNAMED, subscription: true, .. } => credential(caller),
            identity => identity.organization,
        }
    }

    pub fn as_named_by(&self, caller: &Caller, head: &Head) -> Identity {
        let old = self.identity(caller);
        let states_budgets = head.readings.iter().any(|reading| reading.remaining.is_some());
        Identity {
            organization: head.organization.unwrap_or(if head.subscription {
                UNNAMED
            } else {
                old.organization
            }),
            workspace: head.workspace.unwrap_or(old.workspace),
            subscription: !states_budgets && (old.subscription || head.subscription),
        }
    }

    /// An organization that is the key itself is one that no reply had named.
    pub fn set(&mut self, key: Digest, identity: Identity) {
        let organization = if identity.organization == key { UNNAMED } else { identity.organization };
        *self.known.entry(key) = Identity { organization, ..identity };
    }

    pub fn mark_used(&mut self, caller: &Caller) {
        self.known.get_mut(credential(caller));
    }

    pub fn most_recent(&self) -> Vec<(Digest, Identity)> {
        let mut keys: Vec<_> =
            self.known.iter().take(REMEMBERED).map(|(&key, &identity)| (key, identity)).collect();
        keys.sort_by_key(|&(key, _)| key);
        keys
    }

    /// With its id.
    pub fn tenant<'a>(&self, caller: &Caller, policy: &'a Policy) -> Option<(Digest, &'a Tenant)> {
        let member = |digest| policy.members.get(&digest).copied();
        let id = caller
            .account
            .or_else(|| member(caller.key).or_else(|| member(self.identity(caller).workspace)))?;
        Some((id, policy.tenants.get(&id)?))
    }

    pub fn standing(&self, caller: &Caller, policy: &Policy) -> Standing {
        let Identity { workspace, subscription, .. } = self.identity(caller);
        let (id, tenant) = self.tenant(caller, policy).unzip();
        let highest_priority = tenant.map_or(policy.highest_priority, |tenant| tenant.highest_priority);
        let sender =
            Sender { priority: highest_priority.max(caller.priority), key: credential(caller), workspace };
        let has_limits = tenant.is_some_and(|tenant| tenant.limits != TenantLimits::default());
        Standing {
            flow: FlowKey {
                sender,
                account: id.or(caller.account).unwrap_or(caller.key),
                tenant: caller.tenant,
            },
            weight: tenant.map_or(1.0, |tenant| tenant.weight),
            passes_through: policy.observe || ((subscription || caller.never_waits) && !has_limits),
            is_subscription: subscription,
        }
    }
}
