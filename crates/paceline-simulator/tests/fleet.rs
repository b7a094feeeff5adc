//! Gateways that share a store, against the same targets as one alone.

use std::ops::Range;

use paceline_core::{Notice, Priority};
use paceline_simulator::{
    Fleet, Lane, Outage, Report, Sender, Setup,
    scenarios::{self, INPUT_BOUND, ROUND_TRIP, World},
    scorecard::Row,
    simulate,
};

fn row(name: &str) -> Row {
    scenarios::synthetic().into_iter().find(|row| row.name == name).unwrap()
}

fn missed(name: &str, fleet: Fleet, minutes: f64) -> Option<String> {
    let score = row(name)
        .varied(move |setup| setup.fleet = fleet.clone())
        .worst(Sender::Paceline, 0..2, minutes)
        .unwrap();
    (!score.missed_seeds.is_empty()).then(|| format!("{name}: {score}"))
}

fn run(mut setup: Setup, change: impl FnOnce(&mut Fleet)) -> Report {
    setup.fleet = Fleet::even(3, ROUND_TRIP);
    change(&mut setup.fleet);
    let report = simulate(&setup, Sender::Paceline);
    assert_eq!(report.finished, report.calls);
    report
}

fn input_bound(seed: u64) -> Setup {
    World::new(seed, 4.0, INPUT_BOUND).saturated(1_000.0, 100.0)
}

/// Six slots, and calls of about a second.
fn slot_bound(seed: u64) -> Setup {
    let mut world = World::new(6 * seed, 0.0, [4_000, 2_000_000, 400_000]);
    (world.api.concurrency, world.api.first_token_seconds, world.api.tokens_per_second) =
        (Some(6), 0.3, 100.0);
    let lane = world.batch(0.2, 200.0, 80.0);
    Setup::new(world.api, vec![lane])
}

fn input_per_minute(report: &Report, seconds: Range<f64>) -> f64 {
    let within = report.admissions.iter().filter(|call| seconds.contains(&call.at));
    within.map(|call| call.cost[1]).sum::<f64>() * 60.0 / (seconds.end - seconds.start)
}

fn slots_used(report: &Report, seconds: Range<f64>) -> f64 {
    let overlap =
        |at: f64, duration: f64| ((at + duration).min(seconds.end) - at.max(seconds.start)).max(0.0);
    report.admissions.iter().map(|call| overlap(call.at, call.duration)).sum::<f64>()
        / (seconds.end - seconds.start)
}

fn refusals_per_100(report: &Report) -> f64 {
    100.0 * report.warm_refusals() as f64 / report.calls as f64
}

#[test]
fn three_nodes_meet_the_targets_of_one() {
    let names = [
        "Requests, small tier",
        "Output, short, small tier",
        "Cold shared prefix",
        "30 agents",
        "Interactive, input",
    ];
    for name in names {
        assert_eq!(missed(name, Fleet::even(3, ROUND_TRIP), 30.0), None);
    }
    assert_eq!(missed("Three tenants", Fleet::even(3, ROUND_TRIP), 60.0), None);
    assert_eq!(missed("Input ramp", Fleet::even(3, ROUND_TRIP), 25.0), None);
}

#[test]
fn the_same_nodes_with_no_store_miss_them() {
    assert!(missed("Cold shared prefix", Fleet::even(3, None), 10.0).is_some());
}

#[test]
fn a_hundred_nodes_act_as_one() {
    let mut setup = input_bound(0);
    setup.lanes[0].workers = 300;
    let report = run(setup, |fleet| *fleet = Fleet::even(100, ROUND_TRIP));
    assert_eq!(report.api.rate_limited(), 0);
    assert!(input_per_minute(&report, 30.0..210.0) > 196_000.0);
    // A heartbeat a second each, and a few for each call that waited.
    assert!(report.round_trips < 100 * 260 + 8 * report.calls, "{}", report.round_trips);
}

#[test]
fn a_lone_busy_node_gets_the_whole_quota() {
    for loads in [[1.0, 0.0, 0.0], [0.9, 0.05, 0.05]] {
        let report = run(input_bound(0), |fleet| fleet.loads = loads.into());
        assert!(input_per_minute(&report, 30.0..210.0) > 196_000.0);
    }
}

