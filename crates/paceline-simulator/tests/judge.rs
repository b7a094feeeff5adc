//! A short seeded share of the judge's draws, and checks of the judge itself.

use clap::ValueEnum;
use paceline_simulator::{
    Sender,
    judge::{Family, Runs, Summary, Target, Trial, describe},
};

fn trial(family: Family, sender: Sender) -> Trial {
    Trial { family, sender, nodes: None }
}

fn assert_met(family: Family, sender: Sender, draws: u64) {
    let summary = Summary::of(trial(family, sender), 0..draws);
    assert!(summary.is_met(), "{summary}");
}

/// For the families whose targets are not met yet, as `docs/figures.md` says. It keeps them from getting worse.
fn assert_passing(family: Family, draws: u64, least: &[(Target, usize)]) {
    let summary = Summary::of(trial(family, Sender::Paceline), 0..draws);
    let passing = |target| summary.targets.iter().find(|it| it.target == target).unwrap().passing;
    assert!(least.iter().all(|&(target, least)| passing(target) >= least), "{summary}");
    assert!(summary.draws.iter().all(|draw| draw.panic.is_none()), "{summary}");
}

fn missed(family: Family, sender: Sender) -> Vec<Target> {
    // Unlimited draws are far cheaper, and few of them are large enough to tell.
    let draws = if family == Family::Unlimited { 60 } else { 8 };
    let summary = Summary::of(trial(family, sender), 0..draws);
    summary.targets.iter().filter(|it| !it.is_met).map(|it| it.target).collect()
}

#[test]
fn no_call_is_lost_and_nine_draws_in_ten_are_as_fast_as_endless_retries() {
    let least = [
        (Target::Lost, 100),
        (Target::ColdRefusals, 100),
        (Target::Time, 88),
        (Target::WorstTime, 95),
        (Target::Refusals, 95),
    ];
    assert_passing(Family::Limited, 100, &least);
}

#[test]
fn paceline_adds_no_time_where_no_limit_binds() {
    // In one, background calls that are not streamed start cautiously, since no header has come.
    let least = [(Target::Lost, 40), (Target::UnlimitedTime, 39), (Target::TrickleWait, 12)];
    assert_passing(Family::Unlimited, 40, &least);
}

#[test]
fn interactive_calls_seldom_wait_for_background_work() {
    assert_passing(Family::Interactive, 30, &[(Target::InteractiveWait, 26), (Target::OutputDebt, 27)]);
}

#[test]
fn a_company_gateways_misleading_refusals_seldom_cost_time() {
    assert_passing(Family::Company, 40, &[(Target::Lost, 40), (Target::Time, 32), (Target::WorstTime, 36)]);
}

#[test]
fn a_limiter_that_holds_max_tokens_and_names_only_its_limit_is_kept_full() {
    assert_seeds_met(Family::Company, &[28_000_198]);
}

#[test]
fn callers_with_short_timeouts_seldom_lose_a_call_or_time() {
    assert_passing(
        Family::Timeouts,
        60,
        &[(Target::Lost, 54), (Target::Time, 57), (Target::SecondBills, 56)],
    );
}

#[test]
fn the_last_try_comes_after_the_replies_in_flight_have_made_room() {
    assert_seeds_met(Family::Timeouts, &[34_000_133, 34_000_056]);
}

#[test]
fn the_last_try_does_not_come_early_behind_chat() {
    assert_seeds_met(Family::Timeouts, &[34_000_496, 34_000_506]);
}

fn assert_seeds_met(family: Family, seeds: &[u64]) {
    for &seed in seeds {
        let summary = Summary::of(trial(family, Sender::Paceline), seed..seed + 1);
        assert!(summary.is_met(), "{summary}");
    }
}

fn time_ratio(seed: u64) -> f64 {
    let draw = trial(Family::Limited, Sender::Paceline).draw(seed);
    let figures = Runs::of(&draw, Sender::Paceline).figures(&draw);
    figures.iter().find(|figure| figure.target == Target::Time).unwrap().value
}

/// On a limiter with a trait that the judge does not draw.
fn assert_keeps_pace(seed: u64, change: impl FnOnce(&mut paceline_emulator::Settings)) {
    let mut draw = trial(Family::Limited, Sender::Paceline).draw(seed);
    change(&mut draw.setup.api);
    let figures = Runs::of(&draw, Sender::Paceline).figures(&draw);
    let is_met = figures.iter().all(|figure| figure.is_met() || figure.target == Target::ColdRefusals);
    assert!(is_met, "{seed}: {figures:?}");
}

fn assert_met_by_fleet(family: Family, seed: u64) {
    let summary = Summary::of(Trial { nodes: Some(3), ..trial(family, Sender::Paceline) }, seed..seed + 1);
    assert!(summary.is_met(), "{summary}");
}

