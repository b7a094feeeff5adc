//! The places of calls that were turned away. Identical calls are legitimate, so each has a ticket of its own,
//! and a twin that comes while the holder is still away cannot use it. A ticket holds nobody up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::Call;
use crate::{CallId, Caller, Digest, Time, Verdict};

const MOST_TICKETS: usize = 500_000;
/// A caller may first wait this long for one of its own connections.
const GRACE: Duration = Duration::from_secs(600);
/// Some callers come back after this long, whatever longer wait they were told.
const SOONEST_RETURN: Duration = Duration::from_secs(59);
/// The longest backoff of a caller that retries when it is told not to.
const LONGEST_BACKOFF: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub arrival: CallId,
    pub position: u64,
    pub due: Time,
    /// As its SDK stated it when it was turned away.
    retry_count: u32,
    pub was_given_up: bool,
}

/// The call's fingerprint, when it was asked back, and its place.
type Key = (Digest, Time, CallId);

#[derive(Debug, Default)]
pub(super) struct Tickets {
    by_call: BTreeMap<Key, (Ticket, Time)>,
    by_expiry: BTreeSet<(Time, Key)>,
}

impl Tickets {
    /// For a call that has ended with `verdict`, if it can be expected back. Gives when.
    pub fn issue(&mut self, now: Time, call: &Call, verdict: Verdict) -> Option<Time> {
        let (retry_after, was_given_up) = match verdict {
            Verdict::TurnAway { retry_after, .. } => (retry_after, false),
            Verdict::Relay { is_final, .. } if call.caller.retries_regardless || !is_final => {
                (Duration::ZERO, is_final || call.was_given_up)
            }
            _ => return None,
        };
        self.add(now, call, retry_after, was_given_up);
        Some(now + retry_after)
    }

    pub fn keep_place(&mut self, now: Time, call: &Call) {
        self.add(now, call, Duration::ZERO, call.was_given_up);
    }

    fn add(&mut self, now: Time, call: &Call, retry_after: Duration, was_given_up: bool) {
        let Caller { retries_regardless, retry_count, .. } = call.caller;
        let due = now + retry_after;
        let ticket =
            Ticket { arrival: call.place.arrival, position: call.position, due, retry_count, was_given_up };
        while let Some(&(expires, key)) = self.by_expiry.first()
            && (expires <= now || self.by_call.len() >= MOST_TICKETS)
        {
            self.by_expiry.pop_first();
            self.by_call.remove(&key);
        }
        // The header has whole seconds, and the caller's timer may run a little fast.
        let away = if retries_regardless { retry_after.min(SOONEST_RETURN) } else { retry_after };
        let opens = now + Duration::from_secs(away.as_secs()).mul_f64(0.95);
        let key = (call.fingerprint, opens, ticket.arrival);
        let expires = due + if was_given_up { LONGEST_BACKOFF } else { GRACE };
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
