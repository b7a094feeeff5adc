use base64::{Engine, prelude::BASE64_STANDARD};

use super::*;

const OVERVIEW: &str = "/api/overview?q=%7B%22last_ms%22:60000%7D";
const LETTERS: &str = "/api/letters?q=%7B%22before%22:9,%22limit%22:9%7D";
const PAGES: [&str; 6] = ["/", "/metrics", "/api/status", "/api/diagnosis", OVERVIEW, LETTERS];

#[test]
fn a_name_that_a_website_could_point_here_is_refused() {
    let rig = Rig::new("");
    for path in PAGES {
        let status_for = |host| rig.ask(&get(path).without("host").with("host", host)).status();
        assert_eq!(["localhost", "LOCALHOST:9", "127.0.0.1:8430", "[::1]:8430"].map(status_for), [200; 4]);
        assert_eq!(
            ["site.test:8430", "localhost.site.test", "127.0.0.1.site.test", ""].map(status_for),
            [403; 4]
        );
    }
}

#[test]
fn pages_of_other_origins_can_neither_read_nor_change_anything() {
    let rig = Rig::new("");
    for path in PAGES {
        let status_for = |origin| rig.ask(&get(path).with("origin", origin)).status();
        assert_eq!(status_for("http://localhost:8430"), 200);
        assert_eq!(["http://site.test", "http://localhost:3000", "null"].map(status_for), [403; 3]);
        let as_script = get(path).with("sec-fetch-site", "cross-site").with("sec-fetch-dest", "script");
        assert_eq!(rig.ask(&as_script).status(), 403);
        assert_eq!(rig.ask(&Message { line: format!("POST {path} HTTP/1.1"), ..get(path) }).status(), 405);
    }
    let page = rig.ask(&get("/"));
    assert_says(&page.header("content-security-policy"), "frame-ancestors 'none'");
    assert_says(page.text(), "default-src 'none'");
    assert_eq!(rig.ask(&get("/state/journal.sqlite")).status(), 404);
}

#[test]
fn off_loopback_all_but_the_health_check_needs_the_token() {
    let (home, api) = (Home::new(""), Api::start());
    let mut serve = home.serve(&api.url());
    serve.args(["--admin", "0.0.0.0:0"]);
    for _without_and_then_blank in 0..2 {
        let (status, log) = Process::start(&mut serve).finish();
        assert!(!status.success());
        assert_says(&log, "set PACELINE_ADMIN_TOKEN");
        serve.env("PACELINE_ADMIN_TOKEN", " ");
    }

    let rig = Rig { gateway: Gateway::start(serve.env("PACELINE_ADMIN_TOKEN", "open:sesame\n")), api, home };
    assert_eq!(rig.ask(&Message::request("GET", "/healthz")).status(), 200);
    let password = format!("Basic {}", BASE64_STANDARD.encode("anyone:open:sesame"));
    for path in PAGES {
        assert_says(&rig.ask(&get(path)).header("www-authenticate"), "Basic");
        let with = |login: &str| Message::request("GET", path).with("authorization", login);
        let status_for = |login| rig.ask(&with(login)).status();
        assert_eq!(["Bearer open:sesame", &password].map(status_for), [200; 2]);
        assert_eq!(["Bearer open", "Bearer ", "open:sesame", "Basic !"].map(status_for), [401; 4]);
        assert_eq!(rig.ask(&with(&password).with("origin", "http://site.test")).status(), 403);
    }
}

#[test]
fn no_page_has_a_kept_prompt_or_an_id() {
    let rig = Rig::new("max_attempts = 1\n[journal]\nkeep_bodies = true\n");
    rig.exchange(&call(), &[served(50, 49)]);
    rig.exchange(&call(), &[error(529, "overloaded_error", &format!("{ORGANIZATION} asked: {PROMPT}"))]);
    rig.page_once_it_says(OVERVIEW, r#""letters":[{"#);
    assert_says(&output_of(&rig.home, "dead-letters export"), PROMPT);
    PAGES.iter().for_each(|path| assert_is_fit_to_share(rig.ask(&get(path)).text()));
}
