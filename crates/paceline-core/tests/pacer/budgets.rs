use std::num::NonZeroU64;

use super::*;

#[test]
fn ten_calls_wait_for_nothing_at_1000_rpm() {
    let mut rig = Rig::new();
    rig.hear(&head(Dimension::Requests, reading(1_000, 999)));
    let calls = rig.calls(10, 100);
    assert_eq!(rig.sent(&calls), 10);
}

#[test]
fn ten_calls_leave_within_half_a_second_when_cold_or_at_50_rpm() {
    for mut rig in [Rig::new(), Rig::new().warm(&head(Dimension::Requests, reading(50, 49)))] {
        let calls = rig.calls(10, 100);
        assert_eq!(rig.sent(&calls), 1);
        assert_between(rig.wait_of(calls[9]), 0.1, 0.5);
    }
}

#[test]
fn remembered_limits_are_a_first_guess() {
    let (learned, mut rig) = (Rig::new().warm(&ample()).pacer.memory(), Rig::new());
    rig.act(|pacer, now| pacer.recall(now, learned));
    let calls = rig.calls(10, 100);
    assert_eq!(rig.sent(&calls), 10);
    rig.finish(calls[9], &input_budget(6_000, 0), uncached(100));
    let next = rig.call(1_000);
    assert!(rig.wait_of(next) > 10.0);
}

#[test]
fn simultaneous_calls_cannot_overshoot() {
    let mut rig = Rig::new().warm(&input_budget(30_000, 30_000));
    let calls = rig.calls(5, 10_000);
    rig.pass(1.0);
    assert!((2..=3).contains(&rig.sent(&calls)));
}

#[test]
fn estimates_that_no_reply_has_checked_are_tested_until_a_call_is_refused() {
    let mut rig = Rig::new().warm(&input_budget(100_000, 100_000));
    let calls = rig.calls(8, 45_000);
    // By the estimates, the third would wait 20 s and each further one 27 s.
    assert_between(rig.wait_of(calls[4]), 3.0, 5.0);
    rig.refuse(calls[4], &input_budget(100_000, 0), &refusal(Cause::InputTokens, 1.0));
    rig.leaves(calls[4]);
    assert!(rig.wait_of(calls[5]) > 20.0);
}

#[test]
fn a_call_whose_refusal_would_reach_its_caller_tests_no_estimates() {
    let once = Policy { effort: [Effort { attempts: Some(1), ..Effort::default() }; 3], ..Policy::default() };
    let recovering = Caller { recovers_itself: true, ..Caller::default() };
    let hurried = Caller { patience: Some(seconds(60.0)), ..Caller::default() };
    for (policy, caller) in
        [(once, Caller::default()), (Policy::default(), recovering), (Policy::default(), hurried)]
    {
        let mut rig = Rig::with(policy).warm(&input_budget(100_000, 100_000));
        let calls = [0; 3].map(|_| rig.submit(caller, request(45_000)));
        assert!(rig.wait_of(calls[2]) > 20.0);
    }
}

#[test]
fn cache_reads_are_free_unless_the_model_counts_them() {
    let wait_of_fourth = |cache_reads_count| {
        let mut rig = Rig::new().warm(&input_budget(10_000, 10_000));
        let (mut cached, mut wait) = (request(2_000), 0.0);
        // Hidden input keeps the estimator from learning that these prompts are long.
        (cached.model.cache_reads_count, cached.prompt.hidden_tokens) = (cache_reads_count, 1.0);
        for _ in 0..4 {
            let id = rig.submit(Caller::default(), cached.clone());
            wait = rig.wait_of(id);
            rig.end(id, Tokens { cache_read: 8_000, ..uncached(2_000) });
        }
        wait
    };
    assert!(wait_of_fourth(false) < 6.0);
    assert!(wait_of_fourth(true) > 50.0);
}

