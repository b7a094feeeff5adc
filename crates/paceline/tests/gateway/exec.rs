//! `exec`. Its command only says where the gateway is and waits; the test makes the calls.

use std::{
    fs::{self, File},
    io::Write,
    net::TcpListener,
    os::unix::process::ExitStatusExt,
    process::Command,
    sync::mpsc,
    thread,
};

use rustix::process::Signal;

use crate::support::*;

const ANNOUNCE_AND_WAIT: &str = "echo listening on $ANTHROPIC_BASE_URL >&2; exec cat";

/// The upstream is always inherited, because the default is the real API.
fn exec_script(home: &Home, upstream: &str, flags: &[&str], script: &str) -> Command {
    let mut command = home.command(&["exec", "--state-dir", "state", "--config", "paceline.toml"]);
    command.args(flags).args(["--", "sh", "-c", script]).env("ANTHROPIC_BASE_URL", upstream);
    command
}

fn exec(home: &Home, upstream: &str, flags: &[&str]) -> Gateway {
    Gateway::start(&mut exec_script(home, upstream, flags, ANNOUNCE_AND_WAIT))
}

#[test]
fn the_commands_output_and_exit_code_are_its_own() {
    let (home, api) = (Home::new(""), Api::start());
    for (script, code) in [("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", 137)] {
        let output = exec_script(&home, &api.url(), &[], &format!("echo result; {script}")).output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(code), &b"result\n"[..]));
        assert_says(&String::from_utf8_lossy(&output.stderr), "paceline: 0 calls");
    }
    for (program, code) in [("./absent", 127), ("./paceline.toml", 126)] {
        let (status, log) =
            Process::start(&mut home.command(&["exec", "--upstream", &api.url(), "--", program])).finish();
        assert_eq!(status.code(), Some(code));
        assert_says(&log, "cannot run");
    }
}

#[test]
fn the_exit_code_survives_a_closed_standard_error() {
    let (home, api, (reader, writer)) = (Home::new(""), Api::start(), std::io::pipe().unwrap());
    drop(reader);
    assert_eq!(
        exec_script(&home, &api.url(), &[], "exit 3").stderr(writer).status().unwrap().code(),
        Some(3)
    );
}

#[test]
fn signals_reach_the_command_and_ctrl_c_ends_us_as_it_ended_the_command() {
    let (home, api) = (Home::new(""), Api::start());
    for (signal, ending) in
        [(Signal::TERM, (Some(143), None)), (Signal::HUP, (Some(129), None)), (Signal::INT, (None, Some(2)))]
    {
        let mut command = exec(&home, &api.url(), &[]);
        command.exchange(&api, &call(), &[success()]);
        command.process.signal(signal);
        command.process.wait_for("paceline: 1 call: 1 succeeded");
        let (status, _) = command.process.finish();
        assert_eq!((status.code(), status.signal()), ending);
    }
}

#[test]
fn under_nohup_the_command_ignores_a_hang_up() {
    let (mut home, api) = (Home::new(""), Api::start());
    home.prelude = "trap '' HUP";
    assert_eq!(
        exec_script(&home, &api.url(), &[], "kill -HUP $$; exit 3").output().unwrap().status.code(),
        Some(3)
    );
}

#[test]
fn the_summary_tells_how_each_call_ended() {
    let (home, api) = (Home::new(""), Api::start());
    let (mut command, mut other) = (exec(&home, &api.url(), &[]), exec(&home, &api.url(), &["--json"]));
    command.exchange(&api, &call(), &[overloaded(), success()]);
    command.exchange(&api, &call(), &[error(400, "invalid_request_error", "No.")]);
    let reply = Message::reply(200).with("content-type", "text/event-stream");
    command.exchange(&api, &call(), &[reply.with_body([START, OVERLOADED_EVENT].concat())]);
    let caller = command.send(&call());
    api.hold().send(&stream()).send_chunk(START);
    _ = std::io::read_to_string(caller.0);
    let (caller, _upstream) = (command.send(&call()), api.hold());
    caller.hang_up();
    other.exchange(&api, &call(), &[success()]);
    assert_says(
        &command.process.finish().1,
        "5 calls: 1 succeeded, 3 failed, 1 abandoned; 1 attempt refused or failed upstream.",
    );
    assert_says(&other.process.finish().1, r#"{"calls":1,"succeeded":1,"failed":0,"#);
}

#[test]
fn commands_started_at_once_share_one_budget() {
    let (home, api) = (Home::new(""), Api::start());
    let url = api.url();
    let commands = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| exec(&home, &url, &[]))).map(|thread| thread.join().unwrap())
    });
    commands[0].exchange(&api, &call(), &[success_with_limit(1, 0)]);
    for command in &commands {
        assert_eq!(command.exchange(&api, &call().with("paceline-deadline", 5), &[]).status(), 429);
    }
}

