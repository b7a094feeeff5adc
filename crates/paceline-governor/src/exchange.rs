//! The one place where a call is sent and retried.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Response, Version, header};
use http_body::Body;
use paceline_claude::{Opening, may_blame_breakpoints, read_refusal_after, storable_error_text};
use paceline_core::{CacheAction, Head, Record, Refusal, Verdict};
use tokio::time::{Instant, timeout};

use crate::{
    Additions, Answer, Call, Failure, Outcome, Relay,
    driver::Inner,
    record::{clipped, read_reply},
    reservation::{NOTABLE_SILENCE, Reservation},
};

/// The most that is read ahead of the caller: an error body, or a stream's first event.
pub(crate) const HELD_BYTES: usize = 256 * 1024;
const HELD_FOR: Duration = Duration::from_secs(15);

enum Opened {
    /// The reservation stays with the reply's body.
    Running,
    Refused(Box<Reservation>),
    /// By an error that has nothing to do with limits.
    Rejected {
        rejected: Box<Reservation>,
        may_be_markers: bool,
    },
}

pub(crate) async fn send<B, E, F>(
    inner: &Arc<Inner>,
    mut call: Call,
    mut transport: impl FnMut(Additions) -> F,
) -> Outcome<B, E>
where
    B: Body<Data = Bytes> + Unpin,
    E: std::fmt::Display,
    F: Future<Output = Result<Response<B>, Failure<E>>>,
{
    let long_waits = call.long_waits;
    let mut original = call.original().map(|original| (original, Instant::now()));
    let mut reservation = Reservation::request(inner.clone(), call);
    let mut attempts = 0;
    let mut waited = Duration::ZERO;
    let mut waited_for = None;
    let mut headroom = None;
    let mut last: Option<Result<Response<Relay<B>>, Failure<E>>> = None;
    let mut history = Vec::new();
    let mut is_exhausted = false;
    let (answer, cause) = loop {
        let since = Instant::now();
        let verdict = reservation.verdict().await;
        waited += since.elapsed();
        is_exhausted |= matches!(verdict, Verdict::Relay { is_exhausted: true, .. });
        match (verdict, last.take()) {
            (Verdict::Send { waited_for: cause }, _) => waited_for = cause.or(waited_for),
            (Verdict::TurnAway { reason, waited_for, retry_after }, _) => {
                let over_budget = reservation.budget_error(reason).map(Answer::OverBudget);
                history.extend(reservation.on_turn_away());
                break (over_budget.unwrap_or(Answer::TurnedAway { reason, retry_after }), waited_for);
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
        let sent = Instant::now();
        let mut attempt = pin!(transport(reservation.additions()));
        let answer = match timeout(NOTABLE_SILENCE, &mut attempt).await {
            Ok(answer) => answer,
            Err(_) => {
                reservation.report_silence("no reply");
                attempt.await
            }
        };
        reservation = match answer {
            Ok(reply) => {
                inner.has_had_reply.store(true, Relaxed);
                let head = reservation.read_head(reply.headers());
                headroom = head.headroom();
                read_reply(&mut reservation.details, reply.status(), reply.headers());
                let (reply, opened) =
                    open(reservation, &head, reply.map(Relay::new), sent.elapsed(), &mut history).await;
                match opened {
                    Opened::Running => break (Answer::Reply(reply), None),
                    Opened::Refused(reservation) => {
                        last = Some(Ok(reply));
                        reservation
                    }
                    Opened::Rejected { mut rejected, may_be_markers } => {
                        let Some((mut original, arrived)) = original.take_if(|_| may_be_markers) else {
                            break (Answer::Reply(reply), None);
                        };
                        original.count_wait(arrived.elapsed());
                        original.marking = rejected.marking.take();
                        original
                            .marking
                            .iter_mut()
                            .for_each(|marking| marking.action = CacheAction::Rejected);
                        drop(rejected);
                        Reservation::request(inner.clone(), original)
                    }
                }
            }
            Err(failure) => {
                let (Failure::Unreachable(error) | Failure::Blocked(error) | Failure::Interrupted(error)) =
                    &failure;
                reservation.details.message = Some(clipped(&error.to_string()));
                let is_final = matches!(failure, Failure::Blocked(_)) && !inner.has_had_reply.load(Relaxed);
                let refusal = Refusal { is_final, ..failure.cause().into() };
                history.extend(reservation.on_refusal(&Head::default(), &refusal));
                last = Some(Err(failure));
                reservation
            }
        };
    };
    Outcome { answer, attempts, waited, waited_for, cause, headroom, history, is_exhausted, long_waits }
}

/// Reads enough of a reply to tell whether the call runs.
async fn open<B>(
    mut reservation: Box<Reservation>,
    head: &Head,
    mut reply: Response<Relay<B>>,
    took: Duration,
    history: &mut Vec<Record>,
) -> (Response<Relay<B>>, Opened)
where
    B: Body<Data = Bytes> + Unpin,
{
    if !reply.status().is_success() {
        _ = timeout(HELD_FOR, reply.body_mut().hold(HELD_BYTES, |_| false)).await;
        let body: Vec<u8> = reply.body().held_data().flatten().copied().collect();
        let refusal = read_refusal_after(took, reply.status(), reply.headers(), &body);
        reservation.details.message = storable_error_text(reply.headers(), &body, refusal.is_some());
        let Some(refusal) = refusal else {
            reservation.on_rejection(head);
            let may_be_markers = reservation.is_marked()
                && may_blame_breakpoints(reply.status(), reply.headers(), &body, took);
            return (reply, Opened::Rejected { rejected: reservation, may_be_markers });
        };
        history.extend(reservation.on_refusal(head, &refusal));
        return (reply, Opened::Refused(reservation));
    }
    reservation.on_success(head, reply.headers());
    let has_framing = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING]
        .iter()
        .any(|name| reply.headers().contains_key(name));
    let is_unframed = reply.version() <= Version::HTTP_11 && !has_framing;
    let relay = reply.body_mut();
    relay.is_unframed = is_unframed;
    relay.reservation = Some(reservation);
    let opening =
        |relay: &Relay<B>| relay.reservation.as_deref().map_or(Opening::Began, Reservation::opening);
    let has_enough = |relay: &Relay<B>| match opening(relay) {
        Opening::Began => !relay.reservation.as_deref().is_some_and(Reservation::awaits_savings),
        opening => opening != Opening::Pending,
    };
    _ = timeout(HELD_FOR, relay.hold(HELD_BYTES, has_enough)).await;
    if let Opening::Failed(refusal) = opening(relay)
        && let Some(mut reservation) = relay.reservation.take()
    {
        history.extend(reservation.on_refusal(head, &refusal));
        return (reply, Opened::Refused(reservation));
    }
    if let Some(description) = relay.reservation.as_deref().and_then(Reservation::describe_marking) {
        reply.headers_mut().insert("paceline-auto-cache", description);
    }
    (reply, Opened::Running)
}
