//! A reply's body on its way to the caller: the same bytes, at once, and an error if it was cut.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use paceline_core::Record;

use crate::reservation::Reservation;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a held frame costs besides its bytes.
const FRAME_BYTES: usize = 64;

/// A reply's body, which settles its call's cost as it is read or dropped.
pub struct Relay<B: Body> {
    /// Read ahead of the caller, to see whether the call should be retried.
    held: VecDeque<Frame<Bytes>>,
    rest: Option<B>,
    error: Option<Cut<B::Error>>,
    /// Only the connection's closing marks its end, so a cut looks like one.
    pub(crate) is_unframed: bool,
    has_paused: bool,
    has_failed: bool,
    /// Ends before the caller may see that the reply has failed.
    before_failure: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    pub(crate) reservation: Option<Box<Reservation>>,
}

enum Cut<E> {
    Broken(E),
    Unfinished,
}

impl<B: Body<Data = Bytes> + Unpin> Relay<B> {
    /// For a reply that is only passed on.
    pub fn new(body: B) -> Self {
        Self {
            held: VecDeque::new(),
            rest: Some(body),
            error: None,
            is_unframed: false,
            has_paused: false,
            has_failed: false,
            before_failure: None,
            reservation: None,
        }
    }

    /// If the governor has a recorder, `report` is told how the call has ended.
    pub fn on_end(&mut self, report: impl FnOnce(&Record) + Send + Sync + 'static) {
        if let Some(reservation) = &mut self.reservation {
            reservation.on_end.push(Box::new(report));
        }
    }

    /// If the reply fails, the caller sees that only after `wait`, in which a report can be made durable.
    pub fn before_failure(&mut self, wait: impl Future<Output = ()> + Send + Sync + 'static) {
        self.before_failure = Some(Box::pin(wait));
    }

    fn poll_upstream(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let has_length = rest.size_hint().exact().is_some();
        let mut frame = ready!(Pin::new(&mut *rest).poll_frame(cx)).transpose().unwrap_or_else(|error| {
            self.error = Some(Cut::Broken(error));
            None
        });
        if frame.is_none() || rest.is_end_stream() {
            self.rest = None;
        }
        if let Some(reservation) = &mut self.reservation {
            reservation.on_bytes(frame.as_ref().and_then(Frame::data_ref).map_or(&[], |bytes| bytes));
            if self.rest.is_none() {
                reservation.on_last_byte(self.error.is_some());
                if reservation.is_cut_stream(self.is_unframed) {
                    // A body that has its stated length would look whole.
                    if let Some(bytes) = frame.as_mut().and_then(Frame::data_mut).filter(|_| has_length) {
                        bytes.truncate(bytes.len().saturating_sub(1));
                    }
                    self.error.get_or_insert(Cut::Unfinished);
                    reservation.on_last_byte(true);
                }
            }
        }
        Poll::Ready(frame)
    }

    /// Reads ahead until `is_enough`, the body's end or `most` bytes.
    pub(crate) async fn hold(&mut self, most: usize, is_enough: impl Fn(&Self) -> bool) {
        let mut held = 0;
        while held < most && !is_enough(self) {
            let Some(frame) = poll_fn(|cx| self.poll_upstream(cx)).await else { return };
            held += frame.data_ref().map_or(0, Bytes::len).max(FRAME_BYTES);
            self.held.push_back(frame);
        }
    }

    pub(crate) fn held_data(&self) -> impl Iterator<Item = &Bytes> {
        self.held.iter().filter_map(Frame::data_ref)
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError> + Unpin> + Unpin> Body for Relay<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.has_failed
            && let Some(wait) = &mut self.before_failure
        {
            ready!(wait.as_mut().poll(cx));
            self.before_failure = None;
        }
        let frame = match self.held.pop_front() {
            Some(frame) => Some(frame),
            None => ready!(self.poll_upstream(cx)),
        };
        if self.before_failure.is_some()
            && self.reservation.take_if(|reservation| reservation.failure().is_some()).is_some()
        {
            self.has_failed = true;
            if let Some(frame) = frame {
                self.held.push_front(frame);
            }
            return self.poll_frame(cx);
        }
        if self.rest.is_none() {
            // Settled before the caller has the last byte, so that its next call finds the truth.
            self.reservation = None;
        }
        if frame.is_none() && self.error.is_some() && !std::mem::replace(&mut self.has_paused, true) {
            // A server drops what it has not flushed when a body fails. A caller that never saw the
            // reply begin would send the call again.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let error = |cut: Cut<B::Error>| match cut {
            Cut::Broken(error) => Err(error.into()),
            Cut::Unfinished => Err("the stream ended before its last event".into()),
        };
        Poll::Ready(frame.map(Ok).or_else(|| self.error.take().map(error)))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.error.is_none() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        let held = self.held_data().map(|bytes| bytes.len() as u64).sum::<u64>();
        // A length would make a body that was cut look whole.
        rest.filter(|_| self.error.is_none())
            .map_or_else(SizeHint::new, |rest| SizeHint::with_exact(held + rest))
    }
}
