//! Draws a limiter, one trait at a time. Its limits come last, from the traffic.

use paceline_emulator::{
    Admission, Counting, HeaderMode, LimitChange, RampWindow, RefusalKind, RetryAfter, Settings, Stray,
};

use super::dice::Dice;
use crate::Network;

/// An API that so far differs from the default only in its speed.
pub(super) fn plain(seed: u64, dice: &mut Dice) -> Settings {
    Settings {
        seed,
        first_token_seconds: dice.between(0.3, 2.0),
        tokens_per_second: dice.between(50.0, 150.0).round(),
        // Both runs then do exactly the same work.
        speed_by_prompt: true,
        admission: dice.pick(&[(1, "", Admission::Strict), (1, "debt", Admission::Debt)]),
        ..Settings::default()
    }
}

pub(super) fn network(dice: &mut Dice) -> Network {
    let far = Network { delay: dice.between(0.05, 0.15), jitter: dice.between(0.01, 0.05) };
    let jittery = Network { delay: 0.02, jitter: dice.between(0.05, 0.25) };
    dice.pick(&[(6, "", Network::USUAL), (2, "net:far", far), (2, "net:jitter", jittery)])
}

pub(super) fn counting(api: &mut Settings, dice: &mut Dice) {
    api.request_counting = dice.pick(&[
        (6, "", Counting::Bucket),
        (2, "requests:fixed", Counting::Fixed),
        (2, "requests:sliding", Counting::Sliding),
    ]);
    api.token_counting = dice.pick(&[
        (6, "", Counting::Bucket),
        (2, "tokens:fixed", Counting::Fixed),
        (2, "tokens:sliding", Counting::Sliding),
    ]);
}

pub(super) fn depths(api: &mut Settings, dice: &mut Dice) {
    if dice.has("requests:shallow", 0.4) {
        api.request_burst_seconds = dice.one_of(&[1.0, 1.0, 2.0, 5.0, 10.0, 30.0]);
    }
    if api.token_counting == Counting::Bucket {
        let shallow = dice.log_between(2.0, 40.0).round();
        let deep = dice.between(70.0, 120.0).round();
        api.token_burst_seconds =
            dice.pick(&[(13, "", 60.0), (6, "tokens:shallow", shallow), (1, "tokens:deep", deep)]);
    }
    let is_shallow = api.request_burst_seconds.min(api.token_burst_seconds) < 60.0;
    api.show_bursts = is_shallow && dice.has("shows-bursts", 0.25);
}

pub(super) fn estimate(api: &mut Settings, dice: &mut Dice) {
    let high = dice.between(1.1, 1.6);
    let low = dice.between(0.6, 0.9);
    api.input_estimate = dice.pick(&[(15, "", 1.0), (4, "estimate:high", high), (1, "estimate:low", low)]);
}

/// Headers that state every limit, if not always in full or freshly.
pub(super) fn telling_headers(api: &mut Settings, dice: &mut Dice) {
    api.headers = dice.pick(&[
        (8, "", HeaderMode::Full),
        (1, "headers:no-limit", HeaderMode::NoLimit),
        (1, "headers:no-reset", HeaderMode::NoReset),
    ]);
    staleness(api, dice);
}

pub(super) fn any_headers(api: &mut Settings, dice: &mut Dice) {
    api.headers = dice.pick(&[
        (11, "", HeaderMode::Full),
        (1, "headers:no-limit", HeaderMode::NoLimit),
        (1, "headers:no-reset", HeaderMode::NoReset),
        (2, "headers:requests-only", HeaderMode::RequestsOnly),
        (2, "headers:tokens-only", HeaderMode::TokensOnly),
        (3, "headers:none", HeaderMode::None),
    ]);
    if api.headers != HeaderMode::None {
        staleness(api, dice);
    }
    api.hide_organization = dice.has("no-organization", 0.15);
}

fn staleness(api: &mut Settings, dice: &mut Dice) {
    if dice.has("headers:stale", 0.25) {
        api.header_lag_seconds = dice.between(0.5, 5.0);
    }
}

pub(super) fn refusals(api: &mut Settings, dice: &mut Dice) {
    api.retry_after = dice.pick(&[
        (15, "", RetryAfter::True),
        (2, "wait:short", RetryAfter::Short),
        (3, "wait:none", RetryAfter::None),
    ]);
    api.vague_refusals = dice.has("vague", 0.2);
}

