//! The limits that we set ourselves, whatever the API says.

use std::time::Duration;

use super::{
    bucket::Bucket,
    ceiling::{Ceiling, ConfiguredRamp, part_of},
    demand::{Demand, Wait},
    history::History,
    limits::Limits,
    portion::RETURN_SPREAD,
};
use crate::{
    BudgetStatus, Ceilings, Dimension, Reading, Reason, Time,
    amounts::{Amounts, Rate},
    time::MINUTE,
};

/// Cautious calls keep to this until a first reply has come. It is under the lowest tier's output limit.
const ASSUMED_OUTPUT_LIMIT: f64 = 80_000.0;
/// The refill that each node's share leaves unused, since no node sees the others' errors.
const SHARE_MARGIN: Duration = Duration::from_secs(2);
/// A budget with this much of its limit left has refill that no node is using.
const UNUSED_ABOVE: f64 = 0.9;

#[derive(Debug)]
pub(super) struct OwnLimits {
    settings: Ceilings,
    /// The operator's, and those of this node's share.
    ceilings: Vec<Ceiling>,
    ramps: Vec<ConfiguredRamp>,
    assumed_output: Option<Ceiling>,
    /// This node's part of each limit, while it cannot hear the others.
    share: Option<f64>,
    all_heard_from: Time,
}

impl OwnLimits {
    pub fn new(now: Time, settings: Ceilings) -> Self {
        let ceiling = |dimension, reason, limit| Ceiling {
            dimension,
            reason,
            bucket: Bucket::per_minute(now, limit),
            margin: Duration::ZERO,
        };
        let fixed = |dimension| Some(ceiling(dimension, Reason::Ceiling, settings.on(dimension, None)?));
        Self {
            settings,
            ceilings: Dimension::OF_POOL.into_iter().filter_map(fixed).collect(),
            ramps: ramps_of(&settings).collect(),
            assumed_output: Some(ceiling(
                Dimension::OutputTokens,
                Reason::ExpectedOutput,
                ASSUMED_OUTPUT_LIMIT,
            )),
            share: None,
            all_heard_from: Time::default(),
        }
    }

    /// [`OwnLimits::follow`] must come next, which shapes the ceilings.
    pub fn set(&mut self, settings: Ceilings, stated: &Limits) {
        let is_set = |dimension| settings.on(dimension, stated.budget(dimension).limit()).is_some();
        self.ceilings.retain(|ceiling| ceiling.reason != Reason::Ceiling || is_set(ceiling.dimension));
        if (settings.input_ramp, settings.output_ramp)
            != (self.settings.input_ramp, self.settings.output_ramp)
        {
            self.ramps = ramps_of(&settings).collect();
        }
        self.settings = settings;
    }

    /// The operator's ceiling per minute.
    pub fn limit(&self, dimension: Dimension) -> Option<f64> {
        self.find(dimension, Reason::Ceiling).map(|ceiling| ceiling.bucket.capacity)
    }

    /// What each of our debits stands for.
    pub fn weight(&self) -> f64 {
        self.share.map_or(1.0, |part| 1.0 / part)
    }

    pub fn is_partial_view(&self, now: Time) -> bool {
        self.share.is_some() || now < self.all_heard_from
    }

    pub fn check(&self, now: Time, demand: &Demand, history: &History) -> Wait {
        let assumed = self.assumed_output.iter().filter(|_| demand.is_cautious);
        let ceilings = self.ceilings.iter().chain(assumed).map(|ceiling| ceiling.check(now, demand));
        let ramps = self.ramps.iter().map(|ramp| ramp.check(now, demand, history));
        ceilings.chain(ramps).fold(Wait::default(), Wait::longer)
    }

    pub fn forecast(&self, now: Time, work: Amounts) -> Wait {
        let wait = |ceiling: &Ceiling| {
            ceiling.room(now).wait_to_spend(ceiling.dimension, work).because(ceiling.reason)
        };
        self.ceilings.iter().map(wait).fold(Wait::default(), Wait::longer)
    }

    pub fn advance(&mut self, now: Time, history: &History) {
        self.ramps.iter_mut().for_each(|ramp| ramp.advance(now, history));
    }

    pub fn debit(&mut self, at: Time, amounts: Amounts) {
        for ceiling in self.ceilings.iter_mut().chain(&mut self.assumed_output) {
            ceiling.bucket.take(at, amounts.of(ceiling.dimension));
        }
    }

    pub fn on_reply(&mut self) {
        self.assumed_output = None;
    }

    /// Brings the ceilings that are parts of the stated limits in line with those.
    pub fn follow(&mut self, now: Time, stated: &Limits) {
        if stated.budget(Dimension::OutputTokens).limit().is_some() {
            self.assumed_output = None;
        }
        for dimension in Dimension::OF_POOL {
            let Some(limit) = self.settings.on(dimension, stated.budget(dimension).limit()) else { continue };
            let rate = Rate::per_minute(limit);
            match self.find_mut(dimension, Reason::Ceiling) {
                Some(ceiling) => ceiling.bucket.reshape(now, limit, rate),
                None => {
                    let mut bucket = Bucket::per_minute(now, limit);
                    bucket.take(now, stated.history.drawn(now, dimension, rate));
                    self.ceilings.push(Ceiling {
                        dimension,
                        reason: Reason::Ceiling,
                        bucket,
                        margin: Duration::ZERO,
                    });
                }
            }
        }
        self.follow_share(now, stated);
    }