#[test]
fn the_reserve_is_kept_where_a_limit_is_counted_by_the_minute() {
    // Fixed and sliding windows, on requests and on output.
    assert_seeds_met(Family::Interactive, &[43, 175, 196, 270]);
}

#[test]
fn a_slow_first_reply_lets_in_no_flood_of_long_ones() {
    // Two begin with hidden thinking. In the others, a short chat reply is the first to finish.
    assert_seeds_met(Family::Interactive, &[10_000_160, 10_000_017, 10_000_087, 10_000_270]);
}

#[test]
fn a_reserve_that_a_shallow_bucket_cannot_hold_is_not_waited_for() {
    assert_seeds_met(Family::Limited, &[10_000_231]);
}

#[test]
fn a_window_that_ends_just_after_a_cold_start_is_used() {
    assert_seeds_met(Family::Limited, &[10_001_394]);
}

#[test]
fn room_is_not_saved_up_for_a_neighbour_where_input_may_run_into_debt() {
    assert_seeds_met(Family::Limited, &[10_000_718, 10_001_636]);
}

#[test]
fn a_neighbours_bursts_do_not_lower_the_rate() {
    assert_seeds_met(Family::Limited, &[10_000_335, 10_001_668]);
}

#[test]
fn a_class_that_has_stopped_does_not_keep_input_from_running_into_debt() {
    assert_seeds_met(Family::Limited, &[10_001_251]);
}

#[test]
fn what_slides_out_of_a_window_is_used_at_once() {
    assert_seeds_met(Family::Limited, &[22_001_410]);
}

#[test]
fn room_is_not_saved_up_in_a_window_that_lets_input_run_into_debt() {
    assert_seeds_met(Family::Limited, &[22_002_353]);
}

#[test]
fn a_reserve_that_no_class_uses_does_not_keep_the_line_silent() {
    assert_seeds_met(Family::Limited, &[22_000_431]);
}

#[test]
fn two_stray_refusals_do_not_keep_half_a_budget_unused() {
    assert_seeds_met(Family::Limited, &[22_001_187]);
}

#[test]
fn cache_reads_that_are_charged_for_a_moment_do_not_hold_the_line() {
    for seed in [22_003_213, 22_000_701] {
        assert_keeps_pace(seed, |api| api.estimate_cache_reads = true);
    }
}

#[test]
fn slots_that_come_free_late_do_not_lower_the_cap() {
    for (seed, lag) in [(22_002_428, 0.05), (22_000_738, 0.3), (22_003_821, 1.0)] {
        assert_keeps_pace(seed, |api| api.slot_lag_seconds = lag);
    }
}

#[test]
fn a_job_that_was_killed_does_not_hold_up_the_next() {
    assert_seeds_met(Family::Limited, &[10_001_996, 10_000_992]);
}

#[test]
fn too_low_a_guess_at_a_limit_does_not_make_a_bucket_a_window() {
    assert_seeds_met(Family::Limited, &[10_000_871]);
}

#[test]
fn a_throttle_that_is_refused_all_the_time_comes_down() {
    assert_seeds_met(Family::Limited, &[10_000_144]);
}

#[test]
fn a_hidden_window_is_sent_no_more_than_its_stated_limit() {
    assert_seeds_met(Family::Limited, &[10_001_615]);
}

#[test]
fn the_reserve_is_kept_in_a_window_whose_limit_is_not_stated() {
    assert_seeds_met(Family::Interactive, &[10_000_273, 10_000_184]);
}

#[test]
fn one_stopped_key_does_not_hold_a_fleets_other_keys() {
    assert_met_by_fleet(Family::Limited, 10_000_230);
}

#[test]
fn refusals_that_come_by_the_clock_do_not_cut_the_rate_without_end() {
    let fleet = Trial { nodes: Some(8), ..trial(Family::Limited, Sender::Paceline) };
    let summary = Summary::of(fleet, 10_000_292..10_000_293);
    assert!(summary.is_met(), "{summary}");
}

#[test]
fn a_key_that_always_fails_does_not_keep_the_others_in_an_outage() {
    assert_seeds_met(Family::Limited, &[13_001_124]);
}

#[test]
fn a_rise_in_a_limit_is_found_where_headers_state_only_what_remains() {
    assert_seeds_met(Family::Limited, &[14_003_670, 14_000_050]);
}

#[test]
fn a_few_seconds_of_output_are_not_taken_for_a_minutes_limit_for_good() {
    assert!(time_ratio(15_000_740) < 1.4);
}

#[test]
fn a_passing_overcharge_does_not_cost_the_rest_of_a_window() {
    assert_seeds_met(Family::Limited, &[16_000_541, 18_001_362]);
}

