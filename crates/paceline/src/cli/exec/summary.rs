//! How a command's calls fared. One that comes back after a refusal or a failure is the same call.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt,
    time::{Duration, Instant},
};

use paceline_claude::SHORT_RETRY_AFTER;
use paceline_core::{Cause, Digest};
use paceline_journal::diagnosis::limit_name;
use paceline_journal::text::{count, number, span};
use serde::Serialize;

use crate::{
    proxy::{CallEnding, Effort, Event, Unpaced},
    spending::Spending,
};

/// The part of its `retry-after` that has passed when a caller's own timer fires.
const EARLIEST_RETURN: f64 = 0.9;

#[derive(Default, Serialize)]
pub struct Summary {
    calls: u64,
    succeeded: u64,
    failed: u64,
    /// Those of the failed whose tenant had spent a budget.
    over_budget: u64,
    /// Turned away, and never sent again.
    lost: u64,
    /// Left by their callers.
    abandoned: u64,
    /// How often a gateway's death cut a call, whether or not it came back.
    cut: u64,
    /// How often a call was told to come back later.
    turned_away: u64,
    /// Attempts that the API refused or that failed, retried or not.
    refusals: u64,
    longest_wait_seconds: f64,
    seconds_waited: BTreeMap<Cause, f64>,
    /// Mostly for another call to cache their prompt.
    #[serde(skip)]
    seconds_waited_for_no_limit: f64,
    /// Requests by kind.
    unpaced: BTreeMap<String, u64>,
    /// Requests that the gateway itself refused, by its reason.
    declined: BTreeMap<String, u64>,
    /// The longest that a lost call had waited and was asked to wait.
    seconds_needed: f64,
    #[serde(flatten)]
    spending: Spending,
}

/// A call that has ended without success, unless it comes back.
struct Unfinished {
    ending: CallEnding,
    at: Instant,
    waited_seconds: f64,
}

impl Unfinished {
    /// Identical calls are legitimate, so a caller that counts no retries is known only by its punctuality.
    fn is_due_back(&self, now: Instant) -> bool {
        let CallEnding::TurnedAway { retry_after_seconds } = self.ending else { return false };
        now - self.at
            >= Duration::from_secs(retry_after_seconds).min(SHORT_RETRY_AFTER).mul_f64(EARLIEST_RETURN)
    }
}

#[derive(Default)]
pub struct Tally {
    summary: Summary,
    /// Oldest first.
    unfinished: HashMap<Digest, VecDeque<Unfinished>>,
}

impl Tally {
    pub fn add(&mut self, now: Instant, event: Event) {
        match event {
            Event::Arrived { request, sdk_retries } => self.on_arrival(now, request, sdk_retries),
            Event::Ended { request, ending, effort } => self.on_end(now, request, ending, effort),
            Event::Unpaced(kind) => *self.summary.unpaced.entry(kind).or_default() += 1,
            Event::Declined(reason) => *self.summary.declined.entry(reason).or_default() += 1,
            Event::Sent(_) | Event::NotRun { .. } | Event::Stopping => {}
        }
    }

    fn on_arrival(&mut self, now: Instant, request: Digest, sdk_retries: u32) {
        let earlier = self.unfinished.get_mut(&request);
        let has_returned = earlier
            .and_then(|calls| calls.pop_front_if(|call| sdk_retries > 0 || call.is_due_back(now)))
            .is_some();
        self.summary.calls += u64::from(!has_returned);
        if self.unfinished.get(&request).is_some_and(VecDeque::is_empty) {
            self.unfinished.remove(&request);
        }
    }

    fn on_end(&mut self, now: Instant, request: Digest, ending: CallEnding, effort: Effort) {
        let summary = &mut self.summary;
        summary.cut += u64::from(ending == CallEnding::Cut);
        let Effort { refusals, waited_seconds, waited_for, spending } = effort;
        summary.spending += spending;
        summary.refusals += u64::from(refusals);
        summary.longest_wait_seconds = summary.longest_wait_seconds.max(waited_seconds);
        match waited_for {
            Some(cause) => *summary.seconds_waited.entry(cause).or_default() += waited_seconds,
            // A shorter wait is only the spacing of a burst.
            None if waited_seconds < 1.0 => {}
            None => summary.seconds_waited_for_no_limit += waited_seconds,
        }
        summary.turned_away += u64::from(matches!(ending, CallEnding::TurnedAway { .. }));
        match ending {
            CallEnding::Succeeded => summary.succeeded += 1,
            _ => self.unfinished.entry(request).or_default().push_back(Unfinished {
                ending,
                at: now,
                waited_seconds,
            }),
        }
    }

    pub fn finish(self) -> Summary {
        let mut summary = self.summary;
        for call in self.unfinished.into_values().flatten() {
            if let CallEnding::TurnedAway { retry_after_seconds } = call.ending {
                summary.lost += 1;
                summary.seconds_needed =
                    summary.seconds_needed.max(call.waited_seconds + retry_after_seconds as f64);
            }
            let has_failed =
                matches!(call.ending, CallEnding::Failed | CallEnding::Cut | CallEnding::OverBudget);
            summary.failed += u64::from(has_failed);
            summary.over_budget += u64::from(call.ending == CallEnding::OverBudget);
        }
        summary.abandoned = summary.calls.saturating_sub(summary.succeeded + summary.failed + summary.lost);
        summary
    }
}

