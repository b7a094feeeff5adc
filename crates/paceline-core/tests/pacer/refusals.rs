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
fn retries_wait_at_least_retry_after_and_stop_at_a_configured_number() {
    let mut rig =
        Rig::with(Policy { effort: [Effort { attempts: Some(6), deadline: None }; 3], ..Policy::default() });
    let id = rig.call(100);
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::Overloaded, 3.0));
    assert_eq!((attempts.len(), last), (6, gave_up(Cause::Overloaded, true)));
    for (pair, window) in attempts.windows(2).zip([1.0, 2.0, 4.0, 8.0, 8.0]) {
        assert_between(pair[1] - pair[0], 3.0, 3.0 + window);
    }
}

#[test]
fn attempts_last_as_long_as_the_deadline_and_only_one_layer_retries() {
    for (retry_after, tries, is_final) in [(250.0, 3, true), (700.0, 1, false)] {
        let mut rig = Rig::new();
        let id = rig.call(100);
        let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::Unknown, retry_after));
        assert_eq!((attempts.len(), last), (tries, gave_up(Cause::Unknown, is_final)));
    }
    let mut rig = Rig::new();
    let id = rig.call(100);
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &Cause::ServerError.into());
    assert_between(attempts[attempts.len() - 1], 590.0, 600.0);
    assert_eq!(last, gave_up(Cause::ServerError, true));
}

#[test]
fn a_wait_that_is_too_long_for_us_is_left_to_the_caller() {
    let mut rig = Rig::new();
    let id = rig.submit(Caller { patience: Some(seconds(30.0)), ..Caller::default() }, request(100));
    rig.leaves(id);
    rig.refuse(id, &Head::default(), &refusal(Cause::InputTokens, 1.0));
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &refusal(Cause::InputTokens, 40.0));
    assert_eq!((attempts.len(), last), (1, gave_up(Cause::InputTokens, false)));
}

#[test]
fn a_person_hears_of_a_failure_within_a_second_and_may_try_again() {
    let mut rig = Rig::new();
    let id = rig.submit(Caller { priority: Priority::Interactive, ..Caller::default() }, request(100));
    let (attempts, last) = refuse_to_the_end(&mut rig, id, &Cause::Overloaded.into());
    assert!(attempts.len() > 1 && rig.now < 1.0, "{attempts:?}");
    assert_eq!(last, gave_up(Cause::Overloaded, false));
}

