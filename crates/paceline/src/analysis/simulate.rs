//! "What if" on the user's own traffic, in virtual time.

mod input;
mod page;
mod text;

use std::{
    io::{Write, stdout},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use jiff::{Span, SpanRelativeTo};
use paceline_claude::{Hasher, Models, Tier};
use paceline_core::Policy;
use paceline_journal::text::{number, printable};
use paceline_simulator::{
    Sender,
    what_if::{Limits, MOST_CALLS, Outcome, Scenario, Traffic, smallest_limits},
};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{
    cli::{Target, limits::LimitFlags},
    files::OutputFile,
    print::write_json,
};

const WHAT_IF: &str = "What if";

#[derive(Args)]
pub struct Simulate {
    #[command(flatten)]
    input: input::Input,
    #[command(flatten, next_help_heading = "Limits (by default, those that the journal recorded)")]
    limits: LimitFlags,
    /// So many times the calls in the same time, from so many times the workers
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = parse_factor, help_heading = WHAT_IF)]
    scale: f64,
    /// The part of each prompt that is read from the cache, such as 0.8 or 80% [default: as in the input]
    #[arg(long, value_name = "SHARE", value_parser = parse_share, help_heading = WHAT_IF)]
    cache_hit_rate: Option<f64>,
    /// Spread the calls over this many gateways, which share a Redis
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=100), help_heading = WHAT_IF)]
    nodes: u16,
    /// Hand the calls to this many workers, each of which takes the next when its last has ended
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = WHAT_IF)]
    workers: Option<u32>,
    /// Make each call at its recorded time, even where a journal shows workers or a trace's times look rounded
    #[arg(long, conflicts_with = "workers", help_heading = WHAT_IF)]
    keep_times: bool,
    /// Time to a reply's first token [default: as in the journal, or 0.9]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = WHAT_IF)]
    first_token_seconds: Option<f64>,
    /// Speed of generation [default: as in the journal, or 85]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = WHAT_IF)]
    tokens_per_second: Option<u32>,
    /// Also find the smallest limits under which 95 calls in 100 wait at most this long, such as 5s or 2m
    #[arg(long, value_name = "TIME", value_parser = parse_seconds, help_heading = WHAT_IF)]
    p95_wait: Option<f64>,
    /// Print the result as JSON
    #[arg(long, help_heading = None)]
    json: bool,
    /// Also write a self-contained report with plots
    #[arg(long, value_name = "FILE", help_heading = None)]
    html: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Where the journal and the settings are")]
    target: Target,
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    let factor =
        text.trim_matches(['x', '×']).parse().ok().filter(|factor| (0.001..=1_000.0).contains(factor));
    factor.ok_or("give a number from 0.001 to 1000, such as 3")
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share =
        number.parse().ok().map(|number: f64| number / whole).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("give a share from 0 to 1, or from 0% to 100%")
}

pub(super) fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let with_unit = || text.parse::<Span>()?.to_duration(SpanRelativeTo::days_are_24_hours());
    text.parse()
        .ok()
        .or_else(|| with_unit().ok().map(|duration| duration.as_secs_f64()))
        .filter(|seconds| (0.0..=1e8).contains(seconds))
        .ok_or("give seconds, or a time such as 500ms or 2m")
}

/// What was asked and found for one pool.
#[derive(Serialize)]
struct Finding {
    pool: String,
    #[serde(serialize_with = "named")]
    limits: Limits,
    nodes: u16,
    scale: f64,
    calls: u64,
    /// Cache reads apart.
    input_tokens: u64,
    output_tokens: u64,
    cache_hit_rate: f64,
    /// Of all the calls. `None` if a model has no price.
    cost_usd: Option<f64>,
    /// The number in each run that workers make.
    workers: Vec<usize>,
    /// The calls that wait in each run that keeps a line, as `batch` does.
    lines: Vec<usize>,
    /// The calls that come at their own times.
    open_arrivals: usize,
    recorded: Option<Outcome>,
    with_paceline: Outcome,
    without_paceline: Outcome,
    smallest_limits: Option<Smallest>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Smallest {
    p95_wait_seconds: f64,
    is_met: bool,
    #[serde(serialize_with = "named")]
    limits: Limits,
    /// The lowest whose published limits are no smaller.
    tier: Option<&'static str>,
    /// Under those limits or, if none are enough, under no limits.
    with_paceline: Outcome,
}

fn named<S: Serializer>([rpm, itpm, otpm]: &Limits, serializer: S) -> Result<S::Ok, S::Error> {
    json!({ "rpm": rpm, "itpm": itpm, "otpm": otpm }).serialize(serializer)
}

impl Simulate {
    pub fn run(self) -> Result<()> {
        let page = self.html.as_deref().map(OutputFile::page).transpose()?;
        let config = self.target.config()?;
        let models = config.models();
        let policy = config.policy(&models, &Hasher::new([0; 32]))?;
        let (source, pools) =
            self.input.read(&self.target, &models, self.keep_times || self.workers.is_some())?;
        for name in config.unknown_pools() {
            ensure!(
                pools.iter().any(|traffic| *traffic.pool == *name),
                "the ceilings of [pools.{name:?}] would apply to nothing; correct the name, or remove the table"
            );
        }
        let calls = self.scale * pools.iter().flat_map(Traffic::calls).count() as f64;
        ensure!(
            calls <= MOST_CALLS as f64,
            "that makes {} calls, and a run takes {} at most; lower --scale, or use less of the input",
            number(calls),
            number(MOST_CALLS as f64)
        );
        let mut findings = Vec::new();
        let mut left_out = Vec::new();
        for traffic in pools {
            match self.limits_of(&traffic, &models) {
                Ok(limits) => {
                    findings.push(self.judge(self.varied(traffic, &models), limits, &policy, &models))
                }
                Err(reason) => left_out.push(reason),
            }
        }
        if findings.is_empty() {
            return Err(left_out.remove(0));
        }
        left_out.iter().for_each(|reason| say!("paceline: leaving out a pool, since {reason}"));
        match self.json {
            true => write_json(stdout(), &json!({ "source": source, "pools": findings }))?,
            false => {
                writeln!(stdout(), "{}", Vec::from_iter(findings.iter().map(text::describe)).join("\n\n"))?
            }
        }
        page.map_or(Ok(()), |page| page::sheet(source, &findings).write(&page))
    }

