//! A token budget that is enforced over less than a minute: a shallow bucket behind the one that
//! the headers show.

use super::probe::Probe;
use crate::{Dimension, Time, bucket::Bucket, ledger::Demand};

#[derive(Debug)]
pub(crate) struct Burst {
    pub bucket: Option<Bucket>,
    probe: Probe,
}

impl Default for Burst {
    fn default() -> Self {
        Self { bucket: None, probe: Probe::new(400.0, 60.0) }
    }
}

impl Burst {
    pub fn wait(&self, now: Time, dimension: Dimension, demand: &Demand) -> f64 {
        let Some(bucket) = &self.bucket else { return 0.0 };
        bucket.wait(now, demand.level(dimension, bucket.capacity, bucket.rate, 0.05 * bucket.capacity))
    }

    /// `drawn` is how far we were ahead of the refill when the call was refused.
    pub fn on_refusal(&mut self, now: Time, sent: Time, drawn: f64, rate: f64) -> bool {
        let is_news = self.probe.on_refusal(now, sent);
        if is_news {
            let depth = self.bucket.as_ref().map_or(drawn, |bucket| bucket.capacity.min(drawn));
            let bucket = self.bucket.insert(Bucket::full(now, (0.8 * depth).max(0.5 * rate), rate));
            bucket.set_level(now, 0.0);
        }
        is_news
    }

    pub fn on_admission(&mut self, now: Time) {
        let Some(bucket) = &mut self.bucket else { return };
        if self.probe.on_admission(now, bucket.level(now) < 0.5 * bucket.capacity) {
            bucket.reshape(now, 2.0 * bucket.capacity, bucket.rate);
            self.bucket.take_if(|bucket| bucket.capacity >= 60.0 * bucket.rate);
        }
    }
}