#[test]
fn nodes_do_not_take_each_other_for_outside_traffic() {
    let outage = Some(Outage { seconds: 60.0..90.0, is_crash: true });
    for (setup, outage) in
        [(World::new(4, 6.0, INPUT_BOUND).saturated(200.0, 1_000.0), None), (input_bound(0), outage)]
    {
        let report = run(setup, |fleet| fleet.outage = outage);
        assert_eq!(report.notices.iter().find(|(_, notice)| matches!(notice, Notice::Outside { .. })), None);
    }
}

#[test]
fn slots_are_shared_with_little_loss() {
    for seed in 0..5 {
        let report = run(slot_bound(seed), |fleet| fleet.round_trip = Some(0.01));
        let used = slots_used(&report, 2.0..120.0);
        assert!(
            used > 0.92 * 6.0 && refusals_per_100(&report) < 2.0,
            "{seed}: {used}, {:?}",
            report.api.refusals
        );
    }
}

fn mean_wait(report: &Report, lane: usize) -> f64 {
    let waits: Vec<_> = report.admissions.iter().filter(|call| call.lane == lane && call.at > 30.0).collect();
    waits.iter().map(|call| call.waited).sum::<f64>() / waits.len() as f64
}

#[test]
fn priorities_hold_between_nodes() {
    let mut world = World::new(0, 5.0, INPUT_BOUND);
    let person =
        Lane { node: Some(0), priority: Priority::Interactive, ..world.arrivals(0.1, 2_000.0, 100.0) };
    let batch = Lane { node: Some(1), priority: Priority::Background, ..world.batch(1.0, 2_000.0, 100.0) };
    let report = run(Setup::new(world.api, vec![person, batch]), |_| {});
    assert!(mean_wait(&report, 0) < 0.05 && mean_wait(&report, 1) > 10.0);
}

#[test]
fn a_large_call_is_not_starved_by_small_ones_on_other_nodes() {
    let mut world = World::new(0, 5.0, INPUT_BOUND);
    let large = Lane { node: Some(0), workers: 1, ..world.batch(0.3, 60_000.0, 100.0) };
    let [second, third] = [1, 2].map(|node| Lane { node: Some(node), ..world.batch(0.5, 500.0, 50.0) });
    let report = run(Setup::new(world.api, vec![large, second, third]), |_| {});
    let large: Vec<_> = report.admissions.iter().filter(|call| call.lane == 0).collect();
    for pair in large.windows(2) {
        // With a third of the quota, and a second or two for the turn to come round.
        let (wait, due) =
            (pair[1].at - pair[0].at, 60.0 * (2.0 * pair[0].cost[1] + pair[1].cost[1]) / 200_000.0);
        assert!(wait < 1.2 * due + 2.0, "{wait} for {due}");
    }
    assert_eq!((large.len(), report.turned_away), (6, 0));
}

#[test]
fn traffic_goes_on_through_an_outage_and_comes_back_with_no_burst() {
    for (is_crash, loads) in
        [(true, [0.34, 0.33, 0.33]), (false, [0.34, 0.33, 0.33]), (true, [0.9, 0.05, 0.05])]
    {
        let change = |fleet: &mut Fleet| {
            (fleet.outage, fleet.loads) = (Some(Outage { seconds: 60.0..90.0, is_crash }), loads.into());
        };
        for seed in 0..5 {
            let report = run(input_bound(seed), change);
            // Seeds 2 and 4 have a hidden bucket to learn, long before the outage.
            assert!(refusals_per_100(&report) < 1.0, "{seed} {:?}", report.refused);
            let late: Vec<_> = report.refused.iter().filter(|refused| refused.sent_at > 50.0).collect();
            // Nodes that cannot hear each other have only refusals to show how deep a hidden bucket is.
            let most = if input_bound(seed).api.token_burst_seconds < 60.0 { 4 } else { 0 };
            assert!(late.len() <= most, "{seed} {is_crash} {loads:?}: {late:?}");
            let (during, after) =
                (input_per_minute(&report, 60.0..90.0), input_per_minute(&report, 100.0..160.0));
            assert!(
                during > 130_000.0 && after > 190_000.0,
                "{seed} {is_crash} {loads:?}: {during}, {after}"
            );
            let report = run(slot_bound(seed), change);
            assert!(refusals_per_100(&report) < 2.0, "{seed}: {:?}", report.api.refusals);
        }
    }
}

