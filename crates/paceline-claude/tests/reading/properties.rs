//! Seeded random input. A failure names its seed.

use fastrand::Rng;
use http::StatusCode;
use paceline_claude::{read_head, read_refusal};
use serde_json::{Map, Value, json};

use crate::{
    gzip, hasher, headers, read_bytes,
    replies::{JSON, STREAM, reader, whole_stream},
};

const SEEDS: std::ops::Range<u64> = 0..1000;
const WORDS: &str = "type text content source data base64 image document tool_use tool_result input thinking \
    cache_control role user citations compaction tool_reference name defer_loading";

fn word(rng: &mut Rng) -> &'static str {
    rng.choice(WORDS.split(' ').collect::<Vec<_>>()).unwrap()
}

/// Any JSON at all, with the API's names in the wrong places.
fn any_json(rng: &mut Rng, depth: u32) -> Value {
    let width = 0..rng.usize(..5);
    match rng.u32(..if depth == 0 { 4 } else { 9 }) {
        0 => rng.choice([json!(null), json!(true), json!(-1.5)]).unwrap(),
        1 | 2 => word(rng).into(),
        3 => (0..rng.usize(..300))
            .map(|_| rng.choice("aZ09 \n\t\"\\/{é─я語😀\u{8}".chars().collect::<Vec<_>>()).unwrap())
            .collect::<String>()
            .into(),
        4 | 5 => width.map(|_| any_json(rng, depth - 1)).collect(),
        _ => {
            let mut members: Map<_, _> =
                width.map(|_| (word(rng).to_owned(), any_json(rng, depth - 1))).collect();
            members.insert("type".to_owned(), word(rng).into());
            members.into()
        }
    }
}

fn any_request(rng: &mut Rng) -> Value {
    let [tools, system, cache_control, content, message] = [(); 5].map(|()| any_json(rng, 4));
    let messages = json!([{"role": "user", "content": content}, message]);
    json!({"model": "m", "tools": tools, "system": system, "cache_control": cache_control, "messages": messages})
}

fn damage(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(..4) {
        bytes[rng.usize(..bytes.len())] = *rng.choice(b"{}[]\",:\\ u0-\xff").unwrap();
    }
}

#[test]
fn a_request_reads_the_same_however_its_json_is_written() {
    for seed in SEEDS {
        let request = any_request(&mut Rng::with_seed(seed));
        let escape =
            |unit: u16| if unit < 128 { (unit as u8 as char).to_string() } else { format!("\\u{unit:04x}") };
        let rewritten: String =
            format!("{request:#}").replace('/', "\\/").encode_utf16().map(escape).collect();
        let read = read_bytes(request.to_string()).unwrap();
        assert_eq!(Some(&read), read_bytes(rewritten).as_ref(), "seed {seed}");

        let prefixes = read.prompt.prefixes;
        assert!(prefixes.is_sorted_by_key(|prefix| prefix.size.total()), "seed {seed}");
        assert_eq!(prefixes.last().unwrap().size, read.prompt.size, "seed {seed}");
    }
}

#[test]
fn a_damaged_request_is_read_exactly_when_serde_json_finds_its_model() {
    for seed in SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut body = any_request(&mut rng).to_string().into_bytes();
        damage(&mut rng, &mut body);
        let has_model =
            serde_json::from_slice::<Value>(&body).is_ok_and(|request| request["model"].is_string());
        assert_eq!(read_bytes(&body).is_some(), has_model, "seed {seed}");
    }
}

#[test]
fn a_reply_reads_the_same_however_it_is_split_or_encoded() {
    for seed in SEEDS {
        let mut rng = Rng::with_seed(seed);
        let message = json!({"content": [any_json(&mut rng, 3)], "usage": {"output_tokens": 4}}).to_string();
        let (lines, body) = if rng.bool() { (STREAM, whole_stream()) } else { (JSON, message) };
        let mut body = body.into_bytes();
        damage(&mut rng, &mut body);
        let mut observe = |lines: &str, body: &[u8], longest: usize| {
            let mut reader = reader(lines);
            body.chunks(rng.usize(1..=longest)).for_each(|chunk| reader.feed(chunk));
            reader.finish();
            (
                reader.opening(),
                reader.usage(),
                reader.is_complete(),
                reader.streamed_tokens(),
                reader.failure(),
            )
        };
        let expected = observe(lines, &body, usize::MAX);
        assert_eq!(observe(lines, &body, 20), expected, "seed {seed}");
        assert_eq!(
            observe(&format!("{lines}content-encoding: gzip"), &gzip(&body), 20),
            expected,
            "seed {seed}"
        );
        let with_crlf = body.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]);
        assert_eq!(observe(lines, &with_crlf, 20).1, expected.1, "seed {seed}");
    }
}

#[test]
fn any_headers_and_message_give_plausible_figures() {
    let values = [
        "0",
        "-0",
        "7",
        "50000",
        "-3",
        "1e999",
        "18446744073709551615",
        "2026-12-31T12:00:05Z",
        "9999-12-31T23:59:59-23:59",
    ];
    let phrases = [
        "rate limit of",
        "ramp limit",
        "input tokens per minute",
        "current",
        "increase to",
        "0",
        "9,000",
        "İ’",
        ",",
    ];
    for seed in SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut lines =
            format!("date: Thu, 31 Dec 2026 12:00:00 GMT\nretry-after: {}\n", rng.choice(values).unwrap());
        for family in ["requests", "input-tokens", "output-tokens", "tokens"] {
            for figure in ["limit", "remaining", "reset"] {
                lines += &format!("arl-{family}-{figure}: {}\n", rng.choice(values).unwrap());
            }
        }
        let head = read_head(&headers(&lines), false, &hasher());
        assert!(head.headroom().is_none_or(|headroom| (0.0..=1.0).contains(&headroom)), "seed {seed}");
        assert!(
            head.readings.iter().all(|reading| matches!(reading.full_in, None | Some(5.0))),
            "seed {seed}"
        );

        let message = [(); 8].map(|()| rng.choice(phrases).unwrap()).join(" ");
        let refusal =
            read_refusal(StatusCode::TOO_MANY_REQUESTS, &headers(&lines), message.as_bytes()).unwrap();
        let figures = [refusal.limit, refusal.ramp.allowance, refusal.ramp.step];
        assert!(figures.iter().all(|figure| matches!(figure, None | Some(9000))), "seed {seed}");
    }
}
