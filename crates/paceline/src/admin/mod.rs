//! What operators see of a running gateway: the admin port, and the facts behind `status`.

mod access;
mod client;
mod findings;
mod fleet;
mod metrics;
mod page;
mod routes;
pub mod sheet;
mod snapshot;

use std::sync::{Arc, LazyLock, atomic::Ordering};

pub use access::Access;
pub use client::{AdminClient, AdminFlags};
pub use findings::LetterQuestion;
pub use fleet::{FleetUse, FleetView};
use metrics::Metrics;
use paceline_journal::now_ms;
pub use page::report;
pub use routes::serve;
pub use snapshot::{BudgetView, JournalView, PoolView, Snapshot};

use crate::proxy::Gateway;

pub struct Monitor {
    gateway: Arc<Gateway>,
    metrics: Metrics,
}

impl Monitor {
    /// From now on each attempt is counted, and written to the journal.
    pub fn start(gateway: Arc<Gateway>) -> Arc<Self> {
        let monitor = Arc::new(Self { gateway, metrics: Metrics::new() });
        let observer = monitor.clone();
        monitor.gateway.governor.record_with(Arc::new(move |mut record| {
            let Gateway { rules, letters, recent, .. } = &*observer.gateway;
            rules.load().name_tenant(&mut record);
            record.attempt.fingerprint = letters.with_local_secret(record.attempt.fingerprint);
            recent.add(&record);
            observer.metrics.add(&record);
            letters.journal.record(record);
        }));
        monitor
    }

    pub fn snapshot(&self) -> Snapshot {
        let health = self.gateway.letters.journal.health();
        let pools = PoolView::sorted(self.gateway.governor.status());
        static INSTANCE: LazyLock<u32> = LazyLock::new(|| fastrand::u32(..));
        let rules = self.gateway.rules.load();
        Snapshot {
            at_ms: now_ms(),
            instance: *INSTANCE,
            has_reload_failed: self.gateway.has_reload_failed.load(Ordering::Relaxed),
            awaiting_restart: rules.awaiting_restart.iter().map(ToString::to_string).collect(),
            is_observing: rules.is_observing,
            holds_key: rules.held_key.is_some(),
            last_minute: self.gateway.recent.last_minute(),
            unknown_tokens: self.gateway.unknown_tokens.load(Ordering::Relaxed),
            tenants: self.gateway.governor.tenants(),
            journal: JournalView {
                unwritten: health.unwritten,
                problem: health.problem,
                open_letters: health.open_letters,
            },
            fleet: self.gateway.governor.fleet().map(|fleet| FleetView::new(fleet, &pools)),
            pools,
            unpaced: self
                .gateway
                .unpaced
                .by_kind()
                .iter()
                .map(|(kind, &count)| (kind.name().into(), count))
                .collect(),
        }
    }

    pub fn is_degraded(&self) -> bool {
        self.gateway.governor.is_degraded()
    }
}
