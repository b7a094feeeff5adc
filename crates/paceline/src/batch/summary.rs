//! What a run says as it starts and as it ends.

use std::{fmt, process::ExitCode, time::Duration};

use paceline_claude::Bill;
use paceline_core::Tokens;
use paceline_journal::text::{count, dollars, number, printable, span};
use serde::Serialize;

use super::{input::Input, message::UNAPPLIED, results::Results};
use crate::spending::Spending;

/// 1 is an error before the run, and 2 one in the command line.
const SOME_ERRORED: u8 = 3;
const STOPPED: u8 = 4;

/// Why a run ended with requests left.
#[derive(Serialize)]
pub struct Stop {
    cause: &'static str,
    message: String,
}

impl Stop {
    pub fn new(cause: &'static str, message: &str) -> Self {
        Self { cause, message: printable(message) }
    }

    pub fn gateway_gone() -> Self {
        Self::new("gateway_stopped", "")
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause.replace('_', " "))?;
        if self.message.is_empty() { Ok(()) } else { write!(f, " ({})", self.message.trim_end_matches('.')) }
    }
}

#[derive(Default, Serialize)]
pub struct Summary {
    /// These four are of the whole file, and the rest of this run.
    requests: usize,
    succeeded: usize,
    errored: usize,
    remaining: usize,
    already_done: usize,
    /// In flight when the last run ended.
    sent_again: usize,
    /// In flight when this one did.
    pub to_send_again: usize,
    pub retries: u64,
    pub exhausted: u64,
    pub with_unapplied_deltas: u64,
    /// Cached or not.
    pub input_tokens: u64,
    pub output_tokens: u64,
    #[serde(flatten)]
    pub spending: Spending,
    /// Of the results that earlier runs had written.
    pub earlier_cost_usd: f64,
    /// Results that came from Message Batches, and the requests that are still there.
    pub via_batches: u64,
    pub at_batches: usize,
    seconds: f64,
    /// Past the time that `--by` set.
    pub seconds_late: Option<f64>,
    pub stopped: Option<Stop>,
}

impl Summary {
    pub fn new(input: &Input, results: &Results) -> Self {
        let requests = input.count();
        let sent_again = results.lost;
        Self { requests, already_done: requests - results.left(), sent_again, ..Self::default() }
    }

    pub fn announce(&self, results: &Results, cost: Option<String>) {
        let requests = count(self.requests as u64, "request");
        let name = &results.name;
        if self.already_done + self.sent_again == 0 {
            let cost = cost.map(|cost| format!(", which should cost {cost}")).unwrap_or_default();
            say!("paceline: checked {requests}{cost}; results go to {name}");
        } else {
            let done = number(self.already_done as f64);
            let again = count(self.sent_again as u64, "call");
            let in_flight = match self.sent_again {
                0 => String::new(),
                _ => format!("; sending again {again} that had been in flight"),
            };
            say!("paceline: resuming {name}: {done} of {requests} done{in_flight}");
        }
    }

    pub fn count(&mut self, tokens: Tokens, bill: Option<Bill>, is_marked: bool) {
        self.input_tokens = self.input_tokens.saturating_add(tokens.prompt());
        self.output_tokens = self.output_tokens.saturating_add(tokens.output);
        self.spending += Spending {
            // A reply that states no usage lacks no price.
            cost_usd: bill.map(|bill| bill.cost).or((tokens == Tokens::default()).then_some(0.0)),
            auto_cache_calls: is_marked.into(),
            auto_cache_read_tokens: if is_marked { tokens.cache_read } else { 0 },
            auto_cache_saved_usd: bill.filter(|_| is_marked).map_or(0.0, |bill| bill.saved_by_cache),
        };
    }

    pub fn close(&mut self, results: &Results, elapsed: Duration) {
        self.succeeded = results.succeeded;
        self.errored = results.errored;
        self.remaining = results.left();
        self.seconds = elapsed.as_secs_f64();
        // A stop that cost nothing is no news, unless the results may not be on the disk.
        self.stopped.take_if(|stop| self.remaining == 0 && stop.cause != "cannot_write");
    }

    pub fn exit_code(&self) -> ExitCode {
        match self {
            Self { stopped: Some(_), .. } | Self { remaining: 1.., .. } => STOPPED.into(),
            Self { errored: 1.., .. } => SOME_ERRORED.into(),
            _ => ExitCode::SUCCESS,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [succeeded, errored, remaining] =
            [self.succeeded, self.errored, self.remaining].map(|n| number(n as f64));
        let requests = count(self.requests as u64, "request");
        writeln!(f, "{requests}: {succeeded} succeeded, {errored} errored, {remaining} remaining.")?;
        let [input, output] = [self.input_tokens, self.output_tokens].map(|tokens| number(tokens as f64));
        write!(f, "This run took {} and used {input} input and {output} output tokens.", span(self.seconds))?;
        if self.spending.cost_usd != Some(0.0) {
            write!(f, "\n{}", self.spending)?;
        }
        if self.earlier_cost_usd > 0.0 {
            write!(f, "\nThe results of earlier runs cost {}.", dollars(self.earlier_cost_usd))?;
        }
        if let Some(late) = self.seconds_late {
            write!(f, "\nIt ended {} after the time that --by set.", span(late))?;
        }
        if self.via_batches > 0 {
            write!(f, "\n{} came from Message Batches.", count(self.via_batches, "result"))?;
        }
        if self.retries > 0 {
            write!(
                f,
                "\nIt retried interrupted calls {}; each may have been billed.",
                count(self.retries, "time")
            )?;
        }
        if self.exhausted > 0 {
            write!(
                f,
                "\n{} ran out of attempts; see `paceline dead-letters list`.",
                count(self.exhausted, "call")
            )?;
        }
        if self.with_unapplied_deltas > 0 {
            let results = count(self.with_unapplied_deltas, "result");
            write!(f, "\nParts of {results} could not be put together, and are kept under \"{UNAPPLIED}\".")?;
        }
        if self.errored > 0 {
            write!(f, "\nAdd --retry-failed to send the errored requests again.")?;
        }
        if let Some(stop) = &self.stopped {
            let next = match stop.cause {
                "cancelled" if stop.message.is_empty() => "Run it without --cancel",
                "max_cost" | "bad_upstream" | "unproven_batch" => "Then run it again",
                "bad_key" | "spend_cap" => "Once that is settled, run the same command",
                _ => "Run the same command",
            };
            write!(f, "\nStopped: {stop}. {next} to resume.")?;
        }
        if self.to_send_again > 0 {
            write!(
                f,
                " That will send again {} that may have run.",
                count(self.to_send_again as u64, "call")
            )?;
        }
        if self.at_batches > 0 && self.stopped.as_ref().is_none_or(|stop| stop.cause != "unproven_batch") {
            let requests = count(self.at_batches as u64, "request");
            write!(
                f,
                "\nMessage Batches goes on with {requests}, and bills those that finish. To cancel them, add --cancel."
            )?;
        }
        Ok(())
    }
}
