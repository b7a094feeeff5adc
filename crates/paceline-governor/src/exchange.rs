//! The one place where a call is sent and retried.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Response, Version, header};
use http_body::Body;
use paceline_claude::{Opening, read_error_message, read_refusal};
use paceline_core::{Cause, Head, Record, Shed, Verdict};
use tokio::time::{Instant, timeout};

use crate::{
    Governor, OwnError, Paced, Relay, controls,
    record::{clipped, read_reply},
    reservation::Reservation,
};

/// The most that is read ahead of the caller: an error body, or a stream's first event.
pub(crate) const HELD_BYTES: usize = 256 * 1024;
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
    /// The records of its attempts that failed, and of its being turned away. Empty with no recorder.
    pub history: Vec<Record>,
    /// Its attempts or its deadline ran out, so that waiting longer might have helped.
    pub is_exhausted: bool,
}

impl<B: Body, E> Outcome<B, E> {
    /// The caller's reply, with the `paceline-*` headers. `failed` is also told whether a failure is final.
    pub fn into_reply<C, F>(
        self,
        relayed: impl FnOnce(Response<Relay<B>>) -> Response<C>,
        own: impl FnOnce(OwnError) -> Response<C>,
        failed: impl FnOnce(Failure<E>, bool) -> Result<OwnError, F>,
    ) -> Result<Response<C>, F> {
        let mut reply = match self.answer {
            Answer::Reply(reply) => relayed(reply),
            Answer::Failed { failure, is_final } => own(failed(failure, is_final)?),
            Answer::TurnedAway { reason, retry_after } => {
                own(OwnError::turned_away(reason, self.cause, retry_after))
            }
        };
        controls::report(reply.headers_mut(), self.waited, self.attempts, self.headroom, self.cause);
        Ok(reply)
    }
}

#[doc(hidden)]
impl Governor {
    /// Sends the call through `transport` when its turn comes, and again while that is safe and of
    /// use. Dropping the future or the reply's body gives up the call's place or reservation.
    pub async fn send<B, E, F>(&self, call: Paced, mut transport: impl FnMut() -> F) -> Outcome<B, E>
    where
        B: Body<Data = Bytes> + Unpin,
        E: std::fmt::Display,
        F: Future<Output = Result<Response<B>, Failure<E>>>,
    {
        let mut reservation = Reservation::request(self.0.clone(), call);
        let (mut attempts, mut refusals, mut waited, mut waited_for, mut headroom) =
            (0, 0, Duration::ZERO, None, None);
        let mut last: Option<Result<Response<Relay<B>>, Failure<E>>> = None;
        let (mut history, mut is_exhausted) = (Vec::new(), false);
        let (answer, cause) = loop {
            let since = Instant::now();
            let verdict = reservation.verdict().await;
            waited += since.elapsed();
            is_exhausted |= matches!(verdict, Verdict::Relay { is_exhausted: true, .. });
            match (verdict, last.take()) {
                (Verdict::Send { waited_for: cause }, _) => waited_for = cause.or(waited_for),
                (Verdict::TurnAway { reason, waited_for, retry_after }, _) => {
                    history.extend(reservation.on_turn_away());
                    break (Answer::TurnedAway { reason, retry_after }, waited_for);
                }
                (Verdict::Relay { cause, is_final, .. }, Some(Ok(mut reply))) => {
                    if is_final {
                        reply.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
                    }
                    break (Answer::Reply(reply), Some(cause));
                }
                (Verdict::Relay { cause, is_final, .. }, Some(Err(failure))) => {
                    break (Answer::Failed { failure, is_final }, Some(cause));
                }
                (Verdict::Relay { .. }, None) => unreachable!("the core relays only a call that was refused"),
            }
            attempts += 1;
            reservation = match transport().await {
                Ok(reply) => {
                    let head = reservation.read_head(reply.headers());
                    headroom = head.headroom();
                    read_reply(&mut reservation.details, reply.status(), reply.headers());
                    let (reply, refused) =
                        open(reservation, &head, reply.map(Relay::new), &mut history).await;
                    let Some(reservation) = refused else { break (Answer::Reply(reply), None) };
                    last = Some(Ok(reply));
                    reservation
                }
                Err(failure) => {
                    let (Failure::Unreachable(error) | Failure::Interrupted(error)) = &failure;
                    reservation.details.message = Some(clipped(&error.to_string()));
                    history.extend(reservation.on_refusal(&Head::default(), &failure.cause().into()));
                    last = Some(Err(failure));
                    reservation
                }
            };
            refusals += 1;
        };
        Outcome { answer, attempts, refusals, waited, waited_for, cause, headroom, history, is_exhausted }
    }
}

/// Reads enough of a reply to tell whether it is a refusal. If it is, the reservation comes back;
/// otherwise it stays with the body.
async fn open<B>(
    mut reservation: Box<Reservation>,
    head: &Head,
    mut reply: Response<Relay<B>>,
    history: &mut Vec<Record>,
) -> (Response<Relay<B>>, Option<Box<Reservation>>)
where
    B: Body<Data = Bytes> + Unpin,
{
    if !reply.status().is_success() {
        _ = timeout(HELD_FOR, reply.body_mut().hold(HELD_BYTES, |_| false)).await;
        let body: Vec<u8> = reply.body().held_data().flatten().copied().collect();
        let refusal = read_refusal(reply.status(), reply.headers(), &body);
        // Other errors may quote the prompt or the key.
        let is_about_limits = refusal.is_some();
        reservation.details.message =
            read_error_message(reply.headers(), &body, is_about_limits).as_deref().map(clipped);
        let Some(refusal) = refusal else {
            reservation.on_rejection(head);
            return (reply, None);
        };
        history.extend(reservation.on_refusal(head, &refusal));
        return (reply, Some(reservation));
    }
    reservation.on_success(head, reply.headers());
    let has = |name| reply.headers().contains_key(name);
    let is_unframed = reply.version() <= Version::HTTP_11
        && !has(header::CONTENT_LENGTH)
        && !has(header::TRANSFER_ENCODING);
    let relay = reply.body_mut();
    relay.is_unframed = is_unframed;
    relay.reservation = Some(reservation);
    let opening =
        |relay: &Relay<B>| relay.reservation.as_deref().map_or(Opening::Began, Reservation::opening);
    _ = timeout(HELD_FOR, relay.hold(HELD_BYTES, |relay| opening(relay) != Opening::Pending)).await;
    let Opening::Failed(refusal) = opening(relay) else { return (reply, None) };
    let mut reservation = relay.reservation.take();
    history.extend(reservation.as_mut().and_then(|reservation| reservation.on_refusal(head, &refusal)));
    (reply, reservation)
}
