//! Made afresh for each scrape, so that a series ends with the limit that it describes.

use std::sync::atomic::AtomicU64;

use paceline_core::Dimension;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use super::{
    add,
    labels::{self, Labels, PoolLabels, Standing, Tagged, tagged},
};
use crate::admin::Snapshot;

pub type Gauge = prometheus_client::metrics::gauge::Gauge<f64, AtomicU64>;
type ByPool = Family<PoolLabels, Gauge>;
type ByBudget = Family<(PoolLabels, [(&'static str, &'static str); 2]), Gauge>;

pub fn of(snapshot: &Snapshot, labels: &Labels) -> Registry {
    let mut registry = Registry::with_prefix("paceline");
    let to = &mut registry;
    let journal = &snapshot.journal;
    add::<Gauge>(to, "observing", "1 if calls are only recorded, not paced")
        .set(snapshot.is_observing.into());
    add::<Gauge>(to, "reload_failed", "1 if the last reload failed, so that older settings are in use")
        .set(snapshot.has_reload_failed.into());
    add::<Gauge>(to, "dead_letters", "Dead letters that are open").set(journal.open_letters as f64);
    add::<Gauge>(to, "journal_healthy", "0 while the journal cannot be written")
        .set(journal.problem.is_none().into());
    add::<Counter>(to, "journal_unwritten", "Rows that could not be written").inc_by(journal.unwritten);
    add::<Counter>(to, "unknown_tokens", "Requests refused for lack of a known token")
        .inc_by(snapshot.unknown_tokens);
    super::tenants::add_gauges(to, &snapshot.tenants);
    let fleet = snapshot.fleet.as_ref();
    add::<Gauge>(to, "fleet_degraded", "1 while Redis does not answer, and this node keeps to its share")
        .set(fleet.is_some_and(|fleet| fleet.is_degraded).into());
    add::<Gauge>(to, "fleet_nodes", "The nodes that share the quota, this one included, or 0 with no fleet")
        .set(fleet.map_or(0, |fleet| fleet.nodes.len()) as f64);

    let waiting: ByPool = add(to, "queue_depth", "Calls that wait for their turn");
    let in_flight: ByPool = add(to, "in_flight", "Calls that the API is working on");
    let most_in_flight: ByPool = add(to, "in_flight_limit", "The organization's cap on calls in flight");
    let binding: Family<Tagged, Gauge> = add(to, "binding", "1 for the limit that holds the pool back now");
    let headroom: ByBudget = add(to, "headroom_ratio", "What is left of a budget, from 0 to 1");
    let limit: ByBudget = add(to, "rate_limit", "A budget's limit for one minute");
    let outside: ByBudget = add(to, "outside_ratio", "The share of a limit spent by other clients");
    let ramp: ByBudget = add(to, "ramp_allowance", "What a ramp allows in one minute, while under the limit");

    for pool in &snapshot.pools {
        let standing = if pool.budgets.is_empty() { Standing::Unproven } else { Standing::Served };
        let own = labels.of(&pool.organization, &pool.pool, standing);
        let summed = own.clone().unwrap_or_else(labels::other);
        waiting.get_or_create(&summed).inc_by(pool.waiting as f64);
        in_flight.get_or_create(&summed).inc_by(pool.in_flight as f64);
        let Some(own) = own else { continue };
        if let Some(most) = pool.most_in_flight {
            most_in_flight.get_or_create(&own).set(most.into());
        }
        if let Some(cause) = pool.binding {
            binding.get_or_create(&tagged(&own, "cause", cause.name())).set(1.0);
        }
        // Workspaces share their series, and the one with the least left is written last.
        let mut budgets: Vec<_> = pool.budgets.iter().collect();
        budgets.sort_by(|a, b| b.headroom.total_cmp(&a.headroom));
        for budget in budgets {
            let scope = if budget.workspace.is_some() { "workspace" } else { "organization" };
            let series = (own.clone(), [("budget", name(budget.dimension)), ("scope", scope)]);
            headroom.get_or_create(&series).set(budget.headroom);
            limit.get_or_create(&series).set(budget.limit);
            outside.get_or_create(&series).set(budget.outside_share);
            if let Some(allowance) = budget.ramp_allowance {
                ramp.get_or_create(&series).set(allowance);
            }
        }
    }
    registry
}

fn name(dimension: Dimension) -> &'static str {
    ["requests", "input_tokens", "output_tokens", "tokens"][dimension as usize]
}
