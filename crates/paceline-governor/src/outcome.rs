//! How a call has ended, and the reply that its caller gets.

use std::time::Duration;

use http::{Response, header::RETRY_AFTER};
use http_body::Body;
use paceline_claude::{LongWaits, SHORT_RETRY_AFTER};
use paceline_core::{Cause, Record, Shed};

use crate::{OwnError, Relay, controls};

/// A transport's failure to get a reply's headers.
#[derive(Debug)]
pub enum Failure<E> {
    /// Nothing was sent, so it is safe to try again.
    Unreachable(E),
    /// Nothing was sent, and a setting seems to be wrong. It is retried only if an earlier call got a reply, since a
    /// bad certificate is then more likely a network's login page.
    Blocked(E),
    /// The call may have run.
    Interrupted(E),
}

impl<E> Failure<E> {
    /// The transport's own error.
    pub fn into_inner(self) -> E {
        let (Self::Unreachable(error) | Self::Blocked(error) | Self::Interrupted(error)) = self;
        error
    }

    /// As the journal and `paceline-cause` name it.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Unreachable(_) | Self::Blocked(_) => Cause::Unreachable,
            Self::Interrupted(_) => Cause::Interrupted,
        }
    }
}

/// What a call has come to.
pub enum Answer<B: Body, E> {
    /// The API's last reply, with `x-should-retry: false` if the caller should not try again.
    Reply(Response<Relay<B>>),
    /// Its last attempt got no reply.
    Failed {
        /// Why not.
        failure: Failure<E>,
        /// The caller should not try again.
        is_final: bool,
    },
    /// Never sent, because its tenant has spent a budget.
    OverBudget(OwnError),
    /// Never sent.
    TurnedAway {
        /// Why not.
        reason: Shed,
        /// When to come back.
        retry_after: Duration,
    },
}

/// A call's answer, and what it took.
pub struct Outcome<B: Body, E> {
    /// What its caller is to be told.
    pub answer: Answer<B, E>,
    /// How often it was sent.
    pub attempts: u32,
    /// In line and between attempts.
    pub waited: Duration,
    /// What most of that wait was for.
    pub waited_for: Option<Cause>,
    /// Why it failed, or what it would have had to wait for.
    pub cause: Option<Cause>,
    /// The lowest that its last reply stated.
    pub headroom: Option<f64>,
    /// The records of its attempts that failed, and of its being turned away. Empty with no recorder.
    pub history: Vec<Record>,
    /// Its attempts or its deadline ran out, so that waiting longer might have helped.
    pub is_exhausted: bool,
    pub(crate) long_waits: LongWaits,
}

impl<B: Body, E> Outcome<B, E> {
    /// The caller's reply, with the `paceline-*` headers. `failed` is also told whether a failure is final.
    pub fn into_reply<C, F>(
        self,
        relayed: impl FnOnce(Response<Relay<B>>) -> Response<C>,
        own: impl FnOnce(OwnError) -> Response<C>,
        failed: impl FnOnce(Failure<E>, bool) -> Result<OwnError, F>,
    ) -> Result<Response<C>, F> {
        let mut reply = match self.answer {
            Answer::Reply(reply) => relayed(reply),
            Answer::OverBudget(error) => own(error),
            Answer::Failed { failure, is_final } => own(failed(failure, is_final)?),
            Answer::TurnedAway { reason, retry_after } => {
                let mut reply = own(OwnError::turned_away(reason, self.cause, retry_after));
                if self.long_waits == LongWaits::InMillisecondsOnly && retry_after > SHORT_RETRY_AFTER {
                    reply.headers_mut().insert(RETRY_AFTER, SHORT_RETRY_AFTER.as_secs().into());
                    reply.headers_mut().insert("retry-after-ms", (retry_after.as_millis() as u64).into());
                }
                reply
            }
        };
        controls::report(reply.headers_mut(), self.waited, self.attempts, self.headroom, self.cause);
        Ok(reply)
    }
}
