//! What is written comes back, within the retention, from this version's files and the first's.

mod sample;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use paceline_core::*;
use paceline_journal::{
    CallIdentity, Error, Failure, Journal, Period, Reader, Retention,
    sums::{Sums, Use},
};
use rusqlite::Connection;
use sample::sample;
use tempfile::TempDir;

const FOR_EVER: Retention = Retention { age: Duration::MAX, letter_age: Duration::MAX, bytes: u64::MAX };

fn place() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("journal.sqlite");
    (folder, path)
}

/// Without the run's part in their call numbers.
fn read(path: &Path, since_ms: u64) -> Vec<Record> {
    let mut records = Vec::new();
    let keep = |record: &Record| records.push(Record { call: 0, ..record.clone() });
    Reader::open(path).unwrap().for_each(since_ms, keep).unwrap();
    records
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

fn turn_away(journal: &Journal, ended_ms: u64, body: Option<String>) {
    let mut record = sample(ended_ms);
    record.attempt =
        Attempt { number: 0, tokens: None, fate: Fate::TurnedAway(Shed::Deadline), ..record.attempt };
    let identity = CallIdentity {
        key: Digest(1),
        prompt: Digest(2),
        body: Digest(ended_ms),
        settings: Digest(3),
        tenant: None,
        source: None,
        sdk_retries: 0,
        arrived_ms: ended_ms,
        has_returned: false.into(),
    };
    let retry_after = Some(Duration::from_secs(600));
    let failure =
        Failure { history: vec![record], retry_after, is_final: false, continues_thread: false, body };
    journal.on_failure(Arc::new(identity), failure);
}

fn settle(journal: &Journal) {
    assert!((0..20).any(|_| journal.flush()));
}

#[test]
fn records_come_back_as_written_in_order_of_ending() {
    let (_folder, path) = place();
    assert!(matches!(Reader::open(&path), Err(Error::Missing(_))));
    let fates = [Fate::Finished, Fate::Rejected, Fate::Abandoned, Fate::TurnedAway(Shed::QueueFull)];
    let bare = fates.into_iter().zip(2..).map(|(fate, ended_ms)| {
        let attempt = Attempt { fate, tokens: None, readings: Default::default(), ..sample(0).attempt };
        Record { ended_ms, call: 0, attempt, details: Details::default() }
    });
    let records: Vec<_> = [sample(1)].into_iter().chain(bare).collect();
    let journal = Journal::open(&path, FOR_EVER);
    records.iter().rev().for_each(|record| journal.record(record.clone()));
    settle(&journal);
    assert_eq!(read(&path, 0), records);
    assert_eq!(read(&path, 3), records[2..]);
    assert_eq!((journal.health().written, journal.health().unwritten), (5, 0));
}

#[test]
fn a_journal_of_version_1_is_read_and_added_to() {
    let (_folder, path) = place();
    Connection::open(&path).unwrap().execute_batch(include_str!("journal-version-1.sql")).unwrap();
    assert_eq!(read(&path, 0), [sample(1)]);
    let input_tokens = || {
        let mut days = Sums::<Use>::default();
        Reader::open(&path).unwrap().add_sums(&mut days, Period::ALL).unwrap();
        days.0.values().map(|used| used.input_tokens).sum::<u64>()
    };
    assert_eq!(input_tokens(), 10);
    let journal = Journal::open(&path, FOR_EVER);
    let mut priced = sample(2);
    priced.attempt.first_token = Some(Duration::from_millis(3));
    priced.details.cost_usd = Some(0.25);
    priced.details.auto_cache = Some(paceline_core::CacheAction::Marked);
    priced.details.auto_cache_saved_usd = Some(-0.01);
    journal.record(priced.clone());
    settle(&journal);
    assert_eq!(read(&path, 0), [sample(1), priced]);
    assert_eq!(input_tokens(), 20);
    let (letter, body) = Reader::open(&path).unwrap().letter(1).unwrap().unwrap();
    assert_eq!((&*letter.cause, letter.history.len(), body.as_deref()), ("deadline", 1, Some("{}")));
}

#[test]
fn a_call_that_was_turned_away_becomes_a_letter_by_the_clock() {
    let (_folder, path) = place();
    let journal = Journal::open(&path, FOR_EVER);
    [now_ms() - 700_000, now_ms()].into_iter().for_each(|ended_ms| turn_away(&journal, ended_ms, None));
    settle(&journal);
    assert_eq!(Reader::open(&path).unwrap().count_letters().unwrap(), (1, 1));
    assert_eq!(journal.health().open_letters, 1);
}

#[test]
fn the_oldest_rows_and_letters_give_way_to_the_size() {
    let (_folder, path) = place();
    let journal = Journal::open(&path, Retention { bytes: 1 << 20, ..FOR_EVER });
    (1..=4_000).for_each(|ended_ms| journal.record(sample(ended_ms)));
    (1..=40).for_each(|ended_ms| turn_away(&journal, ended_ms, Some("x".repeat(50_000))));
    let is_within = || journal.flush() && fs::metadata(&path).unwrap().len() <= 1 << 20;
    assert!((0..50).any(|_| is_within()));
    let (records, letters) = (read(&path, 0), Reader::open(&path).unwrap().letters(100).unwrap());
    assert!(records.len() > 300 && records[0].ended_ms == 4_001 - records.len() as u64);
    assert_eq!((letters.len(), letters[0].id), (10, 40));
}

#[test]
fn a_small_letter_stays_when_the_daily_sums_alone_pass_the_size() {
    let (_folder, path) = place();
    let journal = Journal::open(&path, Retention { bytes: 256 << 10, ..FOR_EVER });
    (1..=2_000).for_each(|day| journal.record(sample(day * 86_400_000)));
    turn_away(&journal, 1, None);
    assert!((0..200).any(|_| journal.flush() && read(&path, 0).is_empty()));
    assert!((0..5).all(|_| journal.flush()));
    assert_eq!(Reader::open(&path).unwrap().letters(100).unwrap().len(), 1);
}

#[test]
fn a_writer_that_is_held_up_holds_up_nobody_and_counts_its_losses() {
    let (_folder, path) = place();
    let journal = Journal::open(&path, FOR_EVER);
    settle(&journal);
    let blocker = Connection::open(&path).unwrap();
    blocker.execute_batch("BEGIN IMMEDIATE").unwrap();
    let bare = Record { details: Details::default(), ..sample(1) };
    (0..70_000).for_each(|_| journal.record(bare.clone()));
    assert!(journal.health().problem.is_some());
    drop(blocker);
    settle(&journal);
    let health = journal.health();
    assert!(health.unwritten > 0 && health.written + health.unwritten == 70_000, "{health:?}");
}

#[test]
fn another_programs_database_is_left_alone_until_it_is_moved_away() {
    let (folder, path) = place();
    Connection::open(&path).unwrap().execute_batch("CREATE TABLE notes (text)").unwrap();
    let (before, journal) = (fs::read(&path).unwrap(), Journal::open(&path, FOR_EVER));
    journal.record(sample(1));
    settle(&journal);
    assert!(journal.health().problem.unwrap().contains("some other database"));
    assert!(fs::read(&path).unwrap() == before);
    fs::rename(&path, folder.path().join("notes.sqlite")).unwrap();
    settle(&journal);
    assert_eq!(Reader::open(&path).unwrap().unwritten(), Some(1));
}

#[test]
fn journals_merge_by_time_and_a_copy_adds_only_what_is_new() {
    let [(_a, first), (_b, copy), (_c, other)] = [(); 3].map(|()| place());
    let journal = Journal::open(&first, FOR_EVER);
    [1, 3].into_iter().for_each(|ended_ms| journal.record(sample(ended_ms)));
    assert!(journal.flush());
    [&copy, &other].into_iter().for_each(|to| _ = fs::copy(&first, to).unwrap());
    journal.record(sample(4));
    assert!(journal.flush());
    // Another node, whose call numbers are the same, as is one of its times.
    let change = "UPDATE attempts SET call_hash = 7, ended_ms = max(ended_ms, 2)";
    Connection::open(&other).unwrap().execute(change, []).unwrap();

    let readers = [&copy, &other, &first, &other].map(|path| Reader::open(path).unwrap());
    let mut times = Vec::new();
    Reader::merge(&readers, Period::since(0), |record| times.push(record.ended_ms)).unwrap();
    assert_eq!(times, [1, 2, 3, 3, 4]);
}
