//! How a run is going: a bar on a terminal, and now and then a line in a log.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use paceline_core::Cause;
use paceline_journal::diagnosis::{number, span};
use serde_json::Value;
use tokio::sync::watch;

use super::results::Results;
use crate::{lines::printable, sessions::ask_status, state::State};

/// Rates are taken over this many seconds, so that the first full bucket is soon forgotten.
const REMEMBERED_SECONDS: usize = 30;
const LOG_EVERY: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(1);
const MOST_ERRORS_SHOWN: usize = 5;
const LONGEST_ERROR: usize = 300;

pub struct Progress {
    bar: ProgressBar,
    binding: watch::Receiver<Option<Cause>>,
    /// The time, the results and the output tokens.
    samples: VecDeque<(Instant, usize, u64)>,
    logged: Instant,
    errors: usize,
}

impl Progress {
    pub fn new(requests: usize, left: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}\n{wide_msg}")?;
        let bar = ProgressBar::new(requests as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let (bar, binding) = (bar.with_position((requests - left) as u64), watch::channel(None).1);
        Ok(Self { bar, binding, samples: VecDeque::new(), logged: Instant::now(), errors: 0 })
    }

    /// Keeps asking the gateway what the calls of these pools wait for.
    pub fn watch(&mut self, state: State, pools: Vec<Arc<str>>) {
        let sender;
        (sender, self.binding) = watch::channel(None);
        tokio::spawn(async move {
            while !sender.is_closed() {
                tokio::time::sleep(ASK_EVERY).await;
                let Some((_, status)) = ask_status(&state).await else { continue };
                let ours = status.pools.iter().filter(|pool| pools.contains(&pool.pool));
                sender.send_replace(ours.max_by_key(|pool| pool.waiting).and_then(|pool| pool.binding));
            }
        });
    }

    pub fn show(&mut self, results: &Results, in_flight: usize, output_tokens: u64) {
        let (now, done) = (Instant::now(), results.succeeded + results.errored);
        self.samples.push_back((now, done, output_tokens));
        if self.samples.len() > REMEMBERED_SECONDS {
            self.samples.pop_front();
        }
        let (then, done_then, tokens_then) = self.samples[0];
        let mut parts = vec![format!("binding: {}", self.binding.borrow().map_or("none", Cause::name))];
        if done > done_then {
            let (calls, seconds) = ((done - done_then) as f64, (now - then).as_secs_f64());
            let [rate, tokens] =
                [calls, (output_tokens - tokens_then) as f64].map(|n| number(60.0 * n / seconds));
            parts.push(format!("{} left", span(results.left() as f64 * seconds / calls)));
            parts.push(format!("{rate} calls and {tokens} output tokens a minute"));
        }
        parts.push(format!("{in_flight} in flight"));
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
            let error: Value = serde_json::from_str(error).unwrap_or_default();
            let message = error["error"]["message"].as_str().unwrap_or_default();
            let message = &message[..message.floor_char_boundary(LONGEST_ERROR)];
            self.say(&format!("line {line} ({id}) errored: {message}"));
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
