//! The fleet as a terminal shows it. Names come from other machines.

use std::fmt::{self, Formatter};

use paceline_journal::text::{number, printable};

use crate::{
    admin::{FleetUse, FleetView},
    print::table,
};

pub fn write_state(f: &mut Formatter<'_>, fleet: &FleetView) -> fmt::Result {
    if fleet.is_degraded {
        let pacing = if fleet.nodes.len() > 1 {
            "keeps to its share of the quota"
        } else {
            "paces as if it were alone"
        };
        writeln!(
            f,
            "Fleet: DEGRADED. Redis cannot be used, and the log says why. This node {pacing}.\n\
             Traffic flows. The other nodes are out of sight, so their figures are out of date."
        )
    } else {
        writeln!(f, "Fleet: coordinated. Budgets are the fleet's; each pool's queue is this node's own.")
    }
}

pub fn write_nodes(f: &mut Formatter<'_>, fleet: &FleetView) -> fmt::Result {
    let rows = fleet.nodes.iter().enumerate().map(|(index, node)| {
        let heard = if index == 0 { "this node".into() } else { format!("{:.0} s ago", node.silent_seconds) };
        [printable(&node.name), number(node.waiting as f64), number(node.in_flight as f64), heard]
    });
    writeln!(f, "\nNodes: {}", fleet.nodes.len())?;
    write_table(f, ["name", "waiting", "in flight", "last heard"], rows)?;
    fleet.pools.iter().try_for_each(|pool| write_use(f, pool))
}

fn write_use(f: &mut Formatter<'_>, pool: &FleetUse) -> fmt::Result {
    let row = |name: &str, per_minute: [f64; 3]| {
        let cell = |index: usize| match (per_minute[index], pool.limits[index]) {
            (used, Some(limit)) => format!("{} ({:.0}%)", number(used), 100.0 * used / limit),
            (used, None) => number(used),
        };
        [printable(name), cell(0), cell(1), cell(2)]
    };
    let parts = pool.nodes.iter().map(|node| row(&node.name, node.per_minute));
    writeln!(f, "\nThe fleet's use of {} ({}), a minute:", printable(&pool.pool), pool.organization)?;
    let heads = ["", "requests", "input tokens", "output tokens"];
    write_table(f, heads, [row("all nodes", pool.per_minute)].into_iter().chain(parts))
}

fn write_table(
    f: &mut Formatter<'_>,
    heads: [&str; 4],
    rows: impl Iterator<Item = [String; 4]>,
) -> fmt::Result {
    table(heads, rows, 1).lines().try_for_each(|line| writeln!(f, "  {line}"))
}
