//! Runs a command behind this machine's gateway, starting one if there is none.

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use paceline_claude::Hasher;
use paceline_core::Priority;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
    low_level::{emulate_default_handler, siginfo::Cause},
};
use tokio::process::{Child, Command};

use super::{Target, inherited_base_url};
use crate::{
    fleet::{FleetId, RedisSettings},
    gateway::{Origin, parse_deadline, parse_tenant},
    sessions::{self, Defaults, Session},
    state::State,
};

const START_WITHIN: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    redis: RedisSettings,
    /// The class of its calls: interactive, normal or background
    #[arg(long, value_name = "CLASS")]
    priority: Option<Priority>,
    /// The name under which its calls share their key's quota
    #[arg(long, value_name = "NAME", value_parser = parse_tenant)]
    tenant: Option<String>,
    /// How long each of its calls may queue and retry
    #[arg(long, value_name = "SECONDS", value_parser = parse_deadline)]
    deadline: Option<Duration>,
    /// Give the summary as one line of JSON
    #[arg(long)]
    json: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let config = self.target.config()?;
        // Found here, a bad setting is reported here and not in a background log.
        config.policy(&config.models(), &Hasher::new([0; 32]))?;
        let fleet = self.redis.fleet(&config.redis)?;
        let root = State::root(config.state_dir.as_deref())?;
        let origin = match &config.upstream {
            Some(upstream) => Origin::parse(upstream, "--upstream")?,
            None => match inherited_base_url()? {
                Some(inherited) => sessions::upstream_behind(&root, inherited).await,
                None => Origin::anthropic(),
            },
        };
        let session = self.join(&root, &origin).await?;
        check_fleet(fleet.map(|fleet| fleet.id), &session)?;

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("ANTHROPIC_BASE_URL", format!("http://{}", session.address));
        // Or else an `exec` within the command would take our gateway for the API, and retry on top of it.
        command.env("PACELINE_STATE_DIR", std::path::absolute(&root)?);
        bypass_proxy(&mut command);
        let signals = SignalsInfo::<WithOrigin>::new([SIGTERM, SIGUSR1, SIGUSR2])?;
        let status = match command.spawn() {
            Ok(child) => supervise(child, signals).await?,
            Err(error) => {
                say!("paceline: cannot run {:?}: {error}", self.command[0]);
                return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
            }
        };
        // Standard output belongs to the command.
        match session.close().await {
            Some(tally) if self.json => say!("{}", serde_json::to_string(&tally)?),
            Some(tally) => say!("paceline: {tally}"),
            None => say!("paceline: the gateway stopped before the command did, so there is no summary"),
        }
        if status.signal() == Some(SIGINT) {
            // A shell leaves its script or loop only if Ctrl-C was the death of what it ran.
            emulate_default_handler(SIGINT)?;
        }
        Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
    }

    async fn join(&self, root: &Path, origin: &Origin) -> Result<Session> {
        let priority = self.priority.map(|priority| priority.name().to_owned());
        let defaults = Defaults { priority, tenant: self.tenant.clone(), deadline: self.deadline };
        let (state, began) = (State::of(root, origin), Instant::now());
        let mut started: Option<Child> = None;
        while began.elapsed() < START_WITHIN {
            if let Some(session) = Session::open(&state, origin, &defaults).await {
                if started.is_none() && self.target.config.is_some() {
                    say!("paceline: joining a running gateway, whose own settings apply");
                }
                return Ok(session);
            }
            match started.as_mut().map(Child::try_wait).transpose()? {
                Some(None) => {}
                Some(Some(status)) if !status.success() => {
                    bail!("the gateway did not start: {}", state.last_log_line())
                }
                // None yet, or ours gave way to one that has since left.
                _ => started = Some(self.start_gateway(root, &state, origin)?),
            }
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        bail!(
            "the gateway that holds {} does not answer; stop it, or choose another --state-dir",
            root.display()
        )
    }

    fn start_gateway(&self, root: &Path, state: &State, origin: &Origin) -> Result<Child> {
        let mut gateway = Command::new(env::current_exe()?);
        gateway.arg("background").arg("--state-dir").arg(root).env("PACELINE_UPSTREAM", origin.to_string());
        gateway.envs(self.redis.variables());
        if let Some(config) = &self.target.config {
            gateway.arg("--config").arg(config);
        }
        // A group of its own, because other commands may still need it after a Ctrl-C here.
        gateway.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(state.open_log()?);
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

/// An HTTP proxy could not reach our loopback address, and would be shown the key on the way.
fn bypass_proxy(command: &mut Command) {
    if ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].iter().any(|name| env::var_os(name).is_some()) {
        let exempt = env::var("no_proxy").or_else(|_| env::var("NO_PROXY")).unwrap_or_default();
        if exempt.trim() != "*" {
            let exempt = format!("{exempt},127.0.0.1");
            command.envs(["NO_PROXY", "no_proxy"].map(|name| (name, exempt.trim_start_matches(','))));
        }
    }
}

async fn supervise(mut child: Child, mut signals: SignalsInfo<WithOrigin>) -> Result<ExitStatus> {
    // Caught only now, so that the command goes on ignoring them if `nohup` or a shell's `&` asked for that.
    [SIGHUP, SIGINT, SIGQUIT].into_iter().try_for_each(|signal| signals.add_signal(signal))?;
    let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || signals.forever().try_for_each(|origin| sender.send(origin)));
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            Some(origin) = received.recv() => {
                // The terminal sends these to the whole group, and a second Ctrl-C often means "at once".
                let has_it = matches!(origin.signal, SIGINT | SIGQUIT) && origin.cause == Cause::Kernel;
                let pid = child.id().and_then(|id| Pid::from_raw(id as i32));
                if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(origin.signal)).filter(|_| !has_it) {
                    _ = kill_process(pid, signal);
                }
            }
        }
    }
}
