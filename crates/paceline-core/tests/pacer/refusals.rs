use super::*;

/// Refuses the call each time it is sent. Returns when each attempt left, and the last verdict.
fn refuse_to_the_end(rig: &mut Rig, id: CallId, refusal: &Refusal) -> (Vec<f64>, Verdict) {
    let mut attempts = Vec::new();
    loop {
        match rig.verdict(id) {
            (at, Verdict::Send { .. }) => attempts.push(at),
            (_, last) => return (attempts, last),
        }
        rig.refuse(id, &Head::default(), refusal);
    }
}

#[test]
fn an_empty_input_budget_holds_the_pool_for_retry_after_and_the_oldest_goes_first() {
    let mut rig = Rig::new();
    let (refused, later) = (rig.call(100), rig.call(100));
    rig.leaves(refused);
    let drained = Reading { full_in: Some(63.0), ..reading(200_000, 0) };
    rig.refuse(refused, &head(Dimension::InputTokens, drained), &refusal(Cause::InputTokens, 16.0));
    let (first, second) = (rig.leaves(refused), rig.leaves(later));
    assert_between(first, 16.0, 17.0);
    assert_between(second, first + 1e-4, 17.0);
}

#[test]
fn retries_stop_at_six_and_wait_at_least_retry_after() {
    let mut rig = Rig::new();
    let id = rig.call(100);
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::Overloaded, 3.0));
    assert_eq!((attempts.len(), last), (6, gave_up(Cause::Overloaded, true)));
    for (pair, window) in attempts.windows(2).zip([1.0, 2.0, 4.0, 8.0, 8.0]) {
        assert_between(pair[1] - pair[0], 3.0, 3.0 + window);
    }
}

#[test]
fn the_deadline_ends_retries_and_only_one_layer_retries() {
    for (retry_after, tries, is_final) in [(100.0, 3, true), (300.0, 1, false)] {
        let mut rig = Rig::new();
        let id = rig.call(100);
        let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::Unknown, retry_after));
        assert_eq!((attempts.len(), last), (tries, gave_up(Cause::Unknown, is_final)));
    }
}

#[test]
fn what_waiting_cannot_mend_is_returned_at_once_and_holds_nobody() {
    for cause in
        [Cause::SpendCap, Cause::Oversize, Cause::NotEntitled, Cause::Subscription, Cause::Interrupted]
    {
        let mut rig = Rig::new().warm(&ample());
        let id = rig.call(100);
        let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(cause, 600.0));
        assert_eq!((attempts.len(), last), (1, relayed(cause, cause != Cause::Interrupted)));
        let next = rig.call(100);
        assert_eq!(rig.wait_of(next), 0.0);
    }
}

#[test]
fn a_call_larger_than_the_budget_is_sent_once_and_blocks_nobody() {
    let mut rig = Rig::new().warm(&input_budget(1_000, 1_000));
    let (large, small) = (rig.call(2_000), rig.call(100));
    rig.leaves(large);
    rig.refuse(large, &input_budget(1_000, 1_000), &refusal(Cause::InputTokens, 5.0));
    assert_eq!(rig.verdict(large).1, relayed(Cause::Oversize, true));
    assert!(rig.wait_of(small) < 0.2);
}

#[test]
fn an_absurd_retry_after_does_not_stall_the_pool() {
    let mut rig = Rig::new().warm(&ample());
    let id = rig.call(100);
    refuse_to_the_end(&mut rig, id, &refusal(Cause::Requests, 1e7));
    let next = rig.call(100);
    assert!(rig.wait_of(next) < 2.0);
}

#[test]
fn with_no_headers_the_limit_is_taken_from_the_refusal() {
    let mut rig = Rig::new();
    let id = rig.call(100);
    rig.leaves(id);
    rig.refuse(id, &Head::default(), &Refusal { limit: Some(30), ..refusal(Cause::Requests, 1.0) });
    let calls = rig.calls(30, 100);
    rig.pass(21.0);
    assert!((8..=10).contains(&rig.sent(&calls)));
}

