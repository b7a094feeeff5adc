//! The optional TOML file. `docs/reference.md` describes each setting.

mod tenants;

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use paceline_claude::{Hasher, ModelFacts, Models, Prices};
use paceline_core::{Ceilings, Effort, Policy, Priority};
use paceline_journal::Retention;
use serde::Deserialize;
use tenants::Tenants;

use crate::{
    files::lines::read_text,
    fleet::RedisSettings,
    memory,
    proxy::{HeldKey, Rules, token_digest},
    redact::without_secrets,
};

/// The API works on a call for an hour at most.
const LONGEST_REPLY: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        let is_sane = (0.0..=86_400.0).contains(&seconds);
        is_sane
            .then(|| Self(Duration::from_secs_f64(seconds)))
            .ok_or("the allowed values are 0 to 86400 seconds")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
struct Days(Duration);

impl TryFrom<f64> for Days {
    type Error = &'static str;

    fn try_from(days: f64) -> Result<Self, Self::Error> {
        let is_sane = days > 0.0 && days <= 3_650.0;
        is_sane
            .then(|| Self(Duration::from_secs_f64(86_400.0 * days)))
            .ok_or("the allowed values are above 0 and up to 3650 days")
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JournalSettings {
    pub enabled: bool,
    pub keep_bodies: bool,
    max_days: Option<Days>,
    max_letter_days: Option<Days>,
    max_megabytes: Option<NonZeroU32>,
}

impl Default for JournalSettings {
    fn default() -> Self {
        Self { enabled: true, keep_bodies: false, max_days: None, max_letter_days: None, max_megabytes: None }
    }
}

impl JournalSettings {
    pub fn retention(&self) -> Retention {
        let default = Retention::default();
        Retention {
            age: self.max_days.map_or(default.age, |days| days.0),
            letter_age: self.max_letter_days.map_or(default.letter_age, |days| days.0),
            bytes: self.max_megabytes.map_or(default.bytes, |size| u64::from(size.get()) << 20),
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: String,
    pub admin: String,
    pub upstream: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    api_key_env: Option<String>,
    api_key_file: Option<PathBuf>,
    highest_priority: Priority,
    shutdown_seconds: Seconds,
    pub observe: bool,
    pub auto_cache: bool,
    allowed_origins: Vec<String>,
    pub journal: JournalSettings,
    pub redis: RedisSettings,
    deadline_seconds: Option<Seconds>,
    max_attempts: Option<NonZeroU32>,
    first_backoff_seconds: Option<Seconds>,
    longest_backoff_seconds: Option<Seconds>,
    max_in_flight: Option<NonZeroU32>,
    max_queued_calls: Option<NonZeroU32>,
    max_queued_megabytes: Option<NonZeroU32>,
    limits: Ceilings,
    pools: BTreeMap<String, Ceilings>,
    priorities: BTreeMap<Priority, ClassSettings>,
    tenants: Tenants,
    models: BTreeMap<String, ModelFacts>,
    prices: Prices,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ClassSettings {
    deadline_seconds: Option<Seconds>,
    max_attempts: Option<NonZeroU32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8429".into(),
            admin: "127.0.0.1:8430".into(),
            upstream: None,
            state_dir: None,
            tls_cert: None,
            tls_key: None,
            api_key_env: None,
            api_key_file: None,
            highest_priority: Priority::Interactive,
            shutdown_seconds: Seconds(LONGEST_REPLY),
            observe: false,
            auto_cache: false,
            allowed_origins: Vec::new(),
            journal: JournalSettings::default(),
            redis: RedisSettings::default(),
            deadline_seconds: None,
            max_attempts: None,
            first_backoff_seconds: None,
            longest_backoff_seconds: None,
            max_in_flight: None,
            max_queued_calls: None,
            max_queued_megabytes: None,
            limits: Ceilings::default(),
            pools: BTreeMap::new(),
            priorities: BTreeMap::new(),
            tenants: Tenants::default(),
            models: BTreeMap::new(),
            prices: Prices::default(),
        }
    }
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text =
            read_text(path).with_context(|| format!("cannot read the settings in {}", path.display()))?;
        let mut config: Self = toml::from_str(&text).map_err(|error| {
            anyhow!(
                "bad setting in {}: {}{}",
                path.display(),
                without_secrets(describe(&error, &text).trim_end()),
                if is_misplaced(&error, &text) {
                    "\nThis setting must come before the first [table]."
                } else {
                    ""
                }
            )
        })?;
        let files =
            [&mut config.state_dir, &mut config.api_key_file, &mut config.tls_cert, &mut config.tls_key];
        for file in files.into_iter().flatten() {
            *file = path.with_file_name("").join(&file);
        }
        Ok(config)
    }

    pub fn holds_key(&self) -> bool {
        self.api_key_env.is_some() || self.api_key_file.is_some()
    }

    pub fn models(&self) -> Models {
        Models::new(self.models.clone()).with_prices(&self.prices)
    }

    pub fn max_queued_bytes(&self) -> u64 {
        let default = || Policy::default().max_queued_bytes.min(memory::for_queue());
        self.max_queued_megabytes.map_or_else(default, |size| u64::from(size.get()) << 20)
    }

    /// The names under `[pools]` that the model table lacks, which may be mistyped.
    pub fn unknown_pools(&self) -> Vec<&str> {
        let models = self.models();
        let names = self.pools.keys().map(String::as_str);
        names.filter(|name| !models.knows(name.trim_end_matches("/fast"))).collect()
    }

    /// A policy with nothing but those.
    pub fn ceilings(&self, models: &Models) -> Result<Policy> {
        for ceilings in self.pools.values().chain([&self.limits]) {
            let share = ceilings.share.unwrap_or(1.0);
            ensure!(
                share > 0.0 && share <= 1.0,
                "bad setting: share is {share}, but must be above 0 and at most 1"
            );
        }
        let mut pool_ceilings = BTreeMap::new();
        for (name, &ceilings) in &self.pools {
            let (model, fast) =
                name.strip_suffix("/fast").map_or((name.as_str(), false), |model| (model, true));
            // By name, so that a table for a model with no fast mode does not cap its standard calls.
            let pool = format!("{}{}", models.model(model, false).pool, if fast { "/fast" } else { "" });
            ensure!(
                pool_ceilings.insert(pool.clone(), ceilings).is_none(),
                "bad setting: two [pools] tables name the pool {pool}; keep one"
            );
        }
        Ok(Policy { ceilings: self.limits, pool_ceilings, ..Policy::default() })
    }

    pub fn policy(&self, models: &Models, hasher: &Hasher) -> Result<Policy> {
        let default = Policy::default();
        let effort = Priority::ALL.map(|priority| {
            let class = self.priorities.get(&priority);
            let deadline = class.and_then(|class| class.deadline_seconds).or(self.deadline_seconds);
            let attempts = class.and_then(|class| class.max_attempts).or(self.max_attempts);
            Effort { deadline: deadline.map(|seconds| seconds.0), attempts: attempts.map(NonZeroU32::get) }
        });
        Ok(Policy {
            effort,
            observe: self.observe,
            auto_cache: self.auto_cache,
            first_backoff: self.first_backoff_seconds.map_or(default.first_backoff, |seconds| seconds.0),
            longest_backoff: self
                .longest_backoff_seconds
                .map_or(default.longest_backoff, |seconds| seconds.0),
            max_queued_calls: self
                .max_queued_calls
                .map_or(default.max_queued_calls, |calls| calls.get() as usize),
            max_queued_bytes: self.max_queued_bytes(),
            max_in_flight: self.max_in_flight.map(NonZeroU32::get),
            tenants: self.tenants.by_id()?,
            members: self.tenants.members(hasher)?,
            highest_priority: self.highest_priority,
            ..self.ceilings(models)?
        })
    }

    /// It reads the key, if the gateway is to hold one.
    pub fn rules(&self) -> Result<Rules> {
        let tenants = self.tenants.tokens()?;
        let key = tenants::read_key(self.api_key_env.as_deref(), self.api_key_file.as_deref())?;
        ensure!(
            key.is_some() || tenants.is_empty(),
            "bad setting: token_sha256 needs the key that the tokens stand for; set api_key_env or api_key_file"
        );
        ensure!(
            key.as_ref().is_none_or(|key| !tenants.contains_key(&token_digest(key.as_bytes()))),
            "bad setting: the API key is one of this gateway's own tokens; give the key that the upstream accepts"
        );
        Ok(Rules {
            awaiting_restart: Vec::new(),
            allowed_origins: self.allowed_origins.clone(),
            held_key: key.map(|key| HeldKey { key, tenants }),
            is_observing: self.observe,
            keeps_bodies: self.journal.keep_bodies,
            grace: self.shutdown_seconds.0,
            tenant_names: self.tenants.by_id()?.into_iter().map(|(id, tenant)| (id, tenant.name)).collect(),
        })
    }

    /// The settings in which it differs from those of a `running` gateway, and that only a restart applies.
    pub fn needing_restart(&self, running: &Self) -> Vec<&'static str> {
        let journal =
            |JournalSettings { enabled, max_days, max_letter_days, max_megabytes, .. }: &JournalSettings| {
                (*enabled, *max_days, *max_letter_days, *max_megabytes)
            };
        let changes = [
            ("listen", self.listen != running.listen),
            ("admin", self.admin != running.admin),
            ("upstream", self.upstream != running.upstream),
            ("state_dir", self.state_dir != running.state_dir),
            ("max_queued_megabytes", self.max_queued_bytes() > running.max_queued_bytes()),
            ("[redis]", self.redis != running.redis),
            ("[journal]", journal(&self.journal) != journal(&running.journal)),
        ];
        changes.into_iter().filter(|&(_, has_changed)| has_changed).map(|(name, _)| name).collect()
    }
}

/// Whether the line at fault would be right at the top of the file.
fn is_misplaced(error: &toml::de::Error, text: &str) -> bool {
    let line = error.span().and_then(|span| text.get(span.start..)?.lines().next());
    error.message().starts_with("unknown field")
        && line.is_some_and(|line| toml::from_str::<Config>(line).is_ok())
}

/// The parser's own account quotes the line and the value at fault, so it is cut short where those
/// may be a key, a token, Redis's password or the fleet's secret.
fn describe(error: &toml::de::Error, text: &str) -> String {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let lines: Vec<_> = text.lines().take(before.matches('\n').count() + 1).collect();
    let table = lines.iter().rfind(|line| line.trim_start().starts_with('['));
    let is_private = |line: &&str| {
        let line = line.to_lowercase().replace("tokens", "");
        ["redis", "secret", "password", "@", "key", "token"].iter().any(|word| line.contains(word))
    };
    if !lines.last().into_iter().chain(table).any(is_private) {
        return error.to_string();
    }
    let quotes_value =
        error.message().starts_with("invalid") || error.message().starts_with("unknown variant");
    let reason = match error.message().rsplit_once(", expected") {
        Some((_, expected)) if quotes_value => {
            let name = before.lines().last().and_then(|line| line.split_once('='));
            format!("{} should be{expected}", name.map_or("the value", |(name, _)| name.trim()))
        }
        _ => error.message().to_owned(),
    };
    format!("line {}: {reason}", lines.len())
}
