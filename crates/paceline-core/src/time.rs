use std::{ops::Add, time::Duration};

/// A moment on the driver's monotonic clock, counted from any start it likes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    pub(crate) const NEVER: Time = Time(u64::MAX);

    /// Seconds since `earlier`, or zero if that is later.
    pub(crate) fn since(self, earlier: Time) -> f64 {
        self.0.saturating_sub(earlier.0) as f64 / 1e9
    }

    pub(crate) fn before(self, seconds: f64) -> Time {
        Time(self.0.saturating_sub((seconds * 1e9) as u64))
    }

    /// Rounds up, so that a positive wait never ends at the moment it began.
    pub(crate) fn after(self, seconds: f64) -> Time {
        Time(self.0.saturating_add((seconds * 1e9).ceil() as u64))
    }
}

impl From<Duration> for Time {
    fn from(elapsed: Duration) -> Self {
        Time(u64::try_from(elapsed.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl From<Time> for Duration {
    fn from(time: Time) -> Self {
        Duration::from_nanos(time.0)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, wait: Duration) -> Time {
        Time(self.0.saturating_add(Time::from(wait).0))
    }
}
