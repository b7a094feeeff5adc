//! The command line, and the commands that only start or show other parts.

pub mod auto_cache;
mod background;
mod command;
mod completions;
mod demo;
mod emulate;
pub(crate) mod emulation;
mod exec;
pub(crate) mod limits;
mod logs;
pub(crate) mod period;
mod reload;
mod serve;
mod signals;
mod status;
mod target;
mod token;

use std::{env, io, process::ExitCode};

use clap::Parser;
use command::Command;
use logs::Logs;
pub(crate) use signals::stop_signals;
pub(crate) use target::{Target, inherited_base_url};

use crate::redact;

/// Keeps Claude API traffic just under its rate limits.
#[derive(Parser)]
#[command(version, after_help = "Examples:\n  paceline demo\n  paceline exec -- python batch.py")]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

pub fn main() -> ExitCode {
    let command = Cli::try_parse().unwrap_or_else(|error| without_secrets(&error).exit()).command;
    let logs = command.logs().inspect(|logs| logs.start(io::stderr));
    command.run().unwrap_or_else(|error| {
        // Whoever reads the results, as `head` does, has seen enough.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        if logs.is_some_and(Logs::is_json) {
            tracing::error!("{error:#}");
        } else {
            say!("paceline: {error:#}");
        }
        ExitCode::FAILURE
    })
}

/// A usage error quotes the argument at fault, so it is made again from arguments that hold no secret.
fn without_secrets(error: &clap::Error) -> clap::Error {
    let arguments = env::args_os().map(|word| redact::without_secrets(&word.to_string_lossy()));
    Cli::try_parse_from(arguments).err().unwrap_or_else(|| clap::Error::new(error.kind()))
}

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory};

    use super::*;

    fn check_examples(command: &Command, path: &str) {
        let help = command.clone().render_help().to_string();
        let (_, examples) = help.split_once("\nExample").unwrap_or_else(|| panic!("{path} has no example"));
        let calls: Vec<_> =
            examples.lines().filter_map(|line| Some(&line[line.find("paceline ")?..])).collect();
        assert!(calls.iter().any(|call| call.starts_with(path)), "no example runs {path}");
        for call in calls {
            let words = call.split(' ').take_while(|&word| word != ">");
            Cli::try_parse_from(words).unwrap_or_else(|error| panic!("{call}: {error}"));
        }
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            check_examples(inner, &format!("{path} {}", inner.get_name()));
        }
    }

    #[test]
    fn every_commands_help_has_an_example_that_parses() {
        check_examples(&Cli::command(), "paceline");
    }
}
