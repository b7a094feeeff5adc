#[derive(clap::Args)]
pub struct Status {}

impl Status {
    pub async fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not built yet")
    }
}
