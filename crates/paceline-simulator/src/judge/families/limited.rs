//! 2 to 60 minutes of quota under any limiter.
//!
//! No more calls wait at once than the limiter lets in within the deadline, so a pacer that serves them in
//! order can finish them all, whichever of them the baseline happens to serve first.

use paceline_core::Priority;
use paceline_emulator::Counting;

use super::{Binding, Load, Plan};
use crate::judge::{
    limiter::{self, Ramp},
    traffic::{Profile, Program, Shape},
};

pub(super) const LONG_RUN: &str = "minutes:15-60";
/// Leaves four minutes of the deadline for the longest reply and for bad luck.
const LONGEST_LINE_MINUTES: f64 = 6.0;
/// These two keep a draw cheap. The baseline's cost is its waiting calls times the minutes they wait.
const MOST_CALLS: f64 = 1_800.0;
const MOST_CALL_MINUTES: f64 = 2_000.0;

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    let binding = Binding::draw(dice, [5, 8, 5, 2]);
    limiter::counting(api, dice);
    limiter::depths(api, dice);
    limiter::estimate(api, dice);
    limiter::any_headers(api, dice);
    limiter::refusals(api, dice);
    limiter::neighbour(api, dice);
    let ramp = Ramp::draw(api, dice);

    let minutes = draw_minutes(plan, binding);
    let Plan { dice, api, .. } = plan;
    limiter::limit_changes(api, dice, 60.0 * (minutes - 1.0));
    limiter::faults(api, dice, 60.0 * (minutes - 1.0));
    let line_minutes = (LONGEST_LINE_MINUTES - ramp.map_or(0.0, Ramp::minutes_lost)).max(1.0);
    add_programs(plan, binding, minutes, line_minutes);
    plan.draw_keys();

    plan.size_limits(binding, minutes);
    limiter::share_request_window(&mut plan.api);
    if binding != Binding::Concurrency && plan.dice.has("concurrency-cap", 0.1) {
        let room = plan.dice.between(1.2, 4.0);
        plan.cap_concurrency(minutes, room);
    }
    if let Some(ramp) = ramp {
        ramp.apply(&mut plan.api, binding == Binding::Output);
    }
    if plan.dice.has("killed-job", 0.08) {
        add_killed_job(plan);
    }
    if plan.dice.chance(0.08) {
        add_bad_key(plan, minutes);
    }
}

fn draw_minutes(plan: &mut Plan, binding: Binding) -> f64 {
    let minutes = 2.0 * 30f64.powf(plan.dice.random.f64().powi(2));
    plan.dice.note(match minutes {
        ..4.0 => "minutes:2-4",
        ..15.0 => "minutes:4-15",
        _ => LONG_RUN,
    });
    let counting =
        if binding == Binding::Requests { plan.api.request_counting } else { plan.api.token_counting };
    if counting == Counting::Bucket {
        // A deep bucket must not swallow most of the work at the start.
        return minutes.max(1.0 + plan.api.token_burst_seconds / 60.0);
    }
    // Work that ends near a window's edge would gain or lose a whole minute by the luck of one call.
    minutes.floor() + plan.dice.between(0.3, 0.6)
}

pub(super) fn add_programs(plan: &mut Plan, binding: Binding, minutes: f64, line_minutes: f64) {
    let dice = &mut plan.dice;
    let full_rate = dice.log_between(24.0, (MOST_CALLS / minutes).min(600.0));
    let rate = full_rate * limiter::least_share(&plan.api);
    let (input, output) = binding.sizes(dice, full_rate);
    let most_waiting = (rate * line_minutes * dice.between(0.4, 1.0)).min(MOST_CALL_MINUTES / minutes);
    let first_share = dice.between(0.3, 0.7);
    let has_two = dice.has("two-programs", 0.35);
    let has_chat = dice.has("chat", 0.2);
    // Programs that want more than there is share a class, or the lower would wait by design.
    let priority = dice.pick(&[(2, "", Priority::Normal), (1, "background", Priority::Background)]);

    for share in if has_two { vec![first_share, 1.0 - first_share] } else { vec![1.0] } {
        let dice = &mut plan.dice;
        let input = input * dice.log_between(0.5, 1.5);
        let output = output * dice.log_between(0.5, 1.5);
        let profile = Profile::draw(dice, input, output);
        let load = Load {
            calls: (share * full_rate * minutes) as usize,
            calls_per_minute: share * rate,
            most_waiting: share * most_waiting,
        };
        plan.add_load(profile, load).set(|lane| lane.priority = priority);
    }
    if has_chat {
        let dice = &mut plan.dice;
        let profile = Profile::light(dice, input.min(1_000.0), output.min(150.0));
        // It ends well before the rest, so that its last call does not set the time.
        let span = 40.0 * (minutes - 1.0);
        let calls = (dice.between(0.05, 0.2) * rate * span / 60.0).ceil() as usize;
        let chat = Program::draw(dice, profile, Shape::Arrivals { span }, calls);
        plan.programs.push(chat.with_priority(Priority::Interactive));
    }
}

/// A large job that is killed before the rest begins, so that both runs have the same work after it.
fn add_killed_job(plan: &mut Plan) {
    let dice = &mut plan.dice;
    let mean_input = plan.api.itpm as f64 / plan.api.rpm as f64;
    let calls = dice.log_between(100.0, 600.0) as usize;
    // It leaves no output debt for the rest to pay off.
    let output = (0.5 * plan.api.otpm as f64 / calls as f64).min(100.0);
    let profile = Profile::light(dice, mean_input.min(2_000.0), output);
    let mut job = Program::draw(dice, profile, Shape::AtOnce, calls);
    let killed_at = dice.between(5.0, 30.0);
    job.set(|lane| lane.leaves_at = Some(killed_at));
    // The quota that it used has come back by then, however much that was.
    let rest_begins = killed_at + plan.api.token_burst_seconds.max(60.0) + dice.between(5.0, 30.0);
    plan.programs.iter_mut().for_each(|program| program.delay(rest_begins));
    plan.api.limit_change.iter_mut().for_each(|change| change.seconds += rest_begins.round());
    plan.api.stray.iter_mut().for_each(|stray| stray.seconds += rest_begins.round());
    plan.programs.push(job);
}

/// A few workers whose key never gets a call through.
fn add_bad_key(plan: &mut Plan, minutes: f64) {
    let dice = &mut plan.dice;
    let profile = Profile::light(dice, 200.0, 50.0);
    let shape = Shape::Workers { count: dice.random.usize(1..=4), pause: 2.0 };
    let mut program = Program::draw(dice, profile, shape, 200);
    program.set(|lane| {
        lane.key = 100;
        lane.leaves_at = Some(60.0 * (minutes - 1.0));
    });
    let key = Some(program.lanes[0].api_key());
    if dice.pick(&[(1, "key:500", true), (1, "key:429", false)]) {
        plan.api.failing_key = key;
    } else {
        plan.api.throttled_key = key;
    }
    plan.programs.push(program);
}
