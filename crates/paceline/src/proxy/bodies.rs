//! Receives Messages bodies, which are held whole so that they can be priced and retried.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{header, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use paceline_core::Shed;
use paceline_governor::OwnError;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, timeout, timeout_at},
};

use super::errors::{body_cut_short, body_too_large};
use crate::memory;

/// The API's own limit.
pub const LARGEST_BODY: usize = 128 << 20;
/// The number of connections bounds these, and so they go on while larger ones fill the room.
const LARGEST_UNCOUNTED: usize = 64 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const ROOM_WITHIN: Duration = Duration::from_secs(10);
/// While others wait for room, an upload that brings fewer bytes than this in such a time gives its own up.
const LEAST_PACE: (usize, Duration) = (256 << 10, Duration::from_secs(1));
const DISCARD_FOR: Duration = Duration::from_secs(20);

pub struct BodyReceiver {
    room: Arc<Semaphore>,
    largest_body: usize,
    /// Has a receiver for each upload that waits for room.
    waiting: watch::Sender<()>,
}

/// A body keeps its room for as long as anything holds it: the queue, an attempt or a dead letter.
struct Counted {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyReceiver {
    /// A full queue leaves as much again for bodies that are arriving or at the API.
    pub fn new(queued_bytes: u64) -> Self {
        let least = memory::for_queue().min(LARGEST_BODY as u64);
        let bytes = 2 * (queued_bytes.max(least) as usize).min(Semaphore::MAX_PERMITS / 2);
        let room = Arc::new(Semaphore::new(bytes));
        Self { room, largest_body: bytes.min(LARGEST_BODY), waiting: watch::Sender::default() }
    }

    pub async fn receive(&self, head: &Parts, mut body: Incoming) -> Result<Bytes, OwnError> {
        if body.size_hint().lower() > self.largest_body as u64 {
            decline(head, body);
            return Err(body_too_large(self.largest_body));
        }
        self.collect(&mut body).await.inspect_err(|_| discard(body))
    }

    async fn collect(&self, body: &mut Incoming) -> Result<Bytes, OwnError> {
        let stated = body.size_hint().lower() as usize;
        let mut bytes = Vec::with_capacity(stated.min(LARGEST_UNCOUNTED));
        while bytes.len() <= LARGEST_UNCOUNTED {
            match timeout(LONGEST_PAUSE, next_data(body)).await.map_err(|_| body_cut_short())?? {
                Some(data) => bytes.extend_from_slice(&data),
                None => return Ok(bytes.into()),
            }
        }
        let length = stated.max(bytes.len());
        let room = self.take_room(length).await?;
        bytes.reserve_exact(length - bytes.len());
        self.collect_large(body, Counted { bytes, room }).await.map(Bytes::from_owner)
    }

    async fn collect_large(&self, body: &mut Incoming, mut whole: Counted) -> Result<Counted, OwnError> {
        let (least_bytes, period) = LEAST_PACE;
        let mut silence = Duration::ZERO;
        while silence < LONGEST_PAUSE {
            let before = whole.bytes.len();
            let period_end = Instant::now() + period;
            while let Ok(data) = timeout_at(period_end, next_data(body)).await {
                let Some(data) = data? else { return Ok(whole) };
                self.append(&mut whole, &data).await?;
            }
            let brought = whole.bytes.len() - before;
            if brought < least_bytes && self.waiting.receiver_count() > 0 {
                break;
            }
            silence = if brought == 0 { silence + period } else { Duration::ZERO };
        }
        Err(body_cut_short())
    }

    /// Only a body of no stated length outgrows its room.
    async fn append(&self, whole: &mut Counted, data: &[u8]) -> Result<(), OwnError> {
        let needed = whole.bytes.len() + data.len();
        if needed > self.largest_body {
            return Err(body_too_large(self.largest_body));
        }
        if needed > whole.room.num_permits() {
            let length = (needed + needed / 2).min(self.largest_body);
            whole.room.merge(self.take_room(length - whole.room.num_permits()).await?);
            whole.bytes.reserve_exact(length - whole.bytes.len());
        }
        whole.bytes.extend_from_slice(data);
        Ok(())
    }

    async fn take_room(&self, bytes: usize) -> Result<OwnedSemaphorePermit, OwnError> {
        let _waiting = self.waiting.subscribe();
        let room = timeout(ROOM_WITHIN, self.room.clone().acquire_many_owned(bytes as u32)).await;
        room.ok().and_then(Result::ok).ok_or_else(|| {
            let retry_after = Duration::from_secs(fastrand::u64(1..=8));
            OwnError::turned_away(Shed::QueueFull, None, retry_after)
        })
    }
}

async fn next_data(body: &mut Incoming) -> Result<Option<Bytes>, OwnError> {
    let frame = body.frame().await.transpose().map_err(|_| body_cut_short())?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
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
