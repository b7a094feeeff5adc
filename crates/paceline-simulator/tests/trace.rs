//! The trace reader, on files as people save them.

use paceline_simulator::trace::{DateOrder, Hints, InputIncludes, TimeUnit, read};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

fn calls_with(text: &str, hints: Hints) -> Vec<(f64, u64, u64)> {
    let trace = read(text.as_bytes(), hints).unwrap_or_else(|error| panic!("{error:#} in:\n{text}"));
    trace.arrivals.iter().map(|call| (call.seconds, call.input, call.output)).collect()
}

fn calls(text: &str) -> Vec<(f64, u64, u64)> {
    calls_with(text, Hints::default())
}

const TWO: [(f64, u64, u64); 2] = [(0.0, 4_808, 10), (90.0, 30, 0)];

fn at_times(first: &str, second: &str) -> String {
    format!("time;input;output\n{first};4808;10\n{second};30;0\n")
}

#[test]
fn every_layout_gives_the_same_calls() {
    for text in [
        "time,input_tokens,output_tokens\n5,4808,10\n95,30,0",
        "\u{feff}TIMESTAMP;ContextTokens;GeneratedTokens\r\n\r\n5;4.808;10\r\n;;\r\n95;30,0;0\r\n",
        "Output Tokens\tnote\tInput Tokens\tTime (ms)\r10\t\"a\nb\"\t4 808\t5000\r0\t\t30.0\t95000\r",
        "Time of input and output\nsep=|\n\n time | input | output \n95|30|0\ntime|input|output\n5|4808|10\n",
        "\"time\",\"input\",\"output\",\n\"5\",\"4,808\",\"10\",\n95,30,0,,\n",
        "time,created_at,input,output\n2.1,2026-01-01 09:00:05,4808,10\n7.5,2026-01-01 09:01:35,30,0\n",
        "time,start_ms,input,output\n2.1,1768262340000,4808,10\n7.5,1768262430000,30,0\n",
        "{\"time\":2,\"ts\":1768262340,\"input\":4808,\"output\":10}\n{\"time\":7,\"ts\":1768262430,\"input\":30,\"output\":0}",
        "ts,input,Cache write (5m),Cache write (1h),output\n5,8,4000,800,10\n95,30,,0,0\n",
        "t input output\n5 4808 10\n95 30 0\n",
        "date,time,input,output\n2026-01-01,23:59:00,4808,10\n2026-01-02,0:00:30,30,0\n",
        "{\"timestamp\":0,\"input_length\":4808,\"output_length\":10,\"hash_ids\":[1]}\n\n\
         {\"output_length\":0,\"timestamp\":90000,\"input_length\":30}",
        "{\"Time\":\"5\",\"usage\":{\"input_tokens\":8,\"cache_creation_input_tokens\":4800,\"output_tokens\":10}}\n\
         {\"Time\":95,\"usage\":{\"input_tokens\":30,\"cache_creation_input_tokens\":null,\"output_tokens\":0}}",
    ] {
        assert_eq!(calls(text), TWO, "{text}");
    }
}

#[test]
fn every_spelling_of_time_gives_the_same_calls() {
    for (first, second) in [
        ("2026-01-12 23:59:00.2500000", "2026-01-13 00:00:30.25"),
        ("2026-01-12T23:59:00Z", "2026-01-13T02:00:30+02:00"),
        ("2026-01-12 23:59:00 UTC", "2026-01-12 19:00:30-05"),
        ("2026/1/12 23:59", "2026/1/13 0:00:30"),
        ("12.01.2026 23:59:00,5", "13.01.2026 00:00:30,5"),
        ("12/01/2026 23:59:00", "13/01/2026 00:00:30"),
        ("1/12/26 11:59 PM", "1/13/26 12:00:30 AM"),
        ("Mon, 12 Jan 2026 23:59:00 GMT", "13/Jan/2026:01:00:30 +0100"),
        ("January 12, 2026 11:59:00 pm", "Jan 13, 2026, 12:00:30am"),
        ("20260112T235900Z", "20260113T000030Z"),
        ("20260112235900", "20260113000030"),
        ("20260112235900250", "20260113000030.25"),
        ("1768262340", "1768262430"),
        ("1768262340000", "1768262430000"),
        ("1768262340000000", "1768262430000000"),
        ("0,500", "90,500"),
    ] {
        assert_eq!(calls(&at_times(first, second)), TWO, "{first}");
    }
}

