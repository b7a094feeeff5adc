use std::collections::VecDeque;

use crate::{
    Action, Digest, Policy, Time,
    quota::{Slots, Tenants},
};

/// What all pools share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub policy: Policy,
    pub tenants: Tenants,
    pub random: fastrand::Rng,
    pub actions: VecDeque<Action>,
    /// Numbers the calls, and so their places in line.
    pub calls_seen: u64,
    pub waiting_calls: usize,
    pub waiting_bytes: u64,
    pub is_draining: bool,
}

/// What a pool is lent for one event.
pub(crate) struct Context<'a> {
    pub now: Time,
    pub shared: &'a mut Shared,
    pub organization: Digest,
    /// Of the pool's organization.
    pub slots: &'a mut Slots,
}