#[test]
fn the_gateway_outlives_its_starter_and_leaves_after_its_last_user() {
    let (home, api) = (Home::new(""), Api::start());
    let (mut starter, last) = (exec(&home, &api.url(), &[]), exec(&home, &api.url(), &[]));
    assert!(starter.process.finish().0.success());
    assert_eq!(last.exchange(&api, &call(), &[success_with_limit(50, 49)]).status(), 200);
    // Killed, so it says no goodbye.
    drop(last);
    let (lock, (sender, released)) = (File::open(home.state_file("lock")).unwrap(), mpsc::channel());
    thread::spawn(move || sender.send(lock.lock()));
    released.recv_timeout(PATIENCE).unwrap().unwrap();
    assert!(home.state_file("limits.json").exists() && !home.state_file("gateway.json").exists());
}

#[test]
fn the_last_command_ends_once_its_gateway_has_saved_the_state() {
    let (home, api) = (Home::new(""), Api::start());
    let mut command = exec(&home, &api.url(), &[]);
    command.exchange(&api, &call(), &[success_with_limit(50, 49)]);
    command.process.finish();
    assert!(home.state_file("limits.json").exists() && !home.state_file("gateway.json").exists());
}

#[test]
fn a_killed_gateway_is_replaced_and_whoever_has_its_port_is_not_believed() {
    let (home, api, stranger) = (Home::new(""), Api::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = stranger.local_addr().unwrap();
    drop(Gateway::start(&mut home.serve(&api.url())));
    let mut contact: serde_json::Value =
        serde_json::from_slice(&fs::read(home.state_file("gateway.json")).unwrap()).unwrap();
    contact["control"] = address.to_string().into();
    fs::write(home.state_file("gateway.json"), contact.to_string()).unwrap();
    let welcome = serde_json::json!({ "token": contact["visitor_token"], "upstream": api.url(), "addresses": [address] });
    thread::spawn(move || {
        stranger.incoming().flatten().for_each(|mut visitor| _ = writeln!(visitor, "{welcome}"))
    });
    assert_eq!(exec(&home, &api.url(), &[]).exchange(&api, &call(), &[success()]).status(), 200);
}

#[test]
fn a_running_gateway_is_joined_only_for_the_same_upstream() {
    let (home, api, other) = (Home::new(""), Api::start(), Api::start());
    let served = Gateway::start(&mut home.serve(&api.url()));
    let mut joined = exec(&home, &other.url(), &["--upstream", &format!("{}/v1", api.url())]);
    served.exchange(&api, &call(), &[success_with_limit(1, 0)]);
    assert_eq!(joined.exchange(&api, &call().with("paceline-deadline", 5), &[]).status(), 429);
    assert_says(&joined.process.finish().1, "joining a running gateway, whose own settings apply");
    assert_eq!(exec(&home, &other.url(), &[]).exchange(&other, &call(), &[success()]).status(), 200);
    assert_eq!(served.health(), 200);
}

#[test]
fn an_inherited_base_url_that_is_ours_is_seen_through() {
    let (home, api) = (Home::new(""), Api::start());
    let served = Gateway::start(&mut home.serve(&api.url()));
    let mut command = exec(&home, &format!("http://localhost:{}/", served.address.port()), &[]);
    command.exchange(&api, &call(), &[overloaded(), success()]);
    // A second gateway in front would never have seen the refusal.
    assert_says(&command.process.finish().1, "1 succeeded, 0 failed; 1 attempt refused");
}

#[test]
fn an_exec_within_an_exec_joins_the_same_gateway() {
    let (home, api) = (Home::new(""), Api::start());
    let script = format!("cd / && \"$PACELINE\" exec -- sh -c '{ANNOUNCE_AND_WAIT}'");
    let mut command = Gateway::start(&mut exec_script(&home, &api.url(), &[], &script));
    command.exchange(&api, &call(), &[overloaded(), success()]);
    command.process.child.stdin.take();
    assert_says(&command.process.wait_for("paceline: "), "1 succeeded, 0 failed; 1 attempt refused");
}

#[test]
fn no_proxy_and_no_inherited_url_leads_round_the_gateway() {
    let (home, api) = (Home::new(""), Api::start());
    let script = r#"echo $NO_PROXY $no_proxy; [ "$ANTHROPIC_API_URL $ANTHROPIC_API_BASE" = "$ANTHROPIC_BASE_URL $ANTHROPIC_BASE_URL" ]"#;
    for (variable, value, exempt) in [
        ("HTTPS_PROXY", api.url(), "127.0.0.1,localhost"),
        ("no_proxy", "a.test".into(), "a.test,127.0.0.1,localhost"),
        ("ANTHROPIC_API_BASE", format!("{}/v1/messages", api.url()), "127.0.0.1,localhost"),
    ] {
        let output = exec_script(&home, &api.url(), &[], script).env(variable, value).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{exempt} {exempt}\n"));
        assert!(output.status.success());
    }
    let mut command = exec_script(&home, &api.url(), &[], "true");
    let (_, log) = Process::start(command.env("ANTHROPIC_API_URL", "http://127.0.0.1:1")).finish();
    assert_says(&log, "name different hosts");
}

#[test]
fn a_call_is_paced_however_its_base_url_and_path_are_joined() {
    let (home, api) = (Home::new(""), Api::start());
    for base in ["", "/v1", "/v1/messages"] {
        let command = exec(&home, &format!("{}{base}", api.url()), &[]);
        for path in ["/messages", "//v1/messages", "/v1/v1/messages", "/v1/messages"] {
            let mut caller = command.send(&Message { line: format!("POST {path} HTTP/1.1"), ..call() });
            assert_eq!(api.answer(&success()).line, "POST /v1/messages HTTP/1.1");
            assert_eq!(caller.read().header("paceline-attempts"), "1");
        }
    }
}

#[test]
fn the_summary_counts_the_failed_attempts_of_a_call_whose_caller_left() {
    let (home, api) = (Home::new(""), Api::start());
    let mut command = exec(&home, &api.url(), &["--json"]);
    let caller = command.send(&call());
    api.answer(&error(529, "overloaded_error", "Overloaded"));
    let mut retry = api.hold();
    drop(caller);
    retry.assert_closed();
    assert_says(&command.process.finish().1, r#""refusals":1"#);
}

#[test]
fn the_summary_names_lost_calls_and_unpaced_requests() {
    let (home, api) = (Home::new(""), Api::start());
    let mut command = exec(&home, &api.url(), &["--deadline", "1"]);
    command.exchange(&api, &call(), &[success_with_limit(1, 0)]);
    assert_eq!(command.exchange(&api, &call(), &[]).status(), 429);
    command.exchange(
        &api,
        &Message { line: "POST /v1/chat/completions HTTP/1.1".into(), ..call() },
        &[success()],
    );
    assert_eq!(command.exchange(&api, &call().with("paceline-priority", "high"), &[]).status(), 400);
    let (_, log) = command.process.finish();
    for words in [
        "2 calls: 1 succeeded, 1 lost;",
        "raise the client's retries",
        "1 request to /v1/chat/completions",
        "refused 1 request: the paceline-priority header is invalid",
    ] {
        assert_says(&log, words);
    }
    let letters = home.command(&["dead-letters", "list", "--state-dir", "state"]).output().unwrap();
    assert_says(&String::from_utf8_lossy(&letters.stdout), "deadline");
}

#[test]
fn a_command_goes_on_through_the_death_and_the_restart_of_its_gateway() {
    let (home, api) = (Home::new(""), Api::start());
    let served = Gateway::start(&mut home.serve(&api.url()));
    let mut command = exec(&home, &api.url(), &[]);
    drop(served);
    assert_eq!(command.exchange(&api, &call(), &[success()]).status(), 200);

    // `serve` takes the place of the one that the command has started, which finishes what it has begun.
    let (mut running, mut upstream) = (command.send(&call()), api.hold());
    let served = Gateway::start(&mut home.serve(&api.url()));
    command.process.wait_for("the gateway was restarted");
    command.exchange(&api, &call(), &[success_with_limit(1, 0)]);
    assert_eq!(served.exchange(&api, &call().with("paceline-deadline", 5), &[]).status(), 429);
    upstream.send(&success());
    assert_eq!(running.read().status(), 200);
    assert_says(&command.process.finish().1, "3 calls: 3 succeeded, 0 failed");
}

#[test]
fn a_command_with_a_token_waits_for_a_gateway_that_holds_the_key() {
    let (home, api) = (Home::new(""), Api::start());
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, b"token"));
    fs::write(home.path("key"), KEY).unwrap();
    let settings = format!("api_key_file = 'key'\n[tenants.a]\ntoken_sha256 = ['{digest}']");
    fs::write(home.path("paceline.toml"), settings).unwrap();
    let served = Gateway::start(&mut home.serve(&api.url()));
    fs::rename(home.path("paceline.toml"), home.path("team.toml")).unwrap();
    fs::write(home.path("paceline.toml"), "").unwrap();
    let mut command = exec(&home, &api.url(), &[]);
    served.stop();
    let mut caller = command.send(&call().with_key("token"));
    command.process.wait_for("calls wait until it is back");
    fs::rename(home.path("team.toml"), home.path("paceline.toml")).unwrap();
    let _served = Gateway::start(&mut home.serve(&api.url()));
    assert_eq!(api.answer(&success()).header("x-api-key"), KEY);
    assert_eq!(caller.read().status(), 200);
}

