mod judge_command;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use comfy_table::{Table, presets};
use paceline_simulator::{Fleet, Sender, Setup, scenarios};
use serde_json::json;

/// Prints the scorecard: Paceline beside three baselines, in virtual time. Fails if a target is missed.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Scorecard {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only the rows whose names contain this
    #[arg(default_value = "")]
    rows: String,
    /// Each figure is the worst of this many
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    seeds: u64,
    #[arg(long, default_value_t = 0, value_name = "SEED")]
    first_seed: u32,
    /// Simulated minutes in each run. The targets are set for 60
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(2..=600))]
    minutes: u32,
    /// Spread the calls over this many gateways, which share a store
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1_000))]
    nodes: Option<u16>,
    /// Run Paceline alone
    #[arg(long)]
    no_baselines: bool,
    /// The folder with the Azure and Mooncake traces
    #[arg(long, default_value = "../shared/traces", value_name = "DIR")]
    traces: PathBuf,
    /// Print one line of JSON for each row
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Judge(judge_command::Judge),
}

fn main() -> Result<ExitCode> {
    let options = Scorecard::parse();
    if let Some(Command::Judge(judge)) = options.command {
        return judge.run();
    }
    let mut rows = scenarios::synthetic();
    if options.traces.is_dir() {
        rows.extend(scenarios::traces(&options.traces)?);
    } else {
        eprintln!("Leaving out the two trace rows: there is no {}", options.traces.display());
    }
    rows.retain(|row| row.name.to_lowercase().contains(&options.rows.to_lowercase()));
    ensure!(!rows.is_empty(), "no row's name contains {:?}", options.rows);
    let nodes = options.nodes;
    let vary = move |setup: &mut Setup| {
        if let Some(nodes) = nodes {
            setup.fleet = Fleet::even(nodes.into(), scenarios::ROUND_TRIP);
        }
    };
    let rows: Vec<_> = rows.into_iter().map(|row| row.varied(vary)).collect();
    let first = u64::from(options.first_seed);
    let minutes = f64::from(options.minutes);

    let senders = &Sender::ALL[..if options.no_baselines { 1 } else { Sender::ALL.len() }];
    let names = &["Paceline", "SDK defaults", "100 retries", "90% pacer"][..senders.len()];
    let mut table = Table::new();
    let mut is_met = true;
    table.load_style(presets::ASCII_MARKDOWN).set_header(["Workload", "Target", "Met"].iter().chain(names));
    for row in &rows {
        eprintln!("{}", row.name);
        let scores: Vec<_> = senders
            .iter()
            .filter_map(|&sender| row.worst(sender, first..first + options.seeds, minutes))
            .collect();
        let missed = &scores[0].missed_seeds;
        is_met &= missed.is_empty();
        if options.json {
            let scores: serde_json::Map<_, _> =
                names.iter().zip(&scores).map(|(name, score)| (name.to_string(), json!(score))).collect();
            println!(
                "{}",
                json!({ "workload": row.name, "refusals": row.refusals, "targets": row.targets, "scores": scores })
            );
        }
        let target = row
            .targets
            .iter()
            .fold(format!("100%, {}", row.refusals), |all, target| format!("{all}, {target}"));
        let met = if missed.is_empty() { "yes".into() } else { format!("not seeds {missed:?}") };
        table.add_row(
            [row.name.clone(), target, met].into_iter().chain(scores.iter().map(ToString::to_string)),
        );
    }
    if !options.json {
        println!(
            "Calls finished, 429s per 100 calls, and the row's own measures; each the worst of {} seeds.\n\n{table}",
            options.seeds
        );
    }
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