pub(super) fn neighbour(api: &mut Settings, dice: &mut Dice) {
    if !dice.chance(0.25) {
        return;
    }
    api.outside_share = dice.between(0.1, 0.5);
    let gap = dice.log_between(3.0, 40.0).round();
    api.outside_burst_seconds = dice.has("neighbour:bursty", 1.0 / 3.0).then_some(gap);
    if api.outside_burst_seconds.is_none() {
        api.outside_greedy = dice.pick(&[(1, "neighbour:steady", false), (1, "neighbour:greedy", true)]);
    }
}

/// A neighbour spends fractions of requests, which would keep a window of one or two shut for ever. To be
/// called once the limits are set.
pub(super) fn share_request_window(api: &mut Settings) {
    if api.outside_share > 0.0 && api.request_counting != Counting::Bucket {
        let seconds_for_five = (5.0 * 60.0 / (api.rpm as f64 * lowest_factor(api))).ceil();
        api.request_burst_seconds = api.request_burst_seconds.max(seconds_for_five);
    }
}

/// The changes fall within the first `seconds`.
pub(super) fn limit_changes(api: &mut Settings, dice: &mut Dice, seconds: f64) {
    if !dice.chance(0.15) {
        return;
    }
    let up = dice.between(1.3, 3.0);
    let down = dice.between(0.5, 0.8);
    let factor = dice.pick(&[(1, "limit:up", up), (1, "limit:down", down)]);
    api.limit_change.push(LimitChange { seconds: (seconds * dice.between(0.1, 0.5)).round(), factor });
    if dice.has("limit:back", 0.3) {
        api.limit_change
            .push(LimitChange { seconds: (seconds * dice.between(0.6, 0.9)).round(), factor: 1.0 });
    }
}

/// The strays fall within the first `seconds`.
pub(super) fn faults(api: &mut Settings, dice: &mut Dice, seconds: f64) {
    if dice.chance(0.15) {
        let kind = dice.pick(&[
            (3, "stray:concurrency", RefusalKind::Concurrency),
            (1, "stray:requests", RefusalKind::Requests),
            (1, "stray:input", RefusalKind::InputTokens),
            (1, "stray:output", RefusalKind::OutputTokens),
            (1, "stray:ramp", RefusalKind::InputRamp),
        ]);
        for _ in 0..dice.one_of(&[1, 1, 2]) {
            api.stray.push(Stray { seconds: (seconds * dice.between(0.0, 0.8)).round(), kind });
        }
    }
    if dice.has("flaky", 0.1) {
        api.overload_chance = dice.between(0.01, 0.05);
        api.server_error_chance = dice.between(0.0, 0.02);
    }
}

/// A ramp, in shares of the limit that it leads up to.
#[derive(Clone, Copy)]
pub(super) struct Ramp {
    floor: f64,
    step: f64,
}

impl Ramp {
    pub fn draw(api: &mut Settings, dice: &mut Dice) -> Option<Self> {
        if !dice.chance(0.25) {
            return None;
        }
        api.ramp_window = dice.pick(&[
            (1, "ramp:calendar", RampWindow::Calendar),
            (1, "ramp:sliding", RampWindow::Sliding),
            (1, "ramp:bucket", RampWindow::Bucket),
        ]);
        api.ramp_retry_after = dice.pick(&[
            (2, "", RetryAfter::True),
            (2, "ramp-wait:short", RetryAfter::Short),
            (1, "ramp-wait:none", RetryAfter::None),
        ]);
        api.ramp_hide_figures = dice.has("ramp:no-figures", 0.4);
        Some(Self { floor: dice.between(0.2, 0.5), step: dice.between(0.1, 0.2) })
    }

    /// The minutes of quota that cannot be used while it climbs, the bucket's first filling included.
    pub fn minutes_lost(self) -> f64 {
        let climb = 1.0 - self.floor;
        1.0 + climb * (climb / self.step + 1.0) / 2.0
    }

    /// To be called once the limits are set.
    pub fn apply(self, api: &mut Settings, is_on_output: bool) {
        let share = |limit: u64, share: f64| (limit as f64 * share) as u64;
        if is_on_output {
            api.output_ramp_floor = share(api.otpm, self.floor);
            api.output_ramp_step = Some(share(api.otpm, self.step));
        } else {
            api.input_ramp_floor = share(api.itpm, self.floor);
            api.input_ramp_step = Some(share(api.itpm, self.step));
        }
    }
}

/// The least share of the limits that is ever ours.
pub(super) fn least_share(api: &Settings) -> f64 {
    (1.0 - api.outside_share) * lowest_factor(api)
}

pub(super) fn lowest_factor(api: &Settings) -> f64 {
    api.limit_change.iter().map(|change| change.factor).fold(1.0, f64::min)
}
