//! Traffic that no limit binds: each limit is well above the busiest minute of a direct run.

use paceline_core::Priority;

use super::Plan;
use crate::{
    Sender,
    judge::{
        limiter,
        traffic::{Profile, Program, Shape},
    },
    report::Admission,
    simulate,
};

/// Requests, input and output per minute of three of the vendor's tiers. No limit is drawn below its tier's.
const TIERS: [[f64; 3]; 3] = [[1e3, 2e6, 4e5], [4e3, 2e6, 4e5], [1e4, 1e7, 2e6]];

pub(super) fn fill(plan: &mut Plan) {
    let Plan { dice, api, .. } = plan;
    limiter::counting(api, dice);
    limiter::estimate(api, dice);
    limiter::any_headers(api, dice);
    if dice.chance(0.25) {
        let span = dice.between(60.0, 600.0);
        let calls = (span / dice.log_between(0.5, 30.0)).ceil() as usize;
        add(plan, Shape::Trickle { span }, calls);
    } else {
        for _ in 0..dice.pick(&[(3, "", 1), (1, "two-programs", 2)]) {
            add_busy_program(plan);
        }
    }
    plan.draw_keys();

    plan.set_limits([1e11; 3]);
    let admissions = simulate(&plan.setup(), Sender::EndlessRetries).admissions;
    let tier = plan.dice.one_of(&TIERS);
    let room = plan.dice.log_between(2.0, 10.0);
    plan.set_limits(std::array::from_fn(|index| tier[index].max(room * busiest_minute(&admissions, index))));
}

fn add_busy_program(plan: &mut Plan) {
    let dice = &mut plan.dice;
    let calls = dice.log_between(20.0, 700.0).min(500.0) as usize;
    let span = dice.log_between(10.0, 600.0);
    let count = dice.log_between(2.0, 64.0) as usize;
    let shape = dice.pick(&[
        (4, "", Shape::AtOnce),
        (2, "", Shape::Bursts { size: calls.div_ceil(3), span }),
        (1, "", Shape::Arrivals { span }),
        (2, "", Shape::Workers { count, pause: 0.0 }),
        (1, "", Shape::Conversations { count, turns: 20 }),
    ]);
    add(plan, shape, calls);
}

fn add(plan: &mut Plan, shape: Shape, calls: usize) {
    let dice = &mut plan.dice;
    let input = dice.log_between(50.0, 8_000.0);
    let output = dice.log_between(20.0, 1_500.0);
    let profile = Profile::draw(dice, input, output);
    let priority = dice.pick(&[
        (3, "", Priority::Normal),
        (1, "interactive", Priority::Interactive),
        (1, "background", Priority::Background),
    ]);
    let mut program = Program::draw(dice, profile, shape, calls).with_priority(priority);
    program.draw_habits(dice);
    plan.programs.push(program);
}

/// The most of one cost that calls admitted within a minute of each other came to.
fn busiest_minute(admissions: &[Admission], index: usize) -> f64 {
    let minute_from = |first: usize| {
        let calls = admissions[first..].iter().take_while(|call| call.at < admissions[first].at + 60.0);
        calls.map(|call| call.cost[index]).sum()
    };
    (0..admissions.len()).map(minute_from).fold(0.0, f64::max)
}
