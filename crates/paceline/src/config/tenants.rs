//! The `[tenants]` tables, and the key that the gateway may hold for them.

use std::{
    collections::{BTreeMap, HashMap},
    num::{NonZeroU32, NonZeroU64},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use http::HeaderValue;
use paceline_claude::Hasher;
use paceline_core::{Digest, Priority, Tenant, TenantLimits};
use serde::Deserialize;

use crate::{files::lines::read_text, proxy::TokenDigest};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct TenantSettings {
    /// Names of environment variables, so that the file holds no key.
    #[serde(default)]
    key_env: Vec<String>,
    #[serde(default)]
    workspaces: Vec<String>,
    token_sha256: Option<Digests>,
    weight: Option<f64>,
    highest_priority: Option<Priority>,
    auto_cache: Option<bool>,
    requests_per_minute: Option<NonZeroU64>,
    input_tokens_per_minute: Option<NonZeroU64>,
    output_tokens_per_minute: Option<NonZeroU64>,
    max_in_flight: Option<NonZeroU32>,
    daily_budget_usd: Option<f64>,
    monthly_budget_usd: Option<f64>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "token_sha256 must be a list of digests, each in quotes")]
enum Digests {
    One(String),
    Several(Vec<String>),
}

impl TenantSettings {
    fn tenant(&self, name: &str) -> Result<Tenant> {
        let weight = self.weight.unwrap_or(1.0);
        ensure!(
            (0.001..=1000.0).contains(&weight),
            "bad setting: the weight of tenant {name:?} must be from 0.001 to 1000"
        );
        for (setting, usd) in
            [("daily_budget_usd", self.daily_budget_usd), ("monthly_budget_usd", self.monthly_budget_usd)]
        {
            ensure!(
                usd.is_none_or(|usd| usd.is_finite() && usd >= 0.0),
                "bad setting: {setting} of tenant {name:?} must be 0 or more"
            );
        }
        ensure!(
            self.token_sha256.is_some() || self.key_env.len() + self.workspaces.len() > 0,
            "bad setting: tenant {name:?} needs key_env or workspaces, or token_sha256"
        );
        Ok(Tenant {
            name: name.into(),
            weight,
            highest_priority: self.highest_priority.unwrap_or(Priority::Interactive),
            auto_cache: self.auto_cache,
            limits: TenantLimits {
                per_minute: [
                    self.requests_per_minute,
                    self.input_tokens_per_minute,
                    self.output_tokens_per_minute,
                ],
                max_in_flight: self.max_in_flight,
                daily_budget_usd: self.daily_budget_usd,
                monthly_budget_usd: self.monthly_budget_usd,
            },
        })
    }

    fn token_digests(&self) -> &[String] {
        match &self.token_sha256 {
            None => &[],
            Some(Digests::One(digest)) => std::slice::from_ref(digest),
            Some(Digests::Several(digests)) => digests,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct Tenants(BTreeMap<String, TenantSettings>);

impl Tenants {
    pub fn by_id(&self) -> Result<BTreeMap<Digest, Tenant>> {
        self.0.iter().map(|(name, settings)| Ok((id_of(name), settings.tenant(name)?))).collect()
    }

    /// The tenant of each key and workspace.
    pub fn members(&self, hasher: &Hasher) -> Result<BTreeMap<Digest, Digest>> {
        let mut members = BTreeMap::new();
        for (name, settings) in &self.0 {
            // The variable is not named, in case a key was written in its place.
            let unset = || {
                format!(
                    "bad setting: key_env of tenant {name:?} must name environment variables that are set"
                )
            };
            let keys: Result<Vec<_>> = settings
                .key_env
                .iter()
                .map(|variable| std::env::var(variable).ok().with_context(unset))
                .collect();
            for member in [keys?, settings.workspaces.clone()].concat() {
                let other = members.insert(hasher.digest(member.trim().as_bytes()), id_of(name));
                ensure!(
                    other.is_none(),
                    "bad setting: a key or workspace of tenant {name:?} is listed twice"
                );
            }
        }
        Ok(members)
    }

    /// The tenant of each token.
    pub fn tokens(&self) -> Result<HashMap<TokenDigest, Digest>> {
        let mut owners = HashMap::new();
        for (name, settings) in &self.0 {
            for (place, text) in (1..).zip(settings.token_digests()) {
                let mut digest = TokenDigest::default();
                // It is not quoted, in case the token itself was written in its place.
                ensure!(
                    hex::decode_to_slice(text.trim(), &mut digest).is_ok(),
                    "bad setting: entry {place} of token_sha256 of tenant {name:?} is not 64 hex digits; give the digest \
                     that `paceline token` prints, and not the token"
                );
                if let Some(other) = owners.insert(digest, name).filter(|&other| other != name) {
                    bail!(
                        "bad setting: tenants {other:?} and {name:?} list the same token in token_sha256; give each its own"
                    );
                }
            }
        }
        Ok(owners.into_iter().map(|(digest, name)| (digest, id_of(name))).collect())
    }
}

/// It has no secret, so that spending is found again whatever the state or the fleet. No key can equal it.
fn id_of(name: &str) -> Digest {
    Hasher::new([0; 32]).digest(format!("tenant\0{name}").as_bytes())
}

pub(super) fn read_key(variable: Option<&str>, file: Option<&Path>) -> Result<Option<HeaderValue>> {
    // Neither setting's value is quoted, in case the key itself was written there.
    let (setting, text) = match (variable, file) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => bail!("bad setting: give api_key_env or api_key_file, and not both"),
        (Some(variable), None) => {
            let text = std::env::var(variable).ok();
            (
                "api_key_env",
                text.context("bad setting: api_key_env must name an environment variable that is set")?,
            )
        }
        (None, Some(path)) => (
            "api_key_file",
            read_text(path).context(
                "bad setting: cannot read api_key_file, whose path starts from the folder of the settings",
            )?,
        ),
    };
    let key = text.trim();
    ensure!(
        !key.is_empty()
            && key.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"')
            && !key.contains("KEY="),
        "bad setting: what {setting} names must hold the API key, and nothing else"
    );
    let mut key = HeaderValue::try_from(key)?;
    key.set_sensitive(true);
    Ok(Some(key))
}
