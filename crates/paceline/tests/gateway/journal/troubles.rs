//! A journal that cannot be written stops no traffic, and is not made worse.

use super::*;

/// Spoils the journal of a stopped gateway. The next one must serve, say `words` once, and leave the file be.
#[track_caller]
fn assert_refused(words: &str, spoil: impl FnOnce(&mut Vec<u8>)) {
    let site = Site::new("max_attempts = 1");
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[success()]);
    gateway.stop();
    let path = site.home.state_file("journal.sqlite");
    let mut bytes = fs::read(&path).unwrap();
    spoil(&mut bytes);
    fs::write(&path, &bytes).unwrap();

    let gateway = site.serve();
    assert_eq!(gateway.exchange(&site.api, &call(), &[success()]).status(), 200);
    assert_eq!(gateway.exchange(&site.api, &call(), &[overloaded()]).status(), 529);
    let log = gateway.stop();
    assert_eq!(log.matches(words).count(), 1, "{log}");
    assert_says(&log, "3 rows could not be written");
    for action in ["list", "purge"] {
        let (has_succeeded, _, log) = site.dead_letters(&[action]);
        assert!(!has_succeeded);
        assert_says(&log, words);
    }
    assert!(fs::read(&path).unwrap() == bytes);
}

#[test]
fn a_file_that_is_no_database_is_left_alone() {
    assert_refused("is damaged", |bytes| *bytes = b"Somebody's notes.\n".repeat(500));
}

#[test]
fn damaged_pages_are_left_alone() {
    assert_refused("is damaged", |bytes| bytes[8192..].fill(0xa5));
}

#[test]
fn a_newer_version_is_refused_by_name() {
    // Where SQLite keeps `user_version`.
    assert_refused("version 7, from a newer Paceline", |bytes| bytes[63] = 7);
}

#[test]
fn damage_after_a_crash_is_not_written_over_from_the_log() {
    let site = Site::new("max_attempts = 1");
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[overloaded()]);
    kill(gateway);
    let (path, notes) = (site.home.state_file("journal.sqlite"), "Somebody's notes.\n".repeat(500));
    fs::write(&path, &notes).unwrap();
    let gateway = site.serve();
    gateway.exchange(&site.api, &call(), &[success()]);
    assert_says(&gateway.stop(), "is damaged");
    assert_eq!(fs::read_to_string(&path).unwrap(), notes);
}

#[cfg(target_os = "linux")]
#[test]
fn with_no_room_rows_are_counted_and_writing_resumes_when_there_is() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let site = Site::new("");
    let mut gateway = site.serve();
    let pid = Pid::from_child(&gateway.process.child);
    let limit_files =
        |current| prlimit(Some(pid), Resource::Fsize, Rlimit { current, ..getrlimit(Resource::Fsize) });
    limit_files(Some(0)).unwrap();
    for _ in 0..5 {
        assert_eq!(gateway.exchange(&site.api, &call(), &[success()]).status(), 200);
    }
    gateway.process.wait_for("cannot be used");
    limit_files(getrlimit(Resource::Fsize).current).unwrap();
    gateway.process.wait_for("being written again");
    gateway.exchange(&site.api, &call(), &[success()]);
    assert_eq!(gateway.stop().matches("cannot be used").count(), 1);
    let unwritten = Reader::open(site.home.state_file("journal.sqlite")).unwrap().unwritten().unwrap();
    assert!(unwritten > 0);
    assert_eq!(unwritten + site.records().len() as u64, 6);
}

#[test]
fn a_gateway_starts_on_a_disk_that_is_already_full() {
    let mut site = Site::new("");
    site.home.prelude = "ulimit -f 0";
    let gateway = site.serve();
    assert_eq!(gateway.exchange(&site.api, &call(), &[success()]).status(), 200);
    assert_says(&gateway.stop(), "could not be written");
}
