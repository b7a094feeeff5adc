//! One call's claim on the budgets. However the call ends, dropping its reservation settles it, once.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue};
use paceline_claude::{Opening, ReplyReader, read_head};
use paceline_core::{
    CacheAction, CallId, Cause, Details, Ending, Fate, Head, Model, Record, Refusal, Shed, Time, Verdict,
};
use tokio::{runtime::Handle, sync::oneshot, time::Instant};

use crate::{
    Additions, Call, OwnError,
    auto_cache::Marking,
    budgets,
    call::{OnRecord, OnRefusal},
    driver::{Inner, State},
    record,
};

/// Streamed tokens between reports to the core, which would otherwise be locked for every event.
const REPORT_EVERY: u64 = 64;
/// As long as the official SDKs wait for a stream's next byte.
pub(crate) const NOTABLE_SILENCE: Duration = Duration::from_secs(300);

type Report = Box<dyn FnOnce(&Record) + Send + Sync>;

enum Stage {
    Waiting,
    Sent,
    Replying { reader: Box<ReplyReader>, reported: Option<u64> },
    Rejected,
}

pub(crate) struct Reservation {
    inner: Arc<Inner>,
    id: CallId,
    model: Model,
    verdict: oneshot::Receiver<Verdict>,
    stage: Stage,
    /// The body has ended, and should have stated its final usage.
    owes_usage: bool,
    has_ended: bool,
    /// Since when its stream has brought no output.
    quiet_since: Option<Instant>,
    pub details: Details,
    on_refusal: Option<OnRefusal>,
    on_record: Option<OnRecord>,
    /// It may count against a tenant's budgets.
    is_priced: bool,
    pub marking: Option<Marking>,
    pub on_end: Vec<Report>,
}

impl Reservation {
    /// Boxed, because it is moved many times with its reply.
    pub fn request(
        inner: Arc<Inner>,
        Call { caller, request, bytes, details, on_refusal, on_record, marking, .. }: Call,
    ) -> Box<Self> {
        let model = request.model.clone();
        let (waiter, verdict) = oneshot::channel();
        let id = inner.act(|state, now| {
            if let Ok(runtime) = Handle::try_current() {
                inner.ensure_timer(state, &runtime);
            }
            if caller.price.is_some() {
                state.pacer.set_day(budgets::today());
            }
            let id = state.pacer.submit(now, caller, request, bytes);
            state.waiters.insert(id, waiter);
            id
        });
        Box::new(Self {
            inner,
            id,
            model,
            verdict,
            stage: Stage::Waiting,
            owes_usage: false,
            has_ended: false,
            quiet_since: None,
            details,
            on_refusal,
            on_record,
            is_priced: caller.price.is_some(),
            marking,
            on_end: Vec::new(),
        })
    }

    pub async fn verdict(&mut self) -> Verdict {
        let verdict =
            (&mut self.verdict).await.expect("the governor outlives its reservations and answers each");
        if matches!(verdict, Verdict::Send { .. }) {
            self.stage = Stage::Sent;
        }
        verdict
    }

    /// For the attempt that is about to leave.
    pub fn additions(&mut self) -> Additions {
        let Some(marking) = &mut self.marking else { return Additions::default() };
        let additions = marking.on_send();
        self.details.auto_cache = Some(marking.action);
        additions
    }

    pub fn is_marked(&self) -> bool {
        self.marking.as_ref().is_some_and(|marking| marking.action == CacheAction::Marked)
    }

    /// What its breakpoints saved is still to be seen.
    pub fn awaits_savings(&self) -> bool {
        matches!(&self.stage, Stage::Replying { reader, .. } if self.is_marked() && reader.usage().is_none())
    }

    pub fn describe_marking(&self) -> Option<HeaderValue> {
        let Stage::Replying { reader, .. } = &self.stage else { return None };
        self.marking.as_ref()?.describe(reader.usage().map(|usage| usage.tokens), reader.bill())
    }

    pub fn read_head(&self, headers: &HeaderMap) -> Head {
        read_head(headers, self.model.fast, &self.inner.hasher)
    }

