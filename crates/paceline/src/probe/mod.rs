//! The stepwise load test that finds the binding limit, and the retry drill.

mod call;
mod ceilings;
mod drill;
mod findings;
mod limits;
mod report;
mod sample;
mod sender;
mod steps;
#[cfg(test)]
mod tests;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use http::HeaderMap;
use paceline_claude::BASE_URL_VARIABLES;
use paceline_core::Priority;
use paceline_journal::text::{cost, printable};
use serde_json::json;

use self::{
    call::{DEADLINE, Http},
    ceilings::Factor,
    drill::{DrillFlags, Setup},
    findings::Findings,
    report::figure,
    sample::{Sample, Shape},
    sender::Sender,
    steps::{Plan, ProbeRun},
};
use crate::{
    call_headers,
    cli::{
        Target,
        emulation::{EmulateFlag, TemporaryGateway},
        stop_signals,
    },
    config::Config,
    files::OutputFile,
    fleet::RedisSettings,
    proxy::Origin,
    session::{Joining, Session, SessionOptions},
};

const DRILL_FAILED: u8 = 3;
const INTERRUPTED: u8 = 130;

/// In the order of [`Factor`].
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Rate,
    Concurrency,
    Input,
    Output,
    Drill,
}

#[derive(Args)]
pub struct Probe {
    /// A Messages body, or a file of requests whose first is taken; - is standard input [default: a made-up request]
    sample: Option<PathBuf>,
    /// The model of the made-up request
    #[arg(long, default_value = "claude-sonnet-5", conflicts_with = "sample")]
    model: String,
    /// The most tokens to spend: input, cached or not, plus output
    #[arg(long, default_value_t = 500_000, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    token_cap: u64,
    /// Run these parts alone
    #[arg(long, value_name = "PARTS", value_delimiter = ',', ignore_case = true)]
    only: Vec<Part>,
    /// How long each step sends for
    #[arg(long, default_value = "4", value_name = "SECONDS", value_parser = parse_step)]
    step_seconds: f64,
    /// Spend without asking
    #[arg(long, short)]
    yes: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page that plots the steps
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    emulation: EmulateFlag,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    redis: RedisSettings,
    #[command(flatten)]
    drill: DrillFlags,
}

fn parse_step(text: &str) -> Result<f64, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=60.0).contains(seconds));
    seconds.ok_or("the allowed values are 0.1 to 60 seconds")
}

