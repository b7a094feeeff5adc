//! Carries the exporter's requests, which come from a thread of its own, over the gateway's HTTP client.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use tokio::{runtime::Handle, sync::OnceCell, time::timeout};

use crate::proxy::{Origin, Upstream};

/// The standard's default.
const EXPORT_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Collector {
    runtime: Handle,
    upstream: Arc<OnceCell<Upstream>>,
    is_failing: AtomicBool,
}

impl Collector {
    pub fn new() -> Self {
        Self { runtime: Handle::current(), upstream: Arc::default(), is_failing: AtomicBool::new(false) }
    }
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Collector")
    }
}

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let result = self.runtime.spawn(export(self.upstream.clone(), request)).await?;
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        if let Some(error) = result.as_ref().err().filter(|_| !was_failing) {
            tracing::warn!("spans are being dropped ({error:#}); traffic goes on");
        }
        Ok(result?)
    }
}

async fn export(upstream: Arc<OnceCell<Upstream>>, request: Request<Bytes>) -> Result<Response<Bytes>> {
    let (scheme, host) =
        request.uri().scheme().zip(request.uri().authority()).context("the endpoint is no URL")?;
    let origin = Origin::parse(&format!("{scheme}://{host}"), "OTEL_EXPORTER_OTLP_ENDPOINT")?;
    let upstream = upstream.get_or_try_init(async || Upstream::new(origin)).await?;
    let reply =
        timeout(EXPORT_WITHIN, upstream.fetch(request)).await.context("the collector does not answer")??;
    ensure!(reply.status().is_success(), "the collector answers with status {}", reply.status().as_u16());
    Ok(reply)
}
