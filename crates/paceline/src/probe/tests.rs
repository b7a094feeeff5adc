//! Whole probes in virtual time, through the gateway's governor, against the emulator's limiter.

use std::{cell::RefCell, convert::Infallible, env, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use clap::{Args, Command, FromArgMatches};
use fastrand::Rng;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full};
use paceline_claude::Models;
use paceline_core::{Cause, Policy, Priority};
use paceline_emulator::{Api, Block, Call, Gauges, ORGANIZATION_ID, Settings, count_tokens};
use paceline_governor::{Answer, Controls, Failure, Governor, Options};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    call::{DEADLINE, Transport},
    ceilings::Factor,
    findings::Findings,
    report,
    sample::Sample,
    sender::Sender,
    steps::{Ending, Plan, ProbeRun},
};

const CAP: u64 = 500_000;

struct World {
    governor: Governor,
    api: RefCell<Api>,
    settings: Settings,
    random: RefCell<Rng>,
    began: Instant,
    /// Each way.
    network: Duration,
    /// Charges the worst that the cap allows for: a token a byte, all of `max_tokens`, and lost replies.
    is_costly: bool,
    count_tokens: fn(&str) -> u64,
    /// `remaining` is the level of the shallow buckets, and not of the minute's.
    shows_bursts: bool,
}

impl World {
    fn new(flags: &str) -> Self {
        let flags = flags.split(' ').filter(|flag| !flag.is_empty()).map(|flag| format!("--{flag}"));
        let matches =
            Settings::augment_args(Command::new("").no_binary_name(true)).try_get_matches_from(flags);
        let settings = Settings::from_arg_matches(&matches.unwrap()).unwrap();
        let mut random = Rng::with_seed(settings.seed);
        Self {
            governor: Governor::builder().policy(Policy::default()).seed(settings.seed).build(),
            api: RefCell::new(Api::new(settings.clone()).unwrap()),
            began: Instant::now(),
            network: Duration::from_millis(random.u64(0..40)),
            random: RefCell::new(random),
            settings,
            is_costly: false,
            count_tokens,
            shows_bursts: false,
        }
    }

    fn shown(&self, mut gauges: Gauges) -> Gauges {
        let Settings { request_burst_seconds: requests, token_burst_seconds: tokens, .. } = self.settings;
        let Gauges { requests: calls, input, output, tokens: both, .. } = &mut gauges;
        for (gauge, seconds) in [(calls, requests), (&mut *input, tokens), (&mut *output, tokens)] {
            let unseen = gauge.limit.unwrap_or(0) as f64 * (1.0 - seconds / 60.0);
            gauge.remaining = gauge.remaining.saturating_sub(unseen.round() as u64);
        }
        both.remaining = input.remaining + output.remaining;
        gauges
    }

    fn headers(&self, gauges: Option<Gauges>) -> HeaderMap {
        gauges.map(|it| if self.shows_bursts { self.shown(it) } else { it }.headers()).unwrap_or_default()
    }

    async fn answer(
        &self,
        body: &Value,
        output: Option<u64>,
    ) -> Result<Response<Full<Bytes>>, Failure<Infallible>> {
        let texts =
            body["messages"][0]["content"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap());
        let tokens = texts
            .map(|text| if self.is_costly { text.len() as u64 } else { (self.count_tokens)(text) })
            .sum();
        let usual = self.settings.reply_tokens as f64 * (1.0 + 4.0 * self.random.borrow_mut().f64()) / 3.0;
        let call = Call {
            model: "claude-sonnet-5",
            key: "test",
            workspace: "wrkspc_default",
            prompt: &[Block { hash: 0, tokens, breakpoint: None }],
            output_tokens: if self.is_costly { u64::MAX } else { output.unwrap_or(usual.ceil() as u64) },
            max_tokens: body["max_tokens"].as_u64().unwrap(),
            streamed: false,
        };
        sleep(self.network).await;
        let arrival = self.api.borrow_mut().arrive(self.began.elapsed(), &call);
        let (status, mut headers, body) = match arrival {
            Err(refused) => {
                let mut headers = refused.headers();
                headers.extend(self.headers(refused.gauges.as_deref().copied()));
                (refused.status(), headers, refused.body())
            }
            Ok(accepted) => {
                sleep_until(self.began + accepted.ends_at).await;
                let (mut api, now) = (self.api.borrow_mut(), self.began.elapsed());
                let headers = self.headers(api.gauges(now, accepted.id));
                api.finish(now, accepted.id);
                let usage = json!({ "input_tokens": tokens, "output_tokens": accepted.usage.output_tokens });
                (http::StatusCode::OK, headers, json!({ "type": "message", "usage": usage }).to_string())
            }
        };
        let seconds = self.began.elapsed().as_secs();
        let date = format!("Fri, 01 Jan 2027 00:{:02}:{:02} GMT", seconds / 60, seconds % 60);
        headers.insert("date", date.try_into().unwrap());
        headers.insert("anthropic-organization-id", ORGANIZATION_ID.try_into().unwrap());
        sleep(self.network).await;
        let mut reply = Response::new(Full::from(body));
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        Ok(reply)
    }

