//! Interactive calls beside background work that wants more than the limits give.
//!
//! Room can be kept for them only if the limits are stated and nobody else spends them, so these limiters
//! have no neighbours, ramps or faults. One reply of `max_tokens` fits half of the output limit.

use paceline_core::Priority;
use paceline_emulator::Counting;

use super::{Binding, Load, Plan};
use crate::judge::{
    limiter,
    traffic::{Profile, Program, Shape},
};

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    let binding = Binding::draw(dice, [2, 2, 6, 0]);
    if dice.chance(0.4) {
        limiter::counting(api, dice);
    }
    if api.request_counting == Counting::Bucket && dice.has("requests:shallow", 0.2) {
        api.request_burst_seconds = dice.one_of(&[10.0, 30.0]);
    }
    limiter::estimate(api, dice);
    limiter::telling_headers(api, dice);

    let minutes = dice.log_between(3.0, 12.0);
    let rate = dice.log_between(60.0, 200.0);
    let (input, mut output) = binding.sizes(dice, rate);
    if binding == Binding::Output && dice.has("long-replies", 0.6) {
        output = dice.log_between(2_000.0, 6_000.0);
    }
    let profile = Profile::draw(dice, input, output);
    let load = Load {
        calls: (rate * minutes) as usize,
        calls_per_minute: rate,
        most_waiting: rate * dice.between(1.0, 5.0),
    };
    let head_start = dice.between(20.0, 90.0);
    let [chat_begins, work_begins] = dice.pick(&[
        (2, "chat-first", [0.0, head_start]),
        (2, "work-first", [head_start, 0.0]),
        (1, "together", [0.0, 0.0]),
    ]);
    let work = plan.add_load(profile, load);
    work.set(|lane| lane.priority = Priority::Background);
    work.delay(work_begins);

    let dice = &mut plan.dice;
    let span = work_begins + 60.0 * (minutes - 1.0) - chat_begins + 30.0;
    let calls = (dice.between(0.05, 0.15) * rate * span / 60.0).ceil() as usize;
    let chat_input = dice.log_between(200.0, 3_000.0).min(input);
    let chat_output = dice.log_between(50.0, 300.0).min(output);
    let profile = Profile::light(dice, chat_input, chat_output);
    let mut chat = Program::draw(dice, profile, Shape::Arrivals { span }, calls);
    chat.delay(chat_begins);
    plan.programs.push(chat.with_priority(Priority::Interactive));
    plan.draw_keys();

    plan.size_limits(binding, minutes);
    let longest_reply = plan.jobs().map(|job| job.output).max().unwrap_or(0);
    plan.api.otpm = plan.api.otpm.max(2 * longest_reply);
    let most = Some(plan.api.otpm / 2);
    for program in &mut plan.programs {
        program.set(|lane| lane.max_tokens = lane.max_tokens.min(most));
    }
}
