//! `batch`, against the emulator and against an API that the test plays.

mod failures;
mod faults;
mod files;
mod message_batches;
mod outages;
mod resuming;
mod savings;

use std::{
    collections::BTreeMap,
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::support::*;

const QUICK: &str = "--emulate=rpm=600000,first-token-seconds=0,tokens-per-second=100000,reply-tokens=20";

/// A home whose `in.jsonl` is run to `out.jsonl`.
struct Site {
    home: Home,
    api: Api,
}

struct Ran {
    code: i32,
    summary: Value,
    log: String,
}

impl Site {
    fn new(settings: &str, requests: usize) -> Self {
        let site = Self { home: Home::new(settings), api: Api::start() };
        site.write("in.jsonl", lines(requests));
        site
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.home.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.home.path(name)).unwrap()
    }

    fn command(&self, upstream: &str, arguments: &[&str]) -> Command {
        let mut command = self.home.command(&["batch", "--json", "--state-dir", "state"]);
        command.args(["--config", "paceline.toml", "--upstream", upstream]).args(arguments);
        command.env("ANTHROPIC_API_KEY", KEY);
        command
    }

    fn start(&self, flags: &[&str]) -> Process {
        Process::start(self.command(&self.api.url(), &["in.jsonl", "-o", "out.jsonl"]).args(flags))
    }

    /// The API gives these replies in turn.
    #[track_caller]
    fn run(&self, flags: &[&str], replies: &[Message]) -> Ran {
        let process = self.start(flags);
        replies.iter().for_each(|reply| _ = self.api.answer(reply));
        let ran = finish(process);
        self.api.assert_idle();
        ran
    }

    /// By id, of which none may come twice.
    #[track_caller]
    fn results(&self) -> BTreeMap<String, Value> {
        let text = self.read("out.jsonl");
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let results: BTreeMap<_, _> = lines
            .map(|line| (line["custom_id"].as_str().unwrap().to_owned(), line["result"].clone()))
            .collect();
        assert_eq!(results.len(), text.matches('\n').count());
        results
    }

    fn await_empty_line(&self) {
        eventually(|| {
            let status = self.home.command(&["status", "--json", "--state-dir", "state"]).output().unwrap();
            serde_json::from_slice::<Value>(&status.stdout).unwrap()["pools"][0]["waiting"] == 0
        });
    }

    fn dead_letters(&self, arguments: &[&str]) -> String {
        let output = self.home.command(&["dead-letters", "--state-dir", "state"]).args(arguments).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    fn letters(&self) -> Vec<Value> {
        serde_json::from_str(&self.dead_letters(&["list", "--json"])).unwrap()
    }
}

impl Ran {
    /// The exit code, and the requests that have succeeded, have errored and remain.
    #[track_caller]
    fn assert_is(&self, code: i32, counts: [u64; 3]) {
        let found = ["succeeded", "errored", "remaining"].map(|name| self.summary[name].as_u64());
        assert_eq!((self.code, found), (code, counts.map(Some)), "{}{}", self.log, self.summary);
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        assert_says(&self.log, words);
        assert_eq!(self.code, 1);
    }
}

#[track_caller]
fn finish(mut process: Process) -> Ran {
    let (status, log) = process.finish();
    let summary = serde_json::from_reader(process.child.stdout.take().unwrap()).unwrap_or_default();
    Ran { code: status.code().unwrap(), summary, log }
}

fn body(prompt: &str) -> Value {
    json!({ "model": "claude-sonnet-5", "max_tokens": 64, "messages": [{ "role": "user", "content": prompt }] })
}

fn lines(count: usize) -> String {
    let line = |n| json!({ "custom_id": format!("id-{n}"), "params": body(&format!("Prompt {n}")) });
    (1..=count).map(|n| format!("{}\n", line(n))).collect()
}

#[test]
fn a_file_runs_against_the_emulator_with_no_key_and_leaves_no_state() {
    let site = Site::new("", 0);
    let mut with_tool = body("Look it up.");
    with_tool["tools"] = json!([{ "name": "find", "input_schema": { "type": "object", "required": ["what"],
        "properties": { "what": { "type": "string" } } } }]);
    with_tool["custom_id"] = json!("tool\u{1b}[2J\u{9b}");
    let mut unknown = body("Hi");
    unknown["model"] = json!("other");
    let unknown = json!({ "custom_id": "bad\u{1b}[2J", "params": unknown });
    site.write("in.jsonl", format!("{}\n{}\n{with_tool}\n{unknown}", lines(600), body("Plain")));
    let mut command = site.command(&site.api.url(), &["in.jsonl", "-o", "out.jsonl", QUICK]);
    let ran = finish(Process::start(command.env_remove("ANTHROPIC_API_KEY")));
    ran.assert_is(3, [602, 1, 0]);

    let results = site.results();
    let message = &results["request-601"]["message"];
    let words = message["content"][0]["text"].as_str().unwrap().split(' ').count();
    assert_eq!(
        (&message["usage"]["output_tokens"], &message["stop_reason"]),
        (&json!(words), &json!("end_turn"))
    );
    let content = results["tool\u{1b}[2J\u{9b}"]["message"]["content"].as_array().unwrap();
    assert_eq!(content.last().unwrap()["input"], json!({ "what": "example" }));
    assert_eq!(results["bad\u{1b}[2J"]["error"]["error"]["type"], "not_found_error");
    assert_says(&ran.log, r"line 604 (bad\u001b[2J) errored");
    assert!(!(ran.log + &site.read("out.jsonl")).contains(['\u{1b}', '\u{9b}']));
    assert!(!site.home.path("state").exists());
    site.run(&[], &[]).assert_refused("was begun with --emulate");
}

#[test]
fn a_call_has_its_body_as_written_and_goes_through_the_running_gateway() {
    let site = Site::new("", 0);
    let params = r#"{"z":1.50,"model":"claude-sonnet-5","messages":[{"role": "user","content":"\u00e9"}]"#;
    let gateway = Gateway::start(&mut site.home.serve(&site.api.url()));
    let cases = [("", r#","stream":true"#), (r#","stream":false"#, ""), (r#","max_tokens":0"#, "")];
    for (written, added) in cases {
        site.write("in.jsonl", format!(r#"{{"custom_id":"a","params":{params}{written}}}}}"#));
        site.write("out.jsonl", "");
        let process = site.start(&["-H", "anthropic-beta: one", "-H", "Anthropic-Version: 2026-10-21"]);
        let request =
            site.api.answer(&success().with_body("{\n \"z\": 1.50,\r\n \"content\": [\"\\n\"]\n}\n"));
        finish(process).assert_is(0, [1, 0, 0]);
        assert_eq!(request.text(), format!("{params}{written}{added}}}"));
        let headers = ["x-api-key", "anthropic-beta", "anthropic-version", "paceline-call"];
        assert_eq!(headers.map(|name| request.header(name)), [KEY, "one", "2026-10-21", ""]);
        let result =
            r#"{"custom_id":"a","result":{"type":"succeeded","message":{ "z": 1.50, "content": ["\n"]}}}"#;
        assert_eq!(site.read("out.jsonl"), format!("{result}\n"));
    }
    gateway.stop();
    let mut priorities = Vec::new();
    let journal = paceline_journal::Reader::open(site.home.state_file("journal.sqlite")).unwrap();
    journal.for_each(0, |record| priorities.push(record.attempt.priority.name())).unwrap();
    assert_eq!(priorities, ["background"; 3]);
}

#[test]
fn a_pool_that_is_held_holds_back_no_other() {
    let site = Site::new("[pools.\"claude-sonnet-5\"]\nrequests_per_minute = 1", 0);
    let mut other = body("Hi");
    other["model"] = json!("claude-haiku-4-5");
    site.write("in.jsonl", format!("{}{other}", lines(1_000)));
    let _process = site.start(&[]);
    assert!((0..2).any(|_| site.api.answer(&success()).text().contains("haiku")));
}

#[test]
fn it_does_not_start_with_no_key_or_no_pacing() {
    let site = Site::new("observe = true", 1);
    site.run(&[], &[]).assert_refused("only observes");
    site.run(&["--rpm", "50"], &[]).assert_refused("are for --dry-run");
    let mut command = site.command(&site.api.url(), &["in.jsonl", "-o", "out.jsonl"]);
    finish(Process::start(command.env("ANTHROPIC_API_KEY", " "))).assert_refused("set ANTHROPIC_API_KEY");
}

#[test]
fn a_token_and_custom_headers_are_taken_from_the_environment() {
    let site = Site::new("", 1);
    let mut command = site.command(&site.api.url(), &["in.jsonl", "-o", "out.jsonl"]);
    command.env_remove("ANTHROPIC_API_KEY").env("ANTHROPIC_AUTH_TOKEN", "token");
    let process = Process::start(
        command.env("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a\r\npaceline-priority: interactive\n"),
    );
    let request = site.api.answer(&success());
    assert_eq!(
        ["authorization", "x-api-key", "x-team"].map(|name| request.header(name)),
        ["Bearer token", "", "a"]
    );
    finish(process).assert_is(0, [1, 0, 0]);
}

#[test]
fn requests_may_be_in_the_apis_own_form_or_laid_out_over_many_lines() {
    let site = Site::new("", 0);
    let requests: Vec<Value> = lines(3).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let whole = json!({ "requests": requests });
    let one_after_another: String = requests.iter().map(|request| format!("{request:#}\r\n")).collect();
    for text in
        [whole.to_string(), format!("\n{whole:#}"), format!("{:#}", json!(requests)), one_after_another]
    {
        site.write("in.jsonl", text);
        site.write("out.jsonl", "");
        site.run(&[QUICK], &[]).assert_is(0, [3, 0, 0]);
        assert!(site.results().contains_key("id-3"));
    }
}

#[test]
fn a_dry_run_names_the_binding_budget_and_the_time() {
    let site = Site::new("", 0);
    let mut request = body("Hi");
    let shared = "All of these calls begin with the same words. ".repeat(500);
    request["system"] = json!([{ "type": "text", "text": shared, "cache_control": { "type": "ephemeral" } }]);
    site.write("in.jsonl", format!("{request}\n").repeat(100));
    let forecast = |flags: &[&str]| site.run(&[&["--dry-run"], flags].concat(), &[]).summary;

    let bare = forecast(&[]);
    let [all, counted] =
        ["input_tokens", "counted_input_tokens"].map(|name| bare["pools"][0][name].as_u64().unwrap());
    assert!(counted > all / 100 && counted < all / 50 && bare["most_seconds"].is_null(), "{bare}");
    let pool = &forecast(&["--rpm", "50", "--otpm", "640"])["pools"][0];
    assert_eq!(pool["least"], json!({ "binding": "requests", "seconds": 60.0 }));
    assert_eq!(pool["most"], json!({ "binding": "output_tokens", "seconds": 540.0 }));
    assert_eq!(forecast(&["--otpm", "640", "--reply-tokens", "32"])["least_seconds"], 240.0);
    assert_eq!(forecast(&["--rpm", "1000"])["most_seconds"], 0.0);
    assert_eq!(forecast(&["--tier", "start"])["pools"][0]["most"]["binding"], "requests");
    assert!(!site.home.path("out.jsonl").exists());
}

#[test]
fn a_dry_run_keeps_to_the_ceilings_in_the_settings() {
    for (settings, seconds) in [("requests_per_minute = 25", 180.0), ("share = 0.5", 60.0)] {
        let site = Site::new(&format!("[limits]\n{settings}"), 100);
        assert_eq!(site.run(&["--dry-run", "--rpm", "100"], &[]).summary["least_seconds"], seconds);
    }
}

#[test]
fn a_relative_state_folder_starts_from_the_settings_file() {
    let site = Site::new("", 1);
    fs::create_dir(site.home.path("team")).unwrap();
    site.write("team/paceline.toml", "state_dir = 'kept'");
    let mut command = site.home.command(&["batch", "in.jsonl", "-o", "out.jsonl", "--json"]);
    command.args(["--config", "team/paceline.toml", "--upstream", &site.api.url()]);
    let process = Process::start(command.env("ANTHROPIC_API_KEY", KEY));
    site.api.answer(&success());
    finish(process).assert_is(0, [1, 0, 0]);
    assert!(site.home.path("team/kept").exists() && !site.home.path("kept").exists());
}

#[test]
fn a_dry_run_names_the_lines_and_models_that_will_not_work() {
    let site = Site::new("", 0);
    let (quoted, long) = (lines(12).replace("64", "\"64\""), body(&"word ".repeat(5_000)));
    let misspelt = body("Hi").to_string().replace("sonnet", "sonet");
    site.write("in.jsonl", format!("\n{quoted}{long}\n{misspelt}"));
    let report = |flags: &[&str]| {
        let output = site.home.command(&["batch", "in.jsonl", "--dry-run"]).args(flags).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let limited = report(&["--itpm", "1000"]);
    assert_says(&limited, "Lines 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 2 more: max_tokens is missing");
    assert_says(&limited, "Line 14: the prompt seems to be over a minute's input limit");
    assert_says(&limited, "The batch needs 0.0 s");
    assert_says(
        &report(&["--tier", "start"]),
        "No limits are published for claude-sonet-5: check the spelling",
    );
}
