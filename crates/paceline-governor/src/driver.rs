//! The core behind a lock, with a clock and a timer.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use paceline_claude::{HEADER_PRECISION, Hasher, Histories, Models};
use paceline_core::{
    Action, Attempt, CachePlanner, CallId, Cursor, Notice, Pacer, Policy, Shed, Time, Verdict,
};
use tokio::{
    runtime::{self, Handle},
    sync::{Notify, oneshot},
    task::JoinHandle,
    time::Instant,
};

use crate::{Recorder, fleet::Membership, log_budget::LogBudget};

/// The core's clock starts here, so that a fleet's history fits before it.
const CLOCK_START: Duration = Duration::from_secs(1_000);

pub(crate) struct State {
    pub pacer: Pacer,
    pub waiters: HashMap<CallId, oneshot::Sender<Verdict>>,
    /// For each call's reservation to add its details to.
    pub attempts: HashMap<CallId, Box<Attempt>>,
    timer_tasks: Vec<(runtime::Id, JoinHandle<()>)>,
    /// When they will next wake by themselves.
    alarm: Option<Time>,
    /// The time and the entry that the task which talks to the store is waiting for.
    pub awaited: (Option<Time>, Option<Cursor>),
    pub membership: Option<Membership>,
    /// The core has panicked.
    pub has_failed: bool,
    /// Replies that are dropped now were cut by the program, and not left by their callers.
    pub is_cutting_off: bool,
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
    pub spending_changed: Notify,
    pub settings: ArcSwap<Settings>,
    pub hasher: Hasher,
    pub histories: Histories,
    pub recorder: OnceLock<Recorder>,
    pub log: LogBudget,
    pub has_had_reply: AtomicBool,
    /// Models that were asked for fast mode, and ran at standard speed.
    standard_speed_only: Mutex<HashSet<Arc<str>>>,
    cache_planner: Mutex<CachePlanner>,
}

/// What reading a call needs to know, without the core's lock.
pub(crate) struct Settings {
    pub models: Arc<Models>,
    /// The policy adds cache breakpoints to some calls that do not ask for it.
    pub may_auto_cache: bool,
    pub has_tenants: bool,
}

impl Settings {
    pub fn new(policy: &Policy, models: Models) -> Arc<Self> {
        Arc::new(Self {
            models: Arc::new(models),
            may_auto_cache: policy.auto_cache
                || policy.tenants.values().any(|tenant| tenant.auto_cache == Some(true)),
            has_tenants: !policy.tenants.is_empty(),
        })
    }
}

impl Inner {
    pub fn start(policy: Policy, models: Models, hasher: Hasher, seed: u64) -> Arc<Self> {
        let settings = ArcSwap::new(Settings::new(&policy, models));
        let state = State {
            pacer: Pacer::new(policy, HEADER_PRECISION, seed),
            waiters: HashMap::default(),
            attempts: HashMap::default(),
            timer_tasks: Vec::new(),
            alarm: None,
            awaited: (None, None),
            membership: None,
            has_failed: false,
            is_cutting_off: false,
        };
        let inner = Arc::new(Self {
            state: Mutex::new(state),
            epoch: Instant::now(),
            reset_alarm: Arc::default(),
            exchange_due: Arc::default(),
            spending_changed: Notify::new(),
            settings,
            histories: Histories::new(hasher.digest(&seed.to_le_bytes()).0),
            hasher,
            recorder: OnceLock::new(),
            log: LogBudget::new(),
            has_had_reply: false.into(),
            standard_speed_only: Mutex::default(),
            cache_planner: Mutex::default(),
        });
        let runtime = Handle::current();
        inner.act(|state, _| inner.ensure_timer(state, &runtime));
        inner
    }

    /// Each runtime that has calls gets a timer, since any other may end or stand idle while they wait.
    pub fn ensure_timer(self: &Arc<Self>, state: &mut State, runtime: &Handle) {
        state.timer_tasks.retain(|(_, task)| !task.is_finished());
        if !state.timer_tasks.iter().any(|&(id, _)| id == runtime.id()) {
            let task = runtime.spawn(keep_time(Arc::downgrade(self), self.reset_alarm.clone()));
            state.timer_tasks.push((runtime.id(), task));
        }
    }

    pub fn models(&self) -> Arc<Models> {
        self.settings.load().models.clone()
    }

    pub fn standard_speed_only(&self) -> MutexGuard<'_, HashSet<Arc<str>>> {
        self.standard_speed_only.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cache_planner(&self) -> MutexGuard<'_, CachePlanner> {
        self.cache_planner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Time {
        (CLOCK_START + self.epoch.elapsed()).into()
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
        let now = self.now();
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
            self.reset_alarm.notify_waiters();
        }
        let awaited = (state.pacer.next_exchange(), state.pacer.awaited_news());
        // With no time, that task is in an exchange, and will look again by itself.
        if state.awaited.0.is_some() && std::mem::replace(&mut state.awaited, awaited) != awaited {
            self.exchange_due.notify_one();
        }
        if state.pacer.has_new_spending() {
            self.spending_changed.notify_one();
        }
        let result = then(&mut state, result);
        drop(state);
        for (pool, notice) in notices.into_iter().filter(|_| self.log.allows_line()) {
            match notice {
                Notice::Refused { .. }
                | Notice::TurningAway(_)
                | Notice::BudgetSpent { .. }
                | Notice::OutageBegan(_) => {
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
        self.reset_alarm.notify_waiters();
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
    loop {
        // Made first, so that it hears of any change after the tick.
        let reset = reset_alarm.notified();
        match inner.upgrade().map(tick) {
            Some(Some(alarm)) => _ = tokio::time::timeout_at(alarm, reset).await,
            Some(None) => reset.await,
            None => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::*;
    use crate::Governor;

    #[tokio::test(start_paused = true)]
    async fn a_panic_in_the_core_turns_every_call_away_and_shows() {
        let governor = Governor::builder().max_in_flight(1).build();
        let (headers, body) = (HeaderMap::new(), br#"{"model": "claude-sonnet-5"}"#);
        let running = governor.permit(&headers, body).await.unwrap();
        let fail = async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            assert!(!governor.has_failed());
            catch_unwind(AssertUnwindSafe(|| governor.0.act(|_, _| panic!("on purpose"))))
        };
        let (waiting, _) = tokio::join!(governor.permit(&headers, body), fail);
        assert!(waiting.is_err() && governor.has_failed());
        assert!(governor.permit(&headers, body).await.is_err());
        assert!(tokio::time::timeout(Duration::from_secs(1), running.unreachable()).await.unwrap().is_none());
    }
}
