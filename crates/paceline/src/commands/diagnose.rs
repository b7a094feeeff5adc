#[derive(clap::Args)]
pub struct Diagnose {}

impl Diagnose {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not built yet")
    }
}