#[test]
fn a_concurrency_refusal_lowers_only_the_calls_in_flight() {
    let mut rig = Rig::new().warm(&ample());
    let calls = rig.calls(10, 100);
    for &id in &calls[6..] {
        rig.leaves(id);
        rig.refuse(id, &Head::default(), &Cause::Concurrency.into());
    }
    rig.pass(30.0);
    assert_eq!(
        (rig.sent(&calls[6..]), rig.notices.iter().rfind(|notice| matches!(notice, Notice::Concurrency(_)))),
        (0, Some(&Notice::Concurrency(6)))
    );
    calls[..3].iter().for_each(|&id| rig.end(id, uncached(100)));
    assert_eq!(rig.sent(&calls[6..]), 3);
}

#[test]
fn a_lone_refusal_at_a_learned_cap_does_not_lower_it_but_two_do() {
    let mut rig = Rig::new().warm(&ample());
    let mut caps_after = |successes: usize| {
        let running = rig.calls(3, 100);
        running.iter().for_each(|&id| _ = rig.leaves(id));
        rig.refuse(running[2], &Head::default(), &Cause::Concurrency.into());
        running.iter().for_each(|&id| rig.cancel(id));
        (0..successes).for_each(|_| rig.hear(&ample()));
        rig.notices.drain(..).filter(|notice| matches!(notice, Notice::Concurrency(_))).collect::<Vec<_>>()
    };
    assert_eq!(caps_after(20), [Notice::Concurrency(2)]);
    let mut refuse_one = || {
        let id = rig.call(100);
        rig.leaves(id);
        rig.refuse(id, &Head::default(), &Cause::Concurrency.into());
        rig.cancel(id);
        rig.notices.contains(&Notice::Concurrency(1))
    };
    assert_eq!([refuse_one(), refuse_one()], [false, true]);
}

#[test]
fn a_429_that_names_nothing_holds_the_line_only_where_nothing_else_states_a_limit() {
    for (head, is_held) in [(ample(), false), (Head::default(), true)] {
        let mut rig = Rig::new().warm(&head);
        for id in rig.calls(3, 100) {
            rig.leaves(id);
            rig.refuse(id, &Head::default(), &refusal(Cause::Unknown, 10.0));
        }
        let next = rig.call(100);
        assert_eq!(rig.wait_of(next) >= 10.0, is_held);
    }
}

#[test]
fn a_ramps_short_wait_is_taken_for_a_minute_boundary_until_it_proves_not_to_be() {
    let mut rig = Rig::new().warm(&ample());
    let mut wait_after_refusal = |retry_after| {
        (0..5).for_each(|_| {
            let id = rig.call(10_000);
            rig.leaves(id);
            rig.end(id, uncached(10_000));
        });
        let id = rig.call(10_000);
        rig.leaves(id);
        rig.refuse(
            id,
            &ample(),
            &Refusal { dimension: Some(Dimension::InputTokens), ..refusal(Cause::Ramp, retry_after) },
        );
        let wait = rig.wait_of(id);
        rig.end(id, uncached(10_000));
        wait
    };
    assert_between(wait_after_refusal(20.0), 20.0, 21.0);
    assert_between(wait_after_refusal(5.0), 35.0, 42.0);
}

#[test]
fn an_outage_does_not_multiply_traffic() {
    let mut rig = Rig::new().warm(&ample());
    let (mut calls, mut attempts) = (rig.calls(500, 100), 0);
    while !calls.is_empty() {
        rig.pass(0.1);
        calls.retain(|&id| match rig.verdicts.remove(&id) {
            Some((_, Verdict::Send { .. })) => {
                attempts += 1;
                rig.refuse(id, &Head::default(), &Cause::Overloaded.into());
                true
            }
            Some((_, last)) => {
                assert_eq!(last, gave_up(Cause::Overloaded, true));
                false
            }
            None => true,
        });
    }
    assert!((520..=660).contains(&attempts), "{attempts}");
}

#[test]
fn claude_code_sees_its_refusal_and_is_paced_afterwards() {
    let mut rig = Rig::new().warm(&ample());
    let claude_code = Caller { recovers_itself: true, ..Caller::default() };
    let id = rig.submit(claude_code, request(100));
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::Requests, 5.0));
    assert_eq!((attempts.len(), last), (1, relayed(Cause::Requests, false)));
    let (next, mut fast) = (rig.submit(claude_code, request(100)), request(100));
    fast.model.fast = true;
    let fast = rig.submit(claude_code, fast);
    assert_eq!(rig.wait_of(fast), 0.0);
    assert!(rig.wait_of(next) >= 5.0);
}
