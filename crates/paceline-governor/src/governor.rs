//! The core behind a lock, with a clock and one timer.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use http::HeaderMap;
use paceline_claude::{HEADER_PRECISION, Hasher, Models, read_call, read_caller};
use paceline_core::{
    Action, Attempt, CallId, Caller, Cursor, Details, Digest, Memory, Notice, Pacer, Policy, PoolStatus,
    Request, Shed, Time, Verdict,
};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::{Options, Recorder, controls::LONGEST_DEADLINE, fleet::Membership, log_budget::LogBudget};

/// The core's clock starts here, so that a fleet's history fits before it.
const CLOCK_START: Duration = Duration::from_secs(1_000);

/// A Messages call, read and ready for [`Governor::send`].
#[derive(Debug)]
pub struct Paced {
    pub(crate) caller: Caller,
    pub(crate) request: Request,
    /// Of what the request holds besides its prompt.
    pub settings: Digest,
    pub(crate) bytes: u64,
    pub(crate) details: Details,
}

impl Paced {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// For a caller that copes with outages by itself.
    pub fn set_outage_patience(&mut self, patience: Duration) {
        self.caller.outage_patience = Some(patience);
    }

    pub fn continues_thread(&self) -> bool {
        self.request.prompt.continues.is_some()
    }

    /// As the caller named it.
    pub fn tenant(&self) -> Option<Arc<str>> {
        self.details.tenant.clone()
    }

    /// Equal for calls with one key and one prompt, however their JSON is laid out.
    pub fn prompt_digest(&self) -> Digest {
        let prompt = self.request.prompt.prefixes.last().map_or(0, |whole| whole.digest.0);
        Digest(prompt ^ self.caller.key.0.rotate_left(42))
    }
}

pub(crate) struct State {
    pub pacer: Pacer,
    pub waiters: HashMap<CallId, oneshot::Sender<Verdict>>,
    /// For each call's reservation to add its details to.
    pub attempts: HashMap<CallId, Box<Attempt>>,
    /// When the timer task will next wake by itself.
    alarm: Option<Time>,
    /// The time and the entry that the task which talks to the store is waiting for.
    pub awaited: (Option<Time>, Option<Cursor>),
    pub membership: Option<Membership>,
    /// The core has panicked.
    pub has_failed: bool,
}

impl State {
    /// What the core knew can no longer be trusted. Every call is turned away, so that none waits for ever.
    fn fail(&mut self) {
        self.has_failed = true;
        self.pacer = Pacer::new(Policy::default(), HEADER_PRECISION, 0);
        self.pacer.drain(Time::default());
        for (_, waiter) in self.waiters.drain() {
            let retry_after = Duration::from_secs(1);
            _ = waiter.send(Verdict::TurnAway { reason: Shed::ShuttingDown, waited_for: None, retry_after });
        }
    }
}

pub(crate) struct Inner {
    state: Mutex<State>,
    epoch: Instant,
    reset_alarm: Arc<Notify>,
    pub exchange_due: Arc<Notify>,
    pub models: Arc<Models>,
    pub hasher: Hasher,
    pub recorder: OnceLock<Recorder>,
    pub log: LogBudget,
    /// Models that were asked for fast mode, and ran at standard speed.
    standard_speed_only: Mutex<HashSet<Arc<str>>>,
}

/// Paces the calls to one API. Make one for the program and clone it: clones share their budgets and queue.
#[derive(Clone)]
pub struct Governor(pub(crate) Arc<Inner>);

#[doc(hidden)]
impl Governor {
    pub fn from_parts(policy: Policy, models: Models, hasher: Hasher, seed: u64) -> Self {
        let state = State {
            pacer: Pacer::new(policy, HEADER_PRECISION, seed),
            waiters: HashMap::default(),
            attempts: HashMap::default(),
            alarm: None,
            awaited: (None, None),
            membership: None,
            has_failed: false,
        };
        let (state, models, reset_alarm) = (Mutex::new(state), Arc::new(models), Arc::new(Notify::new()));
        let inner = Arc::new(Inner {
            state,
            epoch: Instant::now(),
            reset_alarm: reset_alarm.clone(),
            exchange_due: Arc::default(),
            models,
            hasher,
            recorder: OnceLock::new(),
            log: LogBudget::new(),
            standard_speed_only: Mutex::default(),
        });
        tokio::spawn(keep_time(Arc::downgrade(&inner), reset_alarm));
        Self(inner)
    }

    /// `None` if the body is not a Messages request, which is for the API to say. Takes time in
    /// proportion to the body.
    pub fn read(&self, headers: &HeaderMap, body: &[u8], options: &Options) -> Option<Paced> {
        let Inner { models, hasher, .. } = &*self.0;
        let (mut request, settings) = read_call(body, headers, models, hasher)?;
        if request.model.fast && self.0.standard_speed_only().contains(&request.model.name) {
            request.model = models.model(&request.model.name, false);
        }
        let caller = Caller {
            tenant: options.tenant.as_ref().map(|tenant| hasher.digest(tenant.as_bytes())),
            priority: options.priority.unwrap_or_default(),
            deadline: options.deadline.map(|deadline| deadline.min(LONGEST_DEADLINE)),
            ..read_caller(headers, request.model.fast, hasher)
        };
        let details = Details {
            model: request.model.name.clone(),
            tenant: options.tenant.as_deref().map(Into::into),
            ..Details::default()
        };
        Some(Paced { caller, request, settings, bytes: body.len() as u64, details })
    }