#[test]
fn hints_settle_what_a_file_leaves_open() {
    let dates = at_times("01/02/2026 10:00", "02/02/2026 10:00");
    let days =
        |order| calls_with(&dates, Hints { date_order: Some(order), ..Hints::default() })[1].0 / 86_400.0;
    assert_eq!([DateOrder::Dmy, DateOrder::Mdy].map(days), [1.0, 31.0]);
    let hints = Hints { time_unit: Some(TimeUnit::Days), ..Hints::default() };
    assert_eq!(calls_with(&at_times("46034.25", "46034.5"), hints)[1].0, 21_600.0);
    let hints = Hints { takes_rounded_times: true, ..Hints::default() };
    assert_eq!(calls_with(&at_times("2026-01-01 10:00", "2026-01-01 10:00"), hints)[1].0, 0.0);
    assert_eq!(calls(&at_times("0", "0"))[1].0, 0.0);
}

#[test]
fn what_is_assumed_is_said() {
    let assumption =
        |first, second| read(at_times(first, second).as_bytes(), Hints::default()).unwrap().assumption;
    assert!(assumption("5", "95").unwrap().contains("--time-unit"));
    assert!(assumption("01/02/2026 10:00", "01/02/2026 11:00").unwrap().contains("day or the month"));
    assert_eq!(assumption("2026-01-02 10:00", "2026-01-02 11:00"), None);
    let trace =
        read(&b"Time,Created At,Input,Output,cost\n2,1768262340,3,4,5"[..], Hints::default()).unwrap();
    assert_eq!(
        trace.columns,
        r#"Columns used: time from "Created At", input from "Input", output from "Output"."#
    );
}

