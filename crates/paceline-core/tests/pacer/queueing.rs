use super::*;

fn drained() -> Rig {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    rig.hear(&input_budget(60_000, 0));
    rig
}

fn of_class(priority: Priority) -> Caller {
    Caller { priority, ..Caller::default() }
}

#[test]
fn a_call_leaves_the_line_from_any_place() {
    let mut rig = drained();
    let [a, b, c] = [10_000, 30_000, 1_000].map(|input| rig.call(input));
    rig.cancel(b);
    assert!(rig.leaves(a) + 3.0 > rig.leaves(c));
    assert_eq!((rig.pacer.waiting_calls(), rig.verdicts.len()), (0, 0));
}

#[test]
fn small_calls_do_not_starve_a_large_one() {
    let mut rig = drained();
    let (large, small) = (rig.call(40_000), rig.calls(200, 500));
    assert!(rig.wait_of(small[0]) < 2.0);
    // By itself it would wait 40 s.
    assert_between(rig.wait_of(large), 45.0, 55.0);
    assert_between(500.0 * rig.sent(&small) as f64, 8_000.0, 10_000.0);
}

#[test]
fn an_agents_small_turn_does_not_wait_behind_a_whole_batch() {
    let mut rig = drained();
    rig.calls(40, 4_000);
    let of_batch = rig.call(800);
    let turn = rig.submit(Caller::default(), Request { kind: Digest(2), ..request(800) });
    assert!(rig.wait_of(turn) < 5.0);
    rig.pass(15.0);
    assert_eq!(rig.sent(&[of_batch]), 0);
}

#[test]
fn a_refused_call_keeps_its_turn_before_other_keys() {
    let mut rig = drained();
    let other = Caller { key: Digest(7), ..Caller::default() };
    let known = rig.submit(other, request(10));
    rig.leaves(known);
    rig.finish(known, &input_budget(60_000, 0), uncached(10));
    let large = rig.call(20_000);
    let others: Vec<_> = (0..20).map(|_| rig.submit(other, request(6_000))).collect();
    rig.leaves(large);
    let before = rig.sent(&others);
    rig.refuse(large, &input_budget(60_000, 17_000), &refusal(Cause::InputTokens, 3.0));
    rig.leaves(large);
    assert_eq!(rig.sent(&others), before);
}

#[test]
fn a_large_call_lets_none_go_first_if_its_time_is_short_or_they_are_of_a_lower_class() {
    let hurried = Caller { deadline: Some(seconds(50.0)), ..Caller::default() };
    for (first, second) in [(hurried, Caller::default()), (Caller::default(), of_class(Priority::Background))]
    {
        let mut rig = drained();
        let (large, small) = (rig.submit(first, request(40_000)), rig.submit(second, request(100)));
        rig.pass(9.0);
        assert_eq!(rig.sent(&[large, small]), 0);
    }
}

#[test]
fn a_person_goes_ahead_of_a_batch() {
    let mut rig = drained();
    (0..100).for_each(|_| _ = rig.submit(of_class(Priority::Background), request(1_000)));
    let person = rig.submit(of_class(Priority::Interactive), request(1_000));
    assert!(rig.wait_of(person) < 3.0);
}

#[test]
fn constant_interactive_load_does_not_starve_a_batch_call() {
    let mut rig = drained();
    (0..200).for_each(|_| _ = rig.submit(of_class(Priority::Interactive), request(1_000)));
    let batch = rig.submit(of_class(Priority::Background), request(1_000));
    assert_between(rig.wait_of(batch), 10.0, 20.0);
}

#[test]
fn tenants_divide_their_keys_share_and_configuration_sets_weight_and_highest_class() {
    let heavy = Tenant {
        name: "heavy".into(),
        limits: TenantLimits::default(),
        weight: 2.0,
        highest_priority: Priority::Normal,
        auto_cache: None,
    };
    let ceilings = Ceilings { requests_per_minute: 600.try_into().ok(), ..Ceilings::default() };
    let mut rig = Rig::with(Policy {
        tenants: [(Digest(50), heavy)].into(),
        members: [(Digest(3), Digest(50))].into(),
        ceilings,
        ..Policy::default()
    });
    let callers = [
        (1, None, Priority::Normal),
        (2, Some(1), Priority::Normal),
        (2, Some(2), Priority::Normal),
        (3, None, Priority::Interactive),
    ];
    let callers = callers.map(|(key, tenant, priority)| Caller {
        key: Digest(key),
        tenant: tenant.map(Digest),
        priority,
        ..Caller::default()
    });
    for caller in callers {
        let id = rig.submit(caller, request(10));
        rig.leaves(id);
        rig.finish(id, &head(Dimension::Requests, reading(600, 0)), uncached(10));
    }
    let calls = callers.map(|caller| (0..300).map(|_| rig.submit(caller, request(10))).collect::<Vec<_>>());
    rig.pass(40.0);
    for (calls, share) in calls.iter().zip([100.0, 50.0, 50.0, 200.0]) {
        assert_between(rig.sent(calls) as f64, 0.9 * share, 1.1 * share);
    }
}

#[test]
fn an_idle_keys_call_goes_next_however_many_tenants_another_has() {
    let mut rig = Rig::with(Policy {
        ceilings: Ceilings { requests_per_minute: 60.try_into().ok(), ..Ceilings::default() },
        ..Policy::default()
    });
    for index in 0..300 {
        rig.submit(
            Caller { key: Digest(1), tenant: Some(Digest(index % 60)), ..Caller::default() },
            request(10),
        );
        rig.submit(Caller { key: Digest(2), ..Caller::default() }, request(10));
    }
    for key in 3..10 {
        rig.pass(13.0);
        let idle = rig.submit(Caller { key: Digest(key), ..Caller::default() }, request(10));
        assert_between(rig.wait_of(idle), 0.0, 2.1);
    }
}

#[test]
fn a_background_prompt_larger_than_the_limit_does_not_hold_a_person_up() {
    let mut rig = drained();
    rig.submit(of_class(Priority::Background), request(100_000));
    for _ in 0..10 {
        rig.pass(5.0);
        let person = rig.submit(of_class(Priority::Interactive), request(1_000));
        assert_between(rig.wait_of(person), 0.0, 0.1);
    }
}

#[test]
fn pools_take_turns_at_a_cap_on_calls_in_flight() {
    let mut rig = Rig::with(Policy { max_in_flight: Some(1), ..Policy::default() }).warm(&ample());
    let (busy, mut other) = (rig.calls(10, 100), request(100));
    other.model.pool = "haiku".into();
    let other = rig.submit(Caller::default(), other);
    for &id in &busy[..2] {
        assert_eq!(rig.sent(&[other]), 0);
        rig.leaves(id);
        rig.cancel(id);
    }
    assert_eq!((rig.sent(&[other]), rig.sent(&busy)), (1, 0));
}

#[test]
fn draining_turns_waiting_and_later_calls_away() {
    let mut rig = drained();
    let waiting = rig.call(10_000);
    rig.act(|pacer, now| pacer.drain(now));
    for id in [waiting, rig.call(10)] {
        assert!(matches!(rig.verdicts[&id].1, Verdict::TurnAway { reason: Shed::ShuttingDown, .. }));
    }
}