#[test]
fn an_oversize_call_goes_on_a_full_bucket_and_its_debt_is_carried() {
    let mut rig = Rig::new().warm(&input_budget(30_000, 30_000));
    let (first, large) = (rig.call(10_000), rig.call(56_919));
    rig.leaves(first);
    assert_between(rig.wait_of(large), 20.0, 22.0);
    rig.finish(large, &input_budget(30_000, 0), uncached(56_919));
    let next = rig.call(1_000);
    assert_between(rig.wait_of(next), 55.0, 62.0);
}

#[test]
fn a_debt_that_only_reset_shows_is_put_to_the_test() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    rig.hear(&head(Dimension::InputTokens, Reading { full_in: Some(90.0), ..reading(60_000, 0) }));
    let next = rig.call(1_000);
    assert_between(rig.wait_of(next), 1.0, 3.0);
}

#[test]
fn an_absurd_usage_does_not_lock_the_pool() {
    let full = head(Dimension::OutputTokens, reading(60_000, 60_000));
    for tokens in [uncached(100_000_000), Tokens { output: 600_000, ..uncached(10) }] {
        let mut rig = Rig::new().warm(&full);
        let odd = rig.call(10);
        rig.leaves(odd);
        rig.finish(odd, &full, tokens);
        let next = rig.call(1_000);
        assert_between(rig.wait_of(next), 0.0, 0.2);
    }
}

#[test]
fn a_header_that_shows_room_outvotes_our_own_count() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    let large = rig.call(55_000);
    rig.leaves(large);
    rig.end(large, uncached(55_000));
    rig.pass(5.0);
    rig.hear(&input_budget(60_000, 60_000));
    let next = rig.call(40_000);
    assert_between(rig.wait_of(next), 0.0, 0.2);
}

#[test]
fn one_ceiling_holds_for_all_keys_whose_organization_is_not_named() {
    let ceilings = Ceilings { requests_per_minute: NonZeroU64::new(6), ..Ceilings::default() };
    let mut rig = Rig::with(Policy { ceilings, ..Policy::default() });
    let calls: Vec<_> = (0..50)
        .map(|n| rig.submit(Caller { key: Digest(1 + n % 5), ..Caller::default() }, request(10)))
        .collect();
    rig.pass(15.0);
    assert_eq!(rig.sent(&calls), 7);
}

#[test]
fn the_status_says_why_the_line_waits_and_until_when() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    rig.hear(&input_budget(60_000, 0));
    let next = rig.call(10_000);
    let wait = rig.pacer.status(rig.time())[0].wait.unwrap();
    assert_eq!((wait.reason, wait.cause), (Reason::Refill, Some(Cause::InputTokens)));
    assert_between(rig.wait_of(next) - wait.seconds.unwrap(), -0.1, 0.1);
    assert!(
        rig.notices.iter().any(|notice| notice.to_string().contains("the input tokens budget must refill"))
    );
}

#[test]
fn an_empty_request_budget_waits_for_one_request_not_for_the_reset() {
    let mut rig = Rig::new();
    rig.hear(&head(Dimension::Requests, Reading { full_in: Some(600.0), ..reading(60, 0) }));
    let next = rig.call(10);
    assert_between(rig.wait_of(next), 0.9, 1.5);
}

#[test]
fn a_slow_replys_stale_figure_does_not_undo_a_newer_one() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    let slow = rig.call(10);
    rig.leaves(slow);
    rig.pass(5.0);
    rig.hear(&input_budget(60_000, 0));
    rig.finish(slow, &input_budget(60_000, 60_000), uncached(10));
    let next = rig.call(10_000);
    assert!(rig.wait_of(next) > 10.0);
}

