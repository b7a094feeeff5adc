//! The model table: the facts in `models.toml`, extended by configuration.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use paceline_core::{Model, Price};
use serde::Deserialize;

use crate::{Prices, Service};

/// A model's name ends up in logs and metric labels, and any caller can choose it.
const LONGEST_NAME: usize = 80;

/// What is stated about one model. A field left out keeps its built-in value.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelFacts {
    /// Models that name the same pool share their rate limits.
    pub pool: Option<String>,
    /// 1 up to Claude 4.6, 2 from Opus 4.7 on.
    pub tokenizer: Option<u8>,
    /// The shortest prefix that is cached, in tokens.
    pub cache_minimum: Option<u32>,
    /// Whether cache reads count against the input limit.
    pub cache_reads_count: Option<bool>,
    /// Tokens of the hidden system prompt that comes with tools.
    pub tool_preamble: Option<u32>,
    /// The same when `tool_choice` is `any` or `tool`.
    pub forced_tool_preamble: Option<u32>,
    /// The longest edge, in pixels, to which an image is scaled down.
    pub image_edge: Option<u32>,
    /// The most tokens that one image costs.
    pub image_tokens: Option<u32>,
    /// Whether thinking from earlier turns stays in the prompt.
    pub keeps_thinking: Option<bool>,
    /// Whether a call that asks for fast mode gets it. If not, it runs in the standard pool.
    pub fast_mode: Option<bool>,
}

/// All the facts about one model.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) struct Profile {
    pub tokenizer: u8,
    pub cache_minimum: u32,
    pub cache_reads_count: bool,
    pub tool_preamble: u32,
    pub forced_tool_preamble: u32,
    pub image_edge: u32,
    pub image_tokens: u32,
    pub keeps_thinking: bool,
    pub fast_mode: bool,
}

impl Profile {
    fn with(self, facts: &ModelFacts) -> Self {
        Self {
            tokenizer: facts.tokenizer.unwrap_or(self.tokenizer),
            cache_minimum: facts.cache_minimum.unwrap_or(self.cache_minimum),
            cache_reads_count: facts.cache_reads_count.unwrap_or(self.cache_reads_count),
            tool_preamble: facts.tool_preamble.unwrap_or(self.tool_preamble),
            forced_tool_preamble: facts.forced_tool_preamble.unwrap_or(self.forced_tool_preamble),
            image_edge: facts.image_edge.unwrap_or(self.image_edge),
            image_tokens: facts.image_tokens.unwrap_or(self.image_tokens),
            keeps_thinking: facts.keeps_thinking.unwrap_or(self.keeps_thinking),
            fast_mode: facts.fast_mode.unwrap_or(self.fast_mode),
        }
    }
}

/// A usage tier whose limits are published, lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Start,
    Build,
    Scale,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Start, Self::Build, Self::Scale];

    pub fn name(self) -> &'static str {
        ["start", "build", "scale"][self as usize]
    }
}

impl FromStr for Tier {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|tier| name.trim().eq_ignore_ascii_case(tier.name()));
        known.ok_or("the allowed values are start, build and scale")
    }
}

#[derive(Clone, Debug, Deserialize)]
struct Published {
    pools: Vec<String>,
    start: [u64; 3],
    build: [u64; 3],
    scale: [u64; 3],
}

#[derive(Clone, Debug)]
pub struct Models {
    /// Each model's pool and profile, by plain name.
    known: BTreeMap<String, (Arc<str>, Profile)>,
    newest: Profile,
    tiers: Vec<Published>,
    pub prices: Prices,
}

impl Models {
    pub fn new(overrides: BTreeMap<String, ModelFacts>) -> Self {
        #[derive(Deserialize)]
        struct Table {
            newest: Profile,
            models: BTreeMap<String, ModelFacts>,
            tiers: Vec<Published>,
        }
        let Table { newest, models, tiers } =
            toml::from_str(include_str!("../models.toml")).expect("the embedded model table is valid");
        let mut known = BTreeMap::new();
        for (name, facts) in models.into_iter().chain(overrides) {
            let name = plain_name(&name);
            let (pool, profile) = known.entry(name.clone()).or_insert((Arc::from(name), newest));
            *profile = profile.with(&facts);
            if let Some(name) = facts.pool {
                *pool = name.into();
            }
        }
        Self { known, newest, tiers, prices: Prices::listed_with(&Prices::default()) }
    }

    #[must_use]
    pub fn with_prices(self, corrections: &Prices) -> Self {
        Self { prices: Prices::listed_with(corrections), ..self }
    }

    /// What tokens cost at this model, if it has a price.
    pub fn price(&self, model: &Model, prompt_tokens: u64) -> Option<Price> {
        self.prices.of(&model.name, Service { is_fast: model.fast, prompt_tokens, ..Service::default() })
    }

    /// The pool and cache facts of the model that a request calls `name`.
    pub fn model(&self, name: &str, fast: bool) -> Model {
        self.look_up(&plain_name(name), fast).0
    }

    /// Whether it is the name of a model or a pool in the table.
    pub fn knows(&self, name: &str) -> bool {
        let name = plain_name(name);
        self.known.iter().any(|(model, (pool, _))| *model == name || **pool == name)
    }

    /// Requests, input tokens and output tokens per minute, if the vendor publishes them for this pool.
    pub fn published_limits(&self, pool: &str, tier: Tier) -> Option<[u64; 3]> {
        let row = self.tiers.iter().find(|row| row.pools.iter().any(|name| name == pool))?;
        Some([row.start, row.build, row.scale][tier as usize])
    }

    pub(crate) fn look_up(&self, plain_name: &str, fast: bool) -> (Model, Profile) {
        let (pool, profile) =
            self.known.get(plain_name).cloned().unwrap_or_else(|| (plain_name.into(), self.newest));
        let fast = fast && profile.fast_mode;
        let pool = if fast { format!("{pool}/fast").into() } else { pool };
        let Profile { cache_minimum, cache_reads_count, .. } = profile;
        (Model { name: plain_name.into(), pool, fast, cache_minimum, cache_reads_count }, profile)
    }
}

impl Default for Models {
    fn default() -> Self {
        Self::new(BTreeMap::new())
    }
}

/// The name without what only selects a snapshot, a context size or a provider.
pub(crate) fn plain_name(name: &str) -> String {
    let printable: String = name.chars().filter(|letter| !letter.is_control()).take(LONGEST_NAME).collect();
    let mut name = printable.split(['[', '@']).next().unwrap_or_default().trim();
    for provider in ["anthropic/", "anthropic."] {
        name = name.split_once(provider).map_or(name, |(_, model)| model);
    }
    while let Some((stem, suffix)) = name.rsplit_once('-') {
        let is_date = suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_digit());
        if !is_date && !matches!(suffix, "latest" | "0" | "v1:0" | "v2:0") {
            break;
        }
        name = stem;
    }
    if name.is_empty() { "unnamed" } else { name }.to_owned()
}
