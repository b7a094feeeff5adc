//! The calls in flight and what they are still expected to spend. The API charges output as it is
//! produced, mostly out of our sight, so each call is charged by the clock and settled at its end.

use std::collections::BTreeMap;

use crate::{
    CallId, Cause, Digest, Priority, Reading, Time, Tokens,
    amounts::Amounts,
    fleet::Line,
    hidden::Slot,
    ledger::{Burn, Demand, Stamp},
    pricing::{Pace, Pricing, Quote, Repeat},
};

/// Seconds between charges. Each takes a pass over the calls in flight.
const TICK: f64 = 0.1;

/// Sums over calls in flight.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    /// Output yet to come, its variance, and tokens per second.
    to_come: f64,
    to_come_variance: f64,
    speed: f64,
    /// Of what has been charged so far.
    pub variance: Amounts,
    /// Of the tokens per second that no stream shows.
    unseen_variance: f64,
}

impl Load {
    pub fn of(quote: &Quote, pace: &Pace) -> Self {
        Self {
            to_come: quote.output.tokens + quote.output_unseen,
            to_come_variance: quote.output.variance,
            speed: pace.tokens_per_second,
            variance: Amounts { input: quote.input.variance, ..Amounts::default() },
            unseen_variance: 0.0,
        }
    }

    /// Of the call at the head of another node's line.
    pub fn of_line(line: &Line, pace: &Pace) -> Self {
        let variance = Amounts { input: line.variance.input, ..Amounts::default() };
        let (to_come, to_come_variance) = (line.cost.output, line.variance.output);
        Self { to_come, to_come_variance, speed: pace.tokens_per_second, variance, unseen_variance: 0.0 }
    }

    pub fn add(&mut self, other: &Load, sign: f64) {
        self.to_come += sign * other.to_come;
        self.to_come_variance += sign * other.to_come_variance;
        self.speed += sign * other.speed;
        self.unseen_variance += sign * other.unseen_variance;
        self.variance = self.variance.zip(other.variance, |a, b| a + sign * b);
    }

    fn burn(&self) -> Burn {
        Burn { tokens: self.to_come + self.to_come_variance.max(0.0).sqrt(), speed: self.speed }
    }

    /// What one more call would ask on top of these.
    pub fn demand(self, input: f64, call: &Load, spare: f64) -> Demand {
        let (cost, ahead) = (Amounts { requests: 1.0, input, output: 0.0 }, Amounts::default());
        let variance = self.variance + call.variance;
        Demand {
            cost,
            ahead,
            is_forecast: false,
            variance,
            own_burn: call.burn(),
            other_burn: self.burn(),
            drift: self.unseen_variance.max(0.0).sqrt(),
            spare,
        }
    }
}

#[derive(Debug)]
pub(super) struct Flight {
    pub sent: Stamp,
    pub slot: Slot,
    pub workspace: Digest,
    pub kind: Digest,
    pub quote: Quote,
    pub charged: Amounts,
    pub load: Load,
    pub max_tokens: f64,
    /// The output that its stream has shown, and when.
    pub streamed: Option<(f64, Time)>,
    /// Its speed over the usual one, as far as headers have shown.
    pub haste: f64,
    /// The API may be overcharging it for now.
    pub inflates: bool,
    pub began: Option<Time>,
    pub left_a_full_bucket: bool,
    /// The gap between calls as it found it, in case it is withdrawn.
    pub gap_before: (Time, Priority),
    /// These are only for its record.
    pub waited_for: Option<(Cause, bool)>,
    pub readings: [Reading; 4],
    pub tokens: Option<Tokens>,
    pub repeat: Repeat,
}

impl Flight {
    /// The output so far and its speed, if the stream has gone on as it began.
    pub fn by_stream(&self, now: Time) -> Option<(f64, f64)> {
        let (tokens, at) = self.streamed?;
        let span = at.since(self.began?).max(1.0);
        Some((tokens * (1.0 + (now.since(at) / span).min(1.0)), tokens / span))
    }

    /// Brings the output charged up to date, and returns what was added.
    fn accrue(&mut self, now: Time, pricing: &Pricing) -> f64 {
        let pace = &pricing.pace;
        let expected = if self.quote.is_first_guess {
            pricing.output(self.kind, self.max_tokens)
        } else {
            self.quote.output
        };
        self.load.to_come_variance = expected.variance;
        // Once some replies are known, the allowance for unknown ones must not hold the line for long.
        let most_unseen = if pace.is_learned() { expected.tokens } else { f64::MAX };
        // A call that outlasts all like calls by far has more likely stalled than kept producing.
        let plausible =
            if pace.is_learned() { 2.0 * expected.tokens + 8.0 * expected.variance.sqrt() } else { f64::MAX };
        let by_clock = (self.haste * pace.produced(now.since(self.sent.at)))
            .min(plausible)
            .max(self.streamed.map_or(0.0, |shown| shown.0));
        // Hidden thinking can make a stream's own count the worse guide.
        let ((ratio, stream_scatter), by_stream) = (pace.stream_correction(), self.by_stream(now));
        let (produced, speed, scatter) = match by_stream.filter(|_| stream_scatter < pace.scatter) {
            Some((tokens, speed)) => (tokens * ratio, speed * ratio, stream_scatter),
            None => (by_clock, self.haste * pace.tokens_per_second, pace.scatter),
        };
        let produced = produced.min(self.max_tokens).max(self.charged.output);
        // The longer a reply has run past what was expected, the longer it is likely to go on.
        let overtime = produced * if pace.is_learned() { 0.25 } else { 1.0 };
        self.load.to_come = (expected.tokens + self.quote.output_unseen.min(most_unseen) - produced)
            .max(overtime)
            .min(self.max_tokens - produced)
            .max(0.0);
        self.load.speed = speed;
        self.load.unseen_variance = if self.streamed.is_some() { 0.0 } else { scatter * speed * speed };
        self.load.variance.output = scatter * produced * produced;
        produced - std::mem::replace(&mut self.charged.output, produced)
    }
}

