//! SIGHUP: a running gateway takes on new settings whole, or not at all, and drops no call.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

use anyhow::{Result, bail, ensure};
use paceline_claude::{Hasher, Models};
use paceline_core::Policy;
use paceline_journal::text::count;
use rustls::ServerConfig;
use tokio::{signal::unix::Signal, task::spawn_blocking};

use crate::{
    config::Config,
    proxy::{Gateway, Rules},
    tls::{self, Certificate},
};

/// All that a reload replaces, read and checked.
pub struct Settings {
    policy: Policy,
    models: Models,
    pub rules: Rules,
    pub tls: Option<ServerConfig>,
}

impl Settings {
    pub fn read(config: &Config, hasher: &Hasher) -> Result<Self> {
        let tls = match (&config.tls_cert, &config.tls_key) {
            (Some(certificate), Some(key)) => Some(tls::server(certificate, key)?),
            (None, None) => None,
            _ => bail!("TLS needs both --tls-cert and --tls-key"),
        };
        let models = config.models();
        Ok(Self { policy: config.policy(&models, hasher)?, models, rules: config.rules()?, tls })
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tenants = count(self.policy.tenants.len() as u64, "tenant");
        let tokens = self.rules.held_key.as_ref().map(|held| count(held.tenants.len() as u64, "token"));
        let tls = if self.tls.is_some() { "TLS" } else { "no TLS" };
        write!(f, "{tenants}, {}, {tls}", tokens.unwrap_or("callers' own keys".into()))
    }
}

pub struct Reloader {
    pub gateway: Arc<Gateway>,
    pub hasher: Hasher,
    pub certificate: Option<Certificate>,
    pub at_start: Config,
}

impl Reloader {
    pub async fn run(
        self,
        mut hang_ups: Signal,
        read_config: impl Fn() -> Result<Config> + Send + Sync + 'static,
    ) {
        let gateway = self.gateway.clone();
        let reload = Arc::new(move || self.apply(&read_config()?));
        while hang_ups.recv().await.is_some() {
            // Off the thread that relays, which a slow disk must not hold.
            let reload = reload.clone();
            let result = spawn_blocking(move || reload()).await;
            gateway.has_reload_failed.store(!matches!(result, Ok(Ok(()))), Ordering::Relaxed);
            if let Ok(Err(error)) = result {
                tracing::error!("the reload failed, and the old settings stay: {error:#}");
            }
        }
    }

    fn apply(&self, config: &Config) -> Result<()> {
        let mut settings = Settings::read(config, &self.hasher)?;
        let running = self.gateway.rules.load_full();
        ensure!(
            settings.tls.is_some() == self.certificate.is_some(),
            "turning TLS on or off needs a restart"
        );
        // A file that is half written would otherwise have the tokens sent on to the API.
        ensure!(
            settings.rules.held_key.is_some() || running.held_key.is_none(),
            "the file has no api_key_env or api_key_file, and giving up the key needs a restart"
        );
        let summary = settings.to_string();
        if let Some((certificate, tls)) = self.certificate.as_ref().zip(settings.tls) {
            certificate.store(Arc::new(tls));
        }
        // The budgets of a new tenant come first, so that its token never works without them.
        self.gateway.governor.reconfigure(settings.policy, settings.models);
        settings.rules.tenant_names.extend(running.tenant_names.clone());
        settings.rules.awaiting_restart = config.needing_restart(&self.at_start);
        if let names @ [_, ..] = &*settings.rules.awaiting_restart {
            tracing::warn!("the change to {} needs a restart", names.join(" and "));
        }
        self.gateway.rules.store(Arc::new(settings.rules));
        tracing::info!("reloaded the settings: {summary}");
        Ok(())
    }
}
