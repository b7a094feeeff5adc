//! How one pool fared in one minute, by when the attempts left. This is a stored format.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::{Attempt, Cause, Digest, Fate, Record};
use serde::{Deserialize, Serialize};

use super::Sum;
use crate::Period;

/// A shorter wait troubles nobody.
const NOTABLE_WAIT_SECONDS: f64 = 1.0;
/// A failure weighs as much as a wait of this many seconds.
const FAILURE_SECONDS: f64 = 10.0;
/// A reply is slow if it takes this long to begin, beyond the time to read its prompt at this many tokens a second.
const SLOW_START_SECONDS: f64 = 4.0;
const SLOW_READING: f64 = 10_000.0;
/// Tokens a second. Every model writes faster.
const SLOW_WRITING: f64 = 20.0;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PoolKey {
    pub organization: Digest,
    pub pool: Arc<str>,
}

/// Arrays are for requests, input and output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Minute {
    /// With the calls that were never sent.
    pub records: u64,
    pub attempts: u64,
    /// Refused, failed, rejected or turned away.
    pub failed: u64,
    /// By an error that has nothing to do with limits.
    pub rejected: u64,
    /// Those that waited, were refused, failed, were turned away or were slow.
    pub troubled: u64,
    /// From the first arrival among the troubled and the rejected until the last had left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Period>,
    /// What each cause has cost, in seconds of waiting.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub harm: BTreeMap<Cause, f64>,
    pub waited_seconds: f64,
    pub longest_attempt_ms: u64,
    pub used: [u64; 3],
    pub limit: [Option<u64>; 3],
    /// The lowest that a reply stated.
    pub headroom: [Option<f32>; 3],
}

/// Whether the API itself was slow to answer.
pub fn is_slow(attempt: &Attempt) -> bool {
    let Some(tokens) = attempt.tokens.filter(|_| attempt.number > 0) else { return false };
    let to_begin = SLOW_START_SECONDS + tokens.prompt() as f64 / SLOW_READING;
    match attempt.first_token {
        Some(first_token) => first_token.as_secs_f64() > to_begin,
        None => attempt.duration.as_secs_f64() > to_begin + tokens.output as f64 / SLOW_WRITING,
    }
}

impl Sum for Minute {
    type Key = PoolKey;
    const TABLE: &str = "minutes";
    const STEP_MS: u64 = 60_000;
    const MOST_KEYS: u32 = 100;

    fn of(Record { attempt, ended_ms, .. }: &Record) -> (u64, PoolKey, Self) {
        let duration_ms = attempt.duration.as_millis() as u64;
        let sent_ms = ended_ms.saturating_sub(duration_ms);
        let waited_seconds = attempt.queued.as_secs_f64();
        let has_waited = waited_seconds >= NOTABLE_WAIT_SECONDS;
        let has_failed = matches!(attempt.fate, Fate::Failed(_) | Fate::TurnedAway(_));
        let is_rejected = attempt.fate == Fate::Rejected;
        let is_troubled = has_waited || has_failed || is_slow(attempt);
        let life = Period {
            since_ms: sent_ms.saturating_sub(attempt.queued.as_millis() as u64),
            until_ms: sent_ms + 1,
        };
        let mut minute = Self {
            records: 1,
            attempts: (attempt.number > 0).into(),
            failed: (has_failed || is_rejected).into(),
            rejected: is_rejected.into(),
            troubled: is_troubled.into(),
            trouble: (is_troubled || is_rejected).then_some(life),
            waited_seconds,
            longest_attempt_ms: duration_ms,
            limit: std::array::from_fn(|index| attempt.readings[index].limit),
            headroom: std::array::from_fn(|index| Some(attempt.readings[index].headroom()? as f32)),
            ..Self::default()
        };
        minute.harm.extend(attempt.waited_for.filter(|_| has_waited).map(|cause| (cause, waited_seconds)));
        if let Fate::Failed(cause) = attempt.fate {
            *minute.harm.entry(cause).or_default() += FAILURE_SECONDS;
        }
        if let Some([input, output]) = attempt.counted_tokens() {
            minute.used = [minute.attempts, input, output];
        }
        (sent_ms, PoolKey { organization: attempt.organization, pool: attempt.pool.clone() }, minute)
    }

    fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.attempts += other.attempts;
        self.failed += other.failed;
        self.rejected += other.rejected;
        self.troubled += other.troubled;
        self.trouble = self.trouble.into_iter().chain(other.trouble).reduce(|a, b| Period {
            since_ms: a.since_ms.min(b.since_ms),
            until_ms: a.until_ms.max(b.until_ms),
        });
        for (&cause, harm) in &other.harm {
            *self.harm.entry(cause).or_default() += harm;
        }
        self.waited_seconds += other.waited_seconds;
        self.longest_attempt_ms = self.longest_attempt_ms.max(other.longest_attempt_ms);
        for index in 0..3 {
            self.used[index] = self.used[index].saturating_add(other.used[index]);
            self.limit[index] = other.limit[index].or(self.limit[index]);
            self.headroom[index] =
                self.headroom[index].into_iter().chain(other.headroom[index]).reduce(f32::min);
        }
    }

    fn among_others(_: &PoolKey) -> PoolKey {
        PoolKey { organization: Digest::default(), pool: "others".into() }
    }
}
