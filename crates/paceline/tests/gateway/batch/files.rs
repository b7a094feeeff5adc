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
    assert_kept(&results, "in.jsonl has changed");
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
