//! What a reply costs, by its `usage`.

use paceline_core::{Model, Tokens};

use super::progress::merge;
use crate::{Models, Service, json::Json};

/// A refusal before any output is free in these categories, or in none.
const FREE_REFUSALS: [&str; 3] = ["cyber", "cryptanalysis", "general_harms"];

/// In US dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bill {
    pub cost: f64,
    /// Against the same call with no cache. Writes make it negative.
    pub saved_by_cache: f64,
}

/// What a call's advisors or fallbacks used of another pool.
pub struct Share {
    pub model: Model,
    pub tokens: Tokens,
    /// The part of the call's bill.
    pub cost: Option<f64>,
}

#[derive(Clone, Default)]
struct Part {
    /// If it is not the call's own.
    model: Option<String>,
    is_advisor: bool,
    is_fallback: bool,
    tokens: Tokens,
    written_for_hour: u64,
}

impl Part {
    /// Gives whether `usage` states any tokens.
    fn update(&mut self, usage: &Json) -> bool {
        let for_hour = usage["cache_creation"]["ephemeral_1h_input_tokens"].count();
        self.written_for_hour = for_hour.unwrap_or(self.written_for_hour);
        merge(&mut self.tokens, usage, |_, stated| stated)
    }
}

/// All that a reply has stated so far that bears on its cost. Each figure replaces the last.
#[derive(Clone, Default)]
pub(super) struct Charges {
    totals: Option<Part>,
    /// They replace the totals, which leave some out.
    iterations: Vec<Part>,
    answering_model: Option<String>,
    /// As the reply states it.
    is_fast: Option<bool>,
    is_refused_for_free: bool,
    service: Service,
    web_searches: u64,
}

impl Charges {
    pub fn on_message(&mut self, message: &Json) {
        self.answering_model = message["model"].as_str().map(str::to_owned);
        self.on_stop(&message["stop_details"]);
    }

    pub fn on_stop(&mut self, details: &Json) {
        let is_free = details["category"].as_str().is_none_or(|category| FREE_REFUSALS.contains(&category));
        self.is_refused_for_free = details.kind() == "refusal" && is_free;
    }

    pub fn ran_fast(&self) -> Option<bool> {
        self.is_fast.filter(|_| !self.iterations.iter().any(|part| part.is_fallback))
    }

    pub fn on_usage(&mut self, usage: &Json) {
        let mut totals = self.totals.clone().unwrap_or_default();
        if !totals.update(usage) {
            return;
        }
        self.totals = Some(totals);
        self.is_fast = usage["speed"].as_str().map(|speed| speed == "fast").or(self.is_fast);
        self.service.is_batch |= usage["service_tier"].text() == "batch";
        self.service.is_us_only |= usage["inference_geo"].text() == "us";
        self.web_searches =
            usage["server_tool_use"]["web_search_requests"].count().unwrap_or(self.web_searches);
        let part = |iteration: &Json| {
            let model = iteration["model"].as_str().map(str::to_owned);
            let is_advisor = iteration.kind() == "advisor_message";
            let is_fallback = iteration.kind() == "fallback_message";
            let mut part = Part { model, is_advisor, is_fallback, ..Part::default() };
            part.update(iteration).then_some(part)
        };
        self.iterations = usage["iterations"].items().iter().filter_map(part).collect();
    }

    /// `None` if there is no usage yet, or a model has no price. A stream states its output only at its end, so
    /// `least_output` is what one that is not whole has shown.
    pub fn bill(&self, asked: Option<&Model>, models: &Models, least_output: u64) -> Option<Bill> {
        let mut totals = self.totals.clone()?;
        totals.tokens.output = totals.tokens.output.max(least_output);
        if self.is_refused_for_free && totals.tokens.output == 0 && self.iterations.len() <= 1 {
            return Some(Bill::default());
        }
        let parts = if self.iterations.is_empty() { std::slice::from_ref(&totals) } else { &self.iterations };
        let bill = self.of_parts(parts, asked, models)?;
        Some(Bill { cost: bill.cost + models.prices.of_web_searches(self.web_searches), ..bill })
    }

    /// A model that an advisor or a fallback used in this pool, and the cost of all that ran there.
    pub fn in_pool(&self, pool: &str, asked: &Model, models: &Models) -> Option<(Model, Option<f64>)> {
        let model_of =
            |part: &Part| Some(models.model(part.model.as_deref()?, asked.fast && !part.is_advisor));
        let parts =
            self.iterations.iter().filter(|part| model_of(part).is_some_and(|model| *model.pool == *pool));
        let model = model_of(parts.clone().next()?)?;
        Some((model, self.of_parts(parts, Some(asked), models).map(|bill| bill.cost)))
    }

    fn of_parts<'a>(
        &self,
        parts: impl IntoIterator<Item = &'a Part>,
        asked: Option<&Model>,
        models: &Models,
    ) -> Option<Bill> {
        let is_fast = self.is_fast.unwrap_or(asked.is_some_and(|model| model.fast));
        let mut bill = Bill::default();
        for part in parts {
            let is_fast = is_fast && !part.is_advisor;
            let service = Service { is_fast, prompt_tokens: part.tokens.prompt(), ..self.service };
            let price_of = |model: Option<&str>| models.prices.of(model?, service);
            // A company's gateway may have names of its own on either side.
            let price = match &part.model {
                Some(model) => price_of(Some(model)),
                None => price_of(self.answering_model.as_deref()).or_else(|| price_of(Some(&asked?.name))),
            }?;
            let cost = price.of(&part.tokens, part.written_for_hour);
            bill.cost += cost;
            bill.saved_by_cache += price.without_cache(&part.tokens) - cost;
        }
        Some(bill)
    }
}

/// The tokens that a whole message states, and its bill if its model has a price. `is_batch` if it is known to come
/// from Message Batches.
pub fn read_bill(message: &[u8], is_batch: bool, models: &Models) -> (Tokens, Option<Bill>) {
    let message = Json::parse(message);
    let mut charges = Charges { service: Service { is_batch, ..Service::default() }, ..Charges::default() };
    charges.on_message(&message);
    charges.on_usage(&message["usage"]);
    let bill = charges.bill(None, models, 0);
    (charges.totals.unwrap_or_default().tokens, bill)
}
