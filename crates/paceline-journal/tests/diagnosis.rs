//! Findings that need no whole run to show. The simulator's tests cover the causes.

mod sample;

use std::time::Duration;

use paceline_core::*;
use paceline_journal::diagnosis::{Diagnoser, Diagnosis};

fn finished(call: u64) -> Record {
    let attempt = Attempt {
        fingerprint: Digest(call),
        number: 1,
        sdk_retries: 0,
        waited_for: None,
        duration: Duration::from_millis(100),
        tokens: Some(Tokens { input: 1_000, output: 100, ..Tokens::default() }),
        repeated_tokens: 0,
        cache_miss: None,
        readings: Default::default(),
        outside: [0.0; 3],
        fate: Fate::Finished,
        ..sample::sample(0).attempt
    };
    let details = Details { organization_id: Some("org-in-the-clear".into()), ..Details::default() };
    Record { ended_ms: 1_800_000_000_000 + 1_000 * call, call, attempt, details }
}

/// A hundred calls, a second apart.
fn diagnose(change: impl Fn(u64, &mut Record)) -> Diagnosis {
    let mut diagnoser = Diagnoser::default();
    for call in 0..100 {
        let mut record = finished(call);
        change(call, &mut record);
        diagnoser.add(&record);
    }
    diagnoser.finish()
}

fn figure(diagnosis: &Diagnosis, kind: &str, name: &str) -> Option<f64> {
    diagnosis.pools[0].remedies.iter().find(|remedy| remedy.kind == kind).map(|remedy| remedy.figures[name])
}

fn held_for_input(attempt: &mut Attempt) {
    (attempt.waited_for, attempt.queued) = (Some(Cause::InputTokens), Duration::from_secs(10));
    attempt.readings[1] = Reading { limit: Some(60_000), remaining: Some(1_000), full_in: None };
}

#[test]
fn it_says_when_nothing_binds_and_when_the_evidence_is_thin() {
    assert_eq!(diagnose(|_, _| {}).pools[0].verdict, "nothing binds.");
    let mut diagnoser = Diagnoser::default();
    diagnoser.add(&finished(0));
    assert_eq!(diagnoser.finish().pools[0].verdict, "nothing binds, but the evidence is thin (1 attempt).");
    assert!(Diagnoser::default().finish().to_string().starts_with("No calls"));
}

#[test]
fn an_sdks_retries_alone_are_not_stacking_but_a_loop_around_them_is() {
    let stacked = |tries_of_sdk| {
        let diagnosis = diagnose(|call, Record { attempt, .. }| {
            (attempt.fingerprint, attempt.sdk_retries) = (Digest(call / 6), (call % tries_of_sdk) as u32);
            (attempt.fate, attempt.tokens) = (Fate::Failed(Cause::Overloaded), None);
        });
        figure(&diagnosis, "stacked_retries", "calls")
    };
    assert_eq!((stacked(6), stacked(3)), (None, Some(17.0)));
}

#[test]
fn identical_prompts_are_not_taken_for_a_retry_loop() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        (attempt.fingerprint, attempt.sdk_retries) = (Digest(0), [0, 0, 1, 1, 2, 2][call as usize % 6]);
        (attempt.fate, attempt.tokens) = (Fate::Failed(Cause::Overloaded), None);
    });
    assert_eq!(figure(&diagnosis, "stacked_retries", "calls"), None);
}

#[test]
fn a_spend_cap_is_named_though_earlier_calls_outlive_its_refusal() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| match call {
        95 => (attempt.fate, attempt.tokens) = (Fate::Failed(Cause::SpendCap), None),
        96.. => attempt.duration = Duration::from_secs(10),
        _ => {}
    });
    assert_eq!(diagnosis.pools[0].cause, Some(Cause::SpendCap));
}

#[test]
fn streams_that_empty_the_output_budget_after_their_headers_are_seen() {
    let cause = |output| {
        let diagnosis = diagnose(|_, Record { attempt, .. }| {
            attempt.readings[2] = Reading { limit: Some(8_000), remaining: Some(8_000), full_in: None };
            attempt.tokens = Some(Tokens { output, ..Tokens::default() });
        });
        diagnosis.pools[0].cause
    };
    assert_eq!((cause(130), cause(500)), (None, Some(Cause::OutputTokens)));
}

