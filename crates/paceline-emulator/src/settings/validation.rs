//! Which settings can be used.

use super::{LONGEST_REPLY, OutageKind, Settings};

/// A setting that cannot be used. The message names the flag and what it takes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSetting(String);

pub(super) fn check(settings: &Settings) -> Result<(), InvalidSetting> {
    // The upper bounds keep every sum and every `Duration` far from overflow.
    const MOST: f64 = 1e12;
    const DAY: f64 = 86_400.0;
    let count = |n: Option<u64>| n.map(|n| n as f64);
    let ranges = [
        ("rpm", count(Some(settings.rpm)), 1.0, MOST),
        ("itpm", count(Some(settings.itpm)), 1.0, MOST),
        ("otpm", count(Some(settings.otpm)), 1.0, MOST),
        ("request-burst-seconds", Some(settings.request_burst_seconds), 0.0, 600.0),
        ("token-burst-seconds", Some(settings.token_burst_seconds), 0.0, 600.0),
        ("input-estimate", Some(settings.input_estimate), 0.0, 10.0),
        ("concurrency", count(settings.concurrency), 1.0, MOST),
        ("slot-lag-seconds", Some(settings.slot_lag_seconds), 0.0, 600.0),
        ("workspace-tpm", count(settings.workspace_tpm), 1.0, MOST),
        ("header-lag-seconds", Some(settings.header_lag_seconds), 0.0, 600.0),
        ("input-ramp-step", count(settings.input_ramp_step), 1.0, MOST),
        ("output-ramp-step", count(settings.output_ramp_step), 1.0, MOST),
        ("ramp-memory-seconds", Some(settings.ramp_memory_seconds), 0.0, DAY),
        ("ramp-half-life-seconds", Some(settings.ramp_half_life_seconds), 1.0, DAY),
        ("outside-share", Some(settings.outside_share), 0.0, 1.0),
        ("outside-burst-seconds", settings.outside_burst_seconds, 0.1, DAY),
        ("overload-chance", Some(settings.overload_chance), 0.0, 1.0),
        ("server-error-chance", Some(settings.server_error_chance), 0.0, 1.0),
        ("refusal-chance", Some(settings.refusal_chance), 0.0, 1.0),
        ("fixed-wait-seconds", count(settings.fixed_wait_seconds), 0.0, DAY),
        ("outage-seconds", settings.outage_seconds, 0.0, DAY),
        ("outage-after-seconds", Some(settings.outage_after_seconds), 0.0, DAY),
        ("stream-error-chance", Some(settings.stream_error_chance), 0.0, 1.0),
        ("broken-stream-chance", Some(settings.broken_stream_chance), 0.0, 1.0),
        ("batch-seconds", Some(settings.batch_seconds), 0.0, 1e9),
        ("batch-expiry-seconds", Some(settings.batch_expiry_seconds), 0.0, DAY),
        ("batch-cancel-seconds", Some(settings.batch_cancel_seconds), 0.0, DAY),
        ("batch-answer-seconds", Some(settings.batch_answer_seconds), 0.0, DAY),
        ("batch-error-chance", Some(settings.batch_error_chance), 0.0, 1.0),
        ("first-token-seconds", Some(settings.first_token_seconds), 0.0, DAY),
        ("tokens-per-second", Some(settings.tokens_per_second), 0.1, 1e9),
        ("reply-tokens", count(Some(settings.reply_tokens)), 1.0, LONGEST_REPLY as f64),
    ];
    let changes = settings.limit_change.iter().flat_map(|change| {
        [
            ("limit-change's time", Some(change.seconds), 0.0, DAY),
            ("limit-change's factor", Some(change.factor), 0.001, 1_000.0),
        ]
    });
    let strays = settings.stray.iter().map(|stray| ("stray's time", Some(stray.seconds), 0.0, DAY));
    for (flag, value, least, most) in ranges.into_iter().chain(changes).chain(strays) {
        if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
            return Err(InvalidSetting(format!("--{flag} is {value}; set it between {least} and {most}")));
        }
    }

    let outside_bursts = settings.outside_burst_seconds.is_some();
    let has_outage = settings.outage_seconds.is_some();
    let needs = [
        (
            "input-ramp-floor",
            settings.input_ramp_floor > 0,
            "input-ramp-step",
            settings.input_ramp_step.is_some(),
        ),
        (
            "output-ramp-floor",
            settings.output_ramp_floor > 0,
            "output-ramp-step",
            settings.output_ramp_step.is_some(),
        ),
        ("outside-burst-seconds", outside_bursts, "outside-share", settings.outside_share > 0.0),
        ("outside-greedy", settings.outside_greedy, "outside-share", settings.outside_share > 0.0),
        ("outage-after-seconds", settings.outage_after_seconds > 0.0, "outage-seconds", has_outage),
        ("outage-kind", settings.outage_kind != OutageKind::Overloaded, "outage-seconds", has_outage),
    ];
    for (flag, is_set, other, other_is_set) in needs {
        if is_set && !other_is_set {
            return Err(InvalidSetting(format!("--{flag} does nothing alone; also set --{other}")));
        }
    }
    Ok(())
}
