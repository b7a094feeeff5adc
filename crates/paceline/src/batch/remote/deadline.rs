//! `--by`: how long requests would take directly, and so when to stop counting on Message Batches.

use std::time::{Duration, SystemTime};

use jiff::{Span, SpanRelativeTo, Timestamp, ZonedDateTime, civil};
use paceline_claude::{Models, Tier};
use paceline_core::{Dimension, Tokens};

use super::oversize::Oversize;
use crate::{admin::PoolView, batch::input::Input, cli::period::time_of_day};

/// For estimates that err, refusals and retries.
const PADDING: f64 = 1.15;
/// For a cancellation to take effect and its results to be fetched: this share of the whole time, within these bounds.
const CANCEL_SHARE: f64 = 0.1;
const CANCEL_SECONDS: (f64, f64) = (3.0, 900.0);
/// Assumed until a direct reply has been timed.
const LONG_REPLY_SECONDS: f64 = 120.0;
/// Background calls leave the rest of a budget to others.
const USABLE_STORE: f64 = 0.8;

pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let time = next_time(text.trim(), &ZonedDateTime::now()).and_then(|time| time.try_into().ok());
    let time = time.ok_or("give a time such as 07:00 or 2027-03-01T07:00, or a duration such as 90m")?;
    if time > SystemTime::now() { Ok(time) } else { Err("that time has passed") }
}

fn next_time(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Some(clock) = time_of_day(&text.to_lowercase()) {
        let today = now.with().time(clock).build().ok()?;
        return Some(if today > *now { today } else { today.tomorrow().ok()? }.timestamp());
    }
    let duration = || text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    let after_duration =
        || now.timestamp().checked_add(duration().filter(|duration| duration.is_positive())?).ok();
    let local = || {
        Some(
            text.parse::<civil::DateTime>()
                .ok()?
                .to_zoned_datetime(now.time_zone().clone())
                .ok()?
                .timestamp(),
        )
    };
    text.parse().ok().or_else(after_duration).or_else(local)
}

/// What some requests ask of each pool.
#[derive(Clone)]
pub struct Work(Vec<Amounts>);

#[derive(Clone, Copy, Default)]
struct Amounts {
    requests: f64,
    input: f64,
    max_tokens: f64,
}

impl Work {
    pub fn of(input: &Input, rows: impl Iterator<Item = u32>) -> Self {
        let mut work = Self(vec![Amounts::default(); input.pools.len()]);
        rows.for_each(|row| work.add(input, row as usize, 1.0));
        work
    }

    /// With `times` of −1 it takes the row away.
    pub fn add(&mut self, input: &Input, row: usize, times: f64) {
        let amounts = &mut self.0[input.lane_of(row)];
        let demand = input.demand_of(row);
        amounts.requests += times;
        amounts.input += times * f64::from(demand.counted_input);
        amounts.max_tokens += times * f64::from(demand.max_tokens);
    }

    pub fn extend(&mut self, other: &Self) {
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            ours.requests += theirs.requests;
            ours.input += theirs.input;
            ours.max_tokens += theirs.max_tokens;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|amounts| amounts.requests == 0.0)
    }
}

#[derive(Clone, Copy, Default)]
struct Replies {
    count: f64,
    output: f64,
    prompt: f64,
    estimated_prompt: f64,
}

/// What the direct calls have left to do, and what their replies have shown.
pub struct Direct {
    pub backlog: Work,
    /// Some of the backlog can still be sent. Requests that have used up their tries cannot.
    pub is_working: bool,
    pub errors: usize,
    pub oversize: Oversize,
    /// For each pool.
    replies: Vec<Replies>,
    /// For each pool, the lowest that the vendor publishes.
    least_limits: Vec<Option<[u64; 3]>>,
    longest_reply: Duration,
}

impl Direct {
    pub fn new(input: &Input, models: &Models) -> Self {
        let backlog = Work::of(input, std::iter::empty());
        let replies = vec![Replies::default(); input.pools.len()];
        let least_limits =
            input.pools.iter().map(|pool| models.published_limits(pool, Tier::Start)).collect();
        Self {
            backlog,
            is_working: false,
            errors: 0,
            oversize: Oversize::default(),
            replies,
            least_limits,
            longest_reply: Duration::ZERO,
        }
    }

    pub fn on_result(&mut self, input: &Input, row: usize, is_success: bool) {
        self.backlog.add(input, row, -1.0);
        self.errors += usize::from(!is_success);
    }

    /// Gives whether Message Batches takes it over.
    pub fn on_oversize(&mut self, input: &Input, row: usize) -> bool {
        let is_taken = self.oversize.offer(row as u32);
        if is_taken {
            self.backlog.add(input, row, -1.0);
        }
        is_taken
    }

    pub fn on_reply(&mut self, input: &Input, row: usize, tokens: Tokens, took: Duration) {
        let replies = &mut self.replies[input.lane_of(row)];
        replies.count += 1.0;
        replies.output += tokens.output as f64;
        replies.prompt += tokens.prompt() as f64;
        replies.estimated_prompt += f64::from(input.demand_of(row).prompt);
        self.longest_reply = self.longest_reply.max(took);
    }