#[test]
fn a_passing_overcharge_is_obeyed_and_then_forgotten() {
    let mut rig = Rig::new().warm(&input_budget(30_000, 30_000));
    let mut pdf = request(1_600);
    pdf.prompt.overcharged = true;
    let pdf = rig.submit(Caller::default(), pdf);
    rig.leaves(pdf);
    rig.act(|pacer, now| pacer.on_head(now, pdf, &input_budget(30_000, 3_000), true));
    let next = rig.call(15_000);
    rig.pass(3.0);
    assert_eq!(rig.sent(&[next]), 0);
    rig.end(pdf, uncached(1_600));
    assert_eq!(rig.sent(&[next]), 1);
}

#[test]
fn with_no_limit_header_the_highest_remaining_stands_in() {
    let mut rig = Rig::new();
    for remaining in [40_000, 60_000, 0] {
        rig.hear(&head(Dimension::InputTokens, Reading { remaining: Some(remaining), ..Reading::default() }));
    }
    // The refill is not known, so only a refusal can show that there is no room.
    let next = rig.call(1_000);
    assert_between(rig.wait_of(next), 0.0, 0.2);
    assert!(rig.notices.contains(&Notice::Limit {
        dimension: Dimension::InputTokens,
        per_minute: 60_000,
        of_workspace: false
    }));
}

#[test]
fn a_ceiling_or_share_holds_under_the_stated_limit_or_without_one() {
    let ceiling = Ceilings { requests_per_minute: NonZeroU64::new(10), ..Ceilings::default() };
    let share = Ceilings { share: Some(0.001), ..Ceilings::default() };
    for (ceilings, head) in [(ceiling, ample()), (ceiling, Head::default()), (share, ample())] {
        let mut rig = Rig::with(Policy { ceilings, ..Policy::default() });
        let first = rig.call(10);
        rig.pass(0.5);
        rig.finish(first, &head, uncached(10));
        let mut brief = request(10);
        brief.max_tokens = Some(10);
        let calls: Vec<_> = (0..30).map(|_| rig.submit(Caller::default(), brief.clone())).collect();
        rig.pass(4.0);
        assert_eq!(rig.sent(&calls), 9);
        rig.pass(60.0);
        assert_eq!(rig.sent(&calls), 19);
    }
}

#[test]
fn keys_share_a_budget_only_once_a_reply_names_their_organization() {
    let mut rig = Rig::new();
    rig.hear(&input_budget(60_000, 0));
    let stranger = Caller { key: Digest(7), ..Caller::default() };
    let (first, second) = (rig.submit(stranger, request(10)), rig.submit(stranger, request(20_000)));
    assert_eq!(rig.wait_of(first), 0.0);
    rig.finish(first, &Head { readings: Default::default(), ..ample() }, uncached(10));
    assert!(rig.wait_of(second) > 20.0);
}

#[test]
fn one_pool_never_holds_up_another() {
    let mut rig = Rig::with(Policy { max_queued_calls: 1, ..Policy::default() });
    rig.hear(&input_budget(60_000, 0));
    let (held, mut other) = (rig.call(30_000), request(30_000));
    other.model.pool = "haiku".into();
    let other = rig.submit(Caller::default(), other);
    assert_eq!((rig.sent(&[held]), rig.sent(&[other])), (0, 1));
}

#[test]
fn a_workspaces_budget_holds_that_workspace_alone_and_a_later_sum_does_not_erase_it() {
    let mut rig = Rig::new().warm(&ample());
    let neighbour = Caller { key: Digest(7), ..Caller::default() };
    let id = rig.submit(neighbour, request(10));
    rig.leaves(id);
    rig.finish(id, &Head { workspace: Some(Digest(3_000)), ..ample() }, uncached(10));
    rig.hear(&head(Dimension::Tokens, reading(60_000, 5_000)));
    rig.hear(&ample());
    let (held, free) = (rig.call(30_000), rig.submit(neighbour, request(30_000)));
    assert_between(rig.wait_of(free), 0.0, 0.1);
    assert_between(rig.wait_of(held), 24.0, 35.0);
}

