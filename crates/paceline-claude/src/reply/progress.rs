//! What a reply's events have said so far.

use std::sync::Arc;

use paceline_core::{Cause, Digest, Model, Tokens, Usage};

use super::{Bill, EventSink, Opening, Share, StreamedOutput, bill::Charges};
use crate::{Hasher, Models, json::Json, refusal::read_error_event};

#[derive(Clone)]
pub(super) struct Progress {
    pub opening: Opening,
    pub is_complete: bool,
    pub has_started: bool,
    pub has_stopped: bool,
    pub failure: Option<Cause>,
    totals: Option<Tokens>,
    /// The sum of `usage.iterations` by pool. It replaces the totals, which leave some iterations out.
    iterations: Vec<(Arc<str>, Tokens)>,
    last_turn: Option<Tokens>,
    pub charges: Charges,
    reply: Option<Digest>,
    pub streamed: StreamedOutput,
    model: Model,
    models: Arc<Models>,
    hasher: Hasher,
}

impl Progress {
    pub fn new(model: Model, models: Arc<Models>, hasher: Hasher) -> Self {
        Self {
            opening: Opening::Pending,
            is_complete: false,
            has_started: false,
            has_stopped: false,
            failure: None,
            totals: None,
            iterations: Vec::new(),
            last_turn: None,
            charges: Charges::default(),
            reply: None,
            streamed: StreamedOutput::default(),
            model,
            models,
            hasher,
        }
    }

    pub fn begin(&mut self) {
        if matches!(self.opening, Opening::Pending) {
            self.opening = Opening::Began;
        }
    }

    pub fn on_whole_message(&mut self, message: &[u8]) {
        self.is_complete = self.on_message(&Json::parse(message));
    }

    pub fn usage(&self) -> Option<Usage> {
        let mut usage = Usage {
            tokens: self.totals?,
            elsewhere: self.iterations.clone(),
            reply: self.reply,
            last_turn: self.last_turn,
        };
        if !self.iterations.is_empty() {
            let own = usage.elsewhere.iter().position(|(pool, _)| *pool == self.model.pool);
            usage.tokens = own.map(|own| usage.elsewhere.remove(own).1).unwrap_or_default();
        }
        Some(usage)
    }

    pub fn bill(&self) -> Option<Bill> {
        let least_output = if self.is_complete { 0 } else { self.streamed.tokens() };
        self.charges.bill(Some(&self.model), &self.models, least_output)
    }

    pub fn shares(&self) -> Vec<Share> {
        let share = |(pool, tokens): &(Arc<str>, Tokens)| {
            let (model, cost) = self.charges.in_pool(pool, &self.model, &self.models)?;
            Some(Share { model, tokens: *tokens, cost })
        };
        self.iterations.iter().filter(|(pool, _)| *pool != self.model.pool).filter_map(share).collect()
    }

    /// Whether the message states any usage.
    fn on_message(&mut self, message: &Json) -> bool {
        self.reply = message["id"].as_str().map(|id| self.hasher.digest(id.as_bytes()));
        self.charges.on_message(message);
        self.on_usage(&message["usage"])
    }

    /// Figures are cumulative, so each one that is present replaces the last. Returns whether any is.
    fn on_usage(&mut self, usage: &Json) -> bool {
        let mut totals = self.totals.unwrap_or_default();
        if !merge(&mut totals, usage, |_, stated| stated) {
            return false;
        }
        self.totals = Some(totals);
        self.charges.on_usage(usage);
        // Iterations stated earlier are older than these totals.
        self.iterations.clear();
        self.last_turn = None;
        for iteration in usage["iterations"].items() {
            let mut tokens = Tokens::default();
            if !merge(&mut tokens, iteration, |_, stated| stated) {
                continue;
            }
            if matches!(iteration.kind(), "message" | "fallback_message") {
                self.last_turn = Some(tokens);
            }
            let pool = self.pool_of(iteration);
            match self.iterations.iter_mut().find(|(known, _)| *known == pool) {
                Some((_, sum)) => _ = merge(sum, iteration, u64::saturating_add),
                None => self.iterations.push((pool, tokens)),
            }
        }
        true
    }

    fn pool_of(&self, iteration: &Json) -> Arc<str> {
        // An advisor runs at standard speed, whatever the call's own.
        let fast = self.model.fast && iteration.kind() != "advisor_message";
        iteration["model"].as_str().map_or(self.model.pool.clone(), |name| self.models.model(name, fast).pool)
    }
}

impl EventSink for Progress {
    fn on_event(&mut self, name: &[u8], data: &[u8]) {
        match name {
            b"" => {
                let event = Json::parse(data);
                if !event.kind().is_empty() {
                    return self.on_event(event.kind().as_bytes(), data);
                }
            }
            b"content_block_delta" => self.streamed.add(data),
            b"message_start" => {
                self.has_started = true;
                self.on_message(&Json::parse(data)["message"]);
            }
            b"message_delta" => {
                let event = Json::parse(data);
                self.is_complete |= self.on_usage(&event["usage"]);
                self.charges.on_stop(&event["delta"]["stop_details"]);
                // Some gateways send no `message_stop`, and the official SDKs do without.
                self.has_stopped |= event["delta"]["stop_reason"].as_str().is_some();
            }
            b"message_stop" => self.has_stopped |= data.trim_ascii_end().ends_with(b"}"),
            b"error" => {
                self.has_stopped |= data.trim_ascii_end().ends_with(b"}");
                let refusal = read_error_event(&Json::parse(data)["error"]);
                match self.opening {
                    Opening::Pending => self.opening = Opening::Failed(refusal),
                    Opening::Began => _ = self.failure.get_or_insert(refusal.cause),
                    Opening::Failed(_) => {}
                }
            }
            _ => {}
        }
        self.begin();
    }

    fn on_other_bytes(&mut self) {
        self.begin();
    }
}

/// Combines each figure that `usage` states with the one in `tokens`. Returns whether it states any.
pub(super) fn merge(tokens: &mut Tokens, usage: &Json, combine: fn(u64, u64) -> u64) -> bool {
    let mut states_any = false;
    for (name, figure) in [
        ("input_tokens", &mut tokens.input),
        ("cache_creation_input_tokens", &mut tokens.cache_write),
        ("cache_read_input_tokens", &mut tokens.cache_read),
        ("output_tokens", &mut tokens.output),
    ] {
        if let Some(stated) = usage[name].count() {
            *figure = combine(*figure, stated);
            states_any = true;
        }
    }
    states_any
}
