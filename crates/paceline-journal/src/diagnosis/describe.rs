//! Causes in words, and the whole diagnosis as text.

use std::fmt;

use paceline_core::Cause;

use super::{Diagnosis, PoolDiagnosis};
use crate::text::{clock_times, count, printable, span};

pub fn limit_name(cause: Cause) -> &'static str {
    match cause {
        Cause::Requests => "the request limit",
        Cause::InputTokens => "the input token limit",
        Cause::OutputTokens => "the output token limit",
        Cause::Workspace => "a workspace's limit",
        Cause::Ramp => "a ramp limit",
        Cause::Concurrency => "a limit on calls in flight",
        Cause::Overloaded => "the API's overload",
        Cause::ServerError => "server errors",
        Cause::Unreachable => "an unreachable upstream",
        Cause::Unknown => "a limit that the API does not name",
        Cause::SpendCap => "the spend cap",
        Cause::Oversize => "prompts larger than the whole input limit",
        Cause::NotEntitled => "a feature that the account may not use",
        Cause::Subscription => "the subscription's quota",
        Cause::Interrupted => "broken connections",
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pools.is_empty() {
            return writeln!(f, "No calls were recorded in this time, so there is nothing to diagnose.");
        }
        let is_one_organization =
            self.pools.iter().all(|pool| pool.organization == self.pools[0].organization);
        let names = self.pools.iter().map(|pool| {
            let organization =
                if is_one_organization { String::new() } else { format!(" ({})", pool.organization) };
            printable(&format!("{}{organization}", pool.pool))
        });
        for (name, pool) in names.clone().zip(&self.pools) {
            let judged = pool.spells.iter().find(|spell| spell.is_judged);
            let when = judged.map(|spell| format!("from {}, ", clock_times(spell.from_ms, spell.to_ms)));
            writeln!(f, "{name}: {}{}", when.unwrap_or_default(), printable(&pool.verdict))?;
        }
        names.zip(&self.pools).try_for_each(|(name, pool)| write_details(f, &name, pool))
    }
}

fn write_details(f: &mut fmt::Formatter<'_>, name: &str, pool: &PoolDiagnosis) -> fmt::Result {
    if !pool.spells.is_empty() {
        writeln!(f, "\nBusy spells of {name}")?;
    }
    for spell in &pool.spells {
        let length = span((spell.to_ms - spell.from_ms) as f64 / 1e3);
        write_item(f, &format!("{} ({length}): {}", clock_times(spell.from_ms, spell.to_ms), spell.verdict))?;
    }
    if pool.spells_left_out > 0 {
        write_item(
            f,
            &format!(
                "{} too. Narrow the period to see them.",
                count(pool.spells_left_out as u64, "milder spell")
            ),
        )?;
    }
    let is_one_spells = pool.spells.iter().any(|spell| spell.is_judged);
    writeln!(f, "\nEvidence for {name}{}", if is_one_spells { ", from its worst spell" } else { "" })?;
    pool.evidence.iter().try_for_each(|line| write_item(f, line))?;
    if !pool.remedies.is_empty() {
        writeln!(f, "\nWhat to change for {name}")?;
    }
    pool.remedies.iter().try_for_each(|remedy| write_item(f, &remedy.text))
}

fn write_item(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    let options = textwrap::Options::new(100).initial_indent("  - ").subsequent_indent("    ");
    writeln!(f, "{}", textwrap::fill(&printable(text), options))
}
