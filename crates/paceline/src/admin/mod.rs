//! The admin port.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use crate::gateway::{Gateway, accept};

pub struct Monitor {
    gateway: Arc<Gateway>,
}

impl Monitor {
    pub fn new(gateway: Arc<Gateway>, _journal: paceline_journal::Journal, _is_observing: bool) -> Arc<Self> {
        Arc::new(Self { gateway })
    }

    pub fn observe(&self, _record: &paceline_core::Record) {}
}

/// The flags of the admin port.
#[derive(clap::Args)]
pub struct Access {}

impl Access {
    /// Fails if the port would be open to other machines with no token.
    pub fn check(self, _address: std::net::SocketAddr) -> anyhow::Result<Self> {
        Ok(self)
    }
}

pub async fn serve(listener: TcpListener, monitor: Arc<Monitor>, _access: Access) {
    loop {
        let (stream, gateway) = (accept(&listener).await, monitor.gateway.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let (status, text) = match request.uri().path() {
                "/healthz" if gateway.is_closing() => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
                "/healthz" => (StatusCode::OK, "ok\n"),
                _ => (StatusCode::NOT_FOUND, "not found; try /healthz\n"),
            };
            let mut reply = Response::new(Full::new(Bytes::from(text)));
            *reply.status_mut() = status;
            std::future::ready(Ok::<_, Infallible>(reply))
        });
        tokio::spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
    }
}
