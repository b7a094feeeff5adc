//! Pacing for programs that do their own sending.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use paceline_claude::{Opening, read_refusal};
use paceline_core::{Cause, Head, Refusal, Verdict};

use crate::{Governor, Options, exchange::HELD_BYTES, reservation::Reservation};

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
    head: Head,
    error: Option<(StatusCode, HeaderMap, Vec<u8>)>,
}

impl Governor {
    /// Waits for the turn of a Messages request with these headers, of which the key matters most, and this
    /// body. Dropping the future gives up its place.
    ///
    /// ```
    /// # async fn send(_: &http::HeaderMap, _: &[u8]) -> std::io::Result<http::Response<Vec<u8>>> { unimplemented!() }
    /// # async fn example(governor: paceline_governor::Governor, headers: http::HeaderMap, body: &[u8])
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let mut permit = governor.permit(&headers, body).await?;
    /// let reply = loop {
    ///     let reply = send(&headers, body).await?;
    ///     permit.on_head(reply.status(), reply.headers());
    ///     permit.on_bytes(reply.body());
    ///     let Some(next) = permit.finish().await else { break reply };
    ///     permit = next;
    /// };
    /// # Ok(()) }
    /// ```
    pub async fn permit(&self, headers: &HeaderMap, body: &[u8]) -> Result<Permit, TurnedAway> {
        self.permit_with(headers, body, &Options::default()).await
    }

    /// [`Governor::permit`], with a priority, a tenant or a deadline.
    pub async fn permit_with(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        options: &Options,
    ) -> Result<Permit, TurnedAway> {
        let mut reservation =
            self.read(headers, body, options).map(|call| Reservation::request(self.0.clone(), call));
        if let Some(reservation) = &mut reservation
            && let Verdict::TurnAway { retry_after, .. } = reservation.verdict().await
        {
            return Err(TurnedAway { retry_after });
        }
        Ok(Permit::new(reservation))
    }
}

impl Permit {
    fn new(reservation: Option<Box<Reservation>>) -> Self {
        Self { reservation, head: Head::default(), error: None }
    }

    /// Takes the reply's status and headers. Call it as soon as they arrive, since other calls may wait for them.
    pub fn on_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        let Some(reservation) = &mut self.reservation else { return };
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
            (Some((status, headers, body)), _) => read_refusal(*status, headers, body).or_else(|| {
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
