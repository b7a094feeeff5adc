//! How a command reaches this machine's gateway, starting one if there is none.

use std::{
    env,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use paceline_claude::Hasher;
use tokio::process::{Child, Command};

use super::{Session, SessionOptions, upstream_behind};
use crate::{
    cli::{Target, inherited_base_url},
    fleet::{FleetId, RedisSettings},
    proxy::Origin,
    state::State,
};

const START_WITHIN: Duration = Duration::from_secs(15);

pub struct Joining<'a> {
    target: &'a Target,
    redis: &'a RedisSettings,
    fleet: Option<FleetId>,
    /// The state directory.
    pub root: PathBuf,
    pub upstream: Origin,
    /// No flag, setting or variable has named it.
    pub is_default_upstream: bool,
    /// A gateway that this command starts would hold a key.
    pub has_key: bool,
}

impl<'a> Joining<'a> {
    /// Checks the settings and finds the upstream. It starts nothing.
    /// With no `--upstream`, that is what these `variables` name.
    pub(crate) async fn new(
        target: &'a Target,
        redis: &'a RedisSettings,
        variables: &[&str],
    ) -> Result<Self> {
        let config = target.config()?;
        // Found here, a bad setting is reported here and not in a background log.
        config.policy(&config.models(), &Hasher::new([0; 32]))?;
        let fleet = redis.fleet(&config.redis)?.map(|fleet| fleet.id);
        let root = State::root(config.state_dir.as_deref())?;
        let named = match &config.upstream {
            Some(upstream) => Some(Origin::parse(upstream, "--upstream")?),
            None => match inherited_base_url(variables)? {
                Some(inherited) => Some(upstream_behind(&root, inherited).await),
                None => None,
            },
        };
        let is_default_upstream = named.is_none();
        let upstream = named.unwrap_or_else(Origin::anthropic);
        Ok(Self { target, redis, fleet, root, upstream, is_default_upstream, has_key: config.holds_key() })
    }

    pub fn state(&self) -> State {
        State::for_gateway(&self.root, &self.upstream)
    }

    /// `None` if no gateway answers.
    pub async fn join_running(&self, options: &SessionOptions) -> Result<Option<Session>> {
        let Some(session) = Session::open(&self.state(), &self.upstream, options).await else {
            return Ok(None);
        };
        ensure!(
            session.is_same_version,
            "the running gateway is of another version; restart it, or choose another --state-dir"
        );
        check_fleet(self.fleet.clone(), &session)?;
        Ok(Some(session))
    }

    pub async fn join(&self, options: &SessionOptions) -> Result<Session> {
        let began = Instant::now();
        let mut started: Option<Child> = None;
        while began.elapsed() < START_WITHIN {
            if let Some(session) = self.join_running(options).await? {
                if started.is_none() && self.target.config.is_some() {
                    say!("paceline: joining a running gateway, whose own settings apply to the calls");
                }
                return Ok(session);
            }
            match (started.as_mut().map(Child::try_wait).transpose()?, started.take()) {
                (Some(None), running) => started = running,
                (Some(Some(status)), Some(failed)) if !status.success() => {
                    let said = String::from_utf8_lossy(&failed.wait_with_output().await?.stderr).into_owned();
                    let reason =
                        said.lines().last().map_or(status.to_string(), |line| line.replace("paceline: ", ""));
                    bail!("the gateway did not start: {reason}")
                }
                // None yet, or ours gave way to one that has since left.
                _ => started = Some(self.start_gateway()?),
            }
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        bail!(
            "the gateway that holds {} does not answer; stop it, or choose another --state-dir",
            self.root.display()
        )
    }

    fn start_gateway(&self) -> Result<Child> {
        let mut gateway = Command::new(env::current_exe()?);
        gateway.arg("background").arg("--state-dir").arg(&self.root);
        gateway.env("PACELINE_UPSTREAM", self.upstream.to_string()).envs(self.redis.variables());
        if let Some(config) = &self.target.config {
            gateway.arg("--config").arg(config);
        }
        // A group of its own, because other commands may still need it after a Ctrl-C here.
        gateway.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        gateway.spawn().context("cannot start the gateway")
    }
}

/// A command that was meant to share a fleet's quota must not spend beside it.
fn check_fleet(asked: Option<FleetId>, session: &Session) -> Result<()> {
    const ADVICE: &str = "stop it, or choose another --state-dir";
    match (asked, &session.fleet) {
        (Some(asked), None) => bail!("the running gateway does not use Redis at {asked}; {ADVICE}"),
        (Some(asked), Some(found)) if asked != *found => {
            bail!(
                "the running gateway uses Redis at {found}, and its server, prefix or secret is not the one asked for; {ADVICE}"
            )
        }
        (None, Some(found)) => say!("paceline: the running gateway shares its quota through {found}"),
        _ => {}
    }
    if let Some(fleet) = session.fleet.as_ref().filter(|_| session.is_degraded) {
        say!("paceline: degraded: {fleet} does not answer, so this node keeps to its share until it does");
    }
    Ok(())
}
