//! Bad Redis settings, and `exec`.

use sysinfo::{Pid, System};

use super::*;

const ANNOUNCE_AND_WAIT: &str = "env >&2; echo listening on $ANTHROPIC_BASE_URL >&2; exec cat";

fn exec(home: &Home, api: &Api, flags: &[&str], script: &str) -> Command {
    let mut command = home.command(&["exec", "--upstream", &api.url(), "--state-dir", "state"]);
    command.args(["--config", "paceline.toml"]).args(flags).args(["--", "sh", "-c", script]);
    command
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &str) {
    let (status, log) = Process::start(command).finish();
    assert_eq!(status.code(), Some(1), "{log}");
    assert_says(&log, words);
    assert_discreet(&log);
}

#[track_caller]
fn assert_ends_start_up(settings: &str, url: &str, words: &str) {
    let (home, api) = (Home::new(settings), Api::start());
    assert_fails(&mut serve(&home, &api, url), words);
    assert_fails(&mut exec(&home, &api, &["--redis", url], "true"), words);
}

#[test]
fn a_malformed_url_prefix_or_name_ends_start_up() {
    for url in [format!("http://:{PASSWORD}@127.0.0.1"), format!("redis://:{PASSWORD}@127.0.0.1:port")] {
        assert_ends_start_up("", &url, "Redis URL is malformed");
    }
    let redis = Server::start();
    assert_ends_start_up("redis.prefix = 'two words'", &redis.url(), "prefix is malformed");
    assert_ends_start_up(
        &format!("redis.node_name = '{}'", "n".repeat(129)),
        &redis.url(),
        "name is too long",
    );
}

#[test]
fn a_wrong_password_ends_start_up() {
    let redis = Server::with_password("another");
    assert_ends_start_up("", &format!("redis://:{PASSWORD}@{}", redis.address()), "password");
}

#[test]
fn a_newer_layout_ends_start_up_and_is_left_untouched() {
    let redis = Server::start();
    redis.run(&["HSET", "{paceline}:meta", "layout", "99"]);
    let before = everything_in(&redis);
    assert_ends_start_up("", &redis.url(), "layout 99, from a newer Paceline");
    assert_eq!(everything_in(&redis), before);
}

#[test]
fn another_secret_ends_start_up_but_another_prefix_is_another_fleet() {
    let (api, redis) = (Api::start(), Server::start());
    let settings = format!("redis.secret = {SECRET:?}");
    let first = Node::with(&settings, &api, &redis, "first");
    assert_ends_start_up("", &redis.url(), "secret differs");
    let apart = Node::with("redis.prefix = 'apart'", &api, &redis, "apart");
    let home = Home::new(&format!("redis.url = {:?}", redis.url()));
    let _second = Gateway::start(home.serve(&api.url()).env("PACELINE_REDIS_SECRET", SECRET));
    first.wait_for_nodes(2);
    apart.wait_for_nodes(1);
}

#[test]
fn neither_help_nor_a_mistake_in_the_file_shows_the_password() {
    let (api, url) = (Api::start(), format!("redis://:{PASSWORD}@127.0.0.1:1"));
    for (settings, words) in [
        (format!("redis = '{url}'"), "line 3: redis should be a [redis] table"),
        (format!("redis_url = '{url}'"), "unknown field `redis_url`"),
        (format!("[redis]\nurl = '{url}"), "line 4"),
        (format!("[redis]\nsecert = '{SECRET}'"), "unknown field `secert`"),
        (format!("[redis]\nsecret = {SECRET}"), "line 4"),
    ] {
        assert_fails(&mut Home::new(&settings).serve(&api.url()), words);
    }
    let home = Home::new("");
    for command in ["serve", "exec"] {
        let help = home.command(&[command, "--help"]).env("PACELINE_REDIS", &url).output().unwrap().stdout;
        assert_says(str::from_utf8(&help).unwrap(), "PACELINE_REDIS");
        assert_discreet(str::from_utf8(&help).unwrap());
    }
}

#[test]
fn exec_joins_a_fleet_and_gives_the_password_to_its_gateway_alone() {
    let (home, api, redis) = (Home::new(""), Api::start(), Server::with_password(PASSWORD));
    let flags = ["--redis", &redis.url(), "--node-name", "batch"];
    let mut command = Gateway::start(&mut exec(&home, &api, &flags, ANNOUNCE_AND_WAIT));
    let other = Node::start(&api, &redis, "other");
    other.wait_for_nodes(2);
    assert_eq!(other.status()["fleet"]["nodes"][1]["name"], "batch");

    let parent = Some(Pid::from_u32(command.process.child.id()));
    let system = System::new_all().unwrap();
    let processes = system.processes().values().filter(|process| process.thread_kind().is_none());
    let children = processes.filter(|process| process.parent() == parent);
    let arguments: String =
        children.flat_map(|child| child.cmd()).map(|word| word.to_string_lossy()).collect();
    assert_says(&arguments, "background");
    let (_, log) = command.process.finish();
    assert_says(&log, "PACELINE_STATE_DIR=");
    assert_discreet(&(arguments + &log + &state_text(&home)));
    other.wait_for_nodes(1);
}

#[test]
fn exec_refuses_a_running_gateway_of_another_fleet_or_of_none() {
    let (home, api, redis) = (Home::new(""), Api::start(), Server::with_password(PASSWORD));
    let flags = ["--redis", &redis.url()];
    let alone = Gateway::start(&mut home.serve(&api.url()));
    assert_fails(&mut exec(&home, &api, &flags, "true"), "does not use Redis");
    alone.stop();

    let _node = Gateway::start(&mut serve(&home, &api, &redis.url()));
    for variable in ["PACELINE_REDIS_PREFIX", "PACELINE_REDIS_SECRET"] {
        assert_fails(exec(&home, &api, &flags, "true").env(variable, "other"), "not the one asked for");
    }
    assert!(Process::start(&mut exec(&home, &api, &flags, "true")).finish().0.success());
    let (status, log) = Process::start(&mut exec(&home, &api, &[], "true")).finish();
    assert!(status.success());
    assert_says(&log, "shares its quota through redis://127.0.0.1");
}

#[test]
fn exec_says_when_it_starts_degraded() {
    let (home, api, redis) = (Home::new(""), Api::start(), Server::start());
    redis.freeze();
    let (status, log) = Process::start(&mut exec(&home, &api, &["--redis", &redis.url()], "true")).finish();
    assert!(status.success());
    assert_says(&log, "paceline: degraded");
}
