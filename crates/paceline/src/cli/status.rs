//! How the gateway stands now or, if none is running, how it last stood.

mod fleet;
mod last_known;
mod text;

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use paceline_journal::text::printable;
use serde::Serialize;

use super::{Target, target::ONE_OF_SEVERAL};
use crate::{
    admin::{AdminFlags, Snapshot},
    session,
    state::State,
};

const WATCH_EVERY: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Status {
    /// Look again every second, until interrupted
    #[arg(long)]
    watch: bool,
    /// Print JSON, one line for each look
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
struct Report {
    is_running: bool,
    upstream: Option<String>,
    #[serde(flatten)]
    snapshot: Snapshot,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let gateway = self.admin.one()?;
        let mut last = None;
        loop {
            let report = match &gateway {
                Some(gateway) => Report {
                    is_running: true,
                    upstream: Some(gateway.ask("upstream", &()).await?),
                    snapshot: gateway.ask("status", &()).await?,
                },
                None => self.on_this_machine(last).await?,
            };
            let shown = match (self.json, self.watch) {
                (true, _) => printable(&serde_json::to_string(&report)?) + "\n",
                (false, true) if stdout().is_terminal() => format!("{CLEAR_SCREEN}{report}"),
                (false, true) => format!("{report}\n"),
                (false, false) => report.to_string(),
            };
            stdout().write_all(shown.as_bytes())?;
            if !self.watch {
                return Ok(());
            }
            last = Some(report);
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    async fn on_this_machine(&self, last: Option<Report>) -> Result<Report> {
        let (state, is_one_of_several) = self.target.find_state()?;
        let read_journal = || {
            if is_one_of_several {
                say!("{ONE_OF_SEVERAL}");
            }
            Report { is_running: false, upstream: None, snapshot: last_known::read(&state.journal_path()) }
        };
        Ok(match self.ask_running(&state).await? {
            Some((upstream, snapshot)) => Report { is_running: true, upstream: Some(upstream), snapshot },
            // With no gateway, nothing adds to the journal.
            None => last.filter(|last| !last.is_running).unwrap_or_else(read_journal),
        })
    }

    /// Unless an upstream is named, any gateway that runs says more than one that has stopped.
    async fn ask_running(&self, first_choice: &State) -> Result<Option<(String, Snapshot)>> {
        let config = self.target.config()?;
        let root = State::root(config.state_dir.as_deref())?;
        let others = State::all(&root)
            .filter(|other| config.upstream.is_none() && other.journal_path() != first_choice.journal_path());
        for state in [first_choice.clone()].into_iter().chain(others) {
            if let Some(answer) = session::ask_status(&state).await {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }
}
