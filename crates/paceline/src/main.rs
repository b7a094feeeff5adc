use std::process::ExitCode;

use clap::Parser;
use paceline::commands::Command;

/// Keeps Claude API traffic just under its rate limits.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let Cli { command } = Cli::parse();
    command.run().unwrap_or_else(|error| {
        eprintln!("paceline: {error:#}");
        ExitCode::FAILURE
    })
}
