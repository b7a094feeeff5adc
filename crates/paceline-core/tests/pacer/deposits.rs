//! Limiters that hold a call's `max_tokens` while it runs.

use super::*;

fn output_budget(remaining: u64) -> Head {
    let full_in = Some((60_000 - remaining) as f64 / 1_000.0);
    head(Dimension::OutputTokens, Reading { full_in, ..reading(60_000, remaining) })
}

fn submit(rig: &mut Rig) -> CallId {
    rig.submit(Caller::default(), Request { max_tokens: Some(28_000), ..request(100) })
}

/// Two calls hold 56,000 tokens, and a third has been refused. Gives those two.
fn held(wait: f64) -> (Rig, [CallId; 2]) {
    let mut rig = Rig::new().warm(&output_budget(60_000));
    let [first, second, third] = [(); 3].map(|()| submit(&mut rig));
    rig.leaves(third);
    rig.refuse(third, &output_budget(4_000), &refusal(Cause::OutputTokens, wait));
    rig.cancel(third);
    (rig, [first, second])
}

/// The budget is full again, and has room for the deposits of two.
fn five_under_the_belief() -> (Rig, [CallId; 5]) {
    let (mut rig, running) = held(24.0);
    running.into_iter().for_each(|id| rig.end(id, uncached(100)));
    let calls = [(); 5].map(|()| submit(&mut rig));
    (rig, calls)
}

#[test]
fn the_next_call_leaves_as_soon_as_one_ends() {
    let (mut rig, [first, _]) = held(24.0);
    let next = submit(&mut rig);
    rig.pass(3.0);
    assert_eq!(rig.sent(&[next]), 0);
    rig.end(first, uncached(100));
    assert_eq!(rig.wait_of(next), 0.0);
}

#[test]
fn the_belief_lapses_unless_a_refusal_renews_it() {
    let (mut rig, calls) = five_under_the_belief();
    rig.pass(9.0);
    assert_eq!(rig.sent(&calls), 2);
    rig.pass(3.0);
    assert_eq!(rig.sent(&calls), 5);
}

#[test]
fn a_stream_whose_headers_show_no_deposit_ends_the_belief() {
    let (mut rig, calls) = five_under_the_belief();
    rig.pass(1.0);
    assert_eq!(rig.sent(&calls), 2);
    rig.act(|pacer, now| pacer.on_head(now, calls[0], &output_budget(60_000), true));
    rig.pass(7.0);
    assert_eq!(rig.sent(&calls), 5);
}

#[test]
fn a_wait_that_no_deposit_explains_holds_the_line() {
    let (mut rig, [first, _]) = held(2.0);
    rig.end(first, uncached(100));
    let next = submit(&mut rig);
    assert!(rig.wait_of(next) >= 2.0);
}
