//! The status as a terminal shows it.

use std::fmt::{self, Display, Formatter};

use jiff::Timestamp;
use paceline_core::TenantStatus;
use paceline_journal::text::{count, dollars, number, printable};

use super::{Report, fleet};
use crate::admin::{BudgetView, JournalView, PoolView};

const BAR_WIDTH: usize = 20;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let snapshot = &self.snapshot;
        match (&self.upstream, Timestamp::from_millisecond(snapshot.at_ms as i64)) {
            (Some(upstream), _) if snapshot.is_observing => {
                writeln!(
                    f,
                    "Observing calls to {upstream}: they are recorded, but neither paced nor retried."
                )
            }
            (Some(upstream), _) => writeln!(f, "Pacing calls to {upstream}."),
            (None, Ok(at)) if snapshot.at_ms > 0 => writeln!(
                f,
                "No gateway is running. This is the last known state, from {}.",
                at.strftime("%F %T UTC")
            ),
            (None, _) => {
                writeln!(
                    f,
                    "No gateway is running. Start one with `paceline serve` or `paceline exec -- COMMAND`."
                )
            }
        }?;
        snapshot.fleet.iter().try_for_each(|view| fleet::write_state(f, view))?;
        if snapshot.has_reload_failed {
            writeln!(
                f,
                "The last reload failed, so older settings and tokens are in use. The log says why."
            )?;
        }
        if !snapshot.awaiting_restart.is_empty() {
            writeln!(
                f,
                "The change to {} needs a restart.",
                printable(&snapshot.awaiting_restart.join(" and "))
            )?;
        }
        for (blame, &times) in &snapshot.last_minute.failed {
            writeln!(
                f,
                "In the last minute, {} failed because of {}.",
                count(times, "attempt"),
                printable(blame)
            )?;
        }
        if self.is_running && snapshot.pools.is_empty() {
            writeln!(f, "No call is under way, and no reply has stated a limit since the gateway started.")?;
        }
        for pool in &snapshot.pools {
            write!(f, "\n{} ({})", printable(&pool.pool), pool.organization)?;
            if self.is_running {
                write_traffic(f, pool)?;
            }
            writeln!(f)?;
            pool.wait.iter().try_for_each(|wait| writeln!(f, "  Why: {}.", wait.text))?;
            pool.budgets.iter().try_for_each(|budget| write_budget(f, budget))?;
        }
        if !snapshot.tenants.is_empty() {
            writeln!(f, "\nTenants:")?;
        }
        snapshot.tenants.iter().try_for_each(|tenant| write_tenant(f, tenant))?;
        snapshot.fleet.iter().try_for_each(|view| fleet::write_nodes(f, view))?;
        write_journal(f, &snapshot.journal)
    }
}

fn write_tenant(f: &mut Formatter<'_>, tenant: &TenantStatus) -> fmt::Result {
    let spent = |usd: f64, budget: Option<f64>| match budget {
        Some(budget) if usd >= budget => format!("{} of {} (SPENT)", dollars(usd), dollars(budget)),
        Some(budget) => format!("{} of {}", dollars(usd), dollars(budget)),
        None => dollars(usd),
    };
    writeln!(
        f,
        "  {}: {} in flight, {} today, {} this month",
        printable(&tenant.name),
        tenant.in_flight,
        spent(tenant.spent_today_usd, tenant.daily_budget_usd),
        spent(tenant.spent_this_month_usd, tenant.monthly_budget_usd),
    )
}

fn write_traffic(f: &mut Formatter<'_>, pool: &PoolView) -> fmt::Result {
    write!(f, ": {} waiting, {} in flight", pool.waiting, pool.in_flight)?;
    if let Some(most) = pool.most_in_flight {
        write!(f, " (the organization may have {most})")?;
    }
    pool.binding.map_or(Ok(()), |cause| write!(f, "; binding: {}", cause.name()))
}

fn write_budget(f: &mut Formatter<'_>, budget: &BudgetView) -> fmt::Result {
    let filled = ((budget.headroom * BAR_WIDTH as f64).round() as usize).min(BAR_WIDTH);
    writeln!(
        f,
        "  {:<13}  {}{} {:>3.0}% left of {} a minute{}",
        budget.dimension.to_string(),
        "█".repeat(filled),
        "░".repeat(BAR_WIDTH - filled),
        100.0 * budget.headroom,
        number(budget.limit),
        if budget.is_binding { "  ← binds" } else { "" },
    )?;
    let outside = 100.0 * budget.outside_share;
    let notes = [
        budget.workspace.as_ref().map(|workspace| format!("the budget of {workspace}")),
        (budget.debt >= 1.0).then(|| format!("{} in debt", number(budget.debt))),
        budget
            .throttle
            .map(|rate| format!("refusals have set a throttle of {} a minute for now", number(rate))),
        (outside >= 1.0).then(|| format!("outside traffic takes {outside:.0}%")),
        budget
            .ramp_allowance
            .map(|allowance| format!("a ramp allows {} a minute for now", number(allowance))),
        budget.burst_seconds.map(|seconds| format!("at most {seconds:.1} s of quota may go at once")),
    ];
    notes.iter().flatten().try_for_each(|note| writeln!(f, "{:17}{note}", ""))
}

fn write_journal(
    f: &mut Formatter<'_>,
    JournalView { unwritten, problem, open_letters }: &JournalView,
) -> fmt::Result {
    let hint = if *open_letters > 0 { " (see `paceline dead-letters list`)" } else { "" };
    writeln!(f, "\nDead letters: {open_letters}{hint}")?;
    if let Some(problem) = problem {
        writeln!(f, "Journal problem: {}", printable(problem))?;
    }
    if *unwritten > 0 {
        writeln!(f, "Rows that could not be written to the journal: {unwritten}")?;
    }
    Ok(())
}
