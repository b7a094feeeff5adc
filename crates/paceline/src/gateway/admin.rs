//! The admin port.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{Gateway, accept};

pub async fn serve_admin(listener: TcpListener, gateway: Arc<Gateway>) {
    loop {
        let (stream, gateway) = (accept(&listener).await, gateway.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let (status, text) = match request.uri().path() {
                "/healthz" if gateway.connections.is_closing() => {
                    (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
                }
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
