//! Who may read the admin port: this machine's own user, or whoever has the token. Never a page of
//! another website.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{request::Parts, uri::Authority};

/// The flags of the admin port.
#[derive(clap::Args, Default)]
pub struct Access {
    /// A secret that the admin port asks for, as a bearer token or a browser's password. Required
    /// unless --admin is a loopback address
    #[arg(long, env = "PACELINE_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
}

pub enum Denial {
    NoToken,
    ForeignHost,
    ForeignPage,
}

impl Access {
    /// Fails if the port would be open to other machines with no token.
    pub fn check(&self, address: SocketAddr) -> Result<Self> {
        // A token that was read from a file tends to end in a line break.
        let admin_token =
            self.admin_token.as_ref().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        ensure!(
            admin_token.is_some() || address.ip().to_canonical().is_loopback(),
            "other machines could reach the admin port at {address}; set PACELINE_ADMIN_TOKEN or \
             --admin-token to a long random secret, or give --admin a loopback address"
        );
        Ok(Self { admin_token })
    }

    pub(super) fn admit(&self, Parts { headers, uri, .. }: &Parts) -> Result<(), Denial> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header("host").or(uri.authority().map(Authority::as_str)).unwrap_or_default();
        let is_own =
            |origin: &str| origin.split_once("://").is_some_and(|(_, at)| at.eq_ignore_ascii_case(host));
        // Browsers send no Origin for a script or an image, but do say who asks. A link may be followed.
        let is_embedded = matches!(header("sec-fetch-site"), Some("cross-site" | "same-site"))
            && header("sec-fetch-dest") != Some("document");
        if is_embedded || !header("origin").is_none_or(is_own) {
            return Err(Denial::ForeignPage);
        }
        match &self.admin_token {
            // Hashes compare in constant time.
            Some(token) => header("authorization")
                .and_then(presented_token)
                .filter(|presented| blake3::hash(presented.as_bytes()) == blake3::hash(token.as_bytes()))
                .map(drop)
                .ok_or(Denial::NoToken),
            None if cannot_be_rebound(host) => Ok(()),
            None => Err(Denial::ForeignHost),
        }
    }
}

/// A website can point its own name at this machine, and then counts as the same origin.
fn cannot_be_rebound(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

fn presented_token(authorization: &str) -> Option<String> {
    let (scheme, value) = authorization.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().to_owned()),
        "basic" => {
            let login = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
            Some(login.split_once(':')?.1.to_owned())
        }
        _ => None,
    }
}