#[test]
fn a_small_call_is_not_oversize_for_a_stale_header() {
    let mut rig = Rig::new();
    let (_running, id) = (rig.call(50_000), rig.call(100));
    rig.leaves(id);
    rig.refuse(id, &input_budget(60_000, 60_000), &refusal(Cause::Oversize, 45.0));
    assert_between(rig.wait_of(id), 45.0, 46.0);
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
fn a_lone_refusal_of_any_kind_is_forgotten_within_seconds() {
    for cause in [Cause::Requests, Cause::InputTokens, Cause::Ramp, Cause::Concurrency, Cause::Unknown] {
        let mut rig = Rig::new().warm(&ample());
        let id = rig.call(100);
        rig.leaves(id);
        rig.refuse(id, &ample(), &refusal(cause, 1.0));
        let calls = rig.calls(64, 100);
        rig.pass(8.0);
        assert_eq!(rig.sent(&calls), 64, "{cause:?}");
    }
}

#[test]
fn a_concurrency_refusal_lowers_only_the_calls_in_flight() {
    let mut rig = Rig::new().warm(&ample());
    let calls = rig.calls(10, 100);
    for &id in &calls[6..] {
        rig.leaves(id);
        rig.refuse(id, &Head::default(), &Cause::Concurrency.into());
    }
    rig.pass(0.5);
    assert_eq!(rig.sent(&calls[6..]), 0);
    assert_eq!(rig.pacer.status(rig.time())[0].most_in_flight, Some(6));
    calls[..3].iter().for_each(|&id| rig.end(id, uncached(100)));
    assert_eq!(rig.sent(&calls[6..]), 3);
}

#[test]
fn a_429_that_may_be_one_keys_holds_that_key_alone() {
    for (head, cause, held_for) in [(ample(), Cause::Unknown, 2.4), (Head::default(), Cause::Requests, 60.0)]
    {
        let mut rig = Rig::new();
        let other = Caller { key: Digest(7), ..Caller::default() };
        for caller in [other, Caller::default()] {
            let id = rig.submit(caller, request(10));
            rig.leaves(id);
            rig.finish(id, &head, uncached(10));
        }
        let refused = rig.call(100);
        rig.leaves(refused);
        rig.refuse(refused, &head, &refusal(cause, 60.0));
        let (held, free) = (rig.call(100), rig.submit(other, request(100)));
        assert_between(rig.wait_of(free), 0.0, 0.2);
        assert_between(rig.wait_of(held), held_for - 0.2, held_for + 0.3);
    }
}

/// A caller whose first reply has shown that it shares the pool.
fn another_key(rig: &mut Rig, head: &Head) -> Caller {
    let other = Caller { key: Digest(7), ..Caller::default() };
    let first = rig.submit(other, request(10));
    rig.leaves(first);
    rig.finish(first, head, uncached(10));
    other
}

/// Fails every attempt at these calls for so long, and gives the number of attempts.
fn fail_for(rig: &mut Rig, calls: &[CallId], cause: Cause, seconds: usize) -> usize {
    let mut attempts = 0;
    for _ in 0..20 * seconds {
        rig.pass(0.05);
        for &id in calls {
            if let Some((_, verdict)) = rig.verdicts.remove(&id) {
                assert!(matches!(verdict, Verdict::Send { .. }), "{verdict:?}");
                attempts += 1;
                rig.refuse(id, &Head::default(), &cause.into());
            }
        }
    }
    attempts
}

#[test]
fn calls_wait_out_an_outage_while_one_a_second_probes() {
    let mut rig = Rig::new().warm(&ample());
    let calls = rig.calls(500, 100);
    fail_for(&mut rig, &calls, Cause::Overloaded, 3);
    assert!((200..=240).contains(&fail_for(&mut rig, &calls, Cause::Overloaded, 240)));
    rig.pass(5.0);
    assert_eq!(rig.sent(&calls), 500);
}

#[test]
fn one_keys_server_errors_are_no_outage_for_another() {
    let mut rig = Rig::new();
    let failing = rig.calls(50, 100);
    fail_for(&mut rig, &failing, Cause::ServerError, 10);
    let others: Vec<_> =
        (0..5).map(|_| rig.submit(Caller { key: Digest(7), ..Caller::default() }, request(100))).collect();
    rig.pass(0.5);
    assert_eq!(rig.sent(&others), 5);
}

#[test]
fn one_keys_slow_server_errors_do_not_slow_anothers_large_job() {
    let mut rig = Rig::new().warm(&ample());
    let other = another_key(&mut rig, &ample());
    let failing = rig.calls(20, 100);
    rig.pass(1.5);
    failing.iter().for_each(|&id| _ = rig.leaves(id));
    failing.iter().for_each(|&id| rig.refuse(id, &Head::default(), &Cause::ServerError.into()));
    let job: Vec<_> = (0..2_000).map(|_| rig.submit(other, request(10))).collect();
    rig.pass(3.0);
    assert_eq!(rig.sent(&job), job.len());
}

#[test]
fn an_outage_ends_although_some_calls_go_on_failing() {
    let mut rig = Rig::new().warm(&ample());
    let (hopeless, others) = (rig.calls(6, 100), rig.calls(200, 100));
    fail_for(&mut rig, &[&hopeless[..], &others].concat(), Cause::ServerError, 10);
    fail_for(&mut rig, &hopeless, Cause::ServerError, 20);
    assert_eq!(rig.sent(&others), others.len());
}

#[test]
fn a_new_call_is_the_next_probe_and_not_the_requests_that_always_fail() {
    let mut rig = Rig::new().warm(&ample());
    let hopeless = rig.calls(12, 100);
    for _ in 0..5 {
        fail_for(&mut rig, &hopeless, Cause::ServerError, 20);
        let id = rig.call(100);
        assert!(rig.wait_of(id) < 1.3);
        rig.finish(id, &ample(), uncached(100));
    }
}

#[test]
fn calls_that_were_backing_off_when_an_outage_began_let_a_new_call_probe_first() {
    let mut rig = Rig::new().warm(&ample());
    let hopeless = rig.calls(12, 100);
    rig.pass(1.5);
    fail_for(&mut rig, &hopeless, Cause::ServerError, 2);
    let id = rig.call(100);
    assert!(rig.wait_of(id) < 1.3);
}

#[test]
fn an_outage_is_noticed_again_after_a_lone_call_has_passed() {
    let mut rig = Rig::new().warm(&ample());
    let calls = rig.calls(100, 100);
    fail_for(&mut rig, &calls, Cause::Overloaded, 120);
    let lucky = rig.submit(Caller { priority: Priority::Interactive, ..Caller::default() }, request(100));
    rig.leaves(lucky);
    rig.finish(lucky, &ample(), uncached(100));
    fail_for(&mut rig, &calls, Cause::Overloaded, 3);
    assert!(fail_for(&mut rig, &calls, Cause::Overloaded, 60) <= 60);
}

#[test]
fn interactive_calls_that_always_fail_do_not_put_off_the_probes() {
    let mut rig = Rig::new().warm(&ample());
    let person = Caller { priority: Priority::Interactive, ..another_key(&mut rig, &ample()) };
    let calls = rig.calls(100, 100);
    fail_for(&mut rig, &calls, Cause::Overloaded, 10);
    for _ in 0..40 {
        let id = rig.submit(person, request(100));
        rig.leaves(id);
        rig.refuse(id, &Head::default(), &Refusal { is_final: true, ..refusal(Cause::ServerError, 30.0) });
        rig.pass(0.5);
    }
    assert_eq!(rig.sent(&calls), calls.len());
}

#[test]
fn a_held_keys_backlog_gets_no_other_call_turned_away() {
    let mut rig = Rig::new().warm(&head(Dimension::Requests, reading(60, 59)));
    let other = another_key(&mut rig, &head(Dimension::Requests, reading(60, 58)));
    let failing = rig.calls(300, 100);
    fail_for(&mut rig, &failing, Cause::ServerError, 10);
    let hurried = Caller { priority: Priority::Background, patience: Some(seconds(60.0)), ..other };
    let id = rig.submit(hurried, request(100));
    assert!(rig.wait_of(id) < 1.0);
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
    let fast = rig.submit(Caller { never_waits: true, ..claude_code }, fast);
    assert_eq!(rig.wait_of(fast), 0.0);
    assert!(rig.wait_of(next) >= 5.0);
}

#[test]
fn refusals_that_come_at_any_rate_do_not_slow_calls_ever_more() {
    for retry_after in [None, Some(seconds(1.0))] {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
        let mut finished = [0; 4];
        let mut id = rig.call(10);
        while let Some(count) = finished.get_mut((rig.leaves(id) / 300.0) as usize) {
            rig.pass(0.05);
            if random.f64() < 0.04 {
                rig.refuse(id, &Head::default(), &Refusal { retry_after, ..Cause::Requests.into() });
            } else {
                rig.finish(id, &Head::default(), uncached(10));
                *count += 1;
                id = rig.call(10);
            }
        }
        // Their round trips and a second for each refusal allow 3,200 in five minutes.
        assert!(finished[3] > 1_600, "{finished:?}");
    }
}

#[test]
fn a_call_waits_as_it_was_asked_though_its_organization_becomes_known_meanwhile() {
    let mut rig = Rig::new();
    let [failed, served] = [rig.call(10), rig.call(10)];
    rig.leaves(failed);
    rig.leaves(served);
    rig.refuse(failed, &Head::default(), &refusal(Cause::Overloaded, 20.0));
    rig.finish(served, &ample(), uncached(10));
    assert_between(rig.wait_of(failed), 20.0, 22.0);
}

#[test]
fn a_limit_below_the_stated_one_holds_no_other_workspace() {
    for (limit, is_held) in [(60, false), (10_000, true)] {
        let mut rig = Rig::new().warm(&ample());
        let other = Caller { key: Digest(77), ..Caller::default() };
        let first = rig.submit(other, request(10));
        rig.finish(first, &Head { workspace: Some(Digest(3_000)), ..ample() }, uncached(10));
        let refused = rig.call(10);
        rig.leaves(refused);
        let named = Refusal {
            dimension: Some(Dimension::Requests),
            limit: Some(limit),
            ..refusal(Cause::Requests, 4.0)
        };
        rig.refuse(refused, &ample(), &named);
        let next = rig.submit(other, request(10));
        assert_eq!(rig.wait_of(next) > 1.0, is_held);
    }
}

#[test]
fn a_limit_on_new_schemas_holds_only_the_call_that_met_it() {
    let mut rig = Rig::new().warm(&ample());
    let refused = rig.call(10);
    rig.leaves(refused);
    rig.refuse(refused, &ample(), &Refusal { spares_others: true, ..refusal(Cause::Unknown, 10.0) });
    let others = rig.calls(20, 10);
    rig.pass(1.0);
    assert_eq!(rig.sent(&others), 20);
    assert!(rig.wait_of(refused) >= 9.0);
}

#[test]
fn a_refusal_that_comes_after_the_pause_is_still_waited_out() {
    let mut rig = Rig::new().warm(&ample());
    let [quick, slow] = [(); 2].map(|()| rig.call(10));
    rig.leaves(quick);
    rig.leaves(slow);
    rig.pass(0.1);
    rig.refuse(quick, &ample(), &refusal(Cause::Requests, 1.0));
    rig.leaves(quick);
    rig.pass(0.5);
    rig.refuse(slow, &ample(), &refusal(Cause::Requests, 20.0));
    assert_between(rig.wait_of(slow), 20.0, 20.5);
}