#[test]
fn priority_and_tenant_reach_a_paceline_upstream_and_go_no_further() {
    let (team, home, api) = (Home::new(""), Home::new(""), Api::start());
    let served = Gateway::start(&mut team.serve(&api.url()));
    let command = exec(
        &home,
        &format!("http://{}", served.address),
        &["--priority", "background", "--tenant", "a (b), ç"],
    );
    let mut caller = command.send(&call());
    assert!(!api.answer(&success()).header("via").contains('('));
    caller.read();
    served.stop();
    let mut seen = Vec::new();
    let journal = paceline_journal::Reader::open(team.state_file("journal.sqlite")).unwrap();
    journal
        .for_each(0, |record| seen.push((record.attempt.priority.name(), record.details.tenant.clone())))
        .unwrap();
    assert_eq!(seen, [("background", Some("a (b), ç".into()))]);
}

#[test]
fn a_gateway_that_cannot_start_on_a_full_disk_says_why() {
    let (mut home, api) = (Home::new(""), Api::start());
    home.prelude = "ulimit -f 0";
    let (_, log) = Process::start(&mut exec_script(&home, &api.url(), &[], "true")).finish();
    assert_says(&log, "the gateway did not start: cannot write the state");
}

#[test]
fn a_host_that_finds_anothers_gateway_in_its_state_directory_starts_its_own() {
    let (home, api) = (Home::new(""), Api::start());
    let served = Gateway::start(&mut home.serve(&api.url()));
    fs::write(home.state_file("lock"), "another host").unwrap();
    served.exchange(&api, &call(), &[success_with_limit(1, 0)]);
    assert_eq!(exec(&home, &api.url(), &[]).exchange(&api, &call(), &[success()]).status(), 200);
    assert_eq!(fs::read_dir(home.path("state")).unwrap().count(), 2);
}

