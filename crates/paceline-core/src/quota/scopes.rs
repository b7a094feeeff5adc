//! Whose limit a header or a refusal is about: the whole pool's, one workspace's or one key's.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Demand, Lesson, MOST_SCOPES, Refused, Reservation, SHORT_WAIT, Sender, Wait,
    budget::{Budget, Sample},
    history::History,
    limits::Limits,
    throttle::{Signal, Throttle},
    token_limits::stated_as,
    waves::Waves,
};
use crate::{Cause, Digest, Dimension, HeaderPrecision, Notice, Refusal, Time};

/// How long the limit that one workspace was told is compared with another's.
const COMPARED_FOR: Duration = Duration::from_secs(120);
/// More than rounding explains.
const CLEAR_RISE: f64 = 1.05;
/// A smaller share of a budget may be our own error, and is not worth a line in the log.
const NOTABLE_OUTSIDE_SHARE: f64 = 0.15;

#[derive(Debug)]
pub(super) struct Scopes {
    pub precision: HeaderPrecision,
    pub whole: Limits,
    /// By workspace or by key, for those of which the API has said something of their own.
    narrower: BTreeMap<Digest, Limits>,
}

impl Scopes {
    pub fn new(now: Time, precision: HeaderPrecision) -> Self {
        let mut whole = Limits::new(now, precision, History::default());
        whole.waves = Some(Waves::new(now));
        Self { precision, whole, narrower: BTreeMap::new() }
    }

    pub fn narrower(&self) -> impl Iterator<Item = (Digest, &Limits)> {
        self.narrower.iter().map(|(&scope, limits)| (scope, limits))
    }

    pub fn narrower_of(&self, sender: Sender) -> impl Iterator<Item = &Limits> {
        scopes_of(sender).filter_map(|scope| self.narrower.get(&scope))
    }

    pub fn check_sender(&self, now: Time, demand: &Demand) -> Wait {
        let Sender { key, workspace, .. } = demand.sender;
        let mut wait = Wait::default();
        if let Some(limits) = self.narrower.get(&workspace).filter(|_| workspace != key) {
            wait = limits.check(now, demand);
            wait.cause = wait.cause.and(Some(Cause::Workspace));
        }
        if let Some(limits) = self.narrower.get(&key) {
            wait = wait.longer(limits.check(now, demand));
        }
        wait
    }

    pub fn advance(&mut self, now: Time, notices: &mut Vec<Notice>) {
        self.whole.advance(now, notices);
        self.narrower.retain(|_, limits| {
            limits.advance(now, notices);
            !limits.is_empty()
        });
    }

    /// The one that a workspace's replies state.
    pub fn budget_of(&self, workspace: Digest, dimension: Dimension) -> &Budget {
        let own = self.narrower.get(&workspace).map(|limits| limits.budget(dimension));
        own.filter(|budget| budget.is_sampled()).unwrap_or(self.whole.budget(dimension))
    }

    pub fn for_limits_of(&mut self, sender: Sender, change: impl Fn(&mut Limits)) {
        change(&mut self.whole);
        for scope in scopes_of(sender) {
            if let Some(limits) = self.narrower.get_mut(&scope) {
                change(limits);
            }
        }
    }

    pub fn count_tokens_as(&mut self, now: Time, workspace: Digest, counted: Dimension, limit: Option<u64>) {
        let precision = self.precision;
        self.scope_mut(now, workspace).count_tokens_as(counted, limit, precision);
    }

    pub fn observe(&mut self, now: Time, dimension: Dimension, sample: Sample, notices: &mut Vec<Notice>) {
        let Sample { reading, workspace, .. } = sample;
        let is_stated = reading.limit.or(reading.remaining).is_some();
        // The vendor does not say whether a workspace's limits replace the organization's in the headers. If
        // they do, another workspace has just been told a higher one.
        let whole = self.whole.budget(dimension);
        let (stated_at, stated_to) = whole.stated;
        let is_lower = reading.limit.is_some_and(|limit| Some(limit as f64) < whole.limit());
        let is_compared = whole.is_sampled() && stated_to != workspace && now.since(stated_at) < COMPARED_FOR;
        let of_workspace = is_stated && (dimension == Dimension::Tokens || (is_lower && is_compared));

        if let Some(limits) = self.narrower.get_mut(&workspace).filter(|_| !of_workspace) {
            let budget = limits.budget_mut(dimension);
            // One that shows only while it binds has shown little, so a limit that was guessed from that is far too low.
            let is_guess = budget.limit() != budget.stated_limit();
            match is_stated || is_guess {
                true => *budget = Budget::new(dimension, self.precision),
                false => limits.observe(now, dimension, sample),
            }
        }
        let limits = if of_workspace { self.scope_mut(now, workspace) } else { &mut self.whole };
        let before = limits.budget(dimension).limit();
        limits.observe(now, dimension, sample);
        let budget = limits.budget(dimension);
        let share = budget.outside_share(now);
        if let Some(limit) = budget.limit().filter(|&limit| Some(limit) != before) {
            // Where headers state only what remains, a rise shows as more remaining than the old limit.
            let is_outdated = |throttle: &Throttle| {
                let has_risen = |figure| {
                    reading.limit.is_none() && throttle.cause != Cause::Ramp && limit > CLEAR_RISE * figure
                };
                stated_as(throttle.cause, throttle.dimension) == dimension
                    && throttle.figure().is_some_and(|figure| Some(figure) == before || has_risen(figure))
            };
            self.whole.throttles.retain(|throttle| !is_outdated(throttle));
            self.narrower
                .values_mut()
                .for_each(|limits| limits.throttles.retain(|throttle| !is_outdated(throttle)));
            notices.push(Notice::Limit { dimension, per_minute: limit as u64, of_workspace });
        }
        if share > NOTABLE_OUTSIDE_SHARE {
            notices.push(Notice::Outside { dimension, share });
        }
    }

