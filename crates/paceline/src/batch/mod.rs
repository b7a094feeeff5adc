//! Runs a file of requests through this machine's gateway, so that it can be stopped and resumed at any moment.

mod backlog;
mod caller;
mod calls;
mod context;
mod cost_limit;
mod forecast;
mod input;
mod lane;
mod marker;
pub mod message;
mod object;
mod outage;
mod progress;
mod reader;
mod remote;
mod result_line;
mod results;
mod resuming;
mod run;
mod sharing;
mod summary;

use std::{
    cell::RefCell,
    fmt::Display,
    fs,
    future::pending,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use paceline_claude::BASE_URL_VARIABLES;
use paceline_core::{FailurePatience, Priority};
use paceline_governor::parse_tenant;
use serde::Serialize;
use tokio::sync::mpsc;

use self::{
    caller::Caller,
    context::Context,
    cost_limit::{CostLimit, parse_dollars},
    forecast::Forecast,
    input::Input,
    outage::{OutageClock, USUAL_PATIENCE},
    remote::{
        Api, Remote, Route,
        deadline::{Direct, parse_time},
        submission_file::{EMBEDDED_EMULATOR, STILL_BILLED, SubmissionFile},
    },
    results::Results,
    resuming::Resuming,
    run::Run,
    summary::Summary,
};
use crate::{
    analysis::dead_letters::export::close_replayed,
    call_headers::{self, Header, HeaderParser},
    cli::{
        Target,
        auto_cache::AutoCacheFlag,
        emulation::{EmulateFlag, TemporaryGateway},
        limits::LimitFlags,
    },
    config::Config,
    files::lines::name_of,
    fleet::RedisSettings,
    print::write_json,
    proxy::{BatchSettings, Origin, Upstream, would_reach_api},
    session::{Joining, Session, SessionOptions, ask_status},
    state::State,
};

/// Nobody waits for a batch's call, so it may stay in line as long as the gateway allows.
const DEADLINE: Duration = Duration::from_hours(24);
/// About five attempts. A server error that lasts longer is the request's own, or an outage.
const FAILURE_PATIENCE: Duration = Duration::from_secs(15);

/// Results from Message Batches that wait to be written.
const MOST_REMOTE_EVENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Via {
    Direct,
    Batches,
}

#[derive(Args)]
pub struct Batch {
    /// Message Batches lines or Messages bodies, one to a line, plain or gzip
    file: PathBuf,
    /// The file of results, in the Message Batches format. Name the same one to resume
    #[arg(short, long, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Also send again the requests whose result is an error
    #[arg(long)]
    retry_failed: bool,
    /// Stop, resumably, once nothing has succeeded for so long. With 0, a request that fails for 15 s is an error [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    max_outage: Option<u64>,
    /// Resume from results whose .paceline or .batches file is lost, or that came from an upstream on this machine
    #[arg(long)]
    trust_output: bool,
    #[command(flatten)]
    auto_cache: AutoCacheFlag,
    /// Send through the Message Batches API, at half the price and within a day [default: direct]
    #[arg(long, value_name = "ROUTE", ignore_case = true)]
    via: Option<Via>,
    /// Finish by then as cheaply as possible: through Message Batches, and directly when time runs short. Such as 07:00 or 90m
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    by: Option<SystemTime>,
    /// Send so many requests directly first, and submit the rest only if they succeed
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    try_first: usize,
    /// Cancel what this output still has at Message Batches, keep the results that are finished, and stop
    #[arg(long)]
    cancel: bool,
    /// Stop, resumably, before the results in the output could have cost more than this
    #[arg(long, value_name = "USD", value_parser = parse_dollars)]
    max_cost: Option<f64>,
    /// The priority of its calls: interactive, normal or background
    #[arg(long, value_name = "PRIORITY", default_value = "background")]
    priority: Priority,
    /// The name under which its calls share their key's quota
    #[arg(long, value_name = "NAME", value_parser = parse_tenant)]
    tenant: Option<String>,
    /// A header for every call, such as "anthropic-beta: NAME"; repeatable
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = HeaderParser)]
    headers: Vec<Header>,
    /// Give the summary or the forecast as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    emulate: EmulateFlag,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    redis: RedisSettings,
    /// Send nothing: check the file, count its tokens and, given limits, say how long it takes
    #[arg(long, help_heading = "Dry run")]
    dry_run: bool,
    /// The mean length of a reply [default: anything up to max_tokens]
    #[arg(long, value_name = "N", requires = "dry_run", help_heading = "Dry run")]
    reply_tokens: Option<u64>,
    #[command(flatten, next_help_heading = "Dry run")]
    limits: LimitFlags,
}

