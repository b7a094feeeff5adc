use std::time::Duration;

use paceline_core::*;

/// No two fields are alike, so that two columns cannot change places unseen.
pub fn sample(ended_ms: u64) -> Record {
    let families = ["requests", "input-tokens", "output-tokens", "tokens"].into_iter();
    let figures = [("limit", "2000000"), ("remaining", "1999000"), ("reset", "2027-01-01T00:00:00Z")];
    let limit_headers = families
        .flat_map(|family| figures.map(|(figure, value)| format!(r#""{family}-{figure}":"{value}","#)));
    let attempt = Attempt {
        pool: "sonnet".into(),
        organization: Digest(u64::MAX),
        workspace: Digest(u64::MAX / 2),
        key: Digest(u64::MAX / 3),
        account: Digest(u64::MAX / 4),
        priority: Priority::Background,
        fingerprint: Digest(u64::MAX / 5),
        number: 2,
        sdk_retries: 3,
        streamed: true,
        max_tokens: Some(4),
        queued: Duration::from_micros(5),
        waited_for: Some(Cause::OutputTokens),
        duration: Duration::from_micros(6),
        first_token: None,
        in_flight: 7,
        estimated_input: 8,
        estimated_output: 9,
        tokens: Some(Tokens { input: 10, cache_write: 11, cache_read: 12, output: 13 }),
        cache_reads_count: false,
        repeated_tokens: 14,
        cache_miss: Some(CacheMiss::BreakpointTooLate),
        readings: [20, 30, 40, 50].map(|base| Reading {
            limit: Some(base),
            remaining: Some(base - 1),
            full_in: Some(base as f64 / -8.0),
        }),
        outside: [0.125, 0.25, 0.5],
        fate: Fate::Failed(Cause::Ramp),
        retry_after: Some(Duration::from_secs(15)),
        refused_on: Some(Dimension::InputTokens),
        ramp: RampFigures { allowance: Some(16), step: Some(17), by_clock_minute: true },
        held_by_setting: false,
    };
    let details = Details {
        cost_usd: None,
        auto_cache: None,
        auto_cache_saved_usd: None,
        model: "claude-sonnet-5".into(),
        tenant: Some("acme".into()),
        status: Some(429),
        organization_id: Some("org-1".into()),
        workspace_id: Some("wrkspc_1".into()),
        request_id: Some("req_1".into()),
        limit_headers: Some(format!(r#"{{{}"retry-after":"7"}}"#, limit_headers.collect::<String>())),
        message: Some("Slow down.".into()),
    };
    Record { ended_ms, call: 0, attempt, details }
}