    /// Sets or tightens the throttle of the scope that the refusal is about.
    pub fn on_refusal(&mut self, now: Time, reservation: &Reservation, refused: Refused) {
        let Refused { head, refusal, cost, lesson } = refused;
        let Some(dimension) = throttled_dimension(refusal) else { return };
        let retry_after = match lesson {
            Lesson::Limit => refusal.retry_after,
            Lesson::ShorterWait(wait) => Some(wait),
            Lesson::Chance => {
                return self.for_limits_of(reservation.sender, |limits| limits.set_aside(refusal.cause));
            }
        };
        let Sender { priority, key, workspace } = reservation.sender;
        let budget = self.budget_of(workspace, stated_as(refusal.cause, dimension));
        let is_narrower =
            refusal.limit.zip(budget.stated_limit()).is_some_and(|(named, stated)| (named as f64) < stated);
        let scope = match refusal.cause {
            Cause::Workspace => Some(workspace),
            // The limit that it names is not the one that the headers state for everyone.
            _ if is_narrower => Some(if head.organization.is_some() { workspace } else { key }),
            // The keys share the budgets that it states, and a short wait does little harm to any.
            _ if head.readings.iter().any(|it| it.remaining.is_some())
                && refusal.retry_after.is_none_or(|wait| wait <= SHORT_WAIT) =>
            {
                None
            }
            // It may be a company gateway's limit on this one key.
            cause if cause == Cause::Unknown || head.organization.is_none() => Some(key),
            _ => None,
        };
        let is_about_budget = !matches!(refusal.cause, Cause::Ramp | Cause::Unknown);
        let is_shown = budget.is_sampled() && budget.dimension == dimension && !is_narrower;
        let room = budget.room(now).filter(|_| is_about_budget && is_shown);
        let figure = match is_about_budget {
            true => refusal.limit.map(|limit| limit as f64).or(budget.stated_limit()),
            false => refusal.ramp.allowance.map(|allowance| allowance as f64),
        };
        let signal = Signal {
            sent: reservation.stamp.at,
            priority,
            cost: cost.without_output().of(dimension),
            retry_after,
            figure: figure.filter(|&figure| figure >= 1.0),
            budget: room,
            is_window: budget.is_window(),
            is_limit_stated: budget.stated_limit().is_some(),
        };
        if let Some(scope) = scope {
            self.scope_mut(now, scope);
        }
        let limits = scope.and_then(|scope| self.narrower.get_mut(&scope)).unwrap_or(&mut self.whole);
        limits.on_refusal(now, refusal.cause, dimension, signal);
    }

    fn scope_mut(&mut self, now: Time, scope: Digest) -> &mut Limits {
        if self.narrower.len() >= MOST_SCOPES && !self.narrower.contains_key(&scope) {
            let least_used = self.narrower.iter().min_by_key(|(_, limits)| limits.last_used);
            least_used.map(|(&scope, _)| scope).and_then(|scope| self.narrower.remove(&scope));
        }
        // Its part of what has been spent so far is unknown, and may be all.
        self.narrower
            .entry(scope)
            .or_insert_with(|| Limits::new(now, self.precision, self.whole.history.clone()))
    }
}

/// Where replies name no workspace, the key stands for it.
fn scopes_of(sender: Sender) -> impl Iterator<Item = Digest> {
    [Some(sender.key), Some(sender.workspace).filter(|&workspace| workspace != sender.key)]
        .into_iter()
        .flatten()
}

fn throttled_dimension(refusal: &Refusal) -> Option<Dimension> {
    match refusal.cause {
        _ if refusal.is_final => None,
        // Every limit is met less often by sending fewer calls.
        Cause::Requests | Cause::Unknown => Some(Dimension::Requests),
        Cause::InputTokens => Some(Dimension::InputTokens),
        Cause::OutputTokens => Some(Dimension::OutputTokens),
        Cause::Workspace => refusal.dimension.or(Some(Dimension::InputTokens)),
        Cause::Ramp if refusal.dimension == Some(Dimension::OutputTokens) => refusal.dimension,
        Cause::Ramp => Some(Dimension::InputTokens),
        _ => None,
    }
}