impl Summary {
    fn write_calls(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} succeeded", count(self.calls, "call"), number(self.succeeded as f64))?;
        if self.failed > 0 || self.lost + self.abandoned == 0 {
            write!(f, ", {} failed", number(self.failed as f64))?;
        }
        for (calls, fate) in [(self.lost, "lost"), (self.abandoned, "abandoned")] {
            if calls > 0 {
                write!(f, ", {} {fate}", number(calls as f64))?;
            }
        }
        write!(f, "; {} refused or failed upstream.", count(self.refusals, "attempt"))?;
        let longest = self.seconds_waited.iter().max_by(|a, b| a.1.total_cmp(b.1));
        let longest = longest.filter(|&(_, &seconds)| seconds >= self.seconds_waited_for_no_limit);
        if self.longest_wait_seconds >= 1.0 {
            let what = longest
                .map_or("another call, as when it caches their prompt", |(cause, _)| limit_name(*cause));
            write!(f, " Calls waited up to {}, mostly for {what}.", span(self.longest_wait_seconds))?;
        }
        if self.spending.cost_usd != Some(0.0) {
            write!(f, "\npaceline: {}", self.spending)?;
        }
        if self.lost > 0 {
            write!(
                f,
                "\npaceline: The lost calls were told to come back later, and never did. They were not sent or billed. \
                 They needed to wait at least {}: raise the client's retries, or its timeout and --deadline, or start \
                 fewer calls at once.",
                span(self.seconds_needed)
            )?;
        }
        if self.over_budget > 0 {
            write!(
                f,
                "\npaceline: {} failed unsent, because the tenant's budget is spent. `paceline status` shows the budgets.",
                count(self.over_budget, "call")
            )?;
        }
        if self.cut > 0 {
            write!(
                f,
                "\npaceline: The gateway died with {} open. Any that had reached the API may be billed, with no reply.",
                count(self.cut, "call")
            )?;
        }
        if self.abandoned > 0 {
            write!(
                f,
                "\npaceline: The client hung up on the abandoned calls. If it timed out, raise its timeout."
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.calls {
            0 if self.unpaced.is_empty() && self.declined.is_empty() => write!(
                f,
                "0 calls were paced. If the command did call the API, it did not use ANTHROPIC_BASE_URL."
            )?,
            0 => write!(f, "0 calls were paced.")?,
            _ => self.write_calls(f)?,
        }
        for (kind, &requests) in &self.unpaced {
            let warning =
                if kind == Unpaced::ChatCompletions.name() { ", which spends the same quota" } else { "" };
            write!(f, "\npaceline: Forwarded unpaced: {} to {kind}{warning}.", count(requests, "request"))?;
        }
        for (reason, &requests) in &self.declined {
            write!(f, "\npaceline: The gateway refused {}: {reason}.", count(requests, "request"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a second, the SDK's count of retries, and how that visit of one and the same request ends.
    fn counts(visits: &[(u64, u32, Option<CallEnding>)]) -> [u64; 5] {
        let (mut tally, began, request) = (Tally::default(), Instant::now(), Digest(1));
        for &(second, sdk_retries, ending) in visits {
            let now = began + Duration::from_secs(second);
            tally.add(now, Event::Arrived { request, sdk_retries });
            if let Some(ending) = ending {
                tally.add(now, Event::Ended { request, ending, effort: Effort::default() });
            }
        }
        let summary = tally.finish();
        [summary.calls, summary.succeeded, summary.failed, summary.lost, summary.abandoned]
    }

    #[test]
    fn a_spent_budget_is_named() {
        let mut tally = Tally::default();
        let request = Digest(1);
        tally.add(Instant::now(), Event::Arrived { request, sdk_retries: 0 });
        tally.add(
            Instant::now(),
            Event::Ended { request, ending: CallEnding::OverBudget, effort: Effort::default() },
        );
        let text = tally.finish().to_string();
        assert!(
            text.contains("1 failed;") && text.contains("1 call failed unsent, because the tenant's"),
            "{text}"
        );
    }

    #[test]
    fn a_wait_for_no_limit_is_not_blamed_on_one() {
        let mut tally = Tally::default();
        for (waited_seconds, waited_for) in [(9.0, None), (0.2, Some(Cause::Requests))] {
            let effort = Effort { waited_seconds, waited_for, ..Effort::default() };
            tally.add(Instant::now(), Event::Arrived { request: Digest(1), sdk_retries: 0 });
            tally.add(
                Instant::now(),
                Event::Ended { request: Digest(1), ending: CallEnding::Succeeded, effort },
            );
        }
        let text = tally.finish().to_string();
        assert!(text.contains("up to 9.0 s, mostly for another call"), "{text}");
    }

    #[test]
    fn a_call_is_counted_once_by_how_it_last_ended() {
        let away = Some(CallEnding::TurnedAway { retry_after_seconds: 400 });
        let cut = Some(CallEnding::Cut);
        let (done, failed) = (Some(CallEnding::Succeeded), Some(CallEnding::Failed));
        assert_eq!(counts(&[(0, 0, away), (1, 0, done)]), [2, 1, 0, 1, 0]);
        assert_eq!(counts(&[(0, 0, away), (59, 0, done)]), [1, 1, 0, 0, 0]);
        assert_eq!(counts(&[(0, 0, away), (1, 1, away), (2, 2, away)]), [1, 0, 0, 1, 0]);
        assert_eq!(counts(&[(0, 0, failed), (1, 1, done), (2, 0, failed)]), [2, 1, 1, 0, 0]);
        assert_eq!(counts(&[(0, 0, cut), (1, 1, done), (2, 0, cut), (3, 0, None)]), [3, 1, 1, 0, 1]);
    }
}
