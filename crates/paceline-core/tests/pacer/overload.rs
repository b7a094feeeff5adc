use super::*;

/// One call a second, with none to spare.
fn slow(policy: Policy) -> Rig {
    let mut rig = Rig::with(policy).warm(&head(Dimension::Requests, reading(60, 59)));
    rig.hear(&head(Dimension::Requests, reading(60, 0)));
    rig
}

fn told_to_wait(rig: &Rig, id: CallId) -> Option<f64> {
    match rig.verdicts.get(&id)?.1 {
        Verdict::TurnAway { retry_after, .. } => Some(retry_after.as_secs_f64()),
        _ => None,
    }
}

#[test]
fn calls_that_cannot_start_in_time_are_told_at_once_and_staggered_and_early() {
    let mut rig = slow(Policy::default());
    let calls = rig.calls(2_000, 10);
    let waits: Vec<_> = calls.iter().filter_map(|&id| told_to_wait(&rig, id)).collect();
    assert!((1_095..=1_105).contains(&waits.len()), "{}", waits.len());
    assert!(waits.windows(2).all(|pair| (pair[1] - pair[0] - 1.0).abs() < 0.1));
    assert_between(waits[waits.len() - 1], 2_000.0 - 300.0, 2_000.0 - 200.0);
}

#[test]
fn a_caller_that_states_no_patience_is_kept_for_ten_minutes() {
    let mut rig = slow(Policy::default());
    let calls = rig.calls(590, 10);
    rig.pass(600.0);
    assert_eq!(rig.sent(&calls), 590);
}

#[test]
fn callers_that_have_left_hold_nobody_up() {
    let mut rig = slow(Policy::default());
    for id in rig.calls(3_000, 10) {
        rig.cancel(id);
    }
    rig.pass(65.0);
    let calls = rig.calls(200, 10);
    rig.pass(150.0);
    assert_eq!(rig.sent(&calls), 200);
}

#[test]
fn a_belief_that_callers_hang_up_ends_when_they_do_not() {
    let mut rig = slow(Policy::default());
    let killed = rig.calls(100, 10);
    rig.pass(5.0);
    killed.into_iter().for_each(|id| rig.cancel(id));
    let calls = rig.calls(50, 10);
    rig.pass(52.0);
    assert_eq!(rig.sent(&calls), 50);
}

#[test]
fn another_clients_backlog_does_not_crowd_out_a_lone_call() {
    let mut rig = Rig::with(Policy { max_in_flight: Some(1), ..Policy::default() }).warm(&ample());
    let python = Caller { connection_pool: Some(1_000), ..Caller::default() };
    (0..980).for_each(|_| _ = rig.submit(python, request(10)));
    rig.pass(400.0);
    let lone = rig.submit(Caller { priority: Priority::Interactive, ..python }, request(10));
    assert_eq!(told_to_wait(&rig, lone), None);
}

#[test]
fn a_returning_call_keeps_its_place_and_its_twin_does_not_get_one() {
    let mut rig = slow(Policy::default());
    let hasty = Caller { deadline: Some(Duration::ZERO), ..Caller::default() };
    let twin = Request { kind: Digest(77), ..request(10) };
    let id = rig.submit(hasty, twin.clone());
    assert!(told_to_wait(&rig, id).is_some());
    let line = rig.calls(20, 10);
    let newcomer = rig.submit(Caller::default(), twin.clone());
    let returned = rig.submit(Caller { retry_count: 1, ..Caller::default() }, twin);
    assert!(rig.leaves(returned) < rig.leaves(line[0]) && rig.leaves(newcomer) > rig.leaves(line[19]));
}

#[test]
fn a_call_that_was_refused_at_its_deadline_keeps_its_place_too() {
    let mut rig = slow(Policy::default());
    let body = Request { kind: Digest(77), ..request(10) };
    let id = rig.submit(Caller { deadline: Some(seconds(3.0)), ..Caller::default() }, body.clone());
    rig.leaves(id);
    let line = rig.calls(20, 10);
    rig.refuse(id, &head(Dimension::Requests, reading(60, 0)), &refusal(Cause::Requests, 5.0));
    assert_eq!(rig.verdict(id).1, gave_up(Cause::Requests, false));
    let returned = rig.submit(Caller { retry_count: 1, ..Caller::default() }, body);
    assert!(rig.leaves(returned) < rig.leaves(line[0]));
}

