use clap::{Args, Command, FromArgMatches};
use paceline_emulator::RefusalKind::*;

use super::*;

fn parse<'a>(flags: impl IntoIterator<Item = &'a str>) -> Settings {
    let command = Settings::augment_args(Command::new("emulate").no_binary_name(true));
    Settings::from_arg_matches(&command.get_matches_from(flags)).unwrap()
}

fn flagged(flags: &str) -> Api {
    Api::new(Settings { first_token_seconds: 0.0, ..parse(flags.split(' ')) }).unwrap()
}

#[test]
fn a_ramp_that_refills_climbs_one_step_a_minute() {
    let mut api = flagged("--input-ramp-floor=60000 --input-ramp-step=30000 --ramp-window=bucket");
    let (admitted, refused) = flood(&mut api, 0.0, 5_000);
    assert_eq!((admitted, verdict(&refused)), (12, (InputRamp, Some(5))));
    let mut minute =
        |first: u32| (first..first + 60).map(|at| flood(&mut api, at.into(), 500).0).sum::<usize>();
    assert_eq!([1, 61].map(&mut minute), [120 + 60, 180 + 60]);
}

#[test]
fn waits_may_be_short_fixed_or_missing() {
    let wait = |flags: &str| verdict(&flood(&mut flagged(flags), 0.0, 1_000).1).1;
    assert!(matches!(wait("--rpm=1 --retry-after=short"), Some(1 | 2)));
    assert_eq!(wait("--rpm=1 --retry-after=none"), None);
    assert_eq!(wait("--rpm=1 --fixed-wait-seconds=7"), Some(7));
    assert_eq!(wait("--rpm=1 --ramp-retry-after=none"), Some(60));
    assert!(matches!(wait("--input-ramp-step=1000 --ramp-retry-after=short"), Some(1 | 2)));
    assert_eq!(wait("--input-ramp-step=1000 --ramp-retry-after=none"), None);
}

#[test]
fn a_refusal_may_come_by_chance() {
    let (admitted, refused) = flood(&mut flagged("--refusal-chance=0.5"), 0.0, 1);
    assert!(admitted < 20 && refused.is_fault);
    assert_eq!(verdict(&refused), (Requests, Some(1)));
}

#[test]
fn a_vague_refusal_names_nothing() {
    for limit in ["--rpm=1", "--input-ramp-step=1000", "--concurrency=1"] {
        let refused = flood(&mut flagged(&format!("{limit} --vague-refusals")), 0.0, 1_000).1;
        assert_eq!(refused.message, "Rate limited");
        assert!(!refused.body().contains("error_code"));
    }
}

#[test]
fn headers_may_leave_out_limits_and_the_organization() {
    let names = [
        "ratelimit-requests-limit",
        "ratelimit-input-tokens-limit",
        "ratelimit-tokens-limit",
        "organization-id",
    ];
    for (flag, expected) in [
        ("--headers=requests-only", [true, false, false, true]),
        ("--headers=tokens-only", [false, true, true, true]),
        ("--hide-organization", [true, true, true, false]),
    ] {
        let headers = flood(&mut flagged(flag), 0.0, 1).1.headers();
        assert_eq!(names.map(|name| headers.contains_key(format!("anthropic-{name}"))), expected, "{flag}");
    }
}

#[test]
fn a_greedy_neighbour_takes_its_share_of_every_second() {
    let mut api = flagged("--itpm=60000 --outside-share=0.5 --outside-greedy");
    flood(&mut api, 0.0, 1_000);
    assert_eq!(flood(&mut api, 20.0, 1_000).0, 10);
}

#[test]
fn limits_change_at_their_times_after_the_first_call() {
    let mut api = flagged("--rpm=60 --limit-change=100:2 --limit-change=10:0.5");
    let limits = [50.0, 59.0, 61.0, 151.0].map(|at| flood(&mut api, at, 1).1.gauges.unwrap().requests.limit);
    assert_eq!(limits, [60, 60, 30, 120].map(Some));
}

#[test]
fn a_stray_refuses_one_call() {
    let mut api = flagged("--stray=5:concurrency");
    let answers =
        [0.0, 4.0, 6.0, 6.0].map(|at| send(&mut api, at, 1, 0).err().map(|it| (it.kind, it.is_fault)));
    assert_eq!(answers, [None, None, Some((Concurrency, true)), None]);
    assert!(!flood(&mut api, 7.0, 1).1.is_fault);
}

#[test]
fn an_outage_fails_every_call_for_its_length() {
    for (name, kind) in
        [("overloaded", Overloaded), ("server-error", ServerError), ("unreachable", Unreachable)]
    {
        let mut api = flagged(&format!("--outage-after-seconds=10 --outage-seconds=20 --outage-kind={name}"));
        let answers =
            [5.0, 14.9, 15.0, 34.9, 35.0].map(|at| send(&mut api, at, 1, 0).err().map(|it| it.kind));
        assert_eq!(answers, [None, None, Some(kind), Some(kind), None]);
    }
}

#[test]
fn a_share_of_calls_gets_a_server_error() {
    let mut api = flagged("--server-error-chance=0.4");
    let failures = (0..1_000).filter_map(|_| send(&mut api, 0.0, 1, 0).err());
    assert!((350..450).contains(&failures.filter(|refused| refused.kind == ServerError).count()));
}

#[test]
fn one_key_fails_while_the_others_get_through() {
    let mut api = flagged("--failing-key=sk-b --throttled-key=sk-c");
    let answers = ["sk-a", "sk-b", "sk-c"]
        .map(|key| api.arrive(at(0.0), &Call { key, ..call(&[], 1) }).err().as_ref().map(verdict));
    assert_eq!(answers, [None, Some((ServerError, None)), Some((Key, Some(60)))]);
}

#[test]
fn a_prompt_can_decide_its_reply_s_speed() {
    let mut api = flagged("--speed-by-prompt");
    let [first, other, again] = [1, 2, 1].map(|input| send(&mut api, 0.0, input, 1_000).unwrap().ends_at);
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn settings_are_written_back_as_their_flags() {
    let mut flags = [
        "--concurrency=4",
        "--failing-key=sk-b",
        "--headers=tokens-only",
        "--input-estimate=1.4",
        "--limit-change=10:0.5",
        "--limit-change=20:2",
        "--stray=5:input_tokens",
        "--token-counting=sliding",
        "--vague-refusals",
    ];
    let mut written = parse(flags).to_flags();
    written.sort();
    flags.sort();
    assert_eq!(written, flags);
    assert!(Settings::default().to_flags().is_empty());
}

#[test]
fn a_time_or_a_factor_out_of_range_is_named() {
    for flag in
        ["--limit-change=NaN:2", "--limit-change=1:0", "--stray=-1:requests", "--outage-kind=unreachable"]
    {
        let error = parse([flag]).validate().unwrap_err().to_string();
        assert!(error.starts_with(flag.split('=').next().unwrap()), "{error}");
    }
}
