//! Observing changes nothing that a caller could see.

use super::*;

#[test]
fn refusals_pass_as_they_came_and_hold_nobody_up() {
    let ways: [(&str, &[&str], Option<&str>); 3] =
        [("", &["--observe"], None), ("", &[], Some("1")), ("observe = true\n", &[], None)];
    for (setting, flags, variable) in ways {
        let site = Site::new(&format!("{setting}max_in_flight = 1\n[limits]\nrequests_per_minute = 1"));
        let mut command = site.home.serve(&site.api.url());
        let gateway = Gateway::start(command.args(flags).envs(variable.map(|on| ("PACELINE_OBSERVE", on))));
        let throttle = error(429, "rate_limit_error", "This request would exceed 50 requests per minute.");
        let spend_cap =
            error(429, "rate_limit_error", "This would exceed your account's monthly spend limit.");
        let failed_stream = success().without("content-type").with("content-type", "text/event-stream");
        let replies = [
            throttle.with("retry-after", 100),
            spend_cap,
            overloaded(),
            failed_stream.with_body(OVERLOADED_EVENT),
            success(),
        ];
        for sent in &replies {
            let reply = gateway.exchange(&site.api, &call(), std::slice::from_ref(sent));
            assert_eq!((reply.status(), &reply.body), (sent.status(), &sent.body));
            for name in ["retry-after", "x-should-retry", "content-type"] {
                assert_eq!(reply.header(name), sent.header(name));
            }
        }
        assert_says(&gateway.stop(), "only observing");
        assert_eq!((site.records().len(), site.letters().len()), (replies.len(), 0));
    }
}

#[test]
fn the_flag_overrides_the_setting() {
    let site = Site::new("observe = true");
    let gateway = Gateway::start(site.home.serve(&site.api.url()).arg("--observe=false"));
    assert_eq!(gateway.exchange(&site.api, &call(), &[overloaded(), success()]).status(), 200);
}
