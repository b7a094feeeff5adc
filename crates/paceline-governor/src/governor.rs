//! All that a program can ask of a governor.

use std::{fmt::Display, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body;
use paceline_claude::{CallReading, Habits, Models, read_call, read_caller};
use paceline_core::{Caller, Details, FleetStatus, Memory, Policy, PoolStatus, Spent, TenantStatus};

use crate::{
    Additions, AutoCache, Builder, Call, Controls, Failure, Options, Outcome, Permit, Recorder, Store,
    StoreError, TurnedAway,
    auto_cache::Marking,
    budgets,
    controls::LONGEST_DEADLINE,
    driver::{Inner, Settings},
    exchange, fleet,
    reservation::Reservation,
};

/// Paces the calls to one API. Make one for the program and clone it: clones share their budgets and queue.
#[derive(Clone)]
pub struct Governor(pub(crate) Arc<Inner>);

impl Governor {
    /// One with the default settings.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    #[expect(clippy::new_without_default, reason = "`default` would not be expected to need a runtime")]
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// Waits for the turn of a Messages request with these headers, of which the key matters most, and this
    /// body. Dropping the future gives up its place.
    ///
    /// ```
    /// # async fn send(_: &http::HeaderMap, _: &[u8]) -> std::io::Result<http::Response<Vec<u8>>> { Ok(Default::default()) }
    /// # async fn example(governor: paceline_governor::Governor, headers: http::HeaderMap, body: &[u8])
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let mut permit = governor.permit(&headers, body).await?;
    /// let reply = loop {
    ///     let reply = send(&headers, body).await?;
    ///     permit.on_head(reply.status(), reply.headers());
    ///     permit.on_bytes(reply.body());
    ///     let Some(next) = permit.finish().await else { break reply };
    ///     permit = next;
    /// };
    /// # Ok(()) }
    /// ```
    pub async fn permit(&self, headers: &HeaderMap, body: &[u8]) -> Result<Permit, TurnedAway> {
        self.permit_with(headers, body, &Options::default()).await
    }

    /// [`Governor::permit`], with a priority, a tenant or a deadline.
    pub async fn permit_with(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        options: &Options,
    ) -> Result<Permit, TurnedAway> {
        // Its holder sends the body, so nothing can be added to that.
        let controls =
            Controls { options: options.clone(), auto_cache: Some(AutoCache::Off), ..Controls::default() };
        let call = self.read(headers, body, &controls);
        Permit::wait(call.map(|call| Reservation::request(self.0.clone(), call))).await
    }

    /// Reads a call for [`Governor::send`]. `None` if the body is not a Messages request, which is for the API
    /// to say. Takes time in proportion to the body.
    pub fn read(&self, headers: &HeaderMap, body: &[u8], controls: &Controls) -> Option<Call> {
        let hasher = &self.0.hasher;
        let Settings { models, may_auto_cache, has_tenants } = &**self.0.settings.load();
        let Controls { options, auto_cache, account, waited } = controls;
        let asked = auto_cache.as_ref().map(|choice| *choice != AutoCache::Off);
        let adds_breakpoints = asked.unwrap_or(*may_auto_cache) && {
            let caller = Caller { account: *account, ..read_caller(headers, false, hasher) };
            self.0.act(|state, _| state.pacer.adds_breakpoints(&caller, asked))
        };
        let CallReading { mut request, settings, layout } =
            read_call(body, headers, models, hasher, Some(&self.0.histories), adds_breakpoints)?;
        if request.model.fast && self.0.standard_speed_only().contains(&request.model.name) {
            request.model = models.model(&request.model.name, false);
        }
        let caller = Caller {
            account: *account,
            price: has_tenants.then(|| budgets::price(models, &request)),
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
        let choice = auto_cache.as_ref().unwrap_or(&AutoCache::On);
        let marking =
            layout.map(|layout| Marking::plan(&self.0, choice, &caller, &mut request, layout, body));
        let mut call = Call {
            caller,
            request,
            settings,
            bytes: body.len() as u64,
            details,
            long_waits: Habits::of(headers).long_waits,
            on_refusal: None,
            on_record: None,
            marking,
        };
        call.count_wait(*waited);
        Some(call)
    }

    /// Sends the call through `transport` when its turn comes, and again while that is safe and of
    /// use. Dropping the future or the reply's body gives up the call's place or reservation. `transport` sends the
    /// body that [`Additions::apply`] gives.
    pub async fn send<B, E, F>(&self, call: Call, transport: impl FnMut(Additions) -> F) -> Outcome<B, E>
    where
        B: Body<Data = Bytes> + Unpin,
        E: Display,
        F: Future<Output = Result<Response<B>, Failure<E>>>,
    {
        exchange::send(&self.0, call, transport).await
    }

    /// Its model table, with the prices.
    pub fn models(&self) -> Arc<Models> {
        self.0.models()
    }

    /// Replaces the policy and the model table. No call is dropped, and nothing learned or spent is forgotten.
    pub fn reconfigure(&self, policy: Policy, models: Models) {
        self.0.settings.store(Settings::new(&policy, models));
        self.0.act(|state, now| state.pacer.set_policy(now, policy));
    }

    /// What each of the policy's tenants has spent, against its budgets.
    pub fn tenants(&self) -> Vec<TenantStatus> {
        self.0.act(|state, _| {
            state.pacer.set_day(budgets::today());
            state.pacer.tenants()
        })
    }

    /// Waits until a tenant's spending has changed since [`Governor::spending`] last gave it.
    pub async fn spending_changed(&self) {
        while !self.0.act(|state, _| state.pacer.has_new_spending()) {
            self.0.spending_changed.notified().await;
        }
    }

    /// What the tenants have spent, for [`Governor::recall_spending`] in a later run.
    pub fn spending(&self) -> Vec<Spent> {
        self.0.act(|state, _| state.pacer.take_spending())
    }

    /// Counts what earlier runs have spent against the tenants' budgets.
    pub fn recall_spending(&self, spent: &[Spent]) {
        self.0.act(|state, _| state.pacer.recall_spending(spent));
    }

    /// Has every attempt from now on reported to `recorder`. Only the first one set counts.
    pub fn record_with(&self, recorder: Recorder) {
        _ = self.0.recorder.set(recorder);
    }

    /// The budgets and the line of each pool that knows a limit or has calls.
    pub fn status(&self) -> Vec<PoolStatus> {
        self.0.act(|state, now| state.pacer.status(now))
    }

    /// The calls that are queued or waiting to be retried.
    pub fn waiting_calls(&self) -> usize {
        self.0.act(|state, _| state.pacer.waiting_calls())
    }

    /// Whether the core has panicked, so that every call is turned away.
    pub fn has_failed(&self) -> bool {
        self.0.act(|state, _| state.has_failed)
    }

    /// Turns away the calls that wait, and all that come from now on. Running ones go on.
    pub fn drain(&self) {
        self.0.act(|state, now| state.pacer.drain(now));
    }

    /// Says that the program is about to drop the replies that still run. They are then recorded as
    /// interrupted, and not as left by their callers.
    pub fn expect_cut_off(&self) {
        self.0.act(|state, _| state.is_cutting_off = true);
    }

    /// What has been learned that is worth a [`Governor::recall`] in the next run.
    pub fn memory(&self) -> Memory {
        self.0.act(|state, _| state.pacer.memory())
    }

    /// Takes an earlier run's limits as a first guess. That run must have had the same [`Builder::hasher`].
    pub fn recall(&self, memory: Memory) {
        self.0.act(|state, now| state.pacer.recall(now, memory));
    }

    /// Shares the quota with every governor that joins the same store with the same
    /// [`Hasher::for_fleet`](paceline_claude::Hasher::for_fleet). Call it once, before any call is sent.
    ///
    /// A store that does not answer is no error: calls go on, and it is tried again until it does.
    pub async fn join(&self, store: Store, node_name: &str) -> Result<(), StoreError> {
        fleet::join(&self.0, store, node_name).await
    }

    /// Tells a fleet's other nodes that this one has stopped. Without it they find out after ten seconds.
    pub async fn leave(&self) {
        if let Some(membership) = self.0.act(|state, _| state.membership.take()) {
            membership.end().await;
        }
    }

    /// Whether it has joined a fleet whose Redis cannot be used just now.
    pub fn is_degraded(&self) -> bool {
        self.0.act(|state, _| state.pacer.is_degraded())
    }

    /// The nodes and their shares. `None` unless it has joined a fleet.
    pub fn fleet(&self) -> Option<FleetStatus> {
        self.0.act(|state, now| state.pacer.fleet_status(now))
    }
}
