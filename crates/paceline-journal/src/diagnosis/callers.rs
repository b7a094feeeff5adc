//! Who used a pool, and who waited for it.

use std::collections::{BTreeMap, HashMap};

use paceline_core::{Cause, Dimension, Priority, Record};

use super::{TenantUse, limit_name, masked, tally::Sum};
use crate::text::{count, span};

const MOST_TENANTS: usize = 10_000;
const TENANTS_SHOWN: usize = 20;
const WAITERS_SHOWN: usize = 5;
const OTHERS: &str = "others";

#[derive(Debug, Default)]
struct Waits {
    seconds: Sum,
    longest: f64,
    by_cause: BTreeMap<Cause, f64>,
}

#[derive(Debug, Default)]
struct Tenant {
    used: TenantUse,
    waits: BTreeMap<Priority, Waits>,
}

#[derive(Debug, Default)]
pub(super) struct Callers(HashMap<String, Tenant>);

impl Callers {
    fn tenant_of(&mut self, Record { attempt, details, .. }: &Record) -> &mut Tenant {
        let name = details.tenant.as_deref().map_or_else(|| masked("key", attempt.key), str::to_owned);
        let has_room = self.0.len() < MOST_TENANTS || self.0.contains_key(&name);
        self.0.entry(if has_room { name } else { OTHERS.into() }).or_default()
    }

    /// `input` is what counted against the limit.
    pub fn add_use(&mut self, record: &Record, input_tokens: u64, output_tokens: u64) {
        let cache_read_tokens = record.attempt.tokens.map_or(0, |tokens| tokens.cache_read);
        let used =
            TenantUse { attempts: 1, input_tokens, cache_read_tokens, output_tokens, ..TenantUse::default() };
        add(&mut self.tenant_of(record).used, &used);
    }

    pub fn add_wait(&mut self, record: &Record, cause: Cause, seconds: f64) {
        let waits = self.tenant_of(record).waits.entry(record.attempt.priority).or_default();
        waits.seconds.add(seconds);
        waits.longest = waits.longest.max(seconds);
        *waits.by_cause.entry(cause).or_default() += seconds;
    }

    /// By their share of the budget that binds or, if none does, of the one that they use most of.
    pub fn heaviest(&self, binding: Option<Dimension>) -> Vec<TenantUse> {
        let mut all = TenantUse::default();
        self.0.values().for_each(|tenant| add(&mut all, &tenant.used));
        let share_of = |used: &TenantUse, dimension| {
            let [own, whole] = [used, &all].map(|used| match dimension {
                Dimension::Requests => used.attempts as f64,
                Dimension::InputTokens => used.input_tokens as f64,
                Dimension::OutputTokens => used.output_tokens as f64,
                Dimension::Tokens => used.input_tokens as f64 + used.output_tokens as f64,
            });
            own / whole.max(1.0)
        };
        let ranked = |(name, Tenant { used, .. }): (&String, &Tenant)| {
            let largest =
                || share_of(used, Dimension::InputTokens).max(share_of(used, Dimension::OutputTokens));
            let share = binding.map_or_else(largest, |dimension| share_of(used, dimension));
            TenantUse { tenant: name.clone(), share, ..*used }
        };
        let mut tenants: Vec<_> = self.0.iter().map(ranked).filter(|used| used.attempts > 0).collect();
        tenants.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.tenant.cmp(&b.tenant)));
        let rest = tenants.split_off(tenants.len().min(TENANTS_SHOWN));
        if !rest.is_empty() {
            let mut others = TenantUse { tenant: count(rest.len() as u64, "other"), ..TenantUse::default() };
            rest.iter().for_each(|used| add(&mut others, used));
            tenants.push(others);
        }
        tenants
    }

    /// The highest priority first, since people wait there.
    pub fn who_waited(&self) -> Vec<String> {
        let of_tenants = self.0.iter().flat_map(|(name, tenant)| {
            tenant.waits.iter().map(move |(priority, waits)| (name, priority, waits))
        });
        let mut waiters: Vec<_> = of_tenants.collect();
        waiters.sort_by(|a, b| {
            a.1.cmp(b.1).then(b.2.seconds.total.total_cmp(&a.2.seconds.total)).then(a.0.cmp(b.0))
        });
        let describe = |&(name, priority, waits): &(&String, &Priority, &Waits)| {
            let cause = waits
                .by_cause
                .iter()
                .max_by(|a, b| a.1.total_cmp(b.1))
                .map_or(Cause::Unknown, |(&cause, _)| cause);
            format!(
                "The {} calls of \"{name}\" waited {}, mostly for {}: {} on average, and {} at most.",
                priority.name(),
                count(waits.seconds.count, "time"),
                limit_name(cause),
                span(waits.seconds.mean()),
                span(waits.longest),
            )
        };
        let mut lines: Vec<_> = waiters.iter().take(WAITERS_SHOWN).map(describe).collect();
        if let more @ 1.. = waiters.len().saturating_sub(WAITERS_SHOWN) {
            lines.push(format!("{} waited too; --tenant shows one.", count(more as u64, "other")));
        }
        lines
    }

    /// The one priority at which calls waited, if there was only one.
    pub fn only_waiting_priority(&self) -> Option<Priority> {
        let mut priorities = self.0.values().flat_map(|tenant| tenant.waits.keys().copied());
        priorities.next().filter(|&first| priorities.all(|other| other == first))
    }
}

fn add(sum: &mut TenantUse, other: &TenantUse) {
    sum.attempts += other.attempts;
    sum.input_tokens = sum.input_tokens.saturating_add(other.input_tokens);
    sum.cache_read_tokens = sum.cache_read_tokens.saturating_add(other.cache_read_tokens);
    sum.output_tokens = sum.output_tokens.saturating_add(other.output_tokens);
    sum.share += other.share;
}
