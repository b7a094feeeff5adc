use super::*;

/// Blocks of these sizes, with a breakpoint on the one at `breakpoint`. `last` tells prompts apart.
pub fn conversation(blocks: &[u64], breakpoint: usize, last: u64) -> Request {
    let mut request = request(0);
    for (index, &tokens) in blocks.iter().enumerate() {
        request.prompt.size.add(Content::Letters, tokens as f32);
        request.prompt.prefixes.push(Prefix {
            digest: Digest(if index + 1 == blocks.len() { last } else { index as u64 }),
            size: request.prompt.size,
            breakpoint: (index == breakpoint).then_some(seconds(300.0)),
            in_lookback: index <= breakpoint,
        });
    }
    request
}

fn ask(rig: &mut Rig, question: u64) -> CallId {
    rig.submit(Caller::default(), conversation(&[20_000, 100], 0, 100 + question))
}

const WROTE: Tokens = Tokens { input: 100, cache_write: 20_000, cache_read: 0, output: 10 };

fn small_budget() -> Rig {
    Rig::new().warm(&input_budget(30_000, 30_000))
}

#[test]
fn one_call_writes_a_cold_prefix_and_the_rest_read_it_free() {
    let mut rig = small_budget();
    let calls: Vec<_> = (0..30).map(|question| ask(&mut rig, question)).collect();
    rig.pass(2.0);
    assert_eq!(rig.sent(&calls), 1);
    rig.act(|pacer, now| pacer.on_prompt_usage(now, calls[0], &WROTE));
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 30);
}

#[test]
fn replies_with_no_usage_do_not_make_calls_go_one_at_a_time() {
    let mut rig = Rig::new().warm(&ample());
    let calls: Vec<_> = (0..30).map(|question| ask(&mut rig, question)).collect();
    rig.act(|pacer, now| pacer.on_end(now, calls[0], Ending::Unmeasured));
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 30);
}

#[test]
fn people_do_not_wait_for_each_other_to_write_a_prefix() {
    let mut rig = Rig::new().warm(&ample());
    let person = Caller { priority: Priority::Interactive, ..Caller::default() };
    let calls = [0, 1, 2].map(|question| rig.submit(person, conversation(&[20_000, 100], 0, 100 + question)));
    assert_eq!(rig.sent(&calls), 3);
}

#[test]
fn a_writer_that_fails_or_stalls_is_replaced_by_one_call() {
    let mut rig = Rig::new().warm(&ample());
    let calls = [0, 1, 2, 3].map(|question| ask(&mut rig, question));
    rig.cancel(calls[0]);
    assert_eq!(rig.sent(&calls[1..]), 1);
    assert_between(rig.wait_of(calls[2]), 20.0, 25.0);
    assert_eq!(rig.sent(&calls[3..]), 0);
}

#[test]
fn a_writer_that_is_not_streamed_is_taken_to_have_begun_after_a_while() {
    let mut rig = Rig::new().warm(&ample());
    rig.submit(Caller::default(), Request { streamed: false, ..conversation(&[20_000, 100], 0, 99) });
    let readers = [0, 1].map(|question| ask(&mut rig, question));
    assert_between(rig.wait_of(readers[1]), 10.0, 15.0);
}

#[test]
fn nobody_waits_again_for_a_prefix_that_was_not_cached() {
    let mut rig = Rig::new().warm(&ample());
    let first = ask(&mut rig, 0);
    rig.end(first, uncached(20_100));
    let calls = [1, 2, 3].map(|question| ask(&mut rig, question));
    assert_eq!(rig.sent(&calls), 3);
}

#[test]
fn an_entry_lapses_unless_it_is_read() {
    for (pauses, is_warm) in [(&[200.0, 200.0][..], true), (&[400.0], false)] {
        let mut rig = small_budget();
        let (mut last, mut tokens) = (ask(&mut rig, 0), WROTE);
        for &pause in pauses {
            rig.leaves(last);
            rig.end(last, tokens);
            rig.pass(pause);
            rig.hear(&input_budget(30_000, 5_000));
            (last, tokens) = (ask(&mut rig, 1), Tokens { cache_read: 20_000, cache_write: 0, ..WROTE });
        }
        assert_eq!(rig.wait_of(last) < 1.0, is_warm);
    }
}

