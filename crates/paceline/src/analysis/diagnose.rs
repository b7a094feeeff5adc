//! The diagnosis of what one journal holds, or several: as text, as JSON, or as a page to share.

mod question;

use std::{
    io::{Write, stdout},
    path::PathBuf,
};

use anyhow::Result;
use clap::Args;
use jiff::tz::TimeZone;
use paceline_journal::diagnosis::Diagnosis;
pub use question::Question;

use super::{journals, simulate::parse_seconds};
use crate::{
    admin::{self, AdminFlags},
    cli::{Target, period::PeriodFlags},
    files::OutputFile,
    print::write_json,
};

#[derive(Args)]
pub struct Diagnose {
    /// Journals or state directories of several gateways, to judge as one [default: this machine's]
    #[arg(value_name = "JOURNAL", conflicts_with = "admin")]
    journals: Vec<PathBuf>,
    #[command(flatten)]
    period: PeriodFlags,
    /// Look only at this tenant's calls
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// A limit to ask for is the smallest under which 95 calls in 100 wait no longer than this
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_seconds)]
    p95_wait: f64,
    /// Print the diagnosis as JSON
    #[arg(long)]
    json: bool,
    /// Also write a self-contained report with plots. Ids are masked
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    target: Target,
}

impl Diagnose {
    pub async fn run(self) -> Result<()> {
        let page = self.html.as_deref().map(OutputFile::page).transpose()?;
        let diagnosis = self.read().await?;
        if diagnosis.pools.is_empty() && (self.period.is_given() || self.tenant.is_some()) {
            say!("paceline: leave out --since, --until and --tenant to look at all that is kept.");
            if self.tenant.is_some() || self.journals.len() > 1 {
                say!(
                    "paceline: with --tenant or several journals, only the calls of the last max_days are read."
                );
            }
            if self.tenant.is_some() {
                say!("paceline: `paceline usage` lists the tenants' names.");
            }
        }
        if let Some(page) = page {
            page.write_page(&admin::report(&diagnosis)?)?;
        }
        match self.json {
            true => write_json(stdout(), &diagnosis)?,
            false => write!(stdout(), "{diagnosis}")?,
        }
        Ok(())
    }

    async fn read(&self) -> Result<Diagnosis> {
        let period = self.period.resolve(TimeZone::system())?;
        let question =
            Question { period, tenant: self.tenant.clone(), p95_wait_seconds: Some(self.p95_wait) };
        if let Some(gateway) = self.admin.one()? {
            return gateway.ask("diagnosis", &question).await;
        }
        let readers = journals::open(&self.journals, &self.target)?;
        question.answer(&readers, self.target.config()?.models().into(), u64::MAX)
    }
}
