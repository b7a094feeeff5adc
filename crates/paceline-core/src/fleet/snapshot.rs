//! What is known of a pool, for nodes that did not see it learned. This is part of the stored format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Cause, Digest, Dimension, context::Context, pool::Pool, pools::PoolKey, quota::Known};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SnapshotReason {
    /// For nodes that join later.
    Routine,
    /// The node is back from being on its own, so it may know what nobody else does.
    Return,
    Refusal(Cause),
}

/// The number beside a learned figure counts the refusals that it cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    organization: Digest,
    pool: Arc<str>,
    #[serde(rename = "occasion")]
    pub(super) reason: SnapshotReason,
    concurrency: Option<(u32, i32)>,
    limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Limits {
    /// The limit and the level of requests, input and output.
    budgets: [Option<(f64, f64)>; 3],
    spacing: Option<RequestBurst>,
    /// The seconds of input and of output that may go at once.
    depths: [Option<(f64, i32)>; 2],
    ramps: [Option<Ramp>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct RequestBurst {
    /// The share by which gaps are widened.
    slack: f64,
    /// The calls that may go at once.
    burst: f64,
    refusals: i32,
}

/// It allows the peak plus the step, and at least the floor. Times are in seconds from the snapshot's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Ramp {
    floor: f64,
    step: f64,
    growth: f64,
    peak: f64,
    top: Option<f64>,
    refused_ago: Option<f64>,
    boundary_in: Option<f64>,
}

impl Snapshot {
    /// `None` if nothing is known. A ramp changes too fast to be worth telling.
    pub(super) fn of(key: &PoolKey, pool: &Pool, cx: &Context, reason: SnapshotReason) -> Option<Self> {
        let known = Dimension::OF_POOL.map(|dimension| pool.traffic.quota.known(cx.now, dimension));
        let [requests, input, output] = known;
        let burst = requests.burst_seconds.zip(requests.limit).map(|(seconds, limit)| seconds * limit / 60.0);
        let limits = Limits {
            budgets: known.map(|known| known.limit.zip(known.level)),
            spacing: burst.map(|burst| RequestBurst { slack: 0.0, burst: burst.max(1.0), refusals: 1 }),
            depths: [input, output].map(|known| Some((known.burst_seconds?, 1))),
            ramps: [None; 2],
        };
        let concurrency = cx.slots.learned_cap().map(|cap| (cap, 1));
        let is_news = limits.budgets != [None; 3] || concurrency.is_some();
        is_news.then(|| Self { organization: key.0, pool: key.1.clone(), reason, concurrency, limits })
    }

    pub(super) fn pool_key(&self) -> PoolKey {
        (self.organization, self.pool.clone())
    }

    /// Gives a pool what it does not know yet.
    pub(super) fn apply(&self, pool: &mut Pool, cx: &mut Context) {
        let Limits { budgets, spacing, depths, ramps } = &self.limits;
        for (index, dimension) in Dimension::OF_POOL.into_iter().enumerate() {
            let (limit, level) = budgets[index].unzip();
            let mut known = Known { limit, level, ..Known::default() };
            match index.checked_sub(1) {
                None => {
                    known.burst_seconds =
                        spacing.zip(limit).map(|(spacing, limit)| 60.0 * spacing.burst / limit)
                }
                Some(tokens) => {
                    known.burst_seconds = depths[tokens].map(|(seconds, _)| seconds);
                    known.ramp_allowance = ramps[tokens].map(|ramp| (ramp.peak + ramp.step).max(ramp.floor));
                }
            }
            pool.traffic.quota.assume(cx.now, dimension, known);
        }
        if let Some((cap, _)) = self.concurrency {
            cx.slots.assume(cx.now, cap);
        }
    }
}
