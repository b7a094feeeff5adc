//! What one flow's waiting calls will cost on average.

use super::call::Call;
use crate::{amounts::Amounts, estimate::Average};

/// The mean of fewer calls than this may be that of one very large call, and would have others turned away.
const TELLING_CALLS: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct Costs {
    /// Earlier calls that are still running are the longest of another job.
    first_position: u64,
    /// As estimated on arrival. Unlike those that have finished, these include all that wait.
    expected_input: Average,
    input_error: Average,
    output: Average,
    /// By like calls that came before, until enough of these have finished.
    expected_output: Option<f64>,
}

impl Costs {
    pub fn starting_at(first_position: u64) -> Self {
        Self { first_position, ..Self::default() }
    }

    pub fn expect(&mut self, input: f64, output: Option<f64>) {
        self.expected_input.add_evenly(input);
        self.expected_output = output.or(self.expected_output);
    }

    pub fn learn(&mut self, call: &Call, spent: Amounts) {
        if call.position >= self.first_position {
            self.input_error.add_evenly(spent.input - call.expected_input);
            self.output.add_evenly(spent.output);
        }
    }

    pub fn typical(&self) -> Amounts {
        let error = if self.input_error.count >= TELLING_CALLS { self.input_error.mean } else { 0.0 };
        let input = (self.expected_input.mean + error).max(0.0);
        let expected_output = self.expected_output.filter(|_| self.output.count < TELLING_CALLS);
        Amounts { requests: 1.0, input, output: expected_output.unwrap_or(self.output.mean) }
    }
}
