//! Series by tenant. Only the configured ones have any, so callers cannot multiply them.

use std::sync::Arc;

use paceline_core::{Record, TenantStatus};
use paceline_journal::sums::{Sum, Use};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use super::{Dollars, WAIT_SECONDS, add, gauges::Gauge, register};

type Tenant = [(&'static str, Arc<str>); 1];
type Tagged = (Tenant, [(&'static str, &'static str); 1]);

fn labels(name: &Arc<str>) -> Tenant {
    [("tenant", paceline_journal::text::printable(name).into())]
}

pub struct TenantMetrics {
    attempts: Family<Tagged, Counter>,
    tokens: Family<Tagged, Counter>,
    cost: Family<Tenant, Dollars>,
    waits: Family<Tenant, Histogram>,
}

impl TenantMetrics {
    pub fn new(to: &mut Registry) -> Self {
        Self {
            attempts: add(to, "tenant_attempts", "A tenant's attempts and unsent calls, by how they ended"),
            tokens: add(to, "tenant_tokens", "A tenant's tokens, as replies stated them"),
            cost: add(to, "tenant_cost_usd", "What a tenant's calls through this node cost, in US dollars"),
            waits: register(
                to,
                "tenant_queue_seconds",
                "How long a tenant's attempts waited for their turn",
                Family::<_, _>::new_with_constructor(|| Histogram::new(WAIT_SECONDS)),
            ),
        }
    }

    pub fn add(&self, record: &Record) {
        if record.attempt.account == record.attempt.key {
            return;
        }
        let (_, key, used) = Use::of(record);
        let tenant = labels(&key.tenant);
        let outcomes = [
            ("finished", used.calls),
            ("refused", used.refusals),
            ("failed", used.failures),
            ("turned_away", used.turned_away),
            ("over_budget", used.over_budget),
            ("abandoned", used.abandoned),
        ];
        for (outcome, count) in outcomes {
            self.attempts.get_or_create(&(tenant.clone(), [("outcome", outcome)])).inc_by(count);
        }
        let tokens = [
            ("input", used.input_tokens),
            ("cache_write", used.cache_write_tokens),
            ("cache_read", used.cache_read_tokens),
            ("output", used.output_tokens),
        ];
        for (kind, count) in tokens {
            self.tokens.get_or_create(&(tenant.clone(), [("kind", kind)])).inc_by(count);
        }
        self.cost.get_or_create(&tenant).inc_by(used.priced_cost_usd);
        if record.attempt.number > 0 {
            self.waits.get_or_create(&tenant).observe(used.waited_seconds);
        }
    }
}

pub fn add_gauges(to: &mut Registry, tenants: &[TenantStatus]) {
    let spent: Family<Tagged, Gauge> =
        add(to, "tenant_spent_usd", "What counts against a tenant's budget, over the whole fleet");
    let budget: Family<Tagged, Gauge> =
        add(to, "tenant_budget_usd", "A tenant's budget for a day or a month (UTC)");
    let in_flight: Family<Tenant, Gauge> =
        add(to, "tenant_in_flight", "A tenant's calls at the API, over the whole fleet");
    for tenant in tenants {
        in_flight.get_or_create(&labels(&tenant.name)).set(tenant.in_flight.into());
        let periods = [
            ("day", tenant.spent_today_usd, tenant.daily_budget_usd),
            ("month", tenant.spent_this_month_usd, tenant.monthly_budget_usd),
        ];
        for (period, spent_usd, budget_usd) in periods {
            let series = (labels(&tenant.name), [("period", period)]);
            spent.get_or_create(&series).set(spent_usd);
            if let Some(usd) = budget_usd {
                budget.get_or_create(&series).set(usd);
            }
        }
    }
}
