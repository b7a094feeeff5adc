//! How the cost of one call's decisions grows with the length of the line, as a ratio within one run.

use std::{
    collections::VecDeque,
    process::ExitCode,
    time::{Duration, Instant},
};

use paceline_claude::Models;
use paceline_core::*;

const CALLS: u32 = 200_000;
const TENANTS: u64 = 50;
/// log(100,000) ÷ log(1,000).
const LOGARITHMIC: f64 = 5.0 / 3.0;

/// A full line in which each call is submitted, admitted, answered and settled.
fn nanoseconds_per_call(queued: u32) -> f64 {
    let mut policy = Policy { max_in_flight: Some(1), max_queued_calls: usize::MAX, ..Policy::default() };
    policy.effort.iter_mut().for_each(|effort| effort.deadline = Some(Duration::from_hours(24)));
    let prompt = Prompt { size: Size::of(Content::Letters, 1_000.0), ..Prompt::default() };
    let model = Models::default().model("claude-sonnet-5", false);
    let request = Request { model, prompt, kind: Digest(1), max_tokens: Some(1_000), streamed: false };
    let full = Reading { limit: Some(1_000_000_000), remaining: Some(1_000_000_000), full_in: None };
    let head = Head { readings: [full, full, full, Reading::default()], ..Head::default() };
    let usage =
        Usage { tokens: Tokens { input: 1_000, output: 100, ..Tokens::default() }, ..Usage::default() };

    let (mut pacer, mut sent, mut began) =
        (Pacer::new(policy, paceline_claude::HEADER_PRECISION, 1), VecDeque::new(), Instant::now());
    for index in 0..queued + CALLS {
        // The line is filled in no time, so that no call seems to take long.
        let now =
            Time::from(Duration::from_millis(10) * (index.min(100) + index.saturating_sub(queued + 100)));
        let tenant = Some(Digest(u64::from(index) % TENANTS));
        pacer.submit(now, Caller { tenant, ..Caller::default() }, request.clone(), 4_000);
        while let Some(action) = pacer.poll_action() {
            if let Action::Decide(id, verdict) = action {
                assert!(matches!(verdict, Verdict::Send { .. }), "{verdict:?}");
                sent.push_back(id);
            }
        }
        // The first few are answered early, so that learning the limits is no part of the measure.
        if let Some(id) = sent.pop_front_if(|_| index < 100 || index >= queued + 100) {
            pacer.on_head(now, id, &head, true);
            pacer.on_end(now, id, Ending::Complete(usage.clone()));
        }
        if index == queued {
            began = Instant::now();
        }
    }
    assert!(pacer.waiting_calls().abs_diff(queued as usize) < 100);
    began.elapsed().as_nanos() as f64 / f64::from(CALLS)
}

fn main() -> ExitCode {
    let best = |queued| (0..3).map(|_| nanoseconds_per_call(queued)).fold(f64::MAX, f64::min);
    let (short, long) = (best(1_000), best(100_000));
    println!("1,000 queued: {short:.0} ns a call; 100,000 queued: {long:.0} ns");
    println!("ratio {:.2}; logarithmic growth is {LOGARITHMIC:.2}", long / short);
    if long / short <= LOGARITHMIC { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