#[test]
fn a_neighbour_that_takes_nearly_all_does_not_make_calls_come_back_late() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    for _ in 0..60 {
        rig.hear(&input_budget(60_000, 30_000));
        rig.pass(1.0);
    }
    let id = rig.call(55_000);
    assert!(rig.wait_of(id) < 60.0);
}

#[test]
fn calls_stuck_behind_a_full_connection_pool_are_brought_out_only_if_we_are_what_holds_it() {
    for (most_in_flight, is_turned_away) in [(Some(1), true), (None, false)] {
        let mut rig = Rig::with(Policy { max_in_flight: most_in_flight, ..Policy::default() }).warm(&ample());
        let caller =
            Caller { connection_pool: Some(20), deadline: Some(seconds(1_000.0)), ..Caller::default() };
        (0..20).for_each(|_| _ = rig.submit(caller, request(10)));
        rig.pass(301.0);
        let id = rig.submit(caller, request(10));
        assert_eq!(told_to_wait(&rig, id).is_some(), is_turned_away);
    }
}

#[test]
fn an_older_client_is_never_told_more_than_it_will_obey() {
    let mut rig = slow(Policy::default());
    rig.calls(1_000, 10);
    let id =
        rig.submit(Caller { longest_retry_after: Some(seconds(59.0)), ..Caller::default() }, request(10));
    assert_eq!(told_to_wait(&rig, id), Some(59.0));
}

#[test]
fn a_callers_patience_less_the_replys_duration_bounds_the_wait() {
    let is_kept = |streamed| {
        let mut rig = Rig::new();
        let id = rig.call(10);
        rig.pass(20.0);
        rig.finish(id, &ample(), Tokens { output: 1_000, ..uncached(10) });
        rig.hear(&head(Dimension::Requests, reading(60, 0)));
        rig.calls(40, 10);
        rig.pass(2.0);
        let id = rig.submit(
            Caller { patience: Some(seconds(60.0)), ..Caller::default() },
            Request { streamed, ..request(10) },
        );
        matches!(rig.verdict(id).1, Verdict::Send { .. })
    };
    assert_eq!((is_kept(true), is_kept(false)), (true, false));
}

#[test]
fn a_call_with_no_time_at_all_still_leaves_if_it_need_not_wait() {
    let mut rig = Rig::new();
    let id = rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    assert_eq!(rig.wait_of(id), 0.0);
}

#[test]
fn queued_calls_and_bytes_are_capped() {
    for policy in [
        Policy { max_queued_calls: 5, ..Policy::default() },
        Policy { max_queued_bytes: 5_000, ..Policy::default() },
    ] {
        let mut rig = slow(policy);
        let calls = rig.calls(6, 10);
        assert_eq!(rig.pacer.waiting_calls(), 5);
        assert!(matches!(rig.verdicts[&calls[5]].1, Verdict::TurnAway { reason: Shed::QueueFull, .. }));
    }
}

/// As the deadlines of a launch run out, a call from the middle of the line happens to leave.
#[test]
fn a_call_that_leaves_out_of_turn_does_not_bring_the_others_back_early() {
    let mut rig = slow(Policy::default());
    let caller = || Caller { deadline: Some(seconds(30.0)), is_last_try: true, ..Caller::default() };
    let launch = |_| {
        rig.pass(0.01);
        rig.submit(caller(), request(10))
    };
    let calls: Vec<_> = (0..200).map(launch).collect();
    rig.pass(31.0);
    // About 165 calls are still ahead of the last.
    assert_between(told_to_wait(&rig, calls[199]).unwrap(), 130.0, 165.0);
}

#[test]
fn a_new_job_is_not_judged_by_the_costs_of_the_last() {
    let mut rig = Rig::new().warm(&input_budget(60_000, 60_000));
    for _ in 0..20 {
        let id = rig.call(50_000);
        rig.leaves(id);
        rig.finish(id, &input_budget(60_000, 10_000), uncached(50_000));
        rig.pass(60.0);
    }
    let calls = rig.calls(200, 1_000);
    rig.pass(200.0);
    assert_eq!(rig.sent(&calls), 200);
}

