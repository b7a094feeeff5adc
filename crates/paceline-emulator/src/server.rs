//! The [`Api`] over HTTP, on the real clock.

mod batches;
mod listener;
mod prompt;
mod reply;
mod request;

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    task,
    time::{self, Instant},
};

use self::{
    batches::Batches,
    reply::{Reply, usual_length},
    request::{Rejection, Request},
};
use crate::{
    api::Api,
    call::{Accepted, Call},
    models::MODELS,
    refusal::{RefusalKind, Refused, envelope, reply_headers},
    settings::{InvalidSetting, OutageKind, Settings},
    stats::Stats,
};

type Body = UnsyncBoxBody<Bytes, io::Error>;
type Response = http::Response<Body>;

const JSON: &str = "application/json";
const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

/// An emulated API. Clones share its limits, cache and statistics.
#[derive(Clone, Debug)]
pub struct Emulator {
    api: Arc<Mutex<Api>>,
    batches: Arc<Mutex<Batches>>,
    batch_answer_delay: Duration,
    reply_tokens: u64,
    seed: u64,
    names_organization: bool,
    /// Its outage is one of refused connections.
    refuses_connections: bool,
    started: Instant,
    /// The API's clock counts from the whole minute before the start, so its calendar is the real one.
    clock_at_start: Duration,
}

/// An accepted call. Dropping it unfinished, as hyper does when the caller hangs up, cancels it.
struct InFlight {
    emulator: Emulator,
    accepted: Accepted,
}

impl Emulator {
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        let unix_time = unix_time();
        let epoch = unix_time.as_secs() / 60 * 60;
        settings.validate()?;
        Ok(Self {
            batches: Arc::new(Mutex::new(Batches::new(settings.clone()))),
            batch_answer_delay: Duration::from_secs_f64(settings.batch_answer_seconds),
            reply_tokens: settings.reply_tokens,
            seed: settings.seed,
            names_organization: !settings.hide_organization,
            refuses_connections: settings.outage_kind == OutageKind::Unreachable,
            api: Arc::new(Mutex::new(Api::with_epoch(settings, epoch)?)),
            started: Instant::now(),
            clock_at_start: unix_time - Duration::from_secs(epoch),
        })
    }

    /// Serves until this future is dropped, which also closes every connection.
    pub async fn serve(self, listener: TcpListener) {
        listener::serve(self, listener).await;
    }

    pub fn stats(&self) -> Stats {
        let mut api = self.api();
        api.advance(self.now());
        Stats { batches: self.batches().advance(unix_time()), ..api.stats() }
    }

    /// An error drops the connection.
    async fn answer(self, request: http::Request<Incoming>) -> io::Result<Response> {
        let (head, body) = request.into_parts();
        match self.route(&head, body).await {
            Ok(response) => response.ok_or_else(broken_connection),
            Err(rejection) => {
                let (status, error_type, message) = rejection.describe();
                let serial = self.api().next_serial();
                let workspace = request::authenticate(&head.headers).ok();
                let mut headers = reply_headers(serial, workspace.and_then(|id| self.named(id)), None);
                headers.insert(
                    "x-should-retry",
                    HeaderValue::from_static(if status == StatusCode::TOO_MANY_REQUESTS {
                        "true"
                    } else {
                        "false"
                    }),
                );
                Ok(respond(status, headers, JSON, whole(envelope(serial, error_type, message))))
            }
        }
    }

    /// `None` is a call that ends with no answer at all.
    async fn route(&self, head: &Parts, body: Incoming) -> Result<Option<Response>, Rejection> {
        let is_batches = head.uri.path().starts_with(batches::PATH);
        let body =
            request::read_body(body, if is_batches { batches::LARGEST_BODY } else { request::LARGEST_BODY })
                .await?;
        let route = (head.method.as_str(), head.uri.path());
        if route == ("GET", "/emulator/stats") {
            return Ok(Some(respond(StatusCode::OK, HeaderMap::new(), JSON, whole(json!(self.stats())))));
        }
        let workspace = request::authenticate(&head.headers)?;
        let answer = match route {
            ("POST", "/v1/messages") => return self.create_message(&head.headers, workspace, body).await,
            ("POST", "/v1/messages/count_tokens") => {
                let (_, prompt) = Request::parse(&body)?;
                json!({ "input_tokens": prompt.iter().map(|block| block.tokens).sum::<u64>() })
            }
            _ if is_batches => return self.route_batches(head, workspace, &body).await.map(Some),
            ("GET", "/v1/models") => model_list(),
            _ => return Err(Rejection::NotFound("Not found".into())),
        };
        let headers = reply_headers(self.api().next_serial(), self.named(workspace), None);
        Ok(Some(respond(StatusCode::OK, headers, JSON, whole(answer))))
    }

    async fn route_batches(&self, head: &Parts, workspace: &str, body: &[u8]) -> Result<Response, Rejection> {
        let host = head.headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
        let parts: Vec<_> = head.uri.path()[batches::PATH.len()..].split('/').collect();
        let now = unix_time();
        let headers = reply_headers(self.api().next_serial(), self.named(workspace), None);
        self.batches().advance(now);
        let answer = match (head.method.as_str(), &parts[..]) {
            ("POST", [""]) => {
                let batch = self.batches().create(now, workspace, body)?;
                time::sleep(self.batch_answer_delay).await;
                batch
            }
            ("GET", [""]) => self.batches().list(workspace, head.uri.query().unwrap_or_default(), host),
            ("GET", ["", id]) => self.batches().get(workspace, id, host)?,
            ("POST", ["", id, "cancel"]) => self.batches().cancel(now, workspace, id, host)?,
            ("GET", ["", id, "results"]) => {
                let lines = self.batches().results(workspace, id)?;
                return Ok(respond(StatusCode::OK, headers, "application/x-jsonl", whole(lines)));
            }
            _ => return Err(Rejection::NotFound("Not found".into())),
        };
        Ok(respond(StatusCode::OK, headers, JSON, whole(answer)))
    }

    fn batches(&self) -> MutexGuard<'_, Batches> {
        self.batches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn create_message(
        &self,
        headers: &HeaderMap,
        workspace: &str,
        body: Vec<u8>,
    ) -> Result<Option<Response>, Rejection> {
        let (request, prompt) = Request::parse(&body)?;
        drop(body);
        let tool = request.tool_to_call()?;
        let failure = request::asked_failure(headers)?;
        let usual_length = usual_length(self.seed, self.reply_tokens, &prompt);
        let call = Call {
            model: &request.model,
            key: request::key(headers).unwrap_or_default(),
            workspace,
            prompt: &prompt,
            output_tokens: request::asked_output_tokens(headers)?.unwrap_or(usual_length),
            max_tokens: request.max_tokens.ok_or(Rejection::Invalid("max_tokens: Field required".into()))?,
            streamed: request.stream == Some(true),
        };
        let accepted = match self.api().arrive_failing(self.now(), &call, failure) {
            Ok(accepted) => accepted,
            Err(refused) if refused.kind == RefusalKind::Unreachable => return Ok(None),
            Err(refused) => return Ok(Some(refusal(refused, call.streamed))),
        };
        let in_flight = InFlight { emulator: self.clone(), accepted };
        let cut_short = accepted.broken || call.output_tokens > call.max_tokens;
        let reply = Reply::new(&request, tool, accepted, cut_short);

        self.sleep_until(accepted.first_byte_at).await;
        let gauges = self.api().gauges(self.now(), accepted.id);
        let headers = reply_headers(accepted.id.0, self.named(workspace), gauges.as_ref());
        if call.streamed {
            return Ok(Some(respond(
                StatusCode::OK,
                headers,
                EVENT_STREAM,
                in_flight.stream(reply.chunks()),
            )));
        }
        in_flight.finish();
        Ok((!accepted.broken).then(|| respond(StatusCode::OK, headers, JSON, whole(reply.message()))))
    }

    fn named<'a>(&self, workspace: &'a str) -> Option<&'a str> {
        self.names_organization.then_some(workspace)
    }

    fn api(&self) -> MutexGuard<'_, Api> {
        self.api.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> Duration {
        self.clock_at_start + self.started.elapsed()
    }

    async fn sleep_until(&self, at: Duration) {
        if at > self.now() {
            time::sleep_until(self.started + (at - self.clock_at_start)).await;
        }
    }
}

