//! Output cannot be taken back, so background work must not spend what people need.

use paceline_core::Priority;
use paceline_simulator::{Lane, Sender, Setup, scenarios::World, simulate};

const OUTPUT_LIMIT: u64 = 400_000;

#[test]
fn chat_goes_on_when_a_thinking_batch_starts() {
    for (calls, batch_starts, is_streamed) in [(300, 60.0, true), (600, 60.0, false), (300, 0.0, false)] {
        let mut world = World::new(0, 10.0, [4_000, 2_000_000, OUTPUT_LIMIT]);
        let chat = Lane { priority: Priority::Interactive, ..world.arrivals(0.02, 500.0, 100.0) };
        let mut batch = world.batch(1.0, 500.0, 6_000.0);
        batch.jobs.truncate(calls);
        for job in &mut batch.jobs {
            (job.at, job.streamed) = (batch_starts, is_streamed);
        }
        let batch = Lane {
            priority: Priority::Background,
            workers: calls,
            kind: 1,
            max_tokens: Some(16_000),
            ..batch
        };
        let report = simulate(&Setup::new(world.api, vec![chat, batch]), Sender::Paceline);

        let chat = report.admissions.iter().filter(|call| call.lane == 0);
        let longest_wait = chat.map(|call| call.waited).fold(0.0, f64::max);
        let debt = report.api.deepest_output_debt;
        assert_eq!(report.finished, report.calls);
        assert!(longest_wait < 1.0 && debt < OUTPUT_LIMIT / 10, "{calls}: {longest_wait} s, {debt} in debt");
    }
}