#[test]
fn a_concurrency_cap_is_measured_across_an_organizations_pools() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        (attempt.pool, attempt.duration) =
            (["a", "b", "c"][call as usize % 3].into(), Duration::from_secs(6));
        if call < 3 {
            (attempt.fate, attempt.tokens) = (Fate::Failed(Cause::Concurrency), None);
        }
    });
    assert_eq!(figure(&diagnosis, "concurrency", "calls_in_flight"), Some(6.0));
}

#[test]
fn tokens_of_replies_that_nobody_received_are_added_up() {
    let diagnosis = diagnose(|call, record| {
        record.attempt.fate = if call < 10 { Fate::Abandoned } else { Fate::Finished }
    });
    assert_eq!(figure(&diagnosis, "undelivered_replies", "tokens"), Some(11_000.0));
}

#[test]
fn a_spent_budget_has_a_remedy() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        if call < 10 {
            attempt.number = 0;
            attempt.tokens = None;
            attempt.fate = Fate::TurnedAway(paceline_core::Shed::DailyBudget);
        }
    });
    assert_eq!(figure(&diagnosis, "raise_budget", "calls"), Some(10.0));
}

#[test]
fn one_prompt_that_can_never_fit_has_a_remedy_whatever_binds() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        held_for_input(attempt);
        if call == 50 {
            attempt.fate = Fate::Failed(Cause::Oversize);
        }
    });
    assert_eq!(diagnosis.pools[0].cause, Some(Cause::InputTokens));
    assert_eq!(figure(&diagnosis, "oversize", "failures"), Some(1.0));
}

#[test]
fn the_operators_own_ceiling_is_not_blamed_on_the_api() {
    let diagnosis = diagnose(|_, Record { attempt, .. }| {
        (attempt.waited_for, attempt.queued, attempt.held_by_setting) =
            (Some(Cause::Requests), Duration::from_secs(5), true);
    });
    assert_eq!(diagnosis.pools[0].remedies[0].kind, "raise_setting");
}

#[test]
fn misses_large_contexts_and_heavy_tenants_are_named_and_their_text_stays_text() {
    let diagnosis = diagnose(|call, Record { attempt, details, .. }| {
        held_for_input(attempt);
        let is_large = call.is_multiple_of(10);
        attempt.tokens = Some(Tokens { input: if is_large { 9_000 } else { 1_000 }, ..Tokens::default() });
        attempt.cache_miss = is_large.then_some(CacheMiss::Expired);
        details.tenant = Some(if is_large { "big\u{1b}[2J" } else { "small" }.into());
    });
    for kind in ["cache_expired", "trim_contexts", "heaviest_tenants"] {
        assert_eq!(figure(&diagnosis, kind, "input_share"), Some(0.5), "{kind}");
    }
    let text = diagnosis.to_string();
    assert!(text.starts_with("sonnet: bound by the input token limit of 60,000 a minute."));
    assert!(text.contains("big") && !text.contains('\u{1b}') && !text.contains("in-the-clear"));
}

#[test]
fn attempts_from_before_the_organization_was_named_join_its_pool() {
    let diagnosis = diagnose(|call, record| {
        if call < 3 {
            (record.attempt.organization, record.details.organization_id) = (record.attempt.key, None);
        }
    });
    assert_eq!(diagnosis.pools.iter().map(|pool| pool.attempts).collect::<Vec<_>>(), [100]);
}

#[test]
fn a_year_of_records_in_any_order_makes_a_short_timeline_with_nothing_lost() {
    let diagnosis = diagnose(|call, record| record.ended_ms += call * 37 % 100 * 315_360_000);
    let steps = &diagnosis.pools[0].timeline.steps;
    assert!(steps.len() <= 240);
    assert_eq!(steps.iter().map(|step| step.attempts).sum::<u64>(), 100);
}

