//! `--emulate`: a command runs against the embedded emulator, with no key and no lasting state.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::{Args, Command, FromArgMatches};
use paceline_emulator::{Emulator, Settings};
use tempfile::TempDir;

use crate::{
    config::Config,
    net::bind_loopback,
    node::Node,
    proxy::Origin,
    session::{Session, SessionOptions},
    state::State,
};

#[derive(Args, Clone, Debug)]
pub struct EmulateFlag {
    /// Run against the embedded emulator, with no key. It takes the flags of `emulate`, as in --emulate=itpm=30000,reply-tokens=40
    #[arg(long, value_name = "SETTINGS", value_parser = parse_settings)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "")]
    pub emulate: Option<Box<Settings>>,
}

fn parse_settings(text: &str) -> Result<Box<Settings>, String> {
    let is_name = |word: &str| word.starts_with(char::is_alphabetic);
    // Spelled as flags, `--itpm 30000` works too.
    let flags = text.split(',').flat_map(|part| part.split_whitespace().enumerate());
    let flags = flags
        .map(|(index, word)| if index == 0 && is_name(word) { format!("--{word}") } else { word.into() });
    let command =
        Settings::augment_args(Command::new("emulate").no_binary_name(true).disable_help_flag(true));
    let settings = command.try_get_matches_from(flags).and_then(|found| Settings::from_arg_matches(&found));
    let settings = settings.map_err(|error| {
        let reason = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        format!("{reason}; `paceline emulate --help` lists the settings")
    })?;
    settings.validate().map_err(|error| error.to_string())?;
    Ok(Box::new(settings))
}

/// An emulator on a free loopback port, for as long as the process lives.
pub fn start_emulator(settings: Settings) -> Result<(Emulator, SocketAddr)> {
    let emulator = Emulator::new(settings)?;
    let (listener, address) = bind_loopback()?;
    tokio::spawn(emulator.clone().serve(listener));
    Ok((emulator, address))
}

/// A gateway in this process that is in no fleet, and whose state goes when it does.
pub struct TemporaryGateway {
    pub state: State,
    pub upstream: Origin,
    _node: Node,
    _root: TempDir,
}

impl TemporaryGateway {
    pub async fn start(config: &Config, upstream: &Origin) -> Result<Self> {
        let root = TempDir::new().context("cannot make a temporary directory; set TMPDIR")?;
        let state = State::of(root.path(), upstream);
        let writer = state.clone().claim()?.context("cannot lock the temporary state")?;
        let node = Node::start(config, None, upstream.clone(), writer, None).await?;
        Ok(Self { state, upstream: upstream.clone(), _node: node, _root: root })
    }

    /// Before an emulator of its own.
    pub async fn emulated(config: &Config, settings: Settings) -> Result<Self> {
        let (_, address) = start_emulator(settings)?;
        Self::start(config, &Origin::at(address)).await
    }

    pub async fn join(&self, options: &SessionOptions) -> Result<Session> {
        Session::open(&self.state, &self.upstream, options)
            .await
            .context("the temporary gateway does not answer")
    }
}
