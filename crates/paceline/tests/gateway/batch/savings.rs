//! `--auto-cache`, `--max-cost`, `--via batches` and `--by`, against an emulator that outlives each run.

use fastrand::Rng;
use rustix::process::Signal;

use super::*;

/// Each request's `max_tokens` is its number, and replies always reach it. That shows whose result each is.
struct Stage {
    site: Site,
    emulator: Gateway,
    ids: Vec<String>,
}

impl Stage {
    fn new(flags: &str, requests: usize, change: impl Fn(usize, &mut Value)) -> Self {
        let site = Site::new("", 0);
        let mut command =
            site.home.command(&["emulate", "--listen", "127.0.0.1:0", "--reply-tokens", "30000"]);
        command.args("--otpm 100000000 --first-token-seconds 0.01 --tokens-per-second 1000000".split(' '));
        let emulator = Gateway::announced_by(command.args(flags.split_whitespace()), "API on");
        let line = |number| {
            let messages = json!([{ "role": "user", "content": format!("Prompt {number}") }]);
            let params = json!({ "model": "claude-sonnet-5", "max_tokens": number, "messages": messages });
            let mut line = json!({ "custom_id": format!("id-{number}"), "params": params });
            change(number, &mut line);
            line
        };
        let lines: Vec<_> = (1..=requests).map(line).collect();
        site.write("in.jsonl", lines.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"));
        Self {
            site,
            emulator,
            ids: lines.iter().map(|line| line["custom_id"].as_str().unwrap().into()).collect(),
        }
    }

    fn start(&self, flags: &str) -> Process {
        let mut command =
            self.site.command(&format!("http://{}", self.emulator.address), &["in.jsonl", "-o", "out.jsonl"]);
        Process::start(command.args(flags.split_whitespace()))
    }

    fn run(&self, flags: &str) -> Ran {
        finish(self.start(flags))
    }

    fn stats(&self) -> Value {
        serde_json::from_slice(&self.emulator.send(&Message::request("GET", "/emulator/stats")).read().body)
            .unwrap()
    }

    /// Gives how many were paid for directly, and through Message Batches.
    #[track_caller]
    fn assert_each_paid_once(&self) -> [u64; 2] {
        let (results, stats) = (self.site.results(), self.stats());
        for (number, id) in (1..).zip(&self.ids) {
            assert_eq!(results[id]["message"]["usage"]["output_tokens"], number, "{id}");
        }
        let paid = [&stats["accepted"], &stats["batches"]["succeeded"]].map(|count| count.as_u64().unwrap());
        assert_eq!(paid.iter().sum::<u64>(), self.ids.len() as u64, "{stats}");
        assert!(!self.site.home.path("out.jsonl.batches").exists());
        paid
    }
}

fn cost(ran: &Ran) -> f64 {
    ran.summary["cost_usd"].as_f64().unwrap()
}

fn with_document(number: usize, line: &mut Value) {
    line["params"]["system"] = format!("This is document {}. ", number % 5).repeat(500).into();
}

#[test]
fn auto_cache_writes_each_shared_prefix_once_as_the_dry_run_says() {
    for via in ["direct", "batches"] {
        let stage = Stage::new("--batch-seconds 0", 60, with_document);
        let forecast = stage.run(&format!("--dry-run --via {via}")).summary;
        let ran = stage.run(&format!("--auto-cache --via {via}"));
        stage.assert_each_paid_once();
        let stats = stage.stats();
        let used = if via == "direct" { &stats } else { &stats["batches"] };
        assert_eq!(used["cache_read_tokens"], 11 * used["cache_write_tokens"].as_u64().unwrap(), "{stats}");
        assert_eq!(used["cache_read_tokens"], ran.summary["auto_cache_read_tokens"]);
        let promised = forecast["auto_cache"]["saves_usd"].as_f64().unwrap();
        assert!(
            (0.6..1.6).contains(&(ran.summary["auto_cache_saved_usd"].as_f64().unwrap() / promised)),
            "{forecast}"
        );
    }
}

#[test]
fn auto_cache_sends_requests_that_share_a_prefix_together() {
    let stage = Stage::new("", 20, with_document);
    stage.site.write("paceline.toml", "max_in_flight = 1");
    stage.run("--auto-cache --via batches").assert_is(0, [20, 0, 0]);
    let ids = stage.site.read("out.jsonl");
    let mut documents: Vec<_> =
        ids.lines().map(|line| line.split(['-', '"']).nth(4).unwrap().parse::<u8>().unwrap() % 5).collect();
    documents.dedup();
    assert_eq!(documents.len(), 5, "{documents:?}");
}

#[test]
fn the_dry_run_shows_how_to_split_a_shared_string() {
    let stage = Stage::new("", 5, |number, line| {
        line["params"]["system"] = format!("{}{number}", "Same. ".repeat(2_000)).into()
    });
    assert_eq!(stage.run("--dry-run").summary["shared_inside_a_string"]["first_lines"], json!([2, 3, 4, 5]));
}

#[test]
fn max_cost_holds_for_the_whole_output_and_can_be_raised() {
    for via in ["direct", "batches"] {
        let stage = Stage::new("--batch-seconds 0", 200, |_, _| {});
        let ran = stage.run(&format!("--via {via} --max-cost $0.05"));
        assert_eq!((ran.code, &ran.summary["stopped"]["cause"]), (4, &json!("max_cost")), "{}", ran.log);
        assert!((0.048..=0.05).contains(&cost(&ran)), "{}", ran.summary);
        assert_eq!(cost(&stage.run(&format!("--via {via} --max-cost 0.05"))), 0.0);
        stage.run(&format!("--via {via} --max-cost 1")).assert_is(0, [200, 0, 0]);
        stage.assert_each_paid_once();
    }
}

#[test]
fn a_model_with_no_price_has_an_unknown_cost_and_no_limit_on_it() {
    let stage = Stage::new("", 2, |_, line| line["params"]["model"] = "claude-next".into());
    stage.run("--max-cost 5").assert_refused("needs a price for claude-next");
    assert_eq!(stage.run("").summary.get("cost_usd"), Some(&Value::Null));
}

#[test]
fn batches_cost_half_and_take_any_id_and_any_line() {
    let odd = |number: usize, line: &mut Value| match number {
        2 => line["custom_id"] = "page 2/ü.txt".into(),
        3 => line["custom_id"] = "x".repeat(65).into(),
        4 => line["params"]["stream"] = true.into(),
        5 => line["params"]["speed"] = "standard".into(),
        6 => line["params"]["speed"] = "fast".into(),
        _ => {}
    };
    let [direct, batched] = ["direct", "batches"].map(|via| {
        let stage = Stage::new("--batch-seconds 0 --batch-queue 40 --batch-error-chance 0.05", 100, odd);
        (cost(&stage.run(&format!("--via {via}"))), stage.assert_each_paid_once())
    });
    assert_eq!((direct.1, batched.1), ([100, 0], [1, 99]));
    assert!((0.5..0.501).contains(&(batched.0 / direct.0)));
}

#[test]
fn what_expires_is_sent_again_and_a_bad_line_is_an_error() {
    let stage = Stage::new("--batch-seconds 1 --batch-expiry-seconds 0.9", 40, |_, _| {});
    assert_eq!(stage.run("--via batches").summary["stopped"]["cause"], "expired");
    stage.run("").assert_is(0, [40, 0, 0]);
    assert_eq!(stage.assert_each_paid_once(), [1, 39]);

    let bad = |number, line: &mut Value| {
        line["params"]["model"] = ["claude-sonnet-5", "gpt"][usize::from(number == 2)].into()
    };
    Stage::new("--batch-seconds 0", 9, bad).run("--via batches").assert_is(3, [8, 1, 0]);
    let stage = Stage::new("", 9, bad);
    stage.run("--via batches --try-first 3").assert_is(4, [2, 1, 6]);
    assert_eq!(stage.stats()["batches"]["created"], 0);
}

#[test]
fn a_resumed_run_makes_no_second_trial_and_needs_its_list_of_batches() {
    let stage = Stage::new("--batch-seconds 2", 20, |_, line| line["params"]["max_tokens"] = 10_000.into());
    let flags = "--via batches --try-first 2 --max-cost 1";
    let mut process = stage.start(flags);
    process.wait_for("submitted");
    process.signal(Signal::INT);
    finish(process);
    let home = &stage.site.home;
    let rename = |from, to| {
        for file in ["paceline", "batches"] {
            fs::rename(home.path(&format!("{from}.{file}")), home.path(&format!("{to}.{file}"))).unwrap();
        }
    };
    rename("out.jsonl", "elsewhere");
    stage.run(flags).assert_refused("add --trust-output");
    rename("elsewhere", "out.jsonl");
    stage.run(&format!("{flags}.2")).assert_is(0, [20, 0, 0]);
    assert_eq!([&stage.stats()["accepted"], &stage.stats()["batches"]["succeeded"]], [2, 18]);
}

#[test]
fn a_signal_leaves_batches_running_and_they_can_be_cancelled() {
    let stage = Stage::new("--batch-seconds 20", 100, |_, _| {});
    stage.run("--cancel").assert_refused("nothing was cancelled");
    assert!(!stage.site.home.path("out.jsonl").exists());
    let mut process = stage.start("--via batches");
    process.wait_for("submitted 100 requests");
    process.signal(Signal::INT);
    assert_eq!(finish(process).summary["at_batches"], 100);
    let input = stage.site.read("in.jsonl");
    stage.site.write("in.jsonl", lines(3));
    stage.run("").assert_refused("lists batches of another input");
    stage.site.write("in.jsonl", input.lines().rev().collect::<Vec<_>>().join("\r\n"));
    let ran = stage.run("--cancel");
    assert_eq!((ran.code, &ran.summary["at_batches"]), (4, &json!(0)), "{}", ran.log);
    stage.run("").assert_is(0, [100, 0, 0]);
    assert!(stage.assert_each_paid_once().iter().all(|&paid| paid > 0));
}

#[test]
fn a_resumed_run_that_knows_no_limits_counts_on_the_lowest_tiers() {
    let stage = Stage::new("--batch-seconds 1000000", 3_000, |_, _| {});
    let mut process = stage.start("--via batches");
    process.wait_for("submitted 3,000 requests");
    process.signal(Signal::INT);
    finish(process);
    stage.start("--by 60s").wait_for("the time cannot be met at your limits");
}

#[test]
fn a_lost_submission_is_told_from_another_of_the_same_size_and_ids() {
    let stage = Stage::new("--batch-seconds 1 --batch-answer-seconds 1", 10, |_, _| {});
    let process = stage.start("--via batches");
    eventually(|| stage.stats()["batches"]["created"] == 1);
    drop(process);
    let other = |number| json!({ "custom_id": format!("id-{number}"), "params": { "model": "gpt" } });
    let requests = json!({ "requests": (1..=10).map(other).collect::<Value>() });
    let creation = Message::request("POST", "/v1/messages/batches")
        .with("x-api-key", KEY)
        .with_body(requests.to_string());
    assert_eq!(stage.emulator.send(&creation).read().status(), 200);
    assert_says(&stage.run("--via batches").log, "found msgbatch_000000000000000000000001 again");
    assert_eq!(stage.assert_each_paid_once(), [0, 10]);
}

#[test]
fn a_batch_that_is_not_proven_ours_is_named_and_not_cancelled() {
    let stage = Stage::new("--batch-seconds 100 --batch-answer-seconds 100", 10, |_, _| {});
    let process = stage.start("--via batches");
    eventually(|| stage.stats()["batches"]["created"] == 1);
    drop(process);
    let ran = stage.run("--cancel");
    assert_says(&ran.log, "It may be msgbatch_000000000000000000000001");
    assert_eq!((ran.code, &ran.summary["at_batches"]), (4, &json!(10)));
    assert_says(&stage.run("--by 2020-01-01T07:00").log, "that time has passed");
}

#[test]
fn thirty_kills_lose_no_result_and_pay_for_none_twice() {
    let first: u64 = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let run = |seed| {
        let stage =
            Stage::new("--batch-seconds 0.3 --batch-answer-seconds 0.3 --batch-queue 100", 300, |_, _| {});
        let mut random = Rng::with_seed(seed);
        for _ in 0..10 {
            let process = stage.start("--via batches");
            thread::sleep(Duration::from_millis(random.u64(..2_500)));
            process.signal(Signal::KILL);
        }
        stage.run("--via batches").assert_is(0, [300, 0, 0]);
        assert_eq!(stage.assert_each_paid_once(), [0, 300]);
    };
    thread::scope(|scope| (first..first + 3).for_each(|seed| _ = scope.spawn(move || run(seed))));
}

/// Whether the time is met is for `scripts/benchmark-savings` to measure.
#[test]
fn by_uses_batches_when_they_are_quick_and_goes_directly_when_they_never_end() {
    let run = |flags, requests, warning| {
        let stage = Stage::new(&format!("--rpm 300 {flags}"), requests, |_, _| {});
        assert_says(&stage.run("--by 15s").log, warning);
        stage.assert_each_paid_once()
    };
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(run("--batch-seconds 0.5", 50, "direct calls would need"), [1, 49]));
        scope.spawn(|| assert_eq!(run("--batch-seconds 1000000", 50, "cancelling"), [50, 0]));
        scope.spawn(|| assert!(run("--batch-seconds 8", 500, "cannot be met").iter().all(|&paid| paid > 50)));
    });
}

