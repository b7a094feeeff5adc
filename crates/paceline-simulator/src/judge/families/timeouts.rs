//! A line that is several times as long as the timeout that its callers state. They are official SDKs with two
//! retries, and the slowest reply fits the timeout.

use paceline_core::Priority;

use super::{Binding, Plan};
use crate::judge::traffic::{Profile, Program, Shape};

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    let binding = Binding::draw(dice, [3, 5, 2, 1]);
    let rate = dice.log_between(30.0, 200.0);
    let (input, output) = binding.sizes(dice, rate);
    let profile = Profile::draw(dice, input, output.min(500.0));
    let minutes = dice.log_between(2.0, 8.0);
    let calls = (rate * minutes) as usize;
    let workers = Shape::Workers { count: (calls as f64 * dice.log_between(0.1, 0.6)) as usize, pause: 0.0 };
    let shape = dice.pick(&[(1, "", Shape::AtOnce), (2, "", workers)]);
    let mut program = Program::draw(dice, profile, shape, calls);

    let longest = program.jobs().map(|job| job.output).max().unwrap_or(0) as f64;
    let slowest_reply = 1.2 * api.first_token_seconds + longest / (0.8 * api.tokens_per_second) + 1.0;
    let timeout = (slowest_reply * dice.log_between(1.0, 3.0)).max(dice.one_of(&[10.0, 20.0, 30.0])).ceil();
    program.set(|lane| {
        lane.patience = Some(timeout);
        lane.hangs_up_after = Some(timeout);
        lane.longest_retry_after = None;
    });
    plan.programs.push(program);
    if plan.dice.has("chat", 0.3) {
        let dice = &mut plan.dice;
        let profile = Profile::light(dice, input, output.min(150.0));
        let chats = (calls as f64 * dice.between(0.1, 0.6)) as usize;
        let chat = Program::draw(dice, profile, Shape::Arrivals { span: 55.0 * minutes }, chats);
        plan.programs.push(chat.with_priority(Priority::Interactive));
    }
    plan.size_limits(binding, minutes);
}