impl InFlight {
    fn finish(&self) {
        self.emulator.api().finish(self.emulator.now(), self.accepted.id);
    }

    fn stream(self, chunks: Vec<(Duration, String)>) -> Body {
        let frames = stream::unfold((self, chunks.into_iter()), |(call, mut chunks)| async move {
            let frame = match chunks.next() {
                Some((at, chunk)) => {
                    call.emulator.sleep_until(at).await;
                    // Before the last bytes, so that a caller who has read them finds its slot free.
                    if chunks.len() == 0 {
                        call.finish();
                    }
                    Ok(Frame::data(Bytes::from(chunk)))
                }
                None if call.accepted.broken => {
                    // hyper discards what it has buffered when a body fails, so let it flush first.
                    task::yield_now().await;
                    Err(broken_connection())
                }
                None => return None,
            };
            Some((frame, (call, chunks)))
        });
        StreamBody::new(frames).boxed_unsync()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.emulator.api().cancel(self.emulator.now(), self.accepted.id);
    }
}

fn refusal(mut refused: Refused, streamed: bool) -> Response {
    if refused.kind == RefusalKind::StreamError {
        if streamed {
            let event = format!("event: error\ndata: {}\n\n", refused.body());
            return respond(StatusCode::OK, refused.headers(), EVENT_STREAM, whole(event));
        }
        refused.kind = RefusalKind::Overloaded;
    }
    respond(refused.status(), refused.headers(), JSON, whole(refused.body()))
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn model_list() -> Value {
    // The API documents the epoch as the date of a model whose release date is unknown.
    let model = |(id, _)| json!({ "type": "model", "id": id, "display_name": id, "created_at": "1970-01-01T00:00:00Z" });
    let [(first, _), .., (last, _)] = MODELS;
    json!({ "data": MODELS.map(model), "has_more": false, "first_id": first, "last_id": last })
}

fn respond(status: StatusCode, mut headers: HeaderMap, content_type: &'static str, body: Body) -> Response {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

fn whole(body: impl ToString) -> Body {
    Full::from(body.to_string()).map_err(|never| match never {}).boxed_unsync()
}

fn broken_connection() -> io::Error {
    io::ErrorKind::ConnectionAborted.into()
}
