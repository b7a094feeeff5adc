//! The governor as a layer of a `reqwest` client.

use http::{Extensions, HeaderMap, HeaderValue, header::AUTHORIZATION};
use http_body_util::BodyExt;
use paceline_claude::narrow_accept_encoding;
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Middleware, Next, Result};
use tokio::sync::Mutex;

use crate::{Additions, Controls, Governor, call::is_messages_call, failure_kind, read_ahead::ReadAhead};

/// Paces and retries `POST …/v1/messages`, and reads and adds the gateway's `paceline-*` headers.
///
/// A layer cannot see a client's default headers, so if one governor serves several keys, set the key on
/// each request. Leave out any layer that retries, or its attempts would multiply these.
#[async_trait::async_trait]
impl Middleware for Governor {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let url = http::Response::builder().url(request.url().clone());
        let url = url.extensions_ref().cloned().unwrap_or_default();
        let with_url = |mut reply: http::Response<Body>| {
            reply.extensions_mut().extend(url);
            Response::from(reply)
        };
        let controls = match Controls::default().overridden_by(request.headers_mut()) {
            Ok(controls) => controls,
            Err(error) => return Ok(with_url(error.reply().map(Body::from))),
        };
        let is_messages = is_messages_call(request.method(), request.url().path());
        // The client may serve other services too, whose keys must stay as they are.
        let is_for_claude = is_messages
            || request.url().host_str() == Some("api.anthropic.com")
            || request.headers().contains_key("anthropic-version");
        if is_for_claude {
            hide_key_from_redirects(request.headers_mut());
        }
        let Some(body) = request.body_mut().take_if(|_| is_messages) else {
            return next.run(request, extensions).await;
        };
        let body = body.collect().await?.to_bytes();
        let call = self.read(request.headers(), &body, &controls);
        *request.body_mut() = Some(body.clone().into());
        let Some(call) = call else { return next.run(request, extensions).await };
        narrow_accept_encoding(request.headers_mut());

        let extensions = Mutex::new(extensions);
        let transport = |additions: Additions| {
            let mut attempt = request.try_clone().expect("its body is in memory");
            let body = additions.apply(attempt.headers_mut(), &body);
            // A body that cannot be sent twice keeps `reqwest` from taking the prompt wherever a 307 or 308 points.
            *attempt.body_mut() = Some(Body::wrap(Body::from(body)));
            async {
                match next.clone().run(attempt, *extensions.lock().await).await {
                    Ok(reply) => Ok(http::Response::<Body>::from(reply)),
                    Err(error) => Err(failure_kind(&error)(error)),
                }
            }
        };
        let reply = self.send(call, transport).await.into_reply(
            |reply| reply.map(|body| Body::wrap(ReadAhead::new(body))),
            |error| error.reply().map(Body::from),
            |failure, _| Err(failure.into_inner()),
        );
        reply.map(with_url)
    }
}

/// A layer cannot turn a client's redirects off. `reqwest` takes `x-api-key` to any address that one names, but
/// not `authorization`, which is where the official SDKs put the key.
fn hide_key_from_redirects(headers: &mut HeaderMap) {
    let key = headers.get("x-api-key");
    let bearer = key.and_then(|key| HeaderValue::from_bytes(&[b"Bearer ", key.as_bytes()].concat()).ok());
    if let Some(mut bearer) = bearer.filter(|_| !headers.contains_key(AUTHORIZATION)) {
        bearer.set_sensitive(true);
        headers.remove("x-api-key");
        headers.insert(AUTHORIZATION, bearer);
    }
}
