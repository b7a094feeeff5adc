//! Runs a command behind this machine's gateway, starting one if there is none.

mod forwarder;
mod summary;

use std::{
    ffi::{OsStr, OsString},
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitCode, ExitStatus},
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use paceline_claude::BASE_URL_VARIABLES;
use paceline_core::Priority;
use paceline_governor::{parse_deadline, parse_tenant};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
    low_level::{emulate_default_handler, siginfo::Cause},
};
use tokio::{
    process::{Child, Command},
    sync::mpsc,
};
use tokio_util::sync::CancellationToken;

use self::{forwarder::Forwarder, summary::Tally};
use super::{Target, auto_cache::AutoCacheFlag};
use crate::{
    fleet::RedisSettings,
    net::{bind_loopback, raise_descriptor_limit},
    session::{Joining, SessionOptions, ensure_no_other_upstream, point_at},
};

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    redis: RedisSettings,
    /// The priority of its calls: interactive, normal or background
    #[arg(long, value_name = "PRIORITY")]
    priority: Option<Priority>,
    /// The name under which its calls share their key's quota
    #[arg(long, value_name = "NAME", value_parser = parse_tenant)]
    tenant: Option<String>,
    /// How long each of its calls may queue and retry
    #[arg(long, value_name = "SECONDS", value_parser = parse_deadline)]
    deadline: Option<Duration>,
    #[command(flatten)]
    auto_cache: AutoCacheFlag,
    /// Give the summary as one line of JSON
    #[arg(long)]
    json: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Exec {
    pub async fn run(self) -> Result<ExitCode> {
        let joining = Joining::new(&self.target, &self.redis, &BASE_URL_VARIABLES).await?;
        if joining.is_default_upstream {
            ensure_no_other_upstream(&self.command)?;
        }
        let (listener, address) = bind_loopback()?;
        let Self { priority, deadline, .. } = self;
        let options = SessionOptions {
            priority,
            tenant: self.tenant.clone(),
            deadline,
            auto_cache: self.auto_cache.alone(),
            alias: Some(address),
            batch: None,
        };
        let session = joining.join(&options).await?;

        let mut command = Command::new(&self.command[0]);
        point_at(command.args(&self.command[1..]), &format!("http://{address}"));
        // Or else an `exec` within the command would take our gateway for the API, and retry on top of it.
        command.env("PACELINE_STATE_DIR", std::path::absolute(&joining.root)?);
        let signals = SignalsInfo::<WithOrigin>::new([SIGTERM, SIGUSR1, SIGUSR2])?;
        let child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let lacks_interpreter =
                    error.kind() == ErrorKind::NotFound && is_script_path(&self.command[0]);
                let hint =
                    if lacks_interpreter { "; its #! line names no program, or ends in CRLF" } else { "" };
                say!("paceline: cannot run {:?}: {error}{hint}", self.command[0]);
                return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
            }
        };
        // Only now, so that the command keeps the limit that it would have had.
        raise_descriptor_limit();
        let (events, mut heard) = mpsc::unbounded_channel();
        let done = CancellationToken::new();
        let forwarder = Forwarder { joining: &joining, options, events, done: done.clone() };
        let running = async {
            let _ends_forwarding = done.drop_guard();
            supervise(child, signals).await
        };
        let counting = async {
            let mut tally = Tally::default();
            while let Some(event) = heard.recv().await {
                tally.add(Instant::now(), event);
            }
            tally.finish()
        };
        let (status, (), summary) = tokio::join!(running, forwarder.run(listener, session), counting);
        let status = status?;
        // Standard output belongs to the command.
        match self.json {
            true => say!("{}", serde_json::to_string(&summary)?),
            false => say!("paceline: {summary}"),
        }
        if status.signal() == Some(SIGINT) {
            // A shell leaves its script or loop only if Ctrl-C was the death of what it ran.
            emulate_default_handler(SIGINT)?;
        }
        Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
    }
}

/// A bare name is looked for on the `PATH`, and not here.
fn is_script_path(program: &OsStr) -> bool {
    program.as_encoded_bytes().contains(&b'/') && Path::new(program).is_file()
}

async fn supervise(mut child: Child, mut signals: SignalsInfo<WithOrigin>) -> Result<ExitStatus> {
    // Caught only now, so that the command goes on ignoring them if `nohup` or a shell's `&` asked for that.
    [SIGHUP, SIGINT, SIGQUIT].into_iter().try_for_each(|signal| signals.add_signal(signal))?;
    let (sender, mut received) = mpsc::unbounded_channel();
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
