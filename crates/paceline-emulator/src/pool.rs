//! All the limits on one model, and the decision whether a call fits them.

use std::{collections::HashMap, time::Duration};

use crate::{
    budget::{self, ABOVE_ZERO, Budget, Shape},
    gauges::Readings,
    hash, models,
    outside::Outside,
    ramp::Ramp,
    refusal::RefusalKind,
    settings::{Admission, Counting, Limits, Settings},
    stats::Stats,
};

#[derive(Debug)]
pub(crate) struct Pool {
    pub cache_minimum: u64,
    requests: Box<dyn Budget>,
    input: Box<dyn Budget>,
    output: Box<dyn Budget>,
    input_ramp: Option<Ramp>,
    output_ramp: Option<Ramp>,
    /// By the hash of the workspace's id. Empty when workspaces have no limit.
    workspaces: HashMap<u64, Box<dyn Budget>>,
    outside: Option<Outside>,
    outside_took: [f64; 3],
}

/// What a call is charged on admission, beside one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub input: u64,
    /// Stands for `input` in the budgets until the first token.
    pub estimated_input: u64,
    pub reserved_output: u64,
}

impl Pool {
    pub fn new(now: Duration, model: &str, settings: &Settings) -> Self {
        let ramp = |floor, step: Option<u64>| step.map(|step| Ramp::new(now, floor, step, settings));
        let requests = Shape {
            counting: settings.request_counting,
            limit: settings.rpm,
            burst_seconds: settings.request_burst_seconds,
        };
        let tokens = |limit| Shape {
            counting: settings.token_counting,
            limit,
            burst_seconds: settings.token_burst_seconds,
        };
        Self {
            cache_minimum: settings.cache_min_tokens.unwrap_or_else(|| models::cache_minimum(model)),
            requests: budget::full(now, requests, settings),
            input: budget::full(now, tokens(settings.itpm), settings),
            output: budget::full(now, tokens(settings.otpm), settings),
            input_ramp: ramp(settings.input_ramp_floor, settings.input_ramp_step),
            output_ramp: ramp(settings.output_ramp_floor, settings.output_ramp_step),
            workspaces: HashMap::new(),
            outside: Outside::new(now, settings, hash::chain(settings.seed, hash::of_text(model))),
            outside_took: [0.0; 3],
        }
    }

    pub fn advance(&mut self, now: Duration) {
        let limits =
            Limits { rpm: self.requests.limit(), itpm: self.input.limit(), otpm: self.output.limit() };
        let mut budgets = [&mut self.requests, &mut self.input, &mut self.output];
        while let Some(visit) = self.outside.as_mut().and_then(|outside| outside.visit_by(now, limits)) {
            for ((budget, wanted), took) in budgets.iter_mut().zip(visit.wants).zip(&mut self.outside_took) {
                budget.advance(visit.at);
                let taken = wanted.min(budget.available());
                budget.charge(taken);
                *took += taken;
            }
        }
        budgets.into_iter().for_each(|budget| budget.advance(now));
        self.input_ramp.iter_mut().chain(&mut self.output_ramp).for_each(|ramp| ramp.advance(now));
    }

    /// Must come before any other method that is given this workspace.
    pub fn advance_for(&mut self, workspace: u64, now: Duration, settings: &Settings) {
        self.advance(now);
        if let Some(limit) = settings.workspace_tpm {
            let shape = Shape { counting: Counting::Bucket, limit, burst_seconds: 60.0 };
            let new = || budget::full(now, shape, settings);
            self.workspaces.entry(workspace).or_insert_with(new).advance(now);
        }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.requests.set_limit(limits.rpm);
        self.input.set_limit(limits.itpm);
        self.output.set_limit(limits.otpm);
    }

