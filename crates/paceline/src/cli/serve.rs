//! A gateway that stays.

use std::{
    io::{Write, stdout},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use clap::{Args, builder::BoolishValueParser};
use paceline_claude::{BASE_URL_VARIABLES, Hasher};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};

use super::{
    Target,
    auto_cache::AutoCacheFlag,
    inherited_base_url,
    logs::Logs,
    reload::{Reloader, Settings},
    signals::stop_signals_but_hang_up,
};
use crate::{
    admin::{self, Access},
    config::Config,
    fleet::RedisSettings,
    net::{bind, resolve},
    node::Node,
    proxy::{Endpoint, Origin},
    session,
    state::{State, Writer},
    telemetry::Telemetry,
};

/// How long a gateway that is stopping still answers on its ports, unless a successor wants them.
const PORTS_KEPT_FOR: Duration = Duration::from_secs(30);
/// For a gateway that makes way to let go of the state.
const CLAIM_WITHIN: Duration = Duration::from_secs(5);
const TAKE_OVER_WITHIN: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct Mode {
    /// Record and diagnose only: no call is held, retried or turned away
    #[arg(long, env = "PACELINE_OBSERVE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    observe: Option<bool>,
}

impl Mode {
    pub fn apply(&self, mut config: Config) -> Config {
        config.observe = self.observe.unwrap_or(config.observe);
        config
    }
}

#[derive(Args)]
pub struct Serve {
    /// The address that callers use [default: 127.0.0.1:8429]
    #[arg(long, env = "PACELINE_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// The address of the dashboard, /metrics and /healthz [default: 127.0.0.1:8430]
    #[arg(long, env = "PACELINE_ADMIN", value_name = "ADDRESS")]
    admin: Option<String>,
    /// A certificate and its chain, in PEM form. Both ports then speak only TLS
    #[arg(long, env = "PACELINE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM form
    #[arg(long, env = "PACELINE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Test the settings, the API key's source and the certificate, and end. A running gateway is not disturbed
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    mode: Mode,
    #[command(flatten)]
    auto_cache: AutoCacheFlag,
    #[command(flatten)]
    redis: RedisSettings,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    pub logs: Logs,
    #[command(flatten)]
    target: Target,
}

impl Serve {
    /// The file as it is now, with the flags taking precedence.
    fn config(&self) -> Result<Config> {
        let mut config = self.mode.apply(self.target.config()?);
        config.auto_cache = self.auto_cache.alone().unwrap_or(config.auto_cache);
        config.listen = self.listen.clone().unwrap_or(config.listen);
        config.admin = self.admin.clone().unwrap_or(config.admin);
        config.tls_cert = self.tls_cert.clone().or(config.tls_cert);
        config.tls_key = self.tls_key.clone().or(config.tls_key);
        Ok(config)
    }

    async fn check(&self, config: &Config, settings: &Settings) -> Result<()> {
        let address = resolve(&config.listen, "--listen").await?;
        let admin_address = resolve(&config.admin, "--admin").await?;
        ensure!(address != admin_address || address.port() == 0, "--listen and --admin are both {address}");
        self.access.check(admin_address)?;
        warn_of_tokens_in_clear(settings, address);
        config.upstream.as_ref().map(|upstream| Origin::parse(upstream, "--upstream")).transpose()?;
        Ok(writeln!(stdout(), "The settings are sound: {settings}.")?)
    }

