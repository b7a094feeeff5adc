//! Prices a file of requests offline, one line at a time.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use clap::Args;
use paceline_claude::Models;
use paceline_core::{Request, Tokens, add_costs};
use paceline_journal::text::{cost, printable};
use serde_json::json;

use crate::{
    config::Config,
    files::{CacheForecast, lines::Lines, written_for_hour},
    print::{table, write_json},
};

#[derive(Args)]
pub struct Estimate {
    /// Message Batches lines or Messages bodies, one to a line of up to 128 MB, plain or gzip; - is standard input
    file: PathBuf,
    /// Print one line of JSON for each request, in place of the totals
    #[arg(long)]
    json: bool,
    /// A TOML file of settings, for its model table and prices
    #[arg(long, env = "PACELINE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Total {
    requests: u64,
    input_tokens: u64,
    /// With what the file's own breakpoints write and read. `None` if a model has no price.
    input_cost: Option<f64>,
    /// With the longest replies.
    most_cost: Option<f64>,
}

impl Total {
    const ZERO: Self = Self { requests: 0, input_tokens: 0, input_cost: Some(0.0), most_cost: Some(0.0) };

    fn of(request: &Request, input: Tokens, models: &Models) -> Self {
        let price = models.price(&request.model, input.prompt());
        let cost = |output| Some(price?.of(&Tokens { output, ..input }, written_for_hour(request, input)));
        Self {
            requests: 1,
            input_tokens: input.prompt(),
            input_cost: cost(0),
            most_cost: cost(request.max_tokens.unwrap_or(0)),
        }
    }

    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.input_tokens += other.input_tokens;
        self.input_cost = add_costs(self.input_cost, other.input_cost);
        self.most_cost = add_costs(self.most_cost, other.most_cost);
    }
}

impl Estimate {
    pub fn run(self) -> Result<()> {
        let models = Config::load(self.config.as_deref())?.models();
        let mut lines = Lines::open(&self.file)?;
        let mut overall = Total::ZERO;
        let mut cache = CacheForecast::default();
        let mut by_model = BTreeMap::new();
        for line in &mut lines {
            let line = line?;
            let request = line.read(&models)?;
            let one = Total::of(&request, cache.add(&request), &models);
            if self.json {
                let result = json!({
                    "custom_id": line.custom_id,
                    "input_tokens": one.input_tokens,
                    "input_cost_usd": one.input_cost,
                    "most_cost_usd": one.most_cost,
                });
                write_json(io::stdout(), &result)?;
            } else {
                by_model.entry(line.model).or_insert(Total::ZERO).add(one);
            }
            overall.add(one);
        }
        if overall.requests == 0 {
            say!("paceline: {} holds no requests", lines.name);
        }
        if !self.json {
            writeln!(io::stdout(), "{}", totals_table(by_model, overall))?;
        }
        Ok(())
    }
}

fn totals_table(by_model: BTreeMap<String, Total>, overall: Total) -> String {
    let row = |(model, Total { requests, input_tokens, input_cost, most_cost }): (String, Total)| {
        [printable(&model), requests.to_string(), input_tokens.to_string(), cost(input_cost), cost(most_cost)]
    };
    let heads = ["Model", "Requests", "Input tokens", "Input cost", "With longest replies"];
    table(heads, by_model.into_iter().chain([("Total".into(), overall)]).map(row), 1)
}
