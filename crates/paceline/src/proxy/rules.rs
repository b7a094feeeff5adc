//! The settings by which the proxy treats each request. A reload replaces them all at once.

use std::{collections::HashMap, sync::Arc, time::Duration};

use paceline_core::{Digest, Record};
use paceline_journal::diagnosis::masked;

use super::HeldKey;

#[derive(Default)]
pub struct Rules {
    pub allowed_origins: Vec<String>,
    pub held_key: Option<HeldKey>,
    pub is_observing: bool,
    pub keeps_bodies: bool,
    /// How long running calls have to finish when the gateway stops.
    pub grace: Duration,
    /// The settings that a reload has read, but that need a restart.
    pub awaiting_restart: Vec<&'static str>,
    /// Of every tenant that has been configured in this run, since a removed one's calls may still be running.
    pub tenant_names: HashMap<Digest, Arc<str>>,
}

impl Rules {
    /// Puts the configured tenant's name before the one that the caller gave. Anyone else who gives a configured
    /// name has their key's mask put before it.
    pub fn name_tenant(&self, Record { attempt, details, .. }: &mut Record) {
        let is_claim = |named: &str| {
            let first = named.split('/').next().unwrap_or_default().trim().to_lowercase();
            self.tenant_names.values().any(|name| **name == *named || name.to_lowercase() == first)
        };
        details.tenant = match (self.tenant_names.get(&attempt.account), details.tenant.take()) {
            (Some(configured), Some(named)) if *configured != named => {
                Some(format!("{configured}/{named}").into())
            }
            (Some(configured), _) => Some(configured.clone()),
            (None, Some(named)) if is_claim(&named) => {
                Some(format!("{}/{named}", masked("key", attempt.key)).into())
            }
            (None, named) => named,
        };
    }
}
