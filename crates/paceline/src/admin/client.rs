//! `--admin URL`: a command asks a gateway on another host, in place of reading this machine's state.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use clap::Args;
use http::{HeaderValue, Request, StatusCode, header::AUTHORIZATION};
use paceline_journal::text::printable;
use serde::{Serialize, de::DeserializeOwned};

use crate::proxy::{Origin, Upstream};

/// A diagnosis reads every attempt of its period.
const ANSWER_WITHIN: Duration = Duration::from_secs(120);
const LONGEST_QUOTE: usize = 300;

#[derive(Args)]
pub struct AdminFlags {
    /// Ask the gateway with this admin port, such as https://gateway:8430, in place of this machine's
    #[arg(long, global = true, value_name = "URL")]
    admin: Vec<String>,
    /// That gateway's admin token
    #[arg(long, global = true, env = "PACELINE_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
}

impl AdminFlags {
    pub fn all(&self) -> Result<Vec<AdminClient>> {
        let bearer =
            self.admin_token.as_ref().map(|token| HeaderValue::try_from(format!("Bearer {}", token.trim())));
        let bearer = bearer.transpose().context("the admin token must be one line of text")?;
        let client = |url: &String| {
            let url = if url.contains("://") { url.clone() } else { format!("http://{url}") };
            let origin = Origin::parse(&url, "--admin")?;
            Ok(AdminClient { upstream: Upstream::new(origin.clone())?, origin, bearer: bearer.clone() })
        };
        self.admin.iter().map(client).collect()
    }

    pub fn one(&self) -> Result<Option<AdminClient>> {
        if self.admin.len() > 1 {
            bail!("give --admin once; only `paceline usage` adds up several gateways");
        }
        Ok(self.all()?.pop())
    }
}

pub struct AdminClient {
    origin: Origin,
    upstream: Upstream,
    bearer: Option<HeaderValue>,
}

impl AdminClient {
    pub async fn ask<T: DeserializeOwned>(&self, path: &str, question: &impl Serialize) -> Result<T> {
        let origin = &self.origin;
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("q", &serde_json::to_string(question)?)
            .finish();
        let mut request = Request::get(format!("/api/{path}?{query}")).body(Bytes::new())?;
        request.headers_mut().extend(self.bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
        let answer = tokio::time::timeout(ANSWER_WITHIN, self.upstream.fetch(request))
            .await
            .map_err(Into::into)
            .flatten();
        let reply = answer.map_err(|error| {
            let cause = format!("{error:#}");
            let advice = match cause.contains("invalid peer certificate") {
                true if cause.contains("not valid for name") => "has a certificate for another name; use that name in the address",
                true => "has a certificate that is not trusted. Set SSL_CERT_FILE to its issuer's. A self-signed one must say CA:FALSE",
                false => "does not answer; check the address, and http or https",
            };
            error.context(format!("the gateway at {origin} {advice}"))
        })?;
        let words = String::from_utf8_lossy(&reply.body()[..reply.body().len().min(LONGEST_QUOTE)]);
        let not_admin = || {
            format!("{origin} is not the admin port of a Paceline of this version; its usual port is 8430")
        };
        match reply.status() {
            StatusCode::OK => serde_json::from_slice(reply.body()).with_context(not_admin),
            _ if !reply.headers().contains_key("referrer-policy") => bail!(not_admin()),
            StatusCode::UNAUTHORIZED if self.bearer.is_some() => {
                bail!("the gateway at {origin} does not take this admin token")
            }
            StatusCode::UNAUTHORIZED => {
                bail!("the gateway at {origin} asks for its admin token; set PACELINE_ADMIN_TOKEN")
            }
            _ => bail!("the gateway at {origin} says: {}", printable(words.trim())),
        }
    }
}
