//! The heads of lines that have to wait, and whose calls each holds up.

use foldhash::HashMap;

use super::FlowKey;
use crate::{CallId, Digest, Priority, Time, estimate::Estimate, quota::Wait};

/// The first call of a line that has to wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub id: CallId,
    pub flow: FlowKey,
    pub estimate: Estimate,
    pub wait: Wait,
    pub since: Time,
    pub scope: Scope,
}

/// Whose calls a wait holds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Pool,
    Workspace,
    Key,
    Tenant,
}

/// Those found in one look at the line.
#[derive(Default)]
pub(super) struct BlockedHeads {
    pub in_order: Vec<Blocked>,
    /// The highest class that waits in each scope. It holds up its own class and the lower ones.
    highest: HashMap<(Scope, Digest), Priority>,
}

impl BlockedHeads {
    pub fn add(&mut self, blocked: Blocked) {
        let priority = blocked.flow.sender.priority;
        let highest = self.highest.entry(owner(blocked.scope, &blocked.flow)).or_insert(priority);
        *highest = priority.min(*highest);
        self.in_order.push(blocked);
    }

    pub fn hold_up(&self, flow: &FlowKey) -> bool {
        [Scope::Workspace, Scope::Key, Scope::Tenant].into_iter().any(|scope| {
            self.highest.get(&owner(scope, flow)).is_some_and(|&highest| highest <= flow.sender.priority)
        })
    }
}

pub(super) fn owner(scope: Scope, flow: &FlowKey) -> (Scope, Digest) {
    let owner = match scope {
        Scope::Pool => Digest::default(),
        Scope::Workspace => flow.sender.workspace,
        Scope::Key => flow.sender.key,
        Scope::Tenant => flow.account,
    };
    (scope, owner)
}
