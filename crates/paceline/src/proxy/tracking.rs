//! A batch hears which of its calls are at the API, and so how long its line is, and it can take back those that
//! still wait.

use std::{collections::HashSet, future::pending, sync::Arc, time::Duration};

use http::{HeaderMap, Response};
use paceline_core::{Cause, FailurePatience, Request};
use paceline_governor::{AutoCache, Call, Failure};
use paceline_journal::{Source, diagnosis::limit_name, text::span};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};

use super::{Download, Endpoint, Event, SendFailure};

/// Numbers with spaces between: the one that a batch gives a call, the line of its file that the call comes from, and
/// the places at which it is to have cache breakpoints.
pub const CALL_HEADER: &str = "paceline-call";
/// As long as the official SDKs wait for a stream's next byte. A batch has no SDK to hang up for it.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// Well under any model's speed, in tokens a second.
const SLOWEST_OUTPUT: u64 = 20;
/// The API works on a call for an hour at most.
const LONGEST_CALL: Duration = Duration::from_mins(65);

/// How long a reply may take to show anything. Hidden thinking shows only pings, however long it is.
pub fn longest_without_output(max_tokens: Option<u64>) -> Duration {
    let writing = max_tokens.map_or(LONGEST_CALL, |tokens| Duration::from_secs(tokens / SLOWEST_OUTPUT));
    (LONGEST_SILENCE + writing).min(LONGEST_CALL)
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BatchSettings {
    pub file: Arc<str>,
    pub failure_patience: FailurePatience,
}

pub struct BatchTracker {
    settings: BatchSettings,
    /// A withdrawal may overtake its call, so each is kept.
    withdrawn: watch::Sender<HashSet<u64>>,
}

impl BatchTracker {
    pub fn new(settings: BatchSettings) -> Self {
        Self { settings, withdrawn: watch::Sender::default() }
    }

    pub fn withdraw(&self, calls: Vec<u64>) {
        self.withdrawn.send_modify(|withdrawn| withdrawn.extend(calls));
    }
}

pub(super) struct TrackedCall<'a> {
    endpoint: &'a Endpoint,
    batch: &'a BatchTracker,
    id: u64,
    line: u64,
    places: Vec<u32>,
    is_out: watch::Sender<bool>,
}

impl<'a> TrackedCall<'a> {
    pub fn of(endpoint: &'a Endpoint, headers: &mut HeaderMap) -> Option<Self> {
        let batch = endpoint.batch.as_ref()?;
        let header = headers.remove(CALL_HEADER)?;
        let mut numbers = header.to_str().ok()?.split(' ');
        Some(Self {
            endpoint,
            batch,
            id: numbers.next()?.parse().ok()?,
            line: numbers.next()?.parse().ok()?,
            places: numbers.flat_map(str::parse).collect(),
            is_out: Default::default(),
        })
    }

    pub fn planned_breakpoints(&self) -> Option<AutoCache> {
        (!self.places.is_empty()).then(|| AutoCache::At(self.places.clone()))
    }

    pub fn source(&self) -> Source {
        Source { file: self.batch.settings.file.clone(), line: self.line }
    }

    /// Has the governor report each attempt that did not run.
    pub fn follow(&self, call: &mut Call) {
        call.set_failure_patience(self.batch.settings.failure_patience);
        let id = self.id;
        let is_out = self.is_out.clone();
        let events = self.endpoint.events.clone();
        call.on_refusal(move |cause, words| {
            let Some(events) = events.as_ref().filter(|_| cause != Cause::Interrupted) else { return };
            is_out.send_replace(false);
            let failure = cause.is_failure().then(|| SendFailure {
                is_unreachable: cause == Cause::Unreachable,
                message: [Some(limit_name(cause)), words]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(": "),
            });
            _ = events.send(Event::NotRun { id, failure });
        });
    }

    /// For each attempt. An upstream that is a Paceline then turns the call away before its silence counts as a failure.
    pub const UPSTREAM_DEADLINE: Duration = LONGEST_SILENCE.saturating_sub(Duration::from_secs(30));

    pub fn head_patience(request: &Request) -> Duration {
        match request.streamed {
            true => LONGEST_SILENCE,
            // Server tools take turns of their own.
            false => {
                longest_without_output(request.max_tokens.filter(|_| request.prompt.hidden_tokens == 0.0))
            }
        }
    }

    /// Makes one attempt, unless the call has been withdrawn.
    pub async fn attempt(
        &self,
        patience: Duration,
        send: impl Future<Output = Result<Response<Download>, Failure<String>>>,
    ) -> Result<Response<Download>, Failure<String>> {
        if self.batch.withdrawn.borrow().contains(&self.id) {
            self.is_out.send_replace(false);
            return pending().await;
        }
        self.is_out.send_replace(true);
        self.endpoint.tell(|| Event::Sent(self.id));
        let silence =
            |_| Failure::Interrupted(format!("there was no reply in {}", span(patience.as_secs_f64())));
        timeout(patience, send).await.map_err(silence).flatten()
    }

    /// Ends once the call has been withdrawn and is not at the API.
    pub async fn withdrawn(&self) {
        _ = self.batch.withdrawn.subscribe().wait_for(|withdrawn| withdrawn.contains(&self.id)).await;
        _ = self.is_out.subscribe().wait_for(|is_out| !is_out).await;
    }
}