    /// Another verdict follows.
    pub fn on_refusal(&mut self, head: &Head, refusal: &Refusal) -> Option<Record> {
        if let Some(report) = &self.on_refusal {
            report(refusal.cause, self.details.message.as_deref());
        }
        if let Some(marking) = self.marking.as_mut().filter(|_| refusal.cause == Cause::ServerError) {
            marking.leave_out_markers();
        }
        let (waiter, verdict) = oneshot::channel();
        self.verdict = verdict;
        self.stage = Stage::Waiting;
        self.end_attempt(|state, now, id| {
            if state.has_failed {
                _ = waiter.send(Verdict::Relay {
                    cause: refusal.cause,
                    is_final: false,
                    is_exhausted: false,
                });
            } else {
                state.waiters.insert(id, waiter);
                state.pacer.on_refusal(now, id, head, refusal);
            }
        })
    }

    /// Gives the core an event that ends an attempt, and passes on the record of that.
    fn end_attempt(&mut self, event: impl FnOnce(&mut State, Time, CallId)) -> Option<Record> {
        let id = self.id;
        let attempt = self
            .inner
            .act_then(|state, now| event(state, now, id), |state, ()| state.attempts.remove(&id))?;
        let recorder = self.inner.recorder.get()?;
        let mut record = Record {
            ended_ms: record::now_ms(),
            call: id.number(),
            attempt: *attempt,
            details: record::take(&mut self.details),
        };
        // Only a failure is part of a history that anyone needs.
        let kept = (record.attempt.fate != Fate::Finished).then(|| record.clone());
        if let Some(report) = &self.on_record {
            report(&record);
        }
        self.on_end.drain(..).for_each(|report| report(&record));
        let shares =
            if let Stage::Replying { reader, .. } = &self.stage { reader.shares() } else { Vec::new() };
        let shares: Vec<_> = shares.into_iter().map(|share| record::split_off(&mut record, share)).collect();
        recorder(record);
        shares.into_iter().for_each(|share| recorder(share));
        kept
    }

    /// For a call that has just been turned away, if a budget is why.
    pub fn budget_error(&self, reason: Shed) -> Option<OwnError> {
        let tenant = |state: &mut State, _| state.pacer.tenant(state.attempts.get(&self.id)?.account);
        let tenant = reason.is_budget().then(|| self.inner.act(tenant))??;
        Some(budgets::spent_error(reason, &tenant))
    }

    /// What its reply so far takes from its tenant's budgets.
    fn billed_usd(&self) -> Option<f64> {
        let Stage::Replying { reader, .. } = &self.stage else { return None };
        let highest = || Some(budgets::highest_cost(&self.inner.models(), self.model.fast, &reader.usage()?));
        self.details.cost_usd.or_else(highest)
    }

    /// The record of a call that was turned away.
    pub fn on_turn_away(&mut self) -> Option<Record> {
        self.end_attempt(|_, _, _| {})
    }

    pub fn on_rejection(&mut self, head: &Head) {
        self.stage = Stage::Rejected;
        self.inner.act(|state, now| state.pacer.on_head(now, self.id, head, false));
    }

    pub fn on_success(&mut self, head: &Head, headers: &HeaderMap) {
        let reader = ReplyReader::new(headers, &self.model, self.inner.models(), self.inner.hasher.clone());
        if let Some(marking) = &mut self.marking {
            marking.on_accepted();
        }
        self.stage = Stage::Replying { reader: Box::new(reader), reported: None };
        self.inner.act(|state, now| state.pacer.on_head(now, self.id, head, true));
    }

    pub fn on_bytes(&mut self, bytes: &[u8]) {
        let Stage::Replying { reader, reported } = &mut self.stage else { return };
        let before = reader.streamed_tokens();
        reader.feed(bytes);
        let streamed = reader.streamed_tokens();
        match (*reported, reader.is_complete()) {
            (None, false) => {
                if let Some(usage) = reader.usage() {
                    *reported = Some(0);
                    self.inner.act(|state, now| state.pacer.on_prompt_usage(now, self.id, &usage.tokens));
                }
            }
            (Some(last), false) if streamed >= last + REPORT_EVERY => {
                *reported = Some(streamed);
                self.inner.act(|state, now| state.pacer.on_output(now, self.id, streamed));
            }
            _ => {}
        }
        if streamed > before {
            self.quiet_since = None;
        } else if self.quiet_since.get_or_insert_with(Instant::now).elapsed() >= NOTABLE_SILENCE {
            self.quiet_since = Some(Instant::now());
            self.report_silence("only pings, as in long hidden thinking,");
        }
    }

