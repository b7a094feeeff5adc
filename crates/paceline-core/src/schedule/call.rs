//! One of this node's calls, from its arrival to its end.

use std::{sync::Arc, time::Duration};

use super::{
    queue::{FlowKey, Place},
    wait_causes::{Binding, Totals},
};
use crate::{
    CallId, Caller, Cause, Digest, Effort, FailurePatience, Policy, Priority, Request, Time,
    estimate::{Estimate, Likeness},
    time::{MINUTE, SECOND},
    traffic::Traffic,
};

/// A call goes first when its cache entry, its thread or its last try has this long to live.
const LAPSE_WARNING: Duration = Duration::from_secs(30);
/// The part of a caller's timeout that is left for the network and for our own error, and the most of that.
const PATIENCE_MARGIN: f64 = 0.1;
const MOST_MARGIN: Duration = Duration::from_secs(10);
/// A person is better told of a failure than kept waiting. With an SDK's three tries, that takes under 5 s.
const INTERACTIVE_RETRYING: Duration = Duration::from_millis(800);
/// Unless a deadline says otherwise, a call that has only failed for this long is not going to work.
const LONGEST_FAILING: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    /// In flight, or between two states.
    #[default]
    Out,
    Queued,
    /// Waiting until another call has written a prefix that it shares.
    AwaitingCache {
        writer: CallId,
    },
    /// Its caller is expected to hang up before a reply could come.
    PassedOver,
    BackingOff,
    /// It may leave, once the other nodes of a fleet have had their say.
    Offered,
}

/// How a call is treated, by what is known of its key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    pub flow: FlowKey,
    pub weight: f64,
    /// It goes at once, and its errors are the caller's to handle.
    pub passes_through: bool,
    pub is_subscription: bool,
}

/// Its attempts that were refused or failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setbacks {
    pub cause: Cause,
    pub first: Time,
    pub last: Time,
    /// The first since it last let others try.
    pub in_place_since: Time,
    pub retry_after: Option<Duration>,
    /// Those that no limit explains, which lengthen its backoff.
    pub failures: u32,
    /// It has been refused for longer than any limit explains.
    pub is_stuck: bool,
}

#[derive(Debug)]
pub(crate) struct Call {
    pub caller: Caller,
    pub request: Arc<Request>,
    /// Tells identical calls of one caller from all others.
    pub fingerprint: Digest,
    pub standing: Standing,
    pub attempts: u32,
    /// Its arrival, or its last refusal.
    pub waiting_since: Time,
    /// What most of the wait before its last attempt was for.
    pub waited_for: Option<Binding>,
    pub(super) bytes: u64,
    pub(super) arrived: Time,
    pub(super) causes_then: Totals,
    pub(super) place: Place,
    /// Orders its flow's backlog, and outlasts any change of place.
    pub(super) position: u64,
    pub(super) expected_input: f64,
    /// The input of smaller calls that it has let go first.
    pub(super) overtaken_by: f64,
    pub(super) latest_start: Time,
    pub(super) setbacks: Option<Setbacks>,
    pub(super) backs_off_until: Time,
    /// It was turned away, and has come back to its place.
    pub(super) has_returned: bool,
    /// Its caller was told not to send it again, and has. Our retries must not multiply the caller's.
    pub(super) was_given_up: bool,
    /// Its refusals are not passed on to its caller.
    pub(super) has_retries: bool,
    pub(super) state: State,
    pub(super) timer: Option<Time>,
}

impl Call {
    pub fn new(
        now: Time,
        id: CallId,
        caller: Caller,
        request: Request,
        bytes: u64,
        standing: Standing,
        likeness: &mut Likeness,
    ) -> Self {
        let callers = standing.flow.callers();
        let kind = likeness.kind_of(&request, callers);
        let prompt = request.prompt.prefixes.last().map(|whole| whole.digest).unwrap_or_default();
        let fingerprint = prompt
            .with(request.kind.with(callers.0).0)
            .with(caller.account.unwrap_or(caller.key).0)
            .with(bytes);
        Self {
            caller,
            fingerprint,
            request: Arc::new(Request { kind, ..request }),
            standing,
            attempts: 0,
            waiting_since: now,
            waited_for: None,
            bytes,
            arrived: now,
            causes_then: Totals::default(),
            place: Place { can_wait: true, arrival: id, call: id },
            position: id.0,
            expected_input: 0.0,
            overtaken_by: 0.0,
            latest_start: now,
            setbacks: None,
            backs_off_until: now,
            has_returned: false,
            was_given_up: false,
            has_retries: false,
            state: State::Out,
            timer: None,
        }
    }

