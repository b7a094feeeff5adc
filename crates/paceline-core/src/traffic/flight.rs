//! One call in flight, and what it is still expected to spend. The API charges output as it is produced, mostly
//! out of our sight, so each call is charged by the clock and settled at its end.

use std::sync::Arc;

use crate::{
    Priority, Reading, Request, Time, Tokens,
    amounts::{Amounts, Rate},
    estimate::{Estimate, OutputPlan, Pace, Repeat},
    quota::{PendingOutput, Quota, Reservation, Sender, Slot},
    time::SECOND,
};

/// A reply that has run past what was expected is likely to go on for this part of its length again.
const OVERTIME: f64 = 0.25;

/// A call as the quota sees it, whichever node it waits on.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub sender: Sender,
    pub request: Arc<Request>,
    pub is_local: bool,
    pub is_retry: bool,
    /// It would rather wait than risk a debt that stops other calls.
    pub is_cautious: bool,
    /// It waits in line through an outage.
    pub waits_out_outages: bool,
    /// A refusal would be retried unseen.
    pub can_bear_refusal: bool,
}

impl Candidate {
    /// Whether it leaves only at its turn in an outage. Another node holds its own calls, and states only their class.
    pub fn is_probe(&self) -> bool {
        if self.is_local { self.waits_out_outages } else { self.sender.priority != Priority::Interactive }
    }
}

/// Sums over calls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub output_to_come: f64,
    pub output_to_come_variance: f64,
    pub speed: Rate,
    /// Of what has been charged so far.
    pub variance: Amounts,
    /// The input that only an estimate stands for.
    pub estimated_input: f64,
}

impl Load {
    pub fn of(estimate: &Estimate, pace: &Pace) -> Self {
        Self {
            output_to_come: estimate.output.allowed,
            output_to_come_variance: estimate.output.likely.variance,
            speed: pace.speed_of(&estimate.output),
            variance: Amounts { input: estimate.input.variance, ..Amounts::default() },
            estimated_input: estimate.input.tokens,
        }
    }

    /// Output that a deposit covers asks no more of the budget.
    pub fn less(self, deposit: Option<f64>) -> Self {
        let Self { variance, estimated_input, .. } = self;
        deposit.map_or(self, |_| Self {
            variance: variance.without_output(),
            estimated_input,
            ..Self::default()
        })
    }

    /// `sign` is 1 to add, and -1 to take away.
    pub fn add(&mut self, other: &Load, sign: f64) {
        self.output_to_come += sign * other.output_to_come;
        self.output_to_come_variance += sign * other.output_to_come_variance;
        self.speed = self.speed + other.speed * sign;
        self.variance += other.variance.scaled(sign);
        self.estimated_input += sign * other.estimated_input;
    }

    pub fn pending_output(&self) -> PendingOutput {
        let tokens = self.output_to_come + self.output_to_come_variance.max(0.0).sqrt();
        // Sums that have been added to and taken from are never quite zero.
        let is_idle = self.speed < Rate::per_second(0.5);
        if is_idle { PendingOutput::default() } else { PendingOutput { tokens, speed: self.speed } }
    }
}

#[derive(Debug)]
pub(crate) struct Flight {
    pub candidate: Candidate,
    pub reservation: Reservation,
    pub slot: Slot,
    pub estimate: Estimate,
    pub charged: Amounts,
    /// What the quota holds in place of the output in `charged`.
    pub deposit: Option<f64>,
    pub load: Load,
    pub began: Option<Time>,
    /// The output that its stream has shown, and when.
    pub streamed: Option<(f64, Time)>,
    /// These are only for its record.
    pub readings: [Reading; 4],
    pub tokens: Option<Tokens>,
    pub repeat: Repeat,
}

impl Flight {
    pub fn sent(&self) -> Time {
        self.reservation.stamp.at
    }

    pub fn return_deposit(&mut self, now: Time, quota: &mut Quota) {
        if let Some(deposit) = self.deposit.take() {
            quota.charge(now, self.reservation.sender, Amounts::output(self.charged.output - deposit));
        }
    }

    /// The output so far and its speed, if the stream has gone on as it began.
    pub fn by_stream(&self, now: Time) -> Option<(f64, Rate)> {
        let (tokens, at) = self.streamed?;
        let span = at.since(self.began?).max(SECOND);
        let speed = Rate::of(tokens, span);
        Some((tokens + speed.over(now.since(at).min(span)), speed))
    }

    /// Brings the output charged up to date, and returns what was added.
    pub fn accrue(&mut self, now: Time, plan: OutputPlan, pace: &Pace) -> f64 {
        let shown = self.streamed.map_or(0.0, |(tokens, _)| tokens);
        // A call that outlasts all like calls by far has more likely stalled than kept producing.
        let plausible = plan.allowed.max(2.0 * plan.likely.tokens + 8.0 * plan.likely.variance.sqrt());
        let by_clock = pace.produced(now.since(self.sent())).min(plausible).max(shown);
        // Hidden thinking can make a stream's own count the worse guide.
        let (ratio, stream_scatter) = pace.stream_correction();
        let (produced, speed, scatter) = match self.by_stream(now).filter(|_| stream_scatter < pace.scatter) {
            Some((tokens, speed)) => (tokens * ratio, speed * ratio, stream_scatter),
            None => (by_clock, pace.speed, pace.scatter),
        };
        let produced = produced.min(plan.most).max(self.charged.output);
        self.load.output_to_come =
            (plan.allowed - produced).max(OVERTIME * produced).min(plan.most - produced).max(0.0);
        self.load.output_to_come_variance = plan.likely.variance;
        // A stream that began with hidden thinking seems slower than it is.
        let has_stalled = self.streamed.is_none() && produced >= plausible;
        self.load.speed = if produced < plan.most && !has_stalled {
            speed.max(pace.speed_of(&plan))
        } else {
            Rate::default()
        };
        self.load.variance.output = scatter * produced * produced;
        self.load = self.load.less(self.deposit);
        produced - std::mem::replace(&mut self.charged.output, produced)
    }
}
