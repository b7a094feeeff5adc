//! An upstream that fails is waited for, and a request that fails is not.

use std::net::TcpListener;

use super::*;

fn forbidden() -> Message {
    error(403, "permission_error", "No access")
}

fn timed_out() -> Message {
    Message::reply(504).with_body("<html>")
}

fn site(requests: usize) -> Site {
    Site::new("max_in_flight = 1", requests)
}

/// Until the run ends, the API answers by the number of the call and its body. Also gives the bodies.
fn serve(site: &Site, flags: &[&str], reply: impl Fn(usize, &str) -> Message) -> (Ran, Vec<String>) {
    let (process, address) = (site.start(flags), site.api.address);
    let run = thread::spawn(move || {
        let ran = finish(process);
        Peer::connect(address).send(&Message::request("GET", "/end"));
        ran
    });
    let mut bodies = Vec::new();
    loop {
        let mut call = site.api.accept();
        let request = call.read();
        if request.body.is_empty() {
            return (run.join().unwrap(), bodies);
        }
        call.send(&reply(bodies.len(), request.text()));
        bodies.push(request.text().into());
    }
}

#[test]
fn an_outage_fails_no_row_and_leaves_no_letter_even_at_the_end_of_the_file() {
    for (failure, calls) in [(overloaded(), 10), (forbidden(), 6), (timed_out(), 6)] {
        let site = site(15);
        let (ran, _) =
            serve(
                &site,
                &[],
                |call, _| if (10..10 + calls).contains(&call) { failure.clone() } else { success() },
            );
        ran.assert_is(0, [15, 0, 0]);
        assert_eq!((site.results().len(), site.letters().len()), (15, 0));
    }
}

#[test]
fn paid_attempts_that_keep_failing_pause_the_run() {
    let site = site(300);
    let broken = stream().without("transfer-encoding").with_body([START, OVERLOADED_EVENT].concat());
    let (ran, bodies) = serve(&site, &["--max-outage=3"], |_, _| broken.clone());
    ran.assert_is(4, [0, 0, 300]);
    assert_says(&ran.log, "pausing claude-sonnet-5");
    assert!(bodies.len() < 20, "{} calls were paid for", bodies.len());
}

#[test]
fn an_outage_that_outlasts_the_bound_stops_the_run_and_fails_no_row() {
    for (requests, failure) in [(4, forbidden()), (3, overloaded()), (40, overloaded())] {
        let site = site(requests);
        let (ran, _) =
            serve(&site, &["--max-outage=1"], |call, _| if call < 2 { success() } else { failure.clone() });
        ran.assert_is(4, [2, 0, requests as u64 - 2]);
        assert_eq!(ran.summary["stopped"]["cause"], "outage");
        serve(&site, &[], |_, _| success()).0.assert_is(0, [requests as u64, 0, 0]);
        assert!(site.letters().is_empty());
    }
}

#[test]
fn an_unreachable_upstream_fails_not_even_the_last_row() {
    let site = site(1);
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let ran = finish(Process::start(
        &mut site.command(&closed, &["in.jsonl", "-o", "out.jsonl", "--max-outage=1"]),
    ));
    ran.assert_is(4, [0, 0, 1]);
    assert_says(&ran.log, "check --upstream");
}

#[test]
fn requests_that_always_fail_among_others_are_errors_after_three_tries() {
    let is_bad = |body: &str| ["\"Prompt 1\"", "\"Prompt 7\""].iter().any(|prompt| body.contains(prompt));
    for (failure, letters) in [(timed_out(), 2), (forbidden(), 0)] {
        let site = site(30);
        for flags in [&[][..], &["--retry-failed"]] {
            let (ran, bodies) =
                serve(&site, flags, |_, body| if is_bad(body) { failure.clone() } else { success() });
            ran.assert_is(3, [28, 2, 0]);
            assert_eq!(
                (bodies.iter().filter(|body| is_bad(body)).count(), site.letters().len()),
                (6, letters)
            );
        }
    }
}

#[test]
fn a_file_of_nothing_but_failing_requests_ends() {
    serve(&site(20), &["--max-outage=0"], |_, _| timed_out()).0.assert_is(3, [0, 20, 0]);
    let (refused, _) = serve(&site(40), &[], |_, _| forbidden());
    refused.assert_is(4, [0, 0, 40]);
    assert_eq!(refused.summary["stopped"]["cause"], "bad_key");
}

#[test]
fn a_gateway_upstream_is_told_to_answer_before_the_batch_would_hang_up() {
    let site = Site::new("", 1);
    let process = site.start(&[]);
    assert_says(&site.api.answer(&success()).header("via"), "deadline=270.000");
    finish(process).assert_is(0, [1, 0, 0]);
}
