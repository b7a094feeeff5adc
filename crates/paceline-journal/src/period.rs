use serde::{Deserialize, Serialize};

/// In milliseconds since 1970. It includes its start, and not its end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub since_ms: u64,
    pub until_ms: u64,
}

impl Default for Period {
    fn default() -> Self {
        Self::ALL
    }
}

impl Period {
    /// Its end is the latest that JavaScript can take for a date.
    pub const ALL: Self = Self { since_ms: 0, until_ms: 8_640_000_000_000_000 };

    pub fn since(since_ms: u64) -> Self {
        Self { since_ms, ..Self::ALL }
    }

    pub fn within(self, other: Self) -> Self {
        Self { since_ms: self.since_ms.max(other.since_ms), until_ms: self.until_ms.min(other.until_ms) }
    }

    pub fn contains(self, ms: u64) -> bool {
        (self.since_ms..self.until_ms).contains(&ms)
    }

    /// Widened to whole steps.
    pub fn rounded_to(self, step_ms: u64) -> Self {
        Self {
            since_ms: self.since_ms / step_ms * step_ms,
            until_ms: self.until_ms.next_multiple_of(step_ms),
        }
    }

    pub(crate) fn as_parameters(self) -> [i64; 2] {
        [self.since_ms, self.until_ms].map(|ms| ms.try_into().unwrap_or(i64::MAX))
    }
}
