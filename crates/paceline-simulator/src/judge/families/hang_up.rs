//! More workers than the limit can serve within their patience, which they do not state.
//!
//! Both runs last equally long and never run out of jobs. The slowest reply takes at most three quarters
//! of the patience, so every call can be answered if it is sent in time.

use super::{Binding, Plan};
use crate::judge::{
    DEADLINE, limiter,
    traffic::{Profile, Program, Shape},
};

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    let binding = Binding::draw(dice, [5, 4, 0, 1]);
    if dice.chance(0.5) {
        limiter::counting(api, dice);
        limiter::depths(api, dice);
        limiter::any_headers(api, dice);
    }
    let minutes = dice.log_between(5.0, 15.0);
    let rate = dice.log_between(30.0, 120.0);
    let (input, _) = binding.sizes(dice, rate);
    let output = dice.log_between(100.0, 800.0);
    let profile = Profile::light(dice, input, output);
    let slowest_reply = 1.2 * api.first_token_seconds + output * 5.0 / 3.0 / (0.8 * api.tokens_per_second);
    let patience = ((slowest_reply + 0.5) * dice.log_between(1.34, 4.0)).ceil();
    // A first-come line would be this many times the patience long.
    let excess = dice.log_between(1.0, 5.0);
    let count = (excess * rate * patience / 60.0).ceil().min(300.0) as usize;
    let calls = (2.0 * rate * minutes + 2.0 * count as f64 * 60.0 * minutes / patience) as usize;
    let mut program = Program::draw(dice, profile, Shape::Workers { count, pause: 0.5 }, calls);
    let retries = dice.pick(&[(2, "", 2), (2, "never-retries", 0), (1, "", 10)]);
    let stated = dice.pick(&[(1, "", None), (1, "states-600", Some(DEADLINE))]);
    program.set(|lane| {
        lane.retries = Some(retries);
        lane.patience = stated;
        lane.hangs_up_after = Some(patience);
        lane.leaves_at = Some(60.0 * minutes);
    });
    plan.programs.push(program);
    plan.size_limits(binding, calls as f64 / rate);
}
