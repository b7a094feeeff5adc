//! Overwrites a secret in a body that is being relayed, however the body is cut into pieces.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame};
use memchr::memmem;

/// The body keeps its length. Its trailers are left out.
pub(super) struct Masked<B> {
    body: B,
    secret: Bytes,
    /// The last bytes, if they may be the secret's first. No event and no JSON ends in those.
    held: Vec<u8>,
}

impl<B> Masked<B> {
    pub fn new(body: B, secret: Bytes) -> Self {
        Self { body, secret, held: Vec::new() }
    }

    fn pass(&mut self, data: Bytes) -> Bytes {
        if self.held.is_empty()
            && self.unfinished_at(&data).is_none()
            && memmem::find(&data, &self.secret).is_none()
        {
            return data;
        }
        let mut bytes = mem::take(&mut self.held);
        bytes.extend_from_slice(&data);
        let places: Vec<_> = memmem::find_iter(&bytes, &self.secret).collect();
        for place in places {
            bytes[place..][..self.secret.len()].fill(b'*');
        }
        if let Some(start) = self.unfinished_at(&bytes) {
            self.held = bytes.split_off(start);
        }
        bytes.into()
    }

    /// Where the secret may have begun, to go on after these bytes.
    fn unfinished_at(&self, bytes: &[u8]) -> Option<usize> {
        let mut starts = bytes.len().saturating_sub(self.secret.len())..bytes.len();
        starts.find(|&start| bytes[start] == self.secret[0] && self.secret.starts_with(&bytes[start..]))
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let bytes = match ready!(Pin::new(&mut self.body).poll_frame(cx)?) {
            Some(frame) => self.pass(frame.into_data().unwrap_or_default()),
            None if self.held.is_empty() => return Poll::Ready(None),
            None => mem::take(&mut self.held).into(),
        };
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    #[tokio::test]
    async fn only_the_secret_changes_wherever_the_pieces_end() {
        let text = b"ssk-1sk-12, sk-1 sk-12sk-12 sk";
        for size in 1..=text.len() {
            let frames = text.chunks(size).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::from(piece))));
            let masked = Masked::new(StreamBody::new(stream::iter(frames)), "sk-12".into());
            assert_eq!(masked.collect().await.unwrap().to_bytes(), "ssk-1*****, sk-1 ********** sk");
        }
    }
}
