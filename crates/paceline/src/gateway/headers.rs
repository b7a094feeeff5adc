//! The headers that stop at the gateway, and those it adds.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use paceline_core::Cause;
use paceline_governor::Options;

use super::OwnError;
use crate::config::Seconds;

const LONGEST_TENANT: usize = 128;

pub fn parse_deadline(text: &str) -> Result<Duration, &'static str> {
    Seconds::try_from(text.trim().parse().unwrap_or(f64::NAN)).map(|seconds| seconds.0)
}

pub fn parse_tenant(text: &str) -> Result<String, &'static str> {
    let is_name = (1..=LONGEST_TENANT).contains(&text.trim().len()) && !text.contains(char::is_control);
    is_name
        .then(|| text.trim().to_owned())
        .ok_or("the allowed values are names of 1 to 128 bytes of printable text")
}

/// Removes the `paceline-*` headers, and gives what they ask for.
pub fn take_options(headers: &mut HeaderMap, defaults: &Options) -> Result<Options, OwnError> {
    let mut options = defaults.clone();
    let ours: Vec<_> =
        headers.keys().filter(|name| name.as_str().starts_with("paceline-")).cloned().collect();
    for name in ours {
        let mut values = headers.get_all(&name).iter();
        let (first, is_repeated) = (values.next(), values.next().is_some());
        let text = first.and_then(|value| str::from_utf8(value.as_bytes()).ok()).unwrap_or_default();
        let parsed = match name.as_str() {
            _ if is_repeated => Err("it may be given only once"),
            "paceline-priority" => text.parse().map(|priority| options.priority = Some(priority)),
            "paceline-tenant" => parse_tenant(text).map(|tenant| options.tenant = Some(tenant)),
            "paceline-deadline" => parse_deadline(text).map(|deadline| options.deadline = Some(deadline)),
            _ => Err("the allowed headers are paceline-priority, paceline-tenant and paceline-deadline"),
        };
        headers.remove(&name);
        parsed.map_err(|allowed| OwnError::BadHeader { name, allowed })?;
    }
    Ok(options)
}

pub fn prepare_request(headers: &mut HeaderMap) {
    remove_hop_by_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> =
        listed.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok()).collect();
    let standard = [
        header::CONNECTION,
        header::PROXY_AUTHENTICATE,
        header::PROXY_AUTHORIZATION,
        header::TE,
        header::UPGRADE,
        HeaderName::from_static("keep-alive"),
        HeaderName::from_static("proxy-connection"),
    ];
    for name in listed.into_iter().chain(standard) {
        headers.remove(name);
    }
    // Where both came, the chunks framed the body and the length means nothing.
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
}

pub fn report(
    headers: &mut HeaderMap,
    waited: Duration,
    attempts: u32,
    headroom: Option<f64>,
    cause: Option<Cause>,
) {
    headers.insert("paceline-queue-ms", (waited.as_millis() as u64).into());
    headers.insert("paceline-attempts", attempts.into());
    if let Some(Ok(headroom)) = headroom.map(|headroom| HeaderValue::try_from(format!("{headroom:.3}"))) {
        headers.insert("paceline-headroom", headroom);
    }
    if let Some(cause) = cause {
        headers.insert("paceline-cause", HeaderValue::from_static(cause.name()));
    }
}
