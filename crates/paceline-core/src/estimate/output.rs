//! How long replies are and how fast they come, learned from finished calls.

use std::time::Duration;

use super::{Average, Guess};
use crate::{Request, amounts::Rate, time::seconds};

/// Assumed of a reply before any like it has finished: ten such calls fit the smallest output limit seen.
const FIRST_GUESS: Guess = Guess { tokens: 500.0, variance: 250.0 * 250.0 };
/// The most that any model writes in one turn.
const LONGEST_REPLY: f64 = 128_000.0;
/// Server tools take up to this many turns, each with its own `max_tokens`.
const SERVER_TOOL_TURNS: f64 = 10.0;
/// The most that calls still in flight may multiply a measured mean by.
const MOST_UNSEEN: f64 = 4.0;
/// Typical of the larger models.
const ASSUMED_SPEED: Rate = Rate::per_second(60.0);
/// Typical of the smaller ones.
const HIGH_SPEED: Rate = Rate::per_second(120.0);
/// The most of a reply's time that is taken to pass before its first token.
const LONG_DELAY: Duration = Duration::from_millis(2_500);

/// The output to expect of a call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OutputPlan {
    pub likely: Guess,
    /// What to keep room for. The first replies to finish are the shortest, so it may be far more.
    pub allowed: f64,
    /// What it cannot exceed.
    pub most: f64,
    /// A like reply has finished.
    pub is_measured: bool,
    /// Its caller would rather wait than be wrong about it.
    pub is_cautious: bool,
}

pub(super) fn longest_reply(request: &Request) -> f64 {
    let turns = if request.prompt.hidden_tokens > 0.0 { SERVER_TOOL_TURNS } else { 1.0 };
    turns * request.max_tokens.map_or(LONGEST_REPLY, |most| most as f64)
}

/// The replies to one kind of call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Replies {
    lengths: Average,
    finished: f64,
    unfinished: f64,
    /// What those have produced so far.
    unfinished_output: f64,
}

impl Replies {
    pub fn count_unfinished(&mut self, calls: f64, output: f64) {
        self.unfinished = (self.unfinished + calls).max(0.0);
        self.unfinished_output =
            if self.unfinished > 0.0 { (self.unfinished_output + output).max(0.0) } else { 0.0 };
    }

    pub fn learn(&mut self, tokens: f64) {
        self.lengths.add(tokens);
        self.finished += 1.0;
    }

    /// A cautious plan takes each reply that has not finished to be as long as `max_tokens`.
    pub fn plan(&self, request: &Request, is_cautious: bool) -> OutputPlan {
        let most = longest_reply(request);
        let max_tokens = request.max_tokens.map_or(LONGEST_REPLY, |most| most as f64);
        let Guess { tokens, variance } = self.lengths.guess().unwrap_or(FIRST_GUESS);
        let likely = Guess { tokens: tokens.min(most), variance: variance.min(most * most / 4.0) };
        let allowed = match self.finished {
            0.0 if is_cautious => max_tokens,
            0.0 => tokens.max(2.0 * self.unfinished_output / self.unfinished.max(1.0)),
            finished if is_cautious => {
                let unseen = self.unfinished / (self.unfinished + finished);
                tokens + (max_tokens - tokens).max(0.0) * unseen.powi(2)
            }
            finished => (tokens + self.unfinished_output / finished).min(MOST_UNSEEN * tokens),
        };
        OutputPlan { likely, allowed: allowed.min(most), most, is_measured: self.finished > 0.0, is_cautious }
    }
}

/// Fits `duration = delay + tokens ÷ speed`.
#[derive(Debug)]
pub(crate) struct Pace {
    /// To the first token.
    pub delay: Duration,
    pub speed: Rate,
    /// The squared relative error of `produced`.
    pub scatter: f64,
    tokens: Average,
    seconds: Average,
    covariance: f64,
    /// Real output ÷ what its stream suggested.
    stream_ratio: Average,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            delay: Duration::ZERO,
            speed: ASSUMED_SPEED,
            scatter: 0.3 * 0.3,
            tokens: Average::default(),
            seconds: Average::default(),
            covariance: 0.0,
            stream_ratio: Average::default(),
        }
    }
}

impl Pace {
    /// Short replies are mostly delay, so they leave open how fast a long one will be.
    pub fn speed_of(&self, plan: &OutputPlan) -> Rate {
        if plan.is_measured || !plan.is_cautious {
            return self.speed;
        }
        let highest = Rate::of(self.tokens.mean.max(1.0), self.mean_duration().saturating_sub(LONG_DELAY));
        self.speed.max(highest.min(HIGH_SPEED))
    }

    pub fn produced(&self, age: Duration) -> f64 {
        self.speed.over(age.saturating_sub(self.delay))
    }

    pub fn duration(&self, tokens: f64) -> Duration {
        self.delay + self.speed.time_for(tokens)
    }

    /// What to multiply a stream's own count by, and the squared relative error of the result.
    pub fn stream_correction(&self) -> (f64, f64) {
        let Average { count, mean, variance } = self.stream_ratio;
        let unseen = 0.2 * 0.2 / f64::from(count + 1).powi(2);
        if count == 0 { (1.0, unseen) } else { (mean, variance / (mean * mean) + unseen) }
    }

    pub fn learn_stream(&mut self, real: f64, suggested: f64) {
        self.stream_ratio.add((real / suggested.max(1.0)).clamp(0.1, 100.0));
    }

    pub fn mean_duration(&self) -> Duration {
        seconds(self.seconds.mean)
    }

    pub(super) fn learn(&mut self, tokens: f64, duration: Duration) {
        let error = (self.produced(duration) - tokens) / tokens.max(self.tokens.mean).max(1.0);
        let deviations = (tokens - self.tokens.mean) * (duration.as_secs_f64() - self.seconds.mean);
        self.tokens.add(tokens);
        self.seconds.add(duration.as_secs_f64());
        let weight = 1.0 / f64::from(self.tokens.count);
        self.covariance = (1.0 - weight) * (self.covariance + weight * deviations);
        self.scatter += 0.1 * ((error * error).min(1.0) - self.scatter);

        let mean_tokens = self.tokens.mean.max(1.0);
        let mean_seconds = self.seconds.mean.max(1e-6);
        // Replies of one length cannot tell delay from speed; the ridge then puts all down to speed.
        let ridge = (0.1 * mean_tokens).powi(2);
        let slope = (self.covariance + ridge * mean_seconds / mean_tokens) / (self.tokens.variance + ridge);
        let delay = (mean_seconds - slope * mean_tokens).clamp(0.0, 0.8 * mean_seconds);
        self.delay = seconds(delay);
        self.speed = Rate::per_second((mean_tokens / (mean_seconds - delay)).clamp(1.0, 5000.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::SECOND;

    #[test]
    fn delay_and_speed_are_told_apart() {
        let mut pace = Pace::default();
        for tokens in [100.0, 500.0, 250.0, 900.0, 50.0].repeat(4) {
            pace.learn(tokens, seconds(2.0 + tokens / 100.0));
        }
        assert!((pace.delay.as_secs_f64() - 2.0).abs() < 0.1, "{pace:?}");
        assert!((pace.speed.over(SECOND) - 100.0).abs() < 2.0, "{pace:?}");
    }
}
