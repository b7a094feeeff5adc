//! Pacing for programs that do their own sending.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use paceline_claude::{Opening, read_refusal_after};
use paceline_core::{Cause, Head, Refusal, Verdict};
use tokio::time::Instant;

use crate::{exchange::HELD_BYTES, reservation::Reservation};

/// The call cannot start before its deadline, and has not been sent.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the call cannot start before its deadline; ask again in {retry_after:.0?}")]
#[non_exhaustive]
pub struct TurnedAway {
    /// When to ask again.
    pub retry_after: Duration,
}

/// Leave to send one attempt at a call. Show it the reply, so that the limits are learned and the cost is
/// settled. Dropping it ends the call, which is right after an error that leaves open whether the call ran.
#[must_use = "dropping a permit ends its call"]
pub struct Permit {
    /// None for a body that is not a Messages request, which is for the API to say.
    reservation: Option<Box<Reservation>>,
    given: Instant,
    /// Until the reply's head.
    took: Duration,
    head: Head,
    error: Option<(StatusCode, HeaderMap, Vec<u8>)>,
}

impl Permit {
    pub(crate) async fn wait(mut reservation: Option<Box<Reservation>>) -> Result<Self, TurnedAway> {
        if let Some(reservation) = &mut reservation
            && let Verdict::TurnAway { retry_after, .. } = reservation.verdict().await
        {
            return Err(TurnedAway { retry_after });
        }
        Ok(Self::new(reservation))
    }

    fn new(reservation: Option<Box<Reservation>>) -> Self {
        Self { reservation, given: Instant::now(), took: Duration::ZERO, head: Head::default(), error: None }
    }

    /// Takes the reply's status and headers. Call it as soon as they arrive, since other calls may wait for them.
    pub fn on_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        let Some(reservation) = &mut self.reservation else { return };
        self.took = self.given.elapsed();
        self.head = reservation.read_head(headers);
        if status.is_success() {
            reservation.on_success(&self.head, headers);
        } else {
            self.error = Some((status, headers.clone(), Vec::new()));
        }
    }

    /// Takes the reply's body, whole or piece by piece, streamed or not, encoded as its headers say.
    pub fn on_bytes(&mut self, bytes: &[u8]) {
        match (&mut self.error, &mut self.reservation) {
            (Some((_, _, body)), _) => body.extend(bytes.iter().take(HELD_BYTES - body.len())),
            (None, Some(reservation)) => reservation.on_bytes(bytes),
            (None, None) => {}
        }
    }

    /// Settles the attempt. If it was refused and another may succeed, this waits for that one's turn and
    /// gives its permit. With `None` the call is over, and the reply that you have is its answer.
    pub async fn finish(mut self) -> Option<Permit> {
        let reservation = self.reservation.as_mut()?;
        reservation.on_last_byte(false);
        let refusal = match (&self.error, reservation.opening()) {
            (Some((status, headers, body)), _) => read_refusal_after(self.took, *status, headers, body)
                .or_else(|| {
                    reservation.on_rejection(&self.head);
                    None
                }),
            (None, Opening::Failed(refusal)) => Some(refusal),
            (None, _) => None,
        };
        self.retry(refusal?).await
    }

    /// In place of [`Permit::finish`], when no connection could be made, so that nothing was sent.
    pub async fn unreachable(self) -> Option<Permit> {
        self.retry(Cause::Unreachable.into()).await
    }

    async fn retry(self, refusal: Refusal) -> Option<Permit> {
        let mut reservation = self.reservation?;
        reservation.on_refusal(&self.head, &refusal);
        matches!(reservation.verdict().await, Verdict::Send { .. }).then(|| Self::new(Some(reservation)))
    }
}
