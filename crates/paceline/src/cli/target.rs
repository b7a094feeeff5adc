//! The flags that say which upstream, state and settings a command works with.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Result, ensure};
use clap::Args;

use crate::{config::Config, proxy::Origin, state::State};

pub const ONE_OF_SEVERAL: &str =
    "paceline: this is about the upstream that was used last; name another with --upstream.";

/// The flags that mean the same for every command that reaches the API.
#[derive(Args)]
pub struct Target {
    /// Where calls go [default: an inherited ANTHROPIC_BASE_URL, or else https://api.anthropic.com; for reports, the last one used]
    #[arg(long, global = true, env = "PACELINE_UPSTREAM", value_name = "URL", hide_env_values = true)]
    upstream: Option<String>,
    /// Where learned limits and the journal are kept, and where commands find a running gateway [default: ~/.local/state/paceline]
    #[arg(long, global = true, env = "PACELINE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A TOML file of settings
    #[arg(long, global = true, env = "PACELINE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Target {
    /// The settings, with flags taking precedence over the file.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.upstream = self.upstream.clone().or(config.upstream);
        config.state_dir = self.state_dir.clone().or(config.state_dir);
        // A command reads its settings several times. A gateway's log has the warning again at each reload.
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let has_warned = HAS_WARNED.swap(true, Ordering::Relaxed);
        for name in config.unknown_pools() {
            let warning = format!(
                "[pools] names {name:?}, which is not in the model table; its ceilings apply only to calls that name it so"
            );
            if tracing::dispatcher::has_been_set() {
                tracing::warn!("{warning}")
            } else if !has_warned {
                say!("paceline: {warning}")
            }
        }
        Ok(config)
    }

    /// The state of the upstream that is named or, if none is, of the one that was used last.
    pub fn state(&self) -> Result<State> {
        let (state, is_one_of_several) = self.find_state()?;
        if is_one_of_several {
            say!("{ONE_OF_SEVERAL}");
        }
        Ok(state)
    }

    /// For a change that cannot be undone. The one that was used last may change between two commands.
    pub fn certain_state(&self) -> Result<State> {
        let (state, is_one_of_several) = self.find_state()?;
        ensure!(!is_one_of_several, "there are journals of several upstreams; name one with --upstream");
        Ok(state)
    }

    /// Also gives whether it was chosen from several.
    pub fn find_state(&self) -> Result<(State, bool)> {
        let config = self.config()?;
        let root = State::root(config.state_dir.as_deref())?;
        if let Some(upstream) = config.upstream {
            return Ok((State::of(&root, &Origin::parse(&upstream, "--upstream")?), false));
        }
        let journals = State::all(&root).filter(|state| state.journal_path().exists()).count();
        let last_used = State::all(&root).max_by_key(State::last_used);
        Ok((last_used.unwrap_or_else(|| State::of(&root, &Origin::anthropic())), journals > 1))
    }
}

/// A token meant for a company's own gateway must not be sent anywhere else.
pub fn inherited_base_url(variables: &[&str]) -> Result<Option<Origin>> {
    let mut first: Option<(&str, Origin)> = None;
    for name in variables {
        let Some(url) = std::env::var(name).ok().filter(|url| !url.trim().is_empty()) else { continue };
        let origin = Origin::parse(&url, name)?;
        let (other, chosen) = first.get_or_insert((name, origin.clone()));
        ensure!(
            origin.has_same_host(chosen),
            "{other} and {name} name different hosts; unset one, or choose with --upstream"
        );
    }
    Ok(first.map(|(_, origin)| origin))
}
