//! The limits as people are shown them.

use super::{Limits, TOKENS};
use crate::{BudgetStatus, Digest, Dimension, Time, ledger::Budget};

impl Limits {
    pub fn outside_share(&self, now: Time, dimension: Dimension) -> f64 {
        self.ledger.budget(dimension).outside_share(now)
    }

    pub(super) fn burst_seconds(&self, dimension: Dimension) -> Option<f64> {
        match dimension {
            Dimension::Requests => self.spacing.burst_seconds(),
            _ => self.depths()[dimension as usize],
        }
    }

    pub fn status(&self, now: Time) -> Vec<BudgetStatus> {
        let of_pool = Dimension::ALL.into_iter().filter_map(|dimension| {
            let stated = plain_status(now, dimension, self.ledger.budget(dimension), None);
            let ceiling = self.ceilings[dimension as usize]
                .as_ref()
                .map(|ceiling| (ceiling.capacity, ceiling.level(now)));
            let all = stated
                .map(|stated| (stated.limit, stated.headroom))
                .into_iter()
                .chain(ceiling.map(|(limit, level)| (limit, level / limit)));
            let (limit, headroom) = all.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)))?;
            let ramp = TOKENS
                .iter()
                .position(|&tokens| tokens == dimension)
                .and_then(|index| self.ramps[index].allowance());
            Some(BudgetStatus {
                dimension,
                limit,
                headroom: headroom.max(0.0),
                outside_share: self.outside_share(now, dimension),
                ramp_allowance: ramp.filter(|&allowance| allowance < limit),
                burst_seconds: self.burst_seconds(dimension),
                workspace: None,
            })
        });
        let of_workspaces = self.workspaces.iter().flat_map(|(&id, workspace)| {
            Dimension::ALL
                .map(|dimension| plain_status(now, dimension, workspace.ledger.budget(dimension), Some(id)))
        });
        of_pool.chain(of_workspaces.flatten()).collect()
    }
}

fn plain_status(
    now: Time,
    dimension: Dimension,
    budget: &Budget,
    workspace: Option<Digest>,
) -> Option<BudgetStatus> {
    let (limit, outside_share) = (budget.limit()?, budget.outside_share(now));
    let headroom = (budget.level(now)? / limit).clamp(0.0, 1.0);
    Some(BudgetStatus {
        dimension,
        limit,
        headroom,
        outside_share,
        ramp_allowance: None,
        burst_seconds: None,
        workspace,
    })
}
