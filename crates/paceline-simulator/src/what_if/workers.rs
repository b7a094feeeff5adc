//! Tells callers that make a call when another has ended or left from calls that come whatever happens.
//!
//! Under higher limits workers speed up and arrivals do not. Only the link between ends and starts shows
//! which it was, so the record is compared with itself after neighbouring calls have swapped durations.

use std::{cmp::Reverse, collections::BinaryHeap};

use fastrand::Rng;

/// An end may be recorded this many seconds after its caller saw it.
const SLACK: f64 = 0.01;
/// Calls among which durations are swapped. Few show a link from call to call, and many show that
/// calls came more slowly once the queue had grown.
/// Each goes with the share of rests to ignore at either end, which must be small for a late queue to count.
const NEIGHBOURS: [(usize, f64); 2] = [(16, 0.25), (256, 0.02)];
const SHUFFLES: usize = 8;
/// Calls that followed another, under which nothing can be told.
const FEWEST_FOLLOWERS: usize = 8;
/// Workers keep to their number. With swapped durations it is passed on so many separate occasions, or on
/// fewer if by this share of all calls. A peak that came by chance is passed about once.
const OVERRUN_OCCASIONS: [f64; 2] = [6.0, 3.0];
const OVERRUN_SHARE: f64 = 0.1;
/// Or they rest for a steady time, which swapped durations would make this many times as uneven.
const STEADIER: f64 = 2.0;
/// Fewer calls than this wait by chance.
const SHORTEST_LINE: usize = 4;
/// The share by which a kept line's length varies, as it does when it is measured in bytes.
const LINE_WOBBLE: f64 = 0.1;

pub(super) enum Callers {
    /// So many, and the pause before each call after their first.
    Workers(usize, Vec<f64>),
    /// One that keeps so many calls waiting, as `paceline batch` does. The calls before `from` set their own pace.
    Line {
        length: usize,
        from: usize,
    },
    Arrivals,
}

/// When a call was made, and when its caller was done with it.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub began: f64,
    pub ended: f64,
}

/// Both are in order of beginning. `waits` end when their calls left for the API.
pub(super) fn detect(lives: &[Interval], waits: &[Interval]) -> Callers {
    // Workers that a limit holds have a steady line too, but their own number is as steady.
    let is_steadier = |line: &Plateau| plateau(lives).is_none_or(|open| STEADIER * line.wobble < open.wobble);
    match (plateau(waits).filter(|line| line.level >= SHORTEST_LINE), workers(lives)) {
        (Some(line), workers) if workers.is_none() || is_steadier(&line) => {
            Callers::Line { length: line.level, from: line.from }
        }
        (_, workers) => workers.unwrap_or(Callers::Arrivals),
    }
}

/// The usual number under way, and its mean deviation, from some call on.
struct Plateau {
    from: usize,
    level: usize,
    wobble: f64,
}

/// There is one if the number climbs at once, and then neither grows nor drains until the last call is made.
fn plateau(lives: &[Interval]) -> Option<Plateau> {
    let mut counts = under_way(lives);
    let peak = *counts.iter().max()?;
    let top = counts.iter().position(|&count| count == peak)?;
    let low = counts[..=top].iter().rposition(|&count| count <= peak.div_ceil(10))?;
    let foot = low + 1 - counts[low];
    let later =
        counts.get_mut(foot + peak..).filter(|later| later.len() >= FEWEST_FOLLOWERS.max(foot / 10))?;
    later.sort_unstable();
    let level = later[later.len() / 2];
    let wobble = later.iter().map(|count| count.abs_diff(level)).sum::<usize>() as f64 / later.len() as f64;
    let is_steady = wobble <= LINE_WOBBLE * level.min(later.len()) as f64;
    is_steady.then_some(Plateau { from: foot + peak, level, wobble })
}

fn workers(lives: &[Interval]) -> Option<Callers> {
    let workers = under_way(lives).into_iter().max()?;
    let rests = pauses(lives, workers);
    let is_linked = |&neighbours: &(usize, f64)| swapping_shows_link(lives, workers, neighbours);
    let is_closed = rests.len() >= FEWEST_FOLLOWERS && NEIGHBOURS.iter().any(is_linked);
    is_closed.then(|| Callers::Workers(workers, rests.iter().map(|rest| rest.max(0.0)).collect()))
}

fn swapping_shows_link(lives: &[Interval], workers: usize, (neighbours, tail): (usize, f64)) -> bool {
    let mut random = Rng::with_seed(0);
    let mut overruns = 0;
    let mut occasions = 0;
    let mut unevenness = 0.0;
    for _ in 0..SHUFFLES {
        let mut durations: Vec<_> = lives.iter().map(|life| life.ended - life.began).collect();
        durations.chunks_mut(neighbours).for_each(|chunk| random.shuffle(chunk));
        let swap = |(life, duration): (&Interval, f64)| Interval { ended: life.began + duration, ..*life };
        let swapped: Vec<_> = lives.iter().zip(durations).map(swap).collect();
        let is_over: Vec<_> = under_way(&swapped).into_iter().map(|count| count > workers).collect();
        overruns += is_over.iter().filter(|&&is_over| is_over).count();
        occasions += is_over.chunks(workers).filter(|round| round.contains(&true)).count();
        unevenness += spread(pauses(&swapped, workers), tail);
    }
    let mean = |total: f64| total / SHUFFLES as f64;
    let is_often = mean(overruns as f64) > OVERRUN_SHARE * (lives.len() - workers) as f64;
    mean(occasions as f64) > OVERRUN_OCCASIONS[usize::from(is_often)]
        || mean(unevenness) > STEADIER * spread(pauses(lives, workers), tail)
}

/// As each call began, itself included.
fn under_way(lives: &[Interval]) -> Vec<usize> {
    let mut ends = BinaryHeap::new();
    let micros = |seconds: f64| (seconds * 1e6) as u64;
    let count = |life: &Interval| {
        while ends.peek().is_some_and(|&Reverse(end)| end <= micros(life.began + SLACK)) {
            ends.pop();
        }
        ends.push(Reverse(micros(life.ended)));
        ends.len()
    };
    lives.iter().map(count).collect()
}

/// From each end to the beginning of the call that its worker would have taken next.
fn pauses(lives: &[Interval], workers: usize) -> Vec<f64> {
    let mut ends: Vec<_> = lives.iter().map(|life| life.ended).collect();
    ends.sort_by(f64::total_cmp);
    lives[workers..].iter().zip(ends).map(|(life, end)| life.began - end).collect()
}

fn spread(mut values: Vec<f64>, tail: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let ignored = (tail * values.len() as f64) as usize;
    values[values.len() - 1 - ignored] - values[ignored]
}