impl Batch {
    pub async fn run(self) -> Result<ExitCode> {
        let config = self.target.config()?;
        let models = config.models();
        let auto_caches = self.auto_cache.or_setting(&config) == Some(true);
        let output = self.output.as_ref().filter(|_| !self.dry_run);
        self.check_flags(output)?;
        let mut forecast =
            Forecast::new(self.reply_tokens, self.limits(), &models, auto_caches, self.route().submits);
        let wants_outlines = auto_caches || output.is_none();
        let input = Input::check(&self.file, &models, wants_outlines, &mut |line, request, outline| {
            forecast.add(line, request, outline)
        })?;
        let (forecast, mut sharing) = forecast.finish(&config.ceilings(&models)?);
        let Some(output) = output else {
            if self.output.is_some() || self.max_cost.is_some() {
                say!(
                    "paceline: a dry run forecasts the whole file, whatever the output holds or --max-cost allows"
                );
            }
            self.report(&forecast)?;
            return Ok(ExitCode::SUCCESS);
        };
        if let Some(pool) = forecast.unpriced_pool().filter(|_| self.max_cost.is_some()) {
            bail!(
                "nothing was sent: --max-cost needs a price for {pool}; set its input and output under [prices] in the settings"
            );
        }
        let began = Instant::now();
        let is_emulated = self.emulate.emulate.is_some();
        let headers = call_headers::of_calls(&self.headers, is_emulated)?;
        let is_local = is_emulated || self.joining().await?.upstream.is_loopback();
        let resuming = Resuming {
            is_emulated,
            is_local,
            drops_errors: self.retry_failed,
            trusts_output: self.trust_output,
        };
        let has_batches = SubmissionFile::path(&fs::canonicalize(output).unwrap_or(output.into())).exists();
        ensure!(
            has_batches || !self.cancel,
            "nothing was cancelled, since no file lists Message Batches for {}",
            name_of(output)
        );
        let mut results = Results::open(output, &input, resuming)
            .map_err(|error| if has_batches { anyhow!("{error:#}. {STILL_BILLED}") } else { error })?;
        let mut summary = Summary::new(&input, &results);
        let (earlier_cost, most_earlier_cost) = results.cost(&input, &models)?;
        summary.earlier_cost_usd = earlier_cost;
        // With --by, the route and so the price are not known yet.
        summary.announce(&results, forecast.cost().filter(|_| self.by.is_none() && !self.cancel));
        if results.left() > 0 || SubmissionFile::path(results.path()).exists() {
            let mut rows: Vec<_> =
                (0..input.count() as u32).filter(|&row| !results.has_result(row as usize)).collect();
            sharing.arrange(&mut rows);
            let limit = match self.max_cost {
                Some(most) => CostLimit::new(most, most_earlier_cost),
                None => CostLimit::default(),
            };
            let direct = &RefCell::new(Direct::new(&input, &models));
            let context =
                Context { input: &input, models: &models, sharing: &sharing, limit: &limit, direct };
            self.send(&config, context, rows, headers, &mut results, &mut summary).await?;
        }
        if !is_emulated && !results.replayed.is_empty() {
            let journal = self.joining().await?.state().journal_path();
            if let Err(error) = close_replayed(&journal, &results.replayed) {
                say!("paceline: the dead letters that have now succeeded may still be open: {error:#}");
            }
        }
        summary.seconds_late = self.by.and_then(|by| by.elapsed().ok()).map(|late| late.as_secs_f64());
        summary.close(&results, began.elapsed());
        // The exit code matters more than a reader that has left.
        _ = self.report(&summary);
        Ok(summary.exit_code())
    }

    fn report(&self, report: &(impl Display + Serialize)) -> Result<()> {
        if self.json { write_json(io::stdout(), report) } else { Ok(writeln!(io::stdout(), "{report}")?) }
    }

    fn check_flags(&self, output: Option<&PathBuf>) -> Result<()> {
        ensure!(
            self.by.is_none() || self.via != Some(Via::Direct),
            "--by uses Message Batches; leave out --via direct"
        );
        ensure!(self.try_first == 0 || self.route().submits, "--try-first is for --via batches and --by");
        let Some(output) = output else { return Ok(()) };
        ensure!(
            !self.limits.is_given(),
            "--tier, --rpm, --itpm and --otpm are for --dry-run; a run learns its limits, and keeps to any ceilings under [limits] in --config"
        );
        ensure!(
            !output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz")),
            "results are plain text, since a run resumes from them; name the output without .gz, and compress it afterwards"
        );
        Ok(())
    }

