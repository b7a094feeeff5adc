//! A gateway's life: start-up, keeping what it learns, and an orderly end.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use paceline_claude::Hasher;
use paceline_governor::Governor;
use paceline_journal::{Journal, text::span};
use tokio::task::spawn_blocking;

use crate::{
    admin::Monitor,
    config::Config,
    fleet::Fleet,
    proxy::{Gateway, LetterRecorder, Origin, Upstream},
    session::Host,
    state::Writer,
};

const SAVE_EVERY: Duration = Duration::from_secs(30);
/// Far shorter than any call, so that one whose cost a kill loses had been saved at its estimate.
const SPENDING_SAVED_EVERY: Duration = Duration::from_millis(20);

pub struct Node {
    pub gateway: Arc<Gateway>,
    pub monitor: Arc<Monitor>,
    pub host: Arc<Host>,
    /// What keys are known by, which a reload must keep.
    pub hasher: Hasher,
    writer: Writer,
}

impl Node {
    pub async fn start(
        config: &Config,
        fleet: Option<Fleet>,
        origin: Origin,
        mut writer: Writer,
        address: Option<SocketAddr>,
    ) -> Result<Self> {
        let own_hasher = Hasher::new(writer.secret()?);
        let hasher = fleet.as_ref().map_or(&own_hasher, |fleet| &fleet.hasher).clone();
        writer.fleet = fleet.as_ref().map(|fleet| fleet.id.mark);
        let models = config.models();
        let policy = config.policy(&models, &hasher)?;
        let rules = config.rules()?;
        let governor = Governor::builder().policy(policy).models(models).hasher(hasher.clone()).build();
        governor.recall(writer.load_memory());
        governor.recall_spending(&writer.load_spending()?);
        if let Some(fleet) = &fleet {
            let name = fleet.node_name(address);
            let joined = governor.join(fleet.store.clone(), &name).await;
            joined.with_context(|| format!("cannot join the fleet at {}", fleet.id))?;
        }
        let journal = if config.journal.enabled {
            Journal::open(&writer.state.journal_path(), config.journal.retention())
        } else {
            Journal::default()
        };
        let letters = LetterRecorder { journal, hasher: own_hasher, is_in_fleet: fleet.is_some() };
        let gateway = Gateway::new(governor, Upstream::new(origin.clone())?, config, letters);
        gateway.rules.store(Arc::new(rules));
        let monitor = Monitor::start(gateway.clone());
        if config.observe {
            tracing::info!("only observing: calls are recorded, but never held, retried or turned away");
        }
        let fleet = fleet.map(|fleet| fleet.id);
        let host = Host::open(gateway.clone(), monitor.clone(), origin, fleet, address, &writer)?;
        Ok(Self { gateway, monitor, host, hasher, writer })
    }

    /// Serves until it is `done` or told to `stop`.
    pub async fn until(self, done: impl Future<Output = ()>, mut stop: impl AsyncFnMut()) {
        let governor = self.gateway.governor.clone();
        let state = self.writer.state.clone();
        let writer = Arc::new(Mutex::new(self.writer));
        // Off the thread that relays, which a slow disk must not hold.
        let save = || {
            let writer = writer.clone();
            let memory = governor.memory();
            spawn_blocking(move || _ = writer.lock().map(|mut writer| writer.save_memory(memory)))
        };
        let keep_saving = async {
            loop {
                tokio::time::sleep(SAVE_EVERY).await;
                _ = save().await;
            }
        };
        tokio::select! {
            () = done => {}
            () = stop() => {}
            () = keep_saving => {}
            () = keep_spending(&governor, &writer) => {}
        }
        let grace = self.gateway.rules.load().grace;
        let waiting = governor.waiting_calls();
        tracing::info!(
            "stopping: {waiting} waiting calls are turned away, and running ones have {} to finish",
            span(grace.as_secs_f64())
        );
        _ = save().await;
        let has_tenants = !self.gateway.rules.load().tenant_names.is_empty();
        if has_tenants {
            _ = save_spending(&governor, &writer).await;
        }
        // A successor may start while our last replies are still going out.
        drop(writer);
        tokio::select! {
            () = self.gateway.shut_down() => {}
            () = tokio::time::sleep(grace) => tracing::warn!("time is up; cutting off the calls still running"),
            () = stop() => tracing::warn!("told again to stop; cutting off the calls still running"),
        }
        self.gateway.cut_off().await;
        self.host.close().await;
        governor.leave().await;
        // The last calls were saved at their estimates, which stand if a successor has the state by now.
        if let Some(writer) = has_tenants.then(|| state.claim().ok()).flatten().flatten() {
            governor.recall_spending(&writer.load_spending().unwrap_or_default());
            _ = writer.save_spending(governor.spending());
        }
        if let Some(telemetry) = self.gateway.telemetry.get() {
            telemetry.close().await;
        }
        let journal = &self.gateway.letters.journal;
        if !journal.flush() {
            tracing::warn!("the journal's disk does not answer, so its last rows may be lost");
        }
        if let unwritten @ 1.. = journal.health().unwritten {
            tracing::warn!("{unwritten} rows could not be written to the journal in this run");
        }
    }
}

async fn keep_spending(governor: &Governor, writer: &Arc<Mutex<Writer>>) {
    let mut is_failing = false;
    loop {
        if !is_failing {
            governor.spending_changed().await;
        }
        let saved = save_spending(governor, writer).await;
        if let Some(error) = saved.as_ref().err().filter(|_| !is_failing) {
            tracing::warn!(
                "cannot save what tenants have spent ({error}); budgets hold, but a restart would forget the rest"
            );
        }
        is_failing = saved.is_err();
        tokio::time::sleep(SPENDING_SAVED_EVERY * if is_failing { 50 } else { 1 }).await;
    }
}

async fn save_spending(governor: &Governor, writer: &Arc<Mutex<Writer>>) -> std::io::Result<()> {
    let writer = writer.clone();
    let spent = governor.spending();
    spawn_blocking(move || writer.lock().unwrap_or_else(PoisonError::into_inner).save_spending(spent)).await?
}
