//! The API in virtual time: it admits or refuses calls, and follows each accepted one to its end.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
    mem,
    time::Duration,
};

use fastrand::Rng;

use crate::{
    cache::{Cache, Lookup},
    call::{Accepted, Call, CallId, Usage},
    flight::{Flight, Phase, Scope, Speed},
    gauges::{Gauges, Readings},
    hash,
    pool::{Cost, Pool},
    refusal::{RefusalKind, Refused},
    script::Script,
    settings::{Admission, InvalidSetting, Limits, RetryAfter, Settings},
    stats::Stats,
};

/// The Unix time that headers show at virtual time zero: 2027-01-01T00:00:00Z, a whole minute.
pub const VIRTUAL_EPOCH: u64 = 1_798_761_600;
const THROTTLED_KEY_WAIT: Duration = Duration::from_mins(1);

/// One organization's view of the API.
///
/// Time is an argument; one earlier than the last is taken as the last. Every accepted call must be given
/// to [`finish`](Self::finish) or [`cancel`](Self::cancel), and is in flight until then.
#[derive(Debug)]
pub struct Api {
    settings: Settings,
    epoch: u64,
    now: Duration,
    rng: Rng,
    serial: u64,
    pools: Vec<Pool>,
    pool_of_model: HashMap<String, usize>,
    cache: Cache,
    flights: HashMap<CallId, Flight>,
    /// When each flight next changes phase.
    agenda: BinaryHeap<Reverse<(Duration, CallId)>>,
    /// When each slot of a call that has ended comes free, soonest first.
    lagging_slots: VecDeque<Duration>,
    script: Script,
    stats: Stats,
}

/// A failure that a request asks for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Failure {
    Refusal(RefusalKind),
    BrokenStream,
}

/// Why a call is about to be refused.
#[derive(Clone, Copy)]
struct Obstacle {
    kind: RefusalKind,
    wait_seconds: f64,
    is_fault: bool,
}

impl Obstacle {
    fn fault(kind: RefusalKind) -> Self {
        Self { kind, wait_seconds: 1.0, is_fault: true }
    }
}

