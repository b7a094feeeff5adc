//! The proxy. Every request is forwarded as it came; Messages calls wait for their turn first.

mod bodies;
mod browsers;
mod connections;
mod endpoint;
mod errors;
mod headers;
mod held_key;
mod letters;
mod masking;
mod origin;
mod parse_pool;
mod paths;
mod recent;
mod rules;
mod tracking;
mod unpaced;
mod upstream;
mod via;

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use bodies::BodyReceiver;
pub use bodies::LARGEST_BODY;
use bytes::Bytes;
pub use connections::Connections;
pub use endpoint::{CallEnding, Effort, Endpoint, Event, SendFailure};
use held_key::Admitted;
pub use held_key::{HeldKey, TOKEN_PREFIX, TokenDigest, token_digest, would_reach_api};
use http::{HeaderMap, Method, Request, Response, StatusCode, request::Parts};
use http_body_util::{BodyExt, Either, Full, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
pub use letters::LetterRecorder;
pub use origin::Origin;
use paceline_claude::narrow_accept_encoding;
use paceline_core::Shed;
use paceline_governor::{Additions, Call, Controls, Failure, Governor, OwnError, Relay};
use parse_pool::ParseLane;
pub use recent::LastMinute;
use recent::Recent;
pub use rules::Rules;
use tokio::net::TcpListener;
use tracking::TrackedCall;
pub use tracking::{BatchSettings, BatchTracker, CALL_HEADER, LONGEST_SILENCE, longest_without_output};
pub use unpaced::Unpaced;
use unpaced::UnpacedCounts;
use upstream::Upload;
pub use upstream::{Download, Upstream};
use via::Via;

use crate::{config::Config, telemetry::Telemetry};

/// The upstream's body as it came, or one that we have made.
type ReplyBody = Either<Relay<Download>, UnsyncBoxBody<Bytes, io::Error>>;
type Reply = Response<ReplyBody>;
type Outcome = paceline_governor::Outcome<Download, String>;

pub struct Gateway {
    pub governor: Governor,
    pub letters: Arc<LetterRecorder>,
    pub connections: Connections,
    pub unpaced: UnpacedCounts,
    pub rules: ArcSwap<Rules>,
    pub recent: Recent,
    pub unknown_tokens: AtomicU64,
    pub has_reload_failed: AtomicBool,
    pub telemetry: OnceLock<Telemetry>,
    via: Via,
    pub upstream: Upstream,
    bodies: BodyReceiver,
}

impl Gateway {
    pub fn new(
        governor: Governor,
        upstream: Upstream,
        config: &Config,
        letters: LetterRecorder,
    ) -> Arc<Self> {
        Arc::new(Self {
            governor,
            letters: Arc::new(letters),
            connections: Connections::new(),
            unpaced: UnpacedCounts::default(),
            via: Via::new(&upstream.origin),
            upstream,
            bodies: BodyReceiver::new(config.max_queued_bytes()),
            rules: ArcSwap::default(),
            recent: Recent::default(),
            unknown_tokens: AtomicU64::new(0),
            has_reload_failed: AtomicBool::new(false),
            telemetry: OnceLock::new(),
        })
    }

    /// While shutting down it still accepts, so that late callers are told to retry.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, endpoint: Arc<Endpoint>) {
        connections::serve(self, listener, endpoint).await;
    }

    /// Turns waiting calls away, and ends when the running ones have.
    pub async fn shut_down(&self) {
        // First, so that no caller that is turned away retries on a connection about to close.
        let closed = self.connections.close();
        self.governor.drain();
        closed.await;
    }

    /// Ends the calls that still run, each with a row in the journal and a dead letter.
    pub async fn cut_off(&self) {
        self.governor.expect_cut_off();
        self.connections.cut_off.cancel();
        self.shut_down().await;
    }

    async fn handle(&self, request: Request<Incoming>, endpoint: &Endpoint) -> Reply {
        let rules = self.rules.load_full();
        let page = browsers::allowed_page(request.headers(), &rules.allowed_origins);
        let mut reply = self.forward(request, endpoint, &rules).await;
        if let Some(page) = page.filter(|_| reply.extensions().get::<Own>().is_some()) {
            browsers::show_to(page, reply.headers_mut());
        }
        let Some(first_key) = &rules.held_key else { return reply };
        // It may have left before or after a reload replaced the key.
        let newest = self.rules.load_full();
        let next_key = newest.held_key.iter().filter(|next| next.key != first_key.key);
        for held_key in next_key.chain([first_key]) {
            reply = Box::pin(held_key.hide_in(reply)).await;
        }
        reply
    }

    async fn forward(&self, request: Request<Incoming>, endpoint: &Endpoint, rules: &Arc<Rules>) -> Reply {
        let (mut head, body) = request.into_parts();
        // It has no token, so it cannot be forwarded.
        if rules.held_key.is_some()
            && let Some(reply) = browsers::answer_preflight(&head, &rules.allowed_origins)
        {
            return reply.map(own_body);
        }
        let tracked = TrackedCall::of(endpoint, &mut head.headers);
        let declined = |error: OwnError| {
            endpoint.tell(|| Event::Declined(error.message.clone()));
            own(error)
        };
        let mut controls = match self.check(&mut head, endpoint, rules) {
            Ok(controls) => controls,
            Err(error) => {
                bodies::decline(&head, body);
                return declined(error);
            }
        };
        if !paths::is_messages_call(&head.method, &head.uri) {
            headers::prepare_request(&mut head.headers);
            self.via.sign(&mut head.headers, &Controls::default(), Duration::ZERO, false);
            return self
                .pass_through(&head, Either::Left(body), Unpaced::of(head.uri.path()), endpoint)
                .await;
        }
        let body = match self.bodies.receive(&head, body).await {
            Ok(body) => body,
            Err(error) => return declined(error),
        };
        headers::prepare_request(&mut head.headers);
        controls.auto_cache =
            tracked.as_ref().and_then(TrackedCall::planned_breakpoints).or(controls.auto_cache);
        let arrived = Instant::now();
        let Some(mut call) = self.read(&head, &body, &controls).await else {
            // The API might read what we cannot, and no budget would count it.
            if rules.held_key.is_some() {
                return declined(errors::unreadable_call());
            }
            self.via.sign(&mut head.headers, &controls, Duration::ZERO, false);
            let body = Either::Right(Full::new(body));
            return self.pass_through(&head, body, Unpaced::UnreadableMessages, endpoint).await;
        };
        narrow_accept_encoding(&mut head.headers);
        if let Some(telemetry) = self.telemetry.get() {
            telemetry.follow(&mut call, &head.headers, rules.clone());
        }
        let report = endpoint.report(&mut call);
        let pending =
            self.letters.receive(&call, &head, &body, tracked.as_ref().map(TrackedCall::source), rules).await;
        let is_tracked = tracked.is_some();
        if is_tracked {
            controls.options.deadline = Some(TrackedCall::UPSTREAM_DEADLINE);
        }
        let attempt = |additions| {
            let mut headers = head.headers.clone();
            let waited = if is_tracked { Duration::ZERO } else { arrived.elapsed() };
            self.via.sign(&mut headers, &controls, waited, endpoint.events.is_some());
            self.attempt(&head, headers, &body, additions)
        };
        let mut outcome = match tracked {
            None => self.governor.send(call, attempt).await,
            Some(tracked) => match Box::pin(self.send_tracked(call, attempt, tracked)).await {
                Some(outcome) => outcome,
                None => return own(OwnError::turned_away(Shed::ShuttingDown, None, Duration::ZERO)),
            },
        };
        if let Some(report) = report {
            report.conclude(&mut outcome);
        }
        if let Some(pending) = pending {
            pending.conclude(&mut outcome).await;
        }
        let failed = |failure, is_final| Ok::<_, Infallible>(errors::no_reply(&failure, is_final));
        let Ok(reply) = outcome.into_reply(relay, own, failed);
        reply
    }

    /// Gives the controls of a request that may be forwarded, and removes our own headers from it.
    fn check(&self, head: &mut Parts, endpoint: &Endpoint, rules: &Rules) -> Result<Controls, OwnError> {
        if self.via.has_signed(&head.headers) {
            return Err(errors::looped());
        }
        if browsers::is_from_foreign_page(&head.headers, &rules.allowed_origins) {
            return Err(errors::foreign_page());
        }
        if !head.uri.path().starts_with('/') || head.method == Method::CONNECT {
            return Err(errors::not_a_path());
        }
        if let Some(target) = paths::respelled(&head.uri) {
            head.uri = target;
        }
        let mut controls = endpoint.defaults.clone();
        if let Some(held_key) = &rules.held_key {
            let admitted = held_key.admit(head);
            controls.account = Some(admitted.inspect_err(|error| self.count_denial(head, error))?);
        } else if would_reach_api(&head.headers, &self.upstream.origin) {
            return Err(errors::token_without_key());
        }
        via::take_controls(&mut head.headers, &mut controls);
        controls.overridden_by(&mut head.headers)
    }

    /// Clients and load balancers try other paths with no token, to see whether anything answers.
    fn count_denial(&self, head: &Parts, error: &OwnError) {
        if error.status == StatusCode::UNAUTHORIZED && paths::is_open_to_tokens(&head.method, &head.uri) {
            self.unknown_tokens.fetch_add(1, Ordering::Relaxed);
            self.recent.add_unknown_token();
        }
    }

    async fn read(&self, head: &Parts, body: &Bytes, controls: &Controls) -> Option<Call> {
        let Some(lane) = ParseLane::of(&head.headers, body) else {
            return self.governor.read(&head.headers, body, controls);
        };
        let governor = self.governor.clone();
        let headers = head.headers.clone();
        let body = body.clone();
        let controls = controls.clone();
        lane.run(move || governor.read(&headers, &body, &controls)).await?
    }

    /// `None` if its batch takes it back.
    async fn send_tracked<F: Future<Output = Result<Response<Download>, Failure<String>>>>(
        &self,
        mut call: Call,
        attempt: impl Fn(Additions) -> F,
        tracked: TrackedCall<'_>,
    ) -> Option<Outcome> {
        tracked.follow(&mut call);
        let patience = TrackedCall::head_patience(call.request());
        tokio::select! {
            biased;
            outcome = self.governor.send(call, |additions| tracked.attempt(patience, attempt(additions))) => Some(outcome),
            () = tracked.withdrawn() => None,
        }
    }

    async fn attempt(
        &self,
        head: &Parts,
        mut headers: HeaderMap,
        body: &Bytes,
        additions: Additions,
    ) -> Result<Response<Download>, Failure<String>> {
        // The key may have been replaced while the call waited. One that came with its own key keeps that.
        if head.extensions.get::<Admitted>().is_some()
            && let Some(held_key) = &self.rules.load().held_key
        {
            held_key.sign(&mut headers);
        }
        let body = additions.apply(&mut headers, body);
        let send = self.upstream.send_with(head, headers, Either::Right(Full::new(body)));
        let answer = self.connections.cut_off.run_until_cancelled(send).await;
        let reply = answer.ok_or_else(|| Failure::Interrupted("the gateway was stopped".into()))??;
        self.via.on_reply(&reply);
        Ok(reply)
    }

    async fn pass_through(&self, head: &Parts, body: Upload, kind: Unpaced, endpoint: &Endpoint) -> Reply {
        self.unpaced.add(kind);
        endpoint.tell(|| Event::Unpaced(kind.name().into()));
        match self.upstream.send(head, body).await {
            Ok(reply) => relay(reply.map(Relay::new)),
            Err(failure) => own(errors::no_reply(&failure, false)),
        }
    }
}

fn relay(mut reply: Response<Relay<Download>>) -> Reply {
    headers::remove_hop_by_hop(reply.headers_mut());
    *reply.version_mut() = http::Version::HTTP_11;
    reply.map(Either::Left)
}

/// Marks an error that the upstream has had no part in.
#[derive(Clone)]
struct Own;

fn own(error: OwnError) -> Reply {
    let mut reply = error.reply().map(own_body);
    reply.extensions_mut().insert(Own);
    reply
}

fn own_body(bytes: Bytes) -> ReplyBody {
    Either::Right(Full::new(bytes).map_err(io::Error::other).boxed_unsync())
}
