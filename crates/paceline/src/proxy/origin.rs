//! The upstream's base URL: the only place that a request can be sent.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result};
use http::{
    Uri,
    uri::{Authority, Scheme},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    scheme: Scheme,
    authority: Authority,
    /// With no slash at its end.
    path: String,
}

impl Origin {
    pub fn anthropic() -> Self {
        Self {
            scheme: Scheme::HTTPS,
            authority: Authority::from_static("api.anthropic.com"),
            path: String::new(),
        }
    }

    /// A socket that speaks plain HTTP.
    pub fn at(address: SocketAddr) -> Self {
        Self::parse(&format!("http://{address}"), "").expect("an address makes a URL")
    }

    /// The error names `source` and not the URL, which may hold a password.
    pub fn parse(url: &str, source: &str) -> Result<Self> {
        let parse = |uri: Uri| {
            let scheme =
                uri.scheme().filter(|&scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme))?.clone();
            let host = uri.host().filter(|host| !host.is_empty())?;
            let port = uri.port_u16();
            let plain = port.map_or(host.to_owned(), |port| format!("{host}:{port}"));
            let is_plain = uri.authority()?.as_str() == plain && uri.query().is_none();
            let is_default_port = port == Some(if scheme == Scheme::HTTPS { 443 } else { 80 });
            let authority = if is_default_port { host } else { &plain }.to_ascii_lowercase().parse().ok()?;
            is_plain.then(|| Self { scheme, authority, path: uri.path().trim_end_matches('/').to_owned() })
        };
        url.trim().parse().ok().and_then(parse).with_context(|| {
            format!("{source} must be an http or https URL such as https://api.anthropic.com, with no password or query")
        })
    }

    /// A base URL may end in the start of the API's paths, since clients differ in what they add to it.
    fn base_path(&self) -> &str {
        ["/v1/messages", "/v1"]
            .into_iter()
            .find_map(|start| self.path.strip_suffix(start))
            .unwrap_or(&self.path)
    }

    /// The same for each way to write one upstream.
    pub fn name(&self) -> String {
        format!("{}://{}{}", self.scheme, self.authority, self.base_path())
    }

    pub fn is_loopback(&self) -> bool {
        self.ip().map_or(self.authority.host() == "localhost", |ip| ip.is_loopback())
    }

    fn ip(&self) -> Option<IpAddr> {
        self.authority.host().trim_matches(['[', ']']).parse().ok()
    }

    pub fn has_same_host(&self, other: &Self) -> bool {
        self.authority == other.authority
    }

    pub fn is_secure(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    /// Only the path and query of `target` count, whatever host it names.
    pub fn join(&self, target: &Uri) -> Result<Uri, http::Error> {
        let builder = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        if let Some(tail) = target.path_and_query().filter(|_| self.path.is_empty()) {
            return builder.path_and_query(tail.clone()).build();
        }
        let tail = target.path_and_query().map_or("/", |tail| tail.as_str());
        let base = if tail.starts_with("/v1/") { self.base_path() } else { &self.path };
        builder.path_and_query(format!("{base}{tail}")).build()
    }

    /// Whether it plainly names a socket on this machine.
    pub fn is_at(&self, address: SocketAddr) -> bool {
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
        let is_host = match self.ip() {
            Some(ip) => {
                ip == address.ip() || (is_local(ip) && address.ip().is_unspecified()) || ip.is_unspecified()
            }
            None => self.is_loopback() && is_local(address.ip()),
        };
        is_host
            && self.authority.port_u16().unwrap_or(if self.is_secure() { 443 } else { 80 }) == address.port()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_upstream_are_the_same() {
        for url in [
            "https://api.anthropic.com/",
            " HTTPS://API.Anthropic.com:443\n",
            "https://api.anthropic.com/v1/",
        ] {
            assert_eq!(Origin::parse(url, "").unwrap().name(), "https://api.anthropic.com");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        for url in [
            "example.test",
            "ftp://example.test",
            "https://me:hunter2@example.test",
            "http://a.test:99999",
            "http://a.test/?hunter2",
        ] {
            let error = Origin::parse(url, "--upstream").unwrap_err().to_string();
            assert!(error.starts_with("--upstream must be") && !error.contains("hunter2"), "{url}");
        }
    }

    #[test]
    fn a_request_cannot_choose_the_host() {
        let origin = Origin::parse("https://gateway.test/claude/", "").unwrap();
        for target in ["http://other.test/v1/models?limit=1", "/v1/models?limit=1"] {
            assert_eq!(
                origin.join(&target.parse().unwrap()).unwrap(),
                "https://gateway.test/claude/v1/models?limit=1"
            );
        }
        assert_eq!(origin.join(&"//other.test/".parse().unwrap()).unwrap().host(), Some("gateway.test"));
    }
}