#[test]
fn an_advisors_tokens_are_charged_to_its_own_pool() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    let mut asking = request(10);
    asking.model.pool = "haiku".into();
    let id = rig.submit(Caller::default(), asking);
    let usage = Usage { elsewhere: vec![("sonnet".into(), uncached(60_000))], ..Usage::default() };
    rig.act(|pacer, now| pacer.on_end(now, id, Ending::Complete(usage)));
    let next = rig.call(10_000);
    assert!(rig.wait_of(next) > 10.0);
}

#[test]
fn an_advisors_tokens_are_not_charged_again_once_a_header_shows_them() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    let mut asking = request(10);
    asking.model.pool = "haiku".into();
    let id = rig.submit(Caller::default(), asking);
    rig.pass(5.0);
    rig.hear(&input_budget(60_000, 18_000));
    let usage = Usage { elsewhere: vec![("sonnet".into(), uncached(42_000))], ..Usage::default() };
    rig.act(|pacer, now| pacer.on_end(now, id, Ending::Complete(usage)));
    let next = rig.call(10_000);
    assert_between(rig.wait_of(next), 0.0, 0.2);
}

fn token(number: u64) -> Caller {
    Caller { key: Digest(number), has_renewed_token: true, ..Caller::default() }
}

#[test]
fn calls_pass_through_and_are_not_retried_once_a_reply_shows_a_subscription() {
    let mut rig = Rig::new();
    let first = rig.submit(token(1), request(10));
    rig.leaves(first);
    rig.finish(first, &Head { subscription: true, ..Head::default() }, uncached(10));
    let calls: Vec<_> = (0..50).map(|_| rig.submit(token(1), request(100_000))).collect();
    assert_eq!(rig.sent(&calls), 50);
    rig.leaves(calls[0]);
    rig.refuse(calls[0], &Head::default(), &Cause::Overloaded.into());
    assert_eq!(rig.verdict(calls[0]).1, relayed(Cause::Overloaded, false));
}

#[test]
fn a_renewed_token_waits_for_the_budget_that_the_last_one_spent() {
    let mut rig = Rig::new();
    let first = rig.submit(token(1), request(10));
    rig.leaves(first);
    rig.finish(first, &input_budget(60_000, 0), uncached(10));
    let renewed = rig.submit(token(2), request(10_000));
    assert!(rig.wait_of(renewed) > 10.0);
}

#[test]
fn a_call_that_comes_back_after_being_given_up_is_sent_only_once_more() {
    let effort = [Effort { deadline: None, attempts: Some(2) }; 3];
    let mut rig = Rig::with(Policy { effort, ..Policy::default() });
    for attempts in [2, 1, 1] {
        let call = rig.submit(Caller { retries_regardless: true, ..Caller::default() }, request(10));
        for _ in 0..attempts {
            rig.leaves(call);
            rig.refuse(call, &Head::default(), &Cause::Overloaded.into());
        }
        assert_eq!(rig.verdict(call).1, gave_up(Cause::Overloaded, attempts > 1));
    }
}

#[test]
fn calls_that_hang_do_not_hold_a_full_output_budget() {
    let full = head(Dimension::OutputTokens, reading(20_000, 20_000));
    let mut rig = Rig::new();
    for _ in 0..5 {
        let id = rig.call(10);
        rig.leaves(id);
        rig.pass(30.0);
        rig.finish(id, &full, Tokens { output: 1_500, ..uncached(10) });
    }
    // They come slowly enough for each to be admitted, and none ever ends.
    for hung in 0..200 {
        let id = rig.submit(Caller::default(), Request { max_tokens: Some(32_000), ..request(10) });
        assert!(rig.wait_of(id) < 60.0, "after {hung}");
        rig.pass(30.0);
    }
}

