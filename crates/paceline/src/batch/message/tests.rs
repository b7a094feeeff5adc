use super::*;

const START: &str = r#"{"type":"message_start","message":{"id":"m","model":"a","novel":1.50,"content":[],"stop_reason":null,"usage":{"input_tokens":9,"output_tokens":1}}}"#;
const STOP: &str = r#"{"type":"message_stop"}"#;

fn block(index: u32, start: &str, deltas: &[&str], stop: &str) -> Vec<String> {
    let event = |kind, rest: &str| format!(r#"{{"type":"content_block_{kind}","index":{index}{rest}}}"#);
    let deltas = deltas.iter().map(|delta| event("delta", &format!(r#","delta":{delta}"#)));
    let start = event("start", &format!(r#","content_block":{start}"#));
    [start].into_iter().chain(deltas).chain([event("stop", stop)]).collect()
}

fn stream(events: &[String]) -> String {
    let events = [START].into_iter().chain(events.iter().map(String::as_str)).chain([STOP]);
    events.map(|data| format!(": comment\nevent: any\ndata: {data}\n\n")).collect()
}

/// The same however the bytes are split, and with either line ending.
fn assemble(stream: &str) -> Streamed {
    let mut whole = Assembler::default();
    whole.feed(stream.as_bytes());
    let whole = whole.finish();
    for seed in 0..20 {
        let text = if seed % 2 == 0 { stream.into() } else { stream.replace('\n', "\r\n") };
        let (mut rest, mut random) = (text.as_bytes(), fastrand::Rng::with_seed(seed));
        let mut assembler = Assembler::default();
        while !rest.is_empty() {
            assembler.feed(rest.split_off(..random.usize(1..=rest.len().min(40))).unwrap());
        }
        assert_eq!(assembler.finish(), whole);
    }
    whole
}

fn message(events: &[String]) -> (Object, bool) {
    let Streamed::Message { json, has_unapplied_deltas } = assemble(&stream(events)) else { panic!() };
    (Object::parse(&json).unwrap(), has_unapplied_deltas)
}

#[test]
fn every_kind_of_block_comes_out_with_its_exact_text() {
    let thinking = [
        r#"{"type":"thinking_delta","thinking":"Hm"}"#,
        r#"{"type":"thinking_delta","thinking":"m"}"#,
        r#"{"type":"signature_delta","signature":"c2ln"}"#,
    ];
    let text = [
        r#"{"type":"citations_delta","citation":{"z":1,"a":2}}"#,
        r#"{"type":"text_delta","text":"日本\"\ud83d"}"#,
        r#"{"type":"citations_delta","citation":{"z":3}}"#,
        r#"{"type":"text_delta","text":"\ude00\\"}"#,
    ];
    let input = [
        r#"{"type":"input_json_delta","partial_json":"{\"z\": 12345678901234567890"}"#,
        r#"{"type":"input_json_delta","partial_json":"123, \"a\": 1.0}"}"#,
    ];
    let end = r#"{"type":"message_delta","delta":{"stop_reason":"tool_use","fresh":[1]},"usage":{"input_tokens":null,"output_tokens":7},"context_management":{}}"#;
    let events = [
        block(0, r#"{"type":"thinking","thinking":"","signature":""}"#, &thinking, ""),
        block(1, r#"{"type":"text","text":"","citations":[]}"#, &text, ""),
        block(2, r#"{"type":"tool_use","input":{}}"#, &input, ""),
        block(
            3,
            r#"{"type":"tool_use","input":{}}"#,
            &[r#"{"type":"input_json_delta","partial_json":""}"#],
            "",
        ),
        block(4, r#"{"type":"hologram","depth":3}"#, &[], ""),
        vec![r#"{"type":"novel_event"}"#.into(), end.into()],
    ];
    let expected = concat!(
        r#"{"id":"m","model":"a","novel":1.50,"content":[{"type":"thinking","thinking":"Hmm","signature":"c2ln"},"#,
        r#"{"type":"text","text":"日本\"\ud83d\ude00\\","citations":[{"z":1,"a":2},{"z":3}]},"#,
        r#"{"type":"tool_use","input":{"z": 12345678901234567890123, "a": 1.0}},{"type":"tool_use","input":{}},"#,
        r#"{"type":"hologram","depth":3}],"stop_reason":"tool_use","usage":{"input_tokens":9,"output_tokens":7},"#,
        r#""fresh":[1],"context_management":{}}"#
    );
    let (message, has_unapplied_deltas) = message(&events.concat());
    assert_eq!((message.to_string().as_str(), has_unapplied_deltas), (expected, false));
}

#[test]
fn what_cannot_be_applied_is_kept() {
    for delta in [r#"{"type":"novel_delta","x":"y"}"#, r#"{"type":"input_json_delta","partial_json":"{\"a"}"#]
    {
        let (message, has_unapplied_deltas) = message(&block(0, r#"{"input":{}}"#, &[delta], ""));
        assert_eq!(
            message.json("content").unwrap(),
            format!(r#"[{{"input":{{}},"{UNAPPLIED}":[{delta}]}}]"#)
        );
        assert!(has_unapplied_deltas);
    }
}

#[test]
fn an_incomplete_block_leaves_the_content_and_a_fallback_takes_its_place() {
    let (tool, part) =
        (r#"{"type":"tool_use","id":"t","input":{}}"#, r#"{"type":"input_json_delta","partial_json":"{"}"#);
    let cut = block(0, tool, &[part], r#","incomplete":true"#);
    let (stopped, _) = message(&cut);
    let incomplete = r#"[{"type":"incomplete_tool_use","tool_use_id":"t","partial_json":"{"}]"#;
    assert_eq!((stopped.json("content"), stopped.json("incomplete_content")), (Some("[]"), Some(incomplete)));

    let fallback = r#"{"type":"fallback","to":{"model":"b"}}"#;
    let (taken_over, _) = message(&[cut, block(0, fallback, &[], "")].concat());
    assert_eq!(taken_over.json("content").unwrap(), format!("[{fallback}]"));
    assert_eq!(
        (taken_over.json("model"), taken_over.json("incomplete_content")),
        (Some("\"b\""), Some("[]"))
    );
}

#[test]
fn a_stream_that_is_cut_anywhere_or_garbled_gives_no_message() {
    let whole =
        stream(&block(0, r#"{"type":"text","text":""}"#, &[r#"{"type":"text_delta","text":"Hi"}"#], ""));
    for end in 0..whole.trim_end().len() {
        let mut assembler = Assembler::default();
        assembler.feed(&whole.as_bytes()[..end]);
        assert_eq!(assembler.finish(), Streamed::Broken);
    }
    assert_eq!(assemble(&whole.replace(r#""Hi"}"#, "\"Hi")), Streamed::Broken);
    let error = r#"{"type":"error","error":{"type":"overloaded_error"}}"#;
    assert_eq!(assemble(&stream(&[error.into()])), Streamed::Error(error.into()));
}

#[test]
fn a_stream_that_breaks_off_counts_the_output_that_it_showed() {
    let delta = format!(r#"{{"type":"text_delta","text":"{}"}}"#, "word".repeat(500));
    let text = stream(&block(0, r#"{"type":"text","text":""}"#, &[&delta], "")).replace(STOP, "{}");
    let mut assembler = Assembler::default();
    assembler.feed(text.as_bytes());
    assert!(assembler.beginning().unwrap().contains(r#""usage":{"input_tokens":9,"output_tokens":500}"#));
}
