//! The retry drill. Its 429s come from a mock that stands where the API would, so no gateway needs a
//! way to be told to pause, and nothing is spent.

mod mock;
mod workers;

use std::{ffi::OsString, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use http::Request;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use self::mock::{Log, Mock, ORGANIZATION, RETRY_AFTER};
use super::call::Http;
use crate::{call_headers, config::Config, fleet::RedisSettings, net::bind, proxy::Origin};

/// A call that arrives within this many seconds of the 429 was already on its way.
const GRACE: f64 = 0.5;
/// Restarts are staggered if at most half fall within this many seconds.
const TOGETHER: f64 = 0.05;
const PATIENCE: Duration = Duration::from_secs(15);
const FIRST_CALL_WITHIN: Duration = Duration::from_mins(2);

#[derive(Args)]
#[command(next_help_heading = "The drill")]
pub struct DrillFlags {
    /// How many workers meet the 429s
    #[arg(long, default_value_t = 6, value_name = "N", value_parser = value_parser!(u8).range(2..=32))]
    workers: u8,
    /// Drill this gateway, whose upstream must be the --mock address. Repeat it for several
    #[arg(long, value_name = "URL", requires = "mock")]
    gateway: Vec<String>,
    /// Where the mock API that injects the 429s listens [default: a free loopback port]
    #[arg(long, value_name = "ADDRESS")]
    mock: Option<String>,
    /// Your own worker, which calls ANTHROPIC_BASE_URL: the mock, or else the given gateways
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Serialize)]
pub struct Drill {
    pub has_passed: bool,
    pub workers: usize,
    pub route: String,
    pub rounds: Vec<Round>,
}

/// Times are seconds after the 429.
#[derive(Serialize)]
pub struct Round {
    pub name: &'static str,
    pub deadline: f64,
    /// The calls that came before the deadline.
    pub early: Vec<f64>,
    /// The first calls after it, as many as there are workers.
    pub restarts: Vec<f64>,
    pub faults: Vec<String>,
}

/// The mock, listening, and the given gateways, known to lead to it.
pub struct Setup<'a> {
    flags: &'a DrillFlags,
    mock: Arc<Mock>,
    origin: Origin,
    given: Vec<Origin>,
    key: String,
}

impl<'a> Setup<'a> {
    pub async fn new(flags: &'a DrillFlags) -> Result<Self> {
        let given =
            flags.gateway.iter().map(|url| Origin::parse(url, "--gateway")).collect::<Result<Vec<_>>>()?;
        let listener = bind(flags.mock.as_deref().unwrap_or("127.0.0.1:0"), "--mock").await?;
        let origin = Origin::parse(&format!("http://{}", listener.local_addr()?), "--mock")?;
        let mock = Mock::start().await?;
        let key = workers::made_up_key();
        tokio::spawn(mock.clone().serve(listener));
        for gateway in &given {
            // Listing models is free, wherever it turns out to lead.
            let http = Http::new(gateway.clone(), call_headers::with_key(&key)?)?;
            let reply = timeout(PATIENCE, http.exchange(Request::get("/v1/models"), Bytes::new())).await;
            let reply =
                reply.map_err(Into::into).flatten().with_context(|| format!("cannot reach {gateway}"))?;
            ensure!(
                reply.headers().get(ORGANIZATION) == Some(&mock.organization),
                "the gateway {gateway} does not lead to the drill's mock; start a copy of it with --upstream {origin}"
            );
        }
        Ok(Self { flags, mock, origin, given, key })
    }

    pub async fn run(&self, config: &Config, redis: &RedisSettings, model: &str) -> Result<Drill> {
        let workers = usize::from(self.flags.workers);
        let command = &self.flags.command;
        let mut endpoints = self.given.clone();
        let mut governors = Vec::new();
        let mut route =
            format!("on {} given gateway{}", endpoints.len(), if endpoints.len() == 1 { "" } else { "s" });
        if endpoints.is_empty() && !command.is_empty() {
            endpoints = vec![self.origin.clone()];
            route = "of your own".into();
        } else if endpoints.is_empty() {
            let redis = workers::own_fleet(redis, &config.redis)?;
            let is_fleet = redis.fleet(&RedisSettings::default())?.is_some();
            route = if is_fleet { "on 2 gateways that share your Redis" } else { "on 1 gateway" }.into();
            for _ in 0..=usize::from(is_fleet) {
                let (governor, endpoint) = workers::start_gateway(config, &redis, &self.origin).await?;
                governors.push(governor);
                endpoints.push(endpoint);
            }
        }
        let workers = workers.max(endpoints.len());
        let running = endpoints.iter().cycle().take(workers).enumerate().map(async |(index, endpoint)| {
            match command[..] {
                [] => workers::impatient_worker(endpoint, &self.key, model).await,
                _ => {
                    workers::own_worker(endpoint, &self.key, command, (index == 0).then_some(&self.mock))
                        .await
                }
            }
        });
        let rounds = tokio::select! {
            Err(error) = try_join_all(running) => Err(error),
            rounds = self.rounds(workers) => rounds,
        };
        for governor in governors {
            governor.leave().await;
        }
        let rounds = rounds?;
        Ok(Drill { has_passed: rounds.iter().all(|round| round.faults.is_empty()), workers, route, rounds })
    }

