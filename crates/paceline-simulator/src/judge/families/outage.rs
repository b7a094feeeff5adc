//! An outage of 10 s to 4 minutes, or 529 for 40% of calls.
//!
//! The limits are plain buckets, so that full speed is a known rate, and the line is short enough to be
//! served within the deadline after the longest outage.

use paceline_core::Priority;
use paceline_emulator::OutageKind;

use super::{Binding, Load, Plan};
use crate::judge::{
    limiter,
    traffic::{Profile, Program, Shape},
};

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    limiter::telling_headers(api, dice);
    api.hide_organization = dice.has("no-organization", 0.1);
    let minutes = dice.between(3.0, 6.0);
    if dice.has("529-for-40%", 0.25) {
        api.overload_chance = 0.4;
    } else {
        let seconds = dice.log_between(10.0, 240.0).round();
        dice.note(if seconds < 60.0 { "outage:short" } else { "outage:long" });
        api.outage_seconds = Some(seconds);
        api.outage_after_seconds =
            if dice.has("outage:at-start", 0.15) { 0.0 } else { dice.between(5.0, 60.0) };
        api.outage_kind = dice.pick(&[
            (2, "outage:529", OutageKind::Overloaded),
            (1, "outage:500", OutageKind::ServerError),
            (2, "outage:unreachable", OutageKind::Unreachable),
        ]);
    }

    let binding = Binding::draw(dice, [1, 1, 0, 0]);
    let rate = dice.log_between(30.0, 200.0);
    let (input, output) = binding.sizes(dice, rate);
    let priority = dice.pick(&[(2, "", Priority::Normal), (1, "background", Priority::Background)]);
    let programs = dice.pick(&[(2, "", 1), (1, "two-programs", 2)]);
    let own_rate = rate / f64::from(programs);
    for _ in 0..programs {
        let profile = Profile::draw(&mut plan.dice, input, output.min(400.0));
        let load = Load {
            calls: (own_rate * minutes) as usize,
            calls_per_minute: own_rate,
            most_waiting: own_rate * plan.dice.between(0.3, 2.0),
        };
        plan.add_load(profile, load).set(|lane| lane.priority = priority);
    }
    let dice = &mut plan.dice;
    if dice.has("chat", 0.3) {
        let profile = Profile::light(dice, input.min(1_000.0), 100.0);
        let shape = Shape::Arrivals { span: 60.0 * minutes };
        let chat = Program::draw(dice, profile, shape, (0.1 * rate * minutes) as usize);
        plan.programs.push(chat.with_priority(Priority::Interactive));
    }
    plan.draw_keys();

    let speed_up = plan.dice.pick(&[(1, "", 1.0), (1, "ample-limits", 10.0)]);
    plan.size_limits(binding, minutes / speed_up);
}
