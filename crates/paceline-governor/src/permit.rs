//! One call's claim on the budgets. However the call ends, dropping its permit settles it, once.

use std::sync::Arc;

use http::HeaderMap;
use paceline_claude::{Opening, ReplyReader, read_head};
use paceline_core::{CallId, Cause, Ending, Head, Model, Refusal, Verdict};
use tokio::sync::oneshot;

use crate::governor::{Inner, Paced};

/// Streamed tokens between reports to the core, which would otherwise be locked for every event.
const REPORT_EVERY: u64 = 64;

enum Stage {
    Waiting,
    Sent,
    Replying { reader: Box<ReplyReader>, reported: Option<u64> },
    Rejected,
}

pub(crate) struct Permit {
    inner: Arc<Inner>,
    id: CallId,
    model: Model,
    verdict: oneshot::Receiver<Verdict>,
    stage: Stage,
    /// The body has ended, and should have stated its final usage.
    owes_usage: bool,
    pub on_failure: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Permit {
    pub fn request(inner: Arc<Inner>, Paced { caller, request, bytes }: Paced) -> Self {
        let (model, (waiter, verdict)) = (request.model.clone(), oneshot::channel());
        let id = inner.act(|state, now| {
            let id = state.pacer.submit(now, caller, request, bytes);
            state.waiters.insert(id, waiter);
            id
        });
        Self { inner, id, model, verdict, stage: Stage::Waiting, owes_usage: false, on_failure: None }
    }

    pub async fn verdict(&mut self) -> Verdict {
        let verdict = (&mut self.verdict).await.expect("the governor outlives its permits and answers each");
        if matches!(verdict, Verdict::Send { .. }) {
            self.stage = Stage::Sent;
        }
        verdict
    }

    pub fn read_head(&self, headers: &HeaderMap) -> Head {
        read_head(headers, self.model.fast, &self.inner.hasher)
    }

    /// Another verdict follows.
    pub fn on_refusal(&mut self, head: &Head, refusal: &Refusal) {
        let (waiter, verdict) = oneshot::channel();
        (self.verdict, self.stage) = (verdict, Stage::Waiting);
        self.inner.act(|state, now| {
            state.waiters.insert(self.id, waiter);
            state.pacer.on_refusal(now, self.id, head, refusal);
        });
    }

    pub fn on_rejection(&mut self, head: &Head) {
        self.stage = Stage::Rejected;
        self.inner.act(|state, now| state.pacer.on_head(now, self.id, head, false));
    }

    pub fn on_success(&mut self, head: &Head, headers: &HeaderMap) {
        let reader =
            ReplyReader::new(headers, &self.model, self.inner.models.clone(), self.inner.hasher.clone());
        self.stage = Stage::Replying { reader: Box::new(reader), reported: None };
        self.inner.act(|state, now| state.pacer.on_head(now, self.id, head, true));
    }

    pub fn on_bytes(&mut self, bytes: &[u8]) {
        let Stage::Replying { reader, reported } = &mut self.stage else { return };
        reader.feed(bytes);
        let streamed = reader.streamed_tokens();
        match *reported {
            _ if reader.is_complete() => {}
            None => {
                let Some(usage) = reader.usage() else { return };
                *reported = Some(0);
                self.inner.act(|state, now| state.pacer.on_prompt_usage(now, self.id, &usage.tokens));
            }
            Some(last) if streamed >= last + REPORT_EVERY => {
                *reported = Some(streamed);
                self.inner.act(|state, now| state.pacer.on_output(now, self.id, streamed));
            }
            Some(_) => {}
        }
    }

    pub fn on_last_byte(&mut self, is_cut: bool) {
        if let Stage::Replying { reader, .. } = &mut self.stage {
            reader.finish();
            self.owes_usage = is_cut || reader.usage().is_some();
        }
    }

    pub fn opening(&self) -> Opening {
        match &self.stage {
            Stage::Replying { reader, .. } => reader.opening(),
            _ => Opening::Began,
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let ending = match &self.stage {
            // Told to go at the last moment, it still spent no tokens.
            Stage::Waiting | Stage::Rejected => Ending::Rejected,
            Stage::Sent => Ending::Unmeasured,
            Stage::Replying { reader, .. } => {
                let cut = (self.owes_usage && !reader.is_complete()).then_some(Cause::Interrupted);
                if let Some(cause) = reader.failure().or(cut) {
                    tracing::warn!("{}: a reply failed after it began ({})", self.model.pool, cause.name());
                    self.on_failure.take().into_iter().for_each(|report| report());
                }
                reader.usage().filter(|_| reader.is_complete()).map_or(Ending::Unmeasured, Ending::Complete)
            }
        };
        self.inner.act(|state, now| {
            state.waiters.remove(&self.id);
            state.pacer.on_end(now, self.id, ending);
        });
    }
}
