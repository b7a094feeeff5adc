#[derive(clap::Args)]
pub struct DeadLetters {}

impl DeadLetters {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not built yet")
    }
}
