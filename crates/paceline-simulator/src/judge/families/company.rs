//! 2 to 15 minutes of quota under a company gateway's limiter. Its refusals may name nothing, and mislead in one way.

use paceline_emulator::{Admission, HeaderMode, RetryAfter};

use super::{Binding, Plan, limited};
use crate::judge::limiter;

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    FixedWait,
    ReservedOutput,
    RandomRefusals,
}

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    let quirk = dice.pick(&[
        (1, "wait:fixed", Quirk::FixedWait),
        (1, "reserves-max-tokens", Quirk::ReservedOutput),
        (1, "random-refusals", Quirk::RandomRefusals),
    ]);
    let binding =
        Binding::draw(dice, if quirk == Quirk::ReservedOutput { [0, 0, 1, 0] } else { [1, 1, 0, 0] });
    limiter::counting(api, dice);
    limiter::depths(api, dice);
    api.headers = dice.pick(&[(2, "headers:none", HeaderMode::None), (1, "", HeaderMode::Full)]);
    api.hide_organization = api.headers == HeaderMode::None;

    let minutes = dice.log_between(2.0, 15.0).floor() + dice.between(0.3, 0.6);
    // These limiters pass less than they state, so the line is kept short.
    limited::add_programs(plan, binding, minutes, 1.5);
    plan.size_limits(binding, minutes);
    match quirk {
        Quirk::FixedWait => plan.api.fixed_wait_seconds = Some(plan.dice.one_of(&[5, 10, 30, 60])),
        Quirk::ReservedOutput => reserve_output(plan),
        Quirk::RandomRefusals => refuse_at_random(plan),
    }
    plan.api.vague_refusals = plan.dice.has("vague", 0.5);
}

fn reserve_output(plan: &mut Plan) {
    plan.api.reserve_max_tokens = true;
    plan.api.admission = Admission::Strict;
    plan.api.token_burst_seconds = 60.0;
    let longest = plan.jobs().map(|job| job.output).max().unwrap_or(0);
    let max_tokens = longest.max(plan.api.otpm / plan.dice.log_between(5.0, 40.0) as u64);
    plan.programs.iter_mut().for_each(|program| program.set(|lane| lane.max_tokens = Some(max_tokens)));
}

fn refuse_at_random(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    api.refusal_chance = dice.between(0.01, 0.1);
    api.retry_after = dice.pick(&[(1, "", RetryAfter::True), (1, "wait:none", RetryAfter::None)]);
    if dice.has("ample", 0.6) {
        [&mut api.rpm, &mut api.itpm, &mut api.otpm].into_iter().for_each(|limit| *limit *= 1_000);
    }
}
