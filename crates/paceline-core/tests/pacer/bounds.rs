//! Callers can make up keys without end, and what is kept for them has a limit.

use super::*;

impl Rig {
    fn hear_as(&mut self, key: u64, head: &Head) {
        let id = self.submit(Caller { key: Digest(key << 20), ..Caller::default() }, request(10));
        self.leaves(id);
        self.finish(id, head, uncached(10));
        self.pass(0.01);
    }
}

#[test]
fn idle_pools_give_way_oldest_first() {
    let mut rig = Rig::new();
    rig.hear(&ample());
    for key in 10_001..15_000 {
        rig.hear_as(key, &Head { organization: Some(Digest(key)), ..ample() });
        if key % 500 == 0 {
            // States no limit, so the pool is listed only if it was never forgotten.
            rig.hear(&Head::default());
        }
    }
    let pools: Vec<_> = rig.pacer.status(rig.time()).iter().map(|pool| pool.organization.0).collect();
    assert!((1_000..=2_001).contains(&pools.len()), "{}", pools.len());
    assert!(pools.contains(&1_000) && pools.contains(&14_999) && !pools.contains(&10_001));
}

#[test]
fn workspaces_give_way_and_those_with_limits_last() {
    let mut rig = Rig::new();
    let of = |key: u64, head: Head| Head { workspace: Some(Digest(key)), ..head };
    let limited = || head(Dimension::Tokens, reading(100_000, 100_000));
    let workspaces = |rig: &Rig| -> Vec<u64> {
        let budgets = rig.pacer.status(rig.time()).into_iter().flat_map(|pool| pool.budgets);
        budgets.filter_map(|budget| Some(budget.workspace?.0)).collect()
    };
    rig.hear_as(5_000, &of(5_000, limited()));
    (5_001..7_000).for_each(|key| rig.hear_as(key, &of(key, ample())));
    assert_eq!(workspaces(&rig), [5_000]);
    (7_000..9_000).for_each(|key| rig.hear_as(key, &of(key, limited())));
    let kept = workspaces(&rig);
    assert!((500..=1_000).contains(&kept.len()) && kept.contains(&8_999), "{}", kept.len());
}
