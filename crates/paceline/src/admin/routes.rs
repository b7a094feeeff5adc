//! The admin port. Nothing on it changes anything.

use std::{collections::VecDeque, convert::Infallible, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header, request::Parts};
use http_body_util::Full;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

use super::{
    Access, Monitor,
    access::Denial,
    findings::{Findings, Topic, UnknownQuestion},
    page,
};
use crate::{
    net::accept,
    tls::{self, Certificate},
};

/// More would use the descriptors that calls need. The oldest gives way, so that a health check gets in.
const MOST_CONNECTIONS: usize = 48;
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const ALWAYS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    // The page itself carries the rest of its policy, which it also needs as a file.
    ("content-security-policy", "frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

type Reply = Response<Full<Bytes>>;

struct Port {
    monitor: Arc<Monitor>,
    access: Access,
    findings: Findings,
    certificate: Option<Certificate>,
    /// The base URL for callers.
    gateway_url: String,
}

pub async fn serve(
    listener: TcpListener,
    monitor: Arc<Monitor>,
    access: Access,
    certificate: Option<Certificate>,
    gateway_url: String,
) {
    let findings = Findings::new(monitor.gateway.letters.journal.path().to_owned());
    let port = Arc::new(Port { monitor, access, findings, certificate, gateway_url });
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let stream = accept(&listener).await;
        open.retain(|connection| !connection.is_finished());
        if open.len() == MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            _ = oldest.await;
        }
        open.push_back(tokio::spawn(port.clone().serve_connection(stream)));
    }
}

impl Port {
    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        let Ok((stream, _)) = tls::open(stream, self.certificate.as_ref()).await else { return };
        let service = service_fn(move |request: Request<Incoming>| {
            let port = self.clone();
            async move { Ok::<_, Infallible>(port.answer(request.into_parts().0).await) }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new());
        _ = builder.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(&self, request: Parts) -> Reply {
        if request.uri.path() == "/healthz" {
            return match self.monitor.gateway.connections.closing.is_cancelled() {
                true => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n"),
                false if self.monitor.gateway.governor.has_failed() => reply(
                    StatusCode::SERVICE_UNAVAILABLE,
                    TEXT,
                    "the pacer has failed; restart the gateway\n",
                ),
                // Traffic flows, and a balancer that dropped degraded nodes would drop them all.
                false if self.monitor.is_degraded() => reply(
                    StatusCode::OK,
                    TEXT,
                    "degraded: Redis does not answer, so this node keeps to its share\n",
                ),
                false => reply(StatusCode::OK, TEXT, "ok\n"),
            };
        }
        if let Err(denial) = self.access.admit(&request) {
            return deny(denial);
        }
        if !matches!(request.method, Method::GET | Method::HEAD) {
            let mut reply = reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "the admin port is read-only\n");
            reply.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return reply;
        }
        let found = self.get(&request.uri).await;
        found.unwrap_or_else(|error| {
            let is_callers = error.is::<UnknownQuestion>();
            let status = if is_callers { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
            reply(status, TEXT, format!("{error:#}\n"))
        })
    }

    async fn get(&self, target: &Uri) -> Result<Reply> {
        let monitor = &self.monitor;
        let ask = |topic| {
            let mut query = form_urlencoded::parse(target.query().unwrap_or_default().as_bytes());
            let question = query.find(|(name, _)| name == "q").map(|(_, json)| json.into_owned());
            self.findings.answer(topic, question.unwrap_or("{}".into()), monitor.gateway.governor.models())
        };
        let (content_type, body): (_, Bytes) = match target.path() {
            "/" => ("text/html; charset=utf-8", page::dashboard(&self.gateway_url)?.into()),
            "/metrics" => (
                "text/plain; version=0.0.4; charset=utf-8",
                monitor.metrics.encode(&monitor.snapshot())?.into(),
            ),
            "/api/status" => (JSON, serde_json::to_vec(&monitor.snapshot())?.into()),
            "/api/upstream" => {
                (JSON, serde_json::to_vec(&monitor.gateway.upstream.origin.to_string())?.into())
            }
            "/api/overview" => (JSON, ask(Topic::Overview).await?),
            "/api/diagnosis" => (JSON, ask(Topic::Diagnosis).await?),
            "/api/usage" => (JSON, ask(Topic::Usage).await?),
            "/api/letters" => (JSON, ask(Topic::Letters).await?),
            _ => return Ok(reply(StatusCode::NOT_FOUND, TEXT, "not found; try /, /metrics or /healthz\n")),
        };
        Ok(reply(StatusCode::OK, content_type, body))
    }
}

fn deny(denial: Denial) -> Reply {
    match denial {
        Denial::ForeignPage => {
            reply(StatusCode::FORBIDDEN, TEXT, "other websites may not use the admin port\n")
        }
        Denial::ForeignHost => reply(
            StatusCode::FORBIDDEN,
            TEXT,
            "use localhost or an IP address, or set PACELINE_ADMIN_TOKEN to allow other host names\n",
        ),
        Denial::NoToken => {
            let advice =
                "send the admin token as a bearer token or, in a browser, as the password of any user\n";
            let mut reply = reply(StatusCode::UNAUTHORIZED, TEXT, advice);
            let challenge = HeaderValue::from_static(r#"Basic realm="Paceline", charset="UTF-8""#);
            reply.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
            reply
        }
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    for (name, value) in ALWAYS.into_iter().chain([("content-type", content_type)]) {
        reply.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    reply
}
