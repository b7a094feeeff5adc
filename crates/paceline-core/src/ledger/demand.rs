//! How full a bucket must be before a call may leave. The margin is a level, not a discount: it is
//! paid for once, and traffic then runs at the whole refill rate.

use crate::{Dimension, amounts::Amounts};

/// Standard deviations of the estimates in flight that the floor covers.
const SIGMAS: f64 = 4.0;
/// The most of a bucket that doubt may keep unused.
const WIDEST_FLOOR: f64 = 0.25;
/// The most of a filling bucket that is kept for output. A long reply that is not streamed is out of
/// sight, so by the time we thought the bucket full it could have been running over for a while.
const MOST_FOR_OUTPUT: f64 = 0.5;

/// Output that calls have yet to produce.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Burn {
    pub tokens: f64,
    /// Tokens per second, of all those calls together.
    pub speed: f64,
}

/// The most that two groups of calls produce beyond the refill. That peaks as one of them ends.
fn overrun(groups: [Burn; 2], rate: f64) -> f64 {
    let beyond_refill = |seconds: f64| {
        groups.iter().map(|group| group.tokens.min(group.speed * seconds)).sum::<f64>() - rate * seconds
    };
    let ends = groups.iter().filter(|group| group.speed > 0.5).map(|group| group.tokens / group.speed);
    ends.map(beyond_refill).fold(0.0, f64::max)
}

/// What admitting one call asks of the budgets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    /// Charged on admission. Output is charged later, as it is produced.
    pub cost: Amounts,
    /// Queued ahead of it, when the question is how long it will wait.
    pub ahead: Amounts,
    pub is_forecast: bool,
    /// Of the estimates in flight and its own.
    pub variance: Amounts,
    pub own_burn: Burn,
    /// That of the calls in flight.
    pub other_burn: Burn,
    /// How fast our count of their output may stray from the truth, in tokens per second.
    pub drift: f64,
    /// The share of each bucket to leave for a higher priority.
    pub spare: f64,
}

impl Demand {
    pub fn doubt(&self, dimension: Dimension) -> f64 {
        SIGMAS * self.variance.of(dimension).max(0.0).sqrt()
    }

    /// The level wanted of a bucket that holds `capacity` and refills at `rate`. The spare is a part of `limit`.
    /// `margin` is its own reason for a floor. A call larger than the bucket leaves when that is full.
    pub fn level(&self, dimension: Dimension, limit: f64, capacity: f64, rate: f64, margin: f64) -> f64 {
        let certain = self.cost.of(dimension) + margin + self.spare * limit;
        let wanted = if matches!(dimension, Dimension::OutputTokens | Dimension::Tokens) {
            let for_output = overrun([self.own_burn, self.other_burn], rate)
                + self.doubt(dimension).min(MOST_FOR_OUTPUT * capacity);
            // While the calls in flight clearly outrun the refill, nothing is lost by waiting.
            if self.other_burn.speed > 1.2 * rate {
                certain + for_output
            } else {
                (certain + for_output.min(MOST_FOR_OUTPUT * capacity)).min(capacity)
            }
        } else {
            (certain + self.doubt(dimension).min(WIDEST_FLOOR * capacity)).min(capacity)
        };
        wanted + self.ahead.of(dimension)
    }
}
