//! How full a bucket must be before a call may leave. The margin is a level, not a discount: it is
//! paid for once, and traffic then runs at the whole refill rate.

use crate::{Dimension, amounts::Amounts};

/// Standard deviations of the estimates in flight that the floor covers.
const SIGMAS: f64 = 4.0;
/// The most of a bucket that doubt may keep unused.
const WIDEST_FLOOR: f64 = 0.25;

/// Output that calls have yet to produce.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Burn {
    pub tokens: f64,
    /// Tokens per second, of all those calls together.
    pub speed: f64,
}

impl Burn {
    /// The most they can produce beyond the refill during their lives.
    fn overrun(self, rate: f64) -> f64 {
        if self.speed > rate { self.tokens * (1.0 - rate / self.speed) } else { 0.0 }
    }
}

/// What admitting one call asks of the budgets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    /// Charged on admission. Output is charged later, as it is produced.
    pub cost: Amounts,
    /// Queued ahead of it, when the question is how long it will wait.
    pub ahead: Amounts,
    /// Of the estimates in flight and its own.
    pub variance: Amounts,
    pub own_burn: Burn,
    /// Its own and that of the calls in flight.
    pub all_burn: Burn,
    /// The share of each bucket to leave for a higher priority.
    pub spare: f64,
}

impl Demand {
    pub fn doubt(&self, dimension: Dimension) -> f64 {
        SIGMAS * self.variance.of(dimension).max(0.0).sqrt()
    }

    /// `margin` is the bucket's own reason for a floor. A call larger than the bucket leaves when
    /// that is full.
    pub fn level(&self, dimension: Dimension, capacity: f64, rate: f64, margin: f64) -> f64 {
        let (own, all) = match dimension {
            Dimension::OutputTokens | Dimension::Tokens => {
                (self.own_burn.overrun(rate), self.all_burn.overrun(rate))
            }
            Dimension::Requests | Dimension::InputTokens => (0.0, 0.0),
        };
        let floor = margin + self.doubt(dimension).min(WIDEST_FLOOR * capacity) + self.spare * capacity;
        (self.cost.of(dimension) + own + floor).min(capacity)
            + (all - own).max(0.0)
            + self.ahead.of(dimension)
    }
}
