//! Which breakpoints would pay, judging by the prefixes that calls have had before.
//!
//! A prompt has up to three stretches that could be written to the cache: to the deepest block that an earlier call
//! had, on to the last block but one, and the last block. Each is written if enough stretches like it have come back.

use std::time::Duration;

use super::{
    LONG_LIFETIME, Marker, Outline, Place, SHORT_LIFETIME, Scope, Section,
    returns::{Pending, Returns},
};
use crate::{Digest, Price, Time, recent::Recent};

const PREFIXES_KEPT: usize = 200_000;
const CLASSES_KEPT: usize = 20_000;
/// The chance that text which has just come back does so again, until its class shows otherwise.
const CHANCE_OF_ANOTHER_RETURN: f64 = 0.9;
/// What a first guess weighs, in stretches.
const GUESS_WEIGHT: f64 = 2.0;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    SharedOnce,
    SharedOften,
    /// New text that carries on an earlier call's conversation.
    NextTurn,
    LastOfNextTurn,
    New,
    LastOfNew,
}

#[derive(Clone, Copy)]
struct Stretch<'a> {
    end: &'a Place,
    tokens: f64,
    role: Role,
    /// What it builds on was last seen longer ago than the short lifetime.
    is_slow: bool,
}

impl Stretch<'_> {
    /// Among the key's calls to the model, and then among its like calls.
    fn classes(&self, scope: Scope) -> [Digest; 2] {
        [scope.model, scope.kind].map(|calls| calls.with(2 * self.role as u64 + u64::from(self.is_slow)))
    }

    fn is_new(&self) -> bool {
        matches!(self.role, Role::New | Role::LastOfNew)
    }
}

#[derive(Debug, Default)]
struct Sighting {
    last: Option<Time>,
    is_repeated: bool,
    /// Of the breakpoint that it last had, while the entry should be alive.
    lifetime: Option<Duration>,
    /// The classes and the tokens of the stretch that ended here, until it comes back.
    stretch: Option<([Digest; 2], f64)>,
}

impl Sighting {
    fn age(&self, now: Time) -> Option<Duration> {
        self.last.map(|last| now.since(last)).filter(|&age| age < LONG_LIFETIME)
    }

    fn live_lifetime(&self, now: Time) -> Option<Duration> {
        self.lifetime.filter(|&lifetime| self.age(now).is_some_and(|age| age < lifetime))
    }
}

#[derive(Debug)]
pub(super) struct Sightings {
    prefixes: Recent<Sighting>,
    classes: Recent<Returns>,
}

impl Default for Sightings {
    fn default() -> Self {
        Self { prefixes: Recent::new(PREFIXES_KEPT), classes: Recent::new(CLASSES_KEPT) }
    }
}

impl Sightings {
    /// Learns from the prompt, and gives its breakpoints.
    pub fn choose(&mut self, now: Time, scope: Scope, outline: &Outline, price: &Price) -> Vec<Marker> {
        self.count_returns(now, scope, outline);
        let alive = |place: &Place| self.prefixes.get(scope.of(place))?.live_lifetime(now);
        let cached = outline.0.iter().rev().find_map(|place| Some((place, alive(place)?)));
        let stretches = self.stretches(now, scope, outline, cached.map(|(place, _)| place));

        let mut wanted =
            Vec::from_iter(cached.map(|(place, lifetime)| Marker { number: place.number, lifetime }));
        let paid_to = outline.0.iter().rfind(|place| place.breakpoint.is_some()).map(|place| place.number);
        let mut worthwhile = wanted.len();
        let mut gain = 0.0;
        let mut best_gain = 0.0;
        for stretch in &stretches {
            let (lifetime, cost) = self.cheapest_lifetime(now, scope, stretch, price);
            // The caller's own breakpoint has this text written anyway.
            let is_paid_for = Some(stretch.end.number) <= paid_to;
            if is_paid_for && !matches!(stretch.role, Role::SharedOnce | Role::SharedOften) {
                continue;
            }
            wanted.push(Marker { number: stretch.end.number, lifetime });
            gain += if is_paid_for { 0.0 } else { stretch.tokens * (price.input - cost) };
            if is_paid_for || gain > best_gain {
                worthwhile = wanted.len();
                best_gain = gain;
            }
        }
        let markers = outline.fit(&wanted[..worthwhile]);
        self.remember(now, scope, outline, &stretches, &markers);
        markers
    }

