//! An upstream that fails is waited for, and a request that fails is not.

use std::net::TcpListener;

use super::*;

fn forbidden() -> Message {
    error(403, "permission_error", "No access")
}

/// With so few descriptors, 16 calls wait at a time.
fn site(requests: usize) -> Site {
    let mut site = Site::new("max_in_flight = 1\nmax_attempts = 1", requests);
    site.home.prelude = "ulimit -n 256";
    site
}

/// Until the run ends, the API answers by the number of the call and its body.
fn serve(site: &Site, flags: &[&str], reply: impl Fn(usize, &str) -> Message) -> Ran {
    let (process, address) = (site.start(flags), site.api.address);
    let run = thread::spawn(move || {
        let ran = finish(process);
        Peer::connect(address).send(&Message::request("GET", "/end"));
        ran
    });
    for number in 0.. {
        let mut call = site.api.accept();
        let request = call.read();
        if request.body.is_empty() {
            break;
        }
        call.send(&reply(number, request.text()));
    }
    run.join().unwrap()
}

#[test]
fn an_outage_fails_no_row_and_leaves_no_letter() {
    // Each outage outlasts the line of calls, and the first try after it.
    for (failure, tries) in [(overloaded(), 3), (forbidden(), 1)] {
        let site = site(30);
        let ran =
            serve(
                &site,
                &[],
                |call, _| if (2..2 + 18 * tries).contains(&call) { failure.clone() } else { success() },
            );
        ran.assert_is(0, [30, 0, 0]);
        assert_says(&ran.log, "pausing claude-sonnet-5");
        assert_eq!((site.results().len(), site.letters().len()), (30, 0));
    }
}

#[test]
fn an_outage_that_outlasts_the_bound_stops_the_run_and_fails_no_row() {
    // The rest of the file fits in the line, or does not.
    for (requests, failure) in [(15, forbidden()), (40, overloaded())] {
        let site = site(requests);
        let ran =
            serve(&site, &["--max-outage=1"], |call, _| if call < 2 { success() } else { failure.clone() });
        ran.assert_is(4, [2, 0, requests as u64 - 2]);
        assert_eq!(ran.summary["stopped"]["cause"], "outage");
        serve(&site, &[], |_, _| success()).assert_is(0, [requests as u64, 0, 0]);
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
    assert_says(&ran.log, "stopping: outage (Paceline: the upstream is unreachable");
}

#[test]
fn requests_that_always_fail_among_others_are_errors_even_before_the_first_success() {
    // Prompts 1 and 10 to 19.
    for (failure, letters) in [(overloaded(), 11), (forbidden(), 0)] {
        let site = site(60);
        let reply = |_, body: &str| if body.contains("Prompt 1") { failure.clone() } else { success() };
        for flags in [&[][..], &["--retry-failed"]] {
            serve(&site, flags, reply).assert_is(3, [49, 11, 0]);
            assert_eq!(site.letters().len(), letters);
        }
    }
}

#[test]
fn a_file_of_nothing_but_failing_requests_ends() {
    serve(&site(10), &[], |_, _| overloaded()).assert_is(3, [0, 10, 0]);
    serve(&site(20), &["--max-outage=0"], |_, _| overloaded()).assert_is(3, [0, 20, 0]);
    let refused = serve(&site(40), &[], |_, _| forbidden());
    refused.assert_is(4, [0, 0, 40]);
    assert_eq!(refused.summary["stopped"]["cause"], "bad_key");
}