    /// Has every attempt from now on reported to `recorder`. Only the first one set counts.
    pub fn record_with(&self, recorder: Recorder) {
        _ = self.0.recorder.set(recorder);
    }

    pub fn status(&self) -> Vec<PoolStatus> {
        self.0.act(|state, now| state.pacer.status(now))
    }

    /// Turns away the calls that wait, and all that come from now on. Running ones go on.
    pub fn drain(&self) {
        self.0.act(|state, now| state.pacer.drain(now));
    }

    /// Whether the core has panicked, so that every call is turned away.
    pub fn has_failed(&self) -> bool {
        self.0.act(|state, _| state.has_failed)
    }

    pub fn waiting_calls(&self) -> usize {
        self.0.act(|state, _| state.pacer.waiting_calls())
    }

    /// What has been learned that is worth a [`Governor::recall`] in the next run.
    pub fn memory(&self) -> Memory {
        self.0.act(|state, _| state.pacer.memory())
    }

    pub fn recall(&self, memory: Memory) {
        self.0.act(|state, now| state.pacer.recall(now, memory));
    }
}

impl Inner {
    pub fn standard_speed_only(&self) -> MutexGuard<'_, HashSet<Arc<str>>> {
        self.standard_speed_only.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.epoch + Duration::from(time).saturating_sub(CLOCK_START)
    }

    /// Gives the core an event and carries out the actions that follow.
    pub fn act<T>(&self, event: impl FnOnce(&mut State, Time) -> T) -> T {
        self.act_then(event, |_, result| result)
    }

    /// `then` sees the state once the actions have been carried out.
    pub fn act_then<T, U>(
        &self,
        event: impl FnOnce(&mut State, Time) -> T,
        then: impl FnOnce(&mut State, T) -> U,
    ) -> U {
        let mut notices = Vec::new();
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // Read under the lock, so that the core never sees time run backwards.
        let now = (CLOCK_START + self.epoch.elapsed()).into();
        let result = catch_unwind(AssertUnwindSafe(|| event(&mut state, now))).unwrap_or_else(|panic| {
            tracing::error!("the pacer has failed; all calls are turned away until the program is restarted");
            state.fail();
            resume_unwind(panic)
        });
        while let Some(action) = state.pacer.poll_action() {
            match action {
                // A waiter that has gone ends its call as it is dropped.
                Action::Decide(id, verdict) => {
                    _ = state.waiters.remove(&id).map(|waiter| waiter.send(verdict))
                }
                Action::Record(id, attempt) => _ = state.attempts.insert(id, attempt),
                Action::Notify(pool, notice) => notices.push((pool, notice)),
            }
        }
        if let Some(wake) =
            state.pacer.next_wake().filter(|&wake| state.alarm.is_none_or(|alarm| wake < alarm))
        {
            state.alarm = Some(wake);
            self.reset_alarm.notify_one();
        }
        let awaited = (state.pacer.next_exchange(), state.pacer.awaited_news());
        // With no time, that task is in an exchange, and will look again by itself.
        if state.awaited.0.is_some() && std::mem::replace(&mut state.awaited, awaited) != awaited {
            self.exchange_due.notify_one();
        }
        let result = then(&mut state, result);
        drop(state);
        for (pool, notice) in notices.into_iter().filter(|_| self.log.allows_line()) {
            match notice {
                Notice::Refused { .. } | Notice::TurningAway(_) | Notice::OutageBegan(_) => {
                    tracing::warn!("{pool}: {notice}")
                }
                _ => tracing::info!("{pool}: {notice}"),
            }
        }
        result
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.exchange_due.notify_one();
        self.reset_alarm.notify_one();
    }
}

async fn keep_time(inner: Weak<Inner>, reset_alarm: Arc<Notify>) {
    let tick = |inner: Arc<Inner>| {
        let alarm = inner.act(|state, now| {
            state.pacer.on_time(now);
            state.alarm = state.pacer.next_wake();
            state.alarm
        });
        alarm.map(|alarm| inner.instant(alarm))
    };
    while let Some(alarm) = inner.upgrade().map(tick) {
        match alarm {
            Some(alarm) => _ = tokio::time::timeout_at(alarm, reset_alarm.notified()).await,
            None => reset_alarm.notified().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_panic_in_the_core_turns_every_call_away_and_shows() {
        let governor = Governor::builder().max_in_flight(1).build();
        let (headers, body) = (HeaderMap::new(), br#"{"model": "claude-sonnet-5"}"#);
        let _running = governor.permit(&headers, body).await.unwrap();
        let fail = async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            assert!(!governor.has_failed());
            catch_unwind(AssertUnwindSafe(|| governor.0.act(|_, _| panic!("on purpose"))))
        };
        let (waiting, _) = tokio::join!(governor.permit(&headers, body), fail);
        assert!(waiting.is_err() && governor.has_failed());
        assert!(governor.permit(&headers, body).await.is_err());
    }
}
