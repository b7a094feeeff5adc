//! Receives Messages bodies, which are held whole so that they can be priced and retried.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{header, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use paceline_core::Shed;
use paceline_governor::OwnError;
use tokio::{sync::Semaphore, time::timeout};

use super::errors::{body_cut_short, body_too_large};

/// The API's own limit.
pub const LARGEST_BODY: usize = 128 << 20;
/// A stated length is believed up to here, which spares most bodies a copy as they grow.
const RESERVED_AHEAD: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const DISCARD_FOR: Duration = Duration::from_secs(20);

pub struct Intake {
    bytes: Semaphore,
}

impl Intake {
    pub fn new(bytes: u64) -> Self {
        Self { bytes: Semaphore::new((bytes as usize).clamp(2 * LARGEST_BODY, u32::MAX as usize)) }
    }

    pub async fn receive(&self, head: &Parts, mut body: Incoming) -> Result<Bytes, OwnError> {
        if body.size_hint().lower() > LARGEST_BODY as u64 {
            decline(head, body);
            return Err(body_too_large());
        }
        self.collect(&mut body).await.inspect_err(|_| discard(body))
    }

    async fn collect(&self, body: &mut Incoming) -> Result<Bytes, OwnError> {
        let stated = body.size_hint().lower() as usize;
        let (mut whole, mut held) = (BytesMut::with_capacity(stated.min(RESERVED_AHEAD)), self.room(0)?);
        while whole.len() <= LARGEST_BODY {
            let frame = timeout(LONGEST_PAUSE, body.frame()).await.map_err(|_| body_cut_short())?;
            let Some(frame) = frame.transpose().map_err(|_| body_cut_short())? else {
                return Ok(whole.freeze());
            };
            let data = frame.into_data().unwrap_or_default();
            held.merge(self.room(data.len())?);
            whole.extend_from_slice(&data);
        }
        Err(body_too_large())
    }

    fn room(&self, bytes: usize) -> Result<tokio::sync::SemaphorePermit<'_>, OwnError> {
        self.bytes.try_acquire_many(bytes as u32).map_err(|_| {
            let retry_after = Duration::from_secs(fastrand::u64(1..=8));
            OwnError::turned_away(Shed::QueueFull, None, retry_after)
        })
    }
}

/// For a body of which nothing has been read. A caller that waits to be asked for it is not asked.
pub fn decline(head: &Parts, body: Incoming) {
    if !head.headers.contains_key(header::EXPECT) {
        discard(body);
    }
}

/// Reads an unwanted body away, since many clients do not look at a reply until they have sent all.
fn discard(mut body: Incoming) {
    tokio::spawn(timeout(DISCARD_FOR, async move { while let Some(Ok(_)) = body.frame().await {} }));
}
