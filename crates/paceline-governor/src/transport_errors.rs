//! What a client's error says about whether its call ran.

use std::{
    error::Error,
    io::{self, ErrorKind},
    iter::successors,
};

use hyper_util::client::legacy;

use crate::Failure;

/// How rustls and hyper word the failures that only a setting mends. Their types are hidden in the error.
const SETTING_ERRORS: [&str; 2] = ["invalid peer certificate", "proxy authorization required"];

/// The kind of failure that an HTTP client's error is. Only proof that the server did not begin on the request makes
/// it safe to resend.
pub fn failure_kind<E>(error: &(dyn Error + 'static)) -> fn(E) -> Failure<E> {
    let causes = || successors(Some(error), |&error| error.source());
    let was_never_begun = causes().any(|cause| {
        cause.downcast_ref().is_some_and(legacy::Error::is_connect)
            || cause.downcast_ref().map(io::Error::kind) == Some(ErrorKind::ConnectionRefused)
            || cause.downcast_ref().is_some_and(is_unprocessed)
    });
    let is_setting = |text: String| SETTING_ERRORS.iter().any(|words| text.contains(words));
    match was_never_begun {
        true if causes().map(ToString::to_string).any(is_setting) => Failure::Blocked,
        true => Failure::Unreachable,
        false => Failure::Interrupted,
    }
}

/// The two ways in which HTTP/2 promises that.
fn is_unprocessed(error: &h2::Error) -> bool {
    let promise = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(promise)
}