    pub fn report_silence(&self, what: &str) {
        if self.inner.log.allows_line() {
            let minutes = NOTABLE_SILENCE.as_secs() / 60;
            tracing::warn!("{}: a call has had {what} for {minutes} minutes; still waiting", self.model.pool);
        }
    }

    pub fn on_last_byte(&mut self, is_cut: bool) {
        if let Stage::Replying { reader, .. } = &mut self.stage {
            reader.finish();
            self.has_ended = true;
            self.owes_usage = is_cut || reader.is_unfinished_json() || reader.usage().is_some();
        }
    }

    /// For a body that has ended. If only its connection's closing marked that, any stream is suspect.
    pub fn is_cut_stream(&self, is_unframed: bool) -> bool {
        let Stage::Replying { reader, .. } = &self.stage else { return false };
        reader.is_unfinished_stream() && (is_unframed || reader.has_started_message())
    }

    /// Why a reply that began well has failed, if it has.
    pub fn failure(&self) -> Option<Cause> {
        let Stage::Replying { reader, .. } = &self.stage else { return None };
        let is_cut = self.owes_usage && !reader.is_complete();
        reader.failure().or(is_cut.then_some(Cause::Interrupted))
    }

    pub fn opening(&self) -> Opening {
        match &self.stage {
            Stage::Replying { reader, .. } => reader.opening(),
            _ => Opening::Began,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let ending = match &self.stage {
            Stage::Rejected => Ending::Rejected,
            Stage::Waiting | Stage::Sent => Ending::Abandoned,
            Stage::Replying { reader, .. } => {
                match (self.model.fast, reader.ran_fast()) {
                    (true, Some(false)) => {
                        _ = self.inner.standard_speed_only().insert(self.model.name.clone())
                    }
                    // What was taken for the model's way was one call's fallback.
                    (false, Some(true)) => _ = self.inner.standard_speed_only().remove(&self.model.name),
                    _ => {}
                }
                let bill = reader.bill();
                self.details.cost_usd = bill.map(|bill| bill.cost);
                if let Some(marking) = &self.marking {
                    if let Some(usage) = reader.usage() {
                        marking.on_usage(&usage.tokens);
                    }
                    self.details.auto_cache_saved_usd = marking.saved(bill);
                }
                let is_cut_off = || {
                    !self.has_ended
                        && !reader.is_complete()
                        && self.inner.act(|state, _| state.is_cutting_off)
                };
                let failure = self.failure().or_else(|| is_cut_off().then_some(Cause::Interrupted));
                if let Some(cause) = failure.filter(|_| self.inner.log.allows_line()) {
                    tracing::warn!("{}: a reply failed after it began ({})", self.model.pool, cause.name());
                }
                match (failure, reader.usage().filter(|_| reader.is_complete())) {
                    (Some(cause), _) => Ending::Failed(cause),
                    (None, Some(usage)) => Ending::Complete(usage),
                    (None, None) if self.has_ended => Ending::Unmeasured,
                    (None, None) => Ending::Abandoned,
                }
            }
        };
        let billed_usd = self.is_priced.then(|| self.billed_usd()).flatten();
        let streamed = match &self.stage {
            Stage::Replying { reader, .. } if !reader.is_complete() => reader.streamed_tokens(),
            _ => 0,
        };
        self.end_attempt(|state, now, id| {
            if streamed > 0 {
                state.pacer.on_output(now, id, streamed);
            }
            if let Some(usd) = billed_usd {
                state.pacer.set_day(budgets::today());
                state.pacer.on_bill(id, usd);
            }
            state.waiters.remove(&id);
            state.pacer.on_end(now, id, ending);
        });
    }
}
