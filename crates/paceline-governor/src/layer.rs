//! The governor as a `tower` layer.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use paceline_claude::narrow_accept_encoding;
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::{
    Additions, Controls, Governor, OwnError, call::is_messages_call, failure_kind, read_ahead::ReadAhead,
};

type Reply = Response<UnsyncBoxBody<Bytes, BoxError>>;

/// Paces and retries `POST …/v1/messages` for any HTTP client that is a `tower` service, and reads and adds the
/// gateway's `paceline-*` headers. Leave out any layer that retries, or its attempts would multiply these.
///
/// ```
/// # use {bytes::Bytes, http_body_util::Full, tower::{ServiceBuilder, ServiceExt}};
/// # async fn example(request: http::Request<Full<Bytes>>) -> Result<(), tower::BoxError> {
/// # let http_client = tower::service_fn(async |_| std::io::Result::Ok(http::Response::new(Full::<Bytes>::default())));
/// let client = ServiceBuilder::new().layer(paceline_governor::Governor::new()).service(http_client);
/// let reply = client.oneshot(request).await?;
/// # Ok(()) }
/// ```
impl<S> Layer<S> for Governor {
    type Service = Governed<S>;

    fn layer(&self, inner: S) -> Governed<S> {
        Governed { governor: self.clone(), inner }
    }
}

/// A service whose Messages calls wait their turn.
#[derive(Clone)]
pub struct Governed<S> {
    governor: Governor,
    inner: S,
}

impl<S, Up, Down> Service<Request<Up>> for Governed<S>
where
    S: Service<Request<Up>, Response = Response<Down>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    Up: Body<Data: Send, Error: Into<BoxError>> + From<Bytes> + Send + 'static,
    Down: Body<Data = Bytes, Error: Into<BoxError> + Send + Unpin> + Send + Unpin + 'static,
{
    type Response = Reply;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Reply, BoxError>> + Send>>;

    /// A call's wait depends on its cost, so it comes after this. Each attempt waits for the inner service.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Up>) -> Self::Future {
        let Self { governor, inner } = self.clone();
        let send = move |request| {
            let reply = inner.clone().oneshot(request);
            async move { reply.await.map_err(Into::<BoxError>::into) }
        };
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let controls = match Controls::default().overridden_by(&mut head.headers) {
                Ok(controls) => controls,
                Err(error) => return Ok(own(error)),
            };
            if !is_messages_call(&head.method, head.uri.path()) {
                return send(Request::from_parts(head, body)).await.map(boxed);
            }
            let body = body.collect().await.map_err(Into::into)?.to_bytes();
            let Some(call) = governor.read(&head.headers, &body, &controls) else {
                return send(Request::from_parts(head, body.into())).await.map(boxed);
            };
            narrow_accept_encoding(&mut head.headers);
            let transport = move |additions: Additions| {
                let mut head = head.clone();
                let body = additions.apply(&mut head.headers, &body);
                let reply = send(Request::from_parts(head, body.into()));
                async move { reply.await.map_err(|error| failure_kind(&*error)(error)) }
            };
            governor.send(call, transport).await.into_reply(
                |reply| boxed(reply.map(ReadAhead::new)),
                own,
                |failure, _| Err(failure.into_inner()),
            )
        })
    }
}

fn boxed<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>(reply: Response<B>) -> Reply {
    reply.map(|body| body.map_err(Into::into).boxed_unsync())
}

fn own(error: OwnError) -> Reply {
    boxed(error.reply().map(Full::new))
}
