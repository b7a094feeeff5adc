//! Recorded requests, each with its features and its true size.

use std::collections::HashSet;

use paceline_claude::{
    Hasher, Models,
    fitting::{Feature, tally_request},
    read_request,
};
use serde_json::Value;

use crate::corpus::Exchange;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Text,
    Tools,
    Image,
    Pdf,
    /// Server tools, URLs or file ids add input that the body does not show.
    Hidden,
}

pub struct Sample {
    /// Repositories of one owner share prompts, so they are held out together.
    pub owner: String,
    pub class: Class,
    /// The features that occur, by index, with their counts.
    pub counts: Vec<(usize, f64)>,
    pub tokenizer: usize,
    pub hidden_tokens: f64,
    pub body_bytes: usize,
    pub tokens: f64,
}

/// One sample for each distinct prompt and model.
pub fn from(exchanges: &[Exchange]) -> Vec<Sample> {
    let (models, hasher) = (Models::default(), Hasher::new([0; 32]));
    let mut seen = HashSet::new();
    let sample = |exchange: &Exchange| {
        let body = exchange.request.get();
        // One recorder shortens its largest prompts to this mark.
        let tokens = prompt_tokens(exchange).filter(|_| !body.contains("<MASSIVE_TEXT>"))?;
        let prompt = read_request(body.as_bytes(), &Default::default(), &models, &hasher)?.prompt;
        if !seen.insert(prompt.prefixes.last()?.digest) {
            return None;
        }
        let (tally, tokenizer) = tally_request(body.as_bytes(), &models)?;
        let classes = [
            (Feature::PdfPage, Class::Pdf),
            (Feature::ImagePatch, Class::Image),
            (Feature::ListedToken, Class::Tools),
        ];
        let class =
            classes.iter().find(|(feature, _)| tally[*feature] > 0).map_or(Class::Text, |(_, class)| *class);
        let counts = Feature::ALL.iter().map(|&feature| (feature as usize, tally[feature] as f64));
        Some(Sample {
            owner: exchange.source.split('/').next()?.to_owned(),
            class: if prompt.hidden_tokens > 0.0 { Class::Hidden } else { class },
            counts: counts.filter(|&(_, count)| count > 0.0).collect(),
            tokenizer,
            hidden_tokens: prompt.hidden_tokens,
            body_bytes: body.len(),
            tokens,
        })
    };
    exchanges.iter().filter(|exchange| exchange.status == 200).filter_map(sample).collect()
}

/// The whole prompt, cached or not, by the last usage that states it. After a compaction, that is the
/// compaction's own input. A token count has its figure at the top level.
fn prompt_tokens(exchange: &Exchange) -> Option<f64> {
    let documents = exchange.documents();
    let usages =
        documents.iter().flat_map(|document| [document, &document["message"]["usage"], &document["usage"]]);
    let usage: &Value = usages.rev().find(|usage| usage["input_tokens"].is_u64())?;
    let usage = Some(&usage["iterations"][0]).filter(|first| first["type"] == "compaction").unwrap_or(usage);
    let fields = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];
    Some(fields.iter().filter_map(|field| usage[field].as_f64()).sum()).filter(|&tokens| tokens > 0.0)
}
