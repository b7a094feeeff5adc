//! The wall clock, and the time by which rows age.

use std::time::{Duration, SystemTime};

/// Less may be a clock's correction, or a night's sleep.
const JUMP_MS: i64 = 3 * 86_400_000;
/// How long the program must have run on the new time before that is believed.
const BELIEVED_AFTER: Duration = Duration::from_hours(24);

pub(crate) fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Milliseconds since 1970.
pub fn now_ms() -> u64 {
    since_1970().as_millis() as u64
}

/// The same, as SQLite keeps it.
pub(crate) fn signed_now_ms() -> i64 {
    since_1970().as_millis() as i64
}

/// A wall clock that jumps ahead would erase all rows, and it may well jump back.
pub(crate) struct AgeClock {
    /// The last time that was believed, and how long the program had run by then.
    believed: (i64, Duration),
}

impl AgeClock {
    /// `written_ms` is when the journal was last written.
    pub fn new(written_ms: i64) -> Self {
        Self { believed: (written_ms, Duration::ZERO) }
    }

    pub fn read(&mut self, wall_ms: i64, running_for: Duration) -> i64 {
        let (believed_ms, then) = self.believed;
        let since = running_for.saturating_sub(then);
        let expected_ms = believed_ms + since.as_millis() as i64;
        if wall_ms - expected_ms > JUMP_MS && since < BELIEVED_AFTER {
            return expected_ms;
        }
        // After a jump back, the right time would look like a jump ahead, and only delay removal.
        self.believed = (wall_ms, running_for);
        wall_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);
    const HOUR_MS: i64 = 3_600_000;
    const FORTY_DAYS_MS: i64 = 40 * 24 * HOUR_MS;

    #[test]
    fn a_jump_ahead_is_believed_only_after_a_day() {
        let mut clock = AgeClock::new(0);
        assert_eq!(clock.read(HOUR_MS, Duration::ZERO), HOUR_MS);
        assert_eq!(clock.read(FORTY_DAYS_MS, HOUR), 2 * HOUR_MS);
        assert_eq!(clock.read(3 * HOUR_MS, 2 * HOUR), 3 * HOUR_MS);
        assert_eq!(clock.read(FORTY_DAYS_MS, 25 * HOUR), 26 * HOUR_MS);
        assert_eq!(clock.read(FORTY_DAYS_MS, 26 * HOUR), FORTY_DAYS_MS);
        assert_eq!(AgeClock::new(0).read(FORTY_DAYS_MS, Duration::ZERO), 0);
    }
}
