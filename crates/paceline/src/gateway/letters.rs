//! Tells the journal which calls failed, came back or made good an earlier failure.

use std::{
    borrow::Cow,
    collections::HashMap,
    io::Read,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderValue, header::CONTENT_ENCODING, request::Parts};
use paceline_claude::Hasher;
use paceline_core::{Cause, Digest, Fate, Record};
use paceline_governor::{Answer, Paced};
use paceline_journal::{Failure, Journal, LONGEST_WAIT, Source, Visit};
use serde_json::Value;
use tokio::{sync::oneshot, time::timeout};

use super::{Outcome, READ_IN_PLACE, bodies::LARGEST_BODY};

/// The gateway's side of the journal.
pub struct Clerk {
    pub journal: Journal,
    /// With this machine's own secret.
    pub hasher: Hasher,
    pub is_in_fleet: bool,
    pub keeps_bodies: bool,
    /// The names of the configured tenants.
    pub tenants: HashMap<Digest, Arc<str>>,
}

/// A call under way. Its body is looked at only if it fails, or if a letter may match it.
pub(super) struct Case {
    clerk: Arc<Clerk>,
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
    visit: Option<Arc<Visit>>,
}

impl Clerk {
    /// Puts the configured tenant's name before the one that the caller gave.
    pub fn name_tenant(&self, record: &mut Record) {
        if let Some(configured) = self.tenants.get(&record.attempt.account) {
            let named = record.details.tenant.take();
            let joined = named.map(|named| format!("{configured}/{named}").into());
            record.details.tenant = joined.or_else(|| Some(configured.clone()));
        }
    }

    /// A fleet's hashes may have no secret, and in a copied journal would confirm a guessed prompt.
    pub fn blind(&self, digest: Digest) -> Digest {
        if self.is_in_fleet { self.hasher.digest(&digest.0.to_le_bytes()) } else { digest }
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
        call: &Paced,
        head: &Parts,
        body: &Bytes,
        source: Option<Source>,
    ) -> Option<Case> {
        if !self.journal.is_on() {
            return None;
        }
        let case = Case {
            clerk: self.clone(),
            key: self.blind(call.caller().key),
            prompt: self.blind(call.prompt_digest()),
            tenant: call.tenant(),
            source,
            sdk_retries: call.caller().retry_count,
            arrived_ms: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64),
            settings: self.blind(call.settings),
            continues_thread: call.continues_thread(),
            body: body.clone(),
            encoding: head.headers.get(CONTENT_ENCODING).cloned(),
            visit: None,
        };
        if !self.journal.may_have_letter(case.prompt) {
            return Some(case);
        }
        let arrive = |case: Case| {
            let visit = case.visit(case.parse().1);
            case.clerk.journal.on_arrival(visit.clone());
            Case { visit: Some(visit), ..case }
        };
        case.work(arrive).await
    }
}

impl Case {
    /// A failure is committed by the time this ends, and so before the caller hears of it.
    pub async fn conclude(mut self, outcome: &mut Outcome) {
        let (clerk, history) = (self.clerk.clone(), std::mem::take(&mut outcome.history));
        let written = async move { clerk.written().await };
        let (retry_after, is_final) = match &mut outcome.answer {
            Answer::Reply(reply) if outcome.cause.is_none() => {
                // A stream may last minutes, and neither its body nor the buffer behind a header must.
                if !self.clerk.keeps_bodies {
                    (self.body, self.encoding) = Default::default();
                }
                return reply.body_mut().on_end(move |record| self.on_reply_end(history, record), written);
            }
            Answer::TurnedAway { retry_after, .. } => (Some(*retry_after), false),
            _ if !outcome.is_exhausted && outcome.cause != Some(Cause::Interrupted) => return,
            Answer::Reply(reply) => {
                (None, reply.headers().get("x-should-retry").is_some_and(|value| value == "false"))
            }
            Answer::Failed { is_final, .. } => (None, *is_final),
        };
        self.work(move |case| case.file(history, retry_after, is_final)).await;
        written.await;
    }

    fn on_reply_end(self, mut history: Vec<Record>, record: &Record) {
        match record.attempt.fate {
            Fate::Finished => self.visit.into_iter().for_each(|visit| self.clerk.journal.on_success(visit)),
            Fate::Failed(_) => {
                history.push(record.clone());
                self.file(history, None, false);
            }
            _ => {}
        }
    }

    async fn work<T: Send + 'static>(self, work: impl FnOnce(Self) -> T + Send + 'static) -> Option<T> {
        if self.body.len() <= READ_IN_PLACE && self.encoding.is_none() {
            return Some(work(self));
        }
        tokio::task::spawn_blocking(move || work(self)).await.ok()
    }

    fn file(self, mut history: Vec<Record>, retry_after: Option<Duration>, is_final: bool) {
        let (text, request) = self.parse();
        let body = text.filter(|_| self.clerk.keeps_bodies).map(Cow::into_owned);
        let visit = self.visit.clone().unwrap_or_else(|| self.visit(request));
        history.iter_mut().for_each(|record| self.clerk.name_tenant(record));
        let failure =
            Failure { history, retry_after, is_final, continues_thread: self.continues_thread, body };
        self.clerk.journal.on_failure(visit, failure);
    }

    fn parse(&self) -> (Option<Cow<'_, str>>, Option<Value>) {
        let inflate = |decoder: &mut dyn Read| {
            std::io::read_to_string(decoder.take(LARGEST_BODY as u64)).ok().map(Cow::Owned)
        };
        let text = match &self.encoding {
            Some(encoding) if encoding != "identity" => inflate(&mut MultiGzDecoder::new(&*self.body))
                .or_else(|| inflate(&mut ZlibDecoder::new(&*self.body))),
            _ => str::from_utf8(&self.body).ok().map(Cow::Borrowed),
        };
        let request = text.as_deref().and_then(|text| serde_json::from_str(text).ok());
        (text, request)
    }

    /// A body that only the API can parse is known by its bytes.
    fn visit(&self, request: Option<Value>) -> Arc<Visit> {
        let canonical = request.map(|mut request| {
            request.as_object_mut().map(|members| members.remove("stream"));
            request.sort_all_objects();
            request.to_string()
        });
        let known_by = canonical.as_ref().map_or(&*self.body, |text| text.as_bytes());
        Arc::new(Visit {
            key: self.key,
            prompt: self.prompt,
            body: if known_by.is_empty() { self.settings } else { self.clerk.hasher.digest(known_by) },
            settings: self.settings,
            tenant: self.tenant.clone(),
            source: self.source.clone(),
            sdk_retries: self.sdk_retries,
            arrived_ms: self.arrived_ms,
            has_returned: AtomicBool::new(false),
        })
    }
}
