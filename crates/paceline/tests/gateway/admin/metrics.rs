use super::*;

/// The sum of the series with this name that have these words in their labels.
#[track_caller]
fn total(metrics: &str, name: &str, labels: &str) -> f64 {
    let series = metrics.lines().filter_map(|line| line.strip_prefix(&format!("paceline_{name}")));
    let wanted = series.filter(|rest| rest.starts_with(['{', ' ']) && rest.contains(labels));
    let values = wanted.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name} with {labels:?} in:\n{metrics}"))
}

#[test]
fn counters_follow_the_attempts() {
    let rig = Rig::new("max_attempts = 3\n");
    let usage = json!({
        "input_tokens": 9, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 16,
    });
    let cached = served(6_000, 5_999).with_body(json!({ "type": "message", "usage": usage }).to_string());
    rig.exchange(&call(), &[error(429, "rate_limit_error", "Error"), overloaded(), cached]);
    rig.exchange(&call(), &[overloaded(), overloaded(), overloaded()]);
    let metrics = rig.page_once_it_says("/metrics", "paceline_dead_letters 1");
    for (name, labels, expected) in [
        ("calls_total", r#"pool="claude-sonnet-5""#, 2.0),
        ("retries_total", "", 4.0),
        ("refusals_total", r#"cause="unknown""#, 1.0),
        ("failures_total", r#"cause="overloaded""#, 4.0),
        ("tokens_total", r#"kind="input""#, 9.0),
        ("tokens_total", r#"kind="cache_write""#, 20.0),
        ("tokens_total", r#"kind="cache_read""#, 300.0),
        ("tokens_total", r#"kind="output""#, 16.0),
        ("queue_seconds_count", r#"priority="normal""#, 6.0),
        ("estimate_ratio_count", r#"kind="input""#, 1.0),
        ("journal_healthy", "", 1.0),
    ] {
        assert_eq!(total(&metrics, name, labels), expected, "{name} {labels}");
    }
}

#[test]
fn an_advisors_tokens_count_in_its_own_pool_and_are_no_call() {
    let rig = Rig::new("");
    let iterations = json!([
        { "type": "advisor_message", "model": "claude-opus-5", "input_tokens": 300, "output_tokens": 70 },
        { "type": "message", "input_tokens": 9, "output_tokens": 16 },
    ]);
    let usage = json!({ "input_tokens": 9, "output_tokens": 16, "iterations": iterations });
    let advised = served(6_000, 5_999).with_body(json!({ "type": "message", "usage": usage }).to_string());
    rig.exchange(&call(), &[advised]);
    let metrics = rig.page_once_it_says("/metrics", r#"kind="output"} 70"#);
    assert_eq!(total(&metrics, "tokens_total", "opus"), 370.0);
    assert_eq!(total(&metrics, "tokens_total", "sonnet"), 25.0);
    assert_eq!(total(&metrics, "calls_total", ""), 1.0);
    // At $5 and $25 a million tokens.
    assert!((total(&metrics, "cost_usd_total", "opus") - 0.00325).abs() < 1e-9, "{metrics}");
    assert!(total(&metrics, "cost_usd_total", "sonnet") < 0.001, "{metrics}");
}

#[test]
fn an_advisor_with_no_price_makes_the_cost_unknown() {
    let rig = Rig::new("");
    let iterations = json!([
        { "type": "message", "input_tokens": 9, "output_tokens": 16 },
        { "type": "advisor_message", "model": "claude-novel-9", "input_tokens": 300, "output_tokens": 70 },
    ]);
    let usage = json!({ "input_tokens": 9, "output_tokens": 16, "iterations": iterations });
    rig.exchange(&call(), &[success().with_body(json!({ "type": "message", "usage": usage }).to_string())]);
    let usage = || rig.home.command(&["usage", "--state-dir", "state", "--json"]).output().unwrap().stdout;
    eventually(|| String::from_utf8_lossy(&usage()).contains(r#""unpriced_calls":1"#));
}

fn cost_in(rig: &Rig, command: &str, settings: &str) -> Option<f64> {
    std::fs::write(rig.home.path("prices.toml"), settings).unwrap();
    let flags = [command, "--state-dir", "state", "--config", "prices.toml", "--json"];
    let report = String::from_utf8(rig.home.command(&flags).output().unwrap().stdout).unwrap();
    report.split(r#""cost_usd":"#).nth(1)?.split([',', '}']).next()?.parse().ok()
}

const NOVEL_PRICE: &str = "[prices.models.claude-novel-9]\ninput = 1\noutput = 1\nfast = 3";

fn call_novel_model_in_fast_mode(rig: &Rig) {
    let body = json!({ "model": "claude-novel-9", "speed": "fast", "messages": [] });
    let usage = json!({ "input_tokens": 1_000_000, "output_tokens": 0, "speed": "fast" });
    let reply = success().with_body(json!({ "type": "message", "usage": usage }).to_string());
    rig.exchange(&call().with_body(body.to_string()), &[reply]);
}

#[test]
fn a_price_that_is_added_later_allows_for_fast_mode() {
    let rig = Rig::new("");
    call_novel_model_in_fast_mode(&rig);
    eventually(|| cost_in(&rig, "usage", NOVEL_PRICE) == Some(3.0));
}

#[test]
fn a_recorded_cost_needs_no_price_today() {
    let rig = Rig::new(NOVEL_PRICE);
    call_novel_model_in_fast_mode(&rig);
    eventually(|| cost_in(&rig, "diagnose", "") == Some(3.0));
}

#[test]
fn a_model_that_ignores_fast_mode_is_paced_in_its_standard_pool_until_a_reply_is_fast() {
    let rig = Rig::new("");
    let fast =
        call().with_body(json!({ "model": "claude-opus-5", "speed": "fast", "messages": [] }).to_string());
    let usage = json!({ "input_tokens": 9, "output_tokens": 16, "speed": "standard" });
    let reply = served(6_000, 5_999).with_body(json!({ "type": "message", "usage": usage }).to_string());
    for shown in [r#"pool="claude-opus-5/fast""#, r#"pool="claude-opus-5""#] {
        rig.exchange(&fast, std::slice::from_ref(&reply));
        rig.page_once_it_says("/metrics", shown);
    }
    let truly_fast = reply.clone().with_body(reply.text().replace("standard", "fast"));
    for _ in 0..2 {
        rig.exchange(&fast, std::slice::from_ref(&truly_fast));
    }
    let calls = |metrics: &str| total(metrics, "calls_total", "opus-5/fast");
    assert_eq!(calls(&rig.page_once_it_says("/metrics", "opus-5/fast")), 2.0);
}

#[test]
fn gauges_show_the_budget_that_calls_wait_for() {
    let rig = Rig::new("");
    let _running = (rig.gateway.send(&call_to("claude-opus-5")), rig.api.hold());
    rig.exchange(&call(), &[served(1, 0)]);
    let _waiting = rig.gateway.send(&call());
    rig.page_once_it_says("/api/status", r#""waiting":1"#);
    let metrics = rig.page_once_it_says("/metrics", "paceline_binding{");
    assert_eq!(total(&metrics, "binding", r#"cause="requests""#), 1.0);
    assert_eq!(total(&metrics, "queue_depth", "sonnet"), 1.0);
    assert_eq!(total(&metrics, "in_flight", "opus"), 1.0);
    assert_eq!(total(&metrics, "rate_limit", r#"budget="requests",scope="organization""#), 1.0);
    assert!(total(&metrics, "headroom_ratio", r#"budget="requests""#) < 0.9);
}

#[test]
fn made_up_names_neither_multiply_the_series_nor_crowd_out_a_real_pool() {
    let rig = Rig::new("max_attempts = 1\n");
    let send_many = |kind: &str, reply: Message| {
        for index in 0..70 {
            let call = call_to(&format!("{kind}-{index}")).with("paceline-tenant", format!("tenant-{index}"));
            rig.exchange(&call, std::slice::from_ref(&reply));
        }
    };
    send_many("mistyped", error(404, "not_found_error", "No such model"));
    send_many("unproven", error(500, "api_error", "Oops"));
    rig.exchange(&call_to(ODD_MODEL), &[served(6_000, 5_999)]);
    send_many("served", served(6_000, 5_999));

    let metrics = rig.page_once_it_says("/metrics", "pool=\"odd\\\"\\\\\\\\u202emodel\"");
    assert_eq!(metrics.matches("\npaceline_calls_total{").count(), 64 + 1);
    assert!(total(&metrics, "calls_total", r#"pool="other""#) >= 140.0);
    assert!(!metrics.contains("mistyped") && !metrics.contains("tenant"));
}
