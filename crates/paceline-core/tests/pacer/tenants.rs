use super::*;

const TEAM: Digest = Digest(50);
/// A dollar for a thousand tokens of input.
const PRICE: Price =
    Price { input: 0.001, cache_write: 0.0, cache_write_hour: 0.0, cache_read: 0.0, output: 0.0 };

fn policy(limits: TenantLimits) -> Policy {
    let tenant = Tenant {
        name: "team".into(),
        weight: 1.0,
        highest_priority: Priority::Interactive,
        auto_cache: None,
        limits,
    };
    Policy { tenants: [(TEAM, tenant)].into(), ..Policy::default() }
}

/// It has the same key as everyone else.
fn member() -> Caller {
    Caller { account: Some(TEAM), price: Some(PRICE), priority: Priority::Interactive, ..Caller::default() }
}

#[test]
fn a_tenants_ceiling_holds_across_models_and_holds_up_nobody_else() {
    let limits = TenantLimits { per_minute: [None, 6_000.try_into().ok(), None], ..TenantLimits::default() };
    let mut rig = Rig::with(policy(limits)).warm(&ample());
    let mut other_model = request(6_000);
    other_model.model.pool = "opus".into();
    let first = rig.submit(member(), other_model);
    rig.leaves(first);
    let held: Vec<_> = (0..50).map(|_| rig.submit(member(), request(3_000))).collect();
    let stranger = rig.call(3_000);
    assert_between(rig.wait_of(stranger), 0.0, 0.2);
    assert_between(rig.wait_of(held[0]), 29.0, 31.0);
}

#[test]
fn each_tenants_wait_is_put_down_to_its_own_ceiling() {
    let ceilings = [[2.try_into().ok(), None, None], [None, 6_000.try_into().ok(), None]];
    let tenant =
        |per_minute| policy(TenantLimits { per_minute, ..TenantLimits::default() }).tenants[&TEAM].clone();
    let tenants = [Digest(1), Digest(2)].into_iter().zip(ceilings.map(tenant)).collect();
    let mut rig = Rig::with(Policy { tenants, ..Policy::default() }).warm(&ample());
    let third_calls = [Digest(1), Digest(2)].map(|account| {
        [(); 3].map(|()| rig.submit(Caller { account: Some(account), ..member() }, request(3_000)))[2]
    });
    for (call, cause) in third_calls.into_iter().zip([Cause::Requests, Cause::InputTokens]) {
        assert_eq!(rig.verdict(call).1, Verdict::Send { waited_for: Some(cause) });
    }
}

#[test]
fn a_new_policy_reaches_the_calls_that_wait_and_a_caller_that_never_waits_keeps_to_it() {
    let cap =
        |calls: u32| policy(TenantLimits { max_in_flight: calls.try_into().ok(), ..TenantLimits::default() });
    let mut rig = Rig::with(cap(1)).warm(&ample());
    let ids = [(); 3].map(|()| rig.submit(Caller { never_waits: true, ..member() }, request(10)));
    rig.pass(5.0);
    assert_eq!(ids.map(|id| rig.verdicts.contains_key(&id)), [true, false, false]);
    rig.act(|pacer, now| pacer.set_policy(now, cap(2)));
    rig.pass(5.0);
    assert_eq!(ids.map(|id| rig.verdicts.contains_key(&id)), [true, true, false]);
}

#[test]
fn estimates_hold_calls_at_a_budgets_edge_and_only_the_bills_refuse_them() {
    let mut rig = Rig::with(policy(TenantLimits { daily_budget_usd: Some(1.5), ..TenantLimits::default() }))
        .warm(&ample());
    rig.pacer.set_day(Day(20270130));
    let ids = [(); 4].map(|()| rig.submit(member(), request(1_000)));
    let finish = |rig: &mut Rig, id, usd| {
        rig.leaves(id);
        rig.pacer.on_bill(id, usd);
        rig.finish(id, &ample(), uncached(1_000));
        rig.pass(1.0);
    };
    rig.pass(1.0);
    assert_eq!(ids.map(|id| rig.verdicts.contains_key(&id)), [true, true, false, false]);
    for (id, usd) in ids.into_iter().zip([0.25, 0.25, 1.0]) {
        finish(&mut rig, id, usd);
    }
    assert!(matches!(rig.verdicts[&ids[3]].1, Verdict::TurnAway { reason: Shed::DailyBudget, .. }));
    assert_eq!(rig.pacer.tenants()[0].spent_today_usd, 1.5);

    rig.pacer.set_day(Day(20270131));
    let next_day = rig.submit(member(), request(1_000));
    rig.leaves(next_day);
}
