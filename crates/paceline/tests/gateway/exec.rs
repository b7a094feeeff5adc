//! `exec`. Its command only says where the gateway is and waits; the test makes the calls.

use std::{
    fs::{self, File},
    io::Write,
    net::TcpListener,
    os::unix::process::ExitStatusExt,
    process::Command,
    sync::{Arc, mpsc},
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
    // Children would inherit "ignored" from a test run in the background, but a handler becomes the default.
    for signal in [Signal::HUP, Signal::INT] {
        signal_hook::flag::register_conditional_default(signal.as_raw(), Arc::new(true.into())).unwrap();
    }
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
    for ending in [OVERLOADED_EVENT, DELTA] {
        let reply = Message::reply(200).with("content-type", "text/event-stream");
        command.exchange(&api, &call(), &[reply.with_body([START, ending].concat())]);
    }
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
    let mut joined = exec(&home, &other.url(), &["--upstream", &api.url()]);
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
fn an_http_proxy_is_kept_away_from_the_gateway() {
    let (home, api) = (Home::new(""), Api::start());
    let mut command = exec_script(&home, &api.url(), &[], "echo $NO_PROXY $no_proxy");
    let output = command.env("HTTP_PROXY", api.url()).env("NO_PROXY", "a.test").output().unwrap();
    assert_eq!(output.stdout, b"a.test,127.0.0.1 a.test,127.0.0.1\n");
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
