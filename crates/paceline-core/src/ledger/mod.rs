//! The budgets of one pool or workspace, and the hold that a refusal puts on them.

mod brim;
mod budget;
mod demand;
mod outside;

pub(crate) use budget::{Budget, Sample};
pub(crate) use demand::{Burn, Demand};

use crate::{Cause, Dimension, Time, amounts::Amounts};

/// A place in the sequence of our debits. Several can share one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    pub order: u64,
    pub at: Time,
}

/// How long a call must wait, and for what.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wait {
    pub seconds: f64,
    pub cause: Option<Cause>,
    /// The limit is the operator's own.
    pub is_setting: bool,
}

impl Wait {
    pub fn at_least(self, seconds: f64, cause: impl Into<Cause>) -> Self {
        if seconds > self.seconds {
            Self { seconds, cause: Some(cause.into()), is_setting: false }
        } else {
            self
        }
    }
}

#[derive(Debug)]
pub(crate) struct Ledger {
    budgets: [Budget; 4],
    hold: Option<(Time, Cause)>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { budgets: Dimension::ALL.map(Budget::new), hold: None }
    }
}

impl Ledger {
    pub fn budget(&self, dimension: Dimension) -> &Budget {
        &self.budgets[dimension as usize]
    }

    pub fn budget_mut(&mut self, dimension: Dimension) -> &mut Budget {
        &mut self.budgets[dimension as usize]
    }

    /// Whether it could make any call wait.
    pub fn limits(&self, now: Time) -> bool {
        self.hold.is_some_and(|(until, _)| until > now)
            || self.budgets.iter().any(|budget| budget.limit().is_some())
    }

    pub fn wait(&self, now: Time, demand: &Demand, depths: [Option<f64>; 4]) -> Wait {
        let held = self
            .hold
            .map_or(Wait::default(), |(until, cause)| Wait::default().at_least(until.since(now), cause));
        Dimension::ALL
            .into_iter()
            .fold(held, |wait, d| wait.at_least(self.budget(d).wait(now, demand, depths[d as usize]), d))
    }

    pub fn debit(&mut self, stamp: Stamp, amounts: Amounts) {
        for dimension in Dimension::ALL {
            self.budget_mut(dimension).debit(stamp, amounts.of(dimension));
        }
    }

    /// `error` is the truth less what was charged for a call that ran from `start` to `end`.
    pub fn settle(&mut self, start: Stamp, end: Stamp, error: Amounts) {
        let (on_admission, since) =
            (Amounts { output: 0.0, ..error }, Amounts { output: error.output, ..Amounts::default() });
        for dimension in Dimension::ALL {
            let budget = self.budget_mut(dimension);
            budget.settle(end.at, start, on_admission.of(dimension));
            budget.settle_spread(start, end, since.of(dimension));
        }
    }

    pub fn expect_unseen_calls(&mut self, until: Time) {
        self.budgets.iter_mut().for_each(|budget| budget.unseen_until = until);
    }

    pub fn hold(&mut self, until: Time, cause: Cause) {
        self.hold = self.hold.max(Some((until, cause)));
    }
}
