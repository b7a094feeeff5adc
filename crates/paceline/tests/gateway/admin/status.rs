use std::{
    fs,
    io::{BufRead, BufReader},
};

use super::*;

#[test]
fn it_shows_the_binding_budget_and_afterwards_the_last_known_state() {
    let rig = Rig::new("max_in_flight = 7\n");
    rig.exchange(&call_to(ODD_MODEL), &[served(1, 0)]);
    let _waiting = rig.gateway.send(&call_to(ODD_MODEL));
    let text = once_it_says("1 waiting", || output_of(&rig.home, "status"));
    for words in [&rig.api.url(), "\\u202emodel (org-", "may have 7", "left of 1 a minute  ← binds"] {
        assert_says(&text, words);
    }
    assert_says(&text, "the requests budget must refill");
    assert_is_fit_to_share(&text);
    let status = json_of(&rig.home, "status");
    assert_eq!(status["pools"][0]["wait"]["reason"], "refill");
    assert_eq!((&status["is_running"], &status["pools"][0]["binding"]), (&json!(true), &json!("requests")));

    let home = rig.stop();
    let text = output_of(&home, "status");
    assert_says(&text, "No gateway is running. This is the last known state");
    assert_says(&text, " 0% left of 1 a minute");
    assert_eq!(json_of(&home, "status")["is_running"], false);
}

#[test]
fn it_finds_a_gateway_that_exec_started() {
    let (home, api) = (Home::new(""), Api::start());
    assert_says(&output_of(&home, "status"), "No gateway is running. Start one");
    let mut exec =
        home.command(&["exec", "--upstream", &api.url(), "--state-dir", "state", "--", "sh", "-c"]);
    let mut gateway = Gateway::start(exec.arg("echo listening on $ANTHROPIC_BASE_URL >&2; exec cat"));
    gateway.exchange(&api, &call(), &[served(50, 49)]);
    assert_eq!(json_of(&home, "status")["pools"][0]["budgets"][0]["limit"], 50.0);
    assert_eq!(json_of(&home, "status --upstream http://127.0.0.1:9")["is_running"], false);
    assert!(gateway.process.finish().0.success());
    once_it_says("No gateway is running", || output_of(&home, "status"));
}

#[test]
fn watching_sees_a_gateway_come() {
    let (home, api) = (Home::new("observe = true\n"), Api::start());
    let mut watcher = Process::start(&mut home.command(&["status", "--watch", "--state-dir", "state"]));
    let mut lines =
        BufReader::new(watcher.child.stdout.take().unwrap()).lines().map(Result::unwrap).take(100);
    assert_says(&lines.next().unwrap(), "No gateway is running");
    let _gateway = Gateway::start(&mut home.serve(&api.url()));
    assert!(lines.any(|line| line.starts_with("Observing calls")));
}

#[test]
fn a_question_that_cannot_be_read_is_the_callers_error() {
    let rig = Rig::new("");
    rig.exchange(&call(), &[served(50, 49)]);
    rig.page_once_it_says("/api/diagnosis", "claude");
    assert_eq!(rig.ask(&get("/api/usage?q=nonsense")).status(), 400);
}

#[test]
fn a_damaged_journal_shows_wherever_operators_look() {
    let Rig { gateway, api, home } = Rig::new("");
    gateway.stop();
    fs::write(home.state_file("journal.sqlite"), "not a database ".repeat(1_000)).unwrap();
    assert_says(&output_of(&home, "status"), "is damaged");
    let (has_succeeded, _, complaints) = run(&home, "diagnose");
    assert!(!has_succeeded);
    assert_says(&complaints, "is damaged");

    let rig = Rig { gateway: Gateway::start(&mut home.serve(&api.url())), api, home };
    rig.exchange(&call(), &[served(50, 49)]);
    let metrics = rig.page_once_it_says("/metrics", "paceline_journal_unwritten_total 1\n");
    assert_says(&metrics, "paceline_journal_healthy 0");
    assert_says(rig.ask(&get("/api/diagnosis")).text(), "is damaged");
    let text = output_of(&rig.home, "status");
    assert_says(&text, "is damaged");
    assert_says(&text, "could not be written to the journal: 1");
}