    pub async fn run(self) -> Result<()> {
        // First, since its default would end the process.
        let hang_ups = signal(SignalKind::hangup())?;
        let config = self.config()?;
        let settings = Settings::read(&config, &Hasher::new([0; 32]))?;
        let fleet = self.redis.fleet(&config.redis)?;
        let telemetry = Telemetry::from_environment()?;
        if self.check {
            return self.check(&config, &settings).await;
        }
        let address = resolve(&config.listen, "--listen").await?;
        let access = self.access.check(resolve(&config.admin, "--admin").await?)?;
        let root = State::root(config.state_dir.as_deref())?;
        let origin = match &config.upstream {
            Some(upstream) => Origin::parse(upstream, "--upstream")?,
            None => match inherited_base_url(&BASE_URL_VARIABLES[..1])? {
                Some(inherited) if !inherited.is_at(address) => {
                    session::upstream_behind(&root, inherited).await
                }
                _ => Origin::anthropic(),
            },
        };
        // In a folder of this host's own, tenants' spending would start from nothing.
        let has_tenants = !settings.rules.tenant_names.is_empty();
        let state = if has_tenants { State::of(&root, &origin) } else { State::for_gateway(&root, &origin) };
        let (mut writer, [listener, admin]) = match bind_ports(&config).await {
            Ok(ports) => {
                ensure!(
                    !origin.is_at(ports[0].local_addr()?),
                    "the upstream {origin} is this gateway itself; give --upstream the API's address"
                );
                let writer = claim(state).await?.with_context(|| {
                    let root = root.display();
                    format!("another gateway for {origin} is using {root}; use that one, stop it, or choose another --state-dir")
                })?;
                (writer, ports)
            }
            Err(error) => take_over(state, &config).await.ok_or(error)?,
        };
        writer.tolerates_full_disk = true;
        let claimed_again = writer.until_claimed_again();
        let address = listener.local_addr()?;
        let admin_address = admin.local_addr()?;
        let node = Node::start(&config, fleet, origin.clone(), writer, Some(address)).await?;
        if let Some(telemetry) = telemetry {
            node.gateway.telemetry.get_or_init(|| telemetry);
        }
        warn_of_tokens_in_clear(&settings, address);
        let certificate = settings.tls.map(|tls| Arc::new(ArcSwap::from_pointee(tls)));
        let scheme = if certificate.is_some() { "https" } else { "http" };
        let endpoint = Arc::new(Endpoint { certificate: certificate.clone(), ..Endpoint::default() });
        let url = format!("{scheme}://{address}");
        let ports = [
            tokio::spawn(node.gateway.clone().serve(listener, endpoint)).abort_handle(),
            tokio::spawn(admin::serve(admin, node.monitor.clone(), access, certificate.clone(), url.clone()))
                .abort_handle(),
        ];
        let reloader = Reloader {
            gateway: node.gateway.clone(),
            hasher: node.hasher.clone(),
            certificate,
            at_start: config,
        };
        tokio::spawn(reloader.run(hang_ups, move || self.config()));
        let closing = node.gateway.connections.closing.clone();
        tokio::spawn(async move {
            closing.cancelled().await;
            _ = timeout(PORTS_KEPT_FOR, claimed_again).await;
            ports.iter().for_each(|port| port.abort());
        });
        let stop = stop_signals_but_hang_up()?;
        tracing::info!("listening on {url}, forwarding to {origin}; dashboard at {scheme}://{admin_address}");
        node.until(std::future::pending(), stop).await;
        Ok(())
    }
}

fn warn_of_tokens_in_clear(settings: &Settings, address: SocketAddr) {
    if settings.rules.held_key.is_some() && settings.tls.is_none() && !address.ip().is_loopback() {
        tracing::warn!(
            "tokens reach this gateway in clear; give --tls-cert and --tls-key, unless a proxy before it ends TLS"
        );
    }
}

async fn bind_ports(config: &Config) -> Result<[TcpListener; 2]> {
    Ok([bind(&config.listen, "--listen").await?, bind(&config.admin, "--admin").await?])
}

/// A gateway that is stopping lets go of its state, and gives up its ports once another has claimed that.
async fn take_over(state: State, config: &Config) -> Option<(Writer, [TcpListener; 2])> {
    state.last_used()?;
    let give_up = Instant::now() + TAKE_OVER_WITHIN;
    let mut writer = None;
    while Instant::now() < give_up {
        writer = writer.or_else(|| state.clone().claim().ok()?);
        if let Ok(ports) = bind_ports(config).await
            && let Some(writer) = writer.take()
        {
            return Some((writer, ports));
        }
        sleep(Duration::from_millis(10)).await;
    }
    None
}

/// Takes the place of a gateway that a command has started. `None` if another `serve` has it.
async fn claim(state: State) -> Result<Option<Writer>> {
    let give_up = Instant::now() + CLAIM_WITHIN;
    loop {
        let writer = state.clone().claim()?;
        if writer.is_some() || Instant::now() > give_up || session::ask_to_yield(&state).await == Some(false)
        {
            return Ok(writer);
        }
        sleep(Duration::from_millis(10)).await;
    }
}
