//! However a run ends, the next one finishes it, and pays again only for what was in flight.

use rustix::process::Signal;

use super::*;

fn await_in_flight(site: &Site, calls: u32) {
    eventually(|| site.read("out.jsonl.paceline").contains(&format!("\"in_flight\":{calls}}}")));
}

#[test]
fn killed_at_twenty_random_moments_it_ends_with_one_result_for_each_id() {
    const REQUESTS: usize = 2_000;
    let site = Site::new("max_in_flight = 8", REQUESTS);
    let flags =
        "emulate --listen 127.0.0.1:0 --rpm 600000 --first-token-seconds 0.01 --tokens-per-second 100000";
    let mut emulator = Process::start(&mut site.home.command(&flags.split(' ').collect::<Vec<_>>()));
    let announcement = emulator.wait_for("http://");
    let address = announcement.split("http://").nth(1).unwrap().split([' ', ',', ';', '/']).next().unwrap();
    let start =
        || Process::start(&mut site.command(&format!("http://{address}"), &["in.jsonl", "-o", "out.jsonl"]));
    let written = || fs::read(site.home.path("out.jsonl")).unwrap_or_default();

    let (mut random, mut kept) = (fastrand::Rng::with_seed(6), Vec::new());
    for round in 0..20 {
        let (process, enough) = (start(), kept.len() + random.usize(1..30_000));
        // One kill in four comes as it starts.
        eventually(|| round % 4 == 0 || written().len() >= enough);
        thread::sleep(Duration::from_micros(random.u64(..if round % 4 == 0 { 200_000 } else { 2_000 })));
        drop(process);
        let now = written();
        assert!(now.starts_with(&kept), "a finished result was lost in round {round}");
        kept = now[..now.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)].to_vec();
    }
    let ran = finish(start());
    ran.assert_is(0, [REQUESTS as u64, 0, 0]);
    assert!(ran.summary["already_done"].as_u64() < Some(REQUESTS as u64), "the kills came too late");
    assert!(ran.summary["earlier_cost_usd"].as_f64() > Some(0.0));
    assert!(written().starts_with(&kept));
    let results = site.results();
    assert!(results.len() == REQUESTS && (1..=REQUESTS).all(|n| results.contains_key(&format!("id-{n}"))));

    let stats =
        Peer::connect(address.parse().unwrap()).send(&Message::request("GET", "/emulator/stats")).read();
    let paid = serde_json::from_slice::<Value>(&stats.body).unwrap()["accepted"].as_u64().unwrap() as usize;
    // Besides those at the API, a kill takes the replies that were on their way to the file.
    assert!((REQUESTS..REQUESTS + 20 * 40).contains(&paid), "{paid} calls were paid for");
}

#[test]
fn after_a_kill_it_says_how_many_calls_are_sent_again() {
    let site = Site::new("max_in_flight = 2", 5);
    let _gateway = Gateway::start(&mut site.home.serve(&site.api.url()));
    let process = site.start(&[]);
    let finished = site.api.answer(&success());
    let held = [site.api.hold(), site.api.hold()];
    eventually(|| site.read("out.jsonl").ends_with('\n'));
    await_in_flight(&site, 2);
    drop(process);
    // A call that leaves in the instant of the kill finds its connection closed.
    held.into_iter().for_each(|mut call| call.assert_closed());

    let process = site.start(&["-H", "run: second"]);
    let mut answered = 0;
    while answered < 4 {
        let mut call = site.api.accept();
        if std::io::BufRead::fill_buf(&mut call.0)
            .is_ok_and(|start| start.windows(11).any(|w| w == b"run: second"))
        {
            assert_ne!(call.read().body, finished.body);
            call.send(&success());
            answered += 1;
        }
    }
    let ran = finish(process);
    ran.assert_is(0, [5, 0, 0]);
    assert_says(&ran.log, "1 of 5 requests done; sending again 2 calls that had been in flight");
}

#[test]
fn ctrl_c_lets_calls_in_flight_finish_and_a_second_one_does_not() {
    let site = Site::new("max_in_flight = 1", 300);
    let mut process = site.start(&[]);
    let mut held = site.api.hold();
    process.signal(Signal::INT);
    process.wait_for("stopping: signal");
    site.await_empty_line();
    held.send(&success());
    finish(process).assert_is(4, [1, 0, 299]);
    site.api.assert_idle();

    let mut process = site.start(&[]);
    let _held = site.api.hold();
    await_in_flight(&site, 1);
    process.signal(Signal::INT);
    process.wait_for("stopping: signal");
    process.insist(Signal::INT);
    let ran = finish(process);
    ran.assert_is(4, [1, 0, 299]);
    assert_eq!([&ran.summary["sent_again"], &ran.summary["to_send_again"]], [0, 1]);
    assert!(site.letters().is_empty());
}

