//! An outage is the pool's state, not each call's bad luck: calls wait in line while one at a time probes.
//!
//! A failure comes back at once and a reply may take minutes, so attempts are judged in the order in which they
//! left, and one that has not failed for a while counts as accepted.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{
    Reservation,
    demand::{Demand, Wait},
};
use crate::{CallId, Cause, Digest, Reason, Time, time::MINUTE};

/// Attempts in a row that must fail. Where 40% fail at random, that happens once in 1,500.
const FAILURES: usize = 8;
/// Where calls are so few that this many take longer than [`ACCEPTED_AFTER`], a false alarm costs little.
const SLOW_FAILURES: usize = 5;
/// A second of the largest tier's attempts.
const ATTEMPTS_KEPT: usize = 256;
/// Just over a second, so that no second has two probes however the network delays them.
const PROBE_GAP: Duration = Duration::from_millis(1_100);
/// The key that was tried last probes this much later, so that one which always fails cannot take every probe.
const KEY_YIELD: Duration = Duration::from_millis(100);
/// The least time without failing after which an attempt counts as accepted.
const ACCEPTED_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
struct Attempt {
    reservation: Reservation,
    has_failed: bool,
    /// It waits for its turn in an outage. One that does not must not put off the turns of the others.
    is_probe: bool,
    /// When a probe was due before it left.
    probe_was_due: Option<Time>,
}

#[derive(Debug)]
struct Failing {
    cause: Cause,
    since: Time,
    /// Set if only this key's calls have failed.
    only_key: Option<Digest>,
    /// Each other key's first attempt since then.
    first_of_others: BTreeMap<Digest, Reservation>,
    /// An attempt after this one has too few failures behind it for an outage, so it ends this one if it is accepted.
    /// A few keys or requests that always fail then hold up no others.
    last_order: u64,
    probe_at: Time,
    last_failure: Time,
    /// How long that took.
    latency: Duration,
}

impl Failing {
    fn covers(&self, key: Digest) -> bool {
        self.only_key.is_none_or(|only| only == key)
    }

    fn is_first_of_other_key(&self, attempt: &Reservation) -> bool {
        self.first_of_others.get(&attempt.sender.key).is_some_and(|first| first.call == attempt.call)
    }
}

#[derive(Debug, Default)]
pub(super) struct Outage {
    attempts: VecDeque<Attempt>,
    failing: Option<Failing>,
}

impl Outage {
    pub fn cause(&self) -> Option<Cause> {
        self.failing.as_ref().map(|failing| failing.cause)
    }

    /// How long calls with this key have been failing.
    pub fn age(&self, now: Time, key: Digest) -> Option<Duration> {
        self.failing.as_ref().filter(|failing| failing.covers(key)).map(|failing| now.since(failing.since))
    }

    pub fn check(&self, now: Time, demand: &Demand) -> Wait {
        let Some(failing) = self.failing.as_ref().filter(|_| demand.waits_out_outages) else {
            return Wait::default();
        };
        if !failing.covers(demand.sender.key) {
            // Another key's first call goes alone, to show whether that key fails too.
            let first = failing.first_of_others.get(&demand.sender.key);
            let shown_by =
                first.map_or(now, |first| first.stamp.at + ACCEPTED_AFTER.min(2 * failing.latency));
            return Wait::new(shown_by.since(now), failing.cause, Reason::Outage);
        }
        let tried_since = self
            .attempts
            .iter()
            .rev()
            .position(|attempt| attempt.reservation.sender.key == demand.sender.key);
        let yielding = tried_since.map_or(Duration::ZERO, |attempts| KEY_YIELD / (attempts as u32 + 1));
        let turn =
            (failing.probe_at + yielding).since(now) + PROBE_GAP.mul_f64(demand.ahead.requests.max(0.0));
        Wait::new(turn, failing.cause, Reason::Outage)
    }

    pub fn on_sent(&mut self, reservation: Reservation, is_probe: bool) {
        if self.attempts.len() == ATTEMPTS_KEPT {
            self.attempts.pop_front();
        }
        let probe_was_due = self.failing.as_ref().map(|failing| failing.probe_at);
        self.attempts.push_back(Attempt { reservation, has_failed: false, is_probe, probe_was_due });
        let Some(failing) = &mut self.failing else { return };
        let is_covered = failing.covers(reservation.sender.key);
        if is_covered && is_probe {
            failing.probe_at = failing.probe_at.max(reservation.stamp.at + PROBE_GAP);
        } else if !is_covered && failing.first_of_others.len() < ATTEMPTS_KEPT {
            failing.first_of_others.entry(reservation.sender.key).or_insert(reservation);
        }
    }

