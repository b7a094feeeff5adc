//! A program may await all its replies before it reads any. They are read for it meanwhile, or they would count as
//! running and hold up the rest.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::{sync::mpsc, task::AbortHandle};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// More than the events of the longest reply.
const MOST_FRAMES: usize = 1 << 18;

pub(crate) struct ReadAhead {
    /// `None` marks the end, so that a task which is stopped does not look like one.
    frames: mpsc::Receiver<Option<Result<Frame<Bytes>, BoxError>>>,
    reader: AbortHandle,
    bytes_left: Option<u64>,
    has_ended: bool,
    error: Option<BoxError>,
}

impl ReadAhead {
    pub fn new(mut body: impl Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static) -> Self {
        let bytes_left = body.size_hint().exact();
        let (sender, frames) = mpsc::channel(MOST_FRAMES);
        let reader = tokio::spawn(async move {
            let mut is_last = false;
            while !is_last {
                let frame = body.frame().await;
                is_last = !matches!(frame, Some(Ok(_)));
                _ = sender.send(frame).await;
            }
        });
        Self { frames, reader: reader.abort_handle(), bytes_left, has_ended: false, error: None }
    }
}

impl Body for ReadAhead {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.has_ended {
            return Poll::Ready(self.error.take().map(Err));
        }
        let stopped = || Some(Err("the runtime that was reading the reply has stopped".into()));
        let frame = ready!(self.frames.poll_recv(cx)).unwrap_or_else(stopped);
        match frame.transpose() {
            Ok(frame) => {
                let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len) as u64;
                self.bytes_left = self.bytes_left.map(|left| left.saturating_sub(length));
                self.has_ended = frame.is_none();
                Poll::Ready(frame.map(Ok))
            }
            // As in a relay, a server that passes the reply on must flush its start before it fails.
            Err(error) => {
                self.error = Some(error);
                self.has_ended = true;
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        self.bytes_left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

/// Dropping a reply hangs up on it.
impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
