//! Tells the journal which calls failed, came back or made good an earlier failure.

use std::{
    borrow::Cow,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header::CONTENT_ENCODING, request::Parts};
use paceline_claude::{Hasher, decode_request, digest_request};
use paceline_core::{Cause, Digest, Fate, Record};
use paceline_governor::{Answer, Call};
use paceline_journal::{CallIdentity, Failure, Journal, LONGEST_WAIT, Source, now_ms};
use tokio::{sync::oneshot, time::timeout};

use super::{Outcome, ParseLane, Rules};

/// The gateway's side of the journal.
pub struct LetterRecorder {
    pub journal: Journal,
    /// With this machine's own secret.
    pub hasher: Hasher,
    pub is_in_fleet: bool,
}

/// A call under way. Its body is looked at only if it fails, or if a letter may match it.
pub(super) struct PendingCall {
    letters: Arc<LetterRecorder>,
    rules: Arc<Rules>,
    key: Digest,
    prompt: Digest,
    tenant: Option<Arc<str>>,
    source: Option<Source>,
    sdk_retries: u32,
    arrived_ms: u64,
    /// Stands for the body once that has been let go.
    settings: Digest,
    continues_thread: bool,
    body: Bytes,
    encoding: Option<HeaderValue>,
    lane: Option<ParseLane>,
    identity: Option<Arc<CallIdentity>>,
}

impl LetterRecorder {
    /// For a gateway whose state does not outlive it.
    pub fn temporary(journal: Journal) -> Self {
        Self { journal, hasher: Hasher::new([0; 32]), is_in_fleet: false }
    }

    /// A fleet's hashes may have no secret, and in a copied journal would confirm a guessed prompt.
    pub fn with_local_secret(&self, digest: Digest) -> Digest {
        if self.is_in_fleet { self.hasher.digest(&digest.0.to_le_bytes()) } else { digest }
    }

    /// Calls with these prompts were turned away, and their program has ended.
    pub fn expect_no_return(&self, prompts: impl IntoIterator<Item = Digest>) {
        prompts.into_iter().for_each(|prompt| self.journal.open_letters(self.with_local_secret(prompt)));
    }

    /// Ends when all that the journal has been told is committed, unless its disk is stuck.
    pub async fn written(&self) {
        let (guard, done) = oneshot::channel::<()>();
        self.journal.drop_when_written(guard);
        _ = timeout(LONGEST_WAIT, done).await;
    }

    /// `None` with the journal off.
    pub(super) async fn receive(
        self: &Arc<Self>,
        call: &Call,
        head: &Parts,
        body: &Bytes,
        source: Option<Source>,
        rules: &Arc<Rules>,
    ) -> Option<PendingCall> {
        if !self.journal.is_on() {
            return None;
        }
        let pending = PendingCall {
            letters: self.clone(),
            rules: rules.clone(),
            key: self.with_local_secret(call.caller().key),
            prompt: self.with_local_secret(call.prompt_digest()),
            tenant: call.tenant(),
            source,
            sdk_retries: call.caller().retry_count,
            arrived_ms: now_ms(),
            settings: self.with_local_secret(call.settings_digest()),
            continues_thread: call.request().prompt.continues.is_some(),
            body: body.clone(),
            encoding: head.headers.get(CONTENT_ENCODING).cloned(),
            lane: ParseLane::of(&head.headers, body),
            identity: None,
        };
        if !self.journal.may_have_letter(pending.prompt) {
            return Some(pending);
        }
        let arrive = |pending: PendingCall| {
            let identity = pending.identity(&pending.decoded());
            pending.letters.journal.on_arrival(identity.clone());
            PendingCall { identity: Some(identity), ..pending }
        };
        pending.work(arrive).await
    }
}

impl PendingCall {
    /// A failure is committed by the time this ends, and so before the caller hears of it.
    pub async fn conclude(mut self, outcome: &mut Outcome) {
        let letters = self.letters.clone();
        let history = std::mem::take(&mut outcome.history);
        let written = async move { letters.written().await };
        let (retry_after, is_final) = match &mut outcome.answer {
            Answer::Reply(reply) if outcome.cause.is_none() => {
                // A stream may last minutes, and neither its body nor the buffer behind a header must.
                if !self.rules.keeps_bodies {
                    self.body = Bytes::new();
                    self.encoding = None;
                    self.lane = None;
                }
                let (filing, filed) = self.lane.map(|_| oneshot::channel()).unzip();
                let written = async move {
                    if let Some(filed) = filed {
                        _ = filed.await;
                    }
                    written.await;
                };
                reply.body_mut().before_failure(written);
                return reply.body_mut().on_end(move |record| self.on_reply_end(history, record, filing));
            }
            Answer::TurnedAway { retry_after, .. } => (Some(*retry_after), false),
            Answer::OverBudget(_) => return,
            _ if !outcome.is_exhausted && outcome.cause != Some(Cause::Interrupted) => return,
            Answer::Reply(reply) => {
                (None, reply.headers().get("x-should-retry").is_some_and(|value| value == "false"))
            }
            Answer::Failed { is_final, .. } => (None, *is_final),
        };
        self.work(move |pending| pending.file(history, retry_after, is_final)).await;
        written.await;
    }

    /// `filing` is set for a body that needs a lane, and is dropped once its letter has been filed.
    fn on_reply_end(self, mut history: Vec<Record>, record: &Record, filing: Option<oneshot::Sender<()>>) {
        match record.attempt.fate {
            Fate::Finished => {
                if let Some(identity) = self.identity {
                    self.letters.journal.on_success(identity);
                }
            }
            Fate::Failed(_) => {
                history.push(record.clone());
                let Some(filing) = filing else { return self.file(history, None, false) };
                tokio::spawn(self.work(move |pending| {
                    pending.file(history, None, false);
                    drop(filing);
                }));
            }
            _ => {}
        }
    }

    async fn work<T: Send + 'static>(self, work: impl FnOnce(Self) -> T + Send + 'static) -> Option<T> {
        match self.lane {
            Some(lane) => lane.run(move || work(self)).await,
            None => Some(work(self)),
        }
    }

    fn file(self, mut history: Vec<Record>, retry_after: Option<Duration>, is_final: bool) {
        let decoded = self.decoded();
        let identity = self.identity.clone().unwrap_or_else(|| self.identity(&decoded));
        let body = self.rules.keeps_bodies.then(|| String::from_utf8(decoded.into_owned()).ok()).flatten();
        history.iter_mut().for_each(|record| self.rules.name_tenant(record));
        let failure =
            Failure { history, retry_after, is_final, continues_thread: self.continues_thread, body };
        self.letters.journal.on_failure(identity, failure);
    }

    fn decoded(&self) -> Cow<'_, [u8]> {
        let headers: HeaderMap = self.encoding.iter().map(|name| (CONTENT_ENCODING, name.clone())).collect();
        decode_request(&self.body, &headers).unwrap_or(Cow::Borrowed(&self.body))
    }

    fn identity(&self, decoded: &[u8]) -> Arc<CallIdentity> {
        Arc::new(CallIdentity {
            key: self.key,
            prompt: self.prompt,
            body: if decoded.is_empty() {
                self.settings
            } else {
                digest_request(decoded, &self.letters.hasher)
            },
            settings: self.settings,
            tenant: self.tenant.clone(),
            source: self.source.clone(),
            sdk_retries: self.sdk_retries,
            arrived_ms: self.arrived_ms,
            has_returned: AtomicBool::new(false),
        })
    }
}