#[test]
fn a_hang_up_keeps_what_is_in_flight_and_under_nohup_stops_nothing() {
    let mut site = Site::new("max_in_flight = 1", 3);
    let mut process = site.start(&[]);
    let mut held = site.api.hold();
    process.signal(Signal::HUP);
    process.wait_for("stopping: signal");
    site.await_empty_line();
    held.send(&success());
    finish(process).assert_is(4, [1, 0, 2]);

    site.home.prelude = "trap '' HUP";
    let process = site.start(&[]);
    let mut held = site.api.hold();
    process.signal(Signal::HUP);
    held.send(&success());
    site.api.answer(&success());
    finish(process).assert_is(0, [3, 0, 0]);
}

#[test]
fn results_whose_marker_is_lost_are_resumed_on_the_users_word() {
    let site = Site::new("", 2);
    site.run(&[], &[success(), success()]).assert_is(0, [2, 0, 0]);
    let first = site.read("out.jsonl").lines().next().unwrap().to_owned();
    ["out.jsonl", "out.jsonl.paceline"]
        .iter()
        .for_each(|name| fs::remove_file(site.home.path(name)).unwrap());
    site.write("out.jsonl", first);
    site.run(&[], &[]).assert_refused("add --trust-output");
    site.run(&["--trust-output"], &[success()]).assert_is(0, [2, 0, 0]);

    fs::remove_file(site.home.path("out.jsonl.paceline")).unwrap();
    let has_attributes =
        rustix::fs::setxattr(site.home.path("in.jsonl"), "user.test", b"", rustix::fs::XattrFlags::empty())
            .is_ok();
    assert_eq!(site.run(&[], &[]).code, if has_attributes { 0 } else { 1 });
}

#[test]
fn a_whole_request_is_not_taken_for_a_torn_result() {
    let site = Site::new("", 1);
    let request = site.read("in.jsonl").trim_end().to_owned();
    site.write("out.jsonl", &request);
    site.run(&["--trust-output"], &[]).assert_refused("is not a result");
    assert_eq!(site.read("out.jsonl"), request);
}

#[test]
fn a_summary_cannot_be_sent_over_the_results() {
    let site = Site::new("", 1);
    let mut command = site.command(&site.api.url(), &["in.jsonl", "-o", "out.jsonl"]);
    let ran = command.stdout(fs::File::create(site.home.path("out.jsonl")).unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&ran.stderr).contains("would overwrite results"));
    site.api.assert_idle();
}

#[test]
fn a_last_line_that_is_torn_is_run_again_and_one_that_is_whole_is_not() {
    let site = Site::new("", 2);
    site.run(&[], &[success(), success()]).assert_is(0, [2, 0, 0]);
    let whole = site.read("out.jsonl");
    let first = &whole[..=whole.find('\n').unwrap()];
    let endings =
        [&whole[..first.len() + 3], &whole[..whole.len() - 2], &format!("{first}\0\0\0"), first.trim_end()];
    for left in endings {
        site.write("out.jsonl", left);
        site.run(&[], &[success()]).assert_is(0, [2, 0, 0]);
        assert_eq!(site.read("out.jsonl"), whole);
    }
}

#[test]
fn a_write_that_fails_stops_the_run_and_leaves_whole_lines() {
    let mut site = Site::new("[journal]\nenabled = false", 400);
    site.home.prelude = "ulimit -f 16";
    let ran = site.run(&[QUICK], &[]);
    let done = site.results().len() as u64;
    ran.assert_is(4, [done, 0, 400 - done]);
    assert_eq!(ran.summary["stopped"]["cause"], "cannot_write");
    site.home.prelude = ":";
    let resumed = site.run(&[QUICK], &[]);
    resumed.assert_is(0, [400, 0, 0]);
    assert!(done > 0 && resumed.summary["sent_again"].as_u64() > Some(0));
}

#[test]
fn a_run_of_format_1_is_resumed_and_a_newer_one_is_left_alone() {
    let site = Site::new("", 0);
    let marker = include_str!("format-1/out.jsonl.paceline");
    site.write("in.jsonl", include_str!("format-1/in.jsonl"));
    site.write("out.jsonl", include_str!("format-1/out.jsonl"));
    site.write("out.jsonl.paceline", marker.replace("format\":1", "format\":2"));
    site.run(&[], &[]).assert_refused("from a newer Paceline");
    site.write("out.jsonl.paceline", marker);
    let ran = site.run(&[], &[success()]);
    ran.assert_is(0, [2, 0, 0]);
    assert_eq!(ran.summary["sent_again"], 1);
}