#[test]
fn a_guessed_cap_is_dropped_once_more_calls_have_run_together() {
    assert!(time_ratio(16_000_642) < 1.2);
}

#[test]
fn one_large_first_call_has_no_others_turned_away() {
    assert_seeds_met(Family::Limited, &[18_001_036]);
}

#[test]
fn two_nodes_do_not_put_off_each_others_probes_for_ever() {
    assert_met_by_fleet(Family::Outage, 10_000_278);
}

#[test]
fn a_second_key_sends_no_burst_into_an_outage() {
    assert_seeds_met(Family::Outage, &[18_000_001, 18_000_102]);
}

#[test]
fn calls_wait_out_an_outage() {
    assert_met(Family::Outage, Sender::Paceline, 30);
}

#[test]
fn callers_that_hang_up_still_get_answers() {
    assert_met(Family::HangUp, Sender::Paceline, 20);
}

#[test]
fn a_pacer_that_sees_the_limiter_meets_the_targets() {
    assert_met(Family::Limited, Sender::Oracle, 20);
    assert_met(Family::Unlimited, Sender::Oracle, 20);
}

#[test]
fn no_pacing_fails() {
    for (family, targets) in [
        (Family::Limited, &[Target::Lost, Target::Refusals][..]),
        (Family::Interactive, &[Target::InteractiveWait]),
        (Family::Outage, &[Target::EarlyFailures, Target::Probes]),
    ] {
        let missed = missed(family, Sender::SdkDefaults);
        assert!(targets.iter().all(|target| missed.contains(target)), "{family:?} missed only {missed:?}");
    }
}

#[test]
fn a_fixed_rate_is_too_slow() {
    assert!(missed(Family::Limited, Sender::FixedPacer).contains(&Target::WorstTime));
    assert!(missed(Family::Unlimited, Sender::FixedPacer).contains(&Target::UnlimitedTime));
}

#[test]
fn a_first_come_line_fails_callers_that_hang_up() {
    assert_eq!(missed(Family::HangUp, Sender::Oracle), [Target::Answers, Target::PaidInVain]);
}

#[test]
fn no_limit_binds_in_the_unlimited_family() {
    let trial = trial(Family::Unlimited, Sender::SdkDefaults);
    for seed in 0..40 {
        let direct = Runs::of(&trial.draw(seed), trial.sender).direct;
        assert_eq!((direct.refused.len(), direct.finished), (0, direct.calls), "seed {seed}");
    }
}

#[test]
fn a_seed_gives_the_same_draw_and_the_same_runs() {
    for &family in Family::value_variants() {
        let described = || {
            let draw = trial(family, Sender::Paceline).draw(3);
            describe(&draw, &Runs::of(&draw, Sender::Paceline))
        };
        assert_eq!(described(), described());
    }
}

#[test]
fn every_draw_is_one_that_the_emulator_accepts() {
    for seed in 0..40 {
        let api = trial(Family::Limited, Sender::Paceline).draw(seed).setup.api;
        assert!(api.validate().is_ok(), "seed {seed}: {api:?}");
    }
}

#[test]
fn a_neighbours_bursts_cannot_cut_the_rate_without_end() {
    let draw = trial(Family::Limited, Sender::Paceline).draw(2_001_539);
    let Runs { tried, .. } = Runs::of(&draw, Sender::Paceline);
    let per_minute = 60.0 * tried.finished as f64 / tried.seconds;
    // The neighbour asks for half of the limit, and each refusal costs a pause.
    assert!(per_minute > 0.25 * draw.setup.api.rpm as f64, "{per_minute}");
}

#[test]
fn nobody_is_turned_away_for_a_limit_that_no_header_states() {
    let draw = trial(Family::Limited, Sender::Paceline).draw(4_001_052);
    let Runs { tried, .. } = Runs::of(&draw, Sender::Paceline);
    assert_eq!((tried.finished, tried.turned_away), (tried.calls, 0));
}

#[test]
fn max_tokens_that_a_limiter_holds_and_gives_back_are_used_again() {
    assert_seeds_met(Family::Company, &[24_000_881, 24_000_823]);
}

#[test]
fn a_refusal_that_names_nothing_is_not_taken_for_held_max_tokens() {
    assert_seeds_met(Family::Limited, &[24_000_762, 24_002_222, 24_001_982]);
}

#[test]
fn a_guessed_output_limit_rises_when_headers_show_more_refill() {
    assert_seeds_met(Family::Limited, &[24_001_811]);
}

#[test]
fn input_that_is_overestimated_on_arrival_does_not_close_a_window() {
    assert!(time_ratio(24_001_187) < 1.1);
}

#[test]
fn a_debt_that_only_we_have_counted_does_not_outlast_the_stated_wait() {
    assert!(time_ratio(25_001_050) < 1.25);
}
