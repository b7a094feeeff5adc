use super::*;

pub const TEAM: Digest = Digest(50);
/// A dollar for a thousand tokens of input.
const PRICE: Price =
    Price { input: 0.001, cache_write: 0.0, cache_write_hour: 0.0, cache_read: 0.0, output: 0.0 };

pub fn policy(limits: TenantLimits) -> Policy {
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

fn with_requests_a_minute(requests: u64) -> Policy {
    policy(TenantLimits { per_minute: [requests.try_into().ok(), None, None], ..TenantLimits::default() })
}

#[test]
fn a_tenant_that_its_own_ceiling_holds_leaves_the_others_equal_shares() {
    let mut rig = Rig::with(with_requests_a_minute(1)).warm(&head(Dimension::Requests, reading(120, 119)));
    let patient = |caller| Caller { priority: Priority::Normal, deadline: Some(seconds(3_000.0)), ..caller };
    let backlog = |rig: &mut Rig, caller, calls| {
        Vec::from_iter((0..calls).map(|_| rig.submit(patient(caller), request(10))))
    };
    backlog(&mut rig, member(), 20);
    let early = backlog(&mut rig, Caller { account: Some(Digest(1)), ..Caller::default() }, 1_000);
    rig.pass(180.0);
    let before = rig.sent(&early);
    let late = backlog(&mut rig, Caller { account: Some(Digest(2)), ..Caller::default() }, 200);
    rig.pass(60.0);
    assert_between((rig.sent(&early) - before) as f64 / rig.sent(&late) as f64, 0.9, 1.1);
}

#[test]
fn a_call_that_a_tenants_ceiling_turns_away_is_told_when_its_turn_comes() {
    let mut rig = Rig::with(with_requests_a_minute(6)).warm(&ample());
    let hurried = Caller { deadline: Some(seconds(5.0)), ..member() };
    let last = [(); 18].map(|()| rig.submit(hurried, request(10)))[17];
    let (_, Verdict::TurnAway { retry_after, .. }) = rig.verdict(last) else { panic!("it was sent") };
    assert_between(retry_after.as_secs_f64(), 100.0, 120.0);
}

#[test]
fn a_tenants_pools_take_turns_for_its_slots_by_priority() {
    for (priority, calls_before) in [(Priority::Interactive, 0), (Priority::Normal, 1)] {
        let limits = TenantLimits { max_in_flight: 1.try_into().ok(), ..TenantLimits::default() };
        let mut rig = Rig::with(policy(limits)).warm(&ample());
        let backlog =
            [(); 9].map(|()| rig.submit(Caller { priority: Priority::Normal, ..member() }, request(10)));
        let mut other_model = request(10);
        other_model.model.pool = "opus".into();
        rig.pass(1.0);
        let other = rig.submit(Caller { priority, ..member() }, other_model);
        for &id in &backlog[..=calls_before] {
            assert_eq!(rig.sent(&[other]), 0);
            rig.leaves(id);
            rig.pass(2.0);
            rig.finish(id, &ample(), uncached(10));
        }
        assert_eq!(rig.wait_of(other), 0.0);
    }
}

#[test]
fn a_large_background_call_that_saves_up_holds_no_chat_on_another_model() {
    let limits = TenantLimits { per_minute: [None, 60_000.try_into().ok(), None], ..TenantLimits::default() };
    let mut rig = Rig::with(policy(limits)).warm(&ample());
    let mut large = request(55_000);
    large.model.pool = "opus".into();
    (0..2).for_each(|_| _ = rig.submit(Caller { priority: Priority::Background, ..member() }, large.clone()));
    rig.pass(20.0);
    let chat = rig.submit(member(), request(100));
    assert_eq!(rig.wait_of(chat), 0.0);
}

#[test]
fn a_call_with_no_time_to_wait_takes_the_one_slot_that_is_free() {
    let limits = TenantLimits { max_in_flight: 1.try_into().ok(), ..TenantLimits::default() };
    let mut rig = Rig::with(Policy { max_in_flight: Some(1), ..policy(limits) });
    for _ in 0..2 {
        let id = rig.submit(Caller { deadline: Some(seconds(0.0)), ..member() }, request(10));
        rig.leaves(id);
        rig.pass(10.0);
        rig.finish(id, &ample(), uncached(10));
    }
}

#[test]
fn two_pools_use_at_once_the_room_that_a_tenant_is_given() {
    let mut rig = Rig::with(with_requests_a_minute(1)).warm(&ample());
    let mut other_model = request(10);
    other_model.model.pool = "opus".into();
    let patient = Caller { deadline: Some(seconds(3_600.0)), ..member() };
    let ids = Vec::from_iter(
        [request(10), other_model].iter().cycle().take(60).map(|it| rig.submit(patient, it.clone())),
    );
    rig.pass(1.0);
    rig.act(|pacer, now| pacer.set_policy(now, policy(TenantLimits::default())));
    rig.pass(1.5);
    assert_eq!(rig.sent(&ids), 60);
}

#[test]
fn other_callers_replies_do_not_put_off_a_tenants_return() {
    let per_minute = [1.try_into().ok(), None, 1_000.try_into().ok()];
    let mut rig = Rig::with(policy(TenantLimits { per_minute, ..TenantLimits::default() }));
    let others = rig.calls(200, 10);
    rig.act(|pacer, now| pacer.on_head(now, others[0], &ample(), true));
    rig.pass(1.0);
    let hurried = |retry_count| Caller {
        priority: Priority::Normal,
        deadline: Some(seconds(5.0)),
        retry_count,
        ..member()
    };
    let first = rig.submit(hurried(0), request(10));
    rig.leaves(first);
    for retry_count in [0, 1] {
        let id = rig.submit(hurried(retry_count), request(20));
        let (_, Verdict::TurnAway { retry_after, .. }) = rig.verdict(id) else { panic!("it was sent") };
        assert_between(retry_after.as_secs_f64(), 45.0, 80.0);
    }
}
