//! The drill's API: an emulator behind an endpoint that notes when calls arrive, and refuses them when told to.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use paceline_emulator::Settings;
use serde_json::json;
use tokio::{
    net::TcpListener,
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    cli::emulation::start_emulator,
    net::accept,
    proxy::{Download, Origin, Upstream},
};

pub const ORGANIZATION: &str = "anthropic-organization-id";
pub const RETRY_AFTER: Duration = Duration::from_secs(2);
const REQUESTS_PER_MINUTE: u64 = 600;
/// How long the first calls of a round are kept waiting for the other workers' calls.
const GATHER_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Log {
    pub arrivals: Vec<Instant>,
    /// When this round's first 429 went out.
    pub refused_at: Option<Instant>,
    /// The calls that this round has yet to gather and refuse together.
    wanted: usize,
    /// Whether calls that come before the deadline are refused too.
    refuses_all: bool,
}

impl Log {
    pub fn has_had_call(&self) -> bool {
        // A round, which clears the arrivals, begins only after a call.
        !self.arrivals.is_empty() || self.wanted > 0
    }
}

pub struct Mock {
    /// New for each drill, so that its holds apply to nobody else, even in a shared Redis.
    pub organization: HeaderValue,
    emulator: Upstream,
    log: Mutex<Log>,
    is_gathered: watch::Sender<bool>,
}

impl Mock {
    pub async fn start() -> Result<Arc<Self>> {
        let settings = Settings {
            rpm: REQUESTS_PER_MINUTE,
            first_token_seconds: 0.3,
            reply_tokens: 4,
            ..Settings::default()
        };
        let emulator = Upstream::new(Origin::at(start_emulator(settings)?.1))?;
        let organization = format!("drill-{:016x}", fastrand::u64(..)).try_into()?;
        Ok(Arc::new(Self {
            organization,
            emulator,
            log: Mutex::default(),
            is_gathered: watch::Sender::new(false),
        }))
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the next `calls` refused at one moment.
    pub fn refuse(&self, calls: usize) {
        self.is_gathered.send_replace(false);
        *self.log() = Log { wanted: calls, refuses_all: calls > 1, ..Log::default() };
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let socket = TokioIo::new(accept(&listener).await);
            let mock = self.clone();
            while connections.try_join_next().is_some() {}
            let service = service_fn(move |request| mock.clone().answer(request));
            connections.spawn(http1::Builder::new().serve_connection(socket, service));
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Either<Download, Full<Bytes>>>> {
        let (head, mut body) = request.into_parts();
        let wait = if head.uri.path() == "/v1/messages" { self.on_call().await } else { None };
        let mut reply = match wait {
            Some(wait) => {
                // A client that is still sending would miss the answer.
                while let Some(Ok(_)) = body.frame().await {}
                refusal(wait)?.map(Either::Right)
            }
            None => {
                let reply = self.emulator.send(&head, Either::Left(body)).await;
                reply.map_err(|failure| anyhow!("{failure:?}"))?.map(Either::Left)
            }
        };
        reply.headers_mut().insert(ORGANIZATION, self.organization.clone());
        Ok(reply)
    }

    /// How long the call is told to wait, if it is refused.
    pub async fn on_call(&self) -> Option<Duration> {
        let now = Instant::now();
        {
            let mut log = self.log();
            log.arrivals.push(now);
            if log.wanted == 0 {
                let left = (log.refused_at? + RETRY_AFTER).checked_duration_since(now);
                return left.filter(|_| log.refuses_all);
            }
            log.wanted -= 1;
            self.is_gathered.send_replace(log.wanted == 0);
        }
        _ = timeout(GATHER_FOR, self.is_gathered.subscribe().wait_for(|&is_gathered| is_gathered)).await;
        let mut log = self.log();
        log.wanted = 0;
        log.refused_at.get_or_insert_with(Instant::now);
        self.is_gathered.send_replace(true);
        Some(RETRY_AFTER)
    }
}

fn refusal(wait: Duration) -> http::Result<Response<Full<Bytes>>> {
    let message =
        format!("This request would exceed your rate limit of {REQUESTS_PER_MINUTE} requests per minute.");
    let body = json!({ "type": "error", "error": { "type": "rate_limit_error", "message": message } });
    Response::builder()
        .status(StatusCode::TOO_MANY_REQUESTS)
        .header(header::CONTENT_TYPE, "application/json")
        .header(header::RETRY_AFTER, wait.as_secs_f64().ceil() as u64)
        .header("x-should-retry", "true")
        .body(body.to_string().into())
}
