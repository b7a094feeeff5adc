use paceline_emulator::Ttl;

use super::*;

fn marked(tokens: u64) -> Block {
    Block { breakpoint: Some(Ttl::FiveMinutes), ..text(tokens) }
}

/// Tokens read, written and uncached.
fn split(api: &mut Api, seconds: f64, prompt: &[Block]) -> [u64; 3] {
    let usage = api.arrive(at(seconds), &call(prompt, 1)).unwrap().usage;
    [usage.cache_read_tokens, usage.cache_write_tokens, usage.input_tokens]
}

#[test]
fn writes_count_against_the_limit_and_reads_do_not() {
    let mut api = api(|s| s.itpm = 21_000);
    let prompt = [marked(20_000), text(10)];
    assert_eq!(split(&mut api, 0.0, &prompt), [0, 20_000, 10]);
    assert!((0..50).all(|_| split(&mut api, 1.0, &prompt) == [20_000, 0, 10]));
    assert_eq!((api.stats().charged_input(), api.stats().cache_writing_calls), (20_510, 1));
}

#[test]
fn an_entry_is_readable_only_once_its_writer_has_begun_to_answer() {
    let mut api = api(|s| s.first_token_seconds = 1.0);
    let written = [0.0, 0.7, 1.3].map(|seconds| split(&mut api, seconds, &[marked(2_000)])[1]);
    assert_eq!(written, [2_000, 2_000, 0]);
}

#[test]
fn a_writer_cancelled_before_its_first_token_leaves_nothing() {
    let mut api = api(|s| s.first_token_seconds = 1.0);
    let writer = api.arrive(at(0.0), &call(&[marked(2_000)], 1)).unwrap();
    api.cancel(at(0.5), writer.id);
    assert_eq!(split(&mut api, 5.0, &[marked(2_000)]), [0, 2_000, 0]);
}

#[test]
fn each_hit_renews_an_entry_until_it_lapses() {
    for (ttl, life) in [(Ttl::FiveMinutes, 300.0), (Ttl::OneHour, 3_600.0)] {
        let mut api = api(|_| ());
        let prompt = [Block { breakpoint: Some(ttl), ..text(2_000) }];
        let read = [0.0, 0.9, 1.8, 2.9].map(|lives| split(&mut api, lives * life, &prompt)[0]);
        assert_eq!(read, [0, 2_000, 2_000, 0]);
    }
}

#[test]
fn a_breakpoint_looks_back_twenty_positions() {
    for (between, read) in [(18, 2_000), (19, 0)] {
        let mut api = api(|_| ());
        split(&mut api, 0.0, &[marked(2_000)]);
        let longer = [vec![text(2_000)], vec![text(10); between], vec![marked(5)]].concat();
        assert_eq!(split(&mut api, 1.0, &longer)[0], read);
    }
}

#[test]
fn a_change_voids_only_what_follows_it() {
    let mut api = api(|_| ());
    split(&mut api, 0.0, &[marked(2_000), text(300), marked(50)]);
    assert_eq!(split(&mut api, 1.0, &[marked(2_000), text(301), marked(50)]), [2_000, 351, 0]);
}

#[test]
fn a_prefix_under_the_models_minimum_is_not_cached() {
    let mut api = api(|_| ());
    assert_eq!(split(&mut api, 0.0, &[marked(1_023)]), [0, 0, 1_023]);
    let on_opus = api.arrive(at(0.0), &Call { model: "claude-opus-5", ..call(&[marked(1_023)], 1) });
    assert_eq!(on_opus.unwrap().usage.cache_write_tokens, 1_023);
}

#[test]
fn workspaces_and_models_share_no_entries() {
    let mut api = api(|_| ());
    let prompt = [marked(5_000)];
    split(&mut api, 0.0, &prompt);
    let same = call(&prompt, 1);
    let calls = [same, Call { workspace: "wrkspc_b", ..same }, Call { model: "claude-opus-5", ..same }];
    assert_eq!(calls.map(|call| api.arrive(at(1.0), &call).unwrap().usage.cache_read_tokens), [5_000, 0, 0]);
}

#[test]
fn reads_can_be_charged_until_the_first_token() {
    let mut api = api(|s| {
        s.itpm = 50_000;
        s.first_token_seconds = 1.0;
        s.estimate_cache_reads = true;
    });
    let prompt = [marked(20_000)];
    split(&mut api, 0.0, &prompt);
    let passes = [60.0, 60.0, 60.0, 62.0].map(|seconds| api.arrive(at(seconds), &call(&prompt, 1)).is_ok());
    assert_eq!(passes, [true, true, false, true]);
}
