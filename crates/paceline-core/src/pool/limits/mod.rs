//! Everything that can hold a pool's calls back: the budgets that headers state, the operator's
//! ceilings, and the limits learned from refusals.

mod share;
mod status;

use std::collections::BTreeMap;

use share::Share;

use crate::{
    Cause, Ceilings, Digest, Dimension, Notice, Reading, Refusal, Time,
    amounts::Amounts,
    bucket::Bucket,
    hidden::{Burst, Ramp, RampRefusal, Spacing},
    ledger::{Budget, Demand, Ledger, Sample, Stamp, Wait},
};

const TOKENS: [Dimension; 2] = [Dimension::InputTokens, Dimension::OutputTokens];
/// A few real replies have no headers, so one such reply does not show that there are no limits.
const SILENT_REPLIES: u32 = 3;
/// How long the limit that one workspace was told is compared with another's.
const STATED_FOR: f64 = 120.0;
/// A workspace's budget that no reply has stated for this long has been lifted.
const WORKSPACE_LIMIT_FOR: f64 = 600.0;
/// Where replies name no workspace, each key stands for one.
const MOST_WORKSPACES: usize = 1_000;

#[derive(Debug, Default)]
struct Workspace {
    ledger: Ledger,
    /// The limits that its replies last stated, and when.
    stated: [(u64, Time); 4],
    /// The order of its last debit.
    last_used: u64,
}

/// The call that was refused.
#[derive(Clone, Copy)]
pub(super) struct Refused {
    pub sent: Stamp,
    pub cost: Amounts,
}

#[derive(Debug)]
pub(super) struct Limits {
    ledger: Ledger,
    workspaces: BTreeMap<Digest, Workspace>,
    settings: Ceilings,
    ceilings: [Option<Bucket>; 4],
    spacing: Spacing,
    successes: u32,
    /// Recent 429s that named no budget, less a little for each success.
    unnamed_refusals: f64,
    bursts: [Burst; 2],
    ramps: [Ramp; 2],
    share: Option<Share>,
    /// For the pool to pass on.
    pub notices: Vec<Notice>,
}

impl Limits {
    pub fn new(now: Time, settings: Ceilings) -> Self {
        let mut limits = Self {
            ledger: Ledger::default(),
            workspaces: BTreeMap::new(),
            settings,
            ceilings: Default::default(),
            spacing: Spacing::new(now),
            successes: 0,
            unnamed_refusals: 0.0,
            bursts: Default::default(),
            ramps: [settings.input_ramp, settings.output_ramp].map(|setting| Ramp::new(now, setting)),
            share: None,
            notices: Vec::new(),
        };
        limits.follow_limits(now, 0);
        limits
    }

    /// Per minute, as the API states it.
    pub fn stated(&self, dimension: Dimension) -> Option<f64> {
        self.ledger.budget(dimension).limit()
    }

    /// Per minute: the ceiling where the API states none.
    pub fn limit(&self, dimension: Dimension) -> Option<f64> {
        self.stated(dimension).or(self.ceilings[dimension as usize].as_ref().map(|ceiling| ceiling.capacity))
    }

    pub fn is_full(&self, now: Time, dimension: Dimension) -> bool {
        let budget = self.ledger.budget(dimension);
        budget.level(now).zip(budget.limit()).is_some_and(|(level, limit)| level >= 0.99 * limit)
    }

    pub fn recall(&mut self, now: Time, limits: [Option<u64>; 3]) {
        for (dimension, limit) in Dimension::ALL.into_iter().zip(limits) {
            if let Some(limit @ 1..) = limit {
                self.ledger.budget_mut(dimension).set_limit(now, limit as f64);
            }
        }
        self.follow_limits(now, 0);
    }

