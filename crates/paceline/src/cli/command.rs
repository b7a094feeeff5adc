//! The commands.

use std::{process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::Subcommand;
use signal_hook::consts::SIGXFSZ;
use tokio::runtime::Builder;

use super::{background, completions, demo, emulate, exec, logs::Logs, serve, status, token};
use crate::{
    analysis::{dead_letters, diagnose, estimate, explain, simulate, usage},
    batch, probe,
};

#[derive(Subcommand)]
pub enum Command {
    /// Run the gateway
    #[command(
        after_help = "Examples:\n  paceline serve\n  export ANTHROPIC_BASE_URL=http://127.0.0.1:8429\n\n  paceline serve --config team.toml --check\n\nSIGHUP reloads the settings, the key's file and the certificate. SIGTERM lets running calls finish, and then stops."
    )]
    Serve(Box<serve::Serve>),
    /// Run a command with its Claude API calls paced
    #[command(after_help = "Example:\n  paceline exec -- python batch.py")]
    Exec(exec::Exec),
    /// Run a file of requests as fast as your limits allow. The same command resumes it
    #[command(
        after_help = "Examples:\n  paceline batch requests.jsonl --dry-run --tier build\n  paceline batch requests.jsonl -o results.jsonl\n\nExit code: 0 all succeeded, 3 some errored, 4 stopped early, 1 or 2 not started."
    )]
    Batch(Box<batch::Batch>),
    /// Show each pool's budgets and queue
    #[command(after_help = "Example:\n  paceline status --watch")]
    Status(status::Status),
    /// Show calls, tokens, cost and waits, by tenant, model, priority or day. Its days are in UTC
    #[command(
        after_help = "Examples:\n  paceline usage --since yesterday\n  paceline usage --since 2027-01 --by tenant,day --csv > january.csv\n\nTo add up several gateways, give --admin once for each."
    )]
    Usage(usage::Usage),
    /// Make a token for a tenant of a gateway that holds the API key
    #[command(after_help = "Example:\n  paceline token")]
    Token(token::Token),
    /// Say which limit binds, on what evidence, and what to change
    #[command(
        after_help = "Examples:\n  paceline diagnose --since 2h --html report.html\n  paceline diagnose --since 22:00 --until 6am --tenant search\n  paceline diagnose node-a/ node-b/"
    )]
    Diagnose(diagnose::Diagnose),
    /// Say what an API error means and what helps. Needs no gateway
    #[command(after_help = "Example:\n  python batch.py 2>&1 | paceline explain")]
    Explain(explain::Explain),
    /// List, show, export or purge the calls that ran out of attempts or time
    #[command(
        after_help = "Example:\n  paceline dead-letters list\n\nOnly list and show take --admin. Run export and purge on the gateway's own host."
    )]
    DeadLetters(dead_letters::DeadLetters),
    /// Estimate the input tokens of a file of requests, offline
    #[command(after_help = "Example:\n  paceline estimate batch.jsonl")]
    Estimate(estimate::Estimate),
    /// Raise the load in steps to find the binding limit, and drill retries. It asks before it spends
    #[command(
        after_help = "Examples:\n  paceline probe --emulate=itpm=30000\n  paceline probe request.json --token-cap 200000 --html probe.html\n  paceline probe --only drill -- python worker.py"
    )]
    Probe(Box<probe::Probe>),
    /// Replay your traffic under other limits or load, in virtual time. Needs no key
    #[command(
        after_help = "Examples:\n  paceline simulate --since 2h --scale 3\n  paceline simulate trace.csv --tier build --p95-wait 5s --html what-if.html"
    )]
    Simulate(Box<simulate::Simulate>),
    /// Send one batch to an emulated API, with and without Paceline. Needs no key
    #[command(after_help = "Example:\n  paceline demo")]
    Demo(demo::Demo),
    /// Run a stand-in for the Claude API and its rate limits
    #[command(
        after_help = "Example:\n  paceline emulate --itpm 30000\n\nA request's emulator-output-tokens header sets the length of its reply, and emulator-fail forces an error, such as overloaded. GET /emulator/stats gives its counts as JSON."
    )]
    Emulate(Box<emulate::Emulate>),
    /// Print a script that completes commands and flags in your shell
    #[command(
        after_help = "Examples:\n  paceline completions bash > ~/.local/share/bash-completion/completions/paceline\n  paceline completions fish > ~/.config/fish/completions/paceline.fish"
    )]
    Completions(completions::Completions),
    /// The gateway that `exec` starts, which stays until its last user ends
    #[command(hide = true)]
    Background(background::Background),
}

impl Command {
    /// `None` for a command that keeps no log on standard error.
    pub fn logs(&self) -> Option<Logs> {
        match self {
            Self::Serve(serve) => Some(serve.logs),
            Self::Emulate(emulate) => Some(emulate.logs),
            _ => None,
        }
    }

    pub fn run(self) -> Result<ExitCode> {
        // Caught, a limit on the size of files fails the write and does not end the process.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        // One thread relays far more than any quota allows, and several make each call cost a quarter more.
        let is_gateway = matches!(self, Self::Serve(_) | Self::Background(_));
        let mut runtime =
            if is_gateway { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime = runtime.enable_all().build()?;
        let result = runtime.block_on(async {
            match self {
                Self::Serve(serve) => serve.run().await?,
                Self::Exec(exec) => return exec.run().await,
                Self::Batch(batch) => return batch.run().await,
                Self::Status(status) => status.run().await?,
                Self::Diagnose(diagnose) => diagnose.run().await?,
                Self::Usage(usage) => usage.run().await?,
                Self::Token(token) => token.run()?,
                Self::Explain(explain) => explain.run()?,
                Self::DeadLetters(letters) => letters.run().await?,
                Self::Estimate(estimate) => estimate.run()?,
                Self::Probe(probe) => return probe.run().await,
                Self::Simulate(simulate) => simulate.run()?,
                Self::Demo(demo) => demo.run().await?,
                Self::Emulate(emulate) => emulate.run().await?,
                Self::Completions(completions) => completions.run()?,
                Self::Background(background) => background.run().await?,
            }
            Ok(ExitCode::SUCCESS)
        });
        // A name lookup that hangs must not keep the process alive.
        runtime.shutdown_background();
        result
    }
}