    fn follow_share(&mut self, now: Time, stated: &Limits) {
        let Some(part) = self.share else { return };
        for dimension in Dimension::OF_POOL {
            let set = self.find(dimension, Reason::Ceiling).map(|ceiling| ceiling.room(now));
            let rooms = stated.budget(dimension).room(now).into_iter().chain(set);
            let Some(lowest) = rooms.reduce(|a, b| if a.rate < b.rate { a } else { b }) else { continue };
            let bucket = part_of(now, lowest, part);
            match self.find_mut(dimension, Reason::FleetShare) {
                Some(share) => share.bucket.reshape(now, bucket.capacity, bucket.rate),
                None => self.ceilings.push(Ceiling {
                    dimension,
                    reason: Reason::FleetShare,
                    bucket,
                    margin: SHARE_MARGIN,
                }),
            }
        }
    }

    pub fn set_share(&mut self, now: Time, part: Option<f64>, stated: &mut Limits) {
        let ended = self.ceilings.extract_if(.., |ceiling| ceiling.reason == Reason::FleetShare);
        for Ceiling { dimension, bucket, .. } in ended {
            // The others are taken to have drawn their shares down as far as we have, until headers say more.
            // They come back one by one, and must not each spend the same margin.
            let level = bucket.level(now) - bucket.rate.over(SHARE_MARGIN + RETURN_SPREAD);
            let budget = stated.budget_mut(dimension);
            if let Some(limit) = budget.limit() {
                budget.assume(now, limit, (limit * level / bucket.rate.over(MINUTE)).max(0.0));
            }
        }
        if self.share.is_some() {
            self.all_heard_from = now + RETURN_SPREAD;
        }
        self.share = part;
        self.follow_share(now, stated);
    }

    /// This lets a node take up the shares of nodes that have died or fallen idle meanwhile.
    pub fn refund_if_unused(&mut self, now: Time, readings: &[Reading; 4], spent: Amounts) -> Amounts {
        let mut refunded = Amounts::default();
        for share in self.ceilings.iter_mut().filter(|ceiling| ceiling.reason == Reason::FleetShare) {
            let Reading { limit: Some(limit), remaining: Some(left), .. } =
                readings[share.dimension as usize]
            else {
                continue;
            };
            // Output is not charged on admission, so a header need not include the call's own.
            if left as f64 + spent.without_output().of(share.dimension) >= UNUSED_ABOVE * limit as f64 {
                share.bucket.take(now, -spent.of(share.dimension));
                refunded += spent.only(share.dimension);
            }
        }
        refunded
    }

    /// The lower of the stated budget and the operator's ceiling.
    pub fn add_to_status(
        &self,
        now: Time,
        dimension: Dimension,
        stated: Option<BudgetStatus>,
    ) -> Option<BudgetStatus> {
        let mut status = stated;
        if let Some(room) = self.find(dimension, Reason::Ceiling).map(|ceiling| ceiling.room(now)) {
            let status = status.get_or_insert(BudgetStatus {
                dimension,
                limit: room.capacity,
                headroom: 1.0,
                debt: 0.0,
                outside_share: 0.0,
                ramp_allowance: None,
                throttle: None,
                burst_seconds: None,
                workspace: None,
            });
            status.limit = status.limit.min(room.capacity);
            status.headroom = status.headroom.min(room.level / room.capacity).max(0.0);
        }
        let ramp = self.ramps.iter().find(|ramp| ramp.dimension == dimension);
        if let Some((status, ramp)) =
            status.as_mut().zip(ramp).filter(|(status, ramp)| ramp.allowance() < status.limit)
        {
            status.ramp_allowance = Some(ramp.allowance());
        }
        status
    }

    fn find(&self, dimension: Dimension, reason: Reason) -> Option<&Ceiling> {
        self.ceilings.iter().find(|ceiling| (ceiling.dimension, ceiling.reason) == (dimension, reason))
    }

    fn find_mut(&mut self, dimension: Dimension, reason: Reason) -> Option<&mut Ceiling> {
        self.ceilings.iter_mut().find(|ceiling| (ceiling.dimension, ceiling.reason) == (dimension, reason))
    }
}

fn ramps_of(settings: &Ceilings) -> impl Iterator<Item = ConfiguredRamp> {
    let ramps =
        [(Dimension::InputTokens, settings.input_ramp), (Dimension::OutputTokens, settings.output_ramp)];
    ramps.into_iter().filter_map(|(dimension, setting)| Some(ConfiguredRamp::new(dimension, setting?)))
}