    /// Brings the ceilings and the spacing in line with the budgets.
    pub fn follow_limits(&mut self, now: Time, in_flight: usize) {
        for dimension in Dimension::ALL {
            if let Some(limit) = self.settings.on(dimension, self.stated(dimension)) {
                let first = || {
                    let mut ceiling = Bucket::per_minute(now, limit);
                    ceiling.take(now, self.ledger.budget(dimension).spent_lately(now));
                    ceiling
                };
                self.ceilings[dimension as usize].get_or_insert_with(first).reshape(now, limit, limit / 60.0);
            }
        }
        self.follow_share(now);
        let configured = self.limit(Dimension::Requests).map(|limit| limit / 60.0);
        // An upstream that states no limit is let speed up with each success, and so meets its limit gently.
        let unlimited = (self.successes >= SILENT_REPLIES).then_some(10.0 + f64::from(self.successes) / 2.0);
        if let Some(rate) = self.ledger.budget(Dimension::Requests).rate(now).or(configured).or(unlimited) {
            self.spacing.set_rate(now, rate, in_flight);
        }
    }

    fn depths(&self) -> [Option<f64>; 4] {
        [None, self.bursts[0].depth, self.bursts[1].depth, None]
    }

    pub fn wait(&mut self, now: Time, demand: &Demand) -> Wait {
        let mut wait = self.ledger.wait(now, demand, self.depths());
        wait =
            wait.at_least(self.spacing.wait(now, demand.ahead.requests, demand.is_forecast), Cause::Requests);
        // The API looks at a ramp only on admission, so output that is far off does not count yet.
        let soon = demand.other_burn.tokens.min(10.0 * demand.other_burn.speed);
        let wanted = [demand.cost.input, soon.max(0.0)];
        for (index, dimension) in TOKENS.into_iter().enumerate() {
            let wanted = wanted[index] + demand.doubt(dimension) / 2.0;
            wait = wait.at_least(
                self.ramps[index].wait(now, wanted, demand.ahead.of(dimension), demand.is_forecast),
                Cause::Ramp,
            );
        }
        if let Some(Wait { seconds, cause: Some(cause), .. }) =
            self.share.as_ref().map(|share| share.wait(now, demand))
        {
            wait = wait.at_least(seconds, cause);
        }
        for (dimension, ceiling) in Dimension::ALL.into_iter().zip(&self.ceilings) {
            let Some(ceiling @ &Bucket { capacity, rate, .. }) = ceiling.as_ref() else { continue };
            let seconds = ceiling.wait(now, demand.level(dimension, capacity, capacity, rate, 0.0));
            if seconds > wait.seconds {
                wait = Wait {
                    seconds,
                    cause: Some(dimension.into()),
                    is_setting: self.stated(dimension).is_some(),
                };
            }
        }
        wait
    }

    pub fn workspace_wait(&self, now: Time, workspace: Digest, demand: &Demand) -> f64 {
        self.workspaces
            .get(&workspace)
            .map_or(0.0, |workspace| workspace.ledger.wait(now, demand, [None; 4]).seconds)
    }

    /// What one of our calls stands for, while the other nodes' are out of sight.
    fn magnification(&self) -> f64 {
        self.share.as_ref().map_or(1.0, |share| 1.0 / share.part)
    }

    fn for_each_ledger(&mut self, change: impl Fn(&mut Ledger)) {
        change(&mut self.ledger);
        self.workspaces.values_mut().for_each(|workspace| change(&mut workspace.ledger));
    }

    pub fn on_withdrawal(&mut self, now: Time) {
        self.spacing.on_withdrawal(now);
    }

    pub fn on_admission(&mut self, now: Time, delay: f64) {
        self.spacing.on_admission(now, delay, self.magnification());
        for (burst, budget) in
            self.bursts.iter_mut().zip(TOKENS.map(|dimension| self.ledger.budget(dimension)))
        {
            if let Some((level, limit)) = burst.depth.and_then(|_| budget.level(now).zip(budget.limit())) {
                burst.on_admission(now, 60.0 * (1.0 - level / limit));
            }
        }
    }

    pub fn debit(&mut self, now: Time, stamp: Stamp, workspace: Digest, amounts: Amounts) {
        self.ledger.debit(stamp, amounts);
        if self.workspaces.len() >= MOST_WORKSPACES {
            self.forget_workspaces(now);
        }
        let workspace = self.workspaces.entry(workspace).or_default();
        workspace.ledger.debit(stamp, amounts);
        workspace.last_used = stamp.order;
        self.take_local(now, stamp.at, stamp.at, amounts);
    }

