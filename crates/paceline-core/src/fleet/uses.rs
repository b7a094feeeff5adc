//! What each node has lately spent of each pool, by which they divide the quota when the store is away.

use std::collections::BTreeMap;

use super::PoolUse;
use crate::{
    Dimension, Time,
    amounts::{Amounts, FadingSum},
    pools::PoolKey,
    quota::{Portion, Quota},
    time::MINUTE,
};

/// Calls a minute, below which a node counts as idle.
const IDLE: f64 = 0.01;
/// The share of a limit that an idle node is taken to use, so that idle nodes split evenly.
const LEAST_USE: f64 = 1e-3;

#[derive(Debug, Default)]
pub(super) struct Uses(BTreeMap<(u64, PoolKey), [FadingSum<20>; 3]>);

impl Uses {
    pub fn add(&mut self, now: Time, node: u64, pool: PoolKey, spent: Amounts) {
        let key = (node, pool);
        if !self.0.contains_key(&key) {
            self.0.retain(|_, [calls, ..]| calls.rate(now).over(MINUTE) > IDLE);
        }
        for (sum, dimension) in self.0.entry(key).or_default().iter_mut().zip(Dimension::OF_POOL) {
            sum.add(now, spent.of(dimension));
        }
    }

    pub fn of_node(&self, now: Time, node: u64) -> Vec<PoolUse> {
        let uses =
            self.0.iter().filter(|((user, _), _)| *user == node).map(|((_, (organization, pool)), sums)| {
                let per_minute = sums.map(|sum| sum.rate(now).over(MINUTE));
                PoolUse { organization: *organization, pool: pool.clone(), per_minute }
            });
        uses.filter(|used| used.per_minute[0] > IDLE).collect()
    }

    /// Every node works these out from the same figures, so they add up to the whole.
    pub fn portion(&self, now: Time, node: u64, others: &[u64], pool: Option<(&PoolKey, &Quota)>) -> Portion {
        let share_used = |&node: &u64| {
            let Some((key, quota)) = pool else { return LEAST_USE };
            let sums = self.0.get(&(node, key.clone())).into_iter().flatten().zip(Dimension::OF_POOL);
            let shares = sums
                .filter_map(|(sum, dimension)| Some(sum.rate(now).over(MINUTE) / quota.limit(dimension)?));
            shares.fold(LEAST_USE, f64::max)
        };
        let all = share_used(&node) + others.iter().map(share_used).sum::<f64>();
        let before: f64 = others.iter().filter(|&&other| other < node).map(share_used).sum();
        Portion { nodes: others.len() as u32 + 1, used: share_used(&node) / all, used_before: before / all }
    }
}