    fn limits_of(&self, traffic: &Traffic, models: &Models) -> Result<Limits> {
        let given = self.limits.of(models, &traffic.pool);
        let pool = printable(&traffic.pool);
        ensure!(
            !self.limits.is_given() || given != [None; 3],
            "no tier's limits are published for {pool}; give --rpm, --itpm and --otpm"
        );
        let limits = [0, 1, 2].map(|index| given[index].or(traffic.limits[index]));
        ensure!(
            limits != [None; 3] || self.p95_wait.is_some(),
            "the limits of {pool} are not known; give --tier, or --rpm, --itpm and --otpm, or find them with --p95-wait"
        );
        Ok(limits)
    }

    fn varied(&self, mut traffic: Traffic, models: &Models) -> Traffic {
        if self.workers.is_some() || self.keep_times {
            let workers = self.workers.map(|workers| workers as usize);
            traffic.programs.iter_mut().for_each(|program| program.set_workers(workers));
        }
        traffic.scale(self.scale);
        match self.cache_hit_rate {
            Some(_) if models.model(&traffic.pool, false).cache_reads_count => {
                traffic.notes.push(
                    "Cache reads count against this pool's limit, so the hit rate changes nothing.".into(),
                );
            }
            Some(rate) => traffic.set_cache_hit_rate(rate),
            None => {}
        }
        let pace = &mut traffic.pace;
        pace.first_token_seconds = self.first_token_seconds.unwrap_or(pace.first_token_seconds);
        pace.tokens_per_second = self.tokens_per_second.map_or(pace.tokens_per_second, f64::from);
        traffic
    }

    fn judge(&self, traffic: Traffic, limits: Limits, policy: &Policy, models: &Models) -> Finding {
        let mut scenario = Scenario { traffic: &traffic, limits, nodes: self.nodes.into(), policy };
        let smallest = self.p95_wait.map(|wait| smallest(scenario, wait, models));
        if let Some(smallest) = smallest.as_ref().filter(|_| limits == [None; 3]) {
            scenario.limits = smallest.limits;
        }
        let [calls, input_tokens, output_tokens] = traffic.totals();
        let open = traffic.programs.iter().filter(|program| program.workers.is_none());
        let sizes = |keeps_line: bool| {
            let programs = traffic.programs.iter().filter(|program| program.keeps_line == keeps_line);
            programs.filter_map(|program| program.workers).collect()
        };
        let with_paceline = scenario.run(Sender::Paceline);
        Finding {
            pool: traffic.pool.clone(),
            limits: scenario.limits,
            nodes: self.nodes,
            scale: self.scale,
            calls,
            input_tokens,
            output_tokens,
            cache_hit_rate: traffic.cache_hit_rate(),
            cost_usd: traffic.cost_usd(),
            workers: sizes(false),
            lines: sizes(true),
            open_arrivals: open.map(|program| program.calls.len()).sum(),
            without_paceline: scenario.run(Sender::SdkDefaults),
            smallest_limits: smallest,
            notes: text::assumptions(&traffic, scenario.limits),
            with_paceline,
            recorded: traffic.recorded,
        }
    }
}

fn smallest(scenario: Scenario, p95_wait_seconds: f64, models: &Models) -> Smallest {
    let pool = &scenario.traffic.pool;
    say!("Searching for the smallest limits of {}.", printable(pool));
    let (limits, with_paceline) = smallest_limits(scenario, p95_wait_seconds);
    let covers = |tier: &Tier| {
        let both = models.published_limits(pool, *tier).zip(limits);
        both.is_some_and(|(published, needed)| published.iter().zip(needed).all(|(&has, needs)| has >= needs))
    };
    Smallest {
        p95_wait_seconds,
        is_met: limits.is_some(),
        limits: limits.map_or([None; 3], |limits| limits.map(Some)),
        tier: Tier::ALL.into_iter().find(covers).map(Tier::name),
        with_paceline,
    }
}