#[test]
fn a_call_whose_cache_is_about_to_lapse_goes_first() {
    let mut rig = small_budget();
    let first = ask(&mut rig, 0);
    rig.end(first, WROTE);
    rig.pass(200.0);
    rig.hear(&input_budget(30_000, 0));
    // They are too small for it to pass by its size.
    rig.calls(400, 250);
    let reader = ask(&mut rig, 1);
    assert_between(rig.wait_of(reader), 65.0, 80.0);
}

#[test]
fn an_urgent_call_that_is_always_refused_lets_the_others_pass() {
    let mut rig = small_budget();
    let first = ask(&mut rig, 0);
    rig.end(first, WROTE);
    rig.pass(280.0);
    let urgent = ask(&mut rig, 1);
    let refusal = Refusal { retry_after: Some(seconds(40.0)), ..Cause::InputTokens.into() };
    rig.leaves(urgent);
    rig.refuse(urgent, &Head::default(), &refusal);
    let other = rig.call(10);
    for _ in 0..2 {
        rig.leaves(urgent);
        assert_eq!(rig.sent(&[other]), 0);
        rig.refuse(urgent, &Head::default(), &refusal);
    }
    rig.leaves(other);
    assert_eq!(rig.sent(&[urgent]), 0);
}

#[test]
fn a_continued_conversation_or_thread_is_priced_from_its_last_real_usage() {
    let mut thread = request(100);
    thread.prompt.continues = Some(Digest(9));
    for next_turn in [conversation(&[1_000, 100], 9, 1), thread] {
        let mut rig = small_budget();
        let first = rig.submit(Caller::default(), conversation(&[1_000], 9, 0));
        let usage = Usage { tokens: uncached(10_000), reply: Some(Digest(9)), ..Usage::default() };
        rig.act(|pacer, now| pacer.on_end(now, first, Ending::Complete(usage)));
        rig.hear(&input_budget(30_000, 0));
        let next = rig.submit(Caller::default(), next_turn);
        assert_between(rig.wait_of(next), 20.0, 25.0);
    }
}

fn turn_after(reply: u64) -> Request {
    let mut turn = request(100);
    turn.prompt.continues = Some(Digest(reply));
    turn
}

/// The input that is expected of the turn after one with this usage.
fn next_turns_estimate(usage: Usage) -> f64 {
    let mut rig = Rig::new().warm(&ample());
    for (turn, usage) in
        [(turn_after(8), Usage { reply: Some(Digest(9)), ..usage }), (turn_after(9), Usage::default())]
    {
        let id = rig.submit(Caller::default(), turn);
        rig.leaves(id);
        rig.act(|pacer, now| pacer.on_end(now, id, Ending::Complete(usage)));
    }
    rig.attempts.last().unwrap().estimated_input as f64
}

#[test]
fn the_history_of_a_thread_that_was_unknown_is_counted_once() {
    assert_between(
        next_turns_estimate(Usage { tokens: uncached(25_000), ..Usage::default() }),
        25_000.0,
        25_200.0,
    );
}

#[test]
fn a_compacted_thread_goes_on_from_its_summary() {
    let usage = Usage { tokens: uncached(152_000), last_turn: Some(uncached(2_000)), ..Usage::default() };
    assert_between(next_turns_estimate(usage), 2_000.0, 2_200.0);
}

#[test]
fn input_that_the_body_does_not_show_is_learned_from_like_calls() {
    let mut rig = small_budget();
    let mut search = Request { kind: Digest(5), ..request(100) };
    search.prompt.hidden_tokens = 500.0;
    for _ in 0..20 {
        let id = rig.submit(Caller::default(), search.clone());
        rig.leaves(id);
        rig.end(id, uncached(10_000));
        rig.pass(60.0);
    }
    rig.hear(&input_budget(30_000, 0));
    let (plain, searching) = (rig.call(100), rig.submit(Caller::default(), search));
    assert!(rig.wait_of(plain) < 3.0);
    assert_between(rig.wait_of(searching), 18.0, 32.0);
}