#[test]
fn a_short_first_reply_does_not_let_a_whole_launch_go() {
    let full = head(Dimension::OutputTokens, reading(12_000, 12_000));
    let mut rig = Rig::new();
    let first = rig.call(10);
    rig.act(|pacer, now| pacer.on_head(now, first, &full, true));
    let calls = rig.calls(120, 10);
    rig.pass(1.0);
    rig.end(first, Tokens { output: 50, ..uncached(10) });
    rig.pass(1.0);
    assert!(rig.sent(&calls) < 70, "{}", rig.sent(&calls));
}

#[test]
fn calls_that_are_each_of_a_new_kind_learn_from_each_other() {
    let full = head(Dimension::OutputTokens, reading(8_000, 8_000));
    let mut rig = Rig::new();
    let background = Caller { priority: Priority::Background, ..Caller::default() };
    let submit = |rig: &mut Rig, kind| rig.submit(background, Request { kind: Digest(kind), ..request(10) });
    for kind in 0..100 {
        let id = submit(&mut rig, kind);
        rig.leaves(id);
        rig.pass(1.0);
        rig.finish(id, &full, uncached(10));
    }
    let calls: Vec<_> = (100..110).map(|kind| submit(&mut rig, kind)).collect();
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 10);
}

#[test]
fn a_workspaces_limit_on_requests_is_not_taken_for_one_on_tokens() {
    let mut rig = Rig::new().warm(&ample());
    let calls = rig.calls(30, 1_000);
    rig.pass(1.0);
    let refusal =
        Refusal { dimension: Some(Dimension::Requests), limit: Some(600), ..refusal(Cause::Workspace, 1.0) };
    for &id in &calls {
        rig.leaves(id);
    }
    calls[20..].iter().for_each(|&id| rig.refuse(id, &ample(), &refusal));
    rig.pass(4.0);
    assert_eq!(rig.sent(&calls[20..]), 10);
}

#[test]
fn a_workspaces_limit_is_on_output_alone_if_input_leaves_it_full() {
    for (tokens_left, input_left, is_output_only) in
        [(20_000, 1_975_000, true), (1_000, 1_975_000, false), (20_000, 2_000_000, false)]
    {
        let mut stated = head(Dimension::Tokens, reading(20_000, tokens_left));
        stated.readings[Dimension::InputTokens as usize] = reading(2_000_000, input_left);
        let mut rig = Rig::new().warm(&ample());
        let first = rig.call(25_000);
        rig.finish(first, &stated, uncached(25_000));
        let next = rig.call(25_000);
        assert_eq!(rig.wait_of(next) < 1.0, is_output_only, "{tokens_left} {input_left}");
        if is_output_only {
            let on_input =
                Refusal { dimension: Some(Dimension::InputTokens), ..refusal(Cause::Workspace, 1.0) };
            rig.refuse(next, &stated, &on_input);
            rig.leaves(next);
            rig.finish(next, &stated, uncached(25_000));
            let last = rig.call(25_000);
            assert!(rig.wait_of(last) > 1.0);
        }
    }
}

#[test]
fn a_workspaces_limit_counts_output_for_a_while_once_a_refusal_has_said_so() {
    for (named, later, is_held) in [
        (Dimension::InputTokens, 400.0, false),
        (Dimension::Tokens, 400.0, true),
        (Dimension::Tokens, 610.0, false),
    ] {
        let stated = head(Dimension::Tokens, reading(20_000, 20_000));
        let mut rig = Rig::new().warm(&stated);
        let refused = rig.call(10);
        rig.leaves(refused);
        rig.refuse(refused, &stated, &Refusal { dimension: Some(named), ..refusal(Cause::Workspace, 1.0) });
        rig.leaves(refused);
        rig.finish(refused, &stated, uncached(10));
        rig.pass(later);
        rig.hear(&stated);
        let essays =
            [(); 40].map(|()| rig.submit(Caller::default(), Request { kind: Digest(7), ..request(10) }));
        rig.pass(3.0);
        assert_eq!(rig.sent(&essays) < 40, is_held, "{named:?}");
    }
}

