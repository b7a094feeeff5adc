//! One per-minute limit, whichever way it is counted.

use std::{fmt::Debug, time::Duration};

use crate::{
    bucket::Buckets,
    settings::{Counting, Settings},
    window::Windows,
};

/// The need of a call that only asks for a level above zero.
pub(crate) const ABOVE_ZERO: f64 = 1e-3;
/// Forgives floating-point error, so that a caller who paces exactly is never refused.
pub(crate) const TOLERANCE: f64 = 1e-6;

pub(crate) trait Budget: Debug + Send + Sync {
    /// Every other method acts at the time last given here.
    fn advance(&mut self, now: Duration);
    fn limit(&self) -> u64;
    fn set_limit(&mut self, limit: u64);
    fn charge(&mut self, amount: f64);
    /// Adds to a charge that was made at `charged_at`, or with a negative amount takes some of it back.
    fn correct(&mut self, charged_at: Duration, amount: f64);
    fn add_drain(&mut self, per_second: f64);
    fn available(&self) -> f64;
    /// Seconds until `need` is there, if it is not there now. A need larger than the budget is met by a
    /// full one.
    fn wait_for(&self, need: f64) -> Option<f64>;
    fn reading(&self) -> Reading;
    fn deepest_debt(&self) -> f64;
}

/// A budget as a header would state it, before rounding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub limit: u64,
    pub level: f64,
    pub full_at_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub counting: Counting,
    pub limit: u64,
    pub burst_seconds: f64,
}

pub(crate) fn full(now: Duration, shape: Shape, settings: &Settings) -> Box<dyn Budget> {
    let header_lag = Duration::from_secs_f64(settings.header_lag_seconds);
    match shape.counting {
        Counting::Bucket => Box::new(Buckets::full(now, shape, settings.show_bursts, header_lag)),
        Counting::Fixed | Counting::Sliding => {
            Box::new(Windows::unused(now, shape, settings.show_bursts, header_lag))
        }
    }
}