impl Api {
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        Self::with_epoch(settings, VIRTUAL_EPOCH)
    }

    pub(crate) fn with_epoch(settings: Settings, epoch: u64) -> Result<Self, InvalidSetting> {
        settings.validate()?;
        Ok(Self {
            rng: Rng::with_seed(settings.seed),
            settings,
            epoch,
            now: Duration::ZERO,
            serial: 0,
            pools: Vec::new(),
            pool_of_model: HashMap::new(),
            cache: Cache::default(),
            flights: HashMap::new(),
            agenda: BinaryHeap::new(),
            lagging_slots: VecDeque::new(),
            script: Script::default(),
            stats: Stats::default(),
        })
    }

    pub fn arrive(&mut self, now: Duration, call: &Call) -> Result<Accepted, Refused> {
        self.arrive_failing(now, call, None)
    }

    /// The rate-limit headers of a call in flight whose head goes out at `now`, if headers are on.
    pub fn gauges(&mut self, now: Duration, id: CallId) -> Option<Gauges> {
        self.run_agenda(now);
        let &Flight { scope, streamed, at_admission, .. } = self.flights.get(&id)?;
        if streamed {
            return self.show(at_admission);
        }
        let at_end = self.pool(scope).readings(scope.workspace);
        self.show(Readings { output: at_end.output, workspace: at_end.workspace, ..at_admission })
    }

    /// The reply has gone out, or has broken off as [`Accepted::broken`] said it would.
    pub fn finish(&mut self, now: Duration, id: CallId) {
        let Some(flight) = self.land(now, id) else { return };
        *if flight.accepted.broken { &mut self.stats.broken } else { &mut self.stats.finished } += 1;
        self.stats.last_reply_seconds = Some(self.now.as_secs_f64());
    }

    /// The caller has hung up. What was generated until now stays charged.
    pub fn cancel(&mut self, now: Duration, id: CallId) {
        self.stats.cancelled += u64::from(self.land(now, id).is_some());
    }

    /// Changes the limits of every model. Buckets keep their levels, up to the new limits.
    pub fn set_limits(&mut self, now: Duration, limits: Limits) -> Result<(), InvalidSetting> {
        Settings { rpm: limits.rpm, itpm: limits.itpm, otpm: limits.otpm, ..self.settings.clone() }
            .validate()?;
        self.run_agenda(now);
        self.apply_limits(limits);
        Ok(())
    }

    /// Lets time pass, so that [`stats`](Self::stats) includes the debt and outside traffic up to `now`.
    pub fn advance(&mut self, now: Duration) {
        self.run_agenda(now);
        self.pools.iter_mut().for_each(|pool| pool.advance(self.now));
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats { in_flight: self.flights.len() as u64, ..self.stats.clone() };
        self.pools.iter().for_each(|pool| pool.add_to(&mut stats));
        stats
    }

    pub(crate) fn is_unreachable(&self, now: Duration) -> bool {
        self.script.outage(now) == Some(RefusalKind::Unreachable)
    }

    /// A number for a request's id.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Like [`arrive`](Self::arrive), but a given failure happens whatever the settings say.
    pub fn arrive_failing(
        &mut self,
        now: Duration,
        call: &Call,
        failure: Option<Failure>,
    ) -> Result<Accepted, Refused> {
        self.run_agenda(now);
        if self.stats.first_arrival_seconds.is_none() {
            self.stats.first_arrival_seconds = Some(self.now.as_secs_f64());
            self.script = Script::starting(self.now, &self.settings);
        }
        let scope = self.scope(call);
        let minimum = self.pool(scope).cache_minimum;
        let cache_scope = hash::chain(scope.workspace, scope.pool as u64);
        let lookup = self.cache.look_up(self.now, cache_scope, call.prompt, minimum);
        let reserved_output =
            if self.settings.reserve_max_tokens { call.max_tokens.min(self.settings.otpm) } else { 0 };
        let input = lookup.usage.charged_input();
        let mistaken = if self.settings.estimate_cache_reads { lookup.usage.cache_read_tokens } else { 0 };
        let estimated_input = ((input + mistaken) as f64 * self.settings.input_estimate).round() as u64;
        let cost = Cost { input, estimated_input, reserved_output };

        let obstacle = match failure {
            Some(Failure::Refusal(kind)) => Some(Obstacle::fault(kind)),
            _ => self
                .scripted_fault(call)
                .or_else(|| self.limit_met(scope, cost))
                .or_else(|| self.chance_fault(call)),
        };
        if let Some(obstacle) = obstacle {
            return Err(self.refuse(call, scope, obstacle));
        }
        let broken = failure == Some(Failure::BrokenStream)
            || call.streamed && self.rng.f64() < self.settings.broken_stream_chance;
        Ok(self.accept(call, scope, cost, lookup, broken))
    }

    fn scope(&mut self, call: &Call) -> Scope {
        let pool = self.pool_of_model.get(call.model).copied().unwrap_or_else(|| {
            self.pool_of_model.insert(call.model.into(), self.pools.len());
            self.pools.push(Pool::new(self.now, call.model, &self.settings));
            self.pools.len() - 1
        });
        Scope { pool, workspace: hash::of_text(call.workspace) }
    }

    /// The scope's pool, brought up to the present.
    fn pool(&mut self, scope: Scope) -> &mut Pool {
        let pool = &mut self.pools[scope.pool];
        pool.advance_for(scope.workspace, self.now, &self.settings);
        pool
    }

    fn scripted_fault(&mut self, call: &Call) -> Option<Obstacle> {
        let kind = if let Some(kind) = self.script.outage(self.now) {
            kind
        } else if self.settings.failing_key.as_deref() == Some(call.key) {
            RefusalKind::ServerError
        } else if self.settings.throttled_key.as_deref() == Some(call.key) {
            RefusalKind::Key
        } else {
            self.script.take_stray(self.now)?
        };
        Some(Obstacle::fault(kind))
    }

    fn limit_met(&self, scope: Scope, cost: Cost) -> Option<Obstacle> {
        let settings = &self.settings;
        let spent = self.stats.charged_input() + self.stats.output_tokens;
        let (kind, wait_seconds) = if settings.spend_cap_tokens.is_some_and(|cap| spent >= cap) {
            (RefusalKind::SpendCap, 0.0)
        } else if settings.admission == Admission::Strict && cost.input > settings.itpm {
            (RefusalKind::Oversize, 0.0)
        } else if let Some(limit) = self.pools[scope.pool].obstacle(scope.workspace, cost, settings.admission)
        {
            limit
        } else if settings
            .concurrency
            .is_some_and(|cap| (self.flights.len() + self.lagging_slots.len()) as u64 >= cap)
        {
            (RefusalKind::Concurrency, 0.0)
        } else {
            return None;
        };
        Some(Obstacle { kind, wait_seconds, is_fault: false })
    }

    fn chance_fault(&mut self, call: &Call) -> Option<Obstacle> {
        let settings = &self.settings;
        let kind = if self.rng.f64() < settings.overload_chance {
            RefusalKind::Overloaded
        } else if call.streamed && self.rng.f64() < settings.stream_error_chance {
            RefusalKind::StreamError
        } else if settings.server_error_chance > 0.0 && self.rng.f64() < settings.server_error_chance {
            RefusalKind::ServerError
        } else if settings.refusal_chance > 0.0 && self.rng.f64() < settings.refusal_chance {
            RefusalKind::Requests
        } else {
            return None;
        };
        Some(Obstacle::fault(kind))
    }

    fn stated_wait(&mut self, obstacle: Obstacle) -> Option<Duration> {
        let style = match obstacle.kind {
            RefusalKind::Key => return Some(THROTTLED_KEY_WAIT),
            RefusalKind::InputRamp | RefusalKind::OutputRamp => self.settings.ramp_retry_after,
            kind if kind.is_timed() && self.settings.fixed_wait_seconds.is_some() => {
                return self.settings.fixed_wait_seconds.map(Duration::from_secs);
            }
            kind if kind.is_timed() => self.settings.retry_after,
            _ => RetryAfter::None,
        };
        match style {
            RetryAfter::True => Some(Duration::from_secs(obstacle.wait_seconds.ceil() as u64)),
            RetryAfter::Short => Some(Duration::from_secs(self.rng.u64(1..=2))),
            RetryAfter::None => None,
        }
    }

    fn refuse(&mut self, call: &Call, scope: Scope, obstacle: Obstacle) -> Refused {
        let kind = obstacle.kind;
        let retry_after = self.stated_wait(obstacle);
        *self.stats.refusals.entry(kind).or_default() += 1;
        let pool = &self.pools[scope.pool];
        let mut readings = pool.readings(scope.workspace);
        if kind == RefusalKind::Oversize {
            // Every recorded refusal of this kind shows a full input bucket.
            readings.input.level = readings.input.limit as f64;
            readings.input.full_at_seconds = self.now.as_secs_f64();
        }
        let has_gauges = kind.is_pacing_limit() || kind == RefusalKind::Oversize;
        Refused {
            kind,
            is_fault: obstacle.is_fault,
            retry_after,
            gauges: self.show(readings).filter(|_| has_gauges).map(Box::new),
            message: kind.message(call.model, &self.settings, pool.ramp_figures(kind)),
            workspace: (!self.settings.hide_organization).then(|| call.workspace.into()),
            is_vague: self.settings.vague_refusals,
            serial: self.next_serial(),
        }
    }

    fn accept(&mut self, call: &Call, scope: Scope, cost: Cost, lookup: Lookup, broken: bool) -> Accepted {
        let mut output_tokens = call.output_tokens.min(call.max_tokens);
        if broken {
            output_tokens = (output_tokens as f64 * self.rng.f64()).ceil() as u64;
        }
        let Speed { first_token, tokens_per_second } = if self.settings.speed_by_prompt {
            let seed =
                call.prompt.iter().fold(!self.settings.seed, |seed, block| hash::chain(seed, block.hash));
            Speed::draw(&self.settings, &mut Rng::with_seed(seed))
        } else {
            Speed::draw(&self.settings, &mut self.rng)
        };
        let first_token_at = self.now + first_token;
        let ends_at = first_token_at + Duration::from_secs_f64(output_tokens as f64 / tokens_per_second);
        let accepted = Accepted {
            id: CallId(self.next_serial()),
            usage: Usage { output_tokens, ..lookup.usage },
            first_byte_at: if call.streamed { first_token_at } else { ends_at },
            ends_at,
            broken,
        };

        let pool = &mut self.pools[scope.pool];
        pool.charge(scope.workspace, cost);
        let flight = Flight {
            scope,
            phase: Phase::Reading,
            accepted,
            streamed: call.streamed,
            first_token_at,
            tokens_per_second,
            admitted_at: self.now,
            cost,
            at_admission: pool.readings(scope.workspace),
            cache_writes: lookup.writes,
        };
        self.cache.store(self.now, lookup.renewed);
        self.flights.insert(accepted.id, flight);
        self.agenda.push(Reverse((first_token_at, accepted.id)));
        self.stats.count_admission(self.now, accepted.usage, self.flights.len());
        accepted
    }

    fn run_agenda(&mut self, now: Duration) {
        while let Some((at, limits)) = self.script.take_limit_change(now) {
            self.run_flights(at);
            self.apply_limits(limits);
        }
        self.run_flights(now);
    }

    fn apply_limits(&mut self, limits: Limits) {
        self.settings.rpm = limits.rpm;
        self.settings.itpm = limits.itpm;
        self.settings.otpm = limits.otpm;
        for pool in &mut self.pools {
            pool.advance(self.now);
            pool.set_limits(limits);
        }
    }

    fn run_flights(&mut self, now: Duration) {
        let until = now.max(self.now);
        while let Some(&Reverse((at, id))) = self.agenda.peek().filter(|Reverse((at, _))| *at <= until) {
            self.agenda.pop();
            self.now = at;
            match self.flights.get(&id).map(|flight| flight.phase) {
                Some(Phase::Reading) => self.start_generating(id),
                _ => self.stop_generating(id),
            }
        }
        self.now = until;
        while self.lagging_slots.pop_front_if(|free_at| *free_at <= until).is_some() {}
    }

    fn start_generating(&mut self, id: CallId) {
        let Some(flight) = self.flights.get_mut(&id) else { return };
        flight.phase = Phase::Generating;
        self.cache.store(self.now, mem::take(&mut flight.cache_writes));
        self.agenda.push(Reverse((flight.accepted.ends_at, id)));
        let &mut Flight { scope, tokens_per_second, admitted_at, cost, .. } = flight;
        self.pool(scope).correct_input(scope.workspace, admitted_at, cost);
        if !self.settings.reserve_max_tokens {
            self.pool(scope).add_generation(scope.workspace, tokens_per_second);
        }
    }

    fn stop_generating(&mut self, id: CallId) {
        let Some(flight) = self.flights.get_mut(&id).filter(|flight| flight.phase != Phase::Stopped) else {
            return;
        };
        let was = mem::replace(&mut flight.phase, Phase::Stopped);
        let generated = flight.generated_by(self.now);
        let &mut Flight { scope, tokens_per_second, admitted_at, cost, .. } = flight;
        if was == Phase::Reading {
            self.pool(scope).correct_input(scope.workspace, admitted_at, cost);
        }
        self.stats.output_tokens += generated;
        if self.settings.reserve_max_tokens {
            self.pool(scope).settle(scope.workspace, admitted_at, cost.reserved_output, generated);
        } else if was == Phase::Generating {
            self.pool(scope).add_generation(scope.workspace, -tokens_per_second);
        }
    }

    fn land(&mut self, now: Duration, id: CallId) -> Option<Flight> {
        self.run_agenda(now);
        self.stop_generating(id);
        let flight = self.flights.remove(&id)?;
        self.lagging_slots.push_back(self.now + Duration::from_secs_f64(self.settings.slot_lag_seconds));
        Some(flight)
    }

    fn show(&self, readings: Readings) -> Option<Gauges> {
        Gauges::show(readings, self.settings.headers, self.epoch, self.epoch + self.now.as_secs())
    }
}