#[derive(Debug, Default)]
pub(super) struct Flights {
    flights: BTreeMap<CallId, Flight>,
    pub load: Load,
    by_workspace: BTreeMap<Digest, Load>,
    /// Output so far. A kind stays for one tick after its last call, so that its zero is passed on.
    by_kind: BTreeMap<Digest, f64>,
    /// How many the API may be overcharging.
    pub inflating: usize,
    pub accrued: Time,
}

impl Flights {
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (CallId, &Flight)> {
        self.flights.iter().map(|(&id, flight)| (id, flight))
    }

    pub fn get_mut(&mut self, id: CallId) -> Option<&mut Flight> {
        self.flights.get_mut(&id)
    }

    pub fn load_in(&self, workspace: Digest) -> Load {
        self.by_workspace.get(&workspace).copied().unwrap_or_default()
    }

    pub fn insert(&mut self, id: CallId, flight: Flight) {
        self.load.add(&flight.load, 1.0);
        self.by_workspace.entry(flight.workspace).or_default().add(&flight.load, 1.0);
        self.inflating += usize::from(flight.inflates);
        self.flights.insert(id, flight);
    }

    pub fn remove(&mut self, id: CallId) -> Option<Flight> {
        let flight = self.flights.remove(&id)?;
        self.load.add(&flight.load, -1.0);
        self.by_workspace.entry(flight.workspace).or_default().add(&flight.load, -1.0);
        self.inflating -= usize::from(flight.inflates);
        Some(flight)
    }

    /// A header shows `missing` more output than was charged, give or take `noise`. Each call takes its part
    /// of that, by how unsure its own count is, and is taken to go on at that speed.
    pub fn reconcile(&mut self, missing: f64, noise: f64) -> Vec<(Stamp, Digest, f64)> {
        let unsure: f64 = self.flights.values().map(|flight| flight.load.variance.output).sum();
        if unsure < noise * noise / 4.0 || missing * missing > 9.0 * (unsure + noise * noise) {
            return Vec::new();
        }
        let correct = |flight: &mut Flight| {
            let part = missing * flight.load.variance.output / (unsure + noise * noise);
            let haste = (flight.haste * (1.0 + part / flight.charged.output)).clamp(0.8, 1.5);
            let error = flight.charged.output * (haste / flight.haste - 1.0);
            (flight.haste, flight.charged.output) = (haste, flight.charged.output + error);
            (flight.sent, flight.workspace, error)
        };
        let is_unseen = |flight: &&mut Flight| flight.streamed.is_none() && flight.charged.output > 0.0;
        self.flights.values_mut().filter(is_unseen).map(correct).collect()
    }

    /// When a tick has passed: the time of the last one, and each workspace's output since.
    pub fn accrue(&mut self, now: Time, pricing: &mut Pricing) -> Option<(Time, BTreeMap<Digest, f64>)> {
        if now.since(self.accrued) < TICK {
            return None;
        }
        self.by_kind.retain(|_, produced| std::mem::take(produced) > 0.0);
        if !pricing.pace.is_learned() {
            let speeds: Vec<_> =
                self.flights.values().filter_map(|flight| Some(flight.by_stream(now)?.1)).collect();
            if !speeds.is_empty() {
                pricing.pace.tokens_per_second = speeds.iter().sum::<f64>() / speeds.len() as f64;
            }
        }
        let mut produced = BTreeMap::new();
        self.load = Load::default();
        self.by_workspace.clear();
        for flight in self.flights.values_mut() {
            *produced.entry(flight.workspace).or_default() += flight.accrue(now, pricing);
            *self.by_kind.entry(flight.kind).or_default() += flight.charged.output;
            self.load.add(&flight.load, 1.0);
            self.by_workspace.entry(flight.workspace).or_default().add(&flight.load, 1.0);
        }
        self.by_kind.iter().for_each(|(&kind, &produced)| pricing.set_unfinished_output(kind, produced));
        Some((std::mem::replace(&mut self.accrued, now), produced))
    }
}