#[test]
fn people_who_write_a_prefix_together_do_not_stop_others_waiting_for_a_writer() {
    let mut rig = Rig::new().warm(&ample());
    let person = Caller { priority: Priority::Interactive, ..Caller::default() };
    let other_document = |question: u64| conversation(&[10, 20_000, 100], 1, 200 + question);
    let people: Vec<_> = (0..10).map(|question| rig.submit(person, other_document(question))).collect();
    rig.pass(1.0);
    people.into_iter().for_each(|id| rig.end(id, WROTE));
    let calls = [0, 1, 2].map(|question| ask(&mut rig, question));
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 1);
}

#[test]
fn a_call_that_does_not_wait_for_the_writer_pays_in_full() {
    let mut rig = small_budget();
    let person = Caller { priority: Priority::Interactive, ..Caller::default() };
    let calls = [0, 1].map(|question| rig.submit(person, conversation(&[20_000, 100], 0, 100 + question)));
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 1);
}

#[test]
fn a_burst_stops_going_first_once_its_cache_entry_is_renewed() {
    let requests = head(Dimension::Requests, reading(60, 59));
    let mut rig = Rig::new().warm(&requests);
    let first = ask(&mut rig, 0);
    rig.end(first, WROTE);
    let other_key = Caller { key: Digest(7), ..Caller::default() };
    let introduction = rig.submit(other_key, request(10));
    rig.finish(introduction, &requests, uncached(10));
    rig.pass(280.0);
    rig.hear(&head(Dimension::Requests, reading(60, 0)));
    let burst: Vec<_> = (1..100).map(|question| ask(&mut rig, question)).collect();
    let other = rig.submit(other_key, request(10));
    rig.leaves(burst[0]);
    rig.end(burst[0], Tokens { cache_read: 20_000, cache_write: 0, ..WROTE });
    assert!(rig.wait_of(other) < 5.0);
}

#[test]
fn nobody_waits_for_a_writer_that_adds_little_to_what_is_cached() {
    for (added, sent) in [(50, 5), (5_000, 1)] {
        let mut rig = Rig::new().warm(&ample());
        let first = ask(&mut rig, 0);
        rig.end(first, WROTE);
        let samples = [(); 5].map(|()| rig.submit(Caller::default(), conversation(&[20_000, added], 1, 7)));
        rig.pass(1.0);
        assert_eq!(rig.sent(&samples), sent);
    }
}

#[test]
fn a_document_that_is_given_by_its_id_is_written_once_and_then_costs_little() {
    let mut rig = Rig::new().warm(&input_budget(200_000, 200_000));
    let about_document = |question: u64| {
        let mut request = conversation(&[40, 20], 0, 100 + question);
        (request.prompt.hidden_tokens, request.prompt.has_hidden_document) = (6_000.0, true);
        request
    };
    let calls: Vec<_> =
        (0..8).map(|question| rig.submit(Caller::default(), about_document(question))).collect();
    rig.pass(2.0);
    assert_eq!(rig.sent(&calls), 1);
    rig.end(calls[0], Tokens { cache_write: 139_000, ..WROTE });
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 8);
}

#[test]
fn a_document_after_the_cached_prefix_still_counts() {
    let mut rig = Rig::new().warm(&input_budget(200_000, 200_000));
    let submit = |rig: &mut Rig, question: u64| {
        let mut request = conversation(&[2_000, 20], 0, 100 + question);
        (request.prompt.hidden_tokens, request.prompt.has_hidden_document) = (6_000.0, true);
        rig.submit(Caller::default(), request)
    };
    let first = submit(&mut rig, 0);
    rig.end(first, Tokens { input: 60_000, cache_write: 2_000, ..WROTE });
    let calls = [1, 2, 3, 4, 5, 6].map(|question| submit(&mut rig, question));
    rig.pass(1.0);
    assert!(rig.sent(&calls) <= 2);
}
