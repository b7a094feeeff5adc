//! The places of calls that were turned away. Identical calls are legitimate, so each has a ticket of its own,
//! and a twin that comes while the holder is still away cannot use it. A ticket holds nobody up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{CallId, Digest, Time};

const MOST_TICKETS: usize = 500_000;
/// A caller may first wait this long for one of its own connections.
const GRACE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub arrival: CallId,
    pub position: u64,
    /// As its SDK stated it when it was turned away.
    pub retry_count: u32,
}

/// The call's fingerprint, when it was asked back, and its place.
type Key = (Digest, Time, CallId);

#[derive(Debug, Default)]
pub(super) struct Tickets {
    by_call: BTreeMap<Key, (Ticket, Time)>,
    by_expiry: BTreeSet<(Time, Key)>,
}

impl Tickets {
    pub fn issue(&mut self, now: Time, fingerprint: Digest, ticket: Ticket, retry_after: Duration) {
        while let Some(&(expires, key)) = self.by_expiry.first()
            && (expires <= now || self.by_call.len() >= MOST_TICKETS)
        {
            self.by_expiry.pop_first();
            self.by_call.remove(&key);
        }
        // The header has whole seconds, and the caller's timer may run a little fast.
        let opens = now + Duration::from_secs(retry_after.as_secs()).mul_f64(0.95);
        let key = (fingerprint, opens, ticket.arrival);
        let expires = now + retry_after + GRACE;
        self.by_expiry.insert((expires, key));
        self.by_call.insert(key, (ticket, expires));
    }

    pub fn redeem(&mut self, now: Time, fingerprint: Digest, retry_count: u32) -> Option<Ticket> {
        let (&key, &(ticket, expires)) =
            self.by_call.range((fingerprint, Time::default(), CallId(0))..).next()?;
        let (owner, opens, _) = key;
        if owner != fingerprint || (now < opens && retry_count <= ticket.retry_count) {
            return None;
        }
        self.by_expiry.remove(&(expires, key));
        self.by_call.remove(&key);
        (now < expires).then_some(ticket)
    }
}