    /// The input and output tokens to expect. Few replies say little of their length, so that is set higher.
    fn tokens_of(&self, lane: usize, amounts: Amounts) -> (f64, f64) {
        let Replies { count, output, prompt, estimated_prompt } = self.replies[lane];
        if prompt == 0.0 {
            return (amounts.input, amounts.max_tokens);
        }
        let each = output / count * (1.0 + 1.0 / count.sqrt());
        (amounts.input * prompt / estimated_prompt.max(1.0), amounts.max_tokens.min(amounts.requests * each))
    }
}

/// How things stand at one moment. All in seconds.
pub struct TimeEstimate<'a> {
    direct: &'a Direct,
    /// For each of the input's pools, if the gateway knows it.
    pools: Vec<Option<&'a PoolView>>,
    /// Until the last direct call must leave.
    pub left: f64,
    /// What a cancellation takes.
    pub margin: f64,
    /// What a long reply takes.
    pub reply: f64,
}

impl<'a> TimeEstimate<'a> {
    /// `whole` is the time that there was at the start.
    pub fn new(
        left: Duration,
        whole: Duration,
        direct: &'a Direct,
        input: &Input,
        known: &'a [PoolView],
    ) -> Self {
        let pools = input.pools.iter().map(|name| known.iter().find(|pool| pool.pool == *name)).collect();
        let margin = (CANCEL_SHARE * whole.as_secs_f64()).clamp(CANCEL_SECONDS.0, CANCEL_SECONDS.1);
        // A resumed run may have had no direct reply.
        let reply = if direct.longest_reply.is_zero() {
            margin.min(LONG_REPLY_SECONDS)
        } else {
            direct.longest_reply.as_secs_f64()
        };
        Self { direct, pools, left: left.as_secs_f64() - 2.0 * reply, margin, reply }
    }

    /// At the limit, with nothing to spare.
    pub fn least_time(&self, work: &Work) -> f64 {
        self.time(work, 1.0, true)
    }

    /// A limit on requests may be enforced by the second, which shows only once it refuses a burst.
    pub fn safe_time(&self, work: &Work) -> f64 {
        self.time(work, PADDING, false)
    }

    /// Whether the direct calls would keep the limit in use for a while with so much work.
    pub fn is_kept_busy_by(&self, work: &Work) -> bool {
        self.least_time(work) > self.direct.longest_reply.as_secs_f64() + CANCEL_SECONDS.0
    }

    fn time(&self, work: &Work, padding: f64, stores_requests: bool) -> f64 {
        let mut longest: f64 = 0.0;
        for (lane, (&amounts, pool)) in work.0.iter().zip(&self.pools).enumerate() {
            let (input, output) = self.direct.tokens_of(lane, amounts);
            let budgets = pool.map_or(&[][..], |pool| &pool.budgets);
            let is_untried = budgets.is_empty() && self.direct.replies[lane].count == 0.0;
            let assumed = self.direct.least_limits[lane].filter(|_| is_untried).into_iter().flatten();
            for (needed, limit) in [amounts.requests, input, output].into_iter().zip(assumed) {
                longest = longest.max(60.0 * (padding * needed / limit as f64 - USABLE_STORE));
            }
            for budget in budgets {
                let needed = match budget.dimension {
                    Dimension::Requests => amounts.requests,
                    Dimension::InputTokens => input,
                    Dimension::OutputTokens => output,
                    Dimension::Tokens => input + output,
                };
                let is_stored = stores_requests || budget.dimension != Dimension::Requests;
                let burst_seconds = budget.burst_seconds.unwrap_or(if is_stored { 60.0 } else { 0.0 });
                let minutes_in_store = budget.headroom.min(burst_seconds / 60.0);
                let ours = budget.limit * (1.0 - budget.outside_share).max(0.1);
                let per_minute = budget.ramp_allowance.map_or(ours, |allowance| allowance.min(ours));
                let minutes =
                    padding * needed / per_minute - (minutes_in_store - (1.0 - USABLE_STORE)).max(0.0);
                longest = longest.max(60.0 * minutes);
            }
        }
        longest
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::{Offset, TimeZone};

    use super::*;

    #[test]
    fn a_time_of_day_is_the_next_such_in_the_local_zone() {
        let now = "2027-03-01T20:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(Offset::constant(2)));
        let read = |text| next_time(text, &now).map(|time| time.to_string());
        for (text, expected) in [
            ("7:00", "2027-03-02T05:00:00Z"),
            ("7 AM", "2027-03-02T05:00:00Z"),
            ("23:30:15", "2027-03-01T21:30:15Z"),
            ("1h 30m", "2027-03-01T21:30:00Z"),
            ("2027-03-03 07:00", "2027-03-03T05:00:00Z"),
            ("2027-03-03T07:00:00Z", "2027-03-03T07:00:00Z"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(["", "7", "25:00", "-2h", "soon"].map(read), [const { None }; 5]);
    }
}
