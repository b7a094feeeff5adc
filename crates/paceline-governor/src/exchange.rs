//! The one place where a call is sent and retried.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Response};
use http_body::Body;
use paceline_claude::{Opening, read_refusal};
use paceline_core::{Cause, Head, Shed, Verdict};
use tokio::time::{Instant, timeout};

use crate::{Governor, Paced, Relay, permit::Permit};

/// The most that is read ahead of the caller: an error body, or a stream's first event.
const HELD_BYTES: usize = 256 * 1024;
const HELD_FOR: Duration = Duration::from_secs(15);

/// A transport's failure to get a reply's headers.
#[derive(Debug)]
pub enum Failure<E> {
    /// Nothing was sent, so it is safe to try again.
    Unreachable(E),
    /// The call may have run.
    Interrupted(E),
}

impl<E> Failure<E> {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Unreachable(_) => Cause::Unreachable,
            Self::Interrupted(_) => Cause::Interrupted,
        }
    }
}

pub enum Answer<B: Body, E> {
    /// The API's last reply, with `x-should-retry: false` if the caller should not try again.
    Reply(Response<Relay<B>>),
    Failed {
        failure: Failure<E>,
        is_final: bool,
    },
    /// Never sent.
    TurnedAway {
        reason: Shed,
        retry_after: Duration,
    },
}

pub struct Outcome<B: Body, E> {
    pub answer: Answer<B, E>,
    pub attempts: u32,
    /// Attempts that were refused or failed.
    pub refusals: u32,
    /// In line and between attempts.
    pub waited: Duration,
    pub waited_for: Option<Cause>,
    /// Why it failed, or what it would have had to wait for.
    pub cause: Option<Cause>,
    pub headroom: Option<f64>,
}

impl Governor {
    /// Sends the call through `transport` when its turn comes, and again while that is safe and of
    /// use. Dropping the future or the reply's body gives up the call's place or reservation.
    pub async fn send<B, E, F>(&self, call: Paced, mut transport: impl FnMut() -> F) -> Outcome<B, E>
    where
        B: Body<Data = Bytes> + Unpin,
        F: Future<Output = Result<Response<B>, Failure<E>>>,
    {
        let mut permit = Permit::request(self.0.clone(), call);
        let (mut attempts, mut refusals, mut waited, mut waited_for, mut headroom) =
            (0, 0, Duration::ZERO, None, None);
        let mut last: Option<Result<Response<Relay<B>>, Failure<E>>> = None;
        let (answer, cause) = loop {
            let since = Instant::now();
            let verdict = permit.verdict().await;
            waited += since.elapsed();
            match (verdict, last.take()) {
                (Verdict::Send { waited_for: cause }, _) => waited_for = cause.or(waited_for),
                (Verdict::TurnAway { reason, waited_for, retry_after }, _) => {
                    break (Answer::TurnedAway { reason, retry_after }, waited_for);
                }
                (Verdict::Relay { cause, is_final }, Some(Ok(mut reply))) => {
                    if is_final {
                        reply.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
                    }
                    break (Answer::Reply(reply), Some(cause));
                }
                (Verdict::Relay { cause, is_final }, Some(Err(failure))) => {
                    break (Answer::Failed { failure, is_final }, Some(cause));
                }
                (Verdict::Relay { .. }, None) => unreachable!("the core relays only a call that was refused"),
            }
            attempts += 1;
            permit = match transport().await {
                Ok(reply) => {
                    let head = permit.read_head(reply.headers());
                    headroom = head.headroom();
                    let (reply, refused) = open(permit, &head, reply.map(Relay::new)).await;
                    let Some(permit) = refused else { break (Answer::Reply(reply), None) };
                    last = Some(Ok(reply));
                    permit
                }
                Err(failure) => {
                    permit.on_refusal(&Head::default(), &failure.cause().into());
                    last = Some(Err(failure));
                    permit
                }
            };
            refusals += 1;
        };
        Outcome { answer, attempts, refusals, waited, waited_for, cause, headroom }
    }
}

/// Reads enough of a reply to tell whether it is a refusal. If it is, the permit comes back;
/// otherwise it stays with the body.
async fn open<B>(
    mut permit: Permit,
    head: &Head,
    mut reply: Response<Relay<B>>,
) -> (Response<Relay<B>>, Option<Permit>)
where
    B: Body<Data = Bytes> + Unpin,
{
    if !reply.status().is_success() {
        _ = timeout(HELD_FOR, reply.body_mut().hold(HELD_BYTES, |_| false)).await;
        let body: Vec<u8> = reply.body().held_data().flatten().copied().collect();
        let Some(refusal) = read_refusal(reply.status(), reply.headers(), &body) else {
            permit.on_rejection(head);
            return (reply, None);
        };
        permit.on_refusal(head, &refusal);
        return (reply, Some(permit));
    }
    permit.on_success(head, reply.headers());
    let relay = reply.body_mut();
    relay.permit = Some(permit);
    let opening = |relay: &Relay<B>| relay.permit.as_ref().map_or(Opening::Began, Permit::opening);
    _ = timeout(HELD_FOR, relay.hold(HELD_BYTES, |relay| opening(relay) != Opening::Pending)).await;
    let Opening::Failed(refusal) = opening(relay) else { return (reply, None) };
    let mut permit = relay.permit.take();
    permit.iter_mut().for_each(|permit| permit.on_refusal(&Head::default(), &refusal));
    (reply, permit)
}
