//! How a run is going: a bar on a terminal, and now and then a line in a log.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use paceline_core::{Cause, Dimension};
use paceline_journal::text::{dollars, number, printable, span};
use serde_json::Value;
use tokio::sync::watch;

use super::{results::Results, summary::Summary};
use crate::{
    admin::{BudgetView, PoolView},
    session::ask_status,
    state::State,
};

/// Rates are taken over this many seconds.
const REMEMBERED_SECONDS: usize = 30;
const LOG_EVERY: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(1);
const MOST_ERRORS_SHOWN: usize = 5;
const LONGEST_ERROR: usize = 300;

pub struct Progress {
    bar: ProgressBar,
    pools: watch::Receiver<Arc<[PoolView]>>,
    /// The time, the results, the output tokens and the pools.
    samples: VecDeque<(Instant, usize, u64, Arc<[PoolView]>)>,
    logged: Instant,
    errors: usize,
}

impl Progress {
    pub fn new(requests: usize, left: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}\n{wide_msg}")?;
        let bar = ProgressBar::new(requests as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_position((requests - left) as u64);
        let pools = watch::channel(Arc::default()).1;
        Ok(Self { bar, pools, samples: VecDeque::new(), logged: Instant::now(), errors: 0 })
    }

    /// Keeps asking the gateway what the calls of these pools wait for.
    pub async fn watch(&mut self, state: State, pools: Vec<Arc<str>>) {
        let ask = async move || {
            let all = ask_status(&state).await.map(|(_, status)| status.pools).unwrap_or_default();
            all.into_iter().filter(|pool| pools.contains(&pool.pool)).collect()
        };
        let sender;
        (sender, self.pools) = watch::channel(ask().await);
        tokio::spawn(async move {
            while !sender.is_closed() {
                tokio::time::sleep(ASK_EVERY).await;
                sender.send_replace(ask().await);
            }
        });
    }

    pub fn show(&mut self, results: &Results, in_flight: usize, is_paused: bool, summary: &Summary) {
        let output_tokens = summary.output_tokens;
        let now = Instant::now();
        let done = results.succeeded + results.errored;
        let pools = self.pools.borrow().clone();
        self.samples.push_back((now, done, output_tokens, pools.clone()));
        if self.samples.len() > REMEMBERED_SECONDS {
            self.samples.pop_front();
        }
        let (then, done_then, tokens_then, ref pools_then) = self.samples[0];
        let busiest = pools.iter().max_by_key(|pool| pool.waiting);
        let mut parts =
            vec![format!("binding: {}", busiest.and_then(|pool| pool.binding).map_or("none", Cause::name))];
        // Results from Message Batches come all at once, and say nothing of the pace.
        if done > done_then && summary.at_batches == 0 {
            let calls = (done - done_then) as f64;
            let seconds = (now - then).as_secs_f64();
            let [rate, tokens] =
                [calls, (output_tokens - tokens_then) as f64].map(|n| number(60.0 * n / seconds));
            let pool_then = pools_then.iter().find(|then| {
                busiest.is_some_and(|now| (&now.organization, &now.pool) == (&then.organization, &then.pool))
            });
            let [before, after] = [pool_then, busiest].map(|pool| pool.map_or(&[][..], |pool| &pool.budgets));
            let tokens_so_far = [summary.input_tokens, output_tokens].map(|tokens| tokens as f64);
            let left = seconds_left(results.left() as f64, calls, seconds, tokens_so_far, before, after);
            parts.push(format!("{} left", span(left)));
            parts.push(format!("{rate} calls and {tokens} output tokens a minute"));
        }
        parts.push(format!("{in_flight} in flight"));
        parts.extend(is_paused.then(|| "paused while calls fail".into()));
        parts.extend(
            (summary.at_batches > 0)
                .then(|| format!("{} at Message Batches", number(summary.at_batches as f64))),
        );
        parts.extend(summary.spending.cost_usd.map(|cost| format!("{} spent", dollars(cost))));
        parts.extend((results.errored > 0).then(|| format!("{} errored", results.errored)));
        let state = parts.join("; ");
        if self.bar.is_hidden() && now - self.logged >= LOG_EVERY {
            self.logged = now;
            say!("paceline: {} of {}; {state}", number(done as f64), number((done + results.left()) as f64));
        }
        self.bar.set_position(done as u64);
        self.bar.set_message(state);
    }

