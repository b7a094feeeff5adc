use super::{caches::conversation, *};

#[test]
fn each_attempt_and_each_end_without_one_is_recorded_once() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    rig.attempts.clear();
    let id = rig.call(1_000);
    rig.leaves(id);
    rig.refuse(id, &input_budget(60_000, 0), &refusal(Cause::InputTokens, 5.0));
    rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    let abandoned = rig.call(10);
    rig.cancel(abandoned);
    rig.leaves(id);
    rig.pass(2.0);
    rig.end(id, uncached(1_100));

    let told: Vec<_> = rig.attempts.iter().map(|attempt| (attempt.number, attempt.fate)).collect();
    let expected = [
        (1, Fate::Failed(Cause::InputTokens)),
        (0, Fate::TurnedAway(Shed::Deadline)),
        (0, Fate::Abandoned),
        (2, Fate::Finished),
    ];
    assert_eq!(told, expected);
    let last = &rig.attempts[3];
    assert_eq!(
        (last.waited_for, last.tokens, last.in_flight),
        (Some(Cause::InputTokens), Some(uncached(1_100)), 1)
    );
    assert_between(last.queued.as_secs_f64(), 5.0, 5.5);
    assert_between(last.duration.as_secs_f64(), 1.99, 2.01);
}

#[test]
fn observing_neither_holds_nor_retries_nor_overrules() {
    let mut rig = Rig::with(Policy { observe: true, ..Policy::default() });
    rig.hear(&input_budget(60_000, 0));
    let calls = rig.calls(50, 10_000);
    assert_eq!(rig.sent(&calls), 50);
    for (&id, cause) in calls.iter().zip([Cause::InputTokens, Cause::SpendCap]) {
        rig.leaves(id);
        rig.refuse(id, &Head::default(), &cause.into());
        assert_eq!(rig.verdict(id).1, relayed(cause, false));
    }
    let status = rig.pacer.status(rig.time());
    assert_eq!((status[0].in_flight, status[0].budgets[1].headroom), (48, 0.0));
}

#[test]
fn a_spend_cap_shows_until_a_later_call_is_accepted() {
    let mut rig = Rig::new().warm(&ample());
    let earlier = rig.call(10);
    rig.pass(1.0);
    let refused = rig.call(10);
    rig.leaves(refused);
    rig.refuse(refused, &Head::default(), &Cause::SpendCap.into());
    rig.finish(earlier, &ample(), uncached(10));
    assert_eq!(rig.pacer.status(rig.time())[0].binding, Some(Cause::SpendCap));
    rig.pass(1.0);
    rig.hear(&ample());
    assert_eq!(rig.pacer.status(rig.time())[0].binding, None);
}

#[test]
fn a_repeated_prefix_is_measured_and_a_miss_is_explained() {
    let cases = [
        (&[8_000, 2_000], 9, 10.0, 8_000, None),
        (&[8_000, 2_000], 1, 10.0, 8_000, Some(CacheMiss::BreakpointTooLate)),
        (&[8_000, 2_000], 0, 400.0, 0, Some(CacheMiss::Expired)),
        (&[8_000, 2_000], 0, 0.0, 8_000, Some(CacheMiss::Concurrent)),
        (&[500, 9_500], 0, 10.0, 0, Some(CacheMiss::TooShort)),
    ];
    for (blocks, breakpoint, pause, repeated, miss) in cases {
        let mut rig = Rig::with(Policy { observe: true, ..Policy::default() });
        for question in [100, 101] {
            let id = rig.submit(Caller::default(), conversation(blocks, breakpoint, question));
            rig.end(id, uncached(10_000));
            rig.pass(pause);
        }
        assert_eq!(
            (rig.attempts[0].repeated_tokens, rig.attempts[1].repeated_tokens, rig.attempts[1].cache_miss),
            (0, repeated, miss)
        );
    }
}