    /// Those of a dry run.
    fn limits(&self) -> LimitFlags {
        let mut limits = self.limits;
        if let Some(emulator) = self.emulate.emulate.as_ref().filter(|_| !limits.is_given()) {
            [limits.rpm, limits.itpm, limits.otpm] = [emulator.rpm, emulator.itpm, emulator.otpm].map(Some);
        }
        limits
    }

    fn route(&self) -> Route {
        Route {
            submits: self.via == Some(Via::Batches) || self.by.is_some(),
            by: self.by,
            try_first: self.try_first,
            cancels: self.cancel,
            // Zero is about requests that always fail, and one failed poll must not end a run.
            longest_outage: self
                .max_outage
                .filter(|&seconds| seconds > 0)
                .map_or(USUAL_PATIENCE, Duration::from_secs),
        }
    }

    async fn send(
        &self,
        config: &Config,
        context: Context<'_>,
        rows: Vec<u32>,
        headers: http::HeaderMap,
        results: &mut Results,
        summary: &mut Summary,
    ) -> Result<()> {
        let (session, state, upstream, embedded) = self.join(config).await?;
        let status = ask_status(&state).await.map(|(_, status)| status).unwrap_or_default();
        ensure!(
            !status.is_observing,
            "the gateway only observes, so nothing would pace the batch; stop it or unset `observe`, or choose another --state-dir"
        );
        let upstream_name = embedded.as_ref().map_or(upstream.name(), |_| EMBEDDED_EMULATOR.into());
        let mut file = SubmissionFile::open(results.path(), context.input, &upstream_name)?;
        let route = self.route();
        let uses_batches = route.submits || route.cancels || !file.submissions.is_empty();
        // Message Batches are asked directly, which would show the API a tenant's token.
        ensure!(
            !(uses_batches && status.holds_key),
            "this machine's gateway holds the API key, and its tokens do not open Message Batches; send the requests directly, or use a key of your own and another --state-dir"
        );
        ensure!(
            !(uses_batches && would_reach_api(&headers, &upstream)),
            "that key is a token for a team's gateway, which does not open Message Batches; use a key of your own"
        );
        match uses_batches {
            true => file.begin(results)?,
            false => file.remove_if_empty(results)?,
        }
        let caller = Caller::new(session.address, headers.clone())?;
        let has_answered =
            results.left() < context.input.count() || status.pools.iter().any(|pool| pool.headroom.is_some());
        let outage = OutageClock::new(self.max_outage.map(Duration::from_secs), has_answered);
        let mut run = Run::new(context, results, summary, caller, session, outage)?;
        let (sender, remote_events) = mpsc::channel(MOST_REMOTE_EVENTS);
        if !uses_batches {
            drop(sender);
            run.add(rows);
            return run.finish(state, remote_events).await;
        }
        let api = Api { upstream: Upstream::new(upstream)?, headers };
        let stopping = run.stopping.clone();
        let remote = Remote::new(context, route, (&api, &mut file), state.clone(), sender, &rows);
        let finished = tokio::select! {
            // The run listens for signals before anything is sent.
            biased;
            finished = run.finish(state, remote_events) => finished,
            () = async { remote.finish(stopping).await; pending().await } => Ok(()),
        };
        summary.at_batches = file.submissions.iter().map(|submission| submission.ranks.len()).sum();
        finished.and(file.remove_if_empty(results))
    }

    async fn joining(&self) -> Result<Joining<'_>> {
        Joining::new(&self.target, &self.redis, &BASE_URL_VARIABLES[..1]).await
    }

    async fn join(&self, config: &Config) -> Result<(Session, State, Origin, Option<TemporaryGateway>)> {
        let failure_patience = match self.max_outage {
            Some(0) => FailurePatience::ForAll(FAILURE_PATIENCE),
            _ => FailurePatience::ForServerErrors(FAILURE_PATIENCE),
        };
        let options = SessionOptions {
            priority: Some(self.priority),
            tenant: self.tenant.clone(),
            deadline: Some(DEADLINE),
            // It plans its own breakpoints, unless the gateway's settings are to decide.
            auto_cache: self.auto_cache.or_setting(config).map(|_| false),
            alias: None,
            batch: Some(BatchSettings { file: absolute_name(&self.file).into(), failure_patience }),
        };
        let Some(settings) = &self.emulate.emulate else {
            let joining = self.joining().await?;
            return Ok((joining.join(&options).await?, joining.state(), joining.upstream, None));
        };
        let gateway = TemporaryGateway::emulated(config, *settings.clone()).await?;
        Ok((gateway.join(&options).await?, gateway.state.clone(), gateway.upstream.clone(), Some(gateway)))
    }
}

fn absolute_name(path: &Path) -> String {
    std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy().into_owned()
}
