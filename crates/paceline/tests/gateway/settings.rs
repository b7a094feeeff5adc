//! Settings take effect, and bad ones end start-up with what to change.

use std::{fs, process::Command};

use crate::support::*;

#[track_caller]
fn assert_refuses_to_start(command: &mut Command, words: &str) -> String {
    let (status, log) = Process::start(command).finish();
    assert_eq!(status.code(), Some(1), "{log}");
    assert_says(&log, words);
    log
}

#[test]
fn a_taken_port_or_a_bad_address_names_its_flag() {
    let (home, api) = (Home::new(""), Api::start());
    let taken = api.address.to_string();
    for flag in ["--listen", "--admin"] {
        assert_refuses_to_start(
            home.serve(&api.url()).args([flag, &taken]),
            &format!("another port with {flag}"),
        );
        assert_refuses_to_start(
            home.serve(&api.url()).args([flag, "8429"]),
            &format!("{flag} must be an address"),
        );
    }
}

#[test]
fn a_bad_setting_is_named() {
    let api = Api::start();
    for (settings, words) in [
        ("max_atempts = 3", "unknown field `max_atempts`"),
        ("[limits]\nrpm = 3", "unknown field `rpm`"),
        ("[priorities.urgent]", "unknown variant `urgent`"),
        ("max_attempts = 0", "max_attempts = 0"),
        ("deadline_seconds = -1", "0 to 86400 seconds"),
        ("[limits]\nshare = 80", "share is 80"),
        ("[tenants.a]\nweight = 2", "needs key_env or workspaces"),
        (&format!("api_key = \"{KEY}\""), "unknown field `api_key`"),
        (&format!("[tenants.a]\nkey_env = \"{KEY}\""), "key_env"),
        (&format!("[tenants.a]\nkey_env = [\"{KEY}\"]"), "must name environment variables"),
    ] {
        let log = assert_refuses_to_start(&mut Home::new(settings).serve(&api.url()), words);
        assert!(!log.contains(KEY), "{log}");
    }
}

#[test]
fn a_gateway_will_not_be_its_own_upstream() {
    // Bound but not listening, which keeps the port from others and lets the gateway have it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).and_then(|()| socket.bind("127.0.0.1:0".parse().unwrap())).unwrap();
    let (home, address) = (Home::new(""), socket.local_addr().unwrap());
    for host in ["127.0.0.1", "localhost"] {
        let mut command = home.serve(&format!("http://{host}:{}", address.port()));
        assert_refuses_to_start(command.args(["--listen", &address.to_string()]), "is this gateway itself");
    }
}

#[test]
fn state_has_one_writer_for_each_upstream() {
    let (home, api, other) = (Home::new(""), Api::start(), Api::start());
    let _first = Gateway::start(&mut home.serve(&api.url()));
    assert_refuses_to_start(&mut home.serve(&api.url()), "another gateway for");
    assert_eq!(Gateway::start(&mut home.serve(&other.url())).health(), 200);
}

#[test]
fn a_file_saved_on_windows_is_read() {
    let text = "\u{feff}max_attempts = 1\r\n\r\n[limits]\r\nshare = 0.5";
    for file in [text.into(), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))] {
        let (home, api) = (Home::new(""), Api::start());
        fs::write(home.path("paceline.toml"), file).unwrap();
        let gateway = Gateway::start(&mut home.serve(&api.url()));
        assert_eq!(gateway.exchange(&api, &call(), &[overloaded()]).status(), 529);
    }
}

#[test]
fn a_ceiling_or_a_share_holds_calls_that_the_api_would_take() {
    let (control, api) = Gateway::with("deadline_seconds = 5");
    for remaining in [3, 2] {
        assert_eq!(control.exchange(&api, &call(), &[success_with_limit(4, remaining)]).status(), 200);
    }
    for settings in [
        "[limits]\nrequests_per_minute = 1",
        "[limits]\nshare = 0.25",
        "[pools.\"claude-sonnet-5\"]\nrequests_per_minute = 1",
    ] {
        let (gateway, api) = Gateway::with(&format!("deadline_seconds = 5\n{settings}"));
        assert_eq!(gateway.exchange(&api, &call(), &[success_with_limit(4, 3)]).status(), 200);
        let message =
            assert_own_error(&gateway.exchange(&api, &call(), &[]), 429, "rate_limit_error", "deadline");
        assert_says(&message, "waiting for the requests limit");
    }
}

#[test]
fn a_tenants_key_is_kept_to_its_highest_class() {
    let settings = "[priorities.background]\nmax_attempts = 1\n\
                    [tenants.batch]\nkey_env = [\"BATCH_KEY\"]\nhighest_priority = \"background\"";
    let (home, api) = (Home::new(settings), Api::start());
    let gateway = Gateway::start(home.serve(&api.url()).env("BATCH_KEY", KEY));
    let request = call().with("paceline-priority", "interactive");
    assert_eq!(gateway.exchange(&api, &request, &[overloaded()]).status(), 529);
    assert_eq!(
        gateway.exchange(&api, &request.with_key("another"), &[overloaded(), success()]).status(),
        200
    );
}