    pub fn id(&self) -> CallId {
        self.place.call
    }

    pub fn priority(&self) -> Priority {
        self.standing.flow.sender.priority
    }

    pub fn can_wait(&self) -> bool {
        self.place.can_wait
    }

    /// From when it goes before the calls that can wait.
    pub(super) fn urgent_at(&self, now: Time, estimate: &Estimate) -> Option<Time> {
        // A call that has come back for the last time is lost if it is turned away again.
        let last_try_ends = (self.has_returned && self.caller.is_last_try).then_some(self.latest_start);
        let lapses = estimate.lapses.filter(|&at| at > now).into_iter().chain(last_try_ends).min()?;
        Some(lapses - LAPSE_WARNING)
    }

    pub(super) fn has_timed_out(&self, now: Time) -> bool {
        self.caller.patience.is_some_and(|patience| now.since(self.arrived) > patience - margin_of(patience))
    }

    pub fn is_offered(&self) -> bool {
        self.state == State::Offered
    }

    pub(super) fn effort(&self, policy: &Policy) -> Effort {
        let effort = policy.effort[self.priority() as usize];
        let attempts = if self.was_given_up { Some(1) } else { effort.attempts };
        Effort { deadline: self.caller.deadline.or(effort.deadline), attempts }
    }

    /// For how long such failures are retried, if that is less than its deadline.
    pub(super) fn failure_patience(&self, policy: &Policy, cause: Cause) -> Option<Duration> {
        let usual =
            if self.priority() == Priority::Interactive { INTERACTIVE_RETRYING } else { LONGEST_FAILING };
        match self.caller.failure_patience {
            Some(FailurePatience::ForAll(patience)) => Some(patience),
            Some(FailurePatience::ForServerErrors(patience)) => {
                (cause == Cause::ServerError).then_some(patience)
            }
            None => self.effort(policy).deadline.is_none().then_some(usual),
        }
    }

    /// It would be retried unseen, even if the refusal asked for a whole minute.
    pub(super) fn can_bear_refusal(&self, now: Time) -> bool {
        self.has_retries && self.attempts == 0 && now + MINUTE < self.latest_start
    }

    pub(super) fn waits_out_outages(&self) -> bool {
        self.priority() != Priority::Interactive && !self.caller.recovers_itself
    }

    /// The latest that it may start, by what is known now.
    pub(super) fn start_by(&self, policy: &Policy, traffic: &Traffic, estimate: &Estimate) -> Time {
        // A reply that outlasts its caller is paid for twice, but a last try that is turned away is lost.
        let caution = if self.caller.is_last_try { 1.0 } else { 2.0 };
        let mut silence = match self.request.streamed {
            true => traffic.estimator.pace.delay.mul_f64(caution),
            false => traffic.reply_time(estimate, 2.0 * caution),
        };
        // Other kinds' replies may be too short to show how long this one will take.
        if let Some(patience) = self.caller.patience.filter(|_| !estimate.output.is_measured) {
            silence = silence.min(patience / 2);
        }
        self.arrived + self.longest_wait(policy, silence)
    }

    /// `silence` is how long its caller will hear nothing once it has left.
    fn longest_wait(&self, policy: &Policy, silence: Duration) -> Duration {
        let deadline = self.effort(policy).deadline;
        let Some(patience) = self.caller.patience else { return deadline.unwrap_or(policy.assumed_patience) };
        let margin = margin_of(patience);
        let bearable = patience.saturating_sub(margin + silence).max(margin.min(SECOND));
        deadline.map_or(bearable, |deadline| deadline.min(bearable))
    }
}

fn margin_of(patience: Duration) -> Duration {
    patience.mul_f64(PATIENCE_MARGIN).min(MOST_MARGIN)
}
