//! The settings by which a gateway joins a fleet. The URL and the secret are never shown or stored.

use std::{fmt, net::SocketAddr};

use anyhow::{Result, ensure};
use clap::Args;
use paceline_claude::Hasher;
use paceline_core::Digest;
use paceline_governor::Store;
use serde::{Deserialize, Serialize};

const LONGEST_NAME: usize = 128;

/// The flags, and the `[redis]` table of the file.
#[derive(Args, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [redis] table, with the URL as its url")]
pub struct RedisSettings {
    /// Share the quota with every gateway that uses this Redis or Valkey, such as redis://host:6379
    #[arg(long = "redis", env = "PACELINE_REDIS", value_name = "URL", hide_env_values = true)]
    url: Option<String>,
    /// Sets this fleet's keys in Redis apart [default: paceline]
    #[arg(long = "redis-prefix", env = "PACELINE_REDIS_PREFIX", value_name = "PREFIX")]
    prefix: Option<String>,
    /// This gateway's name in its fleet [default: the host's name and the port]
    #[arg(long, env = "PACELINE_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Not a flag, since other users can read those.
    #[arg(skip)]
    secret: Option<String>,
}

impl RedisSettings {
    /// With these flags and the environment taking precedence over the file.
    pub fn fleet(&self, file: &Self) -> Result<Option<Fleet>> {
        let pick = |flag: &Option<String>, setting: &Option<String>| {
            // A value that was read from a file tends to end in a line break.
            flag.as_ref()
                .or(setting.as_ref())
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let Some(url) = pick(&self.url, &file.url) else { return Ok(None) };
        let prefix = pick(&self.prefix, &file.prefix).unwrap_or_else(|| "paceline".into());
        let secret = std::env::var_os("PACELINE_REDIS_SECRET").map(|secret| secret.to_string_lossy().into());
        let hasher = Hasher::for_fleet(&prefix, &pick(&secret, &file.secret).unwrap_or_default());
        let node_name = pick(&self.node_name, &file.node_name);
        ensure!(
            node_name.as_ref().is_none_or(|name| name.len() <= LONGEST_NAME),
            "the node's name is too long; give --node-name at most {LONGEST_NAME} bytes"
        );
        let store = Store::redis(&url, &prefix)?;
        let id = FleetId { server: store.to_string(), prefix, mark: hasher.digest(b"fleet") };
        Ok(Some(Fleet { id, store, hasher, node_name }))
    }

    /// The flags as variables, for a gateway that we start: its arguments would be public.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &String)> {
        let names = ["PACELINE_REDIS", "PACELINE_REDIS_PREFIX", "PACELINE_NODE_NAME"];
        let pairs = names.into_iter().zip([&self.url, &self.prefix, &self.node_name]);
        pairs.filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }
}

pub struct Fleet {
    pub id: FleetId,
    pub store: Store,
    pub hasher: Hasher,
    node_name: Option<String>,
}

impl Fleet {
    /// A gateway that `exec` starts has no address of its own.
    pub fn node_name(&self, address: Option<SocketAddr>) -> String {
        self.node_name.clone().unwrap_or_else(|| {
            let port = address.map_or("exec".into(), |address| address.port().to_string());
            format!("{}:{port}", rustix::system::uname().nodename().to_string_lossy())
        })
    }
}

/// Tells one fleet from another, and holds no password.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FleetId {
    server: String,
    prefix: String,
    /// Equal where the hashes are, so it stands for the secret.
    pub mark: Digest,
}

impl fmt::Display for FleetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (prefix {})", self.server, self.prefix)
    }
}
