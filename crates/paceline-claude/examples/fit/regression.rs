//! Finds the weights that best explain the samples, given what is believed of each beforehand.
//!
//! Errors and weights are both taken as logarithms: an error matters in proportion to the prompt, and a
//! weight stays positive. A weight that the samples say little about stays at its prior.

use std::collections::HashMap;

use paceline_claude::fitting::Feature;

use crate::samples::{Class, Sample};

pub type Weights = [[f64; 2]; Feature::COUNT];

/// Enough for the weights to settle to within a percent.
const SWEEPS: usize = 80;
/// The typical error of a sample. Errors far beyond it, as from an edited recording, count for little.
const NOISE: f64 = 0.1;
/// How far the newer tokenizer's growth may stray from its prior.
const GROWTH_SPREAD: f64 = 0.15;

/// A feature's expected tokens on the older tokenizer, their spread as a share, and the expected growth on
/// the newer one. A spread of zero fixes the weight.
fn prior(feature: Feature) -> (f64, f64, f64) {
    use Feature::*;
    match feature {
        // English takes about 1.15 tokens a word, and the newer tokenizer about 30% more.
        Word => (0.65, 0.2, 1.3),
        Letter => (0.09, 0.2, 1.3),
        InnerCapital => (0.4, 0.2, 1.3),
        Number => (1.0, 0.2, 1.0),
        Digit => (0.35, 0.2, 1.0),
        SymbolRun => (0.6, 0.2, 1.15),
        Symbol => (0.35, 0.2, 1.15),
        LineBreak => (1.0, 0.2, 1.0),
        Indent => (0.7, 0.2, 1.0),
        // The recordings have next to none of these.
        Repeat => (0.06, 0.0, 1.0),
        Cyrillic => (0.42, 0.0, 1.0),
        TwoBytes => (0.7, 0.0, 1.0),
        ThreeBytes => (1.0, 0.0, 1.0),
        FourBytes => (2.5, 0.0, 1.0),
        Request => (4.0, 0.5, 1.0),
        Turn => (3.0, 0.5, 1.0),
        JsonValue => (2.0, 0.5, 1.15),
        ToolUse => (25.0, 0.5, 1.0),
        Argument => (12.0, 0.5, 1.0),
        ToolResult => (15.0, 0.5, 1.0),
        ThinkingBudget => (30.0, 0.5, 1.0),
        ThinkingBlock => (15.0, 0.5, 1.0),
        SealedThinking => (0.23, 0.0, 1.55),
        Document => (30.0, 0.5, 1.0),
        Citations => (500.0, 0.5, 1.15),
        Summary => (100.0, 0.5, 1.15),
        SealedResult => (650.0, 0.0, 1.3),
        Tool => (20.0, 0.5, 1.0),
        OutputSchema => (130.0, 0.5, 1.15),
        ListedToken | ImagePatch => (1.0, 0.0, 1.0),
        // Recorded pages are nearly blank and cost 1,600, their image alone. The vendor puts a full page's
        // text at 1,500 and more.
        PdfPage => (2300.0, 0.0, 1.0),
    }
}

pub fn estimate(sample: &Sample, weights: &Weights) -> f64 {
    let tokens = sample.counts.iter().map(|&(feature, count)| count * weights[feature][sample.tokenizer]);
    sample.hidden_tokens + tokens.sum::<f64>()
}

/// Gauss-Newton steps on one parameter at a time: a feature's weight, then its growth.
pub fn fit<'a>(samples: impl Iterator<Item = &'a Sample>) -> Weights {
    let samples: Vec<_> =
        samples.filter(|sample| matches!(sample.class, Class::Text | Class::Tools)).collect();
    let mut weights = Feature::ALL.map(prior).map(|(tokens, _, growth)| [tokens, tokens * growth]);
    let mut estimates: Vec<_> = samples.iter().map(|sample| estimate(sample, &weights)).collect();
    let influence = influence(&samples);
    let mut occurrences = Feature::ALL.map(|_| Vec::new());
    for (index, sample) in samples.iter().enumerate() {
        sample.counts.iter().for_each(|&(feature, count)| occurrences[feature].push((index, count)));
    }

    for feature in Feature::ALL.repeat(SWEEPS) {
        let (expected, spread, growth) = prior(feature);
        let weights = &mut weights[feature as usize];
        for from_tokenizer in (0..2).filter(|_| spread > 0.0) {
            let (ratio, spread) =
                [(weights[0] / expected, spread), (weights[1] / weights[0] / growth, GROWTH_SPREAD)]
                    [from_tokenizer];
            let affected = occurrences[feature as usize].iter();
            let affected = affected.filter(|&&(index, _)| samples[index].tokenizer >= from_tokenizer);
            let (mut slope, mut curvature) = (ratio.ln() / spread.powi(2), spread.powi(-2));
            for &(index, count) in affected.clone() {
                let share = count * weights[samples[index].tokenizer] / estimates[index];
                let error = (estimates[index] / samples[index].tokens).ln();
                let precision = influence[index] / (NOISE * NOISE + error * error);
                slope += precision * error * share;
                curvature += precision * share * share;
            }
            let factor = (-slope / curvature).exp();
            for &(index, count) in affected {
                estimates[index] += count * weights[samples[index].tokenizer] * (factor - 1.0);
            }
            weights[from_tokenizer..].iter_mut().for_each(|weight| *weight *= factor);
        }
    }
    weights
}

/// One owner's prompts resemble each other, so `n` of them count as `10 √n`, and never as more than `n`.
fn influence(samples: &[&Sample]) -> Vec<f64> {
    let mut counts = HashMap::<&str, f64>::new();
    samples.iter().for_each(|sample| *counts.entry(&sample.owner).or_default() += 1.0);
    samples.iter().map(|sample| (10.0 / counts[&*sample.owner].sqrt()).min(1.0)).collect()
}
