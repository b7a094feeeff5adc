//! Writes a journal of a month with a million attempts to the given path, and times what reads it.

#[path = "../tests/sample/mod.rs"]
mod sample;

use std::{
    error::Error,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{Digest, Fate};
use paceline_journal::{
    Journal, Period, Reader, Retention,
    diagnosis::Review,
    now_ms,
    sums::{Sums, Use},
};

const ROWS: u64 = 1_000_000;
const GAP_MS: u64 = 30 * 86_400_000 / ROWS;
/// Well within the writer's queue.
const BACKLOG: u64 = 20_000;

fn main() -> Result<(), Box<dyn Error>> {
    let path = PathBuf::from(std::env::args_os().nth(1).ok_or("give the path of a journal to make")?);
    let journal =
        Journal::open(&path, Retention { age: Duration::MAX, bytes: u64::MAX, ..Retention::default() });
    let wait_for = |rows| {
        while journal.health().written + journal.health().unwritten < rows {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let (first_ms, began) = (now_ms() - GAP_MS * ROWS, Instant::now());
    for row in 0..ROWS {
        let mut record = sample::sample(first_ms + GAP_MS * row);
        record.call = row;
        record.attempt.fingerprint = Digest(row);
        record.details.tenant = Some(format!("tenant {}", row % 1_000).into());
        // A spell of refusals every day and a half.
        record.attempt.fate = if row % 50_000 < 2_000 { record.attempt.fate } else { Fate::Finished };
        journal.record(record);
        wait_for(row.saturating_sub(BACKLOG));
    }
    wait_for(ROWS);
    journal.flush();
    println!("writing: {:.1?}, {} MB", began.elapsed(), path.metadata()?.len() >> 20);

    let (readers, began) = (&[Reader::open(&path)?], Instant::now());
    readers[0].add_sums(&mut Sums::<Use>::default(), Period::ALL)?;
    println!("the sums for `usage`: {:.1?}", began.elapsed());
    for (name, most_attempts) in [("the dashboard's diagnosis", 50_000), ("`diagnose`", u64::MAX)] {
        let began = Instant::now();
        let review =
            Review { readers, period: Period::ALL, tenant: None, prices: Arc::new(|_| None), most_attempts };
        assert_eq!(review.run()?.pools[0].attempts, ROWS);
        println!("{name}: {:.1?}", began.elapsed());
    }
    Ok(())
}