#[test]
fn callers_that_have_left_do_not_make_others_come_back_late() {
    let mut rig = slow(Policy::default());
    for id in rig.calls(800, 10) {
        rig.cancel(id);
    }
    rig.calls(20, 10);
    let id = rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    assert_between(told_to_wait(&rig, id).unwrap(), 15.0, 25.0);
}

#[test]
fn a_reply_of_one_token_does_not_cut_the_deadline_of_other_kinds() {
    let mut rig = Rig::new();
    let check = rig.call(10);
    rig.pass(1.0);
    rig.finish(check, &head(Dimension::Requests, reading(60, 0)), Tokens { output: 1, ..uncached(10) });
    let sdk = Caller { patience: Some(seconds(600.0)), ..Caller::default() };
    let essay = Request { kind: Digest(9), streamed: false, ..request(10) };
    let calls: Vec<_> = (0..30).map(|_| rig.submit(sdk, essay.clone())).collect();
    rig.pass(40.0);
    assert_eq!(rig.sent(&calls), 30);
}

#[test]
fn a_cold_burst_is_ahead_of_later_calls_only_as_far_as_it_was_refused() {
    let mut rig = Rig::new();
    let burst = rig.calls(100, 10);
    rig.pass(1.0);
    let empty = head(Dimension::Requests, reading(60, 0));
    for id in burst.iter().skip(60).copied() {
        rig.leaves(id);
        rig.refuse(id, &empty, &refusal(Cause::Requests, 1.0));
    }
    let id = rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    assert_between(told_to_wait(&rig, id).unwrap(), 38.0, 44.0);
}

#[test]
fn a_call_that_timed_out_in_flight_does_not_wait_again() {
    let mut rig = slow(Policy::default());
    let sdk = Caller { patience: Some(seconds(30.0)), ..Caller::default() };
    let first_try = rig.submit(sdk, request(11));
    rig.calls(100, 10);
    rig.pass(30.0);
    rig.cancel(first_try);
    let retry = rig.submit(Caller { retry_count: 1, ..sdk }, request(11));
    assert_between(rig.wait_of(retry), 0.0, 1.1);
}

#[test]
fn a_call_does_not_leave_once_replies_have_shown_that_its_caller_would_time_out() {
    let mut rig = Rig::new();
    let sdk = Caller { patience: Some(seconds(60.0)), ..Caller::default() };
    let essay = || Request { streamed: false, ..request(10) };
    let first = rig.submit(sdk, essay());
    rig.act(|pacer, now| pacer.on_head(now, first, &head(Dimension::Requests, reading(3, 0)), true));
    let second = rig.submit(sdk, essay());
    rig.pass(18.0);
    rig.end(first, Tokens { output: 2_000, ..uncached(10) });
    assert!(matches!(rig.verdict(second).1, Verdict::TurnAway { .. }));
}

#[test]
fn a_killed_programs_calls_that_were_away_are_ahead_of_nobody() {
    let mut rig = slow(Policy::default());
    for id in rig.calls(2_000, 10) {
        rig.cancel(id);
    }
    rig.calls(20, 10);
    let id = rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    assert_between(told_to_wait(&rig, id).unwrap(), 15.0, 25.0);
}

#[test]
fn the_time_to_come_back_allows_for_what_higher_classes_go_on_using() {
    let mut rig = slow(Policy::default());
    for _ in 0..60 {
        let chat = rig.submit(Caller { priority: Priority::Interactive, ..Caller::default() }, request(10));
        rig.leaves(chat);
        rig.finish(chat, &head(Dimension::Requests, reading(60, 0)), uncached(10));
        rig.pass(2.0);
    }
    rig.calls(100, 10);
    let id = rig.submit(Caller { deadline: Some(Duration::ZERO), ..Caller::default() }, request(10));
    assert_between(told_to_wait(&rig, id).unwrap(), 180.0, 230.0);
}

#[test]
fn a_short_timeout_that_runs_out_under_a_limit_leaves_the_sdk_its_retries() {
    let mut rig = Rig::new().warm(&ample());
    let id = rig.submit(Caller { patience: Some(seconds(10.0)), ..Caller::default() }, request(10));
    let verdict = loop {
        match rig.verdict(id).1 {
            Verdict::Send { .. } => rig.refuse(id, &ample(), &refusal(Cause::InputTokens, 2.0)),
            verdict => break verdict,
        }
    };
    assert_eq!(verdict, gave_up(Cause::InputTokens, false));
}