#[test]
fn slots_stay_in_use_through_an_outage_and_after_it() {
    // An idle node keeps one slot while it cannot be heard.
    for (is_crash, loads, least) in
        [(true, [0.34, 0.33, 0.33], 5.3), (false, [0.34, 0.33, 0.33], 5.3), (true, [0.9, 0.05, 0.05], 4.0)]
    {
        for seed in 0..10 {
            let with =
                |outage| run(slot_bound(seed), |fleet| (fleet.outage, fleet.loads) = (outage, loads.into()));
            let (calm, report) = (with(None), with(Some(Outage { seconds: 60.0..90.0, is_crash })));
            let (during, after) = (slots_used(&report, 62.0..90.0), slots_used(&report, 90.0..110.0));
            assert!(during > least && after > 5.3, "{seed} {is_crash} {loads:?}: {during}, {after}");
            let refusals = [&calm, &report].map(Report::warm_refusals);
            assert!(refusals[1] <= refusals[0] + 2, "{seed} {is_crash} {loads:?}: {refusals:?}");
        }
    }
}

#[test]
fn in_an_outage_a_node_takes_up_the_share_of_one_that_has_died() {
    for seed in 0..5 {
        let setup = World::new(seed, 6.0, INPUT_BOUND).saturated(2_000.0, 100.0);
        // The two shares come to 35,000. Of a shallow bucket, each holds only a call or two at a time.
        let least = if setup.api.token_burst_seconds < 30.0 { 80_000.0 } else { 160_000.0 };
        let report = run(setup, |fleet| {
            fleet.outage = Some(Outage { seconds: 60.0..300.0, is_crash: true });
            (fleet.loads, fleet.death) = (vec![0.98, 0.01, 0.01], Some((0, 70.0)));
        });
        let used = input_per_minute(&report, 160.0..290.0);
        assert!(used > least && refusals_per_100(&report) < 0.5, "{seed}: {used}, {:?}", report.api.refusals);
    }
}

#[test]
fn a_dead_nodes_slots_are_in_use_again_within_half_a_minute() {
    let report = run(slot_bound(0), |fleet| fleet.death = Some((1, 40.0)));
    assert!(slots_used(&report, 43.0..49.0) < 5.0 && slots_used(&report, 55.0..70.0) > 5.5);
}

/// Four requests a second, and no more at once.
fn request_bound(seed: u64) -> Setup {
    let mut world = World::new(6 * seed, 1.0, [240, 2_000_000, 400_000]);
    world.api.request_burst_seconds = 1.0;
    let lane = world.batch(1.0, 200.0, 30.0);
    Setup::new(world.api, vec![lane])
}

#[test]
fn a_hidden_limit_is_kept_to_while_the_store_is_away() {
    // Slots are whole, so six of them cannot be divided as the load is.
    for (name, setup, most_time) in
        [("requests", request_bound as fn(u64) -> Setup, 1.03), ("slots", slot_bound, 1.15)]
    {
        for seed in 0..24 {
            let outage = Outage { seconds: 20.0..50.0, is_crash: seed % 2 == 0 };
            let whole = run(setup(seed), |_| {});
            let broken = run(setup(seed), |fleet| fleet.outage = Some(outage));
            let refusals = 100.0 * broken.warm_refusals() as f64 / broken.calls as f64;
            let time = broken.seconds / whole.seconds;
            assert!(refusals < 2.0 && time < most_time, "{name} {seed}: {refusals} per 100, {time}");
        }
    }
}

#[test]
fn a_slow_store_does_not_cap_a_burst_at_one_call_for_each_round_trip() {
    let mut world = World::new(1, 0.0, [1_000_000, 1_000_000_000, 1_000_000_000]);
    let mut lane = world.batch(0.002, 200.0, 10.0);
    lane.workers = usize::MAX;
    let setup = Setup { fleet: Fleet::even(1, Some(0.005)), ..Setup::new(world.api, vec![lane]) };
    let report = simulate(&setup, Sender::Paceline);
    assert_eq!(report.finished, 2_000);
    assert!(report.admissions.last().unwrap().at < 2.0, "{}", report.admissions.last().unwrap().at);
}