    /// Keeps half: those with a limit or a hold of their own, and then the most recently used.
    fn forget_workspaces(&mut self, now: Time) {
        let worth =
            |id: Digest, workspace: &Workspace| (workspace.ledger.limits(now), workspace.last_used, id);
        let mut all: Vec<_> = self.workspaces.iter().map(|(&id, workspace)| worth(id, workspace)).collect();
        let least = *all.select_nth_unstable(self.workspaces.len() - MOST_WORKSPACES / 2).1;
        self.workspaces.retain(|&id, workspace| worth(id, workspace) >= least);
    }

    pub fn settle(&mut self, start: Stamp, end: Stamp, workspace: Digest, error: Amounts) {
        self.ledger.settle(start, end, error);
        self.workspaces.entry(workspace).or_default().ledger.settle(start, end, error);
        self.take_local(end.at, start.at, end.at, error);
    }

    /// Charges the limits that no header corrects. Input counts from `start`, output from `end`.
    fn take_local(&mut self, now: Time, start: Time, end: Time, amounts: Amounts) {
        for (dimension, ceiling) in Dimension::ALL.into_iter().zip(&mut self.ceilings) {
            if let Some(ceiling) = ceiling {
                ceiling.take(end, amounts.of(dimension).min(15.0 * ceiling.capacity));
            }
        }
        if let Some(share) = &mut self.share {
            share.take(end, amounts);
        }
        let amounts = amounts.scaled(self.magnification());
        for (ramp, (at, amount)) in self.ramps.iter_mut().zip([(start, amounts.input), (end, amounts.output)])
        {
            if amount != 0.0 {
                ramp.record(now, at, amount);
            }
        }
    }

    pub fn take_missing_output(&mut self, now: Time) -> Option<(f64, f64)> {
        self.ledger.budget_mut(Dimension::OutputTokens).take_missing(now)
    }

    pub fn deflate(&mut self, workspace: Digest) {
        self.ledger.budget_mut(Dimension::InputTokens).deflate();
        self.workspaces.entry(workspace).or_default().ledger.budget_mut(Dimension::Tokens).deflate();
    }

    pub fn on_success(&mut self) {
        self.successes = self.successes.saturating_add(1);
        self.unnamed_refusals *= 0.95;
    }

    /// Whether such refusals are this upstream's only way of stating a limit, and so should hold the line.
    pub fn on_unnamed_refusal(&mut self) -> bool {
        self.unnamed_refusals += 1.0;
        let is_limit = self.unnamed_refusals > 2.5
            && Dimension::ALL.iter().all(|&dimension| self.limit(dimension).is_none());
        if is_limit {
            self.successes = self.successes.min(SILENT_REPLIES);
        }
        is_limit
    }

    pub fn observe(&mut self, now: Time, workspace: Digest, dimension: Dimension, sample: Sample) {
        let Reading { limit, remaining, .. } = sample.reading;
        // The vendor does not say whether a workspace's limits replace the organization's in the
        // headers. If they do, another workspace has just been told a higher one.
        let is_below = |other: &Workspace| {
            let (stated, at) = other.stated[dimension as usize];
            limit.is_some_and(|limit| limit < stated) && now.since(at) < STATED_FOR
        };
        let is_lower = limit.is_some_and(|limit| Some(limit as f64) < self.stated(dimension));
        let of_workspace = dimension == Dimension::Tokens
            || (is_lower && self.workspaces.iter().any(|(&id, other)| id != workspace && is_below(other)));

        let Workspace { ledger, stated, .. } = self.workspaces.entry(workspace).or_default();
        let (own, stated) = (ledger.budget_mut(dimension), &mut stated[dimension as usize]);
        let is_lifted =
            if of_workspace { now.since(stated.1) > WORKSPACE_LIMIT_FOR } else { limit.is_some() };
        if is_lifted && own.limit().is_some() {
            *own = Budget::new(dimension);
        }
        if limit.or(remaining).is_none() {
            return;
        }
        *stated = (limit.unwrap_or(0), now);
        let budget = if of_workspace { own } else { self.ledger.budget_mut(dimension) };
        let before = budget.limit();
        budget.observe(now, sample);
        let Some(limit) = budget.limit() else { return };
        if before != Some(limit) {
            self.notices.push(Notice::Limit { dimension, per_minute: limit as u64, of_workspace });
        }
        let share = budget.outside_share(now);
        if share > 0.15 {
            self.notices.push(Notice::Outside { dimension, share });
        }
    }