impl Probe {
    pub async fn run(self) -> Result<ExitCode> {
        // Whatever can be wrong with the flags is found before anything is spent.
        let mut config = self.target.config()?;
        let sample = match &self.sample {
            Some(path) => Sample::from_file(path, &config.models())?,
            None => Sample::made_up(&self.model, &config.models())?,
        };
        let runs = |part: usize| self.only.is_empty() || self.only.iter().any(|&it| it as usize == part);
        let factors = Factor::ALL.into_iter().filter(|&factor| runs(factor as usize)).collect();
        let plan = Plan { factors, token_cap: self.token_cap, step_seconds: self.step_seconds };
        let first_call = sample.call(0, Shape::default()).1;
        ensure!(
            first_call <= plan.token_cap || plan.factors.is_empty(),
            "the first call could cost up to {first_call} tokens, max_tokens included; raise --token-cap"
        );
        let page = self.html.as_deref().map(OutputFile::page).transpose()?;
        let setup = if runs(Part::Drill as usize) { Some(Setup::new(&self.drill).await?) } else { None };
        let joining = match self.emulation.emulate.is_none() && !plan.factors.is_empty() {
            true => Some(Joining::new(&self.target, &self.redis, &BASE_URL_VARIABLES[..1]).await?),
            false => None,
        };
        let headers = match &joining {
            Some(joining) => self.consent(&plan, &sample, &joining.upstream, &config)?,
            None => call_headers::of_calls(&[], true)?,
        };

        let model = sample.model.name.clone();
        let mut stop = stop_signals()?;
        let mut findings = None;
        let mut drill = None;
        let mut is_interrupted = false;
        if !plan.factors.is_empty() {
            let (session, _gateway) = self.open(joining.as_ref(), &config).await?;
            let http = Http::new(Origin::at(session.address), headers)?;
            let sender = Sender::new(&http, sample, config.models());
            let mut probe_run = ProbeRun::new(&plan, sender, |news| say!("{news}"));
            tokio::select! {
                result = probe_run.run() => result?,
                () = stop() => is_interrupted = true,
            }
            findings = Some(Findings::of(&probe_run));
        }
        let mut trouble = None;
        if let Some(setup) = setup.filter(|_| !is_interrupted) {
            say!("retry drill");
            let mut redis = self.redis.clone();
            if self.emulation.emulate.is_some() {
                redis = Default::default();
                config.redis = Default::default();
            }
            tokio::select! {
                result = setup.run(&config, &redis, &model) => match result {
                    Ok(result) => drill = Some(result),
                    // The steps were paid for, so their report still goes out.
                    Err(error) if findings.is_some() => trouble = Some(error),
                    Err(error) => return Err(error),
                },
                () = stop() => is_interrupted = true,
            }
        }

        let nowhere = if findings.is_some() { "the emulator" } else { "the drill's mock" };
        let upstream = joining.map_or(nowhere.into(), |joining| joining.upstream.to_string());
        let sheet = report::sheet(format!("{model} at {upstream}"), findings.as_ref(), drill.as_ref());
        let written = page.map(|page| sheet.write(&page));
        let mut results = json!(findings);
        results["upstream"] = upstream.into();
        results["drill"] = json!(drill);
        let output = if self.json { printable(&results.to_string()) } else { report::text(&sheet) };
        writeln!(io::stdout(), "{output}")?;
        written.transpose()?;
        trouble.map_or(Ok(()), Err)?;
        Ok(match drill {
            _ if is_interrupted => INTERRUPTED.into(),
            Some(drill) if !drill.has_passed => DRILL_FAILED.into(),
            _ => ExitCode::SUCCESS,
        })
    }

    /// Shows the plan, and gives the calls' headers if the user agrees to it.
    fn consent(&self, plan: &Plan, sample: &Sample, upstream: &Origin, config: &Config) -> Result<HeaderMap> {
        let price = config.models().price(&sample.model, 0);
        let [as_input, as_output] = [price.map(|it| it.input), price.map(|it| it.output)]
            .map(|each| cost(each.map(|each| each * plan.token_cap as f64)));
        let factors: Vec<&str> = plan.factors.iter().map(|factor| factor.name()).collect();
        say!(
            "This sends real calls to {} at {upstream}, and they cost money.\n  \
             Sample: about {} input tokens, and at most {} output tokens.\n  \
             Plan: a baseline, then steps of {} s that raise, one at a time: {}.\n  \
             Each ends when a budget runs thin or a call is refused, so other traffic may be slowed.\n  \
             Hard cap: {} tokens, input plus output. Their cost is {as_input} if all are input, and {as_output} if all are output.",
            printable(&sample.model.name),
            figure(sample.estimated_input as f64),
            figure(sample.max_tokens as f64),
            plan.step_seconds,
            factors.join(", "),
            figure(plan.token_cap as f64),
        );
        let headers = call_headers::of_calls(&[], false).context("nothing was sent")?;
        if self.yes {
            return Ok(headers);
        }
        ensure!(io::stdin().is_terminal(), "nothing was sent; add --yes to go ahead");
        write!(io::stderr(), "Go ahead? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
            bail!("nothing was sent");
        }
        Ok(headers)
    }

    async fn open(
        &self,
        joining: Option<&Joining<'_>>,
        config: &Config,
    ) -> Result<(Session, Option<TemporaryGateway>)> {
        let options = SessionOptions {
            priority: Some(Priority::Background),
            tenant: Some("probe".into()),
            deadline: Some(DEADLINE),
            // It measures what its own requests cost.
            auto_cache: Some(false),
            ..SessionOptions::default()
        };
        if let Some(joining) = joining {
            return Ok((joining.join(&options).await?, None));
        }
        let gateway =
            TemporaryGateway::emulated(config, *self.emulation.emulate.clone().unwrap_or_default()).await?;
        Ok((gateway.join(&options).await?, Some(gateway)))
    }
}
