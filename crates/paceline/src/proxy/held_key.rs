//! A gateway that holds the real key. Its callers present tokens, and never see that key.

use std::{collections::HashMap, io, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
    request::Parts,
};
use http_body_util::{BodyExt, Either, Limited};
use memchr::memmem;
use paceline_claude::decode_request;
use paceline_core::Digest;
use paceline_governor::OwnError;
use ring::digest::{SHA256, digest};
use tokio::time::timeout;

use super::{Origin, Reply, errors, masking::Masked, own_body, paths};
use crate::redact::{could_be_secret, without_quotes};

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// An error that is longer or slower than this is not passed on, since it cannot be checked for the key.
const LARGEST_ERROR: usize = 1 << 20;
const ERROR_WITHIN: Duration = Duration::from_secs(20);
/// A shorter key is a stand-in, and may be an ordinary word of a reply.
const SHORTEST_MASKED: usize = 20;

/// A token starts as a key does, so that whatever hides keys hides it too.
pub const TOKEN_PREFIX: &str = "sk-paceline-";

pub type TokenDigest = [u8; 32];

pub fn token_digest(token: &[u8]) -> TokenDigest {
    digest(&SHA256, token).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Whether a token would go to the API itself. Any other upstream may be the team's gateway.
pub fn would_reach_api(headers: &HeaderMap, upstream: &Origin) -> bool {
    let mut secrets = [API_KEY, AUTHORIZATION].into_iter().filter_map(|name| headers.get(name));
    secrets.any(|secret| memmem::find(secret.as_bytes(), TOKEN_PREFIX.as_bytes()).is_some())
        && upstream.has_same_host(&Origin::anthropic())
}

/// Marks a request whose token has been accepted.
#[derive(Clone)]
pub(super) struct Admitted;

pub struct HeldKey {
    pub key: HeaderValue,
    /// The tenant of each token.
    pub tenants: HashMap<TokenDigest, Digest>,
}

impl HeldKey {
    /// Puts the key in place of the caller's token, and gives the id of the token's tenant.
    pub(super) fn admit(&self, head: &mut Parts) -> Result<Digest, OwnError> {
        let as_key = head.headers.remove(API_KEY);
        let authorization = head.headers.remove(AUTHORIZATION);
        let as_bearer = authorization.as_ref().and_then(|value| value.as_bytes().split_at_checked(7));
        let as_bearer =
            as_bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, token)| token);
        let mut tokens = as_key.iter().map(HeaderValue::as_bytes).chain(as_bearer);
        let tenant = tokens.find_map(|token| self.tenants.get(&token_digest(token.trim_ascii())));
        let tenant = *tenant.ok_or_else(errors::unknown_token)?;
        if !paths::is_open_to_tokens(&head.method, &head.uri) {
            return Err(errors::closed_path());
        }
        self.sign(&mut head.headers);
        head.extensions.insert(Admitted);
        // A compressed stream could not be checked for the key.
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(tenant)
    }

    pub(super) fn sign(&self, headers: &mut HeaderMap) {
        headers.insert(API_KEY, self.key.clone());
    }

    /// An upstream's error may quote the key that it was sent, even in the middle of a stream.
    pub(super) async fn hide_in(&self, reply: Reply) -> Reply {
        let (mut head, body) = reply.into_parts();
        let key = self.key.to_str().unwrap_or_default();
        let quotes_key = |value: &HeaderValue| {
            could_be_secret(key) && memmem::find(value.as_bytes(), key.as_bytes()).is_some()
        };
        let quoting = head.headers.iter().filter(|(_, value)| quotes_key(value));
        for name in quoting.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        if head.status.is_success() && !head.headers.contains_key("paceline-cause") {
            let body = match key.len() {
                ..SHORTEST_MASKED => body,
                _ => Either::Right(
                    Masked::new(body, Bytes::from_owner(self.key.clone()))
                        .map_err(io::Error::other)
                        .boxed_unsync(),
                ),
            };
            return Response::from_parts(head, body);
        }
        let collected = timeout(ERROR_WITHIN, Limited::new(body, LARGEST_ERROR).collect()).await;
        let received = collected.ok().and_then(Result::ok).map(|body| body.to_bytes());
        let checked = received.as_ref().and_then(|body| self.without_key(body, &head.headers));
        if checked.is_none() || checked != received {
            head.headers.remove(CONTENT_ENCODING);
            head.headers.remove(CONTENT_LENGTH);
        }
        let body = checked.unwrap_or_else(|| {
            // A stream that opens with an error has the status of a success.
            if head.status.is_success() {
                head.status = StatusCode::BAD_GATEWAY;
            }
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            errors::unreadable_error(head.status).reply().into_body()
        });
        Response::from_parts(head, own_body(body))
    }

    /// The same bytes, unless they quote the key. `None` if they cannot be decoded.
    fn without_key(&self, body: &Bytes, headers: &HeaderMap) -> Option<Bytes> {
        let decoded = decode_request(body, headers)?;
        let error = String::from_utf8_lossy(&decoded);
        let hiding = |secrets: &HeaderMap| without_quotes(&error, secrets, b"{}");
        let clean = hiding(&HeaderMap::from_iter([(API_KEY, self.key.clone())]));
        Some(if clean == hiding(&HeaderMap::new()) { body.clone() } else { clean.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_is_kept_from_the_api_and_only_from_that() {
        let team = Origin::parse("http://127.0.0.1:8429", "").unwrap();
        for (name, secret, is_token) in [
            (API_KEY, "sk-paceline-00", true),
            (AUTHORIZATION, "Bearer sk-paceline-00", true),
            (API_KEY, "sk-ant-00", false),
        ] {
            let headers = HeaderMap::from_iter([(name, HeaderValue::from_static(secret))]);
            assert_eq!(would_reach_api(&headers, &Origin::anthropic()), is_token);
            assert!(!would_reach_api(&headers, &team));
        }
    }
}
