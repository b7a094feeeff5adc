#[derive(clap::Args)]
pub struct Explain {}

impl Explain {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not built yet")
    }
}
