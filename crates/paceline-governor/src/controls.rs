//! The `paceline-*` headers: what a caller may ask for, and what it is told.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use paceline_core::{Cause, Digest, Priority};

use crate::{AutoCache, OwnError};

pub(crate) const LONGEST_DEADLINE: Duration = Duration::from_secs(86_400);
const LONGEST_TENANT: usize = 128;

/// What may be chosen for one call.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `Normal` by default.
    pub priority: Option<Priority>,
    /// Tenants divide their key's share of a contended budget.
    pub tenant: Option<String>,
    /// For queueing and retrying, in place of the governor's.
    pub deadline: Option<Duration>,
}

/// All that the `paceline-*` headers can ask for, and who has proved to be asking.
#[derive(Clone, Debug, Default)]
pub struct Controls {
    /// How the call is to queue.
    pub options: Options,
    /// In place of the governor's setting.
    pub auto_cache: Option<AutoCache>,
    /// The id of the policy's tenant that the caller is, whatever its key. No header sets it.
    pub account: Option<Digest>,
    /// How long it has waited at other gateways, which counts against its deadline and its caller's timeout.
    pub waited: Duration,
}

fn parse_switch(text: &str) -> Result<AutoCache, &'static str> {
    match &*text.trim().to_lowercase() {
        "on" | "true" | "yes" | "1" => Ok(AutoCache::On),
        "off" | "false" | "no" | "0" => Ok(AutoCache::Off),
        _ => Err("the allowed values are on and off"),
    }
}

/// Reads seconds, as the `paceline-deadline` header has them.
pub fn parse_deadline(text: &str) -> Result<Duration, &'static str> {
    let deadline = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    deadline
        .filter(|&deadline| deadline <= LONGEST_DEADLINE)
        .ok_or("the allowed values are 0 to 86400 seconds")
}

/// Reads a name, as the `paceline-tenant` header has it.
pub fn parse_tenant(text: &str) -> Result<String, &'static str> {
    let is_name = (1..=LONGEST_TENANT).contains(&text.trim().len()) && !text.contains(char::is_control);
    is_name
        .then(|| text.trim().to_owned())
        .ok_or("the allowed values are names of 1 to 128 bytes of printable text")
}

impl Controls {
    /// Removes the `paceline-*` headers, and takes on what they ask for.
    pub fn overridden_by(mut self, headers: &mut HeaderMap) -> Result<Self, OwnError> {
        let ours: Vec<_> =
            headers.keys().filter(|name| name.as_str().starts_with("paceline-")).cloned().collect();
        for name in ours {
            let mut values = headers.get_all(&name).iter();
            let first = values.next();
            let is_repeated = values.next().is_some();
            let text = first.and_then(|value| str::from_utf8(value.as_bytes()).ok()).unwrap_or_default();
            let parsed = match name.as_str() {
                _ if is_repeated => Err("it may be given only once"),
                "paceline-priority" => text.parse().map(|priority| self.options.priority = Some(priority)),
                "paceline-tenant" => parse_tenant(text).map(|tenant| self.options.tenant = Some(tenant)),
                "paceline-deadline" => {
                    parse_deadline(text).map(|deadline| self.options.deadline = Some(deadline))
                }
                "paceline-auto-cache" => parse_switch(text).map(|choice| self.auto_cache = Some(choice)),
                _ => Err(
                    "the allowed headers are paceline-priority, paceline-tenant, paceline-deadline and paceline-auto-cache",
                ),
            };
            headers.remove(&name);
            parsed.map_err(|allowed| {
                OwnError::invalid("invalid_header", &format!("the {name} header is invalid: {allowed}"))
            })?;
        }
        Ok(self)
    }
}

pub(crate) fn report(
    headers: &mut HeaderMap,
    waited: Duration,
    attempts: u32,
    headroom: Option<f64>,
    cause: Option<Cause>,
) {
    headers
        .insert(const { HeaderName::from_static("paceline-queue-ms") }, (waited.as_millis() as u64).into());
    headers.insert(const { HeaderName::from_static("paceline-attempts") }, attempts.into());
    if let Some(headroom) = headroom {
        // Formatting a float would cost as much as all the other headers.
        let thousandths = (headroom * 1_000.0).round() as u32;
        let text = format!("{}.{:03}", thousandths / 1_000, thousandths % 1_000);
        let value = text.try_into().expect("it is plain text");
        headers.insert(const { HeaderName::from_static("paceline-headroom") }, value);
    }
    if let Some(cause) = cause {
        headers.insert("paceline-cause", HeaderValue::from_static(cause.name()));
    }
}
