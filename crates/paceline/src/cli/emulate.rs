use anyhow::Result;
use clap::Args;
use paceline_emulator::{Emulator, Settings};

use crate::{
    cli::logs::Logs,
    net::{bind, raise_descriptor_limit},
};

#[derive(Args)]
pub struct Emulate {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1:8431", value_name = "ADDRESS")]
    listen: String,
    #[command(flatten)]
    pub logs: Logs,
    #[command(flatten)]
    settings: Settings,
}

impl Emulate {
    pub async fn run(self) -> Result<()> {
        let emulator = Emulator::new(self.settings)?;
        raise_descriptor_limit();
        let listener = bind(&self.listen, "--listen").await?;
        let mut stop = super::stop_signals()?;
        tracing::info!("emulating the Claude API on http://{}", listener.local_addr()?);
        tokio::select! {
            _ = emulator.serve(listener) => {}
            () = stop() => {}
        }
        Ok(())
    }
}
