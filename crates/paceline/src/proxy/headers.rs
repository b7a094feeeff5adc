//! The headers that stop at the gateway.

use http::{HeaderMap, HeaderName, header};

const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

pub fn prepare_request(headers: &mut HeaderMap) {
    remove_hop_by_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> =
        listed.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok()).collect();
    let is_hop_by_hop = |name: &&HeaderName| HOP_BY_HOP.contains(&name.as_str()) || listed.contains(name);
    let found: Vec<_> = headers.keys().filter(is_hop_by_hop).cloned().collect();
    for name in found {
        headers.remove(name);
    }
    // Where both came, the chunks framed the body and the length means nothing.
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
}
