//! Whose fault an error is: the request's, the account's or the upstream's.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use paceline_core::Cause;

use crate::{
    encoding::decode,
    headers::{retry_after, text},
    json::Json,
    refusal::{MAX_ERROR_BYTES, read_refusal},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It would fail again, and other requests need not.
    Request,
    /// The request's too: it is larger than a whole rate limit. Message Batches may still take it.
    Oversize,
    /// Every request will fail until someone mends the account or a setting. With a name for the trouble.
    Account(&'static str),
    /// A 403 that does not say whether it is about this request or about the key.
    RequestOrAccount,
    /// It did not run. A server error that only one request meets is that request's after all.
    Upstream(Cause),
    /// The upstream broke off, so the call may have run and been billed.
    Interrupted,
    /// Nobody's: a Paceline gateway did not send it, and asks for it again after this long.
    Postponed(Duration),
}

/// Judges a reply that holds no message. `body` is as received.
pub fn read_fault(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Fault {
    let decoded = decode(body, headers, MAX_ERROR_BYTES).unwrap_or_default();
    let envelope = Json::parse(&decoded);
    let error = &envelope["error"];
    match error["details"]["error_code"].text() {
        "paceline_deadline"
        | "paceline_queue_full"
        | "paceline_shutting_down"
        | "paceline_body_cut_short" => {
            return Fault::Postponed(retry_after(headers).unwrap_or_default());
        }
        "paceline_loop" => return Fault::Account("bad_upstream"),
        "organization_on_hold" => return Fault::Account("organization_on_hold"),
        "cmek_key_disabled" => return Fault::Account("cmek_key_disabled"),
        "organization_media_urls_disabled" | "organization_mcp_servers_disabled" => return Fault::Request,
        _ => {}
    }
    if error["message"].text().starts_with("This organization has been disabled") {
        return Fault::Account("organization_on_hold");
    }
    // A gateway can tell this from its own estimate, where the reply alone cannot.
    if text(headers, "paceline-cause") == Some(Cause::Oversize.name()) {
        return Fault::Oversize;
    }
    match (read_refusal(status, headers, body).map(|refusal| refusal.cause), status.as_u16()) {
        (Some(cause @ (Cause::SpendCap | Cause::Subscription)), _) => Fault::Account(cause.name()),
        (Some(Cause::Oversize), _) => Fault::Oversize,
        (Some(Cause::NotEntitled), _) => Fault::Request,
        (Some(Cause::Interrupted), _) | (None, ..300) => Fault::Interrupted,
        (Some(cause), _) => Fault::Upstream(cause),
        (None, 401) => Fault::Account("bad_key"),
        (None, 403) => Fault::RequestOrAccount,
        (None, 408 | 409 | 500..) => Fault::Upstream(Cause::ServerError),
        // The API's own 404 is about the request's model.
        (None, 404) if !error.kind().is_empty() && error["message"].text() != "Not found" => Fault::Request,
        (None, ..=399 | 404 | 405 | 407) => Fault::Account("bad_upstream"),
        (None, _) => Fault::Request,
    }
}
