//! The runs of one draw: the sender on trial, and what it is held against.

use paceline_emulator::{Admission, RefusalKind, RetryAfter};

use super::{Draw, Family, Target};
use crate::{Fleet, Report, Sender, Setup, simulate};

/// About what the order of calls changes in how full a window gets.
const SLIVER: f64 = 0.02;

pub struct Runs {
    pub tried: Report,
    /// The direct client that retries without end.
    pub direct: Report,
    /// The ideal with no debt, where output binds.
    pub ideal: Option<Report>,
    /// A first-come line that sees the limiter, where the time target is missed. It tells a poor pacer from
    /// a draw in which the baseline's order of calls was lucky.
    pub oracle: Option<Report>,
}

impl Runs {
    pub fn of(draw: &Draw, sender: Sender) -> Self {
        let (mut runs, setup) = Self::baselines(draw);
        runs.tried = simulate(&draw.setup, sender);
        if runs.misses_time(draw) {
            runs.oracle = Some(simulate(&setup, Sender::Oracle));
        }
        runs
    }

    /// With nothing on trial yet. The set-up is the baseline's.
    fn baselines(draw: &Draw) -> (Self, Setup) {
        let mut setup = Setup { fleet: Fleet::even(1, None), keeps_timeline: false, ..draw.setup.clone() };
        let direct = simulate(&setup, Sender::EndlessRetries);
        let compares_times = matches!(draw.family, Family::Limited | Family::Interactive | Family::Timeouts);
        let mut ideal = None;
        if compares_times && output_binds(&direct) {
            forbid_debt(&mut setup);
            ideal = Some(simulate(&setup, Sender::EndlessRetries));
        }
        (Self { tried: Report::default(), direct, ideal, oracle: None }, setup)
    }

    fn misses_time(&self, draw: &Draw) -> bool {
        self.figures(draw).iter().any(|figure| figure.target == Target::Time && !figure.is_met())
    }

    pub fn baseline(&self) -> &Report {
        self.ideal.as_ref().unwrap_or(&self.direct)
    }
}

/// Whether the work ends so near a window's edge that the order of a few calls decides a whole minute: even
/// the oracle misses the time target once it gives up a sliver of the limits.
pub(super) fn ends_at_an_edge(draw: &Draw) -> bool {
    let (mut runs, mut setup) = Runs::baselines(draw);
    let api = &mut setup.api;
    let always_set =
        [&mut api.rpm, &mut api.itpm, &mut api.otpm, &mut api.input_ramp_floor, &mut api.output_ramp_floor];
    for limit in always_set.into_iter().chain(&mut api.input_ramp_step).chain(&mut api.output_ramp_step) {
        *limit = (*limit as f64 * (1.0 - SLIVER)).round() as u64;
    }
    runs.tried = simulate(&setup, Sender::Oracle);
    runs.misses_time(draw)
}

fn output_binds(direct: &Report) -> bool {
    let is_for_output = |kind| matches!(kind, RefusalKind::OutputTokens | RefusalKind::OutputRamp);
    direct.api.deepest_output_debt > 0
        || direct.refused.iter().any(|it| !it.is_fault && is_for_output(it.kind))
}

/// Each call goes once its whole real output is in the budget, and is told truly when that will be.
fn forbid_debt(setup: &mut Setup) {
    setup.states_true_output = true;
    setup.api.reserve_max_tokens = true;
    setup.api.admission = Admission::Strict;
    setup.api.retry_after = RetryAfter::True;
    setup.api.ramp_retry_after = RetryAfter::True;
}
