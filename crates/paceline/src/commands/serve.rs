//! A gateway's life: start-up, keeping what it learns, and an orderly end.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paceline_claude::Hasher;
use paceline_governor::Governor;

use super::{Target, inherited_base_url, stop_signals};
use crate::{
    admin::{self, Access, Monitor},
    config::Config,
    gateway::{Door, Gateway, Origin, Upstream, bind},
    sessions::{self, Host},
    state::{State, Writer},
};

const SAVE_EVERY: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Serve {
    /// The address that callers use [default: 127.0.0.1:8429]
    #[arg(long, env = "PACELINE_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// The address of the dashboard, /metrics and /healthz [default: 127.0.0.1:8430]
    #[arg(long, env = "PACELINE_ADMIN", value_name = "ADDRESS")]
    admin: Option<String>,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    target: Target,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let config = self.target.config()?;
        let listener = bind(self.listen.as_ref().unwrap_or(&config.listen), "--listen").await?;
        let admin = bind(self.admin.as_ref().unwrap_or(&config.admin), "--admin").await?;
        let (address, admin_address) = (listener.local_addr()?, admin.local_addr()?);
        let access = self.access.check(admin_address)?;
        let root = State::root(config.state_dir.as_deref())?;
        let origin = match (
            &config.upstream,
            config.upstream.is_none().then(inherited_base_url).transpose()?.flatten(),
        ) {
            (Some(upstream), _) => Origin::parse(upstream, "--upstream")?,
            (None, Some(inherited)) if !inherited.is_at(address) => {
                sessions::upstream_behind(&root, inherited).await
            }
            (None, _) => Origin::anthropic(),
        };
        ensure!(
            !origin.is_at(address),
            "the upstream {origin} is this gateway itself; give --upstream the API's address"
        );
        let writer = State::of(&root, &origin).claim()?.with_context(|| {
            let root = root.display();
            format!("another gateway for {origin} is using {root}; use that one, stop it, or choose another --state-dir")
        })?;
        let running = Running::start(&config, origin.clone(), writer, Some(address)).await?;
        tokio::spawn(running.gateway.clone().serve(listener, Arc::new(Door::default())));
        tokio::spawn(admin::serve(admin, running.monitor.clone(), access));
        let stop = stop_signals()?;
        tracing::info!(
            "listening on http://{address}, forwarding to {origin}; health at http://{admin_address}/healthz"
        );
        running.until(std::future::pending(), stop).await;
        Ok(())
    }
}

#[derive(Args)]
pub struct Background {
    #[command(flatten)]
    target: Target,
}

impl Background {
    pub async fn run(self) -> Result<()> {
        let config = self.target.config()?;
        let origin = Origin::parse(config.upstream.as_deref().unwrap_or_default(), "--upstream")?;
        // Several commands may each start one at the same moment. All join the one that wins.
        let Some(writer) = State::of(&State::root(config.state_dir.as_deref())?, &origin).claim()? else {
            return Ok(());
        };
        writer.trim_log();
        let running = Running::start(&config, origin, writer, None).await?;
        let host = running.host.clone();
        running.until(host.deserted(), stop_signals()?).await;
        Ok(())
    }
}

struct Running {
    gateway: Arc<Gateway>,
    monitor: Arc<Monitor>,
    host: Arc<Host>,
    writer: Writer,
    grace: Duration,
}

impl Running {
    async fn start(
        config: &Config,
        origin: Origin,
        writer: Writer,
        address: Option<SocketAddr>,
    ) -> Result<Self> {
        let hasher = Hasher::new(writer.secret()?);
        let models = config.models();
        let policy = config.policy(&models, &hasher)?;
        let body_bytes = policy.max_queued_bytes;
        let governor = Governor::new(policy, models, hasher, fastrand::u64(..));
        governor.recall(writer.load_memory());
        let gateway = Gateway::new(governor, Upstream::new(origin.clone())?, body_bytes);
        let journal = paceline_journal::Journal::default();
        let monitor = Monitor::new(gateway.clone(), journal, false);
        let observer = monitor.clone();
        gateway.governor.record_with(Arc::new(move |record| observer.observe(&record)));
        let host = Host::open(gateway.clone(), monitor.clone(), origin, address, &writer).await?;
        Ok(Self { gateway, monitor, host, writer, grace: config.shutdown_seconds.0 })
    }

    async fn until(mut self, done: impl Future<Output = ()>, mut stop: impl AsyncFnMut()) {
        let governor = self.gateway.governor.clone();
        let keep_saving = async {
            loop {
                tokio::time::sleep(SAVE_EVERY).await;
                self.writer.save_memory(governor.memory());
            }
        };
        tokio::select! {
            () = done => {}
            () = stop() => {}
            () = keep_saving => {}
        }
        let waiting = governor.waiting_calls();
        tracing::info!(
            "stopping: {waiting} waiting calls are turned away, and running ones have {:?} to finish",
            self.grace
        );
        self.writer.save_memory(governor.memory());
        // A successor may start while our last replies are still going out.
        drop(self.writer);
        tokio::select! {
            () = self.gateway.shut_down() => {}
            () = tokio::time::sleep(self.grace) => tracing::warn!("time is up; cutting off the calls still running"),
            () = stop() => tracing::warn!("told again to stop; cutting off the calls still running"),
        }
    }
}
