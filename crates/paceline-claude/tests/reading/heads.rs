use paceline_claude::read_head;
use paceline_core::{Dimension, Head, Reading};

use crate::{budget, hasher, headers};

const DATE: &str = "date: Thu, 31 Dec 2026 12:00:00 GMT\n";

fn head(lines: &str) -> Head {
    read_head(&headers(lines), false, &hasher())
}

#[test]
fn a_reset_is_strict_rfc_3339_read_against_the_date() {
    for (reset, seconds) in [
        ("2026-12-31T12:00:05Z", Some(5.0)),
        ("2026-12-31T13:00:05.250+01:00", Some(5.25)),
        ("2026-12-31T11:59:53Z", Some(-7.0)),
        ("2026-12-31T12:15:01Z", None),
        ("2026-12-31T09:59:59Z", None),
        ("1970-01-01T00:00:00Z", None),
        ("2026-12-31T12:00:05", None),
        ("20261231T120005Z", None),
        ("2026-12-31T12:01Z", None),
        ("2026", None),
    ] {
        assert_eq!(
            head(&format!("{DATE}arl-requests-reset: {reset}")).readings[0].full_in,
            seconds,
            "{reset}"
        );
    }
    assert_eq!(head("arl-requests-reset: 2026-12-31T12:00:05Z").readings[0].full_in, None);
}

#[test]
fn absurd_figures_are_absent() {
    for (limit, remaining, expected) in [
        ("30000", "45000", (Some(30_000), Some(30_000))),
        ("30000", "-1", (Some(30_000), None)),
        ("lots", "2000", (None, Some(2000))),
        ("1000000000001", "NaN", (None, None)),
        ("0", "0", (None, None)),
        ("99", "99", (None, None)),
    ] {
        let lines = format!("arl-input-tokens-limit: {limit}\narl-input-tokens-remaining: {remaining}");
        let reading = head(&lines).readings[Dimension::InputTokens as usize];
        assert_eq!((reading.limit, reading.remaining), expected, "{lines}");
    }
    assert_eq!(head(&budget("requests", 4, 5)).headroom(), Some(0.8));
}

#[test]
fn the_combined_family_counts_only_when_it_cannot_be_a_sum() {
    let (input, output) = (budget("input-tokens", 0, 200_000), budget("output-tokens", 80_000, 80_000));
    for (parts, limit, is_budget) in [
        (input.clone() + &output, 280_000, false),
        (input.clone() + &output, 250_000, true),
        (input.clone() + &budget("output-tokens", 40_000, 80_000), 80_000, false),
        (input.clone(), 280_000, false),
        (input, 50_000, true),
        ("arl-input-tokens-limit: junk\n".to_owned(), 280_000, false),
        (String::new(), 280_000, true),
    ] {
        let reading =
            head(&(parts.clone() + &budget("tokens", 40_000, limit))).readings[Dimension::Tokens as usize];
        assert_eq!(reading != Reading::default(), is_budget, "{parts} {limit}");
    }
}

#[test]
fn fast_mode_reads_its_own_families() {
    let lines = budget("input-tokens", 1000, 2000)
        + &budget("requests", 1, 2)
        + "anthropic-fast-input-tokens-limit: 500";
    let limits = read_head(&headers(&lines), true, &hasher()).readings.map(|reading| reading.limit);
    assert_eq!(limits, [None, Some(500), None, None]);
}

#[test]
fn a_head_names_its_owner_and_whether_it_is_a_subscription() {
    let lines =
        "anthropic-organization-id: org\nanthropic-workspace-id: wrkspc_1\narl-unified-status: allowed\n";
    let Head { organization, workspace, subscription, .. } = head(lines);
    assert_eq!([organization, workspace], ["org", "wrkspc_1"].map(|id| Some(hasher().digest(id.as_bytes()))));
    assert!(subscription);
    assert!(!head(&(budget("requests", 1, 2) + lines)).subscription);
}
