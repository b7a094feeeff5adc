//! Files as people save them, and files that must be left alone.

use super::*;

#[test]
fn a_file_saved_another_way_is_the_same_batch() {
    let site = Site::new("", 2);
    let clean = format!("{}{}\n", lines(2), body("Plain"));
    site.write("in.jsonl", &clean);
    site.run(&[QUICK], &[]).assert_is(0, [3, 0, 0]);
    let utf16 = [0xfeff].into_iter().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}\r\n{}", clean.trim_end().replace('\n', "\r\n \r\n"));
    for saved in [gzip(&windows), windows.into_bytes(), utf16] {
        site.write("in.jsonl", saved);
        assert_eq!(site.run(&[QUICK], &[]).summary["already_done"], 3);
        site.write("out.jsonl", "");
        site.run(&[QUICK], &[]).assert_is(0, [3, 0, 0]);
        assert!(site.results().keys().eq(["id-1", "id-2", "request-3"]));
    }
}

#[test]
fn every_bad_line_is_named_before_anything_is_sent() {
    let site = Site::new("", 0);
    let bad_id = json!({ "custom_id": ["a"], "params": body("Hi") });
    site.write("in.jsonl", format!("{}\n{{\"model\":\n{{}}\n{bad_id}\n{}", lines(2), lines(1)));
    let ran = site.run(&[], &[]);
    ["line 4 of in.jsonl", "line 5 of in.jsonl: it needs", "line 6 of in.jsonl: its custom_id"]
        .into_iter()
        .for_each(|words| ran.assert_refused(words));
    ran.assert_refused(r#"line 7 of in.jsonl has a duplicate custom_id: "id-1" is also on line 1"#);
    site.write("in.jsonl", r#"{"model":"claude-sonnet-5","messages":[{"role":"user","content":NaN}]}"#);
    site.run(&[], &[]).assert_refused("JSON has no NaN");
    let packed = gzip(lines(50));
    site.write("in.jsonl", &packed[..packed.len() - 20]);
    site.run(&[], &[]).assert_refused("cannot read line");
    assert!(!site.home.path("out.jsonl").exists());
}

#[test]
fn what_is_not_this_batchs_results_is_never_changed() {
    let site = Site::new("", 2);
    let assert_kept = |content: &str, words: &str| {
        site.write("out.jsonl", content);
        site.run(&[QUICK, "--retry-failed"], &[]).assert_refused(words);
        assert_eq!(site.read("out.jsonl"), content);
    };
    assert_kept("my notes", "is not empty");
    assert!(!site.home.path("out.jsonl.paceline").exists());

    site.write("out.jsonl", "");
    site.run(&[QUICK], &[]).assert_is(0, [2, 0, 0]);
    let results = site.read("out.jsonl");
    assert_kept("my notes", "line 1 of out.jsonl is not a result");
    assert_kept(&results.replace("id-2", "other"), r#"is for "other", which is not in in.jsonl"#);
    assert_kept(&results.repeat(2), "line 3 of out.jsonl is a second result");
    site.write("in.jsonl", lines(2).replace("Prompt 2", "Prompt two"));
    assert_kept(&results, "is another file: an id or a body differs;");
    site.write("in.jsonl", lines(3));
    assert_kept(&results, "the number of requests was 2, and is 3");
}

#[test]
fn the_output_cannot_be_the_input_under_any_name() {
    let site = Site::new("", 1);
    fs::hard_link(site.home.path("in.jsonl"), site.home.path("out.jsonl")).unwrap();
    site.run(&[], &[]).assert_refused("out.jsonl is the input");
    assert_eq!(site.read("in.jsonl"), lines(1));
}

#[test]
fn a_second_run_on_the_same_output_is_refused() {
    let site = Site::new("", 1);
    let first = site.start(&[]);
    let mut held = site.api.hold();
    site.run(&[], &[]).assert_refused("another run is writing");
    held.send(&success());
    finish(first).assert_is(0, [1, 0, 0]);
}

#[test]
fn an_edit_during_the_run_stops_it_before_the_line_is_sent() {
    let mut site = Site::new("max_in_flight = 1", 0);
    // With so few descriptors one call waits at a time, and lines so long are not read ahead.
    site.home.prelude = "ulimit -n 140";
    let long = |end| format!("{}\n", body(&format!("{}{end}", "word ".repeat(20_000))));
    site.write("in.jsonl", ["a", "b", "c"].map(long).concat());
    let process = site.start(&[]);
    let mut held = site.api.hold();
    let mut file = fs::OpenOptions::new().write(true).open(site.home.path("in.jsonl")).unwrap();
    std::io::Write::write_all(&mut file, ["a", "b", "C"].map(long).concat().as_bytes()).unwrap();
    held.send(&success());
    site.api.answer(&success());
    let ran = finish(process);
    ran.assert_is(4, [2, 0, 1]);
    assert_says(&ran.log, "line 3 of in.jsonl has changed");
}

/// Changes the output after the first of three results, while the second is in flight.
fn disturb(site: &Site, change: impl Fn(&Site)) -> Ran {
    let mut process = site.start(&[]);
    site.api.answer(&success());
    let mut held = site.api.hold();
    eventually(|| site.read("out.jsonl").ends_with('\n'));
    change(site);
    process.wait_for("another program changed it");
    site.await_empty_line();
    held.send(&success());
    finish(process)
}

fn replace_output(site: &Site, content: &str) {
    site.write("new", content);
    fs::rename(site.home.path("new"), site.home.path("out.jsonl")).unwrap();
}

#[test]
fn an_output_that_is_replaced_moved_or_removed_during_the_run_loses_no_result() {
    let changes: [fn(&Site); 3] = [
        |site| replace_output(site, &site.read("out.jsonl")),
        |site| fs::rename(site.home.path("out.jsonl"), site.home.path("moved")).unwrap(),
        |site| fs::remove_file(site.home.path("out.jsonl")).unwrap(),
    ];
    for change in changes {
        let site = Site::new("max_in_flight = 1", 3);
        disturb(&site, change).assert_is(4, [2, 0, 1]);
        assert_eq!(site.results().len(), 2);
        site.run(&[], &[success()]).assert_is(0, [3, 0, 0]);
    }
}

#[test]
fn results_that_are_erased_during_the_run_are_counted_as_sent_again() {
    let site = Site::new("max_in_flight = 1", 3);
    disturb(&site, |site| site.write("out.jsonl", "")).assert_is(4, [1, 0, 2]);
    assert_eq!(site.run(&[], &[success(), success()]).summary["sent_again"], 1);
}

#[test]
fn another_file_put_in_the_outputs_place_is_kept_and_so_are_the_results() {
    let site = Site::new("max_in_flight = 1", 3);
    let ran = disturb(&site, |site| replace_output(site, "my notes"));
    assert_eq!(site.read("out.jsonl"), "my notes");
    let rescued = ran.log.split("are now in ").nth(1).unwrap().split(';').next().unwrap();
    fs::rename(rescued, site.home.path("out.jsonl")).unwrap();
    site.run(&[], &[success()]).assert_is(0, [3, 0, 0]);
}

#[test]
fn an_older_copys_errors_do_not_take_the_place_of_paid_results() {
    let site = Site::new("max_in_flight = 1", 3);
    let error =
        |id| format!("{}\n", json!({ "custom_id": id, "result": { "type": "errored", "error": {} } }));
    let ran = disturb(&site, |site| replace_output(site, &["id-1", "id-2", "id-3"].map(error).concat()));
    ran.assert_is(4, [2, 0, 1]);
    assert_says(&ran.log, "the results are now in");
}

#[test]
fn an_output_named_as_gzip_is_refused() {
    let site = Site::new("", 1);
    let mut command = site.command(&site.api.url(), &["in.jsonl", "-o", "out.jsonl.gz"]);
    finish(Process::start(&mut command)).assert_refused("results are plain text");
    assert!(!site.home.path("out.jsonl.gz").exists());
}