    async fn rounds(&self, workers: usize) -> Result<Vec<Round>> {
        let began = Instant::now();
        self.until(FIRST_CALL_WITHIN, Log::has_had_call).await;
        ensure!(
            self.mock.log().has_had_call(),
            "the drill's workers made no call to ANTHROPIC_BASE_URL within {} s",
            FIRST_CALL_WITHIN.as_secs()
        );
        // A worker that ends is as slow to start again.
        let patience = PATIENCE + 2 * began.elapsed();
        // By then every gateway has had a reply, and knows whose budget the key spends.
        self.until(patience, |log| log.arrivals.len() >= 2 * workers).await;
        let mut rounds = Vec::new();
        // The second shows whether those that were not refused wait too.
        for (name, refused) in [("Every worker refused", workers), ("One worker refused", 1)] {
            self.mock.refuse(refused);
            self.until(patience, |log| Round::of(name, log, workers).restarts.len() == workers).await;
            rounds.push(Round::of(name, &self.mock.log(), workers));
        }
        Ok(rounds)
    }

    async fn until(&self, patience: Duration, is_done: impl Fn(&Log) -> bool) {
        let began = Instant::now();
        while began.elapsed() < patience && !is_done(&self.mock.log()) {
            sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Round {
    fn of(name: &'static str, log: &Log, workers: usize) -> Self {
        let since = |arrival: &Instant| Some(arrival.checked_duration_since(log.refused_at?)?.as_secs_f64());
        Self::judge(name, &log.arrivals.iter().filter_map(since).collect::<Vec<_>>(), workers)
    }

    fn judge(name: &'static str, arrivals: &[f64], workers: usize) -> Self {
        let deadline = RETRY_AFTER.as_secs_f64();
        let early: Vec<f64> =
            arrivals.iter().copied().filter(|time| (GRACE..deadline).contains(time)).collect();
        let restarts: Vec<f64> =
            arrivals.iter().copied().filter(|&time| time >= deadline).take(workers).collect();
        let near =
            |&first: &f64| restarts.iter().filter(|time| (first..first + TOGETHER).contains(time)).count();
        let together = restarts.iter().map(near).max().unwrap_or(0);
        let mut faults = Vec::new();
        if let Some(first) = early.first() {
            let calls = early.len();
            let ahead = deadline - first;
            faults.push(format!("{calls} resumed before the shared deadline, the first by {ahead:.1} s"));
        }
        if restarts.len() < 2 {
            faults.push("the workers did not resume".into());
        } else if together > restarts.len().div_ceil(2) {
            faults.push(format!(
                "{together} of {} restarted within {TOGETHER} s of each other",
                restarts.len()
            ));
        }
        Self { name, deadline, early, restarts, faults }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_fails_for_an_early_call_a_stampede_or_silence() {
        let faults = |arrivals: &[f64]| Round::judge("", arrivals, 4).faults.join("; ");
        assert_eq!(faults(&[0.01, 2.1, 2.2, 2.3, 2.4, 2.4, 2.4, 2.4]), "");
        assert_eq!(
            faults(&[1.9, 2.1, 2.2, 2.3, 2.4]),
            "1 resumed before the shared deadline, the first by 0.1 s"
        );
        assert_eq!(faults(&[2.0, 2.01, 2.02, 2.4]), "3 of 4 restarted within 0.05 s of each other");
        assert_eq!(faults(&[0.01]), "the workers did not resume");
    }

    #[tokio::test(start_paused = true)]
    async fn workers_may_be_slow_to_start_and_to_start_again() {
        let flags = DrillFlags { workers: 2, gateway: Vec::new(), mock: None, command: Vec::new() };
        let setup = Setup::new(&flags).await.unwrap();
        let silence = setup.rounds(2).await.err().unwrap();
        assert!(silence.to_string().ends_with("within 120 s"), "{silence}");

        let worker = async |start: u64| loop {
            sleep(Duration::from_secs(start)).await;
            setup.mock.on_call().await;
        };
        let rounds = tokio::select! {
            _ = worker(40) => unreachable!(),
            _ = worker(41) => unreachable!(),
            rounds = setup.rounds(2) => rounds.unwrap(),
        };
        assert!(rounds.iter().all(|round| round.restarts.len() == 2));
    }
}
