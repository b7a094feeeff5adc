//! What people hand to the commands.

use std::io::Cursor;

use paceline::{
    analysis::explain::{finding::Finding, scanner::Scanner},
    batch::message::{Assembler, Streamed},
    files::lines::{Lines, decode},
};
use paceline_simulator::trace;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{address::Address, chunks, gzip};

fn is_fit_for_a_terminal(text: &str) -> bool {
    !text.contains(|letter: char| letter.is_control() && letter != '\n')
}

/// What is shown of a URL names the same servers and holds no password, and any password can be written.
pub fn redis_url(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(address) = Address::parse(&text) {
        assert!(is_fit_for_a_terminal(&address.shown));
        let shown = Address::parse(&address.shown).unwrap();
        assert_eq!((&shown.hosts, shown.is_tls), (&address.hosts, address.is_tls));
        assert!(!shown.hosts.is_empty() && shown.login.password().is_none());
        assert!(shown.sentinels.is_none_or(|sentinels| sentinels.login.password().is_none()));
    }
    let url = format!("redis://user:{}@host", utf8_percent_encode(&text, NON_ALPHANUMERIC));
    let address = Address::parse(&url).unwrap();
    assert_eq!((address.login.password(), &*address.shown), (Some(&*text), "redis://host"));
}

/// Calls come in order from time zero, whatever the line endings, or else the error is safe to show.
pub fn trace(input: &[u8]) {
    let read = |input: &[u8]| {
        let trace = trace::read(input, trace::Hints::default());
        trace.map(|trace| trace.arrivals).map_err(|error| format!("{error:#}"))
    };
    let outcome = read(input);
    match &outcome {
        Ok(calls) => {
            assert!(calls[0].seconds == 0.0 && calls.iter().all(|call| call.seconds.is_finite()));
            assert!(calls.is_sorted_by_key(|call| call.seconds));
        }
        Err(error) => assert!(is_fit_for_a_terminal(error), "{error:?}"),
    }
    if !input.contains(&b'\r') {
        assert_eq!(read(&input.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..])), outcome);
    }
}

/// Findings come in the order of their lines, and show no key and nothing that steers a terminal.
pub fn explain(input: &[u8]) {
    let (text, mut scanner) = (String::from_utf8_lossy(input), Scanner::default());
    let mut errors: Vec<_> =
        (1..).zip(text.lines()).flat_map(|(number, line)| scanner.read_line(number, line)).collect();
    errors.extend(scanner.finish());
    assert!(errors.is_sorted_by_key(|error| error.line));
    for finding in errors.iter().filter_map(Finding::of) {
        assert!(finding.headroom.values().flat_map(|budget| budget.share).all(|share| share <= 1.0));
        for shown in [finding.message, finding.lifts_at].iter().flatten() {
            assert!(is_fit_for_a_terminal(shown) && !shown.contains("sk-ant-api03-"), "{shown:?}");
        }
    }
}

/// Each body is a JSON object that stands in the file byte for byte, and packing the file changes nothing.
pub fn lines(input: &[u8]) {
    let read = |file: Vec<u8>| -> Vec<_> {
        let lines = Lines::new("file", decode(Cursor::new(file)).unwrap());
        lines
            .map(|line| line.map(|line| (line.number, line.body)).map_err(|error| format!("{error:#}")))
            .collect()
    };
    let lines = read(input.into());
    assert!(lines.iter().filter_map(|line| line.as_ref().err()).all(|error| is_fit_for_a_terminal(error)));
    // The others are packed already, or in UTF-16.
    if input.first().is_some_and(|first| ![0x1f, 0xfe, 0xff].contains(first)) {
        for (number, body) in lines.iter().flatten() {
            assert!(body.starts_with('{') && serde_json::from_str::<IgnoredAny>(body).is_ok());
            let line = input.split(|&byte| byte == b'\n').nth(*number as usize - 1).unwrap();
            assert!(str::from_utf8(line).unwrap().contains(body));
        }
        assert_eq!(read(gzip(input)), lines);
    }
}

/// Chunking changes nothing, and what is written out is JSON with the text of every delta.
pub fn assembly(stream: &[u8]) {
    let assemble = |chunks: Vec<&[u8]>| {
        let mut assembler = Assembler::default();
        chunks.iter().for_each(|chunk| _ = assembler.feed(chunk));
        assembler.finish()
    };
    let whole = assemble(vec![stream]);
    assert_eq!(assemble(chunks(stream).collect()), whole);
    if let Streamed::Message { json, .. } | Streamed::Error(json) = whole {
        serde_json::from_str::<IgnoredAny>(&json).unwrap();
    }

    let text = String::from_utf8_lossy(stream);
    let delta = |part| {
        let (delta, text) = (r#""type":"content_block_delta","index":0,"delta""#, Value::from(part));
        format!("data: {{{delta}:{{\"type\":\"text_delta\",\"text\":{text}}}}}\n\n")
    };
    let deltas: String = text.split_inclusive('\n').take(4).map(delta).collect();
    let start = r#"data: {"type":"message_start","message":{}}

data: {"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}

"#;
    let stream = [start, &deltas, r#"data: {"type":"message_stop"}"#].map(str::as_bytes);
    let Streamed::Message { json, .. } = assemble(stream.into()) else { panic!("a whole stream broke") };
    let sent: String = text.split_inclusive('\n').take(4).collect();
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["content"][0]["text"], sent);
}