#[test]
fn a_workspaces_limit_that_was_only_guessed_is_dropped_when_replies_leave_it_out() {
    let mut rig = Rig::new().warm(&ample());
    rig.hear(&head(Dimension::Tokens, Reading { limit: None, remaining: Some(1_000), full_in: Some(59.0) }));
    rig.hear(&ample());
    let background = Caller { priority: Priority::Background, ..Caller::default() };
    let calls = [(); 5].map(|()| rig.submit(background, request(1_000)));
    rig.pass(2.0);
    assert_eq!(rig.sent(&calls), 5);
}

#[test]
fn a_workspaces_limit_is_not_on_input_if_far_more_input_passes() {
    let mut stated = head(Dimension::Tokens, reading(20_000, 15_000));
    stated.readings[Dimension::InputTokens as usize] = reading(2_000_000, 1_900_000);
    let mut rig = Rig::new().warm(&ample());
    for _ in 0..40 {
        let id = rig.call(2_500);
        rig.leaves(id);
        rig.pass(1.0);
        rig.finish(id, &stated, uncached(2_500));
    }
    let calls = rig.calls(12, 2_500);
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 12);
}

#[test]
fn a_guess_that_a_workspaces_limit_is_on_output_holds_no_other_workspace_and_ends() {
    let essays = |rig: &mut Rig, caller| {
        let calls = [(); 40].map(|()| rig.submit(caller, Request { kind: Digest(7), ..request(10) }));
        rig.pass(3.0);
        let sent = rig.sent(&calls);
        calls.into_iter().for_each(|id| rig.cancel(id));
        sent
    };
    let mut stated = head(Dimension::Tokens, reading(20_000, 20_000));
    stated.readings[Dimension::InputTokens as usize] = reading(2_000_000, 1_900_000);
    let mut rig = Rig::new().warm(&ample());
    let other = Caller { key: Digest(77), ..Caller::default() };
    let first = rig.submit(other, request(10));
    rig.finish(first, &Head { workspace: Some(Digest(3_000)), ..ample() }, uncached(10));
    rig.pass(200.0);
    let overestimated = rig.call(15_000);
    rig.finish(overestimated, &stated, uncached(10));
    assert!(essays(&mut rig, Caller::default()) < 40);
    assert_eq!(essays(&mut rig, other), 40);
    rig.pass(200.0);
    rig.hear(&stated);
    assert_eq!(essays(&mut rig, Caller::default()), 40);
}

#[test]
fn one_keys_small_calls_do_not_take_the_workspaces_budget_from_anothers_large_one() {
    let mut rig = Rig::new().warm(&ample());
    let other = Caller { key: Digest(7), ..Caller::default() };
    let id = rig.submit(other, request(10));
    rig.leaves(id);
    rig.finish(id, &head(Dimension::Tokens, reading(60_000, 0)), uncached(10));
    let large = rig.submit(other, request(10_000));
    rig.calls(100, 1_000);
    assert_between(rig.wait_of(large), 10.0, 30.0);
}

#[test]
fn another_workspaces_traffic_does_not_put_a_workspaces_headers_in_doubt() {
    let mut rig = Rig::new().warm(&ample());
    let neighbour = Caller { key: Digest(7), ..Caller::default() };
    let id = rig.submit(neighbour, request(10));
    rig.leaves(id);
    rig.finish(id, &Head { workspace: Some(Digest(3_000)), ..ample() }, uncached(10));
    let roomy = head(Dimension::Tokens, reading(10_000, 9_000));
    rig.hear(&roomy);
    let id = rig.call(8_000);
    rig.leaves(id);
    rig.finish(id, &head(Dimension::Tokens, reading(10_000, 1_000)), uncached(8_000));
    rig.pass(4.0);
    rig.submit(neighbour, request(50_000));
    rig.hear(&roomy);
    let next = rig.call(5_000);
    assert_between(rig.wait_of(next), 0.0, 0.5);
}