#[test]
fn by_is_in_time_where_requests_are_limited_by_the_second() {
    let stage = Stage::new("--rpm 300 --request-burst-seconds 1 --batch-seconds 1000000", 50, |_, _| {});
    let ran = stage.run("--by 20s");
    assert_eq!(stage.assert_each_paid_once(), [50, 0]);
    assert!(ran.summary["seconds_late"].is_null(), "{}", ran.log);
}

#[test]
fn a_request_over_the_whole_input_limit_goes_through_batches() {
    for flags in ["--by 10h", "--by 10m --max-outage 0", "--via batches --try-first 2"] {
        let stage = Stage::new("--itpm 1000 --batch-seconds 0", 4, with_document);
        stage.run(flags).assert_is(0, [4, 0, 0]);
        assert_eq!(stage.assert_each_paid_once(), [0, 4]);
    }
}

#[test]
fn a_lost_list_of_batches_is_not_paid_for_again_unasked() {
    let stage = Stage::new("--batch-seconds 600", 3, |_, _| {});
    let running = stage.start("--via batches");
    eventually(|| stage.stats()["batches"]["created"] == 1);
    drop(running);
    std::fs::remove_file(stage.site.home.path("out.jsonl.batches")).unwrap();
    assert_says(&stage.run("").log, "out.jsonl.batches is missing");
    assert_eq!(stage.stats()["accepted"], 0);
    stage.run("--trust-output").assert_is(0, [3, 0, 0]);
    stage.run("").assert_is(0, [3, 0, 0]);
}

