//! A gateway that holds the key: tokens, budgets, reloads, and what each team used.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const REAL_KEY: &str = "sk-ant-api03-Qw3rTy8uIoP5aSdF2gHjK9lZ";

struct Team {
    home: Home,
    api: Api,
    token: String,
    digest: String,
}

fn run(mut command: Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

impl Team {
    fn new(limits: &str) -> Self {
        let home = Home::new("");
        let made: Value = serde_json::from_str(&run(home.command(&["token", "--json"])).1).unwrap();
        let [token, digest] = ["token", "token_sha256"].map(|name| made[name].as_str().unwrap().to_owned());
        fs::write(home.path("key"), format!("\u{feff}{REAL_KEY}\r\n")).unwrap();
        let team = Self { home, api: Api::start(), token, digest };
        team.configure(&format!(
            "[tenants.search]\ntoken_sha256 = [{:?}]\n{limits}",
            team.digest.to_uppercase()
        ));
        team
    }

    fn configure(&self, tenants: &str) {
        fs::write(self.home.path("paceline.toml"), format!("api_key_file = 'key'\n{tenants}")).unwrap();
    }

    fn start(&self) -> Gateway {
        Gateway::start(&mut self.home.serve(&self.api.url()))
    }

    fn call(&self) -> Message {
        call().with_key(&self.token)
    }
}

#[test]
fn a_token_stands_for_the_key_and_opens_only_three_paths() {
    let team = Team::new("");
    let gateway = team.start();
    let bearer = call().without("x-api-key").with("authorization", format!("Bearer {}", team.token));
    let with_token = |method, path| Message::request(method, path).with_key(&team.token);
    for request in [
        team.call(),
        bearer,
        with_token("GET", "/v1/models?limit=1"),
        with_token("POST", "/v1/messages/count_tokens"),
    ] {
        let mut caller = gateway.send(&request);
        let seen = team.api.answer(&success());
        assert_eq!([seen.header("x-api-key"), seen.header("authorization")], [REAL_KEY, ""]);
        assert_eq!(caller.read().status(), 200);
    }
    for request in
        [call(), call().without("x-api-key"), call().with_key(REAL_KEY), call().with_key(&team.digest)]
    {
        assert_own_error(
            &gateway.exchange(&team.api, &request, &[]),
            401,
            "authentication_error",
            "unknown_token",
        );
    }
    for (method, path) in [
        ("GET", "/v1/files"),
        ("POST", "/v1/messages/batches"),
        ("GET", "/v1/models/../files"),
        ("POST", "/x/v1/messages"),
    ] {
        assert_own_error(
            &gateway.exchange(&team.api, &with_token(method, path), &[]),
            403,
            "permission_error",
            "closed_path",
        );
    }
    let unreadable = team.call().with("content-encoding", "br");
    assert_own_error(
        &gateway.exchange(&team.api, &unreadable, &[]),
        400,
        "invalid_request_error",
        "unreadable_call",
    );
}

#[test]
fn an_error_that_quotes_the_key_is_passed_on_without_it_and_any_other_is_unchanged() {
    let team = Team::new("");
    let gateway = team.start();
    let quoting =
        error(400, "invalid_request_error", &format!("bad key {REAL_KEY}")).with("x-debug", REAL_KEY);
    let packed = quoting.clone().with("content-encoding", "gzip").with_body(gzip(&quoting.body));
    for reply in [quoting, packed] {
        let reply = gateway.exchange(&team.api, &team.call(), &[reply]);
        assert_says(reply.text(), "bad key [hidden]");
        assert_eq!([reply.header("x-debug"), reply.header("content-encoding")], ["", ""]);
    }
    let plain = Message::reply(400).with_body(r#"{"type": "error",  "error": {"message": "No."}}"#);
    assert_eq!(gateway.exchange(&team.api, &team.call(), std::slice::from_ref(&plain)).body, plain.body);
}

#[test]
fn an_error_in_the_middle_of_a_stream_is_passed_on_without_the_key() {
    let team = Team::new("");
    let gateway = team.start();
    let mut caller = gateway.send(&team.call().with("accept-encoding", "gzip"));
    let mut api = team.api.accept();
    assert_eq!(api.read().header("accept-encoding"), "identity");
    api.send(&stream()).send_chunk(START);
    caller.read_head();
    caller.assert_receives(START);
    let event = format!("event: error\ndata: {}\n\n", error(401, "authentication_error", REAL_KEY).text());
    let (first, second) = event.split_at(event.find(REAL_KEY).unwrap() + 20);
    api.send_chunk(first).send_chunk(second);
    caller.assert_receives(event.replace(REAL_KEY, &"*".repeat(REAL_KEY.len())));
}

#[test]
fn a_stream_that_opens_with_an_error_and_breaks_does_not_look_like_a_success() {
    let team = Team::new("");
    let gateway = team.start();
    let mut caller = gateway.send(&team.call().with("x-claude-code-session-id", "1"));
    team.api.hold().send(&stream()).send_chunk(OVERLOADED_EVENT);
    assert_own_error(&caller.read(), 502, "api_error", "unreadable_error");
}

#[test]
fn a_key_is_still_hidden_once_it_has_been_replaced() {
    let team = Team::new("");
    let mut gateway = team.start();
    let (mut caller, mut upstream) = (gateway.send(&team.call()), team.api.hold());
    fs::write(team.home.path("key"), "sk-ant-the-next-key").unwrap();
    gateway.process.signal(Signal::HUP);
    gateway.process.wait_for("reloaded the settings");
    upstream.send(&error(400, "invalid_request_error", &format!("bad key {REAL_KEY}")));
    assert_says(caller.read().text(), "bad key [hidden]");
}

#[test]
fn a_call_keeps_its_own_key_when_a_reload_gives_the_gateway_one() {
    let team = Team::new("");
    fs::write(team.home.path("paceline.toml"), "").unwrap();
    let mut gateway = team.start();
    let (_caller, mut upstream) = (gateway.send(&call()), team.api.hold());
    team.configure(&format!("[tenants.search]\ntoken_sha256 = [{:?}]", team.digest));
    gateway.process.signal(Signal::HUP);
    gateway.process.wait_for("reloaded the settings");
    upstream.send(&overloaded().with("connection", "close"));
    assert_eq!(team.api.answer(&success()).header("x-api-key"), KEY);
}

#[test]
fn a_model_with_no_price_counts_at_the_highest_and_a_spent_budget_outlives_the_journal() {
    let team = Team::new("monthly_budget_usd = 0.0005\n[journal]\nenabled = false");
    let gateway = team.start();
    // Its 16 tokens of output cost under half the budget at Sonnet's price.
    let unknown = team.call().with_body(call().text().replace("claude-sonnet-5", "claude-novel-9"));
    assert_eq!(gateway.exchange(&team.api, &unknown, &[success()]).status(), 200);
    gateway.stop();
    let refusal = team.start().exchange(&team.api, &team.call(), &[]);
    let message = assert_own_error(&refusal, 429, "rate_limit_error", "spend_cap");
    assert_says(
        &message,
        r#"tenant "search" has reached its spend limit: its monthly_budget_usd of $0.0005"#,
    );
    assert_says(&message, "-01 00:00 UTC");
    assert_eq!([refusal.header("x-should-retry"), refusal.header("retry-after")], ["false", ""]);
}

#[test]
fn a_bad_reload_changes_nothing_and_a_good_one_revokes_at_once_but_drops_no_call() {
    let team = Team::new("max_in_flight = 1");
    let mut gateway = team.start();
    let mut running = gateway.send(&team.call());
    let mut upstream = team.api.hold();
    for broken in ["api_key_file = 'key'\n[tenants", ""] {
        fs::write(team.home.path("paceline.toml"), broken).unwrap();
        gateway.process.signal(Signal::HUP);
        gateway.process.wait_for("the old settings stay");
    }
    assert_says(&run(team.home.command(&["status", "--state-dir", "state"])).1, "The last reload failed");
    let mut waiting = gateway.send(&team.call());
    gateway.process.wait_for("tenant's ceiling");
    fs::write(team.home.path("key"), "sk-ant-the-next-key").unwrap();
    for ceiling in ["max_in_flight = 1", ""] {
        team.configure(&format!("[tenants.search]\ntoken_sha256 = []\n{ceiling}"));
        gateway.process.signal(Signal::HUP);
        gateway.process.wait_for("reloaded the settings: 1 tenant, 0 tokens");
    }
    assert_eq!(team.api.answer(&success()).header("x-api-key"), "sk-ant-the-next-key");
    upstream.send(&success());
    assert_eq!([running.read().status(), waiting.read().status()], [200, 200]);
    assert_eq!(gateway.exchange(&team.api, &team.call(), &[]).status(), 401);
}

#[test]
fn status_names_a_change_that_needs_a_restart() {
    let team = Team::new("");
    let mut gateway = team.start();
    team.configure(&format!("[journal]\nmax_days = 3\n[tenants.search]\ntoken_sha256 = [{:?}]", team.digest));
    gateway.process.signal(Signal::HUP);
    gateway.process.wait_for("reloaded the settings");
    assert_says(&run(team.home.command(&["status", "--state-dir", "state"])).1, "needs a restart");
}

#[test]
fn a_token_is_not_sent_round_the_gateway_to_message_batches() {
    let team = Team::new("");
    let _gateway = team.start();
    fs::write(team.home.path("requests.jsonl"), call().body).unwrap();
    let mut batch =
        team.home.command(&["batch", "requests.jsonl", "-o", "results.jsonl", "--via", "batches"]);
    batch.args(["--upstream", &team.api.url(), "--state-dir", "state"]).env("ANTHROPIC_API_KEY", &team.token);
    let (has_succeeded, words) = run(batch);
    assert!(!has_succeeded);
    assert_says(&words, "its tokens do not open Message Batches");
}

#[test]
fn bad_settings_are_refused_by_name_and_quote_no_secret() {
    let team = Team::new("");
    let check = |flags: &[&str]| {
        let mut command = team.home.serve(&team.api.url());
        command.arg("--check").args(flags);
        run(command)
    };
    assert_eq!(check(&[]), (true, "The settings are sound: 1 tenant, 1 token, no TLS.\n".into()));
    let mut from_elsewhere =
        team.home.command(&["serve", "--check", "--upstream", &team.api.url(), "--config"]);
    from_elsewhere.arg(team.home.path("paceline.toml")).current_dir("/");
    assert_eq!(run(from_elsewhere), check(&[]));
    assert_says(&check(&["--listen", "127.0.0.1:9", "--admin", "127.0.0.1:9"]).1, "are both");
    let tenant = |name, token: &str| format!("[tenants.{name}]\ntoken_sha256 = [{token:?}]\n");
    let held = |rest: String| format!("api_key_file = 'key'\n{rest}");
    fs::write(team.home.path("token"), &team.token).unwrap();
    for (settings, words) in [
        (format!("api_key_env = {REAL_KEY:?}"), "api_key_env must name an environment variable that is set"),
        (format!("api_key = {REAL_KEY:?}"), "unknown field `api_key`"),
        (format!("admin_token = {:?}", team.digest), "line 1: unknown field `admin_token`"),
        ("[tenants.a]\napi_key_file = 'key'".into(), "must come before the first [table]"),
        ("api_key_file = 'absent'".into(), "cannot read api_key_file"),
        (
            format!("api_key_file = 'token'\n{}", tenant("a", &team.digest)),
            "one of this gateway's own tokens",
        ),
        (tenant("a", &team.digest), "set api_key_env or api_key_file"),
        (held(tenant("a", &team.token)), r#"entry 1 of token_sha256 of tenant "a" is not 64 hex digits"#),
        (
            held(tenant("a", &team.digest) + &tenant("b", &team.digest)),
            r#"tenants "a" and "b" list the same token"#,
        ),
        (
            held(tenant("a", &team.digest) + "daily_budget_usd = -1"),
            r#"daily_budget_usd of tenant "a" must be 0 or more"#,
        ),
    ] {
        fs::write(team.home.path("paceline.toml"), settings).unwrap();
        let (is_sound, said) = check(&[]);
        assert_says(&said, words);
        assert!(!is_sound && !said.contains(REAL_KEY) && !said.contains(&team.token), "{said}");
    }
    team.configure("");
    let [one, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    fs::write(team.home.path("cert.pem"), one.cert.pem()).unwrap();
    fs::write(team.home.path("key.pem"), other.signing_key.serialize_pem()).unwrap();
    assert_says(
        &check(&["--tls-cert", "cert.pem", "--tls-key", "key.pem"]).1,
        "cert.pem does not match the key in --tls-key key.pem",
    );
}

#[test]
fn a_stranger_can_claim_neither_a_tenants_name_nor_a_priority_and_names_stay_text_in_csv() {
    let (home, api) =
        (Home::new("highest_priority = 'normal'\n[tenants.search]\nworkspaces = ['wrkspc_1']"), Api::start());
    let gateway = Gateway::start(&mut home.serve(&api.url()));
    for name in ["Search", "=cmd|' /C calc'!A0"] {
        gateway.exchange(
            &api,
            &call().with("paceline-tenant", name).with("paceline-priority", "interactive"),
            &[success()],
        );
    }
    gateway.stop();
    let (_, csv) = run(home.command(&["usage", "--state-dir", "state", "--by", "tenant,priority", "--csv"]));
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(lines.len(), 3, "{csv}");
    assert_says(lines[0], r#""tenant","priority","calls","input_tokens""#);
    assert!(lines[1].starts_with(r#""'=cmd|' /C calc'!A0","normal",1,9,0,0,16,"#), "{csv}");
    assert!(lines[2].starts_with("\"key-") && lines[2].contains(r#"/Search","normal",1,"#), "{csv}");
}

#[test]
fn usage_does_not_count_a_journal_and_its_copy() {
    let (homes, api) = ([Home::new(""), Home::new("")], Api::start());
    let [one, other] = homes.each_ref().map(|home| {
        let gateway = Gateway::start(&mut home.serve(&api.url()));
        gateway.exchange(&api, &call(), &[success()]);
        gateway.stop();
        home.path("state").to_str().unwrap().to_owned()
    });
    assert_says(&run(homes[0].command(&["usage", &one, &other, "--json"])).1, r#""calls":2"#);
    assert!(Command::new("cp").arg("-r").arg(&one).arg(homes[0].path("copy")).status().unwrap().success());
    let (has_succeeded, words) = run(homes[0].command(&["usage", &one, &other, "copy"]));
    assert!(!has_succeeded);
    assert_says(&words, "one is a copy");
}

#[test]
fn commands_ask_a_gateway_on_another_host_and_tell_a_wrong_token_from_silence() {
    let team = Team::new("");
    let gateway = Gateway::start(team.home.serve(&team.api.url()).args(["--admin-token", "sesame"]));
    let mut caller = gateway.send(&team.call());
    drop(team.api.hold());
    assert_eq!(caller.read().status(), 502);
    let (elsewhere, url) = (Home::new(""), format!("http://{}", gateway.admin()));
    let ask = |command: &[&str], token| {
        run(elsewhere.command(&[command, &["--admin", &url, "--admin-token", token]].concat()))
    };
    for (command, words) in [
        (&["usage"][..], "search"),
        (&["status"], "search: 0 in flight"),
        (&["diagnose", "--tenant", "search"], "broken connections"),
        (&["dead-letters", "list"], "interrupted"),
        (&["dead-letters", "show", "1"], "it may have run"),
    ] {
        assert_says(&ask(command, "sesame").1, words);
        assert_says(&ask(command, "wrong").1, "does not take this admin token");
    }
    let twice = ["usage", "--admin", &url.replace("127.0.0.1", "localhost")];
    let twice = elsewhere.command(&[&twice[..], &["--admin", &url, "--admin-token", "sesame"]].concat());
    assert_says(&run(twice).1, "counted twice");
    assert_eq!(
        run(team.home.command(&["usage", "state", "./state"])),
        run(team.home.command(&["usage", "state"]))
    );
    assert!(!run(elsewhere.command(&["usage", "--json"])).0);
    assert_says(&ask(&["dead-letters", "purge"], "sesame").1, "on the gateway's own host");
    gateway.stop();
    assert_says(&ask(&["status"], "sesame").1, "does not answer");
}

#[test]
fn a_second_host_on_the_same_state_does_not_start_the_budgets_afresh() {
    let team = Team::new("daily_budget_usd = 1");
    let _first = team.start();
    fs::write(team.home.state_file("lock"), "another-host").unwrap();
    let (has_started, words) = run(team.home.serve(&team.api.url()));
    assert!(!has_started);
    assert_says(&words, "another gateway for");
}

#[test]
fn an_allowed_page_passes_its_preflight_and_can_read_the_gateways_errors() {
    let team = Team::new("");
    team.configure(&format!(
        "allowed_origins = ['https://ours.test']\n[tenants.a]\ntoken_sha256 = ['{}']",
        team.digest
    ));
    let gateway = team.start();
    let preflight =
        Message::request("OPTIONS", "/v1/messages").with("access-control-request-headers", "x-api-key");
    for (request, origin, status, allowed) in [
        (&preflight, "https://ours.test", 200, "https://ours.test"),
        (&preflight, "https://other.test", 403, ""),
        (&call(), "https://ours.test", 401, "https://ours.test"),
    ] {
        let reply = gateway.exchange(&team.api, &request.clone().with("origin", origin), &[]);
        assert_eq!((reply.status(), &*reply.header("access-control-allow-origin")), (status, allowed));
    }
}
