//! Adds cache breakpoints where they pay, and stops where the API's replies show that they do not. It keeps only
//! digests.

mod outline;
mod returns;
mod sightings;

use std::time::Duration;

pub use outline::{LONG_LIFETIME, Marker, Outline, Place, SHORT_LIFETIME, Section};
use sightings::Sightings;

use crate::{Caller, Digest, Price, Request, Time, Tokens, keys::credential, recent::Recent};

const REMEMBERED: usize = 50_000;
/// Calls in a row that wrote what they should have read. Where one read in five succeeds, writing just pays.
const MOST_MISSES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_mins(5);
const LONGEST_PAUSE: Duration = Duration::from_hours(2);
/// An entry this close to its end may be gone by the time the call arrives.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

/// Whose cache a call uses: its key's, for one model. Like calls are told apart within that.
#[derive(Clone, Copy, Debug, Default)]
struct Scope {
    model: Digest,
    kind: Digest,
}

impl Scope {
    fn new(caller: &Caller, request: &Request) -> Self {
        let model = request.model.name.bytes().map(u64::from).fold(credential(caller), Digest::with);
        Self { model, kind: model.with(request.kind.0) }
    }

    fn of(self, place: &Place) -> Digest {
        self.model.with(place.digest.0)
    }
}

/// The breakpoints for one call.
#[derive(Clone, Debug, Default)]
pub struct CachePlan {
    pub markers: Vec<Marker>,
    /// The prefix at each marker.
    prefixes: Vec<Digest>,
    prompt: Digest,
    scope: Scope,
    sent: Time,
    should_read: bool,
}

#[derive(Debug, Default)]
struct Misses {
    in_a_row: u32,
    pause: Duration,
    paused_until: Time,
}

/// A prefix that a reply has shown to be cached.
#[derive(Debug, Default)]
struct Readable {
    until: Time,
    was_written_twice: bool,
}

#[derive(Debug)]
pub struct CachePlanner {
    sightings: Sightings,
    readable: Recent<Readable>,
    misses: Recent<Misses>,
    rejected_kinds: Recent<()>,
    /// The markers of calls that never ran. One that comes back is no evidence that its prompt repeats.
    unsent: Recent<Option<Vec<Marker>>>,
}

impl Default for CachePlanner {
    fn default() -> Self {
        Self {
            sightings: Sightings::default(),
            readable: Recent::new(REMEMBERED),
            misses: Recent::new(REMEMBERED),
            rejected_kinds: Recent::new(REMEMBERED),
            unsent: Recent::new(REMEMBERED),
        }
    }
}

impl CachePlanner {
    /// Chooses from the traffic so far.
    pub fn plan(
        &mut self,
        now: Time,
        caller: &Caller,
        request: &Request,
        outline: &Outline,
        price: &Price,
    ) -> CachePlan {
        let scope = Scope::new(caller, request);
        let earlier = outline.0.last().and_then(|last| self.unsent.get_mut(scope.of(last))?.take());
        let wanted = earlier.unwrap_or_else(|| self.sightings.choose(now, scope, outline, price));
        self.plan_at(now, caller, request, outline, &wanted)
    }

    /// For a caller that knows which calls are to come.
    pub fn plan_at(
        &self,
        now: Time,
        caller: &Caller,
        request: &Request,
        outline: &Outline,
        wanted: &[Marker],
    ) -> CachePlan {
        let scope = Scope::new(caller, request);
        let markers = if self.allows(now, scope) { outline.fit(wanted) } else { Vec::new() };
        let marked =
            outline.0.iter().filter(|place| markers.iter().any(|marker| marker.number == place.number));
        let prefixes = marked.map(|place| scope.of(place)).collect();
        let prompt = outline.0.last().map(|last| scope.of(last)).unwrap_or_default();
        CachePlan { markers, prefixes, prompt, scope, ..CachePlan::default() }
    }

    /// Gives whether the attempt that is about to leave should still carry its markers.
    pub fn on_send(&self, now: Time, plan: &mut CachePlan) -> bool {
        let is_readable =
            |&prefix| self.readable.get(prefix).is_some_and(|entry| entry.until > now + EXPIRY_MARGIN);
        plan.sent = now;
        plan.should_read = plan.prefixes.iter().any(is_readable);
        !plan.markers.is_empty() && self.allows(now, plan.scope)
    }

    /// For a call that ran with its markers.
    pub fn on_usage(&mut self, now: Time, plan: &CachePlan, tokens: &Tokens) {
        if tokens.cache_read == 0 && tokens.cache_write == 0 {
            return;
        }
        let mut is_miss = plan.should_read;
        // An earlier marker may have been under the model's minimum.
        if let Some((&prefix, marker)) = plan.prefixes.last().zip(plan.markers.last()) {
            let entry = self.readable.entry(prefix);
            // Calls that leave together each write it. That counts once, since it is how any busy start looks.
            let is_twin = entry.until > now && tokens.cache_read == 0;
            is_miss |= is_twin && !entry.was_written_twice;
            *entry = Readable { until: plan.sent + marker.lifetime, was_written_twice: is_twin };
        }
        let misses = self.misses.entry(plan.scope.model);
        if tokens.cache_read > 0 {
            *misses = Misses::default();
        } else if is_miss && plan.sent >= misses.paused_until {
            misses.in_a_row += 1;
            if misses.in_a_row == MOST_MISSES {
                let pause = (2 * misses.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                *misses = Misses { in_a_row: 0, pause, paused_until: now + pause };
            }
        }
    }

    pub fn on_never_ran(&mut self, plan: CachePlan) {
        *self.unsent.entry(plan.prompt) = Some(plan.markers);
    }

    /// The API rejected the call with its markers, and took it without.
    pub fn on_rejection(&mut self, plan: &CachePlan) {
        self.rejected_kinds.entry(plan.scope.kind);
    }

    fn allows(&self, now: Time, scope: Scope) -> bool {
        let is_paused = self.misses.get(scope.model).is_some_and(|misses| now < misses.paused_until);
        !is_paused && self.rejected_kinds.get(scope.kind).is_none()
    }
}
