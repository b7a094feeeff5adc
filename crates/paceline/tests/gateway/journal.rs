//! What the journal holds, and what it must not.

mod letters;
mod observe;
mod troubles;

use std::{fs, os::unix::fs::PermissionsExt};

use paceline_core::{Cause, Fate, Record};
use paceline_journal::Reader;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

struct Site {
    home: Home,
    api: Api,
}

impl Site {
    fn new(settings: &str) -> Self {
        Self { home: Home::new(settings), api: Api::start() }
    }

    fn serve(&self) -> Gateway {
        Gateway::start(&mut self.home.serve(&self.api.url()))
    }

    fn records(&self) -> Vec<Record> {
        let (reader, mut records) =
            (Reader::open(self.home.state_file("journal.sqlite")).unwrap(), Vec::new());
        reader.for_each(0, |record| records.push(record.clone())).unwrap();
        records
    }

    /// Whether it succeeded, its output and its log.
    fn dead_letters(&self, arguments: &[&str]) -> (bool, String, String) {
        let mut command = self.home.command(&["dead-letters"]);
        let output = command.args(arguments).args(["--state-dir", "state"]).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.success(), text(output.stdout), text(output.stderr))
    }

    fn letters(&self) -> Vec<Value> {
        serde_json::from_str(&self.dead_letters(&["list", "--json"]).1).unwrap()
    }

    fn state_holds(&self, text: &str) -> bool {
        let mut files = fs::read_dir(self.home.state_file("")).unwrap();
        files.any(|file| String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains(text))
    }
}

fn kill(mut gateway: Gateway) {
    gateway.process.signal(Signal::KILL);
    gateway.process.finish();
}

#[test]
fn each_attempt_is_a_row_that_can_be_read_while_the_gateway_runs() {
    let site = Site::new("[tenants.nightly]\nkey_env = ['NIGHTLY_KEY']");
    let gateway = Gateway::start(site.home.serve(&site.api.url()).env("NIGHTLY_KEY", KEY));
    let request = call().with("paceline-tenant", "acme").with("x-stainless-retry-count", 2);
    let reply =
        success_with_limit(1000, 999).with("request-id", "req_1").with("anthropic-organization-id", "org-1");
    gateway.exchange(&site.api, &request, &[overloaded(), reply]);
    eventually(|| site.records().len() == 2);

    let [first, second] = &site.records()[..] else { unreachable!() };
    assert_eq!((first.attempt.fate, first.details.status), (Fate::Failed(Cause::Overloaded), Some(529)));
    assert_eq!(first.details.message.as_deref(), Some("Overloaded"));
    assert_eq!((second.call, second.attempt.number, second.attempt.sdk_retries), (first.call, 2, 2));
    assert_eq!(second.details.tenant.as_deref(), Some("nightly/acme"));
    assert_eq!(second.details.request_id.as_deref(), Some("req_1"));
    assert_eq!(second.details.organization_id.as_deref(), Some("org-1"));
    let headers: serde_json::Value = second.details.limit_headers.as_ref().unwrap().parse().unwrap();
    assert_eq!(headers["requests-remaining"], "999");
    assert_eq!(second.attempt.tokens.unwrap().output, 16);
}

#[test]
fn the_state_is_private_and_holds_no_key_prompt_or_reply() {
    let site = Site::new("max_attempts = 1");
    let gateway = site.serve();
    let answer =
        r#"{"content":[{"type":"text","text":"The Oxus."}],"usage":{"input_tokens":9,"output_tokens":3}}"#;
    let quoting = error(400, "invalid_request_error", &format!("{PROMPT} is not for {KEY}"));
    for reply in [success().with_body(answer), quoting, overloaded()] {
        gateway.exchange(&site.api, &call(), &[reply]);
    }
    kill(gateway);
    assert!(site.state_holds("Overloaded"));
    for secret in [KEY, PROMPT, "Oxus"] {
        assert!(!site.state_holds(secret), "{secret}");
    }
    for name in ["journal.sqlite", "journal.sqlite-wal", "journal.sqlite-shm"] {
        assert_eq!(fs::metadata(site.home.state_file(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn usage_does_not_call_it_free_when_a_caller_left_before_the_reply() {
    let site = Site::new("");
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[success()]);
    let (caller, _running) = (gateway.send(&call()), site.api.hold());
    caller.hang_up();
    eventually(|| site.records().len() == 2);

    let output = site.home.command(&["usage", "--state-dir", "state"]).output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stdout), "over $");
    assert_says(&String::from_utf8_lossy(&output.stderr), "leave out 1 call that gave no usage");
}

#[test]
fn every_row_is_there_when_exec_returns() {
    let site = Site::new("");
    let script = "echo listening on $ANTHROPIC_BASE_URL >&2; exec cat";
    let flags = ["exec", "--state-dir", "state", "--upstream", &site.api.url(), "--", "sh", "-c", script];
    let mut gateway = Gateway::start(&mut site.home.command(&flags));
    (0..3).for_each(|_| _ = gateway.exchange(&site.api, &call(), &[success()]));
    gateway.process.finish();
    assert_eq!(site.records().len(), 3);
}

#[test]
fn a_successor_takes_the_ports_and_shares_the_journal_of_a_gateway_that_still_drains() {
    let site = Site::new("");
    let mut old = site.serve();
    let (mut caller, mut running) = (old.send(&call()), site.api.hold());
    old.process.signal(Signal::TERM);
    let mut successor = site.home.serve(&site.api.url());
    successor.env("PACELINE_LISTEN", old.address.to_string()).env("PACELINE_ADMIN", old.admin().to_string());
    let new = Gateway::start(&mut successor);
    new.exchange(&site.api, &call(), &[success()]);
    running.send(&success());
    assert_eq!(caller.read().status(), 200);
    old.process.finish();
    new.stop();
    let records = site.records();
    assert_eq!(records.len(), 2);
    assert_ne!(records[0].call, records[1].call);
}

#[test]
fn old_rows_and_letters_go() {
    let site = Site::new("max_attempts = 1\n[journal]\nmax_days = 1e-6\nmax_letter_days = 1e-6");
    let mut gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    gateway.process.wait_for("retention");
    eventually(|| site.records().is_empty() && site.letters().is_empty());
}

#[test]
fn turned_off_it_leaves_no_file() {
    let site = Site::new("max_attempts = 1\n[journal]\nenabled = false");
    let gateway = site.serve();
    assert_eq!(gateway.exchange(&site.api, &call(), &[overloaded()]).status(), 529);
    gateway.stop();
    assert!(!site.home.state_file("journal.sqlite").exists());
    assert_says(&site.dead_letters(&["list"]).2, "there is no journal");
}
