//! What a client's error says about whether its call ran.

use std::{
    error::Error,
    io::{self, ErrorKind},
    iter::successors,
};

/// Whether an HTTP client's error proves that the server did not begin on the request, so that it is safe to resend.
pub fn was_never_begun(error: &(dyn Error + 'static)) -> bool {
    successors(Some(error), |&error| error.source()).any(|cause| {
        cause.downcast_ref().map(io::Error::kind) == Some(ErrorKind::ConnectionRefused)
            || cause.downcast_ref().is_some_and(is_unprocessed)
    })
}

/// The two ways in which HTTP/2 promises that.
fn is_unprocessed(error: &h2::Error) -> bool {
    let promise = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(promise)
}
