//! One batch, sent over real sockets to three like emulators: directly, through a gateway, and with `--auto-cache`.

use std::{
    io::{Write, stdout},
    net::SocketAddr,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use clap::Args;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use paceline_claude::{Models, SDK_RETRIES, Service};
use paceline_core::{Policy, Tokens};
use paceline_emulator::{Emulator, Settings, count_tokens};
use paceline_governor::Governor;
use paceline_journal::{Journal, Period, Reader, Retention, diagnosis::Diagnosis, text::cost};
use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;

use super::{emulation::start_emulator, stop_signals};
use crate::{
    admin::{self, Access, Monitor},
    analysis::diagnose::Question,
    config::Config,
    net::bind_loopback,
    print::table,
    proxy::{Endpoint, Gateway, LetterRecorder, Origin, Upstream},
};

const MODEL: &str = "claude-sonnet-5";
const INPUT_TOKENS_PER_MINUTE: u64 = 200_000;
/// The batch is one full bucket and this many seconds of refill.
const REFILL_SECONDS: u64 = 27;
const WORKERS: usize = 48;
/// Every call starts with the same instructions, long enough to cache and not marked for it.
const SYSTEM_WORDS: usize = 1_100;
const TENANTS: [&str; 6] = ["reports", "support", "reports", "search", "reports", "support"];
const WORDS: &str = "the quarterly report shows that revenue grew while costs in every region fell and customers \
                     asked for faster delivery of their orders before winter";

#[derive(Args)]
pub struct Demo {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

struct Call {
    tenant: &'static str,
    body: Bytes,
}

#[derive(Serialize)]
struct Run {
    finished: usize,
    lost: usize,
    refusals: u64,
    seconds: f64,
    /// Of the calls that finished.
    cost_usd: Option<f64>,
}

impl Demo {
    pub async fn run(self) -> Result<()> {
        let mut stop = stop_signals()?;
        // An orderly end, which removes the temporary state.
        tokio::select! {
            result = self.show() => result,
            () = stop() => Err(anyhow::anyhow!("interrupted")),
        }
    }

    async fn show(self) -> Result<()> {
        let settings = Settings { itpm: INPUT_TOKENS_PER_MINUTE, reply_tokens: 40, ..Settings::default() };
        let (direct_api, direct_address) = start_emulator(settings.clone())?;
        let (paced_api, paced_address) = start_emulator(settings.clone())?;
        let (caching_api, caching_address) = start_emulator(settings.clone())?;
        let paced_gateway = DemoGateway::start(paced_address, false).await?;
        let caching_gateway = DemoGateway::start(caching_address, true).await?;
        let (batch, tokens) = batch();
        let calls = batch.len();
        let ideal = (tokens - INPUT_TOKENS_PER_MINUTE) as f64 * 60.0 / INPUT_TOKENS_PER_MINUTE as f64;
        say!(
            "Sending {calls} calls from {WORKERS} workers to an emulated API that allows {INPUT_TOKENS_PER_MINUTE} input \
             tokens a minute.\nThe quota needs {ideal:.0} s for them. Watch the dashboard meanwhile: http://{}/\n",
            paced_gateway.dashboard
        );
        let bars = MultiProgress::new();
        let style = ProgressStyle::with_template("{prefix:>13} {bar:36} {pos:>3}/{len} finished {msg}")?;
        let bar = |name| bars.add(ProgressBar::new(calls as u64).with_style(style.clone()).with_prefix(name));
        let (direct, paced, caching) = tokio::try_join!(
            run(&batch, direct_address, &direct_api, bar("SDK retries")),
            run(&batch, paced_gateway.address, &paced_api, bar("Paceline")),
            run(&batch, caching_gateway.address, &caching_api, bar("--auto-cache")),
        )?;
        let diagnosis = paced_gateway.diagnose().await?;
        if self.json {
            let results = json!({
                "calls": calls,
                "ideal_seconds": ideal,
                "sdk_retries": direct,
                "paceline": paced,
                "auto_cache": caching,
                "diagnosis": diagnosis,
            });
            return Ok(writeln!(stdout(), "{results}")?);
        }
        let row = |name: &str, cell: &dyn Fn(&Run) -> String| {
            [name.into(), cell(&direct), cell(&paced), cell(&caching)]
        };
        let rows = [
            row("Calls finished", &|run| format!("{} of {calls}", run.finished)),
            row("Calls lost", &|run| run.lost.to_string()),
            row("429s from the API", &|run| run.refusals.to_string()),
            row("Time", &|run| format!("{:.1} s", run.seconds)),
            row("Cost of the finished calls", &|run| cost(run.cost_usd)),
        ];
        let table = table(["", "SDK retries", "Paceline", "With --auto-cache"], rows, 1);
        Ok(writeln!(
            stdout(),
            "\n{table}\n\nWhat `paceline diagnose` says of the second run:\n\n{diagnosis}\n\
             Try it on your own program: paceline exec -- python your_program.py"
        )?)
    }
}

/// Calls of varied size, half of them streamed, and their input tokens in all.
fn batch() -> (Vec<Call>, u64) {
    let words = WORDS.split(' ').collect::<Vec<_>>();
    let mut random = fastrand::Rng::with_seed(1);
    let mut prose = |length: Range<usize>| {
        (0..random.usize(length)).map(|_| words[random.usize(..words.len())]).collect::<Vec<_>>().join(" ")
    };
    let system = prose(SYSTEM_WORDS..SYSTEM_WORDS + 1);
    let mut calls = Vec::new();
    let mut tokens = 0;
    while tokens < INPUT_TOKENS_PER_MINUTE * (60 + REFILL_SECONDS) / 60 {
        let text = prose(100..1_100);
        tokens += count_tokens(&system) + count_tokens(&text);
        let messages = [json!({ "role": "user", "content": text })];
        let body = json!({
            "model": MODEL,
            "max_tokens": 1024,
            "stream": calls.len() % 2 == 0,
            "system": system,
            "messages": messages,
        });
        calls.push(Call { tenant: TENANTS[calls.len() % TENANTS.len()], body: body.to_string().into() });
    }
    (calls, tokens)
}

/// A gateway with its dashboard, and a journal that goes when it does.
struct DemoGateway {
    gateway: Arc<Gateway>,
    journal: Journal,
    address: SocketAddr,
    dashboard: SocketAddr,
    _state: TempDir,
}

impl DemoGateway {
    async fn start(api: SocketAddr, auto_caches: bool) -> Result<Self> {
        let upstream = Upstream::new(Origin::at(api))?;
        let governor = Governor::builder().policy(Policy::default()).auto_cache(auto_caches).build();
        let state = TempDir::new().context("cannot make a temporary directory; set TMPDIR")?;
        let journal = Journal::open(&state.path().join("journal.sqlite"), Retention::default());
        let gateway =
            Gateway::new(governor, upstream, &Config::default(), LetterRecorder::temporary(journal.clone()));
        let monitor = Monitor::start(gateway.clone());
        let (listener, address) = bind_loopback()?;
        let (admin, dashboard) = bind_loopback()?;
        tokio::spawn(gateway.clone().serve(listener, Arc::new(Endpoint::default())));
        tokio::spawn(admin::serve(admin, monitor, Access::default(), None, format!("http://{address}")));
        Ok(Self { gateway, journal, address, dashboard, _state: state })
    }

    async fn diagnose(self) -> Result<Diagnosis> {
        // A call is recorded just after its caller has the reply.
        self.gateway.shut_down().await;
        self.journal.flush();
        let question = Question { period: Period::ALL, tenant: None, p95_wait_seconds: None };
        question.answer(&[Reader::open(self.journal.path())?], self.gateway.governor.models(), u64::MAX)
    }
}

async fn run(batch: &[Call], address: SocketAddr, emulator: &Emulator, bar: ProgressBar) -> Result<Run> {
    let refusals = || emulator.stats().rate_limited();
    let client = Client::builder(TokioExecutor::new()).build_http();
    let began = Instant::now();
    let mut calls =
        stream::iter(batch).map(|call| call_like_an_sdk(&client, address, call)).buffer_unordered(WORKERS);
    let mut finished = 0;
    let mut lost = 0;
    while let Some(has_finished) = calls.next().await {
        *if has_finished? { &mut finished } else { &mut lost } += 1;
        bar.set_position(finished as u64);
        bar.set_message(format!("{lost:>3} lost {:>4} 429s", refusals()));
    }
    bar.abandon();
    let used = emulator.stats();
    let tokens = Tokens {
        input: used.input_tokens,
        cache_write: used.cache_write_tokens,
        cache_read: used.cache_read_tokens,
        output: used.output_tokens,
    };
    let price = Models::default().prices.of(MODEL, Service::default());
    let cost_usd = price.map(|price| price.of(&tokens, used.cache_write_1h_tokens));
    Ok(Run { finished, lost, refusals: refusals(), seconds: began.elapsed().as_secs_f64(), cost_usd })
}

async fn call_like_an_sdk(
    client: &Client<HttpConnector, Full<Bytes>>,
    address: SocketAddr,
    Call { tenant, body }: &Call,
) -> Result<bool> {
    for retry in 0..=SDK_RETRIES {
        let request = Request::post(format!("http://{address}/v1/messages"))
            .header("x-api-key", "demo")
            .header("paceline-tenant", *tenant)
            .header("anthropic-version", "2023-06-01")
            .header("content-type", "application/json");
        let (head, reply) = client.request(request.body(Full::new(body.clone()))?).await?.into_parts();
        reply.collect().await?;
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if head.status != StatusCode::TOO_MANY_REQUESTS
            || header("x-should-retry") == Some("false")
            || retry == SDK_RETRIES
        {
            return Ok(head.status.is_success());
        }
        let asked = header("retry-after").and_then(|seconds| seconds.parse().ok());
        tokio::time::sleep(asked.map_or(Duration::from_millis(500 << retry), Duration::from_secs)).await;
    }
    Ok(false)
}