    /// The limit that would keep this call out for longest, and for how many seconds.
    pub fn obstacle(&self, workspace: u64, cost: Cost, admission: Admission) -> Option<(RefusalKind, f64)> {
        let whole = |tokens: u64| (tokens as f64).max(ABOVE_ZERO);
        let need = |tokens| if admission == Admission::Strict { whole(tokens) } else { ABOVE_ZERO };
        let ramp_wait = |ramp: &Option<Ramp>, tokens, limit| {
            ramp.as_ref().and_then(|ramp| ramp.wait_for(whole(tokens), limit))
        };
        let workspace_need = need(cost.estimated_input + cost.reserved_output);
        let waits = [
            (RefusalKind::Requests, self.requests.wait_for(1.0)),
            (RefusalKind::InputTokens, self.input.wait_for(need(cost.estimated_input))),
            (RefusalKind::OutputTokens, self.output.wait_for(need(cost.reserved_output))),
            (
                RefusalKind::Workspace,
                self.workspaces.get(&workspace).and_then(|it| it.wait_for(workspace_need)),
            ),
            (RefusalKind::InputRamp, ramp_wait(&self.input_ramp, cost.input, self.input.limit())),
            (
                RefusalKind::OutputRamp,
                ramp_wait(&self.output_ramp, cost.reserved_output, self.output.limit()),
            ),
        ];
        waits.into_iter().filter_map(|(kind, wait)| Some((kind, wait?))).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn charge(&mut self, workspace: u64, cost: Cost) {
        let input = cost.estimated_input as f64;
        let output = cost.reserved_output as f64;
        self.requests.charge(1.0);
        self.input.charge(input);
        self.output.charge(output);
        if let Some(ramp) = &mut self.input_ramp {
            ramp.charge(cost.input as f64);
        }
        if let Some(ramp) = &mut self.output_ramp {
            ramp.charge(output);
        }
        if let Some(budget) = self.workspaces.get_mut(&workspace) {
            budget.charge(input + output);
        }
    }

    /// Replaces the estimate of a call's input with the truth.
    pub fn correct_input(&mut self, workspace: u64, charged_at: Duration, cost: Cost) {
        let error = cost.input as f64 - cost.estimated_input as f64;
        if error != 0.0 {
            let budgets = self.workspaces.get_mut(&workspace).into_iter().chain([&mut self.input]);
            budgets.for_each(|budget| budget.correct(charged_at, error));
        }
    }

    /// A reply starts generating, or with a negative speed stops.
    pub fn add_generation(&mut self, workspace: u64, tokens_per_second: f64) {
        self.output_budgets(workspace).for_each(|budget| budget.add_drain(tokens_per_second));
        if let Some(ramp) = &mut self.output_ramp {
            ramp.add_drain(tokens_per_second);
        }
    }

    /// Replaces a reservation with what was really generated.
    pub fn settle(&mut self, workspace: u64, charged_at: Duration, reserved: u64, generated: u64) {
        let error = generated as f64 - reserved as f64;
        self.output_budgets(workspace).for_each(|budget| budget.correct(charged_at, error));
    }

    pub fn readings(&self, workspace: u64) -> Readings {
        Readings {
            requests: self.requests.reading(),
            input: self.input.reading(),
            output: self.output.reading(),
            workspace: self.workspaces.get(&workspace).map(|budget| budget.reading()),
        }
    }

    /// The allowance, now and a step later, of the ramp that `kind` names.
    pub fn ramp_figures(&self, kind: RefusalKind) -> Option<(u64, u64)> {
        match kind {
            RefusalKind::InputRamp => Some(self.input_ramp.as_ref()?.figures(self.input.limit())),
            RefusalKind::OutputRamp => Some(self.output_ramp.as_ref()?.figures(self.output.limit())),
            _ => None,
        }
    }

    pub fn add_to(&self, stats: &mut Stats) {
        stats.deepest_input_debt = stats.deepest_input_debt.max(self.input.deepest_debt().round() as u64);
        stats.deepest_output_debt = stats.deepest_output_debt.max(self.output.deepest_debt().round() as u64);
        let [requests, input, output] = self.outside_took;
        stats.outside.requests += requests;
        stats.outside.input_tokens += input;
        stats.outside.output_tokens += output;
    }

    fn output_budgets(&mut self, workspace: u64) -> impl Iterator<Item = &mut Box<dyn Budget>> {
        self.workspaces.get_mut(&workspace).into_iter().chain([&mut self.output])
    }
}
