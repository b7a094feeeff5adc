//! The best that the API's true limits allow, worked out from its settings and not from any run of
//! our code.

use paceline_emulator::{RampWindow, Settings};

use crate::{Report, Setup, report::Admission};

struct Budget {
    per_minute: f64,
    depth: f64,
    /// The first minute's allowance, and the step.
    ramp: Option<(f64, f64)>,
}

fn budgets(api: &Settings) -> [Budget; 3] {
    let budget = |limit: u64, burst_seconds: f64, floor: u64, step: Option<u64>| Budget {
        per_minute: limit as f64,
        depth: (limit as f64 * burst_seconds / 60.0).max(1.0),
        ramp: step.map(|step| (floor.max(step) as f64, step as f64)),
    };
    [
        budget(api.rpm, api.request_burst_seconds, 0, None),
        budget(api.itpm, api.token_burst_seconds, api.input_ramp_floor, api.input_ramp_step),
        budget(api.otpm, api.token_burst_seconds, api.output_ramp_floor, api.output_ramp_step),
    ]
}

impl Budget {
    /// Seconds until `work` can have been spent. The first minute is `head_start` seconds short.
    fn time_for(&self, mut work: f64, head_start: f64) -> f64 {
        let mut ramping: f64 = 0.0;
        if let Some((mut allowance, step)) = self.ramp {
            while allowance < self.per_minute && work > allowance {
                work -= allowance;
                allowance += step;
                ramping += 60.0;
            }
            ramping = (ramping - head_start).max(0.0);
        }
        ramping + 60.0 * (work - self.depth).max(0.0) / self.per_minute
    }
}

/// The least time to the last admission of the calls that were admitted, with no debt.
pub(crate) fn time(setup: &Setup, report: &Report) -> f64 {
    let head_start =
        if setup.api.ramp_window == RampWindow::Calendar { setup.start.as_secs_f64() % 60.0 } else { 0.0 };
    let last = report.admissions.last().map_or(0.0, |last| last.at);
    let sum = |amount: &dyn Fn(&Admission) -> f64| report.admissions.iter().map(amount).sum::<f64>();
    // Output and slots go on being used after the last admission. Of that output, only what outruns
    // the refill had to be in the bucket by then.
    let done_by = |call: &Admission, time: f64| ((time - call.at) / call.duration).min(1.0);
    let running: Vec<_> = report.admissions.iter().filter(|call| done_by(call, last) < 1.0).collect();
    let overrun = |end: f64| {
        let produced = running.iter().map(|call| call.cost[2] * (done_by(call, end) - done_by(call, last)));
        produced.sum::<f64>() - (end - last) * setup.api.otpm as f64 / 60.0
    };
    let overrun = running.iter().map(|call| overrun(call.at + call.duration)).fold(0.0, f64::max);
    let output = sum(&|call| call.cost[2] * done_by(call, last)) + overrun;
    let work = [sum(&|call| call.cost[0]), sum(&|call| call.cost[1]), output];
    let slots = setup
        .api
        .concurrency
        .map_or(0.0, |cap| sum(&|call| call.duration * done_by(call, last)) / cap as f64);
    let budgets = budgets(&setup.api);
    (0..3)
        .map(|index| budgets[index].time_for(work[index] + report.outside[index], head_start))
        .fold(slots, f64::max)
}

/// The share of the binding budget that had been used by `until`, its first filling included.
pub(crate) fn share_used(setup: &Setup, report: &Report, until: f64) -> f64 {
    let used = |(index, budget): (usize, &Budget)| {
        let admitted = report.admissions.iter().filter(|admission| admission.at <= until);
        admitted.map(|admission| admission.cost[index]).sum::<f64>()
            / (budget.depth + budget.per_minute * until / 60.0)
    };
    budgets(&setup.api).iter().enumerate().map(used).fold(0.0, f64::max)
}

/// The mean wait in a first-come queue that knows every limit, and charges each call its true cost.
pub(crate) fn mean_wait(setup: &Setup) -> f64 {
    let budgets = budgets(&setup.api);
    let mut levels = budgets.each_ref().map(|budget| budget.depth);
    let mut now = 0.0;
    let mut waited = 0.0;
    for job in setup.jobs() {
        let cost = [1.0, job.input() as f64, job.output as f64];
        let ready = |index: usize| {
            now + 60.0 * (cost[index].min(budgets[index].depth) - levels[index]) / budgets[index].per_minute
        };
        let start = (0..3).map(ready).fold(job.at.max(now), f64::max);
        for (index, budget) in budgets.iter().enumerate() {
            levels[index] =
                (levels[index] + budget.per_minute * (start - now) / 60.0).min(budget.depth) - cost[index];
        }
        now = start;
        waited = waited + start - job.at;
    }
    waited / setup.jobs().count() as f64
}
