//! The places of calls that were turned away. Identical calls are legitimate, so each has a ticket
//! of its own, and a twin that comes while the holder is still away cannot use it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{CallId, Digest, Time, amounts::Amounts, queue::FlowKey};

const MOST_TICKETS: usize = 500_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub arrival: CallId,
    pub flow: FlowKey,
    pub cost: Amounts,
    /// As its SDK stated it when it was turned away.
    pub retry_count: u32,
    /// When it was asked back.
    pub opens: Time,
    /// When its turn was expected to come.
    pub due: Time,
    pub expires: Time,
}

/// The call's fingerprint, when it was asked back, and its place.
type Key = (Digest, Time, CallId);

#[derive(Debug, Default)]
pub(crate) struct Tickets {
    by_call: BTreeMap<Key, Ticket>,
    by_expiry: BTreeSet<(Time, Key)>,
}

impl Tickets {
    pub fn issue(&mut self, fingerprint: Digest, ticket: Ticket) {
        let key = (fingerprint, ticket.opens, ticket.arrival);
        self.by_expiry.insert((ticket.expires, key));
        self.by_call.insert(key, ticket);
    }

    pub fn redeem(&mut self, now: Time, fingerprint: Digest, retry_count: u32) -> Option<Ticket> {
        let (&key, ticket) = self.by_call.range((fingerprint, Time::default(), CallId(0))..).next()?;
        if key.0 != fingerprint || (now < ticket.opens && retry_count <= ticket.retry_count) {
            return None;
        }
        self.by_expiry.remove(&(ticket.expires, key));
        self.by_call.remove(&key)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Ticket> {
        let is_crowded = self.by_call.len() > MOST_TICKETS;
        self.by_expiry.first().filter(|first| is_crowded || first.0 <= now)?;
        self.by_call.remove(&self.by_expiry.pop_first()?.1)
    }
}
