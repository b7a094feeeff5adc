//! The price table: the figures in `prices.toml`, corrected by configuration.

use std::collections::BTreeMap;

use paceline_core::Price;
use serde::Deserialize;

use crate::models::plain_name;

const PER_MILLION: f64 = 1e-6;

/// A price or a factor.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
struct Figure(f64);

impl TryFrom<f64> for Figure {
    type Error = &'static str;

    fn try_from(figure: f64) -> Result<Self, Self::Error> {
        (0.0..=1e6).contains(&figure).then_some(Self(figure)).ok_or("the allowed values are 0 to 1000000")
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "f64")]
struct Discount(f64);

impl TryFrom<f64> for Discount {
    type Error = &'static str;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        (0.0..1.0)
            .contains(&share)
            .then_some(Self(share))
            .ok_or("write a share below 1, such as 0.2 for 20% off")
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelPrices {
    input: Option<Figure>,
    output: Option<Figure>,
    cache_write: Option<Figure>,
    cache_write_hour: Option<Figure>,
    cache_read: Option<Figure>,
    /// The factor for fast mode.
    fast: Option<Figure>,
    /// The factor for a prompt of more than `long_prompt_tokens`.
    long_prompt: Option<Figure>,
    long_prompt_tokens: Option<u64>,
}

impl ModelPrices {
    fn or(self, other: Self) -> Self {
        Self {
            input: self.input.or(other.input),
            output: self.output.or(other.output),
            cache_write: self.cache_write.or(other.cache_write),
            cache_write_hour: self.cache_write_hour.or(other.cache_write_hour),
            cache_read: self.cache_read.or(other.cache_read),
            fast: self.fast.or(other.fast),
            long_prompt: self.long_prompt.or(other.long_prompt),
            long_prompt_tokens: self.long_prompt_tokens.or(other.long_prompt_tokens),
        }
    }
}

/// A price table. One from settings holds only corrections.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    /// The month in which the list prices were published.
    pub date: Option<String>,
    discount: Discount,
    batches: Option<Figure>,
    us_only: Option<Figure>,
    /// For one search.
    web_search: Option<Figure>,
    models: BTreeMap<String, ModelPrices>,
}

/// What a call's prices depend on besides its model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Service {
    pub is_fast: bool,
    pub is_batch: bool,
    pub is_us_only: bool,
    pub prompt_tokens: u64,
}

impl Prices {
    /// The list prices, with these corrections.
    pub(crate) fn listed_with(corrections: &Self) -> Self {
        let listed: Self =
            toml::from_str(include_str!("../prices.toml")).expect("the embedded price table is valid");
        let mut models = listed.models;
        for (name, correction) in &corrections.models {
            let prices = models.entry(plain_name(name)).or_default();
            *prices = correction.or(*prices);
        }
        Self {
            date: corrections.date.clone().or(listed.date),
            discount: corrections.discount,
            batches: corrections.batches.or(listed.batches),
            us_only: corrections.us_only.or(listed.us_only),
            web_search: corrections.web_search.or(listed.web_search),
            models,
        }
    }

    /// `None` if the model, or its fast mode, has no price.
    pub fn of(&self, model: &str, service: Service) -> Option<Price> {
        let stated = self.models.get(model).or_else(|| self.models.get(&plain_name(model)))?;
        let usual = Price::PROPORTIONS.times(stated.input?.0);
        let or_usual = |stated: Option<Figure>, usual| stated.map_or(usual, |figure| figure.0);
        let price = Price {
            input: usual.input,
            cache_write: or_usual(stated.cache_write, usual.cache_write),
            cache_write_hour: or_usual(stated.cache_write_hour, usual.cache_write_hour),
            cache_read: or_usual(stated.cache_read, usual.cache_read),
            output: stated.output?.0,
        };
        let is_long = stated.long_prompt_tokens.is_some_and(|tokens| service.prompt_tokens > tokens);
        let factors = [
            (service.is_fast, stated.fast),
            (service.is_batch, self.batches),
            (service.is_us_only, self.us_only),
            (is_long, stated.long_prompt),
        ];
        let applying = factors.into_iter().filter(|&(applies, _)| applies);
        let factor: Option<f64> = applying.map(|(_, factor)| Some(factor?.0)).product();
        Some(price.times(factor? * (1.0 - self.discount.0) * PER_MILLION))
    }

    /// The price of a model that has none, where a budget must not be passed.
    pub fn highest(&self, service: Service) -> Price {
        let services = [service, Service { is_fast: false, ..service }];
        let all = self.models.keys().flat_map(|model| services.map(|service| self.of(model, service)));
        all.flatten().fold(Price::PROPORTIONS.times(0.0), |highest, price| Price {
            input: highest.input.max(price.input),
            cache_write: highest.cache_write.max(price.cache_write),
            cache_write_hour: highest.cache_write_hour.max(price.cache_write_hour),
            cache_read: highest.cache_read.max(price.cache_read),
            output: highest.output.max(price.output),
        })
    }

    /// What Message Batches multiplies each price by.
    pub fn batches_factor(&self) -> f64 {
        self.batches.map_or(1.0, |factor| factor.0)
    }

    pub(crate) fn of_web_searches(&self, searches: u64) -> f64 {
        searches as f64 * self.web_search.map_or(0.0, |price| price.0) * (1.0 - self.discount.0)
    }
}
