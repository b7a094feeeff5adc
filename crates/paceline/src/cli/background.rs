//! The gateway that a command starts when none is running.

use std::sync::Mutex;

use anyhow::Result;
use clap::Args;

use super::{Target, logs::Logs, serve::Mode, stop_signals};
use crate::{fleet::RedisSettings, node::Node, proxy::Origin, state::State};

#[derive(Args)]
pub struct Background {
    #[command(flatten)]
    mode: Mode,
    #[command(flatten)]
    redis: RedisSettings,
    #[command(flatten)]
    target: Target,
}

impl Background {
    pub async fn run(self) -> Result<()> {
        let config = self.mode.apply(self.target.config()?);
        let fleet = self.redis.fleet(&config.redis)?;
        let origin = Origin::parse(config.upstream.as_deref().unwrap_or_default(), "--upstream")?;
        // Several commands may each start one at the same moment. All join the one that wins.
        let state = State::for_gateway(&State::root(config.state_dir.as_deref())?, &origin);
        let Some(writer) = state.claim()? else {
            return Ok(());
        };
        // Standard error only tells the command that started it why it could not.
        Logs::default().start(Mutex::new(writer.open_log()?));
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        let node = Node::start(&config, fleet, origin, writer, None).await?;
        let host = node.host.clone();
        node.until(host.until_unused(), stop_signals()?).await;
        Ok(())
    }
}