    pub fn hold(&mut self, until: Time, workspace: Digest, cause: Cause) {
        match cause {
            Cause::Workspace => self.workspaces.entry(workspace).or_default().ledger.hold(until, cause),
            _ => self.ledger.hold(until, cause),
        }
    }

    /// Learns from a refusal on a per-minute budget, whose headers have been observed.
    pub fn on_budget_refusal(
        &mut self,
        now: Time,
        dimension: Dimension,
        reading: Reading,
        refusal: &Refusal,
        call: Refused,
    ) {
        let budget = self.ledger.budget_mut(dimension);
        let limit = budget.limit().unwrap_or(0.0);
        let rate = limit / 60.0;
        let by_reset = reading.full_in.map(|full_in| limit - rate * (full_in + 2.0));
        let remaining = reading.remaining.map(|remaining| budget.counted_from_limit(remaining as f64));
        let stated_room = remaining.map(|remaining| remaining.max(by_reset.unwrap_or(0.0)));
        let cost = Amounts { output: 0.0, ..call.cost }.of(dimension);
        let asked = refusal.retry_after.map_or(1.0, |wait| wait.as_secs_f64().min(60.0));
        let has_room =
            |room: f64| room > cost && room + rate * (asked - 2.0).max(0.0) > 2.0 * cost + 0.1 * limit;
        let own_deficit = budget.own_deficit(now);
        let room = stated_room.or(budget.level(now)).unwrap_or(0.0).min(limit - own_deficit);
        // Output asks for no particular amount, so a bucket that is nearly empty still has room.
        let is_burst = has_room(room)
            || (cost == 0.0 && by_reset.is_some_and(|least| least > -3.0 * rate) && has_room(1.0));
        budget.on_ambush(now);
        if !is_burst && stated_room.is_none() {
            let reading = Reading { remaining: Some(0), ..Reading::default() };
            budget.observe(now, Sample { reading, taken: call.sent, inflated: false, doubt: 0.0 });
        }
        let is_news = match TOKENS.iter().position(|&tokens| tokens == dimension) {
            Some(index) => {
                // Too deep a guess costs another refusal, so `reset` is taken at its least, unless it is stale.
                let deficit = (limit - room) / rate;
                let is_fresh =
                    |full_in: &f64| dimension == Dimension::OutputTokens && *full_in > 0.85 * deficit;
                let deficit =
                    reading.full_in.filter(is_fresh).map_or(deficit, |full_in| deficit.min(full_in - 1.0));
                let drawn = deficit - (asked - cost / rate).max(0.5);
                is_burst
                    && self.bursts[index].on_refusal(
                        now,
                        call.sent.at,
                        drawn,
                        budget.has_outside_traffic(now),
                    )
            }
            None => self.spacing.on_refusal(now, call.sent.at, is_burst.then_some(own_deficit)) && is_burst,
        };
        let seconds = self.burst_seconds(dimension).filter(|_| is_news);
        self.notices.extend(seconds.map(|seconds| Notice::Bursts { dimension, seconds }));
    }

    pub fn on_ramp_refusal(&mut self, now: Time, refusal: &Refusal, call: Refused) {
        let named = refusal.dimension.filter(|dimension| TOKENS.contains(dimension));
        let named = named.or(refusal.ramp.allowance.map(|_| Dimension::InputTokens));
        for (index, dimension) in
            TOKENS.into_iter().enumerate().filter(|&(_, d)| named.is_none_or(|named| named == d))
        {
            let signal = RampRefusal {
                figures: refusal.ramp,
                sent: call.sent.at,
                retry_after: refusal.retry_after.map(|wait| wait.as_secs_f64()),
                cost: call.cost.of(dimension),
                limit: self.stated(dimension),
            };
            let held = self.ramps[index].on_refusal(now, &signal);
            self.notices.extend(held.map(|level| Notice::Ramp { dimension, per_minute: level as u64 }));
        }
    }
}