    /// Shows the first few, so that a mistake in every line is seen at once.
    pub fn report_error(&mut self, line: u64, id: &str, error: &str) {
        self.errors += 1;
        if self.errors <= MOST_ERRORS_SHOWN {
            self.say(&format!("line {line} ({id}) errored: {}", message_of(error)));
        } else if self.errors == MOST_ERRORS_SHOWN + 1 {
            self.say("further errors are only in the results");
        }
    }

    pub fn say(&self, text: &str) {
        self.bar.suspend(|| {
            say!("paceline: {}", printable(text));
        });
    }
}

pub fn message_of(error: &str) -> String {
    let error: Value = serde_json::from_str(error).unwrap_or_default();
    let message = error["error"]["message"].as_str().unwrap_or_default();
    message[..message.floor_char_boundary(LONGEST_ERROR)].into()
}

/// Given that `calls` were done in the last `seconds`. What they took from a budget's store cannot be taken
/// twice, so it counts as the time that it needs to refill. A budget counts as full until a reply shows it, though an
/// earlier run may have emptied it, so no more of its fall counts than this run's `input` and `output` explain.
fn seconds_left(
    left: f64,
    calls: f64,
    seconds: f64,
    [input, output]: [f64; 2],
    before: &[BudgetView],
    now: &[BudgetView],
) -> f64 {
    let times = left / calls;
    let at_refill = |budget: &BudgetView| {
        let spent = match budget.dimension {
            Dimension::Requests => return 60.0 * (left / budget.limit - budget.headroom),
            Dimension::InputTokens => input,
            Dimension::OutputTokens => output,
            Dimension::Tokens => input + output,
        };
        let earlier =
            before.iter().find(|it| (it.dimension, &it.workspace) == (budget.dimension, &budget.workspace));
        let full = budget.burst_seconds.map_or(1.0, |seconds| seconds / 60.0);
        let fall = earlier.map_or(full, |earlier| earlier.headroom) - budget.headroom;
        let taken = fall.min(spent / budget.limit - seconds / 60.0);
        times * (seconds + 60.0 * taken) - 60.0 * budget.headroom
    };
    now.iter().map(at_refill).fold(times * seconds, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn input(headroom: f64) -> [BudgetView; 1] {
        let (dimension, limit) = (Dimension::InputTokens, 200_000.0);
        [BudgetView {
            dimension,
            limit,
            headroom,
            is_binding: true,
            outside_share: 0.0,
            ramp_allowance: None,
            debt: 0.0,
            throttle: None,
            burst_seconds: None,
            workspace: None,
        }]
    }

    #[test]
    fn the_time_left_is_at_the_rate_of_refill_and_not_of_the_opening_burst() {
        // 1,000 calls of 500 tokens, and 400 a minute: the last leaves after 90 s.
        let left = |done: f64, seconds, headroom| {
            seconds_left(1_000.0 - done, done, seconds, [500.0 * done, 0.0], &[], &input(headroom)).round()
        };
        assert_eq!([left(220.0, 3.0, 0.5), left(500.0, 15.0, 0.0)], [87.0, 75.0]);
        assert_eq!(seconds_left(400.0, 200.0, 30.0, [1e5, 0.0], &input(0.0), &input(0.0)), 60.0);
        assert_eq!(seconds_left(400.0, 200.0, 30.0, [1e5, 0.0], &input(1.0), &input(1.0)), 60.0);
        let requests = input(0.0).map(|it| BudgetView { dimension: Dimension::Requests, limit: 600.0, ..it });
        assert_eq!(seconds_left(600.0, 50.0, 3.0, [0.0, 0.0], &[], &requests), 60.0);
    }

    #[test]
    fn a_resumed_run_is_not_charged_for_the_budget_that_the_last_one_emptied() {
        for before in [&[][..], &input(1.0)] {
            assert_eq!(seconds_left(400.0, 100.0, 15.0, [50_000.0, 0.0], before, &input(0.0)), 60.0);
        }
    }
}
