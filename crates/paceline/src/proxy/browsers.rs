//! Keeps other websites' pages from using the gateway through a visitor's browser. An upstream may add a key of
//! its own, or be reachable from nowhere else.

use std::net::IpAddr;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Response, Uri,
    header::{
        ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        ACCESS_CONTROL_REQUEST_HEADERS, ORIGIN,
    },
    request::Parts,
};

/// A page that has pointed its own name at this machine still has that name as its origin.
pub fn is_from_foreign_page(headers: &HeaderMap, allowed_origins: &[String]) -> bool {
    let Some(origin) = headers.get(ORIGIN) else {
        return headers.get("sec-fetch-site").is_some_and(|site| site == "cross-site");
    };
    let origin = origin.to_str().unwrap_or_default();
    let is_listed = |allowed: &String| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
    !allowed_origins.iter().any(is_listed) && !is_local(origin)
}

/// The origin of a page that may use the gateway.
pub fn allowed_page(headers: &HeaderMap, allowed_origins: &[String]) -> Option<HeaderValue> {
    headers.get(ORIGIN).filter(|_| !is_from_foreign_page(headers, allowed_origins)).cloned()
}

/// Without these a browser shows the page a failed connection, and no `retry-after`.
pub fn show_to(page: HeaderValue, reply: &mut HeaderMap) {
    reply.insert(ACCESS_CONTROL_ALLOW_ORIGIN, page);
    reply.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
}

/// `None` unless a browser is asking whether an allowed page may send a request.
pub fn answer_preflight(request: &Parts, allowed_origins: &[String]) -> Option<Response<Bytes>> {
    let page =
        allowed_page(&request.headers, allowed_origins).filter(|_| request.method == Method::OPTIONS)?;
    let asked = request.headers.get(ACCESS_CONTROL_REQUEST_HEADERS)?;
    let mut reply = Response::new(Bytes::new());
    reply.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    show_to(page, reply.headers_mut());
    Some(reply)
}

fn is_local(origin: &str) -> bool {
    // Desktop programs and browser extensions have schemes of their own.
    if origin.contains("://") && !origin.starts_with("http") {
        return true;
    }
    let Ok(origin) = origin.parse::<Uri>() else { return false };
    let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host.ends_with(".localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