    /// A probe that never left gives its turn back, or two nodes could put each other's off for ever.
    pub fn on_withdrawn(&mut self, reservation: &Reservation) {
        let was_due = self.position(reservation).and_then(|index| self.attempts[index].probe_was_due);
        if let Some((failing, was_due)) = self.failing.as_mut().zip(was_due)
            && failing.probe_at == reservation.stamp.at + PROBE_GAP
        {
            failing.probe_at = was_due;
        }
        self.forget(reservation);
    }

    /// The attempt ended in a way that says nothing about the API's health.
    pub fn forget(&mut self, reservation: &Reservation) {
        if let Some(index) = self.position(reservation) {
            self.attempts.remove(index);
        }
        if let Some(failing) =
            self.failing.as_mut().filter(|failing| failing.is_first_of_other_key(reservation))
        {
            failing.first_of_others.remove(&reservation.sender.key);
        }
    }

    pub fn on_accepted(&mut self, reservation: &Reservation) {
        let Reservation { stamp, sender, .. } = *reservation;
        self.failing.take_if(|failing| stamp.order > failing.last_order && failing.covers(sender.key));
    }

    pub fn on_failure(
        &mut self,
        now: Time,
        failed: &Reservation,
        cause: Cause,
        retry_after: Option<Duration>,
    ) {
        let Some(index) = self.position(failed) else { return };
        self.attempts[index].has_failed = true;
        let has_failed = |attempt: &&Attempt| attempt.has_failed;
        let earlier = self.attempts.range(..index).rev().take_while(has_failed);
        let first = earlier.clone().last().map_or(failed, |attempt| &attempt.reservation);
        let needed = if now.since(first.stamp.at) > ACCEPTED_AFTER { SLOW_FAILURES } else { FAILURES };
        let run = self.attempts.range(index..).take_while(has_failed).chain(earlier);
        let run: Vec<(CallId, Digest)> = run
            .take(4 * FAILURES)
            .map(|attempt| (attempt.reservation.call, attempt.reservation.sender.key))
            .collect();
        let is_one_call = run.iter().all(|&(call, _)| call == failed.call);
        let is_one_key = run.iter().all(|&(_, key)| key == failed.sender.key);
        let is_outage = run.len() >= needed && !is_one_call;
        if is_outage && self.failing.is_none() {
            let only_key = Some(failed.sender.key);
            let probe_at = now + PROBE_GAP;
            self.failing = Some(Failing {
                cause,
                since: now,
                only_key,
                first_of_others: BTreeMap::new(),
                last_order: 0,
                probe_at,
                last_failure: now,
                latency: Duration::ZERO,
            });
        }
        let Some(failing) = &mut self.failing else { return };
        // Only a server's error can be about one key.
        if failing.is_first_of_other_key(failed)
            || (is_outage && (cause != Cause::ServerError || !is_one_key))
        {
            failing.only_key = None;
        }
        if failing.covers(failed.sender.key) {
            failing.cause = cause;
            let failures = self.attempts.iter().rev().filter(has_failed).map(|attempt| attempt.reservation);
            let oldest = failures.filter(|attempt| failing.covers(attempt.sender.key)).nth(SLOW_FAILURES - 1);
            failing.last_order = oldest.map_or(failing.last_order, |oldest| oldest.stamp.order);
            failing.latency = now.since(failed.stamp.at);
            failing.last_failure = now;
            if let Some(wait) = retry_after.filter(|_| self.attempts[index].is_probe) {
                failing.probe_at = failing.probe_at.max(now + wait.min(MINUTE));
            }
        }
    }

    pub fn advance(&mut self, now: Time) {
        let Some(failing) = &self.failing else { return };
        let accepted_by = now - ACCEPTED_AFTER.max(2 * failing.latency);
        let later = self
            .attempts
            .iter()
            .rev()
            .take_while(|attempt| attempt.reservation.stamp.order > failing.last_order);
        let is_over = later
            .filter(|attempt| !attempt.has_failed)
            .map(|attempt| attempt.reservation)
            .any(|reservation| reservation.stamp.at < accepted_by && failing.covers(reservation.sender.key));
        // With no attempt for a minute, nobody is waiting and what we knew is stale.
        if is_over || now.since(failing.probe_at.max(failing.last_failure)) > MINUTE {
            self.failing = None;
        }
    }

    fn position(&self, reservation: &Reservation) -> Option<usize> {
        self.attempts.iter().rposition(|attempt| attempt.reservation.stamp.order == reservation.stamp.order)
    }
}