#[test]
fn a_submission_file_of_format_1_is_resumed() {
    let stage = Stage::new("--batch-seconds 0", 2, |_, _| {});
    let line = |id, number| json!({ "custom_id": id, "params": { "model": "claude-sonnet-5", "max_tokens": number, "messages": [{ "role": "user", "content": "?" }] } });
    let requests = json!({ "requests": [line("paceline-00000000000000ab-0", 1), line("id-2", 2)] });
    let creation = Message::request("POST", "/v1/messages/batches")
        .with("x-api-key", KEY)
        .with_body(requests.to_string());
    stage.emulator.send(&creation).read();
    stage.site.write(
        "out.jsonl.batches",
        include_str!("batches-format-1.json").replace("UPSTREAM", &format!("{}/v1", stage.emulator.address)),
    );
    stage.run("").assert_is(0, [2, 0, 0]);
    assert_eq!(stage.assert_each_paid_once(), [0, 2]);
}

#[test]
fn max_cost_allows_for_a_long_document_that_the_api_fetches() {
    let document = json!([{ "type": "document", "source": { "type": "file", "file_id": "file_1" } }]);
    let stage = Stage::new("", 3, |_, line| line["params"]["messages"][0]["content"] = document.clone());
    assert_eq!(stage.run("--max-cost 0.3").summary["stopped"]["cause"], "max_cost");
    assert_eq!(stage.stats()["accepted"], 0);

    let image = json!({ "type": "image", "source": { "type": "url", "url": "https://example.test/a.png" } });
    let stage = Stage::new("", 3, |_, line| {
        line["params"]["messages"][0]["content"] = json!([image, image, image, image])
    });
    stage.run("--max-cost 0.3").assert_is(0, [3, 0, 0]);
}

#[test]
fn the_forecast_prices_hour_long_cache_writes_and_prompts_that_only_batches_take() {
    let forecast = |ttl: &str, flags: &str| {
        let stage = Stage::new("", 1, |_, line| {
            let control = json!({ "type": "ephemeral", "ttl": ttl });
            line["params"]["system"] =
                json!([{ "type": "text", "text": PROMPT.repeat(5_000), "cache_control": control }]);
        });
        stage.run(&format!("--dry-run {flags}")).summary["least_cost_usd"].as_f64().unwrap()
    };
    let usual = forecast("5m", "");
    assert!((forecast("1h", "") / usual - 1.6).abs() < 0.01);
    assert_eq!(forecast("5m", "--via batches --itpm 1000"), usual / 2.0);
}