#[test]
fn a_fault_is_named_with_its_line() {
    let rows = |rows: &str| format!("\ntime,input,output\r\n\r\n1,2,3\r\n\r\n{rows}");
    for (text, words) in [
        ("\ntime,input,cost\n1,2,3".into(), "line 2: the header has no column for output_tokens"),
        ("1,2,3\n4,5,6".into(), "line 1: the header has no column for time or"),
        (rows("4,5"), "line 6: it has no value for output_tokens"),
        (rows("4,-5,6\n7,8,9"), "line 6: \"-5\" is not a count"),
        (rows("4,5.5,6"), "line 6: \"5.5\" is not a count"),
        (rows("4,5.000,6"), "line 6: \"5.000\" may have decimals or thousands"),
        (rows("4,5,808,6"), "line 6: it has 4 values"),
        (rows("NaN,5,6"), "line 6: \"NaN\" is not a time"),
        (rows("\u{1b}[2J,5,6"), "line 6: \"\\u{1b}[2J\" is not a time"),
        (rows("2026-01-01 10:00,5,6"), "line 6: \"2026-01-01 10:00\" is written in another way"),
        (rows("1768262340,5,6"), "span over 400 days"),
        ("time,input,output,note\n1,2,3,\"a\n4,5,6,b\n".into(), "line 2: a quote is never closed"),
        (
            at_times("01/02/2026 10:00", "02/02/2026 10:00"),
            "line 2: \"01/02/2026 10:00\" may have the day or",
        ),
        (
            at_times("13/01/2026 10:00", "01/14/2026 10:00"),
            "line 3: \"01/14/2026 10:00\" is written in another",
        ),
        (at_times("2026-01-01 10:00Z", "2026-01-01 10:00"), "line 3"),
        (at_times("2026-01-01", "2026-01-02"), "line 2: \"2026-01-01\" is not a time"),
        (at_times("1,500", "2,500"), "line 2: \"1,500\" may have decimals or thousands"),
        (
            at_times("3/14/2026 9:00", "3/14/2026 9:01") + "3/14/2026 9:01;1;1",
            "precision: they come in steps of 60 s",
        ),
        (at_times("202603140900", "202603140901") + "202603140901;1;1", "in steps of 60 s"),
        (at_times("1.77348E+12", "1.77348E+12"), "precision: all are the same"),
        (at_times("2.02603E+13", "2.02603E+13"), "precision: all are the same"),
        (at_times("1.77348E+09", "1.77349E+09") + "1.77349E+09;1;1", "in steps of 10000 s"),
        ("time,offset,input,output\n1,2,3,4".into(), "line 2: either of the columns \"time\" and \"offset\""),
        (at_times("46034.25", "46034.5"), "--time-unit s or days"),
        ("{\"time\":1,\"input\":2,\"output\":3}\n\n{\"time\":1,".into(), "line 3: EOF"),
        ("{\"time\":1,\"input\":2}".into(), "line 1: it has no output_tokens"),
        ("# calls\n{\"time\": 1, \"input\": 2, \"output\": 3}".into(), "line 1: expected value"),
        ("time,input,output\n".into(), "no calls"),
        (String::new(), "no calls"),
    ] {
        let message = format!("{:#}", read(text.as_bytes(), Hints::default()).unwrap_err());
        assert!(message.contains(words), "{words:?} is not in {message:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_an_error_or_times_that_rise_from_zero(rows in "([0-9]{1,4}[-/:., T]?){1,7};[0-9]{1,3};[0-9\"é]\n[0-9.e-]{0,5}(;1;1)?") {
        if let Ok(trace) = read(format!("time;input;output\n{rows}").as_bytes(), Hints::default()) {
            prop_assert_eq!(trace.arrivals[0].seconds, 0.0);
            prop_assert!(trace.arrivals.is_sorted_by(|a, b| a.seconds <= b.seconds && b.seconds.is_finite()));
        }
    }
}

/// What counts against the limit, the cache's reads, and the model.
fn first_call(text: &str, input_includes: Option<InputIncludes>) -> Result<(u64, u64, String), String> {
    let trace = read(text.as_bytes(), Hints { input_includes, ..Hints::default() })
        .map_err(|error| format!("{error:#}"))?;
    assert_eq!(trace.arrivals.len(), 1);
    let call = &trace.arrivals[0];
    Ok((call.input, call.cache_read, call.model.as_deref().unwrap_or_default().into()))
}

#[test]
fn each_tools_count_of_input_is_read_by_its_own_convention() {
    let session = |output| {
        format!(
            r#"{{"type":"assistant","uuid":"a","timestamp":"2026-11-02T10:00:01Z","message":{{"id":"m","model":"m5","usage":{{"input_tokens":100,"cache_read_input_tokens":40000,"cache_creation_input_tokens":500,"output_tokens":{output}}}}}}}"#
        )
    };
    for text in [
        "time,model,input_tokens,cache_read_input_tokens,cache_creation_input_tokens,output_tokens\n0,m5,100,40000,500,2",
        "startTime,model,prompt_tokens,completion_tokens,cache_read_input_tokens,cache_creation_input_tokens\n0,m5,40600,2,40000,500",
        "startTime,model,prompt_tokens,completion_tokens,cache_read_input_tokens,cache_creation_input_tokens\n0,m5,40100,2,40000,500",
        "time,model_name,input,output,total,cached_tokens,cache_write_tokens\n0,m5,40600,2,40602,40000,500",
        "startTime,model,prompt_tokens,completion_tokens,metadata\n0,m5,40600,2,\"{\"\"usage_object\"\":{\"\"cache_read_input_tokens\"\":40000,\"\"cache_creation_input_tokens\"\":500}}\"",
        r#"{"timestamp":0,"attributes":{"gen_ai.request.model":"m5","gen_ai.usage.input_tokens":40600,"gen_ai.usage.cache_read.input_tokens":40000,"gen_ai.usage.cache_creation.input_tokens":500,"gen_ai.usage.output_tokens":2}}"#,
        r#"{"startTime":0,"providedModelName":"m5","input":"Hi","usageDetails":{"input":100,"input_cached_tokens":40000,"input_cache_creation":500,"output":2},"costDetails":{"input":0.1}}"#,
        &format!("{{\"type\":\"summary\"}}\n{}\n{}", session(1), session(2)),
    ] {
        assert_eq!(first_call(text, None), Ok((600, 40_000, "m5".into())), "{text}");
    }
}

#[test]
fn an_export_of_spans_gives_each_call_once() {
    let span = |id: &str, parent: &str, operation: &str| {
        let text = |key: &str, value: &str| json!({ "key": key, "value": { "stringValue": value } });
        let count = |key: &str, value: Value| json!({ "key": format!("gen_ai.usage.{key}"), "value": { "intValue": value } });
        let attributes = [
            text("gen_ai.operation.name", operation),
            text("gen_ai.request.model", "m5"),
            count("input_tokens", "40600".into()),
            count("cache_read.input_tokens", 40_000.into()),
            count("output_tokens", "2".into()),
        ];
        json!({ "spanId": id, "parentSpanId": parent, "startTimeUnixNano": "1800000000123456789", "attributes": attributes })
    };
    let line = |spans: &[Value]| json!({ "resourceSpans": [{ "scopeSpans": [{ "spans": spans }] }] });
    let of_gateway = line(&[span("3", "2", "chat"), json!({ "spanId": "4", "parentSpanId": "3" })]);
    let of_client = line(&[span("2", "1", "chat"), span("0", "", "invoke_agent")]);
    assert_eq!(first_call(&format!("{of_gateway}\n{of_client}"), None), Ok((600, 40_000, "m5".into())));
}

#[test]
fn a_count_that_could_mean_either_stops_it_until_the_user_says_which() {
    let either = "time,input,output,cached_tokens\n0,900,2,800";
    assert!(first_call(either, None).unwrap_err().contains("--input-includes"));
    assert_eq!(first_call(either, Some(InputIncludes::Nothing)).unwrap().0, 900);
    assert_eq!(first_call(either, Some(InputIncludes::ReadsAndWrites)).unwrap().0, 100);
    let contradictory = "time,prompt_tokens,cached_tokens,completion_tokens,total_tokens\n0,900,800,2,1702";
    assert!(first_call(contradictory, None).unwrap_err().contains("--input-includes"));
    for (header, words) in [
        ("tokens_from_cache", "seems to count cached"),
        ("cache_hit_toks", "seems to count cached"),
        ("usage_input_tokens_no_cache", "Console's totals"),
    ] {
        assert!(
            first_call(&format!("time,input,output,{header}\n0,9,2,8"), None).unwrap_err().contains(words)
        );
    }
}

#[test]
fn columns_of_text_give_way_to_counts_and_cache_writes_are_not_dropped() {
    assert_eq!(calls("t,input,output,prompt_tokens,completion_tokens\n0,Hi,Ho,9,2"), [(0.0, 9, 2)]);
    let header = "t,input_tokens,output_tokens,cache_read_tokens";
    assert_eq!(calls(&format!("{header},cache_write_5m_tokens\n0,10,2,50,700")), [(0.0, 710, 2)]);
}

#[test]
fn what_could_be_read_in_two_ways_is_refused() {
    let usual = "0,50500,1,50000\n".repeat(3);
    for (text, words) in [
        ("t,input,output,cache_read_tokens,tokens_written_to_cache\n0,9,2,50,700", "tokens_written_to_cache"),
        ("logged_at,time_ms,input,output\n2026-01-01 09:00:05,800,9,2", "\"logged_at\" and \"time_ms\""),
        (
            &format!("t,prompt_tokens,completion_tokens,cached_tokens\n{usual}0,12,1,50000"),
            "in 1 of its calls",
        ),
    ] {
        let error = format!("{:#}", read(text.as_bytes(), Hints::default()).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
}