#[test]
fn gateways_with_their_own_secrets_are_judged_as_one() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        (attempt.organization, attempt.key) = (Digest(call % 3), Digest(10 + call % 3));
        // Each has two of the six calls in flight, and takes the rest for a stranger's.
        (attempt.duration, attempt.in_flight, attempt.outside) = (Duration::from_secs(6), 2, [0.67; 3]);
        (attempt.waited_for, attempt.queued) = (Some(Cause::OutputTokens), Duration::from_secs(10));
        attempt.readings[2] = Reading { limit: Some(3_000), remaining: Some(0), full_in: None };
    });
    assert_eq!(diagnosis.pools.iter().map(|pool| pool.attempts).collect::<Vec<_>>(), [100]);
    assert!(diagnosis.to_string().contains("there were up to 6."), "{diagnosis}");
    assert_eq!(figure(&diagnosis, "outside_traffic", "share"), None);
}

#[test]
fn the_workspace_that_is_bound_is_named_with_its_own_limit() {
    let diagnosis = diagnose(|call, Record { attempt, details, .. }| {
        let (name, limit) = if call % 2 == 0 { ("bound", 60_000) } else { ("free", 10_000) };
        details.workspace_id = Some(name.into());
        attempt.readings[3] = Reading { limit: Some(limit), remaining: Some(5_000), full_in: None };
        if name == "bound" {
            attempt.fate = Fate::Failed(Cause::Workspace);
        }
    });
    let text = diagnosis.to_string();
    assert!(text.contains("The workspace bound had 50 attempts held or refused"), "{text}");
    assert!(text.contains("limit of 60,000 a minute") && !text.contains("10,000"), "{text}");
}

#[test]
fn waits_that_no_limit_caused_are_explained() {
    let for_cache = diagnose(|_, Record { attempt, .. }| {
        attempt.queued = Duration::from_secs(5);
        attempt.tokens = Some(Tokens { cache_read: 5_000, ..Tokens::default() });
    });
    assert!(for_cache.pools[0].evidence[1].starts_with("Calls waited 100 times for another to cache"));
    let as_precaution = diagnose(|_, Record { attempt, .. }| {
        attempt.priority = Priority::Background;
        attempt.max_tokens = Some(16_000);
        attempt.waited_for = Some(Cause::OutputTokens);
        attempt.queued = Duration::from_secs(19);
        attempt.readings[2] = Reading { limit: Some(80_000), remaining: Some(79_000), full_in: None };
    });
    assert_eq!(figure(&as_precaution, "lower_max_tokens", "max_tokens"), Some(16_000.0));
}

#[test]
fn an_sdks_retry_after_ours_is_not_the_programs_loop() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        attempt.fingerprint = Digest(call / 2);
        attempt.queued = Duration::ZERO;
        match call % 2 {
            0 => (attempt.number, attempt.fate) = (2, Fate::Failed(Cause::Overloaded)),
            _ => attempt.sdk_retries = 1,
        }
    });
    assert_eq!(figure(&diagnosis, "stacked_retries", "calls"), None);
}

#[test]
fn calls_that_were_turned_away_on_their_last_try_are_counted_apart() {
    let diagnosis = diagnose(|call, Record { attempt, .. }| {
        if call < 9 {
            attempt.number = 0;
            attempt.sdk_retries = call as u32 % 3;
            attempt.fate = Fate::TurnedAway(Shed::Deadline);
        }
    });
    assert!(diagnosis.to_string().contains("3 unsent calls had used the two retries"), "{diagnosis}");
}

#[test]
fn it_says_that_calls_turned_away_on_their_first_try_may_be_lost() {
    for reason in [Shed::Deadline, Shed::QueueFull, Shed::ShuttingDown] {
        let diagnosis = diagnose(|_, Record { attempt, .. }| {
            attempt.number = 0;
            attempt.fate = Fate::TurnedAway(reason);
        });
        assert!(diagnosis.to_string().contains("is lost unless its caller retries"), "{diagnosis}");
    }
}

#[test]
fn calls_that_are_interactive_already_are_not_told_to_be() {
    let advice = |priority| {
        let diagnosis = diagnose(|_, Record { attempt, .. }| {
            held_for_input(attempt);
            attempt.priority = priority;
        });
        let remedy = diagnosis.pools[0].remedies.iter().find(|remedy| remedy.kind == "priorities");
        remedy.unwrap().text.clone()
    };
    assert!(advice(Priority::Normal).contains("paceline-priority: interactive"));
    assert!(!advice(Priority::Interactive).contains("paceline-priority: interactive"));
}
