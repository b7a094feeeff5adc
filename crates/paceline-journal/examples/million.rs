//! How writing and diagnosing grow from 100,000 attempts to a million, as ratios within one run.

#[path = "../tests/sample/mod.rs"]
mod sample;

use std::{
    error::Error,
    fs,
    time::{Duration, Instant, SystemTime},
};

use paceline_core::{Digest, Fate};
use paceline_journal::{Journal, Reader, Retention, diagnosis::Diagnoser};

/// Well within the writer's queue.
const BACKLOG: u64 = 20_000;

/// Returns the seconds that the diagnosis took.
fn measure(rows: u64) -> Result<f64, Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("journal.sqlite");
    let (journal, began) = (Journal::open(&path, Retention::default()), Instant::now());
    let first_ms = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64 - 100 * rows;
    let wait_for = |rows| {
        while journal.health().written + journal.health().unwritten < rows {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    for row in 0..rows {
        let mut record = sample::sample(first_ms + 100 * row);
        (record.call, record.attempt.fingerprint) = (row, Digest(row));
        record.details.tenant = Some(format!("tenant {}", row % 1_000).into());
        record.attempt.fate = if row.is_multiple_of(10) { record.attempt.fate } else { Fate::Finished };
        journal.record(record);
        wait_for(row.saturating_sub(BACKLOG));
    }
    wait_for(rows);
    let (writing, mut diagnoser) = (began.elapsed(), Diagnoser::default());
    Reader::open(&path)?.for_each(0, |record| diagnoser.add(record))?;
    assert_eq!(diagnoser.finish().pools[0].attempts, rows);
    let (diagnosing, megabytes) = (began.elapsed() - writing, fs::metadata(&path)?.len() >> 20);
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
    println!(
        "{rows} attempts: written in {writing:.1?}, diagnosed in {diagnosing:.1?}; file {megabytes} MB, peak memory {peak}"
    );
    Ok(diagnosing.as_secs_f64())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (few, many) = (measure(100_000)?, measure(1_000_000)?);
    println!("ten times the attempts took {:.1} times as long to diagnose", many / few);
    Ok(())
}
