//! The order in which pools get what a tenant's limits allow. Each pool has its own line, so without this the pool
//! whose call has just ended would always take its place.

use std::{sync::Arc, time::Duration};

use super::demand::{Sender, Wait};
use crate::{Digest, Time, policy::STARVED_AFTER, time::SECOND};

/// A pool that waits asks several times a second, so one that has not for this long no longer does.
const GONE_AFTER: Duration = SECOND;

/// A pool's next call for the tenant.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Contender {
    /// Its organization and its name.
    pub pool: (Digest, Arc<str>),
    pub sender: Sender,
}

#[derive(Debug)]
struct Waiter {
    contender: Contender,
    since: Time,
    asked: Time,
    wait: Wait,
}

/// One for each pool, in the order in which they began to wait.
#[derive(Debug, Default)]
pub(super) struct PoolTurns(Vec<Waiter>);

impl PoolTurns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `wait` is what the tenant's limits ask of the call. Gives that, or the wait of a pool before it.
    pub fn ask(&mut self, now: Time, contender: &Contender, wait: Wait) -> Wait {
        self.0.retain(|waiter| now.since(waiter.asked) < GONE_AFTER);
        if self.is_empty() && wait.is_over() {
            return wait;
        }
        let asking = Waiter { contender: contender.clone(), since: now, asked: now, wait };
        let place = self.0.iter().position(|waiter| waiter.contender.pool == contender.pool);
        match place {
            Some(place) => self.0[place] = Waiter { since: self.0[place].since, ..asking },
            None => self.0.push(asking),
        }
        if !wait.is_over() {
            return wait;
        }
        // One that has waited long gets the next slot, or what is there now. No higher priority waits while it saves up.
        let rank = |waiter: &&Waiter| {
            let is_quick = waiter.wait.is_over() || waiter.wait.is_for_slot();
            let goes_first = is_quick && now.since(waiter.since) >= STARVED_AFTER;
            Some(waiter.contender.sender.priority).filter(|_| !goes_first)
        };
        let wait = self.0.iter().min_by_key(rank).map_or(wait, |first| first.wait);
        let own = place.unwrap_or(self.0.len() - 1);
        self.0[own].wait = wait;
        wait
    }

    /// Gives whether it was waiting, and others still are.
    pub fn leave(&mut self, contender: &Contender) -> bool {
        let has_left = self.0.extract_if(.., |waiter| waiter.contender == *contender).count() > 0;
        has_left && !self.is_empty()
    }
}
