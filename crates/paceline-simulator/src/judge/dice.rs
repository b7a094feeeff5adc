//! The random choices that draws are made of, and the names of those that were made.

use fastrand::Rng;

pub(super) struct Dice {
    pub random: Rng,
    pub features: Vec<String>,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed).fork(), features: Vec::new() }
    }

    pub fn note(&mut self, feature: impl Into<String>) {
        let feature = feature.into();
        if !feature.is_empty() && !self.features.contains(&feature) {
            self.features.push(feature);
        }
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    /// Whether the draw has a feature, which is noted if so.
    pub fn has(&mut self, feature: &str, chance: f64) -> bool {
        let has = self.chance(chance);
        if has {
            self.note(feature);
        }
        has
    }

    /// One of several weighted values. Its feature is noted, unless that is empty.
    pub fn pick<T: Copy>(&mut self, options: &[(u32, &str, T)]) -> T {
        let mut point = self.random.u32(..options.iter().map(|option| option.0).sum::<u32>());
        for &(weight, feature, value) in options {
            if point < weight {
                self.note(feature);
                return value;
            }
            point -= weight;
        }
        unreachable!("the point lies under the sum of the weights")
    }

    pub fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.usize(..values.len())]
    }

    /// Rounded to hundredths, so that it reads well as a flag.
    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        ((least + (most - least) * self.random.f64()) * 100.0).round() / 100.0
    }

    /// Each doubling is equally likely.
    pub fn log_between(&mut self, least: f64, most: f64) -> f64 {
        least * (most / least).powf(self.random.f64())
    }

    /// The gap between two independent arrivals.
    pub fn gap(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.random.f64()).ln()
    }
}