#[test]
fn priority_and_deadline_apply_to_calls_that_do_not_set_their_own() {
    let (home, api) = (Home::new("[priorities.background]\nmax_attempts = 1"), Api::start());
    for (flags, own) in [
        (["--priority", "background"], ("paceline-priority", "normal")),
        (["--deadline", "0.2"], ("paceline-deadline", "60")),
    ] {
        let (command, refusal) = (exec(&home, &api.url(), &flags), overloaded().with("retry-after-ms", 300));
        assert_eq!(command.exchange(&api, &call(), std::slice::from_ref(&refusal)).status(), 529);
        assert_eq!(command.exchange(&api, &call().with(own.0, own.1), &[refusal, success()]).status(), 200);
    }
}

#[test]
fn a_tenant_does_not_wait_behind_anothers_backlog() {
    let (home, api) = (Home::new("max_in_flight = 1"), Api::start());
    let [bulk, small] = ["bulk", "small"].map(|name| exec(&home, &api.url(), &["--tenant", name]));
    let _backlog = [(); 20].map(|()| bulk.send(&call()));
    api.answer(&success());
    let mut running = api.hold();
    let _newcomer = small.send(&call().with("x-name", "small"));
    small.exchange(&api, &call().with("paceline-deadline", 0.2), &[]);
    running.send(&success());
    assert!((0..9).any(|_| api.answer(&success()).header("x-name") == "small"));
}

#[test]
fn half_a_reply_that_was_ended_cleanly_is_no_success() {
    let (home, api) = (Home::new(""), Api::start());
    let mut command = exec(&home, &api.url(), &[]);
    let half = success().with_body(&success().body[..30]);
    assert_eq!(command.exchange(&api, &call(), std::slice::from_ref(&half)).body, half.body);
    assert_says(&command.process.finish().1, "1 call: 0 succeeded");
}
