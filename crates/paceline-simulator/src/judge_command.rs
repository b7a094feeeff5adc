//! The `judge` subcommand.

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Args, ValueEnum};
use paceline_simulator::{
    Sender,
    judge::{Family, Figure, Runs, Summary, Trial, describe},
};

/// Holds Paceline against a direct client that retries without end, on random limiters and traffic. Fails
/// if a target is missed
#[derive(Args)]
pub struct Judge {
    #[arg(long, value_enum, default_value_t = Family::Limited)]
    family: Family,
    #[arg(long, default_value_t = 0, value_name = "SEED")]
    first_seed: u32,
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    draws: u32,
    /// Spread the calls over this many gateways, which share a store
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1_000))]
    nodes: Option<u16>,
    /// Put something else on trial in Paceline's place
    #[arg(long, value_enum)]
    control: Option<Control>,
    /// Print the targets and every draw as JSON
    #[arg(long)]
    json: bool,
    /// Run this draw alone, and describe it in full
    #[arg(long, conflicts_with_all = ["first_seed", "draws", "json"])]
    seed: Option<u64>,
    /// Before the description, print every send, reply, refusal and notice
    #[arg(long, requires = "seed")]
    log: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Control {
    /// No pacing, and the callers' own retries
    Unpaced,
    /// An even 90% of the limits
    FixedRate,
    /// The direct client that retries without end
    Endless,
    /// A first-come line that can see the limiter
    Oracle,
}

impl Judge {
    pub fn run(self) -> Result<ExitCode> {
        let sender = match self.control {
            None => Sender::Paceline,
            Some(Control::Unpaced) => Sender::SdkDefaults,
            Some(Control::FixedRate) => Sender::FixedPacer,
            Some(Control::Endless) => Sender::EndlessRetries,
            Some(Control::Oracle) => Sender::Oracle,
        };
        let trial = Trial { family: self.family, sender, nodes: self.nodes.map(usize::from) };
        let out = &mut BufWriter::new(io::stdout().lock());
        let is_met = match self.seed {
            Some(seed) => self.print_one(out, trial, seed)?,
            None => self.print_many(out, trial)?,
        };
        out.flush()?;
        Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn print_one(&self, out: &mut impl Write, trial: Trial, seed: u64) -> Result<bool> {
        let mut draw = trial.draw(seed);
        draw.setup.keeps_timeline = self.log;
        let runs = Runs::of(&draw, trial.sender);
        for (seconds, event) in &runs.tried.timeline {
            writeln!(out, "{seconds:9.3} {event}")?;
        }
        writeln!(out, "{}", describe(&draw, &runs))?;
        Ok(runs.figures(&draw).iter().all(Figure::is_met))
    }

    fn print_many(&self, out: &mut impl Write, trial: Trial) -> Result<bool> {
        let first = u64::from(self.first_seed);
        let summary = Summary::of(trial, first..first + u64::from(self.draws));
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&summary)?)?;
        } else {
            writeln!(out, "{:?}: {} draws from seed {first}\n\n{summary}", self.family, self.draws)?;
        }
        Ok(summary.is_met())
    }
}
