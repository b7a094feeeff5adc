//! Long periods: the busy spells in them, and the sums that outlive their attempts.

mod sample;

use std::{path::PathBuf, sync::Arc, time::Duration};

use paceline_core::*;
use paceline_journal::{
    Journal, Period, Reader, Retention,
    diagnosis::{PoolDiagnosis, Review},
    now_ms,
    sums::{Sum, Sums, Use},
};
use tempfile::TempDir;

const MINUTE: u64 = 60_000;
const DAY: u64 = 24 * 60 * MINUTE;

fn healthy(ended_ms: u64) -> Record {
    let mut readings = [Reading::default(); 4];
    readings[1] = Reading { limit: Some(60_000), remaining: Some(59_000), full_in: None };
    let attempt = Attempt {
        fingerprint: Digest(ended_ms),
        number: 1,
        sdk_retries: 0,
        waited_for: None,
        duration: Duration::from_secs(1),
        first_token: Some(Duration::from_millis(350)),
        tokens: Some(Tokens { input: 1_000, output: 50, ..Tokens::default() }),
        repeated_tokens: 0,
        cache_miss: None,
        readings,
        outside: [0.0; 3],
        fate: Fate::Finished,
        priority: Priority::Normal,
        ..sample::sample(0).attempt
    };
    let details =
        Details { tenant: Some("chat".into()), organization_id: Some("org".into()), ..Details::default() };
    Record { ended_ms, call: ended_ms, attempt, details }
}

fn held(mut record: Record) -> Record {
    record.attempt.waited_for = Some(Cause::InputTokens);
    record.attempt.queued = Duration::from_secs(8);
    record.attempt.readings[1].remaining = Some(1_000);
    record.details.tenant = Some("nightly/reports".into());
    record
}

type Trouble = fn(Record) -> Record;

struct Week {
    _folder: TempDir,
    path: PathBuf,
    start_ms: u64,
}

impl Week {
    /// A call each minute, and one each second for three minutes from noon of each of the `incidents`' days.
    fn with(incidents: &[(u64, Trouble)], kept: Duration) -> Self {
        let folder = TempDir::new().unwrap();
        let week = Self {
            path: folder.path().join("journal.sqlite"),
            _folder: folder,
            start_ms: (now_ms() / DAY - 7) * DAY,
        };
        let journal = Journal::open(&week.path, Retention { age: kept, ..Retention::default() });
        (1..7 * DAY / MINUTE).for_each(|minute| journal.record(healthy(week.start_ms + minute * MINUTE)));
        for (day, trouble) in incidents {
            (0..180)
                .for_each(|second| journal.record(trouble(healthy(week.noon(*day) + 1_000 * second + 1))));
        }
        while journal.health().written < 7 * DAY / MINUTE - 1 + 180 * incidents.len() as u64 {
            journal.flush();
        }
        // Removal comes in turns.
        (0..5).for_each(|_| _ = journal.flush());
        week
    }

    fn noon(&self, day: u64) -> u64 {
        self.start_ms + day * DAY + DAY / 2
    }

    fn review(&self, period: Period, tenant: Option<&str>, most_attempts: u64) -> PoolDiagnosis {
        let readers = &[Reader::open(&self.path).unwrap()];
        Review { readers, period, tenant, prices: Arc::new(|_| None), most_attempts }
            .run()
            .unwrap()
            .pools
            .remove(0)
    }
}

#[test]
fn three_minutes_in_a_healthy_week_are_found_timed_blamed_and_plotted() {
    let week = Week::with(&[(3, held)], Duration::MAX);
    for most_attempts in [u64::MAX, 500] {
        let pool = week.review(Period::ALL, None, most_attempts);
        assert_eq!((pool.cause, pool.spells.len(), pool.attempts), (Some(Cause::InputTokens), 1, 10_259));
        let spell = &pool.spells[0];
        assert!(
            spell.from_ms.abs_diff(week.noon(3)) < 15_000
                && spell.to_ms.abs_diff(week.noon(3) + 3 * MINUTE) < 15_000
        );
        let evidence = pool.evidence.join("\n");
        assert!(
            evidence.contains("calls of \"nightly/reports\" waited 180 times")
                && evidence.contains("not slow"),
            "{evidence}"
        );
        let step = &pool.timeline.steps
            [((week.noon(3) + MINUTE - pool.timeline.start_ms) / pool.timeline.step_ms) as usize];
        assert!(
            step.used[1] > Some(1.0) && step.mean_wait_seconds > 7.0 && step.headroom[1] < Some(0.1),
            "{step:?}"
        );
    }
    assert!(!week.review(Period { since_ms: 0, until_ms: week.noon(2) }, None, u64::MAX).is_troubled);
    assert!(!week.review(Period::ALL, Some("chat"), u64::MAX).is_troubled);
    assert_eq!(week.review(Period::ALL, Some("nightly"), u64::MAX).attempts, 180);
}

#[test]
fn each_spell_has_its_own_verdict() {
    fn slow(mut record: Record) -> Record {
        record.attempt.first_token = Some(Duration::from_millis(14_600));
        record.attempt.duration = Duration::from_secs(15);
        record
    }
    fn unauthorized(mut record: Record) -> Record {
        record.attempt.fate = Fate::Rejected;
        record.attempt.tokens = None;
        record.details.status = Some(401);
        record
    }
    let pool = Week::with(&[(1, slow), (3, held), (5, unauthorized)], Duration::MAX).review(
        Period::ALL,
        None,
        u64::MAX,
    );
    assert_eq!(pool.spells.len(), 3);
    for (spell, words) in
        pool.spells.iter().zip(["the API itself was slow", "the input token limit", "status 401"])
    {
        assert!(spell.verdict.contains(words), "{}", spell.verdict);
    }
}

#[test]
fn sums_outlive_the_attempts_and_part_of_a_day_is_exact_while_those_are_kept() {
    let week = Week::with(&[(1, held)], Duration::from_hours(4 * 24));
    let calls = |since_ms, until_ms| {
        let mut days = Sums::<Use>::default();
        let covered =
            Reader::open(&week.path).unwrap().add_sums(&mut days, Period { since_ms, until_ms }).unwrap();
        let mut all = Use::default();
        days.0.values().for_each(|used| all.merge(used));
        assert_eq!(all.input_tokens, 1_000 * all.calls);
        (all.calls, covered.since_ms, covered.until_ms)
    };
    assert_eq!(calls(0, Period::ALL.until_ms).0, 10_259);
    assert_eq!(
        calls(week.noon(5), week.noon(5) + 10 * MINUTE),
        (10, week.noon(5), week.noon(5) + 10 * MINUTE)
    );
    assert_eq!(calls(week.noon(4) + DAY / 2, week.noon(6)).0, 2_160);
    assert_eq!(
        calls(week.noon(1), week.noon(1) + MINUTE),
        (1_620, week.start_ms + DAY, week.start_ms + 2 * DAY)
    );
    let pool = week.review(Period::ALL, None, u64::MAX);
    assert_eq!(pool.cause, Some(Cause::InputTokens));
    assert!(pool.evidence[0].contains("Only sums are left"), "{:?}", pool.evidence);
}
