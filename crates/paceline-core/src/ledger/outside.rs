//! Traffic that spends the same quota without passing through us, seen as a lasting gap between
//! the level we predict and the level the API reports.

use crate::Time;

/// Seconds over which gaps are averaged: two periods of a neighbour that bursts twice a minute.
const MEMORY: f64 = 60.0;
/// Gaps this close together are one burst, which no header could have warned of.
const BURST_SPAN: f64 = 3.0;
const BURST_MEMORY: f64 = 300.0;
/// Refusals this close together have one cause.
const ONE_AMBUSH: f64 = 15.0;
const CAUTION_MEMORY: f64 = 600.0;
/// With no reply for this long the estimate starts to fade, so that it cannot stall a pool.
const TRUSTED_FOR: f64 = 15.0;

#[derive(Debug, Default)]
pub(super) struct Outside {
    /// Decayed sums of the gaps and of the time they took.
    taken: f64,
    span: f64,
    /// The part of `taken` that errors of our own could explain.
    noise: f64,
    /// The usual size of a gap, either way.
    unrest: f64,
    burst: f64,
    /// The largest burst within `taken`. It is left out: one drain is not a neighbour.
    one_off: f64,
    largest_burst: f64,
    learned: Time,
    /// A floor that doubles with each refusal. A burst that empties the bucket hides its own size.
    caution: f64,
    ambushed: Option<Time>,
}

impl Outside {
    pub fn learn(&mut self, now: Time, gap: f64, seconds: f64, noise: f64) {
        let keep = |memory: f64| (-seconds / memory).exp();
        // A header that is older than we think errs both ways, and leaves no lasting gap.
        let unrest = (gap - seconds * self.rate(now)).abs().min(4.0 * self.unrest + noise);
        self.unrest += 0.05 * (unrest - self.unrest);
        self.taken = self.taken * keep(MEMORY) + gap;
        self.span = self.span * keep(MEMORY) + seconds;
        self.burst = self.burst * keep(BURST_SPAN) + gap;
        self.one_off = (self.one_off * keep(MEMORY)).max(self.burst);
        self.largest_burst = (self.largest_burst * keep(BURST_MEMORY)).max(self.burst);
        (self.noise, self.learned) = (noise, now);
    }

    pub fn on_ambush(&mut self, now: Time, limit: f64) {
        match self.ambushed.map(|last| now.since(last)) {
            Some(seconds) if seconds < ONE_AMBUSH => return,
            Some(seconds) if seconds < CAUTION_MEMORY => {
                self.caution = (2.0 * self.floor(now)).clamp(0.05 * limit, limit)
            }
            _ => self.caution = 0.0,
        }
        self.ambushed = Some(now);
    }

    /// An earlier gap turned out to be the error of one of our estimates.
    pub fn explain(&mut self, amount: f64) {
        self.taken -= amount;
        self.burst -= amount;
    }

    /// Whether it has been watched for long enough to be worth reporting.
    pub fn is_established(&self) -> bool {
        self.span > MEMORY / 3.0
    }

    fn lasting(&self, now: Time) -> f64 {
        let fade = (-(now.since(self.learned) / TRUSTED_FOR - 1.0).max(0.0)).exp();
        (self.taken - self.one_off - self.noise).max(0.0) * fade
    }

    /// Per second. The more clearly the gap stands out, the more of it counts.
    pub fn rate(&self, now: Time) -> f64 {
        let lasting = self.lasting(now);
        if lasting > 0.0 { (2.0 * lasting).min(self.taken) / self.span.max(BURST_SPAN) } else { 0.0 }
    }

    /// The part of `rate` that does not come in bursts. The floor covers the rest.
    pub fn steady_rate(&self, now: Time) -> f64 {
        (self.rate(now) - self.largest_burst / (MEMORY / 2.0)).max(0.0)
    }

    /// What it may take at a stroke.
    pub fn floor(&self, now: Time) -> f64 {
        let caution =
            self.ambushed.map_or(0.0, |last| self.caution * (-now.since(last) / CAUTION_MEMORY).exp());
        (1.25 * self.largest_burst)
            .min(4.0 * self.lasting(now))
            .max(3.0 * self.unrest - self.noise / 2.0)
            .max(caution)
    }
}
