//! The client side: no redirects, no decompression and no headers of its own. It speaks HTTP/2 where TLS offers that.

use std::{
    error::Error,
    iter::successors,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri, header::TRANSFER_ENCODING, request::Parts};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::{
        legacy::{
            Client, ResponseFuture,
            connect::{Connect, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use paceline_governor::{Failure, failure_kind};
use tower::{BoxError, Service, timeout::Timeout, util::BoxCloneSyncService};

use super::Origin;
use crate::tls;

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
/// A connection that the far end closes just as we reuse it costs a call that cannot be resent, so we close
/// first. Five seconds is a common idle limit in plain servers, to which a new connection costs little.
const IDLE_FOR: Duration = Duration::from_secs(4);
/// A handshake costs more, and the load balancers that end TLS allow a minute or longer.
const SECURE_IDLE_FOR: Duration = Duration::from_secs(50);
/// Keeps a long, silent call alive through NATs and load balancers.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Linux would resend to a peer that has vanished for 15 minutes, while new calls join that HTTP/2 connection.
#[cfg(target_os = "linux")]
const DEAD_AFTER: Duration = Duration::from_secs(120);
/// Servers allow about 100 streams on a connection, and further calls would wait behind those unseen.
const STREAMS_PER_CONNECTION: usize = 64;
/// A connection's window has room for every stream's, so that one caller that stops reading holds up no other.
const STREAM_WINDOW: u32 = 256 << 10;

/// A body that streams through, or one that is held for retries.
pub type Upload = Either<Incoming, Full<Bytes>>;

/// A client with its own pool of connections.
type Sender = Box<dyn Fn(Request<Upload>) -> ResponseFuture + Send + Sync>;

/// A reply's body. It counts as one of its sender's calls for as long as it lasts.
pub struct Download {
    body: Incoming,
    _sender: Arc<Sender>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub struct Upstream {
    pub origin: Origin,
    /// For errors, so that a proxy's failure is not blamed on the API.
    route: String,
    senders: Mutex<Vec<Arc<Sender>>>,
    new_sender: Box<dyn Fn() -> Sender + Send + Sync>,
}

impl Upstream {
    pub fn new(origin: Origin) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        // It is divided among a host's addresses, so that a silent one does not hide the others.
        tcp.set_connect_timeout(Some(CONNECT_WITHIN));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(DEAD_AFTER));
        if !origin.is_secure() {
            return Ok(Self::over(origin, in_time(tcp)));
        }
        let for_proxy = Arc::new(tls::client()?);
        let mut tls = rustls::ClientConfig::clone(&for_proxy);
        tls.alpn_protocols = tls::PROTOCOLS.map(Vec::from).into();
        let Some(proxy) = Matcher::from_env().intercept(&origin.to_string().parse()?) else {
            return Ok(Self::over(origin, in_time(HttpsConnector::from((tcp, tls)))));
        };
        ensure!(
            matches!(proxy.uri().scheme_str(), Some("http" | "https")),
            "set HTTPS_PROXY to an http or https proxy; SOCKS is not supported"
        );
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpsConnector::from((tcp, for_proxy)));
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let route = format!("{origin} through the proxy {}", proxy.uri());
        Ok(Self { route, ..Self::over(origin, in_time(HttpsConnector::from((tunnel, tls)))) })
    }

    fn over(origin: Origin, connector: impl Connect + Clone + Send + Sync + 'static) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(if origin.is_secure() {
            SECURE_IDLE_FOR
        } else {
            IDLE_FOR
        });
        builder.http2_initial_stream_window_size(STREAM_WINDOW);
        builder.http2_initial_connection_window_size(STREAM_WINDOW * STREAMS_PER_CONNECTION as u32);
        let new_sender = Box::new(move || -> Sender {
            let client = builder.build(connector.clone());
            Box::new(move |request| client.request(request))
        });
        Self { route: origin.to_string(), origin, senders: Mutex::default(), new_sender }
    }

    /// Each keeps one HTTP/2 connection, or as many of HTTP/1.1 as it needs.
    fn sender_with_room(&self) -> Arc<Sender> {
        let mut senders = self.senders.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room = |sender: &&Arc<Sender>| {
            !self.origin.is_secure() || Arc::strong_count(sender) <= STREAMS_PER_CONNECTION
        };
        senders
            .iter()
            .find(has_room)
            .cloned()
            .unwrap_or_else(|| senders.push_mut(Arc::new((self.new_sender)())).clone())
    }

    /// For a short exchange that is no call to the API.
    pub async fn fetch(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let (head, body) = request.into_parts();
        let reply = self.send(&head, Either::Right(Full::new(body))).await;
        let (head, body) = reply.map_err(|failure| anyhow!(failure.into_inner()))?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    }

    pub async fn send(&self, head: &Parts, body: Upload) -> Result<Response<Download>, Failure<String>> {
        self.send_with(head, head.headers.clone(), body).await
    }

    /// With other headers than the head's.
    pub async fn send_with(
        &self,
        head: &Parts,
        headers: http::HeaderMap,
        body: Upload,
    ) -> Result<Response<Download>, Failure<String>> {
        let mut request = Request::new(body);
        *request.uri_mut() =
            self.origin.join(&head.uri).map_err(|error| Failure::Unreachable(error.to_string()))?;
        *request.method_mut() = head.method.clone();
        *request.headers_mut() = headers;
        if request.body().size_hint().exact().is_none() {
            // Left to itself, hyper would drop the body of a GET.
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let sender = self.sender_with_room();
        let reply = sender(request).await.map_err(|error| {
            let cause = successors(Some(&error as &dyn Error), |&error| error.source()).last();
            let detail = format!("{}: {}", self.route, cause.unwrap_or(&error));
            failure_kind(&error)(detail)
        })?;
        Ok(reply.map(|body| Download { body, _sender: sender }))
    }
}

/// Bounds the whole set-up of a connection: name lookup, tunnel and handshake.
fn in_time<C>(connector: C) -> BoxCloneSyncService<Uri, C::Response, BoxError>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
{
    BoxCloneSyncService::new(Timeout::new(connector, CONNECT_WITHIN))
}
