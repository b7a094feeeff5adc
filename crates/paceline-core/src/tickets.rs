//! The places of calls that were turned away. Identical calls are legitimate, so each has a ticket
//! of its own, and each return takes the oldest.

use std::collections::{BTreeMap, BTreeSet};

use crate::{CallId, Digest, Time, amounts::Amounts, queue::FlowKey};

const MOST_TICKETS: usize = 500_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub arrival: CallId,
    pub flow: FlowKey,
    pub cost: Amounts,
    /// When its turn was expected to come.
    pub due: Time,
    pub expires: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Tickets {
    by_call: BTreeMap<(Digest, CallId), Ticket>,
    by_expiry: BTreeSet<(Time, Digest, CallId)>,
}

impl Tickets {
    pub fn issue(&mut self, fingerprint: Digest, ticket: Ticket) {
        self.by_expiry.insert((ticket.expires, fingerprint, ticket.arrival));
        self.by_call.insert((fingerprint, ticket.arrival), ticket);
    }

    pub fn redeem(&mut self, fingerprint: Digest) -> Option<Ticket> {
        let (&key, &ticket) =
            self.by_call.range((fingerprint, CallId(0))..=(fingerprint, CallId(u64::MAX))).next()?;
        self.by_call.remove(&key);
        self.by_expiry.remove(&(ticket.expires, fingerprint, ticket.arrival));
        Some(ticket)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Ticket> {
        let is_crowded = self.by_call.len() > MOST_TICKETS;
        self.by_expiry.first().filter(|first| is_crowded || first.0 <= now)?;
        let (_, fingerprint, arrival) = self.by_expiry.pop_first()?;
        self.by_call.remove(&(fingerprint, arrival))
    }
}