    fn count_returns(&mut self, now: Time, scope: Scope, outline: &Outline) {
        for place in &outline.0 {
            let Some(sighting) = self.prefixes.get_mut(scope.of(place)) else { continue };
            let Some(((classes, tokens), sent)) = sighting.stretch.take().zip(sighting.last) else {
                continue;
            };
            classes.into_iter().for_each(|class| self.classes.entry(class).on_back(now, sent, tokens));
        }
    }

    /// Those beyond what is `cached`.
    fn stretches<'a>(
        &self,
        now: Time,
        scope: Scope,
        outline: &'a Outline,
        cached: Option<&Place>,
    ) -> Vec<Stretch<'a>> {
        let markable = || outline.0.iter().rev().filter(|place| place.can_mark);
        let shared = markable().find_map(|place| {
            let sighting = self.prefixes.get(scope.of(place))?;
            Some((place, sighting.age(now)?, sighting.is_repeated))
        });
        let is_slow = shared.is_some_and(|(_, age, _)| age >= SHORT_LIFETIME);
        let is_answered = |shared: &Place| {
            let mut later = outline.0.iter().filter(|place| place.number > shared.number);
            shared.section != Section::Setup && later.any(|place| place.section == Section::Assistant)
        };
        let [rest, last] = match shared.is_some_and(|(place, ..)| is_answered(place)) {
            true => [Role::NextTurn, Role::LastOfNextTurn],
            false => [Role::New, Role::LastOfNew],
        };
        let role_of_shared = |is_repeated| if is_repeated { Role::SharedOften } else { Role::SharedOnce };
        let ends = [
            shared.map(|(place, _, is_repeated)| (place, role_of_shared(is_repeated))),
            markable().nth(1).map(|place| (place, rest)),
            markable().next().map(|place| (place, last)),
        ];
        let mut stretches = Vec::new();
        let mut from = cached.map_or(0.0, |place| place.tokens);
        for (end, role) in ends.into_iter().flatten() {
            if end.tokens > from {
                stretches.push(Stretch { end, tokens: end.tokens - from, role, is_slow });
                from = end.tokens;
            }
        }
        stretches
    }

    /// With the expected cost of a token: a read if it comes back in time, and a write if not.
    fn cheapest_lifetime(
        &self,
        now: Time,
        scope: Scope,
        stretch: &Stretch,
        price: &Price,
    ) -> (Duration, f64) {
        let cost = |lifetime, write: f64| {
            let chance = self.chance_of_return(now, scope, stretch, lifetime);
            (lifetime, chance * price.cache_read + (1.0 - chance) * write)
        };
        let short = cost(SHORT_LIFETIME, price.cache_write);
        let long = cost(LONG_LIFETIME, price.cache_write_hour);
        // The long lifetime needs two reads to pay, and new text may well come back only once.
        if long.1 < short.1 && !stretch.is_new() { long } else { short }
    }

    fn chance_of_return(&self, now: Time, scope: Scope, stretch: &Stretch, lifetime: Duration) -> f64 {
        let has_just_returned = !stretch.is_new() && !stretch.is_slow && lifetime == SHORT_LIFETIME;
        let (guess, pending) = match has_just_returned {
            true => (CHANCE_OF_ANOTHER_RETURN, Pending::IsLeftOut),
            false => (0.0, Pending::CountsAgainst),
        };
        let weight = GUESS_WEIGHT * stretch.tokens;
        stretch.classes(scope).into_iter().fold(guess, |guess, class| {
            let counts = self.classes.get(class).map(|returns| returns.counts(now, lifetime, pending));
            let (back, sent) = counts.unwrap_or_default();
            (back + weight * guess) / (sent + weight)
        })
    }

    fn remember(
        &mut self,
        now: Time,
        scope: Scope,
        outline: &Outline,
        stretches: &[Stretch],
        markers: &[Marker],
    ) {
        for place in &outline.0 {
            let sighting = self.prefixes.entry(scope.of(place));
            let marker = markers.iter().find(|marker| marker.number == place.number);
            sighting.is_repeated = sighting.age(now).is_some();
            sighting.lifetime =
                marker.map(|marker| marker.lifetime).or(place.breakpoint).or(sighting.live_lifetime(now));
            sighting.last = Some(now);
        }
        for stretch in stretches {
            let classes = stretch.classes(scope);
            classes.into_iter().for_each(|class| self.classes.entry(class).on_sent(now, stretch.tokens));
            self.prefixes.entry(scope.of(stretch.end)).stretch = Some((classes, stretch.tokens));
        }
    }
}
