//! What gateways tell each other in the `via` header, which any other upstream passes over.
//!
//! An entry catches a gateway that is its own upstream, under whatever name and through however many hops. Its
//! comment takes a call's controls, and the time that it has waited, to a Paceline upstream.

use std::{
    sync::{Once, OnceLock},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Response, header::VIA};
use paceline_governor::{AutoCache, Controls, parse_deadline, parse_tenant};

use super::Origin;

const PROTOCOL: &str = "1.1 ";
const NAME: &str = "paceline-";

pub struct Via {
    /// This process's. `None` before the API itself, which forwards nothing.
    entry: Option<String>,
    is_upstream_paceline: OnceLock<bool>,
    warning: Once,
}

impl Via {
    pub fn new(upstream: &Origin) -> Self {
        let entry = format!("{PROTOCOL}{NAME}{:016x}", fastrand::u64(..));
        let entry = Some(entry).filter(|_| *upstream != Origin::anthropic());
        Self { entry, is_upstream_paceline: OnceLock::new(), warning: Once::new() }
    }

    /// Until a reply shows what the upstream is, only a command's own calls pass their options on.
    pub fn sign(&self, headers: &mut HeaderMap, controls: &Controls, waited: Duration, is_commands: bool) {
        let Some(mut entry) = self.entry.clone() else { return };
        if *self.is_upstream_paceline.get().unwrap_or(&is_commands) {
            let Controls { options, auto_cache, .. } = controls;
            let seconds = |time: Duration| format!("{:.3}", time.as_secs_f64());
            let waited = Some(controls.waited + waited).filter(|waited| waited.as_secs() > 0);
            let mut comment = form_urlencoded::Serializer::new(String::new());
            comment.extend_pairs(options.priority.map(|priority| ("priority", priority.name())));
            comment.extend_pairs(options.tenant.as_ref().map(|tenant| ("tenant", tenant)));
            comment.extend_pairs(options.deadline.map(|deadline| ("deadline", seconds(deadline))));
            comment.extend_pairs(waited.map(|waited| ("waited", seconds(waited))));
            if *auto_cache == Some(AutoCache::Off) {
                comment.append_pair("auto-cache", "off");
            }
            entry.extend(Some(comment.finish()).filter(|it| !it.is_empty()).map(|it| format!(" ({it})")));
        }
        headers.append(VIA, entry.try_into().expect("it is plain text"));
    }

    /// For a reply to a Messages call.
    pub fn on_reply<B>(&self, reply: &Response<B>) {
        let is_pacelines = reply.headers().contains_key("paceline-attempts");
        // An error may come from a proxy in between.
        if is_pacelines || reply.status().is_success() {
            self.is_upstream_paceline.get_or_init(|| is_pacelines);
        }
    }

    /// Whether the request has been here before. A hop may have joined the entries into one line.
    pub fn has_signed(&self, headers: &HeaderMap) -> bool {
        let Some(entry) = &self.entry else { return false };
        let has_signed = lines(headers).any(|line| line.contains(&entry[PROTOCOL.len()..]));
        if has_signed {
            self.warning.call_once(|| {
                tracing::warn!("the upstream leads back to this gateway; give --upstream the API's address");
            });
        }
        has_signed
    }
}

/// Takes on what an earlier gateway has passed on, and removes that from the header.
pub fn take_controls(headers: &mut HeaderMap, controls: &mut Controls) {
    let mut comments = Vec::new();
    let entries = lines(headers).flat_map(|line| line.split(',')).map(|entry| match entry.split_once(" (") {
        Some((name, comment)) if name.contains(NAME) => {
            comments.push(comment.trim_end().trim_end_matches(')').to_owned());
            name
        }
        _ => entry,
    });
    let plain = entries.collect::<Vec<_>>().join(",");
    let Some((comment, plain)) = comments.last().zip(HeaderValue::try_from(plain).ok()) else { return };
    headers.insert(VIA, plain);
    for (name, value) in form_urlencoded::parse(comment.as_bytes()) {
        match &*name {
            "priority" => controls.options.priority = value.parse().ok(),
            "tenant" => controls.options.tenant = parse_tenant(&value).ok(),
            "deadline" => controls.options.deadline = parse_deadline(&value).ok(),
            "waited" => controls.waited = parse_deadline(&value).unwrap_or_default(),
            "auto-cache" => controls.auto_cache = Some(AutoCache::Off),
            _ => {}
        }
    }
}

fn lines(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers.get_all(VIA).iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_itself_is_sent_no_entry() {
        let mut headers = HeaderMap::new();
        Via::new(&Origin::anthropic()).sign(&mut headers, &Controls::default(), Duration::ZERO, true);
        assert!(headers.is_empty());
    }

    #[test]
    fn the_next_gateway_hears_the_deadline_the_whole_wait_and_a_refusal_to_cache() {
        let mut sent = Controls {
            auto_cache: Some(AutoCache::Off),
            waited: Duration::from_secs(3),
            ..Controls::default()
        };
        sent.options.deadline = Some(Duration::from_millis(20_500));
        let mut headers = HeaderMap::new();
        Via::new(&Origin::at(([127, 0, 0, 1], 1).into())).sign(
            &mut headers,
            &sent,
            Duration::from_secs(4),
            true,
        );
        let mut heard = Controls::default();
        take_controls(&mut headers, &mut heard);
        assert_eq!(
            (heard.options.deadline, heard.waited.as_secs(), heard.auto_cache),
            (sent.options.deadline, 7, sent.auto_cache)
        );
    }
}
