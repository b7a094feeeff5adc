//! Keeps the journal within its age and size, oldest rows out first.

use std::time::{Duration, Instant};

use rusqlite::{Connection, Result};

const DAY: Duration = Duration::from_secs(86_400);
const MOST_LETTERS: i64 = 100_000;
/// The sums by minute are kept for at least this long, so that the last month can be drawn whole.
const MINUTES_KEPT: Duration = Duration::from_hours(62 * 24);
/// When the file is too large, they keep a quarter of it, at about this size each. The sums by day always stay.
const MINUTE_BYTES: i64 = 400;
const OLDEST_MINUTES: &str = "DELETE FROM minutes WHERE start_ms < (SELECT start_ms FROM minutes ORDER BY start_ms DESC LIMIT 1 OFFSET ?)";
/// New rows wait meanwhile, so a large excess goes in several turns.
const LONGEST_TURN: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub letter_age: Duration,
    /// For attempts and letters together. Letters give way only while they take more than half.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: 7 * DAY, letter_age: 30 * DAY, bytes: 1 << 30 }
    }
}

impl Retention {
    /// Gives the number of letters that it removed.
    pub(crate) fn apply(&self, connection: &Connection, now_ms: i64) -> Result<usize> {
        let began = Instant::now();
        let changes = connection.total_changes();
        let number = |query| connection.query_row(query, [], |row| row.get::<_, i64>(0));
        let before = |age: Duration| now_ms.saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX));
        let most_bytes = self.bytes.try_into().unwrap_or(i64::MAX);
        // About a hundredth of what fits.
        let step = (most_bytes >> 16).clamp(10, 2_000);
        let remove_attempts = |before_ms: i64| {
            let oldest = "SELECT ended_ms FROM attempts WHERE ended_ms < ? ORDER BY ended_ms LIMIT ?";
            let newest = format!("SELECT max(ended_ms) FROM ({oldest})");
            let Some(until_ms) =
                connection.query_row(&newest, [before_ms, step], |row| row.get::<_, Option<i64>>(0))?
            else {
                return Ok(0);
            };
            connection.execute("UPDATE removals SET until_ms = max(until_ms, ?)", [until_ms])?;
            connection.execute("DELETE FROM attempts WHERE ended_ms <= ?", [until_ms])
        };
        let remove_letters = |count: i64| {
            connection.execute(
                "DELETE FROM letters WHERE id IN (SELECT id FROM letters ORDER BY id LIMIT ?)",
                [count],
            )
        };
        let used = "SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let used_by_letters =
            "SELECT coalesce(sum(200 + octet_length(history) + coalesce(octet_length(body), 0)), 0)
            FROM letters";

        let mut letters =
            connection.execute("DELETE FROM letters WHERE opens_ms < ?", [before(self.letter_age)])?;
        let count = number("SELECT count(*) FROM letters")?;
        if count > MOST_LETTERS {
            letters += remove_letters(count - MOST_LETTERS)?;
        }
        connection.execute("DELETE FROM minutes WHERE start_ms < ?", [before(self.age.max(MINUTES_KEPT))])?;
        while remove_attempts(before(self.age))? > 0 && began.elapsed() < LONGEST_TURN {}
        while number(used)? > most_bytes {
            let removed = if number(used_by_letters)? > most_bytes / 2 {
                remove_letters(1 + count / 100).inspect(|removed| letters += removed)?
            } else {
                remove_attempts(i64::MAX)?
                    + connection.execute(OLDEST_MINUTES, [most_bytes / MINUTE_BYTES / 4])?
            };
            if removed == 0 || began.elapsed() > LONGEST_TURN {
                break;
            }
        }
        if connection.total_changes() != changes {
            // Each step gives one free page back to the disk.
            let mut vacuum = connection.prepare("PRAGMA incremental_vacuum(10000)")?;
            vacuum.query_map([], |_| Ok(()))?.collect::<Result<()>>()?;
        }
        Ok(letters)
    }
}