    /// Gives the tokens that the emulator charged too.
    async fn probe(&self, sample: Sample, token_cap: u64) -> (Findings, u64) {
        // It may start at any second of the API's minute.
        let start = self.random.borrow_mut().u64(0..60_000);
        sleep(Duration::from_millis(start)).await;
        let plan = Plan { factors: Factor::ALL.into(), token_cap, step_seconds: 4.0 };
        let mut probe_run = ProbeRun::new(&plan, Sender::new(self, sample, Models::default()), |_| {});
        _ = probe_run.run().await;
        let stats = self.api.borrow().stats();
        (Findings::of(&probe_run), stats.charged_input() + stats.cache_read_tokens + stats.output_tokens)
    }
}

impl Transport for World {
    async fn send(&self, body: Bytes, output: Option<u64>) -> Result<Response<Bytes>> {
        let options =
            Options { priority: Some(Priority::Background), deadline: Some(DEADLINE), ..Options::default() };
        let headers = HeaderMap::from_iter([("x-api-key".try_into()?, "key".try_into()?)]);
        let (call, body) = (
            self.governor.read(&headers, &body, &Controls { options, ..Controls::default() }).unwrap(),
            serde_json::from_slice(&body)?,
        );
        let outcome = self.governor.send(call, |_| self.answer(&body, output)).await;
        let mut reply = match outcome.answer {
            Answer::OverBudget(_) => unreachable!("it has no tenants"),
            Answer::Reply(reply) => {
                let (head, body) = reply.into_parts();
                Response::from_parts(
                    head,
                    body.collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes(),
                )
            }
            Answer::TurnedAway { retry_after, .. } => Response::builder()
                .status(429)
                .header("retry-after", retry_after.as_secs())
                .header("paceline-cause", outcome.cause.map_or("deadline", Cause::name))
                .body(r#"{"error":{"details":{"error_code":"paceline_deadline"}}}"#.into())?,
            Answer::Failed { .. } => unreachable!("the emulator always answers"),
        };
        if self.is_costly && self.random.borrow_mut().f64() < 0.2 {
            bail!("the reply was lost");
        }
        reply.headers_mut().insert("paceline-queue-ms", (outcome.waited.as_millis() as u64).into());
        Ok(reply)
    }
}

fn own_sample() -> Sample {
    Sample::made_up("claude-sonnet-5", &Models::default()).unwrap()
}

fn sample_of(words: usize, max_tokens: u64) -> Sample {
    let messages = [json!({ "role": "user", "content": "the ferry came in ".repeat(words / 4) })];
    let body = json!({ "model": "claude-sonnet-5", "max_tokens": max_tokens, "messages": messages });
    Sample::new(body, &Models::default()).unwrap()
}

/// What is wrong with a probe's first limit, if anything. Passing the cap is never excused.
async fn miss(flags: &str, sample: Sample, name: Cause, value: f64) -> Option<String> {
    let (findings, charged) = World::new(flags).probe(sample, CAP).await;
    assert!(charged <= findings.tokens_spent && findings.tokens_spent <= CAP, "{flags}: {charged}");
    let is_right =
        findings.first_limit.is_some_and(|it| it.name == name && (it.value / value - 1.0).abs() <= 0.1);
    let text = report::text(&report::sheet(flags.into(), Some(&findings), None));
    (!is_right).then(|| format!("MISS {name:?} {value} {flags}\n{text}\n"))
}

#[tokio::test(start_paused = true)]
async fn twenty_set_ups_give_up_their_first_limit() {
    let set_ups = [
        ("rpm=50", Cause::Requests, 50),
        ("", Cause::Requests, 1_000),
        ("rpm=240 request-burst-seconds=1", Cause::Requests, 240),
        ("rpm=120 request-burst-seconds=10 headers=none", Cause::Requests, 120),
        ("rpm=300 outside-share=0.4", Cause::Requests, 300),
        ("itpm=30000", Cause::InputTokens, 30_000),
        ("itpm=80000 token-burst-seconds=5 admission=debt", Cause::InputTokens, 80_000),
        ("itpm=45000 headers=no-limit header-lag-seconds=2", Cause::InputTokens, 45_000),
        ("itpm=40000 headers=none", Cause::InputTokens, 40_000),
        ("otpm=8000", Cause::OutputTokens, 8_000),
        ("otpm=20000 reserve-max-tokens overload-chance=0.05", Cause::OutputTokens, 20_000),
        ("otpm=16000 outside-share=0.3 outside-burst-seconds=5", Cause::OutputTokens, 16_000),
        ("workspace-tpm=50000", Cause::Workspace, 50_000),
        ("workspace-tpm=25000 itpm=60000 headers=none", Cause::Workspace, 25_000),
        ("concurrency=5", Cause::Concurrency, 5),
        ("concurrency=24 rpm=4000", Cause::Concurrency, 24),
        ("concurrency=12 tokens-per-second=30 itpm=200000", Cause::Concurrency, 12),
        ("input-ramp-floor=60000 input-ramp-step=20000", Cause::Ramp, 60_000),
        ("input-ramp-step=40000 ramp-window=sliding ramp-hide-figures", Cause::Ramp, 40_000),
        ("output-ramp-floor=15000 output-ramp-step=5000 ramp-hide-figures", Cause::Ramp, 15_000),
    ];
    let mut misses = String::new();
    for (seed, (flags, name, value)) in set_ups.into_iter().enumerate() {
        misses.extend(miss(&format!("{flags} seed={seed}"), own_sample(), name, value.into()).await);
    }
    assert!(misses.is_empty(), "{misses}");
}

/// A sample, and limits of which one is tightest: every other allows 1.3 to 10 times as many calls.
fn drawn_set_up(seed: u64) -> (String, Sample, Cause, f64) {
    let mut random = Rng::with_seed(seed);
    let mut between = |low: f64, high: f64| low * (high / low).powf(random.f64());
    let (words, reply) = (between(100.0, 3_000.0), between(40.0, 400.0).round());
    let (first_token, speed) = (between(0.2, 2.0), between(40.0, 200.0));
    let input = count_tokens(&"the ferry came in ".repeat(words as usize / 4)) as f64 + 6.0;
    // A minute of it fits within the default cap, as a limit that no header states needs.
    let rate = between(30.0, (250_000.0 / (input + reply)).min(600.0));
    let seconds = first_token + reply / speed;
    let kinds = [
        ("rpm", Cause::Requests, 1.0),
        ("itpm", Cause::InputTokens, input),
        ("otpm", Cause::OutputTokens, reply),
        ("workspace-tpm", Cause::Workspace, input + reply),
        ("concurrency", Cause::Concurrency, seconds / 60.0),
        ("input-ramp-floor", Cause::Ramp, input),
        ("output-ramp-floor", Cause::Ramp, reply),
    ];
    let mut random = Rng::with_seed(!seed);
    let tightest = random.usize(..kinds.len());
    let (mut flags, mut value) = (format!("seed={seed} reply-tokens={reply}"), 0.0);
    flags += &format!(" first-token-seconds={first_token:.2} tokens-per-second={speed:.0}");
    // Rounding a cap on concurrency up must not make another limit the tightest.
    let rate = if tightest == 4 { (rate * seconds / 60.0).ceil() * 60.0 / seconds } else { rate };
    for (index, (flag, _, each)) in kinds.into_iter().enumerate() {
        let slack = if index == tightest { 1.0 } else { between(1.3, 10.0) };
        let limit = (rate * each * slack - 1e-6).ceil();
        if index == tightest {
            value = limit;
        } else if index > 2 && random.f64() < 0.7 {
            continue;
        }
        flags += &format!(" {flag}={limit}");
        if let Some(ramp) = flag.strip_suffix("-floor") {
            flags += &format!(" {ramp}-step={:.0}", limit * between(0.1, 0.8));
        }
    }
    let quirks = [
        ("admission=debt", 0.5),
        ("request-burst-seconds=1", 0.2),
        ("token-burst-seconds=10", 0.15),
        ("header-lag-seconds=2", 0.2),
        ("overload-chance=0.03", 0.2),
        ("ramp-window=sliding", 0.5),
        ("ramp-hide-figures", 0.3),
        (["headers=no-limit", "headers=none"][random.usize(..2)], 0.2),
        ("outside-share=0.3", if tightest < 3 { 0.25 } else { 0.0 }),
    ];
    flags.extend(quirks.into_iter().filter(|it| random.f64() < it.1).map(|(flag, _)| format!(" {flag}")));
    (flags, sample_of(words as usize, 1_024), kinds[tightest].1, value)
}

/// `PROBE_SEEDS=1000..1300` measures the rate on other set-ups, and prints each miss.
#[tokio::test(start_paused = true)]
async fn drawn_set_ups_mostly_do() {
    let seeds = env::var("PROBE_SEEDS").unwrap_or_else(|_| "0..20".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (seeds, mut misses) = (first.parse::<u64>().unwrap()..end.parse().unwrap(), Vec::new());
    for seed in seeds.clone() {
        let (flags, sample, name, value) = drawn_set_up(seed);
        misses.extend(miss(&flags, sample, name, value).await);
    }
    let all = seeds.count();
    println!("{}right: {} of {all}", misses.concat(), all - misses.len());
    assert!(misses.len() * 10 <= all);
}

#[tokio::test(start_paused = true)]
async fn the_cap_holds_when_every_call_costs_its_worst() {
    for seed in 0..12 {
        let cap = Rng::with_seed(seed).u64(8_000..120_000);
        let world =
            World { is_costly: true, ..World::new(&format!("seed={seed} rpm=4000 tokens-per-second=40")) };
        let (findings, charged) = world.probe(sample_of(400, 100 + 150 * seed), cap).await;
        assert!(charged <= findings.tokens_spent && findings.tokens_spent <= cap, "{charged} of {cap}");
        assert!(charged > cap / 2, "{charged} of {cap} does not test the cap");
    }
}

#[tokio::test(start_paused = true)]
async fn a_factor_that_the_cap_ends_is_extrapolated() {
    let (findings, _) = World::new("").probe(own_sample(), 30_000).await;
    let rate = &findings.factors[0];
    assert_eq!((rate.ended, rate.is_extrapolated), (Ending::TokenCap, true));
    assert_eq!((rate.limit, rate.safe_setting), (Some(Cause::Requests), Some(800.0)));
}

#[tokio::test(start_paused = true)]
async fn each_factor_names_its_own_limit() {
    let (findings, _) = World::new("rpm=200 itpm=150000 otpm=50000").probe(own_sample(), CAP).await;
    let found: Vec<_> = findings.factors.iter().map(|it| (it.limit.unwrap(), it.is_extrapolated)).collect();
    let expected = [Cause::Requests, Cause::Requests, Cause::InputTokens, Cause::OutputTokens];
    assert_eq!(found, expected.map(|cause| (cause, false)));
    let safe = |factor: Factor| findings.factors[factor as usize].safe_setting.unwrap();
    assert_eq!([Factor::Rate, Factor::Input, Factor::Output].map(safe), [160.0, 2_000.0, 666.0]);
    assert!(findings.refusals.is_empty() && findings.limits.iter().all(|it| it.taken_by_others.is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_neighbour_a_shallow_bucket_and_a_spend_cap_are_told_apart() {
    let first = async |flags: &str| World::new(flags).probe(own_sample(), CAP).await.0.first_limit.unwrap();
    let shared = first("itpm=60000 outside-share=0.4").await;
    assert!((shared.available() / 36_000.0 - 1.0).abs() < 0.15, "{shared:?}");
    let shallow = first("rpm=120 request-burst-seconds=10").await;
    assert!(shallow.burst_seconds.is_some_and(|seconds| (9.0..=11.0).contains(&seconds)), "{shallow:?}");
    assert_eq!(first("spend-cap-tokens=20000").await.name, Cause::SpendCap);
}

#[tokio::test(start_paused = true)]
async fn a_shallow_bucket_that_the_headers_show_is_no_neighbour() {
    for (flags, name, value, seconds) in [
        ("rpm=130 request-burst-seconds=1", Cause::Requests, 130.0, 1.0),
        ("rpm=120 request-burst-seconds=20", Cause::Requests, 120.0, 20.0),
        ("itpm=80000 token-burst-seconds=5", Cause::InputTokens, 80_000.0, 5.0),
    ] {
        let (findings, _) = World { shows_bursts: true, ..World::new(flags) }.probe(own_sample(), CAP).await;
        let first = findings.first_limit.unwrap();
        assert_eq!((first.name, first.available()), (name, value), "{flags}");
        assert!((first.burst_seconds.unwrap() - seconds).abs() <= 1.0, "{first:?}");
        assert!(findings.limits.iter().all(|it| it.taken_by_others.is_none()), "{:?}", findings.limits);
        assert!(findings.factors.iter().all(|it| it.safe_setting.is_some()), "{flags}");
    }
}

#[tokio::test(start_paused = true)]
async fn input_sizes_follow_what_replies_count() {
    let world = World { count_tokens: |text| text.len() as u64 / 4, ..World::new("itpm=60000") };
    let (findings, _) = world.probe(own_sample(), CAP).await;
    let rows: Vec<_> = findings.steps.iter().filter(|row| row.factor == Some(Factor::Input)).collect();
    assert!(rows.iter().all(|row| row.setting == row.mean.input_tokens.round()));
    let (last, ceiling) =
        (rows[rows.len() - 1].setting, findings.factors[Factor::Input as usize].ceiling.unwrap());
    assert!((last / ceiling - 1.0).abs() < 0.05, "{last} of {ceiling}");
}
