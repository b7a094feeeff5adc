//! One address that the gateway serves: the defaults of its calls, and the command that hears how they fare.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use paceline_core::{Cause, Digest, Fate};
use paceline_governor::{Answer, Call, Controls};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;

use super::{BatchTracker, Outcome};
use crate::{spending::Spending, tls::Certificate};

#[derive(Default)]
pub struct Endpoint {
    pub defaults: Controls,
    /// Set for a command's own address.
    pub events: Option<UnboundedSender<Event>>,
    pub batch: Option<BatchTracker>,
    pub certificate: Option<Certificate>,
}

/// What a command hears from its gateway.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Calls with one key and one prompt have the same `request`.
    Arrived {
        request: Digest,
        sdk_retries: u32,
    },
    Ended {
        request: Digest,
        ending: CallEnding,
        effort: Effort,
    },
    /// A request of this kind was forwarded without pacing.
    Unpaced(String),
    /// The gateway itself refused a request, for this reason.
    Declined(String),
    /// A batch's call has left for the API.
    Sent(u64),
    /// It did not run, and may be in line again. `failure` is set unless a limit refused it.
    NotRun {
        id: u64,
        failure: Option<SendFailure>,
    },
    /// The gateway takes no more calls, and finishes those that run.
    Stopping,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CallEnding {
    Succeeded,
    Failed,
    /// Refused unsent, since its tenant has spent a budget.
    OverBudget,
    TurnedAway {
        retry_after_seconds: u64,
    },
    Abandoned,
    /// Its gateway died, and it may have been at the API.
    Cut,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Effort {
    /// Attempts that the API refused or that failed, retried or not.
    pub refusals: u32,
    pub waited_seconds: f64,
    pub waited_for: Option<Cause>,
    pub spending: Spending,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SendFailure {
    pub is_unreachable: bool,
    pub message: String,
}

impl Endpoint {
    pub fn tell(&self, event: impl FnOnce() -> Event) {
        if let Some(events) = &self.events {
            _ = events.send(event());
        }
    }

    /// `None` if nobody counts its calls. A batch sees for itself how they end.
    pub(super) fn report(&self, call: &mut Call) -> Option<CallReport> {
        let events = self.events.clone().filter(|_| self.batch.is_none())?;
        // Claude Code may change a call's settings when it sends it again, and counts no retries.
        let request = call.prompt_digest();
        let caller = call.caller();
        _ = events.send(Event::Arrived {
            request,
            sdk_retries: caller.retry_count.max(caller.recovers_itself.into()),
        });
        let refusals = Arc::new(AtomicU32::new(0));
        let counter = refusals.clone();
        call.on_refusal(move |_, _| _ = counter.fetch_add(1, Ordering::Relaxed));
        Some(CallReport {
            events,
            request,
            refusals,
            ending: CallEnding::Abandoned,
            effort: Effort::default(),
        })
    }
}

/// Tells of a call's end as it is dropped, so that a caller that hangs up is counted too.
pub(super) struct CallReport {
    events: UnboundedSender<Event>,
    request: Digest,
    /// Counted as they come, since a call whose caller hangs up has no outcome.
    refusals: Arc<AtomicU32>,
    ending: CallEnding,
    effort: Effort,
}

impl CallReport {
    pub fn conclude(mut self, outcome: &mut Outcome) {
        let waited_seconds = outcome.waited.as_secs_f64();
        self.effort = Effort { waited_seconds, waited_for: outcome.waited_for, ..Effort::default() };
        match &mut outcome.answer {
            Answer::Reply(reply)
                if reply.status().is_success() && outcome.cause.is_none() && !is_page(reply.headers()) =>
            {
                reply.body_mut().on_end(move |record| {
                    self.effort.spending = Spending::of(record);
                    match record.attempt.fate {
                        Fate::Finished => self.end(CallEnding::Succeeded),
                        Fate::Abandoned => self.end(CallEnding::Abandoned),
                        _ => self.end(CallEnding::Failed),
                    }
                });
            }
            Answer::TurnedAway { retry_after, .. } => {
                self.effort.waited_for = outcome.cause;
                self.end(CallEnding::TurnedAway { retry_after_seconds: retry_after.as_secs() });
            }
            Answer::OverBudget(_) => self.end(CallEnding::OverBudget),
            Answer::Reply(_) | Answer::Failed { .. } => self.end(CallEnding::Failed),
        }
    }

    fn end(mut self, ending: CallEnding) {
        self.ending = ending;
    }
}

/// Such as a proxy's login form.
fn is_page(headers: &http::HeaderMap) -> bool {
    headers.get(http::header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
}

impl Drop for CallReport {
    fn drop(&mut self) {
        self.effort.refusals = self.refusals.load(Ordering::Relaxed);
        _ = self.events.send(Event::Ended {
            request: self.request,
            ending: self.ending,
            effort: self.effort,
        });
    }
}
