//! The `paceline` program. Programs that want pacing in process use `paceline-governor`.

/// `eprintln!`, without its panic when nobody reads standard error any more.
macro_rules! say {
    ($($text:tt)+) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($text)+) + "\n").as_bytes())
    };
}

mod admin;
mod commands;
mod config;
mod fleet;
mod gateway;
mod lines;
mod sessions;
mod state;

use std::{io, process::ExitCode};

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps Claude API traffic just under its rate limits.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        // Whoever reads the results, as `head` does, has seen enough.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        say!("paceline: {error:#}");
        ExitCode::FAILURE
    })
}
